"""Letting an event loop stage work while a thread that holds the session's lock waits for the disk.

`AsyncRun.append` and its like are not awaited, so waiting there for a commit would stop the whole loop. The holder
changes nothing while it snapshots, restores or writes, and for that long a *guest* may use the draft, though not
the batch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from waypost._storage import Storage

T = TypeVar("T")
_LOOK_AGAIN_SECONDS = 0.001


class Guests:
    """Only the holder of the session's lock may call the methods, other than `visit`, or set `are_welcome`."""

    def __init__(self) -> None:
        self.are_welcome = False
        self.share_sync: Callable[[Storage, Callable[[], None]], None] | None = None  # set by a `Convoy`
        self._door = threading.RLock()
        self._is_open = False
        self._are_kept_out = False

    def admit_during(self, work: Callable[..., T], *args: Any) -> T:
        """`work` must neither read nor change the draft."""
        if self._are_kept_out or not self.are_welcome:
            return work(*args)
        self._is_open = True
        try:
            return work(*args)
        finally:
            with self._door:
                self._is_open = False

    @contextlib.contextmanager
    def kept_out(self) -> Iterator[None]:
        """For the moment in which the context is replaced, which would lose what a guest had added."""
        self._are_kept_out = True
        try:
            yield
        finally:
            self._are_kept_out = False

    @contextlib.contextmanager
    def visit(self, lock: threading.RLock) -> Iterator[None]:
        """Have the draft to oneself: as a guest of the lock's holder, or else as its holder."""
        while True:
            with self._door:
                if self._is_open:
                    yield
                    return
            if lock.acquire(timeout=_LOOK_AGAIN_SECONDS):
                break
        try:
            yield
        finally:
            lock.release()
