"""Rewinding a run that this process owns: plan, save what would be lost, then apply."""

from __future__ import annotations

from msgspec.structs import replace

from waypost._base.errors import RunNotFound, UnsavedChanges, UsageError, warn
from waypost._base.text import name_some
from waypost._journal.fold import branched
from waypost._runs.branches.others import OthersWork, describe_work, others_work
from waypost._runs.branches.plan import FolderNow, RewindPlan, check_only, find_target, plan_rewind
from waypost._runs.folder.beside_files import linked_worktree
from waypost._runs.folder.policy import FolderPolicy
from waypost._runs.folder.rehome import tell_both
from waypost._runs.folder.restore import complete_restore
from waypost._runs.options import Only
from waypost._runs.session.session import Session
from waypost._storage.blobs import Swept
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.restore import check_blobs
from waypost._workspace.workspace import IGNORE_FILE


def rewind(session: Session, to: int | str, *, force: bool, only: Only) -> int:
    session.check_open()
    check_only(only)
    if session.running:
        raise UsageError(f"A call of run {session.run.id} is running. Rewind once it has ended.")
    plan = plan_for(session, session.journal.locate(session.run, to), only)
    if plan.unsaved and not force and only != "conversation":
        raise UnsavedChanges(
            f"The workspace has changes that no checkpoint holds: {name_some(plan.unsaved)}. "
            "Rewind with force (--force) to checkpoint them first."
        )
    if plan.present and plan.tree:
        check_blobs(session.batch, plan.present, plan.tree)
    others = others_work(session.storage, session.batch, session.head, session.fold.setup, plan)
    _save_what_is_found(session, plan, others)
    for work in others:
        warn(f"This rewind takes back {describe_work(work)}. Checkpoint {session.run.id}@{session.seq} holds it.")
    stage_rewind(session, plan)
    apply_rewind(session, plan, f"to {plan.target.name}, only the {only}" if only else f"to {plan.target.name}")
    return session.seq


def _save_what_is_found(session: Session, plan: RewindPlan, others: list[OthersWork]) -> None:
    """Git's housekeeping needs no force, but it is saved like the rest.

    Others' work is saved again even if the last checkpoint holds it, because retention spares only this kind.
    """
    changed = plan.unsaved or trees.changed_names(session.batch, session.fold.progress.tree, plan.present)
    changed = changed or [path for work in others for path in work.paths]
    session.draft.set_tree(plan.present)
    is_git_unrecorded = plan.worktree.target is not None and session.fold.progress.worktree is None
    if changed or is_git_unrecorded or not session.draft.is_empty():
        session.commit("found", files=False, reason=f"saved before a rewind: {name_some(changed) or 'staged work'}")


def plan_for(session: Session, point: Point, only: Only = None) -> RewindPlan:
    target = find_target(session.storage, session.batch, session.memos[FolderPolicy], point)
    now = None
    if workspace := session.workspace:
        if target.tree:
            workspace.suspect(target.tree)
        now = FolderNow(workspace.path, workspace.snapshot(), linked_worktree(session), session.fold.progress.worktree)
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


def apply_rewind(session: Session, plan: RewindPlan, reason: str) -> None:
    """Commit what `stage_rewind` has staged, and put the files back."""
    try:
        session.commit("rewind", files=False, reason=reason, parent=None if plan.only == "files" else plan.target.point)
    except BaseException as error:
        session.reload()
        if isinstance(error, Swept):
            raise RunNotFound(
                f"Checkpoint {plan.target.name} has just been dropped by retention. Choose another."
            ) from None
        raise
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
