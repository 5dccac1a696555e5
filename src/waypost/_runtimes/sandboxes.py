"""Starting, finding and ending sandboxes, on any runtime. The runtime asked for is used, or there is an error."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from waypost._base.errors import RuntimeUnavailable, WaypostError
from waypost._runtimes import host_base
from waypost._runtimes.folders import once, remove
from waypost._runtimes.registry import runtime_class
from waypost._runtimes.sandbox import HOSTED_RECORD, RECORD, Record, Sandbox
from waypost._runtimes.spec import DEFAULT_RUNTIME, Base, Limits, Mount, Spec
from waypost._runtimes.uplink import INSTALL

_ID = re.compile(r"[0-9a-f]{16}")
_OUT = "/.waypost-out"


def start(spec: Spec, *, detached: bool = False) -> Sandbox:
    """A detached sandbox runs until it is stopped. Any other also dies with this process."""
    runtime = runtime_class(spec.runtime)
    spec.check()
    runtime.check(spec)
    if spec.network and spec.own_network and not runtime.has_own_network():
        raise RuntimeUnavailable(f"Attempts with the network could reach each other on {spec.runtime}. {INSTALL}")
    if not runtime.is_hosted:
        _prepare_folders(spec)
    kept = spec.persist.get("/")
    record = Record(
        runtime=spec.runtime,
        label=spec.label,
        workdir=spec.workdir,
        kept_layer=str(kept.absolute()) if kept else None,
        mounted=["/dev", "/proc", "/sys", "/tmp", *(bind.target for bind in spec.binds())],
    )
    folder = spec.home.absolute() / secrets.token_hex(8)
    folder.mkdir(0o700, parents=True)
    sandbox = runtime(folder, record)
    try:
        sandbox.save()
        sandbox.launch(spec, detached=detached)
    except BaseException:
        with contextlib.suppress(WaypostError):  # then its record stays, for `end`
            sandbox.stop()
        raise
    return sandbox


def _prepare_folders(spec: Spec) -> None:
    if spec.base.kind == "host":
        host_base.check_hidden(spec.home)
    for path, folder in spec.persist.items():
        if path != "/":
            once(folder, partial(_copy_out, spec, path))


def _read(home: Path, id: str) -> Sandbox | None:
    if not _ID.fullmatch(id):
        return None
    try:
        record = json.loads((home / id / RECORD).read_bytes())
    except (FileNotFoundError, ValueError):  # only a power cut tears a record, and it ends the sandbox too
        return None
    if record["version"] not in (1, HOSTED_RECORD):
        raise WaypostError(f"The sandbox {id} was started by a newer waypost. Upgrade this one.")
    known = {name: record[name] for name in Record.__struct_fields__ if name in record}  # it may outlive an upgrade
    runtime = runtime_class(record["runtime"])
    return runtime(home.absolute() / id, Record(**known))


def recorded(home: Path, label: str | None = None) -> list[Sandbox]:
    """Living or not."""
    if not home.is_dir():
        return []
    found = (_read(home, id) for id in sorted(os.listdir(home)))
    return [sandbox for sandbox in found if sandbox and label in (None, sandbox.label)]


def find(home: Path, label: str | None = None) -> list[Sandbox]:
    return [sandbox for sandbox in recorded(home, label) if sandbox.alive()]


def end(home: Path, label: str | None = None) -> list[str]:
    """Stop the sandboxes with a label and clear away what dead ones left. Returns the ids of those that lived."""
    ended = []
    for sandbox in recorded(home, label):
        if sandbox.alive():
            ended.append(sandbox.id)
        sandbox.stop()
    return ended


def _copy_out(spec: Spec, path: str, folder: Path) -> None:
    """Copy what the base and the layer hold in the folder `path`, if anything."""
    mounts = (Mount(folder, _OUT, True),)
    bare = replace(spec, workspace=None, workdir="/", persist={}, mounts=mounts, env={}, network=False, limits=Limits())
    # Owners are left out, so that the copy is the caller's; BusyBox can keep times only along with them.
    script = f'[ ! -e "$0" ] || cp -RP --preserve=mode,timestamps "$0/." {_OUT} 2>/dev/null || '
    with start(bare) as sandbox:
        sandbox.must(["/bin/sh", "-c", script + f'cp -RPp "$0/." {_OUT}', path], f"copy the folder {path}")


def fingerprint(base: Base, runtime: str = DEFAULT_RUNTIME) -> str:
    """Of the host's system folders; or an image's id, for which the image is pulled if it is absent.

    A hosted runtime has its own default image and fetches others itself, so there it is only the image's name.
    """
    if runtime != DEFAULT_RUNTIME and runtime_class(runtime).is_hosted:
        return base.source
    if base.kind == "image":
        return runtime_class(runtime).engine().image_id(base.source)
    return host_base.fingerprint()


def forget(cache: Path) -> None:
    """Remove a `Spec.cache` folder, and the images that were made for it."""
    if any(cache.glob("*.image")):
        from waypost._runtimes.engines import forget_images

        forget_images(cache)
    remove(cache)
