"""Whether a runtime works here, found out by running a command in it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from waypost._base.errors import RuntimeUnavailable, WaypostError, describe
from waypost._runtimes import sandboxes
from waypost._runtimes.folders import remove
from waypost._runtimes.hosted.sandbox import HostedSandbox
from waypost._runtimes.registry import check_runtime, runtime_class, runtime_names
from waypost._runtimes.sandbox import Sandbox
from waypost._runtimes.spec import Limits, Spec

_TRIALS = {"memory": Limits(memory=256 << 20), "pids": Limits(pids=256), "cpus": Limits(cpus=1)}


class RuntimeProbe(Struct):
    """Whether a runtime works on this machine. If it does not, `detail` says why and `fix` what to do.

    Attributes:
        runtime: Its name.
        works: Whether a sandbox started, and ran a command.
        detail: What isolates its sandboxes, or why it does not work.
        fix: The next step, if there is one.
        limits: Those of `memory`, `pids` and `cpus` that it enforces.
        tried: False for a hosted runtime that was not named, since trying one costs money.
        caveat: What its users should know either way.
    """

    runtime: str
    works: bool
    detail: str
    fix: str = ""
    limits: list[str] = []
    tried: bool = True
    caveat: str = ""


def probe_each(runtimes: Sequence[str]) -> Iterator[RuntimeProbe]:
    """With none named, all."""
    for name in runtimes:
        check_runtime(name)
    if runtimes:
        return (_probe(name, is_named=True) for name in runtime_names() if name in runtimes)
    return (_probe(name, is_named=False) for name in runtime_names() if not _is_alias(name))


def _is_alias(name: str) -> bool:
    try:
        return runtime_class(name).is_alias
    except RuntimeUnavailable:  # its probe will say so
        return False


def _probe(name: str, *, is_named: bool) -> RuntimeProbe:
    with contextlib.suppress(RuntimeUnavailable):  # the trial will say so
        runtime = runtime_class(name)
        if issubclass(runtime, HostedSandbox):
            advice = f"`waypost doctor {name}` rents one sandbox for a moment, to try it."
            untried = RuntimeProbe(name, False, "not tried, since it is a hosted service", advice, tried=False)
            return replace(_trial(name) if is_named else untried, caveat=getattr(runtime.service(), "caveat", ""))
    return _trial(name)


def _trial(name: str) -> RuntimeProbe:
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
            return RuntimeProbe(name, False, cause or fix, remedy)
        return RuntimeProbe(name, False, cause, fix)
    finally:
        sandboxes.forget(spec.cache)
        remove(scratch)


def _try_with_limits(runtime: type[Sandbox], spec: Spec) -> RuntimeProbe:
    if detail := runtime.probe_without_starting():
        return RuntimeProbe(spec.runtime, True, detail)
    found = RuntimeProbe(spec.runtime, True, _try(spec))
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
        if sandbox.is_hosted:  # but not in the way that later ones are run
            sandbox.must(["true"], "run a command")
        return sandbox.isolation
