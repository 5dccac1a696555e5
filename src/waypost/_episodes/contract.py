"""What an episode is for, and the facts that its run records about it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from typing import Literal

import msgspec
from blake3 import blake3
from msgspec import Struct

from waypost._base.errors import UsageError, WaypostError
from waypost._episodes.baseline import StoredBaseline
from waypost._episodes.recipe import Recipe, plain
from waypost._journal.extensions import EPISODE
from waypost._journal.fold import Fold
from waypost._runs.options import check_positive
from waypost._runs.session.session import Session

_FORMAT = 1
_FOR_EVER = 1e10  # seconds: JSON has no infinity
State = Literal["running", "stopped", "detached", "finished"]


def checked_patterns(given: Sequence[str]) -> tuple[str, ...]:
    """Raises ValueError. To git, neither `./src` nor `/workspace/src` would match the workspace's `src`."""
    from pathspec import GitIgnoreSpec

    GitIgnoreSpec.from_lines(given)
    patterns = tuple(re.sub(r"^(!?)\./(?=.)", r"\1/", pattern) for pattern in given)
    if absolute := [pattern for pattern in patterns if pattern.startswith("/workspace/")]:
        raise ValueError(f"patterns start at the workspace, so leave /workspace out of {absolute[0]!r}")
    return patterns


def _contract_patterns(name: str, patterns: object) -> tuple[str, ...]:
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"The contract's {name} is {patterns!r:.60}. Give a list of patterns.")
    try:
        return checked_patterns(patterns)
    except ValueError as error:
        raise UsageError(f"The contract's {name} has a bad pattern: {error}. Correct it.") from None


class Contract(Struct, frozen=True, kw_only=True):
    """The terms of an episode, fixed at its creation. Patterns are as in `.gitignore`, from the workspace's root.

    Args:
        owner: Who answers for it; by default `user@host`.
        revision: The revision of its input; by default, the hash of the workspace that it starts with.
        may_change: Patterns of the paths that it may change. None allows all, but the verifier gets tests
            and the runner's files as they were unless a pattern names them.
        verify: The command that says whether it is done.
        verify_files: A folder of files that only the verifier sees.
        verify_seconds: The verifier's time limit.
        artifacts: Patterns of the files that leave it.
        retain: What is kept once it has finished.
        retain_seconds: For how long; by default until it is deleted.
    """

    owner: str | None = None
    revision: str | None = None
    may_change: Sequence[str] | None = None
    verify: str | None = None
    verify_files: str | None = None
    verify_seconds: float = 600
    artifacts: Sequence[str] = ()
    retain: Literal["workspace", "artifacts", "nothing"] = "workspace"
    retain_seconds: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.verify_files, str | os.PathLike):
            msgspec.structs.force_setattr(self, "verify_files", os.path.abspath(self.verify_files))
        for name in ("owner", "revision", "verify", "verify_files"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"The contract's {name} is {getattr(self, name)!r:.60}. Give text.")
        if self.may_change is not None:
            msgspec.structs.force_setattr(self, "may_change", _contract_patterns("may_change", self.may_change))
        msgspec.structs.force_setattr(self, "artifacts", _contract_patterns("artifacts", self.artifacts))
        if self.retain not in ("workspace", "artifacts", "nothing"):
            raise UsageError(f"retain is {self.retain!r:.60}. Use 'workspace', 'artifacts' or 'nothing'.")
        for name in ("verify_seconds", "retain_seconds"):
            seconds = getattr(self, name)
            check_positive(name, seconds)
            if seconds is not None:
                msgspec.structs.force_setattr(self, name, float(min(seconds, _FOR_EVER)))


class EpisodeFacts(Struct, frozen=True, kw_only=True):
    """Kept in the run's setup, so that a rewind or a fork takes them along. Add fields with defaults."""

    format: int = _FORMAT
    baseline: str = ""  # NAME@DIGEST
    recipe: Recipe | None = None  # in place of a baseline, for a sandbox over the user's own folder
    contract: Contract
    secrets: list[str] = []
    trace: str = ""  # of the run that the fields below are about: a fork has another
    storage: str = ""
    state: State = "stopped"
    runtime: str = ""  # the latest
    isolation: str = ""
    machine: str = ""  # where a runtime was left running with no owner


def stage_facts(session: Session, facts: EpisodeFacts, baseline: StoredBaseline) -> None:
    """For the next checkpoint, with the versions that every checkpoint records. Without a storage id, it gets one."""
    facts = msgspec.structs.replace(facts, storage=facts.storage or os.urandom(8).hex())
    recipe = baseline.recipe
    setup = session.fold.setup
    policy = [recipe.runtime, recipe.network, recipe.mounts, recipe.limits, recipe.secrets, recipe.user, facts.contract]
    versions = {
        "baseline": str(baseline),
        "runtime": facts.runtime or "none",
        "storage": facts.storage,
        "episode_policy": blake3(json.dumps(plain(policy)).encode()).hexdigest(8),
    }
    session.draft.extend(EPISODE, plain(facts))
    session.draft.change_setup(versions=setup.versions | versions)


def facts_in(fold: Fold, id: str) -> EpisodeFacts:
    stored = EPISODE.of(fold.setup)
    if stored is None:
        raise UsageError(f"Run {id} is not an episode. Choose another id; `waypost episode list` lists them.")
    try:
        facts = msgspec.convert(stored, EpisodeFacts)
    except msgspec.ValidationError:
        facts = None
    if facts is None or facts.format != _FORMAT:
        raise WaypostError(f"Episode {id} is recorded in a form that this waypost cannot read. Upgrade waypost.")
    if facts.trace != fold.trace:
        return msgspec.structs.replace(facts, trace=fold.trace, storage="", state="stopped", machine="")
    return facts
