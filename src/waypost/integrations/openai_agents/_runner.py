"""`run`: the Runner, restarted where the journal stands.

The Runner drops a call that has no result, and the model then makes it again under a new id. So a restart first
gives it the last reply again, from the journal: handoffs and guardrails take their course, and each call gets its
recorded result or is recovered.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    MaxTurnsExceeded,
    Model,
    ModelBehaviorError,
    ModelResponse,
    RunConfig,
    RunHooks,
    Runner,
    RunResult,
    TResponseInputItem,
    Usage,
)
from agents.models import get_default_model
from agents.models.multi_provider import MultiProvider
from agents.result import RunResultBase
from agents.run_config import DEFAULT_MAX_TURNS, CallModelData, ModelInputData
from agents.usage import deserialize_usage, serialize_usage
from openai._models import construct_type
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent

from waypost._base.errors import UsageError, WaypostError, warn
from waypost._dialects import Reply, ToolCall, answered, calls_in, is_from_model, plain, text_of, user_message
from waypost._dialects.blocks import count_at, kind_of
from waypost._effects.invoke import halt_in
from waypost._effects.results import as_data
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.calls.other_branches import tell_of_other_branches
from waypost._runs.conversation.messages import append
from waypost._runs.session.events import tell
from waypost.integrations._calls import Effects, declared
from waypost.integrations._host import Host, hosting, name_for
from waypost.integrations.openai_agents._context import KeptContext
from waypost.integrations.openai_agents._session import WaypostSession, host_for, items_of, place_of_result
from waypost.integrations.openai_agents._tools import Guard, output_item

_SERVER_SIDE = ("previous_response_id", "auto_previous_response_id", "conversation_id")
_Play = Callable[..., Awaitable[RunResultBase]]  # runs the Runner to its end, with or without streaming


class _CaughtUp(Exception):
    def __init__(self, agent: Agent[Any]) -> None:
        self.agent = agent


class _Recorded(Model):
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
        output: Any = construct_type(type_=list[ResponseOutputItem], value=self._items)
        return ModelResponse(output, Usage(), None)

    async def stream_response(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        events: list[dict[str, Any]] = []
        for index, item in enumerate(self._items):
            if text := text_of(item):
                place = {"item_id": item.get("id"), "output_index": index, "content_index": 0}
                events.append({"type": "response.output_text.delta", "delta": text, "logprobs": []} | place)
        events.append({"type": "response.completed", "response": {"output": self._items}})
        for number, event in enumerate(events):
            yield construct_type(type_=ResponseStreamEvent, value=event | {"sequence_number": number})


def _model_name(agent: Agent[Any], config: RunConfig) -> str:
    """The one that was asked for: the SDK drops the name that a response has."""
    model = config.model or agent.model
    if model is None:
        return get_default_model() if isinstance(config.model_provider, MultiProvider) else ""
    if isinstance(model, str):
        return model.removeprefix("openai/")
    return str(getattr(model, "model", ""))


def _as_reply(items: list[Any], model: str, usage: Usage) -> Reply:
    details = usage.input_tokens_details.model_dump()
    priced = {
        "cache_read_tokens": count_at(details, "cached_tokens"),
        "cache_write_tokens": count_at(details, "cache_write_tokens"),
        "web_searches": sum(kind_of(item) == "web_search_call" for item in items),
    }
    return Reply(items, "openai-responses", model, usage.input_tokens, usage.output_tokens, priced_usage=priced)


def _is_refusal(response: ModelResponse) -> bool:
    return any(map(ItemHelpers.extract_refusal, response.output))


def _outline(items: list[Any]) -> list[str]:
    """The same for a history from the Runner and from the journal, which order results and fields differently."""
    results = [json.dumps(as_data(item), sort_keys=True) for item in items if answered(item)]
    others = [json.dumps(as_data(item), sort_keys=True) for item in items if not answered(item)]
    return others + sorted(results)


class _Turns:
    """One input and the turns that answer it."""

    def __init__(self, host: Host, guard: Guard, key: str, options: dict[str, Any], play: _Play) -> None:
        self._host = host
        self._guard = guard
        self._key = key
        self._options = options
        self._play = play
        self._config: RunConfig = options.pop("run_config")
        self._replays = False
        self._has_reply = False  # the Runner is acting on one
        self._made: list[ToolCall] = []  # the calls of the latest reply
        self._max_turns: int | None = options.pop("max_turns", DEFAULT_MAX_TURNS)
        self._checks_input = False  # input guardrails have yet to pass it
        self._usage: Usage | None = None  # the count that the Runner keeps

    def send(self, items: list[Any]) -> bool:
        """False if the input had been sent and the run has nothing left to do."""
        host = self._host
        with host.lock:
            if any(note.get("key") == self._key for note in host.notes()):
                return host.session.fold.progress.status != "done"
            history = list(items_of(host.session.fold).values())
            if any(map(is_from_model, history)) and _outline(items[: len(history)]) == _outline(history):
                items = items[len(history) :]  # it began with `to_input_list()`
            host.close_reply()
            host.session.draft.deliver()
            if items:
                append(host.session, tuple(items))
            host.note(key=self._key)
            host.commit("message", status="active")
            return True

    def _notes(self) -> list[dict[str, Any]]:
        return [note for note in self._host.notes() if note.get("key") == self._key]

    def _last_note(self) -> dict[str, Any]:
        return self._notes()[-1]

    def _passes(self) -> list[dict[str, Any]]:
        """The notes that `keep_pass` has made for this input."""
        return [note for note in self._host.notes() if note.get("input") == self._key]

    def is_latest(self) -> bool:
        """False if another input has been sent since."""
        keys: list[str] = [note["key"] for note in self._host.notes() if "key" in note]
        return keys[-1] == self._key

    def _turns_left(self) -> int | None:
        """The Runner's `max_turns`, in which a reply that is replayed counts once more."""
        if self._replays and any(note["is_answer"] for note in self._passes()):
            return 1  # an error handler may have answered, and the model must not go on from there
        if self._max_turns is None:
            return None
        notes = self._notes()
        used = sum("reply" in note for note in notes) - sum("removed" in note for note in notes)
        if self._replays:
            return max(self._max_turns - used, 0) + 1
        return max(self._max_turns - used, 0)

    def count_earlier_usage(self, usage: Usage) -> None:
        """Each Runner starts its count at nothing."""
        if usage is not self._usage:
            earlier = [note["usage"] for note in self._notes() if "usage" in note]
            if self._usage is not None:
                usage.add(self._usage)
            elif earlier:
                usage.add(deserialize_usage(earlier[-1]))
            self._usage = usage

    def _skip_passed_input_guardrails(self, agent: Agent[Any]) -> None:
        """Each Runner would take the history for a new input, and check it with the guardrails of its first agent."""
        has_guardrails = bool(agent.input_guardrails or self._config.input_guardrails)
        has_gone_on = bool(self._passes()) or len({note.get("agent") for note in self._notes()} - {None}) > 1
        self._checks_input = has_guardrails and not has_gone_on
        is_after_a_reply = any("reply" in note for note in self._notes()) and not self._replays
        if (has_gone_on or is_after_a_reply) and not self._config.run_handoff_input_guardrails:
            agent.input_guardrails = []
            self._config = dataclasses.replace(self._config, input_guardrails=None)

    async def finish(self, agent: Agent[Any]) -> RunResultBase:
        fold = self._host.session.fold
        last = self._last_note()
        if "agent" in last:
            speaker = self._guard.named(last["agent"])
            if speaker is None:
                raise UsageError(f"No handoff leads to the agent {last['agent']!r}, which spoke last. Start from it.")
            agent = speaker
        if "reply" in last:
            start, stop = last["span"]
            self._expect(last["reply"], fold.messages[start:stop])
            self._replays = True
            before = self._history(start)
            try:
                return await self._run(agent, before, model=_Recorded(fold.messages[start:stop]))
            except _CaughtUp as caught:
                self._replays = False
                agent = caught.agent
        await off_loop(self._pass_on_news)
        return await self._run(agent, self._history(len(fold.messages)))

    def _filtered(self) -> list[dict[str, Any]]:
        """The notes that `keep_filtered` has made for this input."""
        return [note for note in self._host.notes() if note.get("filtered_for") == self._key]

    def _history(self, stop: int) -> list[Any]:
        """What the model is to see of the messages before `stop`."""
        filtered = [note for note in self._filtered() if note["until"] <= stop]
        start = filtered[-1]["until"] if filtered else 0
        later = [item for place, item in items_of(self._host.session.fold).items() if start <= place < stop]
        return [*filtered[-1]["items"], *later] if filtered else later

    def keep_filtered(self, agent: Agent[Any], items: list[Any]) -> None:
        """After a handoff, note what its filter has left of the history, if that is not all of it."""
        with self._host.lock:
            last = self._last_note()
            if "reply" not in last or last["agent"] == agent.name:
                return
            until = len(self._host.session.fold.messages)
            is_kept = any(note["until"] >= last["span"][1] for note in self._filtered())
            if not is_kept and _outline(plain(items)) != _outline(self._history(until)):
                self._host.note(filtered_for=self._key, until=until, items=as_data(plain(items)))

    def _reject_reply(self) -> None:
        """Replaying a reply that the Runner cannot use would fail for ever. The next attempt asks the model again."""
        host = self._host
        last = self._last_note()
        with host.lock:
            if not host.session.fold.progress.pending:
                host.close_reply()
                host.note(key=self._key, agent=last["agent"], removed=[0] if self._made else last["span"])
                host.commit(status="active")

    def _pass_on_news(self) -> None:
        with self._host.lock:
            self._host.settle_first()
            tell_of_other_branches(self._host.session)
            self._host.session.draft.deliver()

    async def _run(self, agent: Agent[Any], items: list[Any], **changes: Any) -> RunResultBase:
        asked = 0
        theirs = self._config.call_model_input_filter

        async def before_model(data: CallModelData[Any]) -> ModelInputData:
            nonlocal asked
            self._has_reply = False
            asked += 1
            if asked > 1:
                await off_loop(lambda: self.keep_results(data.model_data.input))
                await off_loop(self.keep_pass)
                await off_loop(lambda: self.keep_filtered(data.agent, data.model_data.input))
            if self._replays:
                if asked > 1:
                    raise _CaughtUp(data.agent)
                return data.model_data
            await off_loop(self._host.before_request)
            filtered = theirs(data) if theirs else data.model_data
            return filtered if isinstance(filtered, ModelInputData) else await filtered

        self._skip_passed_input_guardrails(agent)
        config = dataclasses.replace(self._config, call_model_input_filter=before_model, **changes)
        options: dict[str, Any] = self._options | {"hooks": _Hooks(self, self._options.get("hooks") or RunHooks())}
        try:
            return await self._play(agent, items, run_config=config, max_turns=self._turns_left(), **options)
        except MaxTurnsExceeded as error:
            error.message = f"Max turns ({self._max_turns}) exceeded"  # not those that were left
            error.args = (error.message,)
            raise
        except Exception as error:
            if halt := halt_in(error):
                raise halt from None
            if isinstance(error.__cause__, WaypostError):  # the SDK wraps what a tool raises
                raise error.__cause__ from None
            if isinstance(error, ModelBehaviorError) and self._has_reply:
                await off_loop(self._reject_reply)
            raise

    def _expect(self, name: str, items: list[Any]) -> None:
        self._guard.calls = []
        for item in items:
            self._guard.calls += calls_in(item, name, len(self._guard.calls))
        self._made = self._guard.calls.copy()

    def keep_results(self, items: list[Any]) -> None:
        """Stage the results that no tool gave, as of a handoff or a guardrail, and those with images or files."""
        host = self._host
        session = self._host.session
        with host.lock:
            latest = {item.get("call_id"): item for item in map(plain, items) if answered(item)}
            for call in list(session.draft.open_calls):
                nothing = {"type": "function_call_output", "call_id": call.provider_id, "output": "Done."}
                if call in self._made:
                    host.stage_message(latest.get(call.provider_id, nothing))
            kept = {note.get("place") for note in host.notes()}
            for place in range(session.fold.progress.reply_at, len(session.fold.messages)):
                for call in (c for c in self._made if c.provider_id in answered(session.fold.messages[place])):
                    result = host.result(call.id)
                    if result and result.native and place not in kept:
                        host.note(place=place, output=result.native)

    def keep_output(self, provider_id: str, output: Any) -> None:
        """A tool's guardrails have passed its result, or put `output` in its place."""
        with self._host.lock:
            fold = self._host.session.fold
            place = place_of_result(fold, provider_id, self._last_note()["span"][1])
            kept = [note["output"] for note in self._host.notes() if note.get("place") == place and "output" in note]
            if place is not None and kept[-1:] != [output]:
                self._host.note(place=place, output=output)

    def keep_pass(self, *, is_answer: bool = False) -> None:
        """The Runner has gone past the latest reply, or has answered with it, so its guardrails have passed."""
        with self._host.lock:
            last = self._last_note()
            if "reply" not in last:
                return
            is_needed = last.get("guarded") or self._checks_input or (is_answer and self._made)
            note = {"passed": last["reply"], "input": self._key, "is_answer": is_answer}
            if is_needed and note not in self._passes():
                self._host.note(**note)
            self._checks_input = False

    def _may_be_withheld(self, agent: Agent[Any], items: list[Any]) -> bool:
        checks_output = bool(agent.output_guardrails or self._config.output_guardrails)
        if any(map(calls_in, items)):
            return checks_output and agent.tool_use_behavior != "run_llm_again"
        return checks_output or self._checks_input

    def keep_reply(self, agent: Agent[Any], response: ModelResponse, usage: Usage) -> None:
        self._has_reply = True
        if self._replays:
            return
        host = self._host
        name = os.urandom(6).hex()
        items = as_data(response.to_input_items())
        reply = _as_reply(items, _model_name(agent, self._config), response.usage)
        totals = serialize_usage(dataclasses.replace(usage, request_usage_entries=[]))
        is_guarded = self._may_be_withheld(agent, items)
        with host.lock:
            start = len(host.session.fold.messages)
            host.stage_reply(name, reply)
            if _is_refusal(response):
                host.stage_refusal()
            tell("reply", host.session, reply)
            span = [start, start + len(items)]
            self._guard.context.keep()
            host.note(key=self._key, reply=name, agent=agent.name, span=span, usage=totals, guarded=is_guarded)
            host.commit(status="active" if is_guarded else None)
        self._expect(name, items)


