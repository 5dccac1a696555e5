"""`EpisodeAgent`: the ready-made loop, with its built-in tools inside a sandbox."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from waypost._agent.agent import Agent
from waypost._agent.models import Model
from waypost._base.errors import UsageError
from waypost._effects.tools import AnyTool
from waypost._episodes.baseline import Baseline
from waypost._episodes.contract import Contract
from waypost._episodes.opening import open_episode
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.recipe import Recipe, Sandboxed, sandboxed_recipe
from waypost._episodes.tools import EpisodeRuntime, file_tools
from waypost._runs.api.run import Run
from waypost._runs.options import RunOptions
from waypost._runtimes.interface import CommandRunner


class EpisodeAgent(Agent):
    """An `Agent` whose runs are episodes. `shell` needs no approval, and the runtime dies with this process.

    Args:
        model: As for `Agent`.
        baseline: What a new episode is made from; or `Sandboxed()`, to work in the folder given as `workspace`.
        contract: A new episode's terms.
        options: The other arguments of `Agent`. Your own `tools` still run on the host.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        baseline: str | Baseline | Sandboxed | None = None,
        contract: Contract | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("shell", "allow")
        super().__init__(model, **options)
        self._recipe: Recipe | None = sandboxed_recipe(baseline) if isinstance(baseline, Sandboxed) else None
        self._baseline = None if isinstance(baseline, Sandboxed) else baseline
        self._contract = contract
        self._episodes: dict[Run, OwnedEpisode] = {}

    def as_tool(self, name: str, description: str, **options: Any) -> NoReturn:
        """Refused: a child run has no sandbox."""
        raise UsageError("An EpisodeAgent cannot be a child, since a child has no sandbox. Use an Agent.")

    @contextlib.contextmanager
    def _open(self, id: str, options: RunOptions) -> Iterator[Run]:
        baseline = self._baseline
        contract = self._contract
        with open_episode(self._store, id, options, baseline, contract, recipe=self._recipe, start=False) as episode:
            self._episodes[episode.run] = episode
            try:
                yield episode.run
            finally:
                del self._episodes[episode.run]

    @contextlib.contextmanager
    def _runtime(self, run: Run) -> Iterator[CommandRunner | None]:
        if run.answer is None:
            self._episodes[run].start()
        yield None if self._shell == "off" else EpisodeRuntime(self._episodes[run])

    def _file_tools_for(self, run: Run) -> list[AnyTool]:
        return file_tools(self._episodes[run])

    def _project_folder(self, run: Run) -> Path | None:
        return self._episodes[run].workspace if run.workspace else None
