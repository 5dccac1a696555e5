"""SQLite databases in a workspace. A database and the files beside it make sense only together."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import struct
import sys
from collections.abc import Iterator

from waypost._base import descriptors

LOGS = (b"-wal", b"-journal")  # these hold part of the content
SIDE_FILES = (*LOGS, b"-shm")
_NO_SURPRISES = os.O_NOFOLLOW | os.O_NONBLOCK
_VERSIONS_AT = 18  # in the header: https://www.sqlite.org/fileformat.html#file_format_version_numbers
_READ_ONLY_WITHOUT_WAL = b"\3\1"


class Locked(Exception):
    """A connection is using the database."""


def main_file(path: bytes) -> bytes:
    """The database that a path would belong to, going by its name."""
    if path.endswith(SIDE_FILES):
        return path.rpartition(b"-")[0]
    return path


def family(main: bytes) -> list[bytes]:
    return [main, *(main + ending for ending in SIDE_FILES)]


def is_database(path: bytes, at: int | None = None) -> bool:
    try:
        status = os.lstat(path, dir_fd=at)
        if not stat.S_ISREG(status.st_mode) or not status.st_size or status.st_size % descriptors.SMALLEST_PAGE:
            return False
        with descriptors.reading(path, os.O_RDONLY | _NO_SURPRISES, at) as file:
            return descriptors.is_database(file.fileno())
    except OSError:
        return False


@contextlib.contextmanager
def shut(at: int, name: bytes) -> Iterator[None]:
    """Make connections wait, as a writer does. Raises `Locked` if one is at work.

    If the file has lost its name by the end, it is marked read-only. A connection that opened it just before then
    gets an error, where it would have written rows that nobody can find.
    """
    try:
        descriptor = os.open(name, os.O_RDWR | _NO_SURPRISES, dir_fd=at)
    except (PermissionError, FileNotFoundError):  # then the user's programs cannot write to it either
        yield
        return
    with contextlib.ExitStack() as ending:
        ending.callback(descriptors.close_released)
        ending.callback(descriptors.release, descriptor)
        _set_lock(descriptor, fcntl.F_WRLCK)
        ending.callback(_set_lock, descriptor, fcntl.F_UNLCK)
        yield
        if not os.fstat(descriptor).st_nlink:
            os.pwrite(descriptor, _READ_ONLY_WITHOUT_WAL, _VERSIONS_AT)


def _set_lock(descriptor: int, kind: int) -> None:
    try:
        if sys.platform == "linux":  # this kind of lock keeps out the process's own threads too
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise Locked from None
        raise
