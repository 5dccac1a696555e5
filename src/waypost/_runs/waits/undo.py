"""Taking finished effects back with their tools' `undo`: newest first, each through the ledger and each once."""

from __future__ import annotations

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from waypost._base.errors import ToolFailed, UsageError
from waypost._dialects import ToolCall
from waypost._effects.access import signature_of
from waypost._effects.ledger import Known, effects_of_branch
from waypost._effects.tools import AnyTool, BadArguments, Call, Tool, is_async
from waypost._journal import markers
from waypost._journal.records import Named
from waypost._runs.calls.job import CallJob, Steps
from waypost._runs.calls.outcomes import whole_result
from waypost._runs.calls.perform import Performed
from waypost._runs.calls.settle import settle
from waypost._runs.inbox.taking import safe_point_of_code
from waypost._runs.session.marks import mark_for
from waypost._runs.session.session import Session
from waypost._runs.waits import steps
from waypost._storage.catalog import Point


class UndoReport(Struct, frozen=True, kw_only=True):
    """What `undo` covered, the newest first. Each effect is a dict of its `tool`, `args`, `status` and `result`.

    Attributes:
        undone: The effects that were taken back.
        left: Those that stay: the tool has no `undo` or was not given, or the outcome is unknown.
    """

    undone: list[dict[str, Any]]
    left: list[dict[str, Any]]


def undo(session: Session, name: str, tools: Iterable[AnyTool], since: int | str | None) -> Steps[UndoReport]:
    by_name = checked_tools(tools)
    if session.running:
        raise UsageError(f"A call of run {session.run.id} is running. Undo once it has ended.")
    start = None if since is None else session.journal.locate(session.run, since)
    mark, named = steps.look_up(session, name, "undo")
    effects = _effects(session)
    if named is None:
        steps.begin(session, name, "undo")
        keys = [effect.key for effect in _standing(session, effects, start)]
        named = steps.record(session, Named(mark, "undo", name, keys), f"undo {name}")
    return (
        yield from _undo_all(session, [effects[key] for key in named.value if key in effects], by_name, may_pause=True)
    )


def undo_since(session: Session, tools: Iterable[AnyTool], target: Point) -> Steps[UndoReport]:
    """The effects that a rewind to `target` would leave behind. A cancel does not stop this: it keeps workers off."""
    by_name = checked_tools(tools)
    return (yield from _undo_all(session, _standing(session, _effects(session), target), by_name, may_pause=False))


def checked_tools(tools: Iterable[AnyTool]) -> dict[str, AnyTool]:
    listed = None if isinstance(tools, Tool | str) or not isinstance(tools, Iterable) else list(tools)
    if listed is None or not all(isinstance(tool, Tool) for tool in listed):
        raise UsageError(f"An undo takes a list of tools, not {tools!r:.60}. Give those whose effects are to go.")
    for tool in listed:
        signature_of(tool)  # which checks its `undo`
    return {tool.name: tool for tool in listed}


def _effects(session: Session) -> dict[str, Known]:
    """Those of this branch, with its children's and with those that it has taken over from other branches."""
    effects = effects_of_branch(session.journal, session.run, session.head)
    session.ledger.refresh(force=True)
    for key in session.fold.accounted & session.ledger.elsewhere.keys():
        theirs = session.ledger.elsewhere[key]
        ours = effects.setdefault(key, theirs)
        if theirs.status == "done" and ours.status != "done":
            ours.status = "done"
            ours.result = theirs.result
            ours.whole = theirs.whole
        if ours.first is None:
            ours.first = theirs.first
            ours.args = theirs.args
            ours.time = theirs.time
    return effects


def _standing(session: Session, effects: dict[str, Known], since: Point | None) -> list[Known]:
    """The newest first. All that a child has done counts as later than `since`, unless its call had ended by then."""
    earlier: set[str] = set()
    if since:
        earlier.update(effects_of_branch(session.journal, session.run, since, with_open=False))
        earlier.update(session.journal.fold(since).accounted)
    undone = {effect.undoes for effect in effects.values() if effect.status == "done"}
    made = [effect for effect in effects.values() if effect.first and effect.status not in ("failed", "denied")]
    standing = [effect for effect in made if not effect.undoes and effect.key not in earlier | undone]
    return _in_order(standing)[::-1]


def _in_order(effects: list[Known]) -> list[Known]:
    """By time; but within one run by SEQ, since the clock may have been set back."""
    by_run: dict[int, list[Known]] = defaultdict(list)
    for effect in sorted(effects, key=lambda effect: effect.first or (0, 0)):
        by_run[effect.first.run if effect.first else 0].append(effect)
    return list(heapq.merge(*by_run.values(), key=lambda effect: effect.time))


def _undo_all(
    session: Session, effects: list[Known], tools: dict[str, AnyTool], *, may_pause: bool
) -> Steps[UndoReport]:
    report = UndoReport(undone=[], left=[])
    for effect in effects:
        tool = tools.get(effect.tool)
        result = whole_result(session, effect)
        shown = {"tool": effect.tool, "args": effect.args, "status": effect.status, "result": result}
        if tool and tool.undo and effect.status == "done":
            yield from _undo_one(session, tool, effect, result, may_pause=may_pause)
            report.undone.append(shown)
        else:
            report.left.append(shown)
    return report


def _undo_one(session: Session, tool: AnyTool, effect: Known, result: Any, *, may_pause: bool) -> Steps[None]:
    business = mark_for("undo", effect.key)
    id = markers.performed_id(business[-12:])
    session.memos[Performed].add(id)
    earlier = session.ledger.of_business(business, session.head)
    if earlier and earlier.status == "done":
        return
    if may_pause and not session.fold.progress.finished:
        safe_point_of_code(session)
    undoing = _as_tool(tool, effect, result)
    job = CallJob(session, ToolCall(id, None, undoing.name, effect.args, ""), undoing)
    job.business = business
    job.undoes = effect.key
    status, value = yield from settle(session, job)
    if status != "done":
        raise ToolFailed(f"The undo of {effect.tool} failed, so older effects were not undone: {value}")


def _as_tool(tool: AnyTool, effect: Known, result: Any) -> AnyTool:
    """`undo`, as a tool of the same class. It gets its arguments from the effect, and not from its own call."""
    function = tool.undo
    assert function
    signature = signature_of(tool)
    arguments = effect.args
    with contextlib.suppress(BadArguments):  # code may have passed what the hints do not describe
        arguments = signature.bind(arguments)

    def call_it(waypost_call: Call, **_: Any) -> Any:
        return function(**signature.for_hook(function, {"result": result} | arguments, waypost_call))

    async def await_it(waypost_call: Call, **_: Any) -> Any:
        return await call_it(waypost_call)

    return Tool(
        await_it if is_async(function) else call_it,
        name=f"undo_{tool.name}"[:64],
        effect=tool.effect,
        timeout=tool.timeout,
        retry=tool.retry if tool.effect == "idempotent" else None,
        version=tool.version,
        schema={"type": "object"},
    )
