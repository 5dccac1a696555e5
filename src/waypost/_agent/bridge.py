"""The agent's one loop, seen from asyncio: it runs on a thread, and its async tools come back to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncGenerator, Callable, Generator

from waypost._agent.events import Event
from waypost._base.errors import RunPaused
from waypost._base.threads import on_thread_soon
from waypost._runs.access import session_of
from waypost._runs.api.run import Run
from waypost._runs.calls.async_drive import to_the_end
from waypost._runs.session import stopping

Start = Callable[[Callable[[Run], None]], Generator[Event, None, None]]


class _Bridge:
    """Runs the loop on a thread, which goes on only as far as the events are read."""

    def __init__(self, start: Start, opened: list[Run]) -> None:
        self.events: asyncio.Queue[Event | None] = asyncio.Queue()
        self.taken = threading.Semaphore(0)
        self._start = start
        self._opened = opened
        self._event_loop = asyncio.get_running_loop()
        self._left = threading.Event()
        self.finished = asyncio.wrap_future(on_thread_soon(self._work))
        self.finished.add_done_callback(lambda _: self.events.put_nowait(None))

    def _work(self) -> None:
        for event in self._start(self._on_open):
            self._event_loop.call_soon_threadsafe(self.events.put_nowait, event)
            if event.kind != "text" and not self._left.is_set():
                self.taken.acquire()  # as with `stream`, nothing more happens until the consumer asks for more

    def _on_open(self, run: Run) -> None:
        session_of(run).driver.event_loop = self._event_loop
        self._opened.append(run)
        if self._left.is_set():
            run.pause("it was cancelled")

    async def leave(self) -> None:
        self._left.set()
        if self.finished.done():
            return
        for run in self._opened:
            run.pause("it was cancelled")
        self.taken.release()
        with contextlib.suppress(RunPaused):
            await to_the_end(self.finished)


async def from_thread(start: Start, opened: list[Run]) -> AsyncGenerator[Event, None]:
    """Leaving early, or being cancelled, pauses the run, and waits until it has saved."""
    task = asyncio.current_task()
    bridge = _Bridge(start, opened)
    try:
        while event := await bridge.events.get():
            if event.kind == "start" and task:
                cancel = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
                stopping.watch(session_of(opened[0]).stop, cancel)
            yield event
            if event.kind != "text":
                bridge.taken.release()
        bridge.finished.result()
    finally:
        try:
            await bridge.leave()
        finally:
            for run in opened:
                stopping.unwatch(session_of(run).stop)
