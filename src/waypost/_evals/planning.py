"""From a suite to a stored plan. All that can be refused is refused before a baseline is built."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from waypost._base.errors import UsageError, WaypostError, warn
from waypost._base.text import name_some
from waypost._episodes import baseline as baselines
from waypost._episodes import finishing, rentals
from waypost._episodes.baseline import StoredBaseline
from waypost._episodes.build import build
from waypost._episodes.contract import facts_in
from waypost._episodes.folder_policy import secret_values
from waypost._episodes.overlay import Files
from waypost._episodes.recipe import Recipe, read_recipe
from waypost._evals import harbor_images, harbor_trial
from waypost._evals.attempts import Worker
from waypost._evals.first_start import check_gateway_possible, names_a_provider
from waypost._evals.plan import FORMAT, LATER_FORMAT, Plan, Source, StoredTask, attempts_at, read_plan
from waypost._evals.rescoring import Earlier, suite_to_rescore
from waypost._evals.results_file import Key, ResultsFile
from waypost._evals.suite import ORACLE, AgentSpec, Suite, Task
from waypost._journal.extensions import EVALUATION
from waypost._journal.markers import TASK_READY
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
from waypost._runs.session.session import Session
from waypost._runtimes import sandboxes
from waypost._runtimes.spec import Base

_ANEW = "Put it back, or start a new evaluation with another --out"
Tell = Callable[[str], object]


class UnsavedPlan(NamedTuple):
    """A plan before it is stored."""

    suite: Suite  # with only the tasks to run
    source: Source | None
    baselines: dict[str, str]  # by task
    unbuilt: dict[str, str]  # by task, why it has none
    earlier: Earlier | None  # what is to be judged again

    def keys(self) -> list[Key]:
        """Every task's first attempt, then every task's second, and so on."""
        tasks = [task.id for task in self.suite.tasks]
        if self.earlier:
            return [key for key in self.earlier.keys if key[0] in tasks]
        return [(task, number) for number in range(1, self.suite.attempts + 1) for task in tasks]

    def save(self, store: Store, run: Run, old: Plan | None, file: ResultsFile) -> Plan:
        """Tasks may be added to a plan, and corrected until one of their attempts is scored. Those then start over."""
        suite = self.suite
        session = session_of(run)
        entries = dict(old.tasks) if old else {}
        refs: dict[int, bytes] = {}  # tasks share the suite's own files
        outdated: list[str] = []
        for task in suite.tasks:
            if task.id in self.unbuilt:
                continue
            entry = self._stored(session, task, refs)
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
            session.draft.keep_refs(filter(None, [entry.task, entry.files, entry.verify_files, entry.solution_files]))
        if outdated and not self.earlier:
            warn(
                f"These attempts start over, since their task has changed: {name_some(outdated)}. "
                "Their work is deleted, and the agent runs again. After a change to a verifier alone, "
                "--rescore would have kept it."
            )
        for attempt in outdated:
            store.delete(attempt)
        rescored = self.earlier.evaluation if self.earlier else None
        format = old.evaluation_format if old else FORMAT
        if rescored or suite.agent.name or any(t.must_pass or t.cost or t.verifier == "shared" for t in suite.tasks):
            format = LATER_FORMAT
        plan = Plan(evaluation_format=format, agent=suite.agent, source=self.source, rescored=rescored, tasks=entries)
        run.state = plan.as_state()
        run.checkpoint()
        return plan

    def _stored(self, session: Session, task: Task, refs: dict[int, bytes]) -> StoredTask:
        def keep(data: bytes) -> bytes:
            if any(needle in data for needle in session.secrets.needles):
                raise UsageError(
                    f"{self.suite.path}, task {task.id!r}: it holds a secret. Name that in the baseline's `secrets`."
                )
            return session.batch.put(data)

        def keep_files(files: Files) -> bytes:
            if id(files) not in refs:
                refs[id(files)] = keep(msgspec.msgpack.encode(files, order="sorted"))
            return refs[id(files)]

        bare = replace(task, baseline="", files={}, verify_files={}, solution_files={})
        is_needed = task.solution_files and self.suite.agent.name == ORACLE
        return StoredTask(
            self.baselines[task.id],
            keep(msgspec.json.encode(bare, order="sorted")),
            keep_files(task.files),
            keep_files(task.verify_files),
            keep_files(task.solution_files) if is_needed else b"",
        )


def draft_plan(
    store: Store,
    suite: Suite,
    id: str | None,
    source: str | None,
    only: Sequence[str],
    *,
    earlier: Earlier | None = None,
    here: bool,
    jobs: int = 1,
    tell: Tell,
) -> UnsavedPlan:
    """`id` is the evaluation to carry on. Unless the attempts run `here`, keys and secrets are the workers' affair."""
    old = read_plan(store, id) if id else None
    if earlier:
        suite = suite_to_rescore(suite, earlier, only)
        source = str(earlier.plan.source) if earlier.plan.source else None
    suite, start, pinned = _choose(store, suite, source, only, old)
    if old:
        _check_same(old, suite.agent, start, earlier, f"evaluation {id}, which the results file holds")
    _check_tasks(store, suite, start, here)
    if not earlier:
        _check_agent(store, suite, here)
    if earlier and suite.images:  # what their containers changed fits only the image that they had
        kept = {task.id: earlier.plan.tasks[task.id].baseline for task in suite.tasks}
        return UnsavedPlan(suite, start, kept, {}, earlier)
    found, unbuilt = find_baselines(store, suite, old, pinned, here=here, jobs=jobs, tell=tell)
    return UnsavedPlan(suite, start, found, unbuilt, earlier)


