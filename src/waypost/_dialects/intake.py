"""What a program hands to a run, as plain data of the run's dialect. Anything else is refused by name."""

from __future__ import annotations

import datetime
import os
from typing import Any

from waypost._base.errors import UsageError
from waypost._base.media import Media, Part, check_sendable, from_base64
from waypost._base.text import name_some
from waypost._dialects.base import DIALECTS
from waypost._dialects.blocks import Json, as_dict, kind_of
from waypost._dialects.openai_responses import is_item
from waypost._dialects.reading import dialect_of, inline_media

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MEDIA_BLOCKS = ("image", "document", "image_url", "file", "input_image", "input_file")


def plain(message: Any) -> Any:
    """An SDK object as the provider sent it: unknown fields stay, and what the SDK added goes."""
    if hasattr(message, "model_dump"):
        exclude = _added_by_sdk(message) if type(message).__name__.startswith("Parsed") else None
        message = message.model_dump(exclude_unset=True, by_alias=True, exclude=exclude, warnings=False)
    if type(message) is dict:
        return {key: plain(value) for key, value in message.items()}
    if type(message) is list:
        return [plain(item) for item in message]
    if isinstance(message, datetime.date):  # the SDKs parse dates, which came as text
        return message.isoformat().replace("+00:00", "Z")
    return message


def _added_by_sdk(value: Any) -> dict[Any, Any]:
    """The `parsed` fields that `stream()` and `parse()` put at any depth. Providers refuse to take them back."""
    parts: dict[Any, Any]
    if type(value) is list:
        parts = dict(enumerate(value))
    else:
        parts = {name: getattr(value, name, None) for name in getattr(type(value), "model_fields", ())}
    found: dict[Any, Any] = {}
    for place, part in parts.items():
        if str(place).startswith("parsed"):
            found[place] = True
        elif inner := _added_by_sdk(part):
            found[place] = inner
    return found


def check_message(message: Json, dialect: str | None) -> None:
    """Refuse an object that is no message of `dialect`; or of any, while the run has none."""
    if problem := _why_not_a_message(message):
        raise UsageError(
            f"This object is not a message or reply of {dialect or ', '.join(DIALECTS)}: {problem}. "
            "Append the SDK's whole response; reach other providers through a compatible endpoint."
        )
    if dialect and not DIALECTS[dialect].claims(message):
        check_same_dialect(dialect_of(message), dialect)


def check_same_dialect(found: str | None, dialect: str | None) -> None:
    if found and dialect and found != dialect:
        raise UsageError(
            f"This is in the dialect {found}, and the run's is {dialect}. "
            f"To change provider, open the run with dialect={found!r} and call advance() first."
        )


def _why_not_a_message(message: Json) -> str:
    if "role" not in message:
        if is_item(message):
            return ""
        if kind_of(message):
            return f"its type is {message['type']!r:.60}"
        return f"it has no role, and its fields are {name_some(list(map(str, message))) or 'none'}"
    if message["role"] not in _ROLES:
        return f"its role is {message['role']!r:.60}"
    if "parts" in message or "toolCalls" in message:
        return f"its fields are {name_some(list(map(str, message)))}"
    if type(message.get("tool_calls") or []) is not list:
        return "its tool_calls are not a list"
    content = message.get("content")
    if content is None or type(content) is str or type(content) is bytes:
        return ""
    return _why_not_blocks(content)


def _why_not_blocks(content: Any) -> str:
    if type(content) is not list:
        return f"its content is a {type(content).__name__}"
    for block in content:
        kind = kind_of(block)
        if not kind:
            return f"a block of its content has no type ({block!r:.60})"
        is_known = kind in ("tool_use", "tool_result") or kind.endswith(("_tool_use", "_tool_result"))
        if not is_known and kind.lower().endswith(("call", "result", "tooluse")) and kind != "search_result":
            return f"its content has a block of the type {kind!r:.60}"  # another library's, which no call would answer
    return ""


def parts_of(value: Any, dialect: str | None) -> list[Part] | None:
    """Text, images and documents, given as `Media` or as any provider's or MCP's blocks. None for other values."""
    parts = []
    for item in value if type(value) in (list, tuple) else [value]:
        part = _part_of(item, dialect)
        if part is None:
            return None
        parts.append(part)
    return parts


def _part_of(item: Any, dialect: str | None) -> Part | None:
    if isinstance(item, str | Media):
        return item
    if hasattr(item, "model_dump") and getattr(item, "type", None) in ("text", "image"):
        item = plain(item) | {"type": item.type}
    kind = kind_of(item)
    if kind in ("text", "input_text") and type(item.get("text")) is str:
        return str(item["text"])
    if kind not in MEDIA_BLOCKS:
        return None
    if inline := inline_media(item):
        name = item.get("filename") or item.get("title") or as_dict(item.get("file")).get("filename")
        return _decoded(inline.base64, inline.media_type, name)
    if type(item.get("data")) is str and "mimeType" in item:
        return _decoded(item["data"], item["mimeType"], "")
    is_native = dialect is not None and dialect_of({"role": "user", "content": [item]}) == dialect
    return dict(item) if is_native else None


def _decoded(text: str, media_type: Any, name: Any) -> Media | None:
    data = from_base64("".join(text.split()))
    return None if data is None else Media(data, str(media_type), name or "")


def user_parts(content: Any, what: str, dialect: str | None) -> list[Part]:
    """The parts of a goal or a message, in which a path stands for its file. `what` names it in errors."""
    items = content if type(content) in (list, tuple) else [content]
    parts = parts_of([Media.from_path(item) if isinstance(item, os.PathLike) else item for item in items], dialect)
    parts = [part for part in parts or () if not isinstance(part, str) or part.strip()]
    if not parts:
        raise UsageError(f"The {what} is empty, or is not text. Give text, or a list of text and waypost.Media.")
    for part in parts:
        if isinstance(part, Media):
            check_sendable(part)
    return parts
