"""What a restore, a revert and an apply would make of a folder. Planning writes only blobs."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from waypost._base.errors import UsageError
from waypost._base.text import name_some
from waypost._journal.reader import Journal
from waypost._runs.folder.places import folder_of
from waypost._runs.folder.policy import folder_policy_for
from waypost._runs.history.diffs import Paths
from waypost._runs.history.keeping import merge_keeping, paths_to_keep
from waypost._runs.history.ranges import is_dropped, named_turn, predecessor
from waypost._runs.history.steps import Branch, Snapshot
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point, RunRow
from waypost._workspace import trees
from waypost._workspace.git import Detacher
from waypost._workspace.merge import Merged
from waypost._workspace.patches import clean_paths, is_gits_own, select
from waypost._workspace.relocate import Relocator

APPLIED = "applied"  # marks a checkpoint whose changes were applied to some folder


class EditPlan(NamedTuple):
    merged: Merged
    done: str  # as in "The user has ..."


# From a batch, a folder and that folder's tree.
Planner = Callable[[Batch, Path, bytes], EditPlan]


def carried_to(batch: Batch, snapshot: Snapshot, folder: Path) -> bytes:
    """The snapshot's tree, with its links, repositories and virtual environments leading into `folder`."""
    batch.rely_on(snapshot.tree)
    home = os.fsencode(folder)
    origin = os.fsencode(snapshot.folder) if snapshot.folder else None
    tree = Detacher(batch, snapshot.tree, home, origin).tree
    return Relocator(batch, tree, origin, home, finds_mentions=False).tree if origin else tree


def _tree_in(storage: Storage, batch: Batch, snapshot: Snapshot, folder: Path) -> bytes:
    storage.catalog.restorable(snapshot.point)
    if snapshot.folder != str(folder):
        return carried_to(batch, snapshot, folder)
    batch.rely_on(snapshot.tree)
    return snapshot.tree


def _name(storage: Storage, point: Point) -> str:
    return f"{storage.catalog.name(point.run)}@{point.seq}"


def _snapshot_at(storage: Storage, batch: Batch, point: Point) -> Snapshot:
    journal = Journal(storage.catalog)
    storage.catalog.restorable(point)
    fold = journal.fold(point)
    tree = folder_policy_for(fold.setup).tree_of(fold, storage, batch)
    if tree is None:
        raise UsageError(f"Checkpoint {_name(storage, point)} has no files. Choose another.")
    folder = fold.folder.path if fold.folder else folder_of(journal, point)
    return Snapshot(point, tree, str(folder) if folder else None, fold.progress.times)


def plan_restore(storage: Storage, point: Point, paths: Paths, batch: Batch, folder: Path, found: bytes) -> EditPlan:
    wanted = clean_paths(paths, str(folder))
    if not wanted:
        raise UsageError("Name the paths to restore, or `.` for all of them.")
    source = _tree_in(storage, batch, _snapshot_at(storage, batch, point), folder)
    name = _name(storage, point)
    tree = found
    for path in wanted:
        entry = _entry_to_restore(batch, source, found, path, name)
        if path:
            tree = trees.with_entry(batch, tree, path, entry)
        else:
            tree = source
    tree = _with_repositories_of(batch, found, trees.sparing(batch, found, tree))
    names = name_some([os.fsdecode(path) or "." for path in wanted])
    return EditPlan(Merged(tree, {}, {}, {}), f"restored {names} from {name}")


def _entry_to_restore(batch: Batch, source: bytes, found: bytes, path: bytes, name: str) -> trees.TreeEntry | None:
    shown = os.fsdecode(path)
    if is_gits_own(path):
        raise UsageError(f"{shown!r} is git's own data, which only goes back as a whole. Use git, or rewind.")
    then = trees.find(batch, source, path)
    now = trees.find(batch, found, path)
    if then is None and now is None:
        raise UsageError(f"{shown!r} is neither in {name} nor in the folder. Give it from the workspace's root.")
    for entry in (then, now):
        if entry and entry.kind == trees.LEFT_OUT:
            why = entry.ref.decode(errors="replace")
            raise UsageError(f"Snapshots leave out {shown!r} ({why}), so it cannot be restored. Name other paths.")
    return then


def _with_repositories_of(batch: Batch, found: bytes, tree: bytes) -> bytes:
    """A folder that stays keeps its `.git` as it is, as it does in a merge."""
    for name, was, now in list(trees.pairs(batch, found, tree)):
        if name == b".git":
            tree = trees.with_entry(batch, tree, name, was)
        elif was and now and was.kind == now.kind == trees.FOLDER:
            tree = trees.with_entry(batch, tree, name, replace(now, ref=_with_repositories_of(batch, was.ref, now.ref)))
    return tree


