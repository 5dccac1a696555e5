"""When a context is handed over."""

from __future__ import annotations

import re

from waypost._base.errors import UsageError, describe
from waypost._journal.notes import Summarised
from waypost._journal.records import MODEL, USER
from waypost._runs.handover.commit import hand_over, opening_refusal
from waypost._runs.handover.window import DUE, FULL, check_goal_fits, context_tokens, learn_window, window
from waypost._runs.session.marks import latest_marked
from waypost._runs.session.session import Session

_ASKS = 2
_FORCED = _ASKS + 1  # as `Progress.asks`: hand over as soon as no call is open


class _Request:
    """A memo of the draft: whether a person has asked for this context to be handed over."""

    context = -1  # that it has been looked up for
    is_made = False


def _request_mark(context: int) -> str:
    return f"handover:{context}"


def stage_request(session: Session) -> None:
    """Someone without the lease has asked, through the inbox."""
    context = session.fold.progress.context
    session.draft.add_mark(_request_mark(context))
    request = session.draft.memos[_Request]
    request.context = context
    request.is_made = True


def _is_requested(session: Session) -> bool:
    """A request made of a parent, or on a branch that a rewind has left, does not count."""
    request = session.draft.memos[_Request]
    if request.context != session.fold.progress.context:
        request.context = session.fold.progress.context
        request.is_made = latest_marked(session, _request_mark(request.context), own=True) is not None
    return request.is_made


def _changes_provider(session: Session) -> bool:
    return session.options.get("dialect") not in (None, session.fold.setup.dialect)


def may_be_due(session: Session) -> bool:
    """For a run with no window, which hands over only when it is asked to."""
    if session.fold.progress.asks or _is_requested(session):
        return True
    return session.options.get("dialect") is not None and _changes_provider(session)


def before_model_speaks(session: Session) -> None:
    """Hand over, or ask for the summary, if that is due. No call is open."""
    progress = session.fold.progress
    tokens = context_tokens(session)
    limit = window(session, tokens)
    if _changes_provider(session):
        hand_over(session, "another provider takes over", is_wanted=True)
    elif progress.asks == _FORCED:
        hand_over(session, "a person asked for it", is_wanted=True)
    elif session.draft.facts.find(Summarised):
        hand_over(session, "the model summarised its work")
    elif limit is not None and tokens >= FULL * limit:
        check_goal_fits(session, limit)
        hand_over(session, f"the context reached {tokens} of {limit} tokens")
    elif progress.asks:
        _press_for_summary(session)
    elif _is_summary_due(session, tokens, limit):
        _ask_for_summary(session)


def _is_summary_due(session: Session, tokens: int, limit: int | None) -> bool:
    turns = session.fold.progress.turn - session.fold.progress.context_turn
    most_turns = session.options.get("handover_turns")
    if not turns:
        return False
    if limit is not None and tokens >= DUE * limit:
        return True
    return bool(most_turns and turns >= most_turns) or _is_requested(session)


def _press_for_summary(session: Session) -> None:
    progress = session.fold.progress
    if progress.turn <= progress.asked_turn:  # the model has yet to answer
        return
    if progress.asks < _ASKS:
        _ask_for_summary(session)
    else:
        hand_over(session, "the model gave no usable summary")


def _ask_for_summary(session: Session) -> None:
    session.draft.ask_for_summary()
    session.driver.toolkit = None  # the next one has the tool to give it with


def on_demand(session: Session) -> int:
    """Hand over now, from the journal alone; or, while calls are open, as soon as they are settled."""
    session.check_open()
    session.driver.policy.check_may(session.run.id, "hand it over")
    if session.running:
        raise UsageError(f"A call of run {session.run.id} is running. Hand over once it has ended.")
    if session.draft.open_calls:
        session.draft.set_asks(_FORCED)
        return session.commit("checkpoint", reason="a handover is due once the open calls are settled")
    hand_over(session, "a person asked for it", is_wanted=True)
    return session.seq


def overflowed(session: Session, error: BaseException) -> bool:
    """Mend the context that a provider has refused, if a refusal of that kind can be mended."""
    from waypost._dialects.complaints import complaint_of  # it compiles many patterns

    complaint = complaint_of(error)
    if complaint is None or session.draft.open_calls:
        return False
    progress = session.fold.progress
    if complaint.kind == "too_long":
        _hand_over_long_prompt(session, complaint.limit)
    elif complaint.kind == "bound_thinking" and progress.reasoning_from < len(session.fold.messages):
        session.draft.drop_reasoning()
        session.commit("step", reason="the provider refused earlier reasoning, which is no longer sent")
    elif complaint.kind == "too_large" and not (progress.context and _is_fresh(session)):
        hand_over(session, "the provider refused the request as too large")  # that says nothing of the window
    else:
        said = describe(error.__cause__ or error, session.secrets.hide)  # the provider's words, without our advice
        return _hand_over_refused_history(session, said[:300])
    return True


def _hand_over_refused_history(session: Session, said: str) -> bool:
    """Once for each complaint: a provider that refuses every history must not get a handover for each turn."""
    progress = session.fold.progress
    refusal = re.sub(r"\S*\d\S*", "N", said)  # without the places and ids, which differ each time
    earlier = opening_refusal(session.fold)
    is_uncured = bool(earlier) and (earlier == refusal or progress.turn - progress.context_turn <= 1)
    if is_uncured or _is_fresh(session):
        return False
    hand_over(session, f"the provider refused the context: {said}", refusal=refusal)
    return True


def _is_fresh(session: Session) -> bool:
    """Whether the context has only what it opened with, so that a handover would leave nothing behind."""
    fold = session.fold
    later = fold.origins[max(fold.progress.reply_at, 1) :]
    return MODEL not in fold.origins and USER not in later


def _hand_over_long_prompt(session: Session, stated: int) -> None:
    # A stated limit that the prompt seems to be under also counts the reply, or shows the estimate to be low.
    tokens = context_tokens(session)
    limit = stated if 0 < stated < tokens / DUE else min(stated or tokens, int(tokens * FULL))
    check_goal_fits(session, limit)
    learn_window(session, limit)
    hand_over(session, f"the provider refused the prompt as too long; the window is now {limit} tokens")
