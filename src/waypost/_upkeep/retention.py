"""Retention gives up restore points, so that `gc` can take their files. The journal itself stays."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from waypost._journal.reader import Journal, Span
from waypost._journal.records import Record
from waypost._storage import Storage
from waypost._storage.catalog import Point, StoredRun
from waypost._storage.database import PRUNED_FACTS_FORMAT
from waypost._upkeep.roots import inherited_spans


def prune(
    storage: Storage, only: int | None, *, last: int, labelled: bool, seconds: float | None, dry_run: bool
) -> dict[str, list[int]]:
    """Drop the checkpoints, of one run or of all, that no rule keeps. Returns their SEQs by run.

    The rules keep a run's `last` checkpoints, its `labelled` ones, and those of the past `seconds`.
    What a run has inherited from a deleted one is judged as its own history, and goes once no heir keeps it.
    """
    cutoff = math.inf if seconds is None else time.time() - seconds

    def is_kept(found: _RestorePoint, age: int) -> bool:
        return bool(age < last or found.is_rescue or (labelled and found.label) or found.time >= cutoff)

    runs = storage.catalog.all_runs()
    doomed = _unwanted(Journal(storage.catalog), runs, only, is_kept)
    if not dry_run:
        _drop(storage, doomed)
    names = {run.number: run.id or "(deleted)" for run in runs}
    dropped: dict[str, list[int]] = {}
    for found in doomed:
        dropped.setdefault(names[found.point.run], []).append(found.point.seq)
    return dropped


def _unwanted(
    journal: Journal, runs: list[StoredRun], only: int | None, is_kept: Callable[[_RestorePoint, int], bool]
) -> list[_RestorePoint]:
    """Those that no run keeps, in order. `is_kept` is also given how many later ones the run has."""
    deleted = {run.number for run in runs if run.id is None}
    families = {run.family for run in runs if only in (None, run.number)}
    kept: set[Point] = set()
    unwanted: dict[Point, _RestorePoint] = {}
    for run in runs:
        if run.id is None or not run.head or run.family not in families:
            continue
        spans = [span for span in inherited_spans(journal, run.number) if span.run in deleted]
        if only not in (None, run.number):
            kept.update(Point(span.run, seq) for span in spans for seq in range(span.first, span.last + 1))
            continue
        kept.add(Point(run.number, run.head))
        history = list(_restore_points(journal, [*spans, Span(run.number, 1, run.head)]))
        for age, found in enumerate(reversed(history)):
            if is_kept(found, age):
                kept.add(found.point)
            else:
                unwanted[found.point] = found
    return [unwanted[point] for point in sorted(unwanted.keys() - kept)]


class _RestorePoint(NamedTuple):
    point: Point
    is_rescue: bool
    label: str
    time: float
    has_folder_facts: bool


def _drop(storage: Storage, doomed: list[_RestorePoint]) -> None:
    if any(found.has_folder_facts for found in doomed):  # an older release would take their absence for damage
        storage.transaction(lambda: storage.raise_format(PRUNED_FACTS_FORMAT))
    storage.maintenance.drop([found.point for found in doomed])


def _restore_points(journal: Journal, spans: list[Span]) -> Iterator[_RestorePoint]:
    for span in spans:
        dropped = journal.catalog.dropped(*span)
        for record in journal.records(span):
            if record.seq not in dropped:
                point = Point(span.run, record.seq)
                yield _RestorePoint(point, _is_rescue(record), record.label, record.time, bool(record.unsearched))


def _is_rescue(record: Record) -> bool:
    """True if it may hold the only copy of a person's files, which a restore then replaced."""
    progress = record.progress
    if record.kind != "found" or progress is None:
        return False
    return not progress.restoring or progress.tree != progress.restoring[1]  # else the folder was empty
