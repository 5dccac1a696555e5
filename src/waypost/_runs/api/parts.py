"""What the groups of `Store`'s methods have in common."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from waypost._base.lazy import lazy_module
from waypost._storage import Storage

if TYPE_CHECKING:
    from waypost._journal import reader
else:
    reader = lazy_module("waypost._journal.reader")


class StorePart:
    _storage: Storage
    _secrets: dict[str, str]

    @cached_property
    def _journal(self) -> reader.Journal:
        """Made at its first use, since the code that reads records is slow to import."""
        return reader.Journal(self._storage.catalog)
