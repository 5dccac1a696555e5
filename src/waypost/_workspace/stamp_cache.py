"""The file in which one owner leaves its stamps for the next. One that is lost, torn or stale costs only time."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from pathlib import Path

import msgspec

from waypost._base.machine import private_opener
from waypost._workspace.scan import Node

# A checksum, and then a `Node` in MessagePack: five fields, of which the first are an inode and a ref of 33 bytes.
_START = re.compile(rb".{4}\x95([\x00-\x7f]|\xcc.|\xcd.{2}|\xce.{4}|\xcf.{8})\xc4\x21", re.DOTALL)


def load(file: Path, seed: int) -> Node | None:
    """None unless it was saved with the same `seed`."""
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        if _is_cache(file):
            data = file.read_bytes()
            if zlib.crc32(data[4:], seed).to_bytes(4) == data[:4]:
                return msgspec.msgpack.decode(data[4:], type=Node)
    return None


def save(file: Path, seed: int, tree: Node) -> None:
    data = msgspec.msgpack.encode(tree)
    with contextlib.suppress(OSError):
        file.parent.mkdir(0o700, exist_ok=True)
        remove(file)
        with open(file, "xb", buffering=0, opener=private_opener) as opened:
            try:
                opened.write(zlib.crc32(data, seed).to_bytes(4) + data)
            except OSError:
                file.unlink()
                raise


def remove(file: Path) -> None:
    """Only if it is a cache: the store's folder may be one in which the user has files too."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if _is_cache(file):
            file.unlink()


def _is_cache(file: Path) -> bool:
    if os.path.islink(file) or not os.path.isfile(file):
        return False
    with open(file, "rb") as opened:
        return bool(_START.match(opened.read(32)))
