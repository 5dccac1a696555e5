"""Modules that load at their first use, so that opening a store stays quick."""

from __future__ import annotations

import importlib
from typing import Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def lazy_module(name: str) -> Any:
    """Unlike an import inside a function, this lets `typing.get_type_hints` find the module's types.

    `importlib.util.LazyLoader` would too, but threads cannot share it before Python 3.12.3.
    """
    return _LazyModule(name)
