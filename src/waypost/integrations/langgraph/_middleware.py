"""`WaypostMiddleware`: the tool calls of a LangChain agent or a `ToolNode`, through the ledger."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from waypost._base.errors import ToolFailed, UsageError
from waypost._dialects import ToolCall
from waypost._effects.tools import OUTSIDE
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.session.events import tell
from waypost.integrations._calls import Effects, FrameworkCall, declared, is_read, warn_of_misspellings
from waypost.integrations._host import Result, in_thread, name_for
from waypost.integrations.langgraph._bare_calls import Declaration
from waypost.integrations.langgraph._direct_writes import DirectWrites
from waypost.integrations.langgraph._saver import WaypostSaver, threads_of
from waypost.integrations.langgraph._signals import bubbling_up
from waypost.integrations.langgraph._thread import (
    Thread,
    Threads,
    as_reply,
    is_from_provider,
    is_placeholder,
    message_name,
)
from waypost.integrations.langgraph._watch import Watch

Answer = ToolMessage | Command[Any]
_UNFINISHED_READ = "This call did not finish. If it ran an agent, some of that agent's calls may have taken effect."


def _saver(config: Mapping[str, Any]) -> WaypostSaver:
    saver = config.get("__pregel_checkpointer")
    if not isinstance(saver, WaypostSaver):
        raise UsageError("WaypostMiddleware needs the graph's journal. Pass checkpointer=WaypostSaver(store).")
    if config.get("__pregel_durability") == "exit":
        raise UsageError('With durability="exit" no reply is saved before its tools run. Use "async" or "sync".')
    return saver


def _is_functional(config: Mapping[str, Any]) -> bool:
    """In a `@task` or an `@entrypoint`, whose checkpoint is made before the model is asked."""
    with contextlib.suppress(KeyError):
        config["__pregel_read"]("__previous__")  # a channel that only an entrypoint has
        return True
    return False


def _calls_of(message: AIMessage, position: int) -> Iterator[ToolCall]:
    name = message_name(message, position)
    for number, call in enumerate(message.tool_calls, 1):
        yield ToolCall(f"{name}.{number}", call["id"], call["name"], call["args"], "openai")


def _messages_of(state: Any) -> list[Any]:
    if isinstance(state, list):
        return state
    found = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
    return found if isinstance(found, list) else []


def _message(call: ToolCall, text: str, *, done: bool) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call.provider_id, name=call.tool, status="success" if done else "error")


def _text_of(answer: Any) -> str:
    if isinstance(answer, list):
        return "".join(map(_text_of, answer))
    if isinstance(answer, Command):
        return _text_of([message for message in _messages_of(answer.update) if isinstance(message, ToolMessage)])
    return str(answer.text) if isinstance(answer, ToolMessage) else ""


class _ToolCall(FrameworkCall):
    suspensions = (GraphBubbleUp,)

    def __init__(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any], effects: dict[str, dict[str, Any]]
    ) -> None:
        super().__init__()
        self._effects = effects
        self._request = request
        self._handler = handler
        self.config = request.runtime.config["configurable"]
        self.saver = _saver(self.config)
        self._writes = DirectWrites(self.config, self.saver.serde)
        self._answer: tuple[Any, bool] | None = None  # and whether it is for the parent graph

    def prepare(self, thread: Thread) -> ToolCall:
        """Wait until the call may join the queue. It gets the id that every replay gives it."""
        self._thread = thread
        wanted = self._request.tool_call
        messages = _messages_of(self._request.state)
        effect = self._effects.get(wanted["name"], {}).get("effect", "external")
        is_functional = _is_functional(self.config)
        thread.await_saved(self.config["checkpoint_map"].values())
        if is_functional and effect in OUTSIDE:
            thread.await_task_result(wanted["name"], wanted["id"] or "")
        with thread.lock:
            thread.show(messages)
            if not thread.history.has_ledger:
                thread.record(ledger=True)
        id = f"{name_for(self.config.get('checkpoint_ns'), wanted['id'])}.1"  # if no reply in the state has it
        for position in reversed(range(len(messages))):
            made = list(_calls_of(messages[position], position)) if isinstance(messages[position], AIMessage) else []
            if same := [call for call in made if call.provider_id == wanted["id"]]:
                mine = max(same, key=lambda call: (call.tool, call.args) == (wanted["name"], wanted["args"]))
                id = mine.id
                in_turn = [call for call in made if not is_read(self._effects, call.tool)]
                thread.await_arrival(in_turn[: in_turn.index(mine)] if mine in in_turn else ())
                break
        self._call = ToolCall(id, wanted["id"], wanted["name"], wanted["args"], "openai")
        if effect in OUTSIDE:
            is_nested = is_functional or len(self.config["checkpoint_map"]) > 1
            thread.check_input(self._call, effect, self.config["checkpoint_ns"], is_nested=is_nested)
        return self._call

    def _drop_work(self) -> None:
        self._thread.drop_work_under(self.config["checkpoint_ns"])

    def run(self) -> str:
        try:
            with Watch(self._request, self._effects, self._drop_work).watching(), self._writes.listening():
                answer = self._handler(self._request)
        except ParentCommand as command:
            return self._took(command.args[0], for_parent=True)
        return self._took(answer)

    async def arun(self) -> str:
        try:
            with Watch(self._request, self._effects, self._drop_work).watching(), self._writes.listening():
                answer = await self._handler(self._request)
        except ParentCommand as command:
            return self._took(command.args[0], for_parent=True)
        return self._took(answer)

    def before_outcome(self) -> None:
        self._writes.stage(self._thread, self._call.id)

    def _took(self, answer: Any, *, for_parent: bool = False) -> str:
        self._answer = (answer, for_parent)
        try:
            self.native = [*self._thread.dump(self.saver.serde, answer), for_parent]
        except TypeError:  # the effect has happened, so its text must still be recorded
            self.native = None
        if isinstance(answer, ToolMessage) and answer.status == "error":
            raise ToolFailed(_text_of(answer))
        return _text_of(answer)

    def answer(self, result: Result) -> Answer:
        if not result.done:
            self._drop_work()
        self._thread.record_dropped_work()
        self._writes.replay(self._thread, self._call.id)
        if self._answer is None and result.native:
            kind, data, for_parent = result.native
            self._answer = (self.saver.serde.loads_typed((kind, data)), for_parent)
        if self._answer is None:
            return _message(self._call, result.text, done=result.done)
        if self._answer[1]:
            raise ParentCommand(self._answer[0])
        return self._answer[0]  # type: ignore[no-any-return]


class WaypostMiddleware(AgentMiddleware[Any, Any, Any]):
    """Commits each reply before its tools start, and takes every call through the ledger of a `WaypostSaver`.

    Args:
        effects: By tool name, an effect class or options of `@waypost.tool`. Any other tool is `external`.
    """

    def __init__(self, *, effects: Effects | None = None) -> None:
        super().__init__()
        self._effects = declared(effects)
        self._declaration = Declaration(self._effects)

    def _threads(self, config: Mapping[str, Any]) -> Threads:
        saver = _saver(config)
        self._declaration.savers.add(saver)
        return threads_of(saver)

    def _check_names(self, request: ModelRequest[Any]) -> None:
        """A tool that is a dict runs at the provider."""
        warn_of_misspellings(self._effects, (tool.name for tool in request.tools if not isinstance(tool, dict)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Answer]) -> Answer:
        """Answer `request` with its recorded result, or else run `handler` between an intent and an outcome."""
        with bubbling_up():
            attempt = _ToolCall(request, handler, self._effects)
            # Recast inside as well, so that the saver is given the very error that the program will get.
            with self._threads(attempt.config).use_thread(attempt.config["thread_id"]) as thread, bubbling_up():
                call = attempt.prepare(thread)
                return attempt.answer(thread.call(call, attempt, self._effects.get(call.tool, {})))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Answer]]
    ) -> Answer:
        """As `wrap_tool_call`, for an async graph."""
        with bubbling_up():
            attempt = _ToolCall(request, handler, self._effects)
            async with self._threads(attempt.config).ause_thread(attempt.config["thread_id"]) as thread:
                with bubbling_up():
                    call = await in_thread(attempt.prepare, thread)
                    result = await thread.acall(call, attempt, self._effects.get(call.tool, {}))
                    return await off_loop(lambda: attempt.answer(result))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Check the run's budget, and give each call in `request` a result, before `handler` asks the model."""
        self._check_names(request)
        config = get_config()["configurable"]
        with bubbling_up(), self._threads(config).use_thread(config["thread_id"]) as thread, bubbling_up():
            if recorded := _recorded_answer(thread, request, config):
                return recorded
            return _heard(thread, handler(_with_every_result(thread, request, self._effects, config)))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        """As `wrap_model_call`, for an async graph."""
        self._check_names(request)
        config = get_config()["configurable"]
        with bubbling_up():
            async with self._threads(config).ause_thread(config["thread_id"]) as thread:
                with bubbling_up():
                    if _ends_in_an_answer(request):
                        recorded = await in_thread(_recorded_answer, thread, request, config)
                        if recorded:
                            return recorded
                    whole = await off_loop(lambda: _with_every_result(thread, request, self._effects, config))
                    return _heard(thread, await handler(whole))


