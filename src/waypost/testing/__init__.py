"""For testing agents: a model that follows a script, and a crash test, which is also the pytest fixture `crashtest`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from waypost.testing._report import CrashReport, Trial
from waypost.testing._scripted import Prompt, Reply, ScriptedModel

if TYPE_CHECKING:
    from waypost.testing._sweep import sweep

__all__ = ["CrashReport", "Prompt", "Reply", "ScriptedModel", "Trial", "sweep"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """A program under test imports this package at every start, and has no use for the sweep."""
        if name != "sweep":
            raise AttributeError(f"module 'waypost.testing' has no attribute {name!r}")
        from waypost.testing._sweep import sweep

        return sweep
