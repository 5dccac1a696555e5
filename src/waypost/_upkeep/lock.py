"""The lock that keeps `gc` apart from other upkeep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from waypost._base.errors import WaypostError
from waypost._base.retry import wait_while_busy
from waypost._storage import Storage
from waypost._storage.leases import Lease

_UPKEEP = 0  # no run has this number, so its lease serves as a lock on every kind of store


@contextlib.contextmanager
def alone(storage: Storage, *, if_writable: bool = False) -> Iterator[None]:
    """Wait until no other `gc`, `verify` or `export` is at work. Runs are not held up.

    This spares readers false alarms. No data depends on it: each step of `gc` checks its own premises.
    With `if_writable`, a store that cannot be written is read without the lock.
    """

    def take() -> Lease:
        return storage.transaction(lambda: storage.leases.acquire(_UPKEEP, "upkeep"), scope=["upkeep"])

    lease = None
    try:
        lease = wait_while_busy(take, math.inf)
        storage.leases.keep(lease)
    except WaypostError:
        if not if_writable:
            raise
    try:
        yield
    finally:
        if lease:
            storage.leases.release(lease)
