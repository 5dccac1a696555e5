"""A shared store's packs. Each has a row, which holds its bytes unless the bucket does.

No machine can prove that another's writer is dead. So the row settles the race: a pack goes from `new` to
`indexed` in its writer's commit, or to `abandoned` at the word of `gc`, and never to both.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from waypost._base import faults
from waypost._base.errors import WaypostError
from waypost._storage.leases import Presence
from waypost._storage.shared.cache import PackCache
from waypost._storage.shared.postgres import NOW, PostgreSQL

if TYPE_CHECKING:
    from waypost._storage.shared.bucket import Bucket

ABANDONED_SECONDS = 86400


class SharedPacks:
    """`Packs`, in PostgreSQL or in the `bucket`, whose packs are also kept in the folder `cache`."""

    def __init__(self, db: PostgreSQL, bucket: str | None, identity: str, cache: Path, presence: Presence) -> None:
        self._db = db
        self._identity = identity
        self._presence = presence
        self._bucket_url = bucket
        self._bucket: Bucket | None = None
        self._cache = PackCache(cache)

    def _open_bucket(self) -> Bucket | None:
        """Another process may have given the store its bucket since this one opened it."""
        if self._bucket is None:
            self._bucket_url = self._bucket_url or self._db.query("SELECT bucket FROM waypost")[0][0]
            if self._bucket_url:
                from waypost._storage.shared.bucket import Bucket

                self._bucket = Bucket(self._bucket_url, self._identity, self._db.address.patience)
        return self._bucket

    def put(self, name: str, parts: Iterable[bytes]) -> None:
        data = b"".join(parts)
        bucket = self._open_bucket() if self._bucket_url else None
        # Through `query`, which may send it twice, so as not to hold up the leases' connections with large values.
        sql = "WITH made AS (INSERT INTO packs (name, data) VALUES (?, ?) ON CONFLICT DO NOTHING) SELECT 1"
        self._db.query(sql, (name, None if bucket else data))
        if bucket:
            bucket.put(name, data)
            self._cache.put(name, data)
        faults.reach("pack.written")

    def get(self, name: str, start: int, length: int) -> bytes | None:
        cached = self._cache.get(name, start, length)
        if cached is not None:
            return cached
        sql = "SELECT substr(data, ?::INTEGER, ?::INTEGER) FROM packs WHERE name = ?"
        rows = self._db.query(sql, (start + 1, length, name))
        if not rows:
            return None
        if rows[0][0] is not None:
            return bytes(rows[0][0])
        bucket = self._open_bucket()
        data = bucket.get(name) if bucket else None
        if data is None:
            return None
        self._cache.put(name, data)  # its neighbours are usually wanted next
        return data[start : start + length]

    def delete(self, name: str) -> None:
        """The row goes first: an object without one is found again by `sizes`."""

        def remove_row() -> bool:
            self._db.query("SELECT 1 FROM packs WHERE name = ? FOR UPDATE", (name,))
            if self._db.query("SELECT 1 FROM blobs WHERE pack = ? LIMIT 1", (name,)):
                return False
            self._db.execute("DELETE FROM packs WHERE name = ?", (name,))
            return True

        if self._db.transaction(remove_row, scope=()):
            self._cache.forget(name)
            if bucket := self._open_bucket():
                bucket.delete(name)

    def sizes(self) -> dict[str, int]:
        sql = "SELECT name, coalesce(length(data), 0) FROM packs WHERE data IS NOT NULL OR state <> 'indexed'"
        found = dict(self._db.query(sql))
        bucket = self._open_bucket()
        return found | (bucket.sizes() if bucket else {})

    def publish(self, names: Collection[str]) -> None:
        sql = (
            "UPDATE packs SET state = 'indexed', indexed_by = pg_current_xact_id() "
            "WHERE name = ANY(?) AND state <> 'abandoned'"
        )
        if names and self._db.execute(sql, (sorted(names),)) != len(names):
            raise WaypostError(
                "Files that waited over a day for their checkpoint have been removed by `waypost gc`. Resume the run."
            )

    def in_making(self, names: Iterable[str]) -> set[str]:
        new = "SELECT name FROM packs WHERE state = 'new'"
        dead = [name for (name,) in self._db.query(new) if self._presence.is_dead(name.partition("-")[0])]
        self._db.execute(
            f"UPDATE packs SET state = 'abandoned' WHERE state = 'new' AND (made < {NOW} - ? OR name = ANY(?))",
            (ABANDONED_SECONDS, dead),
        )
        return {name for (name,) in self._db.query(new)}.intersection(names)

    def forget(self, name: str | None = None) -> bool:
        return self._cache.forget(name)
