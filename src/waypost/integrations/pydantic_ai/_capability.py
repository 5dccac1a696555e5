"""`WaypostCapability`, and the hooks of one `agent.run`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

from pydantic_ai import AbstractToolset, AgentRunResult, RunContext, ToolDefinition, exceptions
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    CombinedCapability,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_core import to_jsonable_python

from waypost._base.errors import RunPaused, RunWaiting, UsageError
from waypost._dialects import ToolCall, user_message
from waypost._effects.results import as_data
from waypost._effects.tools import OUTSIDE
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.options import RunOptions
from waypost._runs.session.events import tell
from waypost._runs.session.spending import Spending
from waypost.integrations._calls import Effects, declared, is_read, warn_of_misspellings
from waypost.integrations._host import AnyStore, Host, check_setup, hosting, name_for
from waypost.integrations._program_data import ProgramData
from waypost.integrations.pydantic_ai._calls import Execution, ToolExecution, WatchedToolset, asked_for_retry
from waypost.integrations.pydantic_ai._compaction import (
    compacted_since,
    drop_compaction_request,
    latest_summary,
    restore_history,
)
from waypost.integrations.pydantic_ai._messages import as_reply, dump, load, reply_name, words
from waypost.integrations.pydantic_ai._outputs import OutputExecution, OutputRejected
from waypost.integrations.pydantic_ai._traces import Traces

_FRAMEWORK = "pydantic-ai"
_REJECTED_BEFORE = "it has taken effect once for this input, and then its result was rejected"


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
        key: Names this `agent.run` within the run. By default its prompt and its history do.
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
        replay = _Replay(self._settings)
        return CombinedCapability([_Outermost(replay), replay])


class _Outermost(AbstractCapability[Any]):
    """Raises a hold or a pause again outside the `wrap_run` of other capabilities, wherever ours was listed."""

    def __init__(self, replay: _Replay) -> None:
        self._replay = replay

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        with self._replay.halting():
            return await handler()


class _Replay(AbstractCapability[Any]):
    """The capability for one `agent.run`."""

    def __init__(self, given: _Settings) -> None:
        self._given = given
        self._step = 0  # how many replies the framework has been given
        self._latest: ModelResponse | None = None  # the journal's last reply, while the framework acts on it
        self._current: ModelResponse | None = None  # the reply that it acts on, once the journal has that
        self._halt: RunWaiting | RunPaused | None = None
        self._rejected_outputs: set[str] = set()  # the output functions that took effect, but gave no answer

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        given = self._given
        id = given.run(ctx) if callable(given.run) else given.run
        async with hosting(lambda: Host(given.store, id, _FRAMEWORK, given.options)) as self._host:
            self._traces = Traces(ctx.usage, ProgramData(ctx.deps, self._host.session.secrets))
            self._host.drop_notices()
            self._names = self._name_run(ctx)
            self._replies = self._recorded()
            try:
                with self.halting():
                    result = await handler()
            except exceptions.UnexpectedModelBehavior:
                await off_loop(self._reject_reply)
                raise
            await off_loop(lambda: self._finish(result.all_messages()[-1]))
            return result

    @contextlib.contextmanager
    def halting(self) -> Iterator[None]:
        """A hold or a pause stands, whatever another capability's error handler has made of it."""
        if self._halt:
            raise self._halt
        try:
            yield
        except (RunWaiting, RunPaused) as halt:
            self._halt = halt
            raise
        except Exception:
            if not self._halt:
                raise
        if self._halt:
            raise self._halt

    def _name_run(self, ctx: RunContext[Any]) -> dict[str, str]:
        """`key` names this `agent.run`. So does `turn`, and better, if its history has a reply of this journal.

        A history processor can make a history of any length, and of another length after a restart.
        """
        if self._given.key is not None:
            return {"key": name_for(self._given.key)}
        prompt = to_jsonable_python(ctx.prompt, bytes_mode="base64", fallback=str)
        names = {"key": name_for(prompt, len(ctx.messages))}
        known = {note.get("name") for note in self._host.notes()}
        for distance, message in enumerate(reversed(ctx.messages)):
            if isinstance(message, ModelResponse) and reply_name(message) in known:
                return names | {"turn": name_for(prompt, reply_name(message), distance)}
        return names

    def _recorded(self) -> list[dict[str, Any]]:
        """The note of each reply to this `agent.run`."""
        replies = []
        for note in self._host.notes():
            by = "turn" if "turn" in note and "turn" in self._names else "key"
            if note[by] != self._names[by]:
                continue
            if "reply" in note:
                replies.append(note)
            elif replies:  # it was rejected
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
                result = host.result(f"{reply_name(reply)}.{number}")
                if result and not asked_for_retry(result) and not is_read(self._given.effects, call.tool_name):
                    return
            host.close_reply()
            host.note(**self._names)
            host.commit(status="active")

    def _finish(self, last: ModelMessage) -> None:
        host = self._host
        is_refused = self._current is not None and self._current.finish_reason == "content_filter"
        with host.lock:
            if self._step <= len(self._replies) and host.session.fold.progress.status == "done":
                return
            self._show(last)
            if is_refused:
                host.commit("failure", status="failed")
            else:
                host.commit(status="paused" if host.session.draft.open_calls else "done")

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        effects = self._given.effects
        warn_of_misspellings(effects, (tool.name for tool in tool_defs))
        return [t if is_read(effects, t.name) else dataclasses.replace(t, sequential=True) for t in tool_defs]

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return WatchedToolset(toolset)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        self._latest = None
        self._current = None
        is_replay = self._step < len(self._replies)
        summary = latest_summary(ctx.messages)
        with self.halting():
            if not is_replay:
                await off_loop(self._before_request)
            try:
                response = await handler(request_context)
            except exceptions.SkipModelRequest as skip:
                response = skip.response
        if is_replay:
            response = load(self._replies[self._step]["reply"])
            drop_compaction_request(ctx)
        else:
            await off_loop(lambda: self._record(request_context.messages[-1], response, compacted_since(ctx, summary)))
        self._traces.deps.skip_changes()  # those of hooks and validators, which a replay runs again
        self._step += 1
        self._current = response
        self._latest = response if self._step >= len(self._replies) else None
        return response

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._step < len(self._replies) and "compacted" in self._replies[self._step]:
            restore_history(ctx, self._replies[self._step]["compacted"])
            request_context.messages = list(ctx.messages)
        return request_context

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """A replay stops here, once history processors have run and queued messages have been delivered."""
        if self._step < len(self._replies):
            raise exceptions.SkipModelRequest(ModelResponse([]))
        return request_context

    def _before_request(self) -> None:
        self._host.settle_first()
        self._host.before_request()

    def _show(self, request: ModelMessage) -> None:
        """The prompt, and results that did not come from a tool, such as a complaint about arguments."""
        for part in request.parts:
            if isinstance(part, UserPromptPart):
                self._host.stage_message(user_message(words(part.content)))
            elif isinstance(part, ToolReturnPart):
                result = {"role": "tool", "tool_call_id": part.tool_call_id, "content": part.model_response_str()}
                self._host.stage_message(result)

    def _record(self, request: ModelMessage, response: ModelResponse, compacted: dict[str, Any] | None) -> None:
        host = self._host
        reply = as_reply(response)
        detail = {"name": reply_name(response), "reply": dump(response)}
        if compacted:
            detail["compacted"] = compacted
        with host.lock:
            host.session.memos[Spending].base_url = response.provider_url
            self._show(request)
            host.stage_reply(reply_name(response), reply)
            if response.finish_reason == "content_filter":
                host.stage_refusal()
            tell("reply", host.session, reply)
            host.note(**self._names, **detail)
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
        options = self._given.effects.get(call.tool_name, {})
        execution = ToolExecution(ctx, self._traces, lambda: handler(args), tool_def, options)
        return await self._settle(_as_call(ctx.messages, call, call.tool_name), execution, options)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: WrapOutputProcessHandler
    ) -> Any:
        """An output function is a tool like any other."""
        name = output_context.function_name or "output"
        if not output_context.has_function or is_read(self._given.effects, name):
            return await handler(output)
        if self._current is None or ctx.partial_output:
            raise UsageError(
                f"run_stream calls the output function {name} before the reply is whole, so the ledger cannot have "
                f'it. If it has no outside effects, declare effects={{"{name}": "read"}}. Else use run_stream_events.'
            )
        if output_context.tool_call:
            call = _as_call([self._current], output_context.tool_call, name)
        else:
            call = ToolCall(f"{reply_name(self._current)}.output", None, name, {"output": as_data(output)}, "")
        options = self._given.effects.get(name, {})
        effect = options.get("effect", "external")
        if name in self._rejected_outputs and effect in OUTSIDE:  # to answer at all, the model has to call it again
            with self.halting():
                await off_loop(lambda: self._host.hold_as_repeat(call, effect, _REJECTED_BEFORE))
        execution = OutputExecution(ctx, self._traces, lambda: handler(output), name)
        try:
            return await self._settle(call, execution, options)
        except OutputRejected:
            self._rejected_outputs.add(name)
            raise

    async def _settle(self, call: ToolCall, execution: Execution, options: dict[str, Any]) -> Any:
        with self.halting():
            return execution.answer(await self._host.acall(call, execution, options))


def _as_call(messages: list[ModelMessage], call: ToolCallPart, tool: str) -> ToolCall:
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            ids = [made.tool_call_id for made in message.tool_calls]
            if call.tool_call_id in ids:
                id = f"{reply_name(message)}.{ids.index(call.tool_call_id) + 1}"
                return ToolCall(id, call.tool_call_id, tool, call.args_as_dict(), "openai")
    raise UsageError(f"No reply made this call to {tool}, so a restart could not know it. Let the model call it.")
