"""The user's limits on a run: when it commits, and when it has spent enough."""

from __future__ import annotations

import time

from waypost._base.errors import UsageError
from waypost._journal.notes import Decision
from waypost._runs.options import Policy
from waypost._runs.session.session import Session
from waypost._runs.session.spending import Spending

_LARGER = "Resume it with a larger one"


def checkpoint_if_due(session: Session, *, now: bool = False) -> None:
    if session.draft.is_empty():
        return
    policy = session.options.get("policy")
    if now or policy is None or _is_due(session, policy):
        session.commit("step")
    else:
        session.draft.mark_boundary()


def _is_due(session: Session, policy: Policy) -> bool:
    turns = session.fold.progress.turn - session.saved.turn
    if policy.every_turns and turns >= policy.every_turns and not session.draft.open_calls:
        return True
    if policy.every_seconds and time.time() - session.saved.time >= policy.every_seconds:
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
        session.pause(f"it has used its budget of {setup.turn_budget} turns", f"{_LARGER} (--max-turns)")
    if setup.token_budget and progress.input_tokens + progress.output_tokens >= setup.token_budget:
        session.pause(f"it has used its budget of {setup.token_budget} tokens", f"{_LARGER} (--max-tokens)")
    if setup.cost_budget:
        _check_cost(session, setup.cost_budget)


def _check_cost(session: Session, budget: float) -> None:
    session.draft.price_replies()
    unpriced = session.memos[Spending].unpriced_model
    if unpriced is not None:
        checkpoint_if_due(session, now=True)
        raise no_price(unpriced)
    if session.fold.progress.cost >= budget:
        session.pause(f"it has used its budget of ${budget:g}", f"{_LARGER} (--max-cost)")


def no_price(model: str) -> UsageError:
    what = f"There is no known price for the replies of {model}" if model else "A reply came without its usage"
    return UsageError(f"{what}, so a cost budget cannot be kept. Limit the tokens instead.")
