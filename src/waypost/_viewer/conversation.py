"""Messages as a person reads them: each result with its call, and images and reasoning in place."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from waypost._base.errors import RunNotFound
from waypost._base.media import MEDIA_TYPES, PDF, InlineMedia, from_base64
from waypost._context.attachments import attachments_in
from waypost._context.results import ResultFacts
from waypost._dialects import ToolCall, calls_in, results_in, text_of
from waypost._dialects.blocks import dicts_in, kind_of
from waypost._dialects.reading import has_hidden_reasoning, inline_media, media_in, reasoning_of
from waypost._journal.kinds import CallStatus
from waypost._journal.media import with_value
from waypost._journal.reader import Journal, Span
from waypost._journal.records import MODEL, ORIGINS, Record
from waypost._runs.access import journal_of, point_of
from waypost._runs.api.store import Store
from waypost._runs.history.ranges import predecessor
from waypost._storage.catalog import Point
from waypost._viewer.display import PAGE, Json, name_of, shown, shown_arguments, shown_if_any
from waypost._viewer.parameters import At, Count


class Around(At):
    message: Count = 0  # the number of one that the page is to reach back to


class ImageAddress(Struct):
    run: Count  # its number
    seq: Count
    message: Count  # in that checkpoint's record
    image: Count  # among that message's media


class Placed(NamedTuple):
    """A message, and where it is stored."""

    point: Point
    record: Record
    at: int  # in the record
    number: int  # along the lineage, as in `#N`


class Result(NamedTuple):
    source: Placed
    at: int  # among that message's results
    text: str
    status: CallStatus


class Entry:
    """A message, with the results of its calls. A message of nothing but such results has no entry of its own."""

    def __init__(self, source: Placed, calls: list[ToolCall]) -> None:
        self.source = source
        self.calls = calls
        self.results: dict[int, Result] = {}  # by the index of their calls
        self.strays: list[Result] = []  # its own results that answer no call

    def sources(self) -> list[Placed]:
        by_number = {result.source.number: result.source for result in self.results.values()}
        return [self.source, *by_number.values()]


def _records(journal: Journal, spans: Iterable[Span]) -> Iterator[tuple[Point, Record, int]]:
    """Each with how many messages come before it."""
    count = 0
    for span in spans:
        for record in journal.records(span):
            if record.keyframe:
                count = record.keyframe.carried.get("messages", count)
            yield Point(span.run, record.seq), record, count
            count += len(record.messages)


def entries_in(journal: Journal, spans: Iterable[Span]) -> list[Entry]:
    reader = _EntryReader()
    for point, record, count in _records(journal, spans):
        reader.facts.read(record)
        for at in range(len(record.messages)):
            reader.add(Placed(point, record, at, count + at + 1))
    return reader.entries


class _EntryReader:
    """Results may come in any order. Some providers give many calls one id: the latest reply then has the claim."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.facts = ResultFacts()
        self._unanswered: dict[str, deque[tuple[Entry, int]]] = {}
        self._ids_of_reply: set[str] = set()

    def add(self, source: Placed) -> None:
        message = source.record.messages[source.at]
        if source.record.origins[source.at] == MODEL:
            self._add_reply(Entry(source, calls_in(message)))
            return
        self._ids_of_reply = set()
        entry = Entry(source, [])
        results = results_in(message)
        for at, (provider_id, text) in enumerate(results):
            result = Result(source, at, text, self.facts.status(message, provider_id, text))
            if waiting := self._unanswered.get(repr(provider_id)):
                reply, call = waiting.popleft()
                reply.results[call] = result
            else:
                entry.strays.append(result)
        if not results or entry.strays or text_of(message) or attachments_in(message):
            self.entries.append(entry)

    def _add_reply(self, entry: Entry) -> None:
        self.entries.append(entry)
        for at, call in enumerate(entry.calls):
            id = repr(call.provider_id)
            if id not in self._ids_of_reply:
                self._ids_of_reply.add(id)
                self._unanswered[id] = deque()
            self._unanswered[id].append((entry, at))


