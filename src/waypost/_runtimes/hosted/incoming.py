"""The changes that come home from a hosted sandbox. Nobody vouches for them, so no link is followed, and all of an
archive is checked before any of it is applied. Applying one again does no harm, so a killed process's can be finished.
"""

from __future__ import annotations

import contextlib
import errno
import gzip
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import IO, NamedTuple

from waypost._base import faults
from waypost._base.errors import warn
from waypost._base.text import name_some
from waypost._runtimes.folders import FOLDER as AS_FOLDER
from waypost._runtimes.folders import beneath, closing, look, make_folder, remove
from waypost._runtimes.hosted.link import INSIDE
from waypost._runtimes.hosted.shares import BLOCK_BYTES, UNKNOWN, Index, Known, Share, is_within, look_at
from waypost._runtimes.layers import DELETED, OPAQUE, mark
from waypost._workspace.restore import PARTIAL
from waypost._workspace.trees import FIFO, FILE, FOLDER, LEFT_OUT, LINK

_GONE = f"{INSIDE}/gone"
_SAME = f"{INSIDE}/same"
_LONGEST_NAME = 255
_LONGEST_PATH = 4095
_MOST_LISTED_BYTES = 256 << 20
_LATEST_NS = 1 << 62


class Change(NamedTuple):
    path: bytes
    share: Share
    parts: list[bytes]
    member: tarfile.TarInfo | None  # None: the path has gone
    is_same: bool = False  # a file whose content has not changed, and so was not sent


def inflate(packed: IO[bytes], file: Path) -> None:
    """Raises unless the download is whole, which gzip's checksum tells, and there is room to apply it."""
    room = shutil.disk_usage(file.parent).free // 2
    with gzip.GzipFile(fileobj=packed, mode="rb") as source, open(file, "wb") as output:
        while block := source.read(BLOCK_BYTES):
            if output.tell() > room:
                raise OSError(errno.ENOSPC, "this machine has no room for the changed files")
            output.write(block)


@contextlib.contextmanager
def changes_in(file: Path, shares: Sequence[Share]) -> Iterator[tuple[tarfile.TarFile, list[Change]]]:
    """Deletions come first, the deepest at the front. Raises `ValueError` for what no honest sandbox sends."""
    with tarfile.open(file, "r:", encoding="utf-8") as archive:
        gone, same, *members = archive.getmembers()
        changes = [_change(path, None, shares) for path in sorted(_listed(archive, gone, _GONE), reverse=True)]
        changes += [_change(_bytes(member.name), member, shares) for member in members]
        changes += [_same_file(record, shares) for record in _listed(archive, same, _SAME)]
        yield archive, [change for change in changes if change]


