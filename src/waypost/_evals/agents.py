"""The three kinds of agent that an attempt can run: a command, the user's function, or a model."""

from __future__ import annotations

import inspect
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from blake3 import blake3

from waypost._base.codec import encode
from waypost._base.errors import RunPaused, UsageError, WaypostError, describe
from waypost._base.modules import load_module
from waypost._effects.tools import Tool
from waypost._episodes.episode import Episode
from waypost._episodes.services import shell
from waypost._evals.suite import MOST_COMMAND_BYTES, AgentSpec, Task
from waypost._runs.options import check_positive
from waypost._runtimes.sandbox import Result

_KEPT_BYTES = 1 << 20  # of each stream of a command: its end


class SandboxFailed(BaseException):
    """Not an `Exception`, which the ledger would record as the command's result, for every retry to be given."""


class Attempt:
    """What an agent's function gets beside its `Run`.

    `task` is the task's id, `number` counts its attempts from 1, `metadata` is the task's, and `options` the
    agent's. `tools` are `shell` and the file tools, which run in the sandbox.
    """

    def __init__(self, episode: Episode, task: Task, number: int, options: dict[str, Any]) -> None:
        self.task, self.number, self.metadata, self.options = task.id, number, task.metadata, options
        self.tools = episode.tools()
        self._episode, self._env = episode, {"WAYPOST_TASK": task.id, "WAYPOST_ATTEMPT": str(number)}
        self._asked: Counter[str] = Counter()

    def __repr__(self) -> str:
        return f"<Attempt {self.number} at {self.task}>"

    def exec(self, command: str, *, timeout: float | None = None, name: str | None = None) -> Result:
        """Run a shell command in the sandbox, between two checkpoints. The result has `code`, `stdout` and `stderr`.

        After a crash your function is called again from its start. A command that finished is not run again: it
        gives its recorded result when asked for with the same messages and state as then, or by the same `name`.
        """
        check_positive("timeout", timeout)
        if not isinstance(command, str) or "\0" in command or len(command.encode()) > MOST_COMMAND_BYTES:
            raise UsageError(f"A command is text of up to {MOST_COMMAND_BYTES:,} bytes, without NUL. Use a file.")
        run, session = self._episode.run, self._episode._session
        if session.running or session.open:  # inside a tool's call, which has checkpoints of its own
            return self._run(command, timeout)
        if name is None:
            place = blake3(encode([run.turn, len(session.fold.messages), run.state, command])).hexdigest(16)
            self._asked[place] += 1
            name = f"{place}.{self._asked[place]}"
        return self._perform(name, command, timeout)

    async def aexec(self, command: str, *, timeout: float | None = None, name: str | None = None) -> Result:
        """As `exec`, for an async function."""
        from waypost._runs.aio import off_loop

        return await off_loop(lambda: self.exec(command, timeout=timeout, name=name))

    def _perform(self, name: str, command: str, timeout: float | None = None, *, merge: bool = False) -> Result:
        def exec(command: str) -> list[Any]:
            """Run a command."""
            try:
                result = self._run(command, timeout, merge=merge)
            except (WaypostError, OSError) as error:
                raise SandboxFailed(describe(error)) from error
            return [result.code, result.stdout[-_KEPT_BYTES:], result.stderr[-_KEPT_BYTES:]]

        return Result(*self._episode.run.perform(name, Tool(exec, effect="workspace"), command=command))

    def _run(
        self, command: str, timeout: float | None, *, merge: bool = False, poll: Callable[[], None] = lambda: None
    ) -> Result:
        session, sandbox = self._episode._session, self._episode._live()
        until = min(time.time() + (timeout or float("inf")), session.fold.setup.deadline or float("inf"))

        def give_up() -> bool:
            poll()
            return time.time() > until

        result = sandbox.exec(shell(command), env=self._env, merge=merge, give_up=give_up)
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


def act(spec: AgentSpec, episode: Episode, task: Task, number: int, draining: Callable[[], bool]) -> Result | None:
    """Let the agent work until it is done. Only a command has a result."""
    attempt, run = Attempt(episode, task, number, spec.options), episode.run
    if spec.command:
        attempt._env["WAYPOST_GOAL"] = task.goal
        if spec.checkpoint_seconds:
            save = _saver(episode, spec.checkpoint_seconds, draining)
            return attempt._run(spec.command, None, merge=True, poll=save)
        return attempt._perform(blake3(spec.command.encode()).hexdigest(16), spec.command, merge=True)
    if spec.function:
        if inspect.iscoroutinefunction(function := load_function(spec.function)):
            import asyncio

            from waypost._runs.aio import AsyncRun

            asyncio.run(function(AsyncRun(run), attempt))
        else:
            function(run, attempt)
        return None
    from waypost._agent.agent import Agent

    assert spec.model
    agent = Agent(spec.model, reply_tokens=spec.reply_tokens, model_options=spec.options)
    run._session.drive_with(spec.model)
    unattended = [tool for tool in run.working.tools if not tool._asks]  # a question would get no answer
    for _ in agent._loop(run, [*attempt.tools, *unattended]):
        pass
    return None


def _saver(episode: Episode, seconds: float, draining: Callable[[], bool]) -> Callable[[], None]:
    def save_if_due() -> None:
        if draining():
            raise RunPaused("Its worker is draining.")
        if time.time() - episode._session.saved_at >= seconds:
            episode._live().flush()
            episode.run.checkpoint()

    return save_if_due
