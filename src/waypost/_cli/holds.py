"""`waypost resolve`, `approve` and `deny`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

from waypost._base.errors import RunWaiting
from waypost._cli import completion
from waypost._cli.app import JsonOption, RunId, SeenOption, StoreOption, app, open_store, say, say_json
from waypost._cli.fleet_handoff import awaits_workers
from waypost._cli.settings import recorded_secrets
from waypost._runs.access import row_of, set_secrets, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of
from waypost._runs.options import UNSET

CallId = Annotated[
    str,
    typer.Argument(
        metavar="CALL", help="The held call's id, as `waypost show` prints it.", autocompletion=completion.held_calls
    ),
]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Record this name as who decided. Default: user@host.")]


def _decide(
    location: str | None, id: str, call: str, as_json: bool, has_text: bool, verdict: Callable[[Store], int]
) -> None:
    with open_store(location) as store:
        view = store.read(id)
        if has_text:
            set_secrets(store, recorded_secrets(view))
        has_workers = awaits_workers(store, id)  # a worker may take the run as soon as the decision is made
        seq = verdict(store)
        if as_json:
            say_json({"id": id, "seq": seq})
            return
        say(f"Recorded at {id}@{seq}. {_what_follows(store.read(id), call, has_workers=has_workers)}")


def _what_follows(view: RunView, call: str, *, has_workers: bool) -> str:
    storage = storage_of(view)
    number = row_of(view).number
    directions = directions_of(view, is_with_worker=has_workers)
    others = [hold for hold in view.open_calls if hold.needs_person and hold.id != call]
    if others:
        return str(RunWaiting(view.id, others, seq=view.seq, _directions=directions))
    if "cancel" in storage.inbox.kinds(number):
        return directions.carry_on()
    if directions.carrier != "workers" and storage.leases.is_owned(storage.catalog.children.root_of(number)):
        return "The run is running, and will act on it."
    return directions.once_due()


@app.command()
def resolve(
    id: RunId,
    call: CallId,
    done: Annotated[
        str | None, typer.Option(metavar="RESULT", help="The call did happen. The model gets this as its result.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run the call again.")] = False,
    failed: Annotated[
        str | None,
        typer.Option(metavar="REASON", help="The call did not happen, and is not to run. The model gets this reason."),
    ] = None,
    by: By = None,
    seen: SeenOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Settle a call that is in doubt, or held as a repeat.

    A call is in doubt when its run was killed while it ran, so that waypost cannot tell whether it happened. A repeat
    is a call that another branch of the run has made already. Find out what happened, then give one of --done, --retry
    and --failed.

    Examples:
        waypost resolve order-7 9d94e063.1 --done "Paid."
        waypost resolve order-7 9d94e063.1 --retry
        waypost resolve order-7 9d94e063.1 --failed "The bank was down."
    """
    result = UNSET if done is None else done
    _decide(
        store,
        id,
        call,
        json,
        not retry,
        lambda s: s.resolve(id, call, done=result, retry=retry, failed=failed, by=by, seen=seen),
    )


@app.command()
def approve(
    id: RunId, call: CallId, by: By = None, seen: SeenOption = None, store: StoreOption = None, json: JsonOption = False
) -> None:
    """Allow a call that waits for approval.

    This records your decision. The call runs when the run is resumed.

    Examples:
        waypost approve fix 9d94e063.1
    """
    _decide(store, id, call, json, False, lambda opened: opened.approve(id, call, by=by, seen=seen))


@app.command()
def deny(
    id: RunId,
    call: CallId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Tell the model why.")] = "",
    by: By = None,
    seen: SeenOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Refuse a call that waits for approval.

    The call does not run, and the model is told so when the run is resumed.

    Examples:
        waypost deny fix 9d94e063.1 --reason "Do not push to main."
    """
    _decide(store, id, call, json, bool(reason), lambda opened: opened.deny(id, call, reason=reason, by=by, seen=seen))
