"""A person's verdict on a held call."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from waypost._base.errors import OpenCall, UsageError
from waypost._dialects import ToolCall
from waypost._effects.ledger import ANY_TOOL
from waypost._journal.fold import Fold
from waypost._journal.kinds import CallStatus, Hold
from waypost._journal.records import Pending
from waypost._runs import assumptions
from waypost._runs.calls.outcomes import stage_outcome
from waypost._runs.options import Ruling
from waypost._runs.session.relatives import accounted_in_tree
from waypost._runs.session.seen import check_seen
from waypost._runs.session.session import Session
from waypost._runs.session.standing import open_calls, spell_time

_RULINGS: dict[Hold, tuple[Ruling, ...]] = {
    "in_doubt": ("done", "retry", "failed"),
    "repeat": ("done", "retry", "failed", "deny"),
    "needs_approval": ("approve", "deny", "failed"),
    "stale": ("approve", "deny"),
    "question": (),  # a message answers it
}


def judge(session: Session, id: str, ruling: Ruling, value: Any, by: str | None, seen: int | None = None) -> int:
    """`value` is the result of a call that is done, or the reason why one failed or is denied."""
    session.check_open()
    check_seen(session, seen)
    reason = stage_ruling(session, id, ruling, value, by, session.storage.now())
    is_idle = not session.running
    return session.commit("resolve", files=is_idle, state=is_idle, reason=reason)


def stage_ruling(session: Session, id: str, ruling: Ruling, value: Any, by: str | None, when: float) -> str:
    """Returns the reason for its checkpoint. `when` the person gave it counts against an approval's time limit."""
    hold, pending = held_call(session.run.id, session.fold, id, ruling, when, live=bool(session.running))
    if hold.status == "in_doubt" and ruling != "done":
        _check_not_finished(session, pending)
    if hold.status == "repeat":
        _account_for_repeat(session, hold, ruling)
    if hold.status == "stale":
        assumptions.accept(session, pending, denied=ruling == "deny", reason=value)
    elif ruling == "approve" and pending.undos:  # that is no approval of the call itself, should its tool ask for one
        for key in pending.undos:
            session.draft.account_for(key)
        session.draft.set_pending(replace(pending, hold="", reason="", wake_at=0.0, undos=()))
    elif ruling == "approve":
        session.draft.set_pending(replace(pending, hold="", reason="", approved=True, wake_at=0.0))
    elif ruling == "retry":
        approved = pending.approved or hold.status == "in_doubt"
        pending = replace(pending, stage="new", hold="", reason="", gave_up=False)
        session.draft.set_pending(replace(pending, cleared=True, approved=approved))
    else:
        _give_outcome(session, hold, pending, ruling, value)
    return f"{pending.tool} {id}: {ruling}, by {by or session.owner.name}"


def held_call(run: str, fold: Fold, id: str, ruling: Ruling, when: float, *, live: bool) -> tuple[OpenCall, Pending]:
    """Raises `UsageError` unless the run has such a call, and the ruling can settle it."""
    calls = open_calls(fold, live=live)
    hold = next((call for call in calls if call.id == id), None)
    pending = next((pending for pending in fold.progress.pending if pending.id == id), None)
    if hold is None:
        held = ", ".join(call.id for call in calls if call.needs_person) or "none"
        raise UsageError(f"Run {run} has no open call {id!r:.60}. The calls that wait for a person: {held}.")
    if pending is None or not hold.is_hold:
        raise UsageError(f"Call {id} does not wait for a person. Resume the run.")
    if not hold.needs_person:
        raise UsageError(f"Call {id} waits for a {hold.status}, not for a person. Next: {hold.next_step(run)}")
    if ruling not in _RULINGS.get(pending.hold or "in_doubt", ()):
        raise UsageError(f"Call {id} is {hold.status}, so '{ruling}' does not apply. Use {hold.next_step(run)}")
    if ruling == "approve" and pending.wake_at and when >= pending.wake_at:
        raise UsageError(f"The time to approve call {id} ended at {spell_time(pending.wake_at)}. Resume the run.")
    return hold, pending


def _check_not_finished(session: Session, pending: Pending) -> None:
    session.ledger.refresh(force=True)
    if session.ledger.has_finished(pending.key):
        raise UsageError(
            f"Call {pending.id} is not in doubt: {pending.tool} finished on another branch (before a rewind, or in a "
            "fork). Resume the run, and it takes the recorded result."
        )


def _give_outcome(session: Session, hold: OpenCall, pending: Pending, ruling: Ruling, value: Any) -> None:
    of_reply = (call for call in session.draft.open_calls if call.id == hold.id)
    call = next(of_reply, ToolCall(hold.id, None, pending.tool, None, ""))
    status: CallStatus = "done" if ruling == "done" else "failed"
    if ruling == "deny":
        value = f"A person denied this call, so it was not run. {value or ''}".strip()
    if hold.status == "in_doubt":
        session.draft.account_for(pending.key)
        if status == "failed" and not call.dialect:
            status = "denied"  # a failed action may be tried again, and code will ask again by name
        stage_outcome(session, call, pending, status, value)
    elif call.dialect:
        stage_outcome(session, call, None, status, value)
    else:  # code will ask again by name, and must get the same answer
        stage_outcome(session, call, replace(pending, key=hold.id), "done" if ruling == "done" else "denied", value)


def _account_for_repeat(session: Session, hold: OpenCall, ruling: Ruling) -> None:
    session.ledger.refresh(force=True)
    effects = session.ledger.unaccounted(hold.tool, accounted_in_tree(session))
    named = [effect for effect in effects if effect.tool != ANY_TOOL]
    if ruling == "done" and named:
        alike = [effect for effect in named if effect.args == hold.args]
        session.draft.account_for((alike or named)[0].key)
    if ruling in ("done", "retry"):  # a person has now weighed what a damaged journal may hide
        for effect in effects:
            if effect.tool == ANY_TOOL:
                session.draft.account_for(effect.key)
