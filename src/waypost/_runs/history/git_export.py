"""A run as a git branch: one commit for each step that changed files."""

from __future__ import annotations

import os
import re
from pathlib import Path

from msgspec import Struct

from waypost._base.errors import UsageError, WaypostError, warn
from waypost._base.text import clip, name_some, printable
from waypost._runs.history.diffs import scratch_batch
from waypost._runs.history.ranges import is_dropped
from waypost._runs.history.steps import Branch, Snapshot, Step
from waypost._runs.history.turns import spell_call
from waypost._runs.options import Path as PathLike
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.git import entries_by_name, refs_in
from waypost._workspace.git_changes import EXPORTED
from waypost._workspace.git_worktree import WorktreeState
from waypost._workspace.git_writer import TreeWriter
from waypost._workspace.xdiff import pygit2

_SUBJECT_CHARACTERS = 72


class GitExport(Struct, frozen=True, kw_only=True):
    """The branch that `Store.export_git` wrote.

    Attributes:
        repository: The repository that has it.
        branch: Its name.
        commit: The id of its tip.
        commits: How many of its commits are the run's steps.
    """

    repository: Path
    branch: str
    commit: str
    commits: int


def export_git(
    storage: Storage, id: str, head: Point, to: PathLike | None, name: str | None, *, overwrite: bool
) -> GitExport:
    branch = Branch(storage, head)
    if branch.latest is None:
        raise UsageError(f"Run {id} has no files. Export it in another format.")
    storage.catalog.restorable(head)
    if name is None:
        name = "waypost/" + re.sub(r"[^\w.-]|\.(?=\.|lock$|$)|^\.", "-", id)
    ref = f"refs/heads/{name}"
    if not name.isprintable() or name.startswith("-") or not pygit2.reference_is_valid_name(ref):
        raise UsageError(f"Git takes no branch named {name!r:.100}. Choose another with --branch.")
    place = Path(os.path.abspath(os.path.expanduser(_default_place(id, branch.latest) if to is None else to)))
    try:
        repository = _repository_at(place, ref)
        with scratch_batch(storage) as batch:
            tip, count = _write_commits(storage, batch, repository, branch)
        _point(repository, ref, tip, overwrite=overwrite)
    except pygit2.GitError as error:
        raise WaypostError(f"Cannot write to the repository {place}: {error}. Name a new one with --out.") from None
    return GitExport(repository=place, branch=name, commit=str(tip), commits=count)


def _default_place(id: str, latest: Snapshot) -> str:
    if latest.folder and os.path.exists(os.path.join(latest.folder, ".git")):
        return latest.folder
    return f"{id}.git"


def _repository_at(place: Path, ref: str) -> pygit2.Repository:
    if not place.exists() or (place.is_dir() and not any(place.iterdir())):
        return pygit2.init_repository(place, bare=True, initial_head=ref)
    if not ((place / ".git").exists() or (place / "HEAD").is_file()):
        raise UsageError(f"{place} is neither a git repository nor an empty folder. Name one with --out.")
    return pygit2.Repository(place, pygit2.enums.RepositoryOpenFlag.NO_SEARCH)


def _point(repository: pygit2.Repository, ref: str, tip: pygit2.Oid, *, overwrite: bool) -> None:
    """The same history always gives the same commits, so a later export only moves the branch on."""
    name = ref.removeprefix("refs/heads/")
    existing = repository.branches.local.get(name)
    if existing is None:
        is_unborn_head = repository.head_is_unborn and repository.references["HEAD"].target == ref
        is_checked_out = is_unborn_head and not repository.is_bare
    elif existing.target == tip:
        return
    else:
        is_checked_out = existing.is_checked_out()
    if is_checked_out:
        raise UsageError(f"The branch {name} is checked out. Switch to another, or choose a name with --branch.")
    if existing is not None and not (overwrite or repository.descendant_of(tip, existing.target)):
        raise UsageError(f"The branch {name} has other commits. Choose a name with --branch, or pass --force.")
    repository.create_reference_direct(ref, tip, True, message=EXPORTED)


def _write_commits(
    storage: Storage, batch: Batch, repository: pygit2.Repository, branch: Branch
) -> tuple[pygit2.Oid, int]:
    assert branch.first and branch.latest
    states: list[tuple[Snapshot, Step | None]] = [
        (branch.stretches[0].old if branch.stretches else branch.latest, None)
    ]
    states += [(stretch.new, stretch.step) for stretch in branch.stretches]
    kept = [(snapshot, step) for snapshot, step in states if not is_dropped(storage, (snapshot.point,))]
    if len(kept) < len(states):
        warn(f"{len(states) - len(kept)} step(s) have been pruned. Their changes are in the commit that follows.")
    if not kept or kept[-1][0].tree != branch.latest.tree:
        kept.append((branch.latest, states[-1][1]))
    writer = TreeWriter(repository, batch)
    tip = _checked_out_commit(storage, repository, kept[0][0])
    tree = repository[tip].peel(pygit2.Tree).id if tip else None
    previous = None
    count = 0
    for snapshot, step in kept:
        files = snapshot.files(batch)
        written = writer.write(tree, previous, files)
        if written != tree:
            moment = step.time if step else branch.began
            author = pygit2.Signature("waypost", "waypost@localhost", int(moment), 0)
            message = _message(storage, snapshot.point, step)
            tip = repository.create_commit(None, author, author, message, written, [tip] if tip else [])
            count += step is not None
        tree = written
        previous = files
    if writer.left_out:
        names = name_some(sorted(writer.left_out))
        warn(f"The branch lacks the changes to {names}: they are submodules, or names that git refuses.")
    assert tip
    return tip, count


def _checked_out_commit(storage: Storage, repository: pygit2.Repository, snapshot: Snapshot) -> pygit2.Oid | None:
    """What HEAD was in that snapshot, if this repository has it."""
    blobs = storage.blobs
    refs = refs_in(blobs, entries_by_name(blobs, trees.inside(trees.find(blobs, snapshot.tree, b".git"))))
    head = refs.get("HEAD", "")
    commit = refs.get(head, head)
    if snapshot.worktree:
        commit = WorktreeState.load(blobs, snapshot.worktree).commit(blobs).decode(errors="replace")
    if not re.fullmatch("[0-9a-f]{40}", commit) or not isinstance(repository.get(commit), pygit2.Commit):
        return None
    return pygit2.Oid(hex=commit)


def _message(storage: Storage, point: Point, step: Step | None) -> str:
    if step is None:
        return "The files as the run found them\n"
    calls = [spell_call(tool, args) for tool, args in step.calls]
    subject = "; ".join(calls) or step.text or "no calls"
    subject = f"Turn {step.turn}: {subject}" if step.kind == "turn" else subject[:1].upper() + subject[1:]
    paragraphs = [clip(subject, _SUBJECT_CHARACTERS)]
    if step.kind == "turn":
        paragraphs += [step.text.strip(), "\n".join(calls)]
    paragraphs.append(f"Waypost-Checkpoint: {storage.catalog.name(point.run)}@{point.seq}")
    return printable("\n\n".join(filter(None, paragraphs))) + "\n"
