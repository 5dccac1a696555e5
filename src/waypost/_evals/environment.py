"""A suite's tasks for a trainer's own loop, which asks the model itself."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from waypost._base.errors import RunPaused, UnusableReplies, UsageError, WaypostError
from waypost._dialects import DIALECTS, dialect_of, plain, read_response
from waypost._episodes import saved_root
from waypost._episodes.grading import VerifierBroken
from waypost._episodes.opening import open_episode
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.tools import sandbox_tools
from waypost._evals import attempt_steps, harbor_trial, loading, results
from waypost._evals.plan import attempt_id
from waypost._evals.planning import find_baselines
from waypost._evals.suite import NOP, AgentSpec, Task
from waypost._journal.extensions import EVALUATION, AttemptIdentity
from waypost._runs import options
from waypost._runs.api.store import Store
from waypost._runs.calls.async_drive import off_loop

T = TypeVar("T")


class Environment:
    """Makes attempts at a suite's tasks, for a loop of your own. Use it in an `async with`, which ends them all.

    Args:
        suite: A suite's TOML file, whose agent is not used; or the folder of a Harbor task, or of several.
        store: Where the attempts are kept; by default `Store()`.
        dialect: The form of the requests and replies: `openai`, `openai-responses` or `anthropic`.
        system: The system prompt.
        runtime: As for `evaluate`.

    Attributes:
        tasks: The ids of the tasks.
    """

    def __init__(
        self,
        suite: options.Path,
        *,
        store: Store | None = None,
        dialect: str = "openai",
        system: str | None = None,
        runtime: str | None = None,
    ) -> None:
        if dialect not in DIALECTS:
            raise UsageError(f"dialect is {dialect!r:.60}. Use one of {', '.join(DIALECTS)}.")
        self._suite = loading.load(suite, agent=NOP, runtime=runtime)
        self._tasks = {task.id: task for task in self._suite.tasks}
        self.tasks = list(self._tasks)
        self._workshop = _Workshop(store or Store(), AgentSpec(dialect=dialect, system=system))
        self._owns_store = store is None
        self._baselines: dict[str, str] = {}  # by the suite's reference to each
        self._building = threading.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def reset(self, task: str) -> Rollout:
        """Begin a new attempt at the task with the id `task`. The first builds its baseline."""
        if task not in self._tasks:
            raise UsageError(f"{self._suite.path} has no task {task!r:.60}. Name one of `tasks`.")
        return await off_loop(lambda: self._workshop.begin(self._built(self._tasks[task])))

    def _built(self, task: Task) -> Task:
        with self._building:
            if task.baseline not in self._baselines:
                suite = replace(self._suite, tasks=[task])
                found, unbuilt = find_baselines(self._workshop.store, suite, None, None, here=True, jobs=1, tell=str)
                if unbuilt:
                    raise WaypostError(f"Task {task.id} cannot start. {unbuilt[task.id]}")
                self._baselines[task.baseline] = found[task.id]
        return replace(task, baseline=self._baselines[task.baseline])

    async def close(self) -> None:
        """End the attempts that are still open, with no score."""
        await asyncio.gather(*(rollout.close() for rollout in list(self._workshop.open)))
        if self._owns_store:
            self._workshop.store.close()


class _Workshop:
    """Opens the episodes of one `Environment`. Its methods block, and threads may share it."""

    def __init__(self, store: Store, agent: AgentSpec) -> None:
        self.store = store
        self.name = f"env-{os.urandom(4).hex()}"
        self.open: set[Rollout] = set()
        self._agent = agent
        self._numbers = itertools.count(1)

    def begin(self, task: Task, parent: _Stepper | None = None) -> Rollout:
        number = next(self._numbers)
        id = attempt_id(self.name, task.id, number)
        identity: AttemptIdentity = {"id": self.name, "task": task.id, "attempt": number}
        given = attempt_steps.run_options(self.store, self._agent) | {"_recorded": EVALUATION.entry(identity)}
        if parent:
            self.store.fork(parent.episode.id, parent.episode.session.seq, new_id=id)
            episode = open_episode(self.store, id, given, start=False)
        else:
            contract = attempt_steps.contract_for(task)
            episode = open_episode(self.store, id, given | {"goal": task.goal}, task.baseline, contract, start=False)
        with contextlib.ExitStack() as stack:
            stack.push(episode)
            attempt_steps.equip(self.store, episode, task, own_network=True)
            stepper = _Stepper(self, episode, task, number)
            if parent:
                stepper.follow(parent)
            else:
                stepper.start()
            stack.pop_all()
        rollout = Rollout(stepper)
        self.open.add(rollout)
        return rollout


def _check_reply(reply: Any, dialect: str | None) -> None:
    """`Run.append` refuses these too, but its advice names methods that a `Rollout` does not have."""
    message = plain(reply)
    if type(message) is not dict:
        raise UsageError(
            f"step takes the model's whole response or its message, and got the type {type(reply).__name__}. "
            'Give plain text as {"role": "assistant", "content": text}.'
        )
    response = read_response(message)
    if response:
        found: str | None = response.dialect
    elif dialect and "role" in message and not DIALECTS[dialect].claims(message):
        found = dialect_of(message)
    else:
        return
    if found and found != dialect:
        raise UsageError(
            f"This reply is in the dialect {found}, and the environment's is {dialect}. "
            f"For that model, make the Environment with dialect={found!r}."
        )


class _Stepper:
    """One attempt. Its methods block."""

    def __init__(self, workshop: _Workshop, episode: OwnedEpisode, task: Task, number: int) -> None:
        self.workshop = workshop
        self.episode = episode
        self.task = task
        self.number = number
        self.request: dict[str, Any] | None = None
        self.stopped: str | None = None
        self.seconds = 0.0
        self.parent: str | None = None
        self.row: dict[str, Any] | None = None
        self.is_closed = False
        self._tools = sandbox_tools(episode)

    def start(self) -> None:
        attempt_steps.set_up(self.episode, self.task, {})
        attempt_steps.begin(self.episode, self.task, {})
        self._advance()

    def follow(self, parent: _Stepper) -> None:
        """A fork asks what its parent asks. It hears of its new sandbox with the next results."""
        self.parent = f"{parent.episode.id}@{parent.episode.session.seq}"
        self.seconds = parent.seconds
        self.stopped = parent.stopped
        if parent.request is not None:
            self._ask()
        self.episode.start()

    def _ask(self) -> None:
        self.request = self.episode.run.request(self._tools)
        results.note_tools(self.episode.session)

    def _check_open(self) -> None:
        if self.is_closed:
            raise UsageError(f"Attempt {self.episode.id} has been scored or closed. Fork it before that, or reset.")

    def step(self, reply: Any) -> None:
        self._check_open()
        if self.stopped:
            raise UsageError(f"Attempt {self.episode.id} is done. Score it.")
        _check_reply(reply, self.episode.session.fold.setup.dialect)
        self.episode.run.append(reply)
        draft = self.episode.session.draft
        if not draft.open_calls:  # news of a fork's sandbox must not reopen a finished answer
            draft.drop_notices()
        self._advance()

    def _advance(self) -> None:
        """Only this counts as the agent's time: a trainer's model may be busy with other attempts."""
        session = self.episode.session
        task = self.task
        began = time.time()
        deadline = began + task.seconds - self.seconds
        session.draft.change_setup(
            deadline=deadline, token_budget=task.tokens, turn_budget=task.turns, cost_budget=task.cost
        )
        self.request = None
        try:
            if self.episode.run.advance(self._tools):
                self._ask()
            else:
                self.stopped = "finished"
        except RunPaused:
            self.stopped = "time" if time.time() >= deadline else attempt_steps.limit_reached(session)
            if not self.stopped:
                raise
        except UnusableReplies as error:
            self.stopped = attempt_steps.MODEL_FAILURES.get(error.setback)
            if not self.stopped:
                raise
        finally:
            self.seconds += time.time() - began
            session.draft.change_setup(deadline=None)

    def fork(self, count: int) -> list[Rollout]:
        self._check_open()
        episode = self.episode
        episode.live_sandbox().flush(thorough=True)
        if self.task.harbor:
            harbor_trial.save_work(episode)
            if not saved_root.is_current(episode.session.fold):
                why = saved_root.why_inexact(episode.session.fold)
                raise WaypostError(f"Attempt {episode.id} cannot be forked: {why}. Reset for another.")
        episode.run.checkpoint()
        return [self.workshop.begin(self.task, self) for _ in range(count)]

    def score(self) -> dict[str, Any]:
        if self.row is not None:
            return self.row
        self._check_open()
        store = self.workshop.store
        self.request = None
        self.stopped = self.stopped or "scored"
        row = results.blank_row(self.workshop.name, self.task, self.number, self.episode.id)
        row |= {"baseline": self.task.baseline, "parent": self.parent}
        broken = {}
        try:
            ended = {"stopped": self.stopped, "seconds": round(self.seconds, 3)}
            attempt_steps.record_ending(self.episode, self.task, ended)
            attempt_steps.conclude(store, self.episode, self.task)
        except VerifierBroken as error:
            broken = {"reason": str(error), "log": error.log[-results.LOG_CHARACTERS :]}
        finally:
            self.close()
        view = store.read(self.episode.id)
        self.row = row | results.verdict_fields(view) | results.agent_fields(view) | broken
        return self.row

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self.request = None
        with self.episode:
            self.episode.stop()
            self.episode.drop_files()


class Rollout:
    """An attempt that your loop drives. Get one from `Environment.reset`, or from `fork`.

    Attributes:
        id: The id of its episode, for `waypost log`.
        task: The task's id.
        metadata: The task's `metadata` table.
    """

    def __init__(self, stepper: _Stepper) -> None:
        self.id = stepper.episode.id
        self.task = stepper.task.id
        self.metadata = stepper.task.metadata
        self._stepper = stepper
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Rollout {self.id}>"

    @property
    def request(self) -> dict[str, Any] | None:
        """The provider's keyword arguments for the model's next reply: messages and tools. None once it is done."""
        return self._stepper.request

    @property
    def done(self) -> bool:
        """Whether the model has given its answer, or has been stopped."""
        return self._stepper.request is None

    async def _do(self, work: Callable[..., T], *args: Any) -> T:
        def in_turn() -> T:
            with self._lock:
                return work(*args)

        return await off_loop(in_turn)

    async def step(self, reply: Any) -> dict[str, Any] | None:
        """Take the model's `reply`, a whole response or its message, and run its calls. Returns `request`."""
        await self._do(self._stepper.step, reply)
        return self.request

    async def fork(self, n: int = 1) -> list[Rollout]:
        """Make `n` attempts with this one's context, files and `request`. Processes are not copied."""
        options.check_positive("n", n, whole=True)
        return await self._do(self._stepper.fork, n)

    async def score(self) -> dict[str, Any]:
        """End the attempt and judge it. Returns a row as in a results file, with `status`, `reward` and `contexts`."""
        try:
            return await self._do(self._stepper.score)
        finally:
            await self.close()

    async def close(self) -> None:
        """End the attempt, with no score unless it has one. Its journal stays in the store."""
        await self._do(self._stepper.close)
        self._stepper.workshop.open.discard(self)
