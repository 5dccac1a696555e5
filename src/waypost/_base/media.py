"""Images and PDFs, in no dialect."""

from __future__ import annotations

import binascii  # quicker to import than base64, and opening a store loads this file
import os
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from waypost._base.descriptors import reading
from waypost._base.errors import UsageError

PDF = "application/pdf"
MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)  # those that all three APIs take
MAX_MEDIA_BYTES = 20 << 20  # as base64, any more would not fit in a request


def media_type_of(data: bytes) -> str | None:
    """One of `MEDIA_TYPES`, as the bytes themselves tell it. Providers refuse an image under another type."""
    import puremagic

    try:
        matches = puremagic.magic_string(data)
    except (puremagic.PureError, ValueError):
        return None
    for match in matches:
        if match.mime_type in MEDIA_TYPES and match.offset >= 0 and _is_borne_out(match.mime_type, data):
            return str(match.mime_type)
    return None


def _is_borne_out(media_type: str, data: bytes) -> bool:
    """Any file may be read, so a first word that looks like a signature is not enough."""
    if media_type == PDF:
        return data.startswith(b"%PDF-")
    if media_type == "image/webp":  # WAV and AVI start in the same way
        return data[8:12] == b"WEBP"
    return b"\0" in data


class Media:
    """An image or a PDF for the model. Give it in a goal or a message, or return it from a tool.

    Args:
        data: The file's bytes.
        media_type: Such as `image/png`. It counts only if the bytes do not tell.
        name: The file's name, which the model may be shown.
    """

    def __init__(self, data: bytes, media_type: str | None = None, name: str = "") -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"Media takes bytes, not a {type(data).__name__}. For a file, use Media.from_path().")
        self.data = bytes(data)
        self.media_type = media_type_of(self.data) or media_type or "application/octet-stream"
        self.name = str(name)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Read the image or PDF in the file `path`. Raises `UsageError` if a model could not be given it."""
        try:
            with reading(path) as file:
                data = file.read(MAX_MEDIA_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read {os.fspath(path)}: {error.strerror}. Check the path.") from None
        media = cls(data, name=Path(path).name)
        check_sendable(media)
        return media

    def __repr__(self) -> str:
        return f"<Media {self.media_type}, {len(self.data)} bytes>"


Part = str | Media | dict[str, Any]  # a dict is a block of the run's dialect that refers to media kept elsewhere


class InlineMedia(Struct, frozen=True):
    """The place of base64 in a block or a message."""

    path: tuple[str | int, ...]
    prefix: str  # what stands before the base64 in that string, as in a data URL
    media_type: str
    base64: str


def in_data_url(path: tuple[str, ...], url: object) -> InlineMedia | None:
    if type(url) is not str or not url.startswith("data:"):
        return None
    head, separator, encoded = url.partition(";base64,")
    if not separator:
        return None
    return InlineMedia(path, head + separator, head.removeprefix("data:").partition(";")[0], encoded)


def as_base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def from_base64(text: str) -> bytes | None:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        return None


def as_data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{as_base64(media.data)}"


def why_unsendable(media: Media) -> str:
    if len(media.data) > MAX_MEDIA_BYTES:
        return f"is over the limit of {MAX_MEDIA_BYTES >> 20} MB"
    if media.media_type not in MEDIA_TYPES or not media.data:
        return "is not a PNG, JPEG, GIF, WebP or PDF"
    return ""


def check_sendable(media: Media) -> None:
    if problem := why_unsendable(media):
        raise UsageError(f"{media.name or 'The attachment'} {problem}. Convert it, or give its path as text.")


def pointer(media_type: str, ref: bytes) -> str:
    """What stands for stored media wherever there is only text. The model can fetch it by this reference."""
    return f"[{media_type}, stored as output:{ref.hex()}]"
