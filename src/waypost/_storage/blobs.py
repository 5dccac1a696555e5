"""Content-addressed, compressed, chunked blobs, kept in immutable packs.

A *ref* is a BLAKE3 hash and one byte of depth. At depth 0 the blob is the content. At depth N it is the
ref, at depth N-1, of the list of the content's chunk hashes: so an edit in a huge file stores one new
chunk at each level.

A pack is synced first, and its blobs enter the index in the transaction of the checkpoint that names
them. So whatever an indexed blob names is indexed too, and a killed writer leaves only an unindexed pack.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any, Protocol

from blake3 import blake3

from waypost._base.errors import StoreDamaged
from waypost._storage.database import Database, placeholders
from waypost._storage.leases import Presence

HASH_BYTES = 32
WHOLE = 256 << 10  # content up to this size is one blob, and no blob is larger
PACK_BYTES = 16 << 20
_CHUNK_BYTES = 64 << 10
_RAW = b"\0"
_ZSTD = b"\1"
_DAMAGED = "damaged:"  # the root whose body has the hashes of damaged blobs

Place = tuple[str, int, int]  # pack, start, length


class Packs(Protocol):
    """Where a store keeps its packs: immutable runs of stored blobs, each with a name."""

    def put(self, name: str, parts: Iterable[bytes]) -> None:
        """Durable on return."""

    def get(self, name: str, start: int, length: int) -> bytes | None:
        """Up to `length` bytes of a pack from `start`, or None if there is no such pack."""

    def delete(self, name: str) -> None:
        """Remove a pack, if it exists."""

    def sizes(self) -> dict[str, int]:
        """Each pack's size in bytes, by name."""

    def publish(self, names: Collection[str]) -> None:
        """Inside the transaction that indexes the packs. Raises if `gc` has given one up."""

    def in_making(self, names: Iterable[str]) -> set[str]:
        """The packs that their writers may yet index. Any other that the index lacks *after* this is a leftover."""

    def forget(self, name: str | None = None) -> bool:
        """Drop this machine's copy of a pack, or of all. True if there was one."""


class Readable(Protocol):
    """A stream of bytes."""

    def read(self, n: int) -> bytes: ...


class Swept(Exception):
    """`gc` removed a blob between a writer finding it and the commit. The writer stores its files afresh."""


class _Codecs(threading.local):
    def __init__(self) -> None:
        import zstandard

        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompressor = zstandard.ZstdDecompressor()


@cache
def _codecs() -> _Codecs:
    """Made at first use, so that opening a store does not import zstandard."""
    return _Codecs()


def pack_blob(data: bytes) -> bytes:
    """A blob as it is stored: compressed, if that makes it smaller."""
    squeezed = _codecs().compress(data)
    return _ZSTD + squeezed if len(squeezed) < len(data) else _RAW + data


def unpack_blob(digest: bytes, stored: bytes) -> bytes | None:
    """The content, or None unless it has the hash that it should."""
    import zstandard

    data = stored[1:]
    if stored[:1] == _ZSTD:
        try:
            if not 0 <= zstandard.frame_content_size(data) <= WHOLE:
                return None
            data = _codecs().decompressor.decompress(data)
        except zstandard.ZstdError:
            return None
    elif stored[:1] != _RAW:
        return None
    return data if blake3(data).digest() == digest else None


def may_be_pack(start: bytes) -> bool:
    """Whether a file that starts so can be a pack, or what a killed writer left of one."""
    return start[:1] in (b"", _RAW, _ZSTD)


def notice_row(pack: str) -> tuple[bytes, str, int, int]:
    """An empty index row that tells `gc` that the pack is finished and holds waste. No content has its hash."""
    return blake3(pack.encode(), derive_key_context="waypost condemned pack").digest(), pack, 0, 0


class BlobReader:
    """Content by ref, given a way to get one blob."""

    def blob(self, digest: bytes) -> bytes:
        """The blob with that hash. Raises `StoreDamaged`."""
        raise NotImplementedError

    def chunks(self, ref: bytes) -> list[bytes]:
        """The hashes of the blobs that make up the content, in order."""
        digest = ref[:HASH_BYTES]
        depth = ref[HASH_BYTES]
        if depth == 0:
            return [digest]
        listed = self.read(digest + bytes([depth - 1]))
        return [listed[start : start + HASH_BYTES] for start in range(0, len(listed), HASH_BYTES)]

    def hashes(self, ref: bytes) -> list[bytes]:
        """Every blob that the content needs, the lists of chunks included."""
        levels = range(ref[HASH_BYTES] + 1)
        return [digest for depth in levels for digest in self.chunks(ref[:HASH_BYTES] + bytes([depth]))]

    def stream(self, ref: bytes) -> Iterator[bytes]:
        """The content, a chunk at a time."""
        return map(self.blob, self.chunks(ref))

    def read(self, ref: bytes) -> bytes:
        """The whole content."""
        return b"".join(self.stream(ref))


