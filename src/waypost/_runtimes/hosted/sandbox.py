"""A `Sandbox` on top of any `Runtime`."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import asdict, replace

from waypost._base import faults
from waypost._base.errors import RuntimeUnavailable, SandboxGone, SandboxLost, UsageError, WaypostError, warn
from waypost._base.machine import host_name
from waypost._runtimes.folders import locked
from waypost._runtimes.hosted.commands import JOBS, RemoteJob
from waypost._runtimes.hosted.link import INSIDE, Link, failing_as, keys_of
from waypost._runtimes.hosted.protocol import Runtime, SandboxRequest, SnapshotRuntime
from waypost._runtimes.hosted.workspace import RemoteWorkspace
from waypost._runtimes.interface import last_words
from waypost._runtimes.jobs import PRIVATE, Channel, SandboxJob, Sink, exports
from waypost._runtimes.outages import outages
from waypost._runtimes.sandbox import HOSTED_RECORD, Record, Sandbox
from waypost._runtimes.spec import DEFAULT_ENV, Spec

# The labels of a sandbox, by which `gc` tells whose it is and whether it is needed.
OWNER = "waypost_owner"
SANDBOX = "waypost_sandbox"
RUN = "waypost_run"
EPISODE = "waypost_episode"
MACHINE = "waypost_machine"

_IDLE = "WAYPOST_IDLE_SECONDS"
_USUAL_IDLE_SECONDS = 900
_LONGEST_IDLE_SECONDS = 48 * 3600
_NEEDS = "GNU find, tar and coreutils, and gzip, grep and setsid"
_PREPARE = (
    f"mkdir -p {JOBS} {PRIVATE} && chmod 700 {INSIDE} && : >{INSIDE}/scope.sh || exit 65; "
    "{ find / -maxdepth 0 -printf '' && tar --version | grep 'GNU tar' && cut -z -f 1 && "
    "comm -z /dev/null /dev/null && xargs -0r && command -v gzip && setsid -f true; } "
    "</dev/null >/dev/null 2>&1 || exit 66"
)


@cache
def sandbox_class(kind: Any) -> type[HostedSandbox]:
    runtime = kind()
    if not isinstance(runtime, Runtime):
        lacking = [name for name in vars(Runtime) if not name.startswith("_") and not hasattr(runtime, name)]
        raise TypeError(f"it is not a Sandbox class, and to be a Runtime it lacks {', '.join(lacking)}")
    return type(kind.__name__, (HostedSandbox,), {"kind": kind, "enforceable": tuple(runtime.limits)})


@cache
def _runtime_in(kind: type[Runtime], pid: int) -> Runtime:
    """A forked process must not share its parent's connections."""
    return kind()


