"""One attempt, from wherever its journal stands to its verdict. A kill at any point loses only the step in hand."""

from __future__ import annotations

import contextlib
import os
import re
import time
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from msgspec import Struct
from msgspec.structs import asdict

from waypost._base import faults
from waypost._base.errors import RunNotFound, RunPaused, RunWaiting, UnusableReplies, UsageError, WaypostError, warn
from waypost._base.text import clip
from waypost._dialects import DIALECTS
from waypost._episodes import baseline as baselines
from waypost._episodes import finishing, saved_root
from waypost._episodes.blame import Reach
from waypost._episodes.contract import Contract, facts_in
from waypost._episodes.grading import last_line
from waypost._episodes.opening import open_episode
from waypost._episodes.overlay import Files, lay_over
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.services import last_words, shell
from waypost._episodes.start_failures import start_failure
from waypost._episodes.verifier import ready_tree
from waypost._evals import agents, harbor_trial, restarts, results
from waypost._evals.first_start import check_gateway_possible, first_start, needs_gateway, put_files_back
from waypost._evals.plan import Plan, Source, attempt_id
from waypost._evals.suite import AgentSpec, Task
from waypost._journal.extensions import ATTEMPT_ENDED, EVALUATION, OUTAGE_SECONDS, AttemptEnding, AttemptIdentity
from waypost._journal.markers import TASK_READY
from waypost._journal.reader import Span
from waypost._runs.access import fold_of, row_of, secrets_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.calls.replay import start_again
from waypost._runs.folder.places import made_folder
from waypost._runs.options import RunOptions
from waypost._runs.session.events import watchers
from waypost._runs.session.session import Session
from waypost._runtimes.container import Container
from waypost._runtimes.outages import outages

if TYPE_CHECKING:
    from waypost._evals.through_gateway import ModelAccess

