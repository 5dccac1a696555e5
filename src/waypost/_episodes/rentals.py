"""What a store rents from hosted runtimes, and `gc`'s part in giving it back.

The root `hosted:RUNTIME` is committed before the first order. So a store without one has nothing there, and never asks.
Whether a sandbox is needed is read from its labels, the leases and the journal, so any machine of the store can tell.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from blake3 import blake3

from waypost._base.errors import RunNotFound, StoreDamaged, WaypostError, warn
from waypost._base.machine import host_name
from waypost._base.text import name_some
from waypost._episodes import baseline as baselines
from waypost._episodes.baseline import snapshot_name
from waypost._episodes.expiry import delete_expired
from waypost._journal.extensions import EPISODE
from waypost._runs.access import setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runtimes.registry import runtime_class
from waypost._runtimes.scratch import in_use
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.roots import Root

_KIND = "hosted:"


def owner_for(storage: Storage, runtime: str) -> str:
    """What stands for this store at a hosted runtime; empty for a local one. A copy of the store is another owner."""
    if not runtime_class(runtime).is_hosted:
        return ""
    name = _KIND + runtime
    if not any(root.name == name for root in storage.roots.list_roots(name)):
        storage.roots.put(Root(name, 0, [], [], os.urandom(16)), Batch(storage.blobs))
    (root,) = (root for root in storage.roots.list_roots(name) if root.name == name)
    if storage.shared:
        place = f"{storage.identity} {storage.location}"
    else:
        place = str((storage.folder / "waypost.db").stat().st_ino)
    return blake3(root.body + os.fsencode(place)).hexdigest(12)


def rented(storage: Storage, runtime: str) -> dict[str, dict[str, str]]:
    """This store's sandboxes that have not ended, by the service's ids, with their labels."""
    from waypost._runtimes.hosted.sandbox import OWNER, HostedSandbox

    kind = runtime_class(runtime)
    if not issubclass(kind, HostedSandbox):
        return {}
    owner = owner_for(storage, runtime)
    with kind.asking(f"{runtime} did not list its sandboxes"):
        found = kind.service().find({OWNER: owner})
    return {handle: dict(labels) for handle, labels in found.items() if labels.get(OWNER) == owner}


def check_reachable(storage: Storage, runtimes: Iterable[str]) -> None:
    """Raises `RuntimeUnavailable` if one that is hosted does not answer, or refuses the key."""
    for runtime in runtimes:
        rented(storage, runtime)


def before_gc(store: Store) -> tuple[list[str], list[str]]:
    """Returns `Collected.expired` and `Collected.uncleared`."""
    expired = delete_expired(store)
    runtimes = [root.name.removeprefix(_KIND) for root in storage_of(store).roots.list_roots(_KIND)]
    return expired, give_back(store, runtimes)


def give_back(store: Store, runtimes: Iterable[str]) -> list[str]:
    """End what the store no longer needs at those of the `runtimes` that are hosted. Returns those where it failed."""
    uncleared = []
    for runtime in runtimes:
        try:
            _give_back(store, runtime)
        except WaypostError as error:  # the caller's own work can still be done
            warn(f"Could not clear up on {runtime}, where this store may still be paying: {error}")
            uncleared.append(runtime)
    return uncleared


def _give_back(store: Store, runtime: str) -> None:
    from waypost._runtimes.hosted.protocol import SnapshotRuntime
    from waypost._runtimes.hosted.sandbox import HostedSandbox

    storage = storage_of(store)
    kind = runtime_class(runtime)
    if not issubclass(kind, HostedSandbox):
        return
    service = kind.service()
    # Listed first and judged after: whoever ordered a listed sandbox held its lease by then.
    unneeded = [handle for handle, labels in rented(storage, runtime).items() if not _is_needed(store, labels)]
    with kind.asking(f"{runtime} did not take everything back"):
        for handle in unneeded:
            service.destroy(handle)
        if unneeded:
            warn(f"Shut down on {runtime}, since no episode needs them: {name_some(unneeded)}.")
        if isinstance(service, SnapshotRuntime):
            service.prune(owner_for(storage, runtime), lambda name: _is_built_on(storage, runtime, name))


def _is_needed(store: Store, labels: dict[str, str]) -> bool:
    from waypost._runtimes.hosted.sandbox import MACHINE, RUN, SANDBOX

    storage = storage_of(store)
    sandbox = labels.get(SANDBOX, "")
    number = labels.get(RUN, "").rpartition("-")[2]
    if not number.isdecimal():  # a build's, which has no lease. Another machine's is left to its idle limit
        is_elsewhere = storage.shared and labels.get(MACHINE) != host_name()
        return is_elsewhere or any((folder / "sandboxes" / sandbox).is_dir() for folder in in_use(storage.folder))
    holding = storage.leases.holding(int(number))
    if holding.is_live:
        return True
    if not holding.id or holding.is_held:  # its episode was deleted, or its owner killed
        return False
    with contextlib.suppress(RunNotFound, StoreDamaged):
        facts = EPISODE.of(setup_of(store.read(holding.id))) or {}
        return facts.get("state") == "running" and bool(facts.get("machine")) and facts.get("runtime") == sandbox
    return False


def _is_built_on(storage: Storage, runtime: str, name: str) -> bool:
    """Whether a baseline stands on that snapshot or image. A build that is under way may stand on any image."""
    stored = [baseline for baseline in baselines.stored(storage) if baseline.recipe.runtime == runtime]
    if any(name == snapshot_name(baseline) or baseline.recipe.base == f"image:{name}" for baseline in stored):
        return True
    return not name.startswith(baselines.SNAPSHOT) and bool(in_use(storage.folder))
