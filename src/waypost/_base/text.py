"""Small text chores that several layers share."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache

from waypost._base.descriptors import reading
from waypost._base.errors import UsageError

MAX_TEXT_FILE = 64 << 20


def sendable(text: str) -> str:
    """`text` without lone surrogates, which no provider accepts and no terminal prints."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], sendable(text).replace("\r\n", "\n"))


def clip(text: str, limit: int) -> str:
    """The start of `text`, on one line."""
    line = " ".join(text[: limit * 4].split())
    if len(line) <= limit and len(text) <= limit * 4:
        return line
    return line[: limit - 1] + "…"


def name_some(names: Sequence[str], limit: int = 10) -> str:
    """The first few names, with odd ones quoted, and a count of the rest."""
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def _decode(data: bytes, assumed: str, errors: str) -> tuple[str, str]:
    """The text, and the name of its encoding. This is the one place that tells which encoding a file has."""
    import webencodings

    text, encoding = webencodings.decode(data, assumed, errors)
    return text, encoding.name


def decode_typed(data: bytes, *, assumed: str = "utf-8", errors: str = "strict") -> str:
    """Text as any editor saves it: UTF-8 or UTF-16 if a BOM says so, else as `assumed`; with any line ending."""
    text, _ = _decode(data, assumed, errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_before(error: UnicodeDecodeError) -> str:
    """What `decode_typed` had read when it failed."""
    return decode_typed(bytes(error.object[: error.start]).decode(error.encoding).encode())


def spell_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            decimals = 0 if unit == "B" or count >= 100 else 1
            return f"{count:.{decimals}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def utf16_of(data: bytes) -> str | None:
    """The name of the kind of UTF-16 that `data` is in, if it starts with that BOM."""
    return _utf16_of_start(data[:2])


@cache  # a snapshot asks for every file
def _utf16_of_start(start: bytes) -> str | None:
    _, encoding = _decode(start, "utf-8", "ignore")
    return None if encoding == "utf-8" else encoding


def read_typed(path: str | os.PathLike[str], what: str, limit: int = MAX_TEXT_FILE) -> str:
    """Read a file that a person wrote; `what` names it in errors."""
    try:
        with reading(path) as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"The {what} {path} is over the limit of {limit >> 20} MB. Name a smaller file.")
        return decode_typed(data)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = text_before(error).count("\n") + 1
        raise UsageError(f"The {what} {path} is not UTF-8 at line {line}. Save it as UTF-8.") from None
