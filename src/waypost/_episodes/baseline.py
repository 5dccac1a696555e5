"""A built baseline: how it is stored and found, and the cache that it is unpacked into."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from waypost._base.errors import StoreDamaged, UsageError, WaypostError
from waypost._base.machine import boot_id
from waypost._episodes import folders
from waypost._episodes.folders import Packed
from waypost._episodes.recipe import Recipe, plain
from waypost._runs.api.log import moment
from waypost._runtimes import sandboxes
from waypost._runtimes.folders import locked, remove
from waypost._runtimes.registry import runtime_class
from waypost._runtimes.spec import Base, Mount, Spec
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.roots import Root

_KIND = "baseline:"
SNAPSHOT = "baseline-"
_FORMAT = 1
_WHOLE_IMAGE_FORMAT = 2


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    recipe: Recipe
    fingerprint: str = ""  # of the host's system folders, or the image's id
    parts: dict[str, Packed] = {}  # root, layer and workspace, where there is one

    def digest(self) -> str:
        """Times and the places that files were taken from do not count, so an unchanged rebuild keeps its name."""
        recipe = plain(self.recipe) | {"workspace": "", "base": self.recipe.base.partition(":")[0]}
        content = [self.format, recipe, self.fingerprint, {name: part.tree for name, part in self.parts.items()}]
        return blake3(msgspec.msgpack.encode(content, order="sorted")).hexdigest(16)


def new_manifest(recipe: Recipe, fingerprint: str) -> Manifest:
    format = _WHOLE_IMAGE_FORMAT if recipe.whole_image else _FORMAT
    return Manifest(format=format, recipe=recipe, fingerprint=fingerprint)


class StoredBaseline:
    """A build as the store has it. The public `Baseline` wraps it."""

    def __init__(self, manifest: Manifest, built: float) -> None:
        self.manifest = manifest
        self.recipe = manifest.recipe
        self.digest = manifest.digest()
        self.built = moment(built)

    def __str__(self) -> str:
        return f"{self.recipe.name}@{self.digest}"

    def drifted(self) -> bool:
        fingerprint = self.manifest.fingerprint  # empty on a hosted runtime, whose base is not this machine's
        return self.recipe.base == "host" and bool(fingerprint) and sandboxes.fingerprint(Base()) != fingerprint


class Baseline:
    """An immutable, task-ready environment. Get one from `Baselines`; `str()` of it is `NAME@DIGEST`.

    Attributes:
        name: The `name` in its file.
        digest: A hash of its content, which an unchanged rebuild keeps.
        built: When it was built.
    """

    def __init__(self, stored: StoredBaseline) -> None:
        self._stored = stored
        self.name: str = stored.recipe.name
        self.digest: str = stored.digest
        self.built: datetime = stored.built

    def __str__(self) -> str:
        return str(self._stored)

    def __repr__(self) -> str:
        return f"<Baseline {self}>"

    @property
    def settings(self) -> dict[str, Any]:
        """Every key of its file, defaults included, with paths made absolute."""
        settings: dict[str, Any] = plain(self._stored.recipe, defaults=True)
        return {key: value for key, value in settings.items() if value is not None}

    def drifted(self) -> bool:
        """Whether it stands on the host's system folders, and they have changed since the build."""
        return self._stored.drifted()


def save(storage: Storage, manifest: Manifest, batch: Batch) -> StoredBaseline:
    now = storage.now()
    baseline = StoredBaseline(manifest, now)
    parts = manifest.parts.values()
    body = msgspec.msgpack.encode(plain(manifest))
    storage.roots.put(Root(f"{_KIND}{baseline}", now, [p.tree for p in parts], [p.times for p in parts], body), batch)
    return find(storage, str(baseline))


def stored(storage: Storage, prefix: str = "") -> list[StoredBaseline]:
    return [_decode(root) for root in storage.roots.list_roots(_KIND + prefix)]


def _decode(root: Root) -> StoredBaseline:
    name = root.name.removeprefix(_KIND)
    try:
        written = msgspec.msgpack.decode(root.body)["format"]
        if written not in (_FORMAT, _WHOLE_IMAGE_FORMAT):
            raise WaypostError(f"Baseline {name} has format {written}; this waypost reads 1 and 2. Upgrade waypost.")
        baseline = StoredBaseline(msgspec.msgpack.decode(root.body, type=Manifest), root.time)
        if str(baseline) == name:
            return baseline
    except (msgspec.MsgspecError, KeyError, TypeError):
        pass
    raise StoreDamaged(f"The record of baseline {name} is damaged. Restore a backup, or build it in a new store.")


