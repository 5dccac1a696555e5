"""The agent's loop over a run that is open: settle the calls, ask the model, and report each step as an event."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from msgspec import Struct

from waypost._agent.events import Event
from waypost._agent.model_request import ask
from waypost._agent.models import ANTHROPIC_REPLY_TOKENS, Model
from waypost._agent.output import InvalidOutput, OutputType
from waypost._agent.repeats import check_for_repeats
from waypost._base.errors import OpenCall, RunPaused, RunWaiting, WaypostError
from waypost._dialects import DIALECTS, Json, ToolCall, text_of
from waypost._dialects.complaints import complaint_of
from waypost._effects.toolkit import Offered
from waypost._runs.access import session_of
from waypost._runs.advance import settle_next
from waypost._runs.api.run import Run
from waypost._runs.calls.drive import drive
from waypost._runs.calls.toolkit import toolkit_for
from waypost._runs.conversation.replies import last_setback, note_cut_reply
from waypost._runs.session.limits import checkpoint_if_due
from waypost._runs.session.spending import Spending

Confirm = Callable[[OpenCall], bool | str | None]


class LoopSettings(Struct, frozen=True, kw_only=True):
    """As the arguments of `Agent`."""

    model: Model
    model_options: Json = {}
    reply_tokens: int | None = None
    retries: int = 7
    output: OutputType | None = None
    confirm: Confirm | None = None

    @property
    def base_url(self) -> str | None:
        return getattr(self.model, "base_url", None)


class Loop:
    def __init__(self, run: Run, settings: LoopSettings) -> None:
        self._run = run
        self._session = session_of(run)
        self._settings = settings
        self._session.driver.use_model(settings.model.name)
        self._session.memos[Spending].use_model(settings.model.name, settings.base_url)

    def review_last_reply(self) -> None:
        """An earlier owner may have taken for an answer what is none."""
        if self._session.fold.progress.ending == "cut" and self._run.answer is not None:  # as format 1 records it
            note_cut_reply(self._session)
        self._judge_answer()

    def events(self, tools: list[Offered]) -> Iterator[Event]:
        """They end when the model has finished."""
        context = self._session.fold.progress.context
        while True:
            yield from self._settle_calls(tools)
            if not self._run.advance(tools):
                return
            if self._session.fold.progress.context != context:
                context = self._session.fold.progress.context
                yield Event("handover", self._handed_over(), self._run.turn)
            yield from self._take_turn(tools)

    def _handed_over(self) -> str:
        fold = self._session.fold
        said = f"handover {fold.progress.context}: the context was archived, and a fresh one begins"
        return f"{said} ({fold.last.reason})" if fold.last.kind == "handover" else said

    def _after_staging(self, event: Event) -> Iterator[Event]:
        """A consumer may stop at any event. The reply is whole and paid for, so a stop here keeps it."""
        self._session.draft.mark_boundary()
        yield event

    def _settle_calls(self, tools: list[Offered]) -> Iterator[Event]:
        session = self._session
        if not session.draft.open_calls:
            return
        while session.draft.open_calls:
            try:
                yield from self._settle_next(tools)
            except RunWaiting as waiting:
                if not self._ask_for_approval(waiting):
                    raise
        session.uninterrupted(check_for_repeats, session)

    def _settle_next(self, tools: list[Offered]) -> Iterator[Event]:
        session = self._session
        heard: list[tuple[ToolCall, str, bool]] = []
        session.driver.on_result = lambda *result: heard.append(result)
        first = session.draft.open_calls[0]
        yield from self._after_staging(self._about("call", first))
        drive(session, settle_next(session, toolkit_for(session, tools)))
        for call, text, failed in heard:
            if call is not first:  # a read that overlapped
                yield self._about("call", call)
            yield from self._after_staging(self._about("error" if failed else "result", call, text))

    def _about(self, kind: str, call: ToolCall, text: str = "") -> Event:
        return Event(kind, text, self._run.turn, OpenCall(call.id, call.tool, call.args, "pending"))

    def _ask_for_approval(self, waiting: RunWaiting) -> bool:
        """False if the run is to go on waiting."""
        confirm = self._settings.confirm
        toolkit = self._session.driver.toolkit
        if confirm is None or toolkit is None or waiting.run != self._run.id or not waiting.holds:
            return False
        holds = [hold for hold in waiting.holds if hold.needs_person]
        can_run = all(hold.run or hold.tool in toolkit.by_name for hold in holds)  # a child has its own tools
        if not holds or not can_run or any(hold.status != "needs_approval" for hold in holds):
            return False
        for hold in holds:
            verdict = confirm(hold)
            if verdict is None:
                return False
            if verdict is True:
                self._run.approve(hold.id)
            else:
                self._run.deny(hold.id, reason=verdict if isinstance(verdict, str) else "")
        return True

    def _take_turn(self, tools: list[Offered]) -> Iterator[Event]:
        run = self._run
        settings = self._settings
        request = run.request(tools) | settings.model_options | self._reply_limit()
        try:
            response = yield from ask(self._session, settings.model, request, settings.retries)
        except (RunWaiting, RunPaused):
            raise
        except WaypostError as error:
            if not run.overflowed(error):
                self._fail(error)
            return
        turn = run.turn
        run.append(response)
        if run.turn == turn:
            yield from self._after_staging(Event("discard", last_setback(self._session), turn + 1))
            return
        self._judge_answer()
        fold = self._session.fold
        said = "".join(map(text_of, fold.messages[fold.progress.reply_at :]))
        yield from self._after_staging(Event("reply", said, run.turn))

    def _fail(self, error: WaypostError) -> None:
        """A failure of the model spoils nothing that is staged, so steps that a policy has not committed are kept."""
        session = self._session
        session.uninterrupted(checkpoint_if_due, session, now=True)
        if not (complaint_of(error) and session.fold.progress.context):
            raise error
        handover = session.directions().command("handover", self._run.id)
        raise WaypostError(
            f"{error} A handover has not cured this, so look at the goal, the rules, the system prompt, the tools and "
            f"the model's options. `{handover}` starts another fresh context, and a rewind to "
            "before the handover brings the old one back."
        ) from error

    def _reply_limit(self) -> Json:
        """A model that has spent all its tokens on reasoning gets twice as many."""
        settings = self._settings
        parameter = DIALECTS[settings.model.dialect].reply_limit_parameter
        tokens = settings.reply_tokens
        progress = self._session.fold.progress
        if progress.setback == "cut_silent" and progress.setbacks:
            usual = tokens or settings.model_options.get(parameter) or ANTHROPIC_REPLY_TOKENS
            tokens = usual * 2**progress.setbacks
        return {parameter: tokens} if tokens else {}

    def _judge_answer(self) -> None:
        output = self._settings.output
        answer = None if output is None else self._run.answer
        if output is None or answer is None:
            return
        try:
            output.parse(answer)
        except InvalidOutput as problem:
            self._session.draft.add_setback("invalid", str(problem))
        else:
            self._session.draft.set_setback()
