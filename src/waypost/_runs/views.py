"""A run as of one checkpoint. Reading it needs no lease."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from waypost._base.errors import OpenCall, UsageError
from waypost._context import state_file
from waypost._context.facts import Facts, gather
from waypost._context.recall import Hit, documents, search
from waypost._dialects import user_message
from waypost._effects.results import parse_ref
from waypost._journal.fold import Fold
from waypost._journal.reader import Journal
from waypost._journal.records import NEW, ORIGINS, UNSURE, USER, Owner, Pending, Record
from waypost._runs.log import Branches, Checkpoint, budget_left, checkpoint_of
from waypost._runs.working import WorkingState
from waypost._storage import Storage
from waypost._storage.catalog import Point, RunRow
from waypost._workspace import trees


def open_calls(fold: Fold, *, live: bool) -> list[OpenCall]:
    """The reply's unanswered calls, then whatever else is pending. `live`: an owner may be running them."""

    def status(pending: Pending | None) -> tuple[str, str]:
        if pending is None:
            return "pending", ""
        if pending.hold:
            return pending.hold, pending.reason
        if not live and pending.stage != NEW and (pending.stage == UNSURE or not pending.recovers):
            return "in_doubt", pending.reason or "it was interrupted"
        return "pending", ""

    pendings = {pending.id: pending for pending in fold.progress.pending}
    calls = []
    for call in fold.open_calls():
        pending = pendings.pop(call.id, None)
        tool, args = (pending.tool, pending.args) if pending and pending.args is not None else (call.tool, call.args)
        calls.append(OpenCall(call.id, tool, args, *status(pending)))
    return calls + [OpenCall(p.id, p.tool, p.args, *status(p)) for p in pendings.values()]


def state_head(id: str, fold: Fold, now: float) -> state_file.Head:
    progress = fold.progress
    return state_file.Head(
        id, progress.context + 1, now, progress.turn, fold.setup.goal, budget_left(fold.setup, progress, now)
    )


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
        return self._fold.setup.goal

    @property
    def system(self) -> Any:
        return self._fold.setup.system

    @property
    def dialect(self) -> str | None:
        return self._fold.setup.dialect

    @property
    def metadata(self) -> dict[str, Any]:
        return self._fold.setup.metadata.copy()

    @property
    def _recorded(self) -> dict[str, Any]:
        return self._fold.setup.options

    @property
    def turn(self) -> int:
        """How many replies the model has given."""
        return self._fold.progress.turn

    @property
    def workspace(self) -> Path | None:
        return Path(self._fold.folder.path) if self._fold.folder else None

    @property
    def answer(self) -> str | None:
        """The text of the model's last reply, or None while there is more to do."""
        return self._fold.answer()


class RunView(Position):
    """A run as of one checkpoint. Made by `Store.read`."""

    def __init__(self, storage: Storage, run: RunRow, point: Point, status: str | None) -> None:
        self._storage, self._run, self._point = storage, run, point
        self._folded = Journal(storage.catalog).fold(point)
        self.id, self.seq, self.state = run.id, point.seq, self._folded.state
        self.status = status or self._folded.progress.status
        self._parse_output: Callable[[str], Any] = lambda answer: json.loads(without_fence(answer))

    def __repr__(self) -> str:
        return f"<RunView {self.id}@{self.seq}, {self.status}>"

    @property
    def _fold(self) -> Fold:
        return self._folded

    @property
    def open_calls(self) -> list[OpenCall]:
        return open_calls(self._fold, live=self.status in ("running", "active"))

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
        fold, kept = self._fold, not self._storage.catalog.dropped(self._point.run, self.seq, self.seq)
        owner, branches = fold.owner or Owner("", 0, {}), Branches(Journal(self._storage.catalog), self._point.run)
        return checkpoint_of(fold.last, fold.progress, fold.setup, owner, fold.trace, kept, branches)

    @property
    def working(self) -> WorkingState:
        return WorkingState(Facts(self._fold.notes))

    def _undelivered(self) -> list[str]:
        """The user's messages that wait for the open calls to be settled."""
        return [text for origin, text in self._fold.progress.inbox if origin == USER]

    def _history(self, *, whole: bool) -> Iterator[Record]:
        yield from Journal(self._storage.catalog).history(self._point, whole=whole)
        waiting = list(map(user_message, self._undelivered()))
        yield Record(0, "", 0.0, messages=waiting, origins=USER * len(waiting))

    def _state(self) -> tuple[state_file.Head, Facts]:
        fold = self._fold
        facts, _, _ = gather(self._history(whole=False), fold.setup.goal)
        head = state_head(self.id, fold, fold.last.time)
        head.index -= fold.last.kind == "handover"  # the page that this very checkpoint wrote
        return head, Facts(*facts.carried())

    def state_md(self) -> str:
        """STATE.md as of this checkpoint, from the journal alone."""
        return state_file.render(*self._state())

    def state_data(self) -> dict[str, Any]:
        """STATE.md's JSON form."""
        return state_file.as_data(*self._state())

    def recall(self, query: str, *, kind: str | None = None, limit: int = 5) -> list[Hit]:
        """Search the history that leads here. A hit has `ref`, `kind`, `turn` and `text`; `"#N"` fetches one."""
        return search(documents(self._history(whole=True), self._storage.blobs), query, kind=kind, limit=limit)

    def _tree(self) -> bytes:
        self._storage.catalog.restorable(self._point)
        return self._fold.progress.tree or trees.EMPTY

    def files(self) -> list[str]:
        """The paths of the snapshot's files and links."""
        entries = trees.walk(self._storage.blobs, self._tree())
        return sorted(os.fsdecode(path) for path, entry in entries if entry.kind in (trees.FILE, trees.LINK))

    def left_out(self) -> dict[str, str]:
        """The paths that the snapshot left out, each with the reason."""
        entries = trees.walk(self._storage.blobs, self._tree())
        return {os.fsdecode(path): e.ref.decode(errors="replace") for path, e in entries if e.kind == trees.LEFT_OUT}

    def read_file(self, path: str | os.PathLike[str]) -> bytes:
        """The content of one file of the snapshot."""
        return b"".join(self._stream_file(path))

    def _stream_file(self, path: str | os.PathLike[str]) -> Iterator[bytes]:
        entry = trees.find(self._storage.blobs, self._tree(), os.fsencode(path))
        if entry and entry.kind == trees.FILE:
            return self._storage.blobs.stream(entry.ref)
        about = entry.ref.decode(errors="replace") if entry else ""
        kinds = {trees.LINK: f"is a link to {about!r}", trees.LEFT_OUT: f"was left out ({about})"}
        problem = kinds.get(entry.kind, "is not a file") if entry else "does not exist"
        raise UsageError(
            f"At {self.id}@{self.seq}, {os.fspath(path)!r} {problem}. Name a file, from the workspace's root."
        )

    def read_output(self, ref: str) -> bytes:
        """A whole tool output, by the `output:...` reference that the model was shown in its place."""
        return read_output(self._storage.blobs, ref)


def read_output(blobs: Any, ref: str) -> bytes:
    parsed = parse_ref(ref)
    if blobs.missing([parsed[:-1]]):
        raise UsageError(f"The store has no output {ref}. Check the reference.")
    return blobs.read(parsed)  # type: ignore[no-any-return]
