"""A run whose loop belongs to a framework: its replies are journalled here, and its calls go through `settle`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3
from msgspec.structs import replace

from waypost._base.codec import encode
from waypost._base.errors import RunPaused, RunWaiting, UsageError
from waypost._base.threads import on_thread_soon
from waypost._dialects import Reply, ToolCall, answered
from waypost._dialects.prices import has_price
from waypost._effects.results import as_data
from waypost._effects.tools import AnyTool
from waypost._journal.extensions import FRAMEWORK
from waypost._journal.fold import Fold
from waypost._journal.kinds import EffectClass, Kind, Status
from waypost._journal.notes import CallOutcome, NativeResult, private_data, private_note
from waypost._journal.records import TOOL, USER, Pending
from waypost._runs.access import session_of, sync_store
from waypost._runs.api.aio import AsyncStore
from waypost._runs.api.store import Store
from waypost._runs.calls.async_drive import async_drive, off_loop, to_the_end
from waypost._runs.calls.drive import drive
from waypost._runs.calls.job import CallJob, Steps
from waypost._runs.calls.settle import settle
from waypost._runs.calls.waiting import hold_run, waiting
from waypost._runs.inbox.taking import take_inbox
from waypost._runs.options import RunOptions, check_options
from waypost._runs.session.driver import loop_policy_for
from waypost._runs.session.events import tell
from waypost._runs.session.limits import check_budget
from waypost._runs.session.spending import Spending
from waypost._runs.session.standing import open_calls
from waypost.integrations._calls import FrameworkCall

T = TypeVar("T")
AnyStore = Store | AsyncStore
_OWN_LOOP_ONLY = ("policy", "context_window", "handover_turns", "archive", "rules", "assumptions", "start_from")


async def in_thread(work: Callable[..., T], *args: Any) -> T:
    """For work that may wait for a lease or a save. In a pool, waiters could keep out what they wait for."""
    return await to_the_end(asyncio.wrap_future(on_thread_soon(lambda: work(*args))))


def opened(store: AnyStore) -> Store:
    return sync_store(store)


def check_setup(store: AnyStore, options: RunOptions) -> None:
    if not isinstance(store, Store | AsyncStore):
        # Never quoted: it is most likely a URL, with a password.
        raise UsageError(f"A {type(store).__name__} is not a store. Pass waypost.Store(), with any path or URL in it.")
    check_options(options)
    if given := [name for name in _OWN_LOOP_ONLY if options.get(name)]:
        raise UsageError(f"{given[0]} has no effect in a framework, which runs the loop itself. Remove it.")


def name_for(*identity: Any) -> str:
    """A short name that a restart arrives at again."""
    return blake3(encode(identity)).hexdigest(6)


class Result(NamedTuple):
    done: bool
    value: Any
    native: Any  # None if a person, `reconcile` or another branch supplied the result

    @property
    def text(self) -> str:
        if self.value is None:
            return "Done."
        return self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False, default=repr)


class _Queue:
    """First come, first served, for threads and tasks alike."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: Future[None] = Future()
        self._last.set_result(None)

    @contextlib.contextmanager
    def place(self) -> Iterator[Future[None]]:
        """Gives the future that ends when it is this place's turn."""
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        with self._lock:
            ahead = self._last
            self._last = mine
        try:
            yield ahead
        finally:
            ahead.add_done_callback(lambda _: mine.set_result(None))


# Inside an effect, such as a sub-agent: the queue of its own calls, which must not wait for it to end.
_inner: ContextVar[tuple[Host, _Queue] | None] = ContextVar("waypost_queue", default=None)


def _why_not(fold: Fold, framework: str) -> str:
    if fold.progress.context:  # starting afresh here would do the finished work again
        return f"was handed over, and {framework} cannot follow. Rewind it to before that"
    owner = FRAMEWORK.of(fold.setup) or ("another loop" if fold.progress.turn else framework)
    return f"belongs to {owner}, not to {framework}. Use another id" if owner != framework else ""


