"""Driving a run on a worker.

A *stint* is one worker's time with one run, in a folder that is filled from the store and removed afterwards.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from waypost._agent.access import events_of, offer_store
from waypost._agent.agent import Agent
from waypost._base.errors import (
    RunBusy,
    RunPaused,
    RunWaiting,
    StoreUnreachable,
    UsageError,
    WaypostError,
    describe,
    warn,
)
from waypost._episodes.contract import facts_in
from waypost._episodes.opening import baseline_of
from waypost._episodes.recipe import Recipe
from waypost._fleet.endings import AGAIN, ASLEEP, FAILED, OVER, asleep_for
from waypost._journal.extensions import COMMAND, EPISODE
from waypost._journal.records import Folder
from waypost._runs.access import fold_of, row_of, session_of, setup_of, storage_of
from waypost._runs.api.run import Run
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.due import outlook
from waypost._runs.folder.places import made_folder, remove_cache
from waypost._runs.inbox.posting import secrets_in
from waypost._runs.lifecycle import borrowed
from waypost._runs.options import Budget, RunOptions
from waypost._runs.worker.submitting import record_cancel
from waypost._runs.worker_stint import Stint, serving
from waypost._runtimes.folders import remove
from waypost._storage.wakeups import Wakeups

AgentSource = Agent | Callable[[RunView], Agent]


class StopRequest:
    """A request to end a stint, which may come before there is anything to stop."""

    def __init__(self) -> None:
        self.reason = ""
        self._act: Callable[[str], object] = lambda _: None

    def request(self, reason: str) -> None:
        """Ask for the stop. The first `reason` is the one that is kept."""
        self.reason = self.reason or reason
        self._act(self.reason)

    def then(self, act: Callable[[str], object]) -> None:
        """Have `act` called with the reason: at once, if the request has come already."""
        self._act = act
        if self.reason:
            act(self.reason)


@contextlib.contextmanager
def own_folder(store: Store, named: str | os.PathLike[str] | None) -> Iterator[Path]:
    """The folder for this worker's workspaces, empty. A frozen worker keeps its lock, so none can wake in ours."""
    given = None if named is None else Path(named).expanduser().absolute()
    numbered = (storage_of(store).folder / "workers" / str(number) for number in itertools.count(1))
    candidates = [given] if given else numbered
    for folder in candidates:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (folder / "worker.lock").exists() and any(folder.iterdir()):
            if not given:
                continue
            raise UsageError(f"A worker clears its folder, and {folder} is not empty. Name a new folder.")
        with open(folder / "worker.lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            remove(folder / "runs")
            yield folder / "runs"
            return
    raise UsageError(f"Another worker is using {given}. Give each worker its own folder.")


class RunDriver:
    """Carries runs on with `agent`, each in its own part of `folder`. `trusting` is `--trust-baselines`."""

    def __init__(
        self, store: Store, agent: AgentSource, folder: Path, queue: str, options: RunOptions, *, trusting: bool
    ) -> None:
        self._store = store
        self._agent = agent
        self._folder = folder
        self._queue = queue
        self._options = options
        self._storage = storage_of(store)
        self._wakeups = Wakeups(storage_of(store))
        self._inbox = storage_of(store).inbox
        self._trusting = trusting

    def advance(self, id: str, number: int, workflow: str, stop: StopRequest) -> str:
        """Raises `RunBusy` and `StoreUnreachable`, which are worth another try."""
        opened: list[Run] = []
        try:
            if self._storage.catalog.name(number) != id:
                return OVER  # it has been deleted
            if "cancel" in self._inbox.kinds(number):
                record_cancel(self._store, id)
                return OVER
            if self._has_woken_only_to_look(number):
                return self._sleep_until_next_look(number)
            with serving(self._storage, id, Stint(retries=False)):
                self._drive(id, number, stop, opened)
        except (RunWaiting, RunPaused):
            if opened and not stop.reason:
                return self._fall_asleep(number, opened[0].seq, workflow)
            return AGAIN
        except (RunBusy, StoreUnreachable):
            raise
        except (Exception, SystemExit) as error:
            warn(f"Run {id} failed: {describe(error, secrets_in(self._store).hide)}")
            if not opened:  # else its session has recorded it, or has been fenced off
                self._record_failure(id, error)
            return FAILED
        return OVER

    def _fall_asleep(self, number: int, seq: int, workflow: str) -> str:
        def has_news() -> bool:
            seen = outlook(self._storage, number)
            return seen.is_due or seen.is_busy or seen.is_cancelled

        if not self._wakeups.add(number, seq, self._queue, workflow, has_news):
            return AGAIN
        return self._sleep_until_next_look(number)

    def _has_woken_only_to_look(self, number: int) -> bool:
        """True if its workflow's timer was for a call in doubt, and that is still in doubt."""
        if not self._wakeups.is_asleep(number):
            return False
        seen = outlook(self._storage, number)
        return seen.look_at != seen.wake_at and not seen.is_due

    def _sleep_until_next_look(self, number: int) -> str:
        look_at = outlook(self._storage, number).look_at
        return ASLEEP if look_at is None else asleep_for(max(look_at - self._storage.now(), 0))

    def handle(self, id: str) -> None:
        """The same, as a handler for the embedded worker."""
        self._drive(id, self._storage.catalog.find(id).number, StopRequest(), [])

    def _drive(self, id: str, number: int, stop: StopRequest, opened: list[Run]) -> None:
        view = self._store.read(id)
        if view.status == "done" and not self._inbox.kinds(number):
            return
        if EPISODE.of(setup_of(view)) is not None:
            facts = facts_in(fold_of(view), id)
            self.check_trust(baseline_of(self._storage, facts).recipe)
        agent = self.bind(self._agent if isinstance(self._agent, Agent) else self._agent(view), self._store)
        folder = self._folder / str(number)
        options: Any = {"state_version": setup_of(view).state_version} | dict(self._options) | _limits(view)
        has_own_folder = bool((EPISODE.of(setup_of(view)) or {}).get("baseline"))
        options |= {"workspace": None if has_own_folder else folder, "differences": "restore"}
        options["_lent"] = not has_own_folder
        if has_own_folder and view.workspace and view.workspace.name != made_folder(self._storage, row_of(view)).name:
            self._bring_home(id)
        del view

        def on_open(run: Run) -> None:
            opened.append(run)
            stop.then(run.pause)
            if not has_own_folder:  # the worker's lock guards the folder, and no later owner will look in it
                self._storage.leases.leave_folder(session_of(run).lease)

        try:
            for _ in events_of(agent, id, options, on_open):
                pass
        finally:
            remove(folder)
            if has_own_folder:  # under the lease, since this machine's workers would all use the same one
                with contextlib.suppress(WaypostError), borrowed(self._store, id, "journal") as session:
                    remove(made_folder(self._storage, session.run))
            remove_cache(self._storage, number)

    def _bring_home(self, id: str) -> None:
        """An episode that was forked into a person's folder, or copied from another store, would go on there."""
        with borrowed(self._store, id, "journal") as session:
            home = Folder(str(made_folder(self._storage, session.run)), "", 0)
            session.draft.set_folder(home)
            session.commit("resume", files=False)

    def check_trust(self, recipe: Recipe) -> None:
        """A baseline comes from the store, so what it asks of this machine needs the worker's own consent."""
        outside = recipe.outside
        asks = {
            "host commands": outside.reset or outside.check or outside.dirty,
            "host folders": recipe.mounts,
            "secrets": recipe.secrets,
        }
        asked = [what for what, some in asks.items() if some]
        if asked and not self._trusting:
            raise UsageError(
                f"The baseline {recipe.name} uses {' and '.join(asked)}. Start the workers with --trust-baselines."
            )

    @staticmethod
    def bind(agent: Agent, store: Store) -> Agent:
        """Give the agent the fleet's store, or refuse one that has another."""
        if not isinstance(agent, Agent):
            raise UsageError(
                f"A worker needs an Agent, not a {type(agent).__name__}. Give one, or a function that does."
            )
        if storage_of(offer_store(agent, store)).folder != storage_of(store).folder:
            raise UsageError("The agent has a different store from the fleet's. Leave its store out.")
        return agent

    def _record_failure(self, id: str, error: BaseException) -> None:
        """A failure before the run was open, such as a missing key, would otherwise show only in this worker's log."""
        with contextlib.suppress(WaypostError), borrowed(self._store, id, "journal") as session:
            reason = f"{describe(error, session.secrets.hide):.2000}"
            status = session.fold.progress.status
            is_finished = status == "done" and not self._inbox.kinds(session.run.number)  # by a later stint
            if not is_finished and (status, session.fold.last.reason) != ("failed", reason):
                session.commit("failure", files=False, status="failed", reason=reason)


def _limits(view: RunView) -> dict[str, Any]:
    """All that a worker takes from a stored run's settings is numbers: no code, no path and no permission."""
    settings = COMMAND.of(setup_of(view)) or {}
    limits = {name: settings.get(name) for name in ("context_window", "handover_turns")}
    turns = settings.get("max_turns") or None
    tokens = settings.get("max_tokens") or None
    cost = settings.get("max_cost") or None
    if turns or tokens or cost:
        limits["budget"] = Budget(turns=turns, tokens=tokens, cost=cost)
    return {name: limit for name, limit in limits.items() if limit}
