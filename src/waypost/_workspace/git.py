"""Git repositories inside snapshots. They are only ever read as files: no git command, and so no hook, is run."""

from __future__ import annotations

import os
import posixpath
import re

from msgspec import Struct
from msgspec.structs import replace

from waypost._storage.blobs import Batch, BlobReader
from waypost._workspace import trees
from waypost._workspace.trees import FILE, FOLDER, LINK, TreeEntry

_MOST_BYTES = 64 << 20
_WRITTEN_BY_GIT = (b"HEAD", b"config", b"index", b"logs", b"objects", b"packed-refs", b"refs", b"modules", b"worktrees")
_WORK_TREE = re.compile(rb'(?im)^[ \t]*worktree[ \t]*=[ \t]*"?(.*?)"?[ \t\r]*$\n?')
_BARE = re.compile(rb"(?im)^[ \t]*bare[ \t]*=.*$\n?")


class RefMove(Struct, frozen=True):
    """A git ref that differs.

    Attributes:
        repository: The path of its git folder.
        ref: Its name.
        old: What it pointed to. None if it did not exist.
        new: What it points to. None if it does not exist.
    """

    repository: str
    ref: str
    old: str | None
    new: str | None


def is_git_folder(entries: dict[bytes, TreeEntry]) -> bool:
    return b"HEAD" in entries and (b"commondir" in entries or (b"objects" in entries and b"refs" in entries))


def entries_by_name(blobs: BlobReader, tree: bytes) -> dict[bytes, TreeEntry]:
    return {entry.name: entry for entry in trees.entries_of(blobs, tree)}


def content_of(blobs: BlobReader, entry: TreeEntry | None) -> bytes:
    return blobs.read(entry.ref) if entry and entry.kind == FILE and entry.size <= _MOST_BYTES else b""


def moved_refs(blobs: BlobReader, old: bytes, new: bytes, path: bytes = b"") -> list[RefMove]:
    """The refs that differ between two trees, in every repository that either holds."""
    sides = [entries_by_name(blobs, tree) for tree in (old, new)]
    moves = []
    is_git = any(map(is_git_folder, sides))
    if is_git:
        before, after = (refs_in(blobs, side) for side in sides)
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                moves.append(RefMove(os.fsdecode(path) or ".", name, before.get(name), after.get(name)))
    for part, was, now in trees.pairs(blobs, old, new):
        if trees.inside(was) != trees.inside(now) and not (is_git and part in (b"objects", b"refs", b"logs")):
            moves += moved_refs(blobs, trees.inside(was), trees.inside(now), posixpath.join(path, part))
    return moves


def refs_in(blobs: BlobReader, entries: dict[bytes, TreeEntry]) -> dict[str, str]:
    packed = (line.partition(b" ") for line in content_of(blobs, entries.get(b"packed-refs")).splitlines())
    refs = {name: value for value, _, name in packed if name.startswith(b"refs/")}
    loose = [(b"refs/" + path, entry) for path, entry in trees.walk(blobs, trees.inside(entries.get(b"refs")))]
    for name, entry in [*loose, (b"HEAD", entries.get(b"HEAD"))]:
        if name.endswith(b".lock"):
            continue
        if value := content_of(blobs, entry).strip():
            refs[name] = value.removeprefix(b"ref: ")
    return {os.fsdecode(name): value[:200].decode(errors="replace") for name, value in refs.items()}


def for_a_plain_checkout(config: bytes) -> bytes:
    """A repository's settings, without those that say that its files are elsewhere or nowhere."""
    return _BARE.sub(b"", _WORK_TREE.sub(b"", config))


