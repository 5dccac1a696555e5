"""Rewind and fork. Both are a record whose parent is an earlier checkpoint."""

from __future__ import annotations

import contextlib
import os
import pathlib
import time
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import RunNotFound, UsageError, WaypostError, warn
from waypost._base.secrets import Secrets
from waypost._base.text import name_some
from waypost._effects.ledger import Known, Ledger, learn
from waypost._journal.fold import branched
from waypost._journal.frames import FrameWriter
from waypost._journal.reader import Journal
from waypost._journal.records import Record
from waypost._runs import files, sandboxed
from waypost._runs.lifecycle import borrowed, new_trace
from waypost._runs.options import Path, check_id
from waypost._runs.rehome import check_apart, detached, folder_of, tell_of_emptied
from waypost._runs.session import Session
from waypost._storage import Storage
from waypost._storage.blobs import Batch, Swept
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.restore import check_blobs
from waypost._workspace.workspace import IGNORE_FILE, checked_folder

if TYPE_CHECKING:
    from waypost._upkeep.compare import Diff

Only = Literal["files", "conversation"] | None


class RewindPreview(Struct, frozen=True, kw_only=True):
    """What a rewind would change, from the run and its folder as they are now."""

    diff: Diff
    unsaved: list[str]  # paths whose changes no checkpoint holds
    effects: list[dict[str, Any]]  # the outside effects since, which stay: tool, args, status and result


class UnsavedChanges(WaypostError):
    """A rewind was refused before it committed anything."""


def _check_only(only: Only) -> None:
    if only not in (None, "files", "conversation"):
        raise UsageError(f"only is {only!r:.60}. Use 'files' or 'conversation'.")


def _check_has_files(name: str, present: bytes | None, wanted: bytes | None) -> None:
    if not (present and wanted):
        raise UsageError(f"Checkpoint {name} has no files. Rewind the conversation, or choose another checkpoint.")


def rewind(session: Session, to: int | str, *, force: bool, only: Only) -> int:
    session.check_open()
    _check_only(only)
    if session.running:
        raise UsageError(f"A call of run {session.run.id} is running. Rewind once it has ended.")
    point = session.journal.locate(session.run, to)
    session.storage.catalog.restorable(point)
    name = f"{session.storage.catalog.name(point.run)}@{point.seq}"
    target, now = session.journal.fold(point), session.fold.progress
    wanted = sandboxed.files_at(session.storage, session.batch, target) if session.workspace else target.progress.tree
    if session.workspace and wanted:
        session.workspace.suspect(wanted)
    present = session.workspace.snapshot() if session.workspace else None
    unsaved = trees.changed_names(session.batch, now.tree, present)
    if unsaved and not force and only != "conversation":
        raise UnsavedChanges(
            f"The workspace has changes that no checkpoint holds: {name_some(unsaved)}. "
            "Rewind with force (--force) to checkpoint them first."
        )
    if only == "files":
        _check_has_files(name, present, wanted)
    emptied: list[str] = []
    if present and wanted and only != "conversation" and (point.run != session.run.number or target.folder is None):
        wanted, emptied = detached(session, wanted, point)
    differing = trees.changed_names(session.batch, present, wanted) if present and wanted else []
    if present and wanted and only != "conversation":
        check_blobs(session.batch, present, wanted)
    now.tree = present
    if unsaved or session.has_staged():
        session.commit("found", files=False, reason=f"saved before a rewind: {name_some(unsaved) or 'staged work'}")
    if wanted and not differing:
        wanted = present  # they may still differ in what they left out
    if only == "files":
        progress = session.fold.progress = branched(replace(now, tree=wanted))
        if differing:
            session.notify(
                f"The files were put back to turn {target.progress.turn}, but this conversation was not. "
                f"These no longer are as described above: {name_some(differing, 40)}."
            )
    else:
        progress = target.progress = replace(branched(target.progress), background=now.background)
        progress.keep_spending_of(now)
        target.folder, target.trace, owner = session.fold.folder, session.fold.trace, session.staged.owner
        session.load(target)
        staged = session.staged
        staged.owner, staged.setup, staged.folder, staged.trace = (
            owner or session.owner,
            target.setup,
            target.folder,
            target.trace,
        )
        staged.source = name
        progress.tree = present if only == "conversation" or not wanted else wanted
        if present and not wanted and (later := trees.changed_names(session.batch, None, present)):
            session.notify(f"This conversation was rewound to before it had files. These stay: {name_some(later, 40)}.")
        if only == "conversation" and differing:
            session.notify(
                "This conversation was rewound, but the files were not. "
                f"These hold later work that you have not seen: {name_some(differing, 40)}."
            )
    if present and wanted and differing and only != "conversation":
        progress.restoring = (present, wanted)
        session.batch.rely_on(wanted)
    tell_of_emptied(session, emptied)
    try:
        reason = f"to {name}" + (f", only the {only}" if only else "")
        session.commit("rewind", files=False, reason=reason, parent=None if only == "files" else point)
    except BaseException as error:
        session.reload()
        if isinstance(error, Swept):
            raise RunNotFound(f"Checkpoint {name} has just been dropped by retention. Choose another.") from None
        raise
    session.ledger = Ledger(session.journal, session.run, session.seq)
    if progress.restoring:
        files.complete_restore(session)
        if IGNORE_FILE in differing:
            warn(
                f"{IGNORE_FILE} was rewound too. What it no longer lists was spared this time, "
                "but is now saved and rewound like any other file. List again what must be left alone."
            )
    elif only != "conversation":
        sandboxed.end_own(session)
    return session.seq


