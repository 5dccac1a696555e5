"""An evaluation: a suite's tasks times its attempts, planned in a run of its own and written to one file."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Protocol

from blake3 import blake3
from msgspec import Struct

from waypost._base.errors import RunBusy, RunNotFound, UsageError, warn
from waypost._base.text import clip
from waypost._episodes import baseline as baselines
from waypost._episodes import finishing, rentals
from waypost._episodes.recipe import Recipe
from waypost._evals import loading
from waypost._evals.attempts import Worker
from waypost._evals.plan import Plan, attempt_id, read_plan
from waypost._evals.planning import UnsavedPlan, draft_plan
from waypost._evals.rescoring import read_earlier
from waypost._evals.results import blank_row
from waypost._evals.results_file import Key, ResultsFile
from waypost._evals.scores import summarize
from waypost._evals.suite import NOP, Suite
from waypost._runs import options
from waypost._runs.access import session_of, storage_of, store_of
from waypost._runs.api.store import Store
from waypost._runtimes import uplink
from waypost._runtimes.registry import runtime_class

Rows = Generator[dict[str, Any], None, None]


class Workers(Protocol):
    """A `Fleet`."""

    _store: Store

    def _evaluate(self, evaluation: Evaluation, jobs: int | None, retries: int) -> Rows: ...


class EvaluationProgress(Struct, frozen=True):
    """One step of an evaluation, for `on_progress`.

    Attributes:
        message: A line for a person.
        done: How many attempts have ended.
        total: How many there are.
        row: The row of the attempt that has just ended, if one has.
    """

    message: str
    done: int = 0
    total: int = 0
    row: dict[str, Any] | None = None


def evaluate(
    suite: options.Path,
    *,
    out: options.Path = "results.jsonl",
    store: Store | None = None,
    fleet: Workers | None = None,
    agent: Mapping[str, Any] | str | None = None,
    attempts: int | None = None,
    seconds: float | None = None,
    tokens: int | None = None,
    cost: float | None = None,
    tasks: Sequence[str] = (),
    branch_from: str | None = None,
    jobs: int | None = None,
    retries: int = 2,
    artifacts: options.Path | None = None,
    resume: str | None = None,
    rescore: options.Path | None = None,
    runtime: str | None = None,
    skip_unsupported: bool = False,
    on_progress: Callable[[EvaluationProgress], object] = lambda _: None,
) -> dict[str, Any]:
    """Run a suite's tasks times attempts, as `waypost eval` does. Repeat the call to carry on after a stop.

    Returns what the command prints with `--json`. Attempts that could not be scored are under its `errors`.

    Args:
        suite: The TOML file; or the folder of a Harbor task, or of several.
        out: The results file, which also names the evaluation to carry on.
        store: By default the fleet's, or else `Store()`.
        fleet: A `Fleet`, whose workers are to run the attempts.
        agent: A name or a table, in place of the suite's. One of the same kind keeps its other keys.
        attempts: In place of the suite's, as are `seconds`, `tokens` and `cost`.
        tasks: The ids of the only tasks to run.
        branch_from: `RUN@SEQ`: fork each attempt from this checkpoint.
        jobs: Attempts at once; by default one for each core, or 1,000 on a fleet.
        retries: After a failure of the infrastructure.
        artifacts: A folder for each attempt's verdict and artifacts.
        resume: The id of an evaluation whose results file is lost.
        rescore: An earlier results file. Its attempts are judged again by this suite's verifiers, and no agent runs.
        runtime: In place of the one in a suite's baseline file. Harbor tasks take `podman`, `docker` or `gvisor`.
        skip_unsupported: Leave out the Harbor tasks that waypost cannot run, in place of refusing all.
        on_progress: Gets an `EvaluationProgress` at each step.
    """
    _check_arguments(jobs, retries, tasks, artifacts)
    if fleet and store not in (None, store_of(fleet)):
        raise UsageError("The store is not the fleet's. Leave it out.")
    if rescore is not None and (agent or attempts or seconds or tokens or cost or branch_from):
        raise UsageError("No agent runs when attempts are judged again. Drop the agent, its limits and its attempts.")
    loaded = loading.load(
        suite,
        agent=agent if rescore is None else NOP,
        overrides={"attempts": attempts, "seconds": seconds, "tokens": tokens, "cost": cost},
        only=tasks,
        runtime=runtime,
        skip_unsupported=skip_unsupported,
    )
    with contextlib.ExitStack() as stack:
        store = store_of(fleet) if fleet else store or stack.enter_context(Store())
        file = ResultsFile(Path(out))
        stack.callback(file.release)
        id = _existing(store, loaded, file, resume)
        draft = draft_plan(
            store,
            loaded,
            id,
            branch_from,
            tasks,
            earlier=None if rescore is None else read_earlier(store, Path(rescore), file),
            here=not fleet,
            jobs=jobs or _cores(),
            tell=lambda text: on_progress(EvaluationProgress(text)),
        )
        evaluation = stack.enter_context(_owning(store, id, draft, file))
        total = evaluation.size
        done = total - len(evaluation.pending())
        resumed = f", of which {done} have finished" if done else ""
        on_progress(EvaluationProgress(f"Evaluation {evaluation.id}: {total} attempts{resumed}.", done, total))
        if fleet:
            rows = fleet._evaluate(evaluation, jobs, retries)  # noqa: SLF001 - fleets are a layer above this one
        else:
            rows = evaluation.run(jobs or _cores(), retries)
        for row in stack.enter_context(contextlib.closing(rows)):
            done += 1
            on_progress(EvaluationProgress(f"[{done}/{total}] {_in_brief(row)}", done, total, row))
        if artifacts is not None:
            evaluation.export(Path(artifacts))
        return evaluation.summary()


def _check_arguments(jobs: int | None, retries: int, tasks: Sequence[str], artifacts: options.Path | None) -> None:
    options.check_positive("jobs", jobs, whole=True)
    if type(retries) is not int or retries < 0:
        raise UsageError(f"retries is {retries!r:.60}. Give a whole number, 0 or more.")
    if isinstance(tasks, str):
        raise UsageError("tasks is a list of ids. Put the id in a list.")
    if artifacts is not None and os.path.exists(artifacts) and not os.path.isdir(artifacts):
        raise UsageError(f"{artifacts} is not a folder. Name a folder for the artifacts.")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _in_brief(row: dict[str, Any]) -> str:
    line = f"{row['task']} #{row['attempt']} {row['status']}"
    if row["stopped"] == "refused":
        line += " after the model refused"
    elif row["stopped"] == "unusable":
        line += " after unusable replies"
    elif row["stopped"] not in (None, "finished"):
        line += f" at its limit of {row['stopped']}"
    if row["status"] == "passed":
        return line
    line += f": {clip(row['reason'], 300)}"
    if row["agent_exit_code"]:
        line += f"; the agent had exited with {row['agent_exit_code']}"
        if last_line := clip(row["agent_log"].strip().rpartition("\n")[2], 120):
            line += f": {last_line}"
    return line


@contextlib.contextmanager
def _owning(store: Store, id: str | None, draft: UnsavedPlan, file: ResultsFile) -> Iterator[Evaluation]:
    """The run comes before the file, so an empty file always has its evaluation in the store."""
    goal = None if id else f"Evaluate {draft.suite.path.name} into {file.path}"
    with store.run(id or _stem(draft.suite, file) + os.urandom(3).hex(), goal=goal) as run:
        plan = draft.save(store, run, read_plan(store, id) if id else None, file)
        try:
            file.claim()
        except RunBusy:
            if not id:  # it would be taken for the evaluation that got the file
                run.close()
                store.delete(run.id)
            raise
        evaluation = Evaluation(store, run.id, plan, draft, file)
        evaluation.tidy()
        try:
            yield evaluation
        finally:
            evaluation.tidy()
        if left := len(evaluation.pending()):
            session_of(run).commit("close", status="failed", reason=f"{left} attempts have no verdict")
        else:
            session_of(run).commit("close", status="done")


class Evaluation:
    """One whose lease and results file this process holds."""

    def __init__(self, store: Store, id: str, plan: Plan, draft: UnsavedPlan, file: ResultsFile) -> None:
        self.id = id
        self.plan = plan
        self._store = store
        self._file = file
        self._draft = draft
        self._keys = draft.keys()
        self._order = {task: place for place, task in enumerate(dict.fromkeys([*plan.tasks, *draft.unbuilt]))}

    def tidy(self) -> None:
        self._file.tidy(lambda key: (self._order.get(key[0], len(self._order)), key))

    @property
    def size(self) -> int:
        return len(self._keys)

    def rows(self) -> list[dict[str, Any]]:
        """The rows that have been written, without their long parts."""
        keys = sorted(self._keys, key=lambda key: (self._order[key[0]], key[1]))
        return [self._file.rows[key] for key in keys if key in self._file.rows]

    def pending(self) -> list[Key]:
        """The attempts that have no verdict in the file: every task's first, then every task's second, and so on."""
        return [key for key in self._keys if self._file.rows.get(key, {"status": "error"})["status"] == "error"]

    def record(self, row: dict[str, Any]) -> None:
        if self._file.rows.get((row["task"], row["attempt"]), {"status": "error"})["status"] == "error":
            self._file.append(row)

    def run(self, jobs: int, retries: int) -> Rows:
        """Run the pending attempts, and yield each row once it is written. Leaving early kills those under way."""
        runs_alone = self._cannot_keep_apart(jobs)
        if runs_alone:
            jobs = 1
        stopping = threading.Event()
        idle = queue.SimpleQueue[Worker]()
        workers = [Worker(self._store, self.plan.agent, stopping) for _ in range(jobs)]
        for worker in workers:
            idle.put(worker)

        def attempt(key: Key) -> dict[str, Any]:
            if key[0] in self._draft.unbuilt:
                return self._unbuilt_row(*key)
            worker = idle.get()
            try:
                return worker.attempt(self.id, self.plan, *key, retries, runs_alone=runs_alone)
            finally:
                idle.put(worker)

        pool = ThreadPoolExecutor(jobs, "waypost-eval")
        try:
            for future in as_completed(pool.submit(attempt, key) for key in self.pending()):
                row = future.result()
                self.record(row)
                yield row
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
            for worker in workers:
                worker.close()
            if self.pending():  # an attempt that was killed has left its sandbox
                rentals.give_back(self._store, {recipe.runtime for recipe in self._recipes()})

    def _recipes(self) -> list[Recipe]:
        return [baselines.find(storage_of(self._store), name).recipe for name in set(self._draft.baselines.values())]

    def _cannot_keep_apart(self, jobs: int) -> bool:
        """Whether two attempts at once could reach each other's servers."""
        runtimes = {recipe.runtime for recipe in self._recipes() if recipe.network}
        if all(runtime_class(runtime).has_own_network() for runtime in runtimes):
            return False
        if jobs > 1 and len(self.pending()) > 1:
            warn(f"Attempts with the network could reach each other here, so they run one at a time. {uplink.INSTALL}")
        return True

    def _unbuilt_row(self, task_id: str, number: int) -> dict[str, Any]:
        task = next(task for task in self._draft.suite.tasks if task.id == task_id)
        row = blank_row(self.id, task, number, attempt_id(self.id, task_id, number))
        return row | {"reason": self._draft.unbuilt[task_id]}

    def export(self, folder: Path) -> None:
        """Write each judged attempt's verdict and artifacts, in a folder named after its episode."""
        for task, number in self._keys:
            id = attempt_id(self.id, task, number)
            with contextlib.suppress(RunNotFound):
                if kept := finishing.find(self._store, id):
                    finishing.export(self._store, kept, folder.absolute() / id)

    def summary(self) -> dict[str, Any]:
        rows = self.rows()
        errors = [
            {name: r[name] for name in ("task", "attempt", "run", "reason")} for r in rows if r["status"] == "error"
        ]
        return {"evaluation": self.id, "results": str(self._file.path), **summarize(rows), "errors": errors}


def _stem(suite: Suite, file: ResultsFile) -> str:
    """How the ids of the evaluations into one file begin."""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", suite.path.stem).strip("-")[:24] or "eval"
    return f"{name}-{blake3(os.fsencode(file.path)).hexdigest(3)}"


def _existing(store: Store, suite: Suite, file: ResultsFile, asked: str | None) -> str | None:
    if file.existed:
        file.claim()
    written = file.evaluation()
    if asked and written not in (None, asked):
        raise UsageError(f"{file.path} holds evaluation {written}, not {asked}. Name another --out.")
    if written:
        try:
            storage_of(store).catalog.find(written)
        except RunNotFound:
            raise UsageError(
                f"{file.path} holds evaluation {written}, which is not in this store. Name its store, or another --out."
            ) from None
    if asked or written or not file.existed:
        return asked or written
    pattern = re.compile(re.escape(_stem(suite, file)) + "[0-9a-f]{6}")  # it was killed before its first row
    ids = (run.id for run in store.runs() if pattern.fullmatch(run.id))
    return next((id for id in ids if "evaluation_format" in store.read(id).state), None)
