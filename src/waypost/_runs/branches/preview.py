"""A rewind's plan, as a person is shown it. This takes no lease, and leaves the store and the folder as they are."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from waypost._base.secrets import Secrets
from waypost._effects.ledger import effects_since
from waypost._journal.fold import Fold
from waypost._journal.reader import Journal
from waypost._runs.access import AnyStore, journal_of, secrets_of, storage_of
from waypost._runs.branches.others import OthersWork, others_work
from waypost._runs.branches.plan import FolderNow, RewindPlan, check_only, find_target, plan_rewind
from waypost._runs.folder.moved import moved_to
from waypost._runs.folder.places import made_folder, open_workspace
from waypost._runs.folder.policy import folder_policy_for
from waypost._runs.options import Only, check_id
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point, RunRow
from waypost._upkeep.compare import Diff, compare
from waypost._workspace import trees
from waypost._workspace.git_worktree import worktree_of
from waypost._workspace.workspace import checked_folder


class RewindPreview(Struct, frozen=True, kw_only=True):
    """What a rewind would change, from the run and its folder as they are now.

    Attributes:
        diff: The changes to the context, the state and the files.
        unsaved: Paths whose changes no checkpoint holds.
        effects: The outside effects since, which stay: each a dict of `tool`, `args`, `status` and `result`.
        others: What it takes back that a person or another run did.
    """

    diff: Diff
    unsaved: list[str]
    effects: list[dict[str, Any]]
    others: list[OthersWork] = []


def preview(store: AnyStore, id: str, to: int | str, only: Only) -> RewindPreview:
    check_only(only)
    storage = storage_of(store)
    journal = journal_of(store)
    run = storage.catalog.find(check_id(id))
    head = journal.locate(run, None)
    before = journal.fold(head)
    batch = Batch(storage.blobs)
    try:
        target = find_target(storage, batch, folder_policy_for(before.setup), journal.locate(run, to))
        saved = before.progress.restoring[1] if before.progress.restoring else before.progress.tree
        now = folder_now(store, run, before, saved, batch)
        plan = plan_rewind(journal, batch, run, target, saved, now, only)
        others = others_work(storage, batch, head, before.setup, plan)
        after = before if only == "files" else target.fold
        names = (f"{id}@{head.seq}", target.name)
        ends = (before.with_tree(plan.present), after.with_tree(_outcome(batch, plan)))
        diff = compare(batch, names, *ends, files=True, patches=False)
    finally:
        batch.discard()
    effects = [] if only == "files" else _effects_left(journal, run, head, target.point)
    diff = replace(diff, refs=diff.refs + plan.worktree.refs)
    return RewindPreview(diff=diff, unsaved=plan.unsaved, effects=effects, others=others)


def _outcome(batch: Batch, plan: RewindPlan) -> bytes | None:
    """The plan's files, with the live databases as they are."""
    tree = plan.tree
    if tree and plan.present:
        for path in map(os.fsencode, plan.in_use):
            tree = trees.with_entry(batch, tree, path, trees.find(batch, plan.present, path))
    return tree


def folder_now(store: AnyStore, run: RunRow, fold: Fold, saved: bytes | None, batch: Batch) -> FolderNow | None:
    """The folder as a rewind would find it, once it had restored a missing, empty or half-restored one."""
    storage = storage_of(store)
    path = Path(fold.folder.path) if fold.folder else made_folder(storage, run)
    secrets = Secrets(secrets_of(store) | storage.secrets)
    if fold.folder:
        path = moved_to(fold.folder, batch, saved, storage.folder) or path
    if fold.folder and not fold.progress.restoring and os.path.isdir(path):
        path = checked_folder(path, storage.folder)
        with contextlib.closing(open_workspace(storage, run, fold, path, batch, secrets)) as workspace:
            found = workspace.snapshot()
        if trees.changed_names(batch, None, found):
            recorded = fold.progress.worktree
            has_writers = folder_policy_for(fold.setup).has_writers(fold)
            return FolderNow(path, found, worktree_of(path, batch, recorded), recorded, secrets.needles, has_writers)
    return FolderNow(path, saved, needles=secrets.needles) if saved else None


def _effects_left(journal: Journal, run: RunRow, head: Point, target: Point) -> list[dict[str, Any]]:
    left = [effect for effect in effects_since(journal, run, head, target) if effect.status != "failed"]
    return [{"tool": e.tool, "args": e.args, "status": e.status, "result": e.result} for e in left]
