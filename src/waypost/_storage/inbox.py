"""Messages on their way into a run's journal, which only the run's owner may write. Shared stores only."""

from __future__ import annotations

from typing import NamedTuple

from waypost._storage import Storage


class Letter(NamedTuple):
    """A message that waits. Numbers give the order in which they were posted."""

    number: int
    body: bytes


class Inbox:
    """The `mail` table."""

    def __init__(self, storage: Storage) -> None:
        self._db = storage.db

    def post(self, run: int, body: bytes) -> None:
        """Leave a message for the run, unless it has been deleted."""
        sql = "INSERT INTO mail (run, body) SELECT number, ? FROM runs WHERE number = ? AND id IS NOT NULL"
        self._db.execute(sql, (body, run))

    def has_mail(self, run: int) -> bool:
        """Whether any message waits for the run."""
        return bool(self._db.query("SELECT 1 FROM mail WHERE run = ? LIMIT 1", (run,)))

    def waiting(self, run: int) -> list[Letter]:
        """The run's messages, the oldest first."""
        rows = self._db.query("SELECT number, body FROM mail WHERE run = ? ORDER BY number", (run,))
        return [Letter(number, bytes(body)) for number, body in rows]

    def remove(self, run: int, delivered: Letter) -> None:
        """Forget a message that is now in the run's journal."""
        self._db.execute("DELETE FROM mail WHERE run = ? AND number = ?", (run, delivered.number))
