"""Pydantic AI: a capability that journals replies and results, and replays them when the run is started again."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

from pydantic_ai import AgentRunResult, ModelRetry, RunContext, ToolDefinition, ToolReturn, exceptions
from pydantic_ai.capabilities import AbstractCapability, WrapModelRequestHandler, WrapRunHandler, WrapToolExecuteHandler
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from waypost._base.errors import ToolFailed, UsageError
from waypost._dialects import Reply, ToolCall, user_message
from waypost._formats.chat import chat_reply
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.options import RunOptions
from waypost._runs.session.events import tell
from waypost._runs.session.spending import Spending
from waypost.integrations._calls import Effects, FrameworkCall, declared, is_read
from waypost.integrations._host import AnyStore, Host, Result, check_setup, hosting, name_for

__all__ = ["WaypostCapability"]

_FRAMEWORK = "pydantic-ai"
_RETRY = {"retry": True}  # in place of a result: the tool asked the model to try again
# Pydantic AI names its counts as genai-prices does. Only some providers report each.
_PRICED_USAGE = ("cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens", "web_searches")
_NOT_DONE = (ModelRetry, exceptions.ToolRetryError, exceptions.ToolRetriesExceeded)


def _dump(message: ModelMessage) -> Any:
    return ModelMessagesTypeAdapter.dump_python([message], mode="json")


def _load(data: Any) -> Any:
    return ModelMessagesTypeAdapter.validate_json(json.dumps(data))[0]


def _name(response: ModelResponse) -> str:
    return name_for(response.timestamp.timestamp(), [call.tool_call_id for call in response.tool_calls])


def _as_reply(response: ModelResponse) -> Reply:
    calls = [(call.tool_call_id, call.tool_name, call.args or {}) for call in response.tool_calls]
    usage = response.usage
    return Reply(
        messages=[chat_reply(response.text or "", calls)],
        dialect="openai",
        model=response.model_name or "",
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        priced_usage={name: getattr(usage, name, 0) for name in _PRICED_USAGE},
        service_tier=str((response.provider_details or {}).get("service_tier") or ""),
    )


def _words(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part for part in content if isinstance(part, str))


def _follows_a_timeout(error: BaseException | None) -> bool:
    while error and not isinstance(error, TimeoutError):
        error = error.__context__
    return error is not None


class _ToolCall(FrameworkCall):
    suspensions = (exceptions.CallDeferred, exceptions.ApprovalRequired)

    def __init__(self, tool: str, execute: Callable[[], Any]) -> None:
        super().__init__()
        self._tool = tool
        self._execute = execute
        self._returned: list[Any] = []
        self._raised: Exception | None = None

    async def arun(self) -> str:
        try:
            value = await self._execute()
        except exceptions.SkipToolExecution as skip:
            value = skip.result
        except (exceptions.ToolFailed, exceptions.ToolFailedError) as error:
            self._raised = error
            raise ToolFailed(str(error)) from error
        except _NOT_DONE as error:
            self._raised = error
            if _follows_a_timeout(error):  # the framework asks for a retry, but the effect may have landed
                raise TimeoutError(str(error)) from error
            self.native = _RETRY
            raise ToolFailed(str(error)) from error
        self._returned = [value]
        rich = value if isinstance(value, ToolReturn) else ToolReturn(value)
        part = ToolReturnPart(self._tool, rich.return_value, metadata=rich.metadata)
        try:
            parts: list[Any] = [part, *([UserPromptPart(rich.content)] if rich.content else [])]
            self.native = {"parts": _dump(ModelRequest(parts)), "tools": rich.tools}
            return part.model_response_str()
        except ValueError:  # the effect has happened, so something must still be recorded
            return str(rich.return_value)

    def answer(self, result: Result) -> Any:
        if self._returned:
            return self._returned[0]
        if self._raised and not result.done:
            raise self._raised
        if not result.done:
            failure = ModelRetry if result.native else exceptions.ToolFailed
            raise failure(result.text)
        if not result.native:
            return result.value
        part, *more = _load(result.native["parts"]).parts
        content = more[0].content if more else None
        tools = result.native["tools"]
        if content is None and part.metadata is None and tools is None:
            return part.content
        return ToolReturn(part.content, content=content, metadata=part.metadata, tools=tools)


class _Settings(NamedTuple):
    store: AnyStore
    run: str | Callable[[RunContext[Any]], str]
    effects: dict[str, dict[str, Any]]
    key: str | None
    options: RunOptions


class WaypostCapability(AbstractCapability[Any]):
    """Start the same `agent.run` again after a crash, and it carries on from the middle of the step it was in.

    Args:
        store: A `Store` or an `AsyncStore`.
        run: The run's id, or a function from the `RunContext` to it.
        effects: By tool name, an effect class or options of `@waypost.tool`. Any other tool is `external`.
        key: Names this `agent.run` within the run. By default its prompt and the length of its history do.
        options: Those of `Store.run`, such as `workspace`.
    """

    def __init__(
        self,
        store: AnyStore,
        run: str | Callable[[RunContext[Any]], str],
        *,
        effects: Effects | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        check_setup(store, options)
        self._settings = _Settings(store, run, declared(effects), key, options)

    @classmethod
    def get_serialization_name(cls) -> None:
        """None, because a store cannot be written into an agent's spec."""
        return

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        """Pydantic AI calls this for each `agent.run`, which gets a capability of its own."""
        return _Replay(self._settings)


