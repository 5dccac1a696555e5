"""A *stint* is one worker's time with one run. The handler opens the run itself, and the opening finds it here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Protocol

from waypost._storage import Storage

DRAINING = "its worker is draining"


class _Stop(Protocol):
    reason: str
    hands_back: bool


class Stint:
    """With `retries`, the worker calls the handler again after a failure, so the run stays queued."""

    def __init__(self, *, retries: bool = True) -> None:
        self.retries = retries
        self.is_draining = False
        self._stops: list[_Stop] = []

    def watch(self, stop: _Stop) -> None:
        self._stops.append(stop)
        if self.is_draining:
            self.hand_back()

    def hand_back(self) -> None:
        """Have the run stop at its next safe point, and stay due."""
        self.is_draining = True
        for stop in self._stops:
            stop.hands_back = True
            stop.reason = stop.reason or DRAINING


_stints: dict[tuple[str, str], Stint] = {}  # by store and run, since a handler may use a `Store` of its own


def stint_of(storage: Storage, id: str) -> Stint | None:
    return _stints.get((str(storage.folder), id)) if _stints else None


@contextlib.contextmanager
def serving(storage: Storage, id: str, stint: Stint) -> Iterator[None]:
    key = (str(storage.folder), id)
    _stints[key] = stint
    try:
        yield
    finally:
        if _stints.get(key) is stint:
            del _stints[key]
