"""Keeping a run's folder and its journal in agreement: at opening, after an interruption, and in a restore."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import UsageError, WaypostError, warn
from waypost._base.machine import boot_id, folder_identity
from waypost._base.secrets import Secrets
from waypost._base.text import name_some
from waypost._journal.fold import Fold
from waypost._journal.records import INTERRUPTED, RUNNING, UNSURE, Folder, Pending
from waypost._runs import sandboxed
from waypost._runs.rehome import check_apart, folder_of, for_first_folder
from waypost._runs.session import Session
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import RunRow
from waypost._storage.leases import HEARTBEAT_SECONDS
from waypost._workspace import trees
from waypost._workspace.files import SECRET
from waypost._workspace.restore import PARTIAL, check_blobs, restore
from waypost._workspace.scan import IGNORED, SPECIAL
from waypost._workspace.workspace import Workspace, checked_folder

_LATE_SECONDS = HEARTBEAT_SECONDS + 1.5  # after an owner's last heartbeat, a change is someone else's


def made_folder(storage: Storage, run: RunRow) -> Path:
    """Where a run that has files but was given no folder gets one."""
    return storage.folder / "workspaces" / f"{run.id[:40]}-{run.number}"


def cache_file(storage: Storage, run: int) -> Path:
    return storage.folder / "stamps" / str(run)


def open_workspace(storage: Storage, run: RunRow, fold: Fold, path: Path, batch: Batch, secrets: Secrets) -> Workspace:
    """A process that lacks one of the run's secrets cannot tell which files hold it, so it takes the journal's word."""
    withheld: set[bytes] = set()
    if fold.owner and fold.progress.tree and not secrets.names.issuperset(fold.owner.secrets):
        ends = {fold.progress.tree, *(fold.progress.restoring or ())}
        entries = (found for tree in ends for found in trees.walk(batch, tree))
        withheld = {name for name, entry in entries if (entry.kind, entry.ref) == (trees.LEFT_OUT, SECRET)}
    return Workspace(path, batch, secrets, storage.folder, cache_file(storage, run.number), withheld)


def attach(session: Session, *, adopt: bool = True) -> None:
    """Give the session its folder. Unless `adopt` is off, also deal with what happened there since the last owner."""
    fold, storage, choice = session.fold, session.storage, session.options.get("differences")
    was, progress = fold.folder, fold.progress
    wanted = session.options.get("workspace")
    if wanted is None and was is None and progress.tree is None:
        if adopt:
            interrupt(session, _running(session), None)
        return
    if wanted is None:
        wanted = was.path if was and not was.lent else made_folder(storage, session.run)
    path = checked_folder(wanted, storage.folder)
    if faults.trial and not path.is_relative_to(faults.trial) and not os.environ.get("WAYPOST_TRIAL_RESETS"):
        raise UsageError(
            f"The program works in {path}, outside the scratch copy, so a crash test would change that folder. "
            "Give it a relative path, or reset the folder with --setup."
        )
    # The very same path may be another machine's, which the lease can tell.
    if was is None and progress.tree and (parents := folder_of(session.journal, session.head)) != path:
        check_apart(path, parents, storage.folder)
    intruded = storage.leases.claim_folder(session.lease, path)
    try:
        if path.is_relative_to(made := storage.folder / "workspaces"):
            made.mkdir(0o700, exist_ok=True)
        path.mkdir(parents=True, exist_ok=True)
        here = Folder(str(path), boot_id(), *folder_identity(path), lent=session.options.get("_lent", False))
    except OSError as error:
        raise WaypostError(f"Cannot make the workspace {path}: {error.strerror}. Name another folder.") from None
    session.workspace = open_workspace(storage, session.run, fold, path, session.batch, session.secrets)
    found = session.workspace.snapshot()
    if here != was:
        fold.folder = session.staged.folder = here
    if progress.tree is None:
        progress.tree = found
    unfinished, progress.restoring = progress.restoring, None
    head = progress.tree = unfinished[1] if unfinished else progress.tree
    changed = trees.changed_names(session.batch, head, found)
    if not changed:  # they may differ in what they left out, and `gc` keeps only the one that is committed
        progress.tree = found
    disturbed = "another run has used the folder since" if intruded else ""
    if unfinished and here.is_same(was):
        found, changed = _finish_restore(session, unfinished[0], found, head, overrule=True), []
    elif (
        changed
        and not session.tended
        and all(entry.kind == trees.LEFT_OUT for entry in trees.entries_of(session.batch, found))
    ):
        head = head if was else for_first_folder(session, head)
        found, changed = put_back(session, found, head, "the folder was empty", empty=True), []
        _warn_of_left_out(session, head)
    elif changed and choice == "restore":
        head = head if was else for_first_folder(session, head)
        found = put_back(session, found, head, f"replaced as asked: {name_some(changed)}")
        warn(f"Restored {name_some(changed)}. The files as found are checkpoint {session.run.id}@{session.seq - 1}.")
        changed = []
    elif changed and here != was:
        if choice is None:
            session.batch.discard()
            raise WaypostError(_refusal(session, was, here, changed))
        disturbed = "the files that were kept are not those that it left"
    if not adopt:
        return
    if running := _running(session):
        interrupt(session, running, found, disturbed=disturbed or _late_change(session, running, found))
    elif changed and not session.tended:
        progress.tree = found
        session.notify(
            f"While the run was stopped, these files were changed by someone else: {name_some(changed, 40)}."
        )
        session.commit("found", files=False, reason=f"changed between owners: {name_some(changed)}")
        warn(f"Kept the changes made since the last checkpoint: {name_some(changed)}.")


def _running(session: Session) -> list[Pending]:
    return [pending for pending in session.fold.progress.pending if pending.stage == RUNNING]


def _refusal(session: Session, was: Folder | None, here: Folder, changed: list[str]) -> str:
    if here.is_same(was):
        why = "The machine has restarted, which can lose recent writes, and"
    else:
        why = "This is not the folder that the run last used, and"
    return (
        f"{why} {here.path} differs from checkpoint {session.run.id}@{session.seq} in {name_some(changed)}. "
        "Choose with --differences keep or --differences restore, or name an empty folder."
    )


def _warn_of_left_out(session: Session, tree: bytes) -> None:
    entries = trees.walk(session.batch, tree)
    lost = [os.fsdecode(p) for p, e in entries if e.kind == trees.LEFT_OUT and e.ref not in (IGNORED, SPECIAL)]
    if lost:
        warn(f"Not restored, because snapshots leave them out: {name_some(lost)}.")


def _edits_during_restore(session: Session, source: bytes, found: bytes, target: bytes) -> list[str]:
    """What matches neither end of the restore, but for a half-written file, is a person's."""
    from_source, from_target = (
        {c.path for c in trees.changes(session.batch, end, found) if c.new} for end in (source, target)
    )
    entries = ((path, trees.find(session.batch, found, path)) for path in sorted(from_source & from_target))
    return [os.fsdecode(p) for p, e in entries if e and e.kind != trees.FOLDER and e.name != PARTIAL]


