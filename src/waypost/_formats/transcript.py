"""A conversation as turns, each reply with its own results beside it, wherever the source had put them."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from waypost._dialects import ToolCall, calls_in, dialect_of, is_from_model, results_in
from waypost._journal.records import USER, WAYPOST

Json = dict[str, Any]


class Malformed(Exception):
    """Says where in the file, and what is wrong there."""


class Turn(Struct):
    """A reply and all that follows it. The first turn of a transcript has no reply."""

    reply: list[Json] = []
    results: list[Json] = []  # one message for each
    unanswered: list[ToolCall] = []
    after: list[tuple[Json, str]] = []  # other messages, with their origins
    input_tokens: int = 0
    output_tokens: int = 0
    model: str = ""
    time: float = 0.0
    is_refused: bool = False  # by the stop reason, which is not a part of the message


def count(source: Any, *names: str) -> int:
    found = (source.get(name) for name in names) if isinstance(source, dict) else ()
    return sum(value for value in found if type(value) is int and 0 <= value < 1 << 40)


def _continues(turn: Turn, message: Json) -> bool:
    """One Responses reply is several items. In the other dialects each message is a reply."""
    if not turn.reply or turn.results or turn.after:
        return False
    if "type" not in message or "type" not in turn.reply[-1]:
        return False
    return message["type"] != "message" or dialect_of(message) == "openai-responses"


class Transcript:
    def __init__(self, format: str) -> None:
        self.format = format
        self.system: Any = None
        self.dialect: str | None = None
        self.turns = [Turn()]
        self.remarks: list[str] = []  # what was left out or changed
        self._waiting: dict[str, Turn] = {}  # by call id. Ids are reused, so the latest call has the claim

    def add(self, message: Json, origin: str = USER) -> Turn:
        """Take any message in a provider's form, and return the turn that it joined."""
        last = self.turns[-1]
        if is_from_model(message):
            if not _continues(last, message):
                last = Turn()
                self.turns.append(last)
            self.extend(last, message)
        elif not results_in(message):
            last.after.append((message, origin))
        elif message.get("role") != "user":
            self._add_result(message)
        else:
            blocks = message["content"]
            results = [block for block in blocks if isinstance(block, dict) and block.get("type") == "tool_result"]
            for block in results:
                self._add_result({"role": "user", "content": [block]})
            if rest := [block for block in blocks if block not in results]:
                last.after.append(({"role": "user", "content": rest}, origin))
        return last

    def extend(self, turn: Turn, message: Json) -> None:
        turn.reply.append(message)
        self.dialect = self.dialect or dialect_of(message)
        for call in calls_in(message):
            turn.unanswered.append(call)
            self._waiting[repr(call.provider_id)] = turn

    def _add_result(self, message: Json) -> None:
        ((id, text),) = results_in(message)
        turn = self._waiting.get(repr(id), Turn())
        if call := next((call for call in turn.unanswered if call.provider_id == id), None):
            turn.unanswered.remove(call)
            turn.results.append(message)
        else:  # no provider would take it as a result
            note = {"role": "user", "content": f"[waypost] A tool result whose call is not in the transcript:\n{text}"}
            self.turns[-1].after.append((note, WAYPOST))
