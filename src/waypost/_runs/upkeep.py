"""The methods of `Store` that branch, compare, clear out and move runs. Their logic loads at first use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from waypost._base.errors import RunBusy, RunNotFound, StoreDamaged, UsageError, WaypostError
from waypost._base.secrets import Secrets
from waypost._journal.reader import Journal
from waypost._runs.options import Path, check_id, check_positive
from waypost._storage import Storage
from waypost._storage.catalog import Point, RunRow

if TYPE_CHECKING:
    from waypost._journal.fold import Fold
    from waypost._runs import branches
    from waypost._storage.copying import Copied
    from waypost._upkeep.collect import Collected
    from waypost._upkeep.compare import Diff
    from waypost._upkeep.sizes import RunSize
    from waypost._upkeep.verify import Verdict

MAX_FORKS = 1000


class Upkeep:
    _storage: Storage
    _journal: Journal
    _secrets: dict[str, str]

    def _locate(self, id: str, at: int | str | None) -> tuple[RunRow, Point]:
        run = self._storage.catalog.find(check_id(id))
        return run, self._journal.locate(run, at)

    def _check_free(self, id: str) -> str:
        with contextlib.suppress(RunNotFound):
            self._storage.catalog.find(check_id(id))
            raise UsageError(f"There is already a run {id}. Choose another id (--id).")
        return id

    def rewind(self, id: str, to: int | str, *, force: bool = False, only: branches.Only = None) -> int:
        """Take context, state and files back to a SEQ, a label or `"turn:N"`. Outside effects stay in the ledger.

        This appends a checkpoint, whose SEQ it returns, so a rewind can be rewound. It refuses if the
        workspace has changes that no checkpoint holds; `force` checkpoints them first. `only` is
        `"files"` or `"conversation"`.
        """
        from waypost._runs import branches
        from waypost._runs.lifecycle import borrowed

        self._storage.catalog.restorable(self._locate(id, to)[1])
        with borrowed(self._storage, self._secrets, id, {"differences": "keep"}, "files") as session:
            try:
                return branches.rewind(session, to, force=force, only=only)
            except branches.UnsavedChanges:
                session.batch.discard()
                raise

    def preview_rewind(self, id: str, to: int | str, *, only: branches.Only = None) -> branches.RewindPreview:
        """What `rewind` would change, git refs included, and which effects would stay. Changes nothing."""
        from waypost._runs import branches

        return branches.preview(self._storage, self._secrets, id, to, only)

    def fork(
        self,
        id: str,
        at: int | str | None = None,
        *,
        new_id: str | None = None,
        workspace: Path | None = None,
        hold_repeats: bool | None = None,
    ) -> str:
        """Start a new run from a checkpoint, and return its id. Nothing is copied but the files, into `workspace`.

        With `hold_repeats=False` the fork may repeat the outside effects of other branches, as rollouts do.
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
    def _forking(self, id: str, at: int | str | None, hold_repeats: bool | None) -> Iterator[branches.Forker]:
        """If one fork fails, none stays, so that the same ids can be asked for again."""
        from waypost._runs import branches

        forker = branches.Forker(self._storage, self._secrets, id, at, hold_repeats)
        try:
            yield forker
        except WaypostError:
            for name in forker.made:
                with contextlib.suppress(WaypostError):
                    self.delete(name)
            raise

    def diff(self, old: str, new: str) -> Diff:
        """Messages, state, files and git refs between two checkpoints, each `"ID"` or `"ID@SEQ"`, of any runs."""
        from waypost._upkeep.compare import compare

        catalog = self._storage.catalog
        a, b = (self._locate(*_split(reference))[1] for reference in (old, new))
        names = f"{catalog.name(a.run)}@{a.seq}", f"{catalog.name(b.run)}@{b.seq}"
        kept = not any(catalog.dropped(run, seq, seq) for run, seq in (a, b))
        return compare(self._storage.blobs, names, *map(self._journal.fold, (a, b)), files=kept, patches=True)

    def prune(
        self,
        id: str | None = None,
        *,
        keep_last: int | None = None,
        keep_labelled: bool = False,
        keep_within: timedelta | None = None,
        dry_run: bool = False,
    ) -> dict[str, list[int]]:
        """Give up the restore points that no rule keeps, of one run or of all. Returns their SEQs by run.

        The latest checkpoint stays, and so does any that saved files before a restore. Messages, state
        and effects all stay. `gc` then frees the space.
        """
        from waypost._upkeep.retention import prune

        check_positive("keep_last", keep_last, whole=True)
        if keep_within is not None and not (isinstance(keep_within, timedelta) and keep_within >= timedelta(0)):
            raise UsageError(f"keep_within is {keep_within!r:.60}. Give a timedelta that is not negative.")
        if keep_last is None and not keep_labelled and keep_within is None:
            raise UsageError("Say which checkpoints to keep: the last N, the labelled ones, or those within an age.")
        only = None if id is None else self._storage.catalog.find(check_id(id)).number
        seconds = None if keep_within is None else keep_within.total_seconds()
        return prune(self._storage, only, last=keep_last or 1, labelled=keep_labelled, seconds=seconds, dry_run=dry_run)

    def delete(self, id: str) -> None:
        """Delete a run, and the workspace if waypost made it. Its forks stay whole; `gc` erases the rest."""
        from waypost._runs import files
        from waypost._runs.sandboxed import end_sandboxes
        from waypost._upkeep.deleting import delete

        storage = self._storage
        run, lease = storage.catalog.own(check_id(id), create=False)
        try:
            if lease.abandoned:
                from waypost._runs.session import Session
                from waypost._runtimes.orphans import end_tagged

                with contextlib.suppress(StoreDamaged):  # a damaged run must still be deletable
                    end_tagged(Session(storage, run, lease, Secrets({}), {}).process_tag)
            end_sandboxes(storage, run)
            delete(storage, run, lease, files.made_folder(storage, run))
            files.cache_file(storage, run.number).unlink(missing_ok=True)
        finally:
            storage.leases.release(lease)

    def gc(self) -> Collected:
        """Erase what no run needs, and return its space to the disk. Safe beside live runs, and if killed.

        It first deletes the finished episodes whose `retain_seconds` have passed.
        """
        from waypost._runtimes.scratch import clear_scratch
        from waypost._upkeep.collect import collect

        clear_scratch(self._storage.folder)
        return collect(self._storage, self._expire())

    def _expire(self) -> list[str]:
        """A root `verdict:ID@TIME` keeps what an episode has retained until the root's time. Returns the ids."""
        storage, expired = self._storage, []
        for root in storage.roots.list_roots("verdict:"):
            if 0 < root.time <= storage.now():
                id = root.name.removeprefix("verdict:").partition("@")[0]
                with contextlib.suppress(RunBusy, StoreDamaged):  # left for a later gc
                    with contextlib.suppress(RunNotFound):
                        if _ended_with(self._journal.fold(self._locate(id, None)[1]), root.body):
                            self.delete(id)
                    storage.roots.delete(root.name)
                    expired.append(id)
        return expired

    def verify(self) -> Verdict:
        """Check every checksum and link. Damage is returned, with each run's last good checkpoint, not raised."""
        from waypost._upkeep.verify import verify

        return verify(self._storage)

    def sizes(self) -> list[RunSize]:
        """How much of the store each run takes, the largest first. This reads every journal."""
        from waypost._upkeep.sizes import sizes

        return sizes(self._storage)

    def export(self, id: str, path: Path, *, overwrite: bool = False) -> None:
        """Write the run, with its history, files and ledger, as one file for `import_run`."""
        from waypost._upkeep import archive, lock, transfer

        with lock.alone(self._storage, if_writable=True):
            run = self._storage.catalog.find(check_id(id))
            with transfer.new_file(path, overwrite=overwrite) as file:
                archive.write(self._storage, run, file)

    def copy_from(self, source: Path) -> Copied:
        """Copy every run and baseline of another store into this one, all or nothing."""
        from waypost._storage.copying import copy_store

        return copy_store(source, self._storage)

    def export_checkpoint(self, id: str, at: int | str | None = None) -> dict[str, Any]:
        """One checkpoint, without its files, as data for `json.dump`. `import_run` reads that JSON."""
        from waypost._runs.log import budget_left
        from waypost._upkeep.json_checkpoint import document

        run, point = self._locate(id, at)
        fold = self._journal.fold(point)
        left = budget_left(fold.setup, fold.progress, fold.last.time)
        return document(self._journal, run, point, left, fold)  # type: ignore[no-any-return]

    def import_run(self, path: Path, *, id: str | None = None, max_bytes: int | None = None) -> str:
        """Add the run in an exported file or a JSON checkpoint, and return its id: `id`, or else the file's.

        It gets no folder, tools or approvals from the file. `max_bytes`, 16 GiB by default, limits the
        file and what any one snapshot in it unfolds to.
        """
        from waypost._upkeep.transfer import import_run

        def name(suggested: str) -> str:
            if id is None and not suggested:
                raise UsageError(f"{path} names no run. Give it an id (--id).")
            return self._check_free(suggested if id is None else id)

        check_positive("max_bytes", max_bytes, whole=True)
        return import_run(self._storage, Secrets(self._secrets), path, name, max_bytes)


def _ended_with(fold: Fold, verdict: bytes) -> bool:
    """False for another run of that id, and for an episode that has since been reset or rewound."""
    episode, judged = (fold.setup.options.get(key, {}) for key in ("episode", "episode_verdict"))
    return (episode.get("state"), episode.get("trace"), judged.get("ref")) == ("finished", fold.trace, verdict.hex())


def _split(reference: str) -> tuple[str, str | None]:
    if not isinstance(reference, str) or reference.endswith("@"):
        raise UsageError(f"{reference!r:.60} names no checkpoint. Write ID, ID@SEQ, ID@LABEL or ID@turn:N.")
    id, _, at = reference.partition("@")
    return id, at or None
