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
    LeaseLost,
    MergeConflict,
    ModelRefused,
    OpenCall,
    OutsideFailed,
    RunBusy,
    RunMoved,
    RunNotFound,
    RunPaused,
    RuntimeUnavailable,
    RunWaiting,
    SandboxGone,
    SandboxLost,
    StoreDamaged,
    StoreFailed,
    StoreUnreachable,
    ToolFailed,
    UnsavedChanges,
    UnusableReplies,
    UsageError,
    WaitTimedOut,
    WaypostError,
)
from waypost._runs.api.store import Store
from waypost._runs.options import Assumption, Budget, Policy

if TYPE_CHECKING:
    from waypost._agent.agent import Agent
    from waypost._agent.events import Event
    from waypost._base.media import Media
    from waypost._context.recall import RecallHit
    from waypost._effects.retry import Retry
    from waypost._effects.tools import Call, Tool, tool
    from waypost._episodes.agent import EpisodeAgent
    from waypost._episodes.baseline import Baseline
    from waypost._episodes.collections import Baselines, EpisodeInfo, Episodes
    from waypost._episodes.contract import Contract
    from waypost._episodes.episode import Episode
    from waypost._episodes.proof import BaselineFinding
    from waypost._episodes.recipe import Sandboxed
    from waypost._episodes.verifier import EpisodeArtifact, EpisodeVerdict
    from waypost._evals.agents import Attempt
    from waypost._evals.environment import Environment, Rollout
    from waypost._evals.evaluation import EvaluationProgress, evaluate
    from waypost._evals.report import report
    from waypost._fleet.fleet import Fleet
    from waypost._runs.api.aio import AsyncRun, AsyncStore, OpeningRun
    from waypost._runs.api.log import Checkpoint, RunInfo
    from waypost._runs.api.run import Run
    from waypost._runs.api.views import RunView
    from waypost._runs.api.working import WorkingState
    from waypost._runs.branches.others import OthersWork
    from waypost._runs.branches.preview import RewindPreview
    from waypost._runs.history.bisect import Bisection
    from waypost._runs.history.edits import FolderEdit
    from waypost._runs.history.git_export import GitExport
    from waypost._runs.history.search import SearchHit
    from waypost._runs.history.turns import Turn
    from waypost._runs.waits.undo import UndoReport
    from waypost._runtimes.hosted.protocol import Runtime, SandboxRequest, SnapshotRuntime
    from waypost._runtimes.probes import RuntimeProbe
    from waypost._runtimes.sandbox import ExecResult
    from waypost._storage.copying import Copied
    from waypost._upkeep.collect import Collected
    from waypost._upkeep.compare import Diff, FileChange, MessageChange, StateChange
    from waypost._upkeep.sizes import RunSize
    from waypost._upkeep.verify import Damage, StoreVerdict
    from waypost._workspace.git import RefMove

__all__ = [
    "Agent",
    "Assumption",
    "AsyncRun",
    "AsyncStore",
    "Attempt",
    "Baseline",
    "BaselineFinding",
    "Baselines",
    "Bisection",
    "Budget",
    "Call",
    "Checkpoint",
    "Collected",
    "Contract",
    "Copied",
    "Damage",
    "Diff",
    "Environment",
    "Episode",
    "EpisodeAgent",
    "EpisodeArtifact",
    "EpisodeInfo",
    "EpisodeVerdict",
    "Episodes",
    "EvaluationProgress",
    "Event",
    "ExecResult",
    "FileChange",
    "Fleet",
    "FolderEdit",
    "GitExport",
    "LeaseLost",
    "Media",
    "MergeConflict",
    "MessageChange",
    "ModelRefused",
    "OpenCall",
    "OpeningRun",
    "OthersWork",
    "OutsideFailed",
    "Policy",
    "RecallHit",
    "RefMove",
    "Retry",
    "RewindPreview",
    "Rollout",
    "Run",
    "RunBusy",
    "RunInfo",
    "RunMoved",
    "RunNotFound",
    "RunPaused",
    "RunSize",
    "RunView",
    "RunWaiting",
    "Runtime",
    "RuntimeProbe",
    "RuntimeUnavailable",
    "SandboxGone",
    "SandboxLost",
    "SandboxRequest",
    "Sandboxed",
    "SearchHit",
    "SnapshotRuntime",
    "StateChange",
    "Store",
    "StoreDamaged",
    "StoreFailed",
    "StoreUnreachable",
    "StoreVerdict",
    "Tool",
    "ToolFailed",
    "Turn",
    "UndoReport",
    "UnsavedChanges",
    "UnusableReplies",
    "UsageError",
    "WaitTimedOut",
    "WaypostError",
    "WorkingState",
    "evaluate",
    "report",
    "tool",
]

# Loaded at first use, so that opening a store stays quick.
_LAZY = {
    "_agent.agent": ["Agent"],
    "_agent.events": ["Event"],
    "_context.recall": ["RecallHit"],
    "_base.media": ["Media"],
    "_effects.retry": ["Retry"],
    "_effects.tools": ["Call", "Tool", "tool"],
    "_episodes.agent": ["EpisodeAgent"],
    "_episodes.baseline": ["Baseline"],
    "_episodes.collections": ["Baselines", "EpisodeInfo", "Episodes"],
    "_episodes.contract": ["Contract"],
    "_episodes.episode": ["Episode"],
    "_episodes.proof": ["BaselineFinding"],
    "_episodes.recipe": ["Sandboxed"],
    "_episodes.verifier": ["EpisodeArtifact", "EpisodeVerdict"],
    "_evals.agents": ["Attempt"],
    "_evals.evaluation": ["EvaluationProgress", "evaluate"],
    "_evals.environment": ["Environment", "Rollout"],
    "_evals.report": ["report"],
    "_fleet.fleet": ["Fleet"],
    "_runs.api.aio": ["AsyncRun", "AsyncStore", "OpeningRun"],
    "_runs.api.log": ["Checkpoint", "RunInfo"],
    "_runs.api.run": ["Run"],
    "_runs.api.views": ["RunView"],
    "_runs.api.working": ["WorkingState"],
    "_runs.branches.others": ["OthersWork"],
    "_runs.branches.preview": ["RewindPreview"],
    "_runs.history.edits": ["FolderEdit"],
    "_runs.history.search": ["SearchHit"],
    "_runs.history.turns": ["Turn"],
    "_runs.history.bisect": ["Bisection"],
    "_runs.history.git_export": ["GitExport"],
    "_runs.waits.undo": ["UndoReport"],
    "_runtimes.hosted.protocol": ["Runtime", "SandboxRequest", "SnapshotRuntime"],
    "_runtimes.probes": ["RuntimeProbe"],
    "_runtimes.sandbox": ["ExecResult"],
    "_storage.copying": ["Copied"],
    "_upkeep.collect": ["Collected"],
    "_upkeep.compare": ["Diff", "FileChange", "MessageChange", "StateChange"],
    "_upkeep.sizes": ["RunSize"],
    "_upkeep.verify": ["Damage", "StoreVerdict"],
    "_workspace.git": ["RefMove"],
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
