"""The three kinds of agent that an attempt can run: a command, the user's function, or a model."""

from __future__ import annotations

import inspect
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from blake3 import blake3

from waypost._base.codec import encode
from waypost._base.errors import RunPaused, UsageError, WaypostError, describe
from waypost._base.modules import load_module
from waypost._effects.access import asks_user
from waypost._effects.tools import Tool
from waypost._episodes import uploads
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.services import shell
from waypost._episodes.tools import sandbox_tools
from waypost._evals import harbor_trial
from waypost._evals.suite import MOST_COMMAND_BYTES, NOP, ORACLE, AgentSpec, Task
from waypost._runs.api.run import Run
from waypost._runs.options import check_positive
from waypost._runtimes.outages import outages
from waypost._runtimes.sandbox import ExecResult

if TYPE_CHECKING:
    from waypost._evals.through_gateway import ModelAccess

_KEPT_BYTES = 1 << 20  # of each stream of a command: its end


class SandboxFailed(BaseException):
    """Not an `Exception`, which the ledger would record as the command's result, for every retry to be given."""


class Attempt:
    """What an evaluation gives an agent's function beside its `Run`: `def solve(run, attempt)`.

    Attributes:
        task: The task's id.
        number: Which attempt at that task this is, from 1.
        metadata: The task's `metadata` table.
        options: The agent's `options` table.
        tools: `shell` and the file tools, which run in the sandbox.
    """

    def __init__(self, episode: OwnedEpisode, task: Task, number: int, options: dict[str, Any]) -> None:
        self.task = task.id
        self.number = number
        self.metadata = task.metadata
        self.options = options
        self.tools = sandbox_tools(episode)
        self._episode = episode
        self._commands = _Commands(episode, task, number)
        self._asked: Counter[str] = Counter()

    def __repr__(self) -> str:
        return f"<Attempt {self.number} at {self.task}>"

    def exec(self, command: str, *, timeout: float | None = None, name: str | None = None) -> ExecResult:
        """Run a shell command in the sandbox, between two checkpoints.

        After a crash your function is called again from its start. A command that finished is not run again: it
        gives its recorded result when asked for with the same messages and state as then.

        Args:
            command: The shell line.
            timeout: Seconds after which it is ended. The result's `code` is then None.
            name: Find the recorded result by this name, whatever the messages and state are.
        """
        check_positive("timeout", timeout)
        if not isinstance(command, str) or "\0" in command or len(command.encode()) > MOST_COMMAND_BYTES:
            raise UsageError(f"A command is text of up to {MOST_COMMAND_BYTES:,} bytes, without NUL. Use a file.")
        run = self._episode.run
        session = self._episode.session
        if session.running or session.draft.open_calls:  # inside a tool's call, which has checkpoints of its own
            return self._commands.run(command, timeout)
        if name is None:
            place = blake3(encode([run.turn, len(session.fold.messages), run.state, command])).hexdigest(16)
            self._asked[place] += 1
            name = f"{place}.{self._asked[place]}"
        return self._commands.perform(name, command, timeout)

    async def aexec(self, command: str, *, timeout: float | None = None, name: str | None = None) -> ExecResult:
        """As `exec`, for an async function."""
        from waypost._runs.calls.async_drive import off_loop

        return await off_loop(lambda: self.exec(command, timeout=timeout, name=name))


class _Commands:
    """Runs an attempt's commands in its sandbox, within its time limit."""

    def __init__(self, episode: OwnedEpisode, task: Task, number: int) -> None:
        self._episode = episode
        self.env = {"WAYPOST_TASK": task.id, "WAYPOST_ATTEMPT": str(number)}

    def perform(self, name: str, command: str, timeout: float | None = None, *, merge: bool = False) -> ExecResult:
        """Through the ledger, so that a retry gets the recorded result."""

        def exec(command: str) -> list[Any]:
            """Run a command."""
            try:
                result = self.run(command, timeout, merge=merge)
            except (WaypostError, OSError) as error:
                raise SandboxFailed(describe(error)) from error
            return [result.code, result.stdout[-_KEPT_BYTES:], result.stderr[-_KEPT_BYTES:]]

        return ExecResult(*self._episode.run.perform(name, Tool(exec, effect="workspace"), command=command))

    def run(
        self, command: str, timeout: float | None, *, merge: bool = False, must_end: Callable[[], bool] = lambda: False
    ) -> ExecResult:
        session = self._episode.session
        sandbox = self._episode.live_sandbox()
        # By a clock that stands during an outage.
        timed_out_at = time.time() - outages.seconds() + (timeout or float("inf"))
        until = min(timed_out_at, session.fold.setup.deadline or float("inf"))

        def give_up() -> bool:
            return must_end() or time.time() - outages.seconds() > until

        result = sandbox.exec(shell(command), env=self.env, merge=merge, give_up=give_up)
        sandbox.flush()
        return result


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    function = getattr(load_module(file, "agent file"), name, None)
    if not callable(function):
        raise UsageError(f"The agent file {file} has no function {name}. Correct the agent's key 'function'.")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise UsageError(f"{name} in {file} must take two arguments. Write `def {name}(run, attempt)`.") from None
    return function  # type: ignore[no-any-return]


