"""The differences between two checkpoints: messages, state and files."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from waypost._base.codec import encode
from waypost._base.text import listing
from waypost._base.values import same
from waypost._journal.fold import Fold
from waypost._journal.records import ORIGINS
from waypost._storage.blobs import BlobReader
from waypost._workspace import trees
from waypost._workspace.git import RefMove, moved_refs
from waypost._workspace.trees import EMPTY, FILE, LINK, Change, Entry

_MOST_TEXT = 1 << 20
_KINDS = {FILE: "file", trees.FOLDER: "folder", LINK: "link", trees.FIFO: "fifo"}


class MessageChange(Struct, frozen=True):
    change: str  # removed or added
    index: int  # in the context that has it
    origin: str
    message: Any


class StateChange(Struct, frozen=True):
    change: str  # removed, added or changed
    path: list[Any]
    old: Any
    new: Any


class FileChange(Struct, frozen=True):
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
    shared, most = 0, min(len(old.messages), len(new.messages))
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
    ends = ("(none)" if end is None else end if "/" in end else end[:12] for end in (move.old, move.new))
    return f"{listing([move.repository])}: {listing([move.ref])} {' -> '.join(ends)}"


def is_git_data(path: str) -> bool:
    return ".git" in path.split("/")[:-1]


def _file(blobs: BlobReader, change: Change, patches: bool) -> FileChange:
    verb = "added" if change.old is None else "removed" if change.new is None else "changed"
    entry = change.new or change.old
    assert entry
    patch = ""
    if patches and not is_git_data(change.name):
        old, new = (side if side and side.kind in (FILE, LINK) else None for side in (change.old, change.new))
        steps = [(old, None), (None, new)] if old and new and old.kind != new.kind else [(old, new)]
        patch = "".join(line for step in steps if any(step) for line in _patch(blobs, change.path, *step))
    return FileChange(verb, change.name, _KINDS[entry.kind], patch)


def _patch(blobs: BlobReader, path: bytes, old: Entry | None, new: Entry | None) -> Iterator[str]:
    a, b = _quoted(b"a/" + path), _quoted(b"b/" + path)
    if old and new and old.ref == new.ref and _mode(old) == _mode(new):
        return  # only permissions that git's form cannot express
    yield f"diff --git {a} {b}\n"
    if old and new:
        yield f"old mode {_mode(old)}\nnew mode {_mode(new)}\n" if _mode(old) != _mode(new) else ""
        if old.ref == new.ref:
            return
    elif old:
        yield f"deleted file mode {_mode(old)}\n"
    elif new:
        yield f"new file mode {_mode(new)}\n"
    a, b = a if old else "/dev/null", b if new else "/dev/null"
    before, after = _lines(blobs, old), _lines(blobs, new)
    if before is None or after is None:
        yield f"Binary files {a} and {b} differ\n"
        return
    # A tab ends a name that has a space in it.
    for line in difflib.unified_diff(before, after, a + "\t" * (" " in a), b + "\t" * (" " in b)):
        yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


def _mode(entry: Entry) -> str:
    return "120000" if entry.kind == LINK else "100755" if entry.mode & 0o100 else "100644"


def _quoted(path: bytes) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], path)
    return path.decode() if escaped == path else f'"{escaped.decode()}"'


def _lines(blobs: BlobReader, entry: Entry | None) -> list[str] | None:
    """None for content that is not UTF-8 text, or is too large to compare."""
    if entry is None:
        return []
    if entry.size > _MOST_TEXT or b"\0" in (data := entry.ref if entry.kind == LINK else blobs.read(entry.ref)):
        return None
    try:
        return re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None
