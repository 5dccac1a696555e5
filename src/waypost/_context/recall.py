"""Ranked search over a run's lineage: its own history and its ancestors', never a sibling's.

It ranks by BM25 over substring matches, which serves paths, ids and scripts without spaces alike.
In a long history, `long_recall.py` first chooses the documents that are worth ranking.
"""

from __future__ import annotations

import bisect
import heapq
import math
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct, field

from waypost._base.errors import UsageError
from waypost._context.entries import Reader, as_json
from waypost._context.facts import effect_note
from waypost._effects.ledger import Known, learn
from waypost._journal.notes import ChangedFiles, UserWords, copies_in, name_of, particulars
from waypost._journal.records import Attachment, Note, Record
from waypost._storage.blobs import Batch, Blobs

KINDS = (
    *("user", "model", "result", "notice", "system", "output", "effect", "decision", "milestone", "file", "artifact"),
    *("question", "plan", "assumption", "extra", "blocker", "next"),
)
MAX_QUERY = 10_000
_MOST_TERMS = 48
_EXCERPT = 600
_IDENTIFIER = re.compile(r"\d|\w[_/.@:-]+\w|[a-z][A-Z]|_")
_IDENTIFIER_WEIGHT = 8.0
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{3,}")


class RecallHit(Struct, frozen=True):
    """A result of `RunView.recall`.

    Attributes:
        ref: As a query, it fetches the whole of the hit, if `text` is only a part.
        kind: Where it was found: user, model, result, effect, decision, milestone or file.
        turn: The turn that it belongs to.
        text: The hit, or its matching part.
    """

    ref: str
    kind: str
    turn: int
    text: str


class Repeat(RecallHit, frozen=True):
    """A message that a handover repeated under a new number. Only that number finds it."""


class Documenter(Struct):
    """Gives what can be searched in a lineage's records. Its fields are stored, so that it can carry on later."""

    reader: Reader = field(default_factory=Reader)
    effects: dict[str, Known] = {}  # those that have no outcome yet

    def read(self, records: Iterable[Record], blobs: Blobs | Batch | None) -> Iterator[RecallHit]:
        for record in records:
            turn = record.progress.turn if record.progress else 0
            for said in self.reader.utterances(record):
                yield (Repeat if record.keyframe else RecallHit)(f"#{said.number}", said.kind, said.turn, said.text)
            learn(self.effects, 0, [record])
            for line in record.effects:
                if line.status not in ("begun", "again"):
                    effect = self.effects.pop(line.key, Known("", "", line.tool))
                    yield RecallHit("", "effect", turn, effect_note(effect).text)
            if not record.keyframe:
                yield from _note_documents(record.notes, turn)
            if blobs and record.blobs:
                yield from output_documents(_outputs(record), blobs, turn)


class Unseen(Struct, frozen=True):
    """The documents of a history that a ranking is not given, but that still count for how rare a term is."""

    documents: int = 0
    characters: int = 0
    frequency: dict[str, float] = {}  # by term, in about how many documents it is, given ones included


def _note_documents(notes: Iterable[Note], turn: int) -> Iterator[RecallHit]:
    for note in notes:
        if note.kind == ChangedFiles.KIND:
            yield _noted("file", turn, "\n".join(ChangedFiles.of(note).paths))
        elif note.kind in KINDS:
            more = {key: value for key, value in particulars(note).items() if value and key not in ("name", "at")}
            if text := f"{note.text} {as_json(more) if more else ''}".strip():
                yield _noted(note.kind, turn, text, name_of(note) if note.kind == UserWords.KIND else "")


def _outputs(record: Record) -> list[bytes]:
    """Its other blobs are images, PDFs, facts about the folder and copies of the messages."""
    media = {stored.ref for stored in record.media}
    for _, parts in record.progress.inbox_parts if record.progress else ():
        media |= {part.ref for part in parts if isinstance(part, Attachment)}
    passed_over = {*media, *record.unsearched, *copies_in(record.notes)}
    return [ref for ref in record.blobs if ref not in passed_over]


def output_documents(refs: Iterable[bytes], blobs: Blobs | Batch, turn: int) -> Iterator[RecallHit]:
    for ref in refs:
        if not blobs.missing([ref[:-1]]):  # retention may have dropped it
            yield RecallHit(f"output:{ref.hex()}", "output", turn, blobs.read(ref).decode(errors="replace"))


def _noted(kind: str, turn: int, text: str, ref: str = "") -> RecallHit:
    """A note has no number, so one that a hit would cut is named by its content."""
    if not ref and len(text) > _EXCERPT:
        ref = f"note:{zlib.crc32(text.encode(errors='replace')):08x}"
    return RecallHit(ref, kind, turn, text)


def folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def weighted_terms(query: str) -> dict[str, float]:
    """Each term's weight. An identifier outweighs the words around it, whose parts only catch near misses."""
    typed = [word.strip("\"'`.,;:!?()[]{}<>*«»“”") or word for word in query.split()]
    identifiers = [folded(word) for word in typed if _IDENTIFIER.search(word)]
    words = [folded(word) for word in typed]
    terms = dict.fromkeys(identifiers, _IDENTIFIER_WEIGHT)
    terms[folded(" ".join(query.split()))] = max(terms.values(), default=1.0)  # the exact phrase is no weaker
    for term in words:
        terms.setdefault(term, 1.0)
    for word in words:
        pairs = [run[at : at + 2] for run in _UNSPACED.findall(word) for at in range(len(run) - 1)]
        for part in [*re.findall(r"[^\W_]{2,}", word), *pairs]:
            terms.setdefault(part, 0.2)
    return dict(list(terms.items())[:_MOST_TERMS])


def whole_word_at(text: str, term: str) -> int:
    """Where the term stands apart from its neighbours; -1 if it does not, within its first occurrences."""
    at = -1
    for _ in range(50):
        at = text.find(term, at + 1)
        if at < 0:
            break
        edges = text[max(at - 1, 0) : at] + text[at + len(term) : at + len(term) + 1]
        if not any(c.isascii() and c.isalnum() for c in edges):
            return at
    return -1


def check_query(query: str, kind: str | None) -> None:
    if not isinstance(query, str) or len(query) > MAX_QUERY:
        raise UsageError(f"A query is text of up to {MAX_QUERY} characters. Shorten it.")
    if kind not in (None, *KINDS):
        raise UsageError(f"There is no kind {kind!r:.40}. Use one of {', '.join(KINDS)}.")


def search(
    found: Iterable[RecallHit],
    query: str,
    *,
    kind: str | None = None,
    limit: int = 5,
    skip: int = 0,
    unseen: Unseen | None = None,
) -> list[RecallHit]:
    """The best matches for plain text. `#N` gives that message whole; no query lists a kind, newest first."""
    check_query(query, kind)
    query = query.strip()
    found = (hit for hit in found if kind in (None, hit.kind) and (type(hit) is RecallHit or hit.ref == query))
    if not query:
        newest = heapq.nlargest(limit + skip, enumerate(found), key=lambda pair: pair[0]) if kind else []
        return [_excerpt(hit, "") for _, hit in newest[skip:]]
    ranking = _Ranking(query, unseen or Unseen())
    whole = []
    for hit in found:
        if hit.ref == query:
            whole.append(hit)
        ranking.add(hit)
    return whole or ranking.best(limit + skip)[skip:]


class _Match(NamedTuple):
    length: int
    counts: dict[str, float]  # by term
    excerpts: dict[str, RecallHit]  # by term


class _Ranking:
    """BM25, over documents that are seen only once."""

    def __init__(self, query: str, unseen: Unseen) -> None:
        self._terms = weighted_terms(query)
        self._frequency = dict.fromkeys(self._terms, 0)  # in how many documents each term is
        self._estimates = unseen.frequency
        self._documents = unseen.documents
        self._characters = unseen.characters
        self._matches: list[_Match] = []

    def add(self, hit: RecallHit) -> None:
        text = folded(hit.text)
        self._documents += 1
        self._characters += len(text)
        present = [term for term in self._terms if term in text]
        if not present:
            return
        counts = {}
        for term in present:
            worth = 1 if whole_word_at(text, term) >= 0 else 0.1
            counts[term] = min(text.count(term), 5) * worth
            self._frequency[term] += 1
        # Only excerpts are kept, and only for the terms that count most so far: a run may not fit in memory.
        rarest = sorted(present, key=self._commonness)[:2]
        self._matches.append(_Match(len(text), counts, {term: _excerpt(hit, term, text) for term in rarest}))

    def _commonness(self, term: str) -> tuple[float, float]:
        return -self._terms[term], self._estimates.get(term, self._frequency[term])

    def best(self, limit: int) -> list[RecallHit]:
        weights = {}
        for term, counted in self._frequency.items():
            found_in = min(max(counted, self._estimates.get(term, 0)), self._documents)
            weights[term] = self._terms[term] * math.log(1 + (self._documents - found_in + 0.5) / (found_in + 0.5))

        def score(match: _Match) -> float:
            damping = 1.2 * (0.7 + 0.3 * min(match.length * self._documents / self._characters, 4))
            return sum(weights[term] * times / (times + damping) for term, times in match.counts.items())

        best = heapq.nlargest(limit, reversed(self._matches), key=score)
        return [match.excerpts[max(match.excerpts, key=weights.__getitem__)] for match in best]


def _excerpt(hit: RecallHit, term: str, searched: str = "") -> RecallHit:
    if len(hit.text) <= _EXCERPT:
        return hit
    at = 0
    if term:
        at = whole_word_at(searched, term)
        if at < 0:
            at = searched.find(term)
        if len(searched) != len(hit.text):  # folding has moved the offsets
            at = bisect.bisect_left(range(len(hit.text)), at, key=lambda end: len(folded(hit.text[:end])))
    start = max(0, min(at - _EXCERPT // 3, len(hit.text) - _EXCERPT))
    end = start + _EXCERPT
    text = hit.text[start:end]
    if start > 0:
        text = "…" + text
    if end < len(hit.text):
        text += "…"
    return RecallHit(hit.ref, hit.kind, hit.turn, text)
