"""Effects that the user's code makes, and knows again by their names."""

from __future__ import annotations

import os
from typing import Any

from msgspec.structs import replace

from waypost._base.errors import ToolFailed, UsageError, WaypostError, warn
from waypost._dialects import ToolCall
from waypost._effects.access import signature_of
from waypost._effects.results import as_data
from waypost._effects.tools import OUTSIDE, AnyTool, Tool
from waypost._journal import markers
from waypost._journal.extensions import CHILD
from waypost._journal.records import Pending
from waypost._runs.calls.job import CallJob, Steps
from waypost._runs.calls.replay import Opening, claim_name, failure_mark, find_named, replay_state
from waypost._runs.calls.settle import settle
from waypost._runs.calls.waiting import hold_run
from waypost._runs.session.marks import latest_marked, mark_for
from waypost._runs.session.session import Session


class Performed(set[str]):
    """A memo of the session: the ids of the effects that this program has asked for."""


def job_from_code(session: Session, name: str, tool: AnyTool, arguments: dict[str, Any]) -> CallJob:
    if not isinstance(name, str) or not name:
        raise UsageError("An effect needs a name that stays the same across restarts. Give one as text.")
    if not isinstance(tool, Tool) or tool.effect == "read":
        raise UsageError("perform() takes a @waypost.tool that is not a read. Call a read directly.")
    arguments = signature_of(tool).bind_from_code(arguments)
    session.check_open()
    scope = CHILD.of(session.fold.setup)
    business = mark_for("performed", [tool.name, name, scope] if scope else [tool.name, name])
    claim_name(session, name, "perform")
    id = markers.performed_id(business[-12:])
    session.memos[Performed].add(id)
    job = CallJob(session, ToolCall(id, None, tool.name, arguments, ""), tool)
    job.business = business
    return job


def is_replay(session: Session, job: CallJob) -> bool:
    """Whether an earlier opening has come to this effect. Raises `ToolFailed` if the run has acted on its failure."""
    failure = find_named(session, failure_mark(job.call.id))
    is_known = bool(failure)
    if session.fold.progress.steps and not is_known:
        is_known = bool(session.draft.pending(job.call.id) or latest_marked(session, job.business))
    if is_known:
        replay_state(session)
    if failure:
        raise ToolFailed(failure.value)
    return is_known


def perform(session: Session, name: str, job: CallJob) -> Steps[Any]:
    assert job.tool
    status, value = yield from settle(session, job)
    if status == "unknown":
        raise WaypostError(str(value))
    if status != "done":
        raise ToolFailed(str(value))
    recorded = job.facts.recorded
    if (
        recorded
        and recorded.first
        and not job.tool.key
        and recorded.args != session.secrets.hide(as_data(job.call.args))
    ):
        warn(
            f"{job.tool.name} was performed as {name!r} with other arguments, and was not run again. "
            "Is the name reused?"
        )
    return value


def hold_forgotten_effects(session: Session) -> None:
    """Only code can carry its own effect on, by asking again. One that the run has gone past has been dropped.

    If the run has not moved, the program may yet open it again and ask.
    """
    if not session.driver.has_ended:
        return
    performed = session.memos[Performed]
    pendings = session.fold.progress.pending
    unasked = [p for p in pendings if markers.is_performed(p.id) and p.id not in performed and p.effect in OUTSIDE]
    has_gone_past = session.fold.progress.turn > session.memos[Opening].turn
    reasons = []
    for pending in unasked:
        reason = ("it was interrupted" if pending.began else "it has not run") + markers.FORGOTTEN
        if has_gone_past and not pending.hold:
            session.draft.hold(_with_key(pending), "in_doubt", reason)
            reasons.append(f"{pending.tool}: {reason}")
        elif not pending.hold:
            warn(f"Run {session.run.id} has an open call of {pending.tool}: {reason} yet.")
    if any(has_gone_past or markers.is_forgotten(pending.reason) for pending in unasked):
        raise hold_run(session, "; ".join(reasons), is_new=bool(reasons), files=False)


def _with_key(pending: Pending) -> Pending:
    """The key becomes `call.key` if the effect is run after all."""
    return replace(pending, key=pending.key or os.urandom(16).hex())
