"""`waypost send`, `signal` and `cancel`: reaching a run without owning it."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost._base.errors import UsageError
from waypost._cli.app import JsonOption, RunId, StoreOption, app, open_store, say, say_json
from waypost._cli.settings import parse_json
from waypost._runs.access import fold_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import directions_of

KeyOption = Annotated[str | None, typer.Option("--key", metavar="KEY", help="Send it only once for this key.")]


@app.command()
def send(
    id: RunId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The message, in quotes.")],
    key: KeyOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Send a run a message, even while it is running.

    A running run reads it after its present step. Any other reads it when it is resumed.

    Examples:
        waypost send fix "Leave the docs alone."
    """
    with open_store(store) as opened:
        is_new = opened.send(id, text, key)
        _report(opened, id, "message", is_new=is_new, as_json=json)


@app.command(context_settings={"ignore_unknown_options": True})  # so that the data can be a negative number
def signal(
    id: RunId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The signal that the run waits for, now or later.")],
    data: Annotated[
        str | None, typer.Argument(metavar="[JSON]", help="The value that the run's `wait_for` returns.")
    ] = None,
    key: KeyOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Send a run a signal that it waits for.

    The run keeps the signal until its program waits for that name, so it may be sent early.

    Examples:
        waypost signal order-7 paid
        waypost signal order-7 paid '{"cents": 500}' --key payment-1
    """
    if name.startswith("-"):
        raise UsageError(f"There is no option {name:.60}. See `waypost signal --help`.")
    value = parse_json(data, "The data")
    with open_store(store) as opened:
        is_new = opened.signal(id, name, value, key)
        _report(opened, id, "signal", is_new=is_new, as_json=json)


def _report(store: Store, id: str, what: str, *, is_new: bool, as_json: bool) -> None:
    if as_json:
        say_json({"id": id, "sent": is_new})
        return
    if not is_new:
        say(f"Run {id} has had a {what} with this key, so nothing was added.")
        return
    say(f"The {what} is in the inbox of run {id}.")
    view = store.read(id)
    if fold_of(view).progress.finished:
        say("The run has finished, so only a rewind would have it read that.")
    elif not _will_be_read(store, id):
        say(f"The run is not running, and reads its inbox when it is resumed. {directions_of(view).carry_on()}")


def _will_be_read(store: Store, id: str) -> bool:
    storage = storage_of(store)
    root = storage.catalog.children.root_of(storage.catalog.find(id).number)
    return storage.shared or storage.leases.is_owned(root) or storage.catalog.schedule.queue_of(root) is not None


@app.command()
def cancel(
    id: RunId,
    temporal: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also tell this Temporal server, so that its worker stops at once."),
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Pause a run and its children at their next checkpoints.

    Nothing is lost. Workers leave the run alone until it is resumed or submitted again.

    Examples:
        waypost cancel fix
    """
    with open_store(store) as opened:
        if temporal:
            from waypost._fleet.fleet import Fleet

            cancelled = Fleet(opened, temporal=temporal).cancel(id)
        else:
            cancelled = opened.cancel(id)
        directions = directions_of(opened.read(id))
    if json:
        say_json({"id": id, "cancelled": cancelled})
    elif cancelled:
        say(f"Run {id} will pause at its next checkpoint. {directions.carry_on()}")
    else:
        say(f"Run {id} has nothing left to do, or is cancelled already.")
