"""What a baseline's TOML file says. These structs are also stored: add fields with defaults."""

from __future__ import annotations

import difflib
import glob
import os
import posixpath
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from waypost._base.errors import UsageError
from waypost._base.text import read_typed
from waypost._runtimes.registry import is_runtime, runtime_class, runtime_names
from waypost._runtimes.spec import VARIABLE, Limits, WholeImage

T = TypeVar("T", bound=Struct)

WORKDIR = "/workspace"
NAME = re.compile(r"\w[\w.-]{0,63}")
_MAX_BYTES = 1 << 20


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Service(Table, frozen=True, kw_only=True):
    name: str
    command: str
    ready: str = ""
    ready_seconds: float = 60
    stop: str = ""


class Share(Table, frozen=True, kw_only=True):
    source: str
    target: str
    writable: bool = False


class Caps(Table, frozen=True, kw_only=True):
    memory: int | str | None = None
    pids: int | None = None
    cpus: float | None = None

    def limits(self) -> Limits:
        return Limits(memory=None if self.memory is None else _bytes(self.memory), pids=self.pids, cpus=self.cpus)


class Outside(Table, frozen=True, kw_only=True):
    """Commands for fixtures that no sandbox holds. They run on the host."""

    reset: list[str] = []
    check: list[str] = []
    dirty: list[str] = []
    folder: str = ""
    seconds: float = 600


class Recipe(Table, frozen=True, kw_only=True):
    name: str
    base: str = "host"
    runtime: str = "bubblewrap"
    workspace: str = ""
    workdir: str = WORKDIR
    setup: list[str] = []
    setup_network: bool = False
    setup_seconds: float = 3600
    network: bool = False
    user: int = 0
    env: dict[str, str] = {}
    secrets: list[str] = []
    persist: list[str] = []
    stop_seconds: float = 10
    services: list[Service] = []
    mounts: list[Share] = []
    limits: Caps = Caps()
    outside: Outside = Outside()
    # Not a key of the file. With it there is no workspace: commands work in the container's own root.
    whole_image: WholeImage | None = None


def plain(value: Any, *, defaults: bool = False) -> Any:
    """As dicts and lists. A table's defaults are left out, so that a new key changes no digest and no stored form."""
    if isinstance(value, Struct):
        whole = defaults or not isinstance(value, Table)
        table = {}
        for field in _fields(type(value)):
            item = getattr(value, field.name)
            if whole or item != _default(field):
                table[field.name] = plain(item, defaults=defaults)
        return table
    if isinstance(value, dict):
        return {key: plain(item, defaults=defaults) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, defaults=defaults) for item in value]
    return value


_fields = cache(msgspec.structs.fields)


def _default(field: msgspec.structs.FieldInfo) -> Any:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


class Sandboxed(Struct, frozen=True, kw_only=True):
    """In place of a baseline: the host's system folders, over a folder of your own.

    Args:
        network: Whether commands can reach the network.
        mounts: Folders to show read-only, each `PATH` or `PATH:TARGET`.
        runtime: What isolates the commands, as the key `runtime` of a baseline names it.
    """

    network: bool = False
    mounts: Sequence[str] = ()
    runtime: str = "bubblewrap"


def sandboxed_recipe(sandboxed: Sandboxed) -> Recipe:
    if not isinstance(sandboxed.network, bool):
        raise UsageError(f"network is {sandboxed.network!r:.60}. Give True or False.")
    if not isinstance(sandboxed.mounts, list | tuple):
        raise UsageError("mounts is a list of paths. Put the path in a list.")
    shares = [_share(os.fspath(mount)) for mount in sandboxed.mounts]
    recipe = Recipe(name="host", runtime=sandboxed.runtime, network=sandboxed.network, mounts=shares)
    try:
        return checked(recipe, Path.cwd())
    except BadKey as bad:
        raise UsageError(f"The sandbox's {bad}.") from None


def _share(mount: str) -> Share:
    """`PATH` or `PATH:TARGET`. A path may hold a colon, so the longest one that exists is meant."""
    parts = mount.split(":")
    longest_first = (":".join(parts[:count]) for count in range(len(parts), 0, -1))
    source = next((path for path in longest_first if os.path.exists(os.path.expanduser(path))), parts[0])
    target = mount[len(source) + 1 :]
    return Share(source=source, target=target or os.path.abspath(os.path.expanduser(source)))


