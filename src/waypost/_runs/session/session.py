"""`Session`: one owner's hold on a run, and the commit that makes its draft a checkpoint."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, islice
from typing import Any, NoReturn, TypeVar

from blake3 import blake3

from waypost._base import faults
from waypost._base.codec import encode
from waypost._base.directions import Directions
from waypost._base.errors import RunPaused, StoreDamaged, UsageError
from waypost._base.machine import user_name
from waypost._base.secrets import Secrets
from waypost._base.text import sendable
from waypost._effects.ledger import Ledger
from waypost._journal.fold import Fold
from waypost._journal.frames import FrameWriter
from waypost._journal.kinds import Kind, Status
from waypost._journal.notes import ChangedFiles
from waypost._journal.reader import Journal
from waypost._journal.records import Owner, Record
from waypost._runs.options import RunOptions
from waypost._runs.session.beside_files import TimesRecorder, WorktreeRecorder
from waypost._runs.session.draft import Draft, Extent
from waypost._runs.session.driver import Driver
from waypost._runs.session.events import tell, watchers
from waypost._runs.session.guests import Guests
from waypost._runs.session.memos import Memos
from waypost._runs.session.next_step import directions_for
from waypost._runs.session.spending import Spending
from waypost._runs.session.stopping import Stop
from waypost._runs.worker_stint import stint_of
from waypost._storage import Storage
from waypost._storage.blobs import Batch, Swept
from waypost._storage.catalog import RESTORING, Extras, Point, RunRow
from waypost._storage.database import FIRST_FORMAT
from waypost._storage.inbox import Listener
from waypost._storage.leases import Lease
from waypost._workspace.trees import FOLDER, changes
from waypost._workspace.workspace import Workspace

T = TypeVar("T")
MOST_NOTED_PATHS = 100
_ABOUT_FILES = frozenset({"found", "rewind", "restored"})


def process_tag(storage: Storage, run: RunRow, trace: str) -> str:
    """Starts the tag of the processes that a run starts, under any owner."""
    return blake3(encode([storage.location, run.number, trace])).hexdigest(16)


class Session:
    """Read the run through `fold`, change it through `draft`, and hold `lock` for both.

    What only one feature needs is not an attribute here: it goes in `memos`, or in `draft.memos` if a rewind ends it.
    """

    def __init__(self, storage: Storage, run: RunRow, lease: Lease, secrets: Secrets, options: RunOptions) -> None:
        self.storage = storage
        self.run = run
        self.lease = lease
        self.options = options
        self.journal = Journal(storage.catalog)
        self.batch = Batch(storage.blobs)
        self.lock = threading.RLock()
        self.guests = Guests()
        self.memos = Memos()
        self.workspace: Workspace | None = None
        self.driver = Driver(options)
        self.running: set[str] = set()  # the calls that this process is in the middle of
        self.stop = Stop(self.running)
        self.listener = Listener(self.stop.cancel)
        self.parent: Session | None = None  # of a child that its parent's call has opened
        self.closed = False
        self.is_inherited = False  # this is a forked child, and the owner is its parent
        self.seq = storage.catalog.head(run.number)
        self._writer = FrameWriter()
        fold = self.journal.fold(self.head) if self.seq else Fold()
        self.owner = _next_owner(fold.owner, options.get("owner") or user_name(), secrets)
        self._stand_at(fold, {}, secrets, None)
        _sessions.add(self)

    def _stand_at(self, fold: Fold, state: dict[Any, Any], secrets: Secrets, ledger: Ledger | None) -> None:
        self.fold = fold
        self.draft = Draft(fold, state, self.batch, secrets, self.memos[Spending])
        self.draft.set_owner(self.owner)
        self.ledger = Ledger(self.journal, self.run, self.seq, ledger)
        self.driver.toolkit = None

    def stand_at(self, fold: Fold) -> None:
        """Drop what is staged, and begin a new draft at `fold`."""
        self.draft.price_replies()
        self._stand_at(fold, self.draft.state, self.secrets, self.ledger)

    def reload(self) -> None:
        """Go back to the last checkpoint, as a crash would. What has been paid for since stays counted."""
        self.draft.price_replies()
        fold = self.journal.fold(self.head)
        fold.progress = fold.progress.with_spending_of(self.fold.progress)
        self.stand_at(fold)

    @property
    def secrets(self) -> Secrets:
        return self.draft.secrets

    def learn_secrets(self, secrets: Secrets) -> None:
        """Before anything is staged or any file is read."""
        self.draft.secrets = secrets

    @property
    def head(self) -> Point:
        return Point(self.run.number, self.seq)

    @property
    def process_tag(self) -> str:
        return process_tag(self.storage, self.run, self.fold.trace)

    @property
    def owner_tag(self) -> str:
        """Marks this owner's processes alone. It must not end its successor's when it finds itself fenced off."""
        return f"{self.process_tag}.{self.lease.token}."

    def records(self, *, whole: bool) -> Iterator[Record]:
        """The lineage's records, or only the present context's, and then what is staged."""
        return chain(self.journal.history(self.head, whole=whole), [self.draft.as_record()])

    def part_from_parent(self) -> None:
        """A forked child has its parent's fencing token, and must never commit with it."""
        self.is_inherited = True
        self.closed = True
        self.lock = threading.RLock()  # another of the parent's threads may have held it
        self.guests = Guests()

    def staging(self) -> AbstractContextManager[object]:
        """In place of `lock`, for work that only stages messages, notes or setup, and may be on an event loop."""
        return self.guests.visit(self.lock) if self.guests.are_welcome else self.lock

    def check_open(self) -> None:
        if self.is_inherited:
            raise UsageError(
                f"Run {self.run.id} was opened before this process was forked, and stays with the parent. "
                "Open it after the fork."
            )
        if self.closed:
            raise UsageError(f"Run {self.run.id} is closed. Open it again with store.run().")

    def uninterrupted(self, work: Callable[..., T], *args: Any, **options: Any) -> T:
        """Do work under the lock, and put off any stop signal until it has ended."""
        self.stop.defer()
        try:
            with self.lock:
                return work(*args, **options)
        finally:
            self.stop.stop_deferring()

    def snapshot(self) -> bytes | None:
        """Stage the workspace as it is now."""
        if self.workspace:
            self.draft.set_snapshot(self.guests.admit_during(self.workspace.snapshot))
        return self.fold.progress.tree

    def commit(
        self,
        kind: Kind,
        # Give these by name. They are not keyword-only, since Python then looks up each default at every call.
        files: bool = True,
        state: bool = True,
        status: Status | None = None,
        reason: str = "",
        label: str = "",
        kin: int | None = None,
        parent: Point | None = None,
    ) -> int:
        """Make the draft one checkpoint, and return its SEQ once it is on disk. If this raises, it stays staged.

        Args:
            files: Snapshot the workspace first.
            state: Save the changes to `state`.
            status: In place of the one that follows from the draft.
            kin: Commit only if the ledger is still as it was read.
            parent: The checkpoint that this one goes on from, if that is not the last.
        """
        if self.closed:
            self.check_open()
        draft = self.draft
        edits = draft.edits() if state else []
        if self.workspace or self.fold.progress.tree:
            self._stage_files(kind, snapshot=files)
        record = draft.seal(self.seq + 1, kind, status, reason, label, edits)
        is_anchor = parent is not None or record.keyframe is not None or not self.seq
        extras = None  # the usual checkpoint is one row, and so one statement
        if is_anchor or label or draft.marks or draft.writes or self.batch.used or draft.format > FIRST_FORMAT:
            extras = self._extras(record, parent, is_anchor)
        if faults.armed:
            faults.reach(f"{kind}.before")
        try:
            written = self._append(record, extras, kin)
        except Swept:
            self._store_blobs_afresh()
            written = self._append(draft.seal(record.seq, kind, status, reason, label, edits), extras, kin)
        if faults.armed:
            faults.reach(f"{kind}.after")
        if extras:
            self.batch.clear()
            draft.clear_extras()
        draft.committed(written)
        self.seq = record.seq
        if parent:
            self.ledger = Ledger(self.journal, self.run, self.seq, self.ledger)
        if watchers:
            tell("commit", self, record)
        return self.seq

    def _stage_files(self, kind: Kind, *, snapshot: bool) -> None:
        progress = self.fold.progress
        saved_tree = self.draft.saved_tree
        if snapshot:
            self.snapshot()
        if progress.restoring:
            self.draft.add_mark(RESTORING)
        if self.workspace and (self.draft.has_snapshot or progress.tree != saved_tree or kind in _ABOUT_FILES):
            self._stage_beside_files(self.workspace, kind)
        if progress.tree and progress.tree != saved_tree:
            if saved_tree and not progress.restoring and kind not in ("restored", "rewind"):
                self._note_changed_files(saved_tree, progress.tree)
            self.batch.rely_on(progress.tree)  # it may be an earlier snapshot that no checkpoint kept from `gc`

    def _stage_beside_files(self, workspace: Workspace, kind: Kind) -> None:
        """While a restore is under way, the times are those that it is to bring back."""
        progress = self.fold.progress
        if not progress.restoring:
            self.draft.set_worktree_move(None)
            self.memos[TimesRecorder].stage(self.draft, workspace)
        if not (kind == "rewind" and progress.worktree_move):
            self.memos[WorktreeRecorder].stage(self.draft, workspace)

    def _note_changed_files(self, old: bytes, new: bytes) -> None:
        """For STATE.md. Noted now, because retention may drop the trees before the next handover."""
        found = changes(self.batch, old, new, skip=b".git")
        names = (c.name for c in found if any(entry and entry.kind != FOLDER for entry in (c.old, c.new)))
        try:
            paths = list(islice(names, MOST_NOTED_PATHS))
        except StoreDamaged:  # `gc` took part of the snapshot, which the commit finds and stores again
            return
        if paths:
            self.draft.note(ChangedFiles(paths=paths))

    def _extras(self, record: Record, parent: Point | None, is_anchor: bool) -> Extras:
        draft = self.draft
        marks = draft.marks.copy()
        if record.label:
            marks.append(f"label:{record.label}")
        title = None
        if not self.seq or (record.setup and record.setup.goal and record.progress and record.progress.steps):
            title = sendable((self.fold.setup.goal or "")[:200]).replace("\0", " ")
        return Extras(self.batch, marks, is_anchor, parent, title, draft.format, draft.writes)

    def _append(self, record: Record, extras: Extras | None, kin: int | None) -> Extent | None:
        """If guests could stage more meanwhile, this returns how much of the record was written."""
        frame, crc, body = self._writer.pack(record, extras is not None and extras.anchor)
        progress = self.fold.progress
        row = (
            frame,
            crc,
            record.time,
            progress.turn,
            progress.status,
            body,
            progress.known_cost if progress.cost else None,
        )
        if not self.guests.are_welcome:
            self.storage.catalog.append(self.run, self.lease.token, record.seq, row, extras, kin)
            return None
        written = self.draft.extent()
        append = partial(self.storage.catalog.append, self.run, self.lease.token, record.seq, row, extras, kin)
        if self.guests.share_sync and not self.batch.used:  # a pack is not written inside a transaction
            self.guests.admit_during(self.guests.share_sync, self.storage, append)
        else:
            self.guests.admit_during(append)
        return written

    def _store_blobs_afresh(self) -> None:
        """`gc` took a blob that the checkpoint counted on. Store every file again, relying on nothing."""
        self.batch.distrust_store()
        self.batch.put_all(self.draft.kept_media)
        if self.workspace:
            self.workspace.forget()
            lost = self.workspace.latest
            self.draft.replace_tree(lost, self.workspace.snapshot())

    def is_stopping(self) -> bool:
        deadline = self.fold.setup.deadline
        return bool(self.stop.reason) or (deadline is not None and time.time() >= deadline)

    def pause_if_stopping(self) -> None:
        if (self.stop.reason or self.fold.setup.deadline) and self.is_stopping():
            self.pause(self.stop.reason or "its deadline has passed")

    def pause(self, reason: str, advice: str = "") -> NoReturn:
        self.stop.reason = ""
        self.commit("pause", status="queued" if self.stop.hands_back else "paused", reason=reason)
        sentences = [f"Run {self.run.id} is paused at checkpoint {self.seq}: {reason}.", advice]
        raise RunPaused(" ".join(filter(None, [*sentences, self.directions().carry_on()])))

    def directions(self) -> Directions:
        is_with_worker = stint_of(self.storage, self.run.id) is not None
        return directions_for(self.storage, self.run, self.fold, is_with_worker=is_with_worker)


def _next_owner(last: Owner | None, name: str, secrets: Secrets) -> Owner:
    last = last or Owner("", 0, {})
    clock = last.clock | {name: last.clock.get(name, 0) + 1}
    return Owner(name, os.getpid(), clock, tuple(sorted({*last.secrets, *secrets.names})), notes_results=True)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _part_from_parent() -> None:
    for session in _sessions:
        session.part_from_parent()


os.register_at_fork(after_in_child=_part_from_parent)
