"""`gc`: mark what is in use, sweep the index, then rewrite the packs that hold anything else.

Any step may be killed, or run beside writers. The index loses all its unused rows in one transaction, so
whatever an indexed blob names stays indexed; a writer that counted on a swept blob learns so as it commits.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from waypost._base import faults
from waypost._base.errors import StoreDamaged, warn
from waypost._journal.reader import Journal, Span
from waypost._storage import Storage
from waypost._storage.blobs import PACK_BYTES, may_be_pack
from waypost._storage.folder import DiskFull, is_pack_name
from waypost._storage.maintenance import BlobMove, IndexedBlob
from waypost._storage.text_index import indexed_runs, remove_indexes
from waypost._upkeep import lock
from waypost._upkeep.deleting import empty_trash, erase_deleted
from waypost._upkeep.roots import Reach, added_roots, named_by
from waypost._workspace import stamp_cache

_SMALL_PACK = 256 << 10
_MANY_PACKS = 16  # so many small packs are worth joining
_STALE_SECONDS = 3600


class Collected(Struct, frozen=True, kw_only=True):
    """What `Store.gc` removed.

    Attributes:
        expired: The episodes whose retention had run out.
        checkpoints: How many checkpoints of deleted runs.
        blobs: How many blobs that nothing needed.
        leftovers: How many packs that held nothing indexed, such as those of killed writers.
        bytes_before: The size of the database and the packs together, before.
        bytes_after: And afterwards.
        uncleared: The hosted runtimes on which it could not clear up, so that a sandbox may still run there.
    """

    expired: list[str]
    checkpoints: int
    blobs: int
    leftovers: int
    bytes_before: int
    bytes_after: int
    uncleared: list[str] = []


def collect(storage: Storage, expired: list[str], uncleared: list[str]) -> Collected:
    """Remove what nothing needs. `expired` and `uncleared` are only reported."""
    before = _size(storage)
    with lock.alone(storage):
        checkpoints = erase_deleted(storage)
        marks = _Marks(storage)
        marks.catch_up()
        unused = storage.maintenance.unused_blobs(marks.reach.hashes)
        marks.catch_up()  # so that little is left to do while writers wait
        faults.reach("gc.marked")
        blobs = storage.transaction(partial(_sweep, storage, marks, unused))
        faults.reach("gc.swept")
        leftovers = _remove_leftovers(storage)
        _repack(storage)
        _tidy_folder(storage)
    faults.reach("gc.repacked")
    _compact(storage)
    return Collected(
        expired=expired,
        checkpoints=checkpoints,
        blobs=blobs,
        leftovers=leftovers,
        bytes_before=before,
        bytes_after=_size(storage),
        uncleared=uncleared,
    )


def _compact(storage: Storage) -> None:
    try:
        storage.maintenance.compact()
    except DiskFull:
        warn(
            "The disk has no room to rewrite the store's database, so that has not shrunk, and may hold deleted text. "
            "Free some more space, then run gc again."
        )


def _size(storage: Storage) -> int:
    return storage.maintenance.database_bytes() + sum(storage.blobs.packs.sizes().values())


class _Marks:
    """The blobs that are in use, as far as the journals have been read."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._journal = Journal(storage.catalog)
        self._read_to: dict[int, int] = {}
        self.reach = Reach(storage.blobs)

    def catch_up(self) -> None:
        """Mark what has been committed since the last call."""
        name = ""
        try:
            for run in self._storage.catalog.all_runs():
                name = f"run {run.id}" if run.id else "a deleted run that a fork needs"
                done = self._read_to.get(run.number, 0)
                if run.head > done:
                    for ref, is_tree in named_by(self._journal, Span(run.number, done + 1, run.head)):
                        self.reach.add(ref, is_tree)
                    self._read_to[run.number] = run.head
            for owner, ref, tree in added_roots(self._storage):
                name = owner
                self.reach.add(ref, tree)
        except StoreDamaged as error:
            raise StoreDamaged(
                f"No blob was removed: {name} is damaged, so what it needs is unknown. "
                "Run `waypost verify`, fork from the last good checkpoint, and delete the damaged run."
            ) from error


def _sweep(storage: Storage, marks: _Marks, unused: Callable[[], dict[bytes, str]]) -> int:
    marks.catch_up()
    found = unused()
    storage.maintenance.unindex(list(found))
    storage.maintenance.condemn(set(found.values()))
    return len(found)


