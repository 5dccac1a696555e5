"""How full a run's context is, and how full it may be."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from waypost._base.errors import WaypostError
from waypost._context.sizes import estimate, recorded_window, window_of
from waypost._context.words import allowance_for
from waypost._dialects import results_in
from waypost._effects.results import LEAST_SHOWN
from waypost._journal.notes import LearnedWindow, Rule
from waypost._runs.session.session import Session

DUE = 0.7  # of the window: ask for a summary
FULL = 0.9  # there is no room left even for that
_SMALLEST_WINDOW = 4096  # below DUE of this, no model's window needs looking up


def context_tokens(session: Session) -> int:
    """The provider's last count, plus an estimate for what has been added since."""
    fold = session.fold
    counted = fold.progress.context_tokens or estimate([fold.setup.whole_system(), _schemas(session)])
    session.draft.set_context_size(counted + estimate(fold.messages[fold.progress.measured :]))
    return fold.progress.context_tokens


def _schemas(session: Session) -> Any:
    return session.driver.toolkit.schemas if session.driver.toolkit else None


def _window_source(session: Session) -> list[Any]:
    return [session.fold.setup.versions.get("model"), session.options.get("context_window")]


def window(session: Session, tokens: int = _SMALLEST_WINDOW) -> int | None:
    """What a provider's refusal taught, else what the user gave, else the model's own."""
    learned = session.draft.facts.find(LearnedWindow)
    if learned and learned.source == _window_source(session):
        return learned.tokens
    given = session.options.get("context_window")
    model = session.driver.model
    if given or not model:
        return given
    return window_of(model) if tokens >= DUE * _SMALLEST_WINDOW else None


def learn_window(session: Session, tokens: int) -> None:
    session.draft.note(LearnedWindow(tokens=tokens, source=_window_source(session)))


def result_limit(session: Session) -> int:
    """Characters for the next result. From the journal alone, so that a restart shows the model the same.

    The results of one reply share a quarter of the window, or a wide batch would overflow every fresh context.
    """
    driver = session.driver
    most = driver.shown_characters
    may_have_window = driver.hands_over or session.draft.facts.has_working_state  # a learned window is such state
    limit = window(session) if may_have_window else None
    if limit is None:
        return most
    fold = session.fold
    used = sum(len(text) for message in fold.messages[fold.progress.reply_at :] for _, text in results_in(message))
    share = min(limit * 6 // 10, (limit - used) // max(1, len(session.draft.open_calls)))
    return min(most, max(LEAST_SHOWN, share))


def _fixed_tokens(session: Session) -> int:
    """What every context opens with, besides the page."""
    setup = session.fold.setup
    rules = [rule.text for rule in session.draft.facts.every(Rule)]
    return estimate([setup.goal, setup.whole_system(), rules, _schemas(session)])


def page_window(session: Session) -> int:
    """The window that STATE.md is sized for, also by an owner that was told of none; 0 if nothing tells."""
    setup = session.fold.setup
    if not session.seq:  # a run that starts from a page has yet to record its options
        setup = replace(setup, versions=dict(session.options.get("versions") or {}))
    return window(session) or recorded_window(setup)


def words_allowance(session: Session) -> int:
    """Bytes for the user's words. A very long system prompt leaves less, or a fresh context would be full at once."""
    limit = page_window(session)
    free = max(0, int(DUE * limit) - _fixed_tokens(session))
    return allowance_for(min(limit, 3 * free))


def check_goal_fits(session: Session, limit: int | None) -> None:
    """No handover helps if what every context opens with is too long already."""
    needed = _fixed_tokens(session)
    if limit and needed >= FULL * limit:
        raise WaypostError(
            f"The goal, rules, system prompt and tools of run {session.run.id} take about {needed} tokens, and the "
            f"context window is {limit}. Use a model with a larger window, or move the bulk into a file."
        )
