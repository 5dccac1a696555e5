"""The one object through which a test harness, such as `waypost crashtest`, reaches into a program's runs."""

from __future__ import annotations

import os
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from waypost._base import faults

T = TypeVar("T")


class Harness:
    """This one changes nothing."""

    def store_location(self, given: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
        return given

    def check_workspace(self, path: Path) -> None:
        """Raises `UsageError` if the run must not work there."""

    def before_outside_effect(self) -> None:
        pass

    def reply(
        self, session: Any, request: dict[str, Any], asking: Generator[T, None, dict[str, Any]]
    ) -> Generator[T, None, dict[str, Any]]:
        """The response to an `Agent`'s request. Running `asking` gets it from the model."""
        return asking


@cache
def harness() -> Harness:
    if not faults.harness:
        return Harness()
    import pkgutil

    kind: type[Harness] = pkgutil.resolve_name(faults.harness)
    return kind()
