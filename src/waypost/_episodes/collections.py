"""`Baselines` and `Episodes`: what a store holds of each."""

from __future__ import annotations

import builtins
import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Unpack

from msgspec import Struct

from waypost._base.errors import RunNotFound, StoreDamaged, UsageError, warn
from waypost._base.machine import host_name
from waypost._base.text import name_some
from waypost._episodes import baseline as baselines
from waypost._episodes import finishing
from waypost._episodes.baseline import Baseline
from waypost._episodes.build import build
from waypost._episodes.contract import Contract, EpisodeFacts, facts_in
from waypost._episodes.episode import Episode
from waypost._episodes.made_folder import workspace_in
from waypost._episodes.opening import baseline_of, open_episode
from waypost._episodes.proof import BaselineFinding, prove
from waypost._episodes.recipe import read_recipe
from waypost._episodes.verifier import EpisodeVerdict
from waypost._journal.extensions import EPISODE
from waypost._runs.access import fold_of, row_of, secrets_of, setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.folder.places import sandbox_home, sandbox_label
from waypost._runs.options import RunOptions
from waypost._runtimes import sandboxes
from waypost._runtimes.probes import RuntimeProbe, probe_each
from waypost._runtimes.scratch import clear_scratch


class EpisodeInfo(Struct, frozen=True, kw_only=True):
    """How an episode stands.

    Attributes:
        id: The id of the episode, and of its run.
        state: `running`, `stopped`, `detached` or `finished`.
        status: The run's status.
        seq: Its latest checkpoint.
        time: When that was committed.
        baseline: As `NAME@DIGEST`. None for a sandbox over the user's own folder.
        runtime_id: The id of its sandbox, while it has one.
        isolation: What isolates that sandbox, in words.
        machine: Where it was left running.
        storage_id: The id of its workspace, which a reset replaces.
        policy: A hash of the policy that it works under, as its checkpoints record it.
        workspace: The workspace's folder on this machine, if it has one.
        contract: What it may change, what counts as done, and what is kept.
    """

    id: str
    state: str
    status: str
    seq: int
    time: datetime
    baseline: str | None
    runtime_id: str | None
    isolation: str | None
    machine: str | None
    storage_id: str | None
    policy: str | None
    workspace: Path | None
    contract: Contract


def _views(store: Store) -> Iterator[tuple[RunView, EpisodeFacts]]:
    for run in store.runs():
        try:
            view = store.read(run.id)
            if EPISODE.of(setup_of(view)) is not None:
                yield view, facts_in(fold_of(view), view.id)
        except RunNotFound:
            pass
        except StoreDamaged:
            warn(f"Run {run.id} is damaged, and was passed over. Run `waypost verify`.")


class Baselines:
    """Builds and keeps the environments that episodes start from.

    Args:
        store: Where they are kept; by default `Store()`.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or Store()

    def build(self, file: str | os.PathLike[str], *, on_output: Callable[[bytes], object] | None = None) -> Baseline:
        """Build a baseline. Earlier builds of its name, and their episodes, stay.

        Args:
            file: The TOML file that describes it.
            on_output: Gets the output of the set-up commands as it comes.
        """
        return Baseline(build(storage_of(self._store), secrets_of(self._store), read_recipe(file), on_output))

    def get(self, name: str) -> Baseline:
        """Find a build. `name` is `NAME@DIGEST`, or `NAME` for that name's latest."""
        return Baseline(baselines.find(storage_of(self._store), name))

    def list(self) -> builtins.list[Baseline]:
        """Every build, the latest first."""
        return [Baseline(stored) for stored in baselines.stored(storage_of(self._store))]

    def delete(self, name: str | Baseline) -> builtins.list[Baseline]:
        """Delete builds, and return them. Refused while an episode stands on one.

        Args:
            name: One build, or a bare `NAME` for all of that name.
        """
        storage = storage_of(self._store)
        found = baselines.find(storage, name)
        doomed = [found] if "@" in str(name) else baselines.stored(storage, f"{name}@")
        users = {view.id: facts.baseline for view, facts in _views(self._store) if facts.baseline in map(str, doomed)}
        if users:
            first, *others = users
            too = f", and so do {name_some(others)}" if others else ""
            advice = "Delete its episodes first, with `waypost episode delete ID`"
            raise UsageError(f"Episode {first} stands on {users[first]}{too}. {advice}.")
        for baseline in doomed:
            baselines.forget(storage, baseline)
        return [Baseline(baseline) for baseline in doomed]

    def check(self, name: str | Baseline) -> builtins.list[BaselineFinding]:
        """Try resume, reset and deletion on throw-away episodes of the baseline `name`: one finding for each."""
        return prove(self._store, baselines.find(storage_of(self._store), name))