def plan_revert(
    storage: Storage, run: RunRow, at: int | str, keep: Paths | None, batch: Batch, folder: Path, found: bytes
) -> EditPlan:
    journal = Journal(storage.catalog)
    if step := named_turn(storage, run, at):
        changes = [(stretch.old, stretch.new, stretch.others) for stretch in step.stretches]
        name = f"turn {step.turn}"
    else:
        point = journal.locate(run, at)
        old, new = (_snapshot_at(storage, batch, end) for end in (predecessor(journal, point), point))
        changes = [(old, new, set())]
        name = f"checkpoint {_name(storage, point)}"
    ends = [end for old, new, _ in changes for end in (old, new)]
    for end in ends:
        storage.catalog.restorable(end.point)
    kept = paths_to_keep(batch, keep, folder, [found, *(end.tree for end in ends)])
    result = Merged(found, {}, {}, {})
    for old, new, others in reversed(changes):
        base = _tree_in(storage, batch, new, folder)
        undone = _tree_in(storage, batch, old, folder)
        for path in clean_paths(others):
            if not is_gits_own(path):
                undone = trees.with_entry(batch, undone, path, trees.find(batch, base, path))
                result.skipped[os.fsdecode(path)] = "someone else changed it before the turn had ended"
        merged = merge_keeping(batch, base, result.tree, undone, kept)
        result = Merged(
            merged.tree,
            result.conflicts | merged.conflicts,
            result.skipped | merged.skipped,
            result.hunks | merged.hunks,
        )
    return EditPlan(result, f"reverted the changes of {name}")


def plan_apply(
    storage: Storage,
    run: RunRow,
    head: Point,
    owner: int | None,
    keep: Paths | None,
    batch: Batch,
    folder: Path,
    found: bytes,
) -> EditPlan:
    """`owner` is the run that works in the folder, if one of the family does."""
    last = _snapshot_at(storage, batch, head)
    if restoring := Journal(storage.catalog).fold(head).progress.restoring:
        last = last._replace(tree=restoring[1])
    # Both are carried, even if one is at home, so that carrying them makes no difference between them.
    base, theirs = (carried_to(batch, end, folder) for end in (_parting(storage, batch, head, owner), last))
    kept = paths_to_keep(batch, keep, folder, [found, base, theirs])
    if earlier := _last_applied(storage, run, head):
        applied = carried_to(batch, _snapshot_at(storage, batch, earlier), folder)
        again = merge_keeping(batch, base, found, applied, kept)
        if not again.conflicts and not _changes_any_source(batch, found, again.tree):  # this folder still has all of it
            base = applied
    return EditPlan(merge_keeping(batch, base, found, theirs, kept), f"applied the changes of {_name(storage, head)}")


def _changes_any_source(batch: Batch, old: bytes, new: bytes) -> bool:
    return bool(select(batch, old, new, all=False).deltas)


def _last_applied(storage: Storage, run: RunRow, head: Point) -> Point | None:
    marked = (point for point in storage.catalog.marked(run, APPLIED) if point.run == head.run and point < head)
    return next((point for point in marked if not is_dropped(storage, (point,))), None)


def _partings(storage: Storage, run: int) -> list[Point]:
    """Where the run was forked from, where that run was, and so on."""
    partings = []
    while (parent := storage.catalog.anchor(Point(run, 1), branching=True)[1]) and parent.run < run:
        partings.append(parent)
        run = parent.run
    return partings


def _parting(storage: Storage, batch: Batch, head: Point, owner: int | None) -> Snapshot:
    """Where the run and `owner` parted, if one descends from the other. Else where it was forked, or its start."""
    own = _partings(storage, head.run)
    candidates = [parting for parting in own if parting.run == owner]
    if owner is not None:
        candidates += [parting for parting in _partings(storage, owner) if parting.run == head.run]
    point = next(iter(candidates + own), None)
    if point is None or Journal(storage.catalog).fold(point).progress.tree is None:
        first = Branch(storage, head).first
        point = first.point if first else head
    return _snapshot_at(storage, batch, _unpruned_twin(storage, point))


def _unpruned_twin(storage: Storage, point: Point) -> Point:
    """A fork's first checkpoint has the files of the one that it starts from, and is pruned by its own run's rules."""
    if not is_dropped(storage, (point,)):
        return point
    forks = storage.catalog.forks_of(point.run).get(point.seq, [])
    starts = (Point(storage.catalog.find(id).number, 1) for id in forks)
    return next((start for start in starts if not is_dropped(storage, (start,))), point)
