"""`waypost resume` on a run that waits on a fleet."""

from __future__ import annotations

from typing import Any

from waypost._base.errors import RunBusy
from waypost._cli.app import say, say_json
from waypost._cli.next_step import command_in, waiting_error
from waypost._cli.run_status import summary
from waypost._cli.settings import recorded_secrets
from waypost._runs.access import set_secrets, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.lifecycle import borrowed
from waypost._runs.options import check_id


def awaits_workers(store: Store, id: str) -> bool:
    if not storage_of(store).shared:
        return False
    from waypost._storage.wakeups import Wakeups

    return Wakeups(storage_of(store)).has(storage_of(store).catalog.find(check_id(id)).number)


def leave_to_workers(store: Store, view: RunView, given: dict[str, Any]) -> None:
    """Only the workers have the run's tools. Carried on here, its calls would fail and the model would give up."""
    from waypost._runs.conversation.messages import send

    id = view.id
    ours = ("id", "message", "message_key", "wait", "store", "json")
    has_options = any(value not in (None, [], ()) for name, value in given.items() if name not in ours)
    holds = [call for call in view.open_calls if call.is_hold]
    if given["message"] is None and not has_options and holds:
        if given["json"]:
            say_json(summary(view))
        raise waiting_error(view)
    if given["message"] is None or has_options:
        submit = command_in(store, "submit", options=["--id", id])
        raise RunBusy(f"The workers have run {id}. Use `{submit}`, or give --tools to run it here.")
    set_secrets(store, recorded_secrets(view))
    with borrowed(store, id, "journal", wait=given["wait"]) as session:
        send(session, given["message"], given["message_key"])
        seq = session.seq
    if given["json"]:
        say_json(summary(store.read(id)))
    else:
        say(f"Recorded at {id}@{seq}. A worker will carry the run on.")
