"""Trying again: how long to pause after a failure, and waiting for something that is busy."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from waypost._base.errors import RunBusy

T = TypeVar("T")
POLL_SECONDS = 0.05
_MOST_DOUBLINGS = 64  # far beyond any pause, and far short of a float's overflow


def backoff(failures: int, *, first: float, longest: float = math.inf, jitter: bool = False) -> float:
    """Seconds to pause after that many failures in a row: `first`, doubling up to `longest`.

    `jitter` takes off up to half at random, so that those who failed together do not come back together.
    """
    seconds = min(longest, first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS))
    if not jitter:
        return seconds
    import random

    return seconds * random.uniform(0.5, 1)


def wait_while_busy(
    attempt: Callable[[], T], seconds: float, *, busy: type[Exception] = RunBusy, poll: float = POLL_SECONDS
) -> T:
    """Call `attempt` every `poll` seconds for as long as it raises `busy`. After `seconds`, let that error pass."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except busy:
            if time.monotonic() >= deadline:
                raise
        time.sleep(poll)


async def await_while_busy(
    attempt: Callable[[], Awaitable[T]], seconds: float, *, busy: type[Exception] = RunBusy, poll: float = POLL_SECONDS
) -> T:
    """As `wait_while_busy`, without holding up the event loop."""
    import asyncio

    deadline = time.monotonic() + seconds
    while True:
        try:
            return await attempt()
        except busy:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(poll)
