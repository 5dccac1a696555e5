"""A lineage's records as plain utterances: who said what, and which call gave which result.

A message's number counts along the lineage from the run's creation, so `#N` names the same message
in a run, in its forks and after an export.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from waypost._dialects import ToolCall, calls_in, results_in, text_of
from waypost._dialects.media import pointer
from waypost._dialects.reading import is_flagged_as_error
from waypost._journal import markers
from waypost._journal.records import MODEL, USER, WAYPOST, Record

ASK_TOOL = "ask_user"
BOOKKEEPING = ("compile_state_handover", "recall", "update_working_state")


class Utterance(Struct, gc=False):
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


def is_error(message: Any, provider_id: Any) -> bool:
    """Whether a result reports a failure."""
    texts = [text for id, text in results_in(message) if id == provider_id]
    return is_flagged_as_error(message, provider_id) or any(map(markers.reads_as_failure, texts))


class Reader:
    """Feed it a lineage's records in order. It leaves out our own bookkeeping and the talk about summaries."""

    def __init__(self) -> None:
        self.count = 0
        self._calls: list[ToolCall] = []
        self._turn = 0
        self._asked = False  # for a summary, in this context
        self._replied = False  # in this context
        self._in_reply = False

    def utterances(self, record: Record) -> Iterator[Utterance]:
        if record.keyframe:
            self.count = record.keyframe.carried.get("messages", self.count)
            self._asked = False
            self._replied = False
        if record.progress:
            self._turn = record.progress.turn
        for at, (message, origin) in enumerate(zip(record.messages, record.origins, strict=True)):
            self.count += 1
            if origin == MODEL:
                yield from self._reply(message)
            elif origin == WAYPOST:
                yield from self._notice(text_of(message))
            elif is_system(message) and not self._replied:
                yield Utterance(self.count, self._turn, "system", text_of(message))
            else:
                pointers = [pointer(media.media_type, media.ref) for media in record.media if media.message == at]
                yield from self._words_and_results(message, origin, pointers)
            self._in_reply = origin == MODEL

    def _reply(self, message: Any) -> Iterator[Utterance]:
        calls = calls_in(message)
        self._replied = True
        self._calls = [*self._calls, *calls] if self._in_reply else calls
        said = [] if self._asked else [text_of(message)]
        said += [f"{call.tool} {as_json(call.args)}" for call in calls if call.tool not in BOOKKEEPING]
        if text := "\n".join(filter(None, said)):
            yield Utterance(self.count, self._turn, "model", text, calls[0] if calls else None)

    def _notice(self, text: str) -> Iterator[Utterance]:
        if text == markers.SUMMARY_REQUEST:
            self._asked = True
        elif not markers.is_page(text):
            yield Utterance(self.count, self._turn, "notice", text)

    def _words_and_results(self, message: Any, origin: str, pointers: list[str]) -> Iterator[Utterance]:
        text = text_of(message)
        if origin == USER:
            text = _with_pointers(text, pointers) or "(a message without text)"
        yield from self._results(message, [] if origin == USER else pointers)
        if text:
            yield Utterance(self.count, self._turn, "user", text)

    def _results(self, message: Any, pointers: list[str]) -> Iterable[Utterance]:
        for provider_id, text in results_in(message):
            call = next((call for call in self._calls if call.provider_id == provider_id), None)
            if call:
                self._calls.remove(call)
            if not (call and call.tool in BOOKKEEPING):
                failed = is_error(message, provider_id)
                yield Utterance(self.count, self._turn, "result", _with_pointers(text, pointers), call, failed)


def _with_pointers(text: str, pointers: list[str]) -> str:
    return "\n".join(filter(None, [text, *pointers]))
