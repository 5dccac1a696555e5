"""Taking an episode: creating its run, or checking that this process may carry it on."""

from __future__ import annotations

import contextlib
from pathlib import Path

from msgspec.structs import replace

from waypost._base.errors import RunBusy, RunNotFound, UsageError, WaypostError, warn
from waypost._base.machine import boot_id, host_name, user_name
from waypost._episodes import baseline as baselines
from waypost._episodes.baseline import Baseline, Manifest, StoredBaseline
from waypost._episodes.contract import Contract, EpisodeFacts, facts_in, stage_facts
from waypost._episodes.folder_policy import EpisodeFolder
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.recipe import Recipe, plain
from waypost._journal.kinds import Kind
from waypost._journal.records import Folder
from waypost._runs.access import storage_of
from waypost._runs.api.run import Run
from waypost._runs.api.store import Store
from waypost._runs.folder.places import end_sandboxes, made_folder, sandbox_home, sandbox_label
from waypost._runs.lifecycle import new_trace, open_session
from waypost._runs.options import RunOptions
from waypost._runs.session.session import Session
from waypost._runtimes import sandboxes
from waypost._runtimes.sandbox import Sandbox
from waypost._runtimes.spec import Base
from waypost._storage import Storage


def baseline_of(storage: Storage, facts: EpisodeFacts) -> StoredBaseline:
    if facts.recipe:
        return StoredBaseline(Manifest(recipe=facts.recipe, fingerprint=sandboxes.fingerprint(Base())), 0)
    return baselines.find(storage, facts.baseline)


def open_episode(
    store: Store,
    id: str,
    options: RunOptions,
    baseline: str | Baseline | None = None,
    contract: Contract | None = None,
    *,
    recipe: Recipe | None = None,
    start: bool = True,
    keep_running: bool = False,
    only_new: bool = False,
    force: bool = False,
    event: Kind = "",
) -> OwnedEpisode:
    """`recipe` stands in for a baseline, to put a sandbox over the folder in `options`."""
    if not isinstance(contract, Contract | None):
        raise UsageError(f"contract is {contract!r:.60}. Give a Contract.")
    wanted = None if baseline is None else baselines.find(storage_of(store), baseline)
    if wanted is None and recipe is None:
        storage_of(store).catalog.find(id)
    opening = _Opening(wanted, contract, recipe, only_new, force)
    session = open_session(store, id, options.copy(), policy=opening)
    episode = OwnedEpisode(Run(session), opening.baseline, opening.sandbox, keep_running=keep_running)
    try:
        if event and not opening.sandbox:
            episode.stage_facts(machine="")
            session.commit(event, files=False, reason=f"on {host_name()}")
        if start:
            episode.start()
    except BaseException as error:
        episode.__exit__(None, error, None)
        if opening.created and isinstance(error, WaypostError):  # so that the id is free for a corrected baseline
            with contextlib.suppress(WaypostError):
                store.delete(id)
        raise
    return episode