def _ends_in_an_answer(request: ModelRequest[Any]) -> bool:
    messages = _messages_of(request.state)
    last = messages[-1] if messages else None
    return isinstance(last, AIMessage) and bool(last.id) and not last.tool_calls


def _recorded_answer(
    thread: Thread, request: ModelRequest[Any], config: Mapping[str, Any]
) -> ModelResponse[Any] | None:
    """For an input that has had its answer. With its own id, the message takes its own place in the state."""
    if not _ends_in_an_answer(request):
        return None
    thread.await_saved(config["checkpoint_map"].values())  # the saver is the one that sees the input
    if not thread.history.is_answered:
        return None
    return ModelResponse(_messages_of(request.state)[-1:], request.state.get("structured_response"))


def _heard(thread: Thread, response: ModelResponse[Any]) -> ModelResponse[Any]:
    replies = [message for message in response.result if isinstance(message, AIMessage)]
    if not all(map(is_from_provider, replies)):  # the saver will not know that a model gave it
        thread.session.draft.count_unpriced()
    tell("reply", thread.session, as_reply(replies[-1]) if replies else None)
    return response


def _with_every_result(
    thread: Thread, request: ModelRequest[Any], effects: dict[str, dict[str, Any]], config: Mapping[str, Any]
) -> ModelRequest[Any]:
    """New input after a crash makes LangGraph drop the open calls. The model must not just make them again."""
    session = thread.session
    is_outermost = len(config["checkpoint_map"]) == 1
    messages = _without_placeholders(request.messages)
    whole: list[AnyMessage] = []
    for position, message in enumerate(messages):
        whole.append(message)
        if not (isinstance(message, AIMessage) and message.tool_calls):
            continue
        after = position + 1
        while after < len(messages) and isinstance(messages[after], ToolMessage):
            after += 1
        answered = [getattr(result, "tool_call_id", None) for result in messages[position + 1 : after]]
        if len(answered) == len(message.tool_calls) and not session.fold.progress.pending:
            continue
        for call in _calls_of(message, position):
            if call.id in session.running:
                continue
            if session.draft.pending(call.id):
                thread.abandon(call)
            if call.provider_id not in answered:
                unknown = _UNFINISHED_READ if is_read(effects, call.tool) else "This call was not run."
                result = thread.result(call.id) or Result(False, unknown, None)
                whole.append(_message(call, result.text, done=result.done))
    if is_outermost and not session.running:
        thread.settle_first()  # those of a sub-agent are in no message of this state
    thread.before_request()
    return request.override(messages=whole)


def _without_placeholders(messages: list[AnyMessage]) -> list[AnyMessage]:
    """Those for calls that could not be parsed stay, since the ledger has nothing to put in their place."""
    kept: list[AnyMessage] = []
    calls: list[str | None] = []
    for message in messages:
        if isinstance(message, AIMessage):
            calls = [call["id"] for call in message.tool_calls]
        if not (isinstance(message, ToolMessage) and message.tool_call_id in calls and is_placeholder(message)):
            kept.append(message)
    return kept