def _check_same(old: Plan, agent: AgentSpec, start: Source | None, earlier: Earlier | None, name: str) -> None:
    differs = {
        "--rescore": old.rescored != (earlier.evaluation if earlier else None),
        "agent": old.agent != agent,
        "--from": old.source != start,
    }
    for what, is_different in differs.items():
        if is_different:
            raise UsageError(f"The {what} differs from that of {name}. {_ANEW}.")


def _check_tasks(store: Store, suite: Suite, start: Source | None, here: bool) -> None:
    for task in suite.tasks:
        if start and task.verifier == "shared":
            raise UsageError(f"Task {task.id} has a shared verifier, and a branch has no processes. Drop --from.")
        if task.harbor and not here:
            raise UsageError("A Harbor task's image is built in this machine's engine only. Drop --fleet.")
        if task.harbor:
            solving = task.harbor.solution_env if suite.agent.name == ORACLE else {}
            given = secrets_of(store)
            values: list[str] = []
            for variables in (task.harbor.env, task.harbor.verify_env, solving):
                values += harbor_trial.resolved(variables, given, task.id).values()
            if taken := [name for name, value in given.items() if value in values]:
                warn(f"Task {task.id} asks for {name_some(taken)}, and gets that in its container.")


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
    is_limited = any(task.tokens or task.turns or task.cost for task in suite.tasks)
    if suite.agent.command and is_limited and here and not names_a_provider(os.environ):
        warn("No provider's key or base URL is set, so this command gets no model, and only `seconds` limits it.")
    if suite.agent.is_foreign and here:
        from waypost._evals.named_agents import NAMED

        NAMED[str(suite.agent.name)].upstream({**os.environ, **secrets_of(store)})
    if suite.agent.name == ORACLE and (unsolved := [task.id for task in suite.tasks if not task.solution]):
        lack = "solution/solve.sh" if suite.images else "key 'solution'"
        raise UsageError(f"The oracle runs a task's solution, and {name_some(unsolved)} has no {lack}. Add it.")
    if suite.agent.own_model and here:
        from waypost._agent.models import Provider

        Provider(suite.agent.own_model).check_key()
    if suite.agent.function:
        with contextlib.closing(Worker(store, suite.agent)) as worker:
            worker.check(suite.agent.function)


def find_baselines(
    store: Store, suite: Suite, old: Plan | None, pinned: str | None, *, here: bool, jobs: int, tell: Tell
) -> tuple[dict[str, str], dict[str, str]]:
    """Each task's baseline; and for a Harbor task whose image could not be built, why.

    Every file is read before the first is built, and a task that has begun keeps its own.
    """
    if pinned:
        baseline = baselines.find(storage_of(store), pinned)
        _register_secrets(store, baseline.recipe, here)
        _check_runtime(store, suite, baseline.recipe, here)
        if here:
            rentals.check_reachable(storage_of(store), [baseline.recipe.runtime])
        return {task.id: str(baseline) for task in suite.tasks}, {}
    if suite.images:
        recipes, failures = _build_images(suite, jobs, tell)
    else:
        recipes = _read_recipes(store, suite, here)
        failures = {}
    tasks = [task for task in suite.tasks if task.baseline in recipes]
    planned = old.tasks if old else {}
    begun = {task.id: planned[task.id].baseline for task in tasks if task.id in planned}
    # A Harbor task has a baseline to itself, so a change to that is a change to the task, which `save` rules on.
    if suite.images:
        begun = {
            t.id: begun[t.id] for t in tasks if t.id in begun and _is_from(store, begun[t.id], recipes[t.baseline])
        }
    in_use = {task.baseline: begun[task.id] for task in tasks if task.id in begun}
    found = {reference: _still_valid(store, name, reference, recipes[reference]) for reference, name in in_use.items()}
    built = baselines.stored(storage_of(store))
    for reference, recipe in recipes.items():
        if reference not in found:
            found[reference] = _find_or_build(store, reference, recipe, built, tell)
    unbuilt = {task.id: failures[task.baseline] for task in suite.tasks if task.baseline in failures}
    return {task.id: begun.get(task.id) or str(found[task.baseline]) for task in tasks}, unbuilt


