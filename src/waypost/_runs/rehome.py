"""A snapshot on its way into a folder that is not the one it was taken from."""

from __future__ import annotations

import os
from pathlib import Path

from waypost._base.errors import UsageError, warn
from waypost._base.text import name_some
from waypost._journal.reader import Journal
from waypost._runs.session import Session
from waypost._storage.catalog import Point


def folder_of(journal: Journal, point: Point) -> Path | None:
    """Where a checkpoint's files were taken from. A fork that has had no folder yet has its parent's files."""
    at: Point | None = point
    while at:
        if folder := journal.fold(at).folder:
            return Path(folder.path)
        at = journal.catalog.anchor(at, branching=True)[1]
    return None


def check_apart(folder: Path, parents: Path | None, store: Path) -> None:
    """`folder` is to be a fork's."""
    if parents and folder.is_relative_to(parents) and not folder.is_relative_to(store):
        raise UsageError(
            f"{folder} is in the workspace of the fork's parent, and they never share. Name a folder outside it."
        )


def detached(session: Session, tree: bytes, point: Point) -> tuple[bytes, list[str]]:
    """The tree of `point`, changed so that git cannot reach out of the session's folder; and what that emptied."""
    from waypost._workspace.git import Detacher

    def origin() -> bytes | None:
        folder = folder_of(session.journal, point)
        return os.fsencode(folder) if folder else None

    assert session.workspace
    detacher = Detacher(session.batch, tree, os.fsencode(session.workspace.path), origin)
    return detacher.tree, detacher.emptied


def tell_of_emptied(session: Session, paths: list[str]) -> None:
    if paths:
        news = f"{name_some(paths)} pointed to a git repository outside this folder, so here it is a new, empty one."
        session.notify(news)
        warn(f"{news} Use `git fetch` to copy the history.")


def for_first_folder(session: Session, tree: bytes) -> bytes:
    """The tree to give a fork or an imported run, which has had no folder of its own."""
    tree, emptied = detached(session, tree, session.head)
    tell_of_emptied(session, emptied)
    return tree
