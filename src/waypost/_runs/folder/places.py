"""Where a run's folder, caches and sandboxes are."""

from __future__ import annotations

from pathlib import Path

from waypost._base.errors import StoreDamaged, UsageError, warn
from waypost._base.secrets import Secrets
from waypost._journal.extensions import plugged_in
from waypost._journal.fold import Fold
from waypost._journal.reader import Journal, Span
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point, RunRow
from waypost._storage.folder import workspace_name
from waypost._workspace import stamp_cache, trees
from waypost._workspace.files import SECRET
from waypost._workspace.workspace import Workspace


def made_folder(storage: Storage, run: RunRow) -> Path:
    """Where a run that has files but was given no folder gets one."""
    return storage.folder / "workspaces" / workspace_name(run.id, run.number)


def own_folder(storage: Storage, run: RunRow) -> Path | None:
    """The run's `made_folder`, if there is one and the journal shows that waypost made it."""
    made = made_folder(storage, run)
    if not made.is_dir() or made.is_symlink():
        return None
    try:
        for record in Journal(storage.catalog).records(Span(run.number, 1, storage.catalog.head(run.number))):
            if record.setup and plugged_in("folder_policy", record.setup):  # it makes the folder before it journals it
                return made
            if record.folder and record.folder.path.endswith(f"/workspaces/{made.name}"):
                return None if record.kind == "create" else made  # a run that starts in a folder was given it
    except StoreDamaged:
        warn(f"Kept {made}: run {run.id} is damaged, so whose folder that is cannot be told. Remove it by hand.")
    return None


def cache_file(storage: Storage, run: int) -> Path:
    return storage.folder / "stamps" / str(run)


def remove_cache(storage: Storage, run: int) -> None:
    stamp_cache.remove(cache_file(storage, run))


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


def folder_of(journal: Journal, point: Point) -> Path | None:
    """Where a checkpoint's files were taken from. A fork that has had no folder yet has its parent's files."""
    at: Point | None = point
    while at:
        if folder := journal.fold(at).folder:
            return Path(folder.path)
        _, at = journal.catalog.anchor(at, branching=True)
    return None


def check_apart(folder: Path, parents: Path | None, store: Path) -> None:
    """`folder` is to be a fork's."""
    if parents and folder.is_relative_to(parents) and not folder.is_relative_to(store):
        raise UsageError(
            f"{folder} is in the workspace of the fork's parent, and they never share. Name a folder outside it."
        )


def open_workspace(storage: Storage, run: RunRow, fold: Fold, path: Path, batch: Batch, secrets: Secrets) -> Workspace:
    """A process that lacks one of the run's secrets cannot tell which files hold it, so it takes the journal's word."""
    withheld: set[bytes] = set()
    if fold.owner and fold.progress.tree and not secrets.names.issuperset(fold.owner.secrets):
        for tree in {fold.progress.tree, *(fold.progress.restoring or ())}:
            entries = trees.walk(batch, tree)
            withheld |= {name for name, entry in entries if (entry.kind, entry.ref) == (trees.LEFT_OUT, SECRET)}
    return Workspace(path, batch, secrets, storage.folder, cache_file(storage, run.number), withheld)
