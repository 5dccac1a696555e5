"""The remote workspace: keeping a hosted sandbox's folders and this machine's the same, by moving only differences.

This machine's folders are what checkpoints read. A *push* before each command sends what has changed here, and a
*pull* after it fetches what has changed there. Each side finds its own changes, so no listing crosses the network.
"""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, msgpack

from waypost._base import faults
from waypost._runtimes.folders import locked, once
from waypost._runtimes.hosted.incoming import Arrival, changes_in, inflate
from waypost._runtimes.hosted.link import INSIDE, Link, verb
from waypost._runtimes.hosted.outgoing import Outgoing
from waypost._runtimes.hosted.shares import UNKNOWN, Index, Known, Share, is_within, scan
from waypost._runtimes.spec import Spec
from waypost._workspace.trees import FOLDER

_NOT_IN_A_LAYER = ("/dev", "/proc", "/run", "/sys", "/tmp", INSIDE)
_LARGE_BYTES = 256 << 10
_NOTHING_CHANGED = 64  # as `pull` in inside.sh exits


class _State(Struct):
    """In a file of the sandbox's folder, for whichever process uses the sandbox next."""

    shares: list[Share]  # those whose changes come home
    generation: int
    index: Index
    sums: bytes = b""  # as last sent


class RemoteWorkspace:
    """`folder` is the sandbox's own on this machine. A file that holds one of the `keys` is never sent."""

    def __init__(self, folder: Path, keys: Sequence[bytes]) -> None:
        self._folder = folder
        self._keys = keys
        self._arrived = folder / "arrived.tar"  # whole and checked, but perhaps not yet applied

    def _load(self) -> _State:
        return msgpack.decode((self._folder / "shared").read_bytes(), type=_State)

    def _save(self, state: _State) -> None:
        (self._folder / "shared.new").write_bytes(msgpack.encode(state))
        os.replace(self._folder / "shared.new", self._folder / "shared")

    def send_baseline(self, link: Link, spec: Spec) -> None:
        """All that every sandbox of the baseline starts with, and so may be in a snapshot."""
        if spec.layer:
            self._send_layer(link, spec.layer)
        if spec.seed:
            outgoing = Outgoing({}, self._keys)
            outgoing.add(_seed_share(spec))
            self._send(link, outgoing, verb("unpack"))

    def begin(self, link: Link, spec: Spec) -> None:
        """Make a sandbox that has the baseline hold this machine's folders."""
        writable, read_only = _shares_of(spec)
        unknown = [share for share in writable if not share.is_layer and not os.path.lexists(share.source)]
        known = [share for share in writable if share not in unknown]
        link.upload(f"{INSIDE}/scope.sh", _scope("known", known) + _scope("unknown", unknown))
        if layer := spec.persist.get("/"):
            layer.mkdir(parents=True, exist_ok=True)
            self._send_layer(link, layer)
        outgoing = Outgoing(self._seed_index(spec), self._keys)
        for share in known:
            if not share.is_layer:
                outgoing.add(share)
        for share in read_only:
            outgoing.add(share)
        folders = shlex.join(["mkdir", "-p", spec.workdir])
        self._send(link, outgoing, verb("unpack"), always=[folders, verb("settle")])
        index = {path: entry for path, entry in outgoing.index.items() if _is_shared(path, known)}
        index |= {share.target: Known(FOLDER, 0o755) for share in unknown}
        self._save(_State(writable, 0, index))
        if unknown:  # each starts as a copy of what the sandbox has there
            self.pull(link)

    def _seed_index(self, spec: Spec) -> Index:
        if not spec.seed:
            return {}

        def fill(folder: Path) -> None:
            index = scan(_seed_share(spec), {}, self._keys)
            unstamped = {path: known._replace(stamp=None) for path, known in index.items()}
            (folder / "index").write_bytes(msgpack.encode(unstamped))

        return msgpack.decode((once(spec.cache / "seed", fill) / "index").read_bytes(), type=Index)

    def _send_layer(self, link: Link, layer: Path) -> None:
        outgoing = Outgoing({}, self._keys)
        outgoing.add_layer(layer)
        self._send(link, outgoing, verb("unpack", "--no-overwrite-dir"))

    def _send(self, link: Link, outgoing: Outgoing, unpack: str, always: Sequence[str] = ()) -> None:
        steps = list(always)
        if not outgoing.is_empty:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                outgoing.write(file)
                link.upload(f"{INSIDE}/push.tgz", file)
            faults.reach("hosted.sent")
            steps.insert(0, unpack)
        if steps:
            link.must("write the workspace's files", *steps)

    def push(self, link: Link) -> None:
        with link.losing("read the workspace's files"), locked(self._folder):
            self._apply_arrived()
            state = self._load()
            outgoing = Outgoing(state.index, self._keys)
            for share in state.shares:
                if not share.is_layer:
                    if not os.path.isdir(share.source):
                        raise FileNotFoundError(f"{os.fsdecode(share.source)} is gone")
                    outgoing.add(share)
            self._send(link, outgoing, verb("push", state.generation))
            if outgoing.index != state.index:
                state.index = outgoing.index
                self._save(state)

    def pull(self, link: Link) -> None:
        """This machine's folders get all of the changes, or none if this raises before they have arrived."""
        with link.losing("bring the changed files home"), locked(self._folder):
            self._apply_arrived()
            state = self._load()
            if not state.shares:
                return
            if (sums := _sums(state.index)) != state.sums:
                link.upload(f"{INSIDE}/sums", sums)
                state.sums = sums
                self._save(state)
            if link.must("list the changed files", verb("pull", state.generation), also=_NOTHING_CHANGED):
                state.generation += 1
                self._save(state)
                return
            arriving = self._folder / "arriving.tar"
            with tempfile.TemporaryFile(dir=self._folder) as packed:
                link.download(f"{INSIDE}/pull.tgz", packed)
                faults.reach("hosted.fetched")
                inflate(packed, arriving)
            with changes_in(arriving, state.shares):
                os.replace(arriving, self._arrived)
            self._apply_arrived()

    def finish(self) -> None:
        """Apply the rest of what had arrived when a process was killed."""
        if self._arrived.exists():
            with locked(self._folder):
                self._apply_arrived()

    def _apply_arrived(self) -> None:
        if not self._arrived.exists():
            return
        state = self._load()
        if not state.generation:
            for share in state.shares:
                os.makedirs(share.source, exist_ok=True)
        with changes_in(self._arrived, state.shares) as (archive, changes):
            Arrival(archive, state.index).apply([change for change in changes if os.path.isdir(change.share.source)])
        self._arrived.unlink()  # first: a generation that is too low only fetches the same files again
        state.generation += 1
        self._save(state)


