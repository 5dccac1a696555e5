"""Getting one whole reply from a model: streamed, retried, and given up as soon as the run is stopping."""

from __future__ import annotations

import queue
import random
import threading
import time
from collections.abc import Generator

from waypost._agent import replay
from waypost._agent.events import Event
from waypost._agent.models import Json, Model, Transient
from waypost._base import faults
from waypost._base.errors import WaypostError
from waypost._dialects.complaints import complaint_of
from waypost._effects.invoke import on_thread
from waypost._runs.advance import checkpoint_after_timeout
from waypost._runs.run import Run

_POLL_SECONDS = 0.05
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS, _LONGEST_RETRY_AFTER = 0.5, 30.0, 600.0


class _Abandoned(WaypostError):
    pass


def ask(run: Run, model: Model, request: Json, retries: int) -> Generator[Event, None, Json]:
    """Yields the text as it comes, and returns the provider's response. Nothing is staged."""
    session, failures = run._session, 0
    if faults.trial and (known := replay.recorded(session, request)):
        faults.reach("model.replied")
        return known
    while True:
        spoke = False
        try:
            for piece in _attempt(run, model, request):
                if isinstance(piece, dict):
                    if faults.trial:
                        replay.record(session, piece)
                    faults.reach("model.replied")
                    return piece
                spoke = True
                yield Event("text", piece, run.turn + 1)
            problem: Exception = _Abandoned("the run is stopping")
        except Exception as error:
            problem = error
        if spoke:
            yield Event("discard", str(problem), run.turn + 1)
        if isinstance(problem, Transient):
            if problem.timed_out:
                run._uninterrupted(checkpoint_after_timeout, session)
            if (failures := failures + 1) > retries:
                raise WaypostError(f"{model.name} failed {failures} times: {problem}. Resume when it is back.")
            backoff = min(_LONGEST_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2 ** (failures - 1))
            delay = max(min(problem.after, _LONGEST_RETRY_AFTER), backoff * random.uniform(0.5, 1))
            yield Event("notice", f"{model.name} failed: {problem}. Asking again in {delay:.1f} s.", run.turn)
            until = time.monotonic() + delay
            while time.monotonic() < until and not session.is_stopping():
                time.sleep(_POLL_SECONDS)
        elif not isinstance(problem, _Abandoned):
            if faults.trial and (complaint := complaint_of(problem)):
                replay.record_refusal(session, request, str(problem), complaint)
            raise problem
        run._uninterrupted(session.pause_if_stopping)


def _attempt(run: Run, model: Model, request: Json) -> Generator[str | Json, None, None]:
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
        while response.done() or not run._session.is_stopping():
            try:
                piece = pieces.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            yield response.result() if piece is None else piece
    finally:
        abandoned.set()
