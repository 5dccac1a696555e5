"""Named things that keep blobs alive outside any journal, such as baselines."""

from __future__ import annotations

from msgspec import Struct

from waypost._storage.blobs import HASH_BYTES, Batch
from waypost._storage.database import Database

_REF_BYTES = HASH_BYTES + 1


class Root(Struct, frozen=True):
    """A name, the content that it keeps alive, and a body that is its owner's to read."""

    name: str  # KIND:NAME
    time: float
    trees: list[bytes]  # refs of folder listings
    blobs: list[bytes]  # refs of other content
    body: bytes


class Roots:
    """The roots of one store."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, root: Root, batch: Batch) -> None:
        """Commit a root with its blobs; one that exists takes only the new time. Raises `Swept` as a commit does."""

        def commit() -> None:
            batch.publish()
            self._db.execute(
                "INSERT INTO roots VALUES (?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET time = excluded.time",
                (root.name, root.time, b"".join(root.trees), b"".join(root.blobs), root.body),
            )

        batch.flush()
        self._db.transaction(commit, scope=())
        batch.clear()

    def list_roots(self, prefix: str = "") -> list[Root]:
        """The roots whose names start with `prefix`, the latest first."""
        sql = "SELECT name, time, trees, blobs, body FROM roots WHERE substr(name, 1, length(?)) = ? ORDER BY time DESC"
        rows = self._db.query(sql, (prefix, prefix))
        return [Root(name, time, _refs(trees), _refs(blobs), bytes(body)) for name, time, trees, blobs, body in rows]

    def delete(self, name: str) -> None:
        """Remove a root, so that `gc` may take its blobs."""
        self._db.execute("DELETE FROM roots WHERE name = ?", (name,))


def _refs(joined: bytes) -> list[bytes]:
    return [bytes(joined[start : start + _REF_BYTES]) for start in range(0, len(joined), _REF_BYTES)]
