"""PostgreSQL behind the `Database` protocol.

Transactions read what is committed, and are kept apart by advisory locks. Every transaction passes one *gate*:
one without a scope has it to itself, and the rest share it and lock only the names of their scope. Any client
may freeze with its locks, so no wait for one is long: the waiter lets go of its own, and starts again.

A connection can drop after COMMIT has left and before its answer arrives. So each transaction first writes a
*receipt*, the next number of its slot in the pool. A second attempt waits on that row until the first one's
fate is settled, and if it then finds the number there, the work has been done.

That is why the pool is not psycopg_pool, which swaps a broken connection for an unrelated one. It also connects
on threads of its own, which do not survive a fork, and reports a wrong password as a timeout.

When the server has no room for another connection, the slots take turns with those that the pool has.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.abc import Buffer
from psycopg.pq import TransactionStatus
from psycopg.types.numeric import Int8BinaryDumper, NumericBinaryLoader

from waypost._base.errors import StoreDamaged, StoreUnreachable, WaypostError
from waypost._base.retry import backoff
from waypost._storage.shared.address import Address
from waypost._storage.shared.outage import Outage

T = TypeVar("T")
Cursor = psycopg.RawCursor[Any]

_CONNECTIONS = 8
_LEASE_CONNECTIONS = 2  # apart from the rest, so that a heartbeat never queues behind blocked commits
_CLOCK_SECONDS = 0.5  # how long one reading of the server's clock serves
_RECEIPT_SECONDS = 30 * 86400
_MOST_ATTEMPTS = 20  # of work that fails each time on a server that is up
_LOCK_SECONDS = 1.5  # longer than the server takes to notice a deadlock
_TURN_SECONDS = 1.0  # how long to wait for another slot's connection, before the server is asked again
_SPARE_SECONDS = 5.0  # a connection that has been spare for so long is left to other processes
# A refused connection has no SQLSTATE in libpq. The last two are PgBouncer's and Supavisor's.
_NO_ROOM = re.compile(r"too many (connections|clients)|connection slots|no more connections|max client", re.IGNORECASE)
_UNDONE = (errors.DeadlockDetected, errors.SerializationFailure, errors.QueryCanceled)
NOW = "date_part('epoch', clock_timestamp())"


class _Again(Exception):
    """The attempt is void: the connection dropped, or the server cancelled it, as it does to end a deadlock."""


class _Blocked(_Again):
    """It waited too long for a lock."""


class _WholeNumbers(NumericBinaryLoader):
    """`sum` of integers is an integer, as in SQLite."""

    def load(self, data: Buffer) -> Any:
        number = super().load(data)
        return int(number) if number == int(number) else float(number)


@lru_cache(1024)
def _numbered(sql: str) -> str:
    count = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(count)}" if found[0] == "?" else found[0], sql)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


class _Slot:
    """A place in the pool. It outlives its connections, and so does its receipt."""

    def __init__(self) -> None:
        self.id = os.urandom(12).hex()
        self.receipt = 0
        self.cursor: Cursor | None = None
        self.used = 0.0  # by the steady clock

    def take_connection_of(self, other: _Slot) -> None:
        self.cursor = other.cursor
        other.cursor = None

    def hang_up(self) -> None:
        cursor = self.cursor
        self.cursor = None
        if cursor:
            cursor.connection.close()


class _Thread(threading.local):
    cursor: Cursor | None = None  # while it is in a transaction


class PostgreSQL:
    """Connections are made on demand, so it can be closed at any time."""

    for_update = " FOR UPDATE"

    def __init__(self, address: Address, lease_seconds: float) -> None:
        self.address = address
        self.migrations = 0  # `schema.prepare` counts them
        self.lock_space = zlib.crc32(address.schema.encode()) >> 1  # advisory locks belong to the whole database
        # A frozen client loses its transaction, and the locks in it, about when it loses its leases.
        self._idle_ms = int(min(max(lease_seconds, 2), 86400) * 1000)
        self._idle_alone_ms = max(self._idle_ms, 60_000)  # upkeep thinks for longer between its statements
        self._outage = Outage(f"the store {address.location}", 0)
        self._clock = (0.0, 0.0, 0.0)
        self.empty_pool()
        _open.add(self)

    def empty_pool(self) -> None:
        """Start with no connections, without closing any: they may be a parent process's."""
        self._idle: list[_Slot] = []
        self._wanting: collections.deque[_Slot] = collections.deque()  # those that the server had no room for
        self._turns = threading.Condition()  # guards both
        self._thread = _Thread()
        self._room = threading.Semaphore(_CONNECTIONS)
        self._lease_room = threading.Semaphore(_LEASE_CONNECTIONS)

    def _connect(self) -> Cursor:
        connection = psycopg.connect(autocommit=True, prepare_threshold=1, **self.address.connection)
        try:
            for kind in (int, bool):
                connection.adapters.register_dumper(kind, Int8BinaryDumper)
            connection.adapters.register_loader("numeric", _WholeNumbers)
            connection.execute(
                f'SET search_path = "{self.address.schema}"; SET default_transaction_isolation = "read committed"; '
                f"SET idle_in_transaction_session_timeout = {self._idle_ms}; SET jit = off; "
                f"SET lock_timeout = {int(_LOCK_SECONDS * 1000)}; SET statement_timeout = 0; "
                "SELECT set_config('transaction_timeout', '0', false) "
                "WHERE current_setting('transaction_timeout', true) IS NOT NULL; "
                "SELECT set_config('synchronous_commit', 'on', false) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )
        except BaseException:
            connection.close()
            raise
        self._outage.patience = self.address.patience  # until now, a failure most likely meant a wrong URL
        return psycopg.RawCursor(connection)

    def _with_connection(
        self, room: threading.Semaphore, attempt: Callable[[_Slot, Cursor], T], *, alone: bool = False
    ) -> T:
        """Make the attempt until it is not cut short. One that wants the gate `alone` lets those behind it pass."""
        with room:
            with self._turns:
                slot = self._idle.pop() if self._idle else _Slot()
            failures = 0
            blocked = False
            try:
                while failures < _MOST_ATTEMPTS:
                    cursor = slot.cursor or self._reconnect(slot)
                    try:
                        if blocked:
                            self._end_frozen_clients(cursor)
                        return attempt(slot, cursor)
                    except _Again as again:
                        why = str(again)
                        blocked = isinstance(again, _Blocked)
                    finally:
                        _tidy(slot, cursor)
                    if not blocked:
                        failures += 1
                    self._pass_on(slot)
                    pause = backoff(failures, first=0.005, longest=0.1, jitter=True)
                    time.sleep(_LOCK_SECONDS if blocked and alone else pause)
                raise StoreUnreachable(f"The store {self.address.location} keeps failing: {why}. Check its server.")
            finally:
                self._put_back(slot)

    def _pass_on(self, slot: _Slot) -> None:
        """Give the slot's connection to the one that has wanted one for longest, if any does."""
        with self._turns:
            if slot.cursor and self._wanting:
                self._wanting.popleft().take_connection_of(slot)
                self._turns.notify_all()

    def _put_back(self, slot: _Slot) -> None:
        slot.used = time.monotonic()
        with self._turns:
            self._pass_on(slot)
            if slot.cursor:
                for spare in self._idle:
                    if slot.used - spare.used > _SPARE_SECONDS:
                        spare.hang_up()
            self._idle.insert(len(self._idle) if slot.cursor else 0, slot)  # the last is the next to be used

    def _await_turn(self, slot: _Slot) -> None:
        """Wait a little for another slot's connection. Receipts belong to slots, so any connection will do."""
        with self._turns:
            self._wanting.append(slot)
            try:
                for spare in self._idle:
                    self._pass_on(spare)
                self._turns.wait_for(lambda: slot.cursor, _TURN_SECONDS)
            finally:
                if slot in self._wanting:
                    self._wanting.remove(slot)

    def _end_frozen_clients(self, cursor: Cursor) -> None:
        """The server ends a transaction that is idle, but not one whose client froze while sending or receiving."""
        self._send(
            cursor,
            "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
            f"WHERE locktype = 'advisory' AND classid = {self.lock_space} AND objid = 0 AND granted "
            "AND datname = current_database() AND usename = current_user "
            "AND state = 'active' AND wait_event_type = 'Client' AND clock_timestamp() - query_start > "
            f"interval '1 ms' * CASE mode WHEN 'ShareLock' THEN {self._idle_ms} ELSE {self._idle_alone_ms} END",
            (),
        )

    def _reconnect(self, slot: _Slot) -> Cursor:
        if self._wanting:  # the server has just refused another
            self._await_turn(slot)
        while not slot.cursor:
            began = time.monotonic()
            try:
                slot.cursor = self._connect()
            except psycopg.Error as error:
                if _NO_ROOM.search(str(error)):
                    self._outage.patience = self.address.patience  # the URL is right
                    self._await_turn(slot)
                if not slot.cursor:
                    self._outage.wait(_first_line(error), began)
        self._outage.end()
        return slot.cursor

    def _send(self, cursor: Cursor, sql: str, values: Sequence[Any]) -> Cursor:
        try:
            return cursor.execute(_numbered(sql), values, binary=True)
        except psycopg.Error as error:
            raise self._explain(cursor, error) from None

    @contextlib.contextmanager
    def _explaining(self, cursor: Cursor) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self._explain(cursor, error) from None

    def _explain(self, cursor: Cursor, error: psycopg.Error) -> Exception:
        store = self.address.location
        why = _first_line(error)
        if isinstance(error, errors.ReadOnlySqlTransaction):  # after a failover, the name may lead to a new primary
            cursor.connection.close()
        if not cursor.connection.closed and cursor.connection.pgconn.pipeline_status:
            cursor.connection.close()  # the server ended it in the middle of a batch, and libpq has not yet noticed
        if cursor.connection.closed or isinstance(error, _UNDONE):
            return _Again(why)
        if isinstance(error, errors.LockNotAvailable):
            return _Blocked(why)
        if isinstance(error, errors.DiskFull):
            return WaypostError(f"The disk of the store {store} is full. Free some space, then resume.")
        if isinstance(error, errors.DataCorrupted | errors.IndexCorrupted):
            return StoreDamaged(f"The store {store} is damaged ({why}). Run `waypost verify`, or restore a backup.")
        if isinstance(error, errors.InsufficientPrivilege):
            return WaypostError(f"The store {store} refused: {why}. Grant that to the user, or connect as another.")
        return WaypostError(f"The store {store} failed ({why}). Check the server's log, then resume.")

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        if cursor := self._thread.cursor:
            return self._send(cursor, sql, values).fetchall()
        if not sql.lstrip().startswith(("SELECT", "WITH")):
            return self.transaction(lambda: self.query(sql, values), scope=())
        return self._with_connection(self._room, lambda _, cursor: self._send(cursor, sql, values).fetchall())

    def execute(self, sql: str, values: Sequence[Any] = (), *, repeatable: bool = False) -> int:
        if cursor := self._thread.cursor:
            return self._send(cursor, sql, values).rowcount
        if not repeatable:
            return self.transaction(lambda: self.execute(sql, values), scope=())
        return self._with_connection(self._lease_room, lambda _, cursor: self._send(cursor, sql, values).rowcount)

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        listed = list(rows)
        if not listed:
            return
        cursor = self._thread.cursor
        if cursor is None:
            self.transaction(lambda: self.execute_many(sql, listed), scope=())
            return
        with self._explaining(cursor):
            cursor.executemany(_numbered(sql), listed)

    def transaction(self, work: Callable[[], T], *, scope: Sequence[str] | None = None) -> T:
        if self._thread.cursor:
            return work()
        tried: list[T] = []  # the results of attempts that got as far as COMMIT
        receipt = 0

        def attempt(slot: _Slot, cursor: Cursor) -> T:
            nonlocal receipt
            if not receipt:  # a second attempt asks after the first one's
                receipt = slot.receipt + 1
            slot.receipt = receipt
            with self._explaining(cursor):
                cursor.execute(
                    f"BEGIN; {self._locks(scope)}; INSERT INTO receipts VALUES ('{slot.id}', {receipt}, {NOW}) "
                    "ON CONFLICT (slot) DO UPDATE SET number = excluded.number, time = excluded.time "
                    "WHERE receipts.number < excluded.number",
                    prepare=False,
                )
                if not cursor.set_result(-1).rowcount:
                    return tried[-1]
            self._thread.cursor = cursor
            try:
                result = work()
            finally:
                self._thread.cursor = None
            if cursor.connection.info.transaction_status == TransactionStatus.INERROR:
                raise WaypostError(f"A change to the store {self.address.location} failed. Check the server's log.")
            tried.append(result)
            with self._explaining(cursor):
                cursor.execute("COMMIT", prepare=False)
            return result

        return self._with_connection(self._room, attempt, alone=scope is None)

    def _locks(self, scope: Sequence[str] | None) -> str:
        """The gate is lock 0. Names are below it, and families, which `commit_row` locks, above."""
        if scope is None:
            patient = f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_alone_ms}"
            return f"{patient}; SELECT pg_advisory_xact_lock({self.lock_space}, 0)"
        keys = sorted({-1 - (zlib.crc32(name.encode(errors="replace")) >> 2) for name in scope})
        named = "".join(f"; SELECT pg_advisory_xact_lock({self.lock_space}, {key})" for key in keys)
        return f"SELECT pg_advisory_xact_lock_shared({self.lock_space}, 0){named}"

    def script(self, sql: str) -> None:
        """Run repeatable statements as one transaction, in one message, while no other transaction runs."""

        def attempt(_: _Slot, cursor: Cursor) -> None:
            with self._explaining(cursor):
                cursor.execute(f"{self._locks(None)}; {sql}", prepare=False)

        self._with_connection(self._room, attempt, alone=True)

    def vacuum(self) -> None:
        """Free the space of deleted rows for new ones. Writers carry on meanwhile."""

        def attempt(_: _Slot, cursor: Cursor) -> None:
            with self._explaining(cursor):
                cursor.execute("VACUUM (SKIP_LOCKED) journal, marks, runs, blobs, packs, roots", prepare=False)

        self._with_connection(self._room, attempt)

    def format(self) -> int:
        return int(self.query("SELECT format FROM waypost")[0][0])

    def raise_format(self, number: int) -> None:
        self.execute("UPDATE waypost SET format = ? WHERE format < ?", (number, number))

    def now(self) -> float:
        """The server's clock. It may lag by a round trip, which never makes a lease look older than it is."""
        server, steady, wall = self._clock
        passed = time.monotonic() - steady
        if passed < _CLOCK_SECONDS and abs(time.time() - wall) < _CLOCK_SECONDS:  # a suspend stops the steady clock
            return server + passed

        def read(_: object, cursor: Cursor) -> float:
            return float(self._send(cursor, f"SELECT {NOW}", ()).fetchall()[0][0])

        cursor = self._thread.cursor
        server = read(None, cursor) if cursor else self._with_connection(self._lease_room, read)
        self._clock = (server, time.monotonic(), time.time())
        return server

    def close(self) -> None:
        with self._turns:
            slots = self._idle
            self._idle = []
        used = [slot.id for slot in slots if slot.receipt]
        cursor = next((slot.cursor for slot in slots if slot.cursor), None)
        if used and cursor:
            with contextlib.suppress(psycopg.Error):
                sql = f"DELETE FROM receipts WHERE slot = ANY($1) OR time < {NOW} - {_RECEIPT_SECONDS}"
                cursor.execute(sql, (used,))
        for slot in slots:
            slot.hang_up()


def _tidy(slot: _Slot, cursor: Cursor) -> None:
    """Leave the connection idle, or gone."""
    link = cursor.connection.pgconn
    if link.transaction_status == TransactionStatus.IDLE:
        return
    try:
        if link.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            with contextlib.suppress(psycopg.Error):
                cursor.execute("ROLLBACK", prepare=False)
    finally:
        if link.transaction_status != TransactionStatus.IDLE:
            slot.hang_up()


_open: weakref.WeakSet[PostgreSQL] = weakref.WeakSet()


def _part_from_parent() -> None:
    """A forked child makes its own connections. psycopg does not close those of another process."""
    for database in _open:
        database.empty_pool()


os.register_at_fork(after_in_child=_part_from_parent)
