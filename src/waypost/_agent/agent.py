"""`Agent`: the ready-made loop, over the same calls that a loop of your own would make."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack

from waypost._agent.asking import ask
from waypost._agent.events import Event
from waypost._agent.file_tools import FILE_TOOLS, read_output
from waypost._agent.instructions import instructions_for
from waypost._agent.models import ANTHROPIC_REPLY_TOKENS, Model, Provider
from waypost._agent.output import InvalidOutput, OutputType
from waypost._agent.repeats import check_for_repeats
from waypost._agent.shell import shell_tool
from waypost._base.errors import OpenCall, RunPaused, RunWaiting, UsageError, WaypostError
from waypost._base.text import sendable
from waypost._dialects import DIALECTS, Json, ToolCall, text_of
from waypost._dialects.complaints import complaint_of
from waypost._dialects.intake import user_parts
from waypost._dialects.prices import has_price
from waypost._effects.decide import NEEDS_APPROVAL
from waypost._effects.tools import AnyTool
from waypost._runs import replies
from waypost._runs.advance import checkpoint_if_due, no_price, settle_next
from waypost._runs.handover import check_own_loop
from waypost._runs.lifecycle import open_session
from waypost._runs.options import Budget, Content, RunOptions, check_positive
from waypost._runs.run import Run
from waypost._runs.sandboxed import is_episode
from waypost._runs.session import Session
from waypost._runs.store import Store
from waypost._runs.toolkit import Offered, Toolkit, toolkit_for
from waypost._runs.views import RunView
from waypost._runtimes.host import HostRuntime
from waypost._runtimes.interface import Runtime

if TYPE_CHECKING:
    from waypost._runs.aio import AsyncStore

Confirm = Callable[[OpenCall], bool | str | None]


class AgentOptions(RunOptions, total=False):
    message: Content | None
    message_key: str | None


class Agent:
    """A model with tools. One agent can drive any number of runs, also at once.

    Args:
        model: `PROVIDER:NAME`, where the provider is `anthropic`, `openai` or `openai-responses`.
        tools: Yours. One with the name of a built-in tool replaces it. A dict is one of the provider's own
            tools, such as its web search.
        store: A `Store` or `AsyncStore`; by default `Store()`.
        system: The system prompt. A run with a workspace has a default one, and its AGENTS.md is added to either.
        output: A type that pydantic can validate. The answer must then fit it, and the result has it as `output`.
        confirm: Called in place for a call that needs approval. True approves it, False or a reason denies it,
            and None leaves it waiting.
        file_tools: Whether a run with a workspace gets the tools to read, write, edit and search it.
        shell: Whether it gets `shell`: with approval for each command (`"ask"`), without (`"allow"`), or not.
        reply_tokens: The limit on one reply.
        model_options: More parameters of the request, such as `thinking` or `reasoning`.
        client: The SDK's sync client, if its environment variables are not enough.
        retries: How often to ask again when the provider is busy, down or breaks off.
        silence_seconds: How long the provider may send nothing before it is asked again: by default 300 for
            Anthropic and 600 for the others. A timeout that is set on `client` wins.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        tools: Iterable[Offered] = (),
        store: Store | AsyncStore | None = None,
        system: Any = None,
        output: Any = None,
        confirm: Confirm | None = None,
        file_tools: bool = True,
        shell: Literal["ask", "allow", "off"] = "ask",
        reply_tokens: int | None = None,
        model_options: Mapping[str, Any] | None = None,
        client: Any = None,
        retries: int = 7,
        silence_seconds: float | None = None,
    ) -> None:
        if shell not in ("ask", "allow", "off"):
            raise UsageError(f"shell is {shell!r:.60}. Use 'ask', 'allow' or 'off'.")
        check_positive("reply_tokens", reply_tokens, whole=True)
        if not isinstance(model, Model):
            model = Provider(str(model), client, silence_seconds=silence_seconds)
        self._model: Model = model
        self._model_options = dict(model_options or {})
        self._toolkit = Toolkit([*tools, *(self._model_options.pop("tools", None) or ())])
        self._output = None if output is None else OutputType(output)
        self._confirm = confirm
        self._given_store = store
        self._system = system
        self._file_tools = file_tools
        self._shell = shell
        self._reply_tokens = reply_tokens
        self._retries = retries

    @property
    def _store(self) -> Store:
        store = self._given_store = self._given_store or Store()
        store = store if isinstance(store, Store) else store._opened()
        if isinstance(self._model, Provider) and self._model.secrets:  # for this agent's runs alone
            store = copy.copy(store)
            store._secrets = store._secrets | self._model.secrets
        return store

    def run(self, id: str, **options: Unpack[AgentOptions]) -> RunView:
        """Create or resume a run, and drive it until the model has finished. The result has the `answer`.

        Takes the options of `Store.run`, and `message` and `message_key` for `Run.send`.
        Raises `RunWaiting` when a person is needed, `RunPaused` at a budget or deadline, and `ModelRefused`.
        """
        opened: list[Run] = []
        for _ in self._events(id, options, opened.append):
            pass
        return self._result(opened[0])

    def _result(self, run: Run) -> RunView:
        view = self._store.read(run.id, run.seq)
        if self._output:
            view._parse_output = self._output.parse
        return view

    def stream(self, id: str, **options: Unpack[AgentOptions]) -> Iterator[Event]:
        """As `run`, event by event. Waiting and pausing are events here, not exceptions."""
        return _ending_in_events(id, self._events(id, options, lambda _: None))

    async def arun(self, id: str, **options: Unpack[AgentOptions]) -> RunView:
        """As `run`. Async tools run on this event loop. If it is cancelled, the run saves and pauses first."""
        from waypost._agent.bridge import from_thread
        from waypost._runs.aio import off_loop

        opened: list[Run] = []
        async with contextlib.aclosing(from_thread(lambda hook: self._events(id, options, hook), opened)) as events:
            async for _ in events:
                pass
        return await off_loop(lambda: self._result(opened[0]))

    def astream(self, id: str, **options: Unpack[AgentOptions]) -> AsyncIterator[Event]:
        """As `stream`, for `async for`."""
        from waypost._agent.bridge import from_thread

        return from_thread(lambda hook: _ending_in_events(id, self._events(id, options, hook)), [])

    def _events(self, id: str, given: AgentOptions, on_open: Callable[[Run], None]) -> Generator[Event, None, None]:
        options: Any = {name: value for name, value in given.items() if value is not None}
        message, key = options.pop("message", None), options.pop("message_key", None)
        if message is not None:
            user_parts(message, "message", self._model.dialect)
        self._check_priced(options.get("budget"))
        options = {"system": self._system} | options | {"dialect": self._model.dialect}
        options["versions"] = {**options.get("versions", {}), "model": self._model.name}
        with self._open(id, options) as run:
            on_open(run)
            run._session.drive_with(self._model.name, self._base_url)
            if message is not None:
                run.send(message, key)
            if not run._fold.messages:
                raise UsageError(f"Run {id} has nothing to do. Give it a goal or a message.")
            yield Event("start", id, run.turn)
            yield from self._instruct(run)
            with self._runtime(run) as runtime:
                if runtime and self._shell == "ask" and run.answer is None:
                    yield Event("notice", "Each shell command will wait for approval, unless the shell is allowed.")
                yield from self._loop(run, self._tools_for(run, runtime))
        yield Event("done", run.answer or "", run.turn)

    @property
    def _base_url(self) -> str | None:
        return getattr(self._model, "base_url", None)

    def _check_priced(self, budget: Budget | None) -> None:
        name = self._model.name.partition(":")[2]
        if isinstance(budget, Budget) and budget.cost and not has_price(name, self._base_url):
            raise no_price(self._model.name)

    def _instruct(self, run: Run) -> Iterator[Event]:
        """AGENTS.md is read once for each opening, so that the provider's cache of the prompt holds."""
        session = run._session
        if session.fold.progress.ending == "cut" and run.answer is not None:  # as format 1 recorded a cut reply
            replies.note_setback(session, "cut", "the reply reached its token limit")
        self._judge_answer(run)
        if run.answer is not None and not self._output:
            return
        schema = self._output.schema if self._output else None
        text, notice = instructions_for(
            has_system=run.system is not None, workspace=run.workspace, output_schema=schema
        )
        session.stage_setup(instructions=sendable(session.secrets.hide(text)), typed_answer=self._output is not None)
        if notice:
            yield Event("notice", notice)

    def _judge_answer(self, run: Run) -> None:
        if self._output is None or (answer := run.answer) is None:
            return
        try:
            self._output.parse(answer)
        except InvalidOutput as problem:
            replies.note_setback(run._session, "invalid", str(problem))
        else:
            replies.clear_setback(run._session)

    def _open(self, id: str, options: RunOptions) -> contextlib.AbstractContextManager[Run]:
        def refuse_others(session: Session) -> None:
            if is_episode(session):
                raise UsageError(f"Run {id} is an episode, whose commands must not run on the host. Use EpisodeAgent.")
            check_own_loop(id, session.fold.setup, "carry it on")

        return Run(open_session(self._store._storage, self._store._secrets, id, options, prepare=refuse_others))

    def _file_tools_for(self, run: Run) -> list[AnyTool]:
        return [*FILE_TOOLS] if run.workspace else []

    @contextlib.contextmanager
    def _runtime(self, run: Run) -> Iterator[Runtime | None]:
        if run.workspace is None or self._shell == "off" or "shell" in self._toolkit.by_name:
            yield None
            return
        session = run._session
        with contextlib.closing(HostRuntime(run.workspace, session.owner_tag, session.storage.secrets)) as runtime:
            yield runtime

    def _tools_for(self, run: Run, runtime: Runtime | None) -> list[Offered]:
        built_in: list[AnyTool] = self._file_tools_for(run) if self._file_tools else []
        if runtime:
            built_in.append(shell_tool(runtime, approve=self._shell == "ask"))
        built_in += [read_output, *run.working.tools]
        return [*self._toolkit.given, *(tool for tool in built_in if tool.name not in self._toolkit.by_name)]

    def _loop(self, run: Run, tools: list[Offered]) -> Iterator[Event]:
        context = run._fold.progress.context
        while True:
            yield from self._settle_calls(run, tools)
            if not run.advance(tools):
                return
            if run._fold.progress.context != context:
                context = run._fold.progress.context
                yield Event("handover", _handed_over(run), run.turn)
            yield from self._take_turn(run, tools)

    def _settle_calls(self, run: Run, tools: list[Offered]) -> Iterator[Event]:
        if not run._session.open:
            return
        while run._session.open:
            try:
                yield from _settle_calls(run, tools)
            except RunWaiting as waiting:
                if not self._ask_for_approval(run, waiting):
                    raise
        run._uninterrupted(check_for_repeats, run._session)

    def _ask_for_approval(self, run: Run, waiting: RunWaiting) -> bool:
        """False if the run is to go on waiting."""
        holds = waiting.holds
        if self._confirm is None or waiting.run != run.id or not holds:
            return False
        toolkit = run._session.toolkit
        if not all(hold.status == NEEDS_APPROVAL and toolkit and hold.tool in toolkit.by_name for hold in holds):
            return False
        for hold in holds:
            verdict = self._confirm(hold)
            if verdict is None:
                return False
            if verdict is True:
                run.approve(hold.id)
            else:
                run.deny(hold.id, reason=verdict if isinstance(verdict, str) else "")
        return True

    def _take_turn(self, run: Run, tools: list[Offered]) -> Iterator[Event]:
        request = run.request(tools) | self._model_options | self._reply_limit(run)
        try:
            response = yield from ask(run, self._model, request, self._retries)
        except WaypostError as error:
            if run.overflowed(error):
                return
            _save(run)
            if complaint_of(error) and run._fold.progress.context:
                raise _with_way_out(run, error) from error
            raise
        turn = run.turn
        run.append(response)
        if run.turn == turn:
            yield from _after_staging(run, Event("discard", replies.last_setback(run._session), turn + 1))
            return
        self._judge_answer(run)
        said = "".join(map(text_of, run._fold.messages[run._fold.progress.reply_at :]))
        yield from _after_staging(run, Event("reply", said, run.turn))

    def _reply_limit(self, run: Run) -> Json:
        """A model that has spent all its tokens on reasoning gets twice as many."""
        parameter = DIALECTS[self._model.dialect].reply_limit_parameter
        tokens = self._reply_tokens
        progress = run._fold.progress
        if progress.setback == "cut_silent" and progress.setbacks:
            tokens = (tokens or self._model_options.get(parameter) or ANTHROPIC_REPLY_TOKENS) * 2**progress.setbacks
        return {parameter: tokens} if tokens else {}


