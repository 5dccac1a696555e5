"""How large a context is, and how large it may be."""

from __future__ import annotations

from functools import cache
from typing import Any

DEFAULT_WINDOW = 128_000
_MEDIA = ("image", "image_url", "input_image", "document", "input_file", "file", "input_audio")
_MEDIA_TOKENS = 1600  # media is billed by what it shows, not by the length of its base64


def estimate(value: Any) -> int:
    """Tokens, at four bytes each. The provider's own count replaces this at every reply."""
    if isinstance(value, str):
        return 1 + (len(value) if value.isascii() else len(value.encode(errors="replace"))) // 4
    if isinstance(value, dict):
        return _MEDIA_TOKENS if value.get("type") in _MEDIA else 2 * len(value) + sum(map(estimate, value.values()))
    return sum(map(estimate, value)) if isinstance(value, list | tuple) else 1


@cache
def window_of(model: str) -> int:
    """The window of `PROVIDER:NAME`, from the table that the genai-prices package ships and keeps up."""
    from genai_prices.data_snapshot import get_snapshot

    provider, _, name = model.partition(":")
    for provider_id in (provider.removesuffix("-responses"), None):  # a compatible server may serve anyone's model
        try:
            if window := get_snapshot().find_provider_model(name, None, provider_id, None)[1].context_window:
                return window
        except LookupError:
            continue
    return DEFAULT_WINDOW
