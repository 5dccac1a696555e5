"""A running sandbox. Each runtime supplies a way in, a way to end it, and its writable layer."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import msgspec
from msgspec import Struct

from waypost._base.errors import SandboxGone, UsageError, WaypostError, warn
from waypost._runtimes.folders import remove
from waypost._runtimes.interface import Finished, Output, last_words
from waypost._runtimes.jobs import END_JOB, KILLED, Channel, SandboxJob, Sink
from waypost._runtimes.spec import Spec, check_env

if TYPE_CHECKING:
    from waypost._runtimes.engines import Engine

RECORD = "sandbox.json"
HOSTED_RECORD = 2  # the version of a record that an older release must refuse, since it could not end the sandbox
PATIENCE_SECONDS = 60
_SHELL = '[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0"'


class NoSuchUser(UsageError):
    """A command was to run as a user that the sandbox does not have."""


class ExecResult(Struct):
    """How a command in a sandbox ended, and what it printed.

    Attributes:
        code: Its exit code. None if it was given up, as at a time limit.
        stdout: Its standard output.
        stderr: Its standard error.
        left_running: Whether processes that it started have outlived it.
    """

    code: int | None
    stdout: bytes = b""
    stderr: bytes = b""
    left_running: bool = False


class Record(Struct, kw_only=True):
    """All that another process needs to use a sandbox or to end it. Written before the sandbox starts."""

    version: int = 1
    runtime: str
    label: str
    workdir: str
    isolation: str = ""
    kept_layer: str | None = None
    mounted: list[str] = []  # paths that are no part of the writable layer
    overlays: list[str] = []  # where each overlay file system is, outermost first
    engine: list[str] = []
    reclaimed: list[str] = []  # folders whose files are handed back to the user
    user: str = ""  # of commands, unless that is the runtime's own choice
    # The rest is for a hosted sandbox.
    owner: str = ""
    is_ordered: bool = False  # the service may have been asked for it
    handle: str = ""  # the service's id for it, once that is known
    inode: int = 0  # of the folder that holds this record
    idle_seconds: int = 0


class Sandbox(ABC):
    """Each runtime has a subclass of this one, from `registry`. It is made anew, from the record, in each process."""

    enforceable: ClassVar[tuple[str, ...]] = ()  # the fields of `Limits` that it can enforce
    limits_need_trial: ClassVar[bool] = False  # whether it can depends on the machine, so `doctor` tries each
    is_alias: ClassVar[bool] = False  # it stands for other runtimes, so `doctor` tries it only if asked to
    is_hosted: ClassVar[bool] = False  # its sandboxes are rented, and see no folder of this machine
    remedy: ClassVar[str] = "Check how this runtime is installed."  # what `doctor` advises when it does not start
    _patience = PATIENCE_SECONDS  # for an answer from inside

    def __init__(self, folder: Path, record: Record) -> None:
        self._folder = folder
        self._record = record
        self.id = folder.name
        self.label = record.label
        self.runtime = record.runtime

    @classmethod
    def engine(cls) -> Engine:
        """The container engine that fetches images for this runtime."""
        from waypost._runtimes.engines import Engine

        return Engine.find()

    @classmethod
    def probe_without_starting(cls) -> str | None:
        """What `doctor` reports if it can start no sandbox on the host's base here, though others may work."""
        return None

    @classmethod  # noqa: B027
    def check(cls, spec: Spec) -> None:
        """Refuse what can be told to be impossible without starting anything."""

    @classmethod
    def has_own_network(cls) -> bool:
        """Whether it can honour `Spec.own_network` on this machine."""
        return False

    @abstractmethod
    def launch(self, spec: Spec, *, detached: bool) -> None:
        """Complete and save the record, start the sandbox, and return once it takes commands."""

    @abstractmethod
    def alive(self) -> bool: ...

    @abstractmethod
    def _connect(self, job: str) -> Channel:
        """Start a shell inside that runs `jobs.RECEIVE`."""

    @abstractmethod
    def _write_layer(self, folder: Path, thorough: bool) -> None: ...

    @abstractmethod
    def _end(self) -> None:
        """Return once every process is dead."""

    def as_user(self, user: str) -> Self:
        """The same sandbox, for running commands as that user: a name or an id, or "" for the image's own."""
        if user in ("", self._record.user) or (user, self._record.user) == ("root", "0"):
            return self
        raise NoSuchUser(f'The runtime {self.runtime} has one user, which is not {user}. Use the runtime "oci".')

    def listen(self) -> socket.socket | None:
        """A socket of this process that commands can reach at 127.0.0.1. None if the runtime cannot give one."""
        return None

    def as_root(self) -> Self:
        """The same sandbox, for running commands with all the rights that it has."""
        return self

    def let_go(self) -> None:  # noqa: B027
        """This process has no more use for a sandbox that runs on."""

    def _has_died(self) -> bool:
        """Asked often while a job runs, by runtimes whose channels do not tell."""
        return False

    @property
    def isolation(self) -> str:
        return self._record.isolation

    def save(self) -> None:
        """By `json`, which unlike msgspec can write a path that is not UTF-8."""
        draft = self._folder / f"{RECORD}.new"
        draft.write_text(json.dumps(msgspec.structs.asdict(self._record)))
        os.replace(draft, self._folder / RECORD)

    def _gone(self) -> SandboxGone:
        return SandboxGone(f"The sandbox {self.id} has stopped. Start a new one.")

    def exec(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        stdin: bytes | int = b"",
        stdout: Sink | None = None,
        stderr: Sink | None = None,
        merge: bool = False,
        give_up: Callable[[], bool] | None = None,
    ) -> ExecResult:
        """Run a program until it exits; what it leaves in the background lives on.

        Output with no sink is captured. Once `give_up()` is true, the program and all that it started are ended.
        """
        if not argv:
            raise UsageError("There is no command to run. Give one, such as `sh -c 'ls'`.")
        check_env(env or {})
        job = SandboxJob(argv, posixpath.join(self._record.workdir, cwd or "."), env or {}, merge)
        out = Output()
        errors = Output()
        try:
            self._attend(job, stdin, stdout or out.add, stderr or errors.add, give_up or (lambda: False))
        finally:
            if job.code is None or (job.begun and job.cut_off):
                self._end_job(job)
        if job.cut_off and not self.alive():  # it was still dying a moment ago
            raise self._gone()
        return ExecResult(job.code, out.value(), errors.value(), job.left_running)

    def _attend(
        self, job: SandboxJob, stdin: bytes | int, stdout: Sink, stderr: Sink, give_up: Callable[[], bool]
    ) -> None:
        deadline = time.monotonic() + self._patience

        def is_over() -> bool:
            if self._has_died():
                raise self._gone()
            if not job.begun and time.monotonic() > deadline:
                job.code = KILLED
                raise WaypostError(f"The sandbox {self.id} does not answer. Stop it and start a new one.")
            return job.begun and give_up()  # a job that has yet to begin could not be found and ended

        with contextlib.closing(self._connect(job.id)) as channel:
            job.attend(channel, stdin, stdout, stderr, is_over)
        if job.cut_off and not self.alive():
            raise self._gone()
        if not job.begun and b"unable to find user" in job.complaint:  # podman's words, and docker's
            raise NoSuchUser(f"The sandbox has no such user: {last_words(job.complaint)}. Add it to the image.")
        if not job.begun:
            raise WaypostError(f"The sandbox {self.id} took no command: {last_words(job.complaint)}. Restart it.")

    def _end_job(self, job: SandboxJob) -> None:
        killer = SandboxJob(["/bin/sh", "-c", END_JOB + "true", job.id, job.pid], "/", {}, merge=True)
        ignored = Output().add
        deadline = time.monotonic() + self._patience
        attend = self.as_root()._attend  # noqa: SLF001 - self, or a copy of it
        with contextlib.suppress(WaypostError):
            attend(killer, b"", ignored, ignored, lambda: time.monotonic() > deadline)
        if killer.code != 0 and self.alive():  # as when the job has used up the pid limit: it must not run on unseen
            warn(f"A command could not be ended, so the whole sandbox {self.id} was stopped. Start a new one.")
            self._end()

    def must(self, argv: Sequence[str], doing: str, *, stdin: bytes | int = b"", stdout: Sink | None = None) -> None:
        """Run one of our own commands."""
        result = self.as_root().exec(argv, cwd="/", stdin=stdin, stdout=stdout)
        if result.code != 0:
            said = last_words(result.stderr) or f"exit code {result.code}"
            raise WaypostError(f"Could not {doing} in the sandbox: {said}. Check the base and its limits.")

    def flush(self, *, thorough: bool = False) -> None:
        """Bring the folders in `Spec.persist` up to date. Only a `thorough` one sees every write through `mmap`."""
        if self._record.kept_layer:
            if not self._folder.exists():
                raise self._gone()
            self._write_layer(Path(self._record.kept_layer), thorough)

    def stop(self) -> None:
        """End every process, wait until they are gone, and throw the root away."""
        self._end()
        remove(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(self, command: str, *, give_up: Callable[[], bool]) -> Finished:
        """As `CommandRunner.run`."""
        result = self.exec(["/bin/sh", "-c", _SHELL, command], merge=True, give_up=give_up)
        return Finished(result.code, result.stdout + result.stderr, result.left_running)

    def start(self, command: str, *, seconds: float) -> Finished:
        """As `CommandRunner.start`."""
        job = SandboxJob(["/bin/sh", "-c", _SHELL, command], self._record.workdir, {}, merge=True)
        output = Output()
        until = time.monotonic() + seconds
        self._attend(job, b"", output.add, output.add, lambda: time.monotonic() > until)
        return Finished(job.code, output.value(), job.left_running)
