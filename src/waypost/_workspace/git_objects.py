"""Whether a repository on disk still has an object. See `man gitformat-pack`."""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_INDEX_HEADER = b"\xfftOc\0\0\0\2"
_IDS_START = len(_INDEX_HEADER) + 256 * 4
_MOST_ALTERNATE_DEPTH = 5


def missing_objects(objects: Path, ids: Iterable[bytes], depth: int = 0) -> set[bytes]:
    """Those of the binary `ids` that the folder `objects` lacks. A partial clone can fetch any, so it lacks none."""
    if any(objects.glob("pack/*.promisor")):
        return set()
    missing = {id for id in ids if not (objects / id[:1].hex() / id[1:].hex()).exists()}
    for index in objects.glob("pack/*.idx"):
        if missing:
            missing -= _packed_in(index, missing)
    alternates = objects / "info/alternates"
    if missing and depth < _MOST_ALTERNATE_DEPTH and alternates.is_file():
        for line in alternates.read_bytes().splitlines():
            missing = missing_objects(objects / os.fsdecode(line), missing, depth + 1)
    return missing


def _packed_in(index: Path, ids: set[bytes]) -> set[bytes]:
    with (
        contextlib.suppress(OSError, ValueError, struct.error),
        open(index, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[: len(_INDEX_HEADER)] == _INDEX_HEADER:
            return {id for id in ids if _is_listed(data, id)}
    return set()


def _is_listed(data: mmap.mmap, id: bytes) -> bool:
    def id_at(number: int) -> bytes:
        start = _IDS_START + number * len(id)
        return data[start : start + len(id)]

    (count,) = struct.unpack_from(">I", data, _IDS_START - 4)
    return id_at(bisect.bisect_left(range(count), id, key=id_at)) == id
