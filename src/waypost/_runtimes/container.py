"""Sandboxes that are OCI containers, run by podman or docker, with gVisor or without."""

from __future__ import annotations

import contextlib
import copy
import os
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from waypost._base.errors import RuntimeUnavailable, WaypostError
from waypost._base.retry import wait_while_busy
from waypost._runtimes import host_base, layers
from waypost._runtimes.engines import Engine
from waypost._runtimes.folders import is_folder_beneath, remove
from waypost._runtimes.inner_port import listen_beside
from waypost._runtimes.jobs import PRIVATE, RECEIVE, Channel, exports
from waypost._runtimes.sandbox import PATIENCE_SECONDS, Sandbox
from waypost._runtimes.spec import DEFAULT_ENV, Limits, Mount, Spec
from waypost._runtimes.uplink import has_uplink

_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID")
_ENGINE_FILES = ("/.dockerenv", "/run/.containerenv", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/mtab")
_PROXIES = [case(f"{kind}_proxy") for kind in ("http", "https", "ftp", "no", "all") for case in (str.lower, str.upper)]
_IDLE = "while :; do sleep 86400; done"  # a shell that waits also reaps orphans
_LIMIT_FILES = {
    "memory": ("memory.max", "memory/memory.limit_in_bytes"),
    "pids": ("pids.max", "pids/pids.max"),
    "cpus": ("cpu.max", "cpu/cpu.cfs_quota_us"),
}


class _StillThere(RuntimeUnavailable):
    """The engine answers, but has not removed the container."""


class Container(Sandbox):
    enforceable = tuple(_LIMIT_FILES)
    limits_need_trial = True
    remedy = "Check that `podman run` or `docker run` works for this user, and that its daemon or machine is started."
    _kernel = "the kernel of the engine's host"
    _shows_cgroups = True  # so that a limit can be checked from inside
    _watchdog: subprocess.Popen[bytes] | None = None
    _user: str | None = None  # of commands, in place of the record's

    @classmethod
    def probe_without_starting(cls) -> str | None:
        if sys.platform != "linux":
            cls.engine().call("info")
            return "the engine answers; no container and no limit was tried, for want of an image"
        return None

    @classmethod
    def has_own_network(cls) -> bool:
        return has_uplink() or not cls.engine().needs_uplink()

    @property
    def _engine(self) -> Engine:
        return Engine(self._record.engine)

    @property
    def _name(self) -> str:
        return f"waypost-{self.id}"

    def launch(self, spec: Spec, *, detached: bool) -> None:
        if spec.user:
            raise RuntimeUnavailable("A container's commands run as root. Drop `user`, and use `su` inside.")
        engine = self._engine_for(spec)
        shared = host_base.shared_with(spec.base)
        _check_layers(spec, shared)
        self._record.engine = engine.command
        self._record.isolation = f"a container ({engine.name}) on {self._kernel}"
        self._record.mounted += [*shared, *_ENGINE_FILES]
        # What root makes through docker's daemon is root's, and would be beyond an ordinary user's reach.
        if engine.name == "docker" and sys.platform == "linux" and os.getuid():
            scratch = tuple(mount for mount in spec.mounts if mount.is_scratch)
            self._record.reclaimed = [bind.target for bind in replace(spec, mounts=scratch).binds()]
        if spec.whole_image:
            self._record.user = spec.whole_image.user
            self._record.mounted.remove("/tmp")
        self.save()
        image = self._image(spec, shared)
        self._run(spec, image, shared)
        if spec.whole_image:  # the engine gives each command the image's variables, and its user's HOME
            variables = spec.whole_image.env | spec.env
        else:
            variables = DEFAULT_ENV | engine.image_env(image) | spec.env
        env = f"unset {' '.join(_PROXIES)}\n" + exports(variables)
        prepare = f'mkdir -p "$0" /root /var/tmp && cat > {PRIVATE}/new && mv {PRIVATE}/new {PRIVATE}/env'
        prepare += f" && : > {PRIVATE}/{self.id}"
        self.must(["/bin/sh", "-c", prepare, spec.workdir], "set the variables", stdin=os.fsencode(env))
        self._check_limits(spec.limits)
        kept = spec.persist.get("/")
        if kept and kept.exists():
            self._apply(kept)
        if detached:
            self._dismiss_watchdog()

    def as_user(self, user: str) -> Self:
        other = copy.copy(self)
        other._user = user  # noqa: SLF001 - a copy of self
        return other

    def as_root(self) -> Self:
        return self.as_user("0:0")

    def listen(self) -> socket.socket | None:
        pid = self._engine.inspect("container", self._name)["State"]["Pid"]
        # The engine may be on another machine, or its processes another user's. Then the mark is not to be seen.
        if os.path.exists(f"/proc/{pid}/root{PRIVATE}/{self.id}"):
            return listen_beside(pid)
        return None

    def _engine_for(self, spec: Spec) -> Engine:
        return self.engine()

    def _runtime_options(self) -> list[str]:
        """For `run`: which program the engine starts containers with, if not its own."""
        return []

    def _image(self, spec: Spec, shared: list[str]) -> str:
        engine = self._engine
        layer = spec.layer

        def import_folder(name: str) -> None:
            with tempfile.NamedTemporaryFile(dir=spec.cache, suffix=".tar") as archive:
                layers.pack(root, archive)
                archive.flush()
                engine.call("import", archive.name, name)

        def add_layer(name: str) -> None:
            assert layer
            try:
                self._run(Spec(home=spec.home, cache=spec.cache, runtime=spec.runtime), base, shared)
                self._apply(layer)
                engine.call("commit", self._name, name)
            finally:
                self._remove()

        if spec.base.kind == "image":
            base = engine.image_id(spec.base.source)
            key = base
        else:
            root = host_base.skeleton(spec.cache) if spec.base.kind == "host" else Path(spec.base.source)
            key = root.name if spec.base.kind == "host" else "folder"
            base = engine.cached_image(spec.cache, f"base-{key}", import_folder)
        if layer and os.listdir(layer):
            return engine.cached_image(spec.cache, f"layer-{key}", add_layer)
        return base

    def _run_options(self, spec: Spec, shared: list[str]) -> list[str]:
        is_podman = self._engine.name == "podman"
        words = ["--detach", "--name", self._name, "--label", f"waypost.label={self.label}", "--pull", "never"]
        words += ["--hostname", "sandbox", "--no-healthcheck", "--log-driver", "none", "--tmpfs", PRIVATE]
        # SELinux would refuse the workspace unless its files were relabelled for good.
        words += ["--security-opt", "label=disable"]
        if spec.whole_image:
            words += [f"--env={name}={value}" for name, value in spec.whole_image.env.items()]
        else:
            words += ["--user", "0:0", "--workdir", "/", "--tmpfs", "/tmp:rw,exec,mode=1777"]
            words += ["--cap-drop", "ALL", *(f"--cap-add={name}" for name in _CAPABILITIES)]
            words += ["--security-opt", "no-new-privileges"]
        if not spec.network:
            words += ["--network", "none"]
        elif spec.own_network:
            words += self._engine.unreachable_network()
        if is_podman:  # both engines would hand on the user's proxy settings, passwords and all
            words += ["--http-proxy=false", "--image-volume", "ignore", *attainable_ulimits()]
        else:
            words += [f"--env={name}=" for name in _PROXIES]
        words += self._runtime_options()
        words += _limit_options(spec.limits)
        for bind in [*(Mount(Path(path), path) for path in shared), *spec.binds()]:
            words += ["--mount", _mount_option(bind)]
        if shared:
            flags = "ro,notmpcopyup" if is_podman else "ro"
            for path in host_base.private_folders():
                words += ["--tmpfs", f"{path}:{flags}"]
        return words

    def _run(self, spec: Spec, image: str, shared: list[str]) -> None:
        engine = self._engine
        shell = [image, "/bin/sh"] if spec.whole_image else ["--entrypoint", "/bin/sh", image]
        words = ["run", *self._run_options(spec, shared), *shell, "-c", _IDLE]
        # The watchdog starts the container itself, so there is no moment at which our death would leave one behind.
        removal = shlex.join([*engine.command, *engine.removal(self._name)])
        script = f'trap : PIPE; "$@" </dev/null 2>&1 >/dev/null && echo started; exec >&-; read _ || {removal} >&2'
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", script, "waypost-watchdog", *engine.command, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._watchdog.stdout
        with self._watchdog.stdout as output:
            said = output.read()
        if not said.endswith(b"started\n"):
            raise engine.failed("run", said)
        _watched.add(self._watchdog)

    def _check_limits(self, limits: Limits) -> None:
        """An engine that lacks a cgroup controller drops the limit with no more than a warning."""
        if limits == Limits():
            return
        config = self._engine.inspect("container", self._name)["HostConfig"]
        accepted = {"memory": config["Memory"], "pids": config["PidsLimit"], "cpus": config["NanoCpus"]}
        for name in _LIMIT_FILES:
            wanted = getattr(limits, name)
            if wanted and not (accepted[name] and self._is_in_force(name, wanted)):
                raise RuntimeUnavailable(
                    f"{self._engine.name} cannot enforce the {name} limit here. "
                    "Run it as root or with cgroup v2 delegation, or drop the limit."
                )

    def _is_in_force(self, limit: str, wanted: float) -> bool:
        if not self._shows_cgroups:
            return True
        seen = self.as_root().exec(["cat", *_LIMIT_FILES[limit]], cwd="/sys/fs/cgroup").stdout.split()
        if not seen or not seen[0].isdigit():
            return False
        return limit == "cpus" or int(seen[0]) <= wanted

    def _apply(self, layer: Path) -> None:
        if deleted := layers.deletions(layer):
            self.must(["xargs", "-0", "rm", "-rf"], "lay a layer", stdin=_listed(deleted))
        with tempfile.TemporaryFile(dir=self._folder) as archive:
            layers.pack(layer, archive)
            archive.seek(0)
            self.must(["tar", "-xpf", "-"], "lay a layer with tar", stdin=archive.fileno())

    def flush(self, *, thorough: bool = False) -> None:
        self._reclaim()
        super().flush(thorough=thorough)

    def _reclaim(self) -> None:
        if self._record.reclaimed:
            script = (
                'for d; do find "$d" -xdev ! -user $(stat -c %u "$d") -exec chown -h $(stat -c %u:%g "$d") {} +; done'
            )
            self.exec(["/bin/sh", "-c", script, "sh", *self._record.reclaimed], cwd="/")

    def differences(self) -> tuple[list[str], list[str]]:
        """The paths that the container has changed, and those that it has deleted."""
        changed = []
        deleted = []
        mounted = tuple(f"{path}/" for path in self._record.mounted)
        for line in os.fsdecode(self._engine.call("diff", self._name)).split("\n")[:-1]:
            if line[:3] not in ("A /", "C /", "D /") or f"/{layers.DELETED}" in line:
                raise WaypostError(f"{line!r} cannot be kept: its name has a line break or starts with .wh. Rename it.")
            path = line[2:]
            if f"{path}/".startswith(mounted):
                continue
            if line[0] == "D":
                deleted.append(path)
            else:
                changed.append(path)
        return changed, deleted

    def _write_layer(self, folder: Path, thorough: bool) -> None:
        if not self.alive():
            raise self._gone()
        changed, deleted = self.differences()
        folder.mkdir(parents=True, exist_ok=True)
        # Files come and go while the container runs, and 1 is how tar says that one changed under it.
        script = 'for p; do shift; if [ -e "$p" ] || [ -h "$p" ]; then set -- "$@" ".$p"; fi; done; '
        script += '[ $# = 0 ] || tar -cf - --no-recursion "$@" || [ $? = 1 ]'
        with tempfile.TemporaryFile(dir=self._folder) as archive:
            command = ["xargs", "-0", "-n", "500", "/bin/sh", "-c", script, "sh"]
            self.must(
                command, "read the layer with tar", stdin=_listed(sorted(changed + deleted)), stdout=archive.write
            )
            archive.write(bytes(1024))  # makes an archive of nothing
            archive.seek(0)
            kept = layers.unpack(archive, folder)
        for path in deleted:
            if path not in kept:
                parent = os.path.dirname(path)
                if is_folder_beneath(folder, parent):
                    kept.add(layers.mark(folder, parent, layers.DELETED + os.path.basename(path)))
            elif is_folder_beneath(folder, path):  # podman lists a folder that was made anew as deleted
                kept.add(layers.mark(folder, path, layers.OPAQUE))
        for parent, folders, files in os.walk(folder):
            for name in folders + files:
                if f"{parent}/{name}".removeprefix(str(folder)) not in kept:
                    remove(Path(parent, name))

    def _is_listed(self, *options: str) -> bool:
        return bool(self._engine.call("ps", "--quiet", *options, "--filter", f"name={self._name}").strip())

    def alive(self) -> bool:
        return bool(self._record.engine) and self._folder.exists() and self._is_listed()

    def _connect(self, job: str) -> Channel:
        words = ["exec", "--interactive"]
        user = self._record.user if self._user is None else self._user
        if user:
            words.append(f"--user={user}")
        return _Client([*self._engine.command, *words, self._name, "/bin/sh", "-c", RECEIVE])

    def _end(self) -> None:
        if self._record.engine and self._folder.exists():
            with contextlib.suppress(WaypostError):
                self._reclaim()
            self._remove()
        self._dismiss_watchdog()

    def _remove(self) -> None:
        wait_while_busy(self._try_to_remove, PATIENCE_SECONDS, busy=_StillThere, poll=0.1)
        self._dismiss_watchdog()

    def _try_to_remove(self) -> None:
        try:
            self._engine.call(*self._engine.removal(self._name))
        except RuntimeUnavailable as error:  # it is gone, or another process is removing it
            if self._is_listed("--all"):
                raise _StillThere(*error.args) from None

    def _dismiss_watchdog(self) -> None:
        if watchdog := self._watchdog:
            self._watchdog = None
            _watched.discard(watchdog)
            assert watchdog.stdin
            with contextlib.suppress(OSError), watchdog.stdin as lifeline:
                lifeline.write(b"\n")
            watchdog.wait()


class AnyContainer(Container):
    """podman if it is installed, else docker."""

    is_alias = True


class Podman(Container):
    @classmethod
    def engine(cls) -> Engine:
        return Engine.find(["podman"])


class Docker(Container):
    @classmethod
    def engine(cls) -> Engine:
        return Engine.find(["docker"])


class GVisor(Container):
    """podman is told of `runsc` with every command; docker knows it by name."""

    remedy = "Check that podman or docker works; docker must also be told of gVisor, by `runsc install`."
    _kernel = "gVisor's kernel"
    _shows_cgroups = False

    @classmethod
    def engine(cls) -> Engine:
        engine = Engine.find()
        if engine.name != "podman":
            return engine
        runsc = shutil.which("runsc")
        if not runsc:
            raise RuntimeUnavailable("gVisor is not installed. Install it: `apt-get install runsc`.")
        return Engine([*engine.command, "--runtime", runsc])

    def _engine_for(self, spec: Spec) -> Engine:
        if spec.limits.pids:
            raise RuntimeUnavailable('gVisor cannot enforce a pid limit. Use the runtime "oci", or drop the limit.')
        engine = self.engine()
        if engine.name == "podman" and not spec.network:
            return Engine([*engine.command, "--runtime-flag", "network=none"])
        return engine

    def _runtime_options(self) -> list[str]:
        if self._engine.name == "podman":
            return []
        return ["--runtime", "runsc"]


_watched: set[subprocess.Popen[bytes]] = set()  # were one collected, its pipe would close as if we had died


def _check_layers(spec: Spec, shared: list[str]) -> None:
    for layer in filter(None, (spec.layer, spec.persist.get("/"))):
        for path in shared:
            if is_folder_beneath(layer, path):
                raise RuntimeUnavailable(
                    f"In a container the host's {path} cannot be changed, and a layer changes it. "
                    "Use bubblewrap, or an image as the base."
                )


def _limit_options(limits: Limits) -> list[str]:
    words = []
    if limits.memory:
        words += [f"--memory={limits.memory}", f"--memory-swap={limits.memory}"]
    if limits.pids:
        words.append(f"--pids-limit={limits.pids}")
    if limits.cpus:
        words.append(f"--cpus={limits.cpus}")
    return words


def _mount_option(bind: Mount) -> str:
    """The engines read it as a line of CSV."""
    fields = ["type=bind", f"source={bind.source}", f"target={bind.target}"]
    if not bind.writable:
        fields.append("readonly")
    return ",".join('"' + field.replace('"', '""') + '"' for field in fields)


def _listed(paths: list[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


class _Client(Channel):
    def __init__(self, command: list[str]) -> None:
        their_stdin, stdin = os.pipe()
        stdout, their_stdout = os.pipe()
        stderr, their_stderr = os.pipe()
        super().__init__(stdin, stdout, stderr)
        try:
            self._process = subprocess.Popen(
                command, stdin=their_stdin, stdout=their_stdout, stderr=their_stderr, start_new_session=True
            )
        except BaseException:
            super().close()
            raise
        finally:
            for descriptor in (their_stdin, their_stdout, their_stderr):
                os.close(descriptor)

    def close(self) -> None:
        """The client would wait for background processes too. They outlive it."""
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        super().close()


def attainable_ulimits() -> list[str]:
    """podman asks for limits that it may not have the right to raise ours to, as inside a CI machine's container."""
    if sys.platform != "linux":  # there it runs in a machine of its own
        return []
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    ours = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    asked = {"nofile": 1 << 20, "nproc": int(Path("/proc/sys/kernel/pid_max").read_text())}  # podman takes these itself
    lower = {name: min(most, asked[name]) for name, most in ours.items() if 0 < most < 1 << 20}
    return [f"--ulimit={name}={most}:{most}" for name, most in lower.items()]
