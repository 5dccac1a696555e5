"""The time that this process loses to a hosted runtime's service. An evaluation does not count it as the agent's."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator


class OutageClock:
    """It runs while any of its causes lasts."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._causes: set[object] = set()
        self._since = 0.0
        self._seconds = 0.0
        self._on_change: Callable[[bool], object] | None = None

    def begin(self, cause: object, since: float | None = None) -> None:
        """`since` is by the steady clock, for an outage that shows only once a request has timed out."""
        with self._lock:
            was_running = bool(self._causes)
            self._causes.add(cause)
            if not was_running:
                self._since = max(self._since, since or time.monotonic())
                self._tell()

    def end(self, cause: object) -> None:
        with self._lock:
            if self._causes == {cause}:
                self._seconds = self.seconds()
                self._since = time.monotonic()
                self._causes.clear()
                self._tell()
            self._causes.discard(cause)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        cause = object()
        self.begin(cause)
        try:
            yield
        finally:
            self.end(cause)

    def seconds(self) -> float:
        """Within the latest `watched` block."""
        with self._lock:
            is_counting = self._causes and self._on_change
            return self._seconds + (time.monotonic() - self._since if is_counting else 0.0)

    @contextlib.contextmanager
    def watched(self, on_change: Callable[[bool], object]) -> Iterator[None]:
        """Count from 0. `on_change` hears at once whether there is an outage, and again whenever that changes."""
        with self._lock:
            self._seconds = 0.0
            self._since = time.monotonic()
            self._on_change = on_change
            self._tell()
        try:
            yield
        finally:
            with self._lock:
                self._seconds = self.seconds()
                self._on_change = None

    def _tell(self) -> None:
        if self._on_change:
            self._on_change(bool(self._causes))


outages = OutageClock()  # each attempt has a process of its own
