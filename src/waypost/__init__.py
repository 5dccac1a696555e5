"""Durable runs for AI agents: a run is a journal, and a checkpoint commits messages, state, effects and files."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "waypost does not run on Windows: it needs the file locks and signals of Linux or macOS. "
        "Install it inside WSL (`wsl --install`)."
    )

from waypost._base.errors import (
    ModelRefused,
    OpenCall,
    RunBusy,
    RunNotFound,
    RunPaused,
    RunWaiting,
    StoreDamaged,
    ToolFailed,
    UsageError,
    WaypostError,
)
from waypost._runs.api.store import Store
from waypost._runs.options import Assumption, Budget, Policy

if TYPE_CHECKING:
    from waypost._agent.agent import Agent
    from waypost._agent.events import Event
    from waypost._dialects.media import Media
    from waypost._effects.tools import Call, Tool, tool
    from waypost._episodes.agent import EpisodeAgent
    from waypost._episodes.baseline import Baseline
    from waypost._episodes.collections import Baselines, EpisodeInfo, Episodes, RuntimeProbe
    from waypost._episodes.contract import Contract
    from waypost._episodes.episode import Episode, ExecResult
    from waypost._episodes.proof import BaselineFinding
    from waypost._episodes.recipe import Sandboxed
    from waypost._episodes.services import OutsideFailed
    from waypost._episodes.verifier import EpisodeArtifact, EpisodeVerdict
    from waypost._evals.agents import Attempt
    from waypost._evals.evaluation import EvaluationProgress, evaluate
    from waypost._fleet.fleet import Fleet
    from waypost._runs.api.aio import AsyncRun, AsyncStore
    from waypost._runs.api.log import Checkpoint
    from waypost._runs.api.run import Run
    from waypost._runs.api.views import RunView
    from waypost._runtimes.spec import SandboxGone

__all__ = [
    "Agent",
    "Assumption",
    "AsyncRun",
    "AsyncStore",
    "Attempt",
    "Baseline",
    "BaselineFinding",
    "Baselines",
    "Budget",
    "Call",
    "Checkpoint",
    "Contract",
    "Episode",
    "EpisodeAgent",
    "EpisodeArtifact",
    "EpisodeInfo",
    "EpisodeVerdict",
    "Episodes",
    "EvaluationProgress",
    "Event",
    "ExecResult",
    "Fleet",
    "Media",
    "ModelRefused",
    "OpenCall",
    "OutsideFailed",
    "Policy",
    "Run",
    "RunBusy",
    "RunNotFound",
    "RunPaused",
    "RunView",
    "RunWaiting",
    "RuntimeProbe",
    "SandboxGone",
    "Sandboxed",
    "Store",
    "StoreDamaged",
    "Tool",
    "ToolFailed",
    "UsageError",
    "WaypostError",
    "evaluate",
    "tool",
]

# Loaded at first use, so that opening a store stays quick.
_LAZY = {
    "_agent.agent": ["Agent"],
    "_agent.events": ["Event"],
    "_dialects.media": ["Media"],
    "_effects.tools": ["Call", "Tool", "tool"],
    "_runs.api.aio": ["AsyncRun", "AsyncStore"],
    "_runs.api.run": ["Run"],
    "_runs.api.log": ["Checkpoint"],
    "_runs.api.views": ["RunView"],
    "_episodes.agent": ["EpisodeAgent"],
    "_evals.agents": ["Attempt"],
    "_evals.evaluation": ["EvaluationProgress", "evaluate"],
    "_episodes.baseline": ["Baseline"],
    "_episodes.proof": ["BaselineFinding"],
    "_episodes.services": ["OutsideFailed"],
    "_episodes.verifier": ["EpisodeArtifact", "EpisodeVerdict"],
    "_episodes.contract": ["Contract"],
    "_episodes.episode": ["Episode", "ExecResult"],
    "_runtimes.spec": ["SandboxGone"],
    "_episodes.collections": ["Baselines", "EpisodeInfo", "Episodes", "RuntimeProbe"],
    "_episodes.recipe": ["Sandboxed"],
    "_fleet.fleet": ["Fleet"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        import importlib

        for module, names in _LAZY.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"waypost.{module}"), name))
        raise AttributeError(f"module 'waypost' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
