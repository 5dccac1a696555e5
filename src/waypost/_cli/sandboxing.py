"""What `--baseline` and `--sandbox` mean for `waypost run` and `waypost resume`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from waypost._base.errors import UsageError
from waypost._journal.extensions import EPISODE
from waypost._runs.access import setup_of
from waypost._runs.api.views import RunView

if TYPE_CHECKING:
    from waypost._agent.agent import Agent


def is_sandboxed(given: dict[str, Any], earlier: RunView | None) -> bool:
    if given.get("baseline") is not None or given.get("sandbox"):
        return True
    return earlier is not None and EPISODE.of(setup_of(earlier)) is not None


def agent_for(given: dict[str, Any], earlier: RunView | None) -> Callable[..., Agent]:
    """The kind of agent that the options ask for. An episode stays one, with the sandbox that it last had."""
    from waypost._agent.agent import Agent

    was = (EPISODE.of(setup_of(earlier)) or {}).get("recipe") if earlier else None
    own_folder = bool(given.get("sandbox") or was)
    if given.get("baseline") is not None and given.get("sandbox"):
        raise UsageError("--baseline makes a workspace of its own, and --sandbox works in yours. Choose one.")
    stray = [name for name in ("network", "mount", "runtime") if given[name] not in (None, [])]
    if stray and not own_folder:
        raise UsageError(
            f"--{stray[0]} goes with --sandbox; a baseline sets it in its file. Add --sandbox, or drop it."
        )
    if not is_sandboxed(given, earlier):
        return Agent
    from waypost._episodes.agent import EpisodeAgent
    from waypost._episodes.recipe import Sandboxed

    if given.get("baseline") is not None or not own_folder:
        return partial(EpisodeAgent, baseline=given.get("baseline"))
    was = was or {}
    sandboxed = Sandboxed(
        network=was.get("network", False) if given["network"] is None else given["network"],
        mounts=given["mount"] or [f"{mount['source']}:{mount['target']}" for mount in was.get("mounts", [])],
        runtime=given["runtime"] or was.get("runtime", "bubblewrap"),
    )
    return partial(EpisodeAgent, baseline=sandboxed)
