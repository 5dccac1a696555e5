"""Taking a reply in. One that cannot count as the model's turn is a *setback*, and never ends a run."""

from __future__ import annotations

import json

from waypost._base.errors import warn
from waypost._context.sizes import is_truncated
from waypost._dialects import DIALECTS, Json, Reply, calls_in, dialect_of, text_of
from waypost._dialects.reading import refusal_in
from waypost._journal.kinds import Setback
from waypost._journal.notes import Sampled, SetAside
from waypost._journal.records import MODEL
from waypost._runs.handover.window import learn_window
from waypost._runs.session.events import tell, watchers
from waypost._runs.session.session import Session

_EMPTY = "the reply was empty"


def take_response(session: Session, reply: Reply) -> None:
    """A provider's whole response. It is paid for, whatever becomes of it."""
    draft = session.draft
    if not (reply.input_tokens or reply.output_tokens):
        draft.count_unpriced()
    if reply.model and "model" not in (session.options.get("versions") or ()):
        draft.set_version("model", reply.model)
    if session.fold.setup.dialect is None:
        draft.change_setup(dialect=reply.dialect)
    setback, why = _why_unusable(session, reply)
    if setback:
        draft.count_spending(reply)
        draft.add_setback(setback, why, reply.messages)
        draft.expect_reply(None)
    else:
        draft.add_reply(reply)
        if reply.sampled:
            keep_sampled(session, reply.sampled)
        _judge_response(session, reply)
    tell("reply", session, reply)


def keep_sampled(session: Session, sampled: Json) -> None:
    """The last reply's token ids and logprobs. They are a blob, so that no resume has to read them."""
    ref = session.draft.keep_unsearched(json.dumps(sampled).encode())
    session.draft.note(Sampled(ref.hex(), session.fold.progress.turn))


def _why_unusable(session: Session, reply: Reply) -> tuple[Setback, str]:
    if reply.stop == "refused":
        is_a_code = " " not in reply.explanation
        return "refused", f"its stop reason was {reply.explanation!r}" if is_a_code else reply.explanation
    if reply.stop == "broken":
        return "broken", f"the provider ended it with {reply.explanation!r:.300}"
    has_calls = any(map(calls_in, reply.messages)) or _unrunnable_call(reply.dialect, reply.messages)
    if reply.stop == "calls" and not has_calls:
        return "broken", "the provider announced a call, and sent none"
    if not (has_calls or _has_output(reply.messages) or reply.stop == "paused"):
        if reply.stop == "cut":
            return "cut_silent", "the reply reached its token limit before it said anything"
        return "empty", _EMPTY
    if window := _window_if_truncated(session, reply):
        learn_window(session, window)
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
    if session.draft.open_request is None or reply.context_edited:
        return 0
    if is_truncated(session.fold.messages, progress.reply_at, progress.prompt_tokens, reply.prompt_tokens):
        return max(progress.prompt_tokens, reply.prompt_tokens)
    return 0


def _judge_response(session: Session, reply: Reply) -> None:
    draft = session.draft
    progress = session.fold.progress
    if reply.stop == "cut":
        note_cut_reply(session)
    elif kind := _only_unrunnable_call(session):
        draft.add_setback("unrunnable", kind)
    elif progress.setback == "invalid" and not draft.open_calls:
        draft.set_setback("", progress.setbacks)  # its driver has yet to judge this answer
    else:
        draft.set_setback()


def note_cut_reply(session: Session) -> None:
    session.draft.add_setback("cut", "the reply reached its token limit")


def take_bare_message(session: Session, message: Json) -> None:
    """A message of the model's without its response. It may be history, so it is kept whatever it holds."""
    draft = session.draft
    fold = session.fold
    if draft.open_request:
        draft.count_unpriced()
    if fold.setup.dialect is None:
        draft.change_setup(dialect=dialect_of(message))
    # One Responses reply is several items. In the other dialects each message is a reply.
    continues = "type" in message and bool(fold.progress.reply) and fold.origins[-1] == MODEL
    draft.add_reply(Reply([message], "", "", 0, 0), continues=continues)
    if refusal := refusal_in(message):
        draft.add_setback("refused", refusal)
    elif fold.progress.setback or fold.progress.setbacks or not draft.open_calls:
        _judge_bare_reply(session, continues)
    if watchers:
        tell("reply", session)


def _judge_bare_reply(session: Session, continues: bool) -> None:
    """Set or clear the setback, for a message that is no refusal."""
    draft = session.draft
    fold = session.fold
    progress = fold.progress
    if continues and progress.setback == "refused":
        return  # an earlier item of this reply was the refusal
    if draft.open_calls:
        draft.set_setback()
    elif kind := _only_unrunnable_call(session):
        draft.add_setback("unrunnable", kind)
    elif _has_output(fold.messages[progress.reply_at :]):
        draft.set_setback()
    elif not continues:  # as a Responses reply is until its last item, so this is worth no note
        draft.set_setback("empty", progress.setbacks + 1)


def _only_unrunnable_call(session: Session) -> str:
    """Beside a call of ours the model speaks again in any case."""
    if session.draft.open_calls:
        return ""
    return _unrunnable_call(session.fold.setup.dialect, session.fold.messages[session.fold.progress.reply_at :])


def last_setback(session: Session) -> str:
    """Why the last reply did not count."""
    if session.fold.progress.setback == "empty":
        return _EMPTY
    return next((note.text for note in reversed(session.fold.notes) if note.kind == SetAside.KIND), "")
