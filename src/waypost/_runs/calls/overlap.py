"""Calls that overlap in one folder, on threads or one inside another. Undoing one must not undo the other."""

from __future__ import annotations

from msgspec.structs import replace

from waypost._journal.records import Pending
from waypost._runs.session.session import Session
from waypost._storage.blobs import Batch
from waypost._workspace import trees


class _Entangled(Exception):
    """Both calls have changed one path."""


def spare_files_of(session: Session, finished: Pending) -> None:
    """Add what `finished` has changed to the files that the calls still running would be put back to."""
    now = session.fold.progress.tree
    if finished.stage != "running" or finished.before is None or now is None or now == finished.before:
        return
    for other in session.fold.progress.pending:
        if other.stage != "running" or other.effect == "external" or other.before is None:
            continue
        try:
            before = _with_changes(session.batch, other.before, finished.before, now)
        except _Entangled:
            session.draft.set_pending(replace(other, entangled=True))
        else:
            session.draft.set_pending(replace(other, before=before))


def _with_changes(batch: Batch, base: bytes, old: bytes, new: bytes) -> bytes:
    """The listing `base`, changed as `old` was changed into `new`."""
    if base in (old, new):
        return new
    entries = {entry.name: entry for entry in trees.entries_of(batch, base)}
    for name, was, now in trees.pairs(batch, old, new):
        own = entries.pop(name, None)
        if own in (was, now):
            merged = now
        elif now and all(entry is None or entry.kind == trees.FOLDER for entry in (own, was, now)):
            merged = replace(now, ref=_with_changes(batch, trees.inside(own), trees.inside(was), now.ref))
        else:
            raise _Entangled
        if merged:
            entries[name] = merged
    return trees.put_listing(batch, entries)
