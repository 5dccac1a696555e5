"""From a suite to a stored plan. All that can be refused is refused before a baseline is built."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from waypost._base.errors import UsageError, warn
from waypost._episodes import finishing
from waypost._episodes.baseline import Baseline
from waypost._episodes.collections import Baselines
from waypost._episodes.contract import facts_in
from waypost._episodes.overlay import Files
from waypost._episodes.recipe import Recipe, read_recipe
from waypost._episodes.verifier import TASK_READY
from waypost._evals.attempt_steps import EVALUATION
from waypost._evals.attempts import Worker
from waypost._evals.plan import Plan, Source, StoredTask, attempts_at, read_plan
from waypost._evals.results_file import ResultsFile
from waypost._evals.suite import Suite, Task
from waypost._runs.run import Run
from waypost._runs.sandboxed import secret_values
from waypost._runs.store import Store

_ANEW = "Put it back, or start a new evaluation with another --out"
Tell = Callable[[str], object]


class UnsavedPlan(NamedTuple):
    """A plan before it is stored."""

    suite: Suite  # with only the tasks to run
    source: Source | None
    baselines: dict[str, str]  # by task

    def save(self, store: Store, run: Run, old: Plan | None, file: ResultsFile) -> Plan:
        """Tasks may be added to a plan, and corrected until one of their attempts is scored. Those then start over."""
        suite, source, baselines = self
        session, entries = run._session, dict(old.tasks) if old else {}
        refs: dict[int, bytes] = {}  # tasks share the suite's own files
        outdated: list[str] = []

        def keep(task: Task, data: bytes) -> bytes:
            if any(needle in data for needle in session.secrets.needles):
                raise UsageError(
                    f"{suite.path}, task {task.id!r}: it holds a secret. Name that in the baseline's `secrets`."
                )
            return session.batch.put(data)

        for task in suite.tasks:
            for files in (task.files, task.verify_files):
                if id(files) not in refs:
                    refs[id(files)] = keep(task, msgspec.msgpack.encode(files, order="sorted"))
            bare = keep(
                task, msgspec.json.encode(replace(task, baseline="", files={}, verify_files={}), order="sorted")
            )
            entry = StoredTask(baselines[task.id], bare, refs[id(task.files)], refs[id(task.verify_files)])
            if entries.get(task.id) == entry:
                continue
            if task.id in entries:
                begun = attempts_at(store, run.id, task.id)
                if file.has_scored(task.id) or any(finishing.find(store, attempt) for attempt in begun):
                    raise UsageError(
                        f"{suite.path}, task {task.id!r}: it has changed since evaluation {run.id} scored it. {_ANEW}."
                    )
                outdated += begun
            entries[task.id] = entry
            session.staged.blobs += (entry.task, entry.files, entry.verify_files)
        for attempt in outdated:
            store.delete(attempt)
        plan = Plan(agent=suite.agent, source=source, tasks=entries)
        run.state = plan.as_state()
        run.checkpoint()
        return plan


def draft_plan(
    store: Store, suite: Suite, id: str | None, source: str | None, only: Sequence[str], *, here: bool, tell: Tell
) -> UnsavedPlan:
    """`id` is the evaluation to carry on. Unless the attempts run `here`, keys and secrets are the workers' affair."""
    old = read_plan(store, id) if id else None
    suite, start, pinned = _choose(store, suite, source, only, old)
    if old and (old.agent, old.source) != (suite.agent, start):
        what = "agent" if old.agent != suite.agent else "--from"
        raise UsageError(f"The {what} differs from that of evaluation {id}, which the results file holds. {_ANEW}.")
    _check_agent(store, suite, here)
    return UnsavedPlan(suite, start, _baselines(store, suite, old, pinned, here, tell))


