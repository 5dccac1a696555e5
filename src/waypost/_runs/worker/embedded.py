"""The worker for one machine. It needs no server: it asks the store which runs are due."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from waypost._base.errors import StoreDamaged, UsageError, WaypostError, describe, warn
from waypost._base.threads import on_thread
from waypost._effects.invoke import Invocation, invoke
from waypost._runs.access import AnyStore, storage_of
from waypost._runs.options import check_positive
from waypost._runs.worker.submitting import check_queue
from waypost._runs.worker.tries import DIED, Claim, Handler, Tries
from waypost._runs.worker_stint import Stint
from waypost._storage.schedule import Entry

if TYPE_CHECKING:
    import asyncio

_POLL_SECONDS = 0.04
_AFTER_STORE_FAILURE_SECONDS = 1.0


@contextlib.contextmanager
def draining_on_signals(draining: threading.Event) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C drains. A second ends the process at once, which runs survive as any kill."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()

    def handle(*_: object) -> None:
        draining.set()
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _blocking(function: Callable[[str], Any], loop: asyncio.AbstractEventLoop | None) -> Handler:
    """An async function runs on `loop`, or else on the loop that the async tools of sync runs share."""

    def call(id: str) -> None:
        (outcome,) = invoke([Invocation(partial(function, id), {})], loop)
        if outcome.error:
            raise outcome.error

    return call


def tries_for(
    store: AnyStore,
    handler: Callable[[str], Any],
    on_hold: Callable[[str], Any] | None,
    loop: asyncio.AbstractEventLoop | None,
) -> Tries:
    if not callable(handler) or not (on_hold is None or callable(on_hold)):
        raise UsageError("A worker's handler and on_hold are functions of a run's id. Give them without calling.")
    storage_of(store).check_may_wait()
    return Tries(store, _blocking(handler, loop), _blocking(on_hold, loop) if on_hold else None)


class Worker:
    def __init__(
        self,
        store: AnyStore,
        handler: Callable[[str], Any],
        on_hold: Callable[[str], Any] | None,
        queue: str,
        slots: int,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        check_positive("slots", 0 if slots is None else slots, whole=True)
        self._storage = storage_of(store)
        self._queue = check_queue(queue)
        self._slots = slots
        self._tries = tries_for(store, handler, on_hold, loop)
        self._at_work: dict[int, tuple[Stint, Future[None]]] = {}  # by the run's number
        self._suspect: int | None = None
        self._left_alone: dict[int, float] = {}  # until when, by the steady clock, each run that the store failed on
        self._slot_freed = threading.Event()

    def work(self, stop: threading.Event, *, until_idle: bool) -> None:
        """Returns once every run here is at a checkpoint."""
        try:
            while not stop.is_set():
                self._slot_freed.clear()
                self._collect()
                was_idle = not self._at_work
                is_backing_off = until_idle and self._storage.catalog.schedule.is_backing_off(self._queue)
                self._start_due_runs(stop, raising=until_idle)
                if until_idle and was_idle and not self._at_work and not is_backing_off:
                    return
                self._slot_freed.wait(_POLL_SECONDS)
        finally:
            for stint, _ in self._at_work.values():
                stint.hand_back()
            for _, serving in self._at_work.values():
                serving.exception()
            self._collect()

    def _collect(self) -> None:
        for run, (_, serving) in list(self._at_work.items()):
            if serving.done():
                del self._at_work[run]
                if error := serving.exception():  # its claim lapses, and the run is then due again
                    warn(f"The worker could not record how a run stands: {describe(error)}")

    def _start_due_runs(self, stop: threading.Event, *, raising: bool) -> None:
        """A worker outlasts a store that is full or out of reach for a while, unless it is `raising`."""
        if len(self._at_work) >= self._slots:
            return
        try:
            for entry in self._storage.catalog.schedule.due(self._queue):
                if self._may_start(entry) and (claim := self._claim(entry)):
                    self._start(claim, is_suspect=_is_suspect(entry))
                if len(self._at_work) >= self._slots or stop.is_set():
                    return
        except WaypostError as error:
            if raising:
                raise
            warn(f"The worker cannot use its store, and will try again: {error}")
            stop.wait(_AFTER_STORE_FAILURE_SECONDS)

    def _may_start(self, entry: Entry) -> bool:
        if entry.run in self._at_work or time.monotonic() < self._left_alone.get(entry.run, 0):
            return False
        if _is_suspect(entry) and self._suspect in self._at_work:
            return False
        return self._tries.is_free(entry)

    def _claim(self, entry: Entry) -> Claim | None:
        try:
            return self._tries.claim(entry.run)
        except StoreDamaged as error:  # one damaged run must not stop the others
            warn(f"The worker passes over a run: {error}")
            self._left_alone[entry.run] = time.monotonic() + 3600
            return None

    def _start(self, claim: Claim, *, is_suspect: bool) -> None:
        stint = Stint()
        serving = on_thread(partial(self._tries.serve, claim, stint))
        self._at_work[claim.entry.run] = (stint, serving)
        serving.add_done_callback(lambda _: self._slot_freed.set())
        if is_suspect:
            self._suspect = claim.entry.run


def _is_suspect(entry: Entry) -> bool:
    """Workers have died twice with it. Such runs go one at a time, so that the guilty one does not fail the rest."""
    return entry.tries >= 2 and entry.problem == DIED
