"""A provider's long outage or rate limit, as a timer. The run then sleeps, and holds no process."""

from __future__ import annotations

from waypost._agent.models import Transient
from waypost._base.errors import WaypostError
from waypost._base.retry import backoff
from waypost._journal.records import Pending
from waypost._runs.calls.timers import LINGER_SECONDS
from waypost._runs.calls.waiting import hold_run
from waypost._runs.session.session import Session
from waypost._runs.session.standing import spell_time

_ID = "model.t"
_LINGER_WITHOUT_WORKER = 600.0  # nobody would wake such a run, so it waits in place for longer
_LONG_OUTAGE_SECONDS = 30.0  # with few `retries`, a shorter one is a failure, as the user has asked
_GIVE_UP_SECONDS = 86400.0
_FIRST_SLEEP_SECONDS = 30.0
_LONGEST_SLEEP_SECONDS = 900.0


class Outage:
    """Made before each request. Under a worker, that raises `RunWaiting` if an earlier sleep is not over."""

    def __init__(self, session: Session, model: str) -> None:
        self._session = session
        self._model = model
        self._is_worker = session.driver.is_worker
        earlier = session.draft.pending(_ID)
        self._sleeps = earlier.tries if earlier else 0
        self._since = earlier.failing_since if earlier else 0.0
        if earlier and self._is_worker and earlier.wake_at > session.storage.now():
            raise hold_run(session, earlier.reason)
        if earlier:
            session.draft.drop_pending(_ID)

    def sleep_if_long(self, problem: Transient, *, is_last: bool) -> None:
        """Raises `RunWaiting` if the provider asks for a long pause, or if the `is_last` retry has failed too."""
        now = self._session.storage.now()
        self._since = self._since or now
        lasted = now - self._since
        is_long = self._is_worker or lasted >= _LONG_OUTAGE_SECONDS
        if problem.after <= self._linger() and not (is_last and is_long):
            return
        if lasted >= _GIVE_UP_SECONDS:
            raise WaypostError(f"{self._model} has failed for a day: {problem}. Resume when it is back.")
        seconds = min(problem.after, _GIVE_UP_SECONDS)
        if seconds <= self._linger():
            pause = backoff(self._sleeps + 1, first=_FIRST_SLEEP_SECONDS, longest=_LONGEST_SLEEP_SECONDS, jitter=True)
            seconds = max(seconds, pause)
        timer = Pending(_ID, "model", effect="read", args={"model": self._model}, wake_at=now + seconds)
        timer.tries = self._sleeps + 1
        timer.failing_since = self._since
        reason = f"{self._model} failed: {problem!s:.500}. It is asked again at {spell_time(timer.wake_at)}"
        self._session.draft.hold(timer, "timer", reason)
        raise hold_run(self._session, reason, is_new=True)

    def _linger(self) -> float:
        given = self._session.options.get("linger")
        if given is not None:
            return given
        return LINGER_SECONDS if self._is_worker else _LINGER_WITHOUT_WORKER