class Blobs(BlobReader):
    """The blobs that a store has committed."""

    def __init__(self, db: Database, packs: Packs, presence: Presence) -> None:
        self.db = db
        self.packs = packs
        self._presence = presence

    def place(self, digest: bytes) -> Place | None:
        """Where the index says that a blob is."""
        rows = self.db.query("SELECT pack, start, length FROM blobs WHERE hash = ?", (digest,))
        return rows[0] if rows else None

    def blob(self, digest: bytes) -> bytes:
        tried = None
        refetched = False
        place = self.place(digest)
        while place and place != tried:
            stored = self.packs.get(*place)
            data = unpack_blob(digest, stored) if stored else None
            if data is not None:
                return data
            if stored and not refetched and self.packs.forget(place[0]):  # only this machine's copy may be damaged
                refetched = True
            else:
                tried = place
            place = self.place(digest)  # `gc` may have moved it to a new pack
        problem = f"in pack {place[0]} is damaged" if place else "is missing"
        raise StoreDamaged(f"Blob {digest.hex()[:16]} {problem}. Run `waypost verify` for the last good checkpoint.")

    def missing(self, digests: Iterable[bytes]) -> set[bytes]:
        """Those of the hashes that the index lacks."""
        absent = set(digests)
        wanted = sorted(absent)
        for start in range(0, len(wanted), 256):
            some = wanted[start : start + 256]
            sql = f"SELECT hash FROM blobs WHERE hash IN ({placeholders(some)})"
            absent.difference_update(row[0] for row in self.db.query(sql, some))
        return absent

    def damaged(self) -> set[bytes]:
        """What the last `verify` could not read. They stay indexed, since a backup may bring their packs back."""
        joined = b"".join(body for (body,) in self.db.query("SELECT body FROM roots WHERE name = ?", (_DAMAGED,)))
        return {joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)}

    def note_damaged(self, digests: set[bytes]) -> None:
        """Replace what `damaged` returns."""

        def replace() -> None:
            self.db.execute("DELETE FROM roots WHERE name = ?", (_DAMAGED,))
            if digests:
                row = (_DAMAGED, 0.0, b"", b"", b"".join(digests))
                self.db.execute("INSERT INTO roots VALUES (?, ?, ?, ?, ?)", row)

        if digests != self.damaged():
            self.db.transaction(replace)

    def new_pack_name(self) -> str:
        """It starts with the writer's id, by which `gc` tells a pack in the making from a leftover."""
        return f"{self._presence.announce()}-{os.urandom(8).hex()}"


