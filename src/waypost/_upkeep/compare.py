"""The differences between two checkpoints: messages, state and files."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from waypost._base.codec import encode
from waypost._base.text import name_some
from waypost._base.values import same
from waypost._journal.fold import Fold
from waypost._journal.records import ORIGINS
from waypost._storage.blobs import BlobReader
from waypost._workspace import trees
from waypost._workspace.git import RefMove, moved_refs
from waypost._workspace.trees import EMPTY, FILE, LINK, Change, TreeEntry

_MOST_TEXT = 1 << 20
_KINDS = {FILE: "file", trees.FOLDER: "folder", LINK: "link", trees.FIFO: "fifo"}


class MessageChange(Struct, frozen=True):
    """A message that only one of the two contexts has."""

    change: str  # removed or added
    index: int  # in the context that has it
    origin: str
    message: Any


class StateChange(Struct, frozen=True):
    """A value of the state that differs. `path` has the keys and indexes that lead to it."""

    change: str  # removed, added or changed
    path: list[Any]
    old: Any
    new: Any


class FileChange(Struct, frozen=True):
    """A path of the workspace that differs."""

    change: str  # removed, added or changed
    path: str
    kind: str  # file, folder, link or fifo
    patch: str = ""  # in git's form; empty for folders, FIFOs and what is under `.git`


class Diff(Struct, frozen=True, kw_only=True):
    """What `Store.diff` found. `files` is None if retention has dropped either checkpoint."""

    old: str
    new: str
    messages: list[MessageChange]
    state: list[StateChange]
    files: list[FileChange] | None
    refs: list[RefMove]


def compare(blobs: BlobReader, names: tuple[str, str], old: Fold, new: Fold, *, files: bool, patches: bool) -> Diff:
    """What differs from `old` to `new`, which have these `names`. `files` and `patches` say how deep to look."""
    ends = (old.progress.tree or EMPTY, new.progress.tree or EMPTY)
    return Diff(
        old=names[0],
        new=names[1],
        messages=list(_messages(old, new)),
        state=list(_state(old.state, new.state, [])),
        files=[_file(blobs, change, patches) for change in trees.changes(blobs, *ends)] if files else None,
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


def _file(blobs: BlobReader, change: Change, patches: bool) -> FileChange:
    if change.old is None:
        verb = "added"
    elif change.new is None:
        verb = "removed"
    else:
        verb = "changed"
    entry = change.new or change.old
    assert entry
    lines: list[str] = []
    if patches and not is_git_data(change.name):
        old = _patchable(change.old)
        new = _patchable(change.new)
        if old and new and old.kind != new.kind:  # git's form has no change from a file to a link
            lines += _patch(blobs, change.path, old, None)
            lines += _patch(blobs, change.path, None, new)
        elif old or new:
            lines += _patch(blobs, change.path, old, new)
    return FileChange(verb, change.name, _KINDS[entry.kind], "".join(lines))


def _patchable(entry: TreeEntry | None) -> TreeEntry | None:
    return entry if entry and entry.kind in (FILE, LINK) else None


def _patch(blobs: BlobReader, path: bytes, old: TreeEntry | None, new: TreeEntry | None) -> Iterator[str]:
    old_name = _quoted(b"a/" + path)
    new_name = _quoted(b"b/" + path)
    modes = _mode_lines(old, new)
    same_content = old is not None and new is not None and old.ref == new.ref
    if same_content and not modes:
        return  # only permissions that git's form cannot express
    yield f"diff --git {old_name} {new_name}\n{modes}"
    if same_content:
        return
    if old is None:
        old_name = "/dev/null"
    if new is None:
        new_name = "/dev/null"
    before = _lines(blobs, old)
    after = _lines(blobs, new)
    if before is None or after is None:
        yield f"Binary files {old_name} and {new_name} differ\n"
        return
    for line in difflib.unified_diff(before, after, _ended(old_name), _ended(new_name)):
        yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


def _ended(name: str) -> str:
    """A tab ends a name that has a space in it."""
    return f"{name}\t" if " " in name else name


def _mode_lines(old: TreeEntry | None, new: TreeEntry | None) -> str:
    if old and not new:
        return f"deleted file mode {_mode(old)}\n"
    if new and not old:
        return f"new file mode {_mode(new)}\n"
    if old and new and _mode(old) != _mode(new):
        return f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
    return ""


def _mode(entry: TreeEntry) -> str:
    if entry.kind == LINK:
        return "120000"
    return "100755" if entry.mode & 0o100 else "100644"


def _quoted(path: bytes) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], path)
    return path.decode() if escaped == path else f'"{escaped.decode()}"'


def _lines(blobs: BlobReader, entry: TreeEntry | None) -> list[str] | None:
    """None for content that is not UTF-8 text, or is too large to compare."""
    if entry is None:
        return []
    if entry.size > _MOST_TEXT:
        return None
    data = entry.ref if entry.kind == LINK else blobs.read(entry.ref)
    if b"\0" in data:
        return None
    try:
        return re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None
