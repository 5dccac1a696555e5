"""What `waypost crashtest` changes inside the program under test."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, TypeVar

from waypost._base import faults
from waypost._base.errors import UsageError
from waypost._dialects import Json
from waypost._dialects.complaints import complaint_of
from waypost._runs.harness import Harness
from waypost.testing import _auditing, _replay

T = TypeVar("T")


class TrialHarness(Harness):
    def __init__(self) -> None:
        _auditing.start()

    def store_location(self, given: str | os.PathLike[str] | None) -> str:
        """A crash test must never reach a real store, whichever the program names."""
        return os.path.join(faults.trial, "store")

    def check_workspace(self, path: Path) -> None:
        if not path.is_relative_to(faults.trial) and not os.environ.get("WAYPOST_TRIAL_RESETS"):
            raise UsageError(
                f"The program works in {path}, outside the scratch copy, so a crash test would change that folder. "
                "Give it a relative path, or reset the folder with --setup."
            )

    def before_outside_effect(self) -> None:
        faults.reach("outside")  # where a crash test stops to ask

    def reply(self, session: Any, request: Json, asking: Generator[T, None, Json]) -> Generator[T, None, Json]:
        """The clean run's replies are kept, and the trials are given those."""
        if known := _replay.recorded(session, request):
            return known
        try:
            response = yield from asking
        except Exception as error:
            if complaint := complaint_of(error):
                _replay.record_refusal(session, request, str(error), complaint)
            raise
        _replay.record(session, response)
        return response
