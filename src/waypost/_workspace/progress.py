"""Telling the user of a snapshot that is about to store a great deal."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter

from waypost._base.errors import warn
from waypost._base.text import spell_bytes

LARGE_BYTES = 500_000_000
REPORT_SECONDS = 5.0
_MOST_NAMED = 5
_BULK = 0.9  # a path that has this share of its folder is named in its place


class Progress:
    """Counts the bytes that are read. Threads may share it."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._lock = threading.Lock()
        self._due = time.monotonic() + REPORT_SECONDS

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + REPORT_SECONDS
                warn(f"Read {spell_bytes(min(self._done, self._total))} of {spell_bytes(self._total)}.")


def announce(root: bytes, new_files: dict[bytes, int], total: int) -> Progress | None:
    """If the files that are new to a snapshot are large, say so. `total` is all that it will read."""
    size = sum(new_files.values())
    if size < LARGE_BYTES:
        return None
    largest = ", ".join(f"{os.fsdecode(path)!r} ({spell_bytes(count)})" for path, count in _largest(new_files))
    warn(
        f"About to snapshot {spell_bytes(size)} in {len(new_files):,} file(s), git-ignored ones too. "
        f"The largest paths are {largest}. To leave any out, stop now and list them in "
        f"{os.fsdecode(root)}.waypostignore, which has the syntax of .gitignore."
    )
    return Progress(total)


def _largest(files: dict[bytes, int]) -> list[tuple[bytes, int]]:
    named = []
    for path, size in _sizes_under(files, b"").most_common(_MOST_NAMED):
        named.append(_narrowed(files, path, size))
    return named


def _narrowed(files: dict[bytes, int], path: bytes, size: int) -> tuple[bytes, int]:
    while path.endswith(b"/"):
        ((inner, inner_size),) = _sizes_under(files, path).most_common(1)
        if inner_size < size * _BULK:
            break
        path = inner
        size = inner_size
    return path, size


def _sizes_under(files: dict[bytes, int], prefix: bytes) -> Counter[bytes]:
    """For each entry of a folder. A folder's path ends in a slash."""
    sizes: Counter[bytes] = Counter()
    for path, size in files.items():
        if path.startswith(prefix):
            name, slash, _ = path[len(prefix) :].partition(b"/")
            sizes[prefix + name + slash] += size
    return sizes
