"""From a suite to a stored plan. All that can be refused is refused before a baseline is built."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from waypost._base.errors import UsageError, warn
from waypost._episodes import baseline as baselines
from waypost._episodes import finishing
from waypost._episodes.baseline import StoredBaseline
from waypost._episodes.build import build
from waypost._episodes.contract import facts_in
from waypost._episodes.folder_policy import secret_values
from waypost._episodes.overlay import Files
from waypost._episodes.recipe import Recipe, read_recipe
from waypost._episodes.verifier import TASK_READY
from waypost._evals.attempts import Worker
from waypost._evals.plan import Plan, Source, StoredTask, attempts_at, read_plan
from waypost._evals.results_file import ResultsFile
from waypost._evals.suite import Suite, Task
from waypost._journal.extensions import EVALUATION
from waypost._runs.access import (
    fold_of,
    journal_of,
    point_of,
    row_of,
    secrets_of,
    session_of,
    set_secrets,
    setup_of,
    storage_of,
)
from waypost._runs.api.run import Run
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView

_ANEW = "Put it back, or start a new evaluation with another --out"
Tell = Callable[[str], object]


class UnsavedPlan(NamedTuple):
    """A plan before it is stored."""

    suite: Suite  # with only the tasks to run
    source: Source | None
    baselines: dict[str, str]  # by task

    def save(self, store: Store, run: Run, old: Plan | None, file: ResultsFile) -> Plan:
        """Tasks may be added to a plan, and corrected until one of their attempts is scored. Those then start over."""
        suite = self.suite
        session = session_of(run)
        entries = dict(old.tasks) if old else {}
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
            entry = StoredTask(self.baselines[task.id], bare, refs[id(task.files)], refs[id(task.verify_files)])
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
            session.draft.keep_refs([entry.task, entry.files, entry.verify_files])
        for attempt in outdated:
            store.delete(attempt)
        plan = Plan(agent=suite.agent, source=self.source, tasks=entries)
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
        run = source.partition("@")[0]
        view = _read_source(store, source, old)
        storage_of(store).catalog.restorable(point_of(view))
        facts = facts_in(fold_of(view), run)
        baseline = facts.baseline
        if not baseline:
            raise UsageError(f"Run {run} works in your own folder. Branch an episode that was made on a baseline.")
        start = Source(storage_of(store).catalog.name(point_of(view).run), view.seq)
        hidden = finishing.hidden_files(facts.contract)  # read here: no worker reads a folder that a stored run names
        if made_for := EVALUATION.of(setup_of(view)):
            only = only or [made_for["task"]]
            if _is_before_task_files(store, view):
                raise UsageError(f"At {start} the task's files were not yet in place. Use {run}@{TASK_READY} or later.")
    tasks = _named_tasks(suite, only)
    if start and len(tasks) > 1:
        raise UsageError(f"The branches of {start} need one task to be judged by. Name it with --task.")
    tasks = [replace(task, verify_files=hidden | task.verify_files) for task in tasks] if hidden else tasks
    return replace(suite, tasks=tasks), start, baseline


def _read_source(store: Store, source: str, old: Plan | None) -> RunView:
    run, at_sign, at = source.partition("@")
    if at_sign:
        return store.read(run, at)
    if old and old.source and old.source.run == run:  # its latest may have moved since the evaluation began
        return store.read(run, old.source.seq)
    return store.read(run)


def _is_before_task_files(store: Store, view: RunView) -> bool:
    marked = storage_of(store).catalog.marked(row_of(view), f"label:{TASK_READY}")
    return bool(marked) and not journal_of(store).latest_in(journal_of(store).lineage(point_of(view)), marked)


def _named_tasks(suite: Suite, only: Sequence[str]) -> list[Task]:
    if unknown := sorted(set(only) - {task.id for task in suite.tasks}):
        raise UsageError(f"{suite.path} has no task {unknown[0]!r:.60}. Name one of its tasks with --task.")
    return [task for task in suite.tasks if not only or task.id in only]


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
    if pinned:
        baseline = baselines.find(storage_of(store), pinned)
        _register_secrets(store, baseline.recipe, here)
        return {task.id: str(baseline) for task in suite.tasks}
    recipes = _read_recipes(store, suite, here)
    planned = old.tasks if old else {}
    begun = {task.id: planned[task.id].baseline for task in suite.tasks if task.id in planned}
    in_use = {task.baseline: begun[task.id] for task in suite.tasks if task.id in begun}
    found = {reference: _still_valid(store, name, reference, recipes[reference]) for reference, name in in_use.items()}
    built = baselines.stored(storage_of(store))
    for reference, recipe in recipes.items():
        if reference not in found:
            found[reference] = _find_or_build(store, reference, recipe, built, tell)
    return {task.id: begun.get(task.id) or str(found[task.baseline]) for task in suite.tasks}


def _is_file(reference: str) -> bool:
    """A suite refers to a baseline by its file or by its name."""
    return reference.lower().endswith(".toml")


def _read_recipes(store: Store, suite: Suite, here: bool) -> dict[str, Recipe]:
    """By the suite's reference to each."""
    recipes: dict[str, Recipe] = {}
    for task in suite.tasks:
        if task.baseline in recipes:
            continue
        try:
            if _is_file(task.baseline):
                recipe = read_recipe(task.baseline)
            else:
                recipe = baselines.find(storage_of(store), task.baseline).recipe
            _register_secrets(store, recipe, here)
        except UsageError as error:
            raise UsageError(f"{suite.path}, task {task.id!r}, the key 'baseline': {error}") from None
        recipes[task.baseline] = recipe
    return recipes


def _still_valid(store: Store, name: str, reference: str, recipe: Recipe) -> StoredBaseline:
    """The build that the evaluation began on, unless the suite now asks for another recipe."""
    baseline = baselines.find(storage_of(store), name)
    if baseline.recipe != recipe:
        raise UsageError(f"The baseline {reference} has changed since this evaluation began. {_ANEW}.")
    if _is_file(reference) and not _is_current(baseline):
        warn(f"What {reference} is built from has changed. This evaluation carries on with {baseline}.")
    return baseline


def _find_or_build(
    store: Store, reference: str, recipe: Recipe, built: list[StoredBaseline], tell: Tell
) -> StoredBaseline:
    if not _is_file(reference):
        return baselines.find(storage_of(store), reference)
    for baseline in built:
        if baseline.recipe == recipe and _is_current(baseline):
            return baseline
    tell(f"Building the baseline {recipe.name}.")
    return build(storage_of(store), secrets_of(store), recipe, None)


def _register_secrets(store: Store, recipe: Recipe, required: bool) -> None:
    """Those from the environment must stay out of the plan and of an error's row, too."""
    set_secrets(store, secrets_of(store) | secret_values(recipe.secrets, secrets_of(store), required=required))


def _is_current(baseline: StoredBaseline) -> bool:
    """Whether nothing that it was built from has changed since."""
    recipe = baseline.recipe
    built = baseline.built.timestamp()
    for root in filter(None, (recipe.workspace, recipe.base.partition("rootfs:")[2])):
        inside = (os.path.join(folder, name) for folder, *names in os.walk(root) for some in names for name in some)
        if os.lstat(root).st_ctime > built or any(os.lstat(path).st_ctime > built for path in inside):
            return False
    return not baseline.drifted()
