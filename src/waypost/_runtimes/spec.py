"""What a sandbox is made of, whichever runtime makes it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct

from waypost._base.errors import UsageError

DEFAULT_RUNTIME = "bubblewrap"
HOME = "/root"
DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": HOME, "LANG": "C.UTF-8"}
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Base(Struct, frozen=True):
    kind: Literal["host", "rootfs", "image"] = "host"
    source: str = ""  # a root file system's folder, or an image's name or id


class Mount(Struct, frozen=True):
    source: Path
    target: str
    writable: bool = False
    is_scratch: bool = False  # waypost removes it afterwards, so its files must end up as the user's


class Limits(Struct, frozen=True, kw_only=True):
    memory: int | None = None  # bytes
    pids: int | None = None
    cpus: float | None = None


class WholeImage(Struct, frozen=True, kw_only=True):
    """Has a container run as its engine would run it: with the image's entry point, user and /tmp."""

    user: str = ""  # of commands, in place of the image's
    env: dict[str, str] = {}  # the entry point gets these too, so they are in the engine's records


class Spec(Struct, frozen=True, kw_only=True):
    """A *layer* is a plain folder laid over the base. An empty `.wh.NAME` in it deletes NAME, as in an OCI image."""

    home: Path  # each sandbox keeps its state in a folder under this one until it stops
    cache: Path  # for what is derived from `base` and `layer`: one folder for each such pair
    label: str = ""
    runtime: str = DEFAULT_RUNTIME
    base: Base = Base()
    layer: Path | None = None  # never written
    workspace: Path | None = None
    workdir: str = "/workspace"
    # Path inside -> folder outside. A folder that does not exist starts as a copy of the path.
    # The folder for "/" is a layer: read at the start, and written by `flush`.
    persist: dict[str, Path] = {}
    mounts: tuple[Mount, ...] = ()
    env: dict[str, str] = {}  # may hold secrets: it reaches neither a disk nor a command line
    network: bool = False
    own_network: bool = False  # with `network`: no other sandbox can reach its servers
    limits: Limits = Limits()
    user: int = 0  # the uid that commands see
    whole_image: WholeImage | None = None
    # The rest is for a hosted runtime.
    owner: str = ""  # stands for the store
    episode: str = ""
    seed: Path | None = None  # the baseline's workspace, from which `workspace` differs little
    snapshot: str = ""  # the name under which the base, `layer` and `seed` may be saved together

    def binds(self) -> list[Mount]:
        """Every folder from outside, each after those that hold it."""
        binds = [Mount(folder, path, True) for path, folder in self.persist.items() if path != "/"]
        if self.workspace:
            binds.append(Mount(self.workspace, self.workdir, True))
        absolute = (Mount(bind.source.absolute(), bind.target, bind.writable) for bind in (*binds, *self.mounts))
        return sorted(absolute, key=lambda bind: bind.target.count("/"))

    def check(self) -> None:
        check_env(self.env)
        self._check_targets()
        self._check_sources()
        for name in Limits.__struct_fields__:
            value = getattr(self.limits, name)
            if value is not None and not 0 < value < 1 << 62:
                raise UsageError(f"The {name} limit is {value}. Give a positive number, or none.")

    def _check_targets(self) -> None:
        targets = [bind.target for bind in self.binds()]
        for target in targets:
            if not re.fullmatch(r"(/[^/\0\n]+)+", target) or os.path.normpath(target) != target:
                raise UsageError(f"Cannot mount at {target!r}. Give a plain absolute path, such as /data.")
            if target.split("/")[1] in ("proc", "sys", "dev"):
                raise UsageError(f"Cannot mount at {target}, which belongs to the kernel. Choose another path.")
            if targets.count(target) > 1:
                raise UsageError(f"Two folders would be mounted at {target}. Keep one.")

    def _check_sources(self) -> None:
        needed = [mount.source for mount in self.mounts]
        needed += [path for path in (self.workspace, self.layer) if path]
        if self.base.kind == "rootfs":
            needed.append(Path(self.base.source))
        for path in needed:
            if not path.exists():
                raise UsageError(f"The sandbox needs {path}, which does not exist. Create it, or correct the path.")


def check_env(env: dict[str, str]) -> None:
    for name, value in env.items():
        if not (isinstance(name, str) and VARIABLE.fullmatch(name) and isinstance(value, str) and "\0" not in value):
            raise UsageError(f"Cannot set the variable {name!r}. Use letters, digits and _, and text without NUL.")
