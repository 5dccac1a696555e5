"""The built-in tools, inside the sandbox: no link or race there can lead one to a file of the host."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Callable
from fnmatch import fnmatch
from itertools import islice

from waypost._agent.file_tools import MAX_FILE_BYTES, edited, read_output, some_lines
from waypost._agent.shell import shell_tool
from waypost._base.errors import ToolFailed
from waypost._base.text import clip
from waypost._effects.tools import AnyTool, Tool
from waypost._episodes.owned import OwnedEpisode
from waypost._runtimes.interface import Finished

_SECONDS = 120
_MOST_MATCHES = 200
_ABSENT = 44
_READ = f'[ -e "$1" ] || exit {_ABSENT}; [ -f "$1" ] || {{ echo "it is not a regular file" >&2; exit 1; }}; cat "$1"'
_WRITE = '[ -f "$1" ] || [ ! -e "$1" ] || { echo "it is not a regular file" >&2; exit 1; }; mkdir -p "$2" && cat >"$1"'


class EpisodeRuntime:
    """The episode's present sandbox, whichever that is. Each command ends with the writable layer saved."""

    def __init__(self, episode: OwnedEpisode) -> None:
        self.episode, recipe = episode, episode.recipe
        self.sealed = not recipe.network and not any(mount.writable for mount in recipe.mounts)

    def run(self, command: str, *, give_up: Callable[[], bool]) -> Finished:
        finished = (sandbox := self.episode.live_sandbox()).run(command, give_up=give_up)
        sandbox.flush()
        return finished

    def start(self, command: str, *, seconds: float) -> Finished:
        finished = (sandbox := self.episode.live_sandbox()).start(command, seconds=seconds)
        sandbox.flush()
        return finished

    def close(self) -> None:
        self.episode.stop()


class _Files:
    def __init__(self, episode: OwnedEpisode) -> None:
        self._episode, self._secrets = episode, episode.session.secrets

    def _path(self, path: str) -> str:
        if "\0" in path:
            raise ToolFailed("A path cannot hold a NUL.")
        return posixpath.join(self._episode.recipe.workdir, path)

    def _sh(self, script: str, *words: str, stdin: bytes = b"") -> tuple[int | None, bytes, str]:
        """The code is None if the output or the time passed its limit."""
        output, until = bytearray(), time.monotonic() + _SECONDS
        result = self._episode.live_sandbox().exec(
            ["/bin/sh", "-c", script, "sh", *words],
            stdin=stdin,
            stdout=output.extend,
            give_up=lambda: len(output) > MAX_FILE_BYTES or time.monotonic() > until,
        )
        code = None if len(output) > MAX_FILE_BYTES else result.code
        return code, bytes(output), clip(result.stderr.decode(errors="replace"), 300)

    def _read(self, path: str, *, absent: bytes | None = None) -> bytes:
        code, data, complaint = self._sh(_READ, self._path(path))
        if code == _ABSENT and absent is not None:
            return absent
        if code is None:
            raise ToolFailed(f"{path} is over {MAX_FILE_BYTES >> 20} MB, or too slow to read. Use the shell for it.")
        if code:
            raise ToolFailed(f"Cannot read {path}: {'it does not exist' if code == _ABSENT else complaint}.")
        return data

    def _write(self, path: str, text: str, original: str) -> None:
        data, file = self._secrets.reveal(text, original).encode(errors="surrogateescape"), self._path(path)
        code, _, complaint = self._sh(_WRITE, file, posixpath.dirname(file), stdin=data)
        self._episode.live_sandbox().flush()
        if code != 0:
            raise ToolFailed(f"Cannot write {path}: {complaint or 'it took too long'}.")

    def read_file(self, path: str, start_line: int = 1, lines: int | None = None) -> str | bytes:
        """Read a file, or some of its lines. A relative path starts at the workspace."""
        return some_lines(self._secrets.hide(self._read(path)), start_line, lines)

    def write_file(self, path: str, content: str) -> str:
        """Create or replace a file, and any folders that it needs."""
        original = self._read(path, absent=b"") if "[secret:" in content else b""
        self._write(path, content, original.decode(errors="surrogateescape"))
        return f"Wrote {path}."

    def edit_file(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the text `old`, which must occur exactly once unless replace_all is set, with `new`."""
        original = self._read(path).decode(errors="surrogateescape")
        self._write(path, edited(self._secrets.hide(original), old, new, path, replace_all=replace_all), original)
        return f"Edited {path}."

    def search_files(self, text: str = "", path: str = ".", glob: str = "*") -> str:
        """Find lines that hold `text` (plain text, any case) in files that match `glob`. With no text, list files."""
        if "\0" in text or "\n" in text:
            raise ToolFailed("The text to find is one line, without NUL.")
        how = '-exec grep -HniIF -e "$2" {} +' if text else "-print"
        script = f'[ -e "$1" ] || exit {_ABSENT}; find -H "$1" -name .git -prune -o -type f {how}'
        code, output, complaint = self._sh(script, posixpath.normpath(self._path(path)), text)
        if code in (_ABSENT, 127):
            raise ToolFailed(f"{path} does not exist." if code == _ABSENT else f"Cannot search: {complaint}.")
        lines = self._secrets.hide(output).decode(errors="replace").split("\n")
        rows = (line.removeprefix(self._episode.recipe.workdir + "/") for line in lines if line)

        def name(row: str) -> str:
            return row.partition(":")[0] if text else row

        def is_wanted(row: str) -> bool:
            return fnmatch(name(row), glob) or fnmatch(posixpath.basename(name(row)), glob.removeprefix("**/"))

        found = [row[:500] for row in islice(sorted(filter(is_wanted, rows), key=name), _MOST_MATCHES + 1)]
        more = ["(there are more; narrow the search)"] * (len(found) > _MOST_MATCHES or code is None)
        return "\n".join(found[:_MOST_MATCHES] + more) or "No matches."


def file_tools(episode: OwnedEpisode) -> list[AnyTool]:
    files = _Files(episode)
    writers: list[Callable[..., str]] = [files.write_file, files.edit_file]
    if any(mount.writable for mount in episode.recipe.mounts):  # a write there is one that no rollback undoes
        made = [Tool(writer, effect="external", on_doubt="tell") for writer in writers]
        for tool in made:
            tool._unheld = True
    else:
        made = [Tool(writer, effect="workspace") for writer in writers]
    return [Tool(files.read_file, effect="read"), *made, Tool(files.search_files, effect="read")]


def sandbox_tools(episode: OwnedEpisode) -> list[AnyTool]:
    return [*file_tools(episode), shell_tool(EpisodeRuntime(episode), approve=False), read_output]
