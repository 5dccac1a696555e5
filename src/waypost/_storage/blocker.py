"""Naming the process that holds a SQLite database's write lock."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_WRITE_LOCK_BYTE = 120  # of the "-shm" file: https://www.sqlite.org/walformat.html#wal_locks


def describe_writer(database: Path) -> str:
    """A sentence for the user, with the next step."""
    import psutil

    pid = _writer(database)
    if pid is None:
        return "Look for a process that is stopped, as by Ctrl-Z or a debugger, and continue or end it."
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        who = f"Process {pid} ({process.name()!r})"
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return f"{who} is stopped in the middle of a commit. Continue it (kill -CONT {pid}), or end it."
        return f"{who} is in the middle of a commit. If it is frozen, continue or end it."
    return f"Process {pid} is in the middle of a commit. If it is frozen, continue or end it."


def _writer(database: Path) -> int | None:
    """From Linux's list of locks. To ask the file itself would mean closing it, which drops this process's locks."""
    try:
        index = os.stat(f"{database}-shm")
        lines = Path("/proc/locks").read_text().splitlines()
    except OSError:
        return None
    device = f"{os.major(index.st_dev):02x}:{os.minor(index.st_dev):02x}"
    holders = {}
    for line in lines:
        match line.split():
            case [_, "POSIX", _, "WRITE", pid, file, first, last] if file.endswith(f":{index.st_ino}"):
                if int(pid) > 0 and int(first) <= _WRITE_LOCK_BYTE and (last == "EOF" or int(last) >= _WRITE_LOCK_BYTE):
                    holders[file.rpartition(":")[0]] = int(pid)
    # On btrfs and overlays the list has another device number than `stat` has.
    return holders.get(device) or next(iter(holders.values()), None)
