"""Turn a folder that matches one tree into another.

Every step goes through a descriptor of its folder, opened without following links, so nothing outside
the workspace can be reached. A file appears whole, under a new inode: that gives it a fresh mtime, and
leaves its other hard links alone. Running it again from a new snapshot completes a half-done restore.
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
from waypost._base.errors import StoreDamaged, WaypostError, warn
from waypost._storage.blobs import Batch
from waypost._workspace.trees import FIFO, FILE, FOLDER, LINK, TreeEntry, changes, inside, pairs

PARTIAL = b".waypost-partial"  # the name of a file while it is written
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FICLONE = 0x40049409  # Linux's ioctl that makes a reflink
_WORTH_CLONING = 4096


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


def restore(root: Path, blobs: Batch, present: bytes, target: bytes, donor: Path | None = None) -> None:
    """Files that `donor` has too share its disk blocks, where the file system has reflinks."""
    try:
        descriptor = os.open(root, _FOLDER)
        try:
            with _writable(descriptor, None):
                _Restore(blobs, donor).folder(descriptor, b"", present, target)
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
    def __init__(self, blobs: Batch, donor: Path | None) -> None:
        self._blobs = blobs
        self._donor = os.fsencode(donor) + b"/" if donor and sys.platform == "linux" else None

    def folder(self, at: int, prefix: bytes, present: bytes, target: bytes) -> None:
        # Removals first: where the file system ignores case, a new name may be an old one respelled.
        for name, was, now in sorted(pairs(self._blobs, present, target), key=lambda pair: pair[2] is not None):
            faults.reach("restore.entry")
            if was and was.kind == FOLDER and not (now and now.kind == FOLDER):
                if not self._remove_folder(at, prefix, was):
                    continue
            elif was and was.kind != FOLDER and (now is None or now.kind == FOLDER):
                _unlink(at, name)
            if now and now.kind == FOLDER:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=at)
                self._enter(at, prefix, name, inside(was), now.ref, now.mode)
            elif now:
                self._write(at, prefix, now, was)

    def _enter(self, at: int, prefix: bytes, name: bytes, present: bytes, target: bytes, mode: int | None) -> None:
        descriptor = os.open(name, _FOLDER, dir_fd=at)
        try:
            with _writable(descriptor, mode):
                self.folder(descriptor, prefix + name + b"/", present, target)
        finally:
            os.close(descriptor)

    def _remove_folder(self, at: int, prefix: bytes, was: TreeEntry) -> bool:
        self._enter(at, prefix, was.name, was.ref, inside(None), None)
        try:
            os.rmdir(was.name, dir_fd=at)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            warn(f"Kept the folder {os.fsdecode(prefix + was.name)!r}: it holds paths that snapshots leave out.")
            return False
        return True

    def _write(self, at: int, prefix: bytes, entry: TreeEntry, was: TreeEntry | None) -> None:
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
        os.rename(PARTIAL, entry.name, src_dir_fd=at, dst_dir_fd=at)

    def _clone(self, prefix: bytes, entry: TreeEntry, descriptor: int) -> bool:
        """The donor may have changed, or be changing, so the clone counts only if it has the stored content."""
        if self._donor is None or entry.size < _WORTH_CLONING:
            return False
        try:
            path = self._donor + prefix + entry.name
            status = os.lstat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
                return False
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as source:
                fcntl.ioctl(descriptor, _FICLONE, source.fileno())
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY, errno.EXDEV):
                self._donor = None
        else:
            if self._has_content(descriptor, entry):
                return True
        os.ftruncate(descriptor, 0)
        return False

    def _has_content(self, descriptor: int, entry: TreeEntry) -> bool:
        position = 0
        for chunk in self._blobs.stream(entry.ref):
            if os.pread(descriptor, len(chunk), position) != chunk:
                return False
            position += len(chunk)
        return position == os.fstat(descriptor).st_size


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
