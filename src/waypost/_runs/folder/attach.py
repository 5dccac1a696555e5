"""Giving a session its folder: see what is there, tell which case that is, and deal with it."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from waypost._base.errors import StoreDamaged, WaypostError, warn
from waypost._base.machine import boot_id, folder_identity
from waypost._base.text import name_some
from waypost._journal.records import Folder, Pending
from waypost._runs.folder.beside_files import unsaved_in_git
from waypost._runs.folder.interruptions import interrupt
from waypost._runs.folder.moved import is_at_work_in, is_renamed, moved_to
from waypost._runs.folder.others_changes import note_work_since
from waypost._runs.folder.places import check_apart, folder_of, made_folder, open_workspace
from waypost._runs.folder.policy import FolderPolicy
from waypost._runs.folder.rehome import for_first_folder, sparing_git
from waypost._runs.folder.restore import finish_restore, put_back, without_spared
from waypost._runs.harness import harness
from waypost._runs.session.session import Session
from waypost._storage.leases import HEARTBEAT_SECONDS
from waypost._workspace import trees
from waypost._workspace.git_changes import changed_work
from waypost._workspace.restore import check_blobs
from waypost._workspace.scan import IGNORED, SPECIAL
from waypost._workspace.workspace import checked_folder

_LATE_SECONDS = HEARTBEAT_SECONDS + 1.5  # after an owner's last heartbeat, a change is someone else's


class _Finding(Struct, frozen=True, kw_only=True):
    """A folder, beside what the journal says of it."""

    was: Folder | None  # the one that the run last used
    here: Folder
    expected: bytes  # the tree of the last checkpoint
    found: bytes
    changed: list[str]  # the paths in which those two differ
    restoring_from: bytes | None  # if the last owner was killed in a restore
    disturbed: str  # why its files may not be as the run's own calls left them


class _Case(enum.Enum):
    AS_LEFT = enum.auto()  # unchanged, or changed where the run left it
    HALF_RESTORED = enum.auto()
    EMPTY = enum.auto()
    TO_RESTORE = enum.auto()  # it differs, and the user has asked for the checkpoint's files
    TO_KEEP = enum.auto()  # another folder that differs, and the user has asked for its files
    UNDECIDED = enum.auto()  # another folder that differs, and the user has not chosen


def attach(session: Session, *, adopt: bool = True) -> None:
    """Unless `adopt` is off, also deal with interrupted calls and with what others have changed."""
    path = _path_for(session)
    if path is None:
        if adopt:
            interrupt(session, _running(session), None)
        return
    finding = _look(session, path)
    finding = _HANDLERS[_classify(session, finding)](session, finding)
    if adopt:
        _adopt(session, finding)


def _path_for(session: Session) -> Path | None:
    """None for a run that has no files."""
    storage = session.storage
    was = session.fold.folder
    has_files = session.fold.progress.tree is not None
    wanted = session.options.get("workspace")
    if wanted is None and was is None and not has_files:
        return None
    if wanted is None and was and not was.lent:
        wanted = _follow(session, was)
    elif wanted is None:
        wanted = made_folder(storage, session.run)
    path = checked_folder(wanted, storage.folder)
    harness().check_workspace(path)
    if was and was.path == str(path) and session.options.get("differences") != "restore":
        _refuse_to_rebuild(session, was)
    if was is None and has_files:
        parents = folder_of(session.journal, session.head)
        if parents != path:  # the very same path may be another machine's, which the lease can tell
            check_apart(path, parents, storage.folder)
    return path


def _follow(session: Session, was: Folder) -> Path:
    moved = moved_to(was, session.batch, session.fold.progress.tree, session.storage.folder)
    if moved is None:
        return Path(was.path)
    warn(f"The workspace {was.path} has moved to {moved}, so run {session.run.id} goes on there.")
    return moved


def _refuse_to_rebuild(session: Session, was: Folder) -> None:
    """The old path has been named. From inside the moved project, that is likely to be a path nobody has updated."""
    moved = moved_to(was, session.batch, session.fold.progress.tree, session.storage.folder)
    if moved and is_at_work_in(moved, session.storage.folder):
        raise WaypostError(
            f"The workspace {was.path} has moved to {moved}. Name that folder, or none, to go on there. "
            "To rebuild the old path from the last checkpoint, pass --differences restore."
        )


def _look(session: Session, path: Path) -> _Finding:
    """Claim the folder, make it if need be, and stage it as the run's."""
    fold = session.fold
    intruded = session.memos[FolderPolicy].claim(session, path)
    was = fold.folder
    here = _make(session, path)
    session.workspace = open_workspace(session.storage, session.run, fold, path, session.batch, session.secrets)
    found = session.workspace.snapshot()
    restoring_from, expected = fold.progress.restoring or (None, fold.progress.tree or found)
    changed = trees.changed_names(session.batch, expected, found)
    if here != was:
        session.draft.set_folder(here)
    if was and is_renamed(was, here):
        session.draft.notify(f"The workspace has moved from {was.path} to {here.path}.")
        was = replace(was, path=here.path)  # it is the very same folder
    session.draft.set_restoring(None)
    # With no change the trees may still differ in what they left out, and `gc` keeps only the committed one.
    session.draft.set_tree(expected if changed else found)
    return _Finding(
        was=was,
        here=here,
        expected=expected,
        found=found,
        changed=changed,
        restoring_from=restoring_from,
        disturbed="another run has used the folder since" if intruded else "",
    )


