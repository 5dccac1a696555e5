"""`Episode`: the public face of an episode that this process owns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

from waypost._effects.tools import AnyTool
from waypost._episodes.baseline import Baseline
from waypost._episodes.contract import Contract
from waypost._episodes.owned import Listener, OwnedEpisode
from waypost._runtimes.sandbox import ExecResult


class Episode:
    """A run that works in a sandbox made from a baseline. Get one from `Episodes.open`, and use it in a `with`.

    Attributes:
        id: The id of the episode, and of its run.
        run: An ordinary `Run`, for your own loop.
        baseline: The `Baseline` that it was made from.
    """

    def __init__(self, owned: OwnedEpisode) -> None:
        self._owned = owned
        self.id = owned.id
        self.run = owned.run
        self.baseline = Baseline(owned.baseline)

    def __repr__(self) -> str:
        return f"<Episode {self.id}@{self.run.seq} on {self.baseline}>"

    def __enter__(self) -> Self:
        self._owned.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._owned.__exit__(kind, error, trace)

    def close(self) -> None:
        """Let the episode go, and stop it unless its runtime was made to keep running."""
        self._owned.close()

    @property
    def contract(self) -> Contract:
        """Its terms, with the defaults filled in."""
        return self._owned.contract

    @property
    def runtime_id(self) -> str | None:
        """The id of its present runtime, or None if it is not running."""
        return self._owned.runtime_id

    @property
    def workspace(self) -> Path:
        """The workspace's folder on this machine. Links in it are the agent's: do not follow them."""
        return self._owned.workspace

    def start(self) -> None:
        """Make a runtime on the workspace and wait for its services, unless one is running."""
        self._owned.start()

    def stop(self) -> int:
        """Let the processes end, checkpoint, and throw the runtime away. Returns the SEQ."""
        return self._owned.stop()

    def reset(self) -> None:
        """Start again from the baseline: a new runtime and workspace, and the run's first context and state."""
        self._owned.reset()

    def detach(self) -> int:
        """Stop, take the files off this machine, and close, so that any machine can attach. Returns the SEQ."""
        return self._owned.detach()

    def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes | str | int = b"",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> ExecResult:
        """Run a command in the workspace, then checkpoint. Background processes live until the episode stops.

        Args:
            command: A shell line, or a program and its arguments.
            stdin: Its input: bytes, text or a file descriptor.
            env: Variables to add to the baseline's.
            timeout: Seconds after which it is ended. The result's `code` is then None.
            on_stdout: Gets the output as it comes, in place of the result's `stdout`.
            on_stderr: The same, for `stderr`.
        """
        return self._owned.exec(
            command, stdin=stdin, env=env, timeout=timeout, on_stdout=on_stdout, on_stderr=on_stderr
        )

    def tools(self) -> list[AnyTool]:
        """`shell` and the file tools, all running inside the sandbox: for `run.advance` and `run.request`."""
        from waypost._episodes.tools import sandbox_tools

        return sandbox_tools(self._owned)

    def changes(self) -> list[str]:
        """The workspace's paths that differ from the baseline's, as of the last checkpoint.

        A path that snapshots leave out counts as changed, since nothing shows that it is not.
        """
        return self._owned.changes()