class Setting(NamedTuple):
    """What an agent works with."""

    episode: OwnedEpisode
    task: Task
    number: int
    draining: Callable[[], bool]
    given: Mapping[str, str]  # values for the task's variables
    access: ModelAccess | None  # for a command that can have a model


def act(spec: AgentSpec, setting: Setting) -> ExecResult | None:
    """Let the agent work until it is done. Only a command has a result."""
    episode = setting.episode
    if spec.name == NOP:
        return None
    if spec.name == ORACLE:
        return _solve(episode, setting.task, setting.number, setting.given)
    if spec.command or spec.is_foreign:
        return _run_command(spec, setting)
    if spec.function:
        attempt = Attempt(episode, setting.task, setting.number, spec.options)
        _call_function(load_function(spec.function), episode.run, attempt)
    else:
        _drive_model(spec, episode)
    return None


def _run_command(spec: AgentSpec, setting: Setting) -> ExecResult:
    commands = _Commands(setting.episode, setting.task, setting.number)
    commands.env["WAYPOST_GOAL"] = setting.task.goal
    save = _saver(setting.episode, spec.checkpoint_seconds, setting.draining) if spec.checkpoint_seconds else None

    def run(command: str, env: Mapping[str, str], must_end: Callable[[], bool]) -> ExecResult:
        def poll() -> bool:
            if save:
                save()
            return must_end()

        commands.env |= env
        return commands.run(command, None, merge=True, must_end=poll)

    if setting.access:
        return setting.access.run(run)
    assert spec.command
    if save:
        return run(spec.command, {}, lambda: False)
    return commands.perform(blake3(spec.command.encode()).hexdigest(16), spec.command, merge=True)


def _solve(episode: OwnedEpisode, task: Task, number: int, given: Mapping[str, str]) -> ExecResult:
    assert task.solution
    commands = _Commands(episode, task, number)
    command = task.solution
    if task.harbor:
        uploads.lay_over(episode.live_sandbox(), "/solution", task.solution_files)
        commands.env["DEBIAN_FRONTEND"] = "noninteractive"
        commands.env |= harbor_trial.resolved(task.harbor.solution_env, given, task.id)
        command = harbor_trial.through_bash(command)
    return commands.perform(ORACLE, command, merge=True)


def _call_function(function: Callable[..., Any], run: Run, attempt: Attempt) -> None:
    if inspect.iscoroutinefunction(function):
        import asyncio

        from waypost._runs.api.aio import AsyncRun

        asyncio.run(function(AsyncRun(run), attempt))
    else:
        function(run, attempt)


def _drive_model(spec: AgentSpec, episode: OwnedEpisode) -> None:
    from waypost._agent.loop import Loop, LoopSettings
    from waypost._agent.models import Provider

    assert spec.model
    options = dict(spec.options)
    provider_tools = options.pop("tools", None) or []
    settings = LoopSettings(model=Provider(spec.model), model_options=options, reply_tokens=spec.reply_tokens)
    unattended = [tool for tool in episode.run.working.tools if not asks_user(tool)]  # a question would get no answer
    loop = Loop(episode.run, settings)
    loop.review_last_reply()
    for _ in loop.events([*sandbox_tools(episode), *unattended, *provider_tools]):
        pass


def _saver(episode: OwnedEpisode, seconds: float, draining: Callable[[], bool]) -> Callable[[], None]:
    def save_if_due() -> None:
        if draining():
            raise RunPaused("Its worker is draining.")
        if time.time() - episode.session.draft.saved_time >= seconds:
            episode.live_sandbox().flush()
            episode.run.checkpoint()

    return save_if_due
