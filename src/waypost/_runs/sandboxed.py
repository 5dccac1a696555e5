"""The little that every owner of an episode's run must know, whether or not it opened it as an episode."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from msgspec import msgpack

from waypost._base.errors import UsageError, WaypostError
from waypost._base.secrets import SHORTEST, Secrets, registered
from waypost._journal.fold import Fold
from waypost._journal.records import EPISODE, RUNNING
from waypost._runs.session import Session
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import RunRow
from waypost._workspace import trees


def is_episode(session: Session) -> bool:
    return EPISODE in session.fold.setup.options


def baseline_name(fold: Fold) -> str:
    """Empty unless the run is an episode on a baseline."""
    return str(fold.setup.options.get(EPISODE, {}).get("baseline", ""))


def files_at(storage: Storage, batch: Batch, fold: Fold) -> bytes | None:
    """A checkpoint's tree. An episode's checkpoint from before its start stands for its baseline's files."""
    if fold.progress.tree is None and (name := baseline_name(fold)):
        for root in storage.roots.list_roots(f"baseline:{name}"):
            manifest = msgpack.decode(root.body)
            tree: bytes = manifest["parts"]["workspace"]["tree"]
            inside = trees.TreeEntry(b"workspace", trees.FOLDER, 0o755, ref=tree)
            return batch.put(trees.encode_listing([inside])) if manifest["recipe"].get("persist") else tree
    return fold.progress.tree


def sandbox_home(storage: Storage) -> Path:
    return storage.folder / "sandboxes"


def sandbox_label(run: RunRow) -> str:
    return f"{run.id[:40]}-{run.number}"


def end_sandboxes(storage: Storage, run: RunRow) -> list[str]:
    """End the run's sandboxes on this machine, and return the ids of those that were alive."""
    if not sandbox_home(storage).is_dir():
        return []
    from waypost._runtimes import sandboxes

    return sandboxes.end(sandbox_home(storage), sandbox_label(run))


def end_own(session: Session) -> bool:
    """Before files or history change under an episode's runtime. True if one was running."""
    return is_episode(session) and bool(end_sandboxes(session.storage, session.run))


def prepare(session: Session) -> None:
    """Before an episode's folder is read: end what a dead owner left running, and learn what to keep out."""
    if not is_episode(session):
        return
    if session.lease.abandoned or any(pending.stage == RUNNING for pending in session.fold.progress.pending):
        end_sandboxes(session.storage, session.run)
    if names := session.fold.setup.options[EPISODE].get("secrets"):
        known, injected = dict(session.secrets._named), _injected(session, names)
        values = secret_values(names, injected | known | secret_values(names, known, required=False))
        earlier = {f"earlier {name}": value for name, value in injected.items() if value != values[name]}
        session.secrets = Secrets(known | earlier | values)


def _injected(session: Session, names: list[str]) -> dict[str, str]:
    """A running sandbox has the values that it was started with, which this process may lack."""
    from waypost._runtimes import sandboxes

    values = {}
    for sandbox in sandboxes.find(sandbox_home(session.storage), sandbox_label(session.run)):
        with contextlib.suppress(WaypostError):  # a sandbox that an agent has broken must still be stopped or reset
            for name in names:
                value = os.fsdecode(sandbox.exec(["/bin/sh", "-c", f'printf %s "${name}"']).stdout)
                if len(value) >= SHORTEST:
                    values[name] = value
    return values


def secret_values(names: list[str], known: dict[str, str], *, required: bool = True) -> dict[str, str]:
    """Each name's value, from the store's secrets or else from the environment."""
    values = {name: value for name in names if (value := known.get(name) or os.environ.get(name))}
    if required and (unset := [name for name in names if name not in values]):
        raise UsageError(f"The baseline needs the secret {unset[0]}, which is not set. Set that variable.")
    return registered(values)
