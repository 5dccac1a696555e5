"""The search behind `search_files`, the same on the host and in a sandbox."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from itertools import islice

from waypost._agent.file_access import Files
from waypost._agent.git_ignores import Ignores, ignores_above, ignores_inside
from waypost._base.errors import ToolFailed
from waypost._base.secrets import Secrets
from waypost._base.text import clip, name_some

_MOST_MATCHES = 200
_SECONDS = 120
_BATCH_FILES = 500
_LONGEST_REGEX_LINE = 10_000  # a match cannot be interrupted, and its time grows with the line


class _OutOfTime(Exception):
    pass


class Search:
    """One call of `search_files`, whose arguments these are."""

    def __init__(
        self,
        files: Files,
        secrets: Secrets,
        is_cancelled: Callable[[], bool],
        *,
        text: str,
        glob: str,
        regex: bool,
        include_ignored: bool,
    ) -> None:
        if "\0" in text or "\n" in text:
            raise ToolFailed("The text to find is one line, without NUL.")
        self._files = files
        self._secrets = secrets
        self._is_cancelled = is_cancelled
        self._text = text.casefold()
        self._glob = glob
        self._regex = _compile(text) if regex else None
        self._include_ignored = include_ignored
        self._deadline = time.monotonic() + _SECONDS
        self._skipped: list[str] = []
        self._cut_a_line = False

    def report(self, path: str) -> str:
        """The matches under `path`, then what they leave out."""
        rows: list[str] = []
        notes = []
        try:
            for row in self._rows(path):
                if len(rows) == _MOST_MATCHES:
                    notes.append(f"(stopped at {_MOST_MATCHES}; narrow the search)")
                    break
                rows.append(row)
        except _OutOfTime:
            notes.append(f"(stopped after {_SECONDS} s; narrow the search)")
        if self._cut_a_line:
            notes.append(f"(only the first {_LONGEST_REGEX_LINE} characters of longer lines were searched)")
        # Beside matches in the project's own files, the ignored ones are seldom missed.
        if self._skipped and not (rows and self._text):
            notes.append(f"(left out as git-ignored: {name_some(self._skipped)}; set include_ignored to search them)")
        return "\n".join([*(rows or ["No matches."]), *notes])

    def _rows(self, path: str) -> Iterator[str]:
        wanted = filter(self._fits_glob, self._files_at(path))
        if not self._text:
            yield from map(self._name, wanted)
            return
        while batch := list(islice(wanted, _BATCH_FILES)):
            for file, data in self._files.contents(batch):
                self._check_time()
                yield from self._matches_in(file, data)

    def _check_time(self) -> None:
        if self._is_cancelled():
            raise ToolFailed("The search was stopped.")
        if time.monotonic() > self._deadline:
            raise _OutOfTime

    def _name(self, file: str) -> str:
        return file.removeprefix(self._files.root + "/")

    def _fits_glob(self, file: str) -> bool:
        if fnmatch(self._name(file), self._glob):
            return True
        return fnmatch(posixpath.basename(file), self._glob.removeprefix("**/"))

    def _files_at(self, path: str) -> Iterator[str]:
        top = self._files.locate(path)
        if not self._files.is_folder(path):
            yield top
            return
        ignores = Ignores() if self._include_ignored else ignores_above(self._files, top)
        if ignores.everything:  # to name an ignored folder is to ask for it
            self._include_ignored = True
            ignores = Ignores()
        waiting = [(top, ignores)]
        while waiting:
            self._check_time()
            folder, ignores = waiting.pop()
            files, folders = self._files.listing(folder)
            if not self._include_ignored:
                ignores = ignores_inside(self._files, folder, ignores, files + folders)
            yield from self._kept(folder, files, ignores, is_folder=False)
            inner = self._kept(folder, folders, ignores, is_folder=True)
            waiting += [(each, ignores.entering(each)) for each in reversed(inner)]

    def _kept(self, folder: str, names: list[str], ignores: Ignores, *, is_folder: bool) -> list[str]:
        kept = []
        for name in sorted(set(names) - {".git"}):
            path = posixpath.join(folder, name)
            if not ignores.skips(path, is_folder=is_folder):
                kept.append(path)
            elif is_folder:
                self._skipped.append(self._name(path) + "/")
            elif self._fits_glob(path):
                self._skipped.append(self._name(path))
        return kept

    def _matches_in(self, file: str, data: bytes) -> Iterator[str]:
        if b"\0" in data[:8192]:
            return
        content = self._secrets.hide(data.decode(errors="replace"))
        if self._regex is None and self._text not in content.casefold():
            return
        for number, line in enumerate(content.removesuffix("\n").split("\n"), 1):
            if self._is_match(line):
                yield self._files.spell_match(self._name(file), number, line)

    def _is_match(self, line: str) -> bool:
        if self._regex is None:
            return self._text in line.casefold()
        self._check_time()
        if len(line) > _LONGEST_REGEX_LINE:
            self._cut_a_line = True
        return self._regex(line[:_LONGEST_REGEX_LINE].removesuffix("\r"))


def _compile(pattern: str) -> Callable[[str], bool]:
    """Pydantic's engine is that of ripgrep. It never backtracks, whereas one pattern can hang `re` for good."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        validator = SchemaValidator(core_schema.str_schema(pattern=f"(?i){pattern}", regex_engine="rust-regex"))
    except SchemaError as error:
        cause = clip(str(error).splitlines()[-1].rpartition("rror: ")[2], 200).rstrip(".")
        raise ToolFailed(
            f"That is not a usable regular expression: {cause}. Correct it, or leave regex off to find plain text."
        ) from None
    return validator.isinstance_python