class Host:
    """Owns the run from construction to `close`. Whatever stages or commits must hold `lock`."""

    def __init__(self, store: AnyStore, id: str, framework: str, options: RunOptions) -> None:
        self.run = opened(store).run(id, **options)
        self.session = session = session_of(self.run)
        self.framework = framework
        self.lock = session.lock
        self._queue = _Queue()
        self._arrivals: dict[str, threading.Event] = {}
        self._results: dict[str, Result] = {}
        self._natives: dict[str, Any] = {}
        self._notes_read = 0
        if problem := _why_not(session.fold, framework):
            self.run.close()
            raise UsageError(f"Run {id} {problem}.")
        session.draft.extend(FRAMEWORK, framework)
        session.driver.policy = loop_policy_for(session.fold.setup)

    def close(self, error: BaseException | None = None) -> None:
        self.run.__exit__(None, None if isinstance(error, RunWaiting | RunPaused) else error, None)
        if isinstance(error, RunWaiting) and error.run == self.run.id:
            error.seq = self.session.seq

    def notes(self) -> list[dict[str, Any]]:
        """What the integration has recorded for itself, on this branch."""
        return private_data(self.session.fold.notes, self.framework)

    def note(self, **detail: Any) -> None:
        self.session.draft.note(private_note(self.framework, detail))

    def commit(self, kind: Kind = "step", *, files: bool = True, status: Status | None = None) -> None:
        session = self.session
        if any(pending.hold for pending in session.fold.progress.pending):
            status = None
        idle = not session.running  # else the files may be half changed
        session.commit(kind, files=files and idle, state=idle, status=status)

    def drop_notices(self) -> None:
        """For frameworks that keep the model's context themselves. The log has the same news for people."""
        self.session.draft.drop_notices()

    def before_request(self) -> None:
        """The model is about to be asked. Raises `RunPaused` at a budget or deadline."""
        with self.lock:
            if not self.session.running:
                self.check_limits()
            tell("request", self.session)

    def check_limits(self) -> None:
        """Raises `RunPaused` at a budget or deadline, and `UsageError` if a cost budget cannot be kept."""
        take_inbox(self.session)
        self.session.pause_if_stopping()
        self._recall_missing_price()
        check_budget(self.session)

    def _recall_missing_price(self) -> None:
        """A chat has a new owner for each turn, and none of them would see two replies that have no price."""
        session = self.session
        setup = session.fold.setup
        progress = session.fold.progress
        spending = session.memos[Spending]
        if not (setup.cost_budget and progress.unpriced) or spending.unpriced_model is not None:
            return
        model = setup.versions.get("model", "")
        if not progress.cost or not has_price(model, spending.base_url):
            session.draft.count_unpriced(model)

    def stage_reply(self, name: str, reply: Reply, *, is_paid: bool = True) -> None:
        """Its calls get the ids `name.1`, `name.2` and so on. One that the program wrote itself is not paid for."""
        draft = self.session.draft
        reply = replace(reply, messages=as_data(reply.messages))
        if not is_paid:
            reply = replace(reply, input_tokens=0, output_tokens=0)
        elif not (reply.input_tokens or reply.output_tokens):
            draft.count_unpriced(reply.model)
        draft.set_setback()
        draft.add_reply(reply, name=name, signed=False)
        draft.change_setup(dialect=reply.dialect)
        if reply.model:
            draft.set_version("model", reply.model)

    def stage_refusal(self) -> None:
        """The reply just staged is a refusal, and so no answer: it cannot make the run `done`."""
        self.session.draft.set_setback("refused", 1)

    @property
    def is_refused(self) -> bool:
        """Whether the conversation ends in a refusal."""
        return self.session.fold.progress.setback == "refused"

    def stage_message(self, message: dict[str, Any]) -> None:
        """The user's words, or a result that the framework made itself. One that answers no open call is known."""
        session = self.session
        ids = answered(message)
        if ids and not any(call.provider_id in ids for call in session.draft.open_calls):
            return
        session.draft.add_message(as_data(message), TOOL if ids else USER)
        session.draft.find_open_calls()

    def result(self, id: str) -> Result | None:
        """The outcome of a call that this branch has settled."""
        with self.lock:
            notes = self.session.fold.notes
            for note in notes[self._notes_read :]:
                if note.kind == NativeResult.KIND:
                    native = NativeResult.of(note)
                    self._natives[native.call] = native.result
                elif note.kind == CallOutcome.KIND:
                    outcome = CallOutcome.of(note)
                    native_form = self._natives.pop(outcome.call, None)
                    self._results[outcome.call] = Result(outcome.status == "done", outcome.result, native_form)
            self._notes_read = len(notes)
            return self._results.get(id)

    def call(self, call: ToolCall, attempt: FrameworkCall, options: dict[str, Any]) -> Result:
        """The call's recorded outcome, or else the one that it comes to now. Raises `RunWaiting` for a hold."""
        tool = attempt.as_tool(call.tool, options, is_async=False)
        with self._place(call, tool) as ahead:
            ahead.result()
            return drive(self.session, self._settle(call, tool, attempt))

    async def acall(self, call: ToolCall, attempt: FrameworkCall, options: dict[str, Any]) -> Result:
        tool = attempt.as_tool(call.tool, options, is_async=True)
        with self._place(call, tool) as ahead:
            await asyncio.wrap_future(ahead)
            return await async_drive(self.session, self._settle(call, tool, attempt))

    def hold_as_repeat(self, call: ToolCall, effect: EffectClass, reason: str) -> None:
        """Raises `RunWaiting`, unless the call has begun or ended, or a person has let it through."""
        session = self.session
        with self.lock:
            pending = session.draft.pending(call.id)
            if self.result(call.id) or (pending and (pending.cleared or pending.stage != "new")):
                return
            held = pending or Pending(call.id, call.tool, effect=effect, args=as_data(call.args))
            is_new = session.draft.hold(held, "repeat", reason)
            raise hold_run(session, f"{call.tool}: {reason}", is_new=is_new, files=not session.running)

    def abandon(self, call: ToolCall) -> None:
        """The framework has gone past a pending call. One that had begun is in doubt; any other is refused."""
        drive(self.session, self._settle(call, None, FrameworkCall()))

    def settle_first(self) -> None:
        """Before a lone agent asks its model anything new, no call may be left pending.

        A tool's wait and a child's hold are no calls. They end with the call that they belong to.
        """
        draft = self.session.draft
        pendings = self.session.fold.progress.pending
        for id in dict.fromkeys(pending.of_call or pending.id for pending in pendings):
            own = draft.pending(id)  # a read has none
            same = (call for call in draft.open_calls if call.id == id)
            self.abandon(next(same, ToolCall(id, None, own.tool if own else "read", {}, "openai")))

    def close_reply(self) -> None:
        """Give a result to each call that the framework never came to, as after a tripped guardrail."""
        self.settle_first()
        for call in list(self.session.draft.open_calls):
            self.abandon(call)

    def arrival(self, id: str) -> threading.Event:
        """Set once the call has its place among those that run one at a time."""
        return self._arrivals.setdefault(id, threading.Event())

    async def drain(self) -> None:
        """A cancelled framework may leave an effect running behind it, whose outcome must still be recorded."""
        with self._queue.place() as ahead:
            await to_the_end(asyncio.wrap_future(ahead))

    @contextlib.contextmanager
    def _place(self, call: ToolCall, tool: AnyTool) -> Iterator[Future[None]]:
        if tool.effect == "read":
            with _Queue().place() as now:
                yield now
            return
        inner = _inner.get()
        token = _inner.set((self, _Queue()))
        try:
            with (inner[1] if inner and inner[0] is self else self._queue).place() as ahead:
                self.arrival(call.id).set()
                yield ahead
        finally:
            _inner.reset(token)

    def _settle(self, call: ToolCall, tool: AnyTool | None, attempt: FrameworkCall) -> Steps[Result]:
        session = self.session
        session.check_open()
        if not self.result(call.id):
            take_inbox(session)
        if known := self.result(call.id):
            return known
        if tool and tool.effect != "read":
            self._check_may_start(call)
        problem = "" if tool else "The conversation went on before this call could finish."
        with contextlib.closing(settle(session, CallJob(session, call, tool, problem))) as steps:
            outcomes: Any = None
            while True:
                # Another agent of the same run may have replied since, so the call need not be the last reply's.
                session.draft.reopen(call)
                try:
                    invocations = steps.send(outcomes)
                except StopIteration:
                    break
                finally:
                    session.draft.find_open_calls()
                outcomes = yield invocations
                if isinstance(outcomes[0].error, attempt.suspensions):
                    steps.close()
                    self._suspend(call)
                    raise outcomes[0].error
                attempt.before_outcome()
                if attempt.native is not None:
                    session.draft.note(NativeResult(call=call.id, result=attempt.native))
                    attempt.native = None
        known = self.result(call.id)
        assert known
        return known

    def _check_may_start(self, call: ToolCall) -> None:
        if self._is_behind_a_hold(call):
            raise waiting(self.session)
        if not self.session.running:
            self.session.pause_if_stopping()

    def _is_behind_a_hold(self, call: ToolCall) -> bool:
        session = self.session
        if not session.fold.progress.pending or session.draft.pending(call.id):
            return False
        return any(other.is_hold for other in open_calls(session.fold, live=bool(session.running)))

    def _suspend(self, call: ToolCall) -> None:
        """The tool itself asked to be run again from its start, so that is no repeat. It keeps its key."""
        if pending := self.session.draft.pending(call.id):
            self.session.draft.set_pending(replace(pending, stage="new", cleared=True))
            self.commit("pause", status="paused")


@contextlib.asynccontextmanager
async def hosting(open: Callable[[], Host]) -> AsyncIterator[Host]:
    """Own a run for the length of an `async with`, without blocking the loop."""
    hosts: list[Host] = []
    error = None
    try:
        await in_thread(lambda: hosts.append(open()))
        yield hosts[0]
    except BaseException as raised:
        error = raised
        raise
    finally:
        if hosts:
            try:
                await hosts[0].drain()
            finally:
                await off_loop(lambda: hosts[0].close(error))
