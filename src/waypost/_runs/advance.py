"""One step of a run: settle the open calls, pass on the news, and say whether the model speaks next."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from waypost._effects.access import asks_user
from waypost._effects.toolkit import Offered, Toolkit
from waypost._effects.tools import AnyTool
from waypost._journal.records import USER
from waypost._runs import assumptions
from waypost._runs.calls import perform as performing
from waypost._runs.calls.job import Steps, job_for
from waypost._runs.calls.other_branches import tell_of_other_branches
from waypost._runs.calls.reads import is_plain_read, read_together
from waypost._runs.calls.settle import settle
from waypost._runs.calls.toolkit import toolkit_for
from waypost._runs.calls.waiting import hold_question
from waypost._runs.conversation import setbacks
from waypost._runs.handover import trigger
from waypost._runs.session.limits import check_budget, checkpoint_after_timeout, checkpoint_if_due
from waypost._runs.session.session import Session

_OVERTAKEN = "the user has written since you made this call. Read that first, and make it again if it is still right."


def advance(session: Session, tools: Iterable[Offered]) -> Steps[bool]:
    session.check_open()
    toolkit = toolkit_for(session, tools)
    seq = session.seq
    while session.draft.open_calls:
        yield from settle_next(session, toolkit)
    speaks = session.fold.model_is_next()
    if speaks:
        yield from _before_model_speaks(session)
    if session.seq == seq or session.draft.has_news():  # else `state` has only just been compared
        checkpoint_if_due(session)
    session.memos[performing.Performed].has_ended = not speaks
    return speaks


def _before_model_speaks(session: Session) -> Steps[None]:
    session.pause_if_stopping()
    if session.fold.progress.setback:
        setbacks.recover(session)
    check_budget(session)
    has_beliefs = assumptions.has_beliefs(session)
    if has_beliefs:
        yield from assumptions.check(session)
    session.ledger.refresh()
    if session.ledger.elsewhere:
        tell_of_other_branches(session)
    if session.fold.progress.inbox:
        _deliver(session)
    if has_beliefs or trigger.may_be_due(session):
        trigger.before_model_speaks(session)
        _deliver(session)


def _deliver(session: Session) -> None:
    """While the model is asked for a summary, messages wait for the next context."""
    progress = session.fold.progress
    if progress.inbox and not progress.asks:
        session.draft.deliver()


def settle_next(session: Session, toolkit: Toolkit) -> Steps[None]:
    """Settle the first open call, and with a read the reads that follow it."""
    session.pause_if_stopping()
    if session.fold.progress.pending and _approval_is_overtaken(session):
        first = session.draft.open_calls[0]
        assumptions.refuse_planned(session, _OVERTAKEN)
        if first not in session.draft.open_calls:
            checkpoint_if_due(session, now=True)
            return
    job = job_for(session, toolkit, session.draft.open_calls[0])
    if job.tool and asks_user(job.tool) and not job.facts.problem:
        hold_question(session, job)
    if is_plain_read(session, job):
        reads = yield from read_together(session, toolkit, job)
        assumptions.remember_readings(session, reads)
        if any(outcome.timed_out for _, outcome in reads):
            checkpoint_after_timeout(session)
        return
    if assumptions.has_beliefs(session):
        yield from assumptions.check(session)
    if job.call in session.draft.open_calls:  # unless that check sent it back to the model
        yield from settle(session, job)


def _approval_is_overtaken(session: Session) -> bool:
    """Whether the next call is approved and yet to begin, and the model has not read the user's last words."""
    fold = session.fold
    pending = session.draft.pending(session.draft.open_calls[0].id)
    if pending is None or not pending.approved or pending.began:
        return False
    return bool(fold.undelivered()) or USER in fold.origins[fold.progress.reply_at :]


def perform(session: Session, name: str, tool: AnyTool, arguments: dict[str, Any]) -> Steps[Any]:
    """An effect that the user's code makes, and knows again by its name."""
    job = performing.job_from_code(session, name, tool, arguments)
    if not session.running:  # an effect inside a tool belongs to a call that has been let through
        session.pause_if_stopping()
        if assumptions.has_beliefs(session):
            yield from assumptions.before_performing(session, job)
    return (yield from performing.perform(session, name, job))
