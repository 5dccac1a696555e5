"""The owner's end of a journal: what is staged, and the commit that makes it a checkpoint."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from blake3 import blake3
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.codec import encode
from waypost._base.errors import RunPaused, StoreDamaged, UsageError
from waypost._base.machine import user_name
from waypost._base.secrets import Secrets
from waypost._base.text import sendable
from waypost._base.values import SET, SPLICE, Edit, differences, freeze, patch, same, spell
from waypost._context.facts import Facts
from waypost._dialects import DIALECTS, Reply, ToolCall, user_message
from waypost._dialects.media import Media, Part
from waypost._dialects.prices import cost_of
from waypost._effects.ledger import Ledger
from waypost._effects.results import SHOWN_CHARACTERS
from waypost._journal.fold import Fold
from waypost._journal.frames import FrameWriter
from waypost._journal.media import set_media_aside
from waypost._journal.reader import Journal
from waypost._journal.records import MODEL, RESULT, TOOL, WAYPOST, Attachment, Note, Owner, Pending, Record
from waypost._runs.options import Assumption, RunOptions
from waypost._runs.watching import tell, watchers
from waypost._storage import Storage
from waypost._storage.blobs import Batch, Swept
from waypost._storage.catalog import RESTORING, Extras, Point, RunRow
from waypost._storage.database import FIRST_FORMAT, FORMAT
from waypost._storage.leases import Lease
from waypost._workspace.trees import FOLDER, changes

if TYPE_CHECKING:
    from pathlib import Path

    from waypost._runs.toolkit import Toolkit
    from waypost._workspace.workspace import Workspace

_WORK = frozenset({"create", "intent", "outcome", "step", "checkpoint", "hold"})
_MOST_NOTED_PATHS = 100
_hold_of = attrgetter("hold")


class OpenRequest(NamedTuple):
    """What a request was made under. It becomes the run's `Progress` once a reply shows that it was sent."""

    prefix: bytes
    reasoning_from: int


