"""SQLite in WAL mode with full syncing."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import apsw

from waypost._base import faults
from waypost._base.errors import StoreDamaged, StoreFailed, UsageError, WaypostError, warn
from waypost._base.retry import wait_while_busy
from waypost._storage.blocker import describe_writer
from waypost._storage.database import FIRST_FORMAT, MIGRATIONS, SCHEMA, check_format
from waypost._storage.folder import DiskFull, disk_error, is_pack_name, sync_new_store

T = TypeVar("T")

_APPLICATION_ID = 0x57505354  # "WPST"
_BUSY_SECONDS = 600
_SILENT_SECONDS = 5
_REMINDER_SECONDS = 60


class SQLite:
    """One connection, which threads take in turn. It is opened on demand, so it can be closed at any time."""

    for_update = ""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.migrations = 0
        self._lock = threading.RLock()
        self._connection: apsw.Connection | None = None
        self._idle_cursors: list[apsw.Cursor] = []  # making one costs as much as a short statement
        with _registry_lock:
            _open.add(self)
        self.query("SELECT 1")

    def _connect(self) -> apsw.Connection:
        try:
            # Made here for its mode, which the WAL inherits; and only when absent, since closing any
            # descriptor of the file would drop the locks of this process's other connections.
            with _creation_lock:
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            pass
        except OSError as error:
            raise disk_error(error, self.path.parent) from None
        connection = apsw.Connection(str(self.path))
        try:
            connection.set_busy_handler(_Waiter(self.path))
            # Or SQLite plans some statements for their values, and so compiles them again at each use.
            connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
            # A short log wraps round sooner, and a sync that overwrites is cheaper than one that grows the file.
            connection.execute(
                "PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; "
                "PRAGMA wal_autocheckpoint=400; PRAGMA journal_size_limit=8000000"
            ).fetchall()
            self._check_format(connection)
            self.migrations = _migrate(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _check_format(self, connection: apsw.Connection) -> None:
        def identity() -> tuple[int, int, int]:
            sql = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
            return connection.execute(sql).get  # type: ignore[no-any-return]

        has_packs = self._has_packs()  # first: a store that is being made gets its tables before any pack
        if identity() == (0, 0, 0):
            if has_packs:
                raise StoreDamaged(
                    f"{self.path} is missing or empty, yet the store has files. Restore a backup, or choose another."
                )
            sync_new_store(self.path.parent)  # by whoever makes the tables: the one who made the file may have died
            _switch_to_wal(connection)
            connection.execute("BEGIN IMMEDIATE")
            if identity() == (0, 0, 0):
                connection.execute(SCHEMA)
                connection.execute(f"PRAGMA application_id={_APPLICATION_ID}; PRAGMA user_version={FIRST_FORMAT}")
                _apply_migrations(connection)
            connection.execute("COMMIT")
        application, version, _ = identity()
        if application != _APPLICATION_ID:
            raise UsageError(f"{self.path} is not a waypost store. Choose another folder.")
        check_format(self.path.parent, version)

    def _has_packs(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(self.path.parent / "packs") as packs:
            return any(is_pack_name(pack.name) for pack in packs)
        return False

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        with self._lock:
            try:
                connection = self._connection or self._connect()
                cursor = self._idle_cursors.pop() if self._idle_cursors else connection.cursor()
                rows = cursor.execute(sql, values).fetchall()
                self._idle_cursors.append(cursor)
                return rows
            except (apsw.Error, UnicodeDecodeError) as error:
                raise self._explain(error) from error

    def execute(self, sql: str, values: Sequence[Any] = (), repeatable: bool = False) -> int:
        with self._lock:
            try:
                connection = self._connection or self._connect()
                cursor = self._idle_cursors.pop() if self._idle_cursors else connection.cursor()
                for _ in cursor.execute(sql, values):  # an unfinished statement would keep its lock
                    pass
                self._idle_cursors.append(cursor)
                return connection.changes()
            except apsw.Error as error:
                raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._lock:
            try:
                (self._connection or self._connect()).executemany(sql, rows)
            except apsw.Error as error:
                raise self._explain(error) from error

    def transaction(self, work: Callable[[], T], *, scope: Sequence[str] | None = None) -> T:
        with self._lock:
            if self._connection and self._connection.in_transaction:
                return work()
            try:
                self.execute("BEGIN IMMEDIATE")
                result = work()
                self.execute("COMMIT")
                return result
            finally:
                if self._connection and self._connection.in_transaction:
                    self.execute("ROLLBACK")

    def format(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def raise_format(self, number: int) -> None:
        if self.format() < number:
            self.execute(f"PRAGMA user_version={number}")

    def now(self) -> float:
        return time.time()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                connection = self._connection
                self._connection = None
                self._idle_cursors.clear()
                connection.close()

    def close_and_hold(self) -> None:
        """Close, and keep other threads from connecting again until `let_go`."""
        self._lock.acquire()
        self.close()

    def let_go(self) -> None:
        """End `close_and_hold`."""
        self._lock.release()

    def close_unless_busy(self) -> None:
        """Close, at exit: without an error, and without a long wait for another thread."""
        if self._lock.acquire(timeout=1):
            with contextlib.suppress(apsw.Error):
                self.close()
            self._lock.release()

    def _explain(self, error: Exception) -> WaypostError:
        store = self.path.parent
        if isinstance(error, apsw.FullError):
            return DiskFull(f"The disk of the store {store} is full. Free some space, then resume.")
        if isinstance(error, apsw.ReadOnlyError | apsw.CantOpenError | apsw.PermissionsError):
            return StoreFailed(f"Cannot write to the store {store} ({error}). Make it writable, or choose another.")
        if isinstance(error, apsw.CorruptError | apsw.NotADBError | UnicodeDecodeError):
            return StoreDamaged(f"{self.path} is damaged ({error}). Run `waypost verify`, or restore a backup.")
        if isinstance(error, apsw.BusyError):
            return StoreFailed(
                f"The store {store} has been locked for ten minutes. {describe_writer(self.path)} Then resume."
            )
        return StoreFailed(f"The store {store} failed ({error}). Check its disk and free space, then resume.")


def _migrations_done(connection: apsw.Connection) -> int:
    # By a query: `table_exists` answers from the connection's cache, which misses another process's migration.
    if not connection.execute("SELECT count(*) FROM sqlite_schema WHERE name = 'migrations'").get:
        return 0
    return int(connection.execute("SELECT count(*) FROM migrations").get)


def _apply_migrations(connection: apsw.Connection) -> None:
    """Inside a write transaction, so the count is sure. `user_version` cannot keep it: that is the format."""
    done = _migrations_done(connection)
    connection.execute("CREATE TABLE IF NOT EXISTS migrations (number INTEGER PRIMARY KEY)")
    for number, change in enumerate(MIGRATIONS[done:], done + 1):
        connection.execute(change)
        connection.execute("INSERT INTO migrations VALUES (?)", (number,))


def _migrate(connection: apsw.Connection) -> int:
    """Bring the tables up to date, all at once, and return how many migrations they have had."""
    done = _migrations_done(connection)
    if done >= len(MIGRATIONS):
        return done
    try:
        connection.execute("BEGIN IMMEDIATE")
        _apply_migrations(connection)
        faults.reach("migration.before")
        connection.execute("COMMIT")
    except (apsw.ReadOnlyError, apsw.FullError, apsw.IOError):
        # A store that cannot be written is used as it is. A later write reports the cause.
        if connection.in_transaction:
            connection.execute("ROLLBACK")
    return _migrations_done(connection)


class _Waiter:
    """SQLite's busy handler. A long wait names the process that it is for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._report_due = 0.0

    def __call__(self, attempts: int) -> bool:
        now = time.monotonic()
        if not attempts:
            self._report_due = now + _SILENT_SECONDS
        elif now >= self._report_due:
            self._report_due = now + _REMINDER_SECONDS
            warn(f"Waiting to write to the store {self._path.parent}. {describe_writer(self._path)}")
        # Short, uneven naps: SQLite's own back-off favours newcomers and can starve an old waiter.
        time.sleep(0.0002 + os.urandom(1)[0] / 255 * min(0.004, 0.0005 * (attempts + 1)))
        return attempts < _BUSY_SECONDS / 0.0022


def _switch_to_wal(connection: apsw.Connection) -> None:
    """SQLite skips the busy handler here, so processes that make one store together must retry."""

    def switch() -> None:
        connection.execute("PRAGMA journal_mode=WAL").fetchall()

    wait_while_busy(switch, _BUSY_SECONDS, busy=apsw.BusyError, poll=0.002)


# A connection that crosses fork() corrupts the file: the child believes that it holds the parent's locks.
_open: weakref.WeakSet[SQLite] = weakref.WeakSet()
_registry_lock = threading.RLock()
_creation_lock = threading.Lock()
_held_for_fork: list[SQLite] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    _held_for_fork[:] = _open
    for database in _held_for_fork:
        database.close_and_hold()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().let_go()
    _registry_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@atexit.register
def _fold_logs() -> None:
    """Closing folds the log into the database, for a program that never closed its store."""
    for database in list(_open):
        database.close_unless_busy()
