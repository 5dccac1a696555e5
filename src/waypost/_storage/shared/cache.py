"""This machine's copies of the bucket's packs. Blobs are checked as they are read, so nothing here is synced."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from waypost._base.errors import UsageError
from waypost._base.machine import private_opener
from waypost._storage.folder import read_range


class PackCache:
    """The oldest copies make room for new ones. A full disk only makes it forgetful."""

    def __init__(self, folder: Path) -> None:
        megabytes = os.environ.get("WAYPOST_CACHE_MB") or "2048"
        if not (megabytes.isascii() and megabytes.isdecimal() and int(megabytes) >= 32):
            raise UsageError("WAYPOST_CACHE_MB is not a whole number of 32 or more. Give megabytes, or unset it.")
        self._folder = folder
        self._limit = int(megabytes) << 20
        self._added = self._limit  # bytes since the last trim, which is due at the first `put`

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name.replace('/', '_')}"

    def get(self, name: str, start: int, length: int) -> bytes | None:
        """Exactly `length` bytes of a pack's copy from `start`, or None."""
        data = read_range(self._path(name), start, length)
        return data if data is not None and len(data) == length else None

    def put(self, name: str, data: bytes) -> None:
        """Keep a copy of a whole pack, if the disk allows."""
        partial = self._path(f"{name}.{os.urandom(4).hex()}")
        try:
            self._added += len(data) + 4096
            if self._added > self._limit // 8:
                self._added = 0
                self._trim(self._limit * 7 // 8 - len(data))
            with open(partial, "wb", opener=private_opener) as file:
                file.write(data)
            os.replace(partial, self._path(name))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def _trim(self, room: int) -> None:
        copies = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                copies.append((entry.stat().st_mtime_ns, entry.stat().st_blocks * 512, entry.name))
        for _, size, name in sorted(copies, reverse=True):
            room -= size
            if room < 0:
                self.forget(name)

    def forget(self, name: str | None) -> bool:
        """Remove the copy of a pack, or of all. True if there was one."""
        removed = False
        names = os.listdir(self._folder) if name is None else [name]
        for each in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(each))
                removed = True
        return removed
