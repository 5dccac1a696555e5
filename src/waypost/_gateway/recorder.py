"""`Recorder`: turns the requests and replies that pass the gateway into a run's checkpoints."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from waypost._base.errors import RunPaused, UsageError, WaypostError, describe, warn
from waypost._base.secrets import SHORTEST_PROVIDER_KEY, Secrets
from waypost._dialects import Json, Reply
from waypost._dialects.prices import has_price
from waypost._gateway import calls
from waypost._gateway.conversation import Conversation
from waypost._gateway.encodings import Unreadable
from waypost._gateway.habits import Habits, Label
from waypost._gateway.replay import Replay, digest_of, keep_exchange
from waypost._gateway.requests import ModelRequest
from waypost._gateway.sorting import Sorter
from waypost._gateway.sub_agents import SubAgent
from waypost._gateway.upstreams import CREDENTIAL_HEADERS
from waypost._journal.kinds import Kind, Status
from waypost._runs.session.limits import check_budget, no_price
from waypost._runs.session.session import Session
from waypost._runs.session.spending import Spending

T = TypeVar("T")

_SESSION_LAG_SECONDS = 2.0  # Claude Code writes its session every 0.1 s, and later on a busy machine
_LOOK_AGAIN_SECONDS = 0.005


class Halted(Exception):
    """The run has stopped, so nothing more may reach the agent. `Recorder.halt` says why."""


class _Unmetered(UsageError):
    """What a reply took is not known, so a budget cannot be kept."""


class Exchange:
    """One request to a model, and what has been recorded of its reply."""

    def __init__(self, request: ModelRequest) -> None:
        self.request = request
        self.label: Label | None = None
        self.conversation: Conversation | None = None  # None for a side request
        self.is_readable = True
        self.has_reply = False
        self.digest = ""  # of the request, if its reply is to be kept


class Recorder:
    """The session is its own until `finish`. Methods that return a future do their work on its thread, in order.

    Args:
        keeps_replies: Also store each reply as it was sent, for a later `Replay`.
    """

    def __init__(
        self,
        session: Session,
        habits: Habits | None = None,
        *,
        keeps_replies: bool = False,
        replay: Replay | None = None,
    ) -> None:
        self.halt: WaypostError | None = None  # once set, the caller must end the program. `RunPaused` at a budget
        self.requests = 0  # to a model, of every kind
        self.in_flight = 0
        self.failure = ""  # what the provider did wrong with the latest of them, if anything
        self._session = session
        self._habits = habits or Habits()
        self._keeps_replies = keeps_replies
        self._replay = replay
        self._sorter = Sorter(session, self._habits)
        self._unreadable: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "waypost-recorder")
        self._thread.submit(has_price, "", None)  # loading the table of prices would hold up the first call

    def _submit(self, work: Callable[..., T], *args: Any) -> Future[T]:
        return self._thread.submit(self._guarded, work, *args)

    def _guarded(self, work: Callable[..., T], *args: Any) -> T:
        if self.halt:
            raise Halted
        try:
            with self._session.lock:
                return work(*args)
        except (RunPaused, _Unmetered) as error:
            self.halt = error
        except Exception as error:
            self.halt = WaypostError(
                f"A checkpoint of run {self._session.run.id} could not be written, so its agent was stopped before "
                f"its next tool. {describe(error, self._session.secrets.hide)}"
            )
            self.halt.__cause__ = error
        raise Halted

    # Before a request is forwarded.

    def must_admit(self) -> bool:
        """Whether a request has to wait for `admit`. This may be asked on any thread."""
        setup = self._session.fold.setup
        has_budget = setup.turn_budget or setup.token_budget or setup.cost_budget
        return bool(self.halt or self._replay or has_budget or self._session.is_stopping())

    def admit(self, exchange: Exchange) -> Future[tuple[bytes, str] | None]:
        """Gives a recorded reply's body and content type, if that is to be served in place of the provider's."""
        return self._submit(self._admit, exchange)

    def _admit(self, exchange: Exchange) -> tuple[bytes, str] | None:
        if self._replay:
            with contextlib.suppress(Unreadable):
                if recorded := self._replay.answer(exchange.request):
                    self._sorter.note_replayed(exchange.request)
                    return recorded
                if not self._sorter.is_errand(exchange.request):
                    self._end_replay()
        if self._is_at_limit():
            self._record_request(exchange)  # the last step's results are not to be lost
            self._session.pause_if_stopping()
            if (model := self._model_without_price()) is not None:
                raise _Unmetered(str(no_price(model)))
            check_budget(self._session)
        return None

    def _end_replay(self) -> None:
        if self._replay:
            self._replay.end()
            self._replay = None

    def _model_without_price(self) -> str | None:
        """None unless the run has a cost budget."""
        return self._session.memos[Spending].unpriced_model if self._session.fold.setup.cost_budget else None

    def _is_at_limit(self) -> bool:
        session = self._session
        setup = session.fold.setup
        progress = session.fold.progress
        if self._model_without_price() is not None:
            return True
        used = (
            (setup.turn_budget, progress.turn),
            (setup.token_budget, progress.tokens_with_children),
            (setup.cost_budget, progress.cost_with_children),
        )
        return session.is_stopping() or any(limit and amount >= limit for limit, amount in used)

    # While the provider works.

    def record_request(self, exchange: Exchange) -> Future[None]:
        """Checkpoint its new messages, the workspace and the agent's session."""
        return self._submit(self._record_request, exchange)

    def _record_request(self, exchange: Exchange) -> None:
        request = exchange.request
        self._learn_credentials(request)
        try:
            exchange.label, exchange.conversation = self._sorter.sort(request)
        except Unreadable as problem:
            self._pass_over(exchange, "request", problem)
            return
        if self._keeps_replies:
            exchange.digest = digest_of(request)
        conversation = exchange.conversation
        if conversation is None:
            self._record_errand(exchange)
            return
        self._session.snapshot()
        latest = conversation.stage_request(request)
        if isinstance(conversation, SubAgent):
            conversation.commit("step", "active")
        else:
            self._habits.on_turn(self._session, request, exchange.label)
            self._commit_with_agents_session(latest)

    def _record_errand(self, exchange: Exchange) -> None:
        summarised = self._sorter.summarised_by(exchange.request, exchange.label)
        if summarised is None:
            return
        self._session.snapshot()
        summarised.stage_results_in(exchange.request)
        if isinstance(summarised, SubAgent):
            summarised.commit("step", "active")
            return
        self._commit_with_agents_session(None)
        if summarised.is_compacting:
            self._habits.before_compaction(self._session)

    def _commit_with_agents_session(self, latest: Json | None) -> None:
        """If the agent has yet to write its session, what is known is committed first, in case of a kill."""
        is_saved = self._habits.save(self._session, latest)
        self._commit_any_news()
        deadline = time.monotonic() + _SESSION_LAG_SECONDS
        while not is_saved:
            if time.monotonic() > deadline:
                self._habits.give_up_saving()
                break
            time.sleep(_LOOK_AGAIN_SECONDS)
            is_saved = self._habits.save(self._session, latest)
        self._commit_any_news()

    def _commit_any_news(self) -> None:
        session = self._session
        if not session.draft.is_empty() or session.fold.progress.tree != session.draft.saved_tree:
            session.commit("step", files=False, status="active")

    def _learn_credentials(self, request: ModelRequest) -> None:
        """A log-in token is in no variable, yet the agent may come to print the file that has it."""
        known = self._session.secrets.by_name()
        sent = {request.headers.get(name, "").rpartition(" ")[2] for name in CREDENTIAL_HEADERS}
        for credential in sent - set(known.values()):
            if len(credential) >= SHORTEST_PROVIDER_KEY:
                known[f"CREDENTIAL_{len(known) + 1}"] = credential
                self._session.learn_secrets(Secrets(known))

    def pass_over(self, exchange: Exchange, problem: Unreadable) -> Future[None]:
        """For a reply that reaches the agent, and cannot be recorded."""
        return self._submit(self._pass_over, exchange, "reply", problem)

    def _pass_over(self, exchange: Exchange, what: str, problem: Unreadable) -> None:
        exchange.is_readable = False
        said = f"A {what} at {exchange.request.path:.80} is not being saved, because {problem}."
        if self._has_spending_limit():
            raise _Unmetered(f"{said} So the budget cannot be kept. Use a deadline instead.")
        if said not in self._unreadable:
            self._unreadable.add(said)
            warn(said)

    def _has_spending_limit(self) -> bool:
        return bool(self._session.fold.setup.token_budget or self._session.fold.setup.cost_budget)

    # When the reply comes.

    def record_calls(self, exchange: Exchange, part: Reply) -> Future[None]:
        """Commit the calls that have ended, of a reply that goes on."""
        return self._submit(self._record_calls, exchange, part)

    def _record_calls(self, exchange: Exchange, part: Reply) -> None:
        if conversation := self._stage_reply(exchange, part, is_complete=True):
            self._commit_reply(conversation, is_whole=False)

    def record_reply(self, exchange: Exchange, rest: Reply, whole: tuple[bytes, str] | None) -> Future[None]:
        """Commit what is left of it, and its usage. `whole` is its body and content type, unless it broke off."""
        return self._submit(self._record_reply, exchange, rest, whole)

    def _record_reply(self, exchange: Exchange, rest: Reply, whole: tuple[bytes, str] | None) -> None:
        if not exchange.is_readable:
            return
        conversation = self._stage_reply(exchange, rest, is_complete=whole is not None)
        self._count(exchange, rest, (conversation or self._sorter.main).session, is_complete=whole is not None)
        if whole and self._keeps_replies:
            is_turn = conversation is self._sorter.main and exchange.has_reply
            keep_exchange(self._session, exchange.request, exchange.digest, whole, is_turn=is_turn)
        if conversation is None:
            self._session.commit("step", files=False, status="active", reason=_errand_of(exchange))
            return
        self._commit_reply(conversation, is_whole=whole is not None)
        if conversation is self._sorter.main and whole and rest.messages and not self._session.fold.progress.pending:
            # The agent will now wait for its user, so no request follows to save its session with.
            self._submit(self._commit_with_agents_session, rest.messages[-1])

    def _stage_reply(self, exchange: Exchange, part: Reply, *, is_complete: bool) -> Conversation | None:
        """None if it is no turn. That includes a reply to a request that a later one has overtaken."""
        conversation = exchange.conversation
        if conversation is None or conversation.last_request is not exchange.request:
            return None
        conversation.stage_reply(part, continues=exchange.has_reply, is_complete=is_complete)
        exchange.has_reply = exchange.has_reply or bool(part.messages)
        return conversation

    def _commit_reply(self, conversation: Conversation, *, is_whole: bool) -> None:
        has_calls = bool(conversation.session.fold.progress.pending)
        kind: Kind = "intent" if has_calls else "step"
        if not isinstance(conversation, SubAgent):
            self._session.commit(kind, files=False, status="active")
        elif has_calls or not is_whole:
            conversation.commit(kind, "active")
        else:
            conversation.commit(kind, None)
            self._sorter.dismiss(conversation)

    def _count(self, exchange: Exchange, reply: Reply, session: Session, *, is_complete: bool) -> None:
        spending = session.memos[Spending]
        spending.asked_model = exchange.request.model
        spending.base_url = exchange.request.base_url
        if reply.input_tokens or reply.output_tokens:
            session.draft.count_spending(reply)
        elif is_complete and reply.stop != "broken":
            if self._has_spending_limit():
                raise _Unmetered(
                    "A reply came without its usage, so the budget cannot be kept. Use a deadline instead."
                )
            session.draft.count_unpriced()

    # For the caller.

    def look_around(self) -> None:
        """Call this now and then. At a deadline or a cancel, an idle agent will make no request to stop at."""
        if self._session.is_stopping():
            self._submit(self._look_around)

    def _look_around(self) -> None:
        session = self._session
        if not (self.in_flight or session.fold.progress.pending or self._replay):
            session.pause_if_stopping()

    def finish(self, exit_code: int, *, is_finished: bool | None = None) -> None:
        """Once the program and the gateway have ended: commit the files and how the run stands. Raises `halt`.

        Args:
            exit_code: Negative for a signal.
            is_finished: Whether the program has done its work. By default, whether the code is 0.
        """
        self._thread.shutdown()
        session = self._session
        with session.lock:
            self._sorter.close()
            if isinstance(self.halt, _Unmetered):
                session.commit("pause", status="paused", reason=str(self.halt))
            if self.halt:
                raise self.halt
            if is_finished is None:
                is_finished = exit_code == 0
            if is_finished:
                self._end_replay()
            if session.workspace:
                session.workspace.distrust_shortcuts()
            session.snapshot()
            self._habits.save(session, None)
            status: Status = "failed" if exit_code > 0 else "paused"
            if is_finished:
                status = "failed" if session.fold.progress.setback else "done"
                calls.abandon_calls(session, with_results=False)
                session.draft.close_reply()
            ending = f"exited with code {exit_code}" if exit_code >= 0 else f"was ended by signal {-exit_code}"
            session.commit("close", files=False, status=status, reason=f"the program {ending}")


def _errand_of(exchange: Exchange) -> str:
    is_compaction = exchange.label is not None and exchange.label.kind == "compaction"
    return "a request for a summary" if is_compaction else "a side request"
