"""What the file tools need from the place that holds the files: the host, or a sandbox."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

MAX_FILE_BYTES = 64 << 20
SIGNATURES = 1_000_000  # the nanoseconds of an mtime that are below its milliseconds


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


class Files(Protocol):
    """`path` is as the model wrote it, and `file` and `folder` are absolute. A failure is a `ToolFailed`."""

    @property
    def root(self) -> str:
        """The workspace."""

    def locate(self, path: str) -> str:
        """The absolute path, if the model may use it."""

    def read(self, path: str) -> bytes | None:
        """The content of a regular file. None if nothing is there."""

    def write(self, path: str, data: bytes, signature: int) -> None:
        """Create or replace a file, and end its mtime in `signature`."""

    def signature(self, path: str) -> int | None:
        """What the file's mtime ends in."""

    def is_folder(self, path: str) -> bool:
        """False for a file. It fails if nothing is there."""

    def listing(self, folder: str) -> Listing:
        """The names in a folder at or under one that `is_folder` has found. Links to folders are left out."""

    def contents(self, files: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Each file with its content, but for those that are absent, unreadable, irregular or too large."""

    def spell_match(self, name: str, number: int, line: str) -> str:
        """One line of a search's result."""
