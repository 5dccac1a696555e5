"""A lineage's records as plain entries: who said what, and which call gave which result.

A message's number counts along the lineage from the run's creation, so `#N` names the same message
in a run, in its forks and after an export.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from waypost._dialects import ToolCall, calls_in, is_error, results_in, text_of
from waypost._dialects.media import pointer
from waypost._journal.records import MODEL, USER, WAYPOST, Record

HANDOVER_TOOL, RECALL_TOOL, ASK_TOOL, WORKING_TOOL = (
    "compile_state_handover",
    "recall",
    "ask_user",
    "update_working_state",
)
ANSWER_FOLLOWS = "The user's answer is the next message."  # the result of a question that the user has seen
PAGE_TITLE = "# STATE\n"
BOOKKEEPING = (HANDOVER_TOOL, RECALL_TOOL, WORKING_TOOL)
SUMMARY_REQUEST = (
    f"[waypost] This context is about to be archived. Call {HANDOVER_TOOL} now, and no other tool: "
    "what is completed (each with evidence, if it has any), the current blocker, and the immediate next step."
)


class Entry(Struct, gc=False):
    number: int
    turn: int
    kind: str  # user, model, result or notice; or system, for such a message ahead of a context's first reply
    text: str
    call: ToolCall | None = None  # the one that a result answers, or the first that the model makes
    failed: bool = False


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def is_system(message: Any) -> bool:
    return message.get("role") in ("system", "developer")


class Reader:
    """Feed it a lineage's records in order. It leaves out our own bookkeeping and the talk about summaries."""

    def __init__(self) -> None:
        self.count = 0
        self._calls: list[ToolCall] = []
        self._turn = 0
        self._asked = self._in_reply = self._replied = False

    def entries(self, record: Record) -> Iterator[Entry]:
        if record.keyframe:
            self.count = record.keyframe.carried.get("messages", self.count)
            self._asked = self._replied = False
        if record.progress:
            self._turn = record.progress.turn
        for at, (message, origin) in enumerate(zip(record.messages, record.origins, strict=True)):
            self.count += 1
            text = text_of(message)
            pointers = [pointer(media.media_type, media.ref) for media in record.media if media.message == at]
            if origin == MODEL:
                calls, self._replied = calls_in(message), True
                self._calls = [*self._calls, *calls] if self._in_reply else calls
                said = [] if self._asked else [text]
                said += [f"{call.tool} {as_json(call.args)}" for call in calls if call.tool not in BOOKKEEPING]
                if text := "\n".join(filter(None, said)):
                    yield Entry(self.count, self._turn, "model", text, calls[0] if calls else None)
            elif origin == WAYPOST:
                self._asked = self._asked or text == SUMMARY_REQUEST
                if text != SUMMARY_REQUEST and not text.startswith(PAGE_TITLE):
                    yield Entry(self.count, self._turn, "notice", text)
            elif is_system(message) and not self._replied:
                yield Entry(self.count, self._turn, "system", text)
            else:
                if origin == USER:
                    text = _with_pointers(text, pointers)
                yield from self._results(message, [] if origin == USER else pointers)
                if text or origin == USER:
                    yield Entry(self.count, self._turn, "user", text or "(a message without text)")
            self._in_reply = origin == MODEL

    def _results(self, message: Any, pointers: list[str]) -> Iterable[Entry]:
        for provider_id, text in results_in(message):
            call = next((call for call in self._calls if call.provider_id == provider_id), None)
            if call:
                self._calls.remove(call)
            if not (call and call.tool in BOOKKEEPING):
                failed = is_error(message, provider_id)
                yield Entry(self.count, self._turn, "result", _with_pointers(text, pointers), call, failed)


def _with_pointers(text: str, pointers: list[str]) -> str:
    return "\n".join(filter(None, [text, *pointers]))
