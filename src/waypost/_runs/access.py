"""The door to the parts of `Store`, `Run` and `RunView` that users' programs must not rely on.

Those classes are public, so what is behind them has private names. The rest of waypost reaches it only from here.
The classes are described by their shapes, because they are built on this module.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from waypost._journal.fold import Fold
    from waypost._journal.reader import Journal
    from waypost._journal.records import Setup
    from waypost._runs.session.session import Session
    from waypost._storage import Storage
    from waypost._storage.catalog import Point, RunRow

T_co = TypeVar("T_co", covariant=True)


class HasStorage(Protocol):
    """A `Store` or a `RunView`."""

    _storage: Storage

    @property
    def _journal(self) -> Journal: ...


class AnyStore(HasStorage, Protocol):
    _secrets: dict[str, str]


class _OpensLater(Protocol[T_co]):
    def _opened(self) -> T_co: ...


class _Owned(Protocol):
    """A `Run`, an `AsyncRun`, or the `Call` of one of their tools."""

    _session: Session


class _Position(Protocol):
    """A run or a view."""

    @property
    def _fold(self) -> Fold: ...


class _View(Protocol):
    _run: RunRow
    _point: Point
    _parse_output: Callable[[str], Any]


class _BuiltOn(Protocol[T_co]):
    """A public class that was given a store, such as `Fleet`."""

    @property
    def _store(self) -> T_co: ...


S = TypeVar("S", bound=AnyStore)


def storage_of(source: HasStorage) -> Storage:
    return source._storage


def journal_of(source: HasStorage) -> Journal:
    return source._journal


def secrets_of(store: AnyStore) -> dict[str, str]:
    """Those that the user registered. The store's own, such as its password, are its storage's."""
    return store._secrets


def set_secrets(store: AnyStore, secrets: dict[str, str]) -> None:
    store._secrets = secrets


def with_more_secrets(store: S, secrets: dict[str, str]) -> S:
    """The same open store, which keeps these out too."""
    import copy

    store = copy.copy(store)
    store._secrets = store._secrets | secrets
    return store


def sync_store(store: _OpensLater[T_co]) -> T_co:
    """A `Store` itself, or the one behind an `AsyncStore`, which this opens."""
    return store._opened()


def store_of(holder: _BuiltOn[T_co]) -> T_co:
    return holder._store


def session_of(owner: _Owned) -> Session:
    return owner._session


def fold_of(position: _Position) -> Fold:
    return position._fold


def setup_of(position: _Position) -> Setup:
    return position._fold.setup


def row_of(view: _View) -> RunRow:
    return view._run


def point_of(view: _View) -> Point:
    return view._point


def parse_output_with(view: _View, parse: Callable[[str], Any]) -> None:
    view._parse_output = parse
