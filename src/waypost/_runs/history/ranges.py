"""The two ends of a diff, from the one or two references that name it."""

from __future__ import annotations

from typing import NamedTuple

from waypost._base.errors import UsageError
from waypost._journal.markers import TASK_READY
from waypost._journal.reader import Journal
from waypost._runs.history.steps import Branch, Step
from waypost._runs.options import check_id
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point, RunRow
from waypost._workspace.merge import merge_trees
from waypost._workspace.trees import EMPTY


class Range(NamedTuple):
    """The messages and state are those of `points`. The files are `trees`, which need the checkpoints `kept`."""

    points: tuple[Point, Point]
    trees: tuple[bytes, bytes] | None = None  # None for those of the points
    kept: tuple[Point, ...] = ()

    def needs(self) -> tuple[Point, ...]:
        return self.points if self.trees is None else self.kept


def split_reference(reference: str) -> tuple[str, str | None]:
    if not isinstance(reference, str) or reference.endswith("@"):
        raise UsageError(f"{reference!r:.60} names no checkpoint. Write ID, ID@SEQ, ID@LABEL or ID@turn:N.")
    id, _, at = reference.partition("@")
    return id, at or None


def range_of(storage: Storage, batch: Batch, old: str, new: str | None) -> Range:
    """One reference alone names a whole run, one turn or one checkpoint."""
    journal = Journal(storage.catalog)
    id, at = split_reference(old)
    run = storage.catalog.find(check_id(id))
    point = journal.locate(run, at)
    if new is not None:
        other_id, other_at = split_reference(new)
        return Range((point, journal.locate(storage.catalog.find(check_id(other_id)), other_at)))
    if at is None:
        ready = after_set_up(journal, run, point)
        return Range((ready, point)) if ready else _whole(Branch(storage, point))
    if step := named_turn(storage, run, at):
        return range_of_step(storage, batch, step)
    return Range((predecessor(journal, point), point))


def after_set_up(journal: Journal, run: RunRow, point: Point) -> Point | None:
    """For an evaluation's attempt: what came before this checkpoint is the task's set-up, and not the agent's work."""
    return journal.latest_in(journal.lineage(point), journal.catalog.marked(run, f"label:{TASK_READY}"))


def _whole(branch: Branch) -> Range:
    points = (branch.start, branch.head)
    if branch.first is None or branch.latest is None:
        return Range(points)
    return Range(points, (branch.first.tree, branch.latest.tree), (branch.first.point, branch.head))


def named_turn(storage: Storage, run: RunRow, at: int | str) -> Step | None:
    """None unless `at` is `turn:N`."""
    if not (isinstance(at, str) and at.startswith("turn:")):
        return None
    journal = Journal(storage.catalog)
    point = journal.locate(run, at)
    number = int(at.removeprefix("turn:"))
    step = Branch(storage, point, last_turns=1).turn(number)
    if step is None:
        raise UsageError(f"Run {run.id} has no turn {number} to look at alone. `waypost log {run.id}` lists the turns.")
    return step


def predecessor(journal: Journal, point: Point) -> Point:
    """The checkpoint that the run's folder was at before this one. The first is its own."""
    if point.seq > 1:
        return Point(point.run, point.seq - 1)
    return journal.catalog.anchor(point, branching=True)[1] or point


def range_of_step(storage: Storage, batch: Batch, step: Step) -> Range:
    points = (step.before or step.last, step.last)
    if not step.stretches:
        return Range(points, (EMPTY, EMPTY), ())
    first = step.stretches[0].old.files(batch)
    last = step.stretches[-1].new.files(batch)
    kept = tuple(end.point for stretch in step.stretches for end in (stretch.old, stretch.new))
    if len(step.stretches) == 1 or is_dropped(storage, kept):
        return Range(points, (first, last), kept)
    # Someone else changed files in the middle of the turn. Start from what there would be without the turn.
    without = last
    for stretch in reversed(step.stretches):
        merged = merge_trees(batch, stretch.new.files(batch), without, stretch.old.files(batch))
        if merged.conflicts:
            return Range(points, (first, last), kept)
        without = merged.tree
    return Range(points, (without, last), kept)


def is_dropped(storage: Storage, points: tuple[Point, ...]) -> bool:
    return any(storage.catalog.dropped(run, seq, seq) for run, seq in points)
