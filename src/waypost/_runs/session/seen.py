"""Tying a person's decision to the checkpoint that they were shown."""

from __future__ import annotations

from waypost._base.errors import RunMoved, UsageError
from waypost._base.text import clip
from waypost._journal.reader import Span
from waypost._journal.records import Record
from waypost._runs.session.session import Session

_MOST_NAMED = 5


def check_seen(session: Session, seen: int | None) -> None:
    """Raises `RunMoved` unless `seen` is None or the run's latest SEQ."""
    if seen is None:
        return
    id = session.run.id
    if type(seen) is not int or not 0 < seen <= session.seq:
        raise UsageError(f"Run {id} has no checkpoint {seen!r:.60}. Give the SEQ that `waypost show {id}` prints.")
    if seen == session.seq:
        return
    first = max(seen, session.seq - _MOST_NAMED) + 1
    since = [_spell(record) for record in session.journal.records(Span(session.run.number, first, session.seq))]
    if first > seen + 1:
        since.insert(0, f"{first - seen - 1} earlier")
    raise RunMoved(
        f"Run {id} has moved on since checkpoint {seen} ({'; '.join(since)}), so nothing was changed. "
        f"Look again with `waypost show {id}`."
    )


def _spell(record: Record) -> str:
    detail = record.reason or ", ".join(line.tool for line in record.effects)
    return f"{record.seq} {record.kind} {clip(detail, 80)!r}" if detail else f"{record.seq} {record.kind}"