class EntryWriter:
    """Writes entries for the page. Only the records that it comes to have their images read."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._whole: dict[Point, Record] = {}

    def write(self, entry: Entry) -> Json:
        source = entry.source
        message = self._message(source)
        calls = []
        for at, call in enumerate(entry.calls):
            result = self._result(entry.results[at]) if at in entry.results else None
            calls.append({"tool": shown(call.tool), "args": shown_arguments(call.args), "result": result})
        linked = [block for block in attachments_in(message) if not inline_media(block)]
        stored = [without_base64(self._message(each)) for each in entry.sources()]
        return {
            "number": source.number,
            "origin": ORIGINS.get(source.record.origins[source.at], "tool"),
            "text": shown(text_of(message)),
            "reasoning": shown(reasoning_of(message)),
            "has_hidden_reasoning": has_hidden_reasoning(message),
            "calls": calls,
            "results": [self._result(result) for result in entry.strays],
            "media": self._media(source, None) + [{"about": shown(f"{kind_of(b)}, not shown")} for b in linked],
            "raw": "\n".join(map(shown, stored)),
        }

    def _message(self, source: Placed) -> Any:
        if source.point not in self._whole:
            self._whole[source.point] = self._journal.with_media(source.record)
        return self._whole[source.point].messages[source.at]

    def _result(self, result: Result) -> Json:
        media = self._media(result.source, result.at)
        return {"number": result.source.number, "text": shown(result.text), "status": result.status, "media": media}

    def _media(self, source: Placed, result: int | None) -> list[Json]:
        """Those of one result of the message; with None, those that are in no result."""
        message = self._message(source)
        found = []
        for at, inline in enumerate(media_in(message)):
            if _result_that_has(message, inline) == result:
                address = {"run": source.point.run, "seq": source.point.seq, "message": source.at, "image": at}
                about = shown(f"{inline.media_type}, {len(inline.base64) * 3 // 4000:,} kB")
                found.append({"about": about, "address": address if _is_image(inline) else None})
        return found


def _result_that_has(message: Any, inline: InlineMedia) -> int | None:
    """Anthropic has several results in a message, as blocks. In the other dialects a result is a whole message."""
    if not results_in(message):
        return None
    if message.get("role") != "user":
        return 0
    blocks = message["content"]
    at = int(inline.path[1])
    if kind_of(blocks[at]) != "tool_result":
        return None
    return sum(kind_of(block) == "tool_result" for block in dicts_in(blocks[:at]))


def _is_image(inline: InlineMedia) -> bool:
    """Only types that can hold no script."""
    return inline.media_type in MEDIA_TYPES and inline.media_type != PDF


def without_base64(message: Any) -> Any:
    """A copy in which a short note takes the place of each image's or PDF's bytes."""
    for inline in list(media_in(message)):
        note = f"{inline.prefix}({len(inline.base64):,} characters of base64 are not shown)"
        message = with_value(message, inline.path, note)
    return message


def conversation(store: Store, asked: Around) -> Json:
    view = asked.view(store)
    journal = journal_of(store)
    spans = journal.lineage(point_of(view), whole=False)
    entries = entries_in(journal, spans)
    end = max(0, len(entries) - asked.skip)
    start = max(0, end - PAGE)
    if asked.message:
        having = (at for at in range(start) if any(s.number == asked.message for s in entries[at].sources()))
        start = next(having, start)
    writer = EntryWriter(journal)
    items = [writer.write(entry) for entry in entries[start:end]]
    began = Point(spans[0].run, spans[0].first)
    before = name_of(store, predecessor(journal, began)) if began.seq > 1 else None  # its handover
    return {"earlier": start, "items": items, "system": shown_if_any(view.system), "before": before}


def locate(store: Store, asked: Around) -> Json:
    """The checkpoint at which to read a message: with the results that follow it, and before any handover."""
    journal = journal_of(store)
    head = point_of(asked.view(store))
    found = None
    for point, record, count in _records(journal, journal.lineage(head)):
        if found and (record.keyframe or MODEL in record.origins):
            break
        if found or count < asked.message <= count + len(record.messages):
            found = point
    return {"name": name_of(store, found or head)}  # one that has not been delivered is at the head


def image(store: Store, asked: ImageAddress) -> tuple[bytes, str]:
    """Its bytes and its type."""
    journal = journal_of(store)
    if 0 < asked.seq <= journal.catalog.head(asked.run):
        record = journal.with_media(journal.record(Point(asked.run, asked.seq)))
        for message in record.messages[asked.message : asked.message + 1]:
            for inline in list(media_in(message))[asked.image : asked.image + 1]:
                if _is_image(inline) and (data := from_base64(inline.base64)):
                    return data, inline.media_type
    raise RunNotFound("There is no such image. Reload the page.")
