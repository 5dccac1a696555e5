"""Working out a run's `Directions`: who carries it on, in which store, and with which options."""

from __future__ import annotations

import contextlib
import math

from waypost._base.directions import Carrier, Directions
from waypost._base.errors import UsageError
from waypost._journal import extensions
from waypost._journal.fold import Fold
from waypost._journal.notes import AgentSession
from waypost._runs.harness import harness
from waypost._storage import Storage, address_of, without_password
from waypost._storage.catalog import RunRow


def store_to_name(storage: Storage) -> str | None:
    """What `--store` must be given; None if a command finds this store by itself."""
    with contextlib.suppress(UsageError):  # $WAYPOST_STORE names no store
        if storage.address == address_of(harness().store_location(None)):
            return None
    return without_password(storage.address)


def directions_for(storage: Storage, run: RunRow, fold: Fold, *, is_with_worker: bool = False) -> Directions:
    store = store_to_name(storage)
    catalog = storage.catalog
    if extensions.CHILD.of(fold.setup) and (tie := catalog.children.tie_of(run.number)):
        return Directions(catalog.name(tie.root), "parent", store)
    carrier = (
        "workers"
        if is_with_worker or _is_queued(storage, run)
        else extensions.carrier_of(fold.setup, fold.progress.turn)
    )
    return Directions(run.id, carrier, store, (*_larger_budgets(fold), *_remedies(fold, carrier)))


def _is_queued(storage: Storage, run: RunRow) -> bool:
    if storage.catalog.schedule.queue_of(run.number) is not None:
        return True
    if not storage.shared:
        return False
    from waypost._storage.wakeups import Wakeups

    return Wakeups(storage).has(run.number)


def _larger_budgets(fold: Fold) -> list[str]:
    """For each budget that is used up, twice what has been spent. A run that has yet to pause is offered no more."""
    setup = fold.setup
    progress = fold.progress
    options: list[str] = []
    if progress.status != "paused":
        return options
    if setup.turn_budget and progress.turn >= setup.turn_budget:
        options += ["--max-turns", str(2 * progress.turn)]
    if setup.token_budget and progress.tokens_with_children >= setup.token_budget:
        options += ["--max-tokens", str(2 * progress.tokens_with_children)]
    if setup.cost_budget and progress.cost_with_children >= setup.cost_budget:
        options += ["--max-cost", f"{math.ceil(200 * progress.cost_with_children) / 100:.2f}"]
    return options


def _remedies(fold: Fold, carrier: Carrier) -> list[str]:
    """A word in capitals is for the user to fill in."""
    progress = fold.progress
    if (wrapped := extensions.WRAPPED.of(fold.setup)) is not None:
        has_session = any(note.kind == AgentSession.KIND for note in fold.notes)
        return ["--replay"] if progress.turn and not has_session and not wrapped.get("sandbox") else []
    if progress.status != "failed":
        return []
    if progress.setback in ("refused", "empty", "invalid"):
        return ["--message", "TEXT"]
    if progress.setback in ("cut", "cut_silent") and carrier == "command":
        return ["--reply-tokens", "N"]
    return []
