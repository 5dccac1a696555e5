"""For tests: a model that follows a script, a crash test (also the pytest fixture `crashtest`), and a runtime's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from waypost.testing._report import CrashReport, Trial
from waypost.testing._scripted import Prompt, Reply, ScriptedModel

if TYPE_CHECKING:
    from waypost.testing._conformance import RuntimeConformance
    from waypost.testing._sweep import sweep

__all__ = ["CrashReport", "Prompt", "Reply", "RuntimeConformance", "ScriptedModel", "Trial", "sweep"]


def _load_conformance() -> type:
    try:
        import pytest
    except ImportError:  # `from waypost.testing import *` must work without it
        return type("RuntimeConformance", (), {"__doc__": "Install pytest to get these tests."})
    pytest.register_assert_rewrite("waypost.testing._conformance")
    from waypost.testing._conformance import RuntimeConformance

    return RuntimeConformance


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """A program under test imports this package at every start, and has no use for these."""
        if name == "RuntimeConformance":
            return _load_conformance()
        if name != "sweep":
            raise AttributeError(f"module 'waypost.testing' has no attribute {name!r}")
        from waypost.testing._sweep import sweep

        return sweep