def preview(storage: Storage, secrets: dict[str, str], id: str, to: int | str, only: Only) -> RewindPreview:
    """What `rewind` would do. It takes no lease, and leaves the store and the folder as they are."""
    from waypost._upkeep.compare import compare

    _check_only(only)
    journal, run = Journal(storage.catalog), storage.catalog.find(check_id(id))
    head, point = journal.locate(run, None), journal.locate(run, to)
    storage.catalog.restorable(point)
    now, target, batch = journal.fold(head), journal.fold(point), Batch(storage.blobs)
    name, unsaved = f"{storage.catalog.name(point.run)}@{point.seq}", []
    try:
        if now.progress.restoring:
            now.progress.tree = now.progress.restoring[1]
        elif now.folder and os.path.isdir(now.folder.path):
            folder, known = checked_folder(now.folder.path, storage.folder), Secrets(secrets | storage.secrets)
            with contextlib.closing(files.open_workspace(storage, run, now, folder, batch, known)) as workspace:
                present = workspace.snapshot()
            if trees.changed_names(batch, None, present):  # an empty folder would be restored first
                unsaved, now.progress.tree = trees.changed_names(batch, now.progress.tree, present), present
        wanted = target.progress.tree = sandboxed.files_at(storage, batch, target)
        if only == "files":
            _check_has_files(name, now.progress.tree, wanted)
            target.messages, target.origins, target.state = now.messages, now.origins, now.state
        if only == "conversation" or not wanted:
            target.progress.tree = now.progress.tree
        diff = compare(batch, (f"{id}@{head.seq}", name), now, target, files=True, patches=False)
    finally:
        batch.discard()
    kept = _effects(journal, head if only == "files" else point)
    left = [e for key, e in _effects(journal, head).items() if key not in kept and e.first and e.status != "failed"]
    effects = [{"tool": e.tool, "args": e.args, "status": e.status, "result": e.result} for e in left]
    return RewindPreview(diff=diff, unsaved=unsaved, effects=effects)


def _effects(journal: Journal, point: Point) -> dict[str, Known]:
    known: dict[str, Known] = {}
    for span in journal.lineage(point):
        learn(known, span.run, journal.records(span))
    return known


class Forker:
    """Makes forks of one checkpoint."""

    def __init__(
        self, storage: Storage, secrets: dict[str, str], id: str, at: int | str | None, hold_repeats: bool | None
    ) -> None:
        self._storage, self._secrets, self._journal = storage, secrets, Journal(storage.catalog)
        self._source = storage.catalog.find(check_id(id))
        self._point = self._journal.locate(self._source, at)
        if at is None and self._is_half_restored():
            with borrowed(storage, secrets, id, {"differences": "keep"}, "files") as session:
                self._point = session.head
        self._turn, status = storage.catalog.restorable(self._point)
        self._status = status if status in ("done", "waiting") else "active"
        self._setup = None
        if hold_repeats is not None:
            self._setup = replace(self._journal.fold(self._point).setup, hold_repeats=bool(hold_repeats))
        self._donor: pathlib.Path | None = None
        self.made: list[str] = []

    def _is_half_restored(self) -> bool:
        """True if the latest checkpoint has the files that a restore was replacing when it was killed."""
        progress = self._journal.record(self._point).progress
        if not (progress and progress.restoring and progress.tree != progress.restoring[1]):
            return False
        return not self._storage.leases.is_owned(self._source.number)

    def has_files(self) -> bool:
        return self._journal.fold(self._point).progress.tree is not None

    def new_id(self) -> str:
        return f"{self._source.id[:110]}-{os.urandom(4).hex()}"

    def check_folder(self, workspace: Path) -> None:
        folder = checked_folder(workspace, self._storage.folder)
        if folder.exists() and (not os.access(folder, os.R_OK | os.W_OK) or any(folder.iterdir())):
            raise UsageError(f"A fork needs a folder of its own, and {folder} is not empty. Name a new folder.")
        self._donor = self._donor or folder_of(self._journal, self._point)
        check_apart(folder, self._donor, self._storage.folder)

    def fork(self, new_id: str) -> None:
        catalog, point = self._storage.catalog, self._point
        name = f"{self._source.id if point.run == self._source.number else catalog.name(point.run)}@{point.seq}"
        record = Record(1, "fork", time.time(), setup=self._setup, trace=new_trace(), source=name, reason=f"of {name}")
        frame, crc, body = FrameWriter().pack(record)
        faults.reach("fork.before")
        catalog.fork(self._source, new_id, (frame, crc, record.time, self._turn, self._status, body, None), point)
        self.made.append(new_id)
        faults.reach("fork.after")

    def furnish(self, new_id: str, workspace: Path | None) -> None:
        """Restore a fork's files. Each fork is the next one's source of reflinks, since it has just those files."""
        with borrowed(self._storage, self._secrets, new_id, {"workspace": workspace}, "journal") as session:
            session.donor = self._donor or folder_of(self._journal, self._point)
            files.attach(session, adopt=False)
            if session.staged.folder:
                session.commit("resume", files=False)
            self._donor = session.workspace.path if session.workspace else None
