"""Throw-away folders in a store, for builds and verifiers, and the sandboxes that run in them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from waypost._base.errors import WaypostError
from waypost._runtimes import sandboxes
from waypost._runtimes.folders import locked, remove
from waypost._runtimes.sandbox import RECORD


@contextlib.contextmanager
def scratch_in(store: Path) -> Iterator[Path]:
    """A folder for the length of a block. It is locked meanwhile, which tells it from one of a killed process."""
    clear_scratch(store)
    parent = store / "scratch"
    parent.mkdir(0o700, exist_ok=True)
    with contextlib.ExitStack() as held:
        with locked(parent):
            folder = parent / f"waypost-{os.urandom(8).hex()}"
            folder.mkdir(0o700)
            held.enter_context(locked(folder))
        held.callback(_clear, folder)
        yield folder


def clear_scratch(store: Path) -> None:
    """Remove the folders, and end the sandboxes, that killed builds and verifiers have left."""
    parent = store / "scratch"
    if parent.is_dir():
        with locked(parent):
            for folder in list(filter(_is_scratch, parent.iterdir())):
                with contextlib.suppress(OSError, WaypostError), locked(folder, fcntl.LOCK_NB):
                    _clear(folder)


def in_use(store: Path) -> list[Path]:
    """The folders of the builds and verifiers that are under way on this machine."""
    busy = []
    for folder in (store / "scratch").glob("waypost-*"):
        try:
            with locked(folder, fcntl.LOCK_NB):
                pass
        except BlockingIOError:
            busy.append(folder)
        except OSError:  # it has just been removed
            continue
    return busy


def _is_scratch(folder: Path) -> bool:
    """The user may have a folder `scratch` there too. Version 0.1.0 used `mkdtemp`, whose names prove nothing."""
    if folder.is_symlink():
        return False
    if re.fullmatch(r"waypost-[0-9a-f]{16}", folder.name):
        return True
    return bool(re.fullmatch(r"tmp\w{8}", folder.name)) and any(folder.glob(f"sandboxes/*/{RECORD}"))


def _clear(folder: Path) -> None:
    sandboxes.end(folder / "sandboxes")
    sandboxes.forget(folder / "cache")
    remove(folder)
