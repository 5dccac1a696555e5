"""One call of a handler for a submitted run: claiming the run, counting its tries, and saying when it is next due."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Literal

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import RunBusy, RunNotFound, RunPaused, RunWaiting, describe, warn
from waypost._base.retry import backoff
from waypost._base.text import sendable
from waypost._runs.access import AnyStore, storage_of
from waypost._runs.due import Outlook, is_due, outlook
from waypost._runs.inbox.posting import secrets_in
from waypost._runs.lifecycle import borrowed
from waypost._runs.worker.submitting import record_cancel
from waypost._runs.worker_stint import Stint, serving
from waypost._storage.schedule import Entry

MOST_TRIES = 5
DIED = "its worker died while it was at work"
_LEFT_DUE = "the handler returned and left it with work to do: end a workflow with run.finish()"
_FIRST_BACKOFF_SECONDS = 0.5
_LOOK_AGAIN_SECONDS = 0.1
_TELL_AGAIN_SECONDS = 5.0

Handler = Callable[[str], object]


class Claim(Struct, frozen=True):
    """A worker's right to deal with a run. `entry` is as the claim left it."""

    entry: Entry
    id: str
    action: Literal["handle", "give up", "look"]


def _pause_after(tries: int) -> float:
    """The second try is at once."""
    if tries <= 1 or tries >= MOST_TRIES:
        return 0.0
    return backoff(tries - 1, first=_FIRST_BACKOFF_SECONDS)


class Tries:
    """Each method is safe beside other workers, and a kill at any point leaves the run due."""

    def __init__(self, store: AnyStore, handler: Handler, on_hold: Handler | None) -> None:
        self._store = store
        self._storage = storage_of(store)
        self._schedule = self._storage.catalog.schedule
        self._handler = handler
        self._on_hold = on_hold

    def is_free(self, entry: Entry) -> bool:
        leases = self._storage.leases
        return not leases.is_live(entry.holder, entry.expires) and not leases.is_owned(entry.run)

    def claim(self, run: int) -> Claim | None:
        """None if it is not due after all, or someone has it. The try is counted now, in case it kills the worker."""
        return self._storage.transaction(lambda: self._claim(run), scope=())

    def _claim(self, run: int) -> Claim | None:
        storage = self._storage
        entry = self._schedule.lock(run)
        now = storage.now()
        if entry is None or entry.due is None or entry.due > now or not self.is_free(entry):
            return None
        seen = outlook(storage, run)
        if seen.is_busy:
            return None
        tries = entry.tries if _digest(seen.reached) == entry.reached else 0
        entry = replace(entry, tries=tries, reached=_digest(seen.reached), told=entry.told if seen.needs else "")
        entry = replace(entry, holder=storage.leases.presence.announce(), expires=now + storage.leases.seconds)
        claim = Claim(entry, storage.catalog.name(run), "look")
        if is_due(entry, seen) and tries >= MOST_TRIES:
            claim = replace(claim, action="give up")
        elif is_due(entry, seen):
            entry = replace(entry, tries=tries + 1, problem=DIED, due=now + _pause_after(tries + 1))
            claim = Claim(entry, claim.id, "handle")
        self._schedule.update(entry)
        return claim

    def serve(self, claim: Claim, stint: Stint) -> None:
        faults.reach("worker.claimed")
        problem = claim.entry.problem
        if claim.action == "handle":
            problem = self._call_handler(claim.id, stint)
        elif claim.action == "give up":
            self._give_up(claim)
        faults.reach("worker.handled")
        told = self._report(claim)
        self._storage.transaction(lambda: self._release(claim, problem, told, stint), scope=())

    def _call_handler(self, id: str, stint: Stint) -> str:
        """Returns why the run is still due, if it is."""
        try:
            with serving(self._storage, id, stint):
                self._handler(id)
        except (RunWaiting, RunPaused) as halt:
            return self._spell(halt)
        except BaseException as error:  # on a thread of its own, even `sys.exit` is the handler's failure
            warn(f"The handler failed on run {id}: {self._spell(error)}")
            return self._spell(error)
        return _LEFT_DUE

    def _spell(self, error: BaseException) -> str:
        return sendable(describe(error, secrets_in(self._store).hide)[:2000]).replace("\0", " ")

    def _give_up(self, claim: Claim) -> None:
        reason = f"{MOST_TRIES} tries made no progress. In the last, {claim.entry.problem}"
        with contextlib.suppress(RunBusy, RunNotFound), borrowed(self._store, claim.id, "journal") as session:
            if session.fold.progress.status != "done" or session.storage.inbox.kinds(session.run.number):
                session.commit("failure", files=False, status="failed", reason=reason)
                warn(f"Run {claim.id} has failed: {reason.rstrip('.')}. Submit it again once that is put right.")

    def _report(self, claim: Claim) -> str | None:
        """Returns what stands for the holds that have been told of, or None if `on_hold` has failed."""
        seen = outlook(self._storage, claim.entry.run)
        if seen.is_cancelled and seen.status != "paused":
            with contextlib.suppress(RunNotFound):
                record_cancel(self._store, claim.id)
        if seen.is_busy or seen.is_cancelled or self._on_hold is None:
            return claim.entry.told
        told = [_digest(id) for id in seen.needs] if seen.status == "waiting" else []
        if set(told) - set(claim.entry.told.split()):
            try:
                self._on_hold(claim.id)
            except BaseException as error:
                warn(f"on_hold failed on run {claim.id}, and will be called again: {self._spell(error)}")
                return None
        return " ".join(told)

    def _release(self, claim: Claim, problem: str, told: str | None, stint: Stint) -> None:
        storage = self._storage
        entry = self._schedule.lock(claim.entry.run)
        if entry is None or entry.holder != claim.entry.holder:  # it is deleted, or another worker has it by now
            return
        now = storage.now()
        seen = outlook(storage, entry.run)
        wanted = max(entry.wanted - claim.entry.wanted, 0)
        entry = replace(entry, holder=None, wanted=wanted, problem=problem, told=entry.told if told is None else told)
        if stint.is_draining or (not seen.is_busy and _digest(seen.reached) != entry.reached):
            entry = replace(entry, tries=0)
        if seen.is_busy:
            entry = replace(entry, due=now + _LOOK_AGAIN_SECONDS)
        elif is_due(entry, seen):
            entry = replace(entry, due=now + _pause_after(entry.tries))
        else:
            entry = replace(entry, due=self._next_look(seen, told), tries=0, wanted=0)
        self._schedule.update(entry)

    def _next_look(self, seen: Outlook, told: str | None) -> float | None:
        """A hold that someone else has made since `_report` looked is still to be told of."""
        now = self._storage.now()
        if told is None:
            return min(now + _TELL_AGAIN_SECONDS, seen.look_at or float("inf"))
        is_untold = seen.status == "waiting" and not set(map(_digest, seen.needs)) <= set(told.split())
        if self._on_hold and is_untold and not seen.is_cancelled:
            return now
        return seen.look_at


def _digest(text: str) -> str:
    return blake3(text.encode(errors="replace")).hexdigest(8)
