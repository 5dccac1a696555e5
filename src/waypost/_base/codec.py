"""MessagePack for records, with extensions for the two things it lacks: lone surrogates and big integers."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct, msgpack

T = TypeVar("T")
_ODD_TEXT = 1
_BIG_INTEGER = 2
_encode = msgpack.Encoder().encode


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except (UnicodeEncodeError, OverflowError):
        return _encode(_escape(value))


def _escape(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return msgpack.Ext(_ODD_TEXT, value.encode(errors="surrogatepass"))
    elif type(value) is int and not -(2**63) <= value < 2**64:
        return msgpack.Ext(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    elif isinstance(value, dict):
        # A map written by hand, because an extension cannot be the key of a Python dict.
        parts = [_encode(_escape(part)) for pair in value.items() for part in pair]
        return msgspec.Raw(b"\xdf" + len(value).to_bytes(4) + b"".join(parts))
    elif isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    elif isinstance(value, Struct):  # stored structs are all array-like
        return [_escape(item) for item in msgspec.structs.astuple(value)]
    return value


def _unescape(code: int, data: memoryview) -> Any:
    if code == _ODD_TEXT:
        return bytes(data).decode(errors="surrogatepass")
    if code == _BIG_INTEGER:
        return int.from_bytes(data, signed=True)
    raise ValueError(f"unknown extension {code}")


class Decoder(Generic[T]):
    """Reads data of one type. Nothing in the data can name a class or run code."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._typed = msgpack.Decoder(kind, ext_hook=_unescape).decode

    def __call__(self, data: bytes) -> T:
        try:
            return self._typed(data)
        except msgspec.ValidationError:  # an extension stands where a typed str or int is due
            return msgspec.convert(msgpack.decode(data, ext_hook=_unescape), self._kind)