_SETUP_SECONDS = 3600
_LOG_BYTES = 4000
_NAP_SECONDS = 0.2
# A broken or truncated reply is the provider's doing, and so is not here.
MODEL_FAILURES: dict[str, str] = {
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
    runs_alone: bool = False  # so it needs no network of its own


class Supervisor(Protocol):
    def alarm(self, seconds: float | None) -> None:
        """Have this process killed in that many seconds, or with None not at all."""

    def draining(self) -> bool:
        """Whether to leave the attempt at its next checkpoint, for another worker."""


class _Undrained(NamedTuple):
    """For an attempt that would have to start over elsewhere."""

    supervisor: Supervisor

    def alarm(self, seconds: float | None) -> None:
        self.supervisor.alarm(seconds)

    def draining(self) -> bool:
        return False


def run_attempt(store: Store, assignment: Assignment, supervisor: Supervisor) -> None:
    plan = assignment.plan
    task = plan.task(store, assignment.task)
    identity: AttemptIdentity = {"id": assignment.evaluation, "task": assignment.task, "attempt": assignment.number}
    with _open(store, plan, task, identity) as episode:
        equip(store, episode, task, own_network=not assignment.runs_alone)
        if episode.facts.state != "finished":
            if task.verifier == "shared":
                supervisor = _Undrained(supervisor)
            if not plan.rescored:
                _work_on(store, episode, assignment, task, supervisor)
            if supervisor.draining():
                episode.detach()
                return
            conclude(store, episode, task)
        episode.drop_files()  # its checkpoints have them, and a night of attempts would fill the disk


def equip(store: Store, episode: OwnedEpisode, task: Task, *, own_network: bool) -> None:
    """Give an attempt's sandboxes what no stored baseline says."""
    episode.own_network = own_network
    if task.harbor:
        episode.extra_env = harbor_trial.resolved(task.harbor.env, secrets_of(store), task.id)


def conclude(store: Store, episode: OwnedEpisode, task: Task) -> None:
    if task.verifier == "fresh":
        finishing.conclude(episode, task.verifier_terms())
        return
    episode.start()
    if task.harbor:
        harbor_trial.conclude(episode, task, secrets_of(store))
    else:
        finishing.conclude_shared(episode, task.verifier_terms())


def _work_on(store: Store, episode: OwnedEpisode, assignment: Assignment, task: Task, supervisor: Supervisor) -> None:
    agent = assignment.plan.agent
    if task.verifier == "shared" and not assignment.late:
        has_ended = bool(results.ending_in(episode.session.fold))
        restarts.start_over_if_lost(episode, has_ended=has_ended, replays=bool(first_start(episode.session)))
    if results.ending_in(episode.session.fold):
        return
    with _model_access(store, episode, agent) as access:
        if not assignment.plan.source and not ready_tree(episode):
            set_up(episode, task, agent.script)
        if supervisor.draining():
            return
        setting = agents.Setting(episode, task, assignment.number, supervisor.draining, secrets_of(store), access)
        if ended := _let_agent_work(store, setting, assignment, supervisor):
            record_ending(episode, task, ended | {"retries": assignment.retries})


def _model_access(store: Store, episode: OwnedEpisode, agent: AgentSpec) -> AbstractContextManager[ModelAccess | None]:
    """A command that was cut short without the gateway goes on without it: the ledger has its files to put back."""
    session = episode.session
    is_in_ledger = bool(session.fold.progress.pending) and not (first_start(session) or agent.checkpoint_seconds)
    if is_in_ledger or not needs_gateway(agent, episode.recipe, secrets_of(store)):
        if first_start(session):
            raise UsageError(f"Attempt {episode.id} began with a model, and no provider's key is set now. Set it.")
        return contextlib.nullcontext()
    check_gateway_possible(agent, episode.recipe, secrets_of(store))
    from waypost._evals.through_gateway import ModelAccess

    return ModelAccess.opened(episode, agent)


def contract_for(task: Task) -> Contract:
    return Contract(
        verify=task.verify, verify_seconds=task.verify_seconds, artifacts=task.artifacts, may_change=task.may_change
    )


def run_options(store: Store, agent: AgentSpec) -> RunOptions:
    options: RunOptions = {
        "hold_repeats": False,
        "wait": storage_of(store).leases.seconds + 5,  # the attempts of a killed evaluation may still be dying
        "system": agent.system,
        "dialect": agent.own_model.partition(":")[0] if agent.own_model else agent.dialect,
        "context_window": agent.context_window,
        "handover_turns": agent.handover_turns,
        "versions": {"model": agent.own_model} if agent.own_model else {},
    }
    if agent.own_model:  # so that every pause that the provider asks for is a sleep, which takes none of its time
        options["linger"] = 0
    return options


def _open(store: Store, plan: Plan, task: Task, identity: AttemptIdentity) -> OwnedEpisode:
    id = attempt_id(identity["id"], task.id, identity["attempt"])
    options = run_options(store, plan.agent) | {"_recorded": EVALUATION.entry(identity)}
    try:
        _check_own_folder(store.read(id))
    except RunNotFound:
        source = _to_rescore(store, plan.rescored, task, identity["attempt"]) if plan.rescored else plan.source
        if source:
            store.fork(source.run, source.seq, new_id=id)
            _check_own_folder(store.read(id))
    wanted = contract_for(task)
    if not (plan.source or plan.rescored):
        return open_episode(store, id, options | {"goal": task.goal}, task.baseline, wanted, start=False)
    with contextlib.ExitStack() as stack:
        episode = open_episode(store, id, options, None if plan.rescored else task.baseline, start=False)
        stack.push(episode)
        if episode.facts.state != "finished":
            episode.stage_facts(contract=_forks_contract(episode.contract, wanted, is_branch=bool(plan.source)))
            if plan.rescored:
                episode.move_to(baselines.find(storage_of(store), task.baseline))
        stack.pop_all()
    return episode


def _forks_contract(parents: Contract, wanted: Contract, *, is_branch: bool) -> Contract:
    """Where the suite is silent, a branch keeps its parent's terms."""
    terms: dict[str, Any] = asdict(wanted) | {"owner": parents.owner, "revision": parents.revision}
    if is_branch:
        terms["verify_files"] = parents.verify_files
        terms["artifacts"] = wanted.artifacts or parents.artifacts
        if wanted.may_change is None:
            terms["may_change"] = parents.may_change
    return Contract(**terms)


def _to_rescore(store: Store, evaluation: str, task: Task, number: int) -> Source:
    id = attempt_id(evaluation, task.id, number)
    try:
        view = store.read(id)
    except RunNotFound:
        raise UsageError(f"Attempt {id} is not in this store. Run its evaluation again.") from None
    if not results.ending(view):
        raise UsageError(f"The agent of attempt {id} has not ended. Repeat that evaluation's command first.")
    if task.harbor and (why := saved_root.why_inexact(fold_of(view))):
        raise UsageError(f"Attempt {id} cannot be judged again: {why}. Run its agent again.")
    return Source(id, view.seq)


def _check_own_folder(view: RunView) -> None:
    """A stored run must not lead a worker to a folder of its machine, or to another recipe than the one it checked."""
    made = made_folder(storage_of(view), row_of(view))
    folder = view.workspace
    if facts_in(fold_of(view), view.id).recipe or (folder and folder.parts[-2:] != made.parts[-2:]):
        raise UsageError(
            f"Run {view.id} works in a folder that no evaluation made. Delete it, then repeat the command."
        )


def set_up(episode: OwnedEpisode, task: Task, script: Files) -> None:
    if episode.session.fold.progress.tree is None:
        episode.start()
    elif not episode.sandbox:  # an earlier set-up was cut short
        episode.reset()
    if not task.harbor:
        _lay_files(episode, task, script)
    faults.reach("attempt.set_up")
    episode.run.checkpoint(TASK_READY)


def _lay_files(episode: OwnedEpisode, task: Task, script: Files) -> None:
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


def begin(episode: OwnedEpisode, task: Task, script: Files) -> None:
    """Start the runtime that the agent is to work in."""
    episode.start()
    if task.verifier == "shared":
        restarts.note_beginning(episode)
        episode.needs_its_processes = True
    if task.harbor:
        harbor_trial.prepare(episode, task, script)
    _check_verifier(episode, task)


def _check_verifier(episode: OwnedEpisode, task: Task) -> None:
    """A program that is missing, where no agent could put one, is better found before the agent is paid for."""
    recipe = episode.recipe
    program = re.fullmatch(r"\s*([\w.+-]+)( [^|;(\n]*)?\s*", task.verify)
    if not program or Reach(recipe, task.may_change, {}, task.verifier == "shared").has_programs():
        return
    if episode.live_sandbox().exec(shell(f"command -v -- {program[1]}")).code != 0:
        raise UsageError(
            f"The verifier of task {task.id} runs {program[1]}, which the baseline {recipe.name} does not have. "
            "Install it in the baseline's `setup`, and start anew with another --out."
        )


def _seconds_spent(session: Session) -> float:
    """The agent's time under earlier owners: the gaps between checkpoints, but not those it was dead or asleep in."""
    spent = 0.0
    clock = None
    for earlier, record in pairwise(session.journal.records(Span(session.run.number, 1, session.seq))):
        clock = earlier.owner.clock if earlier.owner else clock
        was_asleep = earlier.progress and earlier.progress.status == "sleeping"
        if record.label == TASK_READY:
            spent = 0.0
        elif record.kind != "start" and not was_asleep and (record.owner is None or record.owner.clock == clock):
            spent += max(0.0, record.time - earlier.time)
    return max(0.0, spent - (OUTAGE_SECONDS.of(session.fold.setup) or 0.0))


def _record_outage(session: Session) -> float:
    """Returns the seconds that the agent has just lost. They are committed, since a retry must not count them."""
    lost = outages.seconds()
    if lost:
        warn(f"Attempt {session.run.id} has waited {lost:.0f} s for its runtime's service, and its clock stood.")
        session.draft.extend(OUTAGE_SECONDS, (OUTAGE_SECONDS.of(session.fold.setup) or 0.0) + lost)
        if not session.draft.has_news():  # else a step is half done, and must not be saved without its state
            session.commit("step", files=False, state=False, reason="its runtime's service was out")
    return lost


def limit_reached(session: Session) -> str | None:
    setup = session.fold.setup
    progress = session.fold.progress
    if setup.token_budget and progress.tokens_with_children >= setup.token_budget:
        return "tokens"
    if setup.cost_budget and progress.cost_with_children >= setup.cost_budget:
        return "cost"
    if setup.turn_budget and progress.turn >= setup.turn_budget:
        return "turns"
    return None


def _let_agent_work(
    store: Store, setting: agents.Setting, assignment: Assignment, supervisor: Supervisor
) -> dict[str, Any] | None:
    """How the agent ended, or None if it has only paused for a drain."""
    episode = setting.episode
    task = setting.task
    session = episode.session
    began_at = first_start(session)
    spent = 0.0 if began_at else _seconds_spent(session)  # a program that starts afresh has its work to do again
    if assignment.late or spent >= task.seconds:
        return {"stopped": "time", "seconds": task.seconds}
    if began_at:
        put_files_back(session, began_at)
    begin(episode, task, assignment.plan.agent.script)
    start = results.inherited(store.read(episode.id))
    session.draft.change_setup(
        token_budget=task.tokens + start.input_tokens + start.output_tokens if task.tokens else None,
        turn_budget=task.turns + start.turn if task.turns else None,
        cost_budget=task.cost + start.cost if task.cost else None,
    )
    acted = _act_for_its_time(assignment.plan.agent, setting, supervisor, spent)
    if acted is None:
        return None
    paused, ended, spent = acted
    if spent >= task.seconds and ended.get("agent_exit_code") is None:
        ended["stopped"] = "time"
    elif paused and supervisor.draining():
        return None
    elif paused:
        ended["stopped"] = limit_reached(session) or ended["stopped"]
    return ended | {"seconds": round(spent, 3)}


def _act_for_its_time(
    agent: AgentSpec, setting: agents.Setting, supervisor: Supervisor, spent: float
) -> tuple[bool, dict[str, Any], float] | None:
    """As `_act_watched`, with the seconds spent in all. Sleeps and outages take none. None if a drain ends a sleep."""
    session = setting.episode.session
    seconds = setting.task.seconds
    while True:
        began = time.time()
        deadline = began + seconds - spent
        session.draft.change_setup(deadline=deadline)
        waiting = None
        try:
            paused, ended = _act_watched(agent, setting, supervisor, seconds - spent)
        except RunWaiting as halt:
            waiting = halt
        finally:
            lost = _record_outage(session)
            spent += time.time() - began - lost
        if waiting:
            if not _sleep_through(waiting, session, supervisor):
                return None
        elif paused and lost and time.time() >= deadline and spent < seconds:  # the deadline came too soon
            start_again(session)
        else:
            return paused, ended, spent


def _sleep_through(waiting: RunWaiting, session: Session, supervisor: Supervisor) -> bool:
    """Wait in place, which keeps the sandbox's processes. False if a drain cuts that short.

    A wait that no clock ends is raised again: the attempt then has no verdict, until the command is repeated.
    """
    if not (waiting.is_sleeping and waiting.wake_at):
        raise waiting
    session.draft.change_setup(deadline=None)
    warn(f"Attempt {session.run.id} sleeps, and its clock stands: {clip(waiting.holds[0].reason, 600)}")
    while session.storage.now() < waiting.wake_at.timestamp():
        if supervisor.draining():
            return False
        time.sleep(_NAP_SECONDS)
    start_again(session)
    return True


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


def _image_changes(episode: OwnedEpisode) -> list[list[str]]:
    sandbox = episode.live_sandbox()
    if episode.recipe.whole_image and isinstance(sandbox, Container):
        return [sorted(paths) for paths in sandbox.differences()]
    return []


def _check_started(episode: OwnedEpisode, code: int | None, output: bytes, untouched: list[list[str]] | None) -> None:
    """One that changed a file or heard from a model had started, whatever its last words are."""
    if not (code and start_failure(code, output)):
        return
    episode.run.checkpoint()
    progress = episode.session.fold.progress
    if not progress.turn and progress.tree == ready_tree(episode) and _image_changes(episode) == untouched:
        raise UsageError(
            f"The agent could not start: {last_line(output).rstrip('.')}. "
            "Correct its command or its baseline, and start anew with another --out."
        )


def _act_watched(
    agent: AgentSpec, setting: agents.Setting, supervisor: Supervisor, seconds: float
) -> tuple[bool, dict[str, Any]]:
    """Whether the run paused, and what is known of the agent's ending."""
    ended: dict[str, Any] = {"stopped": "finished"}
    episode = setting.episode
    watcher = _Watcher(episode, supervisor)
    untouched = _image_changes(episode) if agent.command else None
    watchers.append(watcher)
    ends_at = time.monotonic() + seconds

    def set_alarm(is_out: bool) -> None:
        supervisor.alarm(None if is_out else max(ends_at + outages.seconds() - time.monotonic(), _NAP_SECONDS))

    try:
        with outages.watched(set_alarm):
            result = agents.act(agent, setting)
        if result:
            output = episode.session.secrets.hide(result.stdout + result.stderr)
            if agent.command:
                _check_started(episode, result.code, output, untouched)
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
        stopped = MODEL_FAILURES.get(error.setback)
        if not stopped:
            raise
        ended |= {"stopped": stopped, "agent_log": episode.session.secrets.hide(str(error))[:_LOG_BYTES]}
    finally:
        supervisor.alarm(None)
        watchers.remove(watcher)
    return watcher.paused, ended


def record_ending(episode: OwnedEpisode, task: Task, ended: dict[str, Any]) -> None:
    """One commit says that the agent is done and holds its last files. A shared verifier's runtime lives on."""
    session = episode.session
    if task.verifier == "shared":
        episode.start()
        episode.live_sandbox().flush(thorough=True)
        if session.workspace:
            session.workspace.distrust_shortcuts()
    if task.harbor:
        harbor_trial.save_work(episode)
    seq = session.seq
    ended |= {"trace": session.fold.trace}
    session.draft.extend(ATTEMPT_ENDED, cast(AttemptEnding, ended))
    session.draft.change_setup(deadline=None)
    if task.verifier == "shared" or episode.stop() == seq:
        episode.run.checkpoint()
    faults.reach("attempt.ended")
