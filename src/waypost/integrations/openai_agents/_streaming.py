"""`run_streamed`: the same turns as `run`, with the events of each Runner that it starts."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from agents import Agent, Runner, RunResultStreaming, StreamEvent, TResponseInputItem

from waypost._runs.calls.async_drive import to_the_end
from waypost.integrations._calls import Effects
from waypost.integrations.openai_agents._runner import answer
from waypost.integrations.openai_agents._session import WaypostSession


class StreamedRun:
    """What `run_streamed` returns. Its other attributes, such as `final_output`, are the SDK's `RunResultStreaming`."""

    _result: RunResultStreaming | None = None

    def __init__(self, work: Callable[[Any], Coroutine[Any, Any, Any]]) -> None:
        self._events: asyncio.Queue[StreamEvent | None] = asyncio.Queue()
        self._task = asyncio.get_running_loop().create_task(work(self._relay))
        self._task.add_done_callback(lambda _: self._events.put_nowait(None))

    async def _relay(self, *args: Any, **options: Any) -> RunResultStreaming:
        self._result = result = Runner.run_streamed(*args, **options)
        async for event in result.stream_events():
            self._events.put_nowait(event)
        return result

    def __getattr__(self, name: str) -> Any:
        if self._result is None:
            raise AttributeError(f"This run has no {name} yet. Read its stream_events() first.")
        return getattr(self._result, name)

    @property
    def is_complete(self) -> bool:
        """Whether the run has ended and been let go."""
        return self._task.done()

    def cancel(self) -> None:
        """Pause the run. An effect that is under way records its outcome before the stream ends."""
        self._task.cancel()

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        """Ends once the run has been let go, and then raises what `run` would have."""
        try:
            while not (self._task.done() and self._events.empty()):
                if event := await self._events.get():
                    yield event
        except asyncio.CancelledError:
            self.cancel()
            await to_the_end(asyncio.wait([self._task]))
            raise
        if not self._task.cancelled():
            self._task.result()


def run_streamed(
    agent: Agent[Any],
    input: str | list[TResponseInputItem],
    *,
    session: WaypostSession,
    effects: Effects | None = None,
    key: str | None = None,
    **options: Any,
) -> StreamedRun:
    """As `Runner.run_streamed`, with the arguments of `run`. After a restart, the last reply is streamed again."""
    return StreamedRun(partial(answer, agent, input, session, effects, key, options))
