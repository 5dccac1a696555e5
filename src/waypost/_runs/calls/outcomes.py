"""Recording what came of a call: its result for the model, and its line in the ledger."""

from __future__ import annotations

from functools import partial
from typing import Any

from waypost._base.codec import Decoder
from waypost._base.errors import UsageError, WaypostError
from waypost._base.media import Media, Part, why_unsendable
from waypost._context.entries import BOOKKEEPING_NAMES
from waypost._dialects import ToolCall
from waypost._effects.access import is_bookkeeping
from waypost._effects.ledger import Known
from waypost._effects.results import LEAST_SHOWN, as_data, show
from waypost._effects.tools import OUTSIDE
from waypost._journal.frames import RecordTooLarge
from waypost._journal.kinds import CallStatus
from waypost._journal.records import Effect, Named, Pending
from waypost._runs.calls.child_holds import end_child
from waypost._runs.calls.overlap import spare_files_of
from waypost._runs.calls.replay import failure_mark
from waypost._runs.handover.window import result_limit
from waypost._runs.session import content
from waypost._runs.session.events import tell, watchers
from waypost._runs.session.session import Session

Settled = tuple[CallStatus, Any]
_decode = Decoder(object)


class FailedCommands(set[str]):
    """A memo of the session: the calls whose command ran and failed. To the ledger they are done."""


def conclude(
    session: Session, call: ToolCall, pending: Pending | None, status: CallStatus, value: Any, reason: str = ""
) -> Settled:
    """Commit an outcome. A bad state or an unreadable folder is an error, but must not cost the outcome."""
    draft = session.draft
    if pending is None and not call.dialect and not draft.pending(call.id) and not draft.accounts_for_any():
        return status, value  # code has been given a recorded result: there is nothing new
    failure = None
    if session.workspace:
        try:
            session.snapshot()
        except WaypostError as error:
            failure = error
    value = stage_outcome(session, call, pending, status, value)
    if pending and session.fold.progress.pending:
        spare_files_of(session, pending)
    try:
        _commit_outcome(session, reason, state=True)
    except UsageError:
        _commit_outcome(session, reason, state=False)
        raise
    if failure:
        raise failure
    return status, value


def _commit_outcome(session: Session, reason: str, *, state: bool) -> None:
    try:
        session.commit("outcome", files=False, state=state, reason=reason)
    except RecordTooLarge:
        session.draft.set_large_results_aside(partial(_shown, session))
        session.commit("outcome", files=False, state=state, reason=reason)


def whole_result(session: Session, recorded: Known) -> Any:
    return recorded.result if recorded.whole is None else _decode(session.batch.read(recorded.whole))


def stage_outcome(session: Session, call: ToolCall, pending: Pending | None, status: CallStatus, value: Any) -> Any:
    """Stage a call's result and, if `pending` has begun an outside effect, its ledger line. Returns the result."""
    draft = session.draft
    parts = None
    if type(value) is not str and call.dialect and status == "done":
        parts = content.result_parts(value, call.dialect)
    if parts:
        parts = _shown_parts(session, parts)
        value = content.as_text(parts)
    is_asked_for_again = not call.dialect or (pending is not None and pending.business != "")
    if is_asked_for_again:
        value = draft.secrets.hide(as_data(value))  # the first answer must be like every later one
    if pending and ((pending.began and pending.effect in OUTSIDE) or pending.business):
        _add_line(session, call, pending, status, value, is_asked_for_again)
    if call.dialect:
        add_result(session, call, parts or _shown(session, value), failed=status != "done")
        if status != "done" or type(value) is bytes or call.tool in BOOKKEEPING_NAMES:
            _note_result(session, call, status)
    session.driver.policy.on_outcome(draft, call, status, value)
    progress = session.fold.progress
    if progress.steps or (pending and (pending.child or progress.failure or status == "failed")):
        _note_for_workflow(session, call, pending, status, value)
    draft.drop_pending(call.id)
    if watchers:
        tell("outcome", session, (call, status, value))
    return value


def _note_for_workflow(
    session: Session, call: ToolCall, pending: Pending | None, status: CallStatus, value: Any
) -> None:
    draft = session.draft
    if pending and pending.child:
        end_child(session, pending, failed=status != "done")
    if status == "failed" and not call.dialect:
        draft.set_failure(Named(failure_mark(call.id), "perform", call.tool, f"{value!s:.2000}"))
        return
    if pending and pending.began:
        draft.set_failure(None)  # it was an effect inside this call, and goes with it
    if session.fold.progress.steps:
        draft.count_step()


def _note_result(session: Session, call: ToolCall, status: CallStatus) -> None:
    """Record what the result's text cannot be trusted to tell."""
    failed_commands = session.memos[FailedCommands]
    if call.id in failed_commands and status == "done":
        status = "failed"
    failed_commands.discard(call.id)
    tool = session.driver.tool_named(call.tool)
    is_ours = tool is not None and is_bookkeeping(tool)
    if is_ours or status != "done":
        session.draft.note_result(call.provider_id, status, is_bookkeeping=is_ours)


def _add_line(
    session: Session, call: ToolCall, pending: Pending, status: CallStatus, value: Any, keeps_result: bool
) -> None:
    """A line that does not keep the result points to the message that is about to."""
    wrote = pending.before is not None and pending.before != session.fold.progress.tree
    if keeps_result:
        line = Effect(pending.key, status, call.id, call.tool, result=value, wrote=wrote)
    else:
        line = Effect(pending.key, status, call.id, call.tool, message=session.draft.next_message_index(), wrote=wrote)
    session.draft.add_effect(line, pending.business)
    if pending.key in session.ledger.elsewhere:
        session.draft.account_for(pending.key)


def add_result(session: Session, call: ToolCall, shown: str | list[Part], *, failed: bool) -> None:
    session.draft.add_result(call, shown, failed=failed)
    if on_result := session.driver.on_result:
        on_result(call, shown if isinstance(shown, str) else content.as_text(shown), failed)


def _shown(session: Session, value: Any) -> str:
    is_short = value is None or (type(value) is str and len(value) <= LEAST_SHOWN)  # spares looking up the window
    draft = session.draft
    return show(value, draft.secrets, draft.keep, LEAST_SHOWN if is_short else result_limit(session))


def _shown_parts(session: Session, parts: list[Part]) -> list[Part]:
    shown: list[Part] = []
    for part in parts:
        part = content.without_secrets(session, part)
        problem = why_unsendable(part) if isinstance(part, Media) else ""
        if isinstance(part, Media) and problem:
            shown.append(f"[{part.media_type} that {problem}, stored as output:{session.draft.keep(part.data).hex()}]")
        elif not isinstance(part, str):
            shown.append(part)
        elif part.strip():
            shown.append(_shown(session, part))
    return shown
