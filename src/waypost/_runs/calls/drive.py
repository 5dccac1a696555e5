"""Running steps from sync code: each step under the lock, and the user's functions outside it."""

from __future__ import annotations

from typing import Any, TypeVar

from waypost._effects.invoke import Invocation, Outcome, invoke
from waypost._runs.calls.job import Steps
from waypost._runs.session.session import Session

T = TypeVar("T")


def drive(session: Session, steps: Steps[T]) -> T:
    """A stop signal is put off throughout, except while a function runs that is no effect."""
    outcomes: Any = None
    session.stop.defer()
    try:
        while True:
            with session.lock:
                invocations = steps.send(outcomes)
            if invocations[0].is_effect:
                outcomes = invoke(invocations, session.driver.event_loop)
            else:
                outcomes = _invoke_with_signals(session, invocations)
            if session.is_inherited:  # the function has forked, and has returned in the child too
                session.check_open()
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        steps.close()
        session.stop.stop_deferring()


def _invoke_with_signals(session: Session, invocations: list[Invocation]) -> list[Outcome]:
    try:
        session.stop.stop_deferring()
        return invoke(invocations, session.driver.event_loop)
    finally:
        session.stop.defer()