def _make(session: Session, path: Path) -> Folder:
    ours = session.storage.folder / "workspaces"
    try:
        if path.is_relative_to(ours):
            ours.mkdir(0o700, exist_ok=True)
        path.mkdir(parents=True, exist_ok=True)
        return Folder(str(path), boot_id(), *folder_identity(path), lent=session.options.get("_lent", False))
    except OSError as error:
        raise WaypostError(f"Cannot make the workspace {path}: {error.strerror}. Name another folder.") from None


def _classify(session: Session, finding: _Finding) -> _Case:
    choice = session.memos[FolderPolicy].differences(session, is_same_folder=finding.here == finding.was)
    if finding.restoring_from and finding.here.is_same(finding.was):
        return _Case.HALF_RESTORED
    if not finding.changed:
        return _Case.AS_LEFT
    is_empty = all(entry.kind == trees.LEFT_OUT for entry in trees.entries_of(session.batch, finding.found))
    if is_empty and not session.memos[FolderPolicy].is_tended:
        return _Case.EMPTY
    if choice == "restore":
        return _Case.TO_RESTORE
    if finding.here == finding.was:
        return _Case.AS_LEFT
    return _Case.TO_KEEP if choice == "keep" else _Case.UNDECIDED


def _leave(session: Session, finding: _Finding) -> _Finding:
    return finding


def _finish_half_restored(session: Session, finding: _Finding) -> _Finding:
    assert finding.restoring_from
    tree = finish_restore(session, finding.restoring_from, finding.found, finding.expected, overrule=True)
    return replace(finding, found=tree, changed=[])


def _fill_empty(session: Session, finding: _Finding) -> _Finding:
    target = _target(session, finding)
    _warn_of_rebuilding(session, finding)
    tree = put_back(session, finding.found, target, "the folder was empty", was_empty=True)
    entries = trees.walk(session.batch, target)
    lost = [os.fsdecode(p) for p, e in entries if e.kind == trees.LEFT_OUT and e.ref not in (IGNORED, SPECIAL)]
    if lost:
        warn(f"Not restored, because snapshots leave them out: {name_some(lost)}.")
    return replace(finding, found=tree, changed=[])


