"""A run as of one checkpoint. Reading it needs no lease."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from waypost._base.codec import Decoder
from waypost._base.directions import Directions
from waypost._base.errors import OpenCall, UsageError
from waypost._context import state_file
from waypost._context.facts import Facts
from waypost._context.gathering import gather
from waypost._context.long_recall import Searchable
from waypost._context.recall import RecallHit
from waypost._context.sizes import recorded_window
from waypost._context.words import allowance_for
from waypost._dialects import user_message
from waypost._effects.ledger import Ledger, own_children
from waypost._effects.results import parse_ref
from waypost._journal.extensions import RESULT
from waypost._journal.fold import Fold
from waypost._journal.items import Message
from waypost._journal.reader import Journal
from waypost._journal.records import ORIGINS, USER, Owner, Record, Signal
from waypost._runs.access import fold_of, point_of, row_of, storage_of
from waypost._runs.api.log import Branches, Checkpoint, checkpoint_of
from waypost._runs.api.working import WorkingState
from waypost._runs.session.next_step import directions_for
from waypost._runs.session.standing import open_calls, state_head
from waypost._storage import Storage
from waypost._storage.blobs import Batch, Blobs
from waypost._storage.catalog import Point, RunRow
from waypost._storage.inbox import ItemKind
from waypost._workspace import trees

_read_message = Decoder(Message)
_read_signal = Decoder(Signal)


def without_fence(answer: str) -> str:
    """Models often put JSON in a Markdown code block."""
    fenced = re.fullmatch(r"```\w*\s*\n(.*)```", answer.strip(), re.DOTALL)
    return fenced[1] if fenced else answer


class Position:
    """What a live run and a view of a checkpoint both have."""

    id: str

    @property
    def _fold(self) -> Fold:
        raise NotImplementedError

    @property
    def messages(self) -> list[Any]:
        """The context, in the provider's own form. The list is yours; do not change the messages in it."""
        return self._fold.messages.copy()

    @property
    def origins(self) -> list[str]:
        """For each message: user, model, tool or waypost."""
        return [ORIGINS[origin] for origin in self._fold.origins]

    @property
    def goal(self) -> str | None:
        """The first user message, with a pointer in the place of each image or PDF."""
        return self._fold.setup.goal

    @property
    def system(self) -> Any:
        """The system prompt that the run was given."""
        return self._fold.setup.system

    @property
    def dialect(self) -> str | None:
        """The form of its messages: `anthropic`, `openai` or `openai-responses`. None until that is known."""
        return self._fold.setup.dialect

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given as `metadata=`."""
        return self._fold.setup.metadata.copy()

    @property
    def turn(self) -> int:
        """How many replies the model has given."""
        return self._fold.progress.turn

    @property
    def workspace(self) -> Path | None:
        """The folder that the run works in, if it has one."""
        return Path(self._fold.folder.path) if self._fold.folder else None

    @property
    def undelivered(self) -> list[str]:
        """The user's messages that the model will get once no call is open."""
        return self._fold.undelivered()

    @property
    def answer(self) -> str | None:
        """The text of the model's last reply, or None while there is more to do."""
        return self._fold.answer()

    @property
    def result(self) -> Any:
        """What `finish` was given, or None until then."""
        finished = RESULT.of(self._fold.setup)
        return finished["value"] if finished else None


