"""A run as one file: its journal, the history that it inherits, its family's ledger, and their blobs.

After the magic line come sections, each a letter, a four-byte length and that many bytes: the header (H);
for each journal its outline (J) and its records (R); the blobs (B); and the BLAKE3 hash of all before (E).
The file names no path, so reading it writes nowhere but to the store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import BinaryIO

import msgspec
import zstandard
from blake3 import blake3
from msgspec import Struct

from waypost._base.codec import Decoder, encode
from waypost._base.errors import StoreDamaged
from waypost._journal.frames import MAX_RECORD_BYTES
from waypost._journal.reader import Journal, Span
from waypost._journal.records import Record
from waypost._storage import Storage
from waypost._storage.blobs import HASH_BYTES, Batch, pack_blob, unpack_blob
from waypost._storage.catalog import RunRow
from waypost._upkeep.deleting import ERASED, erased, stand_in
from waypost._upkeep.roots import Reach, covers, frames_of, inherited, trees_of
from waypost._upkeep.run_import import MALFORMED, Arrival, Outline, Refused
from waypost._workspace import trees
from waypost._workspace.git_sanitize import TreeSanitizer

MAGIC = b"\x89waypost run\r\n\x1a\n"
VERSION = 1
MAX_BYTES = 16 << 30
_SECTION_BYTES = MAX_RECORD_BYTES + (8 << 20)
_JOURNAL_BYTES = 1 << 30
_MOST_RECORDS, _MOST_JOURNALS, _MOST_PATHS = 2_000_000, 10_000, 10_000_000
_LIST_BYTES = 128 << 20  # of one folder's listing, or of one file's list of chunks


class Header(Struct):
    version: int
    id: str


def write(storage: Storage, run: RunRow, file: BinaryIO) -> None:
    digest = blake3(MAGIC)
    file.write(MAGIC)
    for letter, data in _sections_of(storage, run):
        for part in (letter + len(data).to_bytes(4), data):
            digest.update(part)
            file.write(part)
    file.write(b"E" + HASH_BYTES.to_bytes(4) + digest.digest())


def _sections_of(storage: Storage, run: RunRow) -> Iterator[tuple[bytes, bytes]]:
    journal, reach, compress = Journal(storage.catalog), Reach(storage.blobs), zstandard.ZstdCompressor().compress
    heads = sorted(storage.catalog.family(run))
    wanted = inherited(journal, run.number) | {run.number: [Span(run.number, 1, dict(heads)[run.number])]}
    places: dict[int, int] = {}
    yield b"H", msgspec.msgpack.encode(Header(VERSION, run.id))
    for number, head in heads:
        whole, dropped = wanted.get(number, []), storage.catalog.dropped(number, 1, head)
        frames: list[bytes] = []
        kept: set[int] = set()
        with_effects: set[int] = set()
        for records in _exported(journal, number, head, whole):
            frames.append(compress(encode(records)))
            for record in records:
                for ref in record.blobs:
                    reach.add(ref, False)
                if record.kind != ERASED:
                    kept.add(record.seq)
                    for tree in () if record.seq in dropped else trees_of(journal, number, record):
                        reach.add(tree, True)
                if record.effects:
                    with_effects.add(record.seq)
        if not kept and not with_effects:
            continue
        places[number], marked = len(places), kept | with_effects
        parents = {seq: (places[at.run], at.seq) for seq, at in storage.catalog.parents(number).items() if seq in kept}
        marks = storage.catalog.marks(number)
        marks = [(name, seq) for name, seq in marks if seq in marked and not name.startswith("label:")]
        yield b"J", encode(Outline(number == run.number, parents, marks, sorted(dropped)))
        yield from ((b"R", frame) for frame in frames)
    for digest in sorted(reach.hashes):
        content = trees.encode_listing([]) if digest == trees.EMPTY[:HASH_BYTES] else storage.blobs.blob(digest)
        yield b"B", digest + pack_blob(content)


def _exported(journal: Journal, run: int, head: int, whole: list[Span]) -> Iterator[list[Record]]:
    """A journal's frames. Outside the `whole` spans, only the ledger is the exported run's business."""
    for span, records in frames_of(journal, run, head):
        lost = range(span.first + len(records), span.last + 1)
        if damaged := next((seq for seq in lost if covers(whole, seq)), None):
            raise StoreDamaged(
                f"Checkpoint {journal.catalog.name(run)}@{damaged} is damaged. "
                "Run `waypost verify`, fork from the last good checkpoint, and export the fork."
            )
        yield [r if covers(whole, r.seq) else erased(r) for r in records] + [stand_in(run, seq) for seq in lost]


class Reader:
    """Reads an archive whose magic line has been taken. Raises `Refused`."""

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self._file, self._max_bytes = file, max_bytes
        self._digest, self._read_bytes, self._journal_bytes = blake3(MAGIC), len(MAGIC), 0
        letter, data = self._section()
        try:
            header = msgspec.msgpack.decode(data if letter == b"H" else b"", type=Header)
        except (msgspec.MsgspecError, ValueError):
            raise Refused("has a damaged header") from None
        if header.version != VERSION:
            raise Refused(f"has version {header.version}, and this waypost reads {VERSION}")
        self.id = header.id
        self.disarmed: list[str] = []  # the paths that `read` has changed

    def _take(self, count: int) -> bytes:
        self._read_bytes += count
        if self._read_bytes > self._max_bytes:
            raise too_large("is", self._max_bytes)
        if count > _SECTION_BYTES or len(data := self._file.read(count)) < count:
            raise Refused("is cut short or damaged")
        return data

    def _section(self) -> tuple[bytes, bytes]:
        start = self._take(5)
        data = self._take(int.from_bytes(start[1:]))
        if start[:1] != b"E":
            self._digest.update(start).update(data)
        return start[:1], data

    def read(self, batch: Batch) -> list[Arrival]:
        """The journals come first in the file, but are taken up last: their snapshots have to be disarmed."""
        journals: list[tuple[bytes, bytes]] = []
        sizes: dict[bytes, int] = {}
        while (section := self._section())[0] != b"E":
            letter, data = section
            if letter in (b"J", b"R"):
                self._count(self._unpacked_size(letter, data))
                journals.append(section)
            elif letter == b"B" and (content := unpack_blob(data[:HASH_BYTES], data[HASH_BYTES:])) is not None:
                sizes[batch.put(content)[:HASH_BYTES]] = len(content)
            else:
                raise self._damaged()
        if section[1] != self._digest.digest() or self._file.read(1):
            raise Refused("fails its checksum")
        contents, disarmer = _Contents(batch, sizes, self._max_bytes), TreeSanitizer(batch)

        def disarmed(tree: bytes) -> bytes:
            if tree[:HASH_BYTES] not in sizes:  # that of a pruned checkpoint; if it is needed, it is missed below
                return tree
            contents.measure(tree)
            return disarmer.tree(tree)

        try:
            arrivals = _arrivals(journals, disarmed)
        except (*MALFORMED, msgspec.MsgspecError, zstandard.ZstdError):
            raise Refused("has a journal that cannot be read") from None
        for arrival in arrivals:
            for tree in arrival.trees:
                contents.measure(tree)
            for ref in arrival.blobs:
                contents.size(ref)
        self.disarmed = sorted(disarmer.paths)
        return arrivals

    def _damaged(self) -> Refused:
        return Refused(f"is damaged before byte {self._read_bytes}")

    def _count(self, size: int) -> None:
        self._journal_bytes += size
        if self._journal_bytes > self._max_bytes:
            raise too_large("has a journal of", self._max_bytes)
        if self._journal_bytes > _JOURNAL_BYTES:
            raise Refused(f"has a journal of over {_JOURNAL_BYTES >> 30} GB")

    def _unpacked_size(self, letter: bytes, data: bytes) -> int:
        try:
            size = len(data) if letter == b"J" else zstandard.frame_content_size(data)
        except zstandard.ZstdError:
            raise self._damaged() from None
        if not 0 < size <= _SECTION_BYTES:
            raise self._damaged()
        return max(size, len(data))


def _arrivals(sections: list[tuple[bytes, bytes]], disarmed: Callable[[bytes], bytes]) -> list[Arrival]:
    arrivals: list[Arrival] = []
    read_outline, read_records, count = Decoder(Outline), Decoder(list[Record]), 0
    for letter, data in sections:
        if letter == b"J":
            arrivals.append(Arrival(read_outline(data), arrivals, disarmed))
        for record in read_records(zstandard.ZstdDecompressor().decompress(data)) if letter == b"R" else ():
            arrivals[-1].add(record)
            count += 1
        if count > _MOST_RECORDS or len(arrivals) > _MOST_JOURNALS:
            raise Refused(f"has more than {_MOST_RECORDS} checkpoints or {_MOST_JOURNALS} runs")
    return arrivals


class TooLarge(Refused):
    """A larger `max_bytes` would let it in."""


def too_large(verb: str, limit: int) -> Refused:
    return TooLarge(f"{verb} over the limit of {limit >> 20} MB" if limit >> 20 else f"{verb} over {limit} bytes")


class _Contents:
    """Checks that the file has all that it names, and that no snapshot unfolds to more than the limit."""

    def __init__(self, batch: Batch, blob_sizes: dict[bytes, int], max_bytes: int) -> None:
        self._batch, self._max_bytes = batch, max_bytes
        self._sizes = {digest + b"\0": size for digest, size in blob_sizes.items()}
        self._trees: dict[bytes, tuple[int, int, int]] = {trees.EMPTY: (0, 0, 0)}
        self._list_bytes = 0

    def _allow_list(self, ref: bytes) -> None:
        self._list_bytes += (size := self.size(ref))
        if size > _LIST_BYTES or self._list_bytes > max(self._max_bytes // 8, _LIST_BYTES):
            raise too_large("has a snapshot of", self._max_bytes)

    def size(self, ref: bytes) -> int:
        if ref not in self._sizes:
            if not 0 < ref[-1] <= 4:
                raise Refused("lacks content that its checkpoints name")
            self._allow_list(ref[:-1] + bytes([ref[-1] - 1]))
            self._sizes[ref] = sum(self.size(digest + b"\0") for digest in self._batch.chunks(ref))
        if self._sizes[ref] > self._max_bytes:
            raise too_large("has a file of", self._max_bytes)
        return self._sizes[ref]

    def measure(self, tree: bytes, depth: int = 0) -> tuple[int, int, int]:
        """The bytes, paths and levels under a folder."""
        if tree not in self._trees and depth <= trees.MAX_DEPTH:
            self._allow_list(tree)
            try:
                entries = trees.listing(self._batch, tree)
            except StoreDamaged:
                raise Refused("has a snapshot with an invalid path") from None
            size, paths, levels = 0, len(entries), 0
            for entry in entries:
                if entry.kind == trees.FOLDER:
                    below = self.measure(entry.ref, depth + 1)
                    size, paths, levels = size + below[0], paths + below[1], max(levels, below[2] + 1)
                elif entry.kind == trees.FILE:
                    if self.size(entry.ref) != entry.size:
                        raise Refused("has a file that is not of its stated size")
                    size += entry.size
            if size > self._max_bytes:
                raise too_large("has a snapshot of", self._max_bytes)
            if paths > _MOST_PATHS:
                raise Refused(f"has a snapshot of over {_MOST_PATHS} paths")
            self._trees[tree] = size, paths, levels
        if depth > trees.MAX_DEPTH or depth + self._trees[tree][2] > trees.MAX_DEPTH:
            raise Refused(f"has a snapshot nested over {trees.MAX_DEPTH} deep")
        return self._trees[tree]
