"""The user's limits on a run: when it commits, and when it has spent enough."""

from __future__ import annotations

import time

from waypost._base.errors import UsageError
from waypost._journal.notes import Decision
from waypost._runs.options import Policy
from waypost._runs.session.relatives import ancestors, report_spending
from waypost._runs.session.session import Session
from waypost._runs.session.spending import Spending


def checkpoint_if_due(session: Session, *, now: bool = False) -> None:
    if session.draft.is_empty():
        return
    policy = session.options.get("policy")
    if now or policy is None or _is_due(session, policy):
        session.commit("step")
    else:
        session.draft.mark_boundary()


def _is_due(session: Session, policy: Policy) -> bool:
    turns = session.fold.progress.turn - session.draft.saved_turn
    if policy.every_turns and turns >= policy.every_turns and not session.draft.open_calls:
        return True
    if policy.every_seconds and time.time() - session.draft.saved_time >= policy.every_seconds:
        return True
    return policy.after_decision and session.draft.has_note(Decision)


def checkpoint_after_timeout(session: Session) -> None:
    policy = session.options.get("policy")
    checkpoint_if_due(session, now=policy is not None and policy.on_timeout)


def check_budget(session: Session) -> None:
    """Raises `RunPaused` if one is used up."""
    setup = session.fold.setup
    progress = session.fold.progress
    if setup.turn_budget and progress.turn >= setup.turn_budget:
        session.pause(f"it has used its budget of {setup.turn_budget} turns")
    if setup.cost_budget:
        _check_priced(session)
    if setup.token_budget or setup.cost_budget:
        pause_if_spent(session)
    if session.parent:
        _check_ancestors(session)


def pause_if_spent(session: Session) -> None:
    if budget := used_budget(session):
        session.pause(f"it has used its budget of {budget}")


def used_budget(session: Session) -> str | None:
    """The budget that the run and its descendants have used up between them."""
    setup = session.fold.setup
    progress = session.fold.progress
    if setup.token_budget and progress.tokens_with_children >= setup.token_budget:
        return f"{setup.token_budget} tokens"
    if setup.cost_budget and progress.cost_with_children >= setup.cost_budget:
        return f"${setup.cost_budget:g}"
    return None


def _check_ancestors(session: Session) -> None:
    report_spending(session)
    unpriced = session.memos[Spending].unpriced_model
    for ancestor in ancestors(session):
        if unpriced is not None and ancestor.fold.setup.cost_budget:
            session.pause(f"run {ancestor.run.id} has a cost budget", str(no_price(unpriced)))
        if budget := used_budget(ancestor):
            session.pause(f"run {ancestor.run.id} has used its budget of {budget}")


def _check_priced(session: Session) -> None:
    session.draft.price_replies()
    unpriced = session.memos[Spending].unpriced_model
    if unpriced is not None:
        checkpoint_if_due(session, now=True)
        raise no_price(unpriced)


def no_price(model: str) -> UsageError:
    what = f"There is no known price for the replies of {model}" if model else "A reply came without its usage"
    return UsageError(f"{what}, so a cost budget cannot be kept. Limit the tokens instead.")
