"""`waypost state`, `recall` and `handover`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost._cli.app import JsonOption, Reference, RunId, StoreOption, app, open_store, say, say_json, split
from waypost._journal.extensions import COMMAND
from waypost._runs.access import setup_of


@app.command()
def state(reference: Reference, store: StoreOption = None, json: JsonOption = False) -> None:
    """Print STATE.md as of a checkpoint. No model is called."""
    with open_store(store) as opened:
        view = opened.read(*split(reference))
        if json:
            say_json(view.state_data())
        else:
            say(view.state_md(), end="")


@app.command()
def recall(
    reference: Reference,
    query: Annotated[str, typer.Argument(help="Plain text, or '#N' for that message in full.")] = "",
    kind: Annotated[
        str | None, typer.Option(help="Only user, model, result, effect, decision, milestone or file.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many hits.")] = 5,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Search a run's whole history, archived contexts too."""
    with open_store(store) as opened:
        hits = opened.read(*split(reference)).recall(query, kind=kind, limit=limit)
    if json:
        say_json(hits)
    elif hits:
        say("\n\n".join(f"[{hit.ref or '-'} {hit.kind}, turn {hit.turn}]\n{hit.text}" for hit in hits))
    else:
        say("Nothing found.", error=True)


@app.command()
def handover(
    id: RunId,
    archive: Annotated[str | None, typer.Option(metavar="DIR", help="Write STATE.md and the old context here.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Archive a run's context and start a fresh one. A live run does so at its next turn."""
    with open_store(store) as opened:
        seq = opened.handover(id, archive=archive or (COMMAND.of(setup_of(opened.read(id))) or {}).get("archive"))
        done = seq is not None and opened.read(id, seq).checkpoint.kind == "handover"
    if json:
        say_json({"id": id, "seq": seq, "done": done})
    else:
        say(f"Handed over at {id}@{seq}." if done else f"Run {id} will hand over before the model next speaks.")
