"""Where a feature keeps what only it needs while a run is open. None of it is stored."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


class Memos:
    """`memos[SomeClass]` is the one instance of that class here, made with no arguments at its first use."""

    def __init__(self) -> None:
        self._kept: dict[type[Any], Any] = {}

    def __getitem__(self, kind: type[T]) -> T:
        if kind not in self._kept:
            self._kept[kind] = kind()
        memo: T = self._kept[kind]
        return memo

    def __setitem__(self, kind: type[T], memo: T) -> None:
        self._kept[kind] = memo
