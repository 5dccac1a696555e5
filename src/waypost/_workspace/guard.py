"""What a restore must leave alone in a folder that other programs use.

A path may be replaced only while it is as the last snapshot has it, and while no live process is writing to it.
"""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Callable, Iterable

from waypost._base.descriptors import Identity, identity, reading
from waypost._storage.blobs import BlobReader
from waypost._workspace import databases
from waypost._workspace.files import Stamp, has_content, stamp, status_of
from waypost._workspace.in_use import files_in_use
from waypost._workspace.trees import FIFO, FILE, LINK, TreeEntry

_FRESH_SECONDS = 0.1  # how long a look at the other processes is believed, unless looking is slow


class Guard:
    """For one restore, which is to change `paths`. `stamp_of` gives a file's stamp in the snapshot, if it has one."""

    def __init__(self, blobs: BlobReader, paths: Iterable[bytes], stamp_of: Callable[[bytes], Stamp | None]) -> None:
        self._blobs = blobs
        self._stamp_of = stamp_of
        mains = {databases.main_file(os.path.basename(path)) for path in paths}
        self._names = {name for main in mains for name in databases.family(main)}
        self._open: set[Identity] = set()
        self._look_due = -math.inf
        self.in_use: list[bytes] = []
        self.saved_meanwhile: list[bytes] = []
        self.partly_left_out: list[bytes] = []  # databases of which the snapshots have only some files

    def spared(self) -> list[bytes]:
        return self.in_use + self.saved_meanwhile + self.partly_left_out

    def allows(self, at: int, prefix: bytes, name: bytes, was: TreeEntry | None) -> bool:
        """Whether `name`, in the folder `at`, may be replaced right now. If not, it is noted as spared."""
        if self.is_open(at, name):
            self.in_use.append(prefix + name)
            return False
        if not self.is_as_saved(at, prefix, name, was):
            self.saved_meanwhile.append(prefix + name)
            return False
        return True

    def is_open(self, at: int, name: bytes, *, look_again: bool = False) -> bool:
        status = status_of(name, at)
        if status is None or not stat.S_ISREG(status.st_mode):
            return False
        began = time.monotonic()
        if look_again or began >= self._look_due:
            self._open = files_in_use(self._names)
            self._look_due = began + max(_FRESH_SECONDS, 10 * (time.monotonic() - began))
        return identity(status) in self._open

    def is_as_saved(self, at: int, prefix: bytes, name: bytes, was: TreeEntry | None) -> bool:
        """True also for a path that is gone, where there is nothing to lose."""
        status = status_of(name, at)
        if status is None:
            return True
        kind = was.kind if was else None
        if was and kind == FILE and stat.S_ISREG(status.st_mode):
            return self._is_same_file(at, prefix, was, status)
        if was and kind == LINK and stat.S_ISLNK(status.st_mode):
            return os.readlink(name, dir_fd=at) == was.ref
        return kind == FIFO and stat.S_ISFIFO(status.st_mode)

    def _is_same_file(self, at: int, prefix: bytes, was: TreeEntry, status: os.stat_result) -> bool:
        known = self._stamp_of(prefix + was.name)
        if known == stamp(status):
            return True
        # The ctime alone proves nothing: it moves when the restore removes another name of the same file.
        if status.st_size != was.size or (known and known[:3] != stamp(status)[:3]):
            return False
        try:
            with reading(was.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, at) as file:
                is_same = has_content(file.fileno(), self._blobs.stream(was.ref))
        except OSError:
            return False
        after = status_of(was.name, at)
        return is_same and after is not None and stamp(after) == stamp(status)
