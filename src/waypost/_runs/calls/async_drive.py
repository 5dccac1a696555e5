"""Running steps from an event loop, with the disk work on threads."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from waypost._effects.invoke import Invocation, Outcome, invoke_async
from waypost._runs.calls.job import Steps
from waypost._runs.session.session import Session

T = TypeVar("T")
_CANCELLED = "a cancellation"  # as the run's reason to stop


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Not the loop's default pool, which the program may fill with slow work of its own."""
    return ThreadPoolExecutor(16, "waypost")


async def to_the_end(work: Awaitable[T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """Await `work`. A cancellation is raised only once it has ended, so a commit is never left half known."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled:
        if not task.cancelled():
            task.exception()
        raise cancelled
    return task.result()


def _on_pool(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_pool(os.getpid()), contextvars.copy_context().run, work)


async def off_loop(work: Callable[[], T]) -> T:
    return await to_the_end(_on_pool(work))


async def async_drive(session: Session, steps: Steps[T]) -> T:
    """If this is cancelled, a running effect first records its outcome."""
    driving = _Driving(session, steps)
    try:
        return await to_the_end(driving.run(), driving.stop)
    finally:
        if session.stop.reason == _CANCELLED:  # the caller may catch the cancellation and go on
            session.stop.reason = ""


class _Driving(Generic[T]):
    def __init__(self, session: Session, steps: Steps[T]) -> None:
        self._session = session
        self._steps = steps
        self._interruptible: asyncio.Future[Any] | None = None

    async def run(self) -> T:
        outcomes: list[Outcome] | None = None
        result: T
        with contextlib.closing(self._steps):
            while True:
                invocations, result = await _on_pool(functools.partial(self._step, outcomes))
                if not invocations:
                    return result
                outcomes = await self._invoke(invocations)

    def _step(self, outcomes: Any) -> tuple[list[Invocation], Any]:
        with self._session.lock:
            try:
                return self._steps.send(outcomes), None
            except StopIteration as end:
                return [], end.value

    async def _invoke(self, invocations: list[Invocation]) -> list[Outcome]:
        is_effect = invocations[0].is_effect
        if not is_effect and self._session.stop.reason == _CANCELLED:
            raise asyncio.CancelledError
        running = asyncio.gather(*map(invoke_async, invocations))
        self._interruptible = None if is_effect else running
        return await running

    def stop(self) -> None:
        self._session.stop.reason = self._session.stop.reason or _CANCELLED
        if self._interruptible:
            self._interruptible.cancel()
