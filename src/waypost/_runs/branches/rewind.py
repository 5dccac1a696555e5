"""Rewinding a run that this process owns: plan, save what would be lost, then apply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from waypost._base.errors import RunNotFound, StoreDamaged, UnsavedChanges, UsageError, warn
from waypost._base.text import name_some
from waypost._effects.tools import AnyTool
from waypost._journal.extensions import SUBMITTED
from waypost._journal.fold import branched
from waypost._journal.records import Record
from waypost._runs.access import AnyStore, journal_of, storage_of
from waypost._runs.branches.others import OthersWork, describe_work, others_work
from waypost._runs.branches.plan import FolderNow, RewindPlan, check_only, find_target, plan_rewind
from waypost._runs.calls.drive import drive
from waypost._runs.folder.beside_files import linked_worktree
from waypost._runs.folder.others_changes import note_others
from waypost._runs.folder.policy import FolderPolicy
from waypost._runs.folder.rehome import tell_both
from waypost._runs.folder.restore import complete_restore
from waypost._runs.lifecycle import borrowed
from waypost._runs.options import Only, check_id
from waypost._runs.session.beside_files import WorktreeRecorder
from waypost._runs.session.session import Session
from waypost._runs.waits.undo import undo_since
from waypost._storage.blobs import Swept
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.git_changes import moved_exports
from waypost._workspace.git_worktree import WorktreeState
from waypost._workspace.restore import check_blobs
from waypost._workspace.workspace import IGNORE_FILE


class Rewound(NamedTuple):
    record: Record  # the rewind's own. The checkpoint before it undoes it
    seq: int  # the run's latest, which follows that record if files were restored
    others: list[OthersWork]
    undone: Sequence[dict[str, Any]] = ()  # the effects that were taken back first


def rewind_run(
    store: AnyStore,
    id: str,
    to: int | str,
    *,
    force: bool,
    only: Only,
    seen: int | None,
    undo: Iterable[AnyTool] | None,
) -> Rewound:
    """Rewind a run that has no owner. The tools of `undo` first take back the effects that would stay."""
    catalog = storage_of(store).catalog
    catalog.restorable(journal_of(store).locate(catalog.find(check_id(id)), to))
    with borrowed(store, id, "files", seen=seen, differences="keep") as session:
        try:
            undone = [] if undo is None else undo_before_rewind(session, to, undo, force=force, only=only)
            return rewind(session, to, force=force, only=only)._replace(undone=undone)
        except UnsavedChanges:
            session.batch.discard()
            raise


def checked_plan(session: Session, to: int | str, *, force: bool, only: Only) -> RewindPlan:
    """Raises whatever would refuse the rewind."""
    session.check_open()
    check_only(only)
    if session.running:
        raise UsageError(f"A call of run {session.run.id} is running. Rewind once it has ended.")
    if tie := session.storage.catalog.children.tie_of(session.run.number):
        root = session.storage.catalog.name(tie.root)
        raise UsageError(
            f"Run {session.run.id} is a child, and goes back with its parent. Rewind {root}, or fork this."
        )
    plan = session.guests.admit_during(plan_for, session, session.journal.locate(session.run, to), only)
    if plan.unsaved and not force and only != "conversation":
        raise UnsavedChanges(
            f"The workspace has changes that no checkpoint holds: {name_some(plan.unsaved)}. "
            "Rewind with force (--force) to checkpoint them first."
        )
    return plan


def undo_before_rewind(
    session: Session, to: int | str, tools: Iterable[AnyTool], *, force: bool, only: Only
) -> list[dict[str, Any]]:
    """The undo comes first, so that after a kill or a failure the same rewind carries on with it."""
    if only == "files":
        raise UsageError("A rewind of the files alone leaves no effect behind. Leave the undo out.")
    plan = checked_plan(session, to, force=force, only=only)
    number = session.run.number
    if session.storage.catalog.schedule.queue_of(number) and "cancel" not in session.storage.inbox.kinds(number):
        warn(f"A worker will carry run {session.run.id} on, and may do again what is undone. A cancel prevents that.")
    report = drive(session, undo_since(session, tools, plan.target.point))
    if report.left:
        warn(f"These effects have no undo here, and stay: {name_some([effect['tool'] for effect in report.left])}.")
    return report.undone


def rewind(session: Session, to: int | str, *, force: bool, only: Only) -> Rewound:
    plan = checked_plan(session, to, force=force, only=only)
    admit_during = session.guests.admit_during
    if plan.present and plan.tree:
        admit_during(check_blobs, session.batch, plan.present, plan.tree)
    others = admit_during(others_work, session.storage, session.batch, session.head, session.fold.setup, plan)
    staying = _others_work_that_stays(session, plan.target.point) if only == "conversation" else []
    _save_what_is_found(session, plan, others)
    for work in others:
        warn(f"This rewind takes back {describe_work(work)}. Checkpoint {session.run.id}@{session.seq} holds it.")
    _warn_of_exports(session, plan)
    stage_rewind(session, plan)
    for work in staying:
        note_others(session, work.paths, work.commits)
    reason = f"to {plan.target.name}, only the {only}" if only else f"to {plan.target.name}"
    record = apply_rewind(session, plan, reason)
    return Rewound(record, session.seq, others)


def _warn_of_exports(session: Session, plan: RewindPlan) -> None:
    if not (plan.present and plan.tree):
        return
    for ref in moved_exports(session.batch, plan.present, plan.tree):
        name = ref.removeprefix("refs/heads/")
        warn(f"This rewind takes back the exported branch {name}. Checkpoint {session.run.id}@{session.seq} holds it.")


def _others_work_that_stays(session: Session, point: Point) -> list[OthersWork]:
    """The files stay, but the records that show whose they are leave the branch."""
    try:
        return others_work(session.storage, session.batch, session.head, session.fold.setup, plan_for(session, point))
    except StoreDamaged:  # the conversation can go back without that checkpoint's files
        return []


def _save_what_is_found(session: Session, plan: RewindPlan, others: list[OthersWork]) -> None:
    """Git's housekeeping needs no force, but it is saved like the rest.

    Others' work is saved again even if the last checkpoint holds it, because retention spares only this kind.
    """
    changed = plan.unsaved or trees.changed_names(session.batch, session.fold.progress.tree, plan.present)
    changed = changed or [path for work in others for path in work.paths]
    session.draft.set_tree(plan.present)
    is_git_unrecorded = plan.worktree.target is not None and session.fold.progress.worktree is None
    if any(call.stage == "running" for call in session.fold.progress.pending):  # they would count as that call's
        note_others(session, plan.unsaved, [])
    holds_objects = _hold_staged_objects(session, plan)
    if changed or is_git_unrecorded or holds_objects or not session.draft.is_empty():
        session.commit("found", files=False, reason=f"saved before a rewind: {name_some(changed) or 'staged work'}")
    if session.draft.has_news():  # from a guest, during that commit
        with session.guests.kept_out():
            session.commit("found", files=False, reason="saved before a rewind: staged work")


def _hold_staged_objects(session: Session, plan: RewindPlan) -> bool:
    """Git prunes what is no longer staged. True if the next checkpoint is to hold some of that."""
    now = plan.folder
    if not (now and now.worktree and plan.worktree.target):
        return False
    objects = now.worktree.objects_at_risk(
        session.batch, WorktreeState.load(session.batch, plan.worktree.target), now.tree
    )
    session.memos[WorktreeRecorder].objects = objects
    return bool(objects)


def plan_for(session: Session, point: Point, only: Only = None) -> RewindPlan:
    target = find_target(session.storage, session.batch, session.memos[FolderPolicy], point)
    now = None
    if workspace := session.workspace:
        if target.tree:
            workspace.suspect(target.tree)
        now = FolderNow(
            workspace.path,
            workspace.snapshot(),
            linked_worktree(session),
            session.fold.progress.worktree,
            session.secrets.needles,
            session.memos[FolderPolicy].has_writers(session.fold),
        )
    return plan_rewind(session.journal, session.batch, session.run, target, session.fold.progress.tree, now, only)


def stage_rewind(session: Session, plan: RewindPlan, *, afresh: bool = False) -> None:
    """Drop what is staged, and stage the plan.

    `afresh` is for a new attempt at the run's task: it keeps today's setup, and has no folder and no spending.
    """
    left_worktree = session.fold.progress.worktree
    if plan.only == "files":
        session.draft.branch_files(plan.tree)
    else:
        _stand_at_target(session, plan, afresh)
    if plan.notice:
        session.draft.notify(plan.notice)
    if left_worktree and plan.worktree.target:
        session.draft.set_worktree(plan.worktree.target)
        session.draft.set_worktree_move((left_worktree, plan.worktree.target))
    if plan.present and plan.tree and (plan.restored or plan.worktree.target):
        session.draft.set_times(plan.target.fold.progress.times)
        session.draft.set_restoring((plan.present, plan.tree))
        session.batch.rely_on(plan.tree)
    for ref in (session.fold.progress.worktree, session.fold.progress.times):
        if ref:  # retention may be dropping the target just now
            session.batch.rely_on(ref)
    tell_both(session, plan.warnings)


def _stand_at_target(session: Session, plan: RewindPlan, afresh: bool) -> None:
    left = session.fold
    target = plan.target.fold
    session.stand_at(target)
    progress = replace(branched(target.progress), tree=plan.tree)
    if afresh:
        setup = replace(left.setup, goal=target.setup.goal)
        session.draft.restart_from(plan.target.name, progress, setup, None, left.trace)
    else:
        progress = replace(progress.with_spending_of(left.progress), background=left.progress.background)
        session.draft.restart_from(plan.target.name, progress, target.setup, left.folder, left.trace)
        _drop_handover_requests(session)
        if left.progress.steps:
            _deliver_signals_again(session, plan.target.point)
        if submitted := SUBMITTED.of(left.setup):  # its latest limits stay
            is_unopened = (SUBMITTED.of(target.setup) or {}).get("is_unopened", False)
            session.draft.extend(SUBMITTED, submitted | {"is_unopened": is_unopened})


def _drop_handover_requests(session: Session) -> None:
    """They were for a context that is being left."""
    inbox = session.storage.inbox
    run = session.run.number

    def drop(_: int) -> None:
        for item in inbox.waiting(run):
            if item.kind == "handover":
                inbox.remove(run, item)

    session.draft.add_write(drop)


def _deliver_signals_again(session: Session, target: Point) -> None:
    """Those that the run had been sent, and that the target's history lacks."""
    had = {signal.mark for record in session.journal.history(target) for signal in record.signals}
    for record in session.journal.history(session.head):
        for signal in record.signals:
            if signal.name and signal.mark not in had:
                session.draft.add_signal(signal)


def apply_rewind(session: Session, plan: RewindPlan, reason: str) -> Record:
    """Commit what `stage_rewind` has staged, and put the files back. Returns the rewind's record."""
    try:
        session.commit("rewind", files=False, reason=reason, parent=None if plan.only == "files" else plan.target.point)
    except BaseException as error:
        session.reload()
        if isinstance(error, Swept):
            raise RunNotFound(f"Checkpoint {plan.target.name} has just been pruned. Choose another.") from None
        raise
    record = session.fold.last
    if plan.restored or plan.worktree.target:
        complete_restore(session)
    elif plan.only != "conversation":
        session.memos[FolderPolicy].end_runtime(session)
    if IGNORE_FILE in plan.restored:
        # No other checkpoint may ever hold those files, and retention spares only this kind.
        session.commit("found", files=False, reason=f"saved what {IGNORE_FILE} no longer lists")
        warn(
            f"{IGNORE_FILE} was rewound too. What it no longer lists was spared this time, "
            "but is now saved and rewound like any other file. List again what must be left alone."
        )
    return record