class _Opening(EpisodeFolder):
    """The policy of an owner that has asked for an episode, which it may have to create."""

    baseline: StoredBaseline

    def __init__(
        self,
        wanted: StoredBaseline | None,
        contract: Contract | None,
        recipe: Recipe | None,
        only_new: bool,
        force: bool,
    ) -> None:
        self.wanted = wanted
        self.contract = contract
        self.recipe = recipe
        self.only_new = only_new
        self.force = force
        self.created = False
        self.sandbox: Sandbox | None = None

    def prepare(self, session: Session) -> None:
        self.created = not session.seq
        facts = self._create(session) if self.created else self._resume(session)
        if facts.baseline and session.options.get("workspace") is not None:
            raise UsageError("An episode on a baseline has a workspace of its own. Name no folder for it.")
        stage_facts(session, facts, self.baseline)
        super().prepare(session)
        path = session.secrets.locate(plain(facts.contract)) if self.created else None
        if path:
            raise UsageError(f"The contract's {path[0]} holds a secret, which would be stored. Use its variable.")
        self._adopt_or_end_sandboxes(session, facts)
        if facts.baseline:
            if not self.sandbox and self.baseline.drifted():
                warn(f"The host's system folders have changed since {self.baseline} was built on them. Rebuild it.")
            _choose_folder(session)

    def _adopt_or_end_sandboxes(self, session: Session, facts: EpisodeFacts) -> None:
        storage = session.storage
        for sandbox in sandboxes.find(sandbox_home(storage), sandbox_label(session.run)):
            if facts.machine and facts.state == "running" and sandbox.id == facts.runtime:
                self.sandbox = sandbox
                self.is_tended = True
            else:
                sandbox.stop()
        if not self.sandbox:
            end_sandboxes(storage, session.run)

    def _create(self, session: Session) -> EpisodeFacts:
        if not (self.wanted or self.recipe):
            raise RunNotFound(f"There is no episode {session.run.id}. Name a baseline to create it from.")
        if self.recipe and session.options.get("workspace") is None:
            raise UsageError("A sandbox with no baseline works in a folder of yours. Name it as the workspace.")
        session.options["trace"] = trace = new_trace(session.options.get("trace"))
        facts = EpisodeFacts(baseline=str(self.wanted or ""), recipe=self.recipe, contract=Contract(), trace=trace)
        self.baseline = self.wanted or baseline_of(session.storage, facts)
        first = self.baseline.manifest.parts.get("workspace")
        usual = Contract(
            owner=session.options.get("owner") or user_name(), revision=first.tree.hex()[:32] if first else None
        )
        contract = _completed(self.contract or usual, usual)
        return replace(facts, contract=contract, secrets=self.baseline.recipe.secrets)

    def _resume(self, session: Session) -> EpisodeFacts:
        id = session.run.id
        fold = session.fold
        # By a killed process: this one finishes it.
        half_made = bool(session.lease.abandoned and fold.last.kind == "create")
        if self.only_new and not half_made:
            raise UsageError(f"There is already a run {id}. Choose another id, or start or reset that episode.")
        facts = facts_in(fold, id)
        if (self.wanted and str(self.wanted) != facts.baseline) or (self.recipe and facts.baseline):
            raise UsageError(
                f"Episode {id} was made on {facts.baseline or 'your own folder'}, and cannot resume on "
                f"{self.wanted or 'a bare sandbox'}. Name no baseline to carry it on, or use a new id."
            )
        if self.contract and _completed(self.contract, facts.contract) != facts.contract:
            raise UsageError(f"Episode {id} has another contract, which cannot change. Give none, or use a new id.")
        if facts.state == "running" and facts.machine not in ("", host_name()) and not self.force:
            raise RunBusy(
                f"Episode {id} was left running on {facts.machine}. Detach it there, or if that machine is lost, "
                f"`waypost episode attach {id} --force`."
            )
        facts = replace(facts, recipe=self.recipe or facts.recipe)
        self.baseline = baseline_of(session.storage, facts)
        return facts


def _completed(contract: Contract, usual: Contract) -> Contract:
    return replace(contract, owner=contract.owner or usual.owner, revision=contract.revision or usual.revision)


def _choose_folder(session: Session) -> None:
    """Nobody's work is in a folder that waypost made, so a stale or doubtful one is simply restored."""
    was = session.fold.folder
    made = made_folder(session.storage, session.run)
    if session.fold.progress.tree is None or (was and not was.path.endswith(f"/workspaces/{made.name}")):
        return  # it has no files yet, or it is a fork that was given a folder
    session.options["workspace"] = made
    if not (was and _is_same_folder(was, made)):
        session.options["differences"] = session.options.get("differences") or "restore"


def _is_same_folder(was: Folder, path: Path) -> bool:
    return path.is_dir() and (was.path, was.boot, was.inode) == (str(path), boot_id(), path.stat().st_ino)
