"""Imported snapshots, without what would run the sender's code before anyone chose to.

That is set-id bits, and git's hooks and settings: even `git status` starts programs that a repository names.
Nothing is removed, so a person who trusts the sender can switch it all on again.
"""

from __future__ import annotations

import os
import re
import stat

from msgspec.structs import replace

from waypost._storage.blobs import Batch
from waypost._workspace import trees
from waypost._workspace.trees import FILE, FOLDER, LINK, TreeEntry

_OFF = b"# switched off by waypost import: "
_MOST_CONFIG_BYTES = 1 << 20
# A line that is not plainly one of these is switched off, so git's syntax need not be known in full.
_EMPTY_LINE = re.compile(rb"[ \t]*([#;].*)?\r?")
_SECTION = re.compile(rb'[ \t]*\[([A-Za-z]+)( "[^"\\]*")?][ \t]*\r?')
_SETTING = re.compile(rb"[ \t]*([A-Za-z]+)[ \t]*(=[^\\]*)?\r?")
_HARMLESS = {
    b"core": b"repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode symlinks autocrlf "
    b"eol sparsecheckout sparsecheckoutcone worktree",  # a restore keeps `worktree` inside the folder
    b"extensions": b"objectformat refstorage worktreeconfig relativeworktrees",
    b"user": b"name email",
    b"remote": b"url fetch",
    b"branch": b"remote merge rebase",
    b"submodule": b"url active",
    b"init": b"defaultbranch",
    b"pull": b"rebase ff",
    b"gc": b"auto",
}


class TreeSanitizer:
    """Makes safe copies of trees, in `batch`."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._done: dict[tuple[bytes, bool], bytes] = {}
        self.paths: set[str] = set()  # of what was changed, each where it was first met

    def tree(self, tree: bytes, prefix: bytes = b"", *, hooks: bool = False) -> bytes:
        """The ref of the safe copy. `prefix` is the tree's path, and `hooks` says that it is git's hooks folder."""
        if (tree, hooks) not in self._done:
            entries = trees.entries_of(self._batch, tree)
            names = {entry.name.lower() for entry in entries}  # some file systems ignore case
            is_git = {b"objects", b"refs"} <= names or {b"head", b"commondir"} <= names
            safe = [self._entry(entry, prefix + entry.name, is_git, hooks) for entry in entries]
            self._done[tree, hooks] = tree if safe == entries else self._batch.put(trees.encode_listing(safe))
        return self._done[tree, hooks]

    def _entry(self, entry: TreeEntry, path: bytes, in_git: bool, in_hooks: bool) -> TreeEntry:
        name = entry.name.lower()
        is_hooks = in_git and name == b"hooks"
        is_config = in_git and name in (b"config", b"config.worktree")
        is_hook = in_hooks and not name.endswith(b".sample")
        if entry.kind == FOLDER:
            return replace(entry, ref=self.tree(entry.ref, path + b"/", hooks=is_hooks))
        safe = entry
        if entry.kind == LINK and (is_hooks or is_config or is_hook):
            safe = self._file(TreeEntry(entry.name, FILE, 0o644), _OFF + b"a link to %a\n" % os.fsdecode(entry.ref))
        elif entry.kind == FILE:
            mode = entry.mode & ~(stat.S_ISUID | stat.S_ISGID)
            if is_hook:
                mode &= ~0o111
            safe = replace(entry, mode=mode)
            if is_config:
                text = self._batch.read(entry.ref) if entry.size <= _MOST_CONFIG_BYTES else b"too large to read"
                safe = self._file(safe, _harmless(text))
        if safe != entry:
            self.paths.add(os.fsdecode(path))
        return safe

    def _file(self, entry: TreeEntry, data: bytes) -> TreeEntry:
        return replace(entry, size=len(data), ref=self._batch.put(data))


def _harmless(config: bytes) -> bytes:
    lines = []
    allowed: list[bytes] = []
    for line in config.split(b"\n"):
        if line.lstrip().startswith(b"["):
            section = _SECTION.fullmatch(line)
            allowed = _HARMLESS.get(section[1].lower(), b"").split() if section else []
            stays = bool(section)
        elif setting := _SETTING.fullmatch(line):
            stays = setting[1].lower() in allowed
        else:
            stays = bool(_EMPTY_LINE.fullmatch(line))
        lines.append(line if stays else _OFF + line)
    return b"\n".join(lines)
