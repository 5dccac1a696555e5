"""What is in use: the blobs that checkpoints name, and those that other features have asked to keep."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from waypost._base.errors import StoreDamaged
from waypost._journal.reader import Journal, Span
from waypost._journal.records import Attachment, Progress, Record, roots
from waypost._storage import Storage
from waypost._storage.blobs import BlobReader
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.file_times import load_layer
from waypost._workspace.git_worktree import WorktreeState


def added_roots(storage: Storage) -> Iterator[tuple[str, bytes, bool]]:
    """Each ref that a named root keeps: the name, the ref, and whether it is a tree."""
    for root in storage.roots.list_roots():
        yield from ((root.name, ref, True) for ref in root.trees)
        yield from ((root.name, ref, False) for ref in root.blobs)


def trees_of(journal: Journal, run: int, record: Record) -> list[bytes]:
    """The trees that restoring a checkpoint may need."""
    return roots(with_progress(journal, run, record))[0]


def with_progress(journal: Journal, run: int, record: Record) -> Record:
    """The record that says where a checkpoint stands. For a fork, that is its parent's."""
    while record.kind == "fork":
        parent = journal.catalog.anchor(Point(run, record.seq))[1]
        if parent is None or parent.run >= run:
            raise StoreDamaged(f"The start of {journal.catalog.name(run)} is missing. Run `waypost verify`.")
        run = parent.run
        record = journal.record(parent)
    return record


def lasting_blobs(record: Record) -> list[bytes]:
    """Those that a pruned checkpoint keeps too. What describes the folder stays only while `FolderFacts` finds it."""
    if not record.unsearched:
        return list(record.blobs)
    return list(Counter(record.blobs) - Counter(record.unsearched))  # a tool's output may have the same bytes


class FolderFacts:
    """Finds the blobs that a restore needs besides the tree: a linked worktree's state, and the files' times."""

    def __init__(self, blobs: BlobReader) -> None:
        self._blobs = blobs
        self._seen: set[bytes] = set()

    def new_in(self, progress: Progress | None) -> Iterator[bytes]:
        """Those that it has not given before. Raises `StoreDamaged` at the first that it cannot read."""
        if progress:
            yield from self.new_times(progress)
            for ref in (progress.worktree, *(progress.worktree_move or ())):
                if ref and ref not in self._seen:
                    yield from (ref, *WorktreeState.load(self._blobs, ref).refs())
                    self._seen.add(ref)

    def new_times(self, progress: Progress | None) -> Iterator[bytes]:
        """A checkpoint without files needs none. One that came as JSON may name times that the store never had."""
        ref = progress.times if progress and progress.tree else None
        while ref and ref not in self._seen:
            under = load_layer(self._blobs, ref).under
            self._seen.add(ref)
            yield ref
            ref = under


def attached(record: Record) -> list[bytes]:
    """The refs of the images and PDFs that wait in the checkpoint's inbox."""
    if record.progress is None:
        return []
    return [part.ref for _, parts in record.progress.inbox_parts for part in parts if isinstance(part, Attachment)]


def named_by(journal: Journal, span: Span) -> Iterator[tuple[bytes, bool]]:
    """Each ref that the span's checkpoints keep, and whether it is a tree."""
    dropped = journal.catalog.dropped(*span)
    facts = FolderFacts(journal.catalog.blobs)
    for record in journal.records(span):
        yield from ((ref, False) for ref in lasting_blobs(record))
        if record.seq not in dropped:
            standing = with_progress(journal, span.run, record)
            yield from ((tree, True) for tree in roots(standing)[0])
            yield from ((ref, False) for ref in facts.new_in(standing.progress))


class Reach:
    """The hashes of all the blobs under the refs that it is given."""

    def __init__(self, blobs: BlobReader) -> None:
        self._blobs = blobs
        self._trees: set[bytes] = set()  # apart from `hashes`, since a file may have the bytes of a listing
        self._chunked: set[bytes] = set()
        self.hashes: set[bytes] = set()

    def copy(self) -> Reach:
        """One that has all that this one has, and goes on by itself."""
        other = Reach(self._blobs)
        other._trees = self._trees.copy()
        other._chunked = self._chunked.copy()
        other.hashes = self.hashes.copy()
        return other

    def add(self, ref: bytes, is_tree: bool) -> None:
        """Add the blobs of one content, or of a folder and all under it."""
        if not is_tree:
            self._add_content(ref)
            return
        # Nothing counts as visited until all under it is marked: a walk that a lost connection ends is run again.
        folders = [ref]
        walked = set()
        while folders:
            folder = folders.pop()
            if folder in self._trees or folder in walked:
                continue
            walked.add(folder)
            self._add_content(folder)
            for entry in trees.entries_of(self._blobs, folder):
                if entry.kind == trees.FOLDER:
                    folders.append(entry.ref)
                elif entry.kind == trees.FILE:
                    self._add_content(entry.ref)
        self._trees |= walked

    def _add_content(self, ref: bytes) -> None:
        if not ref[-1]:
            self.hashes.add(ref[:-1])
        elif ref not in self._chunked:
            self.hashes.update(self._blobs.hashes(ref))
            self._chunked.add(ref)


def inherited(journal: Journal, run: int) -> dict[int, list[Span]]:
    """By ancestor, the checkpoints that lead to any of this run's, on any of its branches. None overlap."""
    parents = {parent for parent in journal.catalog.parents(run).values() if parent.run != run}
    return merged([span for parent in parents for span in journal.lineage(parent)])


def inherited_spans(journal: Journal, run: int) -> list[Span]:
    """What `inherited` finds, in one list."""
    return [span for spans in inherited(journal, run).values() for span in spans]


def merged(spans: list[Span]) -> dict[int, list[Span]]:
    """By run, the same checkpoints in as few spans as can hold them."""
    by_run: dict[int, list[Span]] = {}
    for span in sorted(spans):
        kept = by_run.setdefault(span.run, [])
        if kept and span.first <= kept[-1].last + 1:
            kept[-1] = Span(span.run, kept[-1].first, max(span.last, kept[-1].last))
        else:
            kept.append(span)
    return by_run


def covers(spans: list[Span], seq: int) -> bool:
    """Whether any of the spans, which are of one run, has that SEQ."""
    return any(span.first <= seq <= span.last for span in spans)


def frames_of(journal: Journal, run: int, head: int) -> Iterator[tuple[Span, list[Record]]]:
    """Each frame of a run with the records that can be read, which are its first. Damage does not stop this."""
    starts = sorted(journal.catalog.frame_starts(run, head) | {1})
    for first, after in zip(starts, [*starts[1:], head + 1], strict=True):
        span = Span(run, first, after - 1)
        records: list[Record] = []
        with contextlib.suppress(StoreDamaged):
            for some in journal.frames(span):
                records += some
        with contextlib.suppress(StoreDamaged):  # a row that the database cannot give spoils its whole page
            for seq in range(first + len(records), after):
                records.append(journal.record(Point(run, seq)))
        yield span, records
