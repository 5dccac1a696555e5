"""Telling in one pass that a large value is as it was."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

Path = tuple[Any, ...]


class _Printer(pickle.Pickler):
    """Pickle is only the quickest walk that tells every type apart. Its output is never stored or loaded."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        super().__init__(_Sink(self.pieces), protocol=5)
        self.fast = True  # or the output would depend on which objects are shared

    def reducer_override(self, value: Any) -> Any:
        raise TypeError("only built-in values have a fingerprint")  # and no method of the user's gets called


class _Sink:
    def __init__(self, pieces: list[bytes]) -> None:
        self.write = pieces.append


def _fingerprint(value: Any) -> list[bytes] | None:
    printer = _Printer()
    try:
        printer.dump(value)
    except Exception:  # a foreign object, a circle, or another thread's change: the full comparison names it
        return None
    return printer.pieces


class Fingerprints:
    """Those of the large parts of one dict, by their paths. Whoever changes that dict must call `forget`."""

    def __init__(self) -> None:
        self.known: dict[Path, list[bytes]] = {}

    def remember(self, path: Path, part: Any) -> None:
        if pieces := _fingerprint(part):
            self.known[path] = pieces

    def matches(self, path: Path, value: Any) -> bool:
        """False if the value differs from the part at `path`, or if that part has no fingerprint."""
        return path in self.known and self.known[path] == _fingerprint(value)

    def forget(self, edits: Iterable[tuple[int, list[Any], Any]]) -> None:
        """Drop the fingerprints of all that holds an edited path, or lies inside one."""
        for _, path, _ in edits:
            for known in list(self.known):
                if known[: len(path)] == tuple(path[: len(known)]):
                    del self.known[known]