def _finish_restore(session: Session, source: bytes, found: bytes, target: bytes, *, overrule: bool) -> bytes:
    # The restore may have removed the ignore file already.
    target = trees.sparing(session.batch, source, target)
    if (theirs := _edits_during_restore(session, source, found, target)) and not overrule:
        session.batch.discard()
        raise WaypostError(f"Someone has changed {name_some(theirs)} since.")
    tree = put_back(session, found, target, "a restore was half done")
    if theirs:
        warn(f"Completed a restore over {name_some(theirs)}. They are saved in {session.run.id}@{session.seq - 1}.")
    return tree


def finish_untouched_restore(session: Session) -> None:
    """For a command that was not asked to change this folder, so it overwrites nobody's work."""
    was, ends = session.fold.folder, session.fold.progress.restoring
    if not (was and ends):
        return
    if not os.path.isdir(was.path) or folder_identity(was.path) != (was.inode, was.generation):
        raise WaypostError(f"The folder {was.path} has been removed or replaced since.")
    sandboxed.prepare(session)
    session.storage.leases.claim_folder(session.lease, path := Path(was.path))
    session.workspace = open_workspace(session.storage, session.run, session.fold, path, session.batch, session.secrets)
    _finish_restore(session, ends[0], session.workspace.snapshot(), ends[1], overrule=False)


