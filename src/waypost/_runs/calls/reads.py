"""Reads need no intent, may overlap, and commit only as the policy says."""

from __future__ import annotations

from waypost._base.errors import describe
from waypost._effects.access import asks_user
from waypost._effects.invoke import Halt, Outcome, halt_in
from waypost._effects.toolkit import Toolkit
from waypost._runs.calls.job import CallJob, Steps, job_for
from waypost._runs.calls.outcomes import stage_outcome
from waypost._runs.calls.timers import is_asleep_inside
from waypost._runs.calls.waiting import waiting
from waypost._runs.session.limits import checkpoint_if_due
from waypost._runs.session.session import Session

_OVERLAP = 16


def is_plain_read(session: Session, job: CallJob) -> bool:
    tool = job.tool
    if tool is None or tool.effect != "read" or tool.approve or tool.retry or job.facts.problem:
        return False
    for pending in session.fold.progress.pending:  # noqa: SIM110 - a generator would slow every turn
        if job.call.id in (pending.id, pending.of_call):
            return False
    return True


def read_together(session: Session, toolkit: Toolkit, first: CallJob) -> Steps[list[tuple[CallJob, Outcome]]]:
    """Settle a plain read, and those that follow it in the reply."""
    jobs = [first]
    for call in session.draft.open_calls[1:_OVERLAP]:
        job = job_for(session, toolkit, call)
        if not is_plain_read(session, job) or (job.tool and asks_user(job.tool)):
            break
        jobs.append(job)
    policy = session.options.get("policy")
    is_risky = policy is not None and any(job.call.tool in policy.before_tools for job in jobs)
    checkpoint_if_due(session, now=is_risky)
    outcomes = yield [job.invocation(session) for job in jobs]
    reads = list(zip(jobs, outcomes, strict=True))
    halts: list[Halt] = []
    for job, outcome in reads:
        if session.fold.progress.pending and is_asleep_inside(session, job.call.id):
            halts.append(waiting(session))  # even if the tool has caught that
        elif outcome.error is None:
            stage_outcome(session, job.call, None, "done", outcome.value)
        elif halt := halt_in(outcome.error):
            halts.append(halt)
        else:
            stage_outcome(session, job.call, None, "failed", describe(outcome.error, session.secrets.hide))
    if halts:
        checkpoint_if_due(session, now=True)  # so that a resume makes this very call again
        raise halts[0]
    return reads
