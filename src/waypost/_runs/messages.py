"""Messages on their way in: replies from the model, and words from the user."""

from __future__ import annotations

from typing import Any

from blake3 import blake3

from waypost._base.codec import encode
from waypost._base.errors import UsageError
from waypost._base.text import sendable
from waypost._base.values import freeze
from waypost._dialects import Json, Reply, answered, dialect_of, is_from_model, plain, read_response
from waypost._dialects.intake import check_message, check_same_dialect
from waypost._effects.decide import QUESTION, STALE
from waypost._journal.markers import ANSWER_FOLLOWS
from waypost._journal.records import NEW, TOOL, USER, Note
from waypost._runs import content, replies
from waypost._runs.options import Content
from waypost._runs.session import Session


def _as_stored(message: Any) -> dict[str, Any]:
    if type(message) is not dict and not hasattr(message, "model_dump"):
        hint = "Write append(*messages)" if isinstance(message, list | tuple) else "For the user's words, use send()"
        raise UsageError(f"A message is a dict or an SDK response, not a {type(message).__name__}. {hint}.")
    try:
        return freeze(message, "message")  # type: ignore[no-any-return]
    except UsageError as refusal:  # an SDK object, or a dict with some inside
        try:
            return freeze(plain(message), "message")  # type: ignore[no-any-return]
        except RecursionError:
            raise refusal from None


def _checked(session: Session, given: tuple[Any, ...]) -> list[Json | Reply]:
    checked: list[Json | Reply] = []
    dialect = session.fold.setup.dialect
    for message in map(_as_stored, given):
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


def append(session: Session, given: tuple[Any, ...]) -> None:
    """Stage all of the messages, or none."""
    session.check_open()
    ends_in_bare_reply = False
    for message in _checked(session, given):
        ends_in_bare_reply = False
        if isinstance(message, Reply):
            replies.take_response(session, message)
        elif is_from_model(message):
            replies.take_bare_message(session, message)
            ends_in_bare_reply = True
        else:
            session.stage([session.secrets.hide(message)], TOOL if answered(message) else USER)
            replies.clear_setback(session)
    session.open = session.fold.open_calls()
    session.boundary = None
    if ends_in_bare_reply:
        replies.judge_bare_reply(session)
    if session.fold.progress.pending:
        _drop_holds_of_closed_calls(session)


def _drop_holds_of_closed_calls(session: Session) -> None:
    """The user answered a held call, or went past it. One that had begun keeps its doubt."""
    still_open = {call.id for call in session.open}
    for pending in session.fold.progress.pending:
        of_a_reply = not pending.is_performed and pending.hold != STALE
        if of_a_reply and pending.stage == NEW and not pending.began and pending.id not in still_open:
            session.set_pending(pending.id, None)


def mark_for(kind: str, name: Any) -> str:
    return f"{kind}:{blake3(encode(name)).hexdigest(16)}"


def is_sent(session: Session, mark: str) -> bool:
    points = session.storage.catalog.marked(session.run, mark)
    return mark in session.marks or bool(
        points and session.journal.latest_in(session.journal.lineage(session.head), points)
    )


def send(session: Session, message: Content, key: str | None) -> bool:
    parts = content.read_user_content(session, message, "message")
    if key is not None:
        if is_sent(session, mark := mark_for("sent", freeze(key, "key"))):
            if mark in session.marks:  # its first commit failed
                session.commit("message")
            return False
        session.marks.append(mark)
    text = sendable(content.as_text(parts))
    session.fold.progress.inbox += ((USER, text),)
    if not content.is_text(parts):
        session.fold.progress.inbox_parts += ((text, content.as_stored(session, parts)),)
    if session.fold.progress.setback != "truncated":
        replies.clear_setback(session)
    if session.open and (question := session.pending(session.open[0].id)) and question.hold == QUESTION:
        session.set_pending(question.id, None)
        session.stage_note(Note("question", question.reason, {"gone": True}))
        session.stage_result(session.open[0], ANSWER_FOLLOWS, failed=False)
    if not session.open and not session.open_request:
        session.deliver()
    # While a tool is at work, files and state may be half changed.
    session.commit("message", files=not session.running, state=not session.running)
    return True
