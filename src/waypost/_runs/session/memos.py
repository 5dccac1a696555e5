"""Where a feature keeps what only it needs while a run is open. None of it is stored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class Memos(dict[type[Any], Any]):
    """`memos[SomeClass]` is the one instance of that class here, made with no arguments at its first use."""

    def __missing__(self, kind: type[T]) -> T:
        memo: T = self.setdefault(kind, kind())
        return memo

    if TYPE_CHECKING:  # a turn looks up many, and dict's own method is far quicker

        def __getitem__(self, kind: type[T]) -> T: ...
