"""Whether a runtime works here, found out by running a command in it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from waypost._base.errors import WaypostError, describe
from waypost._runtimes import sandboxes
from waypost._runtimes.folders import remove
from waypost._runtimes.registry import check_runtime, runtime_class, runtime_names
from waypost._runtimes.sandbox import Sandbox
from waypost._runtimes.spec import Limits, RuntimeUnavailable, Spec

_TRIALS = {"memory": Limits(memory=256 << 20), "pids": Limits(pids=256), "cpus": Limits(cpus=1)}


class Probe(Struct):
    runtime: str
    works: bool
    detail: str
    fix: str = ""
    limits: list[str] = []  # those that it enforces


def probe_each(runtimes: Sequence[str]) -> Iterator[Probe]:
    """With none named, all."""
    for name in runtimes:
        check_runtime(name)
    if runtimes:
        return (_probe(name) for name in runtime_names() if name in runtimes)
    return (_probe(name) for name in runtime_names() if not _is_alias(name))


def _is_alias(name: str) -> bool:
    try:
        return runtime_class(name).is_alias
    except RuntimeUnavailable:  # its probe will say so
        return False


def _probe(name: str) -> Probe:
    scratch = Path(tempfile.mkdtemp(prefix="waypost-probe-"))
    spec = Spec(home=scratch, cache=scratch / "cache", runtime=name)
    remedy = Sandbox.remedy
    try:
        runtime = runtime_class(name)
        remedy = runtime.remedy
        return _try_with_limits(runtime, spec)
    except (WaypostError, OSError) as error:
        cause, _, fix = describe(error).rpartition(". ")
        if not cause or "waypost doctor" in fix:
            return Probe(name, False, cause or fix, remedy)
        return Probe(name, False, cause, fix)
    finally:
        sandboxes.forget(spec.cache)
        remove(scratch)


def _try_with_limits(runtime: type[Sandbox], spec: Spec) -> Probe:
    if detail := runtime.probe_without_starting():
        return Probe(spec.runtime, True, detail)
    found = Probe(spec.runtime, True, _try(spec))
    for limit in runtime.enforceable:
        try:
            if runtime.limits_need_trial:
                _try(replace(spec, limits=_TRIALS[limit]))
            found.limits.append(limit)
        except WaypostError as error:
            found.fix = found.fix or describe(error)
    return found


def _try(spec: Spec) -> str:
    with sandboxes.start(spec) as sandbox:  # which runs a command
        return sandbox.isolation