class Session:
    """`fold` always includes what is staged, except that `fold.state` is the state as last committed."""

    def __init__(self, storage: Storage, run: RunRow, lease: Lease, secrets: Secrets, options: RunOptions) -> None:
        self.storage, self.run, self.lease, self.secrets, self.options = storage, run, lease, secrets, options
        self.journal = Journal(storage.catalog)
        self.batch = Batch(storage.blobs)
        self.lock = threading.RLock()
        self.workspace: Workspace | None = None
        self.donor: Path | None = None  # a folder that a restore may take reflinks from
        self.toolkit: Toolkit | None = None
        self.running: set[str] = set()  # the calls that this process is in the middle of
        self.performed: set[str] = set()  # the effects that this process's code has asked for
        self.approved_again: list[tuple[int, str, Any]] = []  # turn, tool and arguments of calls sent back as outdated
        self.ended = False  # the last `advance` found nothing more to do
        self.listener: Callable[[ToolCall, str, bool], None] | None = None  # hears each result, and if it failed
        self.shown_characters = SHOWN_CHARACTERS
        self.request_due = 0.0  # when to look next for a person's request to hand over
        self.model = ""  # an Agent's, whose window is looked up if none is given
        self.base_url: str | None = None  # where that model is served, for its price
        self.unpriced_model: str | None = None  # that of the last reply, if it had no price
        self.hands_over = bool(options.get("context_window") or options.get("handover_turns"))
        self.assumptions: dict[str, Assumption] = {}
        self.stop_reason = self.stopped_by = ""
        self.signal = 0  # one that has been put off,
        self.deferring = 0  # as they are while this is above 0
        self.closed = False
        self.tended = False  # an episode's runtime ran on between owners, so changes in the folder are its own
        self.state: dict[Any, Any] = {}
        self._writer = FrameWriter()
        self.seq = storage.catalog.head(run.number)
        self.load(self.journal.fold(self.head) if self.seq else Fold())
        self.opened_turn = self.fold.progress.turn
        name, last = options.get("owner") or user_name(), self.fold.owner or Owner("", 0, {})
        clock = last.clock | {name: last.clock.get(name, 0) + 1}
        self.owner = self.staged.owner = Owner(name, os.getpid(), clock, tuple(sorted({*last.secrets, *secrets.names})))

    @property
    def head(self) -> Point:
        return Point(self.run.number, self.seq)

    @property
    def process_tag(self) -> str:
        """Starts the tag of the processes that this run starts, under any owner."""
        return blake3(encode([self.storage.location, self.run.number, self.fold.trace])).hexdigest(16)

    @property
    def owner_tag(self) -> str:
        """Marks those of this owner alone, which must not end its successor's when it finds itself fenced off."""
        return f"{self.process_tag}.{self.lease.token}."

    def load(self, fold: Fold) -> None:
        """Drop what is staged, and stand at `fold`."""
        self.fold, self.staged = fold, Record(0, "", 0.0)
        self.marks: list[str] = []
        self.state.clear()
        self.state.update(freeze(fold.state, "state"))
        self.open = fold.open_calls()
        self.ledger = Ledger(self.journal, self.run, self.seq)
        self.toolkit = None
        self.facts = Facts(fold.notes, fold.carried.get("omitted"))
        self.away_since, self.saved_tree = fold.progress.worked or time.time(), fold.progress.tree
        self.checked_at: float | None = None  # when this owner last looked for stale beliefs
        self.saved_turn, self.saved_at = fold.progress.turn, time.time()
        self.open_request: OpenRequest | None = None  # while one is out, a new user message must wait for its reply
        self._to_price: list[Reply] = []
        self._kept_media: list[bytes] = []
        self.boundary: list[Edit] | None = None

    def reload(self) -> None:
        """Go back to the last checkpoint, as a crash would. What has been paid for since stays counted."""
        self.price_replies()
        fold = self.journal.fold(self.head)
        fold.progress.keep_spending_of(self.fold.progress)
        self.load(fold)
        self.staged.owner = self.owner

    def records(self, *, whole: bool) -> Iterator[Record]:
        """The lineage's records, or only the present context's, and then what is staged."""
        return chain(self.journal.history(self.head, whole=whole), [replace(self.staged, progress=self.fold.progress)])

    def drive_with(self, model: str, base_url: str | None = None) -> None:
        self.model = model
        self.base_url = base_url
        self.hands_over = True

    def count_spending(self, reply: Reply) -> None:
        """Its price is looked up later, since loading the table must not block an event loop."""
        progress = self.fold.progress
        if (progress.input_tokens or progress.output_tokens) and not (progress.cost or self._to_price):
            progress.unpriced = True  # as for replies from before costs were recorded
        progress.input_tokens += reply.input_tokens
        progress.output_tokens += reply.output_tokens
        self._to_price.append(reply)

    def count_unpriced(self, model: str = "") -> None:
        self.fold.progress.unpriced = True
        self.unpriced_model = model

    def price_replies(self) -> None:
        for reply in self._to_price:
            cost = cost_of(reply, self.model.partition(":")[2], self.base_url)
            if cost is None:
                self.count_unpriced(reply.model)
            else:
                self.fold.progress.cost += cost
                self.unpriced_model = None
        self._to_price = []

    def check_open(self) -> None:
        if self.closed:
            raise UsageError(f"Run {self.run.id} is closed. Open it again with store.run().")

    def stage(self, messages: list[Any], origins: str) -> None:
        for message, origin in zip(messages, origins, strict=True):
            if origin != MODEL and type(message.get("output") or message.get("content")) is list:
                message = self._set_media_aside(message)
            self.staged.messages.append(message)
        self.staged.origins += origins
        self.fold.add(messages, origins)

    def _set_media_aside(self, message: Any) -> Any:
        message, media = set_media_aside(message, len(self.staged.messages), self.keep_media)
        self.staged.media += tuple(media)
        return message

    def keep_media(self, data: bytes) -> bytes:
        """Store an image or a PDF with the next checkpoint, unless the store has it."""
        ref = self.batch.put(data)
        self.staged.blobs += (ref,)
        self._kept_media.append(data)
        self.stage_version("format", str(FORMAT))
        return ref

    def stage_result(self, call: ToolCall, content: str | list[Part], *, failed: bool) -> None:
        simply_last = len(self.fold.origins) == self.fold.progress.reply_at + 1
        message = DIALECTS[call.dialect].result_message(call, content, failed=failed)
        self.stage([message], TOOL if simply_last else RESULT)
        self.open.remove(call)
        if self.listener:
            self.listener(call, content if isinstance(content, str) else _described(content), failed)

    def stage_note(self, note: Note) -> None:
        self.staged.notes.append(note)
        self.fold.notes.append(note)
        self.facts.add([note])

    def stage_setup(self, **changes: Any) -> None:
        if (setup := replace(self.fold.setup, **changes)) != self.fold.setup:
            self.fold.setup = self.staged.setup = setup

    def stage_version(self, name: str, version: str) -> None:
        if self.fold.setup.versions.get(name) != version:
            self.stage_setup(versions=self.fold.setup.versions | {name: version})

    def account_for(self, key: str) -> None:
        self.staged.accounted += (key,)
        self.fold.accounted.add(key)

    def keep(self, data: bytes) -> bytes:
        """Store a whole tool output with the next checkpoint."""
        self.staged.blobs += (ref := self.batch.put(data, reuse=False),)
        return ref

    def notify(self, text: str) -> None:
        """Tell the model something, before it next speaks."""
        self.fold.progress.inbox += ((WAYPOST, sendable(self.secrets.hide(f"[waypost] {text}"))),)

    def deliver(self) -> None:
        inbox, self.fold.progress.inbox = self.fold.progress.inbox, ()
        self.stage([self._inbox_message(text) for _, text in inbox], "".join(origin for origin, _ in inbox))
        self.fold.progress.inbox_parts = ()

    def _inbox_message(self, text: str) -> Any:
        stored = dict(self.fold.progress.inbox_parts).get(text)
        if stored is None:
            return user_message(text)
        parts: list[Part] = []
        for part in stored:
            if isinstance(part, Attachment):
                parts.append(Media(self.batch.read(part.ref), part.media_type, part.name))
            else:
                parts.append(part)
        return DIALECTS[str(self.fold.setup.dialect)].user_message(parts)

    def pending(self, id: str) -> Pending | None:
        for pending in self.fold.progress.pending:
            if pending.id == id:
                return pending
        return None

    def set_pending(self, id: str, new: Pending | None) -> None:
        progress = self.fold.progress
        old = progress.pending
        if not old or (len(old) == 1 and old[0].id == id):
            progress.pending = (new,) if new else ()
        elif new and self.pending(id):
            progress.pending = tuple(new if pending.id == id else pending for pending in old)
        else:
            progress.pending = (*(pending for pending in old if pending.id != id), *([new] if new else []))

    def has_staged(self) -> bool:
        staged = self.staged
        return bool(staged.messages or staged.notes or staged.effects or staged.told or self._edits())

    def drop_state_changes(self) -> None:
        """Take `state` back to the last checkpoint, in place, so that the program's references into it hold."""
        patch(self.state, differences(self.state, self.fold.state, "state"))

    def mark_boundary(self) -> None:
        """What is staged is a whole step: a stop that comes before anything else changes may commit it."""
        self.boundary = self._edits()

    def is_at_boundary(self) -> bool:
        return self.boundary is not None and same(self.boundary, self._edits())

    def snapshot(self) -> bytes | None:
        if self.workspace:
            self.fold.progress.tree = self.workspace.snapshot()
        return self.fold.progress.tree

    def _edits(self) -> list[Edit]:
        edits = differences(self.fold.state, self.state, "state")
        if edits and self.secrets.needles:
            self._refuse_secrets(edits)
        return edits

    def _refuse_secrets(self, edits: list[Edit]) -> None:
        for verb, path, value in edits:
            if verb == SPLICE and type(value[2]) is not list:  # the secret may span the edit's ends
                value = self.state
                for step in path:
                    value = value[step]
            elif verb != SET:
                value = value and value[2]
            if (inner := self.secrets.locate({path[-1]: value})) is not None:
                where = spell("state", [*path[:-1], *(inner if verb == SET else inner[:1])])
                raise UsageError(
                    f"Cannot store {where}: it holds a secret. Pass secrets in `deps`, which is not stored."
                )

    def commit(
        self,
        kind: str,
        *,
        files: bool = True,
        state: bool = True,
        status: str = "",
        reason: str = "",
        label: str = "",
        kin: int | None = None,
        parent: Point | None = None,
    ) -> int:
        """Make all that is staged one checkpoint, and return its SEQ once it is on disk.

        If this raises, it stays staged. `kin` makes the commit conditional on the ledger as it was read.
        """
        if self.closed:
            self.check_open()
        fold, record = self.fold, self.staged
        progress = fold.progress
        record.edits = self._edits() if state else []
        if self._to_price:
            self.price_replies()
        if self.workspace or progress.tree:
            self._stage_files(kind, snapshot=files)
        if progress.pending and any(map(_hold_of, progress.pending)):
            progress.status, progress.resume_at = status or "waiting", "person"
        elif self.open or progress.pending:
            progress.status, progress.resume_at = status or "active", "calls"
        elif fold.model_is_next() or not fold.origins:
            progress.status, progress.resume_at = status or "active", "model"
        else:
            progress.status, progress.resume_at = status or "done", "end"
        record.seq = seq = self.seq + 1
        record.time = now = time.time()
        record.kind, record.progress = kind, progress
        if kind in _WORK:
            progress.worked = now
        record.label, record.reason = label and self.secrets.hide(label), reason and self.secrets.hide(reason)
        extras = None
        if label or parent or seq == 1 or record.keyframe or self.marks or self.batch.used:
            extras = self._extras(record, parent)
        if faults.armed:
            faults.reach(f"{kind}.before")
        try:
            self._append(record, extras, kin)
        except Swept:
            self._store_afresh()
            self._append(record, extras, kin)
        if faults.armed:
            faults.reach(f"{kind}.after")
        if extras:
            self.batch.clear()
            self.marks = []
            self._kept_media = []
        if record.edits:
            patch(fold.state, record.edits)
        fold.last, fold.owner = record, self.owner
        self.staged, self.boundary = Record(0, "", 0.0), None
        self.seq, self.saved_at = seq, now
        self.saved_turn, self.saved_tree = progress.turn, progress.tree
        if watchers:
            tell("commit", self, record)
        return seq

    def _stage_files(self, kind: str, *, snapshot: bool) -> None:
        progress = self.fold.progress
        if snapshot:
            self.snapshot()
        if progress.restoring:
            self.marks.append(RESTORING)
        if progress.tree and progress.tree != self.saved_tree:
            if not progress.restoring and kind not in ("restored", "rewind"):
                self._note_changed_files()
            self.batch.rely_on(progress.tree)  # it may be an earlier snapshot that no checkpoint kept from `gc`

    def _extras(self, record: Record, parent: Point | None) -> Extras:
        marks = [*self.marks, f"label:{record.label}"] if record.label else self.marks
        title = None if self.seq else sendable((self.fold.setup.goal or "")[:200]).replace("\0", " ")
        is_anchor = bool(parent or record.keyframe or not self.seq)
        return Extras(self.batch, marks, is_anchor, parent, title, FORMAT if self._kept_media else FIRST_FORMAT)

    def _note_changed_files(self) -> None:
        """For STATE.md. Noted now, because retention may drop the trees before the next handover."""
        if self.saved_tree and (tree := self.fold.progress.tree):
            found = changes(self.batch, self.saved_tree, tree, skip=b".git")
            names = (c.name for c in found if any(entry and entry.kind != FOLDER for entry in (c.old, c.new)))
            try:
                paths = list(islice(names, _MOST_NOTED_PATHS))
            except StoreDamaged:  # `gc` took part of the snapshot, which the commit finds and stores again
                return
            if paths:
                self.stage_note(Note("files", "", {"paths": self.secrets.hide(paths)}))

    def _append(self, record: Record, extras: Extras | None, kin: int | None) -> None:
        frame, crc, body = self._writer.pack(record, extras is not None and extras.anchor)
        progress = self.fold.progress
        row = (frame, crc, record.time, progress.turn, progress.status, body, progress.known_cost)
        self.storage.catalog.append(self.run, self.lease.token, record.seq, row, extras, kin)

    def _store_afresh(self) -> None:
        """`gc` took a blob that the checkpoint counted on. Store every file again, relying on nothing."""
        progress = self.fold.progress
        self.batch.distrust_store()
        self.batch.put_all(self._kept_media)
        if self.workspace is None:
            return
        self.workspace.forget()
        lost, tree = self.workspace.latest, self.workspace.snapshot()
        progress.tree = tree if progress.tree == lost else progress.tree
        progress.pending = tuple(replace(p, before=tree) if p.before == lost else p for p in progress.pending)
        if progress.restoring and progress.restoring[0] == lost:
            progress.restoring = (tree, progress.restoring[1])

    def is_stopping(self) -> bool:
        deadline = self.fold.setup.deadline
        return bool(self.stop_reason) or (deadline is not None and time.time() >= deadline)

    def pause_if_stopping(self) -> None:
        if self.stop_reason or (self.fold.setup.deadline and self.is_stopping()):
            self.pause(self.stop_reason or "its deadline has passed")

    def pause(self, reason: str, next_step: str = "Resume it to carry on") -> None:
        self.stop_reason = ""
        self.commit("pause", status="paused", reason=reason)
        raise RunPaused(f"Run {self.run.id} is paused at checkpoint {self.seq}: {reason}. {next_step}.")


def _described(parts: list[Part]) -> str:
    return "\n".join(f"[{part.media_type}]" if isinstance(part, Media) else str(part) for part in parts)
