"""Copying every run and root of one store into another, which may have runs of its own."""

from __future__ import annotations

import contextlib
import os

from msgspec import Struct

from waypost._base import faults
from waypost._base.errors import RunBusy, UsageError, WaypostError
from waypost._base.text import name_some
from waypost._storage import Storage
from waypost._storage.blobs import PACK_BYTES, Place, pack_blob
from waypost._storage.catalog import Point, StoredRun

_PAGE = 256


class Copied(Struct, frozen=True, kw_only=True):
    """How much `Store.copy_from` copied.

    Attributes:
        runs: The number of runs.
        checkpoints: The number of their checkpoints.
        blobs: The number of blobs.
    """

    runs: int
    checkpoints: int
    blobs: int


def copy_store(location: str | os.PathLike[str], target: Storage) -> Copied:
    """All of it arrives in one transaction, or none. The source is only read, but its writers wait meanwhile."""
    text = os.fspath(location)
    if "://" not in text and not os.path.isfile(os.path.expanduser(f"{text}/waypost.db")):
        where = text if os.path.exists(os.path.expanduser(text)) else "that place"  # it may be a mistyped URL
        raise UsageError(f"There is no store to copy in {where}. Name the folder that has waypost.db.")
    with contextlib.closing(Storage(location, target.leases.seconds)) as source:
        return _copy(source, target)


def _copy(source: Storage, target: Storage) -> Copied:
    if source.folder == target.folder:
        raise UsageError("Those are the same store. Name another to copy to.")

    def copy() -> Copied:
        runs = source.catalog.all_runs()
        busy = [run.id for run in runs if run.id and source.leases.is_owned(run.number)]
        if busy:
            raise RunBusy(f"These runs are running, and two copies would repeat effects: {name_some(busy)}. Stop them.")
        _check_ids(target, {run.id for run in runs if run.id})
        places = _copy_blobs(source, target)
        faults.reach("copy.packed")
        checkpoints = target.db.transaction(lambda: _copy_rows(source, target, runs, places), scope=())
        return Copied(runs=len(source.catalog.list_runs()), checkpoints=checkpoints, blobs=len(places))

    return source.db.transaction(copy)


def _check_ids(target: Storage, ids: set[str]) -> None:
    if taken := sorted(ids.intersection(run.id for run in target.catalog.list_runs())):
        raise UsageError(
            f"{target.location} already has {name_some(taken)}, so nothing was copied. "
            "Delete those runs from one store, or use export and import for single runs."
        )


def _copy_blobs(source: Storage, target: Storage) -> dict[bytes, Place]:
    """Those that the target has are written too: until the runs arrive, nothing keeps `gc` from them."""
    places: dict[bytes, Place] = {}
    name = target.blobs.new_pack_name()
    parts = []
    size = 0
    for (digest,) in source.db.query("SELECT hash FROM blobs WHERE length > 0 ORDER BY pack, start"):
        stored = pack_blob(source.blobs.blob(digest))
        parts.append(stored)
        places[digest] = (name, size, len(stored))
        size += len(stored)
        if size >= PACK_BYTES:
            target.blobs.packs.put(name, parts)
            name = target.blobs.new_pack_name()
            parts = []
            size = 0
    if parts:
        target.blobs.packs.put(name, parts)
    return places


def _copy_rows(source: Storage, target: Storage, runs: list[StoredRun], places: dict[bytes, Place]) -> int:
    """Runs are numbered afresh in their old order, in which a parent comes before its forks."""
    titles = dict(source.db.query("SELECT number, title FROM runs"))
    numbers: dict[int, int] = {}  # the new, by the old
    families: dict[int, int] = {}
    checkpoints = 0
    for run in runs:
        if not run.head:
            continue
        copy = target.catalog.add_run(run.id, families.get(run.family), titles[run.number])
        numbers[run.number] = copy.number
        families[run.family] = copy.family
        checkpoints += _copy_journal(source, target, run.number, copy.number)
        target.catalog.add_anchors(copy.number, _renumbered_anchors(source, run.number, numbers))
        target.catalog.add_marks(copy.number, source.catalog.marks(run.number))
        _copy_waits(source, target, run.number, numbers)
    target.blobs.packs.publish({place[0] for place in places.values()})
    rows = [(digest, *places[digest]) for digest in sorted(places)]
    target.db.execute_many("INSERT INTO blobs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)
    roots = source.db.query("SELECT name, time, trees, blobs, body FROM roots")
    target.db.execute_many("INSERT INTO roots VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", roots)
    target.raise_format(source.db.format())
    faults.reach("copy.before")
    return checkpoints


def _copy_waits(source: Storage, target: Storage, run: int, numbers: dict[int, int]) -> None:
    """A run's tie to its parent, its inbox and its queue."""
    tie = source.catalog.children.tie_of(run)
    items = source.inbox.waiting(run)
    queue = source.catalog.schedule.queue_of(run)
    if tie or items or queue:
        target.allow_waits()
    if tie:
        target.catalog.children.add(numbers[run], numbers[tie.parent], tie.begun, tie.ended, failed=tie.failed)
    for item in items:
        target.inbox.post(numbers[run], item.kind, item.body, item.mark)
    if queue:
        target.catalog.schedule.add(numbers[run], queue, is_wanted=False)


def _copy_journal(source: Storage, target: Storage, old_number: int, new_number: int) -> int:
    count = 0
    last_seq = 0
    while page := source.catalog.whole_rows(old_number, last_seq, _PAGE):
        target.catalog.add_rows(new_number, page)
        count += len(page)
        last_seq = page[-1][0]
    return count


def _renumbered_anchors(source: Storage, run: int, numbers: dict[int, int]) -> dict[int, Point | None]:
    anchors = source.catalog.anchors(run)
    for seq, parent in anchors.items():
        if parent is None:
            continue
        if parent.run not in numbers:
            raise WaypostError(f"A fork in {source.location} has lost its parent. Run `waypost verify` there.")
        anchors[seq] = Point(numbers[parent.run], parent.seq)
    return anchors
