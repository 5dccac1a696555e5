"""One attempt, from wherever its journal stands to its verdict. A kill at any point loses only the step in hand."""

from __future__ import annotations

import os
import re
import time
from itertools import pairwise
from typing import Any, Protocol, cast

from msgspec import Struct
from msgspec.structs import asdict

from waypost._base import faults
from waypost._base.errors import RunNotFound, RunPaused, UnusableReplies, UsageError, WaypostError
from waypost._base.text import clip
from waypost._dialects import DIALECTS
from waypost._episodes import finishing
from waypost._episodes.contract import Contract, facts_in
from waypost._episodes.opening import open_episode
from waypost._episodes.overlay import Files, lay_over
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.services import last_words, shell
from waypost._episodes.verifier import TASK_READY, ready_tree
from waypost._evals import agents, results
from waypost._evals.plan import Plan, attempt_id
from waypost._evals.suite import Task
from waypost._journal.extensions import ATTEMPT_ENDED, EVALUATION, AttemptEnding, AttemptIdentity
from waypost._journal.reader import Span
from waypost._runs.access import fold_of, row_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.folder.places import made_folder
from waypost._runs.options import RunOptions
from waypost._runs.session.events import watchers
from waypost._runs.session.session import Session

_SETUP_SECONDS = 3600
_LOG_BYTES = 4000
# A broken or truncated reply is the provider's doing, and so is not here.
_MODEL_FAILURES: dict[str, str] = {
    "refused": "refused",
    "empty": "unusable",
    "cut": "unusable",
    "cut_silent": "unusable",
    "unrunnable": "unusable",
    "invalid": "unusable",
}


class Assignment(Struct, frozen=True):
    """It brings the plan that its sender checked, which the store could meanwhile have been given another of."""

    evaluation: str
    plan: Plan
    task: str
    number: int
    retries: int = 0
    late: bool = False  # the last process was killed because the agent did not stop at its time limit


class Supervisor(Protocol):
    def alarm(self, seconds: float | None) -> None:
        """Have this process killed in that many seconds, or with None not at all."""

    def draining(self) -> bool:
        """Whether to leave the attempt at its next checkpoint, for another worker."""


def run_attempt(store: Store, assignment: Assignment, supervisor: Supervisor) -> None:
    id = attempt_id(assignment.evaluation, assignment.task, assignment.number)
    task = assignment.plan.task(store, assignment.task)
    identity: AttemptIdentity = {"id": assignment.evaluation, "task": assignment.task, "attempt": assignment.number}
    with _open(store, assignment.plan, task, id, identity) as episode:
        if episode.facts.state != "finished":
            if not results.ending(store.read(id)):
                _work_on(store, episode, assignment, task, supervisor)
            if supervisor.draining():
                episode.detach()
                return
            finishing.conclude(episode, task.verify, task.verify_files, task.verify_seconds)
        episode.drop_files()  # its checkpoints have them, and a night of attempts would fill the disk


def _work_on(store: Store, episode: OwnedEpisode, assignment: Assignment, task: Task, supervisor: Supervisor) -> None:
    if not assignment.plan.source and not ready_tree(episode):
        _set_up(episode, task, assignment.plan.agent.script)
    if supervisor.draining():
        return
    if ended := _let_agent_work(store, episode, assignment, task, supervisor):
        _record_ending(episode, ended | {"retries": assignment.retries})


