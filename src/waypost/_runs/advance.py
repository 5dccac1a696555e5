"""One step of a run: settle the open calls, pass on the news, and say whether the model speaks next."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import Any

from waypost._dialects import ToolCall
from waypost._effects.access import asks_user
from waypost._effects.toolkit import Offered, Toolkit
from waypost._effects.tools import AnyTool
from waypost._journal.records import USER
from waypost._runs import assumptions
from waypost._runs.calls import perform as performing
from waypost._runs.calls.job import CallJob, Steps, job_for
from waypost._runs.calls.other_branches import tell_of_other_branches
from waypost._runs.calls.reads import is_plain_read, read_together
from waypost._runs.calls.replay import raise_if_asleep
from waypost._runs.calls.settle import settle
from waypost._runs.calls.toolkit import toolkit_for
from waypost._runs.calls.waiting import hold_question
from waypost._runs.children.side_by_side import side_by_side
from waypost._runs.conversation import setbacks
from waypost._runs.handover import trigger
from waypost._runs.inbox.taking import reach_safe_point, safe_point_of_code, take_inbox
from waypost._runs.session.limits import check_budget, checkpoint_after_timeout, checkpoint_if_due
from waypost._runs.session.session import Session

_OVERTAKEN = "the user has written since you made this call. Read that first, and make it again if it is still right."


def advance(session: Session, tools: Iterable[Offered]) -> Steps[bool]:
    if session.closed:
        session.check_open()
    toolkit = toolkit_for(session, tools)
    seq = session.seq
    while session.draft.open_calls:
        yield from settle_next(session, toolkit)
    if monotonic() >= session.listener.next_look:
        reach_safe_point(session)
    if session.fold.progress.finished:
        return False
    speaks = session.fold.model_is_next() or _is_woken(session)
    if speaks:
        yield from _before_model_speaks(session)
    if session.seq == seq or session.draft.has_news():  # else `state` has only just been compared
        checkpoint_if_due(session)
    session.driver.has_ended = not speaks
    return speaks


def _is_woken(session: Session) -> bool:
    """A last look, so that a message which came during the model's last reply is not left waiting."""
    take_inbox(session)
    return session.fold.model_is_next()


def _before_model_speaks(session: Session) -> Steps[None]:
    session.pause_if_stopping()
    if session.fold.progress.setback:
        setbacks.recover(session)
    check_budget(session)
    has_beliefs = assumptions.has_beliefs(session)
    if has_beliefs:
        yield from assumptions.check(session)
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
    """Settle the first open call; with a read the reads that follow it, and with a `delegate` call its fellows."""
    if session.fold.progress.pending or monotonic() >= session.listener.next_look:
        reach_safe_point(session)
        if not session.draft.open_calls:  # a message or a decision has settled it
            return
    session.pause_if_stopping()
    if session.fold.progress.pending and _approval_is_overtaken(session) and _send_back(session):
        return
    job = job_for(session, toolkit, session.draft.open_calls[0])
    if job.effect == "read" and (yield from _read_or_ask(session, toolkit, job)):
        return
    if assumptions.has_beliefs(session):
        yield from assumptions.check(session)
        if job.call not in session.draft.open_calls:  # that check sent it back to the model
            return
    if job.effect == "delegate":
        yield from _delegate_together(session, toolkit)
    else:
        yield from settle(session, job)


def _read_or_ask(session: Session, toolkit: Toolkit, job: CallJob) -> Steps[bool]:
    """False if the read has an approval, a retry or a wait, and so must be settled as an effect is."""
    if job.tool and asks_user(job.tool) and not job.facts.problem:
        hold_question(session, job)
    if not is_plain_read(session, job):
        return False
    reads = yield from read_together(session, toolkit, job)
    assumptions.remember_readings(session, reads)
    if any(outcome.timed_out for _, outcome in reads):
        checkpoint_after_timeout(session)
    return True


def _send_back(session: Session) -> bool:
    """Refuse the planned calls, so that the model reads the user's words first. False if the next call stays open."""
    first = session.draft.open_calls[0]
    assumptions.refuse_planned(session, _OVERTAKEN)
    if first in session.draft.open_calls:
        return False
    checkpoint_if_due(session, now=True)
    return True


def _delegate_together(session: Session, toolkit: Toolkit) -> Steps[None]:
    """The reply's `delegate` calls, up to the first call that may change something: order counts from there."""
    calls = {}
    for call in session.draft.open_calls:
        tool = toolkit.by_name.get(call.tool)
        if tool and tool.effect == "delegate":
            calls[call.id] = partial(_settle_if_open, session, toolkit, call)
        elif tool and tool.effect != "read":
            break
    yield from side_by_side(session, calls)


def _settle_if_open(session: Session, toolkit: Toolkit, call: ToolCall) -> Steps[Any]:
    if call in session.draft.open_calls:
        yield from settle(session, job_for(session, toolkit, call))


def _approval_is_overtaken(session: Session) -> bool:
    """Whether the next call is approved and yet to begin, and the model has not read the user's last words."""
    fold = session.fold
    pending = session.draft.pending(session.draft.open_calls[0].id)
    if pending is None or not pending.approved or pending.began:
        return False
    return bool(fold.undelivered()) or USER in fold.origins[fold.progress.reply_at :]


def perform(session: Session, name: str, tool: AnyTool, arguments: dict[str, Any]) -> Steps[Any]:
    """An effect that the user's code makes, and knows again by its name."""
    raise_if_asleep(session)
    job = performing.job_from_code(session, name, tool, arguments)
    is_replay = performing.is_replay(session, job)
    if not session.running:  # an effect inside a tool belongs to a call that has been let through
        if not is_replay or session.draft.pending(job.call.id):
            safe_point_of_code(session)
        if assumptions.has_beliefs(session):
            yield from assumptions.before_performing(session, job)
    if tool.effect != "delegate":
        return (yield from performing.perform(session, name, job))

    def attempt() -> Steps[Any]:
        return (yield from performing.perform(session, name, performing.job_from_code(session, name, tool, arguments)))

    results = yield from side_by_side(session, {job.call.id: attempt})
    return results[job.call.id]
