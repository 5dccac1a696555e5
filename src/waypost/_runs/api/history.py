"""The methods of `Store` that read a run turn by turn, and take back or bring home its files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from waypost._base.lazy import lazy_module
from waypost._runs.api.parts import StorePart
from waypost._runs.options import Path, check_id, check_positive
from waypost._storage.catalog import RunRow

if TYPE_CHECKING:
    from waypost._context.recall import RecallHit
    from waypost._runs.api import views
    from waypost._runs.history import bisect as bisecting
    from waypost._runs.history import diffs, edit_plans, edits, git_export
    from waypost._runs.history import search as searching
    from waypost._runs.history import turns as rows
    from waypost._upkeep import compare
else:
    views = lazy_module("waypost._runs.api.views")
    bisecting = lazy_module("waypost._runs.history.bisect")
    git_export = lazy_module("waypost._runs.history.git_export")
    diffs = lazy_module("waypost._runs.history.diffs")
    edit_plans = lazy_module("waypost._runs.history.edit_plans")
    edits = lazy_module("waypost._runs.history.edits")
    searching = lazy_module("waypost._runs.history.search")
    rows = lazy_module("waypost._runs.history.turns")
    compare = lazy_module("waypost._upkeep.compare")


class History(StorePart):
    def _row(self, id: str) -> RunRow:
        return self._storage.catalog.find(check_id(id))

    def turns(
        self, id: str, *, paths: Iterable[Path] | None = None, last: int | None = None, all: bool = False
    ) -> list[rows.Turn]:
        """The turns of the present branch of the run `id`, oldest first, with their calls, files and cost.

        Whatever else changed the files, such as a person or a revert, has a row too.

        Args:
            paths: Only the turns that changed these files or folders.
            last: Only so many, from the end.
            all: Also list the files that git ignores, and those under `.git`.
        """
        check_positive("last", last, whole=True)
        head = self._journal.locate(self._row(id), None)
        return [turn for _, turn in rows.list_turns(self._storage, head, paths, last, all=all)]

    def diff(
        self,
        old: str,
        new: str | None = None,
        *,
        paths: Iterable[Path] | None = None,
        all: bool = True,
        renames: bool = False,
    ) -> compare.Diff:
        """Messages, state, files and git refs from `old` to `new`. Each is `"ID"` or `"ID@SEQ"`, of any run.

        Without `new`, `"ID"` is the whole run, `"ID@turn:N"` that one turn and `"ID@SEQ"` that one checkpoint.

        Args:
            paths: Only these files or folders.
            all: False only counts the files that git ignores and those under `.git`, as `hidden`.
            renames: Give a file that moved as one change, and not as one removed and one added.
        """
        return diffs.diff(self._storage, old, new, paths, all=all, renames=renames)

    def patch(
        self, old: str, new: str | None = None, *, paths: Iterable[Path] | None = None, all: bool = False
    ) -> bytes:
        """The files of that `diff`, binary ones too, for `git apply`. `all` adds those that git ignores."""
        return diffs.patch(self._storage, old, new, paths, all=all)

    def restore(
        self, id: str, at: int | str | None, paths: Iterable[Path], *, dry_run: bool = False, seen: int | None = None
    ) -> edits.FolderEdit:
        """Put `paths` in the folder of the run `id` back as they were at a checkpoint, and tell the model.

        What is overwritten is checkpointed first. A path that did not exist then is removed.

        Args:
            at: A SEQ, a label or `"turn:N"`; None is the latest.
            paths: Files or folders, from the workspace's root.
            dry_run: Only say what would change.
            seen: The run's latest SEQ when you looked. If it has a later one, this raises `RunMoved`.
        """
        run = self._row(id)
        self._storage.catalog.restorable(point := self._journal.locate(run, at))
        planner = partial(edit_plans.plan_restore, self._storage, point, paths)
        return edits.edit_run(self, run, planner, dry_run=dry_run, seen=seen)

    def revert(
        self, id: str, at: int | str, *, keep: Iterable[Path] = (), dry_run: bool = False, seen: int | None = None
    ) -> edits.FolderEdit:
        """Take back the changes to files of one turn, `"turn:N"`, or of one checkpoint, and tell the model.

        Later changes stay. If they are in the way, this raises `MergeConflict`. The rest is as for `restore`.

        Args:
            keep: Paths that stay as the folder has them, such as those whose conflicts you have settled by hand.
        """
        run = self._row(id)
        self._journal.locate(run, at)
        planner = partial(edit_plans.plan_revert, self._storage, run, at, _listed(keep))
        return edits.edit_run(self, run, planner, dry_run=dry_run, seen=seen)

    def apply(
        self, id: str, *, to: Path = ".", keep: Iterable[Path] = (), dry_run: bool = False, seen: int | None = None
    ) -> edits.FolderEdit:
        """Merge the changes that the fork `id` has made since it parted into the folder `to`.

        For a run that is no fork, those are all of its changes. The rest is as for `revert`.
        """
        return edits.apply(self, self._row(id), to, keep=_listed(keep), dry_run=dry_run, seen=seen)

    def bisect(
        self,
        id: str,
        command: str | Sequence[str],
        *,
        good: int | str | None = None,
        bad: int | str | None = None,
        timeout: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> bisecting.Bisection:
        """Find the first turn of the run `id` after which `command` fails, in a scratch copy on this machine.

        Args:
            command: A program and its arguments, or a line for the shell. The exit code 125 skips a turn.
            good: A checkpoint at which it passes; by default, the start.
            bad: One at which it fails; by default, the latest.
            timeout: Seconds after which a test is ended, and counts as failed.
            progress: Called with a line for each test.
        """
        check_positive("timeout", timeout)
        run = self._row(id)
        start = None if good is None else self._journal.locate(run, good)
        return bisecting.bisect(self._storage, self._journal.locate(run, bad), start, command, timeout, progress)

    def export_git(
        self,
        id: str,
        at: int | str | None = None,
        *,
        to: Path | None = None,
        branch: str | None = None,
        overwrite: bool = False,
    ) -> git_export.GitExport:
        """Write the run `id`, up to the checkpoint `at`, as a git branch with a commit a turn that changed files.

        Args:
            to: A repository, or a new folder for a bare one. By default the workspace's repository, else `ID.git`.
            branch: By default, `waypost/ID`.
            overwrite: Move a branch of that name even if it has other commits.
        """
        head = self._journal.locate(self._row(id), at)
        return git_export.export_git(self._storage, id, head, to, branch, overwrite=overwrite)

    def search(self, query: str, *, kind: str | None = None, limit: int = 20) -> list[searching.SearchHit]:
        """Search every run's present branch. Exact matches come first, and near misses only if nothing is better.

        Args:
            query: Plain text.
            kind: Only hits of this kind, as for `RunView.recall`.
            limit: The most hits to return.
        """
        check_positive("limit", 0 if limit is None else limit, whole=True)

        def recall_in(id: str) -> list[RecallHit]:
            run = self._row(id)
            view = views.RunView(self._storage, run, self._journal.locate(run, None), None)
            return view.recall(query, kind=kind, limit=limit)

        return searching.search(self._storage.catalog.all_runs(), recall_in, query, kind, limit)


def _listed(paths: Iterable[Path]) -> list[Path]:
    """A plan may be made twice, which would use an iterator up."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)
