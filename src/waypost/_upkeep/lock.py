"""The lock that keeps `gc` apart from other upkeep."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from waypost._base.errors import RunBusy, WaypostError
from waypost._storage import Storage

_UPKEEP = 0  # no run has this number, so its lease serves as a lock on every kind of store
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def alone(storage: Storage, *, if_writable: bool = False) -> Iterator[None]:
    """Wait until no other `gc`, `verify` or `export` is at work. Runs are not held up.

    This spares readers false alarms. No data depends on it: each step of `gc` checks its own premises.
    With `if_writable`, a store that cannot be written is read without the lock.
    """
    lease = None
    while lease is None:
        try:
            lease = storage.transaction(lambda: storage.leases.acquire(_UPKEEP, "upkeep"), scope=["upkeep"])
            storage.leases.keep(lease)
        except RunBusy:
            time.sleep(_POLL_SECONDS)
        except WaypostError:
            if not if_writable:
                raise
            break
    try:
        yield
    finally:
        if lease:
            storage.leases.release(lease)