class Detacher:
    """Makes a tree's repositories stay inside `home`, the folder that it is about to be restored in.

    A pointer into `origin`, the folder that the tree was taken from, moves with it. A repository that lives
    anywhere else becomes a new, empty one: with no `.git` at all, git would go looking in the folders above.

    `has_moved` says that `home` is `origin` under a new name, and no copy. What leads outside then stays as it is.
    """

    def __init__(
        self, batch: Batch, tree: bytes, home: bytes, origin: bytes | None, *, has_moved: bool = False
    ) -> None:
        self._has_moved = has_moved
        self._batch = batch
        self._root = tree
        self._home = home
        self._origin = origin
        self.emptied: list[str] = []
        self.tree = self._folder(tree, b"")

    def _folder(self, tree: bytes, path: bytes) -> bytes:
        entries = entries_by_name(self._batch, tree)
        is_git = is_git_folder(entries)
        changed = entries.copy()
        if is_git and not self._rehome_git_folder(changed, path) and not self._has_moved:
            self.emptied.append(os.fsdecode(path))
            return self._empty_repository()
        for name, entry in entries.items():
            here = posixpath.join(path, name)
            if entry.kind == FOLDER and not (is_git and name in (b"objects", b"refs", b"logs")):
                if posixpath.basename(path) == b"worktrees" and self._is_elsewhere(entry, here):
                    del changed[name]
                else:
                    changed[name] = replace(entry, ref=self._folder(entry.ref, here))
            elif name == b".git":
                changed[name] = self._rehome_pointer(entry, path)
        return tree if changed == entries else self._put_folder(list(changed.values()))

    def _rehome_pointer(self, entry: TreeEntry, folder: bytes) -> TreeEntry:
        text = content_of(self._batch, entry)
        if entry.kind != LINK and not text.startswith(b"gitdir: "):
            return entry
        target = entry.ref if entry.kind == LINK else text[8:].rstrip(b"\r\n")
        inside = self._resolve(folder, target)
        if inside is None and self._has_moved:
            return entry
        if inside is None:
            self.emptied.append(os.fsdecode(posixpath.join(folder, b".git")))
            return TreeEntry(b".git", FOLDER, 0o755, 0, self._empty_repository())
        if not posixpath.isabs(target):
            return entry
        if self._has_moved:  # as `git worktree repair` writes it
            target = posixpath.join(self._home, inside)
        else:
            target = posixpath.relpath(b"/" + inside, b"/" + folder)
        return replace(entry, ref=target) if entry.kind == LINK else self._put_file(entry, b"gitdir: %s\n" % target)

    def _is_elsewhere(self, entry: TreeEntry, path: bytes) -> bool:
        """True of git's note of a linked worktree outside, which `git worktree remove` would delete."""
        if self._has_moved:
            return False
        entries = entries_by_name(self._batch, entry.ref)
        target = content_of(self._batch, entries.get(b"gitdir")).rstrip(b"\r\n")
        return is_git_folder(entries) and bool(target) and self._resolve(path, target) is None

    def _rehome_git_folder(self, entries: dict[bytes, TreeEntry], path: bytes) -> bool:
        """Correct `entries` in place. False if the repository's own data is outside."""
        for name, entry in entries.items():
            if entry.kind == LINK and name in (*_WRITTEN_BY_GIT, b"commondir"):
                inside = self._resolve(path, entry.ref)
                if inside is None:
                    return False
                if posixpath.isabs(entry.ref):
                    entries[name] = replace(entry, ref=posixpath.relpath(b"/" + inside, b"/" + path))
            elif entry.kind == FILE and name in (b"commondir", b"gitdir"):
                target = content_of(self._batch, entry).rstrip(b"\r\n")
                inside = self._resolve(path, target)
                if inside is None and name == b"commondir":
                    return False
                if inside is not None and posixpath.isabs(target):
                    entries[name] = self._put_file(entry, posixpath.join(self._home, inside) + b"\n")
            elif entry.kind == FILE and name in (b"config", b"config.worktree"):
                text = content_of(self._batch, entry)
                moved = _WORK_TREE.sub(lambda line: self._work_tree_line(line, path), text)
                if moved != text:
                    entries[name] = self._put_file(entry, moved)
        return True

    def _work_tree_line(self, line: re.Match[bytes], path: bytes) -> bytes:
        inside = self._resolve(path, line[1])
        if inside is None:
            return line[0] if self._has_moved else b""
        if not posixpath.isabs(line[1]):
            return line[0]
        return b'\tworktree = "%s"\n' % posixpath.relpath(b"/" + inside, b"/" + path)

    def _resolve(self, folder: bytes, target: bytes) -> bytes | None:
        """The path in the tree that `target` names, seen from `folder`. None if it may lead outside."""
        if posixpath.isabs(target):
            tops = (top for top in (self._home, self._origin) if top and (target + b"/").startswith(top + b"/"))
            top = next(tops, None)
            if top is None:
                return None
            folder = b""
            target = target[len(top) :]
        parts = folder.split(b"/") if folder else []
        for part in target.split(b"/"):
            if part == b"..":
                if not parts:
                    return None
                parts.pop()
            elif part not in (b"", b"."):
                parts.append(part)
                entry = trees.find(self._batch, self._root, b"/".join(parts))
                if entry and entry.kind == LINK and (posixpath.isabs(entry.ref) or b".." in entry.ref):
                    return None
                if entry and entry.kind == LINK and self._leads_to_link(b"/".join(parts[:-1]), entry.ref):
                    return None
        return b"/".join(parts)

    def _leads_to_link(self, folder: bytes, target: bytes) -> bool:
        entry = trees.find(self._batch, self._root, posixpath.join(folder, target))
        return entry is None or entry.kind == LINK

    def _put_file(self, entry: TreeEntry, data: bytes) -> TreeEntry:
        return replace(entry, size=len(data), ref=self._batch.put(data, reuse=False))

    def _put_folder(self, entries: list[TreeEntry]) -> bytes:
        return self._batch.put(trees.encode_listing(sorted(entries, key=lambda entry: entry.name)), reuse=False)

    def _empty_repository(self) -> bytes:
        head = self._put_file(TreeEntry(b"HEAD", FILE, 0o644), b"ref: refs/heads/main\n")
        folders = [TreeEntry(name, FOLDER, 0o755, 0, self._put_folder([])) for name in (b"objects", b"refs")]
        return self._put_folder([head, *folders])
