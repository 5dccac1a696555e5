"""Waiting for a server to come back."""

from __future__ import annotations

import random
import time

from waypost._base.errors import StoreUnreachable

_LONGEST_NAP = 1.0
_FORGOTTEN_SECONDS = 5.0  # after so long with no attempt, a failure is a new outage


class Outage:
    """One clock for all callers: after a call has run out of patience, the clean-up does not wait all over again."""

    def __init__(self, server: str, patience: float) -> None:
        self.server = server
        self.patience = patience
        self._since: float | None = None
        self._last = 0.0

    def end(self) -> None:
        """The server has answered."""
        self._since = None

    def wait(self, why: str, began: float) -> None:
        """The attempt that `began` at this steady time has failed. Nap before the next, or give up."""
        now = time.monotonic()
        since = self._since
        if since is None or began - self._last > _FORGOTTEN_SECONDS:
            since = began
            self._since = began
        self._last = now
        if now - since >= self.patience:
            raise StoreUnreachable(
                f"Cannot reach {self.server}: {why}. Check its address and that it is up, then retry."
            )
        time.sleep(min(_LONGEST_NAP, (now - since) / 2 + 0.01) * random.uniform(0.5, 1))
