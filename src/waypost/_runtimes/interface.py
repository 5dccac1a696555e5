"""What the shell tool needs from a place that runs commands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

MAX_OUTPUT = 64 << 20


class Finished(Struct):
    code: int | None  # None: it was stopped, or is still running in the background
    output: bytes  # standard output and error together
    left_running: bool = False  # it ended, but processes that it started have not


class CommandRunner(Protocol):
    @property
    def sealed(self) -> bool:
        """True if a command can change nothing that lasts but the checkpointed files."""

    def run(self, command: str, *, give_up: Callable[[], bool]) -> Finished:
        """Run a shell command in the workspace. Once `give_up()` is true, end it and all that it started."""

    def start(self, command: str, *, seconds: float) -> Finished:
        """Leave a command running until `close`, and return what it says in its first `seconds`."""

    def close(self) -> None:
        """End every process, and return once they are gone."""


def last_words(output: bytes) -> str:
    """The end of a program's complaint, for a one-line error."""
    lines = output.decode(errors="replace").strip().splitlines()[-3:]
    words = " ".join(lines).split()
    return " ".join(words)[-400:].rstrip(".")


class Output:
    """A command's output, up to `MAX_OUTPUT`: beyond that, its start and its end."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        if len(self._head) < MAX_OUTPUT // 2:
            self._head += data
            return
        self._tail += data
        excess = len(self._tail) - MAX_OUTPUT // 2
        if excess > 0:
            del self._tail[:excess]
            self._dropped += excess

    def value(self) -> bytes:
        gap = b"\n[%d bytes dropped]\n" % self._dropped if self._dropped else b""
        return bytes(self._head) + gap + bytes(self._tail)
