"""Messages on their way into a run's journal, which only the run's owner may write.

The sender delivers a message itself if the run is free. Otherwise it waits in the store's inbox for a worker to do so.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from waypost._base.codec import Decoder, encode
from waypost._base.errors import UsageError
from waypost._base.values import freeze
from waypost._storage.inbox import Inbox

_MOST_BYTES = 64 << 20
_decode = Decoder(list[Any])


def encode_message(text: str, key: str | None) -> bytes:
    """A message as the inbox keeps it. Its `key` keeps it from arriving twice.

    It is checked now, since one that cannot be delivered would fail its run.
    """
    if not isinstance(text, str) or not text.strip():
        raise UsageError("The message is empty, or is not text. Say something.")
    body = encode([text, os.urandom(16).hex() if key is None else freeze(key, "key")])
    if len(body) > _MOST_BYTES:
        raise UsageError(f"The message is over the limit of {_MOST_BYTES >> 20} MB. Put the bulk in a file.")
    return body


def deliver(inbox: Inbox, run: int, send: Callable[[str, str], object]) -> None:
    """Pass the text and key of each message that waits for the run to `send`, and then forget it."""
    for waiting in inbox.waiting(run):
        text, key = _decode(waiting.body)
        send(text, key)
        inbox.remove(run, waiting)
