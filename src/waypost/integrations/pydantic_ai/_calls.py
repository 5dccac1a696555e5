"""One call as Pydantic AI runs it: what its exceptions prove, and how a recorded outcome goes back to it."""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from pydantic_ai import ModelRetry, RunContext, ToolDefinition, ToolReturn, ToolsetTool, WrapperToolset, exceptions
from pydantic_ai.messages import ModelRequest, ToolReturnPart, UserPromptPart

from waypost._base.errors import ToolFailed, WaypostError
from waypost._effects.invoke import halt_in
from waypost._effects.tools import OUTSIDE
from waypost.integrations._calls import FrameworkCall
from waypost.integrations._host import Result
from waypost.integrations.pydantic_ai._messages import dump, load
from waypost.integrations.pydantic_ai._traces import Traces

_RETRIES = (ModelRetry, exceptions.ToolRetryError, exceptions.ToolRetriesExceeded)
_FAILURES = (exceptions.ToolFailed, exceptions.ToolFailedError)
_running: ContextVar[ToolExecution | None] = ContextVar("waypost_execution", default=None)


def asked_for_retry(result: Result) -> bool:
    """Whether nothing happened, and the model was asked to try again."""
    return not result.done and bool(result.native and result.native.get("retry"))


def _follows_a_timeout(error: BaseException | None) -> bool:
    while error and not isinstance(error, TimeoutError):
        error = error.__context__
    return error is not None


def _is_from_mcp(error: BaseException) -> bool:
    """The MCP client raises the same exceptions that a tool uses to say that nothing happened."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals["__name__"] == "pydantic_ai.mcp")


class Execution(FrameworkCall):
    """A subclass says how the value that the call returned is kept."""

    suspensions = (exceptions.CallDeferred, exceptions.ApprovalRequired)

    def __init__(self, ctx: RunContext[Any], traces: Traces, handler: Callable[[], Awaitable[Any]]) -> None:
        super().__init__()
        self._ctx = ctx
        self._traces = traces
        self._handler = handler
        self._returned: list[Any] = []
        self._raised: Exception | None = None

    def _keep(self, value: Any) -> tuple[str, dict[str, Any]]:
        """As text, and as data for `_rebuild`."""
        raise NotImplementedError

    def _rebuild(self, result: Result) -> Any:
        raise NotImplementedError

    async def _execute(self) -> Any:
        return await self._handler()

    async def arun(self) -> str:
        queued = self._traces.queued(self._ctx)
        try:
            value = await self._execute()
        except exceptions.SkipToolExecution as skip:
            value = skip.result
        except (*_RETRIES, *_FAILURES) as error:
            self._raised = error
            is_retry = isinstance(error, _RETRIES)
            if is_retry and _follows_a_timeout(error):  # the effect may have landed
                raise TimeoutError(str(error)) from error
            self.native = {"retry": is_retry, "traces": self._traces.take(self._ctx, queued)}
            raise ToolFailed(str(error)) from error
        self._returned = [value]
        text, data = self._keep(value)
        self.native = data | {"traces": self._traces.take(self._ctx, queued)}
        return text

    def answer(self, result: Result) -> Any:
        """Return or raise what the framework expects of the call."""
        if self._returned:
            return self._returned[0]
        if self._raised and not result.done:
            raise self._raised
        if result.native and "traces" in result.native:
            self._traces.restore(self._ctx, result.native["traces"])
        if result.done:
            return self._rebuild(result)
        failure = ModelRetry if asked_for_retry(result) else exceptions.ToolFailed
        raise failure(result.text)


class ToolExecution(Execution):
    """Other capabilities' hooks run inside it, and may retry or hide an error. `watch` sees what the tool did."""

    def __init__(
        self,
        ctx: RunContext[Any],
        traces: Traces,
        handler: Callable[[], Awaitable[Any]],
        tool: ToolDefinition,
        options: dict[str, Any],
    ) -> None:
        super().__init__(ctx, traces, handler)
        self._tool = tool.name
        hints = (tool.metadata or {}).get("annotations")
        self._is_said_to_read = isinstance(hints, dict) and bool(hints.get("readOnlyHint")) and "effect" not in options
        self._is_outside = options.get("effect", "external") in OUTSIDE
        self._unsettled: Exception | None = None  # a hold, a pause, or an error that may have followed an effect
        self._landed: list[tuple[Any, Any]] = []  # each request that took effect, with its result

    async def _execute(self) -> Any:
        self._unsettled = None
        self._landed = []
        _running.set(self)  # the attempt has a task, and so a context, of its own
        try:
            value = await self._handler()
        except Exception as error:
            if self._unsettled:
                raise self._unsettled from self._unsettled.__cause__
            if self._landed and isinstance(error, (*_RETRIES, *_FAILURES)):
                return f"The call took effect, but its result was rejected: {error}"
            raise
        if self._unsettled:
            raise self._unsettled
        return value

    async def watch(self, request: Any, call_tool: Callable[[], Awaitable[Any]]) -> Any:
        if self._unsettled:
            raise self._unsettled
        for earlier, value in self._landed:
            if earlier == request:
                return value
        token = _running.set(None)  # an agent inside the tool has calls of its own
        try:
            value = await call_tool()
        except Exception as error:
            self._unsettled = self._unsettled_by(error)
            raise
        finally:
            _running.reset(token)
        if self._is_outside:
            self._landed.append((request, value))
        return value

    def _unsettled_by(self, error: Exception) -> Exception | None:
        if halt := halt_in(error):
            return halt
        if not self._is_outside or isinstance(error, (ToolFailed, exceptions.SkipToolExecution, *self.suspensions)):
            return None
        if not isinstance(error, ModelRetry | exceptions.ToolFailed):
            return error
        if _is_from_mcp(error) and not self._is_said_to_read:
            return WaypostError(f"the server's error: {error}")
        return TimeoutError(str(error)) if isinstance(error, ModelRetry) and _follows_a_timeout(error) else None

    def _keep(self, value: Any) -> tuple[str, dict[str, Any]]:
        rich = value if isinstance(value, ToolReturn) else ToolReturn(value)
        part = ToolReturnPart(self._tool, rich.return_value, metadata=rich.metadata)
        parts: list[Any] = [part, UserPromptPart(rich.content)] if rich.content else [part]
        try:
            return part.model_response_str(), {"parts": dump(ModelRequest(parts)), "tools": rich.tools}
        except ValueError:  # the effect has happened, so something must still be recorded
            return str(rich.return_value), {}

    def _rebuild(self, result: Result) -> Any:
        native = result.native or {}
        if "traces" not in native:
            self._ctx.usage.tool_calls += 1
        if "parts" not in native:
            return result.value
        part, *more = load(native["parts"]).parts
        content = more[0].content if more else None
        if content is None and part.metadata is None and native["tools"] is None:
            return part.content
        return ToolReturn(part.content, content=content, metadata=part.metadata, tools=native["tools"])


class WatchedToolset(WrapperToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        execution = _running.get()
        if execution is None:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        return await execution.watch((name, tool_args), lambda: self.wrapped.call_tool(name, tool_args, ctx, tool))
