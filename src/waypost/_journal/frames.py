"""Records as bytes. Neighbouring records are much alike, so a *frame* of them is one zstd stream.

Each record ends a block, so any prefix of a frame can be read. Its checksum continues that of the row
before it, so one pass checks a whole frame, and a missing or misplaced row shows too.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from zlib import crc32

import msgspec
import zstandard

from waypost._base.codec import Decoder, encode
from waypost._base.errors import UsageError
from waypost._journal.records import Record, Stored

MAX_RECORD_BYTES = 256 << 20
_FRAME_RECORDS = 256
_FRAME_BYTES = 1 << 20
# A small window and table: a server may hold a thousand of these compressors. Level -1 builds no Huffman
# table for each small block, which halves the time of a resume and costs 2% in size.
# Each sync leaves the processor's caches cold, so the table is small: twice the size saves 6% and slows a turn.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(-1, window_log=18, hash_log=11, min_match=5)
_END_OF_BLOCK = zstandard.COMPRESSOBJ_FLUSH_BLOCK


class _Unread(Stored):
    """Stands for any array. It has no fields, so the decoder steps over every item."""

    def __bool__(self) -> bool:
        return False


class _Skimmed(Record):
    """Without the two parts that are most of the decoding, and that a fold needs only from its last record."""

    progress: _Unread | None = None  # type: ignore[assignment]
    effects: _Unread | None = None  # type: ignore[assignment]


_decode = Decoder(list[Record])
_skim: Decoder[list[Record]] = Decoder(list[_Skimmed])  # type: ignore[arg-type]


class RecordTooLarge(UsageError):
    """The record would be over `MAX_RECORD_BYTES`."""


class FrameWriter:
    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self._next = 0  # the SEQ that may go on in this frame, or 0 if none may
        self._frame = 0
        self._crc = 0
        self._bytes = 0

    def pack(self, record: Record, new_frame: bool = False) -> tuple[int, int, bytes]:
        """The frame, checksum and body of the record's row. Packing a SEQ again starts a new frame."""
        data = encode(record)
        seq = record.seq
        size = len(data)
        if size > MAX_RECORD_BYTES:
            raise RecordTooLarge(
                f"This checkpoint would add {size >> 20} MB of messages and state; the limit is "
                f"{MAX_RECORD_BYTES >> 20} MB. Keep large data in workspace files."
            )
        if new_frame or seq != self._next or seq - self._frame >= _FRAME_RECORDS or self._bytes >= _FRAME_BYTES:
            self._stream = self._compressor.compressobj()
            self._frame = seq
            self._crc = seq
            self._bytes = 0
        self._next = 0
        body = self._stream.compress(data) + self._stream.flush(_END_OF_BLOCK)
        self._crc = crc32(body, self._crc)
        self._bytes += size
        self._next = seq + 1
        return self._frame, self._crc, body


class _Spare(threading.local):
    def __init__(self) -> None:
        self.writer = FrameWriter()


_spare = _Spare()


def pack_alone(record: Record) -> tuple[int, int, bytes]:
    """As `FrameWriter.pack`, in a frame of its own. Making a writer for it would cost more than the packing."""
    return _spare.writer.pack(record, new_frame=True)


def unpack(seq: int, crcs: tuple[int, ...], bodies: tuple[bytes, ...], *, skim: bool = False) -> list[Record]:
    """The records of a frame that starts at `seq`, up to the first damaged one.

    With `skim`, their `progress` and `effects` are not read, and count as absent.
    """
    decode = _skim if skim else _decode
    try:
        joined = b"".join(bodies)
        if crc32(joined, seq) == crcs[-1]:
            data = zstandard.ZstdDecompressor().decompressobj(write_size=_FRAME_BYTES).decompress(joined)
            records = decode(b"\xdd" + len(bodies).to_bytes(4) + data)
            return records if records[0].seq == seq else []
    except (TypeError, ValueError, zstandard.ZstdError, msgspec.MsgspecError):
        pass
    good = min(sum(1 for _ in _sound(seq, crcs, bodies)), len(bodies) - 1)
    return unpack(seq, crcs[:good], bodies[:good], skim=skim) if good else []


def _sound(crc: int, crcs: tuple[int, ...], bodies: tuple[bytes, ...]) -> Iterator[None]:
    for stored, body in zip(crcs, bodies, strict=True):
        if type(body) is not bytes or (crc := crc32(body, crc)) != stored:
            return
        yield
