"""Driving `delegate` calls at once, each on a thread, under the sync and the async driver alike."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from typing import Any

from waypost._base.errors import RunNotFound, RunPaused, RunWaiting
from waypost._base.threads import on_thread
from waypost._effects.invoke import Invocation
from waypost._runs.calls.drive import drive
from waypost._runs.calls.job import Steps
from waypost._runs.calls.waiting import hold_run
from waypost._runs.due import needs_parent, outlook
from waypost._runs.inbox.taking import take_inbox
from waypost._runs.session.limits import pause_if_spent
from waypost._runs.session.relatives import Relatives
from waypost._runs.session.session import Session

AT_ONCE = 16
_POLL_SECONDS = 0.05
_LOOK_AT_HELD_SECONDS = 0.25

Attempt = Callable[[], Steps[Any]]


def side_by_side(session: Session, calls: Mapping[str, Attempt]) -> Steps[dict[str, Any]]:
    """Take each call as far as it goes. Returns their results by id, if all of them have one."""
    team = _Team(session, calls)
    (outcome,) = yield [Invocation(team.work, {}, is_effect=True)]
    if outcome.error:
        raise outcome.error
    if team.errors:
        raise team.errors[0]
    if team.paused or team.to_start:
        session.pause_if_stopping()
        pause_if_spent(session)
        session.pause(team.stopping_for or str(team.paused[0]).rstrip("."))
    if team.others_holds:
        raise team.others_holds[0]
    if team.held:
        raise hold_run(session, "its children wait")
    return team.results


class _Team:
    def __init__(self, session: Session, calls: Mapping[str, Attempt]) -> None:
        self._session = session
        self._calls = calls
        self._at_work: dict[futures.Future[Any], str] = {}
        self._restarted_at: dict[str, int] = {}  # by call, its child's SEQ when it was last started again
        self._next_look = 0.0
        self.to_start = list(calls)
        self.held: list[str] = []
        self.results: dict[str, Any] = {}
        self.errors: list[BaseException] = []
        self.paused: list[RunPaused] = []
        self.others_holds: list[RunWaiting] = []  # of runs that a tool drives by itself
        self.stopping_for = ""

    def work(self) -> None:
        """Returns once no call is at work, and none can get further."""
        try:
            while self._start_some():
                done, _ = futures.wait(self._at_work, _POLL_SECONDS, futures.FIRST_COMPLETED)
                for future in done:
                    self._collect(future)
                self._look_around()
        except BaseException:
            self._stop_children("its parent has stopped")
            raise

    def _start_some(self) -> bool:
        session = self._session
        most = session.options.get("max_children") or AT_ONCE
        while self.to_start and len(self._at_work) < most and not (self.errors or self.stopping_for):
            id = self.to_start.pop(0)
            self._at_work[on_thread(partial(drive, session, self._calls[id]()))] = id
        return bool(self._at_work)

    def _collect(self, future: futures.Future[Any]) -> None:
        id = self._at_work.pop(future)
        error = future.exception()
        if error is None:
            self.results[id] = future.result()
        elif isinstance(error, RunWaiting) and error.run == self._session.run.id:
            self.held.append(id)
        elif isinstance(error, RunWaiting):
            self.others_holds.append(error)
        elif isinstance(error, RunPaused):
            self.paused.append(error)
        else:
            self.errors.append(error)

    def _look_around(self) -> None:
        """The parent has no other safe point while its children work."""
        session = self._session
        with session.lock:
            take_inbox(session)
            if session.is_stopping():
                self.stopping_for = self.stopping_for or session.stop.reason or "its deadline has passed"
            elif self.paused and session.fold.last.kind == "pause":  # one of the calls has paused the parent itself
                self.stopping_for = self.stopping_for or session.fold.last.reason
            if self.stopping_for:
                self._stop_children(self.stopping_for)
            elif not self._at_work or time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + _LOOK_AT_HELD_SECONDS
                self._restart_those_released()

    def _stop_children(self, reason: str) -> None:
        for child in list(self._session.memos[Relatives].children.values()):
            child.stop.reason = child.stop.reason or reason

    def _restart_those_released(self) -> None:
        for id in self.held.copy():
            if self._is_released(id):
                self.held.remove(id)
                self.to_start.append(id)

    def _is_released(self, id: str) -> bool:
        session = self._session
        pending = session.draft.pending(id)
        if pending is None:  # a person has given it an outcome
            return True
        own = [each for each in session.fold.progress.pending if id in (each.id, each.of_call)]
        own_holds = [each for each in own if each.hold and not (each.of_call and each.child)]
        if own_holds:
            return any(hold.wake_at and hold.wake_at <= session.storage.now() for hold in own_holds)
        if not session.draft.copies_of_holds(id):
            return not any(each.hold for each in session.fold.progress.pending if not each.of_call)
        with contextlib.suppress(RunNotFound):
            child = session.storage.catalog.find(pending.child).number
            if needs_parent(outlook(session.storage, child)) and self._is_news(id, session.storage.catalog.head(child)):
                session.draft.drop_copies_of_holds(id)
                return True
        return False

    def _is_news(self, id: str, seq: int) -> bool:
        """A call that was started again and moved nothing is not started once more."""
        is_news = self._restarted_at.get(id) != seq
        self._restarted_at[id] = seq
        return is_news
