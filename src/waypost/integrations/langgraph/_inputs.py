"""Telling an input that is sent again from a new one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages

from waypost.integrations.langgraph._thread import Thread, message_name


def _messages_in(given: Any) -> list[BaseMessage]:
    """Empty if the input is not a conversation."""
    found: Any = given.get("messages") if isinstance(given, Mapping) else None
    try:
        return convert_to_messages(found if isinstance(found, list) else [found])
    except (TypeError, ValueError, KeyError, NotImplementedError):
        return []


def has_only_known_messages(thread: Thread, given: Any) -> bool:
    """Each has the id of an earlier message. The same words under a new id, as in a chat, are a new input."""
    messages = _messages_in(given)
    if not messages or not isinstance(messages[-1], HumanMessage):
        return False
    if not all(message.id and message_name(message, 0) in thread.history.shown for message in messages):
        return False
    words = thread.session.secrets.hide(str(messages[-1].text))  # with other words, it is an edit
    return {"role": "user", "content": words} in thread.session.fold.messages


def is_same_input(given: Any, earlier: Any) -> bool:
    """Ids are left out, because LangGraph makes up those that are missing."""

    def essence(value: Any) -> Any:
        messages = [(message.type, message.content) for message in _messages_in(value)]
        return {**value, "messages": messages} if messages else value

    try:
        return bool(essence(given) == essence(earlier))
    except (TypeError, ValueError):  # an array, which has no plain equality
        return True