class RunView(Position):
    """A run as of one checkpoint. Made by `Store.read`."""

    def __init__(self, storage: Storage, run: RunRow, point: Point, status: str | None) -> None:
        self._storage = storage
        self._journal = Journal(storage.catalog)
        self._run = run
        self._point = point
        self._folded = self._journal.fold(point)
        self.id = run.id
        self.seq = point.seq
        self.state = self._folded.state
        self.status = status or self._folded.progress.status
        self._ledger = None
        if any(pending.stage == "unsure" for pending in self._folded.progress.pending):  # as after a rewind or a fork
            self._ledger = Ledger(self._journal, RunRow(point.run, run.id, run.family), point.seq)
            self._ledger.refresh(force=True)
        self._parse_output: Callable[[str], Any] = lambda answer: json.loads(without_fence(answer))

    def __repr__(self) -> str:
        return f"<RunView {self.id}@{self.seq}, {self.status}>"

    @property
    def _fold(self) -> Fold:
        return self._folded

    @property
    def open_calls(self) -> list[OpenCall]:
        """The calls that have no outcome yet, those that wait for a person included."""
        return open_calls(self._fold, live=self.status in ("running", "active"), ledger=self._ledger)

    @property
    def undelivered(self) -> list[str]:
        """The user's messages that the model is yet to get. At the latest checkpoint, those in the inbox too."""
        return self._fold.undelivered() + [_read_message(body).text for body in _unread(self, "message")]

    @property
    def wake_at(self) -> datetime | None:
        """The earliest deadline of its holds, if any has one."""
        return min((call.wake_at for call in self.open_calls if call.wake_at), default=None)

    @property
    def parent_run(self) -> str | None:
        """The id of the run whose `delegate` call made this one. None if it is no child."""
        tie = self._storage.catalog.children.tie_of(self._point.run)
        return self._storage.catalog.name(tie.parent) if tie else None

    @property
    def children(self) -> list[str]:
        """The ids of the children that belong to this checkpoint's branch, the oldest first."""
        lineage = self._journal.lineage(self._point)
        runs = {span.run for span in lineage}
        ties = own_children(self._storage.catalog.children.in_family(self._run.family), lineage)
        made = (tie for tie in ties if tie.parent != self._point.run or tie.begun <= self.seq)
        return [tie.id for tie in made if tie.id and tie.parent in runs and self._storage.catalog.head(tie.run)]

    @property
    def cost(self) -> float | None:
        """US dollars spent so far, rewound turns included. None unless every reply had a known price."""
        return self._fold.progress.known_cost

    @property
    def output(self) -> Any:
        """The answer of an `Agent(output=SomeType)`: of that type from the agent, and plain data from `Store.read`.

        None for other runs, and while there is more to do.
        """
        answer = self.answer
        if answer is None or not self._fold.setup.typed_answer:
            return None
        return self._parse_output(answer)

    @property
    def checkpoint(self) -> Checkpoint:
        """What this checkpoint records about itself."""
        fold = self._fold
        is_kept = not self._storage.catalog.dropped(self._point.run, self.seq, self.seq)
        owner = fold.owner or Owner("", 0, {})
        branches = Branches(self._journal, self._point.run)
        return checkpoint_of(fold.last, fold.progress, fold.setup, owner, fold.trace, is_kept, branches)

    @property
    def working(self) -> WorkingState:
        """Rules, plan, decisions, artifacts, questions, blocker and next step, to read."""
        return WorkingState(Facts(self._fold.notes))

    def _undelivered(self) -> Record:
        waiting = [user_message(text) for text in self._fold.undelivered()]
        return Record(0, "", 0.0, messages=waiting, origins=USER * len(waiting))

    def _state(self) -> tuple[state_file.Head, Facts, state_file.Layout]:
        fold = self._fold
        context = self._journal.history(self._point, whole=False)
        facts, _, _ = gather(chain(context, [self._undelivered()]), fold.setup.goal)
        head = state_head(self.id, fold, fold.last.time)
        if fold.last.kind == "handover":
            head.index -= 1  # the page that this very checkpoint wrote
        allowance = allowance_for(recorded_window(fold.setup)) if facts.all("user") else 0  # spares a look-up
        return head, Facts(*facts.carried(allowance)), state_file.Layout(allowance=allowance)

    def state_md(self) -> str:
        """STATE.md as of this checkpoint, from the journal alone."""
        return state_file.render(*self._state())

    def state_data(self) -> dict[str, Any]:
        """STATE.md's JSON form."""
        head, facts, _ = self._state()
        return state_file.as_data(head, facts)

    def recall(self, query: str, *, kind: str | None = None, limit: int = 5) -> list[RecallHit]:
        """Search the history that leads here, archived contexts too.

        Args:
            query: Plain text, or `"#N"` for that message in full.
            kind: Only hits of this kind: user, model, result, effect, decision, milestone or file.
            limit: The most hits to return.
        """
        history = Searchable(self._storage, self._point, [self._undelivered()], self._storage.blobs)
        return history.search(query, kind=kind, limit=limit)

    def files(self) -> list[str]:
        """The paths of the snapshot's files and links."""
        entries = trees.walk(self._storage.blobs, tree_of(self))
        return sorted(os.fsdecode(path) for path, entry in entries if entry.kind in (trees.FILE, trees.LINK))

    def left_out(self) -> dict[str, str]:
        """The paths that the snapshot left out, each with the reason."""
        entries = trees.walk(self._storage.blobs, tree_of(self))
        return {os.fsdecode(path): e.ref.decode(errors="replace") for path, e in entries if e.kind == trees.LEFT_OUT}

    def read_file(self, path: str | os.PathLike[str]) -> bytes:
        """The content of one file of the snapshot, by its `path` from the workspace's root."""
        return b"".join(stream_file(self, path))

    def read_output(self, ref: str) -> bytes:
        """A whole tool output, by the `ref` (`output:...`) that the model was shown in its place."""
        return read_output(self._storage.blobs, ref)


def _unread(view: RunView, kind: ItemKind) -> list[bytes]:
    storage = storage_of(view)
    run, seq = point_of(view)
    bodies = [item.body for item in storage.inbox.waiting(run) if item.kind == kind]
    return bodies if bodies and storage.catalog.head(run) == seq else []


def directions_of(view: RunView, *, is_with_worker: bool = False) -> Directions:
    return directions_for(storage_of(view), row_of(view), fold_of(view), is_with_worker=is_with_worker)


def unread_signals(view: RunView) -> list[str]:
    """The names of those that no wait has taken, the oldest first."""
    signals = [*fold_of(view).signals.values(), *map(_read_signal, _unread(view, "signal"))]
    return [signal.name for signal in signals]


def tree_of(view: RunView) -> bytes:
    """Raises `RunNotFound` if retention has dropped the checkpoint's files."""
    storage_of(view).catalog.restorable(point_of(view))
    return fold_of(view).progress.tree or trees.EMPTY


def stream_file(view: RunView, path: str | os.PathLike[str]) -> Iterator[bytes]:
    blobs = storage_of(view).blobs
    entry = trees.find(blobs, tree_of(view), os.fsencode(path))
    if entry is None:
        problem = "does not exist"
    elif entry.kind == trees.FILE:
        return blobs.stream(entry.ref)
    elif entry.kind == trees.LINK:
        problem = f"is a link to {entry.ref.decode(errors='replace')!r}"
    elif entry.kind == trees.LEFT_OUT:
        problem = f"was left out ({entry.ref.decode(errors='replace')})"
    else:
        problem = "is not a file"
    raise UsageError(f"At {view.id}@{view.seq}, {os.fspath(path)!r} {problem}. Name a file, from the workspace's root.")


def read_output(blobs: Blobs | Batch, ref: str) -> bytes:
    parsed = parse_ref(ref)
    if blobs.missing([parsed[:-1]]):
        raise UsageError(f"The store has no output {ref}. Check the reference.")
    return blobs.read(parsed)