class _Replay(AbstractCapability[Any]):
    """The capability for one `agent.run`."""

    def __init__(self, given: _Settings) -> None:
        self._given = given
        self._step = 0
        self._latest: ModelResponse | None = None  # the journal's last reply, while the framework acts on it

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        given = self._given
        id = given.run(ctx) if callable(given.run) else given.run
        prompt = to_jsonable_python(ctx.prompt, bytes_mode="base64", fallback=str)
        self._key = name_for(given.key) if given.key is not None else name_for(prompt, len(ctx.messages))
        async with hosting(lambda: Host(given.store, id, _FRAMEWORK, given.options)) as self._host:
            self._host.drop_notices()
            self._replies = self._recorded()
            try:
                result = await handler()
            except exceptions.UnexpectedModelBehavior:
                await off_loop(self._reject_reply)
                raise
            await off_loop(lambda: self._finish(result.all_messages()[-1]))
            return result

    def _recorded(self) -> list[Any]:
        replies = []
        for note in (note for note in self._host.notes() if note["key"] == self._key):
            if "reply" in note:
                replies.append(note["reply"])
            else:  # it was rejected
                replies.pop()
        return replies

    def _reject_reply(self) -> None:
        """Replaying the reply that used up the retries would fail for ever. Unless it had an effect, forget it."""
        host = self._host
        reply = self._latest
        with host.lock:
            if reply is None or host.session.fold.progress.pending:
                return
            for number, call in enumerate(reply.tool_calls, 1):
                result = host.result(f"{_name(reply)}.{number}")
                if result and result.native != _RETRY and not is_read(self._given.effects, call.tool_name):
                    return
            host.close_reply()
            host.note(key=self._key)
            host.commit(status="active")

    def _finish(self, last: ModelMessage) -> None:
        with self._host.lock:
            if self._step > len(self._replies) or self._host.session.fold.progress.status != "done":
                self._show(last)
                self._host.commit(status="paused" if self._host.session.draft.open_calls else "done")

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        effects = self._given.effects
        return [t if is_read(effects, t.name) else dataclasses.replace(t, sequential=True) for t in tool_defs]

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        self._step += 1
        self._latest = None
        response: ModelResponse
        if self._step <= len(self._replies):
            response = _load(self._replies[self._step - 1])
        else:
            await off_loop(self._before_request)
            response = await handler(request_context)
            await off_loop(lambda: self._record(request_context.messages[-1], response))
        self._latest = response if self._step >= len(self._replies) else None
        return response

    def _before_request(self) -> None:
        self._host.settle_first()
        self._host.before_request()

    def _show(self, request: ModelMessage) -> None:
        """The prompt, and results that did not come from a tool, such as a complaint about arguments."""
        for part in request.parts:
            if isinstance(part, UserPromptPart):
                self._host.stage_message(user_message(_words(part.content)))
            elif isinstance(part, ToolReturnPart):
                result = {"role": "tool", "tool_call_id": part.tool_call_id, "content": part.model_response_str()}
                self._host.stage_message(result)

    def _record(self, request: ModelMessage, response: ModelResponse) -> None:
        host = self._host
        reply = _as_reply(response)
        with host.lock:
            host.session.memos[Spending].base_url = response.provider_url
            self._show(request)
            host.stage_reply(_name(response), reply)
            tell("reply", host.session, reply)
            host.note(key=self._key, reply=_dump(response))
            host.commit(status="active")

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        attempt = _ToolCall(call.tool_name, lambda: handler(args))
        ours = ToolCall(_identify(ctx.messages, call), call.tool_call_id, call.tool_name, call.args_as_dict(), "openai")
        return attempt.answer(await self._host.acall(ours, attempt, self._given.effects.get(call.tool_name, {})))


def _identify(messages: list[ModelMessage], call: ToolCallPart) -> str:
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            ids = [made.tool_call_id for made in message.tool_calls]
            if call.tool_call_id in ids:
                return f"{_name(message)}.{ids.index(call.tool_call_id) + 1}"
    raise UsageError(
        f"No reply made this call to {call.tool_name}, so a restart could not know it. Let the model call it."
    )
