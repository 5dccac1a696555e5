"""`Fleet`: a shared store, and the workers that carry its runs on."""

from __future__ import annotations

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from waypost._agent.agent import Agent
from waypost._base.errors import UsageError, WaypostError, install_advice
from waypost._fleet.orders import Order, check_order, checked_settings, record_order
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.due import outlook, will_go_on
from waypost._runs.options import RunOptions, check_id, check_options, check_positive
from waypost._storage.catalog import RunRow
from waypost._storage.wakeups import Wakeups

if TYPE_CHECKING:
    from temporalio.client import Client

    from waypost._evals.evaluation import Evaluation

_POLL_SECONDS = 0.25


class Fleet:
    """Submits runs to workers, or is a worker. Threads may share one.

    Args:
        store: A store on PostgreSQL.
        temporal: Temporal's `HOST:PORT`; else `$TEMPORAL_ADDRESS`, else `localhost:7233`.
        queue: Keeps apart workers that have different tools.
    """

    def __init__(self, store: Store, *, temporal: str | None = None, queue: str = "default") -> None:
        if not isinstance(store, Store) or not storage_of(store).shared:
            raise UsageError("Workers need a store that they all can reach. Give a postgresql:// URL as the store.")
        if not (isinstance(queue, str) and re.fullmatch(r"[\w.-]{1,100}", queue, re.ASCII)):
            raise UsageError(f"{queue!r:.60} cannot name a queue. Use up to 100 letters, digits and any of '_.-'.")
        try:
            from waypost._fleet.connection import Temporal
        except ImportError:
            raise UsageError(f"A fleet needs temporalio. {install_advice('postgres,temporal')}") from None
        self._store = store
        self._storage = storage_of(store)
        self._temporal = Temporal(temporal)
        self._queue = f"waypost/{self._storage.identity}/{queue}"  # no worker of another store takes our ids
        self._queue_name = queue
        self._wakeups = Wakeups(self._storage)
        self._draining = threading.Event()

    def __repr__(self) -> str:
        return f"<Fleet {self._queue} of {self._store.location}>"

    def submit(
        self,
        id: str,
        *,
        goal: str | None = None,
        workspace: str | os.PathLike[str] | None = None,
        baseline: str | None = None,
        system: Any = None,
        rules: Sequence[str] = (),
        message: str | None = None,
        message_key: str | None = None,
        model: str | None = None,
        max_turns: int | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        context_window: int | None = None,
        handover_turns: int | None = None,
    ) -> None:
        """Have a worker carry the run on, after creating it if it is new. Repeating the call adds nothing.

        Args:
            id: The run's id.
            goal: A new run's first user message.
            system: The system prompt.
            workspace: The files that a new run starts with. The folder itself is never changed.
            baseline: Makes a new run an episode, which starts from this baseline of the store.
            rules: To pin: no handover cuts or rewords them.
            message: A follow-up or an answer, sent once for each `message_key`. A run that is at work gets it
                after its present step.
            model: Recorded for the workers to choose their agent by, as `waypost worker` does.
            max_turns: As `max_tokens`, a limit over the run's whole life, at which it pauses; 0 lifts it.
            max_cost: The same, in US dollars. A worker fails the run if its model has no known price.
            context_window: The model's window in tokens, if the workers do not know it.
            handover_turns: Hand over after this many turns in one context; 0 for never.
        """
        order = Order(
            goal=goal,
            workspace=workspace,
            baseline=baseline,
            system=system,
            rules=rules,
            message=message,
            message_key=message_key,
            settings=checked_settings(model, max_turns, max_tokens, max_cost, context_window, handover_turns),
        )
        check_order(id, order)
        self._submit(id, order)

    def _submit(self, id: str, order: Order) -> None:
        self._temporal.call(lambda client: client.service_client.check_health())  # fail before anything is changed
        self._dispatch(record_order(self._store, id, order))

    def _workflow_id(self, run: RunRow) -> str:
        return f"{run.id}/{self._storage.identity}.{run.number}"  # a deleted run's id can be used again

    def _dispatch(self, run: RunRow) -> None:
        from waypost._fleet.workflows import RUN, SUBMIT

        wakeup = self._wakeups.make_due(run.number)
        arguments = [run.id, run.number, float(self._storage.leases.seconds)]
        self._temporal.call(
            lambda client: client.start_workflow(
                RUN, args=arguments, id=self._workflow_id(run), task_queue=self._queue, start_signal=SUBMIT
            )
        )
        if wakeup:
            self._wakeups.remove(wakeup)

    def _is_with_workers(self, run: RunRow, signal: str = "") -> bool:
        """Whether the run's workflow is open. If so, it gets the signal."""
        from temporalio.service import RPCError, RPCStatusCode

        async def ask(client: Client) -> bool:
            handle = client.get_workflow_handle(self._workflow_id(run))
            try:
                if not signal:
                    return not (await handle.describe()).close_time
                await handle.signal(signal)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                return False
            return True

        return self._temporal.call(ask)

    def wait(self, id: str, *, timeout: float | None = None) -> RunView:
        """The run `id`, once the workers can take it no further. Its `status` says why.

        Raises `WaypostError` if that takes more than `timeout` seconds.
        """
        run = self._storage.catalog.find(check_id(id))
        give_up = None if timeout is None else time.monotonic() + timeout
        while self._will_go_on(run):
            if give_up is not None and time.monotonic() >= give_up:
                raise WaypostError(f"Run {id} has not ended after {timeout:g} seconds. Check that a worker is up.")
            time.sleep(_POLL_SECONDS)
        return self._store.read(id)

    def _will_go_on(self, run: RunRow) -> bool:
        """With no signal and no person."""
        if self._storage.catalog.schedule.queue_of(run.number) is not None:
            return will_go_on(self._storage, run.number)
        if self._wakeups.is_asleep(run.number):
            seen = outlook(self._storage, run.number)
            return seen.is_busy or (seen.status == "sleeping" and seen.wake_at is not None)
        return self._is_with_workers(run)

    def cancel(self, id: str) -> bool:
        """Take the run `id` from the workers: it pauses at its next checkpoint. False if they did not have it."""
        from waypost._fleet.workflows import CANCEL

        run = self._storage.catalog.find(check_id(id))
        if self._storage.catalog.schedule.queue_of(run.number) is not None:
            return self._store.cancel(id)
        cancelled = self._is_with_workers(run, CANCEL)
        self._wakeups.make_due(run.number)  # so that a worker clears its row away
        return cancelled

    def work(
        self,
        agent: Agent | Callable[[RunView], Agent] | None = None,
        *,
        handler: Callable[[str], Any] | None = None,
        on_hold: Callable[[str], Any] | None = None,
        slots: int = 16,
        folder: str | os.PathLike[str] | None = None,
        trust_baselines: bool = False,
        functions: Sequence[str] = (),
        on_ready: Callable[[], object] = lambda: None,
        **options: Unpack[RunOptions],
    ) -> None:
        """Be a worker until SIGTERM, Ctrl-C or `drain`, and return once every run here is at a checkpoint.

        Args:
            agent: Drives the runs of `submit`; or a function that makes the agent for a run, given its view.
            handler: In place of `agent`: as for `Store.work`, like `on_hold`. It gets the runs of `Store.submit`.
            slots: How many runs to work on at once.
            folder: This worker's own, for workspaces. It is cleared.
            trust_baselines: Whether a stored baseline may use this machine's commands, folders and secrets.
            functions: The agents, each `FILE.py:NAME`, that evaluations may run here.
            on_ready: Called when the worker starts to ask for runs.
            options: Of `Store.run`, for every run: `deps`, `policy`, `migrations` and the like.
        """
        from waypost._fleet.evaluations import AttemptDriver
        from waypost._fleet.handlers import HandlerDriver
        from waypost._fleet.run_driver import RunDriver, own_folder
        from waypost._fleet.worker import AgentWorker, HandlerWorker
        from waypost._runs.worker.embedded import draining_on_signals

        check_positive("slots", slots, whole=True)
        check_options(options)
        if handler is not None:
            if agent is not None or folder or trust_baselines or functions or options:
                raise UsageError("A handler opens its runs itself. Give it with on_hold, slots and on_ready alone.")
            handling = HandlerDriver(self._store, handler, on_hold, self._queue_name)
            with draining_on_signals(self._draining):
                worker = HandlerWorker(self._store, handling, self._queue, self._draining)
                asyncio.run(worker.serve(self._temporal, slots, on_ready))
            return
        if agent is None or on_hold is not None:
            raise UsageError("A worker needs an agent, or else handler=, which on_hold goes with. Give one.")
        if own := options.keys() & {"goal", "workspace", "differences"}:
            raise UsageError(f"{min(own)} belongs to one run, not to a worker. Leave it out.")
        if not callable(agent):
            RunDriver.bind(agent, self._store)
        with own_folder(self._store, folder) as runs, draining_on_signals(self._draining):
            driver = RunDriver(self._store, agent, runs, self._queue, options, trusting=trust_baselines)
            attempts = AttemptDriver(self._store, functions, driver.check_trust)
            agents = AgentWorker(self._store, driver, attempts, self._queue, self._draining)
            asyncio.run(agents.serve(self._temporal, slots, on_ready))

    def _evaluate(
        self, evaluation: Evaluation, jobs: int | None, retries: int
    ) -> Generator[dict[str, Any], None, None]:
        from waypost._fleet.evaluations import IN_FLIGHT, rows_from_workers

        return rows_from_workers(self._store, self._temporal, self._queue, evaluation, jobs or IN_FLIGHT, retries)

    def drain(self) -> None:
        """Have `work` hand its runs back and return, for good. Any thread may call this."""
        self._draining.set()
