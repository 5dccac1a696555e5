"""Where a command agent first started. After a kill it starts afresh from there, and is served its recorded replies."""

from __future__ import annotations

import os
from collections.abc import Mapping

from waypost._base.errors import UsageError
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.recipe import Recipe
from waypost._evals.suite import AgentSpec
from waypost._runs.folder.restore import put_back
from waypost._runs.session.session import Session
from waypost._runtimes.registry import runtime_class
from waypost._storage.catalog import Point
from waypost._workspace import trees

_LABEL = "agent-started"
_PROVIDERS = ("ANTHROPIC_", "OPENAI_")
_SETTINGS = ("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_API_BASE")


def names_a_provider(environment: Mapping[str, str]) -> bool:
    return any(
        value and name.startswith(_PROVIDERS) and name.endswith(_SETTINGS) for name, value in environment.items()
    )


def needs_gateway(agent: AgentSpec, recipe: Recipe, secrets: Mapping[str, str]) -> bool:
    """With no key and no base URL there is no model to be had, and a command is spared the gateway's start."""
    return agent.is_foreign or (bool(agent.command) and names_a_provider({**os.environ, **secrets, **recipe.env}))


def check_gateway_possible(agent: AgentSpec, recipe: Recipe, secrets: Mapping[str, str]) -> None:
    if runtime_class(recipe.runtime).is_hosted and needs_gateway(agent, recipe, secrets):
        raise UsageError(
            f"A sandbox of {recipe.runtime} cannot reach the gateway, by which a command gets its model. Use --model, "
            "--function or a local runtime; or, for a command that needs no model, unset the providers' variables."
        )


def mark_first_start(episode: OwnedEpisode) -> None:
    episode.run.checkpoint(_LABEL)


def first_start(session: Session) -> Point | None:
    """In this run itself: a branch's agent starts anew."""
    marked = session.storage.catalog.marked(session.run, f"label:{_LABEL}")
    point = session.journal.latest_in(session.journal.lineage(session.head), marked)
    return point if point and point.run == session.run.number else None


def put_files_back(session: Session, start: Point) -> None:
    """The episode must be stopped. Its files as they are now stay in a checkpoint."""
    progress = session.journal.record(start).progress
    assert session.workspace and progress and progress.tree
    found = session.workspace.snapshot()
    if trees.changed_names(session.batch, found, progress.tree):
        put_back(session, found, progress.tree, "put back for a replay")