def _is_from(store: Store, baseline: str, recipe: Recipe) -> bool:
    return baselines.find(storage_of(store), baseline).recipe == recipe


def _build_images(suite: Suite, jobs: int, tell: Tell) -> tuple[dict[str, Recipe], dict[str, str]]:
    """The recipes, and the reasons for failure, by each task's `baseline`. One bad Dockerfile stops no other task."""
    images = {task.baseline: suite.images[task.baseline] for task in suite.tasks}
    harbor_images.engine_of(next(iter(images.values())).recipe.runtime).call("version")
    recipes = {}
    failures = {}
    pool = ThreadPoolExecutor(jobs, "waypost-build")
    try:
        builder = harbor_images.Builder(tell)
        builds = {reference: pool.submit(builder.recipe_for, image) for reference, image in images.items()}
        for reference, future in builds.items():
            try:
                recipes[reference] = future.result()
            except WaypostError as error:
                failures[reference] = f"Its image could not be had. {error}"
    finally:
        pool.shutdown(cancel_futures=True)
    return recipes, failures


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
                recipe = read_recipe(task.baseline, suite.runtime)
            else:
                recipe = baselines.find(storage_of(store), task.baseline).recipe
            _register_secrets(store, recipe, here)
            _check_runtime(store, suite, recipe, here)
        except UsageError as error:
            raise UsageError(f"{suite.path}, task {task.id!r}, the key 'baseline': {error}") from None
        recipes[task.baseline] = recipe
    if here:  # or each attempt would meet a wrong key, and be retried for it
        rentals.check_reachable(storage_of(store), {recipe.runtime for recipe in recipes.values()})
    return recipes


def _check_runtime(store: Store, suite: Suite, recipe: Recipe, here: bool) -> None:
    if suite.runtime not in (None, recipe.runtime):
        raise UsageError(f"The baseline {recipe.name} is built for {recipe.runtime}. Name its file, or drop --runtime.")
    if here:
        baselines.check_possible(recipe)
        check_gateway_possible(suite.agent, recipe, secrets_of(store))


def _still_valid(store: Store, name: str, reference: str, recipe: Recipe) -> StoredBaseline:
    """The build that the evaluation began on, unless the suite now asks for another recipe."""
    baseline = baselines.find(storage_of(store), name)
    if (began_on := baseline.recipe.runtime) != recipe.runtime:
        raise UsageError(f"This evaluation began on {began_on}, not {recipe.runtime}. Pass --runtime {began_on}.")
    if baseline.recipe != recipe:
        raise UsageError(f"The baseline {reference} has changed since this evaluation began. {_ANEW}.")
    if _is_file(reference) and not _is_current(baseline):
        warn(f"What {reference} is built from has changed. This evaluation carries on with {baseline}.")
    return baseline


def _find_or_build(
    store: Store, reference: str, recipe: Recipe, built: list[StoredBaseline], tell: Tell
) -> StoredBaseline:
    if not (_is_file(reference) or recipe.whole_image):
        return baselines.find(storage_of(store), reference)
    return baseline_for(store, recipe, built, tell)


def baseline_for(
    store: Store, recipe: Recipe, built: list[StoredBaseline] | None = None, tell: Tell = str
) -> StoredBaseline:
    """A current build of the recipe from among `built`, by default all in the store; or else a new one."""
    for baseline in baselines.stored(storage_of(store)) if built is None else built:
        if baseline.recipe == recipe and _is_current(baseline):
            return baseline
    if not recipe.whole_image:
        tell(f"Building the baseline {recipe.name}.")
    return build(storage_of(store), secrets_of(store), recipe, None)


def _register_secrets(store: Store, recipe: Recipe, required: bool) -> None:
    """Those from the environment must stay out of the plan and of an error's row, too."""
    set_secrets(store, secrets_of(store) | secret_values(recipe.secrets, secrets_of(store), required=required))


def _is_current(baseline: StoredBaseline) -> bool:
    """Whether nothing that it was built from has changed since."""
    recipe = baseline.recipe
    if recipe.whole_image:
        image = Base("image", recipe.base.removeprefix("image:"))
        return sandboxes.fingerprint(image, recipe.runtime) == baseline.manifest.fingerprint
    built = baseline.built.timestamp()
    for root in filter(None, (recipe.workspace, recipe.base.partition("rootfs:")[2])):
        inside = (os.path.join(folder, name) for folder, *names in os.walk(root) for some in names for name in some)
        if os.lstat(root).st_ctime > built or any(os.lstat(path).st_ctime > built for path in inside):
            return False
    return not baseline.drifted()