class Episodes:
    """Makes, resumes, judges and deletes episodes: runs that work in a sandbox. Threads may share it.

    Args:
        store: Where they are kept; by default `Store()`.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or Store()

    def open(
        self,
        id: str,
        *,
        baseline: str | Baseline | None = None,
        contract: Contract | None = None,
        start: bool = True,
        keep_running: bool = False,
        **options: Unpack[RunOptions],
    ) -> Episode:
        """Create the episode, or resume it, and be its one writer until it is closed.

        Args:
            id: The episode's id, which is also its run's.
            baseline: Needed to create it. A different one for an existing episode is refused.
            contract: A new episode's terms. A different one for an existing episode is refused.
            start: Whether to start a runtime, if none is running.
            keep_running: Whether a runtime started here outlives the `Episode` and this process, until `stop`.
            options: Those of `Store.run`, but for `workspace`.
        """
        owned = open_episode(self._store, id, options, baseline, contract, start=start, keep_running=keep_running)
        return Episode(owned)

    def create(
        self,
        id: str,
        *,
        baseline: str | Baseline,
        contract: Contract | None = None,
        keep_running: bool = False,
        **options: Unpack[RunOptions],
    ) -> Episode:
        """Create an episode and start it. The arguments are those of `open`, but an id that is taken is refused."""
        owned = open_episode(self._store, id, options, baseline, contract, keep_running=keep_running, only_new=True)
        return Episode(owned)

    def attach(
        self, id: str, *, force: bool = False, keep_running: bool = False, **options: Unpack[RunOptions]
    ) -> Episode:
        """Bring an episode's files to this machine and start it.

        Args:
            id: The episode.
            force: Take it from a machine where it was left running, as of its last checkpoint.
            keep_running: As for `open`.
            options: As for `open`.
        """
        owned = open_episode(self._store, id, options, keep_running=keep_running, force=force, event="attach")
        return Episode(owned)

    def inspect(self, id: str) -> EpisodeInfo:
        """How the episode `id` stands. This only reads, so it works while another process owns the episode."""
        view = self._store.read(id)
        return self._info(view, facts_in(fold_of(view), id), self._running())

    def list(self) -> builtins.list[EpisodeInfo]:
        """The episodes, the most recently changed first."""
        running = self._running()
        return [self._info(view, facts, running) for view, facts in _views(self._store)]

    def _running(self) -> dict[str, str]:
        return {sandbox.label: sandbox.id for sandbox in sandboxes.find(sandbox_home(storage_of(self._store)))}

    def _info(self, view: RunView, facts: EpisodeFacts, running: dict[str, str]) -> EpisodeInfo:
        storage = storage_of(self._store)
        runtime = running.get(sandbox_label(row_of(view)))
        if facts.state == "running" and not runtime:
            elsewhere = facts.machine not in ("", host_name()) or (storage.shared and view.status == "running")
            runtime = facts.runtime if elsewhere else None
        state = facts.state
        if runtime:
            state = "running"
        elif state == "running":
            state = "stopped"
        folder = None
        if view.workspace and view.workspace.is_dir():
            with contextlib.suppress(UsageError):  # its baseline was deleted just as it was made
                folder = workspace_in(view.workspace, baseline_of(storage, facts).recipe)
        return EpisodeInfo(
            id=view.id,
            state=state,
            status=view.status,
            seq=view.seq,
            time=view.checkpoint.time,
            baseline=facts.baseline or None,
            runtime_id=runtime,
            isolation=facts.isolation or None,
            machine=facts.machine if runtime and facts.machine else None,
            storage_id=facts.storage or None,
            policy=view.checkpoint.versions.get("episode_policy"),
            workspace=folder,
            contract=facts.contract,
        )

    def finish(
        self,
        id: str,
        *,
        verify: str | None = None,
        verify_files: str | os.PathLike[str] | None = None,
        verify_seconds: float | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> EpisodeVerdict:
        """Stop it, judge a copy of its files in a fresh runtime, and apply its retention.

        A finished episode keeps its verdict, unless the arguments make another verifier. That one judges it again.

        Args:
            id: The episode.
            verify: The verifier, if the contract names none or the episode has finished.
            verify_files: A folder to lay over the copy, after the contract's own.
            verify_seconds: In place of the contract's.
            out: A new folder for `verdict.json` and `artifacts/`.
        """
        return finishing.finish(
            self._store, id, verify=verify, verify_files=verify_files, verify_seconds=verify_seconds, out=out
        )

    def verdict(self, id: str) -> EpisodeVerdict:
        """The verdict on the finished episode `id`, also once retention has deleted its run."""
        kept = finishing.find(self._store, id)
        if not kept:
            raise UsageError(f"Run {id} has no verdict. `waypost episode finish {id}` judges an episode.")
        return kept.verdict

    def delete(self, id: str) -> None:
        """Delete the episode `id`: its runtime, run, verdict and the files that waypost made. `gc` frees the blobs."""
        finishing.delete(self._store, id)

    def sweep(self) -> builtins.list[str]:
        """Clear away what killed processes left on this machine. Returns the episodes whose runtime it ended."""
        storage = storage_of(self._store)
        ended = []
        clear_scratch(storage.folder)
        for sandbox in sandboxes.recorded(sandbox_home(storage)):
            start, _, number = sandbox.label.rpartition("-")
            holding = storage.leases.holding(int(number))
            if holding.is_live:
                continue
            if sandbox.alive():
                if holding.id and not holding.is_held and self._last_runtime(holding.id) == sandbox.id:
                    continue
                ended.append(holding.id or start)
            sandbox.stop()
        return ended

    def _last_runtime(self, id: str) -> str | None:
        with contextlib.suppress(RunNotFound, StoreDamaged):
            return self._store.read(id).checkpoint.versions.get("runtime")
        return None

    @staticmethod
    def doctor(*runtimes: str) -> builtins.list[RuntimeProbe]:
        """Find out which sandboxes work on this machine, by trying them. `runtimes` names some; by default, all."""
        return list(probe_each(runtimes))
