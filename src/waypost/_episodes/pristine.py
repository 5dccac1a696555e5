"""Making a used workspace as new, at the cost of what was touched.

No process can change a path's content, mode, times, links or attributes without moving its ctime, or set that back.
So a path that still has the stamp that it was unpacked with is as it was unpacked.
"""

from __future__ import annotations

import os
import stat
from functools import cache
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from waypost._episodes import folders
from waypost._episodes.folders import Packed
from waypost._runtimes.folders import remove
from waypost._storage.blobs import Batch, Blobs
from waypost._workspace import trees
from waypost._workspace.files import Stamp, stamp
from waypost._workspace.restore import restore


@cache
def _stamps_every_write(device: int) -> bool:
    """A file system in memory does not stamp all writes through `mmap`. Others are unknown."""
    if not os.path.exists("/proc/self/mountinfo"):
        return False
    with open("/proc/self/mountinfo", errors="replace") as file:
        kinds = {line.split()[2]: line.partition(" - ")[2].split()[0] for line in file}
    return kinds.get(f"{os.major(device)}:{os.minor(device)}") in ("ext4", "xfs", "btrfs", "f2fs", "overlay")


def _has_attributes(path: bytes) -> bool:
    try:
        return any(name != "security.selinux" for name in os.listxattr(path, follow_symlinks=False))
    except OSError:
        return True


class Pristine:
    """A baseline's workspace, unpacked into `folder`, with the stamps that its paths had then."""

    def __init__(self, packed: Packed, folder: Path, blobs: Blobs) -> None:
        self._packed = packed
        self._folder = folder
        self._root = os.fsencode(folder)
        self._blobs = blobs
        batch = Batch(blobs)
        folders.unpack(packed, folder, batch)
        self._times = dict(
            zip(folders.paths(batch, packed.tree), msgpack.decode(batch.read(packed.times)), strict=True)
        )
        self._stamps: dict[bytes, Stamp] = {path: stamp(os.lstat(self._root + b"/" + path)) for path in self._times}
        status = os.lstat(folder)
        self._inode = status.st_ino
        self._owner = (status.st_uid, status.st_gid)

    def _is_plain(self, folder: bytes, status: os.stat_result) -> bool:
        """Whether a folder has nothing that a restore would leave on it."""
        return (status.st_uid, status.st_gid) == self._owner and not _has_attributes(folder)

    def renew(self) -> bool:
        """Once the sandbox is dead. False if the folder has to be made afresh instead."""
        batch = Batch(self._blobs)  # for the listings of what is kept, which no commit needs
        try:
            status = os.lstat(self._root)
            if status.st_ino != self._inode or not _stamps_every_write(status.st_dev):
                return False
            if not self._is_plain(self._root, status):
                return False
            os.chmod(self._root, 0o755)
            restore(self._folder, batch, self._weed(batch, b"", self._packed.tree), self._packed.tree)
            for path, time in self._times.items():
                whole = self._root + b"/" + path
                if stamp(os.lstat(whole)) != self._stamps[path]:
                    os.utime(whole, ns=(time, time), follow_symlinks=False)
                    self._stamps[path] = stamp(os.lstat(whole))
        except OSError:
            return False
        finally:
            batch.discard()
        return True

    def _weed(self, batch: Batch, prefix: bytes, tree: bytes) -> bytes:
        """Remove all that is new or touched, and return the tree of what is left."""
        wanted = {entry.name: entry for entry in trees.entries_of(batch, tree)}
        kept = []
        for name in sorted(os.listdir(self._root + b"/" + prefix)):
            path = prefix + name
            whole = self._root + b"/" + path
            status = os.lstat(whole)
            was = self._stamps.get(path)
            # A clock of whole seconds may give a later change the same stamp.
            same = stamp(status) == was and status.st_ctime_ns % 1_000_000_000 != 0
            if was and wanted[name].kind == trees.FOLDER and stat.S_ISDIR(status.st_mode):
                if same or self._is_plain(whole, status):
                    mode = stat.S_IMODE(status.st_mode)
                    if mode & 0o700 != 0o700:
                        mode |= 0o700
                        os.chmod(whole, mode)
                    kept.append(replace(wanted[name], mode=mode, ref=self._weed(batch, path + b"/", wanted[name].ref)))
                    continue
            elif same:
                kept.append(wanted[name])
                continue
            remove(os.fsdecode(whole))
        return tree if kept == list(wanted.values()) else batch.put(trees.encode_listing(kept))
