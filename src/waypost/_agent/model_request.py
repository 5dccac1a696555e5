"""Getting one whole reply from a model: streamed, retried, and given up as soon as the run is stopping."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Generator

from waypost._agent.events import Event
from waypost._agent.models import Json, Model, Transient
from waypost._agent.outages import Outage
from waypost._base import faults
from waypost._base.errors import WaypostError
from waypost._base.retry import POLL_SECONDS, backoff
from waypost._base.threads import on_thread
from waypost._runs.harness import harness
from waypost._runs.session.limits import checkpoint_after_timeout
from waypost._runs.session.session import Session

_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30.0


class _Abandoned(WaypostError):
    pass


def ask(session: Session, model: Model, request: Json, retries: int) -> Generator[Event, None, Json]:
    """Yields the text as it comes, and returns the provider's response. Nothing is staged."""
    response = yield from harness().reply(session, request, _with_retries(session, model, request, retries))
    faults.reach("model.replied")
    return response


def _with_retries(session: Session, model: Model, request: Json, retries: int) -> Generator[Event, None, Json]:
    outage = session.uninterrupted(Outage, session, model.name)
    failures = 0
    while True:
        outcome = yield from _outcome_of_attempt(session, model, request)
        if isinstance(outcome, dict):
            return outcome
        if isinstance(outcome, Transient):
            failures += 1
            if outcome.timed_out:
                session.uninterrupted(checkpoint_after_timeout, session)
            pause = backoff(failures, first=_FIRST_BACKOFF_SECONDS, longest=_LONGEST_BACKOFF_SECONDS, jitter=True)
            session.uninterrupted(outage.sleep_if_long, outcome, is_last=failures > retries)
            if failures > retries:
                raise WaypostError(f"{model.name} failed {failures} times: {outcome}. Resume when it is back.")
            yield from _back_off(session, model, outcome, max(outcome.after, pause))
        elif not isinstance(outcome, _Abandoned):
            raise outcome
        session.uninterrupted(session.pause_if_stopping)


def _back_off(session: Session, model: Model, problem: Transient, delay: float) -> Generator[Event, None, None]:
    yield Event("notice", f"{model.name} failed: {problem}. Asking again in {delay:.1f} s.", session.fold.progress.turn)
    until = time.monotonic() + delay
    while time.monotonic() < until and not session.is_stopping():
        time.sleep(POLL_SECONDS)


def _outcome_of_attempt(session: Session, model: Model, request: Json) -> Generator[Event, None, Json | Exception]:
    """The response, or what went wrong. Text that led to no response is taken back."""
    spoke = False
    problem: Exception = _Abandoned("the run is stopping")
    try:
        for piece in _attempt(session, model, request):
            if isinstance(piece, dict):
                return piece
            spoke = True
            yield Event("text", piece, session.fold.progress.turn + 1)
    except Exception as error:
        problem = error
    if spoke:
        yield Event("discard", str(problem), session.fold.progress.turn + 1)
    return problem


def _attempt(session: Session, model: Model, request: Json) -> Generator[str | Json, None, None]:
    """Pieces of text, then the response. The SDK gets a thread, so that a stalled socket cannot delay a stop."""
    pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def on_text(text: str) -> None:
        if abandoned.is_set():
            raise _Abandoned
        if text:
            pieces.put(text)

    response = on_thread(lambda: model.reply(request, on_text))
    response.add_done_callback(lambda _: pieces.put(None))
    try:
        while response.done() or not session.is_stopping():
            try:
                piece = pieces.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            yield response.result() if piece is None else piece
    finally:
        abandoned.set()
