"""A child's files: its parent's folder, which it borrows, or a fork of that."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from waypost._base.errors import RunNotFound, RunPaused, UsageError
from waypost._journal.records import Folder
from waypost._runs.calls.child_files import FORKED
from waypost._runs.folder.attach import attach
from waypost._runs.folder.places import made_folder
from waypost._runs.folder.policy import Differences, FolderPolicy
from waypost._runs.folder.rehome import rehomed, tell_both
from waypost._runs.lifecycle import close_session, open_session
from waypost._runs.options import RunOptions
from waypost._runs.session.relatives import Relatives
from waypost._runs.session.session import Session

FolderUse = Literal["borrow", "fork"]
_POLL_SECONDS = 0.025


class ChildFolder(FolderPolicy):
    """If `is_ahead`, the child's checkpoints have later files than any that its parent could have restored."""

    def __init__(self, *, is_ahead: bool) -> None:
        self._is_ahead = is_ahead

    def claim(self, session: Session, path: Path) -> bool:
        """The folder is under its parent's claim, or is the child's alone."""
        return False

    def differences(self, session: Session, *, is_same_folder: bool) -> Differences:
        return "restore" if self._is_ahead and not is_same_folder else "keep"


def folder_use(parent: Session, folder: object, workspace: object) -> FolderUse | None:
    """Naming the parent's own folder as the `workspace` means to borrow it."""
    if workspace is not None:
        is_parents = isinstance(workspace, str | Path) and parent.workspace and parent.workspace.path == Path(workspace)
        if folder is not None or not is_parents:
            raise UsageError("A child has no folder of its own. In place of workspace, give folder='borrow' or 'fork'.")
        folder = "borrow"
    use = check_folder_use(folder)
    if use and parent.memos[FolderPolicy].is_sandboxed:
        raise UsageError(
            f"Run {parent.run.id} works in a sandbox, and a child's commands would not. Leave the child's folder out."
        )
    if use and parent.workspace is None:
        raise UsageError(f"Run {parent.run.id} has no folder for a child to {use}. Give it a workspace.")
    return use


def check_folder_use(folder: object) -> FolderUse | None:
    if folder is None:
        return None
    if folder == "borrow":
        return "borrow"
    if folder == "fork":
        return "fork"
    raise UsageError(f"folder is {folder!r:.60}. Use 'borrow' or 'fork', or leave it out.")


def borrow(parent: Session, call_id: str) -> tuple[RunOptions, ChildFolder]:
    """Wait until no sibling has the folder. The call then has it until its attempt ends."""
    relatives = parent.memos[Relatives]
    while True:
        with parent.lock:
            parent.check_open()
            if parent.is_stopping():
                raise RunPaused("its child had yet to get the folder")
            if relatives.borrower in ("", call_id):
                relatives.borrower = call_id
                return _lent(parent), ChildFolder(is_ahead=_record_loan(parent, call_id))
        time.sleep(_POLL_SECONDS)


def _lent(parent: Session) -> RunOptions:
    assert parent.workspace
    return {"workspace": parent.workspace.path, "_lent": True}


def _record_loan(parent: Session, call_id: str) -> bool:
    """True if the call had the folder already, when the parent's last owner died."""
    pending = parent.draft.pending(call_id)
    assert pending
    if pending.has_folder:
        return True
    _recover_borrower(parent)
    before = pending.tree_before_child or parent.snapshot()
    parent.draft.set_pending(replace(pending, has_folder=True, tree_before_child=before))
    parent.commit("step", state=False, reason=f"{pending.child} borrows the folder")
    return False


def _recover_borrower(parent: Session) -> None:
    """A child that died with the folder has its half-done call undone now, before anyone else works there."""
    for pending in parent.fold.progress.pending:
        if not pending.has_folder:
            continue
        options = _lent(parent) | {"wait": parent.storage.leases.seconds}
        store = parent.memos[Relatives].store
        with contextlib.suppress(RunNotFound):
            child = open_session(store, pending.child, options, "journal", policy=ChildFolder(is_ahead=True))
            try:
                child.memos[Relatives].store = store
                attach(child)
                _recover_borrower(child)
                child.commit("found", state=False, reason="it gives the folder back")
            finally:
                child.closed = True
                close_session(child, None)
        parent.draft.set_pending(replace(pending, has_folder=False))


def fork_files(parent: Session, child: Session) -> None:
    """Give a new child a folder of its own, with the files of its parent's last checkpoint."""
    if child.fold.progress.tree is not None:
        return
    with parent.lock:
        point = parent.head
        tree = parent.draft.saved_tree
    assert tree
    path = made_folder(child.storage, child.run)
    with child.lock:
        tree, notices = rehomed(child.journal, child.batch, tree, point, path, child.secrets.needles)
        tell_both(child, notices)
        child.draft.set_folder(Folder(str(path), "", 0, lent=True))
        child.draft.set_tree(tree)
        child.draft.add_mark(FORKED)
        child.commit("found", files=False, reason=f"the files of {parent.run.id}@{point.seq}")
        attach(child)
        child.storage.leases.start_work(child.lease)