def _choose(
    store: Store, suite: Suite, source: str | None, only: Sequence[str], old: Plan | None
) -> tuple[Suite, Source | None, str | None]:
    """The suite with only the tasks to run; and for branches, their checkpoint and its baseline."""
    start = baseline = None
    hidden: Files = {}
    if source is not None:
        run, at_sign, at = source.partition("@")
        resumed = old and old.source and old.source.run == run and not at_sign  # its latest may have moved since
        view = store.read(run, old.source.seq if old and old.source and resumed else at if at_sign else None)
        store._storage.catalog.restorable(view._point)
        facts = facts_in(view._recorded, run, view._fold.trace)
        if not (baseline := facts.baseline):
            raise UsageError(f"Run {run} works in your own folder. Branch an episode that was made on a baseline.")
        start = Source(store._storage.catalog.name(view._point.run), view.seq)
        hidden = finishing.hidden_files(facts.contract)  # read here: no worker reads a folder that a stored run names
        if made_for := view._recorded.get(EVALUATION):
            only = only or [made_for["task"]]
            marked = store._storage.catalog.marked(view._run, f"label:{TASK_READY}")
            if marked and not store._journal.latest_in(store._journal.lineage(view._point), marked):
                raise UsageError(f"At {start} the task's files were not yet in place. Use {run}@{TASK_READY} or later.")
    if unknown := sorted(set(only) - {task.id for task in suite.tasks}):
        raise UsageError(f"{suite.path} has no task {unknown[0]!r:.60}. Name one of its tasks with --task.")
    tasks = [task for task in suite.tasks if not only or task.id in only]
    if start and len(tasks) > 1:
        raise UsageError(f"The branches of {start} need one task to be judged by. Name it with --task.")
    tasks = [replace(task, verify_files=hidden | task.verify_files) for task in tasks] if hidden else tasks
    return replace(suite, tasks=tasks), start, baseline


def _check_agent(store: Store, suite: Suite, here: bool) -> None:
    if suite.agent.command and any(task.tokens or task.turns for task in suite.tasks):
        warn("A command's tokens and turns cannot be counted, so only `seconds` limits this agent.")
    if suite.agent.model and here:
        from waypost._agent.models import Provider

        Provider(suite.agent.model).check_key()
    if suite.agent.function:
        with contextlib.closing(Worker(store, suite.agent)) as worker:
            worker.check(suite.agent.function)


def _baselines(
    store: Store, suite: Suite, old: Plan | None, pinned: str | None, here: bool, tell: Tell
) -> dict[str, str]:
    """Each task's baseline. Every file is read before the first is built, and a task that has begun keeps its own."""
    library = Baselines(store)
    if pinned:
        _register_secrets(store, library.get(pinned)._recipe, here)
        return {task.id: str(library.get(pinned)) for task in suite.tasks}
    recipes: dict[str, Recipe] = {}
    found: dict[str, Baseline] = {}
    for task in suite.tasks:
        try:
            if task.baseline not in recipes:
                is_file = task.baseline.lower().endswith(".toml")
                recipes[task.baseline] = read_recipe(task.baseline) if is_file else library.get(task.baseline)._recipe
                _register_secrets(store, recipes[task.baseline], here)
        except UsageError as error:
            raise UsageError(f"{suite.path}, task {task.id!r}, the key 'baseline': {error}") from None
    begun = {task.id: old.tasks[task.id].baseline for task in suite.tasks if old and task.id in old.tasks}
    for reference, name in {task.baseline: begun[task.id] for task in suite.tasks if task.id in begun}.items():
        found[reference] = baseline = library.get(name)
        if baseline._recipe != recipes[reference]:
            raise UsageError(f"The baseline {reference} has changed since this evaluation began. {_ANEW}.")
        if reference.lower().endswith(".toml") and not _is_current(baseline):
            warn(f"What {reference} is built from has changed. This evaluation carries on with {baseline}.")
    built = library.list()
    for reference, recipe in recipes.items():
        if reference in found:
            continue
        if not reference.lower().endswith(".toml"):
            found[reference] = library.get(reference)
        elif current := next((one for one in built if one._recipe == recipe and _is_current(one)), None):
            found[reference] = current
        else:
            tell(f"Building the baseline {recipe.name}.")
            found[reference] = library.build(reference)
    return {task.id: begun.get(task.id) or str(found[task.baseline]) for task in suite.tasks}


def _register_secrets(store: Store, recipe: Recipe, required: bool) -> None:
    """Those from the environment must stay out of the plan and of an error's row, too."""
    store._secrets = store._secrets | secret_values(recipe.secrets, store._secrets, required=required)


def _is_current(baseline: Baseline) -> bool:
    """Whether nothing that it was built from has changed since."""
    recipe, built = baseline._recipe, baseline.built.timestamp()
    for root in filter(None, (recipe.workspace, recipe.base.partition("rootfs:")[2])):
        inside = (os.path.join(folder, name) for folder, *names in os.walk(root) for some in names for name in some)
        if os.lstat(root).st_ctime > built or any(os.lstat(path).st_ctime > built for path in inside):
            return False
    return not baseline.drifted()
