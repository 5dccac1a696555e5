"""Submitted runs, and when a worker should next look at each.

A time here is only a hint. Whether a run is due is decided from its journal and its inbox.
Whatever may change those *stirs* the run's row in its own transaction, and a worker decides with the row locked.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import astuple

from waypost._storage.database import WITH_WAITS, Database

_PAGE = 64
_COLUMNS = "run, due, wanted, tries, reached, problem, told, holder, expires"


class Entry(Struct, frozen=True):
    """A submitted run's row."""

    run: int
    due: float | None  # None while nothing but a stir can make it due
    wanted: int  # how many submissions no handler has yet been called for
    tries: int  # calls of the handler since the run last made progress,
    reached: str  # which was to here
    problem: str  # why the last try left it due
    told: str  # stands for the holds that `on_hold` has been called for
    holder: str | None  # the worker that has claimed it
    expires: float


class Schedule:
    """The `schedule` table."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._exists = db.migrations >= WITH_WAITS

    def add(self, run: int, queue: str, *, is_wanted: bool = True) -> None:
        """Give the run to `queue`, with a clean count of tries. If it `is_wanted`, even a paused run is handled."""
        self._db.execute(
            "INSERT INTO schedule (run, queue, due, wanted) VALUES (?, ?, ?, ?) ON CONFLICT (run) DO UPDATE "
            "SET queue = excluded.queue, due = excluded.due, wanted = schedule.wanted + excluded.wanted, tries = 0, "
            "stirs = schedule.stirs + 1",
            (run, queue, self._db.now(), int(is_wanted)),
        )

    def stir(self, run: int) -> None:
        """Inside a transaction: have a worker look at the run, or at the one that it descends from.

        A run that is backing off keeps its time.
        """
        if not self._exists:
            return
        now = self._db.now()
        self._db.execute(
            "UPDATE schedule SET due = CASE WHEN due IS NOT NULL AND (tries > 0 OR due <= ?) THEN due ELSE ? END, "
            "stirs = stirs + 1 "
            "WHERE run = coalesce((SELECT root FROM children WHERE children.run = ?), ?)",
            (now, now, run, run),
        )

    def queue_of(self, run: int) -> str | None:
        """None unless the run has been submitted."""
        rows = self._db.query("SELECT queue FROM schedule WHERE run = ?", (run,)) if self._exists else []
        return rows[0][0] if rows else None

    def due(self, queue: str) -> Iterator[Entry]:
        """Those whose time has come, the longest due first."""
        now = self._db.now()
        after = (-1.0, 0)
        while True:
            rows = self._db.query(
                f"SELECT {_COLUMNS} FROM schedule WHERE queue = ? AND due <= ? AND (due, run) > (?, ?) "
                f"ORDER BY due, run LIMIT {_PAGE}",
                (queue, now, *after),
            )
            yield from (Entry(*row) for row in rows)
            if len(rows) < _PAGE:
                return
            after = (rows[-1][1], rows[-1][0])

    def stirred(self, queue: str) -> list[tuple[int, int]]:
        """For Temporal: the runs whose workflows have yet to hear of a stir, each with its count of stirs."""
        sql = "SELECT run, stirs FROM schedule WHERE queue = ? AND stirs > passed_on ORDER BY run LIMIT 500"
        return [(run, stirs) for run, stirs in self._db.query(sql, (queue,))]

    def note_passed_on(self, run: int, stirs: int) -> None:
        """The run's workflow has heard of that many stirs."""
        sql = "UPDATE schedule SET passed_on = ? WHERE run = ? AND passed_on < ?"
        self._db.execute(sql, (stirs, run, stirs), repeatable=True)

    def entry(self, run: int) -> Entry | None:
        """The run's row, as it is at this moment."""
        return self._select(run, "")

    def _select(self, run: int, locking: str) -> Entry | None:
        rows = self._db.query(f"SELECT {_COLUMNS} FROM schedule WHERE run = ?{locking}", (run,))
        return Entry(*rows[0]) if rows else None

    def is_backing_off(self, queue: str) -> bool:
        """Whether a run of the queue is to be tried again shortly."""
        sql = "SELECT 1 FROM schedule WHERE queue = ? AND due > ? AND tries > 0 LIMIT 1"
        return bool(self._db.query(sql, (queue, self._db.now())))

    def lock(self, run: int) -> Entry | None:
        """Inside a transaction: the run's row, which nobody can stir until that ends."""
        return self._select(run, self._db.for_update)

    def update(self, entry: Entry) -> None:
        """Inside the transaction that has locked its row."""
        self._db.execute(
            "UPDATE schedule SET due = ?, wanted = ?, tries = ?, reached = ?, problem = ?, told = ?, holder = ?, "
            "expires = ? WHERE run = ?",
            (*astuple(entry)[1:], entry.run),
        )

    def remove(self, run: int) -> None:
        """The run is no longer any worker's."""
        if self._exists:
            self._db.execute("DELETE FROM schedule WHERE run = ?", (run,))
