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
from typing import IO, TypeVar

from waypost._agent.file_access import MAX_FILE_BYTES, Listing
from waypost._agent.file_tools import FileTools, read_output, workspace_writer
from waypost._agent.shell import shell_tool
from waypost._base.errors import RuntimeUnavailable, SandboxGone, SandboxLost, ToolFailed, warn
from waypost._base.text import clip
from waypost._effects.access import make_unheld
from waypost._effects.tools import AnyTool, Tool
from waypost._episodes.owned import OwnedEpisode
from waypost._runtimes.interface import Finished
from waypost._runtimes.registry import runtime_class
from waypost._runtimes.sandbox import ExecResult, Sandbox

T = TypeVar("T")
_TRIES = 3  # sandboxes, for one command
_RUN_AGAIN = b"[the sandbox was lost during this command, so it was run again from its start, in a new one]\n"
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


def _sandbox_of(episode: OwnedEpisode) -> Sandbox:
    """A service that gives no sandbox halts the run. As a tool's failure it would be held against the agent."""
    try:
        return episode.live_sandbox()
    except RuntimeUnavailable as error:
        if runtime_class(episode.recipe.runtime).is_hosted:
            raise SandboxLost(str(error)) from None
        raise


def _despite_loss(episode: OwnedEpisode, work: Callable[[Sandbox], T]) -> tuple[T, bool]:
    """The result, and whether a hosted sandbox was lost first. Nothing that was done in that one has come home."""
    losses = 0
    while True:
        sandbox = _sandbox_of(episode)
        try:
            return work(sandbox), losses > 0
        except SandboxLost as error:
            losses += 1
            if losses == _TRIES or episode.needs_its_processes:
                raise
            warn(f"{str(error).rpartition('. ')[0]}. Episode {episode.id} repeats that step in a new sandbox.")


class EpisodeRuntime:
    """The episode's present sandbox, whichever that is. Each command ends with its files ready for a checkpoint."""

    def __init__(self, episode: OwnedEpisode) -> None:
        self.episode = episode
        recipe = episode.recipe
        self.sealed = not recipe.network and not any(mount.writable for mount in recipe.mounts)

    def run(self, command: str, *, give_up: Callable[[], bool]) -> Finished:
        return self._saved(lambda sandbox: sandbox.run(command, give_up=give_up))

    def start(self, command: str, *, seconds: float) -> Finished:
        return self._saved(lambda sandbox: sandbox.start(command, seconds=seconds))

    def _saved(self, command: Callable[[Sandbox], Finished]) -> Finished:
        def work(sandbox: Sandbox) -> Finished:
            finished = command(sandbox)
            sandbox.flush()
            return finished

        if self.sealed:
            finished, was_lost = _despite_loss(self.episode, work)
            if was_lost:
                finished.output = _RUN_AGAIN + finished.output
            return finished
        sandbox = _sandbox_of(self.episode)
        try:
            return work(sandbox)
        except SandboxLost as error:
            if self.episode.needs_its_processes:
                raise
            raise SandboxGone(str(error)) from None  # it may have acted outside, so the model is told and decides

    def close(self) -> None:
        self.episode.stop()


class SandboxFiles:
    """The files of an episode's sandbox, for one call. Each look is a command, so a tree is listed in one."""

    def __init__(self, episode: OwnedEpisode) -> None:
        self.root = episode.recipe.workdir
        self._episode = episode
        self._listings: dict[str, Listing] = defaultdict(lambda: Listing([], []))

    def _sh(
        self,
        script: str,
        *words: str,
        output: IO[bytes],
        stdin: bytes = b"",
        limit: int = MAX_FILE_BYTES,
        writes: bool = False,
    ) -> tuple[int | None, str]:
        """The exit code and the complaint. The code is None if the output or the time passed its limit."""

        def work(sandbox: Sandbox) -> ExecResult:
            until = time.monotonic() + _SECONDS
            output.seek(0)
            output.truncate()
            result = sandbox.exec(
                ["/bin/sh", "-c", script, "sh", *words],
                stdin=stdin,
                stdout=output.write,
                give_up=lambda: output.tell() > limit or time.monotonic() > until,
            )
            if writes:
                sandbox.flush()
            return result

        result, _ = _despite_loss(self._episode, work)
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
        words = (file, folder, f"{signature:06}")
        code, complaint = self._sh(_WRITE, *words, output=io.BytesIO(), stdin=data, writes=True)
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
