"""The built-in tools, inside the sandbox: no link or race there can lead one to a file of the host."""

from __future__ import annotations

import io
import os
import posixpath
import re
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from waypost._agent.file_access import MAX_FILE_BYTES, Listing
from waypost._agent.file_tools import FileTools, read_output, workspace_writer
from waypost._agent.shell import shell_tool
from waypost._base.errors import ToolFailed
from waypost._base.text import clip
from waypost._effects.access import make_unheld
from waypost._effects.tools import AnyTool, Tool
from waypost._episodes.owned import OwnedEpisode
from waypost._runtimes.interface import Finished

_SECONDS = 120
_LARGEST_ARCHIVE = 1 << 30
_ABSENT = 44
_NOT_A_FOLDER = 45
_NO_SUCH_COMMAND = 127
_READ = f"""
[ -e "$1" ] || exit {_ABSENT}
[ -f "$1" ] || {{ echo "it is not a regular file" >&2; exit 1; }}
cat "$1"
"""
# BusyBox cannot set a fraction of a second, so there a file goes unsigned.
_WRITE = """
[ -f "$1" ] || [ ! -e "$1" ] || { echo "it is not a regular file" >&2; exit 1; }
mkdir -p "$2" && cat >"$1" || exit
touch -d "@$(date +%s.%3N)$3" "$1" || true
"""
_MODIFIED = 'stat -L -c %y "$1"'
_LIST = f"""
[ -e "$1" ] || exit {_ABSENT}
[ -d "$1" ] || exit {_NOT_A_FOLDER}
find -H "$1" -name .git -prune -print0 -o -type f -print0
"""
_ARCHIVE = f"""
command -v tar >&2 || {{ echo "the sandbox has no tar" >&2; exit {_NO_SUCH_COMMAND}; }}
find -H "$@" -prune -type f -size -{MAX_FILE_BYTES + 1}c -exec tar -chf - {{}} +
"""


class EpisodeRuntime:
    """The episode's present sandbox, whichever that is. Each command ends with the writable layer saved."""

    def __init__(self, episode: OwnedEpisode) -> None:
        self.episode = episode
        recipe = episode.recipe
        self.sealed = not recipe.network and not any(mount.writable for mount in recipe.mounts)

    def run(self, command: str, *, give_up: Callable[[], bool]) -> Finished:
        sandbox = self.episode.live_sandbox()
        finished = sandbox.run(command, give_up=give_up)
        sandbox.flush()
        return finished

    def start(self, command: str, *, seconds: float) -> Finished:
        sandbox = self.episode.live_sandbox()
        finished = sandbox.start(command, seconds=seconds)
        sandbox.flush()
        return finished

    def close(self) -> None:
        self.episode.stop()


