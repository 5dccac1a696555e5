"""A workspace that is a linked worktree, whose HEAD, branch and index lie outside it, in the shared repository.

No git command is run, so neither is a hook. A sandbox may write to these files, so no link among them is followed.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import StoreDamaged, WaypostError
from waypost._base.retry import wait_while_busy
from waypost._storage.blobs import Batch, BlobReader, ref_of
from waypost._workspace.files import Stamp, stamp
from waypost._workspace.git_index import SUBMODULE, id_bytes_of, staged_in, stages_the_same
from waypost._workspace.git_objects import missing_objects
from waypost._workspace.git_refs import branch_of, is_anothers, is_git_running, is_object_id, value_of
from waypost._workspace.git_shared import detached_notice

# HEAD, the index, and whatever says that a merge, a rebase or a cherry-pick is under way.
_OWN_FILE = re.compile(
    rb"HEAD|index|sharedindex\.\w+|(MERGE|CHERRY_PICK|REVERT|REBASE)_HEAD|MERGE_(MSG|MODE|AUTOSTASH)|SQUASH_MSG"
    rb"|(rebase-merge|rebase-apply|sequencer)/\w[\w.-]*"
)
_OWN_FOLDERS = (b"rebase-merge", b"rebase-apply", b"sequencer")
_DRAFT = "waypost-draft"  # the content of a lock that waypost takes. While the lock is a link to it, it is waypost's
_LOCK_SECONDS = 3


class WorktreeState(Struct, array_like=True, frozen=True):
    """Stored as a blob: add fields at the end, with defaults."""

    git_folder: bytes
    branch: bytes  # checked out, or being rebased
    branch_commit: bytes
    files: dict[bytes, bytes]  # by path in the git folder, the ref of its content
    reflog_size: int = 0

    @classmethod
    def load(cls, blobs: BlobReader, ref: bytes) -> WorktreeState:
        try:
            return msgspec.msgpack.decode(blobs.read(ref), type=cls)
        except msgspec.MsgspecError:
            raise StoreDamaged("The stored state of a git worktree is not valid. Run `waypost verify`.") from None

    def content(self, blobs: BlobReader, path: bytes) -> bytes:
        return blobs.read(self.files[path]) if path in self.files else b""

    def head(self, blobs: BlobReader) -> bytes:
        """A branch's name, or a commit's id."""
        return self.content(blobs, b"HEAD").strip().removeprefix(b"ref: ")

    def commit(self, blobs: BlobReader) -> bytes:
        head = self.head(blobs)
        return head if is_object_id(head) else self.branch_commit


class _Locked(WaypostError):
    pass


class LinkedWorktree:
    def __init__(self, folder: Path, git_folder: Path) -> None:
        self.folder = folder
        self.git_folder = git_folder
        self.repository = git_folder.parent.parent
        self._own = b"worktrees/%s/" % os.fsencode(git_folder.name)
        self._index_seen: tuple[Stamp, bytes] | None = None

    @classmethod
    def of(cls, folder: Path) -> LinkedWorktree | None:
        """The worktree that the folder's `.git` file names."""
        text = _read_plain_file(folder / ".git").rstrip(b"\r\n")
        if not text.startswith(b"gitdir: ") or b"\0" in text:
            return None
        return cls.registered(folder, text.removeprefix(b"gitdir: "))

    @classmethod
    def registered(cls, folder: Path, named: bytes) -> LinkedWorktree | None:
        """None unless that git folder names `folder` in turn: a copied or edited `.git` file gives no right to it."""
        git_folder = Path(os.path.realpath(folder / os.fsdecode(named)))
        if git_folder.is_relative_to(folder) or git_folder.parent.name != "worktrees":
            return None
        back = os.fsdecode(_read_plain_file(git_folder / "gitdir").rstrip(b"\r\n"))
        if not back or "\0" in back or os.path.realpath((git_folder / back).parent) != str(folder):
            return None
        return cls(folder, git_folder)

    def read(self, path: bytes) -> bytes:
        """A file of the shared repository."""
        return _read_plain_file(self.repository / os.fsdecode(path))

    def reflog(self) -> bytes:
        return self.read(self._own + b"logs/HEAD")

    def commit_of(self, branch: bytes) -> bytes:
        return value_of(self.read, branch)

    def look(self, batch: Batch) -> WorktreeState:
        """As it is now, for a comparison."""
        return self.state(batch.put, set())

    def state(self, keep: Callable[[bytes], bytes], stored: set[bytes]) -> WorktreeState:
        """As it is now. `keep` is given each content whose ref is not among `stored`, and returns that ref."""
        files = {}
        for path in self._own_files():
            if ref := self._ref_of(path, keep, stored):
                files[path] = ref
        branch = branch_of(self.read, self._own)
        commit = self.commit_of(branch) if branch else b""
        try:
            reflog_size = os.lstat(self.git_folder / "logs/HEAD").st_size
        except OSError:
            reflog_size = 0
        return WorktreeState(os.fsencode(self.git_folder), branch, commit, files, reflog_size)

    def _ref_of(self, path: bytes, keep: Callable[[bytes], bytes], stored: set[bytes]) -> bytes:
        try:
            mark = stamp(os.lstat(self.git_folder / os.fsdecode(path)))
        except OSError:
            return b""
        # Git writes each index as a new file, so its stamp can be trusted at once.
        if path == b"index" and self._index_seen and self._index_seen[0] == mark and self._index_seen[1] in stored:
            return self._index_seen[1]
        data = self.read(self._own + path)
        ref = ref_of(data)
        if ref not in stored:
            ref = keep(data)
        if path == b"index":
            self._index_seen = (mark, ref)
        return ref

    def _own_files(self) -> list[bytes]:
        names = _list(self.git_folder)
        for folder in set(_OWN_FOLDERS).intersection(names):
            names += [folder + b"/" + name for name in _list(self.git_folder / os.fsdecode(folder))]
        return sorted(name for name in names if _OWN_FILE.fullmatch(name) and not name.endswith(b".lock"))

    def differences(self, blobs: BlobReader, old: WorktreeState, new: WorktreeState) -> list[str]:
        """What work lies between two states, named as in a repository of its own."""
        names = []
        if old.branch == new.branch and old.branch_commit != new.branch_commit:
            names.append(new.branch)
        for path in sorted(old.files.keys() | new.files.keys()):
            if old.files.get(path) == new.files.get(path) or path.startswith(b"sharedindex."):
                continue
            ends = (old.content(blobs, path), new.content(blobs, path))
            if path != b"index" or not stages_the_same(*ends, id_bytes_of(self.read(b"config"))):
                names.append(path)
        return [os.fsdecode(b".git/" + name) for name in names]

    def obstacle(self, blobs: BlobReader, target: WorktreeState) -> str:
        """Why git cannot be taken to `target`, if it cannot."""
        if (self.repository / "reftable").is_dir():
            return "the repository keeps its refs in a reftable"
        commit = target.commit(blobs)
        if not commit and (not target.branch or self.commit_of(target.branch)):
            return "its branch had no commit then"
        id_bytes = id_bytes_of(self.read(b"config"))
        staged = set(staged_in(target.content(blobs, b"index"), id_bytes) or ())
        staged -= set(staged_in(self.read(self._own + b"index"), id_bytes) or ())
        needed = {entry.id for entry in staged if entry.mode != SUBMODULE and not entry.is_intent}
        needed |= {bytes.fromhex(id.decode()) for id in (commit, target.branch_commit) if id}
        if missing_objects(self.repository / "objects", needed):
            return "git has since pruned what that checkpoint had committed or staged"
        return ""

    def within_rights(self, batch: Batch, target: WorktreeState) -> tuple[WorktreeState, str]:
        """`target` without a branch that has become another worktree's, and then a notice that says so."""
        if not target.branch_commit:
            return target, ""
        linked = (b"worktrees/%s/" % name for name in _list(self.repository / "worktrees"))
        others = [worktree for worktree in linked if worktree != self._own]
        if not re.search(rb"(?im)^\s*bare\s*=\s*true", self.read(b"config") + self.read(b"config.worktree")):
            others.append(b"")
        is_in_place = self.commit_of(target.branch) == target.branch_commit
        is_taken = any(branch_of(self.read, other) == target.branch for other in others)
        if (is_in_place and not is_taken) or not is_anothers(self.read, target.branch, self._own, others):
            return target, ""
        commit = target.commit(batch)
        files = target.files | {b"HEAD": batch.put(commit + b"\n")}
        return replace(target, branch=b"", branch_commit=b"", files=files), detached_notice(target.branch, commit)

    def move_to(self, blobs: BlobReader, target: WorktreeState) -> None:
        """Each file changes at once, under git's own lock. Running this again completes a move that was killed."""
        try:
            self._move_to(blobs, target)
        except OSError as error:
            raise WaypostError(
                f"Restoring the git worktree {self.git_folder} stopped: {error.strerror}. "
                "Put that right; the next resume completes it."
            ) from None

    def _move_to(self, blobs: BlobReader, target: WorktreeState) -> None:
        self._clear_dead_locks(target.branch)
        branch = branch_of(self.read, self._own)
        was_at = self.read(self._own + b"HEAD").strip()
        if branch and not is_object_id(was_at):
            was_at = self.commit_of(branch)
        # The reflogs come first: they keep the commits that are left behind from `git gc`.
        self._log(self._own + b"logs/HEAD", was_at, target.commit(blobs))
        if target.branch_commit and self.commit_of(target.branch) != target.branch_commit:
            self._log(b"logs/" + target.branch, self.commit_of(target.branch), target.branch_commit)
            self._write(target.branch, target.branch_commit + b"\n")
        for path in sorted(target.files, reverse=True):  # a shared index before the index that names it
            data = blobs.read(target.files[path])
            if _OWN_FILE.fullmatch(path) and (data != self.read(self._own + path) or not data):
                self._write(self._own + path, data)
        for path in self._own_files():
            if path not in target.files and not path.startswith((b"HEAD", b"sharedindex.")):
                self._place(self._own + path).unlink(missing_ok=True)
        for folder in _OWN_FOLDERS:
            with contextlib.suppress(OSError):  # it is absent, or still in use
                (self.git_folder / os.fsdecode(folder)).rmdir()

    def _clear_dead_locks(self, branch: bytes) -> None:
        """Those of a move that was killed, and those of a git that was killed in this worktree."""
        draft = self.git_folder / _DRAFT
        locks = [*self.git_folder.glob("*.lock"), *self.git_folder.glob("*/*.lock")]
        is_idle = bool(locks) and not is_git_running(self.folder)
        if branch:
            locks.append(self.repository / os.fsdecode(branch + b".lock"))
        for lock in locks:
            with contextlib.suppress(FileNotFoundError):
                if (is_idle and lock.parent == self.git_folder) or os.path.samestat(lock.lstat(), draft.lstat()):
                    lock.unlink()
        draft.unlink(missing_ok=True)

    def _place(self, path: bytes) -> Path:
        file = self.repository / os.fsdecode(path)
        if os.path.realpath(file.parent) != str(file.parent):
            raise WaypostError(
                f"{file.parent} leads through a link, so waypost does not write there. Replace the link."
            )
        return file

    def _write(self, path: bytes, data: bytes) -> None:
        file = self._place(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = self.git_folder / _DRAFT
        lock = file.with_name(file.name + ".lock")
        with open(draft, "xb") as output:
            output.write(data)
            output.flush()
            os.fsync(output.fileno())
        try:
            wait_while_busy(lambda: _take_lock(draft, lock), _LOCK_SECONDS, busy=_Locked)
            faults.reach("restore.git")
            lock.rename(file)
        finally:
            if not lock.exists() or not lock.samefile(draft):
                draft.unlink()

    def _log(self, path: bytes, old: bytes, new: bytes) -> None:
        if old == new or not is_object_id(new):
            return
        if not is_object_id(old):
            old = b"0" * len(new)
        file = self._place(path)
        line = b"%s %s waypost <waypost@localhost> %d +0000\twaypost: rewind\n" % (old, new, time.time())
        file.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(file, flags, 0o666), "wb") as log:
            log.write(line)


def worktree_of(folder: Path, blobs: BlobReader, recorded: bytes | None) -> LinkedWorktree | None:
    """With a `recorded` state, it is found even if the folder's `.git` file has been lost."""
    worktree = LinkedWorktree.of(folder)
    if worktree is None and recorded:
        with contextlib.suppress(StoreDamaged, ValueError):
            return LinkedWorktree.registered(folder, WorktreeState.load(blobs, recorded).git_folder)
    return worktree


def _take_lock(draft: Path, lock: Path) -> None:
    try:
        os.link(draft, lock)
    except FileExistsError:
        raise _Locked(f"Git holds {lock}. Let it finish, or remove a lock that is stale; then resume.") from None


def _list(folder: Path) -> list[bytes]:
    try:
        return os.listdir(os.fsencode(folder))
    except OSError:
        return []


def _read_plain_file(file: Path) -> bytes:
    """Nothing, if it is absent, is not a regular file, or is reached through a link."""
    try:
        if not stat.S_ISREG(os.lstat(file).st_mode) or os.path.realpath(file) != str(file):
            return b""
        with open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as opened:
            return opened.read()
    except OSError:
        return b""
