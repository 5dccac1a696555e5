"""Values that must never reach the store, and the placeholders that stand in for them."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from waypost._base.errors import UsageError, warn
from waypost._base.text import name_some, read_typed, utf16_of

PROVIDER_KEYS = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "AZURE_OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_API_KEY",
    "RUNLOOP_API_KEY",
)
SHORTEST_PROVIDER_KEY = 16  # shorter ones are the dummies that local servers take
SHORTEST = 8  # replacing a shorter value would garble ordinary text

SecretSource = Mapping[str, str] | str | os.PathLike[str]


def read_env_file(path: str | os.PathLike[str]) -> dict[str, str]:
    from dotenv.parser import parse_stream

    values = {}
    for binding in parse_stream(io.StringIO(read_typed(path, "env file"))):
        if binding.error or (binding.key and binding.value is None):
            text = binding.original.string
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise UsageError(f"Line {line} of the env file {path} is not NAME=VALUE. Correct it, or start it with #.")
        if binding.key and binding.value:
            values[binding.key] = binding.value
    return values


def registered(source: SecretSource | None) -> dict[str, str]:
    """The user's secrets by name, from a mapping or from the path of a `.env` file."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        for name, value in source.items():
            if not isinstance(value, str) or len(value) < SHORTEST:
                raise UsageError(f"The secret {name} must be text of {SHORTEST} characters or more. Check its value.")
        return dict(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError("secrets must be a mapping of names to values, or the path of a .env file.")
    values = read_env_file(source)
    short = [name for name, value in values.items() if len(value) < SHORTEST]
    if short:
        warn(f"Not treated as secrets, being under {SHORTEST} characters: {name_some(short)} in {source}.")
    return {name: value for name, value in values.items() if name not in short}


def as_in(content: bytes, texts: Sequence[bytes]) -> Sequence[bytes]:
    """The forms that `texts` can have in content that starts so: in UTF-16 too, after its byte order mark."""
    encoding = utf16_of(content)
    if not encoding:
        return texts
    return [*texts, *(os.fsdecode(text).encode(encoding, "surrogatepass") for text in texts)]


def _placeholder(name: str, values: Iterable[str]) -> str:
    """It holds no secret itself, as it would for the password `password`. So hiding twice is as hiding once."""
    for value in values:
        name = name.replace(value, "…")
    return f"[secret:{name}]"


class Secrets:
    """The registered values, and the provider keys that the environment holds now."""

    def __init__(self, values: Mapping[str, str]) -> None:
        import json  # slow to import, and opening a store does not need it

        keys = [(name, os.environ.get(name, "").strip()) for name in PROVIDER_KEYS]
        self._named = [*values.items(), *(key for key in keys if len(key[1]) >= SHORTEST_PROVIDER_KEY)]
        self.names = {name for name, _ in self._named}
        forms = {quote(value)[1:-1]: name for name, value in self._named for quote in (json.dumps, repr)}
        forms |= {form: name for name, value in self._named for form in (value.replace("\n", "\r\n"), value)}
        # Longest first, so that a secret which holds another is replaced whole.
        self._forms = [(form, _placeholder(forms[form], forms)) for form in sorted(forms, key=len, reverse=True)]
        self.needles = [os.fsencode(form) for form, _ in self._forms]

    def by_name(self) -> dict[str, str]:
        return dict(self._named)

    def fingerprint(self) -> int:
        """Changes with the set of secrets, and is too short to give one away."""
        return zlib.crc32(b"\0".join(self.needles))

    def hide(self, value: Any) -> Any:
        """Plain data with every secret replaced by its placeholder."""
        if not self._forms:
            return value
        if isinstance(value, str):
            for form, placeholder in self._forms:
                value = value.replace(form, placeholder)
        elif isinstance(value, bytes):
            placeholders = [placeholder.encode() for _, placeholder in self._forms]
            for needle, stand_in in zip(as_in(value, self.needles), as_in(value, placeholders), strict=True):
                value = value.replace(needle, stand_in)
        elif isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, text: str, original: str) -> str:
        """Turn placeholders back into values, but only those that `original` held: a secret cannot spread."""
        for form, placeholder in self._forms:
            if form in original:
                text = text.replace(placeholder, form)
        return text

    def locate(self, value: Any) -> list[Any] | None:
        """The path to the first secret in plain data."""
        if isinstance(value, dict | list):
            places = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in places:
                if self.hide(key) != key:
                    return [self.hide(key)]
                path = self.locate(item)
                if path is not None:
                    return [key, *path]
        elif isinstance(value, str | bytes) and self.hide(value) != value:
            return []
        return None
