"""An episode while this process owns it: its runtime, its folder and the steps of its life."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import RunPaused, RunWaiting, SandboxGone, SandboxLost, UsageError, WaypostError, warn
from waypost._base.machine import host_name
from waypost._base.text import clip, name_some
from waypost._episodes import folders, saved_root
from waypost._episodes.baseline import StoredBaseline, bare_spec, snapshot_name, store_covers, unpacked
from waypost._episodes.contract import Contract, EpisodeFacts, facts_in, stage_facts
from waypost._episodes.folder_policy import secret_values
from waypost._episodes.made_folder import MadeFolder, persisted_in, workspace_in
from waypost._episodes.rentals import owner_for
from waypost._episodes.services import run_outside, shell, start_services, wind_down
from waypost._episodes.worktree_mounts import (
    LIMITS_NOTICE,
    carry_over,
    catch_up,
    remove_private_repository,
    worktree_mounts,
)
from waypost._journal.kinds import Kind, Status
from waypost._runs.access import session_of
from waypost._runs.api.run import Run
from waypost._runs.branches.rewind import apply_rewind, plan_for, stage_rewind
from waypost._runs.folder.places import sandbox_home, sandbox_label
from waypost._runs.folder.rehome import tell_both
from waypost._runs.options import check_positive
from waypost._runs.session.beside_files import WorktreeRecorder
from waypost._runtimes import sandboxes
from waypost._runtimes.sandbox import ExecResult, Sandbox
from waypost._runtimes.spec import Mount, Spec
from waypost._storage.catalog import Point
from waypost._workspace import trees
from waypost._workspace.git_worktree import LinkedWorktree
from waypost._workspace.scan import SPECIAL

T = TypeVar("T")
Listener = Callable[[bytes], Any]


class OwnedEpisode:
    """Made by `open_episode`. The public `Episode` wraps it, and says what each step does."""

    def __init__(self, run: Run, baseline: StoredBaseline, sandbox: Sandbox | None, *, keep_running: bool) -> None:
        self.run = run
        self.id = run.id
        self.baseline = baseline
        self.session = session_of(run)
        self.recipe = baseline.recipe
        self.sandbox = sandbox
        self.keep_running = keep_running
        self._outlives = sandbox is not None  # whether the present sandbox outlives this process
        self._wanted = sandbox is not None  # whether to replace a sandbox that has died
        self.made = MadeFolder(self.session, baseline)
        self.session.memos[WorktreeRecorder].prepare = self._carry_git_over
        self.own_network = False  # as `Spec.own_network`, for the sandboxes that this owner starts
        self.needs_its_processes = False  # if so, a hosted sandbox that is lost is not replaced
        self.extra_env: dict[str, str] = {}  # for those too. It is stored nowhere
        self.extra_mounts: tuple[Mount, ...] = ()  # likewise

    def __enter__(self) -> Self:
        self.run.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if self.sandbox and not self._outlives:
                if self.session.closed or not (error is None or isinstance(error, RunPaused | RunWaiting)):
                    self._end_runtime()
                else:
                    if isinstance(error, RunPaused):
                        self.step(self._stop, "paused", self.session.fold.last.reason)
                    else:
                        self.step(self._stop)
                    error = None  # the stop has recorded how the run stands
        except BaseException as failure:
            error = failure
            raise
        finally:
            if self.sandbox:
                self.sandbox.let_go()
            self.made.close()
            self.run.__exit__(kind, error, trace)

    def close(self) -> None:
        self.__exit__(None, None, None)

    @property
    def contract(self) -> Contract:
        return self.facts.contract

    @property
    def runtime_id(self) -> str | None:
        return self.sandbox.id if self.sandbox and self.sandbox.alive() else None

    @property
    def workspace(self) -> Path:
        return workspace_in(self.folder, self.recipe)

    def start(self) -> None:
        self.step(self._start)

    def stop(self) -> int:
        return self.step(self._stop)

    def reset(self) -> None:
        self.step(self._reset)

    def detach(self) -> int:
        seq = self.step(self._detach)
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
        cwd: str | None = None,
        user: str | None = None,
        give_up: Callable[[], bool] = lambda: False,
    ) -> ExecResult:
        check_positive("timeout", timeout)
        argv, data, variables = _checked_command(command, stdin, env or {})
        sandbox = self.live_sandbox()
        if user is not None:
            sandbox = sandbox.as_user(user)
        session = self.session
        until = time.monotonic() + (timeout or float("inf"))
        said = clip(session.secrets.hide(command if isinstance(command, str) else shlex.join(argv)), 200)

        def save(ending: str) -> None:
            sandbox.flush()
            session.commit("exec", reason=f"{said} ({ending})")

        try:
            result = sandbox.exec(
                argv,
                cwd=cwd,
                env=variables,
                stdin=data,
                stdout=on_stdout,
                stderr=on_stderr,
                give_up=lambda: time.monotonic() > until or give_up(),
            )
        except WaypostError:
            raise
        except BaseException:  # Ctrl-C, or a listener's error. The command has been ended, and its work is kept
            with contextlib.suppress(WaypostError):
                self.step(save, "interrupted")
            raise
        self.step(save, "timed out" if result.code is None else f"exit {result.code}")
        return result

    def changes(self) -> list[str]:
        last = self.workspace_tree()
        return sorted({*trees.changed_names(self.session.batch, self.first_tree(), last), *self._left_out(last)})

    def _left_out(self, tree: bytes) -> list[str]:
        entries = trees.walk(self.session.batch, tree)
        return [os.fsdecode(path) for path, entry in entries if entry.kind == trees.LEFT_OUT and entry.ref != SPECIAL]

    def first_tree(self) -> bytes:
        if part := self.baseline.manifest.parts.get("workspace"):
            return part.tree
        progress = self.session.journal.record(self._origin()).progress
        if progress and progress.tree:
            return progress.tree
        return trees.EMPTY

    def workspace_tree(self) -> bytes:
        tree = self.session.fold.progress.tree
        if tree is None:
            return self.first_tree()
        return trees.inside(trees.find(self.session.batch, tree, b"workspace")) if self.recipe.persist else tree

    @property
    def facts(self) -> EpisodeFacts:
        return facts_in(self.session.fold, self.id)

    def stage_facts(self, **changes: Any) -> None:
        """Stage new facts for the next checkpoint."""
        stage_facts(self.session, replace(self.facts, **changes), self.baseline)

    @property
    def folder(self) -> Path:
        return self.run.workspace or self.made.path

    def _origin(self) -> Point:
        return Point(self.session.journal.lineage(self.session.head)[0].run, 1)

    def step(self, work: Callable[..., T], *args: Any) -> T:
        """Do work that a stop signal must not cut in two."""
        self.session.check_open()
        return self.session.uninterrupted(work, *args)

    def live_sandbox(self) -> Sandbox:
        """The sandbox; a new one if a rewind or a crash has ended it."""
        self.session.check_open()
        with self.session.lock:
            if not self._wanted and self.facts.state != "finished":  # of which `_start` says more
                raise UsageError(f"Episode {self.id} is {self.facts.state}. Start it first.")
            self._catch_up_with_git()
            self._start()
            assert self.sandbox
            return self.sandbox

    def spec(self, folder: Path) -> Spec:
        """The episode's sandbox, over that folder of files."""
        session = self.session
        recipe = self.recipe
        storage = self.session.storage
        cache = unpacked(storage, self.baseline)
        spec = bare_spec(self.baseline.manifest, cache, sandbox_home(storage))
        workspace = workspace_in(folder, recipe)
        workspace.mkdir(exist_ok=True)
        persist = persisted_in(folder, recipe)
        env = recipe.env | secret_values(recipe.secrets, session.secrets.by_name()) | self.extra_env
        spec = replace(spec, label=sandbox_label(session.run), persist=persist, env=env, own_network=self.own_network)
        if not recipe.whole_image:
            spec = replace(spec, workspace=workspace)
        if owner := owner_for(storage, recipe.runtime):
            spec = replace(spec, owner=owner, episode=self.id)
            if "workspace" in self.baseline.manifest.parts:
                spec = replace(spec, seed=cache / "workspace", snapshot=snapshot_name(self.baseline))
        if worktree := self._linked_worktree(workspace):
            taken = [bind.target for bind in spec.binds()]
            spec = replace(spec, mounts=spec.mounts + worktree_mounts(worktree, spec.workdir, taken))
        return replace(spec, mounts=spec.mounts + store_covers(spec, storage, cache) + self.extra_mounts)

    def _linked_worktree(self, workspace: Path) -> LinkedWorktree | None:
        """Only a person's own folder can be one."""
        return LinkedWorktree.of(workspace) if self.facts.recipe else None

    def _carry_git_over(self) -> None:
        if self.sandbox and (worktree := self._linked_worktree(self.folder)):
            tell_both(self.session, carry_over(worktree))

    def _catch_up_with_git(self) -> None:
        if self.sandbox and (worktree := self._linked_worktree(self.folder)):
            tell_both(self.session, carry_over(worktree))  # a background command may have committed
            if not catch_up(worktree):
                self._end_runtime()

    def lay_out(self, folder: Path) -> None:
        """Unpack the baseline's workspace into a folder other than the episode's own."""
        first = self.baseline.manifest.parts["workspace"]
        folders.unpack(first, workspace_in(folder, self.recipe), self.session.batch)

    def run_outside(self, step: str) -> None:
        run_outside(self.recipe.outside, step, self.id, self.session.process_tag, self.session.secrets)

    def drop_files(self) -> None:
        self.made.drop()

    def move_to(self, baseline: StoredBaseline) -> None:
        """Have a stopped episode's files stand on another baseline, from the next checkpoint on."""
        recipe = baseline.recipe
        if (recipe.workdir, recipe.persist) != (self.recipe.workdir, self.recipe.persist):
            raise UsageError(f"{baseline} saves other paths than {self.baseline} does. Keep `workdir` and `persist`.")
        self.baseline = baseline
        self.recipe = recipe
        self.stage_facts(baseline=str(baseline), secrets=recipe.secrets)

    def discard(self) -> None:
        """End the runtime and remove the folder, saving nothing that has changed since the last checkpoint."""
        self._end_runtime()
        self._wanted = False
        self.drop_files()

    def _start(self, kind: Kind = "start") -> None:
        if self.runtime_id:
            return
        session = self.session
        facts = self.facts
        recipe = self.recipe
        if facts.state == "finished":
            raise UsageError(f"Episode {self.id} has finished. Reset it, or fork it.")
        if self.needs_its_processes and self.sandbox and self.sandbox.is_hosted:
            raise SandboxLost(f"Episode {self.id} has lost the sandbox that it is to be judged in. Start it over.")
        self._end_runtime()
        is_new = session.fold.progress.tree is None
        if is_new:
            self.run_outside("reset")
            self.run_outside("check")
            self.made.renew()
        sandbox = sandboxes.start(self.spec(self.folder), detached=self.keep_running)
        try:
            faults.reach("episode.started")
            if recipe.whole_image:
                saved_root.load(session, sandbox)
            start_services(sandbox, recipe, session.secrets)
            if facts.runtime and not is_new and session.fold.progress.turn:
                self._tell_of_restart()
            if not facts.runtime and self._linked_worktree(self.folder):
                session.draft.notify(LIMITS_NOTICE)
            machine = host_name() if self.keep_running else ""
            self.stage_facts(state="running", runtime=sandbox.id, isolation=sandbox.isolation, machine=machine)
            session.commit(kind, reason=f"runtime {sandbox.id}")
        except BaseException:
            sandbox.stop()
            if is_new:
                self.drop_files()
                session.draft.set_tree(None)
                session.draft.set_folder(None)
            raise
        self.sandbox = sandbox
        self._outlives = self.keep_running
        self._wanted = True

    def _tell_of_restart(self) -> None:
        recipe = self.recipe
        progress = self.session.fold.progress
        if recipe.whole_image:
            kept = "every file" if saved_root.is_current(self.session.fold) else "nothing"
        elif "/" in recipe.persist:
            kept = "everything but /tmp and /dev/shm"
        else:
            kept = name_some([recipe.workdir, *recipe.persist])
        text = f"The sandbox was restarted. All processes are gone, and so are changes to unsaved paths. Saved: {kept}."
        if recipe.services:
            text += f" These services are running again: {name_some([service.name for service in recipe.services])}."
        self.session.draft.set_background([])
        if not any(text in waiting for _, waiting in progress.inbox):
            self.session.draft.notify(text)

    def _end_runtime(self) -> None:
        """At once, saving nothing."""
        sandbox = self.sandbox
        self.sandbox = None
        if sandbox:
            sandbox.stop()
        worktree = self._linked_worktree(self.folder)
        if worktree and self._has_lease():  # or else what is there may be the next owner's
            if sandbox:
                tell_both(self.session, carry_over(worktree))
            tell_both(self.session, remove_private_repository(worktree))

    def _has_lease(self) -> bool:
        return not self.session.closed and self.session.storage.leases.is_current(self.session.lease)

    def _stop(self, status: Status | None = None, reason: str = "", kind: Kind = "stop") -> int:
        session = self.session
        try:
            if self.sandbox:
                with contextlib.suppress(SandboxGone):
                    wind_down(self.sandbox, self.recipe)
                    self.sandbox.flush(thorough=True)
        finally:
            self._end_runtime()
        self._wanted = False
        state = self.facts.state
        if state != "running" and kind == "stop":
            return session.seq
        if session.workspace:
            session.workspace.distrust_shortcuts()
        if state != "finished":
            state = "stopped" if kind == "stop" else "detached"
        self.stage_facts(state=state, machine="")
        return session.commit(kind, status=status, reason=reason)

    def _detach(self) -> int:
        session = self.session
        seq = self._stop(kind="detach")
        tree = session.fold.progress.tree
        if tree and self.folder == self.made.path:
            if names := self._left_out(tree):
                warn(f"Kept {self.folder}, since no checkpoint holds these of its paths: {name_some(names)}.")
            else:
                self.drop_files()
        return seq

    def _reset(self) -> None:
        session = self.session
        if self.facts.recipe:
            raise UsageError(f"Episode {self.id} works in your own folder, which has no baseline. Rewind it instead.")
        if session.running:
            raise UsageError(f"A call of episode {self.id} is running. Reset it once that has ended.")
        self._end_runtime()
        origin = self._origin()
        # The first checkpoint has no files, so retention has nothing of it to drop.
        session.storage.maintenance.undrop(origin)
        self.made.set_aside()
        plan = plan_for(session, origin)
        stage_rewind(session, plan, afresh=True)
        self.stage_facts(state="stopped", storage="", runtime="", machine="")
        try:
            apply_rewind(session, plan, f"to {plan.target.name}, for a reset")
        except BaseException:
            session.closed = True  # it has neither the old files nor the new
            raise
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
