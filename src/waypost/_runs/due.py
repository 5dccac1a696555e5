"""Whether a run has anything to do, from its lease, its inbox, its last checkpoint and those of its children."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from msgspec import Struct

from waypost._base.errors import WAITS, RunNotFound
from waypost._effects.ledger import Ledger
from waypost._journal.reader import Journal
from waypost._journal.records import Pending, Progress
from waypost._storage import Storage
from waypost._storage.catalog import Point
from waypost._storage.schedule import Entry

_SOONEST_LOOK_SECONDS = 2
_LATEST_LOOK_SECONDS = 300


class Outlook(Struct, frozen=True, kw_only=True):
    is_busy: bool = False  # someone has it, or a descendant, so nothing else is known
    is_due: bool = False
    is_cancelled: bool = False
    is_over: bool = False  # it is done or has failed, or there is no such run
    is_finished: bool = False  # for good, so even a submission does not make it due
    status: str = ""
    wake_at: float | None = None  # when time alone will make it due
    look_at: float | None = None  # when to ask again, though nothing has stirred it; never later than `wake_at`
    reached: str = ""  # changes whenever it or a descendant gets further
    needs: tuple[str, ...] = ()  # the ids of its holds that wait for a person


def outlook(storage: Storage, run: int) -> Outlook:
    """The lease is read first: an owner that has let go by then has made all its commits."""
    holding = storage.leases.holding(run)
    if holding.is_live:
        return Outlook(is_busy=True)
    head = storage.catalog.head(run)
    if not head:
        return Outlook(is_over=True, is_finished=True)
    progress = Journal(storage.catalog).progress(Point(run, head))
    children = [_outlook_of_child(storage, id) for id in open_children(progress)]
    if any(child.is_busy for child in children):
        return Outlook(is_busy=True)
    items = set(storage.inbox.kinds(run)) - {"handover"}
    wake_at = _wake_at(progress, children)
    has_work = bool(items) or _has_work(progress, children, owner_died=holding.is_held)
    has_work = has_work or _is_doubt_lifted(storage, Point(run, head), progress)
    look_at = min(filter(None, [wake_at, _next_look_at_doubts(progress, storage.now)]), default=None)
    is_stopped = "cancel" in items or progress.finished or progress.status == "failed"
    return Outlook(
        is_due=not is_stopped and (has_work or (wake_at is not None and wake_at <= storage.now())),
        is_cancelled="cancel" in items,
        is_over=progress.status in ("done", "failed"),
        is_finished=progress.finished,
        status=progress.status,
        wake_at=None if is_stopped else wake_at,
        look_at=None if is_stopped else look_at,
        reached=" ".join(
            [f"{progress.turn}.{progress.steps}", *(child.reached for child in children if child.reached)]
        ),
        needs=tuple(pending.id for pending in progress.pending if pending.hold and pending.hold not in WAITS),
    )


def is_due(entry: Entry, seen: Outlook) -> bool:
    """A submission is answered even if the run was at work when it came, and has stopped since."""
    is_wanted = entry.wanted and seen.status in ("paused", "failed") and not (seen.is_cancelled or seen.is_finished)
    return seen.is_due or bool(is_wanted)


def will_go_on(storage: Storage, run: int) -> bool:
    """Whether workers will take a submitted run further, with no signal and no person."""
    entry = storage.catalog.schedule.entry(run)
    seen = outlook(storage, run)
    if entry is None or seen.is_busy:
        return seen.is_busy
    return is_due(entry, seen) or (seen.status == "sleeping" and seen.wake_at is not None)


def open_children(progress: Progress) -> list[str]:
    """The ids of those whose calls have no outcome."""
    return [call.child for call in _calls_with_children(progress)]


def _calls_with_children(progress: Progress) -> list[Pending]:
    return [pending for pending in progress.pending if pending.child and not pending.of_call]


def _outlook_of_child(storage: Storage, id: str) -> Outlook:
    with contextlib.suppress(RunNotFound):
        return outlook(storage, storage.catalog.find(id).number)
    return Outlook(status="unborn")


def _has_work(progress: Progress, children: list[Outlook], *, owner_died: bool) -> bool:
    if progress.status in ("queued", "active"):
        return True
    if progress.status not in ("waiting", "sleeping"):
        return False
    # Someone may have had the lease for a moment since the owner died, and only the call then shows it.
    is_cut_short = owner_died or any(pending.stage == "running" for pending in progress.pending)
    return is_cut_short or any(map(needs_parent, children)) or _has_unseen_holds(progress, children)


def _has_unseen_holds(progress: Progress, children: list[Outlook]) -> bool:
    """Whether a child waits, and its call was interrupted before the parent had copied why."""
    held = {pending.of_call or pending.id for pending in progress.pending if pending.hold or pending.of_call}
    calls = _calls_with_children(progress)
    waiting = [call for call, child in zip(calls, children, strict=True) if child.status in ("waiting", "sleeping")]
    return any(call.id not in held for call in waiting)


def _is_doubt_lifted(storage: Storage, head: Point, progress: Progress) -> bool:
    """A call in doubt needs no person once another branch has seen the same effect through."""
    keys = [pending.key for pending in progress.pending if pending.hold == "in_doubt" and not pending.of_call]
    if not keys or progress.status != "waiting":
        return False
    catalog = storage.catalog
    try:
        ledger = Ledger(Journal(catalog), catalog.find(catalog.name(head.run)), head.seq)
    except RunNotFound:  # it has just been deleted
        return False
    ledger.refresh(force=True)
    return any(map(ledger.has_finished, keys))


def _next_look_at_doubts(progress: Progress, now: Callable[[], float]) -> float | None:
    """Another branch's outcome stirs no row, since that would slow every turn. Old holds are looked at seldom."""
    if progress.status != "waiting" or not any(pending.hold == "in_doubt" for pending in progress.pending):
        return None
    pause = (now() - progress.worked) / 10
    return now() + min(max(pause, _SOONEST_LOOK_SECONDS), _LATEST_LOOK_SECONDS)


def needs_parent(child: Outlook) -> bool:
    """Whether the call of this child can get further."""
    return child.is_due or child.is_over or (child.status == "paused" and not child.is_cancelled)


def _wake_at(progress: Progress, children: list[Outlook]) -> float | None:
    if progress.status not in ("waiting", "sleeping"):
        return None
    own = [pending.wake_at for pending in progress.pending if pending.hold and not (pending.of_call and pending.child)]
    return min(filter(None, [*own, *(child.wake_at for child in children)]), default=None)
