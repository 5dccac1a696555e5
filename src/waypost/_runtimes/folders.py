"""Folders that a sandbox wrote or may still be writing. No link in them is ever followed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def beneath(root: Path, path: str = "", *, create: bool = False) -> contextlib.AbstractContextManager[int]:
    """Open the folder at `path` under `root`. With `create`, whatever is in its way is replaced."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for name in path.split("/"):
        if name not in ("", ".", ".."):
            with closing(descriptor) as parent:
                if create:
                    make_folder(parent, name)
                descriptor = os.open(name, FOLDER, dir_fd=parent)
    return closing(descriptor)


def is_folder_beneath(root: Path, path: str) -> bool:
    with contextlib.suppress(OSError), beneath(root, path):
        return True
    return False


def look(at: int | None, name: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=at)
    except FileNotFoundError:
        return None


def make_folder(at: int, name: str) -> None:
    status = look(at, name)
    if not (status and stat.S_ISDIR(status.st_mode)):
        remove(name, at)
        os.mkdir(name, dir_fd=at)
        os.chmod(name, 0o755, dir_fd=at)


def remove(name: str | Path, at: int | None = None) -> None:
    """Like `rm -rf`, whatever the modes and however deep."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=at).st_mode):
            os.unlink(name, dir_fd=at)
            return
        os.chmod(name, 0o700, dir_fd=at)
        with closing(os.open(name, FOLDER, dir_fd=at)) as top:
            while names := os.listdir(top):
                for child in names:
                    with contextlib.suppress(FileNotFoundError):
                        _remove_level(top, child)
        os.rmdir(name, dir_fd=at)


def _remove_level(top: int, name: str) -> None:
    """Folders inside are moved up, not entered, so depth costs neither stack nor descriptors."""
    if not stat.S_ISDIR(os.lstat(name, dir_fd=top).st_mode):
        os.unlink(name, dir_fd=top)
        return
    os.chmod(name, 0o700, dir_fd=top)
    with closing(os.open(name, FOLDER, dir_fd=top)) as folder:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.name, 0o700, dir_fd=folder)
                os.rename(entry.name, secrets.token_hex(8), src_dir_fd=folder, dst_dir_fd=top)
            else:
                os.unlink(entry.name, dir_fd=folder)
    os.rmdir(name, dir_fd=top)


def once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """A folder that appears whole or not at all, and is filled only if it is absent."""
    if not folder.exists():
        draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
        draft.mkdir(parents=True)
        try:
            draft.chmod(0o755)
            fill(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # else another process was quicker
                    raise
        finally:
            remove(draft)
    return folder


@contextlib.contextmanager
def locked(folder: Path, how: int = 0) -> Iterator[None]:
    with closing(os.open(folder, os.O_RDONLY)) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | how)
        yield
