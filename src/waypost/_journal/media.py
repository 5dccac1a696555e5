"""A message's images and PDFs are stored once, as blobs. In the record, an empty string keeps each one's place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from waypost._base.media import as_base64, from_base64
from waypost._dialects.reading import media_in
from waypost._journal.records import Record, StoredMedia


def set_media_aside(message: Any, index: int, keep: Callable[[bytes], bytes]) -> tuple[Any, list[StoredMedia]]:
    """The message as its record holds it at `index`, and what was taken out. `keep` stores a blob."""
    stored = []
    for inline in list(media_in(message)):
        data = from_base64(inline.base64)
        if data and as_base64(data) == inline.base64:  # any other would not come back exactly
            stored.append(StoredMedia(index, list(inline.path), inline.prefix, inline.media_type, keep(data)))
            message = with_value(message, inline.path, "")
    return message, stored


def with_media(record: Record, read: Callable[[bytes], bytes]) -> Record:
    """The record with its messages whole again."""
    if not record.media:
        return record
    messages = record.messages.copy()
    for media in record.media:
        text = media.prefix + as_base64(read(media.ref))
        messages[media.message] = with_value(messages[media.message], media.path, text)
    return replace(record, messages=messages)


def with_value(holder: Any, path: Sequence[str | int], value: str) -> Any:
    """A copy that differs at `path`, and shares the rest."""
    if not path:
        return value
    copy = holder.copy()
    copy[path[0]] = with_value(holder[path[0]], path[1:], value)
    return copy