def _open(store: Store, plan: Plan, task: Task, id: str, identity: AttemptIdentity) -> OwnedEpisode:
    agent = plan.agent
    options: RunOptions = {
        "_recorded": EVALUATION.entry(identity),
        "hold_repeats": False,
        "wait": storage_of(store).leases.seconds + 5,  # the attempts of a killed evaluation may still be dying
        "system": agent.system,
        "dialect": agent.model.partition(":")[0] if agent.model else agent.dialect,
        "context_window": agent.context_window,
        "handover_turns": agent.handover_turns,
        "versions": {"model": agent.model} if agent.model else {},
    }
    terms: dict[str, Any] = {"verify": task.verify, "verify_seconds": task.verify_seconds}
    if task.artifacts:
        terms["artifacts"] = task.artifacts
    if task.may_change is not None:
        terms["may_change"] = task.may_change
    try:
        _check_own_folder(store.read(id))
    except RunNotFound:
        if plan.source:
            store.fork(plan.source.run, plan.source.seq, new_id=id)
            _check_own_folder(store.read(id))
    if plan.source is None:
        return open_episode(store, id, options | {"goal": task.goal}, task.baseline, Contract(**terms), start=False)
    episode = open_episode(store, id, options, task.baseline, start=False)
    if episode.facts.state != "finished":  # where the suite is silent, a branch keeps its parent's terms
        terms |= {"retain": "workspace", "retain_seconds": None}
        episode.stage_facts(contract=Contract(**asdict(episode.contract) | terms))
    return episode


def _check_own_folder(view: RunView) -> None:
    """A stored run must not lead a worker to a folder of its machine, or to another recipe than the one it checked."""
    made = made_folder(storage_of(view), row_of(view))
    folder = view.workspace
    if facts_in(fold_of(view), view.id).recipe or (folder and folder.parts[-2:] != made.parts[-2:]):
        raise UsageError(
            f"Run {view.id} works in a folder that no evaluation made. Delete it, then repeat the command."
        )


def _set_up(episode: OwnedEpisode, task: Task, script: Files) -> None:
    if episode.session.fold.progress.tree is None:
        episode.start()
    else:  # an earlier set-up was cut short
        episode.reset()
    absent = {name: file for name, file in script.items() if not os.path.lexists(episode.workspace / name)}
    if files := absent | task.files:
        if episode.recipe.services:
            episode.stop()  # nothing else may write meanwhile, and they are to start on the task's files
        lay_over(episode.workspace, files)
    if task.setup:
        episode.start()
        result = episode.exec(task.setup, timeout=_SETUP_SECONDS)
        if result.code != 0:
            how = "timed out" if result.code is None else f"exited with {result.code}"
            said = last_words(result.stdout + result.stderr, episode.session.secrets)
            raise WaypostError(f"The setup of task {task.id} ({clip(task.setup, 80)}) {how}{said}. Correct it.")
        episode.stop()  # so that the agent finds only what it would find after a crash
    faults.reach("attempt.set_up")
    episode.run.checkpoint(TASK_READY)


def _check_verifier(episode: OwnedEpisode, task: Task) -> None:
    """A program that is missing, where no agent could put one, would pass for a night of wrong answers."""
    recipe = episode.recipe
    program = re.fullmatch(r"\s*([\w.+-]+)( [^|;(\n]*)?\s*", task.verify)
    folders = recipe.env.get("PATH", "/").split(":")
    if not program or recipe.persist or any(not f.startswith("/") or f.startswith(recipe.workdir) for f in folders):
        return
    if episode.live_sandbox().exec(shell(f"command -v -- {program[1]}")).code != 0:
        raise UsageError(
            f"The verifier of task {task.id} runs {program[1]}, which the baseline {recipe.name} does not have. "
            "Install it in the baseline's `setup`, and start anew with another --out."
        )


def _seconds_spent(session: Session) -> float:
    """The agent's time under earlier owners: the gaps between checkpoints, but not those in which it was dead."""
    spent = 0.0
    clock = None
    for earlier, record in pairwise(session.journal.records(Span(session.run.number, 1, session.seq))):
        clock = earlier.owner.clock if earlier.owner else clock
        if record.label == TASK_READY:
            spent = 0.0
        elif record.kind != "start" and (record.owner is None or record.owner.clock == clock):
            spent += max(0.0, record.time - earlier.time)
    return spent


