"""Turning a recipe into a baseline."""

from __future__ import annotations

import os
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import UsageError, WaypostError
from waypost._base.secrets import Secrets
from waypost._base.text import clip
from waypost._episodes import folders
from waypost._episodes.baseline import (
    Manifest,
    StoredBaseline,
    bare_spec,
    check_possible,
    new_manifest,
    save,
    store_covers,
    unpacked,
)
from waypost._episodes.folder_policy import secret_values
from waypost._episodes.folders import Packed
from waypost._episodes.recipe import WORKDIR, Recipe, plain
from waypost._episodes.rentals import owner_for
from waypost._episodes.services import last_words, shell
from waypost._runtimes import sandboxes
from waypost._runtimes.scratch import scratch_in
from waypost._runtimes.spec import Base, Spec
from waypost._storage import Storage
from waypost._storage.blobs import Batch, Swept
from waypost._workspace import trees
from waypost._workspace.restore import restore

Listener = Callable[[bytes], object] | None


def build(storage: Storage, known: dict[str, str], recipe: Recipe, on_output: Listener) -> StoredBaseline:
    secrets = Secrets(known | storage.secrets | secret_values(recipe.secrets, known, required=False))
    path = secrets.locate(plain(recipe))
    if path is not None:
        raise UsageError(f"`{'.'.join(map(str, path))}` holds a secret, which would be stored. Name it in `secrets`.")
    check_possible(recipe)
    batch = Batch(storage.blobs)
    try:
        with scratch_in(storage.folder) as scratch:
            manifest = _Build(storage, secrets, recipe, batch, scratch).run(on_output)
    except BaseException:
        batch.discard()
        raise
    faults.reach("baseline.before")
    try:
        baseline = save(storage, manifest, batch)
    except Swept:
        raise WaypostError(f"`gc` removed files that baseline {recipe.name} was to share. Build it again.") from None
    unpacked(storage, baseline)
    return baseline


class _Build:
    def __init__(self, storage: Storage, secrets: Secrets, recipe: Recipe, batch: Batch, scratch: Path) -> None:
        self.storage = storage
        self.secrets = secrets
        self.recipe = recipe
        self.batch = batch
        self.scratch = scratch

    def pack(self, folder: Path, what: str) -> Packed:
        return folders.pack(folder, self.batch, self.secrets.needles, self.storage.folder, what)

    def run(self, on_output: Listener) -> Manifest:
        recipe = self.recipe
        scratch = self.scratch
        parts = {}
        kind, _, source = recipe.base.partition(":")
        base = Base("image", source) if kind == "image" else Base()
        fingerprint = "" if kind == "rootfs" else sandboxes.fingerprint(base, recipe.runtime)
        if kind == "rootfs":
            folder = Path(source) if os.path.isdir(source) else _extract(source, scratch / "root")
            parts["root"] = self.pack(folder, "the root file system")
            if folder != scratch / "root" and (recipe.setup or recipe.workdir != WORKDIR):
                folders.unpack(parts["root"], scratch / "root", self.batch)
        manifest = new_manifest(recipe, fingerprint)
        spec = bare_spec(manifest, scratch, scratch / "sandboxes")
        # Writable mounts belong to the episodes: set-up must not depend on them, or change them.
        mounts = tuple(replace(mount, writable=False) for mount in spec.mounts)
        mounts += store_covers(spec, self.storage, scratch)
        spec = replace(spec, cache=scratch / "cache", label="build", mounts=mounts, network=recipe.setup_network)
        spec = replace(spec, owner=owner_for(self.storage, recipe.runtime))
        workspace = self._seed(spec)
        if recipe.setup:
            layer = scratch / "layer"
            layer.mkdir()
            self._set_up(replace(spec, workspace=workspace, persist={"/": layer}), on_output)
            parts["layer"] = self.pack(layer, "what set-up wrote")
        parts["workspace"] = self.pack(workspace, "the workspace")
        return replace(manifest, parts=parts)

    def _seed(self, spec: Spec) -> Path:
        """The base's own `workdir`, with the fixtures over it."""
        folder = self.scratch / "workspace"
        recipe = self.recipe
        if recipe.workdir != WORKDIR and not recipe.whole_image:
            # a persisted folder starts as a copy of the base's, if that has one
            sandboxes.start(replace(spec, workdir="/", persist={recipe.workdir: folder})).stop()
        folder.mkdir(exist_ok=True)
        if recipe.workspace:
            fixture = self.pack(Path(recipe.workspace), "the workspace")
            if any(folder.iterdir()):
                found = self.pack(folder, recipe.workdir).tree
                restore(folder, self.batch, found, self._merged(found, fixture.tree))
            else:
                folders.unpack(fixture, folder, self.batch)
        return folder

    def _merged(self, under: bytes, over: bytes) -> bytes:
        entries = {entry.name: entry for entry in trees.entries_of(self.batch, under)}
        for entry in trees.entries_of(self.batch, over):
            if entry.kind == trees.FOLDER:
                entry = replace(entry, ref=self._merged(trees.inside(entries.get(entry.name)), entry.ref))
            entries[entry.name] = entry
        return self.batch.put(trees.encode_listing([entries[name] for name in sorted(entries)]))

    def _set_up(self, spec: Spec, on_output: Listener) -> None:
        recipe = self.recipe
        tail = bytearray()
        until = time.monotonic() + recipe.setup_seconds

        def hear(data: bytes) -> None:
            tail[:] = tail[-4000:] + data
            if on_output:
                on_output(data)

        with sandboxes.start(spec) as sandbox:
            for index, command in enumerate(recipe.setup):
                tail.clear()
                code = sandbox.exec(
                    shell(command), stdout=hear, merge=True, give_up=lambda: time.monotonic() > until
                ).code
                if code != 0:
                    how = f"passed setup_seconds ({recipe.setup_seconds:g})" if code is None else f"exited with {code}"
                    offline = "" if recipe.setup_network else ", or set setup_network = true if it needs the network"
                    raise WaypostError(
                        f"`setup[{index}]` ({clip(command, 80)}) {how}{last_words(bytes(tail), self.secrets)}. "
                        f"Correct it{offline}."
                    )
            sandbox.flush(thorough=True)


def _extract(archive: str, folder: Path) -> Path:
    def screen(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
        if member.isdev():
            return None
        if member.islnk():
            tarfile.data_filter(member, target)  # refuses a hard link to a file outside
        mode = member.mode & 0o1777 | (0o700 if member.isdir() else 0o400)
        return tarfile.tar_filter(member, target).replace(mode=mode, uid=None, gid=None, uname=None, gname=None)  # type: ignore[arg-type]

    try:
        with tarfile.open(archive) as tar:
            folder.mkdir()
            tar.extractall(folder, filter=screen)
    except (tarfile.TarError, EOFError, KeyError) as error:
        raise UsageError(
            f"`base` names {archive}, which is not a usable tar file: {clip(str(error), 200)}. Replace it."
        ) from None
    return folder
