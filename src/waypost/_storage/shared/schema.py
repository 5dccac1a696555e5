"""Making a shared store's tables, and bringing those that are there up to date."""

from __future__ import annotations

import os
import re

from waypost._base.errors import UsageError
from waypost._storage import database
from waypost._storage.catalog import SEQS
from waypost._storage.database import FIRST_FORMAT, SCHEMA, WITH_COST, check_format
from waypost._storage.shared.address import Address
from waypost._storage.shared.postgres import NOW, PostgreSQL

STORED, FENCED, KIN_MOVED, SEQ_TAKEN = range(4)  # what `commit_row` returns

_SPELLINGS = {
    "INTEGER PRIMARY KEY AUTOINCREMENT": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    "TEXT": 'TEXT COLLATE "C"',
    "BLOB": "BYTEA",
    "WITHOUT ROWID": "",
}

# Bodies and packs are compressed already, and a range of an uncompressed value is read without the rest.
# Leases and receipts leave room in their pages, so that renewing one touches no index.
# A lease's row is deleted with its run, and so is the mail.
_SHARED_ONLY = f"""
ALTER TABLE journal ALTER body SET STORAGE EXTERNAL;
ALTER TABLE leases SET (fillfactor = 50);
CREATE INDEX blobs_by_pack ON blobs (pack);
CREATE TABLE packs (
    name TEXT COLLATE "C" PRIMARY KEY, made DOUBLE PRECISION NOT NULL DEFAULT {NOW},
    state TEXT NOT NULL DEFAULT 'new', indexed_by XID8, data BYTEA);
CREATE INDEX packs_by_transaction ON packs (indexed_by) WHERE indexed_by IS NOT NULL;
ALTER TABLE packs ALTER data SET STORAGE EXTERNAL;
CREATE TABLE receipts (slot TEXT PRIMARY KEY, number BIGINT NOT NULL, time DOUBLE PRECISION NOT NULL)
    WITH (fillfactor = 50);
CREATE TABLE sleepers (
    run BIGINT PRIMARY KEY, queue TEXT NOT NULL, workflow TEXT NOT NULL, nap TEXT NOT NULL,
    due BIGINT NOT NULL DEFAULT 0);
CREATE INDEX sleepers_due ON sleepers (queue) WHERE due = 1;
CREATE TABLE mail (
    run BIGINT, number BIGINT GENERATED ALWAYS AS IDENTITY, body BYTEA NOT NULL, PRIMARY KEY (run, number));
CREATE FUNCTION stir() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $body$
BEGIN
    UPDATE sleepers SET due = 1 WHERE run = OLD.run AND due = 0;
    IF TG_OP = 'DELETE' THEN
        DELETE FROM mail WHERE run = OLD.run;
    END IF;
    RETURN NULL;
END $body$;
CREATE TRIGGER stir AFTER UPDATE OF holder OR DELETE ON leases FOR EACH ROW EXECUTE FUNCTION stir();
"""

# Each statement of a function sees what was committed before it, so these checks come after their locks.
# `fence` leaves at least half a lease: an effect that starts now is not taken over at once.
_FENCE = f"""
CREATE FUNCTION fence(_run BIGINT, _token BIGINT, _seconds DOUBLE PRECISION) RETURNS BOOLEAN
LANGUAGE plpgsql AS $body$
DECLARE _left DOUBLE PRECISION;
BEGIN
    SELECT expires - {NOW} INTO _left FROM leases WHERE run = _run AND token = _token FOR UPDATE;
    IF _left < _seconds / 2 THEN
        UPDATE leases SET expires = {NOW} + _seconds WHERE run = _run;
    END IF;
    RETURN _left IS NOT NULL;
END $body$;
"""


