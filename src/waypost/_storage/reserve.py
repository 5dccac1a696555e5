"""Space that a store on a nearly full disk holds back, since SQLite needs room even to delete."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from waypost._base.machine import private_opener

_NAME = "waypost.db-reserve"
_LOW_BYTES = 2 << 30  # a disk with more room than this needs none
_MOST_BYTES = 8 << 20
_SHARE_OF_DISK = 6
_OPENING_BYTES = 64 << 10  # for the index of SQLite's log, without which it cannot even read
_BLOCK_BYTES = 1 << 16


class Reserve:
    """It is only ever a help, so no failure here is an error."""

    def __init__(self, store: Path, *, is_needed: bool = True) -> None:
        self._is_needed = is_needed
        self._store = store
        self._file = store / _NAME
        self._is_lent = False

    def free_bytes(self) -> int:
        disk = os.statvfs(self._store)
        return disk.f_bavail * disk.f_frsize

    def _wanted_bytes(self) -> int:
        disk = os.statvfs(self._store)
        return min(_MOST_BYTES, disk.f_blocks * disk.f_frsize // _SHARE_OF_DISK)

    def _held_bytes(self) -> int:
        try:
            return self._file.stat().st_size
        except FileNotFoundError:
            return 0

    def top_up(self) -> None:
        """If the disk is getting full. It never takes more than half of what is left."""
        with contextlib.suppress(OSError):
            free = self.free_bytes()
            if free >= _LOW_BYTES or self._is_lent or not self._is_needed:
                return
            blocks = min(self._wanted_bytes() - self._held_bytes(), (free - self._held_bytes()) // 2) // _BLOCK_BYTES
            if blocks > 0:
                with open(self._file, "ab", opener=private_opener) as file:
                    file.writelines(os.urandom(_BLOCK_BYTES) for _ in range(blocks))  # a file system may compress zeros

    def make_room_to_open(self) -> None:
        """Any command may take this little, but half stays for the ones that free space."""
        with contextlib.suppress(OSError):
            rest = self._held_bytes() - _OPENING_BYTES
            if self.free_bytes() < _OPENING_BYTES and rest >= self._wanted_bytes() // 2:
                os.truncate(self._file, rest)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For work that frees space."""
        was_lent = self._is_lent
        self._is_lent = True
        with contextlib.suppress(OSError):
            if self.free_bytes() < 2 * self._wanted_bytes():
                self._file.unlink()
        try:
            yield
        finally:
            self._is_lent = was_lent
            self.top_up()
