"""A Temporal worker. Each of its activities drives one run, or one attempt, for a while."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker as TemporalWorker

from waypost._base.errors import LeaseLost, RunBusy, WaypostError, describe, warn
from waypost._base.threads import on_thread_soon
from waypost._fleet.connection import Temporal
from waypost._fleet.endings import AGAIN
from waypost._fleet.evaluations import AttemptDriver
from waypost._fleet.handlers import HandlerDriver
from waypost._fleet.run_driver import RunDriver, StopRequest
from waypost._fleet.workflows import ADVANCE, HANDLE, HANDLED, PLAY, WAKE, AttemptWorkflow, HandledWorkflow, RunWorkflow
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.inbox.posting import secrets_in
from waypost._runs.worker_stint import DRAINING
from waypost._storage.wakeups import Wakeups

_POLL_SECONDS = 0.5


def _later(why: str) -> ApplicationError:
    """Has Temporal try again. It carries fixed words, since an error's own may quote the run."""
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)


class Worker(ABC):
    """Serves one task queue until `draining` is set."""

    _poll_seconds = _POLL_SECONDS

    def __init__(self, store: Store, queue: str, draining: threading.Event) -> None:
        self._storage = storage_of(store)
        self._queue = queue
        self._draining = draining
        self._lease_seconds = storage_of(store).leases.seconds
        self._hide = secrets_in(store).hide
        self._stops: dict[object, StopRequest] = {}

    @abstractmethod
    def _definitions(self) -> tuple[list[type], list[Callable[..., Any]]]:
        """Its workflows and its activities."""

    @abstractmethod
    async def _pass_on_news(self, client: Client) -> None:
        """Signal the workflows whose runs may have become due."""

    async def serve(self, temporal: Temporal, slots: int, on_ready: Callable[[], object]) -> None:
        """Work on up to `slots` runs at once. `on_ready` is called when it starts to ask for them."""
        client = await temporal.client()
        workflows, activities = self._definitions()
        worker = TemporalWorker(
            client,
            task_queue=self._queue,
            workflows=workflows,
            activities=activities,
            max_concurrent_activities=slots,
            max_cached_workflows=0,  # histories are short, and a cached one would wait for its dead worker
            max_heartbeat_throttle_interval=timedelta(seconds=self._lease_seconds / 4),
            graceful_shutdown_timeout=timedelta(days=3650),
        )
        serving = asyncio.create_task(worker.run())
        waking = asyncio.create_task(self._send_wakeups(client))
        try:
            while not (worker.is_running or serving.done()):
                await asyncio.wait([serving], timeout=0.01)
            if not serving.done():
                on_ready()
            while not (self._draining.is_set() or serving.done()):
                await asyncio.wait([serving], timeout=0.1)
        finally:
            waking.cancel()
            for stop in self._stops.values():
                stop.request(DRAINING)
            if not serving.done():
                await worker.shutdown()
        try:
            await serving
        except RuntimeError as error:
            raise temporal.failure(error) from None

    async def _send_wakeups(self, client: Client) -> None:
        while True:
            await asyncio.sleep(self._poll_seconds)
            # News stays in the store until its signal has gone through, so a failure here only delays it.
            with contextlib.suppress(WaypostError, RPCError):
                await self._pass_on_news(client)

    async def _beside_heartbeats(self, key: object, work: Callable[[StopRequest], str]) -> str:
        if self._draining.is_set():
            return AGAIN
        if key in self._stops:  # this process has been frozen, and its earlier stint has yet to meet the fence
            raise _later("An earlier stint is still ending.")
        stop = StopRequest()
        self._stops[key] = stop
        ending = asyncio.wrap_future(on_thread_soon(lambda: work(stop)))
        cancelled = False
        try:
            while not ending.done():
                activity.heartbeat()
                try:
                    await asyncio.wait([ending], timeout=_POLL_SECONDS)
                except asyncio.CancelledError:
                    details = activity.cancellation_details()
                    cancelled = cancelled or bool(details and details.cancel_requested)
                    stop.request("it was cancelled" if cancelled else "Temporal had not heard from its worker")
            result: str = ending.result()
        except Exception as error:
            if isinstance(error, LeaseLost) or not isinstance(error, RunBusy):
                warn(describe(error, self._hide))
            if not cancelled:
                raise _later("It is busy." if isinstance(error, RunBusy) else "The store did not answer.") from None
        finally:
            del self._stops[key]
        if cancelled:
            raise asyncio.CancelledError
        return result


class AgentWorker(Worker):
    """For the runs of `Fleet.submit`, and for evaluations."""

    def __init__(
        self, store: Store, driver: RunDriver, attempts: AttemptDriver, queue: str, draining: threading.Event
    ) -> None:
        super().__init__(store, queue, draining)
        self._driver = driver
        self._attempts = attempts
        self._wakeups = Wakeups(self._storage)

    def _definitions(self) -> tuple[list[type], list[Callable[..., Any]]]:
        return [RunWorkflow, AttemptWorkflow], [self.advance, self.play]

    async def _pass_on_news(self, client: Client) -> None:
        for wakeup in await asyncio.to_thread(self._wakeups.due, self._queue):
            try:
                await client.get_workflow_handle(wakeup.workflow).signal(WAKE)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
            await asyncio.to_thread(self._wakeups.remove, wakeup)

    @activity.defn(name=ADVANCE)
    async def advance(self, id: str, number: int) -> str:
        """One stint with the run that has this id and number."""
        workflow = activity.info().workflow_id or ""
        return await self._beside_heartbeats(number, lambda stop: self._driver.advance(id, number, workflow, stop))

    @activity.defn(name=PLAY)
    async def play(self, evaluation: str, task: str, number: int, retries: int) -> str:
        """One stint with an attempt of an evaluation."""
        key = (evaluation, task, number)
        return await self._beside_heartbeats(key, lambda stop: self._attempts.play(*key, retries, stop))


class HandlerWorker(Worker):
    """For the runs of `Store.submit`. Its task queue is apart from that of the agents."""

    _poll_seconds = 0.1

    def __init__(self, store: Store, driver: HandlerDriver, queue: str, draining: threading.Event) -> None:
        super().__init__(store, f"{queue}/handler", draining)
        self._driver = driver

    def _definitions(self) -> tuple[list[type], list[Callable[..., Any]]]:
        return [HandledWorkflow], [self.handle]

    async def _pass_on_news(self, client: Client) -> None:
        schedule = self._storage.catalog.schedule
        for number, stirs in await asyncio.to_thread(schedule.stirred, self._driver.queue):
            await client.start_workflow(
                HANDLED,
                args=[number, float(self._lease_seconds)],
                id=f"{self._queue}/{number}",
                task_queue=self._queue,
                start_signal=WAKE,
            )
            await asyncio.to_thread(schedule.note_passed_on, number, stirs)

    @activity.defn(name=HANDLE)
    async def handle(self, number: int) -> str:
        """One look at the run that has this number, with a call of the handler if it is due."""
        return await self._beside_heartbeats(number, lambda stop: self._driver.handle(number, stop))
