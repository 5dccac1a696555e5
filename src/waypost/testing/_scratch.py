"""A trial's own copy of the user's folder, and the processes that run in it."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from waypost._base.errors import UsageError
from waypost._base.retry import wait_while_busy
from waypost.testing._auditing import STRAY_WRITES
from waypost.testing._observe import CACHES

MAX_BYTES = 1 << 30
MAX_FILES = 100_000
_POLL_SECONDS = 0.02


class Abandoned(Exception):
    """The sweep is stopping."""


class _StillRunning(Exception):
    """Processes were found, and have been sent SIGKILL."""


def is_shared(folder: Path) -> bool:
    """Installed packages are large and not the agent's work, so trials get a link to them."""
    return folder.name == "node_modules" or os.path.exists(folder / "pyvenv.cfg")


def make_template(source: Path, target: Path) -> None:
    """Copy `source` so that no link in the copy leads back into it, but for those to installed packages."""
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder. Name the program's folder.")
    if Path.home().resolve().is_relative_to(source):
        raise UsageError(f"Each trial would get a copy of all of {source}. Start from the program's own folder.")
    entries = []
    size = 0
    for path, info in _walk(source, target.parent):
        entries.append((path, info))
        size += info.st_size
        if size > MAX_BYTES or len(entries) > MAX_FILES:
            raise UsageError(
                f"Each trial gets a copy of {source}, which is over the limit of {MAX_BYTES >> 30} GB or "
                f"{MAX_FILES} files. Start from a smaller folder."
            )
    target.mkdir()
    for path, info in entries:
        _copy_entry(path, info.st_mode, source, target / path.relative_to(source))


def _copy_entry(path: Path, mode: int, source: Path, copy: Path) -> None:
    if stat.S_ISLNK(mode):
        real = Path(os.path.realpath(path))
        copy.symlink_to(os.path.relpath(real, path.parent) if real.is_relative_to(source) else real)
    elif stat.S_ISDIR(mode) and is_shared(path):
        copy.symlink_to(path)
    elif stat.S_ISDIR(mode):
        copy.mkdir()
    elif stat.S_ISREG(mode):
        shutil.copy2(path, copy)


def _walk(folder: Path, scratch: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.iterdir():
        try:
            info = path.lstat()
        except FileNotFoundError:  # the folder is in use
            continue
        is_folder = stat.S_ISDIR(info.st_mode)
        if is_folder and (path == scratch or os.path.exists(path / "waypost.db")):  # no trial opens a real store
            continue
        yield path, info
        if is_folder and not is_shared(path):
            yield from _walk(path, scratch)


def stamps(folder: Path, scratch: Path) -> set[tuple[str, int]]:
    """Each file with the time of its last change."""
    found = ((path.relative_to(folder), info) for path, info in _walk(folder, scratch) if stat.S_ISREG(info.st_mode))
    return {(str(path), info.st_mtime_ns) for path, info in found if not {*path.parts} & {".git", *CACHES}}


class Scratch:
    """`folder` is the copy. Beside it are the store, a temporary folder, and what each step printed."""

    def __init__(self, root: Path, template: Path, original: Path, stopping: threading.Event) -> None:
        self.root = root
        self.folder = root / "folder"
        self._original = original
        self._stopping = stopping
        shutil.copytree(template, self.folder, symlinks=True)
        (root / "tmp").mkdir()
        self._sessions: list[int] = []
        self._environment = {
            name: os.pathsep.join(map(self._moved, value.split(os.pathsep)))
            for name, value in os.environ.items()
            if not name.startswith("WAYPOST_FAULT")
        }
        self._environment |= {
            "WAYPOST_TRIAL": str(root),
            "WAYPOST_STORE": str(root / "store"),
            "TMPDIR": str(root / "tmp"),
            "PWD": str(self.folder),
            "UV_NO_SYNC": "1",  # or `uv run` would point the shared environment at this copy
        }

    def _moved(self, word: str) -> str:
        """An argument or a variable that names something in the user's folder names it in the copy instead."""
        prefix = ""
        value = word
        if word.startswith("-"):
            option, _, value = word.partition("=")
            prefix = f"{option}="
        path = Path(os.path.normpath(value))
        # The folder may be named through a link. Links inside it are left for the copy to follow.
        if path.is_absolute():
            starts = (*reversed(path.parents), path)
            spelled = next((start for start in starts if os.path.realpath(start) == str(self._original)), None)
            if spelled:
                path = self._original / path.relative_to(spelled)
        if not path.is_relative_to(self._original):
            return word
        inside = path.relative_to(self._original)
        if any(is_shared(self._original / parent) for parent in (inside, *inside.parents)[:-1]):
            return word
        return f"{prefix}{self.folder / inside}"

    def run(self, step: str, words: Sequence[str], variables: dict[str, str], timeout: float | None) -> int | None:
        """The exit code, or None if time ran out."""
        with open(self.root / f"{step}.out", "wb") as out, open(self.root / f"{step}.err", "wb") as err:
            try:
                process = subprocess.Popen(
                    [self._moved(word) for word in words],
                    cwd=self.folder,
                    env=self._environment | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"Cannot start {words[0]!r}: {error.strerror}. Check the command.") from None
        self._sessions.append(process.pid)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while deadline is None or time.monotonic() < deadline:
                if self._stopping.is_set():
                    raise Abandoned
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(10 * _POLL_SECONDS)
            return None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def beside(self) -> list[Path]:
        """What the program has put next to its folder."""
        steps = (f"{step}.{stream}" for step in ("setup", "first", "restart", "check") for stream in ("out", "err"))
        ours = {"folder", "store", "tmp", "points", STRAY_WRITES, *steps}
        return [path for path in self.root.iterdir() if path.name not in ours]

    def printed(self, step: str, stream: str) -> str:
        return (self.root / f"{step}.{stream}").read_text(errors="replace")

    def last_words(self, step: str) -> str:
        return "\n".join((self.printed(step, "err").strip() or self.printed(step, "out").strip()).splitlines()[-8:])

    def end_last_step(self) -> None:
        """A restart must not find a dying process still holding the run."""
        _end(self._sessions[-1:])

    def end_all(self) -> None:
        _end(self._sessions)


def _end(sessions: list[int]) -> None:
    def kill_members() -> None:
        members = [pid for pid in psutil.pids() if _is_alive_in(pid, sessions)]
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if members:
            raise _StillRunning

    wait_while_busy(kill_members, math.inf, busy=_StillRunning, poll=_POLL_SECONDS)


def _is_alive_in(pid: int, sessions: list[int]) -> bool:
    try:
        if os.getsid(pid) not in sessions:
            return False
        os.kill(pid, 0)  # one that has changed its user is beyond reach
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except (OSError, psutil.Error):
        return False
