"""A workspace on the host, as the file tools reach it. No path that a model gives leads outside it."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from waypost._agent.file_access import MAX_FILE_BYTES, SIGNATURES, Listing
from waypost._base.descriptors import reading
from waypost._base.errors import ToolFailed
from waypost._base.text import clip
from waypost._workspace.restore import PARTIAL


class HostFiles:
    def __init__(self, workspace: Path, store: Path) -> None:
        self.root = str(workspace)
        self._store = store

    def _is_the_stores(self, path: Path) -> bool:
        return self._store.is_relative_to(self.root) and path.is_relative_to(self._store)

    def locate(self, path: str) -> str:
        real = Path(os.path.realpath(os.path.join(self.root, path)))
        if not real.is_relative_to(self.root) or self._is_the_stores(real):
            raise ToolFailed(f"{path} is outside the workspace. Use a path inside it.")
        return str(real)

    def read(self, path: str) -> bytes | None:
        return _read(Path(self.locate(path)), path)

    def write(self, path: str, data: bytes, signature: int) -> None:
        """The file is replaced whole, so a kill leaves either the old content or the new."""
        file = Path(self.locate(path))
        partial = file.with_name(PARTIAL.decode())
        try:
            mode = _mode_to_keep(file, path)
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600)
            with open(descriptor, "wb") as out:
                out.write(data)
            if mode is not None:
                partial.chmod(mode)
            now = time.time_ns() // SIGNATURES * SIGNATURES + signature
            os.utime(partial, ns=(now, now))
            partial.replace(file)
        except OSError as error:
            if os.path.lexists(partial):
                partial.unlink()
            raise ToolFailed(f"Cannot write {path}: {error.strerror}.") from None

    def signature(self, path: str) -> int:
        return os.stat(self.locate(path)).st_mtime_ns % SIGNATURES

    def is_folder(self, path: str) -> bool:
        found = self.locate(path)
        if not os.path.exists(found):
            raise ToolFailed(f"{path} does not exist.")
        return os.path.isdir(found)

    def listing(self, folder: str) -> Listing:
        found = Listing([], [])
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not os.path.isdir(entry):
                    found.files.append(entry.name)
                elif not entry.is_symlink() and not self._is_the_stores(Path(entry)):
                    found.folders.append(entry.name)
        return found

    def contents(self, files: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for file in files:
            if os.path.islink(file):  # it may lead outside
                continue
            try:
                data = _read(Path(file), file)
            except ToolFailed:
                continue
            if data is not None:
                yield file, data

    def spell_match(self, name: str, number: int, line: str) -> str:
        return f"{name}:{number}: {clip(line, 300)}"


def _check_regular(status: os.stat_result, shown: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise ToolFailed(f"{shown} is not a regular file. To list a folder, use search_files with no text.")


def _read(file: Path, shown: str) -> bytes | None:
    try:
        status = file.stat()
        _check_regular(status, shown)
        if status.st_size > MAX_FILE_BYTES:
            raise ToolFailed(f"{shown} is over {MAX_FILE_BYTES >> 20} MB. Use the shell for it.")
        with reading(file) as opened:
            return opened.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ToolFailed(f"Cannot read {shown}: {error.strerror}.") from None


def _mode_to_keep(file: Path, shown: str) -> int | None:
    """None for a new file. It fails for one that must not be replaced."""
    if not file.exists():
        return None
    status = file.stat()
    _check_regular(status, shown)
    if not os.access(file, os.W_OK):
        raise ToolFailed(f"{shown} is read-only.")
    return stat.S_IMODE(status.st_mode)
