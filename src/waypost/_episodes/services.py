"""A baseline's services inside a sandbox, and its fixtures outside one."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import time
from pathlib import Path

from waypost._base.errors import OutsideFailed, SandboxGone, WaypostError, warn
from waypost._base.retry import backoff
from waypost._base.secrets import Secrets
from waypost._base.text import clip
from waypost._episodes.recipe import Outside, Recipe, Service
from waypost._runtimes.host import HostRuntime
from waypost._runtimes.sandbox import ExecResult, Sandbox

LOGS = "/tmp/waypost-services"
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_PROCESSES = (
    'for file in $(grep -ls WAYPOST_JOB= /proc/[0-9]*/environ); do grep -Ls "WAYPOST_JOB=$WAYPOST_JOB" $file; done; '
    "echo --; cat /proc/[0-9]*/stat 2>/dev/null"
)


def shell(command: str) -> list[str]:
    return ["/bin/sh", "-c", command]


def run_for(sandbox: Sandbox, command: str, seconds: float) -> ExecResult:
    until = time.monotonic() + seconds
    return sandbox.exec(shell(command), merge=True, give_up=lambda: time.monotonic() > until)


def last_words(output: bytes, secrets: Secrets) -> str:
    """The end of a command's output, as a clause for a one-line error."""
    text = " ".join(secrets.hide(output)[-2000:].decode(errors="replace").split())
    return f", saying: {text[-400:].rstrip('.')}" if text else ""


def start_services(sandbox: Sandbox, recipe: Recipe, secrets: Secrets) -> None:
    """One after another, each once the one before it is ready."""
    for service in recipe.services:
        file = f"{LOGS}/{service.name}"
        launch = f"(/bin/sh -c {shlex.quote(service.command)}; echo $? >{file}.exit) >{file}.log 2>&1 </dev/null &"
        sandbox.exec(shell(f"mkdir -p {LOGS}; {launch}"))
        if problem := _wait_until_ready(sandbox, service, file):
            log = sandbox.exec(["cat", f"{file}.log"]).stdout
            raise WaypostError(
                f"The service {service.name} {problem}{last_words(log, secrets)}. Correct it in the baseline."
            )


def _wait_until_ready(sandbox: Sandbox, service: Service, file: str) -> str:
    until = time.monotonic() + service.ready_seconds
    looks = 0
    while service.ready and run_for(sandbox, service.ready, until - time.monotonic()).code != 0:
        # Exit code 0 is how a program that puts itself in the background returns.
        code = sandbox.exec(["cat", f"{file}.exit"]).stdout.strip()
        if code not in (b"", b"0"):
            return f"exited with {clip(code.decode(errors='replace'), 10)}"
        if time.monotonic() > until:
            return f"was not ready within {service.ready_seconds:g} s"
        looks += 1
        _pause_after(looks)
    return ""


def _pause_after(looks: int) -> None:
    time.sleep(backoff(looks, first=0.005, longest=0.25))


def wind_down(sandbox: Sandbox, recipe: Recipe) -> None:
    """Give databases and browsers the chance to write what they hold in memory."""
    try:
        _ask_to_exit(sandbox, recipe)
    except SandboxGone:
        raise
    except WaypostError:  # an agent can break its own root, and its files are still to be saved and judged
        warn(f"The sandbox {sandbox.id} takes no more commands, so its processes are killed.")


def _ask_to_exit(sandbox: Sandbox, recipe: Recipe) -> None:
    for service in reversed(recipe.services):
        if service.stop and run_for(sandbox, service.stop, recipe.stop_seconds).code != 0:
            warn(f"The stop command of the service {service.name} failed, so the service is ended by a signal.")
    until = time.monotonic() + recipe.stop_seconds
    known: set[int] = set()
    asked: set[int] = set()
    for looks in itertools.count(1):
        processes = _started_by_commands(sandbox, known)
        if not processes or time.monotonic() >= until:
            return
        # A program ends its own helpers, in the order that it needs. A shell does not.
        heads = {pid for pid, (_, parent) in processes.items() if processes.get(parent, ("sh",))[0] in _SHELLS}
        if kills := [f"kill -{_polite_signal(processes[pid][0])} {pid}" for pid in heads - asked]:
            run_for(sandbox, "; ".join(kills), recipe.stop_seconds)
        known = set(processes)
        asked = asked | heads
        _pause_after(looks)


def _polite_signal(program: str) -> str:
    """At SIGTERM, Chromium leaves in haste and loses its latest cookies."""
    return "INT" if program.startswith(("chrom", "headless_shell", "msedge")) else "TERM"


def _started_by_commands(sandbox: Sandbox, known: set[int]) -> dict[int, tuple[str, int]]:
    """Each one's name and parent: those that a job's variable marks, and their descendants and sessions."""
    marks, _, stats = run_for(sandbox, _PROCESSES, 30).stdout.decode(errors="replace").partition("--\n")
    found = known | {int(pid) for pid in re.findall(r"^/proc/(\d+)/", marks, re.MULTILINE)}
    rows = re.findall(r"^(\d+) \((.*)\) [^Z] (\d+) \d+ (\d+) ", stats, re.MULTILINE)
    table = {int(pid): (name, int(parent), int(session)) for pid, name, parent, session in rows}
    sessions = {session for pid, (_, _, session) in table.items() if pid in found} - {table.get(1, ("", 0, 0))[2]}
    while True:
        related = {pid for pid, (_, parent, session) in table.items() if parent in found or session in sessions}
        if related <= found:
            break
        found |= related
    return {pid: table[pid][:2] for pid in found & table.keys()}


def run_outside(outside: Outside, step: str, episode: str, tag: str, secrets: Secrets) -> None:
    """Run the host commands of one step: `reset`, `check` or `dirty`."""
    for index, command in enumerate(getattr(outside, step)):
        if not os.path.isdir(outside.folder):
            raise WaypostError(f"The baseline's outside commands run in {outside.folder}, which is gone. Restore it.")
        until = time.monotonic() + outside.seconds
        with contextlib.closing(HostRuntime(Path(outside.folder), tag)) as host:
            line = f"export WAYPOST_EPISODE={shlex.quote(episode)}\n{command}"
            finished = host.run(line, give_up=lambda: time.monotonic() > until)  # noqa: B023
        if finished.code != 0:
            how = f"took over {outside.seconds:g} s" if finished.code is None else f"exited with {finished.code}"
            raise OutsideFailed(
                f"`outside.{step}[{index}]` ({clip(command, 80)}) {how}{last_words(finished.output, secrets)}. "
                "Put the outside fixture right."
            )
