"""Items on their way into a run's journal, which only the run's owner may write."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from waypost._storage.database import WITH_WAITS, Database, placeholders

ItemKind = Literal["message", "signal", "cancel", "decision", "handover"]
LOOK_AGAIN_SECONDS = 0.01  # only a loop with no real model is quicker, and it is spared a query at every step


class Item(Struct, frozen=True):
    """One that waits. Numbers give the order in which they were posted."""

    number: int
    kind: ItemKind
    body: bytes
    mark: str


class Listener:
    """How a run's owner hears of its inbox without asking the database at every step."""

    def __init__(self, on_cancel: Callable[[], object]) -> None:
        self.next_look = math.inf  # by the steady clock
        self.on_cancel = on_cancel  # may be called from any thread


# By the store's location and the run's number. A post from this process is heard at once.
_listeners: weakref.WeakValueDictionary[tuple[str, int], Listener] = weakref.WeakValueDictionary()


class Inbox:
    """The `mail` table. A cancel stays in it for as long as it stands; any other item leaves once it is journalled."""

    def __init__(self, db: Database, location: str, *, is_shared: bool) -> None:
        self._db = db
        self._location = location
        self._has_kinds = db.migrations >= WITH_WAITS
        self._exists = self._has_kinds or is_shared  # format 1 has the table on PostgreSQL, for messages alone
        self._kind = "kind" if self._has_kinds else "'message'"
        mark = "mark" if self._has_kinds else "''"
        self._select_items = f"SELECT number, {self._kind}, body, {mark} FROM mail WHERE run = ?"

    def post(self, run: int, kind: ItemKind, body: bytes, mark: str = "") -> None:
        """Inside a transaction. `has_mark` finds the item by `mark`."""
        if self._has_kinds:
            self._db.execute("INSERT INTO mail (run, body, kind, mark) VALUES (?, ?, ?, ?)", (run, body, kind, mark))
        else:
            self._db.execute("INSERT INTO mail (run, body) VALUES (?, ?)", (run, body))

    def announce(self, run: int, kind: ItemKind) -> None:
        """After a post has committed: tell the run's owner, if it is in this process."""
        listener = _listeners.get((self._location, run))
        if listener:
            listener.next_look = 0.0
            if kind == "cancel":
                listener.on_cancel()

    def listen(self, run: int, listener: Listener) -> None:
        """For as long as the listener lives, or until another takes its place."""
        listener.next_look = 0.0
        _listeners[self._location, run] = listener

    def announce_cancels(self, runs: Sequence[int]) -> None:
        """For the heartbeat, so that a run in a long call hears of a cancel from another process."""
        listeners = {run: _listeners.get((self._location, run)) for run in runs}
        if not self._has_kinds or not any(listeners.values()):
            return
        sql = f"SELECT run FROM mail WHERE kind = 'cancel' AND run IN ({placeholders(runs)})"
        for (run,) in self._db.query(sql, runs):
            if listener := listeners[run]:
                listener.on_cancel()

    def has_mark(self, run: int, mark: str) -> bool:
        """Whether an item that was posted with this mark still waits."""
        return self._has_kinds and bool(self._db.query("SELECT 1 FROM mail WHERE run = ? AND mark = ?", (run, mark)))

    def having_items(self, runs: Sequence[int]) -> set[int]:
        """Those of the runs for which something waits."""
        sql = f"SELECT DISTINCT run FROM mail WHERE run IN ({placeholders(runs)})"
        return {run for (run,) in self._db.query(sql, runs)} if self._exists else set()

    def kinds(self, run: int) -> list[ItemKind]:
        """The kind of each item that waits for the run."""
        if not self._exists:
            return []
        return [kind for (kind,) in self._db.query(f"SELECT {self._kind} FROM mail WHERE run = ?", (run,))]

    def waiting(self, run: int) -> list[Item]:
        """The run's items, the oldest first."""
        rows = self._db.query(self._select_items, (run,)) if self._exists else []
        if not rows:
            return []
        # Sorted here: SQLite would set up its sorter at every look, though nearly all find nothing.
        return [Item(number, kind, bytes(body), mark) for number, kind, body, mark in sorted(rows)]

    def remove(self, run: int, item: Item) -> None:
        """Forget an item, in the transaction that puts it into the journal."""
        self._db.execute("DELETE FROM mail WHERE run = ? AND number = ?", (run, item.number))

    def lift_cancel(self, run: int) -> None:
        """Take back the run's cancel, if it has one."""
        if "cancel" in self.kinds(run):
            self._db.execute("DELETE FROM mail WHERE run = ? AND kind = 'cancel'", (run,))

    def clear(self, run: int) -> None:
        """Forget every item of a run that is being deleted."""
        if self._exists:
            self._db.execute("DELETE FROM mail WHERE run = ?", (run,))
