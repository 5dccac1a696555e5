"""Which runs are children of which. A run with its descendants is a *tree*, and all of it is in one family."""

from __future__ import annotations

from msgspec import Struct

from waypost._storage.database import WITH_WAITS, Database

_COLUMNS = "children.run, id, parent, root, begun, ended, failed"
_PARENT_ID = "(SELECT up.id FROM children JOIN runs AS up ON up.number = parent WHERE children.run = runs.number)"


class Tie(Struct, frozen=True):
    """A child, and the call that it belongs to."""

    run: int
    id: str | None  # None once it is deleted
    parent: int
    root: int  # the ancestor that is nobody's child
    begun: int  # the parent's SEQ when the child was made
    ended: int | None  # the parent's SEQ that has the call's outcome
    failed: bool  # that outcome is a failure


class Children:
    """The `children` table."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._exists = db.migrations >= WITH_WAITS
        self.parent_id = _PARENT_ID if self._exists else "NULL"  # an expression, for a query of `runs`

    def _select(self, where: str, *values: int) -> list[Tie]:
        if not self._exists:
            return []
        sql = f"SELECT {_COLUMNS} FROM children JOIN runs ON number = children.run WHERE {where} ORDER BY number"
        return [
            Tie(run, id, parent, root, begun, ended, bool(failed))
            for run, id, parent, root, begun, ended, failed in self._db.query(sql, values)
        ]

    def add(self, run: int, parent: int, begun: int, ended: int | None = None, *, failed: bool = False) -> None:
        """Inside the transaction that makes the child's row."""
        row = (run, parent, self.root_of(parent), begun, ended, int(failed))
        self._db.execute("INSERT INTO children VALUES (?, ?, ?, ?, ?, ?)", row)

    def end(self, child: str, parent: int, seq: int, *, failed: bool) -> None:
        """Inside the transaction of the parent's checkpoint that has the call's outcome."""
        self._db.execute(
            "UPDATE children SET ended = ?, failed = ? "
            "WHERE parent = ? AND run = (SELECT number FROM runs WHERE id = ?)",
            (seq, int(failed), parent, child),
        )

    def tie_of(self, run: int) -> Tie | None:
        """None unless the run is a child."""
        return next(iter(self._select("children.run = ?", run)), None)

    def root_of(self, run: int) -> int:
        """The run itself, unless it is a child."""
        tie = self.tie_of(run)
        return tie.root if tie else run

    def in_family(self, family: int) -> list[Tie]:
        """A parent comes before its children."""
        return self._select("family = ?", family)

    def descendants(self, run: int) -> list[Tie]:
        """Of every branch, deleted ones too. A parent comes before its children."""
        parents = {run}
        found = []
        for tie in self._select("root = ?", self.root_of(run)):
            if tie.parent in parents:
                parents.add(tie.run)
                found.append(tie)
        return found

    def remove(self, run: int) -> None:
        """For a run whose every row is going."""
        if self._exists:
            self._db.execute("DELETE FROM children WHERE run = ?", (run,))
