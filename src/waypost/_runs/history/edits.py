"""Carrying out a restore, a revert or an apply. Each is a journalled restore, so a kill is finished as one is."""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial
from pathlib import Path

from msgspec import Struct, msgpack
from msgspec.structs import replace

from waypost._base.errors import MergeConflict, RunMoved, UsageError, warn
from waypost._base.secrets import Secrets
from waypost._base.text import name_some
from waypost._journal.fold import Fold
from waypost._runs.access import AnyStore, journal_of, secrets_of, storage_of
from waypost._runs.branches.preview import folder_now
from waypost._runs.folder.attach import late_change
from waypost._runs.folder.interruptions import interrupt
from waypost._runs.folder.places import open_workspace
from waypost._runs.folder.restore import put_back, without_spared
from waypost._runs.history.diffs import scratch_batch
from waypost._runs.history.edit_plans import APPLIED, EditPlan, Planner, plan_apply
from waypost._runs.lifecycle import borrowed, close_session, open_session
from waypost._runs.options import Path as PathLike
from waypost._runs.session.session import Session
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point, RunRow
from waypost._upkeep.compare import FileChange, FileFilter, file_changes
from waypost._workspace import trees
from waypost._workspace.file_times import TimesLayer, has_a_time_that_matters
from waypost._workspace.git_changes import changed_work
from waypost._workspace.git_ignored import GitIgnored
from waypost._workspace.workspace import checked_folder

_NO_RUN = RunRow(0, "", 0)


class FolderEdit(Struct, frozen=True, kw_only=True):
    """What a restore, a revert or an apply has changed in a folder, or with `dry_run` would change.

    Attributes:
        folder: The folder in question.
        files: The paths that change.
        hidden: How many more files change, which git ignores.
        conflicts: Why, by path. Only a dry run has any: otherwise they raise `MergeConflict`.
        skipped: Why, by path: changes that are left behind, and are no conflict.
        hunks: As in `MergeConflict`.
        seen: The SEQ to pass as `seen`, after a dry run.
        saved: The checkpoint, as `ID@SEQ`, that holds the files as they were. None if nothing was changed.
        checkpoint: The checkpoint that holds the result. Reverting it undoes the edit.
    """

    folder: Path
    files: list[FileChange]
    hidden: int
    conflicts: dict[str, str]
    skipped: dict[str, str]
    hunks: dict[str, str] = {}
    seen: int
    saved: str | None = None
    checkpoint: str | None = None


def edit_run(store: AnyStore, run: RunRow, planner: Planner, *, dry_run: bool, seen: int | None) -> FolderEdit:
    """Edit the run's own folder."""
    journal = journal_of(store)
    head = journal.locate(run, None)
    fold = journal.fold(head)
    if fold.progress.tree is None:
        raise UsageError(f"Run {run.id} has no files. Name a run that has a workspace.")
    if dry_run:
        with scratch_batch(storage_of(store)) as batch:
            now = folder_now(store, run, fold, _saved_tree(fold), batch)
            assert now
            return _described(batch, now.path, now.tree, planner(batch, now.path, now.tree), head.seq)
    with borrowed(store, run.id, "files", seen=seen, differences="keep") as session:
        return _carry_out(session, planner)


def _saved_tree(fold: Fold) -> bytes | None:
    return fold.progress.restoring[1] if fold.progress.restoring else fold.progress.tree


def apply(
    store: AnyStore, run: RunRow, to: PathLike, *, keep: list[PathLike], dry_run: bool, seen: int | None
) -> FolderEdit:
    storage = storage_of(store)
    head = journal_of(store).locate(run, None)
    if seen not in (None, head.seq):
        raise RunMoved(f"Run {run.id} is at checkpoint {head.seq}, not {seen}, so nothing was changed. Look again.")
    folder = checked_folder(to, storage.folder)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Name one that has the project, with --to.")
    owner = _kin_in(store, run, folder)
    _warn_of_unsaved(store, run, head)
    planner = partial(plan_apply, storage, run, head, owner.number if owner else None, keep)
    if owner:
        edit = edit_run(store, owner, planner, dry_run=dry_run, seen=None)
    else:
        edit = _edit_other_folder(store, run, folder, planner, dry_run=dry_run)
    if edit.checkpoint:
        storage.catalog.mark(head, APPLIED)
    return replace(edit, seen=head.seq)


def _edit_other_folder(store: AnyStore, run: RunRow, folder: Path, planner: Planner, *, dry_run: bool) -> FolderEdit:
    """Look first, so that no run is made for an apply that changes nothing."""
    storage = storage_of(store)
    with scratch_batch(storage) as batch:
        secrets = Secrets(secrets_of(store) | storage.secrets)
        with contextlib.closing(open_workspace(storage, _NO_RUN, Fold(), folder, batch, secrets)) as workspace:
            found = workspace.snapshot()
        plan = planner(batch, folder, found)
        if not dry_run:
            _refuse_conflicts(plan)
        if dry_run or not trees.changed_names(batch, found, plan.merged.tree):
            return _described(batch, folder, found, plan, 0)
    return _apply_in_a_new_run(store, run, folder, planner)


