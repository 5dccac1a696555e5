"""The built-in `shell` tool."""

from __future__ import annotations

import time

from waypost._base.errors import ToolFailed
from waypost._base.text import clip
from waypost._effects.access import make_unheld
from waypost._effects.tools import AnyTool, Call, Tool
from waypost._runs.access import session_of
from waypost._runs.calls.outcomes import FailedCommands
from waypost._runs.session.session import Session
from waypost._runtimes.interface import CommandRunner, Finished

DEFAULT_SECONDS = 600
_STOP_GRACE_SECONDS = 5  # for a command to finish once the run has been told to stop
_STARTUP_SECONDS = 1


def shell_tool(runtime: CommandRunner, *, approve: bool) -> AnyTool:
    def shell(call: Call, command: str, background: bool = False, timeout: float = DEFAULT_SECONDS) -> str | bytes:
        """Run a shell command in the workspace; returns its output.

        Args:
            background: Leave it running, as for a dev server, until the run ends.
            timeout: Seconds after which it is ended.
        """
        if "\0" in command or len(command.encode(errors="replace")) > 100_000:
            raise ToolFailed("A command is at most 100,000 bytes, without NUL. Put long text in a file.")
        if background:
            finished = runtime.start(command, seconds=_STARTUP_SECONDS)
            if finished.code is None:
                _remember(session_of(call), command)
                return b"[running in the background]\n" + finished.output
            return _report(call, finished)
        limit = time.monotonic() + timeout
        stop_at = float("inf")

        def give_up() -> bool:
            nonlocal stop_at
            if call.cancelled:
                stop_at = min(stop_at, time.monotonic() + _STOP_GRACE_SECONDS)
            return time.monotonic() > min(limit, stop_at)

        finished = runtime.run(command, give_up=give_up)
        if finished.left_running:
            _remember(session_of(call), command)
        why = "the run was stopping" if stop_at < limit else f"it passed its time limit of {timeout:g} s"
        return _report(call, finished, f"interrupted: {why}")

    if runtime.sealed:
        return Tool(shell, effect="workspace", approve=approve)
    made = Tool(shell, effect="external", on_doubt="tell", approve=approve)
    make_unheld(made)
    return made


def _remember(session: Session, command: str) -> None:
    """So that the next owner can say that it is gone."""
    with session.lock:
        earlier = session.fold.progress.background[-19:]
        session.draft.set_background([*earlier, clip(session.secrets.hide(command), 100)])


def _report(call: Call, finished: Finished, if_unfinished: str = "") -> bytes | str:
    if finished.code == 0:
        return finished.output or "(no output)"
    if session := session_of(call):  # a call that a test has made has none
        session.memos[FailedCommands].add(call.id)
    note = if_unfinished if finished.code is None else f"exit code {finished.code}"
    return f"[{note}]\n".encode() + finished.output
