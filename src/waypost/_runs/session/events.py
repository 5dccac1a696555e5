"""How tracing, and whoever drives a run, hear what it does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from waypost._base.errors import describe, warn

SessionEvent = Literal[
    "open",
    "request",
    "reply",  # with the `Reply`, or None for a bare message
    "call",  # with the `ToolCall`
    "outcome",  # with the `ToolCall`, its status and its result
    "commit",  # with the `Record`
    "close",  # with the exception, or None
]

# Each is called with the event, the `Session` and the event's detail, for every run of this process.
watchers: list[Callable[[SessionEvent, Any, Any], None]] = []


def tell(event: SessionEvent, session: object, detail: Any = None) -> None:
    for watcher in watchers:
        try:
            watcher(event, session, detail)
        except Exception as error:  # tracing must never cost a run its outcome
            warn(f"Tracing failed at a run's {event}: {describe(error)}")