class SandboxFiles:
    """The files of an episode's sandbox, for one call. Each look is a command, so a tree is listed in one."""

    def __init__(self, episode: OwnedEpisode) -> None:
        self.root = episode.recipe.workdir
        self._episode = episode
        self._listings: dict[str, Listing] = defaultdict(lambda: Listing([], []))

    def _sh(
        self, script: str, *words: str, output: IO[bytes], stdin: bytes = b"", limit: int = MAX_FILE_BYTES
    ) -> tuple[int | None, str]:
        """The exit code and the complaint. The code is None if the output or the time passed its limit."""
        until = time.monotonic() + _SECONDS

        def keep(data: bytes) -> None:
            output.write(data)

        result = self._episode.live_sandbox().exec(
            ["/bin/sh", "-c", script, "sh", *words],
            stdin=stdin,
            stdout=keep,
            give_up=lambda: output.tell() > limit or time.monotonic() > until,
        )
        code = None if output.tell() > limit else result.code
        return code, clip(result.stderr.decode(errors="replace"), 300)

    def _absolute(self, path: str) -> str:
        if "\0" in path:
            raise ToolFailed("A path cannot hold a NUL.")
        return posixpath.join(self.root, path)

    def locate(self, path: str) -> str:
        return "/" + posixpath.normpath(self._absolute(path)).lstrip("/")

    def read(self, path: str) -> bytes | None:
        output = io.BytesIO()
        code, complaint = self._sh(_READ, self._absolute(path), output=output)
        if code == _ABSENT:
            return None
        if code is None:
            raise ToolFailed(f"{path} is over {MAX_FILE_BYTES >> 20} MB, or too slow to read. Use the shell for it.")
        if code:
            raise ToolFailed(f"Cannot read {path}: {complaint}.")
        return output.getvalue()

    def write(self, path: str, data: bytes, signature: int) -> None:
        file = self._absolute(path)
        folder = posixpath.dirname(file)
        code, complaint = self._sh(_WRITE, file, folder, f"{signature:06}", output=io.BytesIO(), stdin=data)
        self._episode.live_sandbox().flush()
        if code != 0:
            raise ToolFailed(f"Cannot write {path}: {complaint or 'it took too long'}.")

    def signature(self, path: str) -> int | None:
        output = io.BytesIO()
        self._sh(_MODIFIED, self._absolute(path), output=output)
        fraction = re.search(rb"\.\d{3}(\d{6})", output.getvalue())
        return int(fraction[1]) if fraction else None

    def is_folder(self, path: str) -> bool:
        top = self.locate(path)
        output = io.BytesIO()
        code, complaint = self._sh(_LIST, top, output=output)
        if code == _ABSENT:
            raise ToolFailed(f"{path} does not exist.")
        _check_searched(code, complaint)
        for file in os.fsdecode(output.getvalue()).split("\0")[:-1]:
            self._add_to_listings(file)
        return code != _NOT_A_FOLDER

    def _add_to_listings(self, file: str) -> None:
        folder, name = posixpath.split(file)
        is_new = folder not in self._listings
        self._listings[folder].files.append(name)
        while is_new and folder != "/":
            folder, name = posixpath.split(folder)
            is_new = folder not in self._listings
            self._listings[folder].folders.append(name)

    def listing(self, folder: str) -> Listing:
        return self._listings[folder]

    def contents(self, files: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        if not files:
            return
        with tempfile.TemporaryFile() as output:
            _check_searched(*self._sh(_ARCHIVE, *files, output=output, limit=_LARGEST_ARCHIVE))
            if not output.tell():
                return
            output.seek(0)
            try:
                yield from _files_in(output)
            except (tarfile.TarError, KeyError) as error:
                raise ToolFailed(f"Cannot search: tar gave a bad archive ({error}). Use the shell for it.") from None

    def spell_match(self, name: str, number: int, line: str) -> str:
        return f"{name}:{number}:{line}"[:500]


def _check_searched(code: int | None, complaint: str) -> None:
    """Other codes only say that some file was absent or unreadable."""
    if code is None:
        raise ToolFailed("There is too much to search there. Narrow the path or the glob.")
    if code == _NO_SUCH_COMMAND:
        raise ToolFailed(f"Cannot search: {complaint}. Use the shell for it.")


def _files_in(archives: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Nothing is unpacked on the host. `find` may have run `tar` several times, which leaves zeros between."""
    with tarfile.open(fileobj=archives, mode="r:", ignore_zeros=True) as archive:
        for member in archive:
            content = archive.extractfile(member)
            if content is not None:
                yield f"/{member.name}", content.read(MAX_FILE_BYTES)


def _outside_writer(function: Callable[..., str]) -> AnyTool:
    """For a sandbox with a writable mount: a write there is one that no rollback undoes."""
    tool = Tool(function, effect="external", on_doubt="tell")
    make_unheld(tool)
    return tool


def file_tools(episode: OwnedEpisode) -> list[AnyTool]:
    tools = FileTools(lambda call: SandboxFiles(episode))
    if any(mount.writable for mount in episode.recipe.mounts):
        return tools.tools(_outside_writer)
    return tools.tools(workspace_writer)


def sandbox_tools(episode: OwnedEpisode) -> list[AnyTool]:
    return [*file_tools(episode), shell_tool(EpisodeRuntime(episode), approve=False), read_output]
