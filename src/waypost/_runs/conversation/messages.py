"""Messages on their way in: replies from the model, and words from the user."""

from __future__ import annotations

from typing import Any

from waypost._base.errors import UsageError
from waypost._base.media import Part
from waypost._base.values import freeze
from waypost._dialects import Json, Reply, answered, dialect_of, is_from_model, plain, read_response
from waypost._dialects.intake import check_message, check_same_dialect
from waypost._dialects.reading import media_in
from waypost._journal import markers
from waypost._journal.notes import Question, removal
from waypost._journal.records import TOOL, USER
from waypost._runs.calls.outcomes import add_result
from waypost._runs.conversation import replies
from waypost._runs.options import Content
from waypost._runs.session import content
from waypost._runs.session.marks import latest_marked, mark_for
from waypost._runs.session.session import Session


def append(session: Session, given: tuple[Any, ...]) -> None:
    """Stage all of the messages, or none."""
    messages = _checked(session, given)
    may_be_guest = session.guests.are_welcome and not any(map(_has_media, messages))  # media goes into the batch
    with session.staging() if may_be_guest else session.lock:
        if session.closed:
            session.check_open()
        for message in messages:
            if not isinstance(message, dict):
                replies.take_response(session, message)
            elif is_from_model(message):
                replies.take_bare_message(session, message)
            else:
                _take_words_or_results(session, message)
        session.draft.leave_boundary()
        if session.fold.progress.pending:
            _drop_holds_of_closed_calls(session)


def _has_media(message: Json | Reply) -> bool:
    return not isinstance(message, Reply) and any(media_in(message))


def _take_words_or_results(session: Session, message: Json) -> None:
    draft = session.draft
    draft.add_message(message, TOOL if answered(message) else USER)
    draft.find_open_calls()
    draft.set_setback()


def _checked(session: Session, given: tuple[Any, ...]) -> list[Json | Reply]:
    checked: list[Json | Reply] = []
    dialect = session.fold.setup.dialect
    for each in given:
        if type(each) is not dict:
            _check_is_from_sdk(each)
        try:
            message = freeze(each, "message")
        except UsageError as refusal:
            message = _without_sdk_objects(each, refusal)
        if reply := read_response(message):
            check_same_dialect(reply.dialect, dialect)
            dialect = reply.dialect
            checked.append(reply)
        else:
            check_message(message, dialect)
            if dialect is None and is_from_model(message):
                dialect = dialect_of(message)
            checked.append(message)
    return checked


def _check_is_from_sdk(message: Any) -> None:
    if not hasattr(message, "model_dump"):
        hint = "Write append(*messages)" if isinstance(message, list | tuple) else "For the user's words, use send()"
        raise UsageError(f"A message is a dict or an SDK response, not a {type(message).__name__}. {hint}.")


def _without_sdk_objects(message: Any, refusal: UsageError) -> Any:
    """For an SDK's object, or a dict with some inside."""
    try:
        return freeze(plain(message), "message")
    except RecursionError:
        raise refusal from None


def _drop_holds_of_closed_calls(session: Session) -> None:
    """The user answered a held call, or went past it. One that had begun keeps its doubt."""
    still_open = {call.id for call in session.draft.open_calls}
    for pending in session.fold.progress.pending:
        is_from_code = markers.is_performed(pending.id) or markers.is_wait(pending.id)
        is_of_a_reply = not (is_from_code or pending.of_call) and pending.hold != "stale"
        if is_of_a_reply and pending.stage == "new" and not pending.began and pending.id not in still_open:
            session.draft.drop_pending(pending.id)


def send(session: Session, message: Content, key: str | None) -> bool:
    """False if a message with this key has been sent on this branch already."""
    parts = content.read_user_content(session, message, "message")
    if session.fold.progress.finished:
        raise UsageError(f"Run {session.run.id} has finished, and takes no more messages. Rewind it, or start another.")
    if key is not None and not _claim_key(session, key):
        return False
    stage_message(session, parts)
    is_idle = not session.running  # while a tool is at work, files and state may be half changed
    session.commit("message", files=is_idle, state=is_idle)
    return True


def stage_message(session: Session, parts: list[Part]) -> None:
    draft = session.draft
    draft.queue_user_message(content.as_text(parts), None if content.is_text(parts) else parts)
    if session.fold.progress.setback != "truncated":
        draft.set_setback()
    _answer_open_question(session)
    if not draft.open_calls and not draft.open_request:
        draft.deliver()


def _claim_key(session: Session, key: str) -> bool:
    mark = mark_for("sent", freeze(key, "key"))
    if mark in session.draft.marks:  # its first commit failed
        session.commit("message")
        return False
    if latest_marked(session, mark):
        return False
    session.draft.add_mark(mark)
    return True


def _answer_open_question(session: Session) -> None:
    draft = session.draft
    asked = draft.pending(draft.open_calls[0].id) if draft.open_calls else None
    if asked and asked.hold == "question":
        draft.drop_pending(asked.id)
        draft.note(removal(Question(asked.reason)))
        add_result(session, draft.open_calls[0], markers.ANSWER_FOLLOWS, failed=False)
