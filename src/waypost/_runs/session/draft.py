"""`Draft`: the next checkpoint, in the making. It is the only writer of staged state, and it redacts secrets."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from waypost._base.codec import encode
from waypost._base.errors import WAITS
from waypost._base.fingerprints import Fingerprints
from waypost._base.media import Media, Part
from waypost._base.secrets import Secrets
from waypost._base.text import sendable
from waypost._base.values import Edit, differences, freeze, patch, same
from waypost._context.entries import our_tool_name
from waypost._context.facts import Facts
from waypost._context.results import result_name
from waypost._dialects import DIALECTS, Json, Reply, ToolCall, calls_in, results_in, user_message
from waypost._journal import extensions, markers
from waypost._journal.extensions import Extension
from waypost._journal.fold import Fold, branched
from waypost._journal.kinds import CallStatus, Ending, Hold, Kind, ResumeAt, Setback, Status
from waypost._journal.media import set_media_aside
from waypost._journal.notes import CallOutcome, NativeResult, NotedResult, SetAside, Typed, shorten_result
from waypost._journal.records import (
    MODEL,
    RESULT,
    TOOL,
    USER,
    WAYPOST,
    Attachment,
    ChildSpending,
    Effect,
    Folder,
    Keyframe,
    Named,
    Note,
    Owner,
    Pending,
    Progress,
    Record,
    Setup,
    Signal,
    StoredPart,
)
from waypost._runs.session.memos import Memos
from waypost._runs.session.spending import Spending
from waypost._runs.session.state import refuse_secrets, replace_in_place
from waypost._storage.blobs import Batch
from waypost._storage.database import FIRST_FORMAT, MEDIA_FORMAT, WAITS_FORMAT

T = TypeVar("T")
_WORK = frozenset({"create", "intent", "outcome", "step", "checkpoint", "hold"})
_LARGE_RESULT_BYTES = 1 << 20
_ENDINGS: dict[str, Ending] = {"cut": "cut", "paused": "pause"}


class OpenRequest(NamedTuple):
    """What a request was made under. It becomes the run's `Progress` once a reply shows that it was sent."""

    prefix: bytes
    reasoning_from: int


class Savepoint(Struct, frozen=True, gc=False):
    """Enough of a draft to take back an intent whose commit was refused."""

    pending: tuple[Pending, ...]
    effects: int
    marks: int
    writes: int


class Extent(Struct, frozen=True, gc=False):
    """How much was staged, of the things that a guest may add."""

    messages: int
    notes: int
    setup: Setup | None


