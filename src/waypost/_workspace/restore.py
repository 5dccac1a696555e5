"""Turn a folder that matches one tree into another.

Every step goes through a descriptor of its folder, opened without following links, so nothing outside
the workspace can be reached. A file appears whole, under a new inode: that gives it a fresh mtime, and
leaves its other hard links alone. Running it again from a new snapshot completes a half-done restore.
Where other programs may be at work, a `Guard` is asked about each path at the last moment.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from waypost._base import faults
from waypost._base.descriptors import reading
from waypost._base.errors import StoreDamaged, WaypostError, warn
from waypost._storage.blobs import Batch
from waypost._workspace import databases
from waypost._workspace.files import has_content, status_of
from waypost._workspace.guard import Guard
from waypost._workspace.trees import FIFO, FILE, FOLDER, LEFT_OUT, LINK, TreeEntry, changes, entries_of, inside, pairs

PARTIAL = b".waypost-partial"  # the name of a file while it is written
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FICLONE = 0x40049409  # Linux's ioctl that makes a reflink
_WORTH_CLONING = 4096

_Pair = tuple[bytes, TreeEntry | None, TreeEntry | None]  # a name, what it is, and what it is to be
_Listing = dict[bytes, TreeEntry]


def check_blobs(blobs: Batch, present: bytes, target: bytes) -> None:
    """Read and check all that the restore will write, so that damage stops it before it starts."""
    checked: set[bytes] = set()
    for change in changes(blobs, present, target):
        if change.new and change.new.kind == FILE and change.new.ref not in checked:
            checked.add(change.new.ref)
            try:
                for _ in blobs.stream(change.new.ref):
                    pass
            except StoreDamaged as error:
                raise StoreDamaged(f"Cannot restore {change.name!r}, so no file was touched. {error}") from None


def restore(
    root: Path, blobs: Batch, present: bytes, target: bytes, donor: Path | None = None, guard: Guard | None = None
) -> None:
    """Files that `donor` has too share its disk blocks, where the file system has reflinks."""
    try:
        descriptor = os.open(root, _FOLDER)
        try:
            with _writable(descriptor, None):
                _Restore(blobs, donor, guard).folder(descriptor, b"", present, target)
        finally:
            os.close(descriptor)
    except OSError as error:
        where = f" at {os.fsdecode(error.filename)!r}" if isinstance(error.filename, bytes) else ""
        raise WaypostError(
            f"Restoring {root} stopped{where}: {error.strerror}. Put that right; the next resume completes it."
        ) from None


@contextlib.contextmanager
def _writable(descriptor: int, final_mode: int | None) -> Iterator[None]:
    original_mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
    mode = original_mode
    if not os.access(".", os.W_OK | os.X_OK, dir_fd=descriptor):
        mode |= stat.S_IRWXU
        os.fchmod(descriptor, mode)
    yield
    if final_mode is None:
        final_mode = original_mode
    if mode != final_mode:
        os.fchmod(descriptor, final_mode)


class _Restore:
    def __init__(self, blobs: Batch, donor: Path | None, guard: Guard | None) -> None:
        self._blobs = blobs
        self._donor = os.fsencode(donor) + b"/" if donor and sys.platform == "linux" else None
        self._guard = guard

    def folder(self, at: int, prefix: bytes, present: bytes, target: bytes) -> None:
        unlike = list(pairs(self._blobs, present, target))
        done = self._databases(at, prefix, unlike, present, target)
        for name, was, now in sorted(unlike, key=lambda pair: _turn(prefix, pair)):
            if name not in done:
                faults.reach("restore.entry")
                self._change(at, prefix, name, was, now)

    def _change(self, at: int, prefix: bytes, name: bytes, was: TreeEntry | None, now: TreeEntry | None) -> None:
        if now is None and self._may_be_needed_by_a_commit(prefix):
            return
        if was and was.kind == FOLDER and not (now and now.kind == FOLDER):
            if not self._remove_folder(at, prefix, was):
                return
        elif was and was.kind != FOLDER and (now is None or now.kind == FOLDER):
            if not self._may_replace(at, prefix, name, was):
                return
            _unlink(at, name)
        if now and now.kind == FOLDER:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=at)
            if _is_folder(at, name) or self._may_replace(at, prefix, name, None):
                self._enter(at, prefix, name, inside(was), now.ref, now.mode)
        elif now:
            self._write(at, prefix, now, was)

    def _may_replace(self, at: int, prefix: bytes, name: bytes, was: TreeEntry | None) -> bool:
        return self._guard is None or self._guard.allows(at, prefix, name, was)

    def _may_be_needed_by_a_commit(self, prefix: bytes) -> bool:
        """A ref or an index that was spared may name any object, so git's objects come last and then all stay."""
        repository, is_objects, _ = prefix.partition(b".git/objects/")
        if not (is_objects and self._guard):
            return False
        return any(path.startswith(repository + b".git/") for path in self._guard.spared())

    def _databases(self, at: int, prefix: bytes, unlike: list[_Pair], present: bytes, target: bytes) -> set[bytes]:
        """Restore or spare each SQLite database of a folder as a whole. Returns the names that this has dealt with."""
        guard = self._guard
        if guard is None:
            return set()
        mains = {databases.main_file(name) for name, _, _ in unlike}
        found = sorted(main for main in mains if databases.is_database(main, at))
        if not found:
            return set()
        olds = {entry.name: entry for entry in entries_of(self._blobs, present)}
        news = {entry.name: entry for entry in entries_of(self._blobs, target)}
        done: set[bytes] = set()
        for main in found:
            names = databases.family(main)
            entries = [listing[name] for listing in (olds, news) for name in names if name in listing]
            if any(entry.kind == LEFT_OUT and not entry.name.endswith(b"-shm") for entry in entries):
                guard.partly_left_out.append(prefix + main)
            elif all(entry.kind in (FILE, LEFT_OUT) for entry in entries):
                self._database(guard, at, prefix, main, olds, news)
            elif any(guard.is_open(at, name) for name in names):
                guard.in_use.append(prefix + main)
            else:
                continue
            done.update(names)
        return done

    def _database(self, guard: Guard, at: int, prefix: bytes, main: bytes, olds: _Listing, news: _Listing) -> None:
        faults.reach("restore.entry")
        names = [name for name in databases.family(main) if name not in olds or olds[name].kind == FILE]
        if main in news and news[main] != olds.get(main):
            self._write_partial(at, prefix, news[main], None)
        try:
            if any(guard.is_open(at, name, look_again=name == main) for name in names):
                raise databases.Locked
            with databases.shut(at, main):
                if all(guard.is_as_saved(at, prefix, name, olds.get(name)) for name in names):
                    self._swap_database(at, prefix, names, olds, news)
                else:
                    guard.saved_meanwhile.append(prefix + main)
        except databases.Locked:
            guard.in_use.append(prefix + main)
        _unlink(at, PARTIAL)

    def _swap_database(self, at: int, prefix: bytes, names: list[bytes], olds: _Listing, news: _Listing) -> None:
        """In an order in which a kill never leaves one version's log beside another's database."""
        main, *sides = names
        for name in sides:
            _unlink(at, name)
        with contextlib.ExitStack() as held:
            if main not in news:
                _unlink(at, main)
            elif news[main] != olds.get(main):
                held.enter_context(databases.shut(at, PARTIAL))
                _give_name(at, main)
            for name in sides:
                if name in news and news[name].kind == FILE:
                    self._write_partial(at, prefix, news[name], None)
                    _give_name(at, name)

    def _enter(self, at: int, prefix: bytes, name: bytes, present: bytes, target: bytes, mode: int | None) -> None:
        descriptor = os.open(name, _FOLDER, dir_fd=at)
        try:
            with _writable(descriptor, mode):
                self.folder(descriptor, prefix + name + b"/", present, target)
        finally:
            os.close(descriptor)

    def _remove_folder(self, at: int, prefix: bytes, was: TreeEntry) -> bool:
        if not _is_folder(at, was.name):  # it has gone, or something else has been saved in its place
            return self._may_replace(at, prefix, was.name, None)
        self._enter(at, prefix, was.name, was.ref, inside(None), None)
        try:
            os.rmdir(was.name, dir_fd=at)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            path = os.fsdecode(prefix + was.name)
            warn(f"Kept the folder {path!r}: it holds paths that snapshots leave out, or that were spared.")
            return False
        return True

    def _write(self, at: int, prefix: bytes, entry: TreeEntry, was: TreeEntry | None) -> None:
        self._write_partial(at, prefix, entry, was)
        if self._may_replace(at, prefix, entry.name, was):
            _give_name(at, entry.name)
        else:
            _unlink(at, PARTIAL)

    def _write_partial(self, at: int, prefix: bytes, entry: TreeEntry, was: TreeEntry | None) -> None:
        _unlink(at, PARTIAL)
        if entry.kind == LINK:
            os.symlink(entry.ref, PARTIAL, dir_fd=at)
        else:
            if entry.kind == FIFO:
                os.mkfifo(PARTIAL, 0o600, dir_fd=at)
            flags = os.O_RDWR | os.O_NOFOLLOW
            flags |= os.O_CREAT | os.O_EXCL if entry.kind == FILE else os.O_NONBLOCK
            with open(os.open(PARTIAL, flags, 0o600, dir_fd=at), "wb") as file:
                if entry.kind == FILE and not self._clone(prefix, entry, file.fileno()):
                    file.writelines(self._blobs.stream(entry.ref))
                    file.flush()
                if was and was.kind == FILE and was.size == entry.size and entry.name.endswith(b".py"):
                    _outdate_bytecode(at, entry.name, file.fileno())
                os.fchmod(file.fileno(), entry.mode)
        faults.reach("restore.partial")

    def _clone(self, prefix: bytes, entry: TreeEntry, descriptor: int) -> bool:
        """The donor may have changed, or be changing, so the clone counts only if it has the stored content."""
        if self._donor is None or entry.size < _WORTH_CLONING:
            return False
        try:
            path = self._donor + prefix + entry.name
            status = os.lstat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
                return False
            with reading(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as source:
                fcntl.ioctl(descriptor, _FICLONE, source.fileno())
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY, errno.EXDEV):
                self._donor = None
        else:
            if has_content(descriptor, self._blobs.stream(entry.ref)):
                return True
        os.ftruncate(descriptor, 0)
        return False


def _turn(prefix: bytes, pair: _Pair) -> int:
    name, _, now = pair
    if now is None:  # where the file system ignores case, a new name may be an old one respelled
        return 0
    return 2 if _is_git_objects(prefix, name) else 1


def _is_git_objects(prefix: bytes, name: bytes) -> bool:
    return name == b"objects" and prefix.endswith(b".git/")


def _is_folder(at: int, name: bytes) -> bool:
    status = status_of(name, at)
    return status is not None and stat.S_ISDIR(status.st_mode)


def _give_name(at: int, name: bytes) -> None:
    os.rename(PARTIAL, name, src_dir_fd=at, dst_dir_fd=at)


def _outdate_bytecode(at: int, name: bytes, descriptor: int) -> None:
    """Python trusts a cached module whose source has the same size and the same whole second as its mtime."""
    with contextlib.suppress(FileNotFoundError):
        second = int(os.lstat(name, dir_fd=at).st_mtime)
        if int(os.fstat(descriptor).st_mtime) == second:
            time.sleep(min(1, max(0, second + 1 - time.time())) + 0.02)  # file times lag the clock by a tick
            os.utime(descriptor)


def _unlink(at: int, name: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=at)
