"""The request that a run's context makes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from blake3 import blake3
from msgspec import msgpack

from waypost._base.codec import encode
from waypost._base.errors import UsageError
from waypost._base.text import sendable
from waypost._dialects import DIALECTS, Json, Prompt
from waypost._effects.toolkit import Offered
from waypost._runs.calls.toolkit import toolkit_for
from waypost._runs.session.draft import OpenRequest
from waypost._runs.session.events import tell
from waypost._runs.session.session import Session


def build_request(session: Session, tools: Iterable[Offered]) -> Json:
    toolkit = toolkit_for(session, tools)
    setup = session.fold.setup
    progress = session.fold.progress
    if setup.dialect is None and (toolkit.schemas or toolkit.provider_tools or setup.system):
        raise UsageError(
            f"Run {session.run.id} has had no reply to tell its dialect by. "
            f"Pass dialect= to store.run(): one of {', '.join(DIALECTS)}."
        )
    dialect = DIALECTS[setup.dialect or "openai"]
    system = setup.whole_system()
    offered = toolkit.offered_in(dialect)
    prefix = blake3(encode([system, offered])).digest(8)
    reasoning_from = progress.reasoning_from
    if progress.prefix not in (b"", prefix) and dialect.binds_reasoning(setup.versions.get("model", "")):
        reasoning_from = len(session.fold.messages)
    session.draft.expect_reply(OpenRequest(prefix, reasoning_from))
    tell("request", session)
    sent = dialect.sendable(_without_surrogates(session.fold.messages), reasoning_from)
    messages = [message for _, message in sent]
    return dialect.request(Prompt(messages=messages, system=system, tools=offered, container=progress.container))


def _without_surrogates(value: Any) -> Any:
    """A reply may hold a lone surrogate. It is stored as it came, but no SDK can send it back."""
    if isinstance(value, str):
        return sendable(value)
    try:
        msgpack.encode(value)  # far quicker than a walk
    except (UnicodeEncodeError, OverflowError):
        if isinstance(value, dict):
            return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
        if isinstance(value, list):
            return [_without_surrogates(item) for item in value]
    return value
