"""`Run`: a run while this process owns it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from waypost._base.errors import OpenCall
from waypost._effects.invoke import Outcome, invoke
from waypost._effects.tools import AnyTool
from waypost._journal.fold import Fold
from waypost._journal.reader import check_label
from waypost._runs import branches, handover, holds, signals, stale
from waypost._runs.advance import advance, perform
from waypost._runs.lifecycle import close_session, configure
from waypost._runs.messages import append, send
from waypost._runs.options import UNSET, Assumption, Content, one_verdict
from waypost._runs.requests import build_request
from waypost._runs.session import Session
from waypost._runs.settle import Steps
from waypost._runs.toolkit import Offered
from waypost._runs.views import Position, open_calls
from waypost._runs.working import WorkingState

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Owned(Position):
    """The calls that `Run` and `AsyncRun` share, because they do not touch the disk."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.id = session.run.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}@{self.seq}>"

    @property
    def _fold(self) -> Fold:
        return self._session.fold

    @property
    def seq(self) -> int:
        """The latest checkpoint."""
        return self._session.seq

    @property
    def state(self) -> dict[Any, Any]:
        """Your own plain data. Changes at any depth are saved with the next checkpoint, as differences."""
        return self._session.state

    @state.setter
    def state(self, value: dict[Any, Any]) -> None:
        if value is not self._session.state:
            value = dict(value)
            self._session.state.clear()
            self._session.state.update(value)

    @property
    def open_calls(self) -> list[OpenCall]:
        return open_calls(self._fold, live=bool(self._session.running))

    @property
    def working(self) -> WorkingState:
        """Rules, plan, decisions, artifacts, questions, blocker and next step."""
        return WorkingState(self._session)

    def append(self, *messages: Any) -> None:
        """Stage messages, as dicts or as an SDK's responses, for the next checkpoint."""
        with self._session.lock:
            append(self._session, messages)

    def request(self, tools: Iterable[Offered] = ()) -> dict[str, Any]:
        """The provider's keyword arguments for the context, with the system prompt and the tools' schemas.

        What the provider would refuse is mended or left out, so send this rather than `messages`.
        A dict among `tools` is one of the provider's own, such as its web search, and is passed on as it is.
        """
        with self._session.lock:
            return build_request(self._session, tools)

    def pause(self, reason: str = "it was asked to") -> None:
        """Have `advance` save and raise `RunPaused` at its next safe point. Any thread or handler may call this."""
        self._session.stop_reason = reason or "it was asked to"


class Run(Owned):
    """Made by `Store.run`. Use it as a context manager: leaving the block commits and lets the run go."""

    _loop: asyncio.AbstractEventLoop | None = None  # where async tools run, if not on the shared loop

    def __enter__(self) -> Self:
        signals.watch(self._session)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            self._uninterrupted(close_session, self._session, error)
        finally:
            signals.unwatch(self._session)

    def close(self) -> None:
        """Commit what is staged and let the run go, as leaving the block does."""
        self.__exit__(None, None, None)

    def _uninterrupted(self, work: Callable[..., T], *args: Any, **options: Any) -> T:
        session = self._session
        session.deferring += 1
        try:
            with session.lock:
                return work(*args, **options)
        finally:
            self._stop_deferring()

    def _stop_deferring(self) -> None:
        session = self._session
        session.deferring -= 1
        if session.signal and not session.deferring:
            number, session.signal = session.signal, 0
            raise signals.deliver(number) from None

    def _drive(self, steps: Steps[T]) -> T:
        session = self._session
        outcomes: list[Outcome] = None  # type: ignore[assignment]
        session.deferring += 1
        try:
            while True:
                with session.lock:
                    invocations = steps.send(outcomes)
                if invocations[0].is_effect:
                    outcomes = invoke(invocations, self._loop)
                    continue
                try:
                    self._stop_deferring()
                    outcomes = invoke(invocations, self._loop)
                finally:
                    session.deferring += 1
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            steps.close()
            self._stop_deferring()

    def advance(self, tools: Iterable[Offered] = ()) -> bool:
        """Settle every open tool call and append the results. True while the model is to speak next.

        Raises `RunWaiting` when a call needs a person, `RunPaused` at a budget or deadline, and `ModelRefused`
        if the last reply was a refusal.
        """
        return self._drive(advance(self._session, tools))

    def perform(self, name: str, tool: AnyTool, /, **arguments: Any) -> Any:
        """Call a tool from your own code, through the ledger. Asked again by `name`, it gives the recorded result."""
        return self._drive(perform(self._session, name, tool, arguments))

    def assume(self, name: str, check: Callable[[], Any], *, max_age: float = 60, critical: bool = False) -> Any:
        """Rely on `check()` keeping its value, as `Assumption` describes. Returns the recorded value."""
        return self._drive(stale.assume(self._session, Assumption(name, check, max_age=max_age, critical=critical)))

    def handover(self) -> int:
        """Archive the context and start a fresh one from the journal alone, as soon as no call is open."""
        return self._uninterrupted(handover.on_demand, self._session)

    def overflowed(self, error: BaseException) -> bool:
        """True if `error` is a provider's refusal of the context, too long or otherwise, and the run has mended it.

        It has then handed over, or left out the reasoning that was refused: ask again.
        """
        return self._uninterrupted(handover.overflowed, self._session, error)

    def send(self, text: Content, key: str | None = None) -> bool:
        """Commit a user message, to be delivered once no call is open. False if `key` has been sent before.

        For images and PDFs, `text` is a list of text and `Media`.
        """
        return self._uninterrupted(send, self._session, text, key)

    def checkpoint(self, label: str | None = None) -> int:
        """Commit what is staged, with the workspace. Returns the SEQ once it is on disk."""
        return self._uninterrupted(
            self._session.commit, "checkpoint", label="" if label is None else check_label(label)
        )

    def resolve(
        self, call: str, *, done: Any = UNSET, retry: bool = False, failed: str | None = None, by: str | None = None
    ) -> int:
        """As `Store.resolve`, for a run that you hold."""
        return self._uninterrupted(holds.judge, self._session, call, *one_verdict(done, retry, failed), by)

    def approve(self, call: str, *, by: str | None = None) -> int:
        return self._uninterrupted(holds.judge, self._session, call, "approve", None, by)

    def deny(self, call: str, *, reason: str = "", by: str | None = None) -> int:
        return self._uninterrupted(holds.judge, self._session, call, "deny", reason, by)

    def rewind(self, to: int | str, *, force: bool = False, only: branches.Only = None) -> int:
        """As `Store.rewind`, for a run that you hold."""

        def rewind() -> int:
            deadline = self._fold.setup.deadline
            seq = branches.rewind(self._session, to, force=force, only=only)
            configure(self._session)
            self._session.stage_setup(deadline=deadline)
            return seq

        return self._uninterrupted(rewind)
