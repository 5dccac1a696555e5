"""`recall` over every run of a store."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable

from msgspec import Struct

from waypost._base.errors import RunNotFound, StoreDamaged, UsageError, describe, warn
from waypost._context import recall
from waypost._context.recall import RecallHit
from waypost._storage.catalog import StoredRun


class SearchHit(Struct, frozen=True):
    """A result of `Store.search`.

    Attributes:
        run: The id of the run that has it.
        ref: As in `RecallHit`.
        kind: Where it was found: user, model, result, effect, decision, milestone or file.
        turn: The turn that it belongs to.
        text: The hit, or its matching part.
        exact: Whether `text` has the query as it was typed, in any case.
    """

    run: str
    ref: str
    kind: str
    turn: int
    text: str
    exact: bool


def search(
    runs: Iterable[StoredRun], recall_in: Callable[[str], list[RecallHit]], query: str, kind: str | None, limit: int
) -> list[SearchHit]:
    """`runs` come oldest first, so that what forks have inherited is found in the run that it happened in."""
    recall.search((), query, kind=kind)  # it refuses a bad query even if there are no runs
    phrase = _folded(query)
    if not phrase:
        raise UsageError("There is nothing to search for. Give some text.")
    found: dict[tuple[int, RecallHit], SearchHit] = {}
    for run in runs:
        for hit in _hits_of(run, recall_in):
            located = SearchHit(str(run.id), hit.ref, hit.kind, hit.turn, hit.text, phrase in _folded(hit.text))
            found.setdefault((run.family, hit), located)
    hits = list(found.values())
    with_every_word = [hit for hit in hits if all(word in _folded(hit.text) for word in phrase.split())]
    return sorted(_ranked(with_every_word or hits, query), key=lambda hit: not hit.exact)[:limit]


def _hits_of(run: StoredRun, recall_in: Callable[[str], list[RecallHit]]) -> list[RecallHit]:
    if run.id is None or not run.head:
        return []
    try:
        return recall_in(run.id)
    except RunNotFound:  # it has just been deleted
        return []
    except StoreDamaged as error:
        warn(f"Run {run.id} was not searched. {describe(error)}")
        return []


def _ranked(hits: list[SearchHit], query: str) -> list[SearchHit]:
    """Scores from different runs cannot be compared, so the excerpts are ranked again, together."""
    numbered = [RecallHit(f" {number}", hit.kind, hit.turn, hit.text) for number, hit in enumerate(hits)]
    order = [int(hit.ref) for hit in recall.search(numbered, query, limit=len(hits))]
    return [hits[number] for number in dict.fromkeys([*order, *range(len(hits))])]


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
