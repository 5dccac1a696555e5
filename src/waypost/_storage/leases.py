"""One owner per run and per folder.

A lease names its *holder*: an open store in some process, which keeps a file locked for as long as it
lives. Whoever can take that lock knows that the holder is dead. Otherwise the lease has to expire, and
the token, which grows with each owner, keeps the old one from committing.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from waypost._base.errors import RunBusy, WaypostError
from waypost._base.machine import host_name, sync_folder
from waypost._storage.database import Database, placeholders
from waypost._storage.folder import disk_error

HEARTBEAT_SECONDS = 1.0
_RENEWED_AT_ONCE = 1000
_HOLDER_FILE = re.compile(r"[0-9a-f]{16}(\.new)?")


class Lease(Struct, frozen=True):
    """One owner's right to commit to a run."""

    run: int
    token: int
    abandoned: bool  # the last owner never let go
    last_beat: float  # when an owner was last known to be at work, by this machine's clock
    taken_from: str = ""  # the last holder, if its lease lapsed and it cannot be proved dead
    last_holder: str = ""  # if it never let go, dead or alive


class Holding(Struct, frozen=True):
    """Who has a run."""

    id: str | None = None  # the run's; None if it is deleted, or has never had an owner
    is_held: bool = False  # its last owner has not let go
    is_live: bool = False  # and may still be at work


