"""How a run stands now: what it waits for, what it has not read, and its family."""

from __future__ import annotations

from collections import Counter

from waypost._base.errors import OpenCall, spell_choices
from waypost._effects.ledger import own_children
from waypost._runs.access import fold_of, journal_of, row_of, storage_of
from waypost._runs.api.log import run_infos
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of, unread_signals
from waypost._storage.catalog import Point, RunRow
from waypost._viewer.display import PAGE, Json, shown, shown_arguments
from waypost._viewer.effects import effect_row, own_and_foreign
from waypost._viewer.parameters import At
from waypost._viewer.run_list import run_row

_MOST_EARLIER_CALLS = 3


def standing(store: Store, asked: At) -> Json:
    view = store.read(asked.run)
    holds = [call for call in view.open_calls if call.is_hold]
    messages = view.undelivered
    return {
        "seq": view.seq,
        "goal": shown(view.goal or ""),
        "workspace": shown(str(view.workspace)) if view.workspace else None,
        "has_files": fold_of(view).progress.tree is not None,
        "parent_run": view.parent_run,
        "carry_on": shown(directions_of(view).once_due()),
        "holds": [_hold(store, view, call) for call in holds if call.needs_person],
        "waits": [_call(view, call) for call in holds if not call.needs_person],
        "messages": [shown(text) for text in messages[:PAGE]],
        "more_messages": len(messages[PAGE:]),
        "signals": [[shown(name), count] for name, count in Counter(unread_signals(view)).items()],
        "is_workflow": not view.turn and bool(fold_of(view).progress.steps or fold_of(view).progress.finished),
    }


def _call(view: RunView, call: OpenCall) -> Json:
    return {
        "id": call.id,
        "tool": shown(call.tool),
        "args": shown_arguments(call.args),
        "status": call.status,
        "reason": shown(call.reason),
        "wake_at": call.wake_at.timestamp() if call.wake_at else None,
        "child": call.run,
        "next_step": shown(spell_choices(call, view.id, directions_of(view))),
    }


def _hold(store: Store, view: RunView, call: OpenCall) -> Json:
    earlier = []
    if call.status == "repeat":
        _, foreign = own_and_foreign(store, view)
        of_tool = [effect for effect in foreign if effect.tool == call.tool]
        of_tool.sort(key=lambda effect: effect.args == call.args)
        earlier = [effect_row(store, effect) for effect in of_tool[-_MOST_EARLIER_CALLS:]]
    is_decided = storage_of(store).inbox.has_mark(row_of(view).number, f"decision:{call.id}")
    return _call(view, call) | {"earlier": earlier, "is_decided": is_decided}


def family(store: Store, run: RunRow) -> Json:
    """The tree that the run is part of, from its top. It has no rows if the run has neither parent nor child."""
    catalog = storage_of(store).catalog
    ties = catalog.children.in_family(run.family)
    top = catalog.children.root_of(run.number)
    own = own_children(ties, journal_of(store).lineage(Point(top, catalog.head(top)))) if ties else []
    if run.number not in (top, *(tie.run for tie in own)):  # a rewind has left it behind
        top = run.number
        own = catalog.children.descendants(top)
    numbers = {tie.run for tie in own}
    below: dict[int, list[int]] = {}
    for tie in own:
        if tie.id:
            below.setdefault(tie.parent if tie.parent in numbers else top, []).append(tie.run)
    members = []
    waiting = [(top, 0)] if below else []
    while waiting:
        number, depth = waiting.pop()
        members.append((number, depth))
        waiting += [(child, depth + 1) for child in reversed(below.get(number, []))]
    rows = []
    for number, depth in members[:PAGE]:
        rows += [run_row(store, info, depth) for info in run_infos(catalog.list_runs(catalog.name(number)))]
    return {"runs": rows, "more": len(members[PAGE:])}
