"""What a hosted sandbox lacks, as one archive for `unpack` in inside.sh."""

from __future__ import annotations

import gzip
import io
import os
import shlex
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from waypost._base.errors import warn
from waypost._base.text import name_some
from waypost._runtimes.hosted.link import INSIDE
from waypost._runtimes.hosted.shares import UNKNOWN, Index, Known, Share, is_within, open_file, scan, stamp_of
from waypost._runtimes.layers import DELETED, deletions
from waypost._workspace.trees import FIFO, FILE, FOLDER, LEFT_OUT, LINK

_TYPES = {FILE: tarfile.REGTYPE, FOLDER: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE, FIFO: tarfile.FIFOTYPE}
_SECOND_NS = 1_000_000_000
_TENTH_NS = 100_000_000
_NAMES_A_LINE = 200


class Outgoing:
    """Gathers the differences of some shares. `index` is what the sandbox has once it has unpacked them."""

    def __init__(self, was: Index, keys: Sequence[bytes]) -> None:
        self._was = was
        self._keys = keys
        self.index: Index = {}
        self._doomed: list[bytes] = []
        self._sources: dict[bytes, bytes] = {}  # of each path to send
        self._times: dict[int, list[bytes]] = defaultdict(list)  # for files whose content is there already

    @property
    def is_empty(self) -> bool:
        return not (self._doomed or self._sources or self._times)

    def add(self, share: Share) -> None:
        """A share of which nothing is known replaces whatever is in its place."""
        now = scan(share, self._was, self._keys)
        if share.target not in self._was:
            self._doomed.append(share.target)
        self._doomed += [path for path in self._was if path not in now and share.parts_of(path)]
        withheld = []
        for path, known in now.items():
            was = self._was.get(path)
            if not known.is_like(was):
                self._send(share, path, known, was)
                if known.kind == LEFT_OUT:
                    withheld.append(f"{os.fsdecode(path)} ({known.content.decode()})")
            elif was and known.mtime != was.mtime:
                # `make` goes by times. They are rounded, so that one command sets those of many files.
                self._times[known.mtime // _TENTH_NS].append(path)
        self.index |= now
        if withheld:
            warn(
                f"These files are not sent to the sandbox: {name_some(withheld)}. "
                "If one was ever committed, git's own copy is sent, so replace any key that it holds."
            )

    def add_layer(self, folder: Path) -> None:
        share = Share(os.fsencode(folder), b"/", [])
        self._doomed += [os.fsencode(path) for path in deletions(folder)]
        for path, known in scan(share, {}, self._keys).items():
            is_mark = os.path.basename(path).startswith(DELETED.encode())
            if path != b"/" and not is_mark and not is_within(path, INSIDE.encode()):
                self.index[path] = known
                self._send(share, path, known, None)

    def _send(self, share: Share, path: bytes, known: Known, was: Known | None) -> None:
        if known.kind != FOLDER or (was and was.kind != FOLDER):
            self._doomed.append(path)
        if known.kind != LEFT_OUT:
            self._sources[path] = share.source + path[len(share.target.rstrip(b"/")) :]

    def write(self, output: IO[bytes]) -> None:
        with (
            gzip.GzipFile(fileobj=output, mode="wb", compresslevel=1) as packed,
            tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive,
        ):
            _add_note(archive, "doomed", _listed(self._doomed))  # first, since it is read before the rest
            sent = [path for path, source in self._sources.items() if self._add_path(archive, path, source)]
            _add_note(archive, "sent", _listed(sent))
            _add_note(archive, "times.sh", self._setting_times())

    def _add_path(self, archive: tarfile.TarFile, path: bytes, source: bytes) -> bool:
        """False if it has gone since the scan."""
        known = self.index[path]
        member = tarfile.TarInfo(_text(path))
        member.type = _TYPES[known.kind]
        member.mode = known.mode
        if known.kind == LINK:
            member.linkname = _text(known.content)
        try:
            status = os.lstat(source)
            file = open_file(source) if known.kind == FILE else None
        except OSError:
            del self.index[path]
            return False
        seconds, nanoseconds = divmod(max(status.st_mtime_ns, 0), _SECOND_NS)
        member.pax_headers = {"mtime": f"{seconds}.{nanoseconds:09}"}
        if file is None:
            archive.addfile(member)
            return True
        with file:
            member.size = status.st_size
            archive.addfile(member, _Padded(file))
            after = os.fstat(file.fileno())
        if after.st_mtime_ns != known.mtime or known.stamp not in (None, stamp_of(after)):  # somebody is writing it
            self.index[path] = known._replace(content=UNKNOWN, stamp=None)
        return True

    def _setting_times(self) -> bytes:
        lines = []
        for tenths, paths in self._times.items():
            seconds, tenth = divmod(max(tenths, 0), 10)
            for start in range(0, len(paths), _NAMES_A_LINE):
                names = shlex.join(map(_text, paths[start : start + _NAMES_A_LINE]))
                lines.append(f"touch -chd @{seconds}.{tenth} {names}\n")
        return "".join(lines).encode(errors="surrogateescape")


class _Padded:
    """A file that may shrink while it is read, after its size has been written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = 0) -> bytes:
        return self._file.read(size).ljust(size, b"\0")


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _listed(paths: list[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in paths)


def _add_note(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(f"{INSIDE}/{name}")
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
