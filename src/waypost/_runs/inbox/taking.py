"""The owner's side of the inbox. An item leaves it in the transaction of the checkpoint that has it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, cast

from waypost._base.codec import Decoder
from waypost._base.errors import UsageError, warn
from waypost._base.media import Media
from waypost._journal.items import Decision, HandoverRequest, Message
from waypost._journal.kinds import Kind
from waypost._journal.records import Signal
from waypost._runs.calls.replay import raise_if_asleep
from waypost._runs.conversation.messages import stage_message
from waypost._runs.handover import trigger
from waypost._runs.holds import stage_ruling
from waypost._runs.options import Ruling
from waypost._runs.session import content
from waypost._runs.session.marks import latest_marked, mark_for
from waypost._runs.session.session import Session
from waypost._runs.session.standing import open_calls
from waypost._storage import Storage
from waypost._storage.inbox import LOOK_AGAIN_SECONDS, Item, ItemKind

_read_message = Decoder(Message)
_read_signal = Decoder(Signal)
_read_decision = Decoder(Decision)
_read_request = Decoder(HandoverRequest)


def reach_safe_point(session: Session) -> None:
    raise_if_asleep(session)
    take_inbox(session)


def safe_point_of_code(session: Session) -> None:
    """Before an effect, step or wait. A workflow's changes to `state` are saved with that, or else made again."""
    if time.monotonic() >= session.listener.next_look or session.fold.progress.pending:
        take_inbox(session)
    if session.fold.progress.steps and session.is_stopping() and not session.draft.has_news():
        session.draft.drop_state_changes()
    session.pause_if_stopping()


def take_inbox(session: Session) -> None:
    """Move what waits into the journal, in order. A cancel stays, and has the run pause at its next safe point."""
    session.listener.next_look = time.monotonic() + LOOK_AGAIN_SECONDS
    for item in session.storage.inbox.waiting(session.run.number):
        if item.kind == "cancel":
            session.stop.cancel()
        else:
            _take(session, item)


def take_decisions(session: Session) -> None:
    for item in session.storage.inbox.waiting(session.run.number):
        if item.kind == "decision":
            _take(session, item)


def lift_cancels(storage: Storage, run: int, *, has_children: bool = True) -> None:
    storage.inbox.lift_cancel(run)
    for tie in storage.catalog.children.descendants(run) if has_children else ():
        if tie.ended is None:
            storage.inbox.lift_cancel(tie.run)


def _take(session: Session, item: Item) -> None:
    # Changes to `state` and files belong to the step that is staged. Without one, they are code's that may replay.
    has_step = session.draft.has_news() and not session.running
    stage = _STAGERS.get(item.kind)
    if stage is None:
        raise UsageError(f"Run {session.run.id} has been sent a {item.kind!r:.40}, which is new. Upgrade waypost.")
    staged = stage(session, item.body)
    inbox = session.storage.inbox
    if staged is None:
        inbox.remove(session.run.number, item)
        return
    if session.fold.progress.steps:
        session.draft.count_step()
    session.draft.add_write(lambda _: inbox.remove(session.run.number, item))
    kind, reason = staged
    try:
        session.commit(kind, files=has_step, state=has_step, reason=reason)
    except BaseException:
        session.reload()  # the item is in the inbox still, and must not be staged twice
        raise


def _stage_message(session: Session, body: bytes) -> tuple[Kind, str] | None:
    message = _read_message(body)
    mark = mark_for("sent", message.key)
    if latest_marked(session, mark):
        return None
    given: Any = message.text
    if message.parts:
        given = [Media(*part) if isinstance(part, list) else part for part in message.parts]
    stage_message(session, content.read_user_content(session, given, "message"))
    session.draft.add_mark(mark)
    return "message", ""


def _stage_signal(session: Session, body: bytes) -> tuple[Kind, str] | None:
    signal = _read_signal(body)
    if latest_marked(session, signal.mark):
        return None
    session.draft.add_signal(signal)
    return "signal", f"signal {signal.name}"


def _stage_decision(session: Session, body: bytes) -> tuple[Kind, str]:
    decision = _read_decision(body)
    try:
        _check_unchanged(session, decision)
        ruling = cast(Ruling, decision.ruling)
        return "resolve", stage_ruling(session, decision.call, ruling, decision.value, decision.by, decision.time)
    except UsageError as refusal:
        reason = f"not applied: {decision.ruling} of {decision.call}, by {decision.by}. {refusal}"
        warn(f"Run {session.run.id}: {reason}")
        return "checkpoint", reason


def _check_unchanged(session: Session, decision: Decision) -> None:
    """A decision is about the hold that the person saw."""
    holds = {call.id: (call.status, call.reason) for call in open_calls(session.fold, live=True)}
    last_rewind, _ = session.storage.catalog.anchor(session.head, branching=True)
    if last_rewind > decision.seq or holds.get(decision.call) != (decision.status, decision.reason):
        raise UsageError("That call no longer waits for what it did then.")


def _stage_request(session: Session, body: bytes) -> tuple[Kind, str] | None:
    if _read_request(body).context != session.fold.progress.context:  # it has handed over since
        return None
    trigger.stage_request(session)
    return "checkpoint", "a person has asked for a handover"


# Each stages an item, and returns the kind and the reason of its checkpoint; or None, if the run has had it.
_STAGERS: dict[ItemKind, Callable[[Session, bytes], tuple[Kind, str] | None]] = {
    "message": _stage_message,
    "signal": _stage_signal,
    "decision": _stage_decision,
    "handover": _stage_request,
}
