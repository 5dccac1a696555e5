"""Copying every run and root of one store into another, which may have runs of its own."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from msgspec import Struct

from waypost._base import faults
from waypost._base.errors import RunBusy, UsageError, WaypostError
from waypost._base.text import listing
from waypost._storage import Storage
from waypost._storage.blobs import PACK_BYTES, Place, pack_blob

_PAGE = 256


class Copied(Struct, frozen=True, kw_only=True):
    runs: int
    checkpoints: int
    blobs: int


def copy_store(location: str | os.PathLike[str], target: Storage) -> Copied:
    """All of it arrives in one transaction, or none. The source is only read, but its writers wait meanwhile."""
    if "://" not in (text := os.fspath(location)) and not os.path.isfile(os.path.expanduser(f"{text}/waypost.db")):
        where = text if os.path.exists(os.path.expanduser(text)) else "that place"  # it may be a mistyped URL
        raise UsageError(f"There is no store to copy in {where}. Name the folder that has waypost.db.")
    with contextlib.closing(Storage(location, target.leases.seconds)) as source:
        return _copy(source, target)


def _copy(source: Storage, target: Storage) -> Copied:
    if source.folder == target.folder:
        raise UsageError("Those are the same store. Name another to copy to.")

    def copy() -> Copied:
        runs = source.db.query("SELECT number, id, family, title FROM runs ORDER BY number")
        if busy := [id for number, id, *_ in runs if id and source.leases.is_owned(number)]:
            raise RunBusy(f"These runs are at work, and two copies would repeat effects: {listing(busy)}. Stop them.")
        _check_ids(target, {id for _, id, *_ in runs if id})
        places = _copy_blobs(source, target)
        faults.reach("copy.packed")
        checkpoints = target.db.transaction(lambda: _copy_rows(source, target, runs, places), scope=())
        return Copied(runs=len(source.catalog.list_runs()), checkpoints=checkpoints, blobs=len(places))

    return source.db.transaction(copy)


def _check_ids(target: Storage, ids: set[str]) -> None:
    if taken := sorted(ids.intersection(run.id for run in target.catalog.list_runs())):
        raise UsageError(
            f"{target.location} already has {listing(taken)}, so nothing was copied. "
            "Delete those runs from one store, or use export and import for single runs."
        )


def _copy_blobs(source: Storage, target: Storage) -> dict[bytes, Place]:
    """Those that the target has are written too: until the runs arrive, nothing keeps `gc` from them."""
    places: dict[bytes, Place] = {}
    name, parts, size = target.blobs.new_pack_name(), [], 0
    for (digest,) in source.db.query("SELECT hash FROM blobs WHERE length > 0 ORDER BY pack, start"):
        parts.append(stored := pack_blob(source.blobs.blob(digest)))
        places[digest] = (name, size, len(stored))
        if (size := size + len(stored)) >= PACK_BYTES:
            target.blobs.packs.put(name, parts)
            name, parts, size = target.blobs.new_pack_name(), [], 0
    if parts:
        target.blobs.packs.put(name, parts)
    return places


def _copy_rows(source: Storage, target: Storage, runs: list[Any], places: dict[bytes, Place]) -> int:
    """Runs are numbered afresh in their old order, in which a parent comes before its forks."""
    db, numbers, checkpoints = target.db, dict[int, int](), 0
    families: dict[int, int] = {}
    for number, id, family, title in runs:
        if not source.catalog.head(number):
            continue
        run = target.catalog.add_run(id, families.get(family), title)
        numbers[number], families[family] = run.number, run.family
        copied_up_to = 0
        while page := source.catalog.whole_rows(number, copied_up_to, _PAGE):
            target.catalog.add_rows(run.number, page)
            checkpoints += len(page)
            copied_up_to = page[-1][0]
    anchors = [row for row in source.db.query("SELECT * FROM anchors") if row[0] in numbers]
    if any(parent is not None and parent not in numbers for _, _, parent, _ in anchors):
        raise WaypostError(f"A fork in {source.location} has lost its parent. Run `waypost verify` there.")
    db.execute_many(
        "INSERT INTO anchors VALUES (?, ?, ?, ?)",
        [(numbers[run], seq, parent and numbers[parent], at) for run, seq, parent, at in anchors],
    )
    marks = [(numbers[run], *rest) for run, *rest in source.db.query("SELECT * FROM marks") if run in numbers]
    db.execute_many("INSERT INTO marks VALUES (?, ?, ?)", marks)
    target.blobs.packs.publish({place[0] for place in places.values()})
    rows = [(digest, *places[digest]) for digest in sorted(places)]
    db.execute_many("INSERT INTO blobs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)
    roots = source.db.query("SELECT * FROM roots")
    db.execute_many("INSERT INTO roots VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", roots)
    db.raise_format(source.db.format())
    faults.reach("copy.before")
    return checkpoints
