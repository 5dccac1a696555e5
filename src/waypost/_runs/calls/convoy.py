"""Letting the steps of many async runs share one thread, and their commits one sync.

A step that comes to its commit does not sleep there. It calls the next step that is waiting, which comes to its own
commit and does the same. The innermost writes all their checkpoints in one transaction, and the calls return in turn.
So a commit still returns only once it is on disk, and no thread has to wake another in between.

While more steps wait, those that have ended are reported as the next sync begins. Their loops then work while this
thread sleeps, and the two do not keep taking Python's lock from each other.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from itertools import islice
from typing import Any

from msgspec import Struct

from waypost._base.errors import WaypostError
from waypost._runs.session.events import watchers
from waypost._runs.session.session import Session
from waypost._storage import Storage
from waypost._storage.inbox import LOOK_AGAIN_SECONDS
from waypost._storage.together import Write, commit_together

_MOST_STEPS = 16  # to one sync, and on the stack: each takes about 15 of Python's 1,000 frames


class _Step(Struct):
    session: Session
    work: Callable[[], Any]
    context: contextvars.Context
    future: asyncio.Future[Any]
    result: Any = None
    error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result = self.context.run(self.work)
        except BaseException as error:
            self.error = error


def may_join(session: Session) -> bool:
    """Only if its steps wait for nothing but a SQLite store. PostgreSQL shares its syncs by itself.

    A snapshot waits for files, a child for its parent's lock, and a watcher may send spans over the network.
    """
    return not (session.workspace or session.parent or watchers or session.storage.shared)


class Convoy:
    """For one store. It takes a thread from `pool` for as long as any step is waiting."""

    def __init__(self, pool: Executor) -> None:
        self.pool = pool
        self._lock = threading.Lock()  # for the next two, which event loops use too
        self._waiting: deque[_Step] = deque()
        self._has_thread = False
        self._under_way: list[Session] = []  # the outermost first
        self._writes: list[Write] = []
        self._begun = 0  # how many steps, while those writes have waited
        self._ended: list[_Step] = []  # and not yet reported
        self._has_reported = False  # since the outermost step began
        self._without_mail: set[Session] = set()  # which need not look at their inboxes again
        self._next_look = 0.0  # until this time

    def submit(self, session: Session, work: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        """From the loop of `future`. `work` must take the session's lock, since it may be set apart."""
        step = _Step(session, work, contextvars.copy_context(), future)
        with self._lock:
            if not self._has_thread:
                self.pool.submit(self._run_all)
                self._has_thread = True
            self._waiting.append(step)

    def _run_all(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._has_thread = False
                    self._without_mail = set()
                    return
            self._look_at_inboxes()
            self._has_reported = False
            self._run(self._waiting.popleft())
            is_sync_likely = self._has_reported and self._waiting  # steps that commit nothing must hold up no report
            if not is_sync_likely:
                self._report_ended()

    def _report_ended(self) -> None:
        _report(self._ended)
        self._ended = []
        self._has_reported = True

    def _look_at_inboxes(self) -> None:
        """One query for the next steps, each of which would otherwise make its own."""
        if len(self._waiting) < 2 or self._waiting[0].session in self._without_mail:
            return
        with self._lock:
            sessions = [step.session for step in islice(self._waiting, _MOST_STEPS)]
        self._next_look = time.monotonic() + LOOK_AGAIN_SECONDS
        self._without_mail = set()
        with contextlib.suppress(WaypostError):  # each step then meets that failure itself
            with_mail = sessions[0].storage.inbox.having_items([session.run.number for session in sessions])
            self._without_mail = {session for session in sessions if session.run.number not in with_mail}

    def _run(self, step: _Step) -> None:
        session = step.session
        # This thread may hold that lock already, for another step of the same run.
        if session in self._under_way or not session.lock.acquire(blocking=False):
            self._set_apart(step)
            return
        if session in self._without_mail and session.listener.next_look:  # 0 is for news from this process
            session.listener.next_look = max(session.listener.next_look, self._next_look)
        self._without_mail.discard(session)
        self._under_way.append(session)
        session.guests.share_sync = self._write
        try:
            step.run()
        finally:
            session.guests.share_sync = None
            self._under_way.pop()
            session.lock.release()
        self._ended.append(step)

    def _set_apart(self, step: _Step) -> None:
        try:
            self.pool.submit(_run_alone, step)
        except RuntimeError as error:  # the program is ending. It must not come out of another run's commit
            step.error = error
            self._ended.append(step)

    def _write(self, storage: Storage, statements: Callable[[], None]) -> None:
        write = Write(statements)
        self._writes.append(write)
        while self._writes:  # until this call, or one further in, has committed them
            if self._waiting and self._begun < _MOST_STEPS and len(self._under_way) < _MOST_STEPS:
                self._begun += 1
                self._run(self._waiting.popleft())
            else:
                writes = self._writes
                self._writes = []
                self._begun = 0
                commit_together(storage, writes, before_sync=self._report_ended)
        if write.error:
            raise write.error


def _run_alone(step: _Step) -> None:
    step.run()
    _report([step])


def _report(steps: list[_Step]) -> None:
    """Each loop is woken once."""
    for loop in {step.future.get_loop() for step in steps}:
        with contextlib.suppress(RuntimeError):  # it has been closed
            loop.call_soon_threadsafe(_set_futures, [step for step in steps if step.future.get_loop() is loop])


def _set_futures(steps: list[_Step]) -> None:
    for step in steps:
        if step.error:
            step.future.set_exception(step.error)
        else:
            step.future.set_result(step.result)
