"""Finding the first step after which a command fails, on one scratch copy that moves between snapshots."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from waypost._base.errors import StoreDamaged, UsageError, WaypostError
from waypost._base.secrets import Secrets
from waypost._base.text import clip
from waypost._runs.history.diffs import scratch_batch
from waypost._runs.history.edit_plans import carried_to
from waypost._runs.history.ranges import is_dropped
from waypost._runs.history.steps import Branch, Snapshot, Step
from waypost._runs.history.turns import Turn, TurnMaker
from waypost._runtimes.scratch import scratch_in
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._storage.catalog import Point
from waypost._workspace.file_times import load_times, put_in_order
from waypost._workspace.restore import restore
from waypost._workspace.workspace import Workspace

CANNOT_TELL = 125  # the exit code that skips a turn, as in `git bisect run`
_OUTPUT_BYTES = 4000
_PRUNED = "(pruned)"  # in place of the output of a test that could not be run
_SEARCH_PATHS = ("PATH", "VIRTUAL_ENV", "PYTHONPATH", "NODE_PATH")


class Bisection(Struct, frozen=True, kw_only=True):
    """Where `Store.bisect` found that the command starts to fail.

    Attributes:
        turn: The first turn after which it fails.
        seq: The first checkpoint that is known to fail, in the run `step.run`.
        step: What happened there. Its `kind` says whether that is a turn, or a change that someone made after it.
        untested: Turns just before it that may be the cause instead: they were skipped or pruned.
        tests: How often the command was run.
        output: The end of what it printed there.
    """

    turn: int
    seq: int
    step: Turn
    untested: list[int]
    tests: int
    output: str


class _State(NamedTuple):
    snapshot: Snapshot
    step: Step | None  # the one that led to it; None for the run's start
    later: Snapshot | None = None  # the same files, if `snapshot` has been pruned

    @property
    def name(self) -> str:
        if self.step is None:
            return "the start"
        if self.step.kind == "turn":
            return f"turn {self.step.turn}"
        return f"checkpoint {self.snapshot.point.seq}"


class _Outcome(NamedTuple):
    passed: bool | None  # None if it cannot tell
    output: str


def bisect(
    storage: Storage,
    bad: Point,
    good: Point | None,
    command: str | Sequence[str],
    timeout: float | None,
    progress: Callable[[str], None] | None,
) -> Bisection:
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
    if not command or any("\0" in word for word in words):
        raise UsageError("Give the command that tests the files, as in `waypost bisect ID -- pytest -x`.")
    branch = Branch(storage, bad)
    states = _states(storage, branch, good)
    with _scratch_copy(storage) as copy:
        search = _Search(storage, states, lambda snapshot: copy.test(snapshot, words, timeout), progress)
        last_good, first_bad = search.run(is_start_given=good is not None)
    culprit = states[first_bad]
    assert culprit.step
    return Bisection(
        turn=culprit.step.turn,
        seq=culprit.snapshot.point.seq,
        step=TurnMaker(storage, branch).turn(culprit.step),
        untested=sorted({state.step.turn for state in states[last_good + 1 : first_bad] if state.step}),
        tests=search.tests,
        output=search.outcomes[first_bad].output,
    )


def _states(storage: Storage, branch: Branch, good: Point | None) -> list[_State]:
    """Each different folder that the branch had. Points grow along a branch, since a parent is always older."""
    if branch.first is None:
        raise UsageError("That run has no files to test. Name a run that has a workspace.")
    start = branch.stretches[0].old if branch.stretches else branch.first
    states = [_State(start, None), *(_State(stretch.new, stretch.step) for stretch in branch.stretches)]
    for at, following in enumerate(branch.stretches):  # it starts from the same files, in a later checkpoint
        if is_dropped(storage, (states[at].snapshot.point,)):
            states[at] = states[at]._replace(later=following.old)
    if good:
        states = states[sum(stretch.old.point < good for stretch in branch.stretches) :]
    if len(states) < 2:
        raise UsageError("No files changed in that part of the run, so no turn can be the cause. Look further back.")
    return states


class _Search:
    def __init__(
        self,
        storage: Storage,
        states: list[_State],
        test: Callable[[Snapshot], _Outcome],
        progress: Callable[[str], None] | None,
    ) -> None:
        self._storage = storage
        self._states = states
        self._test = test
        self._progress = progress
        self.outcomes: dict[int, _Outcome] = {}
        self.tests = 0

    def run(self, *, is_start_given: bool) -> tuple[int, int]:
        """The last state that is known to pass, and the first that is known to fail. Neither end is taken on trust."""
        bad = len(self._states) - 1
        self._storage.catalog.restorable(self._states[bad].snapshot.point)
        if self._passes(bad) is not False:
            how = "passes" if self._passes(bad) else "cannot tell"
            raise WaypostError(
                f"The command {how} at the end, after {self._states[bad].name}, so there is nothing to find. "
                "Give one that fails there, or name a checkpoint where it does, as ID@turn:N."
            )
        good = 0 if self._passes(0) else self._some_good(bad, is_start_given)
        while untried := [at for at in range(good + 1, bad) if at not in self.outcomes]:
            self._passes(untried[len(untried) // 2])
            bad = min(at for at, outcome in self.outcomes.items() if at > good and outcome.passed is False)
            good = max(at for at, outcome in self.outcomes.items() if at < bad and outcome.passed)
        return good, min(at for at, outcome in self.outcomes.items() if at > good and outcome.passed is False)

    def _some_good(self, bad: int, is_start_given: bool) -> int:
        """The test may not have existed at the start, so look back from the end, in ever longer strides."""
        stride = 1
        while stride < bad and not is_start_given:
            if self._passes(bad - stride):
                return bad - stride
            stride *= 2
        if self.outcomes[0].output == _PRUNED:
            raise WaypostError(
                f"The files of {self._states[0].name} have been pruned, and the command passed nowhere else. "
                "Name a later turn where it does with --good."
            )
        also = "" if is_start_given else ", nor at any later point that was tried"
        raise WaypostError(
            f"The command does not pass at {self._states[0].name}{also}. "
            "Name a turn where it does with --good. The copy lacks what snapshots leave out, and a package that "
            "is installed as editable outside the workspace still runs the workspace's code: set PYTHONPATH for it. "
            f"At the end it said: {clip(self.outcomes[bad].output[-300:], 300) or 'nothing'}"
        )

    def _passes(self, at: int) -> bool | None:
        if at in self.outcomes:
            return self.outcomes[at].passed
        state = self._states[at]
        snapshot = state.later or state.snapshot
        if is_dropped(self._storage, (snapshot.point,)):
            self.outcomes[at] = _Outcome(None, _PRUNED)
            return None
        self.outcomes[at] = outcome = self._test(snapshot)
        self.tests += 1
        if self._progress:
            verdict = {True: "passes", False: "fails", None: "skipped"}[outcome.passed]
            self._progress(f"{state.name}: {verdict}")
        return outcome.passed


@contextlib.contextmanager
def _scratch_copy(storage: Storage) -> Iterator[_Copy]:
    with scratch_in(storage.folder) as scratch, scratch_batch(storage) as batch:
        folder = Path(os.path.realpath(scratch)) / "copy"
        folder.mkdir()
        workspace = Workspace(folder, batch, Secrets(storage.secrets), storage.folder, scratch / "stamps", set())
        with contextlib.closing(workspace):
            yield _Copy(workspace, batch)


class _Copy:
    def __init__(self, workspace: Workspace, batch: Batch) -> None:
        self._workspace = workspace
        self._batch = batch

    def test(self, snapshot: Snapshot, words: list[str], timeout: float | None) -> _Outcome:
        self._move_to(snapshot)
        folder = self._workspace.path
        return _run(words, folder, _environment_for(folder, snapshot.folder), timeout)

    def _move_to(self, snapshot: Snapshot) -> None:
        """From the copy as it is, so that what the last test wrote cannot sway the next."""
        folder = self._workspace.path
        tree = carried_to(self._batch, snapshot._replace(tree=snapshot.files(self._batch)), folder)
        restore(folder, self._batch, self._workspace.snapshot(), tree)
        if snapshot.times:
            with contextlib.suppress(StoreDamaged):
                put_in_order(folder, self._batch, tree, load_times(self._batch, snapshot.times)[0])


def _environment_for(copy: Path, original: str | None) -> dict[str, str]:
    """An activated environment of the workspace would run the workspace's code, whichever turn is being tested."""
    environment = os.environ | {"PWD": str(copy)}
    for name in environment.keys() & _SEARCH_PATHS:
        places = [_in_copy(place, copy, original) for place in environment[name].split(os.pathsep)]
        environment[name] = os.pathsep.join(places)
    return environment


def _in_copy(place: str, copy: Path, original: str | None) -> str:
    """`place` itself, unless it lies in the `original` folder and the copy has it too."""
    if original is None or not os.path.isabs(place):
        return place
    real = Path(os.path.realpath(place))
    if not real.is_relative_to(original):
        return place
    inside = copy / real.relative_to(original)
    return str(inside) if inside.exists() else place


def _run(words: list[str], folder: Path, environment: dict[str, str], timeout: float | None) -> _Outcome:
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                words,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            why = f"Cannot run {words[0]}: {error.strerror}."
            if os.path.isabs(words[0]) or "/" not in words[0]:  # no turn has a say in that
                raise UsageError(f"{why} Check its name. Write a script of the workspace as ./NAME.") from None
            return _Outcome(False, why)  # a script may not exist yet, or no longer
        code = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # whatever it left running, too
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(max(0, os.fstat(output.fileno()).st_size - _OUTPUT_BYTES))
        said = output.read().decode(errors="replace")
    if code is None:
        return _Outcome(False, f"{said}\nIt was ended after {timeout:g} seconds.")
    return _Outcome(None if code == CANNOT_TELL else code == 0, said)