def _commit_row(*, with_cost: bool) -> str:
    """A store has both functions: releases from before the `cost` column call the one without it.

    It does not pass the gate. By itself it adds one row and checks no blob, so `gc` comes to the same result
    whether that row arrives during its sweep or just after it. A commit with more is a transaction.
    """
    parameter = " _cost DOUBLE PRECISION," if with_cost else ""
    column = ", cost" if with_cost else ""
    value = ", _cost" if with_cost else ""
    return f"""
CREATE FUNCTION commit_row(
    _at BIGINT, _frame BIGINT, _crc BIGINT, _time DOUBLE PRECISION, _turn BIGINT, _status TEXT, _body BYTEA,
    {parameter} _token BIGINT, _seconds DOUBLE PRECISION, _family BIGINT, _kin BIGINT) RETURNS INTEGER
LANGUAGE plpgsql AS $body$
DECLARE _run BIGINT := _at / {SEQS};
BEGIN
    IF _kin >= 0 THEN
        PERFORM pg_advisory_xact_lock(LOCK_SPACE, _family::INTEGER);
    END IF;
    IF NOT fence(_run, _token, _seconds) THEN
        RETURN {FENCED};
    END IF;
    IF _kin >= 0 THEN
        IF _kin <> (
            SELECT coalesce(sum((
                SELECT max(at) FROM journal WHERE at > number * {SEQS} AND at < (number + 1) * {SEQS}) % {SEQS}), 0)
            FROM runs WHERE family = _family AND number <> _run
        ) THEN
            IF NOT EXISTS (SELECT FROM journal WHERE at = _at) THEN
                RETURN {KIN_MOVED};
            END IF;
        END IF;
    END IF;
    INSERT INTO journal (at, frame, crc, time, turn, status, body{column})
    VALUES (_at, _frame, _crc, _time, _turn, _status, _body{value}) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN {STORED};
    END IF;
    RETURN (SELECT CASE WHEN body = _body THEN {STORED} ELSE {SEQ_TAKEN} END FROM journal WHERE at = _at);
END $body$"""


def _respelled(sql: str) -> str:
    """SQLite's words, as PostgreSQL has them."""
    return re.sub(rf"\b({'|'.join(_SPELLINGS)})\b", lambda word: _SPELLINGS[word[0]], sql)


# Those of both engines, each followed by what only PostgreSQL needs for it.
MIGRATIONS = [_respelled(change) for change in database.MIGRATIONS]
MIGRATIONS[WITH_COST - 1] += f"; {_commit_row(with_cost=True)}"

_MAY_ALTER = """
SELECT pg_has_role(tableowner, 'USAGE') AND has_schema_privilege(schemaname, 'CREATE')
    AND current_setting('transaction_read_only') = 'off'
FROM pg_tables WHERE schemaname = ? AND tablename = 'journal'
"""


def prepare(db: PostgreSQL, address: Address) -> tuple[str, str | None]:
    """The store's identity and its bucket. Any number of processes may do this at once."""
    tables = {name for (name,) in db.query("SELECT tablename FROM pg_tables WHERE schemaname = ?", (address.schema,))}
    if "waypost" not in tables:
        if tables:
            raise UsageError(
                f"The schema {address.schema} of {address.location} has tables that are not waypost's. "
                "Name another with ?schema=NAME."
            )
        db.script(_creation(address.schema, db.lock_space))
    ((version, migrations, identity, bucket),) = db.query("SELECT format, migrations, identity, bucket FROM waypost")
    check_format(address.location, version)
    if not re.fullmatch(r"[0-9a-f]{16}", identity):
        raise UsageError(f"{address.location} is not a waypost store. Name another schema with ?schema=NAME.")
    db.migrations = _migrate(db, migrations)
    if address.bucket and bucket is None:
        from waypost._storage.shared.bucket import Bucket

        Bucket(address.bucket, identity, 0).check()  # it is kept for good, so a typing mistake must not be
        db.execute("UPDATE waypost SET bucket = ? WHERE bucket IS NULL", (address.bucket,))
        ((bucket,),) = db.query("SELECT bucket FROM waypost")
    if address.bucket not in (None, bucket):
        raise UsageError(f"The store {address.location} keeps its files in {bucket}. Take bucket= out of the URL.")
    return identity, bucket


def _migrate(db: PostgreSQL, done: int) -> int:
    """Return how many migrations the store has had. A user who may not alter its tables uses them as they are."""
    if done >= len(MIGRATIONS) or db.query(_MAY_ALTER, (db.address.schema,)) != [(True,)]:
        return done
    for number, change in enumerate(MIGRATIONS[done:], done + 1):
        db.script(f"""DO $migration$ BEGIN
            UPDATE waypost SET migrations = {number} WHERE migrations = {number - 1};
            IF FOUND THEN {change.replace("LOCK_SPACE", str(db.lock_space))}; END IF;
        END $migration$""")
    return len(MIGRATIONS)


def _creation(schema: str, lock_space: int) -> str:
    commit_row = _commit_row(with_cost=False).replace("LOCK_SPACE", str(lock_space))
    return f"""DO $creation$ BEGIN
        IF EXISTS (SELECT FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'waypost') THEN RETURN; END IF;
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN CREATE SCHEMA "{schema}"; END IF;
        {_respelled(SCHEMA)} {_SHARED_ONLY} {_FENCE} {commit_row};
        CREATE TABLE waypost (format BIGINT NOT NULL, migrations BIGINT NOT NULL, identity TEXT NOT NULL, bucket TEXT);
        INSERT INTO waypost VALUES ({FIRST_FORMAT}, 0, '{os.urandom(8).hex()}');
    END $creation$"""
