"""What a run does about a reply that did not count: ask again, with a notice if that helps, and in the end stop."""

from __future__ import annotations

from typing import NamedTuple

from waypost._base.errors import ModelRefused, UnusableReplies
from waypost._dialects import user_message
from waypost._journal.kinds import Setback
from waypost._journal.markers import GO_ON
from waypost._journal.records import MODEL, WAYPOST
from waypost._runs.conversation.replies import last_setback
from waypost._runs.handover.commit import hand_over
from waypost._runs.handover.window import check_goal_fits, window
from waypost._runs.session.session import Session


class _Remedy(NamedTuple):
    most: int  # setbacks in a row at which the run stops
    failure: str
    notice: str = ""  # for the model


_TOO_SHORT = "The replies of {model} keep reaching the token limit. Resume with more reply tokens."
_REMEDIES: dict[Setback, _Remedy] = {
    "refused": _Remedy(
        1,
        "{model} refused to go on: {why}. Resume with a message or another model. To leave behind what it objects "
        "to, first run `{rewind}` or `{handover}`.",
        "[waypost] Carry on with the task if you can.",
    ),
    "broken": _Remedy(3, "{model} gave {count} unusable replies in a row: {why}. Resume to ask again."),
    "empty": _Remedy(
        3,
        "{model} gave {count} unusable replies in a row: {why}. "
        "Resume with a message, or run `{handover}` if its context may be full.",
        "[waypost] Your last reply was empty. Carry on with the task, or give your final answer.",
    ),
    "cut": _Remedy(6, _TOO_SHORT, GO_ON),
    "cut_silent": _Remedy(3, _TOO_SHORT),
    "unrunnable": _Remedy(
        3, "{model} keeps making a {why}, which waypost does not run. Append its output yourself, or drop that tool."
    ),
    "invalid": _Remedy(
        4,
        "{model} gave {count} answers in a row that do not fit the output type: {why}. Resume with a message.",
        "[waypost] Your answer does not fit the schema: {why}. Answer again, with the JSON alone.",
    ),
}


def recover(session: Session) -> None:
    """The last reply was a setback, no call is open, and the model is to speak."""
    progress = session.fold.progress
    kind = progress.setback
    if kind == "truncated":
        check_goal_fits(session, window(session))
        hand_over(session, last_setback(session))
        return
    if progress.asks and kind != "refused":
        hand_over(session, "the model gave no usable summary")
        return
    remedy = _REMEDIES[kind]
    why = last_setback(session).rstrip(".")
    if progress.setbacks >= remedy.most:
        model = session.fold.setup.versions.get("model") or "The model"
        directions = session.directions()
        failure = remedy.failure.format(
            model=model,
            why=" ".join(why.split()),
            count=progress.setbacks,
            rewind=directions.command("rewind", f"{session.run.id}@turn:{max(progress.turn - 1, 0)}"),
            handover=directions.command("handover", session.run.id),
        )
        session.draft.set_setback(kind, 0)  # so that a resume asks again
        session.commit("step")
        raise ModelRefused(failure, kind) if kind == "refused" else UnusableReplies(failure, kind)
    notice = remedy.notice.format(why=why)
    if notice and _needs_notice(session, notice):
        session.draft.add_message(user_message(notice), WAYPOST)


def _needs_notice(session: Session, notice: str) -> bool:
    """The same request would most likely get the same empty reply."""
    fold = session.fold
    if not fold.messages or fold.progress.ending == "pause":
        return False
    if fold.origins[-1] == MODEL:
        return True
    return fold.progress.setback == "empty" and fold.messages[-1].get("content") != notice