class _Hooks(RunHooks[Any]):
    """The user's hooks, each after ours."""

    def __init__(self, turns: _Turns, theirs: RunHooks[Any]) -> None:
        self._turns = turns
        self._theirs = theirs
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(theirs, name))

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        self._turns.count_earlier_usage(context.usage)
        await self._theirs.on_agent_start(context, agent)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Any, result: Any) -> None:
        if isinstance(tool, FunctionTool) and tool.tool_output_guardrails:
            output = as_data(output_item(tool, result)["output"])
            await off_loop(lambda: self._turns.keep_output(context.tool_call_id, output))
        await self._theirs.on_tool_end(context, agent, tool, result)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        await off_loop(lambda: self._turns.keep_reply(agent, response, context.usage))
        await self._theirs.on_llm_end(context, agent, response)


async def run(
    agent: Agent[Any],
    input: str | list[TResponseInputItem],
    *,
    session: WaypostSession,
    effects: Effects | None = None,
    key: str | None = None,
    **options: Any,
) -> RunResult:
    """As `Runner.run`. Call it again with the same input after a crash or a hold, and it carries on.

    Raises `RunWaiting` when a call needs a person. That includes tools with `needs_approval`.

    Args:
        agent: The agent that starts. It and those that it hands off to are left unchanged.
        input: The user's text, or a list of input items.
        session: The `WaypostSession` whose run records it all.
        effects: By tool name, an effect class or options of `@waypost.tool`. Any other tool is `external`.
        key: The input is sent once for each key, by default the input itself. To say the same twice, give keys.
        options: Those of `Runner.run`, such as `context`, `max_turns`, `hooks` and `run_config`.
    """
    return await answer(agent, input, session, effects, key, options, Runner.run)  # type: ignore[return-value]


