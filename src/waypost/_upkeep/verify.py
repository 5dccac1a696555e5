"""`verify`: read every byte of a store, and follow every link."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from waypost._base.errors import StoreDamaged, WaypostError
from waypost._journal.reader import Journal, Span
from waypost._journal.records import Record
from waypost._storage import Storage
from waypost._storage.blobs import HASH_BYTES, unpack_blob
from waypost._storage.catalog import SEQS, Point, StoredRun
from waypost._storage.maintenance import RawRow
from waypost._upkeep import lock
from waypost._upkeep.deleting import ERASED
from waypost._upkeep.roots import FolderFacts, added_roots, attached, frames_of, lasting_blobs, trees_of, with_progress
from waypost._workspace import trees


class Damage(Struct, frozen=True, kw_only=True):
    """One fault that `Store.verify` found.

    Attributes:
        problem: What is wrong.
        run: The run's id. None for a fault in the store as a whole, or in what is left of a deleted run.
        checkpoints: The SEQs that it spoils.
    """

    problem: str
    run: str | None = None
    checkpoints: list[int] = []


class StoreVerdict(Struct, frozen=True, kw_only=True):
    """What `Store.verify` found.

    Attributes:
        ok: Whether nothing is damaged.
        runs: How many runs were checked.
        checkpoints: How many checkpoints.
        blobs: How many blobs.
        damage: The faults.
        last_good: For each damaged run, the latest SEQ that can be forked from, if there is one.
    """

    ok: bool
    runs: int
    checkpoints: int
    blobs: int
    damage: list[Damage]
    last_good: dict[str, int | None]


def verify(storage: Storage) -> StoreVerdict:
    """Check the whole store. Runs may be at work meanwhile."""
    with lock.alone(storage, if_writable=True):
        check = _Check(storage)
        for step in (check.database, check.packs, check.runs, check.roots):
            try:
                step()
            except StoreDamaged as error:
                check.damage.append(Damage(problem=str(error).partition(". Run `waypost verify`")[0]))
    return StoreVerdict(
        ok=not check.damage,
        runs=check.run_count,
        checkpoints=check.checkpoint_count,
        blobs=len(check.sound),
        damage=check.damage,
        last_good=check.last_good,
    )


class _Walk(Struct):
    """What the check of one run knows as it goes from checkpoint to checkpoint."""

    run: StoredRun
    anchors: dict[int, Point | None]
    dropped: set[int]
    marks: set[tuple[str, int]]
    broken_by: str = ""  # why the context of the checkpoint before cannot be rebuilt
    last_good: int | None = None


class _Check:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._catalog = storage.catalog
        self._maintenance = storage.maintenance
        self._journal = Journal(storage.catalog)
        self.damage: list[Damage] = []
        self.last_good: dict[str, int | None] = {}
        self.run_count = 0
        self.checkpoint_count = 0
        self.sound: dict[bytes, int] = {}  # the blobs that have their hash, with their sizes
        self._sizes: dict[bytes, int | None] = {}
        self._faults: dict[bytes, str] = {}  # by tree: its first path that cannot be restored, or ""
        self._foldable: dict[int, set[int]] = {}
        self._unreadable: set[Point] = set()
        self._facts = FolderFacts(storage.blobs)

    def database(self) -> None:
        """Check the engine's own files, and that every row belongs to a run."""
        for problem in self._maintenance.check_database():
            self.damage.append(Damage(problem=f"the database: {problem}"))
        # One transaction, because a run and its first rows may be committed at any moment.
        for table in self._storage.transaction(self._maintenance.tables_with_strays):
            self.damage.append(Damage(problem=f"the {table} table has rows of a run that the store does not have"))

    def packs(self) -> None:
        """Read every blob, and check it against its hash."""
        self._storage.blobs.packs.forget()
        bad: dict[bytes, str] = {}
        for digest, pack, start, length in self._maintenance.indexed_blobs():
            try:
                stored = self._storage.blobs.packs.get(pack, start, length)
            except (OSError, TypeError, ValueError, OverflowError, MemoryError):  # a failing disk, or a garbled row
                stored = None
            data = unpack_blob(digest, stored) if stored else None
            if data is not None:
                self.sound[digest] = len(data)
            else:
                bad[digest] = pack
        with contextlib.suppress(WaypostError):  # a store that cannot be written has no writers to warn
            self._storage.blobs.note_damaged(
                {digest for digest in bad if type(digest) is bytes and len(digest) == HASH_BYTES}
            )
        present = self._storage.blobs.packs.sizes() if bad else {}
        for pack, count in Counter(bad.values()).items():
            problem = f"has {count} damaged blob(s)" if pack in present else f"is missing, with {count} blob(s)"
            self.damage.append(Damage(problem=f"pack {pack} {problem}"))

    def roots(self) -> None:
        """Check that the named roots have all their content."""
        for owner, ref, is_tree in added_roots(self._storage):
            is_damaged = bool(self._fault_in(ref)) if is_tree else self._size(ref) is None
            if is_damaged:
                self.damage.append(Damage(problem=f"the content of {owner} is damaged or missing"))

    def runs(self) -> None:
        """Check every checkpoint: its record, its link to the one before, and all that it names."""
        for run in self._catalog.all_runs():
            # What names a checkpoint is read first, so that it cannot be newer than the head.
            named = [seq for _, seq in self._catalog.marks(run.number)]
            named += self._catalog.anchors(run.number)
            head = max([self._catalog.head(run.number), *(seq for seq in named if 0 < seq < SEQS)])
            if head:
                self._run(replace(run, head=head))

    def _run(self, run: StoredRun) -> None:
        walk = _Walk(
            run,
            anchors=self._catalog.anchors(run.number),
            dropped=self._catalog.dropped(run.number, 1, run.head),
            marks=set(self._catalog.marks(run.number)),
        )
        self._foldable[run.number] = set()
        problems: dict[str, list[int]] = {}
        for span, records in frames_of(self._journal, run.number, run.head):
            rows = self._sound_rows(Span(run.number, span.first, span.first + len(records) - 1))
            for record in records:
                if problem := self._checkpoint_problem(walk, record, rows.get(record.seq)):
                    problems.setdefault(problem, []).append(record.seq)
            if lost := range(span.first + len(records), span.last + 1):
                walk.broken_by = f"the record of checkpoint {lost[0]} fails its checksum or is missing"
                problems.setdefault(walk.broken_by, []).extend(lost[:100_000])
        self.checkpoint_count += run.head
        prefix = "a deleted run: " if run.id is None else ""
        for problem, seqs in problems.items():
            self.damage.append(Damage(problem=prefix + problem, run=run.id, checkpoints=seqs))
        if run.id is not None:
            self.run_count += 1
            if problems:
                self.last_good[run.id] = walk.last_good

    def _checkpoint_problem(self, walk: _Walk, record: Record, row: RawRow | None) -> str:
        """What is wrong with one checkpoint, or "". `row` is None if it fails its own checksum."""
        number = walk.run.number
        if record.kind == ERASED:
            return self._outputs_problem(record)
        walk.broken_by = self._link_problem(number, record, walk.anchors, walk.broken_by)
        if not walk.broken_by:  # a fold reads its images, so the rest of the context is lost with one
            walk.broken_by = self._media_problem([media.ref for media in record.media])
        if walk.broken_by:
            # `gc` may be erasing a deleted run. If a fork needs this part of it, that is reported for the fork.
            return walk.broken_by if walk.run.id else ""
        self._foldable[number].add(record.seq)  # even without a sound row, those after it can still be read
        if row is None:
            self._unreadable.add(Point(number, record.seq))
            return f"the record of checkpoint {record.seq} fails its checksum"
        problem = (
            self._row_problem(record, row, walk.marks)
            or self._media_problem(attached(record))
            or self._outputs_problem(record)
        )
        if problem or record.seq in walk.dropped:
            return problem
        problem = self._files_problem(number, record)
        if not problem:
            walk.last_good = record.seq
        return problem

    def _sound_rows(self, span: Span) -> dict[int, RawRow]:
        """By SEQ, the rows of a frame whose own checksums hold. A read checks only the last."""
        found = {}
        crc = span.first
        for row in self._maintenance.raw_rows(*span):
            crc = crc32(row.body, crc)
            if crc == row.crc and row.frame == span.first:
                found[row.seq] = row
        return found

    def _link_problem(self, run: int, record: Record, anchors: dict[int, Point | None], earlier: str) -> str:
        """Why the record's context cannot be rebuilt. `earlier` says the same of the record before it."""
        seq = record.seq
        parent = anchors.get(seq)
        stands_alone = record.kind == "create" or record.keyframe is not None
        has_parent = record.kind in ("fork", "rewind") and bool(record.source)
        should_be_anchor = stands_alone or has_parent
        if has_parent != (parent is not None) or (seq > 1 and (seq in anchors) != should_be_anchor):
            return f"the link from checkpoint {seq} to its parent is wrong or missing"
        if parent:
            is_readable = parent.seq in self._foldable.get(parent.run, ()) and parent not in self._unreadable
            if parent < (run, seq) and is_readable:
                return ""
            return f"checkpoint {seq} goes on from {record.source}, which is damaged or missing"
        if stands_alone or seq - 1 in self._foldable[run]:
            return ""
        return earlier or f"the checkpoint before {seq} is missing"

    def _row_problem(self, record: Record, row: RawRow, marks: set[tuple[str, int]]) -> str:
        listed = (row.time, row.turn, row.status)
        if record.progress and listed != (record.time, record.progress.turn, record.progress.status):
            return f"the time, turn or status listed for checkpoint {record.seq} is not that of its record"
        if record.label and (f"label:{record.label}", record.seq) not in marks:
            return f"the label {record.label!r} is missing from the index"
        return ""

    def _media_problem(self, refs: list[bytes]) -> str:
        lost = next((ref for ref in refs if self._size(ref) is None), None)
        return f"the image or PDF output:{lost.hex()} is damaged or missing" if lost else ""

    def _outputs_problem(self, record: Record) -> str:
        lost = next((ref for ref in lasting_blobs(record) if self._size(ref) is None), None)
        return f"the tool output output:{lost.hex()} is damaged or missing" if lost else ""

    def _files_problem(self, run: int, record: Record) -> str:
        for tree in trees_of(self._journal, run, record):
            if fault := self._fault_in(tree):
                path = fault.strip("/")
                where = f"{path!r} in " if path else ""
                return f"{where}the snapshot is damaged or missing"
        if not self._has_folder_facts(with_progress(self._journal, run, record)):
            return "the state of the git worktree, or the files' times, is damaged or missing"
        return ""

    def _has_folder_facts(self, record: Record) -> bool:
        with contextlib.suppress(StoreDamaged):
            if all(self._size(ref) is not None for ref in self._facts.new_in(record.progress)):
                return True
        self._facts = FolderFacts(self._storage.blobs)  # or it would not look at them again for the next checkpoint
        return False

    def _fault_in(self, tree: bytes, depth: int = 0) -> str:
        if tree not in self._faults:
            self._faults[tree] = self._first_fault(tree, depth)
        return self._faults[tree]

    def _first_fault(self, tree: bytes, depth: int) -> str:
        if depth > trees.MAX_DEPTH or (tree != trees.EMPTY and self._size(tree) is None):
            return "/"
        try:
            entries = trees.entries_of(self._storage.blobs, tree)
        except StoreDamaged:
            return "/"
        for entry in entries:
            if entry.kind == trees.FILE and self._size(entry.ref) != entry.size:
                return "/" + os.fsdecode(entry.name)
            fault = self._fault_in(entry.ref, depth + 1) if entry.kind == trees.FOLDER else ""
            if fault:
                return "/" + os.fsdecode(entry.name) + fault
        return ""

    def _size(self, ref: bytes) -> int | None:
        """The content's size, if all of it is sound."""
        if not ref[-1]:
            return self._blob_size(ref[:-1])
        if ref not in self._sizes:
            try:
                sizes = [self._blob_size(digest) for digest in self._storage.blobs.chunks(ref)]
            except (StoreDamaged, OSError):
                sizes = [None]
            self._sizes[ref] = None if None in sizes else sum(filter(None, sizes))
        return self._sizes[ref]

    def _blob_size(self, digest: bytes) -> int | None:
        if digest not in self.sound:  # a live run may have stored it since the packs were read
            try:
                self.sound[digest] = len(self._storage.blobs.blob(digest))
            except (StoreDamaged, OSError, TypeError, ValueError, OverflowError, MemoryError):
                return None
        return self.sound[digest]
