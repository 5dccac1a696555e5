"""`waypost state`, `recall` and `handover`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost._cli.app import JsonOption, Reference, RunId, StoreOption, app, open_store, say, say_json, split
from waypost._journal.extensions import COMMAND
from waypost._runs.access import setup_of


@app.command()
def state(reference: Reference, store: StoreOption = None, json: JsonOption = False) -> None:
    """Print a run's working state, as STATE.md.

    The working state is the goal, the rules, what is done and what comes next. No model is called.

    Examples:
        waypost state fix
        waypost state fix@turn:2
    """
    with open_store(store) as opened:
        view = opened.read(*split(reference))
        if json:
            say_json(view.state_data())
        else:
            say(view.state_md(), end="")


@app.command()
def recall(
    reference: Reference,
    query: Annotated[
        str, typer.Argument(metavar="[QUERY]", help="The words to look for, or '#N' for message N in full.")
    ] = "",
    kind: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="Only hits of this kind: user, model, result, effect, decision, milestone or file."
        ),
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="Show at most N hits.")] = 5,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Search one run's whole history.

    This includes the contexts that handovers have archived. `waypost search` looks in every run.

    Examples:
        waypost recall fix "parser.py"
        waypost recall fix --kind user
    """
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
    archive: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write STATE.md and the old context to this folder.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Archive a run's context, and start a fresh one.

    The new context starts from the run's working state. A running run hands over at its next turn.

    Examples:
        waypost handover fix
    """
    with open_store(store) as opened:
        seq = opened.handover(id, archive=archive or (COMMAND.of(setup_of(opened.read(id))) or {}).get("archive"))
        done = seq is not None and opened.read(id, seq).checkpoint.kind == "handover"
    if json:
        say_json({"id": id, "seq": seq, "done": done})
    else:
        say(f"Handed over at {id}@{seq}." if done else f"Run {id} will hand over before the model next speaks.")
