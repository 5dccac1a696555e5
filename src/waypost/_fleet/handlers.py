"""Running a handler on Temporal's workers. What is due is decided as for the embedded worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from waypost._fleet.endings import AGAIN, OVER, asleep_for
from waypost._fleet.run_driver import StopRequest
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.worker.embedded import tries_for
from waypost._runs.worker_stint import Stint

_WHILE_BUSY_SECONDS = 0.5


class HandlerDriver:
    """Calls `handler` for the runs that `Store.submit` has given to `queue`."""

    def __init__(
        self, store: Store, handler: Callable[[str], Any], on_hold: Callable[[str], Any] | None, queue: str
    ) -> None:
        self._storage = storage_of(store)
        self._tries = tries_for(store, handler, on_hold, None)
        self.queue = queue

    def handle(self, run: int, stop: StopRequest) -> str:
        """Call the handler if the run is due, and say when to look at it again."""
        schedule = self._storage.catalog.schedule
        if schedule.queue_of(run) != self.queue:
            return OVER
        if claim := self._tries.claim(run):
            stint = Stint()
            stop.then(lambda _: stint.hand_back())
            self._tries.serve(claim, stint)
        entry = schedule.entry(run)
        if entry is None or entry.due is None:
            return OVER
        seconds = entry.due - self._storage.now()
        if seconds > 0:
            return asleep_for(seconds)
        return AGAIN if claim else asleep_for(_WHILE_BUSY_SECONDS)
