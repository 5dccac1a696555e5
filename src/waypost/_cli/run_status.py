"""`waypost ls` and `waypost show`."""

from __future__ import annotations

import json as jsonlib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import typer

from waypost._base.errors import how_to_settle
from waypost._base.text import clip, name_some
from waypost._cli.app import (
    JsonOption,
    Reference,
    StoreOption,
    app,
    jsonable,
    local_time,
    open_store,
    say,
    say_json,
    say_table,
    spell_cost,
    split,
)
from waypost._cli.next_step import command_in
from waypost._cli.progress import spell_call
from waypost._dialects import calls_to_show, results_in, text_of
from waypost._dialects.reading import media_in
from waypost._journal.extensions import FRAMEWORK
from waypost._runs.access import journal_of, point_of, setup_of, storage_of
from waypost._runs.api.log import RunInfo, as_trees, moment
from waypost._runs.api.store import STATUSES, Store
from waypost._runs.api.views import RunView, directions_of, unread_signals
from waypost._storage.catalog import Point


@app.command()
def ls(
    status: Annotated[
        str | None, typer.Option(metavar="STATUS", help=f"Only runs that are {', '.join(STATUSES)}.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="List only the latest N.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """List the runs, the most recently changed first.

    Examples:
        waypost ls
        waypost ls --status waiting
    """
    with open_store(store) as opened:
        runs = opened.runs(status=status, limit=limit)
        if json:
            say_json(runs)
        elif not runs:
            say("No runs.", error=True)
        else:
            rows = [_row(opened, run, depth) for run, depth in as_trees(runs)]
            heads = ["ID", "STATUS", "TURN", "SEQ", "COST", "CHANGED", "GOAL"]
            say_table(heads, rows, optional="COST")


def _row(store: Store, run: RunInfo, depth: int) -> list[str]:
    status = f"sleeping: {_spell_waits(store, run)}" if run.status == "sleeping" else run.status
    numbers = [str(run.turn), str(run.seq), spell_cost(run.cost)]
    return ["  " * depth + run.id, status, *numbers, local_time(run.time), clip(run.goal, 60)]


def _spell_waits(store: Store, run: RunInfo) -> str:
    point = Point(storage_of(store).catalog.find(run.id).number, run.seq)
    waits = [pending for pending in journal_of(store).progress(point).pending if pending.hold]
    signals = sorted({wait.args["signal"] for wait in waits if wait.hold == "signal"})
    deadline = min((wait.wake_at for wait in waits if wait.wake_at), default=None)
    parts = [f"for {clip(', '.join(signals), 30)}"] if signals else []
    if deadline:
        parts.append(f"until {local_time(moment(deadline))}")
    return " ".join(parts)


def spell_result(view: RunView) -> str:
    """The model's answer, or what a workflow has finished with."""
    if view.result is None:
        return view.answer or ""
    return view.result if isinstance(view.result, str) else _as_json(view.result)


def summary(view: RunView) -> dict[str, Any]:
    return {
        "id": view.id,
        **msgspec.structs.asdict(view.checkpoint),
        "status": view.status,
        "goal": view.goal,
        "workspace": view.workspace,
        "answer": view.answer,
        "open_calls": view.open_calls,
        "undelivered": view.undelivered,
        "result": view.result,
        "wake_at": view.wake_at,
        "signals": unread_signals(view),
        "queue": storage_of(view).catalog.schedule.queue_of(point_of(view).run),
        "parent_run": view.parent_run,
        "children": view.children,
    }


@app.command()
def show(
    reference: Reference,
    messages: Annotated[
        bool,
        typer.Option(
            "--messages", help="Also print the context: the messages that the model is sent. JSON always has them."
        ),
    ] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show how a run stands, and what to type next.

    Examples:
        waypost show fix
        waypost show fix@turn:2 --messages
    """
    with open_store(store) as opened:
        view = opened.read(*split(reference))
        facts = summary(view)
        left_out = view.left_out() if facts["restorable"] else {}
        family = list(_family_lines(opened, view, 0))
        next_steps = _next_steps(opened, view)
    if json:
        say_json(
            facts | {"state": view.state, "left_out": left_out, "messages": view.messages, "origins": view.origins}
        )
        return
    say(f"{view.id}@{view.seq}")
    for name, value in (_fields(view, facts, left_out) | {"children": "\n".join(family)}).items():
        if value:
            say(f"  {name:<12} " + str(value).replace("\n", "\n" + " " * 15))
    for call in view.open_calls:
        say(f"\n{call.id}  {call.status}  {spell_call(call, 100_000)}")
        if call.needs_person and call.wake_at:
            say(f"  It is denied unless approved by {local_time(call.wake_at)}.")
        if call.is_hold:
            say("  " + call.reason.replace("\n", "\n  "))
    if messages:
        _say_messages(view)
    if next_steps:
        say("\n" + "\n".join(next_steps))


def _next_steps(store: Store, view: RunView) -> list[str]:
    """None for an earlier checkpoint, or for a run that needs nothing."""
    if view.seq != storage_of(view).catalog.head(point_of(view).run) or view.status == "done":
        return []
    directions = directions_of(view)
    holds = [call for call in view.open_calls if call.is_hold]
    if any(hold.needs_person for hold in holds) or (holds and view.status == "sleeping"):
        return how_to_settle(holds, view.id, directions, view.seq)
    if view.status == "running":
        return [f"To watch it: {command_in(store, 'log', view.id, options=['--follow'])}"]
    if view.status in ("queued", "interrupted", "waiting", "sleeping"):
        return [directions.once_due()]
    if storage_of(view).shared and directions.carrier == "command":  # a fleet leaves no trace in a run that has failed
        submit = command_in(store, "submit", options=["--id", view.id])
        return [f"If its tools are with the workers: {submit}", directions.carry_on()]
    return [directions.carry_on()]


def _family_lines(store: Store, view: RunView, depth: int) -> Iterator[str]:
    for id in view.children:
        child = store.read(id)
        yield f"{'  ' * depth}{id}  {child.status}  {clip(child.goal or '', 60)}"
        yield from _family_lines(store, child, depth + 1)


def _fields(view: RunView, facts: dict[str, Any], left_out: dict[str, str]) -> dict[str, Any]:
    status: str = view.status
    if status in ("failed", "paused") and facts["reason"]:
        status += f": {facts['reason']}"
    return {
        "status": status,
        "goal": view.goal,
        "time": local_time(facts["time"]),
        "turn": f"{view.turn}; {facts['input_tokens']} tokens in, {facts['output_tokens']} out",
        "cost": spell_cost(view.cost),
        "budget left": ", ".join(_spell_left(name, left) for name, left in facts["budget_left"].items()),
        "model": facts["versions"].get("model"),
        "framework": FRAMEWORK.of(setup_of(view)),
        "owner": facts["owner"],
        "workspace": view.workspace,
        "left out": name_some([f"{path} ({why})" for path, why in left_out.items()]),
        "state": clip(_as_json(view.state), 400) if view.state else None,
        "answer": view.answer,
        "result": None if view.result is None else clip(_as_json(view.result), 2000),
        "undelivered": "\n".join(facts["undelivered"]),
        "signals": name_some(facts["signals"]),
        "queue": facts["queue"],
        "parent": facts["parent_run"],
    }


def _spell_left(name: str, left: float) -> str:
    return spell_cost(left) if name == "cost" else f"{left:.0f} {name}"


def _as_json(value: Any) -> str:
    return jsonlib.dumps(jsonable(value), ensure_ascii=False)


def _say_messages(view: RunView) -> None:
    for message, origin in zip(view.messages, view.origins, strict=True):
        calls = [f"{tool} {_as_json(args)}" for tool, args in calls_to_show(message)]
        media = [f"[{inline.media_type}]" for inline in media_in(message)]
        parts = [text_of(message), *calls, *(text for _, text in results_in(message)), *media]
        say(f"\n[{origin}]\n  " + "\n".join(filter(None, parts)).replace("\n", "\n  "))
