"""`Episode`: an episode while this process owns it."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import RunPaused, RunWaiting, UsageError, WaypostError, warn
from waypost._base.machine import host_name
from waypost._base.text import clip, listing
from waypost._effects.ledger import Ledger
from waypost._episodes import folders
from waypost._episodes.baseline import Baseline, bare_spec, store_covers, unpacked
from waypost._episodes.contract import Contract, EpisodeFacts, facts_in, stage_facts
from waypost._episodes.made_folder import MadeFolder, persisted_in, workspace_in
from waypost._episodes.services import run_outside, shell, start_services, wind_down
from waypost._runs.options import check_positive
from waypost._runs.run import Run
from waypost._runs.sandboxed import sandbox_home, sandbox_label, secret_values
from waypost._runtimes import sandboxes
from waypost._runtimes.sandbox import Result, Sandbox
from waypost._runtimes.spec import SandboxGone, Spec
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.scan import SPECIAL

if TYPE_CHECKING:
    from waypost._effects.tools import AnyTool

T = TypeVar("T")
Listener = Callable[[bytes], Any]


class Episode:
    """Made by `Episodes.open`. Use it as a context manager. Its `run` is an ordinary `Run`, for your own loop."""

    def __init__(self, run: Run, baseline: Baseline, sandbox: Sandbox | None, *, keep_running: bool) -> None:
        self.run, self.id, self.baseline = run, run.id, baseline
        self._session, self._recipe = run._session, baseline._recipe
        self._sandbox, self._keep_running = sandbox, keep_running
        self._outlives = sandbox is not None  # whether the present sandbox outlives this process
        self._wanted = sandbox is not None  # whether to replace a sandbox that has died
        self._made = MadeFolder(self._session, baseline)

    def __repr__(self) -> str:
        return f"<Episode {self.id}@{self.run.seq} on {self.baseline}>"

    def __enter__(self) -> Self:
        self.run.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if self._sandbox and not self._outlives:
                if self._session.closed or not (error is None or isinstance(error, RunPaused | RunWaiting)):
                    self._end_runtime()
                else:
                    fold = self._session.fold
                    self._step(self._stop, *(("paused", fold.last.reason) if isinstance(error, RunPaused) else ()))
                    error = None  # the stop has recorded how the run stands
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._made.close()
            self.run.__exit__(kind, error, trace)

    def close(self) -> None:
        """Let the episode go, and stop it unless its runtime was made to keep running."""
        self.__exit__(None, None, None)

    @property
    def contract(self) -> Contract:
        return self._facts.contract

    @property
    def runtime_id(self) -> str | None:
        """None unless it is running."""
        return self._sandbox.id if self._sandbox and self._sandbox.alive() else None

    @property
    def workspace(self) -> Path:
        """The workspace's folder on this machine. Links in it are the agent's: do not follow them."""
        return workspace_in(self._folder, self._recipe)

    def start(self) -> None:
        """Make a runtime on the workspace and wait for its services, unless one is running."""
        self._step(self._start)

    def stop(self) -> int:
        """Let the processes end, checkpoint, and throw the runtime away. Returns the SEQ."""
        return self._step(self._stop)

    def reset(self) -> None:
        """Start again from the baseline: a new runtime and workspace, and the run's first context and state."""
        self._step(self._reset)

    def detach(self) -> int:
        """Stop, take the files off this machine, and close. The store has them, for any machine to attach."""
        seq = self._step(self._detach)
        self.close()
        return seq

    def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes | str | int = b"",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> Result:
        """Run a shell line, or a program and its arguments, in the workspace; then checkpoint.

        The result has `code`, which is None after a timeout, and `stdout` and `stderr` unless a listener took
        them. `stdin` is bytes, text or a descriptor. Background processes live until the episode stops.
        """
        check_positive("timeout", timeout)
        argv, data, variables = _checked_command(command, stdin, env or {})
        sandbox, session = self._live(), self._session
        until = time.monotonic() + (timeout or float("inf"))
        said = clip(session.secrets.hide(command if isinstance(command, str) else shlex.join(argv)), 200)

        def save(ending: str) -> None:
            sandbox.flush()
            session.commit("exec", reason=f"{said} ({ending})")

        try:
            result = sandbox.exec(
                argv,
                env=variables,
                stdin=data,
                stdout=on_stdout,
                stderr=on_stderr,
                give_up=lambda: time.monotonic() > until,
            )
        except WaypostError:
            raise
        except BaseException:  # Ctrl-C, or a listener's error. The command has been ended, and its work is kept
            with contextlib.suppress(WaypostError):
                self._step(save, "interrupted")
            raise
        self._step(save, "timed out" if result.code is None else f"exit {result.code}")
        return result

    def tools(self) -> list[AnyTool]:
        """`shell` and the file tools, all running inside the sandbox: for `run.advance` and `run.request`."""
        from waypost._episodes.tools import sandbox_tools

        return sandbox_tools(self)

    def changes(self) -> list[str]:
        """The workspace's paths that differ from the baseline's, as of the last checkpoint.

        A path that snapshots leave out counts as changed, since nothing shows that it is not.
        """
        last = self._workspace_tree()
        return sorted({*trees.changed_names(self._session.batch, self._first_tree(), last), *self._left_out(last)})

    def _left_out(self, tree: bytes) -> list[str]:
        entries = trees.walk(self._session.batch, tree)
        return [os.fsdecode(path) for path, entry in entries if entry.kind == trees.LEFT_OUT and entry.ref != SPECIAL]

    def _first_tree(self) -> bytes:
        if part := self.baseline._manifest.parts.get("workspace"):
            return part.tree
        origin = self._session.journal.record(self._origin())
        return (origin.progress and origin.progress.tree) or trees.EMPTY

    def _workspace_tree(self) -> bytes:
        tree = self._session.fold.progress.tree
        if tree is None:
            return self._first_tree()
        return trees.inside(trees.find(self._session.batch, tree, b"workspace")) if self._recipe.persist else tree

    @property
    def _facts(self) -> EpisodeFacts:
        return facts_in(self._session.fold.setup.options, self.id, self._session.fold.trace)

    def _stage(self, **changes: Any) -> None:
        """Stage new facts for the next checkpoint."""
        stage_facts(self._session, replace(self._facts, **changes), self.baseline)

    @property
    def _folder(self) -> Path:
        return self.run.workspace or self._made.path

    def _origin(self) -> Point:
        return Point(self._session.journal.lineage(self._session.head)[0].run, 1)

    def _step(self, work: Callable[..., T], *args: Any) -> T:
        self._session.check_open()
        return self.run._uninterrupted(work, *args)

    def _live(self) -> Sandbox:
        """The sandbox; a new one if a rewind or a crash has ended it."""
        self._session.check_open()
        with self._session.lock:
            if not self._wanted and self._facts.state != "finished":  # of which `_start` says more
                raise UsageError(f"Episode {self.id} is {self._facts.state}. Start it first.")
            self._start()
            assert self._sandbox
            return self._sandbox

    def _spec(self, folder: Path) -> Spec:
        session, recipe, storage = self._session, self._recipe, self._session.storage
        cache = unpacked(storage, self.baseline)
        spec = bare_spec(self.baseline._manifest, cache, sandbox_home(storage))
        (workspace := workspace_in(folder, recipe)).mkdir(exist_ok=True)
        persist = persisted_in(folder, recipe)
        env = recipe.env | secret_values(recipe.secrets, dict(session.secrets._named))
        spec = replace(spec, label=sandbox_label(session.run), workspace=workspace, persist=persist, env=env)
        return replace(spec, mounts=spec.mounts + store_covers(spec, storage, cache))

    def _lay_out(self, folder: Path) -> None:
        folders.unpack(
            self.baseline._manifest.parts["workspace"], workspace_in(folder, self._recipe), self._session.batch
        )

    def _outside(self, step: str) -> None:
        run_outside(self._recipe.outside, step, self.id, self._session.process_tag, self._session.secrets)

    def _drop_files(self) -> None:
        self._made.drop()

    def _start(self, kind: str = "start") -> None:
        if self.runtime_id:
            return
        session, facts, recipe = self._session, self._facts, self._recipe
        if facts.state == "finished":
            raise UsageError(f"Episode {self.id} has finished. Reset it, or fork it.")
        self._end_runtime()
        if is_new := session.fold.progress.tree is None:
            self._outside("reset")
            self._outside("check")
            self._made.renew()
        sandbox = sandboxes.start(self._spec(self._folder), detached=self._keep_running)
        try:
            faults.reach("episode.started")
            start_services(sandbox, recipe, session.secrets)
            if facts.runtime and not is_new and session.fold.progress.turn:
                self._tell_of_restart()
            machine = host_name() if self._keep_running else ""
            self._stage(state="running", runtime=sandbox.id, isolation=sandbox.isolation, machine=machine)
            session.commit(kind, reason=f"runtime {sandbox.id}")
        except BaseException:
            sandbox.stop()
            if is_new:
                self._drop_files()
                session.fold.progress.tree = session.fold.folder = session.staged.folder = None
            raise
        self._sandbox, self._outlives, self._wanted = sandbox, self._keep_running, True

    def _tell_of_restart(self) -> None:
        recipe, progress = self._recipe, self._session.fold.progress
        kept = (
            "everything but /tmp and /dev/shm" if "/" in recipe.persist else listing([recipe.workdir, *recipe.persist])
        )
        text = f"The sandbox was restarted. All processes are gone, and so are changes to unsaved paths. Saved: {kept}."
        if recipe.services:
            text += f" These services are running again: {listing([service.name for service in recipe.services])}."
        progress.background = ()
        if not any(text in waiting for _, waiting in progress.inbox):
            self._session.notify(text)

    def _end_runtime(self) -> None:
        """At once, saving nothing."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.stop()

    def _stop(self, status: str = "", reason: str = "", kind: str = "stop") -> int:
        session = self._session
        try:
            if self._sandbox:
                with contextlib.suppress(SandboxGone):
                    wind_down(self._sandbox, self._recipe)
                    self._sandbox.flush(thorough=True)
        finally:
            self._end_runtime()
        self._wanted = False
        state = self._facts.state
        if state != "running" and kind == "stop":
            return session.seq
        if session.workspace:
            session.workspace.distrust_shortcuts()
        self._stage(state=state if state == "finished" else "stopped" if kind == "stop" else "detached", machine="")
        return session.commit(kind, status=status, reason=reason)

    def _detach(self) -> int:
        session = self._session
        seq = self._stop(kind="detach")
        if self._folder == self._made.path and (tree := session.fold.progress.tree):
            if names := self._left_out(tree):
                warn(f"Kept {self._folder}, since no checkpoint holds these of its paths: {listing(names)}.")
            else:
                self._drop_files()
        return seq

    def _reset(self) -> None:
        session = self._session
        if self._facts.recipe:
            raise UsageError(f"Episode {self.id} works in your own folder, which has no baseline. Rewind it instead.")
        if session.running:
            raise UsageError(f"A call of episode {self.id} is running. Reset it once that has ended.")
        self._end_runtime()
        origin, was = self._origin(), session.fold
        # The first checkpoint has no files, so retention has nothing of it to drop.
        session.storage.maintenance.undrop(origin)
        fresh = session.journal.fold(origin)
        fresh.setup, fresh.trace = replace(was.setup, goal=fresh.setup.goal), was.trace
        self._made.set_aside()
        session.load(fresh)
        staged = session.staged
        staged.owner, staged.setup, staged.trace = session.owner, fresh.setup, fresh.trace
        staged.source = f"{session.storage.catalog.name(origin.run)}@{origin.seq}"
        self._stage(state="stopped", storage="", runtime="", machine="")
        try:
            session.commit("rewind", files=False, reason=f"to {staged.source}, for a reset", parent=origin)
        except BaseException:
            session.closed = True  # it has neither the old files nor the new
            raise
        session.ledger = Ledger(session.journal, session.run, session.seq)
        self._start("reset")


def _checked_command(
    command: str | Sequence[str], stdin: bytes | str | int, env: Mapping[str, str]
) -> tuple[list[str], bytes | int, dict[str, str]]:
    argv = shell(command) if isinstance(command, str) else command
    if not (argv and isinstance(argv, list | tuple) and all(isinstance(word, str | os.PathLike) for word in argv)):
        raise UsageError(f"The command is {command!r:.60}. Give a shell line, or a program and arguments in a list.")
    if isinstance(stdin, bool) or not isinstance(stdin, bytes | str | int):
        raise UsageError(f"stdin is a {type(stdin).__name__}. Give bytes, text, or a file's fileno().")
    data = stdin.encode(errors="surrogateescape") if isinstance(stdin, str) else stdin
    return list(map(os.fsdecode, argv)), data, dict(env)
