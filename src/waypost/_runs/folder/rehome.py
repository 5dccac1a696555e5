"""A snapshot on its way into a folder that is not the one it was taken from."""

from __future__ import annotations

import os
from pathlib import Path

from waypost._base.errors import warn
from waypost._base.text import name_some
from waypost._journal.reader import Journal
from waypost._runs.folder.places import folder_of
from waypost._runs.session.session import Session
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point
from waypost._workspace.git import Detacher
from waypost._workspace.git_shared import GitSparer
from waypost._workspace.relocate import Relocator


def rehomed(journal: Journal, batch: Batch, tree: bytes, point: Point, folder: Path) -> tuple[bytes, list[str]]:
    """The tree of `point`, changed so that it does not reach out of `folder`; and notices of where that falls short."""
    taken_from = folder_of(journal, point)
    origin = os.fsencode(taken_from) if taken_from else None
    home = os.fsencode(folder)
    detacher = Detacher(batch, tree, home, origin)
    notices = []
    if detacher.emptied:
        notices.append(
            f"{name_some(detacher.emptied)} pointed to a git repository outside this folder, "
            "so here it is a new, empty one. Use `git fetch` to copy the history."
        )
    if origin is None or origin == home:
        return detacher.tree, notices
    relocator = Relocator(batch, detacher.tree, origin, home)
    if relocator.remaining:
        notices.append(
            f"These files still name {taken_from}, the folder that this one was copied from: "
            f"{name_some(relocator.remaining, 20)}. A build or a test that uses them works on that folder's files. "
            "Correct them, or generate them again."
        )
    return relocator.tree, notices


def tell_both(session: Session, notices: list[str]) -> None:
    """Tell the person and the model."""
    for notice in notices:
        session.draft.notify(notice)
        warn(notice)


def sparing_git(session: Session, found: bytes, target: bytes, *, is_half_done: bool = False) -> bytes:
    """`target`, without git's locks, and with what other worktrees have in the repositories of `found`."""
    assert session.workspace
    spared = GitSparer(session.batch, found, target, session.workspace.path, is_half_done=is_half_done)
    tell_both(session, spared.notices)
    return spared.tree


def for_first_folder(session: Session, tree: bytes, folder: Path) -> bytes:
    """The tree to give a fork or an imported run, which has had no folder of its own."""
    tree, notices = rehomed(session.journal, session.batch, tree, session.head, folder)
    tell_both(session, notices)
    return tree
