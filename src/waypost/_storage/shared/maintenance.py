"""The steps of upkeep that differ on PostgreSQL."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from waypost._storage.maintenance import HASHES_AND_PACKS, Maintenance, unused_among
from waypost._storage.shared.postgres import PostgreSQL


class SharedMaintenance(Maintenance):
    """Of a store on PostgreSQL."""

    _db: PostgreSQL

    def condemn(self, packs: Iterable[str]) -> None:
        """Nothing to do: each pack has a row of its own, which says whether its writer has finished."""

    def unused_blobs(self, used: Container[bytes]) -> Callable[[], dict[bytes, str]]:
        """The index is read now, beside the writers, so that they wait only while its newest rows are."""
        ((oldest_open,),) = self._db.query("SELECT pg_snapshot_xmin(pg_current_snapshot())::TEXT")
        early = list(unused_among(self._db.query(HASHES_AND_PACKS), used).items())
        newest = f"{HASHES_AND_PACKS} AND pack = ANY(ARRAY(SELECT name FROM packs WHERE indexed_by >= ?::TEXT::XID8))"
        return lambda: unused_among(early + self._db.query(newest, (oldest_open,)), used)

    def compact(self) -> None:
        """A plain vacuum is the most that can be done without stopping every writer."""
        self._db.vacuum()

    def database_bytes(self) -> int:
        ((size,),) = self._db.query(
            "SELECT sum(pg_total_relation_size(oid)) FROM pg_class "
            "WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r' AND relname <> 'packs'"
        )
        return int(size)

    def check_database(self) -> list[str]:
        """Nothing: the server's files are for its operator to check."""
        return []
