"""A `delegate` call, from the parent's side. The parent keeps a copy of each hold of its child."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from waypost._base.errors import RunBusy, RunPaused, StoreDamaged, StoreFailed, StoreUnreachable
from waypost._effects.invoke import halt_in
from waypost._journal.kinds import Hold
from waypost._journal.markers import child_id
from waypost._journal.records import Pending
from waypost._runs.calls.waiting import waiting
from waypost._runs.session.limits import used_budget
from waypost._runs.session.relatives import Relatives, ancestors, count_child
from waypost._runs.session.session import Session
from waypost._runs.session.standing import open_calls
from waypost._storage.database import WAITS_FORMAT

SEPARATOR = "/"  # between a call's id and that of its child's hold


def with_child(session: Session, pending: Pending) -> Pending:
    """For the intent. The child is named after the call's key, so every attempt finds the same one."""
    session.storage.check_may_wait()
    session.draft.require_format(WAITS_FORMAT)
    child = pending.child or child_id(session.run.id, f"{pending.tool[:24].replace('.', '_')}-{pending.key[:10]}")
    return replace(pending, child=child, before=None)


def copy_holds(parent: Session, call_id: str, child: Session) -> None:
    """Stage how the child stands, in the place of how it stood."""
    parent.draft.drop_copies_of_holds(call_id)
    count_child(parent, child)
    for key in child.fold.accounted - parent.fold.accounted:
        parent.draft.account_for(key)
    if child.fold.progress.status not in ("waiting", "sleeping"):
        return
    for hold in open_calls(child.fold, live=True):
        if pending := child.draft.pending(hold.id):
            _copy_hold(parent, call_id, pending, hold.args, hold.run or child.run.id)


def _copy_hold(parent: Session, call_id: str, held: Pending, args: object, owner: str) -> None:
    if held.hold:
        why: Hold = held.hold
        id = f"{call_id}{SEPARATOR}{held.id}"
        copy = Pending(id, held.tool, effect="read", args=args, wake_at=held.wake_at, of_call=call_id, child=owner)
        parent.draft.hold(copy, why, held.reason)


def halt_of_child(session: Session, pending: Pending, error: BaseException | None) -> Exception | None:
    """What keeps the call from an outcome, now that its tool has ended. The tool cannot catch its child's hold."""
    relatives = session.memos[Relatives]
    child = relatives.children.pop(pending.id, None)
    if relatives.borrower == pending.id:
        relatives.borrower = ""
    if isinstance(error, RunBusy | StoreUnreachable | StoreFailed | StoreDamaged):
        return error  # it says nothing of the child's work
    if child is None:
        session.draft.drop_copies_of_holds(pending.id)
        return None
    copy_holds(session, pending.id, child)
    if session.draft.copies_of_holds(pending.id):
        return waiting(session)
    is_stopped_from_above = session.is_stopping() or any(map(used_budget, [session, *ancestors(session)]))
    if child.fold.progress.status == "paused" and (is_stopped_from_above or isinstance(halt_in(error), RunPaused)):
        return RunPaused(f"its child {child.run.id} is paused: {child.fold.last.reason}")
    return None


def set_aside_for_child(session: Session, pending: Pending, *, was_open: bool) -> None:
    """The call is run again later, and then finds its child where it was. One that `was_open` has left the folder."""
    session.draft.set_pending(replace(pending, stage="interrupted", has_folder=pending.has_folder and not was_open))
    holds = [copy for copy in session.fold.progress.pending if copy.of_call == pending.id and copy.hold]
    reason = "; ".join(f"{hold.tool}: {hold.reason}" for hold in holds) or "it has stopped"
    session.commit("hold" if holds else "step", state=False, reason=f"{pending.child}: {reason:.500}")


def end_child(session: Session, pending: Pending, *, failed: bool) -> None:
    """With the call's outcome, which makes the child's effects those of every branch that has that checkpoint."""
    session.draft.close_child_spending(pending.child)
    session.draft.add_write(
        partial(session.storage.catalog.children.end, pending.child, session.run.number, failed=failed)
    )
    if failed:
        session.ledger.expire()
