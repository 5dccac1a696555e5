"""A model that makes one call again and again, with one result, is told so and then paused."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from waypost._dialects import calls_in, results_in
from waypost._dialects.reading import media_in
from waypost._journal.fold import Fold
from waypost._journal.records import MODEL, TOOL, USER
from waypost._runs.session.session import Session

TOLD_AT = 4
PAUSED_AT = 12  # a short wait for a job, by polling, must not end in a pause


def check_for_repeats(session: Session) -> None:
    """Call it once, when the calls of a reply have just been settled. The count is read from the context."""
    count = _repeats(session.fold)
    if count and count % PAUSED_AT == 0:
        session.pause(
            f"the model has made the same call, with the same result, {count} times in a row",
            "If it is stuck, send it a message.",
        )
    if count % PAUSED_AT == TOLD_AT:
        session.draft.notify(
            f"You have made the same call {count} times in a row, and its result has not changed. "
            "Try something else, or say what blocks you. If this goes on, the run will be paused."
        )


def _repeats(fold: Fold) -> int:
    count = 0
    latest = None
    for calls, results in _steps_backwards(fold):
        if not calls or (count and (calls, results) != latest):
            break
        latest = (calls, results)
        count += 1
    return count


def _steps_backwards(fold: Fold) -> Iterator[tuple[list[Any], list[Any]]]:
    """Each reply's calls and their results, as far back as the user's last message."""
    calls: list[Any] = []
    results: list[Any] = []
    for at in reversed(range(len(fold.messages))):
        message = fold.messages[at]
        if fold.origins[at] == USER:
            return
        if fold.origins[at] == TOOL:
            results += [text for _, text in results_in(message)]
            results += [inline.base64 for inline in media_in(message)]
        elif fold.origins[at] == MODEL:
            calls += [(call.tool, call.args) for call in calls_in(message)]
            if at == 0 or fold.origins[at - 1] != MODEL:
                yield calls, results
                calls = []
                results = []
