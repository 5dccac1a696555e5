"""Where bytes live: the database, blobs and leases. Nothing here knows what a record means."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from waypost._base.errors import UsageError, install_advice
from waypost._storage.blobs import Blobs
from waypost._storage.catalog import Catalog
from waypost._storage.database import WAITS_FORMAT, WITH_WAITS, Database
from waypost._storage.folder import FolderPacks, prepare_folder
from waypost._storage.inbox import Inbox
from waypost._storage.leases import Leases
from waypost._storage.reserve import Reserve
from waypost._storage.roots import Roots
from waypost._storage.sqlite import SQLite

if TYPE_CHECKING:
    from waypost._storage.maintenance import Maintenance

T = TypeVar("T")


class Storage:
    """One open store.

    `folder` is local to this machine, and holds locks, caches and made workspaces. `location` is fit to print.
    `address` opens the store again and may hold a password, which `secrets` names.
    """

    def __init__(self, location: str | os.PathLike[str] | None, lease_seconds: float) -> None:
        self.address = address_of(location)
        self.location = self.address
        self.shared = "://" in self.address
        self.secrets: dict[str, str] = {}
        self.db: Database  # for this package alone
        self._make_maintenance: Callable[[], Maintenance]
        if self.shared:
            self._open_shared(lease_seconds)
        else:
            self._open_local(lease_seconds)
        self.roots = Roots(self.db)
        self.inbox = Inbox(self.db, self.location, is_shared=self.shared)
        self.leases.on_beat = self.inbox.announce_cancels

    def _open_local(self, lease_seconds: float) -> None:
        self.folder = prepare_folder(Path(self.location))
        self.reserve = Reserve(self.folder)
        self.reserve.make_room_to_open()
        db = SQLite(self.folder / "waypost.db")
        self.reserve.top_up()
        self.db = db
        self._make_maintenance = partial(_local_maintenance, db, self.location)
        self.leases = Leases(self.db, self.folder / "locks", lease_seconds)
        presence = self.leases.presence
        self.blobs = Blobs(self.db, FolderPacks(self.folder / "packs", presence.is_present, self.reserve), presence)
        self.catalog = Catalog(self.db, self.leases, self.blobs, self.location, self.folder / "workspaces")

    def _open_shared(self, lease_seconds: float) -> None:
        try:
            from waypost._storage.shared.address import parse_address
            from waypost._storage.shared.catalog import SharedCatalog
            from waypost._storage.shared.maintenance import SharedMaintenance
            from waypost._storage.shared.packs import SharedPacks
            from waypost._storage.shared.postgres import PostgreSQL
            from waypost._storage.shared.schema import prepare
        except ImportError as error:
            raise _needs_package(error) from None
        address = parse_address(self.address)
        self.location = address.location
        self.secrets = address.secrets
        db = PostgreSQL(address, lease_seconds)
        self.db = db
        self._make_maintenance = partial(SharedMaintenance, db)
        try:
            self.identity, bucket = prepare(db, address)
            self.folder = prepare_folder(local_folder() / self.identity)
            self.reserve = Reserve(self.folder, is_needed=False)
            self.leases = Leases(db, self.folder / "locks", lease_seconds)
            presence = self.leases.presence
            packs = SharedPacks(db, bucket, self.identity, self.folder / "packs", presence)
        except BaseException:
            db.close()
            raise
        self.blobs = Blobs(db, packs, presence)
        self.catalog = SharedCatalog(db, self.leases, self.blobs, self.location)

    @cached_property
    def maintenance(self) -> Maintenance:
        """Made at first use, since most programs never need it."""
        return self._make_maintenance()

    def transaction(self, work: Callable[[], T], *, scope: Sequence[str] | None = None) -> T:
        """Run `work` atomically. It must be safe to run again. `Database.transaction` explains `scope`."""
        return self.db.transaction(work, scope=scope)

    def now(self) -> float:
        """The time by the store's clock, on which all its machines agree."""
        return self.db.now()

    def raise_format(self, number: int) -> None:
        """Inside a transaction: shut out the releases that cannot read format `number`."""
        self.db.raise_format(number)

    def check_may_wait(self) -> None:
        """Raises `UsageError` unless the store has the tables for inboxes, queues and children."""
        if self.db.migrations < WITH_WAITS:
            raise UsageError(
                f"The store {self.location} lacks the tables for this, and this process may not add them. "
                "Open it once as a user who may alter it."
            )

    def allow_waits(self) -> None:
        """Inside a transaction that writes to those tables: shut out the releases that would pass over them."""
        self.check_may_wait()
        self.db.raise_format(WAITS_FORMAT)

    def close(self) -> None:
        """Let go of every lease, and hang up."""
        self.leases.close()
        self.db.close()


def _local_maintenance(db: SQLite, location: str) -> Maintenance:
    from waypost._storage.maintenance import LocalMaintenance

    return LocalMaintenance(db, location)


def local_folder() -> Path:
    """Where this machine keeps its part of shared stores. Nothing in it is needed to carry a run on."""
    if given := os.environ.get("WAYPOST_LOCAL_FOLDER"):
        return Path(os.path.expanduser(given))
    import platformdirs

    return Path(platformdirs.user_data_dir("waypost"), "shared")


def printable_location(location: str | os.PathLike[str] | None) -> str:
    """What `Storage.location` would be, without opening the store."""
    address = address_of(location)
    if "://" not in address:
        return address
    try:
        from waypost._storage.shared.address import parse_address
    except ImportError as error:
        raise _needs_package(error) from None
    return parse_address(address).location


def without_password(text: str) -> str:
    """Any PostgreSQL URL in the text keeps its user and its other parameters. libpq can find the password itself."""
    start, scheme, rest = text.partition("://")
    if not start.endswith(("postgresql", "postgres")) or not scheme:
        return text
    from urllib.parse import unquote

    base, _, query = rest.partition("?")
    user, at_sign, place = base.rpartition("@")
    kept = [part for part in query.split("&") if part and "password=" not in unquote(part)]
    url = f"{start}://{user.partition(':')[0]}{at_sign}{place}"
    return f"{url}?{'&'.join(kept)}" if kept else url


def _needs_package(error: ImportError) -> UsageError:
    return UsageError(f"A PostgreSQL store needs {error.name or 'psycopg'}. {install_advice('postgres')}")


def address_of(location: str | os.PathLike[str] | None) -> str:
    if location is None:
        location = os.environ.get("WAYPOST_STORE") or None
    if location is None:
        import platformdirs

        return platformdirs.user_data_dir("waypost")
    text = os.fspath(location)
    scheme, is_url, _ = text.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        return text
    if is_url:
        raise UsageError(f"A store cannot be a {scheme[-40:]}:// URL. Give a folder, or a postgresql:// URL.")
    if re.match(r"postgres(ql)?:/|[^/:]+:[^/]*@|(.* )?password=", text):  # never to be printed as a folder
        raise UsageError("That looks like a PostgreSQL address. Give it as a postgresql:// URL, in a str.")
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Give a folder for the store.")
    return os.path.abspath(os.path.expanduser(text))
