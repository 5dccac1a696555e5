"""Making a run wait. `Draft.hold` stages each hold, and `hold_run` commits it."""

from __future__ import annotations

from waypost._base.errors import RunWaiting
from waypost._journal.notes import Question
from waypost._journal.records import USER, Pending
from waypost._runs.calls.job import CallJob
from waypost._runs.session.session import Session
from waypost._runs.session.standing import open_calls


def hold_run(session: Session, reason: str, *, is_new: bool = False, files: bool = True) -> RunWaiting:
    """Commit the staged holds, and return the error to raise.

    `is_new` is what `Draft.hold` returned: a hold that is on disk already makes no checkpoint of its own.
    """
    is_recorded = session.fold.progress.status in ("waiting", "sleeping")
    if is_new or not is_recorded or not session.draft.is_empty():
        session.commit("hold", files=files, reason=reason)
    return waiting(session)


def waiting(session: Session) -> RunWaiting:
    holds = [call for call in open_calls(session.fold, live=True, ledger=session.ledger) if call.is_hold]
    return RunWaiting(session.run.id, holds, _directions=session.directions())


def hold_question(session: Session, job: CallJob) -> None:
    """Wait for `send`, unless the user has written already."""
    draft = session.draft
    if draft.pending(job.call.id):
        raise waiting(session)
    if any(origin == USER for origin, _ in session.fold.progress.inbox):
        return
    question = job.arguments["question"]
    draft.hold(Pending(job.call.id, job.call.tool, effect="read"), "question", question)
    draft.note(Question(question))
    raise hold_run(session, f"asks: {question}")
