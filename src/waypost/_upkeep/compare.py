"""The differences between two checkpoints: messages, state and files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from waypost._base.codec import encode
from waypost._base.text import name_some
from waypost._base.values import same
from waypost._journal.fold import Fold
from waypost._journal.records import ORIGINS
from waypost._storage.blobs import BlobReader
from waypost._workspace import trees
from waypost._workspace.git import RefMove, moved_refs
from waypost._workspace.patches import Delta, patch_of, select
from waypost._workspace.trees import EMPTY, FILE, LINK

_KINDS = {FILE: "file", trees.FOLDER: "folder", LINK: "link", trees.FIFO: "fifo"}


class MessageChange(Struct, frozen=True):
    """A message that only one of the two contexts has.

    Attributes:
        change: `removed` or `added`.
        index: Its place in the context that has it.
        origin: Who it is from, as in `RunView.origins`.
        message: The message, in its dialect.
    """

    change: str
    index: int
    origin: str
    message: Any


class StateChange(Struct, frozen=True):
    """A value of the state that differs.

    Attributes:
        change: `removed`, `added` or `changed`.
        path: The keys and indexes that lead to it.
        old: Its earlier value, unless it was added.
        new: Its later value, unless it was removed.
    """

    change: str
    path: list[Any]
    old: Any
    new: Any


class FileChange(Struct, frozen=True):
    """A path of the workspace that differs.

    Attributes:
        change: `removed`, `added` or `changed`; or `renamed`, if renames were asked for.
        path: From the workspace's root.
        kind: `file`, `folder`, `link` or `fifo`.
        patch: In git's form. It is empty for folders, FIFOs and what is under `.git`.
        old_path: The earlier path of one that was renamed.
        lines_added: How many lines the patch adds.
        lines_removed: How many it removes.
    """

    change: str
    path: str
    kind: str
    patch: str = ""
    old_path: str | None = None
    lines_added: int = 0
    lines_removed: int = 0


class Diff(Struct, frozen=True, kw_only=True):
    """What `Store.diff` found between two checkpoints.

    Attributes:
        old: The first checkpoint.
        new: The second checkpoint.
        messages: The messages that only one context has.
        state: The values of `state` that differ.
        files: The paths that differ. None if either checkpoint has been pruned.
        refs: The git refs that differ.
        hidden: With `all=False`, how many more files differ, under `.git` or ignored by git.
    """

    old: str
    new: str
    messages: list[MessageChange]
    state: list[StateChange]
    files: list[FileChange] | None
    refs: list[RefMove]
    hidden: int = 0


class FileFilter(NamedTuple):
    """Which changes to files a diff lists, as the options of `Store.diff`."""

    paths: Sequence[bytes] = ()
    all: bool = True
    renames: bool = False


_EVERY_FILE = FileFilter()


def compare(
    blobs: BlobReader,
    names: tuple[str, str],
    old: Fold,
    new: Fold,
    *,
    files: bool,
    patches: bool,
    shown: FileFilter = _EVERY_FILE,
) -> Diff:
    """What differs from `old` to `new`, which have these `names`. `files` and `patches` say how deep to look."""
    ends = (old.progress.tree or EMPTY, new.progress.tree or EMPTY)
    changes, hidden = file_changes(blobs, *ends, shown, patches=patches) if files else (None, 0)
    return Diff(
        old=names[0],
        new=names[1],
        messages=list(_messages(old, new)),
        state=list(_state(old.state, new.state, [])),
        files=changes,
        hidden=hidden,
        refs=moved_refs(blobs, *ends) if files else [],
    )


def _messages(old: Fold, new: Fold) -> Iterator[MessageChange]:
    """Contexts grow at the end, so all that follows the part that they share is a difference."""
    shared = 0
    most = min(len(old.messages), len(new.messages))
    while shared < most and encode(old.messages[shared]) == encode(new.messages[shared]):
        shared += 1
    for change, fold in (("removed", old), ("added", new)):
        for index in range(shared, len(fold.messages)):
            yield MessageChange(change, index, ORIGINS[fold.origins[index]], fold.messages[index])


def _state(old: Any, new: Any, path: list[Any]) -> Iterator[StateChange]:
    if same(old, new):
        return
    if type(old) is not type(new) or type(old) not in (dict, list):
        yield StateChange("changed", path, old, new)
        return
    olds, news = (value if type(value) is dict else dict(enumerate(value)) for value in (old, new))
    for key in olds | news:
        if key not in news:
            yield StateChange("removed", [*path, key], olds[key], None)
        elif key not in olds:
            yield StateChange("added", [*path, key], None, news[key])
        else:
            yield from _state(olds[key], news[key], [*path, key])


def spell_move(move: RefMove) -> str:
    """One line that says where a git ref has moved."""
    return f"{name_some([move.repository])}: {name_some([move.ref])} {_spell_end(move.old)} -> {_spell_end(move.new)}"


def _spell_end(end: str | None) -> str:
    if end is None:
        return "(none)"
    return end if "/" in end else end[:12]  # another ref, or a commit


def is_git_data(path: str) -> bool:
    """Whether the path is inside a `.git` folder."""
    return ".git" in path.split("/")[:-1]


def file_changes(
    blobs: BlobReader, old: bytes, new: bytes, shown: FileFilter, *, patches: bool
) -> tuple[list[FileChange], int]:
    """The changes from one tree to another, and how many files were hidden."""
    deltas, hidden = select(blobs, old, new, paths=shown.paths, all=shown.all, renames=shown.renames)
    return [_file(blobs, delta, patches) for delta in deltas], hidden


def _file(blobs: BlobReader, delta: Delta, patches: bool) -> FileChange:
    old_path = None
    if delta.old is None:
        verb = "added"
    elif delta.new is None:
        verb = "removed"
    elif delta.old_path != delta.path:
        verb = "renamed"
        old_path = os.fsdecode(delta.old_path)
    else:
        verb = "changed"
    entry = delta.new or delta.old
    assert entry
    patch = patch_of(blobs, delta, to_apply=False).decode(errors="replace") if patches else ""
    return FileChange(verb, os.fsdecode(delta.path), _KINDS[entry.kind], patch, old_path, *_line_counts(patch))


def _line_counts(patch: str) -> tuple[int, int]:
    """How many lines come and go. A file that became a link has two parts."""
    hunks = "".join(part.partition("\n@@ ")[2] for part in patch.split("\ndiff --git "))
    return hunks.count("\n+"), hunks.count("\n-")