class Presence:
    """The locked file that shows this holder to be alive."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._forget()

    def _forget(self) -> None:
        self.id = os.urandom(8).hex()
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def announce(self) -> str:
        """Make and lock the file, if that is not done yet, and return this holder's id."""
        with self._lock:
            if self._descriptor is None:
                try:
                    descriptor = self._make_file()
                except OSError as error:
                    raise disk_error(error, self.folder.parent) from None
                self._descriptor = descriptor
                self._let_go = weakref.finalize(self, _withdraw, descriptor, self.folder / self.id)
                self._let_go.atexit = False  # then the file stays, as proof of death
        return self.id

    def _make_file(self) -> int:
        self.folder.mkdir(0o700, exist_ok=True)
        # Locked before it has its name, or it would look dead for an instant.
        descriptor = os.open(self.folder / f"{self.id}.new", os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.rename(self.folder / f"{self.id}.new", self.folder / self.id)
            # If a power cut took the file and spared a lease, nothing would prove its holder dead.
            sync_folder(self.folder)
            sync_folder(self.folder.parent)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def is_dead(self, holder: str) -> bool:
        """True only on proof. A holder with no file here may live on another machine."""
        try:
            with open(self.folder / holder, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def files(self) -> list[Path]:
        """Those of all holders. The user may have others in the same folder."""
        found = []
        for path in self.folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                if _HOLDER_FILE.fullmatch(path.name) and stat.S_ISREG(status.st_mode) and not status.st_size:
                    found.append(path)
        return found

    def is_present(self, holder: str) -> bool:
        """Whether the holder is alive on this machine."""
        return (self.folder / holder).exists() and not self.is_dead(holder)

    def withdraw(self, *, leave_proof: bool = False) -> None:
        """Unlock the file. With `leave_proof` it stays, and shows others that this holder is dead."""
        if self._descriptor is not None:
            self._let_go.detach()
            _withdraw(self._descriptor, None if leave_proof else self.folder / self.id)
        self._forget()


def _withdraw(descriptor: int, file: Path | None) -> None:
    """Also for a store that is dropped unclosed. It holds no lease by then, or its heartbeat would keep it alive."""
    if file:
        with contextlib.suppress(OSError):
            file.unlink()
    os.close(descriptor)


class Leases:
    """The leases of one open store. Each lasts `seconds` unless it is renewed."""

    def __init__(self, db: Database, locks: Path, seconds: float) -> None:
        self._db = db
        self.seconds = seconds
        self.presence = Presence(locks)
        self.on_beat: Callable[[Sequence[int]], None] = lambda runs: None  # called with some of the runs that are held
        self._hold_nothing()
        _open.add(self)

    def _hold_nothing(self) -> None:
        self._lock = threading.Lock()
        self._held: set[Lease] = set()
        self._unreleased: set[Lease] = set()
        self._unkept: set[Lease] = set()  # their commits are under way, or failed and may have landed all the same
        self._hearts: list[threading.Thread] = []  # all but the last were told to stop, and may be in a last beat
        self._wake = threading.Event()  # tells the last to stop

    def is_live(self, holder: str | None, expires: float) -> bool:
        """Whether a lease with this holder and expiry still keeps others out."""
        return holder is not None and expires > self._db.now() and not self.presence.is_dead(holder)

    def is_owned(self, run: int) -> bool:
        """Whether the run has a live owner."""
        rows = self._db.query("SELECT holder, expires FROM leases WHERE run = ?", (run,))
        return any(self.is_live(holder, expires) for holder, expires in rows)

    def is_current(self, lease: Lease) -> bool:
        """Whether no other owner has had the run since."""
        return bool(self._db.query("SELECT 1 FROM leases WHERE run = ? AND token = ?", (lease.run, lease.token)))

    def holding(self, run: int) -> Holding:
        """How the lease of the run with that number stands."""
        sql = "SELECT id, holder, expires FROM runs JOIN leases ON run = number WHERE number = ? AND id IS NOT NULL"
        rows = self._db.query(sql, (run,))
        if not rows:
            return Holding()
        id, holder, expires = rows[0]
        return Holding(id, is_held=holder is not None, is_live=self.is_live(holder, expires))

    def holders(self) -> set[str]:
        """Every holder that a lease names, dead or alive."""
        return {holder for (holder,) in self._db.query("SELECT holder FROM leases WHERE holder IS NOT NULL")}

    def runs_in(self, folder: Path) -> list[tuple[int, str]]:
        """The number and id of each run whose workspace that folder last was."""
        sql = "SELECT run, id FROM leases JOIN runs ON number = run WHERE folder = ? AND id IS NOT NULL ORDER BY run"
        return [(run, id) for run, id in self._db.query(sql, (_folder_key(folder),))]

    def is_claimed_by_another(self, folder: Path, run: int) -> bool:
        """Whether a run other than `run` has the folder, or one in it, on any machine."""
        rows = self._db.query("SELECT folder FROM leases WHERE run <> ? AND folder IS NOT NULL", (run,))
        return any(b":" + os.fsencode(folder) + b"/" in claimed for (claimed,) in rows)

    def remove(self, lease: Lease) -> bool:
        """Remove the lease of a run that is being deleted. False if another owner has taken it over."""
        return bool(self._db.execute("DELETE FROM leases WHERE run = ? AND token = ?", (lease.run, lease.token)))

    def _lock_rows(self, sql: str, values: Sequence[Any], refuse_if_live: Callable[[Any], None]) -> list[Any]:
        """Looks before it locks: a contender that froze with a live lease's row would hold up its owner."""
        statements = [sql]
        if self._db.for_update:
            statements.append(f"{sql}{self._db.for_update} OF leases")
        for statement in statements:
            rows = self._db.query(statement, values)
            for row in rows:
                refuse_if_live(row)
        return rows

    def acquire(self, run: int, name: str) -> Lease:
        """Take the run, inside a transaction. Call `keep` once that has committed."""

        def refuse_if_live(row: Any) -> None:
            token, holder, who, expires, _ = row
            if self.is_live(holder, expires) and not self._has_given_up(run, token):
                raise RunBusy(f"Run {name} is owned by {who}. Wait for it to end, or stop it.")

        sql = "SELECT token, holder, who, expires, beat FROM leases WHERE run = ?"
        rows = self._lock_rows(sql, (run,), refuse_if_live)
        token, holder, _, _, beat = rows[0] if rows else (0, None, "", 0, 0.0)
        now = self._db.now()
        self._db.execute(
            "INSERT INTO leases (run, token, holder, who, expires) VALUES (?, ?, ?, ?, ?) ON CONFLICT (run) DO UPDATE "
            "SET token = excluded.token, holder = excluded.holder, who = excluded.who, expires = excluded.expires, "
            "working = 0",
            (run, token + 1, self.presence.announce(), _who(), now + self.seconds),
        )
        last_beat = beat + time.time() - now if beat else 0.0
        taken_from = ""
        if holder is not None and not self._has_given_up(run, token) and not self.presence.is_dead(holder):
            taken_from = holder
        lease = Lease(run, token + 1, holder is not None, last_beat, taken_from=taken_from, last_holder=holder or "")
        self._unkept.add(lease)
        return lease

    def _has_given_up(self, run: int, token: int) -> bool:
        return any((old.run, old.token) == (run, token) for old in self._unreleased.copy())

    def keep(self, lease: Lease) -> None:
        """Renew the lease, on a thread, until it is released."""
        with self._lock:
            self._held.add(lease)
            self._unkept.discard(lease)
            is_beating = self._hearts and self._hearts[-1].is_alive() and not self._wake.is_set()
            if not is_beating:
                self._start_heart()

    def _start_heart(self) -> None:
        self._wake = threading.Event()
        heart = threading.Thread(target=self._beat, args=(self._wake,), name="waypost-lease", daemon=True)
        heart.start()
        self._hearts = [*filter(threading.Thread.is_alive, self._hearts), heart]

    def _beat(self, wake: threading.Event) -> None:
        while not wake.wait(min(HEARTBEAT_SECONDS, self.seconds / 4)):
            for lease in list(self._unreleased):
                self.release(lease)
            # A failed beat needs no report: the next commit meets the same fault, or the fence.
            with contextlib.suppress(WaypostError):
                self._renew()

    def _renew(self) -> None:
        """By number, since a lease that was taken as the connection failed is in our name but has no owner.

        Every beat counts for a run at work in a folder, whose files are dated against it. The rest can wait.
        A locked row is passed over, or one frozen process could cost this one all its runs.
        """
        unless_locked = f"{self._db.for_update} SKIP LOCKED" if self._db.for_update else ""
        runs = [lease.run for lease in self._held.copy()]
        for start in range(0, len(runs), _RENEWED_AT_ONCE):
            some = runs[start : start + _RENEWED_AT_ONCE]
            now = self._db.now()
            self._db.execute(
                "UPDATE leases SET expires = ?, beat = CASE working WHEN 1 THEN ? ELSE beat END "
                f"WHERE run IN (SELECT run FROM leases WHERE holder = ? AND run IN ({placeholders(some)}) "
                f"AND (working = 1 AND folder IS NOT NULL OR expires < ?){unless_locked})",
                (now + self.seconds, now, self.presence.id, *some, now + self.seconds * 3 / 4),
                repeatable=True,
            )
            self.on_beat(some)

    def claim_folder(self, lease: Lease, folder: Path) -> bool:
        """Take a folder, with all above and below it. True if another run has had it since this one worked."""
        key = _folder_key(folder)
        above = [_folder_key(parent) for parent in folder.parents]

        def refuse_if_live(row: Any) -> None:
            _, name, holder, who, expires, *_ = row
            if self.is_live(holder, expires):
                raise RunBusy(f"The folder {folder} is in use by run {name} ({who}). Wait, or choose another.")

        def claim() -> bool:
            others = self._lock_rows(
                "SELECT run, id, holder, who, expires, folder, family = (SELECT family FROM runs WHERE number = ?) "
                f"FROM leases JOIN runs ON number = run WHERE run <> ? AND (folder IN ({placeholders(above)}) "
                "OR folder >= ? AND folder < ?)",
                (lease.run, lease.run, *above, key, key[:-1] + b"0"),
                refuse_if_live,
            )
            for run, name, holder, _, _, theirs, is_kin in others:
                if is_kin and name is not None and theirs == key:
                    raise WaypostError(
                        f"The folder {folder} belongs to run {name}, and forks never share one. Name an empty folder."
                    )
                # Fence an expired holder off, in case it wakes. Its run still counts as abandoned.
                sql = "UPDATE leases SET intruded = 1, token = token + 1, expires = 0, holder = ? WHERE run = ?"
                may_wake = holder is not None and not self.presence.is_dead(holder)
                self._db.execute(sql, ("evicted" if may_wake else holder, run))
            self._db.execute("UPDATE leases SET folder = ? WHERE run = ? AND token = ?", (key, lease.run, lease.token))
            return bool(self._db.query("SELECT intruded FROM leases WHERE run = ?", (lease.run,))[0][0])

        return self._db.transaction(claim, scope=[f"host {host_name()}"])

    def leave_folder(self, lease: Lease) -> None:
        """The run will not come back to its folder, so other runs may have it without a trace."""
        sql = "UPDATE leases SET folder = NULL WHERE run = ? AND token = ?"
        self._db.execute(sql, (lease.run, lease.token), repeatable=True)

    def start_work(self, lease: Lease) -> None:
        """Recovery is in the journal: from here on, changes in the folder are this owner's."""
        self._db.execute(
            "UPDATE leases SET working = 1, intruded = 0, beat = ? WHERE run = ? AND token = ?",
            (self._db.now(), lease.run, lease.token),
            repeatable=True,
        )

    def release(self, lease: Lease) -> None:
        """Let go. If the store cannot be written now, the heartbeat tries again."""
        if lease not in self._held and lease not in self._unreleased:
            return
        try:
            self._db.execute(
                "UPDATE leases SET holder = NULL, beat = CASE working WHEN 1 THEN ? ELSE beat END, working = 0, "
                "token = token + 1 WHERE run = ? AND token = ?",
                (self._db.now(), lease.run, lease.token),
                repeatable=True,
            )
            self._unreleased.discard(lease)
        except WaypostError:
            self._unreleased.add(lease)
        with self._lock:
            self._held.discard(lease)
            if not self._held and not self._unreleased:  # or the thread would keep a dropped store open
                self._wake.set()

    def part_from_parent(self) -> None:
        """A forked child must not keep its parent's runs alive, by its lock, nor let them go when it closes."""
        self.presence.withdraw(leave_proof=True)
        self._hold_nothing()

    def close(self) -> None:
        """Release every lease, and stop the heartbeat."""
        for lease in self._held | self._unreleased:
            self.release(lease)
        with self._lock:
            self._wake.set()
        for heart in self._hearts:  # or a last beat would connect again, and stay connected
            heart.join()
        self.presence.withdraw(leave_proof=bool(self._unreleased or self._unkept))
        self._unreleased.clear()
        self._unkept.clear()


_open: weakref.WeakSet[Leases] = weakref.WeakSet()


def _part_from_parent() -> None:
    for leases in _open:
        leases.part_from_parent()


os.register_at_fork(after_in_child=_part_from_parent)


def _who() -> str:
    return f"process {os.getpid()} on {host_name()}"


def _folder_key(folder: Path) -> bytes:
    return os.fsencode(f"{host_name()}:{str(folder).rstrip('/')}/")
