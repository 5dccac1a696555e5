"""Which class makes the sandboxes of each runtime. Other packages add theirs as entry points."""

from __future__ import annotations

import pkgutil
from collections.abc import Hashable
from typing import cast

from waypost._base.errors import RuntimeUnavailable, UsageError, describe
from waypost._runtimes.sandbox import Sandbox

ENTRY_POINT_GROUP = "waypost.runtimes"

# By their import paths, so that only a runtime in use is loaded. Records and baselines store these names.
_BUILT_IN = {
    "bubblewrap": "waypost._runtimes.bubblewrap:Bubblewrap",
    "oci": "waypost._runtimes.container:AnyContainer",
    "podman": "waypost._runtimes.container:Podman",
    "docker": "waypost._runtimes.container:Docker",
    "gvisor": "waypost._runtimes.container:GVisor",
    "microvm": "waypost._runtimes.microvm:MicroVM",
    "runloop": "waypost._runtimes.runloop:Runloop",
}


def _installed() -> dict[str, str]:
    """An entry point cannot replace a built-in runtime: a baseline that names one must get that isolation."""
    from importlib.metadata import entry_points

    added = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return _BUILT_IN | {name: added[name] for name in sorted(added) if name not in _BUILT_IN}


def runtime_names() -> list[str]:
    return list(_installed())


def is_runtime(name: str) -> bool:
    return name in _BUILT_IN or name in _installed()


def check_runtime(name: str) -> None:
    if not is_runtime(name):
        raise UsageError(f"There is no runtime {name!r}. Choose from {', '.join(runtime_names())}.")


def runtime_class(name: str) -> type[Sandbox]:
    check_runtime(name)
    path = _BUILT_IN.get(name) or _installed()[name]
    try:
        found = pkgutil.resolve_name(path)
        if isinstance(found, type) and not issubclass(found, Sandbox):
            from waypost._runtimes.hosted.sandbox import sandbox_class

            found = sandbox_class(cast(Hashable, found))
    except Exception as error:
        raise RuntimeUnavailable(
            f"The runtime {name} could not be loaded from {path}: {describe(error).rstrip('.')}. Reinstall its package."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Sandbox)):
        raise RuntimeUnavailable(
            f"The runtime {name} is {path}, which is not a Sandbox class or a Runtime class. Correct its entry point."
        )
    return found