class Draft:
    """Each change goes into the next record, and at once into `fold`, which anyone may read and no one else change.

    `fold.state` is the exception: it stays as last committed, and `state` is the user's copy to change.
    A draft lasts as long as its branch: a rewind, or a return to the last checkpoint, makes a new one.
    """

    def __init__(self, fold: Fold, state: dict[Any, Any], batch: Batch, secrets: Secrets, spending: Spending) -> None:
        self.fold = fold
        self.state = state
        self.secrets = secrets
        self.facts = Facts(fold.notes, fold.carried.get("omitted"))
        self.open_calls = fold.open_calls()  # of the last reply
        self.open_request: OpenRequest | None = None  # while one is out, a user's message waits for its reply
        self.marks: list[str] = []
        self.writes: list[Callable[[int], object]] = []  # as `Extras.writes`
        self.kept_media: list[bytes] = []
        self.format = FIRST_FORMAT  # the oldest that can hold what is staged
        # As of the last checkpoint, or of where this owner came in.
        self.saved_time = time.time()
        self.saved_turn = fold.progress.turn
        self.saved_tree = fold.progress.tree
        self.has_snapshot = False  # one has been staged since
        self.idle_since = fold.progress.worked or time.time()
        self.memos = Memos()
        self._batch = batch
        self._spending = spending
        self._record = Record(0, "", 0.0)
        self._boundary: list[Edit] | None = None
        self._fingerprints = Fingerprints()  # of `fold.state`
        replace_in_place(state, freeze(fold.state, "state"))

    # What is staged.

    def has_news(self) -> bool:
        """Whether there are messages or notes to commit. Unlike `is_empty`, this does not compare `state`."""
        record = self._record
        return bool(record.messages or record.notes or record.effects or record.told)

    def is_empty(self) -> bool:
        """Whether there is no work to commit. A change of setup or folder alone waits for the next checkpoint."""
        return not (self.has_news() or self.edits())

    def changes_setup(self) -> bool:
        """Whether this owner has changed the run's options, folder or working state."""
        return bool(self._record.setup or self._record.folder or self._record.notes)

    def accounts_for_any(self) -> bool:
        return bool(self._record.accounted)

    def has_note(self, kind: type[Typed]) -> bool:
        return any(note.kind == kind.KIND for note in self._record.notes)

    def as_record(self) -> Record:
        """For reading, after the committed ones."""
        return replace(self._record, progress=self.fold.progress)

    def edits(self) -> list[Edit]:
        """Raises `UsageError` if one would store a secret. That cannot be redacted: state comes back exactly."""
        edits = differences(self.fold.state, self.state, "state", self._fingerprints)
        if edits and self.secrets.needles:
            refuse_secrets(edits, self.state, self.secrets)
        return edits

    def drop_state_changes(self) -> None:
        """Take `state` back to the last checkpoint, in place, so that the program's references into it hold."""
        patch(self.state, differences(self.state, self.fold.state, "state"))

    def mark_boundary(self) -> None:
        """What is staged is a whole step: a stop that comes before anything else changes may commit it."""
        self._boundary = self.edits()

    def leave_boundary(self) -> None:
        self._boundary = None

    def is_at_boundary(self) -> bool:
        return self._boundary is not None and same(self._boundary, self.edits())

    # Messages.

    def add_message(self, message: Json, origin: str) -> None:
        """Anyone's but the model's. Call `find_open_calls` afterwards if it may answer one."""
        if self.secrets.needles:
            message = self.secrets.hide(message)
        self.fold.add([message], origin)
        record = self._record
        if type(message.get("output") or message.get("content")) is list:
            message, media = set_media_aside(message, len(record.messages), self.keep_media)
            record.media += tuple(media)
        record.messages.append(message)
        record.origins += origin

    def add_reply(self, reply: Reply, name: str | None = None, continues: bool = False, signed: bool = True) -> None:
        """Add the model's messages as a turn, and count what they cost.

        Args:
            name: Its calls get the ids `name.1`, `name.2` and so on; by default the name is random.
                With an empty name the reply is history, and its calls are never open.
            continues: The messages belong to the last reply, and make no new turn.
            signed: They go back to the provider, so nothing may be redacted: that would break their signatures.
        """
        fold = self.fold
        progress = fold.progress
        if reply.input_tokens or reply.output_tokens:
            self.count_spending(reply)
        if not continues:
            progress.turn += 1
            if name != "":
                self._start_reply(reply, name or os.urandom(4).hex())
        messages = reply.messages if signed else self.secrets.hide(reply.messages)
        origins = MODEL * len(messages)
        fold.add(messages, origins)
        self._record.messages.extend(messages)
        self._record.origins += origins
        if reply.input_tokens and name != "":
            self.set_context_size(reply.prompt_tokens + reply.output_tokens)
        if continues or name == "" or len(messages) != 1:
            self.open_calls = fold.open_calls()
        else:  # the usual reply, which needs no search for results
            self.open_calls = calls_in(messages[0], progress.reply)

    def _start_reply(self, reply: Reply, name: str) -> None:
        progress = self.fold.progress
        progress.reply = name
        progress.reply_at = len(self.fold.messages)
        progress.ending = _ENDINGS.get(reply.stop, "")
        progress.answer = None
        progress.container = reply.container
        progress.prompt_tokens = reply.prompt_tokens if reply.input_tokens else 0
        if self.open_request:
            progress.prefix, progress.reasoning_from = self.open_request
            self.open_request = None

    def extend_last_reply(self, blocks: list[Json]) -> bool:
        """Add blocks to the model's last message. False if that is no longer staged."""
        if not self._record.origins.endswith(MODEL):
            return False
        self._record.messages[-1]["content"] += self.secrets.hide(blocks)
        return True

    def count_spending(self, reply: Reply) -> None:
        self._spending.count(self.fold.progress, reply)

    def correct_spending(self, counted: Reply, now: Reply) -> None:
        """For a reply whose usage has grown since it was counted."""
        self._spending.correct(self.fold.progress, counted, now)

    def count_unpriced(self, model: str = "") -> None:
        """With no `model`, for a reply that came without its usage."""
        self._spending.count_unpriced(self.fold.progress, model)

    def price_replies(self) -> None:
        self._spending.price(self.fold.progress)

    def add_result(self, call: ToolCall, content: str | list[Part], *, failed: bool) -> None:
        is_simply_last = len(self.fold.origins) == self.fold.progress.reply_at + 1
        message = DIALECTS[call.dialect].result_message(call, content, failed=failed)
        self.add_message(message, TOOL if is_simply_last else RESULT)
        self.open_calls.remove(call)

    def note_result(self, provider_id: Any, status: CallStatus, *, is_bookkeeping: bool = False) -> None:
        """Of a result in the message that has just been added, if it is no plain success of a user's tool."""
        for id, text in results_in(self._record.messages[-1]):
            if id == provider_id:
                self.note(NotedResult(result_name(id, text), status, is_bookkeeping or None))

    def find_open_calls(self) -> None:
        self.open_calls = self.fold.open_calls()

    def reopen(self, call: ToolCall) -> None:
        """Let a call of an earlier reply be given its result."""
        if call not in self.open_calls:
            self.open_calls.append(call)

    def close_reply(self) -> None:
        """The last reply's calls become history, and will never run."""
        self.fold.progress.reply = ""
        self.open_calls = []

    def expect_reply(self, request: OpenRequest | None) -> None:
        self.open_request = request

    def drop_reasoning(self) -> None:
        """None of the reasoning so far is to be sent again."""
        self.fold.progress.reasoning_from = len(self.fold.messages)
        self.open_request = None

    def add_setback(self, kind: Setback, why: str, set_aside: list[Json] | None = None) -> None:
        self.set_setback(kind, self.fold.progress.setbacks + 1)
        self.note(SetAside(why, kind, set_aside or []))

    def set_setback(self, kind: Setback = "", count: int = 0) -> None:
        self.fold.progress.setback = kind
        self.fold.progress.setbacks = count

    # The inbox, whose messages wait until no call is open.

    def notify(self, text: str) -> None:
        """Tell the model something, before it next speaks."""
        self.fold.progress.inbox += ((WAYPOST, sendable(self.secrets.hide(markers.NOTICE + text))),)

    def queue_user_message(self, text: str, parts: list[Part] | None = None) -> None:
        """`parts` are given if it has images or PDFs, and then `text` is how it reads without them."""
        progress = self.fold.progress
        text = sendable(self.secrets.hide(text))
        progress.inbox += ((USER, text),)
        if parts:
            progress.inbox_parts += ((text, [self._stored(part) for part in parts]),)

    def _stored(self, part: Part) -> StoredPart:
        if isinstance(part, Media):
            return Attachment(self.keep_media(part.data), part.media_type, part.name)
        hidden: StoredPart = self.secrets.hide(part)
        return hidden

    def deliver(self) -> None:
        progress = self.fold.progress
        for origin, text in progress.inbox:
            self.add_message(self._inbox_message(text), origin)
        progress.inbox = ()
        progress.inbox_parts = ()

    def _inbox_message(self, text: str) -> Json:
        stored = dict(self.fold.progress.inbox_parts).get(text)
        if stored is None:
            return user_message(text)
        return DIALECTS[str(self.fold.setup.dialect)].user_message(list(self._loaded(stored)))

    def _loaded(self, parts: list[StoredPart]) -> Iterator[Part]:
        for part in parts:
            if isinstance(part, Attachment):
                yield Media(self._batch.read(part.ref), part.media_type, part.name)
            else:
                yield part

    def take_as_delivered(self, count: int) -> None:
        """The inbox's first messages have reached the model by another way, and are in the context."""
        progress = self.fold.progress
        progress.inbox = progress.inbox[count:]

    def drop_notices(self) -> None:
        """For a run whose model would never read them."""
        progress = self.fold.progress
        progress.inbox = tuple(entry for entry in progress.inbox if entry[0] == USER)

    # Notes, setup and blobs.

    def note(self, given: Typed | Note) -> None:
        note = self.redacted(given)
        self._record.notes.append(note)
        self.fold.notes.append(note)
        self.facts.add([note])

    def redacted(self, given: Typed | Note) -> Note:
        note = given.stored() if isinstance(given, Typed) else given
        return Note(note.kind, *self.secrets.hide([note.text, note.detail]))

    def change_setup(self, **changes: Any) -> None:
        setup = replace(self.fold.setup, **self.secrets.hide(changes))
        if setup != self.fold.setup:
            self.fold.setup = setup
            self._record.setup = setup

    def set_version(self, name: str, version: str) -> None:
        if self.fold.setup.versions.get(name) != version:
            self.change_setup(versions=self.fold.setup.versions | {name: version})

    def extend(self, extension: Extension[T], value: T) -> None:
        self.change_setup(options=extensions.with_entries(self.fold.setup, extension.entry(value)))

    def set_trace(self, trace: str) -> None:
        self.fold.trace = trace
        self._record.trace = trace

    def set_owner(self, owner: Owner) -> None:
        self._record.owner = owner

    def add_mark(self, mark: str) -> None:
        """The next checkpoint can be found by this name."""
        self.marks.append(mark)

    def add_write(self, write: Callable[[int], object]) -> None:
        """Have `write` called, with its SEQ, in the transaction of the next checkpoint."""
        self.writes.append(write)

    def keep(self, data: bytes) -> bytes:
        """Store a blob with the next checkpoint. It may be in any format, so its maker must have redacted it."""
        ref = self._batch.put(data, reuse=False)
        self.keep_refs([ref])
        return ref

    def keep_unsearched(self, data: bytes) -> bytes:
        """As `keep`, for what describes the folder."""
        ref = self.keep(data)
        self._record.unsearched += (ref,)
        return ref

    def keep_refs(self, refs: Iterable[bytes]) -> None:
        """Have the next checkpoint keep these blobs from `gc`."""
        self._record.blobs += tuple(refs)

    def keep_media(self, data: bytes) -> bytes:
        """Store an image or a PDF with the next checkpoint, unless the store has it."""
        ref = self._batch.put(data)
        self.keep_refs([ref])
        self.kept_media.append(data)
        self.require_format(MEDIA_FORMAT)
        return ref

    def require_format(self, number: int) -> None:
        """From the next checkpoint on, releases that read only older formats refuse this run and its store."""
        self.format = max(self.format, number)
        if int(self.fold.setup.versions.get("format", FIRST_FORMAT)) < number:
            self.set_version("format", str(number))

    # Calls and the ledger.

    def pending(self, id: str) -> Pending | None:
        for pending in self.fold.progress.pending:
            if pending.id == id:
                return pending
        return None

    def set_pending(self, new: Pending) -> None:
        if new.reason or new.args is not None:
            new = replace(new, reason=self.secrets.hide(new.reason), args=self.secrets.hide(new.args))
        progress = self.fold.progress
        if progress.pending and self.pending(new.id):
            progress.pending = _with_replaced(progress.pending, new)
        else:
            progress.pending += (new,)

    def copies_of_holds(self, call_id: str) -> list[Pending]:
        """Those of the child of that `delegate` call."""
        return [pending for pending in self.fold.progress.pending if pending.of_call == call_id and pending.child]

    def drop_copies_of_holds(self, call_id: str) -> None:
        for copy in self.copies_of_holds(call_id):
            self.drop_pending(copy.id)

    def drop_pending(self, id: str) -> None:
        """The waits of that call's tool, and the holds of its child, go with it."""
        progress = self.fold.progress
        kept: tuple[Pending, ...] = ()
        for pending in progress.pending:
            if pending.id != id and pending.of_call != id:
                kept += (pending,)
        progress.pending = kept

    def hold(self, pending: Pending, why: Hold, reason: str) -> bool:
        """Make a call wait. False if it was waiting for just that already."""
        if why in WAITS or pending.wake_at:
            self.require_format(WAITS_FORMAT)
        before = self.pending(pending.id)
        self.set_pending(replace(pending, hold=why, reason=reason))
        return self.pending(pending.id) != before

    def add_effect(self, line: Effect, business: str = "") -> None:
        """A line of the ledger. One with a business key can be found by it."""
        if line.result is not None:
            line.result = self.secrets.hide(line.result)
        self._record.effects.append(line)
        if business:
            self.marks.append(business)

    def set_large_results_aside(self, shown: Callable[[Any], str]) -> None:
        """Move the results that make the record too large into blobs. `shown` keeps one as the model would see it."""
        for line in self._record.effects:
            data = encode(line.result)
            if len(data) > _LARGE_RESULT_BYTES:
                line.whole = self.keep(data)
                line.result = f"[a result of {len(data) >> 20} MB]"
                self.require_format(MEDIA_FORMAT)  # an older release would take the description for the result
        for note in self._record.notes:
            if note.kind in (CallOutcome.KIND, NativeResult.KIND) and len(encode(note)) > _LARGE_RESULT_BYTES:
                shorten_result(note, shown)

    def next_message_index(self) -> int:
        """For a ledger line whose result is about to be added."""
        return len(self._record.messages)

    def savepoint(self) -> Savepoint:
        return Savepoint(self.fold.progress.pending, len(self._record.effects), len(self.marks), len(self.writes))

    def return_to(self, savepoint: Savepoint) -> None:
        self.fold.progress.pending = savepoint.pending
        del self._record.effects[savepoint.effects :]
        del self.marks[savepoint.marks :]
        del self.writes[savepoint.writes :]

    def account_for(self, key: str) -> None:
        """Count another branch's effect as this one's own."""
        self._record.accounted += (key,)
        self.fold.accounted.add(key)

    def mark_told(self, marks: Iterable[str]) -> None:
        self._record.told += tuple(marks)
        self.fold.told.update(self._record.told)

    # Workflows and children.

    def count_step(self) -> None:
        """The run is a workflow, and has got further."""
        self.require_format(WAITS_FORMAT)
        self.fold.progress.steps += 1

    def add_named(self, named: Named) -> Named:
        """Returns it as a replay will find it."""
        named = replace(named, name=self.secrets.hide(named.name), value=self.secrets.hide(named.value))
        self._record.named += (named,)
        self.marks.append(named.mark)
        return named

    def set_failure(self, failure: Named | None) -> None:
        if failure:
            failure = replace(failure, value=self.secrets.hide(failure.value))
        self.fold.progress.failure = failure

    def add_signal(self, signal: Signal) -> None:
        """A wait for it is no longer a hold, so the run stays due even if this owner dies before it gets there."""
        self._stage_signal(replace(signal, data=self.secrets.hide(signal.data)))
        self.marks.append(signal.mark)
        for pending in self.fold.progress.pending:
            if pending.hold == "signal" and not pending.child and pending.args["signal"] == signal.name:
                self.set_pending(replace(pending, hold=""))

    def take_signal(self, signal: Signal) -> None:
        self._stage_signal(Signal(signal.mark))

    def _stage_signal(self, signal: Signal) -> None:
        self.count_step()
        self._record.signals += (signal,)
        self.fold.add_signals([signal])
        self.fold.progress.signals = len(self.fold.signals)

    def finish(self, result: Any) -> None:
        self.count_step()
        self.extend(extensions.RESULT, extensions.Result(value=result))
        self.fold.progress.finished = True

    def set_child_spending(self, spent: ChildSpending) -> None:
        progress = self.fold.progress
        others = tuple(child for child in progress.children_spent if child.id != spent.id)
        progress.children_spent = (*others, spent)

    def close_child_spending(self, id: str) -> None:
        """The child will spend no more, so its figures join the sum and keep records small."""
        progress = self.fold.progress
        ended = [child for child in progress.children_spent if child.id in ("", id)]
        progress.children_spent = tuple(child for child in progress.children_spent if child not in ended)
        tokens = sum(child.tokens for child in ended)
        self.set_child_spending(ChildSpending("", tokens, sum(child.cost for child in ended)))

    # Files.

    def set_folder(self, folder: Folder | None) -> None:
        self.fold.folder = folder
        self._record.folder = folder

    def set_tree(self, tree: bytes | None) -> None:
        self.fold.progress.tree = tree

    def set_snapshot(self, tree: bytes) -> None:
        """As `set_tree`, for one that has just been read from the folder."""
        self.set_tree(tree)
        self.has_snapshot = True

    def set_restoring(self, ends: tuple[bytes, bytes] | None) -> None:
        """The trees that the folder is between, from and to."""
        self.fold.progress.restoring = ends

    def set_worktree(self, state: bytes | None) -> None:
        self.fold.progress.worktree = state

    def set_worktree_move(self, ends: tuple[bytes, bytes] | None) -> None:
        self.fold.progress.worktree_move = ends

    def set_times(self, times: bytes | None) -> None:
        self.fold.progress.times = times

    def replace_tree(self, lost: bytes, tree: bytes) -> None:
        """Wherever the draft names `lost`."""
        progress = self.fold.progress
        if progress.tree == lost:
            progress.tree = tree
        progress.pending = tuple(replace(p, before=tree) if p.before == lost else p for p in progress.pending)
        if progress.restoring and progress.restoring[0] == lost:
            progress.restoring = (tree, progress.restoring[1])

    def set_background(self, commands: Iterable[str]) -> None:
        self.fold.progress.background = tuple(self.secrets.hide(list(commands)))

    def branch_files(self, tree: bytes | None) -> None:
        """Go on from here with other files, which open calls may not have seen."""
        self.fold.progress = branched(replace(self.fold.progress, tree=tree), keeps_children=True)

    # Contexts and branches.

    def set_context_size(self, tokens: int) -> None:
        """For all the messages so far."""
        self.fold.progress.context_tokens = tokens
        self.fold.progress.measured = len(self.fold.messages)

    def ask_for_summary(self) -> None:
        progress = self.fold.progress
        progress.asks += 1
        progress.asked_turn = progress.turn
        tool = our_tool_name(self.fold.setup, "compile_state_handover")
        self.add_message(user_message(markers.summary_request(tool)), WAYPOST)

    def set_asks(self, asks: int) -> None:
        self.fold.progress.asks = asks

    def start_context(
        self, opening: list[tuple[Json, str]], notes: list[Note], carried: dict[str, Any], dialect: str | None
    ) -> None:
        """Make the next record a keyframe, which begins a fresh context with these messages and their origins."""
        fold = self.fold
        old = fold.progress
        record = self._record
        state = freeze(fold.state, "state")
        signals = tuple(fold.signals.values())
        record.keyframe = Keyframe(state, sorted(fold.told), sorted(fold.accounted), carried, signals)
        record.setup = replace(fold.setup, dialect=dialect)
        record.folder = fold.folder
        record.trace = fold.trace
        record.notes = notes
        record.messages = [message for message, _ in opening]
        record.origins = "".join(origin for _, origin in opening)
        record.progress = old.for_next_context(len(opening), None if old.ending == "cut" else fold.answer())
        fold.apply([record])
        self.facts = Facts(notes, carried["omitted"])
        self.open_request = None

    def restart_from(self, source: str, progress: Progress, setup: Setup, folder: Folder | None, trace: str) -> None:
        """On a new draft of an earlier checkpoint, named `source`: make the next record go on from there."""
        self.fold.progress = progress
        self.fold.setup = setup
        self._record.setup = setup
        self._record.source = source
        self.set_folder(folder)
        self.set_trace(trace)

    # For `Session.commit`.

    def seal(self, seq: int, kind: Kind, status: Status | None, reason: str, label: str, edits: list[Edit]) -> Record:
        """The record as it is to be stored. It stays staged until `committed`."""
        record = self._record
        progress = self.fold.progress
        if self._spending.to_price:
            self.price_replies()
        usual_status, progress.resume_at = self._standing()
        progress.status = status or usual_status
        if progress.finished:
            progress.status = "done"
            progress.resume_at = "end"
        record.seq = seq
        record.kind = kind
        record.time = time.time()
        record.progress = progress
        record.edits = edits
        record.label = self.secrets.hide(label) if label else ""
        record.reason = self.secrets.hide(reason) if reason else ""
        if kind in _WORK:
            progress.worked = record.time
        return record

    def _standing(self) -> tuple[Status, ResumeAt]:
        pendings = self.fold.progress.pending
        standing: tuple[Status, ResumeAt] = ("active", "calls")
        for pending in pendings:
            if pending.hold in WAITS:
                standing = ("sleeping", "wait")
            elif pending.hold:
                return "waiting", "person"
        if pendings or self.open_calls:
            return standing
        if self.fold.model_is_next() or not self.fold.origins:
            return "active", "model"
        return "done", "end"

    def extent(self) -> Extent:
        return Extent(len(self._record.messages), len(self._record.notes), self._record.setup)

    def clear_extras(self) -> None:
        """Once a commit has written what goes beside its row."""
        self.marks = []
        self.writes = []
        self.kept_media = []
        self.format = FIRST_FORMAT

    def committed(self, written: Extent | None) -> None:
        """Whatever lies beyond `written` came too late, and stays staged."""
        fold = self.fold
        record = self._record
        if record.edits:
            if self._fingerprints.known:
                self._fingerprints.forget(record.edits)
            patch(fold.state, record.edits)
        fold.last = record
        if record.owner:
            fold.owner = record.owner
        self.saved_time = record.time
        self.saved_turn = fold.progress.turn
        self.saved_tree = fold.progress.tree
        self.has_snapshot = False
        self._record = Record(0, "", 0.0)
        self._boundary = None
        if written:
            self._stage_the_rest(record, written)

    def _stage_the_rest(self, record: Record, written: Extent) -> None:
        staged = self._record
        staged.messages = record.messages[written.messages :]
        staged.origins = record.origins[written.messages :]
        staged.notes = record.notes[written.notes :]
        if record.setup is not written.setup:
            staged.setup = record.setup
        record.messages = record.messages[: written.messages]
        record.origins = record.origins[: written.messages]
        record.notes = record.notes[: written.notes]
        record.setup = written.setup


def _with_replaced(pendings: tuple[Pending, ...], new: Pending) -> tuple[Pending, ...]:
    return tuple(new if pending.id == new.id else pending for pending in pendings)
