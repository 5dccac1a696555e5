"""Waiting for a time: in place if it is near, and otherwise with no process."""

from __future__ import annotations

import time
from functools import partial

from msgspec.structs import replace

from waypost._base.errors import WAITS
from waypost._effects.invoke import Invocation
from waypost._journal import markers
from waypost._journal.records import Pending
from waypost._runs.calls.job import Steps
from waypost._runs.calls.waiting import hold_run, waiting
from waypost._runs.session.session import Session
from waypost._runs.session.standing import spell_time

LINGER_SECONDS = 10.0
_NAP_SECONDS = 0.025


def is_near(session: Session, wake_at: float) -> bool:
    """Whether a deadline is to be waited out in place. One of 0 is none."""
    linger = session.options.get("linger")
    return bool(wake_at) and wake_at - session.storage.now() <= (LINGER_SECONDS if linger is None else linger)


def nap(session: Session, until: float = 0.0) -> Steps[None]:
    """A short pause outside the lock, at the end of which the run may stop."""
    seconds = min(_NAP_SECONDS, until - session.storage.now()) if until else _NAP_SECONDS
    yield [Invocation(partial(time.sleep, max(seconds, 0)), {})]
    session.pause_if_stopping()


def wait_for_attempt(session: Session, call_id: str) -> Steps[None]:
    """Before a call is run again: its back-off must be over, and so must the wait that its tool stopped at."""
    inside = [pending for pending in _waits_inside(session, call_id) if pending.hold]
    if inside and not any(is_near(session, pending.wake_at) for pending in inside):
        raise hold_run(session, inside[0].reason)
    pending = session.draft.pending(call_id)
    if pending and pending.tries and pending.wake_at and pending.stage != "unsure" and pending.hold in ("", "timer"):
        yield from _back_off(session, pending)


def _back_off(session: Session, pending: Pending) -> Steps[None]:
    if session.storage.now() < pending.wake_at:
        reason = pending.reason
        if not pending.hold:
            reason += f"; attempt {pending.tries + 1} is at {spell_time(pending.wake_at)}"
        is_new = session.draft.hold(pending, "timer", reason)
        hold_run(session, f"{pending.tool}: {reason}", is_new=is_new)
        if not is_near(session, pending.wake_at):
            raise waiting(session)
    while session.storage.now() < pending.wake_at:
        yield from nap(session, pending.wake_at)
    session.draft.set_pending(replace(pending, hold="", wake_at=0.0))
    if session.fold.progress.steps:
        session.draft.count_step()


def _waits_inside(session: Session, call_id: str) -> list[Pending]:
    pendings = session.fold.progress.pending
    return [each for each in pendings if each.of_call == call_id and markers.is_wait(each.id) and not each.child]


def is_asleep_inside(session: Session, call_id: str) -> bool:
    """Whether the call's tool has come to a wait that is not over."""
    return any(pending.hold in WAITS for pending in _waits_inside(session, call_id))


def reopen_waits_inside(session: Session, call_id: str) -> None:
    """The tool starts again. Its waits keep their deadlines, and hold the run only once it comes to them."""
    for pending in _waits_inside(session, call_id):
        session.draft.set_pending(replace(pending, hold=""))
