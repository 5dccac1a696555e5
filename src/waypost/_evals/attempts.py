"""Seeing an attempt through, in a process that may crash, hang or be killed without harm to the others."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from threading import Event
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from waypost._base.errors import RunPaused, UsageError
from waypost._base.retry import backoff
from waypost._episodes import baseline as baselines
from waypost._episodes.folder_policy import secret_values
from waypost._evals.attempt_steps import Assignment
from waypost._evals.first_start import names_a_provider
from waypost._evals.plan import Plan
from waypost._evals.results import make_row
from waypost._evals.suite import AgentSpec
from waypost._runs.access import secrets_of, storage_of
from waypost._runs.api.store import Store

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10  # for an agent to stop by itself at its time limit
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 60


class Ending(NamedTuple):
    error: str = ""
    log: str = ""
    final: bool = False  # no retry could mend it
    late: bool = False


class Worker:
    """Runs one job at a time. Its process starts at the first, and again if it dies.

    Setting `stopping` kills the attempt in hand, and setting `draining` has it leave at its next checkpoint.
    """

    def __init__(
        self, store: Store, agent: AgentSpec, stopping: Event | None = None, draining: Event | None = None
    ) -> None:
        self._store = store
        self._stopping = stopping or Event()
        self._draining = draining or Event()
        self._imports = [sdk for sdk in ("anthropic", "openai") if (agent.own_model or "").startswith(sdk)]
        self._imports += [sdk for sdk in ("runloop_api_client",) if sdk in sys.modules]  # planning has needed it
        if agent.is_foreign or (agent.command and names_a_provider(os.environ)):
            self._imports.append("waypost._evals.through_gateway")
        self._process: subprocess.Popen[bytes] | None = None
        self._drain = contextlib.ExitStack()  # closing it is the request

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(OSError), process:
                pass
        self._drain.close()

    def _start(self) -> subprocess.Popen[bytes]:
        theirs, ours = os.pipe()
        self._drain.callback(os.close, ours)
        words = [sys.executable, "-P", "-m", "waypost._evals.worker", str(theirs), *self._imports]
        try:
            return subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[theirs], start_new_session=True
            )
        finally:
            os.close(theirs)

    def _do(self, job: dict[str, Any], secrets: dict[str, str]) -> Ending:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(job | {"secrets": secrets}).encode() + b"\n")
            process.stdin.flush()
        output = select.poll()  # `select` cannot take the descriptors of a large --jobs
        output.register(process.stdout)
        ending = None
        unread = b""
        until = float("inf")
        while not self._stopping.is_set() and time.monotonic() < until:
            if self._draining.is_set():
                self._drain.close()
            if not output.poll(_POLL_SECONDS * 1000):
                if process.poll() is None:
                    continue
                break
            data = os.read(process.stdout.fileno(), 1 << 16)
            if not data:
                break
            *lines, unread = (unread + data).split(b"\n")
            for message in map(_parsed, lines):
                if "alarm" in message:
                    until = time.monotonic() + (message["alarm"] or float("inf")) + _GRACE_SECONDS
                elif "error" in message:
                    ending = Ending(**message)
                elif "exit" in message:
                    return ending or Ending(_death(message["exit"]))
        self.close()
        self._wait(0)
        return Ending(late=True) if time.monotonic() >= until else Ending(_death(process.returncode))

    def _wait(self, seconds: float) -> None:
        """Raises as soon as no more work is wanted."""
        until = time.monotonic() + seconds
        while not (self._stopping.is_set() or self._draining.is_set()):
            if time.monotonic() >= until:
                return
            time.sleep(_POLL_SECONDS)
        raise RunPaused("The evaluation is stopping. Repeat its command to carry on.")

    def check(self, function: str) -> None:
        """Refuse an agent's function that cannot be loaded."""
        if error := self._do({"check": function}, secrets_to_hide(self._store)).error:
            raise UsageError(error)

    def attempt(
        self, evaluation: str, plan: Plan, task: str, number: int, retries: int, *, runs_alone: bool = False
    ) -> dict[str, Any]:
        """The attempt's row. A retry resumes from the last checkpoint."""
        storage = storage_of(self._store)
        failures = 0
        late = False
        place = {"store": storage.address, "lease_seconds": storage.leases.seconds}
        plan = replace(plan, tasks={task: plan.tasks[task]})
        while True:
            row = make_row(self._store, evaluation, task, number, plan)
            if row["status"] != "error":
                break
            self._wait(0)
            secrets = secrets_to_hide(self._store, baselines.find(storage, plan.tasks[task].baseline).recipe.secrets)
            job = Assignment(evaluation, plan, task, number, failures, late, runs_alone)
            ending = self._do(place | {"attempt": msgspec.to_builtins(job)}, secrets)
            late |= ending.late
            if ending.late or not ending.error:
                continue
            # A service manager's SIGTERM may have reached the attempt too, which is no failure of its own.
            self._wait(0)
            if ending.final or failures == retries:
                row = make_row(self._store, evaluation, task, number, plan)
                if row["status"] == "error":
                    row |= {"reason": ending.error, "log": ending.log}
                break
            failures += 1
            self._wait(backoff(failures, first=_FIRST_BACKOFF_SECONDS, longest=_LONGEST_BACKOFF_SECONDS))
        return row | {"retries": max(failures, row["retries"])}


def secrets_to_hide(store: Store, names: Sequence[str] = ()) -> dict[str, str]:
    """All that an error's text must not hold: the user's, the store's password, and a baseline's `names`."""
    return secrets_of(store) | storage_of(store).secrets | secret_values(list(names), secrets_of(store), required=False)


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return json.loads(line)  # type: ignore[no-any-return]
    except ValueError:
        return {}


def _death(code: int) -> str:
    how = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
    return f"The attempt's process {how}. Check the agent, and the machine's memory."
