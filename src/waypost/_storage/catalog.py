"""Runs and the rows of their journals.

A row's key, `at`, is the run's number and the SEQ in one integer, so a commit touches one B-tree.
An *anchor* is a row that does not simply follow the row before it: it either stands alone (a creation,
a handover) or has a parent elsewhere (a fork, a rewind). A *mark* finds a row by name.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from waypost._base.errors import LeaseLost, RunNotFound, UsageError
from waypost._storage.blobs import Batch, Blobs
from waypost._storage.children import Children
from waypost._storage.database import FIRST_FORMAT, WITH_COST, Database, placeholders
from waypost._storage.folder import workspace_name
from waypost._storage.leases import Lease, Leases
from waypost._storage.schedule import Schedule

SEQS = 1 << 32
_PAGE = 1024
RESTORING = "restoring"  # marks a checkpoint that journals a restore

Row = tuple[int, int, float, int, str, bytes, float | None]
_ROW_COLUMNS = ("frame", "crc", "time", "turn", "status", "body", "cost")  # the items of a `Row`

# Each lets a run of the given id go, if this process holds it only in case it is used again.
lingering: set[Callable[[str], None]] = set()


class Point(NamedTuple):
    """A checkpoint, by the number of its run."""

    run: int
    seq: int

    @property
    def key(self) -> int:
        """The `at` of its row."""
        return self.run * SEQS + self.seq


class StoredRun(Struct, frozen=True):
    """Any run that has a row, deleted and unborn ones too."""

    number: int
    id: str | None  # None once it is deleted
    family: int
    head: int  # its latest SEQ, or 0


class RunRow(Struct, frozen=True):
    """A run, by number and by id."""

    number: int
    id: str
    family: int  # the number of the run that it, or its ancestors, were first forked from


class ListedRun(Struct, frozen=True):
    """How a run stands, by its latest row."""

    id: str
    status: str
    seq: int
    turn: int
    time: float
    title: str
    cost: float | None  # None if it is unknown, or if the row's writer did not record it
    parent: str | None  # the id of the run whose child it is


class Extras(Struct):
    """What a commit writes beside its row."""

    blobs: Batch | None = None
    marks: Sequence[str] = ()
    anchor: bool = False
    parent: Point | None = None
    title: str | None = None
    format: int = FIRST_FORMAT  # the store's own format is raised to this
    writes: Sequence[Callable[[int], object]] = ()  # each is called with the SEQ, and may raise to refuse the commit


class KinMoved(Exception):
    """Another run of the family committed after the ledger was read."""


def taken_over(run: RunRow) -> LeaseLost:
    """The error for a commit that the fence has stopped."""
    return LeaseLost(f"Another owner has taken over run {run.id} or its folder. Leave the run to it.")


_HEAD = f"(SELECT max(at) FROM journal WHERE at > number * {SEQS} AND at < (number + 1) * {SEQS})"

_SUM_OF_HEADS = f"SELECT coalesce(sum({_HEAD} - number * {SEQS}), 0) FROM runs WHERE family = ?"


def _parent(run: int | None, seq: int | None) -> Point | None:
    if run is None or seq is None:
        return None
    return Point(run, seq)


class Catalog:
    """The runs of one store. Where `run` is an integer, it is a run's number."""

    def __init__(
        self, db: Database, leases: Leases, blobs: Blobs, location: str, workspaces: Path | None = None
    ) -> None:
        self._location = location
        self._workspaces = workspaces
        self.db = db
        self.blobs = blobs
        self._leases = leases
        self.children = Children(db)
        self.schedule = Schedule(db)
        # A store that could not be migrated has no `cost`: it is left out of writes, and reads as NULL.
        has_cost = db.migrations >= WITH_COST
        columns = _ROW_COLUMNS if has_cost else _ROW_COLUMNS[:-1]
        self._cost = "cost" if has_cost else "NULL"
        self._width = len(columns)
        self._columns = ", ".join(columns)
        self._places = placeholders(columns)
        self._fenced_insert = (
            f"INSERT INTO journal (at, {self._columns}) "
            f"SELECT ?, {self._places} FROM leases WHERE run = ? AND token = ?"
        )
        self._fenced_insert_if_alone = (
            f"{self._fenced_insert} AND NOT EXISTS (SELECT 1 FROM runs WHERE family = ? AND number <> run)"
        )
        self._fenced_insert_if_kin = f"{self._fenced_insert} AND ({_SUM_OF_HEADS} AND number <> run) = ?"

    def find(self, id: str) -> RunRow:
        """The run with that id. Raises `RunNotFound`."""
        rows = self.db.query(f"SELECT number, id, family FROM runs WHERE id = ? AND {_HEAD} IS NOT NULL", (id,))
        if not rows:
            raise RunNotFound(f"There is no run {id} in the store {self._location}. `waypost ls` lists the runs.")
        return RunRow(*rows[0])

    def name(self, run: int) -> str:
        """The run's id, or "(deleted)"."""
        rows = self.db.query("SELECT id FROM runs WHERE number = ? AND id IS NOT NULL", (run,))
        return rows[0][0] if rows else "(deleted)"

    def own(self, id: str, *, create: bool) -> tuple[RunRow, Lease]:
        """Take the lease. A run made here stays unseen until its first checkpoint."""
        if not create:
            for let_go in lingering.copy():
                let_go(id)

        def take() -> tuple[RunRow, Lease]:
            if not create:
                run = self.find(id)
            elif rows := self.db.query("SELECT number, id, family FROM runs WHERE id = ?", (id,)):
                run = RunRow(*rows[0])
            else:
                run = self.add_run(id, None, "")
            lease = self._leases.acquire(run.number, id)
            self.stir(run.number)  # whatever this owner does, and if it dies, the run may be due afterwards
            return run, lease

        run, lease = self.db.transaction(take, scope=[f"id {id}"])
        self._leases.keep(lease)
        return run, lease

    def stir(self, run: int) -> None:
        """Inside a transaction: have the workers look at the run, or at the one that it descends from."""
        self.schedule.stir(run)

    def add_child(self, parent: RunRow, id: str, begun: int) -> None:
        """Make the row of a child, unless it has one. It stays unseen until its first checkpoint."""

        def add() -> None:
            rows = self.db.query("SELECT number FROM runs WHERE id = ?", (id,))
            if not rows:
                self.children.add(self.add_run(id, parent.family, "").number, parent.number, begun)
                return
            tie = self.children.tie_of(rows[0][0])
            if tie is None or tie.parent != parent.number:
                raise UsageError(f"There is already a run {id}, which is no child of {parent.id}. Delete that one.")

        self.db.transaction(add, scope=[f"id {id}"])

    def add_run(self, id: str | None, family: int | None, title: str) -> RunRow:
        """Inside a transaction. The id is free unless a run has a checkpoint, or a live owner, under it."""
        if self.db.for_update:  # or a first checkpoint could land between the look and the removal
            held = "SELECT 1 FROM leases WHERE run IN (SELECT number FROM runs WHERE id = ?)"
            self.db.query(held + self.db.for_update, (id,))
        for number, head, holder, expires in self.db.query(
            f"SELECT number, {_HEAD}, holder, expires FROM runs LEFT JOIN leases ON run = number WHERE id = ?", (id,)
        ):
            if head is not None or self._leases.is_live(holder, expires):
                raise UsageError(f"There is already a run {id}. Choose another id.")
            self.db.execute("DELETE FROM leases WHERE run = ?", (number,))
            self.db.execute("DELETE FROM runs WHERE number = ?", (number,))
        sql = "INSERT INTO runs (id, family, title) VALUES (?, ?, ?) RETURNING number"
        ((number,),) = self.db.query(sql, (id, family or 0, title))
        # A folder that is there already is the user's, and must never pass for the one that waypost makes for the run.
        while id and self._workspaces and os.path.lexists(f"{self._workspaces}/{workspace_name(id, number)}"):
            self.db.execute("DELETE FROM runs WHERE number = ?", (number,))
            ((number,),) = self.db.query(sql, (id, family or 0, title))
        if family is None:
            self.db.execute("UPDATE runs SET family = number WHERE number = ?", (number,))
        return RunRow(number, id or "", family or number)

    def append(self, run: RunRow, token: int, seq: int, row: Row, extras: Extras | None, kin: int | None) -> None:
        """Commit one checkpoint, if `token` is still the owner's and the family is still at `kin`."""
        values = (run.number * SEQS + seq, *row[: self._width], run.number, token)
        if extras is None:  # the common case is one statement
            if kin is None:
                inserted = self.db.execute(self._fenced_insert, values)
            elif kin:
                inserted = self.db.execute(self._fenced_insert_if_kin, (*values, run.family, kin))
            else:
                inserted = self.db.execute(self._fenced_insert_if_alone, (*values, run.family))
            if inserted:
                return
        if extras and extras.blobs:
            extras.blobs.flush()
        self.db.transaction(partial(self._append_in_transaction, run, seq, values, extras, kin))

    def _append_in_transaction(
        self, run: RunRow, seq: int, values: Sequence[object], extras: Extras | None, kin: int | None
    ) -> None:
        if not self.db.execute(self._fenced_insert, values):
            raise taken_over(run)
        if kin is not None and kin != self.kin(run):
            raise KinMoved
        if extras:
            self._write_extras(run.number, seq, extras)

    def fork(self, source: RunRow, id: str, row: Row, parent: Point) -> RunRow:
        """Make a run whose first `row` follows `parent`. The row takes the parent's cost."""

        def commit() -> RunRow:
            found = self.db.query(
                f"SELECT title, dropped, {self._cost} FROM runs LEFT JOIN journal ON at = ? "
                "WHERE number = ? AND id IS NOT NULL",
                (parent.key, source.number),
            )
            if not found:
                raise RunNotFound(f"Run {source.id} has just been deleted.")
            title, dropped, cost = found[0]
            if dropped != 0:
                self.restorable(parent)  # it raises, with the reason
            run = self.add_run(id, source.family, title)
            values = (run.number * SEQS + 1, *(*row[:-1], cost)[: self._width])
            self.db.execute(f"INSERT INTO journal (at, {self._columns}) VALUES (?, {self._places})", values)
            self.db.execute("INSERT INTO anchors VALUES (?, 1, ?, ?)", (run.number, *parent))
            return run

        return self.db.transaction(commit, scope=[f"id {id}"])

    def add_rows(self, run: int, rows: Iterable[tuple[int, bool, Row]]) -> None:
        """Inside a transaction, for a run that has no owner: each row, with its SEQ and whether it is dropped."""
        self.db.execute_many(
            f"INSERT INTO journal (at, dropped, {self._columns}) VALUES (?, ?, {self._places})",
            [(run * SEQS + seq, int(dropped), *row[: self._width]) for seq, dropped, row in rows],
        )

    def whole_rows(self, run: int, after: int, limit: int) -> list[tuple[int, bool, Row]]:
        """Up to `limit` rows that follow the SEQ `after`, as `add_rows` takes them."""
        rows = self.db.query(
            f"SELECT at, dropped, frame, crc, time, turn, status, body, {self._cost} FROM journal "
            "WHERE at > ? AND at < ? ORDER BY at LIMIT ?",
            (run * SEQS + after, (run + 1) * SEQS, limit),
        )
        return [(row[0] % SEQS, bool(row[1]), row[2:]) for row in rows]

    def _write_extras(self, run: int, seq: int, extras: Extras) -> None:
        if extras.format > FIRST_FORMAT:
            self.db.raise_format(extras.format)
        if extras.blobs:
            extras.blobs.publish()
        for name in extras.marks:
            self.mark(Point(run, seq), name)
        if extras.parent:
            self.restorable(extras.parent)
        if extras.anchor:
            self.db.execute("INSERT INTO anchors VALUES (?, ?, ?, ?)", (run, seq, *(extras.parent or (None, None))))
        if extras.title is not None:
            self.set_title(run, extras.title)
        for write in extras.writes:
            write(seq)

    def check_kin(self, run: RunRow, root: int, kin: int) -> None:
        """Inside a commit of the tree of `root`: raises `KinMoved` unless the rest of its family is still at `kin`."""
        self._lock_family(run.family)
        if kin != self.kin(run, root):
            raise KinMoved

    def kin(self, run: RunRow, root: int = 0) -> int:
        """The sum of the heads of the run's family, less its own; or less those of the whole tree of `root`."""
        sql = f"{_SUM_OF_HEADS} AND number <> ?"
        values = [run.family, root or run.number]
        if root:
            sql += " AND NOT EXISTS (SELECT 1 FROM children WHERE children.run = number AND root = ?)"
            values.append(root)
        return int(self.db.query(sql, values)[0][0])

    def _lock_family(self, family: int) -> None:
        """SQLite has one writer at a time."""

    def set_title(self, run: int, title: str) -> None:
        """Set the text that the list of runs shows."""
        self.db.execute("UPDATE runs SET title = ? WHERE number = ?", (title, run))

    def restorable(self, point: Point) -> tuple[int, str]:
        """The turn and status of a checkpoint that exists and that retention has kept."""
        problem = "does not exist"
        sql = "SELECT turn, status, dropped FROM journal WHERE at = ?"
        for turn, status, dropped in self.db.query(sql, (point.key,)):
            if not dropped:
                return turn, status
            problem = "has been pruned"
        name = self.name(point.run)
        raise RunNotFound(f"Checkpoint {name}@{point.seq} {problem}. `waypost log {name}` lists the others.")

    def time_of(self, point: Point) -> float | None:
        """When the checkpoint was made, if it exists."""
        rows = self.db.query("SELECT time FROM journal WHERE at = ?", (point.key,))
        return rows[0][0] if rows else None

    def head(self, run: int) -> int:
        """The latest SEQ, or 0."""
        ((at,),) = self.db.query("SELECT max(at) FROM journal WHERE at > ? AND at < ?", (run * SEQS, (run + 1) * SEQS))
        return at % SEQS if at else 0

    def family(self, run: RunRow) -> list[Point]:
        """The head of every run that shares this one's ledger, deleted ones included."""
        rows = self.db.query(f"SELECT number, {_HEAD} FROM runs WHERE family = ?", (run.family,))
        return [Point(number, at % SEQS) for number, at in rows if at]

    def rows(self, run: int, first: int, last: int) -> Iterator[list[tuple[int, int, bytes]]]:
        """Pages of (frame, crc, body), from the start of the frame that holds `first`."""
        base = run * SEQS
        frames = self.db.query("SELECT frame FROM journal WHERE at = ?", (base + first,))
        start = frames[0][0] if frames else first
        if type(start) is not int or not 0 < start <= first:  # a garbled row, which the reader will report
            start = first
        sql = "SELECT frame, crc, body FROM journal WHERE at BETWEEN ? AND ? ORDER BY at"
        for low in range(start, last + 1, _PAGE):
            yield self.db.query(sql, (base + low, base + min(low + _PAGE - 1, last)))

    def anchor(self, point: Point, *, branching: bool = False) -> tuple[int, Point | None]:
        """The nearest anchor at or before `point`, and its parent. `branching` passes over handovers."""
        only = "AND (parent_run IS NOT NULL OR seq = 1)" if branching else ""
        rows = self.db.query(
            f"SELECT seq, parent_run, parent_seq FROM anchors WHERE run = ? AND seq <= ? {only} "
            "ORDER BY seq DESC LIMIT 1",
            point,
        )
        seq, parent_run, parent_seq = rows[0] if rows else (1, None, None)
        return seq, _parent(parent_run, parent_seq)

    def anchors(self, run: int) -> dict[int, Point | None]:
        """By SEQ, each anchor of the run, with its parent if it has one."""
        rows = self.db.query("SELECT seq, parent_run, parent_seq FROM anchors WHERE run = ? ORDER BY seq", (run,))
        return {seq: _parent(parent_run, parent_seq) for seq, parent_run, parent_seq in rows}

    def parents(self, run: int) -> dict[int, Point]:
        """By SEQ, where the run's start, if it is a fork, and each of its rewinds go on from."""
        return {seq: parent for seq, parent in self.anchors(run).items() if parent}

    def add_anchors(self, run: int, anchors: Mapping[int, Point | None]) -> None:
        """Inside a transaction: anchors, as `anchors` returns them."""
        rows = [(run, seq, *(parent or (None, None))) for seq, parent in anchors.items()]
        self.db.execute_many("INSERT INTO anchors VALUES (?, ?, ?, ?)", rows)

    def forks_of(self, run: int) -> dict[int, list[str]]:
        """By SEQ, the ids of the living runs that were forked from there, the oldest first."""
        rows = self.db.query(
            "SELECT parent_seq, id FROM runs JOIN anchors ON run = number AND seq = 1 "
            "WHERE family = (SELECT family FROM runs WHERE number = ?) AND parent_run = ? AND id IS NOT NULL "
            "ORDER BY number",
            (run, run),
        )
        forks: dict[int, list[str]] = {}
        for seq, id in rows:
            forks.setdefault(seq, []).append(id)
        return forks

    def frame_starts(self, run: int, last: int) -> set[int]:
        """The SEQs, up to `last`, of the rows that say that they start a frame."""
        base = run * SEQS
        sql = "SELECT at FROM journal WHERE at > ? AND at <= ? AND frame = at - ?"
        return {at % SEQS for (at,) in self.db.query(sql, (base, base + last, base))}

    def marks(self, run: int) -> list[tuple[str, int]]:
        """Each mark of the run, as its name and SEQ, the oldest first."""
        return self.db.query("SELECT name, seq FROM marks WHERE run = ? ORDER BY seq, name", (run,))

    def add_marks(self, run: int, marks: Iterable[tuple[str, int]]) -> None:
        """Inside a transaction: marks, as `marks` returns them."""
        self.db.execute_many("INSERT INTO marks VALUES (?, ?, ?)", [(run, name, seq) for name, seq in marks])

    def family_marks(self, run: RunRow) -> list[tuple[str, Point]]:
        """Each mark of any run of the family, with its checkpoint."""
        sql = "SELECT name, run, seq FROM runs JOIN marks ON run = number WHERE family = ?"
        return [(name, Point(number, seq)) for name, number, seq in self.db.query(sql, (run.family,))]

    def mark(self, point: Point, name: str) -> None:
        """Let `marked` find the checkpoint by `name`."""
        self.db.execute("INSERT INTO marks VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (point.run, name, point.seq))

    def marked(self, run: RunRow, name: str) -> list[Point]:
        """The family's checkpoints with this mark, each run's latest first."""
        sql = "SELECT run, seq FROM runs JOIN marks ON run = number WHERE family = ? AND name = ? ORDER BY seq DESC"
        return [Point(*row) for row in self.db.query(sql, (run.family, name))]

    def half_restored(self) -> list[str]:
        """The runs whose owner died, on this machine, in the middle of a restore."""
        rows = self.db.query(
            "SELECT id, holder FROM leases JOIN runs ON number = leases.run JOIN marks ON marks.run = number "
            f"WHERE holder IS NOT NULL AND id IS NOT NULL AND name = ? AND seq = {_HEAD} - number * {SEQS}",
            (RESTORING,),
        )
        return [id for id, holder in rows if self._leases.presence.is_dead(holder)]

    def is_private(self, folder: str) -> bool:
        """Whether the store made that workspace, so that nobody else works in it."""
        return self._workspaces is not None and Path(folder).is_relative_to(self._workspaces)

    def last_of_turn(self, run: int, first: int, last: int, turn: int) -> int | None:
        """The latest SEQ that belongs to the turn, from `first` to `last` of one span of a lineage."""
        while last - first > _PAGE:  # within a span, turns only go up
            middle = (first + last) // 2
            if self.db.query("SELECT 1 FROM journal WHERE at = ? AND turn > ?", (run * SEQS + middle, turn)):
                last = middle
            else:
                first = middle
        sql = "SELECT max(at) FROM journal WHERE at BETWEEN ? AND ? AND turn = ?"
        ((at,),) = self.db.query(sql, (run * SEQS + first, run * SEQS + last, turn))
        return at % SEQS if at else None

    def dropped(self, run: int, first: int, last: int) -> set[int]:
        """The SEQs from `first` to `last` that retention has given up."""
        sql = "SELECT at FROM journal WHERE at BETWEEN ? AND ? AND dropped = 1"
        return {at % SEQS for (at,) in self.db.query(sql, (run * SEQS + first, run * SEQS + last))}

    def all_runs(self) -> list[StoredRun]:
        """Every run that has a row, the oldest first."""
        rows = self.db.query(f"SELECT number, id, family, {_HEAD} FROM runs ORDER BY number")
        return [StoredRun(number, id, family, (at or 0) % SEQS) for number, id, family, at in rows]

    def list_runs(self, id: str | None = None, *, limit: int | None = None) -> list[ListedRun]:
        """Every run, the latest first; or only the one with that `id`, or only the `limit` latest."""
        heads = f"runs JOIN journal ON at = {_HEAD}"
        values: list[str | int] = []
        which = "id IS NOT NULL"
        if id is not None:
            which = "id = ?"
            values = [id]
        elif limit is not None:  # of the other runs, only the time is read
            which = f"number IN (SELECT number FROM {heads} WHERE {which} ORDER BY time DESC, number LIMIT ?)"
            values = [min(limit, SEQS)]
        rows = self.db.query(
            f"SELECT id, status, at, turn, time, title, {self._cost}, holder, expires, {self.children.parent_id} "
            f"FROM {heads} LEFT JOIN leases ON run = number WHERE {which} ORDER BY time DESC, number",
            values,
        )
        return [
            ListedRun(name, self._status(status, holder, expires), at % SEQS, turn, time, title, cost, parent)
            for name, status, at, turn, time, title, cost, holder, expires, parent in rows
        ]

    def _status(self, recorded: str, holder: str | None, expires: float) -> str:
        """The journal cannot record a kill, so the lease completes it."""
        if recorded in ("done", "waiting"):
            return recorded
        if self._leases.is_live(holder, expires):
            return "running"
        if recorded == "active":
            return "interrupted" if holder else "paused"
        return recorded
