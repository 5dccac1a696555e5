"""Taking a reply in. One that cannot count as the model's turn is a *setback*, and never ends a run."""

from __future__ import annotations

import os

from waypost._base.errors import warn
from waypost._context.sizes import is_truncated
from waypost._dialects import DIALECTS, Json, Reply, calls_in, dialect_of, text_of
from waypost._dialects.reading import refusal_in
from waypost._journal.kinds import Setback
from waypost._journal.records import MODEL, Note
from waypost._runs import handover
from waypost._runs.session import Session
from waypost._runs.watching import tell

SETBACK_NOTE = "setback"  # its text says why; it has the messages of a reply that was kept out of the context
_ENDINGS = {"cut": "cut", "paused": "pause"}


def take_response(session: Session, reply: Reply) -> None:
    """A provider's whole response. It is paid for, whatever becomes of it."""
    session.count_spending(reply)
    if reply.model and "model" not in (session.options.get("versions") or ()):
        session.stage_version("model", reply.model)
    if session.fold.setup.dialect is None:
        session.stage_setup(dialect=reply.dialect)
    setback, why = _why_unusable(session, reply)
    if setback:
        note_setback(session, setback, why, reply.messages)
        session.open_request = None
    else:
        _add_to_context(session, reply)
    tell("reply", session, reply)


def _why_unusable(session: Session, reply: Reply) -> tuple[Setback, str]:
    if reply.stop == "refused":
        return "refused", reply.explanation
    if reply.stop == "broken":
        return "broken", f"the provider ended it with {reply.explanation!r:.300}"
    has_calls = any(map(calls_in, reply.messages)) or _unrunnable_call(reply.dialect, reply.messages)
    if reply.stop == "calls" and not has_calls:
        return "broken", "the provider announced a call, and sent none"
    if not (has_calls or _has_output(reply.messages) or reply.stop == "paused"):
        if reply.stop == "cut":
            return "cut_silent", "the reply reached its token limit before it said anything"
        return "empty", "the reply was empty"
    if window := _window_if_truncated(session, reply):
        handover.learn_window(session, window)
        why = f"the server read only {reply.prompt_tokens} tokens of a longer prompt"
        warn(f"Run {session.run.id}: {why}, so it hands over. Give the server a larger context window if you can.")
        return "truncated", why
    return "", ""


def _has_output(messages: list[Json]) -> bool:
    for message in messages:
        if text_of(message).strip() or message.get("audio") or message.get("images"):
            return True
        if message.get("type") == "image_generation_call" and message.get("result"):
            return True
    return False


def _unrunnable_call(dialect: str | None, messages: list[Json]) -> str:
    return DIALECTS[dialect or "openai"].unrunnable_call(messages)


def _window_if_truncated(session: Session, reply: Reply) -> int:
    """Only a prompt that `request` made is known: a program that builds its own may leave messages out."""
    progress = session.fold.progress
    if session.open_request is None or reply.context_edited:
        return 0
    if is_truncated(session.fold.messages, progress.reply_at, progress.prompt_tokens, reply.prompt_tokens):
        return max(progress.prompt_tokens, reply.prompt_tokens)
    return 0


def _add_to_context(session: Session, reply: Reply) -> None:
    progress = session.fold.progress
    _start_reply(session, _ENDINGS.get(reply.stop, ""))
    session.stage(reply.messages, MODEL * len(reply.messages))
    progress.container = reply.container
    progress.prompt_tokens = reply.prompt_tokens
    if reply.prompt_tokens:
        progress.context_tokens = reply.prompt_tokens + reply.output_tokens
        progress.measured = len(session.fold.messages)
    if reply.stop == "cut":
        note_setback(session, "cut", "the reply reached its token limit")
    elif kind := _only_unrunnable_call(session):
        note_setback(session, "unrunnable", kind)
    elif progress.setback != "invalid" or any(map(calls_in, reply.messages)):  # else its driver has yet to judge it
        clear_setback(session)
    else:
        progress.setback = ""


def take_bare_message(session: Session, message: Json) -> None:
    """A message of the model's without its response. It may be history, so it is kept whatever it holds."""
    fold = session.fold
    if session.open_request:
        session.count_unpriced()
    # One Responses reply is several items. In the other dialects each message is a reply.
    if not (fold.origins and fold.origins[-1] == MODEL and "type" in message and fold.progress.reply):
        _start_reply(session, "")
    session.stage([message], MODEL)
    tell("reply", session)
    if fold.setup.dialect is None:
        session.stage_setup(dialect=dialect_of(message))


def judge_bare_reply(session: Session) -> None:
    """Once all the messages of one `append` are in, and the last was the model's."""
    messages = session.fold.messages[session.fold.progress.reply_at :]
    if refusal := "".join(map(refusal_in, messages)):
        note_setback(session, "refused", refusal)
    elif session.open:
        clear_setback(session)
    elif kind := _only_unrunnable_call(session):
        note_setback(session, "unrunnable", kind)
    elif not _has_output(messages):
        note_setback(session, "empty", "the reply was empty")
    else:
        clear_setback(session)


def _only_unrunnable_call(session: Session) -> str:
    """Beside a call of ours the model speaks again in any case."""
    messages = session.fold.messages[session.fold.progress.reply_at :]
    kind = _unrunnable_call(session.fold.setup.dialect, messages)
    return "" if not kind or any(map(calls_in, messages)) else kind


def _start_reply(session: Session, ending: str) -> None:
    progress = session.fold.progress
    progress.turn += 1
    progress.reply = os.urandom(4).hex()
    progress.reply_at = len(session.fold.messages)
    progress.ending = ending
    progress.answer = None
    if request := session.open_request:
        progress.prefix = request.prefix
        progress.reasoning_from = request.reasoning_from
        session.open_request = None


def note_setback(session: Session, kind: Setback, why: str, discarded: list[Json] | None = None) -> None:
    progress = session.fold.progress
    progress.setback = kind
    progress.setbacks += 1
    detail = {"kind": kind, "messages": discarded or []}
    session.stage_note(Note(SETBACK_NOTE, session.secrets.hide(why), session.secrets.hide(detail)))


def clear_setback(session: Session) -> None:
    session.fold.progress.setback = ""
    session.fold.progress.setbacks = 0


def last_setback(session: Session) -> str:
    """Why the last reply did not count."""
    return next((note.text for note in reversed(session.fold.notes) if note.kind == SETBACK_NOTE), "")