def _let_agent_work(
    store: Store, episode: OwnedEpisode, assignment: Assignment, task: Task, supervisor: Supervisor
) -> dict[str, Any] | None:
    """How the agent ended, or None if it has only paused for a drain."""
    session = episode.session
    spent = _seconds_spent(episode.session)
    if assignment.late or spent >= task.seconds:
        return {"stopped": "time", "seconds": task.seconds}
    episode.start()
    _check_verifier(episode, task)
    start = results.inherited(store.read(episode.id))
    began = time.time()
    left = task.seconds - spent
    token_limit = task.tokens + start.input_tokens + start.output_tokens if task.tokens else None
    turn_limit = task.turns + start.turn if task.turns else None
    session.draft.change_setup(deadline=began + left, token_budget=token_limit, turn_budget=turn_limit)
    paused, ended = _act_watched(episode, assignment, task, supervisor, left)
    progress = session.fold.progress
    if time.time() >= began + left and ended.get("agent_exit_code") is None:
        ended["stopped"] = "time"
    elif paused and supervisor.draining():
        return None
    elif paused and token_limit and progress.input_tokens + progress.output_tokens >= token_limit:
        ended["stopped"] = "tokens"
    elif paused and turn_limit and progress.turn >= turn_limit:
        ended["stopped"] = "turns"
    return ended | {"seconds": round(spent + time.time() - began, 3)}


class _Watcher:
    """Follows the attempt's run while the agent works, whoever's loop drives it."""

    def __init__(self, episode: OwnedEpisode, supervisor: Supervisor) -> None:
        self._episode = episode
        self._supervisor = supervisor
        self.paused = False

    def __call__(self, event: str, session: Session, detail: Any) -> None:
        if session is not self._episode.session:
            return
        if event == "request":
            results.note_tools(session)
        elif event == "commit" and detail.kind == "pause":  # a function may swallow the exception
            self.paused = True
        elif event in ("reply", "outcome") and self._supervisor.draining():  # any earlier would cut a command short
            self._episode.run.pause("its worker is draining")


def _act_watched(
    episode: OwnedEpisode, assignment: Assignment, task: Task, supervisor: Supervisor, seconds: float
) -> tuple[bool, dict[str, Any]]:
    """Whether the run paused, and what is known of the agent's ending."""
    ended: dict[str, Any] = {"stopped": "finished"}
    watcher = _Watcher(episode, supervisor)
    watchers.append(watcher)
    supervisor.alarm(seconds)
    try:
        if result := agents.act(assignment.plan.agent, episode, task, assignment.number, supervisor.draining):
            output = episode.session.secrets.hide(result.stdout + result.stderr)
            ended |= {"agent_exit_code": result.code, "agent_log": output[-_LOG_BYTES:].decode(errors="replace")}
    except RunPaused:
        return True, ended
    except UsageError as error:
        if "Pass dialect=" not in str(error):
            raise
        raise UsageError(
            f"The agent names no dialect. Set its key 'dialect' to one of {', '.join(DIALECTS)}."
        ) from None
    except UnusableReplies as error:  # the model's answer to the task: as an error it would be left out of the score
        stopped = _MODEL_FAILURES.get(error.setback)
        if not stopped:
            raise
        ended |= {"stopped": stopped, "agent_log": episode.session.secrets.hide(str(error))[:_LOG_BYTES]}
    finally:
        supervisor.alarm(None)
        watchers.remove(watcher)
    return watcher.paused, ended


def _record_ending(episode: OwnedEpisode, ended: dict[str, Any]) -> None:
    """One commit says that the agent is done and holds its last files."""
    session = episode.session
    seq = episode.session.seq
    ended |= {"trace": session.fold.trace}
    session.draft.extend(ATTEMPT_ENDED, cast(AttemptEnding, ended))
    session.draft.change_setup(deadline=None)
    if episode.stop() == seq:
        episode.run.checkpoint()
    faults.reach("attempt.ended")
