"""What git's index has staged, without the file times that `git status` refreshes. See `man gitformat-index`."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

_INTENT_TO_ADD = 0x2000
SUBMODULE = 0o160000


class Staged(NamedTuple):
    path: bytes
    mode: int
    id: bytes
    stage: int  # nonzero in a conflict
    is_intent: bool  # `git add -N`


def id_bytes_of(config: bytes) -> int:
    """The length of an object id in the repository that has this config."""
    return 32 if re.search(rb"(?im)^\s*objectformat\s*=\s*sha256", config) else 20


def staged_in(index: bytes, id_bytes: int) -> list[Staged] | None:
    """None if it is not an index of version 2, 3 or 4. An index that does not exist has nothing staged."""
    if not index:
        return []
    try:
        signature, version, count = struct.unpack_from(">4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            return None
        return _read_entries(index, version, count, struct.Struct(f">24xI12x{id_bytes}sH"))
    except (struct.error, ValueError, IndexError):
        return None


def stages_the_same(one: bytes, other: bytes, id_bytes: int) -> bool:
    if one == other:
        return True
    staged = staged_in(one, id_bytes)
    return staged is not None and staged == staged_in(other, id_bytes)


def _read_entries(index: bytes, version: int, count: int, header: struct.Struct) -> list[Staged]:
    entries = []
    path = b""
    at = 12
    for _ in range(count):
        start = at
        mode, id, flags = header.unpack_from(index, at)
        at += header.size
        more_flags = 0
        if flags & 0x4000:
            more_flags = int.from_bytes(index[at : at + 2])
            at += 2
        shared = b""
        if version == 4:  # a path is the last one, less so many bytes, plus its own ending
            dropped, at = _read_number(index, at)
            shared = path[: len(path) - dropped]
        end = index.index(b"\0", at)
        path = shared + index[at:end]
        at = end + 1
        if version != 4:
            at += (start - at) % 8
        entries.append(Staged(path, mode, id, flags >> 12 & 3, bool(more_flags & _INTENT_TO_ADD)))
    return entries


def _read_number(index: bytes, at: int) -> tuple[int, int]:
    """A number of variable width, and where it ends."""
    number = index[at] & 0x7F
    while index[at] & 0x80:
        at += 1
        number = (number + 1) << 7 | index[at] & 0x7F
    return number, at + 1