def _remove_leftovers(storage: Storage) -> int:
    packs = storage.blobs.packs
    names = set(filter(is_pack_name, packs.sizes()))
    finished = names - packs.in_making(names)
    # Only now is the index read: a writer that is gone has made its last commit.
    leftovers = finished - storage.maintenance.indexed_packs()
    if not storage.shared:  # the user may have files beside the packs
        leftovers = {name for name in leftovers if may_be_pack(packs.get(name, 0, 1) or b"")}
    for name in leftovers:
        packs.delete(name)
    return len(leftovers)


def _packs_to_rewrite(storage: Storage) -> set[str]:
    """Those that hold waste, and the small ones if there are many."""
    uses = storage.maintenance.pack_use()
    sizes = storage.blobs.packs.sizes()
    chosen = {use.pack for use in uses if use.is_condemned or use.used_bytes < sizes.get(use.pack, 0)}
    small = {use.pack for use in uses if sizes.get(use.pack, _SMALL_PACK) < _SMALL_PACK}
    if len(small) >= _MANY_PACKS:
        chosen |= small
    return chosen


def _repack(storage: Storage) -> None:
    chosen: dict[str, list[IndexedBlob]] = {pack: [] for pack in _packs_to_rewrite(storage)}
    if not chosen:
        return
    for blob in storage.maintenance.indexed_blobs():
        if blob.pack in chosen and blob.length > 0:
            chosen[blob.pack].append(blob)
    _join(storage, {pack: [] for pack, blobs in chosen.items() if not blobs})  # first, in case the disk is full
    group: dict[str, list[tuple[bytes, bytes]]] = {}
    size = 0
    # Those with the least to copy come first: on a full disk, each makes room for the next.
    for length, pack in sorted((sum(blob.length for blob in blobs), pack) for pack, blobs in chosen.items() if blobs):
        if size + length > _room(storage):
            _join(storage, group)
            group = {}
            size = 0
        if length > _room(storage):
            warn("The disk has no room to rewrite every pack that holds waste. Free some more, then run gc again.")
            return
        blobs = chosen[pack]
        end = max(blob.start + blob.length for blob in blobs)
        data = storage.blobs.packs.get(pack, 0, end)
        if data is None or len(data) < end:
            continue  # missing or cut short, which `verify` reports
        group[pack] = [(blob.digest, data[blob.start : blob.start + blob.length]) for blob in blobs]
        size += length
        if size >= PACK_BYTES:
            _join(storage, group)
            group = {}
            size = 0
    _join(storage, group)


def _room(storage: Storage) -> float:
    """How large a new pack may be. The index needs some of the disk too."""
    return math.inf if storage.shared else 0.8 * storage.reserve.free_bytes()


def _join(storage: Storage, group: dict[str, list[tuple[bytes, bytes]]]) -> None:
    """Move these blobs, each a hash and its stored bytes, to one new pack. Delete the packs that they were in."""
    packs = storage.blobs.packs
    name = storage.blobs.new_pack_name()
    moves = []
    start = 0
    for pack, blobs in group.items():
        for digest, stored in blobs:
            moves.append(BlobMove(name, start, digest, pack))
            start += len(stored)

    def move() -> None:
        packs.publish([name])
        storage.maintenance.move_blobs(moves)
        storage.maintenance.condemn(group)

    def forget() -> None:
        storage.maintenance.remove_notices(group)

    if moves:
        packs.put(name, (stored for blobs in group.values() for _, stored in blobs))
        faults.reach("gc.copied")
        storage.transaction(move)
        faults.reach("gc.moved")
    if storage.shared:  # it deletes no pack that the index names
        storage.transaction(forget)
    for pack in group:
        packs.delete(pack)
        faults.reach("gc.deleted")
    storage.transaction(forget)


def _tidy_folder(storage: Storage) -> None:
    """Remove what deleted runs and dead processes have left on this machine."""
    empty_trash(storage)
    caches = [path for path in (storage.folder / "stamps").glob("*") if path.name.isdecimal()]
    indexed = indexed_runs(storage.folder)
    living = storage.maintenance.living_runs()
    remove_indexes(storage.folder, indexed.difference(living))
    for path in caches:
        if int(path.name) not in living:
            stamp_cache.remove(path)
    presence = storage.leases.presence
    dead = [path for path in presence.files() if presence.is_dead(path.name)]
    holders = storage.leases.holders()
    for path in dead:
        # A lease's holder keeps its file as proof of death, and a new file is unlocked for an instant.
        with contextlib.suppress(FileNotFoundError):
            if path.name not in holders and (not path.suffix or path.stat().st_mtime < time.time() - _STALE_SECONDS):
                path.unlink()
