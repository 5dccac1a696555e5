"""The images and documents in a user's messages. Text points to each, and `recall` brings it back."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from waypost._base.media import pointer
from waypost._base.text import clip
from waypost._dialects import Json, text_of
from waypost._dialects.blocks import kind_of, text_in
from waypost._dialects.intake import MEDIA_BLOCKS
from waypost._journal.records import Record

POINTER = re.compile(r"\[[\w/+.-]{1,80}, (?:stored as output:[0-9a-f]{66}|attached to #\d+(?: from \S{1,200})?)\]")


def _own_blocks(message: Any) -> list[Any]:
    """None for a tool's message, whose blocks are its result."""
    content = message.get("content")
    return content if type(content) is list and message.get("role") != "tool" else []


def attachments_in(message: Any) -> list[Json]:
    return [block for block in _own_blocks(message) if kind_of(block) in MEDIA_BLOCKS]


def words_and_pointers(record: Record, at: int, number: int) -> tuple[str, list[str]]:
    """The words of a record's message, with a pointer for each attachment; and the pointers for its results."""
    message = record.messages[at]
    blocks = _own_blocks(message)
    stored = {}
    for_results = []
    for media in record.media:
        if media.message == at and blocks and kind_of(blocks[int(media.path[1])]) in MEDIA_BLOCKS:
            stored[media.path[1]] = pointer(media.media_type, media.ref)
        elif media.message == at:
            for_results.append(pointer(media.media_type, media.ref))
    lines = []
    for place, block in enumerate(blocks):
        if kind_of(block) in MEDIA_BLOCKS:
            lines.append(stored.get(place) or _pointer_by_number(block, number))
        else:
            lines.append(text_in([block]))
    return "\n".join(filter(None, lines)) or text_of(message), for_results


def _pointer_by_number(block: Json, number: int) -> str:
    """For one that is no blob: a URL, a provider's file, or base64 that an older release kept in the message."""
    what = "image" if "image" in kind_of(block) else "document"
    url = re.search(r"https?://[^\s'\"]+", str(block)[:2000])
    source = f" from {clip(url[0], 200)}" if url else ""
    return f"[{what}, attached to #{number}{source}]"


def find_message(records: Iterable[Record], number: int) -> tuple[Record, int] | None:
    """The record that holds message #`number` of a lineage, and its index there."""
    count = 0
    for record in records:
        if record.keyframe:
            count = record.keyframe.carried.get("messages", count)
        if count < number <= count + len(record.messages):
            return record, number - count - 1
        count += len(record.messages)
    return None
