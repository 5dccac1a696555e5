"""Leaving an item for a run. It needs no lease, and is on disk when the call returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from waypost._base import faults
from waypost._base.codec import encode
from waypost._base.errors import UsageError
from waypost._base.media import Media, Part
from waypost._base.secrets import Secrets
from waypost._base.values import freeze
from waypost._dialects.intake import user_parts
from waypost._journal.items import HandoverRequest, Message
from waypost._journal.reader import Journal
from waypost._journal.records import Signal
from waypost._runs.access import AnyStore, journal_of, secrets_of, storage_of
from waypost._runs.options import Content, check_id
from waypost._runs.session import content
from waypost._runs.session.driver import loop_policy_for
from waypost._runs.session.marks import mark_for
from waypost._storage import Storage
from waypost._storage.catalog import Point, RunRow
from waypost._storage.inbox import ItemKind

MOST_ITEMS = 1000
_MOST_MEGABYTES: dict[ItemKind, int] = {"message": 64, "signal": 1, "decision": 64}


def secrets_in(store: AnyStore) -> Secrets:
    return Secrets(secrets_of(store) | storage_of(store).secrets)


def send(store: AnyStore, id: str, message: Content, key: str | None) -> bool:
    """It is checked now, since a message that cannot be delivered would fail its run."""
    storage = storage_of(store)
    run = storage.catalog.find(check_id(id))
    fold = journal_of(store).fold(_head(storage, run))
    loop_policy_for(fold.setup).check_may(id, "send it a message")
    parts = user_parts(message, "message", fold.setup.dialect)
    if fold.setup.dialect is None and not content.is_text(parts):
        raise UsageError(f"The message has an image or a PDF, and run {id} has no dialect yet. Send it once it has.")
    secrets = secrets_in(store)
    key = _key(key)
    item = Message(secrets.hide(content.as_text(parts)), key)
    if not content.is_text(parts):
        item.parts = secrets.hide([_as_data(part) for part in parts])
    mark = mark_for("sent", key)
    if fold.progress.finished and not _has_had(storage, run, mark):
        raise UsageError(f"Run {id} has finished, and takes no more messages. Rewind it, or start another.")
    is_old_form = storage.shared and item.parts is None
    return post(storage, run, "message", lambda: item, mark, needs_new_format=not is_old_form)


def _as_data(part: Part) -> Any:
    return [part.data, part.media_type, part.name] if isinstance(part, Media) else part


def signal(store: AnyStore, id: str, name: str, data: Any, key: str | None) -> bool:
    storage = storage_of(store)
    run = storage.catalog.find(check_id(id))
    check_signal_name(name)
    data = secrets_in(store).hide(freeze(data, "data"))
    mark = mark_for("signal", [name, _key(key)])
    return post(storage, run, "signal", lambda: Signal(mark, name, data, storage.now()), mark)


def request_handover(storage: Storage, run: RunRow, context: int) -> None:
    """On a folder store an older release passes over the request, which does no harm."""
    request = HandoverRequest(context)
    post(storage, run, "handover", lambda: request, f"request:{context}", needs_new_format=storage.shared)


def check_signal_name(name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        raise UsageError(f"{name!r:.60} cannot name a signal. Use 1 to 200 printable characters.")


def _key(given: str | None) -> Any:
    return os.urandom(16).hex() if given is None else freeze(given, "key")


def _head(storage: Storage, run: RunRow) -> Point:
    return Point(run.number, storage.catalog.head(run.number))


def _has_had(storage: Storage, run: RunRow, mark: str) -> bool:
    """The inbox is looked at first: an item that leaves it meanwhile is then in the journal."""
    if storage.inbox.has_mark(run.number, mark):
        return True
    points = storage.catalog.marked(run, mark)
    return bool(points and Journal.latest_in(Journal(storage.catalog).lineage(_head(storage, run)), points))


def post(
    storage: Storage, run: RunRow, kind: ItemKind, item: Callable[[], Any], mark: str, *, needs_new_format: bool = True
) -> bool:
    """False if the run has had an item with this mark. `item` is called in the transaction, so it can be dated."""
    most = _MOST_MEGABYTES.get(kind, 1)
    if len(encode(item())) > most << 20:
        raise UsageError(f"The {kind} is over the limit of {most} MB. Put the bulk in a file, and send its name.")

    def add() -> bool:
        storage.catalog.stir(run.number)
        storage.catalog.find(run.id)  # it may just have been deleted
        if _has_had(storage, run, mark):
            return False
        if kind in ("message", "signal"):
            _check_room(storage, run)
        if needs_new_format:
            storage.allow_waits()
        elif kind != "message":
            storage.check_may_wait()
        storage.inbox.post(run.number, kind, encode(item()), mark)
        return True

    is_new = storage.transaction(add, scope=[f"inbox {run.number}"])
    faults.reach("inbox.posted")
    storage.inbox.announce(run.number, kind)
    return is_new


def _check_room(storage: Storage, run: RunRow) -> None:
    unread = len(storage.inbox.kinds(run.number)) + Journal(storage.catalog).progress(_head(storage, run)).signals
    if unread >= MOST_ITEMS:
        raise UsageError(
            f"Run {run.id} has {unread:,} messages and signals that it has not read, which is the limit. "
            "Have it resumed, and send this again once it has read some."
        )