def _sums(index: Index) -> bytes:
    """The large files' hashes, as `sha256sum -z | sort -z` would print them."""
    large = ((path, known) for path, known in index.items() if known.size >= _LARGE_BYTES and known.content != UNKNOWN)
    return b"".join(sorted(known.content.hex().encode() + b"  " + path + b"\0" for path, known in large))


def _seed_share(spec: Spec) -> Share:
    assert spec.seed
    return Share(os.fsencode(spec.seed), os.fsencode(spec.workdir), [])


def _is_shared(path: bytes, shares: Sequence[Share]) -> bool:
    return any(not share.is_layer and share.parts_of(path) is not None for share in shares)


def _shares_of(spec: Spec) -> tuple[list[Share], list[Share]]:
    """Those whose changes come home, and the read-only mounts, which are only copied there."""
    binds = spec.binds()
    targets = [os.fsencode(bind.target) for bind in binds]
    writable = []
    read_only = []
    for bind, target in zip(binds, targets, strict=True):
        inner = [other for other in targets if other != target and is_within(other, target)]
        share = Share(os.fsencode(os.path.realpath(bind.source)), target, inner)
        if bind.writable:
            writable.append(share)
        else:
            read_only.append(share)
    if layer := spec.persist.get("/"):
        writable.append(Share(os.fsencode(layer.absolute()), b"/", [*map(os.fsencode, _NOT_IN_A_LAYER), *targets]))
    return writable, read_only


def _scope(name: str, shares: Sequence[Share]) -> bytes:
    """A shell function that runs `find` over the shares, with its arguments as the expression."""
    steps = ["true"]
    for share in shares:
        target = shlex.quote(os.fsdecode(share.target))
        patterns = [re.sub(r"([][*?\\])", r"\\\1", os.fsdecode(path)) for path in share.skipped]
        pruned = "".join(f"-path {shlex.quote(pattern)} -prune -o " for pattern in patterns)
        steps.append(f'mkdir -p {target} && find -H {target} -ignore_readdir_race {pruned}"$@"')
    return os.fsencode(f"{name}() {{\n  {' && '.join(steps)}\n}}\n")
