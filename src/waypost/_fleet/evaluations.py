"""An evaluation's attempts on a fleet: one workflow each. The plan and the verdicts stay in the store."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Collection, Generator
from typing import TYPE_CHECKING, Any

from temporalio.client import Client, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import CancelledError
from temporalio.service import RPCError

from waypost._base.errors import (
    RunBusy,
    RunNotFound,
    RunPaused,
    StoreUnreachable,
    UsageError,
    WaypostError,
    describe,
    warn,
)
from waypost._base.secrets import Secrets
from waypost._base.threads import on_thread
from waypost._episodes import baseline as baselines
from waypost._episodes.recipe import Recipe
from waypost._evals.attempts import Worker, secrets_to_hide
from waypost._evals.plan import attempt_id, read_plan
from waypost._evals.results import make_row
from waypost._fleet.connection import Temporal
from waypost._fleet.endings import AGAIN, FAILED, OVER
from waypost._fleet.run_driver import StopRequest
from waypost._fleet.workflows import ATTEMPT
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.worker_stint import DRAINING
from waypost._storage import Storage

if TYPE_CHECKING:
    from waypost._evals.evaluation import Evaluation

IN_FLIGHT = 1000
_UNTRUSTED = "untrusted"
_UNKNOWN_FUNCTION = "unknown function"
_REASONS = {
    _UNTRUSTED: "Its baseline uses the worker's machine. Start the workers with --trust-baselines.",
    _UNKNOWN_FUNCTION: "The workers were not started with this agent. Give them the same --function, at the same path.",
}


def _resolved(function: str) -> str:
    file, _, name = function.rpartition(":")
    return f"{os.path.realpath(file)}:{name}"


class AttemptDriver:
    """The worker's end."""

    def __init__(self, store: Store, functions: Collection[str], check_trust: Callable[[Recipe], None]) -> None:
        self._store = store
        self._check_trust = check_trust
        self._functions = set(map(_resolved, functions))
        if absent := [function for function in self._functions if not os.path.isfile(function.rpartition(":")[0])]:
            raise UsageError(f"There is no function {min(absent)}. Write FILE.py:NAME, with a file that exists.")

    def play(self, evaluation: str, task: str, number: int, retries: int, stop: StopRequest) -> str:
        """Make one attempt at a task, until it ends or `stop` is requested. Returns how it ended, in fixed words."""
        id = attempt_id(evaluation, task, number)
        storage = storage_of(self._store)
        stopping = threading.Event()
        draining = threading.Event()
        stop.then(lambda reason: (draining if reason == DRAINING else stopping).set())
        try:
            plan = read_plan(self._store, evaluation)
            if plan.agent.function and _resolved(plan.agent.function) not in self._functions:
                return _UNKNOWN_FUNCTION
            recipe = baselines.find(storage, plan.tasks[task].baseline).recipe
            try:
                self._check_trust(recipe)
            except UsageError:
                return _UNTRUSTED
            with contextlib.suppress(RunNotFound):  # waiting out a lost worker's lease is not one of its retries
                if storage.leases.is_owned(storage.catalog.find(id).number):
                    raise RunBusy(f"Attempt {id} has an owner.")
            with contextlib.closing(Worker(self._store, plan.agent, stopping, draining)) as worker:
                row = worker.attempt(evaluation, plan, task, number, retries)
        except RunPaused:
            return AGAIN
        except (RunBusy, StoreUnreachable):
            raise
        except Exception as error:
            row = {"status": "error", "reason": describe(error, Secrets(secrets_to_hide(self._store)).hide)}
        if row["status"] != "error":
            return OVER
        warn(f"Attempt {id} has no verdict: {row['reason']}")
        return FAILED


class _Dispatcher:
    """The submitter's end: a workflow for each pending attempt, `jobs` at a time."""

    def __init__(self, storage: Storage, task_queue: str, evaluation: Evaluation, jobs: int, retries: int) -> None:
        self._storage = storage
        self._task_queue = task_queue
        self._evaluation_id = evaluation.id
        self._pending = evaluation.pending()
        self._jobs = jobs
        self._retries = retries
        self.leaving = threading.Event()
        self.ended: queue.SimpleQueue[tuple[str, int, str] | None] = queue.SimpleQueue()  # task, number and ending

    async def see_all_through(self, client: Client) -> None:
        room = asyncio.Semaphore(self._jobs)
        tasks = [asyncio.create_task(self._see_through(client, room, *key)) for key in self._pending]
        everything = asyncio.gather(*tasks)
        while not (everything.done() or self.leaving.is_set()):
            await asyncio.wait([everything], timeout=0.1)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(asyncio.CancelledError):
            await everything

    async def _see_through(self, client: Client, room: asyncio.Semaphore, task: str, number: int) -> None:
        async with room:
            ending = await self._execute(client, task, number)
            self.ended.put((task, number, ending))

    async def _execute(self, client: Client, task: str, number: int) -> str:
        id = f"{attempt_id(self._evaluation_id, task, number)}/{self._storage.identity}"
        arguments = [self._evaluation_id, task, number, self._retries, float(self._storage.leases.seconds)]
        policy = WorkflowIDConflictPolicy.USE_EXISTING
        while True:
            try:
                ending: str = await client.execute_workflow(
                    ATTEMPT, args=arguments, id=id, task_queue=self._task_queue, id_conflict_policy=policy
                )
                return ending
            except WorkflowFailureError as error:
                if not isinstance(error.cause, CancelledError):  # as one that was just stopped may be
                    return FAILED
            except asyncio.CancelledError:
                with contextlib.suppress(RPCError):
                    await client.get_workflow_handle(id).cancel()
                raise


def rows_from_workers(
    store: Store, temporal: Temporal, task_queue: str, evaluation: Evaluation, jobs: int, retries: int
) -> Generator[dict[str, Any], None, None]:
    """As `Evaluation.run`. Leaving early cancels what is under way; after a kill the workers carry on."""
    dispatcher = _Dispatcher(storage_of(store), task_queue, evaluation, jobs, retries)
    watching = on_thread(lambda: temporal.call(dispatcher.see_all_through))
    watching.add_done_callback(lambda _: dispatcher.ended.put(None))
    try:
        while news := dispatcher.ended.get():
            task, number, ending = news
            row = make_row(store, evaluation.id, task, number, evaluation.plan)
            if row["status"] == "error":
                row["reason"] = _REASONS.get(ending) or row["reason"] or "The log of its worker says why."
            evaluation.record(row)
            yield row
        watching.result()
    finally:
        dispatcher.leaving.set()
        with contextlib.suppress(WaypostError):
            watching.result()