def _handed_over(run: Run) -> str:
    said = f"handover {run._fold.progress.context}: the context was archived, and a fresh one begins"
    last = run._fold.last
    return f"{said} ({last.reason})" if last.kind == "handover" else said


def _with_way_out(run: Run, error: WaypostError) -> WaypostError:
    return WaypostError(
        f"{error} A handover has not cured this, so look at the goal, the rules, the system prompt, the tools and "
        f"the model's options. `waypost handover {run.id}` starts another fresh context, and a rewind to before "
        "the handover brings the old one back."
    )


def _save(run: Run) -> None:
    """A failure of the model spoils nothing that is staged, so the steps that a policy has not committed are kept."""
    run._uninterrupted(checkpoint_if_due, run._session, now=True)


def _after_staging(run: Run, event: Event) -> Iterator[Event]:
    """A consumer may stop at any event. The reply is whole and paid for, so a stop here keeps it."""
    run._session.mark_boundary()
    yield event


def _settle_calls(run: Run, tools: list[Offered]) -> Iterator[Event]:
    session = run._session
    heard: list[tuple[ToolCall, str, bool]] = []
    session.listener = lambda *result: heard.append(result)

    def event(kind: str, call: ToolCall, text: str = "") -> Event:
        return Event(kind, text, run.turn, OpenCall(call.id, call.tool, call.args, "pending"))

    while session.open:
        first = session.open[0]
        yield from _after_staging(run, event("call", first))
        run._drive(settle_next(session, toolkit_for(session, tools)))
        for call, text, failed in heard:
            if call is not first:  # a read that overlapped
                yield event("call", call)
            yield from _after_staging(run, event("error" if failed else "result", call, text))
        heard.clear()


def _ending_in_events(id: str, events: Iterator[Event]) -> Generator[Event, None, None]:
    try:
        yield from events
    except RunWaiting as waiting:
        if waiting.run != id:  # one that a tool drives
            raise
        yield from (Event("waiting", hold.reason, call=hold) for hold in waiting.holds)
    except RunPaused as paused:
        yield Event("paused", str(paused))