def find(storage: Storage, reference: str | Baseline) -> StoredBaseline:
    """`NAME` is that name's latest build. The start of a digest will do."""
    name, _, digest = str(reference).partition("@")
    found = stored(storage, f"{name}@{digest}") if str(reference).isprintable() else []
    if not found:
        raise UsageError(
            f"There is no baseline {reference!s:.120} in this store. Make one with `waypost baseline build FILE.toml`."
        )
    if digest and len(found) > 1:
        raise UsageError(f"{reference} fits {len(found)} baselines. Give more of the digest.")
    return found[0]


def forget(storage: Storage, baseline: StoredBaseline) -> None:
    """The cache goes first: a kill in between leaves a baseline that can be deleted again."""
    cache = cache_folder(storage, baseline)
    (cache / "boot").unlink(missing_ok=True)
    sandboxes.forget(cache / "runtime")
    remove(cache)
    if "root" in baseline.manifest.parts:
        _forget_unused_roots(storage)
    storage.roots.delete(f"{_KIND}{baseline}")


def _forget_unused_roots(storage: Storage) -> None:
    roots = _shared_roots(storage)
    with locked(roots):
        used = {link.resolve().parent.name for link in storage.folder.glob("baselines/*/root")}
        for folder in roots.iterdir():
            if folder.name not in used:
                remove(folder)


def _shared_roots(storage: Storage) -> Path:
    folder = storage.folder / "rootfs"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _link_root(storage: Storage, part: Packed, link: Path) -> None:
    """Baselines on one root file system share one copy of it, which no sandbox writes to."""
    roots = _shared_roots(storage)
    shared = roots / blake3(part.tree + part.times).hexdigest(16)
    with locked(roots):
        mark = shared / "boot"
        if not (mark.exists() and mark.read_text() == boot_id() and (shared / "files").is_dir()):
            remove(shared)
            folders.unpack(part, shared / "files", Batch(storage.blobs))
            mark.write_text(boot_id())
        link.symlink_to(os.path.relpath(shared / "files", link.parent))


def snapshot_name(baseline: StoredBaseline) -> str:
    return SNAPSHOT + baseline.digest


def cache_folder(storage: Storage, baseline: StoredBaseline) -> Path:
    return storage.folder / "baselines" / baseline.digest


def unpacked(storage: Storage, baseline: StoredBaseline) -> Path:
    """The baseline's cache, filled. It is never synced, so it is trusted only until the machine restarts."""
    cache = cache_folder(storage, baseline)
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache):
        mark = cache / "boot"
        parts = dict(baseline.manifest.parts)
        if not runtime_class(baseline.recipe.runtime).is_hosted:  # which sends it once, for all episodes
            parts.pop("workspace", None)
        if not (mark.exists() and mark.read_text() == boot_id() and all((cache / name).is_dir() for name in parts)):
            mark.unlink(missing_ok=True)
            sandboxes.forget(cache / "runtime")
            for name, part in parts.items():
                remove(cache / name)
                if name == "root":
                    _link_root(storage, part, cache / name)
                else:
                    folders.unpack(part, cache / name, Batch(storage.blobs))
            mark.write_text(boot_id())
    return cache


def bare_spec(manifest: Manifest, cache: Path, home: Path) -> Spec:
    """The baseline's sandbox, without any episode's folders or secrets."""
    recipe = manifest.recipe
    bases = {
        "host": Base(),
        "rootfs": Base("rootfs", os.path.realpath(cache / "root")),
        "image": Base("image", manifest.fingerprint),
    }
    return Spec(
        home=home,
        cache=cache / "runtime",
        runtime=recipe.runtime,
        base=bases[recipe.base.partition(":")[0]],
        layer=cache / "layer" if "layer" in manifest.parts else None,
        workdir=recipe.workdir,
        mounts=tuple(Mount(Path(mount.source), mount.target, mount.writable) for mount in recipe.mounts),
        env=recipe.env,
        network=recipe.network,
        limits=recipe.limits.limits(),
        user=recipe.user,
        whole_image=recipe.whole_image,
    )


def check_possible(recipe: Recipe) -> None:
    """Refuse what the runtime could not give an episode, before anything is built or paid for."""
    image = recipe.base.removeprefix("image:")
    spec = bare_spec(Manifest(recipe=recipe, fingerprint=image), Path(), Path())
    from_environment = {name: os.environ.get(name, "") for name in recipe.secrets}
    runtime_class(recipe.runtime).check(replace(spec, env=spec.env | from_environment))


def store_covers(spec: Spec, storage: Storage, cache: Path) -> tuple[Mount, ...]:
    """An empty folder over the store, wherever a bind would show it: it holds hidden tests and other episodes."""
    empty = cache / "empty"
    store = storage.folder
    holders = [bind for bind in spec.binds() if bind.source in store.parents]
    if holders:
        empty.mkdir(exist_ok=True)
    places = {f"{bind.target}/{store.relative_to(bind.source)}" for bind in holders}
    return tuple(Mount(empty, place) for place in sorted(places - {bind.target for bind in spec.binds()}))
