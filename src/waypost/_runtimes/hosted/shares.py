"""The folders that a hosted sandbox shares with this machine, and what this machine knows of each path in them."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import IO, NamedTuple

from msgspec import Struct

from waypost._workspace.restore import PARTIAL
from waypost._workspace.trees import FIFO, FILE, FOLDER, LEFT_OUT, LINK

BLOCK_BYTES = 1 << 20
UNKNOWN = b"?"  # in place of a content that is to be sent again, whatever it is
_GRAIN_NS = 20_000_000
_SECOND_NS = 1_000_000_000


class Share(Struct, frozen=True):
    """A folder or file of this machine, and its place in the sandbox. The share at "/" is a layer."""

    source: bytes
    target: bytes
    skipped: list[bytes]  # paths in the sandbox that lie in it and are no part of it

    @property
    def is_layer(self) -> bool:
        return self.target == b"/"

    def parts_of(self, path: bytes) -> list[bytes] | None:
        """The names that lead from the share to a plain path in the sandbox. None if it is no part of the share."""
        if not is_within(path, self.target) or any(is_within(path, skipped) for skipped in self.skipped):
            return None
        return [part for part in path[len(self.target) :].split(b"/") if part]


def is_within(path: bytes, folder: bytes) -> bool:
    return path == folder or path.startswith(folder.rstrip(b"/") + b"/")


class Known(NamedTuple):
    """A path as both sides have it. One that is `LEFT_OUT` is on this machine alone, and stays so."""

    kind: str
    mode: int = 0
    content: bytes = b""  # a link's target; or a file's SHA-256, which the sandbox can work out too
    mtime: int = 0
    size: int = 0
    stamp: tuple[int, int, int] | None = None  # while the file has it, it need not be read again

    def is_like(self, other: Known | None) -> bool:
        return other is not None and self[:3] == other[:3]


Index = dict[bytes, Known]  # by path in the sandbox


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return (status.st_ino, status.st_ctime_ns, status.st_size)


def _lasting_stamp(status: os.stat_result) -> tuple[int, int, int] | None:
    """None if the next write could leave the same stamp."""
    grain = _GRAIN_NS if status.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
    return stamp_of(status) if time.time_ns() > status.st_ctime_ns + grain else None


def open_file(path: bytes, at: int | None = None) -> IO[bytes]:
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=at), "rb")


def look_at(path: bytes, was: Known | None, keys: Sequence[bytes], at: int | None = None) -> Known | None:
    """How a path of this machine is now. None if it is absent, or of a kind that is not shared."""
    try:
        status = os.lstat(path, dir_fd=at)
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISREG(status.st_mode):
            return was if was and was.stamp == stamp_of(status) else _read_file(path, status, was, keys, at)
        if stat.S_ISLNK(status.st_mode):
            return Known(LINK, 0o777, os.readlink(path, dir_fd=at))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return Known(FOLDER, mode)
    return Known(FIFO, mode) if stat.S_ISFIFO(status.st_mode) else None


def _read_file(path: bytes, status: os.stat_result, was: Known | None, keys: Sequence[bytes], at: int | None) -> Known:
    stamp = _lasting_stamp(status)
    mode = stat.S_IMODE(status.st_mode)
    digest = sha256()
    overlap = max(map(len, keys), default=0)
    tail = b""
    try:
        with open_file(path, at) as file:
            while block := file.read(BLOCK_BYTES):
                if any(key in tail + block for key in keys):
                    return Known(LEFT_OUT, content=b"it holds the runtime's key", stamp=stamp)
                digest.update(block)
                tail = block[-overlap:] if overlap else b""
    except PermissionError:
        if was and (was.kind, was.mode, was.mtime) == (FILE, mode, status.st_mtime_ns):  # as the sandbox made it
            return was
        return Known(LEFT_OUT, content=b"it cannot be read", stamp=stamp)
    return Known(FILE, mode, digest.digest(), status.st_mtime_ns, status.st_size, stamp)


def scan(share: Share, was: Index, keys: Sequence[bytes]) -> Index:
    """Every path of a share, each after the folder that holds it. No link is followed."""
    found: Index = {}
    waiting = [(share.source, share.target)]
    while waiting:
        source, path = waiting.pop()
        known = look_at(source, was.get(path), keys)
        if known is None:
            continue
        found[path] = known
        if known.kind != FOLDER:
            continue
        try:
            names = os.listdir(source)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:  # what is in it has not gone
            found |= {inner: entry for inner, entry in was.items() if inner.startswith(path + b"/")}
            continue
        for name in names:
            inner = path.rstrip(b"/") + b"/" + name
            if name != PARTIAL and inner not in share.skipped:
                waiting.append((source + b"/" + name, inner))
    return found
