"""Whether a store is there, for callers that must not make one by looking."""

from __future__ import annotations

import os

from waypost._storage import address_of


def store_exists(location: str | os.PathLike[str] | None) -> bool:
    """`location` is as `Store` takes it."""
    address = address_of(location)
    if "://" not in address:
        database = os.path.join(address, "waypost.db")
        return os.path.isfile(database) and os.path.getsize(database) > 0
    from waypost._storage.shared.address import parse_address
    from waypost._storage.shared.postgres import PostgreSQL

    shared = parse_address(address)
    db = PostgreSQL(shared, lease_seconds=0)
    try:
        return bool(
            db.query("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'waypost'", (shared.schema,))
        )
    finally:
        db.close()
