"""`baseline check`: the resume, reset and deletion tests, on a user's own baseline."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from msgspec import Struct

from waypost._base.errors import OutsideFailed, RunNotFound, WaypostError, describe
from waypost._episodes import finishing
from waypost._episodes.baseline import StoredBaseline
from waypost._episodes.opening import open_episode
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.rentals import rented
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.folder.places import sandbox_home
from waypost._runtimes import sandboxes
from waypost._runtimes.spec import HOME

_PLACES = ("/", "/tmp", "/var/tmp", "/dev/shm", HOME, "/etc", "/opt", "/run", "/usr/local")


class BaselineFinding(Struct, frozen=True):
    """The outcome of one test of `Baselines.check`.

    Attributes:
        test: The test's name.
        passed: Whether it passed.
        residue: What was left behind, or what was lost.
    """

    test: str
    passed: bool
    residue: list[str]


def prove(store: Store, baseline: StoredBaseline) -> list[BaselineFinding]:
    proof = _Proof(store, baseline)
    try:
        with proof.create("a") as episode:
            found = {"resume": proof.resume(episode), "reset": proof.reset(episode)}
        found["deletion"] = proof.deletion()
    finally:
        proof.clean_up()
    return [BaselineFinding(test, not residue, residue) for test, residue in found.items()]


class _Proof:
    def __init__(self, store: Store, baseline: StoredBaseline) -> None:
        self.store = store
        self.baseline = baseline
        self.recipe = baseline.recipe
        self.marker = f"waypost-check-{os.urandom(6).hex()}"
        self.kept = [self.recipe.workdir, *self.recipe.persist]
        self.places = sorted({*_PLACES, *self.kept, *(mount.target for mount in self.recipe.mounts)})

    def create(self, name: str) -> OwnedEpisode:
        return open_episode(self.store, f"{self.marker}-{name}", {}, str(self.baseline), only_new=True)

    def marked(self, episode: OwnedEpisode) -> list[str]:
        script = f'for place; do [ ! -e "$place/{self.marker}" ] || echo "$place"; done'
        return episode.exec(["/bin/sh", "-c", script, "sh", *self.places]).stdout.decode().splitlines()

    def has_daemon(self, episode: OwnedEpisode) -> bool:
        return bool(episode.exec(f"grep -ls {self.marker}'-daemo[n]' /proc/[0-9]*/cmdline").stdout)

    def soil(self, episode: OwnedEpisode) -> list[str]:
        """Leave a file in every place that takes one, and a process."""
        daemon = shlex.join(["/bin/sh", "-c", 'trap "" HUP INT; while sleep 3600; do :; done', f"{self.marker}-daemon"])
        script = f'for place; do (echo x >"$place/{self.marker}") 2>/dev/null; done; {daemon} >/dev/null 2>&1 &'
        episode.exec(["/bin/sh", "-c", script, "sh", *self.places])
        return self.marked(episode)

    def resume(self, episode: OwnedEpisode) -> list[str]:
        written = self.soil(episode)
        first = episode.runtime_id
        whole = "/" in self.recipe.persist
        promised = [p for p in written if p in self.kept or (whole and p not in ("/tmp", "/dev/shm"))]
        residue = [f"{place} cannot be written" for place in self.kept if place not in written]
        episode.stop()
        episode.made.drop()  # so that what comes back has come from the store
        episode.made.attach()
        try:
            episode.start()
        except WaypostError as error:
            episode.reset()
            return [*residue, f"it does not start again: {describe(error)}"]
        found = self.marked(episode)
        residue += [f"a file written in {place} was lost" for place in promised if place not in found]
        if episode.runtime_id == first:
            residue.append("the sandbox was not replaced")
        if self.has_daemon(episode):
            residue.append("a process outlived the stop")
        return residue

    def reset(self, episode: OwnedEpisode) -> list[str]:
        self.soil(episode)
        with self.create("b") as neighbour:
            residue = self.seen_by(neighbour, "another episode")
        episode.run_outside("dirty")
        try:
            episode.reset()
        except OutsideFailed as error:
            return [*residue, describe(error)]
        return residue + self.seen_by(episode, "the episode after its reset")

    def seen_by(self, episode: OwnedEpisode, who: str) -> list[str]:
        shared = {mount.target: f" (the mount of {mount.source})" for mount in self.recipe.mounts}
        residue = [f"{who} sees a file left in {place}{shared.get(place, '')}" for place in self.marked(episode)]
        if self.has_daemon(episode):
            residue.append(f"{who} sees a process left running")
        files = [m for m in self.recipe.mounts if m.writable and not os.path.isdir(m.source)]
        return residue + [f"{who} shares the writable file {m.target}{shared[m.target]}" for m in files]

    def deletion(self) -> list[str]:
        import psutil

        id = f"{self.marker}-a"
        storage = storage_of(self.store)
        with contextlib.suppress(OutsideFailed), open_episode(self.store, id, {}, keep_running=True) as episode:
            self.soil(episode)
        self.delete_all()
        left = [*(storage.folder / "workspaces").glob(f"{self.marker}*"), *self.shared_markers()]
        residue = [f"{path} is still there" for path in left]
        running = sandboxes.find(sandbox_home(storage))
        residue += [f"the sandbox {box.id} still runs" for box in running if box.label.startswith(self.marker)]
        hosted = rented(storage, self.recipe.runtime)
        residue += [f"the sandbox {id} still runs" for id, labels in hosted.items() if self.marker in str(labels)]
        for process in psutil.process_iter(["cmdline"]):
            if f"{self.marker}-daemon" in (process.info["cmdline"] or ()):
                residue.append(f"process {process.pid} still runs")
        return residue + [f"the run {r.id} is still listed" for r in self.store.runs() if self.marker in r.id]

    def shared_markers(self) -> list[Path]:
        places = [Path(mount.source, self.marker) for mount in self.recipe.mounts]
        return [path for path in places if os.path.lexists(path)]

    def delete_all(self) -> None:
        for name in "ab":
            with contextlib.suppress(RunNotFound):
                finishing.delete(self.store, f"{self.marker}-{name}")

    def clean_up(self) -> None:
        self.delete_all()
        for path in self.shared_markers():
            path.unlink()