def _kin_in(store: AnyStore, run: RunRow, folder: Path) -> RunRow | None:
    """The run of this family whose workspace the folder is."""
    storage = storage_of(store)
    kin = {point.run for point in storage.catalog.family(run)}
    for place in (folder, *folder.parents):
        for number, id in storage.leases.runs_in(place):
            if number == run.number:
                raise UsageError(f"{place} is run {id}'s own folder, and has its changes. Name another with --to.")
            if number in kin and place != folder:
                raise UsageError(f"{folder} is only a part of run {id}'s workspace. Apply with --to {place}.")
            if number in kin:
                return storage.catalog.find(id)
    return None


def _warn_of_unsaved(store: AnyStore, run: RunRow, head: Point) -> None:
    fold = journal_of(store).fold(head)
    saved = _saved_tree(fold)
    with scratch_batch(storage_of(store)) as batch:
        now = folder_now(store, run, fold, saved, batch)
        if now is None:
            raise UsageError(f"Run {run.id} has no files. Name a run that has a workspace.")
        rules = GitIgnored(batch, now.tree)
        unsaved = [name for name in changed_work(batch, saved, now.tree) if not rules.covers(os.fsencode(name))]
    if unsaved:
        warn(f"No checkpoint of run {run.id} holds the changes to {name_some(unsaved)}, so they are not applied.")


def _apply_in_a_new_run(store: AnyStore, source: RunRow, folder: Path, planner: Planner) -> FolderEdit:
    """A folder that is no run's gets one, to hold what is overwritten and to journal the restore."""
    id = f"apply-{source.id[:100]}-{os.urandom(3).hex()}"
    session = open_session(store, id, {"goal": f"Apply {source.id} to {folder}.", "workspace": folder})
    try:
        edit = _carry_out(session, planner)
        session.commit("close", files=False, status="done")
        return edit
    finally:
        session.closed = True
        close_session(session, None)


def _described(batch: Batch, folder: Path, found: bytes, plan: EditPlan, seen: int) -> FolderEdit:
    tree, conflicts, skipped, hunks = plan.merged
    files, hidden = file_changes(batch, found, tree, FileFilter(all=False, renames=True), patches=True)
    return FolderEdit(
        folder=folder, files=files, hidden=hidden, conflicts=conflicts, skipped=skipped, hunks=hunks, seen=seen
    )


def _refuse_conflicts(plan: EditPlan) -> None:
    if plan.merged.conflicts:
        raise MergeConflict(plan.merged.conflicts, plan.merged.hunks)


def _carry_out(session: Session, planner: Planner) -> FolderEdit:
    workspace = session.workspace
    assert workspace
    found = workspace.snapshot()
    try:
        plan = planner(session.batch, workspace.path, found)
        _refuse_conflicts(plan)
    except (UsageError, MergeConflict):
        session.batch.discard()
        raise
    target = plan.merged.tree
    edit = _described(session.batch, workspace.path, found, plan, session.seq)
    changed = trees.changed_names(session.batch, found, target)
    if not changed:
        session.batch.discard()
        return edit
    _account_for_found(session, found)
    shown = [change.path for change in edit.files if change.kind != "folder"] or changed
    session.draft.notify(f"The user has {plan.done}. That changed these files: {name_some(shown, 40)}.")
    if session.fold.progress.times:
        _order_for_make(session, target, changed)
    put_back(session, found, target, plan.done)
    written = without_spared(session, changed)
    spared = dict.fromkeys(sorted(set(changed) - set(written)), "another program was using it")
    return replace(
        edit,
        files=[change for change in edit.files if change.path not in spared],
        skipped=edit.skipped | spared,
        saved=f"{session.run.id}@{session.seq - 1}",
        checkpoint=f"{session.run.id}@{session.seq}",
    )


def _account_for_found(session: Session, found: bytes) -> None:
    """Do now what a resume would have done on seeing the folder, since the edit will hide that from it."""
    progress = session.fold.progress
    if running := [call for call in progress.pending if call.stage == "running"]:
        disturbed = late_change(session, running, found) or "the user has changed the files since"
        interrupt(session, running, found, disturbed=disturbed)
    elif unsaved := changed_work(session.batch, progress.tree, found):
        session.draft.notify(
            f"While the run was stopped, these files were changed by someone else: {name_some(unsaved, 40)}."
        )


def _order_for_make(session: Session, tree: bytes, changed: list[str]) -> None:
    """Changed sources become the newest files. Build outputs become the oldest: they were made from other sources."""
    assert session.workspace
    rules = GitIgnored(session.batch, tree)
    times = {path: at for path, at in session.workspace.mtimes(None) if has_a_time_that_matters(path)}
    now = time.time_ns()
    times |= {path: 0 if rules.covers(path) else now for path in map(os.fsencode, changed)}
    session.draft.set_times(session.draft.keep_unsearched(msgpack.encode(TimesLayer(times))))