def _listed(archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> list[bytes]:
    content = archive.extractfile(member) if member.name == name and member.isreg() else None
    if content is None or member.size > _MOST_LISTED_BYTES:
        raise ValueError(f"it sent no usable {name}")
    return content.read().split(b"\0")[:-1]


def _same_file(record: bytes, shares: Sequence[Share]) -> Change | None:
    mode, mtime, path = record.split(b" ", 2)
    member = tarfile.TarInfo()
    member.mode = int(mode, 8)
    member.pax_headers = {"mtime": mtime.decode()}
    change = _change(path, member, shares)
    return change._replace(is_same=True) if change and not change.share.is_layer else None


def _bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _change(path: bytes, member: tarfile.TarInfo | None, shares: Sequence[Share]) -> Change | None:
    """None for what is passed over: a share's own folder, and a name that waypost uses itself."""
    if path in (b"", b"/"):
        return None
    names = path.split(b"/")
    is_plain = all(name not in (b"", b".", b"..") and len(name) <= _LONGEST_NAME for name in names[1:])
    if names[0] or not is_plain or b"\0" in path or len(path) > _LONGEST_PATH:
        raise ValueError(f"it sent the path {path!r:.200}, which is not a plain one")
    if member:
        _check_member(path, member)
    for share in shares:
        parts = share.parts_of(path)
        # This machine's file system may take another spelling for the same name.
        if parts is None or any(is_within(path.lower(), skipped.lower()) for skipped in share.skipped):
            continue
        if share.is_layer and any(part.startswith(DELETED.encode()) for part in parts):
            raise ValueError(f"{path!r:.200} cannot be kept: in a layer, {DELETED} marks a deletion")
        return Change(path, share, parts, member) if parts and PARTIAL not in parts else None
    raise ValueError(f"it sent the path {path!r:.200}, which is in no shared folder")


def _check_member(path: bytes, member: tarfile.TarInfo) -> None:
    if member.issparse() or not (member.isreg() or member.isdir() or member.issym() or member.isfifo()):
        raise ValueError(f"it sent {path!r:.200} as something other than a file, a folder, a link or a pipe")
    if member.issym() and (not 0 < len(_bytes(member.linkname)) <= _LONGEST_PATH or "\0" in member.linkname):
        raise ValueError(f"it sent the link {path!r:.200} with a target that no link can have")
    _mtime(member)


def _mtime(member: tarfile.TarInfo) -> int:
    """From the header's text, since a float would lose the nanoseconds."""
    seconds = Decimal(member.pax_headers.get("mtime", member.mtime))
    return int(min(max(seconds * 10**9, Decimal(0)), Decimal(_LATEST_NS)))


class Arrival:
    """Applies changes to this machine's folders, and to `index`. What was changed here meanwhile is kept."""

    def __init__(self, archive: tarfile.TarFile, index: Index) -> None:
        self._archive = archive
        self._index = index
        self._modes: dict[bytes, tuple[Share, list[bytes], int]] = {}  # of folders, which are set last
        self._kept: list[str] = []

    def apply(self, changes: list[Change]) -> None:
        gone = {change.path for change in changes if change.member is None}
        for change in changes:
            if not change.share.is_layer:
                self._apply_to_folder(change)
            elif change.member or os.path.dirname(change.path) not in gone:
                self._apply_to_layer(change)
            faults.reach("hosted.applied")
        for _, (share, parts, mode) in sorted(self._modes.items(), reverse=True):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), _folder(share, parts) as at:
                os.chmod(at, mode)
        if self._kept:
            warn(f"These paths changed here and in the sandbox, and stay as they are here: {name_some(self._kept)}.")

    def _apply_to_folder(self, change: Change) -> None:
        with self._holder(change) as at:
            if change.member is None:
                self._delete(at, change)
            elif at is None:
                self._keep(change)
            elif change.is_same:
                self._touch(at, change, change.member)
            else:
                self._write(at, change, change.member)

    @contextlib.contextmanager
    def _holder(self, change: Change) -> Iterator[int | None]:
        """The folder that holds the path, opened for writing. None if something else is in its place."""
        with contextlib.ExitStack() as stack:
            at = stack.enter_context(_folder(change.share, []))
            for depth, name in enumerate(change.parts[:-1], 1):
                status = look(at, os.fsdecode(name))
                if status is None and change.member:
                    os.mkdir(name, dir_fd=at)
                elif status is None or not stat.S_ISDIR(status.st_mode):
                    yield None
                    return
                elif status.st_mode & 0o700 != 0o700:
                    parts = change.parts[:depth]
                    path = b"/".join([change.share.target, *parts])
                    self._modes.setdefault(path, (change.share, parts, stat.S_IMODE(status.st_mode)))
                    os.chmod(name, 0o700, dir_fd=at)
                inner = os.open(name, AS_FOLDER, dir_fd=at)
                stack.close()
                at = stack.enter_context(closing(inner))
            yield at

    def _keep(self, change: Change) -> None:
        """The next push gives the sandbox this machine's version."""
        self._kept.append(os.fsdecode(change.path))
        self._index[change.path] = Known(FILE, content=UNKNOWN)

    def _delete(self, at: int | None, change: Change) -> None:
        was = self._index.get(change.path)
        if was is None or was.kind == LEFT_OUT:
            return
        del self._index[change.path]
        now = None if at is None else look_at(change.parts[-1], was, (), at)
        if at is not None and now and not _clear(at, change.parts[-1], now, was):
            self._keep(change)

    def _touch(self, at: int, change: Change, member: tarfile.TarInfo) -> None:
        name = change.parts[-1]
        was = self._index.get(change.path)
        if was and was.kind == FILE and was.is_like(look_at(name, was, (), at)):
            mode = member.mode & 0o777
            os.chmod(name, mode, dir_fd=at)
            os.utime(name, ns=(_mtime(member), _mtime(member)), dir_fd=at, follow_symlinks=False)
            mtime = os.lstat(name, dir_fd=at).st_mtime_ns
            self._index[change.path] = was._replace(mode=mode, mtime=mtime, stamp=None)

    def _write(self, at: int, change: Change, member: tarfile.TarInfo) -> None:
        name = change.parts[-1]
        was = self._index.get(change.path)
        # No set-id bits: the files will belong to whoever runs waypost.
        mode = member.mode & (0o1777 if member.isdir() else 0o777)
        new = Known(FOLDER, mode) if member.isdir() else self._draft(at, member, mode)
        now = look_at(name, was, (), at)
        stays = now is not None and (now.kind == new.kind == FOLDER or new.is_like(now))
        if now and not stays and not _clear(at, name, now, was, is_replaced=new.kind != FOLDER):
            remove(os.fsdecode(PARTIAL), at)
            self._keep(change)
            return
        self._index[change.path] = new
        if new.kind != FOLDER:
            os.rename(PARTIAL, name, src_dir_fd=at, dst_dir_fd=at)
            return
        if not stays:
            os.mkdir(name, dir_fd=at)
        os.chmod(name, mode | 0o700, dir_fd=at)
        self._modes.pop(change.path, None)
        if mode & 0o700 != 0o700:
            self._modes[change.path] = (change.share, change.parts, mode)

    def _draft(self, at: int, member: tarfile.TarInfo, mode: int) -> Known:
        """Make it under the name `PARTIAL`."""
        remove(os.fsdecode(PARTIAL), at)
        if member.issym():
            os.symlink(_bytes(member.linkname), PARTIAL, dir_fd=at)
            return Known(LINK, 0o777, _bytes(member.linkname))
        if member.isfifo():
            os.mkfifo(PARTIAL, dir_fd=at)
            os.chmod(PARTIAL, mode, dir_fd=at)
            return Known(FIFO, mode)
        content = self._archive.extractfile(member)
        assert content  # a regular file always has one
        digest = sha256()
        with open(os.open(PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at), "wb") as file:
            while block := content.read(BLOCK_BYTES):
                digest.update(block)
                file.write(block)
            file.flush()
            os.chmod(file.fileno(), mode)
            os.utime(file.fileno(), ns=(_mtime(member), _mtime(member)))
            return Known(FILE, mode, digest.digest(), os.fstat(file.fileno()).st_mtime_ns, member.size)

    def _apply_to_layer(self, change: Change) -> None:
        """Only the sandbox writes to a layer, so there is nothing of this machine's to keep."""
        layer = Path(os.fsdecode(change.share.source))
        folder, name = os.path.split(os.fsdecode(change.path))
        member = change.member
        with beneath(layer, folder, create=True) as at:
            if member is None:
                remove(name, at)
                mark(layer, folder, DELETED + name)
                return
            if member.isdir():
                status = look(at, name)
                is_anew = look(at, DELETED + name) or (status and not stat.S_ISDIR(status.st_mode))
                make_folder(at, name)
                os.chmod(name, member.mode & 0o1777 | 0o700, dir_fd=at)
                if is_anew:
                    mark(layer, f"{folder}/{name}", OPAQUE)
            else:
                self._draft(at, member, member.mode & 0o777 | 0o400)
                remove(name, at)
                os.rename(PARTIAL, name, src_dir_fd=at, dst_dir_fd=at)
            remove(DELETED + name, at)


def _folder(share: Share, parts: list[bytes]) -> contextlib.AbstractContextManager[int]:
    return beneath(Path(os.fsdecode(share.source)), os.fsdecode(b"/".join(parts)))


def _clear(at: int, name: bytes, now: Known, was: Known | None, *, is_replaced: bool = False) -> bool:
    """Remove a path, unless that would lose what the sandbox has not seen. A file that `is_replaced` can stay."""
    if now.kind == FOLDER:
        try:
            os.rmdir(name, dir_fd=at)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True
    if now.kind == LEFT_OUT or not now.is_like(was):
        return False
    if not is_replaced:
        os.unlink(name, dir_fd=at)
    return True
