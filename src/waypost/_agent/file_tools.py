"""The built-in tools that read, write and search files."""

from __future__ import annotations

import posixpath
import zlib
from collections.abc import Callable

from waypost._agent.file_access import SIGNATURES, Files
from waypost._agent.file_search import Search
from waypost._agent.host_files import HostFiles
from waypost._agent.seen_files import SeenFile
from waypost._base.errors import ToolFailed, UsageError
from waypost._base.media import MAX_MEDIA_BYTES, PDF, Media, media_type_of
from waypost._effects.tools import AnyTool, Call, Tool, tool
from waypost._runs.access import session_of
from waypost._runs.api.views import read_output as stored_output
from waypost._runs.handover.window import result_limit
from waypost._runs.session.content import stored_media

_PAGE_CHARACTERS = 20_000
_MOST_ANTHROPIC_IMAGE_BYTES = (5 << 20) * 3 // 4  # its limit is 5 MB of base64


class FileTools:
    """The tools' functions. `files_for` gives the place where a call's files are."""

    def __init__(self, files_for: Callable[[Call], Files]) -> None:
        self._files_for = files_for

    def tools(self, writer: Callable[[Callable[..., str]], AnyTool]) -> list[AnyTool]:
        """`writer` makes a tool of a function that changes files."""
        return [
            Tool(self.read_file, effect="read"),
            writer(self.write_file),
            writer(self.edit_file),
            Tool(self.search_files, effect="read"),
        ]

    def read_file(self, call: Call, path: str, start_line: int = 1, lines: int | None = None) -> str | bytes | Media:
        """Read a file, or some of its lines; or look at an image or a PDF. A relative path starts at the workspace."""
        files = self._files_for(call)
        data = files.read(path)
        _seen(call, files, path).remember(data)
        if data is None:
            raise _absent(path)
        media_type = media_type_of(data)
        if media_type:
            _check_size(call, path, media_type, len(data))
            return Media(data, media_type, posixpath.basename(path))
        return _some_lines(session_of(call).secrets.hide(data), start_line, lines)

    def write_file(self, call: Call, path: str, content: str) -> str:
        """Create or replace a file, and any folders that it needs."""
        files = self._files_for(call)
        seen = _seen(call, files, path)
        original = None
        if seen.is_known() or "[secret:" in content:
            original = files.read(path)
        data = _with_secrets(call, content, original or b"")
        if data != original:  # else nothing can be lost, and it may be this call's own work from before a kill
            seen.check_unchanged(original, path)
        files.write(path, data, _signature(call))
        seen.remember(data)
        return f"Wrote {path}."

    def edit_file(self, call: Call, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the text `old`, which must occur exactly once unless replace_all is set, with `new`."""
        files = self._files_for(call)
        seen = _seen(call, files, path)
        data = files.read(path)
        if data is None:
            raise _absent(path)
        text = session_of(call).secrets.hide(data.decode(errors="surrogateescape"))
        # A file that snapshots leave out is not put back after a crash, and must not be edited twice.
        has_new = new in text or new.replace("\n", "\r\n") in text
        if not (has_new and files.signature(path) == _signature(call)):
            seen.check_unchanged(data, path)
            data = _with_secrets(call, _edited(text, old, new, path, replace_all=replace_all), data)
            files.write(path, data, _signature(call))
        seen.remember(data)
        return f"Edited {path}."

    def search_files(
        self,
        call: Call,
        text: str = "",
        path: str = ".",
        glob: str = "*",
        regex: bool = False,
        include_ignored: bool = False,
    ) -> str:
        """Find lines that hold `text`, in any case, in files that match `glob`. With no text, list the files.

        Args:
            regex: Take `text` as a regular expression, in ripgrep's syntax.
            include_ignored: Also search what git ignores.
        """
        search = Search(
            self._files_for(call),
            session_of(call).secrets,
            lambda: call.cancelled,
            text=text,
            glob=glob,
            regex=regex,
            include_ignored=include_ignored,
        )
        return search.report(path)


def _absent(path: str) -> ToolFailed:
    return ToolFailed(f"Cannot read {path}: it does not exist.")


def _check_size(call: Call, path: str, media_type: str, size: int) -> None:
    limit = MAX_MEDIA_BYTES
    if media_type != PDF and session_of(call).fold.setup.dialect == "anthropic":
        limit = _MOST_ANTHROPIC_IMAGE_BYTES
    if size > limit:
        way = "Split it, or extract its text" if media_type == PDF else "Make a smaller copy, and read that"
        raise ToolFailed(
            f"{path} is too large for the provider: it has {size:,} bytes of {media_type}, "
            f"and the limit is {limit:,}. {way}."
        )


def _seen(call: Call, files: Files, path: str) -> SeenFile:
    return SeenFile(session_of(call), files.locate(path).removeprefix(files.root + "/"))


def _signature(call: Call) -> int:
    """Names the call that wrote a file. Never 0, which is what a coarse clock gives every file."""
    return zlib.crc32(call.key.encode()) % SIGNATURES or 1


def _with_secrets(call: Call, text: str, original: bytes) -> bytes:
    revealed = session_of(call).secrets.reveal(text, original.decode(errors="surrogateescape"))
    return revealed.encode(errors="surrogateescape")


def _some_lines(data: bytes, start_line: int, lines: int | None) -> str | bytes:
    rows = data.splitlines(keepends=True)
    if not rows:
        return "(the file is empty)"
    start = max(start_line, 1) - 1
    end = None if lines is None else start + lines
    return b"".join(rows[start:end]) or f"(the file has {len(rows)} lines)"


def _edited(text: str, old: str, new: str, shown: str, *, replace_all: bool) -> str:
    """Models write plain newlines, also for a file that has CRLF throughout."""
    if 0 < text.count("\r\n") == text.count("\n") and "\r" not in old + new:
        old = old.replace("\n", "\r\n")
        new = new.replace("\n", "\r\n")
    count = text.count(old) if old else 0
    if count == 0 or (count > 1 and not replace_all):
        raise ToolFailed(f"`old` occurs {count} times in {shown}. Quote the text exactly, with enough around it.")
    return text.replace(old, new)


@tool(effect="read")
def read_output(call: Call, ref: str, start: int = 0) -> str | Media:
    """Read more of a tool result that was shown in part, from character `start`. `ref` is its output:... name."""
    session = session_of(call)
    with session.lock:
        if media := stored_media(session, ref):
            return media
    try:
        text = stored_output(session.batch, ref).decode(errors="backslashreplace")
    except UsageError as error:
        raise ToolFailed(str(error)) from None
    start = max(start, 0)
    end = min(len(text), start + min(_PAGE_CHARACTERS, result_limit(session) - 100))
    return f"[characters {start} to {end} of {len(text)}]\n{text[start:end]}"


def _host_files(call: Call) -> Files:
    if call.workspace is None:
        raise ToolFailed("This run has no workspace.")
    return HostFiles(call.workspace, session_of(call).storage.folder)


def workspace_writer(function: Callable[..., str]) -> AnyTool:
    return Tool(function, effect="workspace")


FILE_TOOLS = tuple(FileTools(_host_files).tools(workspace_writer))
