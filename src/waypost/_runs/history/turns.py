"""The rows of `waypost log`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from waypost._base.errors import StoreDamaged
from waypost._base.text import clip
from waypost._journal.reader import Journal
from waypost._runs.history.diffs import scratch_batch
from waypost._runs.history.steps import Branch, Step, Stretch
from waypost._runs.options import Path
from waypost._storage import Storage
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.git_ignored import GitIgnored
from waypost._workspace.patches import clean_paths, is_among

_MOST_CHARACTERS = 2000
# The arguments that say most of what a call does, the most telling first.
_TELLING = ("command", "cmd", "pattern", "query", "path", "file_path", "url", "task")


class Turn(Struct, frozen=True, kw_only=True):
    """A line of `Store.turns`: a turn, or something else that changed the files.

    Attributes:
        turn: Its number; for the other kinds, that of the turn which it follows.
        kind: `turn`; `program`, for a program's own work before any turn; `outside`, for a person's or another
            program's changes; `restore`, which a revert and an apply are too; `rewind`; or `fork`.
        run: The run that has it. A fork inherits its first turns from other runs.
        seq: Its last checkpoint, in that run.
        time: When that was committed.
        calls: Each a tool's name, and its command, its path or else its arguments.
        text: The start of what the model said; for the other kinds, what happened.
        files: The paths that it changed.
        hidden: How many more files it changed, which git ignores.
        cost: Its own, in US dollars. None if that is not known.
        labels: The labels of its checkpoints.
    """

    turn: int
    kind: str
    run: str
    seq: int
    time: datetime
    calls: list[str]
    text: str
    files: list[str]
    hidden: int
    cost: float | None
    labels: list[str]


def spell_call(tool: str, args: Any) -> str:
    if not args:
        return f"{tool}()"
    telling = next((args[name] for name in _TELLING if args.get(name)), None) if isinstance(args, dict) else args
    if isinstance(telling, list) and all(isinstance(word, str) for word in telling):
        telling = " ".join(telling)
    if not isinstance(telling, str):
        try:
            telling = json.dumps(args, ensure_ascii=False, default=repr)
        except (TypeError, ValueError):  # keys that JSON lacks, or a number too long to print
            telling = "…"
    return f"{tool} {clip(telling, _MOST_CHARACTERS)}"


def list_turns(
    storage: Storage, head: Point, paths: Iterable[Path] | None, last: int | None, *, all: bool
) -> list[tuple[Step, Turn]]:
    branch = Branch(storage, head, last_turns=last if paths is None else None)  # with paths, a turn may have no row
    wanted = clean_paths(paths, branch.latest.folder if branch.latest else None)
    return TurnMaker(storage, branch, paths=wanted, all=all).rows(last)


def list_turns_since(
    storage: Storage, head: Point, seen: Point, paths: Iterable[Path] | None, *, all: bool
) -> list[tuple[Step, Turn]]:
    """The rows that may have changed since the same run's checkpoint `seen`, and perhaps some before them."""
    if storage.catalog.anchor(head, branching=True)[0] > seen.seq:  # it has been rewound
        return list_turns(storage, head, paths, None, all=all)
    journal = Journal(storage.catalog)
    first_turn = journal.progress(seen).turn
    branch = Branch(storage, head, last_turns=journal.progress(head).turn - first_turn + 1)
    wanted = clean_paths(paths, branch.latest.folder if branch.latest else None)
    steps = [step for step in branch.steps if step.turn >= first_turn]
    return TurnMaker(storage, branch, paths=wanted, all=all).rows(None, steps)


class TurnMaker:
    """Files are judged by the ignore rules of the branch's latest snapshot, so that those are read only once."""

    def __init__(self, storage: Storage, branch: Branch, *, paths: Sequence[bytes] = (), all: bool = False) -> None:
        self._storage = storage
        self._branch = branch
        self._paths = paths
        self._all = all
        self._rules = GitIgnored(storage.blobs, branch.latest.tree if branch.latest else trees.EMPTY)
        self._names: dict[int, str] = {}

    def rows(self, last: int | None, steps: list[Step] | None = None) -> list[tuple[Step, Turn]]:
        """For the `last` of `steps`, which are the whole branch's unless they are given."""
        rows: list[tuple[Step, Turn]] = []
        for step in reversed(self._branch.steps if steps is None else steps):
            if len(rows) == last:
                break
            turn = self.turn(step)
            if turn.files or turn.hidden or not (self._paths or step.kind == "outside"):
                rows.append((step, turn))
        return rows[::-1]

    def turn(self, step: Step) -> Turn:
        changed = {path for stretch in step.stretches for path in self._changed_paths(stretch)}
        wanted = sorted(path for path in changed if is_among(path, self._paths))
        shown = [path for path in wanted if self._all or path in self._paths or not self._rules.covers(path)]
        run = step.last.run
        if run not in self._names:
            self._names[run] = self._storage.catalog.name(run)
        return Turn(
            turn=step.turn,
            kind=step.kind,
            run=self._names[run],
            seq=step.last.seq,
            time=datetime.fromtimestamp(step.time, UTC),
            calls=[spell_call(tool, args) for tool, args in step.calls],
            text=clip(step.text, _MOST_CHARACTERS),
            files=[os.fsdecode(path) for path in shown],
            hidden=len(wanted) - len(shown),
            cost=round(step.cost, 9) if step.cost > 0 else None,
            labels=step.labels,
        )

    def _changed_paths(self, stretch: Stretch) -> list[bytes]:
        """The records name most paths, which spares reading the trees."""
        noted = [os.fsencode(path) for path in stretch.noted]
        if stretch.is_fully_noted and not self._all:
            return noted
        with scratch_batch(self._storage) as batch:
            old, new = (end.files(batch) for end in (stretch.old, stretch.new))
            changes = trees.changes(batch, old, new, skip=b"" if self._all else b".git")
            try:
                return [c.path for c in changes if any(end and end.kind != trees.FOLDER for end in (c.old, c.new))]
            except StoreDamaged:  # retention has dropped one of the two
                return noted
