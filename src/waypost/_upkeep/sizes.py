"""How much of a store each run takes."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct

from waypost._base.errors import StoreDamaged, warn
from waypost._journal.reader import Journal, Span
from waypost._storage import Storage
from waypost._storage.catalog import StoredRun
from waypost._upkeep import lock
from waypost._upkeep.roots import Reach, added_roots, inherited_spans, named_by

_NO_RUN = 0


class RunSize(Struct, frozen=True, kw_only=True):
    """A line of `Store.sizes`. Sizes are as stored, after compression, and cover the history that a fork inherits."""

    id: str
    checkpoints: int
    restorable: int
    journal_bytes: int
    file_bytes: int  # snapshots and whole tool outputs
    unshared_bytes: int  # the part of `file_bytes` that nothing else needs, which deleting the run would free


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
    for run in runs:
        journal_bytes[run.number], hashes = _measure(storage, run)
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


def _measure(storage: Storage, run: StoredRun) -> tuple[int, set[bytes]]:
    """The bytes of the run's records, inherited ones too, and the hashes of the blobs that they keep."""
    journal = Journal(storage.catalog)
    reach = Reach(storage.blobs)
    journal_bytes = 0
    try:
        for span in [Span(run.number, 1, run.head), *inherited_spans(journal, run.number)]:
            journal_bytes += storage.maintenance.journal_bytes(*span)
            for ref, is_tree in named_by(journal, span):
                reach.add(ref, is_tree)
    except StoreDamaged:
        warn(f"Run {run.id} is damaged, so its size is too low. Run `waypost verify`.")
    return journal_bytes, reach.hashes