def _warn_of_rebuilding(session: Session, finding: _Finding) -> None:
    was = finding.was
    if was is None or was.lent or Path(was.path).is_relative_to(session.storage.folder):
        return
    checkpoint = f"{session.run.id}@{session.seq}"
    if was.path != finding.here.path:
        if not finding.here.lent and os.path.isdir(was.path):
            warn(f"Run {session.run.id} leaves {was.path}, and goes on in {finding.here.path} from {checkpoint}.")
        return
    moved = moved_to(was, session.batch, finding.expected, session.storage.folder)
    if moved:
        advice = f"The folder that was there is now {moved}. To go on in that one, name it with --workspace."
    else:
        advice = "If you have moved the project, name its new place with --workspace."
    warn(f"The workspace {was.path} was missing or empty, so it is restored from {checkpoint}. {advice}")


def _restore_as_asked(session: Session, finding: _Finding) -> _Finding:
    names = name_some(finding.changed)
    tree = put_back(session, finding.found, _target(session, finding), f"replaced as asked: {names}")
    restored = name_some(without_spared(session, finding.changed)) or "nothing"
    warn(f"Restored {restored}. The files as found are checkpoint {session.run.id}@{session.seq - 1}.")
    return replace(finding, found=tree, changed=[])


def _keep_as_asked(session: Session, finding: _Finding) -> _Finding:
    return replace(finding, disturbed="the files that were kept are not those that it left")


def _refuse(session: Session, finding: _Finding) -> _Finding:
    session.batch.discard()
    if finding.here.is_same(finding.was):
        why = "The machine has restarted, which can lose recent writes, and"
    else:
        why = "This is not the folder that the run last used, and"
    raise WaypostError(
        f"{why} {finding.here.path} differs from checkpoint {session.run.id}@{session.seq} in "
        f"{name_some(finding.changed)}. "
        "Choose with --differences keep or --differences restore, or name an empty folder."
    )


_HANDLERS: dict[_Case, Callable[[Session, _Finding], _Finding]] = {
    _Case.AS_LEFT: _leave,
    _Case.HALF_RESTORED: _finish_half_restored,
    _Case.EMPTY: _fill_empty,
    _Case.TO_RESTORE: _restore_as_asked,
    _Case.TO_KEEP: _keep_as_asked,
    _Case.UNDECIDED: _refuse,
}


def _target(session: Session, finding: _Finding) -> bytes:
    tree = finding.expected
    if not finding.was:
        try:
            tree = for_first_folder(session, tree, Path(finding.here.path))
        except StoreDamaged:
            check_blobs(session.batch, finding.found, tree)  # its error names the file
            raise
    return sparing_git(session, finding.found, tree)


def _adopt(session: Session, finding: _Finding) -> None:
    if running := _running(session):
        late = late_change(session, running, finding.found)
        interrupt(session, running, finding.found, disturbed=finding.disturbed or late)
        return
    staged = unsaved_in_git(session)
    if not (finding.changed or staged) or session.memos[FolderPolicy].is_tended:
        return
    work = (changed_work(session.batch, finding.expected, finding.found) if finding.changed else []) + staged
    session.draft.set_tree(finding.found)
    if work:
        session.draft.notify(
            f"While the run was stopped, these files were changed by someone else: {name_some(work, 40)}."
        )
    reason = f"changed between owners: {name_some(work or finding.changed)}"
    session.commit("found", files=False, reason=reason)
    if work:
        warn(f"Kept the changes made since the last checkpoint: {name_some(work)}.")


def _running(session: Session) -> list[Pending]:
    return [pending for pending in session.fold.progress.pending if pending.stage == "running"]


def late_change(session: Session, running: list[Pending], found: bytes) -> str:
    """Why the changes are not all those of the `running` calls, if they are not. The late ones are noted."""
    assert session.workspace
    if not session.memos[FolderPolicy].may_have_other_editors(session):
        return ""
    due = max(session.lease.last_beat, *(pending.began for pending in running)) + _LATE_SECONDS
    if late := note_work_since(session, found, due):
        return f"someone changed {late[0]!r} after its process had died"
    # A put-back would also replace git's housekeeping, and what was checkpointed while the call ran.
    for change in trees.changes(session.batch, running[0].before or found, found):
        if session.workspace.last_change(change.path) > due:
            return f"someone changed {change.name!r} after its process had died"
    return ""
