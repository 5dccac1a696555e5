"""How much of a store each run takes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter

from msgspec import Struct

from waypost._base.errors import StoreDamaged, warn
from waypost._journal.reader import Journal, Span
from waypost._storage import Storage
from waypost._storage.catalog import StoredRun
from waypost._upkeep import lock
from waypost._upkeep.roots import Reach, added_roots, inherited_spans, named_by

_NO_RUN = 0


class RunSize(Struct, frozen=True, kw_only=True):
    """A line of `Store.sizes`. Sizes are as stored, after compression, and cover the history that a fork inherits.

    Attributes:
        id: The run's id.
        checkpoints: How many checkpoints it has.
        restorable: How many of them have not been pruned.
        journal_bytes: The size of its journal.
        file_bytes: The size of its snapshots and whole tool outputs.
        unshared_bytes: The part of `file_bytes` that nothing else needs, which deleting the run would free.
    """

    id: str
    checkpoints: int
    restorable: int
    journal_bytes: int
    file_bytes: int
    unshared_bytes: int


def sizes(storage: Storage) -> list[RunSize]:
    """The size of each living run, the largest first."""
    with lock.alone(storage, if_writable=True):
        return _sizes(storage)


def _sizes(storage: Storage) -> list[RunSize]:
    runs = [run for run in storage.catalog.all_runs() if run.id is not None and run.head]
    lengths = storage.maintenance.blob_lengths()
    sole_user: dict[bytes, int] = {}  # by hash: the one run that needs it, or `_NO_RUN`

    def claim(hashes: set[bytes], run: int) -> None:
        for digest in hashes:
            sole_user[digest] = _NO_RUN if digest in sole_user else run

    journal_bytes: dict[int, int] = {}
    file_bytes: dict[int, int] = {}
    for run, tally in _tallies(storage, runs):
        journal_bytes[run.number] = tally.journal_bytes
        hashes = tally.reach.hashes
        file_bytes[run.number] = sum(lengths.get(digest, 0) for digest in hashes)
        claim(hashes, run.number)
    reach = Reach(storage.blobs)
    for _, ref, is_tree in added_roots(storage):
        reach.add(ref, is_tree)
    claim(reach.hashes, _NO_RUN)
    unshared: Counter[int] = Counter()
    for digest, number in sole_user.items():
        unshared[number] += lengths.get(digest, 0)
    found = [
        RunSize(
            id=run.id or "",
            checkpoints=run.head,
            restorable=run.head - len(storage.catalog.dropped(run.number, 1, run.head)),
            journal_bytes=journal_bytes[run.number],
            file_bytes=file_bytes[run.number],
            unshared_bytes=unshared[run.number],
        )
        for run in runs
    ]
    return sorted(found, key=lambda size: -size.journal_bytes - size.file_bytes)


class _Tally:
    """The bytes of some spans' records, and the blobs that they keep."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.journal_bytes = 0
        self.reach = Reach(storage.blobs)

    def copy(self) -> _Tally:
        other = _Tally(self._storage)
        other.journal_bytes = self.journal_bytes
        other.reach = self.reach.copy()
        return other

    def add(self, span: Span) -> None:
        self.journal_bytes += self._storage.maintenance.journal_bytes(*span)
        for ref, is_tree in named_by(Journal(self._storage.catalog), span):
            self.reach.add(ref, is_tree)


def _tallies(storage: Storage, runs: list[StoredRun]) -> Iterator[tuple[StoredRun, _Tally]]:
    """Forks come in the order of what they inherit, so each one reads only what the one before it did not."""
    journal = Journal(storage.catalog)
    inheritances = []
    for run in runs:
        spans: list[Span] = []
        with _warning_of_damage(run):
            spans = sorted(inherited_spans(journal, run.number))
        inheritances.append((spans, run))
    shared = _Tally(storage)
    counted: list[Span] | None = []  # what `shared` has; None if damage has cut it short
    for spans, run in sorted(inheritances, key=itemgetter(0)):
        rest = None if counted is None else _beyond(counted, spans)
        if rest is None:
            shared = _Tally(storage)
            rest = spans
        counted = None
        with _warning_of_damage(run):
            for span in rest:
                shared.add(span)
            counted = spans
        tally = shared.copy()
        with _warning_of_damage(run):
            tally.add(Span(run.number, 1, run.head))
        yield run, tally


def _beyond(start: list[Span], spans: list[Span]) -> list[Span] | None:
    """What `spans` have after `start`. None unless they begin with it."""
    if not start:
        return spans
    *whole, last = start
    if spans[: len(whole)] != whole or len(spans) < len(start):
        return None
    run, first, end = spans[len(whole)]
    if (run, first) != (last.run, last.first) or end < last.last:
        return None
    rest_of_last = [Span(run, last.last + 1, end)] if end > last.last else []
    return rest_of_last + spans[len(start) :]


@contextlib.contextmanager
def _warning_of_damage(run: StoredRun) -> Iterator[None]:
    try:
        yield
    except StoreDamaged:
        warn(f"Run {run.id} is damaged, so its size is too low. Run `waypost verify`.")
