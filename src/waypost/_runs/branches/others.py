"""Whose work a rewind takes back, besides the run's own."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from waypost._base.errors import StoreDamaged
from waypost._base.text import name_some
from waypost._journal.authors import is_anothers, kinds_between_calls
from waypost._journal.notes import ChangedFiles, OthersChanges
from waypost._journal.reader import Journal, Span
from waypost._journal.records import Progress, Record, Setup
from waypost._runs.branches.plan import FolderNow, RewindPlan
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point
from waypost._workspace.git_changes import changed_work, commits_between
from waypost._workspace.git_refs import LoggedCommit, commits_in
from waypost._workspace.git_worktree import WorktreeState


class OthersWork(Struct, frozen=True, kw_only=True):
    """What a rewind takes back that the run did not do itself.

    Attributes:
        run: The other run that did it. None for a person, or a program outside waypost.
        paths: The paths that it changed.
        commits: Its git commits, each a short id and a subject.
    """

    run: str | None
    paths: list[str]
    commits: list[str]


class _Gap(NamedTuple):
    """A time in which someone else changed the folder."""

    began: float
    ended: float
    paths: list[str]  # as in `OthersChanges`
    commits: list[str]

    def among(self, changed: set[str]) -> set[str]:
        """Those of the paths that were changed in this gap."""
        folders = tuple(path for path in self.paths if path.endswith("/"))
        return changed.intersection(self.paths) | {path for path in changed if f"{path}/".startswith(folders)}


def describe_work(work: OthersWork) -> str:
    items = []
    if work.paths:
        items.append(name_some(work.paths, 40))
    if work.commits:
        items.append(f"the commits {name_some(work.commits, 20)}")
    who = f"run {work.run}" if work.run else "a person or another program"
    return f"work by {who}: {'; '.join(items)}"


def others_work(storage: Storage, batch: Batch, head: Point, setup: Setup, plan: RewindPlan) -> list[OthersWork]:
    now = plan.folder
    if now is None or not (plan.restored or plan.worktree.target):
        return []
    journal = Journal(storage.catalog)
    finder = _GapFinder(batch, now, setup, is_private=now.path.is_relative_to(storage.folder))
    gaps = finder.gaps(list(_records_since(journal, head, plan.target.point)), plan.unsaved)
    taken_back = {*changed_work(batch, plan.present, plan.tree), *plan.worktree.changed} - set(plan.in_use)
    taken_back = {path for path in taken_back if "/__pycache__/" not in f"/{path}/"}  # bytecode is nobody's work
    paths = sorted({path for gap in gaps for path in gap.among(taken_back)})
    if not paths:
        return []
    authors = _authors(storage, journal, now, head.run, gaps)
    found = [
        OthersWork(run=id, paths=[path for path in paths if authors.get(path) == id], commits=[])
        for id in sorted({authors[path] for path in paths if path in authors})
    ]
    if unclaimed := [path for path in paths if path not in authors]:
        commits = [commit for gap in gaps if _moves_a_ref(gap, taken_back) for commit in gap.commits]
        found.append(OthersWork(run=None, paths=unclaimed, commits=commits))
    return found


def _moves_a_ref(gap: _Gap, taken_back: set[str]) -> bool:
    return any("/refs/" in path or path.endswith("/HEAD") for path in gap.among(taken_back))


def _spelled(commits: list[LoggedCommit]) -> list[str]:
    return [commit.spelled() for commit in commits]


def _records_since(journal: Journal, head: Point, target: Point) -> Iterator[Record]:
    """The present branch, from the last checkpoint that it shares with the target's."""
    spans = journal.lineage(head)
    shared = [(own, its) for own, its in zip(spans, journal.lineage(target), strict=False) if own[:2] == its[:2]]
    if shared:
        own, its = shared[-1]
        spans = [Span(own.run, min(own.last, its.last), own.last), *spans[len(shared) :]]
    for span in spans:
        if span.run == head.run:  # an ancestor worked in another folder
            yield from (record for record in journal.records(span) if record.progress)


class _GapFinder:
    def __init__(self, batch: Batch, now: FolderNow, setup: Setup, *, is_private: bool) -> None:
        self._batch = batch
        self._now = now
        self._between_calls = kinds_between_calls(setup, is_private=is_private)

    def gaps(self, records: list[Record], unsaved: list[str]) -> list[_Gap]:
        gaps = []
        for earlier, later in pairwise(records):
            assert earlier.progress and later.progress
            if is_anothers(earlier.progress, later, self._between_calls):
                gaps.append(_Gap(earlier.time, later.time, *self._changes(earlier.progress, later)))
            for note in OthersChanges.among(later.notes):
                gaps.append(_Gap(earlier.time, later.time, note.paths, note.commits))
        last = records[-1].progress if records else None
        if unsaved and last:
            commits = commits_between(self._batch, last.tree, self._now.tree)
            commits += self._worktree_commits(last.worktree, None)
            gaps.append(_Gap(records[-1].time, time.time(), unsaved, _spelled(commits)))
        return gaps

    def _changes(self, before: Progress, record: Record) -> tuple[list[str], list[str]]:
        assert record.progress
        try:
            return self._between(before, record.progress)
        except StoreDamaged:  # retention has dropped one of the two
            return [path for note in ChangedFiles.among(record.notes) for path in note.paths], []

    def _between(self, old: Progress, new: Progress) -> tuple[list[str], list[str]]:
        paths = changed_work(self._batch, old.tree, new.tree)
        commits = commits_between(self._batch, old.tree, new.tree)
        if self._now.worktree and old.worktree and new.worktree and old.worktree != new.worktree:
            states = [WorktreeState.load(self._batch, ref) for ref in (old.worktree, new.worktree)]
            paths += self._now.worktree.differences(self._batch, states[0], states[1])
            commits += self._worktree_commits(old.worktree, states[1].reflog_size)
        return paths, _spelled(commits)

    def _worktree_commits(self, old: bytes | None, reflog_end: int | None) -> list[LoggedCommit]:
        if not (self._now.worktree and old):
            return []
        return commits_in(self._now.worktree.reflog()[WorktreeState.load(self._batch, old).reflog_size : reflog_end])


def _authors(storage: Storage, journal: Journal, now: FolderNow, own: int, gaps: list[_Gap]) -> dict[str, str]:
    """By path, another run of this store that changed it in one of the gaps."""
    authors: dict[str, str] = {}
    for number, id in storage.leases.runs_in(now.path):
        last = storage.catalog.head(number)
        with contextlib.suppress(StoreDamaged):
            if number == own or not last or journal.record(Point(number, last)).time < gaps[0].began:
                continue
            for record in journal.records(Span(number, 1, last)):
                if record.kind != "found" and any(gap.began <= record.time <= gap.ended for gap in gaps):
                    authors |= {path: id for note in ChangedFiles.among(record.notes) for path in note.paths}
    return authors
