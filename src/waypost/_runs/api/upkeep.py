"""The methods of `Store` that branch, compare, clear out and move runs. Their logic loads at first use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from waypost._base.errors import RunNotFound, UsageError, WaypostError
from waypost._base.lazy import lazy_module
from waypost._base.secrets import Secrets
from waypost._runs.access import HasStorage, journal_of, storage_of
from waypost._runs.api.parts import StorePart
from waypost._runs.options import Only, Path, check_id, check_positive
from waypost._storage.catalog import Point, RunRow

if TYPE_CHECKING:
    from waypost._effects import tools
    from waypost._journal import extensions
    from waypost._runs.branches import fork as forks
    from waypost._runs.branches import preview
    from waypost._storage import copying
    from waypost._upkeep import collect
    from waypost._upkeep import sizes as sizing
    from waypost._upkeep import verify as verifying
else:
    tools = lazy_module("waypost._effects.tools")
    extensions = lazy_module("waypost._journal.extensions")
    forks = lazy_module("waypost._runs.branches.fork")
    preview = lazy_module("waypost._runs.branches.preview")
    copying = lazy_module("waypost._storage.copying")
    collect = lazy_module("waypost._upkeep.collect")
    sizing = lazy_module("waypost._upkeep.sizes")
    verifying = lazy_module("waypost._upkeep.verify")

MAX_FORKS = 1000


class Upkeep(StorePart):
    def _check_free(self, id: str) -> str:
        with contextlib.suppress(RunNotFound):
            self._storage.catalog.find(check_id(id))
            raise UsageError(f"There is already a run {id}. Choose another id (--id).")
        return id

    def rewind(
        self,
        id: str,
        to: int | str,
        *,
        force: bool = False,
        only: Only = None,
        seen: int | None = None,
        undo: Iterable[tools.AnyTool] | None = None,
    ) -> int:
        """Take the context, state and files of the run `id` back. Outside effects stay in the ledger.

        This appends a checkpoint, whose SEQ it returns, so a rewind can be rewound.

        Args:
            to: A SEQ, a label or `"turn:N"`.
            force: Checkpoint the workspace's unsaved changes first. Without it, they raise `UnsavedChanges`.
            only: `"files"` or `"conversation"`, to leave the other as it is.
            seen: The run's latest SEQ when you looked. If it has a later one, this raises `RunMoved`.
            undo: Tools whose `undo` first takes back the effects that the rewind would leave behind.
        """
        from waypost._runs.branches.rewind import rewind_run

        return rewind_run(self, id, to, force=force, only=only, seen=seen, undo=undo).seq

    def preview_rewind(self, id: str, to: int | str, *, only: Only = None) -> preview.RewindPreview:
        """What `rewind` would change with these arguments, and which effects would stay. It changes nothing."""
        return preview.preview(self, id, to, only)

    def fork(
        self,
        id: str,
        at: int | str | None = None,
        *,
        new_id: str | None = None,
        workspace: Path | None = None,
        hold_repeats: bool | None = None,
    ) -> str:
        """Start a new run from a checkpoint of the run `id`, and return the new run's id.

        Args:
            at: A SEQ, a label or `"turn:N"`; by default, the latest checkpoint.
            new_id: By default, `id` with a random ending.
            workspace: An empty folder that gets the files now. Nothing else is copied.
            hold_repeats: False lets the fork repeat the outside effects of other branches, as rollouts do.
        """
        with self._forking(id, at, hold_repeats) as forker:
            new_id = forker.new_id() if new_id is None else check_id(new_id)
            if workspace is not None:
                forker.check_folder(workspace)
            forker.fork(new_id)
            if workspace is not None:
                forker.furnish(new_id, workspace)
        return new_id

    def fork_many(
        self,
        id: str,
        at: int | str | None = None,
        *,
        count: int,
        new_id: str | None = None,
        workspace: Path | None = None,
        hold_repeats: bool | None = None,
    ) -> list[str]:
        """Make `count` forks, named `new_id` with -1, -2 and so on, and return their ids.

        Each gets its files at once, in a folder of its name under `workspace`, or else under the store.
        The other arguments are those of `fork`.
        """
        check_positive("count", 0 if count is None else count, whole=True)
        if count > MAX_FORKS:
            raise UsageError(f"{count} forks are over the limit of {MAX_FORKS} at once. Ask for fewer.")
        with self._forking(id, at, hold_repeats) as forker:
            stem = forker.new_id() if new_id is None else check_id(new_id)
            ids = [self._check_free(f"{stem}-{number}") for number in range(1, count + 1)]
            folders = [None if workspace is None else os.path.join(workspace, name) for name in ids]
            for folder in filter(None, folders):
                forker.check_folder(folder)
            has_files = workspace is not None or forker.has_files()
            for name, place in zip(ids, folders, strict=True):
                forker.fork(name)
                if has_files:
                    forker.furnish(name, place)
        return ids

    @contextlib.contextmanager
    def _forking(self, id: str, at: int | str | None, hold_repeats: bool | None) -> Iterator[forks.Forker]:
        """If one fork fails, none stays, so that the same ids can be asked for again."""
        forker = forks.Forker(self, id, at, hold_repeats)
        try:
            yield forker
        except WaypostError:
            for name in forker.made:
                with contextlib.suppress(WaypostError):
                    self.delete(name)
            raise

    def prune(
        self,
        id: str | None = None,
        *,
        keep_last: int | None = None,
        keep_labelled: bool = False,
        keep_within: timedelta | None = None,
        dry_run: bool = False,
    ) -> dict[str, list[int]]:
        """Give up the restore points that no rule keeps, of the run `id` or of all. Returns their SEQs by run.

        The latest checkpoint stays, and so does any that saved files before a restore. Messages, state
        and effects all stay. `gc` then frees the space.

        Args:
            keep_last: Keep this many of each run's latest.
            keep_labelled: Keep those that have a label.
            keep_within: Keep those that are younger than this.
            dry_run: Only say which would go.
        """
        from waypost._upkeep.retention import prune

        check_positive("keep_last", keep_last, whole=True)
        if keep_within is not None and not (isinstance(keep_within, timedelta) and keep_within >= timedelta(0)):
            raise UsageError(f"keep_within is {keep_within!r:.60}. Give a timedelta that is not negative.")
        if keep_last is None and not keep_labelled and keep_within is None:
            raise UsageError("Say which checkpoints to keep: the last N, the labelled ones, or those within an age.")
        only = None if id is None else self._storage.catalog.find(check_id(id)).number
        seconds = None if keep_within is None else keep_within.total_seconds()
        with self._storage.reserve.lent():
            return prune(
                self._storage, only, last=keep_last or 1, labelled=keep_labelled, seconds=seconds, dry_run=dry_run
            )

    def delete(self, id: str) -> None:
        """Delete the run `id` and its descendants, with the workspaces that waypost made for them.

        Its forks stay whole; `gc` erases the rest.
        """
        from waypost._runs.branches.delete import delete_with_descendants

        with self._storage.reserve.lent():
            delete_with_descendants(self._storage, check_id(id))

    def gc(self) -> collect.Collected:
        """Erase what no run needs, and return its space to the disk. Safe beside live runs, and if killed.

        It first deletes the finished runs whose contract's `retain_seconds` have passed.
        """
        from waypost._runtimes.scratch import clear_scratch

        clear_scratch(self._storage.folder)
        expired: list[str] = []
        uncleared: list[str] = []
        with self._storage.reserve.lent():
            for before_gc in extensions.plugged_in("before_gc"):
                ids, runtimes = before_gc(self)
                expired += ids
                uncleared += runtimes
            return collect.collect(self._storage, expired, uncleared)

    def verify(self) -> verifying.StoreVerdict:
        """Check every checksum and link. Damage is returned, with each run's last good checkpoint, not raised."""
        return verifying.verify(self._storage)

    def sizes(self) -> list[sizing.RunSize]:
        """How much of the store each run takes, the largest first. This reads every journal."""
        return sizing.sizes(self._storage)

    def export(self, id: str, path: Path, *, overwrite: bool = False) -> None:
        """Write the run `id`, with its history, files and ledger, to the file `path`, for `import_run`.

        A file that exists is refused, unless `overwrite` is set.
        """
        from waypost._upkeep import archive, lock, transfer

        with lock.alone(self._storage, if_writable=True):
            run = self._storage.catalog.find(check_id(id))
            with transfer.new_file(path, overwrite=overwrite) as file:
                archive.write(self._storage, run, file)

    def copy_from(self, source: Path) -> copying.Copied:
        """Copy every run and baseline of the store at `source` into this one, all or nothing."""
        return copying.copy_store(source, self._storage)

    def export_checkpoint(self, id: str, at: int | str | None = None) -> dict[str, Any]:
        """The run `id` at the checkpoint `at`, without its files, as data for `json.dump`. `import_run` reads it."""
        from waypost._runs.session.standing import budget_left
        from waypost._upkeep.json_checkpoint import document

        run, point = locate(self, id, at)
        fold = self._journal.fold(point)
        left = budget_left(fold.setup, fold.progress, fold.last.time)
        exported: dict[str, Any] = document(self._journal, run, point, left, fold)
        return exported

    def import_run(self, path: Path, *, id: str | None = None, max_bytes: int | None = None) -> str:
        """Add the run in the export or JSON checkpoint at `path`, and return its id: `id`, or else the file's.

        It gets no folder, tools or approvals from the file. `max_bytes`, 16 GiB by default, limits the
        file and what any one snapshot in it unfolds to.
        """
        from waypost._upkeep.transfer import import_run

        def name(suggested: str) -> str:
            if id is None and not suggested:
                raise UsageError(f"{path} names no run. Give it an id (--id).")
            return self._check_free(suggested if id is None else id)

        check_positive("max_bytes", max_bytes, whole=True)
        return import_run(self._storage, Secrets(self._secrets), path, name, self._check_free, max_bytes)


def locate(store: HasStorage, id: str, at: int | str | None) -> tuple[RunRow, Point]:
    run = storage_of(store).catalog.find(check_id(id))
    return run, journal_of(store).locate(run, at)
