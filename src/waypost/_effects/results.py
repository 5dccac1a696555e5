"""What the model is shown of a tool's result."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from waypost._base.errors import UsageError
from waypost._base.secrets import Secrets
from waypost._base.text import sendable
from waypost._base.values import freeze

LEAST_SHOWN = 1000
SHOWN_CHARACTERS = 30_000
_REF = re.compile(r"(?:output:)?([0-9a-f]{66})")


def as_data(value: Any) -> Any:
    """A result as plain data. The effect has happened, so no value may be refused."""
    try:
        return freeze(value, "result")
    except UsageError:
        from pydantic_core import to_jsonable_python

        try:
            return freeze(to_jsonable_python(value, fallback=str, bytes_mode="base64"), "result")
        except Exception:
            return f"<a {type(value).__name__} that cannot be stored>"


def show(value: Any, secrets: Secrets, keep: Callable[[bytes], bytes], limit: int) -> str:
    """A result as text without secrets. A huge or binary one goes to `keep`, and is shown in part."""
    if type(value) is not str and isinstance(value, (bytes, bytearray, memoryview)):
        data = secrets.hide(bytes(value))
        text: str = data.decode(errors="replace")
        if b"\0" in data[:8192] or text.count("\ufffd") > 2 + len(text) // 20:
            return f"[{len(data)} bytes of binary data, starting {data[:48]!r}, stored as output:{keep(data).hex()}]"
    else:
        text = value if type(value) is str else _as_text(value, secrets)
        if secrets.needles or not text.isascii():
            text = sendable(secrets.hide(text))
        data = None
    if len(text) <= limit:
        return text
    ref = keep(data or text.encode()).hex()
    tail = limit // 3
    head = limit - tail - 200  # room for the note, so that showing it again changes nothing
    gap = f"[characters {head} to {len(text) - tail} of {len(text)} are left out; the whole is stored as output:{ref}]"
    return f"{text[:head]}\n{gap}\n{text[-tail:]}"


def _as_text(value: Any, secrets: Secrets) -> str:
    data = "Done." if value is None else secrets.hide(as_data(value))
    return data if type(data) is str else _as_json(data)


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=repr)
    except ValueError:  # an integer too long for Python to print
        return "<a number too large to show>"


def parse_ref(text: str) -> bytes:
    if not (match := _REF.fullmatch(text.strip())):
        raise UsageError(f"{text!r:.90} does not name a stored output. Give the whole 'output:...' reference.")
    return bytes.fromhex(match[1])