def _late_change(session: Session, running: list[Pending], found: bytes) -> str:
    assert session.workspace
    if sandboxed.baseline_name(session.fold) and session.workspace.path == made_folder(session.storage, session.run):
        return ""  # no person works there, and a runtime that was left running outlives its owner
    due = max(session.lease.last_beat, *(pending.began for pending in running)) + _LATE_SECONDS
    for change in trees.changes(session.batch, running[0].before or found, found):
        if session.workspace.last_change(change.path) > due:
            return f"someone changed {change.name!r} after its process had died"
    return ""


def interrupt(
    session: Session,
    calls: list[Pending],
    found: bytes | None,
    *,
    why: str = "it was interrupted",
    disturbed: str = "",
    unsure: bool = False,
) -> None:
    """Record that calls stopped with no outcome, and undo their files where their class allows.

    Nothing is put back if the folder was `disturbed`. An `unsure` call is not to be run again.
    """
    if not calls:
        return
    undo = next((call.before for call in calls if call.effect != "external"), None)
    to_undo = trees.changed_names(session.batch, undo, found) if undo else []
    for call in calls:
        changed = trees.changed_names(session.batch, call.before, found) if call.before else []
        stage, reason = UNSURE if unsure else INTERRUPTED, why
        if call.effect != "external" and to_undo and disturbed:
            stage, reason = UNSURE, f"{why} and {disturbed} (not put back: {name_some(to_undo)})"
        elif call.effect == "external" and found:
            reason = f"{why} (files changed: {name_some(changed, 40) or 'none'})"
        session.set_pending(call.id, replace(call, stage=stage, reason=session.secrets.hide(reason)))
    names = ", ".join(call.tool for call in calls)
    if found and undo and to_undo and not disturbed:
        put_back(session, found, undo, f"{names}: {why}; put back {name_some(to_undo)}")
        warn(
            f"{names} did not finish, so these paths were put back: {name_some(to_undo)}. "
            f"The files as found are checkpoint {session.run.id}@{session.seq - 1}."
        )
        return
    if changed := trees.changed_names(session.batch, session.fold.progress.tree, found):
        session.notify(f"These files changed during or after the unfinished call to {names}: {name_some(changed, 40)}.")
    session.fold.progress.tree = found
    session.commit("found", files=False, reason=f"{names}: {why}")


def put_back(session: Session, found: bytes, target: bytes, reason: str, *, empty: bool = False) -> bytes:
    """Save the tree as found, in the record that journals the restore; then restore."""
    check_blobs(session.batch, found, target)
    progress = session.fold.progress
    progress.tree, progress.restoring = target if empty else found, (found, target)
    session.commit("found", files=False, reason=reason)
    return complete_restore(session)


def complete_restore(session: Session) -> bytes:
    """Carry out the restore that the last checkpoint has journalled."""
    progress, workspace = session.fold.progress, session.workspace
    assert workspace and progress.restoring
    try:
        present, target = progress.restoring
        if sandboxed.end_own(session) or _end_background(session):  # they may have written since the snapshot
            present = workspace.snapshot()
        restore(workspace.path, session.batch, present, target, session.donor)
        progress.tree = workspace.snapshot(same_mappings=True)
    except BaseException:
        session.closed = True  # no checkpoint may take the half-restored folder for the run's files
        raise
    progress.restoring = None
    session.commit("restored", files=False)
    return workspace.latest


def _end_background(session: Session) -> bool:
    if not session.fold.progress.background or sandboxed.is_episode(session):
        return False
    from waypost._runtimes.orphans import end_tagged

    end_tagged(session.owner_tag)
    report_background_ended(session, "before files were put back")
    return True


def report_background_ended(session: Session, when: str) -> None:
    if gone := session.fold.progress.background:
        session.notify(f"These background processes ended {when}: {name_some(gone)}. Start any you need.")
        session.fold.progress.background = ()
