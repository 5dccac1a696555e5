"""From what a user names, a suite's file or Harbor tasks, to a `Suite`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from waypost._base.errors import UsageError
from waypost._evals import harbor_tasks
from waypost._evals.suite import AgentChoice, Suite, load_suite, suite_of
from waypost._runtimes.registry import check_runtime


def load(
    source: str | os.PathLike[str],
    *,
    agent: AgentChoice | None = None,
    overrides: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
    runtime: str | None = None,
    skip_unsupported: bool = False,
) -> Suite:
    path = Path(os.path.abspath(source))
    if not harbor_tasks.is_harbor(path):
        if runtime:
            check_runtime(runtime)
        return replace(load_suite(source, agent=agent, overrides=overrides), runtime=runtime or None)
    if not agent:
        raise UsageError("Harbor tasks name no agent. Give --agent oracle, or --model, --function or --command.")
    root = path if path.is_dir() else path.parent
    tasks, images = harbor_tasks.read_tasks(root, only, runtime or "oci", skip_unsupported=skip_unsupported)
    return replace(suite_of(root, tasks, agent, overrides or {}), images=images)