class HostedSandbox(Sandbox):
    """After any failure the sandbox is given up, so this machine's folders are always as of a whole transfer."""

    kind: ClassVar[type[Runtime]]
    is_hosted = True
    remedy = "Check the runtime's key, and that its service can be reached."

    def __init__(self, folder: Path, record: Record) -> None:
        super().__init__(folder, record)
        self._keys = {name: os.fsencode(key) for name, key in keys_of(self.service()).items()}
        self._workspace = RemoteWorkspace(folder, list(self._keys.values()))
        self._finished_jobs: list[str] = []
        self._has_ended = False
        self._let_go: threading.Event | None = None

    @classmethod
    def service(cls) -> Runtime:
        return _runtime_in(cls.kind, os.getpid())

    @classmethod
    def asking(cls, what: str) -> contextlib.AbstractContextManager[None]:
        return failing_as(RuntimeUnavailable, cls.service(), what, cls.remedy)

    @classmethod
    def has_own_network(cls) -> bool:
        return True

    @classmethod
    def check(cls, spec: Spec) -> None:
        name = spec.runtime
        if spec.whole_image or spec.base.kind == "rootfs":
            what = "run an image with its entry point" if spec.whole_image else "start from a root file system"
            raise RuntimeUnavailable(f'{name} cannot {what}. Use base = "image:NAME" or "host", or a local runtime.')
        if spec.user:
            raise RuntimeUnavailable(f"{name} runs commands as root, not as the user {spec.user}. Drop `user`.")
        for mount in spec.mounts:
            if mount.writable:
                raise RuntimeUnavailable(
                    f"{name} cannot give the writable mount at {mount.target}, which a linked git worktree needs too. "
                    "Drop the mount, work in a clone, or use a local runtime, as with --runtime bubblewrap."
                )
        for limit, value in asdict(spec.limits).items():
            if value is not None and limit not in cls.enforceable:
                raise RuntimeUnavailable(f"{name} cannot enforce the {limit} limit. Drop it, or use another runtime.")
        for variable, key in keys_of(cls.service()).items():
            if any(key in value for value in spec.env.values()):
                raise _key_refused(variable)
        request = _request_for(spec)
        with cls.asking(f"{name} cannot make this sandbox"):
            cls.service().check(request)

    def launch(self, spec: Spec, *, detached: bool) -> None:
        with outages.running():  # if an agent waits for it, it replaces one that was lost
            self._launch(spec)

    def _launch(self, spec: Spec) -> None:
        """The record, with the labels to look for, is saved before the service is asked for anything."""
        service = self.service()
        record = self._record
        record.version = HOSTED_RECORD
        record.isolation = service.isolation
        record.user = "0"
        record.owner = spec.owner or self.id
        record.inode = self._folder.stat().st_ino
        record.idle_seconds = _idle_seconds()
        self.save()
        labels = self._labels() | {RUN: spec.label, EPISODE: spec.episode, MACHINE: host_name()}
        labels = {name: value for name, value in labels.items() if value}
        request = replace(_request_for(spec), owner=record.owner, labels=labels)
        if isinstance(service, SnapshotRuntime) and spec.snapshot:
            self._create_by_snapshot(service, spec, request)
        else:
            self._create(request)
            self._send_baseline(spec)
        link = self._link()
        # The image's own PATH stays. These come after the snapshot, and go into memory.
        env = {name: value for name, value in DEFAULT_ENV.items() if name != "PATH"} | spec.env
        link.upload(f"{PRIVATE}/env", os.fsencode(exports(env)))
        with link.losing("send the workspace"):
            self._workspace.begin(link, spec)

    def _labels(self) -> dict[str, str]:
        return {OWNER: self._record.owner, SANDBOX: self.id}

    def _create_by_snapshot(self, service: SnapshotRuntime, spec: Spec, request: SandboxRequest) -> None:
        """A baseline's first sandbox is saved before it gets anything of its episode's. Others wait for that."""
        spec.cache.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as waiting:
            with self.asking(f"{self.runtime} could not look for the baseline's snapshot"):
                found = service.find_snapshot(request.owner, spec.snapshot)
                if not found:
                    waiting.enter_context(locked(spec.cache))
                    found = service.find_snapshot(request.owner, spec.snapshot)
            if not found:
                self._create(request)
                self._send_baseline(spec)
                with self.asking(f"{self.runtime} could not save the baseline"):
                    service.snapshot(self._record.handle, request.owner, spec.snapshot)
                return
        self._create(replace(request, snapshot=found))

    def _send_baseline(self, spec: Spec) -> None:
        link = self._link()
        with link.losing("send the baseline"):
            self._workspace.send_baseline(link, spec)

    def _create(self, request: SandboxRequest) -> None:
        self._record.is_ordered = True
        self.save()
        faults.reach("hosted.ordered")
        with self.asking(f"{self.runtime} made no sandbox"):
            handle = self.service().create(request)
        faults.reach("hosted.created")
        self._record.handle = handle
        self.save()
        link = self._link()
        code = link.run(_PREPARE)
        if code:
            lack = {65: "does not run commands as root", 66: f"lacks some of {_NEEDS}"}.get(code, "has no usable shell")
            raise RuntimeUnavailable(f"This sandbox of {self.runtime} {lack}. Use an image such as Debian's.")
        link.upload(f"{INSIDE}/inside.sh", files(__package__).joinpath("inside.sh").read_bytes())

    def _link(self) -> Link:
        """From the first use on, the sandbox is kept from falling idle, as it would while a model thinks."""
        if self._let_go is None:
            self._let_go = threading.Event()
            weakref.finalize(self, self._let_go.set)
            beat = (self.service(), self._record.handle, self._record.idle_seconds / 4, self._let_go)
            threading.Thread(target=_keep_alive, args=beat, name="waypost-keep-alive", daemon=True).start()
        return Link(self.service(), self._record.handle)

    def let_go(self) -> None:
        if self._let_go:
            self._let_go.set()
            self._let_go = None

    def _is_ours(self) -> bool:
        """A copy of a store has copies of its records."""
        with contextlib.suppress(FileNotFoundError):
            return self._folder.stat().st_ino == self._record.inode
        return False

    def alive(self) -> bool:
        if self._has_ended or not self._record.handle or not self._is_ours():
            return False
        try:
            return self.service().is_running(self._record.handle)
        except Exception:  # nothing says that it has ended, and its next use will tell why
            return True

    def _gone(self) -> SandboxGone:
        return SandboxLost(f"The sandbox {self._record.handle} has ended. Carry on from the last checkpoint.")

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[Link]:
        if self._has_ended or not self._is_ours():
            raise self._gone()
        try:
            yield self._link()
        except SandboxLost:
            self._end()
            raise

    def _check_input(self, data: bytes) -> None:
        for variable, key in self._keys.items():
            if key in data:
                raise _key_refused(variable)

    def _attend(
        self, job: SandboxJob, stdin: bytes | int, stdout: Sink, stderr: Sink, give_up: Callable[[], bool]
    ) -> None:
        finished = self._finished_jobs
        self._finished_jobs = []
        job.send_output_to(stdout, stderr)
        with self._in_use() as link:
            self._workspace.push(link)
            RemoteJob(link, job, stdin, self._check_input).attend(give_up, finished)
        self._finished_jobs.append(job.id)
        if not job.begun:
            raise WaypostError(f"The sandbox {self.id} took no command: {last_words(job.complaint)}. Restart it.")

    def _connect(self, job: str) -> Channel:
        raise NotImplementedError("`_attend` needs no channel")

    def flush(self, *, thorough: bool = False) -> None:
        """Bring the workspace home too. Files that are mapped for writing come every time."""
        with self._in_use() as link:
            self._workspace.pull(link)

    def _write_layer(self, folder: Path, thorough: bool) -> None:
        self.flush()

    def _end(self) -> None:
        """A service that cannot be reached must not keep a run from stopping, so that is only a warning."""
        self.let_go()
        if not self._has_ended and self._is_ours():
            self._has_ended = True
            try:
                self._destroy()
            except RuntimeUnavailable as error:
                ending = f"it ends after {self._record.idle_seconds} idle seconds, or at the next `waypost gc`"
                if self._record.handle:
                    warn(f"If the sandbox {self._record.handle} still runs, {ending}. {error}")
                else:  # the order's own failure says why
                    warn(f"If {self.runtime} has made a sandbox for the order that failed, {ending}.")
        if self._is_ours():
            try:
                self._workspace.finish()
            except OSError as error:
                raise WaypostError(
                    f"Only some of the sandbox's changes could be written: {error}. Put that right, and try again."
                ) from None

    def _destroy(self) -> None:
        record = self._record
        service = self.service()
        with self.asking(f"{self.runtime} did not shut it down"):
            if record.handle:
                service.destroy(record.handle)
            elif record.is_ordered:
                for handle in service.find(self._labels()):
                    service.destroy(handle)


def _request_for(spec: Spec) -> SandboxRequest:
    image = spec.base.source if spec.base.kind == "image" else None
    limits = asdict(spec.limits)
    return SandboxRequest(
        owner="", labels={}, image=image, network=spec.network, idle_seconds=_idle_seconds(), **limits
    )


def _idle_seconds() -> int:
    text = os.environ.get(_IDLE, "").strip() or str(_USUAL_IDLE_SECONDS)
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= _LONGEST_IDLE_SECONDS):
        raise UsageError(f"{_IDLE} is {text!r:.40}. Give whole seconds, from 1 to {_LONGEST_IDLE_SECONDS}.")
    return int(text)


def _key_refused(variable: str) -> UsageError:
    return UsageError(f"That would put {variable} into a sandbox, where it could rent others. Leave it out.")


def _keep_alive(service: Runtime, handle: str, seconds: float, let_go: threading.Event) -> None:
    while not let_go.wait(seconds):
        with contextlib.suppress(Exception):  # the next command finds out
            service.keep_alive(handle)