async def answer(
    agent: Agent[Any],
    input: str | list[TResponseInputItem],
    session: WaypostSession,
    effects: Effects | None,
    key: str | None,
    options: dict[str, Any],
    play: _Play,
) -> RunResultBase:
    if not isinstance(session, WaypostSession):
        raise UsageError(f"session is a {type(session).__name__}. Pass WaypostSession(store, id).")
    if not isinstance(input, str | list):
        raise UsageError("The input is neither text nor a list of items. To resume, pass the first input again.")
    if given := [name for name in _SERVER_SIDE if options.get(name)]:
        raise UsageError(f"With {given[0]} the provider keeps the history, and the journal cannot. Remove it.")
    config = options.pop("run_config", None) or RunConfig()
    config = RunConfig(**config) if isinstance(config, dict) else config
    limits = (getattr(settings, "limit", None) for settings in (session.session_settings, config.session_settings))
    if config.session_input_callback or any(limit is not None for limit in limits):
        raise UsageError("A restart needs the whole session. Trim what the model sees with call_model_input_filter.")
    known = declared(effects)
    items = [user_message(input)] if isinstance(input, str) else plain(input)
    async with hosting(lambda: host_for(session)) as host:
        host.session.driver.shown_characters = sys.maxsize  # after a restart the model sees what it saw before
        name = _name_input(host, items, key)
        context = KeptContext(host, name, options.get("context"))
        guard = Guard(host, known, config, context)
        turns = _Turns(host, guard, name, options | {"run_config": config}, play)
        if not await off_loop(lambda: turns.send(items)) and key is None:
            warn(f"Run {session.session_id} has answered this input before. To send it again, pass a new key=.")
        context.restore()
        result = await turns.finish(guard.agent(agent))
        await off_loop(lambda: _end(host, turns, result))
    original = guard.originals.get(id(result.last_agent), result.last_agent)
    setattr(result, "_last_agent" if isinstance(result, RunResult) else "current_agent", original)
    return result


def _name_input(host: Host, items: list[Any], key: str | None) -> str:
    if key is not None:
        return name_for(key)
    as_given = name_for(items)
    is_stored = any(note.get("key") == as_given for note in host.notes())  # as earlier releases named every input
    if is_stored or not any(map(answered, items)):
        return as_given
    return name_for(_outline(items))


def _end(host: Host, turns: _Turns, result: RunResultBase) -> None:
    if asking := getattr(result, "interruptions", None):
        raise UsageError(
            f"{asking[0].name} asks for an approval that waypost cannot keep. Give its HostedMCPTool an "
            "on_approval_request, or connect to the server with `mcp_servers`."
        )
    turns.keep_results(result.to_input_list())
    turns.keep_pass(is_answer=True)
    with host.lock:
        finished = turns.is_latest() and not (host.session.draft.open_calls or host.session.fold.progress.pending)
        if finished and (not host.session.draft.is_empty() or host.session.fold.progress.status != "done"):
            host.commit(status="done")