class BadKey(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")


def read_recipe(file: str | os.PathLike[str], runtime: str | None = None) -> Recipe:
    """The checked recipe, with paths made absolute. `runtime` replaces the file's."""
    try:
        table = tomllib.loads(read_typed(file, "baseline", _MAX_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}. Correct it.") from None
    if runtime:
        table["runtime"] = runtime
    try:
        return checked(_recipe_from(table), Path(os.path.abspath(file)).parent)
    except BadKey as bad:
        raise UsageError(f"{file}: {bad}.") from None


def _recipe_from(table: dict[str, Any]) -> Recipe:
    if "whole_image" in table:
        raise BadKey("whole_image", "is not a known key. Remove it")
    env = table.get("env")
    if isinstance(env, dict):
        for name, value in env.items():
            if isinstance(value, bool) or not isinstance(value, str | int):
                raise BadKey(f"env.{name}", "is not text. Put the value in quotes")
            env[name] = str(value)
    named = table.get("services")
    if isinstance(named, dict) and all(isinstance(one, dict) for one in named.values()):
        table["services"] = [{"name": name} | service for name, service in named.items()]
    return _convert(table, Recipe)


def _convert(table: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, at = str(error).partition(" - at `$.")
        at = at.rstrip("`")
        if field := re.match(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
            key = f"{at}.{field[2]}".lstrip(".")
            if field[1] == "missing required":
                raise BadKey(key, "is missing. Add it") from None
            inner = {"services": Service, "mounts": Share, "limits": Caps, "outside": Outside}
            keys = [key for key in inner.get(at.partition("[")[0], kind).__struct_fields__ if key != "whole_image"]
            near = difflib.get_close_matches(field[2], keys, 1)
            hint = f"Write `{near[0]}`" if near else f"The keys here are {', '.join(keys)}"
            raise BadKey(key, f"is not a known key. {hint}") from None
        problem = problem.replace("object", "table").replace(" | null", "")
        raise BadKey(at, f"has the wrong type ({problem[0].lower()}{problem[1:]}). Correct it") from None


def checked(recipe: Recipe, folder: Path) -> Recipe:
    """Raises `BadKey`. Relative paths are taken from `folder`."""
    _check_text(plain(recipe), "")
    if not NAME.fullmatch(recipe.name):
        raise BadKey("name", f"is {recipe.name!r:.80}. Use up to 64 letters, digits, '_', '.' and '-'")
    if not is_runtime(recipe.runtime):
        raise BadKey("runtime", f"is {recipe.runtime!r:.60}. Use one of {', '.join(runtime_names())}")
    if not 0 <= recipe.user < 65535:
        raise BadKey("user", f"is {recipe.user}. Give a user id from 0 to 65534")
    _check_variables(recipe)
    _check_numbers(recipe)
    _check_services(recipe.services)
    workdir = _inside("workdir", recipe.workdir)
    mounts = [_checked_mount(f"mounts[{index}]", mount, folder) for index, mount in enumerate(recipe.mounts)]
    persist = sorted({path if path == "/" else _inside("persist", path) for path in recipe.persist})
    _check_places(workdir, persist, mounts)
    workspace = _on_host("workspace", recipe.workspace, folder) if recipe.workspace else ""
    if workspace and not os.path.isdir(workspace):
        raise BadKey("workspace", f"names {workspace}, which is not a folder. Name a folder")
    outside = recipe.outside
    if outside != Outside():
        outside = replace(outside, folder=_on_host("outside.folder", outside.folder or ".", folder))
    base = _base(recipe.base, folder)
    return replace(
        recipe, base=base, workspace=workspace, workdir=workdir, persist=persist, mounts=mounts, outside=outside
    )


def _check_variables(recipe: Recipe) -> None:
    for key, names in (("env", recipe.env), ("secrets", recipe.secrets)):
        for name in names:
            if not VARIABLE.fullmatch(name):
                shown = name.partition("=")[0]  # a value after it may be a secret
                raise BadKey(key, f"has {shown!r:.60}. Name a variable with letters, digits and '_' only")
    if both := recipe.env.keys() & set(recipe.secrets):
        raise BadKey(f"env.{min(both)}", "is also a secret, and its value here would be stored. Remove it")


def _check_services(services: list[Service]) -> None:
    taken = set()
    for index, service in enumerate(services):
        if not NAME.fullmatch(service.name) or service.name in taken:
            raise BadKey(f"services[{index}].name", f"is {service.name!r:.80}. Give each a plain name of its own")
        if not service.command.strip():
            raise BadKey(f"services[{index}].command", "is empty. Say what to run")
        taken.add(service.name)


def _checked_mount(key: str, mount: Share, folder: Path) -> Share:
    source = _on_host(f"{key}.source", _only_match(mount.source, folder), folder)
    target = _inside(f"{key}.target", mount.target)
    return replace(mount, source=source, target=target)


def _only_match(path: str, folder: Path) -> str:
    """A `*` may stand for what differs between machines, as in `python3*`, if just one path fits."""
    if "*" not in path or os.path.lexists(folder / os.path.expanduser(path)):
        return path
    matches = glob.glob(os.path.expanduser(path), root_dir=folder)
    return matches[0] if len(matches) == 1 else path


def _check_places(workdir: str, persist: list[str], mounts: list[Share]) -> None:
    """No path in the sandbox is saved twice, or has two folders."""
    for path in persist:
        for holder in (workdir, *persist):
            if path.startswith(holder + "/") or path == holder == workdir:
                raise BadKey("persist", f"has {path}, which is already saved with {holder}. Remove it")
    targets = [workdir, *persist, *(mount.target for mount in mounts)]
    for target in targets:
        if targets.count(target) > 1:
            raise BadKey("mounts", f"would put a second folder at {target}. Choose another target")


def _check_text(value: Any, key: str) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _check_text(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_text(item, f"{key}[{index}]")
    elif isinstance(value, str):
        try:
            size = len(os.fsencode(value))
        except UnicodeEncodeError:
            raise BadKey(key, "has a character that this locale lacks. Set PYTHONUTF8=1") from None
        if "\0" in value or size > 100_000:
            raise BadKey(key, "holds a NUL or is over 100,000 bytes. Put such text in a file")


def _check_numbers(recipe: Recipe) -> None:
    limits = recipe.limits.limits()
    numbers = {"setup_seconds": recipe.setup_seconds, "stop_seconds": recipe.stop_seconds}
    numbers |= {f"services[{i}].ready_seconds": service.ready_seconds for i, service in enumerate(recipe.services)}
    limited = {f"limits.{name}": value for name, value in msgspec.structs.asdict(limits).items() if value is not None}
    for key, value in (numbers | limited | {"outside.seconds": recipe.outside.seconds}).items():
        if not 0 < value < 1 << 62:
            raise BadKey(key, f"is {value}. Give a number above 0")
    if limited and not runtime_class(recipe.runtime).enforceable:
        raise BadKey(min(limited), f'is one that {recipe.runtime} cannot enforce. Set runtime = "oci", or drop it')


def _bytes(size: int | str) -> int:
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", size.strip().lower())
    if not match:
        raise BadKey("limits.memory", f'is {size!r:.60}. Write a size such as "512M" or "2G"')
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _inside(key: str, path: str) -> str:
    place = "/" + posixpath.normpath(re.sub(r"^(~|\$HOME)(?=/|$)", "/root", path)).lstrip("/")
    if not path.startswith(("/", "~/", "$HOME/")) and path not in ("~", "$HOME"):
        raise BadKey(key, f"has {path!r:.80}. Give an absolute path in the sandbox")
    if place == "/" or place.split("/")[1] in ("proc", "sys", "dev") or "\n" in place:
        raise BadKey(key, f"has {path!r:.80}, where no folder can be mounted. Choose another path")
    return place


def _on_host(key: str, path: str, folder: Path) -> str:
    found = os.path.realpath(folder / os.path.expanduser(path))
    if not path or not os.path.exists(found):
        raise BadKey(key, f"names {found if path else 'nothing'}, which does not exist. Correct the path")
    return found


def _base(base: str, folder: Path) -> str:
    kind, _, source = base.partition(":")
    if base == "host" or (kind == "image" and source and not source.startswith("-")):
        return base
    if kind == "rootfs" or (base and os.path.exists(folder / os.path.expanduser(base))):
        return "rootfs:" + _on_host("base", source if kind == "rootfs" else base, folder)
    raise BadKey("base", f'is {base!r:.80}. Write "host", "rootfs:PATH" or "image:NAME"')