class Batch(BlobReader):
    """The blobs of the checkpoint in the making. Threads may share it."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self._lock = threading.Lock()
        self._waiting: dict[bytes, bytes] = {}
        self._waiting_bytes = 0
        self._written: dict[bytes, Place] = {}
        self._relied_on: set[bytes] = set()
        self._at_hand: dict[bytes, bytes] = {}
        self._damaged: set[bytes] | None = None  # these are written afresh, which mends all that names them
        self._trusting = True
        self._doubled = False  # it has written a blob that the store has too
        self.used = False

    def put(self, data: bytes, *, reuse: bool = True) -> bytes:
        """Store content and return its ref. Without `reuse` it is written even if the store has it."""
        ref = self.put_all([data], reuse=reuse)[0]
        if ref[:HASH_BYTES] in self._relied_on and not ref[HASH_BYTES]:
            self._at_hand[ref[:HASH_BYTES]] = data  # a listing is read again before the commit, whatever `gc` does
        return ref

    def put_all(self, contents: list[bytes], *, reuse: bool = True) -> list[bytes]:
        """As `put`, for several contents, with one look in the index."""
        digests = iter(self._put_blobs([data for data in contents if len(data) <= WHOLE], reuse))
        return [
            next(digests) + b"\0" if len(data) <= WHOLE else self._put_chunks(_chunker().cut_buf(data), reuse)
            for data in contents
        ]

    def put_stream(self, stream: Readable) -> bytes:
        """Store content of over `WHOLE` bytes, in bounded memory."""
        return self._put_chunks(_chunker().cut_stream(stream), True)

    def _put_chunks(self, chunks: Iterable[Any], reuse: bool) -> bytes:
        digests: list[bytes] = []
        some: list[bytes] = []
        for chunk in chunks:
            some.append(bytes(chunk.data))
            if len(some) == 32:
                digests += self._put_blobs(some, reuse)
                some = []
        ref = self.put(b"".join(digests + self._put_blobs(some, reuse)), reuse=reuse)
        return ref[:HASH_BYTES] + bytes([ref[HASH_BYTES] + 1])

    def _put_blobs(self, contents: list[bytes], reuse: bool) -> list[bytes]:
        self.used = True
        digests = [blake3(data).digest() for data in contents]
        unseen = {digest for digest in digests if digest not in self._waiting and digest not in self._written}
        new = self.blobs.missing(unseen)
        if new != unseen and not (reuse and self._trusting):
            new = unseen
            self._doubled = True
        if self._damaged is None:
            self._damaged = self.blobs.damaged()
        new |= unseen & self._damaged
        packed = {digest: pack_blob(data) for digest, data in zip(digests, contents, strict=True) if digest in new}
        with self._lock:
            self._relied_on |= unseen - new
            self._waiting |= packed
            self._waiting_bytes += sum(map(len, packed.values()))
            if self._waiting_bytes >= PACK_BYTES:
                self.flush()
        return digests

    def rely_on(self, ref: bytes) -> None:
        """Have the commit check that `ref`, and so all that it names, is still in the store."""
        self.used = True
        self._relied_on.add(ref[:HASH_BYTES])

    def blob(self, digest: bytes) -> bytes:
        if digest in self._at_hand:
            return self._at_hand[digest]
        stored = self._waiting.get(digest)
        if stored is None and digest in self._written:
            stored = self.blobs.packs.get(*self._written[digest])
        data = unpack_blob(digest, stored) if stored else None
        return self.blobs.blob(digest) if data is None else data

    def missing(self, digests: Iterable[bytes]) -> set[bytes]:
        """Those of the hashes that neither this batch nor the store has."""
        return self.blobs.missing(d for d in digests if d not in self._waiting and d not in self._written)

    def flush(self) -> None:
        """Make every blob durable. The commit calls this before its transaction."""
        if not self._waiting:
            return
        name = self.blobs.new_pack_name()
        start = 0
        self.blobs.packs.put(name, self._waiting.values())
        for digest, stored in self._waiting.items():
            self._written[digest] = (name, start, len(stored))
            start += len(stored)
        self._waiting = {}
        self._waiting_bytes = 0

    def publish(self) -> None:
        """Index the blobs, inside the commit's transaction."""
        if self.missing(self._relied_on):
            raise Swept
        names = {place[0] for place in self._written.values()}
        self.blobs.packs.publish(names)
        for digest in self._written.keys() & (self._damaged or set()):
            self.blobs.db.execute("DELETE FROM blobs WHERE hash = ?", (digest,))
        rows = [(digest, *self._written[digest]) for digest in sorted(self._written)]
        if self._doubled:  # a pack with no row of its own would pass for one in the making, and outlast its run
            rows += map(notice_row, sorted(names))
        self.blobs.db.execute_many("INSERT INTO blobs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)

    def distrust_store(self) -> None:
        """Until the next commit, write every blob, so that no `gc` can undo it."""
        self._relied_on = set()
        self._trusting = False

    def clear(self) -> None:
        """Start over, once the commit has gone through."""
        self._written = {}
        self._relied_on = set()
        self._trusting = True
        self.used = False
        self._at_hand = {}
        self._doubled = False
        self._damaged = None

    def discard(self) -> None:
        """Remove the packs of a checkpoint that was never tried, so that a refusal leaves nothing behind."""
        for name in {place[0] for place in self._written.values()}:
            self.blobs.packs.delete(name)
        self._waiting = {}
        self._waiting_bytes = 0
        self.clear()


def ref_of(data: bytes) -> bytes:
    """The ref that `Batch.put` would give."""
    levels = 0
    while len(data) > WHOLE:
        data = b"".join(blake3(chunk.data).digest() for chunk in _chunker().cut_buf(data))
        levels += 1
    return blake3(data).digest() + bytes([levels])


def _chunker() -> Any:
    from pyfastcdc import FastCDC

    return FastCDC(_CHUNK_BYTES, max_size=WHOLE)
