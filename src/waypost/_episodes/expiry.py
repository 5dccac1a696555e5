"""Deleting the finished episodes whose time is up."""

from __future__ import annotations

import contextlib

from waypost._base.errors import RunBusy, RunNotFound, StoreDamaged
from waypost._journal.extensions import EPISODE, EPISODE_VERDICT
from waypost._journal.fold import Fold
from waypost._runs.access import fold_of, storage_of
from waypost._runs.api.store import Store


def delete_expired(store: Store) -> list[str]:
    """A root `verdict:ID@TIME` keeps what an episode has retained until the root's time. Returns the ids."""
    storage = storage_of(store)
    expired = []
    for root in storage.roots.list_roots("verdict:"):
        if 0 < root.time <= storage.now():
            id = root.name.removeprefix("verdict:").partition("@")[0]
            with contextlib.suppress(RunBusy, StoreDamaged):  # left for a later gc
                with contextlib.suppress(RunNotFound):
                    if _ended_with(fold_of(store.read(id)), root.body):
                        store.delete(id)
                storage.roots.delete(root.name)
                expired.append(id)
    return expired


def _ended_with(fold: Fold, verdict: bytes) -> bool:
    """False for another run of that id, and for an episode that has since been reset or rewound."""
    episode = EPISODE.of(fold.setup)
    judged = EPISODE_VERDICT.of(fold.setup)
    if episode is None or judged is None:
        return False
    return (episode.get("state"), episode.get("trace"), judged["ref"]) == ("finished", fold.trace, verdict.hex())
