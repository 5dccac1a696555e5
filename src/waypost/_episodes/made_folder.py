"""The folder that waypost makes for an episode's files. A folder of the user's is never touched here."""

from __future__ import annotations

from pathlib import Path

from waypost._base import faults
from waypost._episodes.baseline import StoredBaseline
from waypost._episodes.pristine import Pristine
from waypost._episodes.recipe import Recipe
from waypost._journal.records import Folder
from waypost._runs.folder.attach import attach
from waypost._runs.folder.places import made_folder, remove_cache
from waypost._runs.session.session import Session
from waypost._runtimes.folders import remove
from waypost._workspace.workspace import Workspace


def workspace_in(folder: Path, recipe: Recipe) -> Path:
    """With `persist`, the run's folder holds the workspace beside the persisted paths: one tree, one commit."""
    return folder / "workspace" if recipe.persist else folder


def persisted_in(folder: Path, recipe: Recipe) -> dict[str, Path]:
    """Each persisted path's folder. One that is absent is left so, for the runtime to seed."""
    places = {path: folder / ("layer" if path == "/" else f"persist{path}") for path in recipe.persist}
    for path, place in places.items():
        needed = place if path == "/" else place.parent
        needed.mkdir(parents=True, exist_ok=True)
    return places


class MadeFolder:
    def __init__(self, session: Session, baseline: StoredBaseline) -> None:
        self.path = made_folder(session.storage, session.run)
        self._session = session
        self._baseline = baseline
        self._pristine: Pristine | None = None
        self._used: tuple[Workspace, Folder | None] | None = None  # in the middle of a reset

    def renew(self) -> None:
        """Give the session the baseline's files.

        Until its next commit the journal has none, so a kill on the way brings the next owner here.
        """
        session = self._session
        recipe = self._baseline.recipe
        used = self._used
        if used and self._pristine and self._pristine.renew():
            if recipe.persist:
                remove(self.path / "persist")
                remove(self.path / "layer")
            self._used = None
            session.workspace, folder = used
            session.draft.set_folder(folder)
            return
        self.drop()
        first = self._baseline.manifest.parts["workspace"]
        self._pristine = Pristine(first, workspace_in(self.path, recipe), session.storage.blobs)
        faults.reach("episode.unpacked")
        self.attach()

    def attach(self) -> None:
        session = self._session
        session.options["workspace"] = self.path
        attach(session)
        session.storage.leases.start_work(session.lease)

    def set_aside(self) -> None:
        """Out of the session, so that no checkpoint takes a used folder for a new one."""
        session = self._session
        if session.workspace:
            self._used = (session.workspace, session.fold.folder)
            session.workspace = None

    def drop(self) -> None:
        self.set_aside()
        self.close()
        self._pristine = None
        remove_cache(self._session.storage, self._session.run.number)
        remove(self.path)

    def close(self) -> None:
        if self._used:
            self._used[0].close()
            self._used = None
