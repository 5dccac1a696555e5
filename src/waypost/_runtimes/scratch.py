"""Throw-away folders in a store, for builds and verifiers, and the sandboxes that run in them."""

from __future__ import annotations

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path

from waypost._base.errors import WaypostError
from waypost._runtimes import sandboxes
from waypost._runtimes.folders import locked, remove


@contextlib.contextmanager
def scratch_in(store: Path) -> Iterator[Path]:
    """A folder for the length of a block. It is locked meanwhile, which tells it from one of a killed process."""
    clear_scratch(store)
    parent = store / "scratch"
    parent.mkdir(0o700, exist_ok=True)
    with contextlib.ExitStack() as held:
        with locked(parent):
            folder = Path(tempfile.mkdtemp(dir=parent))
            held.enter_context(locked(folder))
        held.callback(_clear, folder)
        yield folder


def clear_scratch(store: Path) -> None:
    """Remove the folders, and end the sandboxes, that killed builds and verifiers have left."""
    parent = store / "scratch"
    if parent.is_dir():
        with locked(parent):
            for folder in list(parent.iterdir()):
                with contextlib.suppress(OSError, WaypostError), locked(folder, fcntl.LOCK_NB):
                    _clear(folder)


def _clear(folder: Path) -> None:
    sandboxes.end(folder / "sandboxes")
    sandboxes.forget(folder / "cache")
    remove(folder)
