"""Getting a person's ruling to the run whose hold it is: a descendant perhaps, and perhaps at work."""

from __future__ import annotations

import contextlib
from typing import Any

from waypost._base.errors import RunBusy, RunMoved, UsageError
from waypost._base.machine import user_name
from waypost._effects.results import as_data
from waypost._journal.items import Decision
from waypost._runs.access import AnyStore, journal_of, storage_of
from waypost._runs.calls.child_holds import SEPARATOR, copy_holds
from waypost._runs.holds import held_call, judge
from waypost._runs.inbox.posting import post, secrets_in
from waypost._runs.lifecycle import borrowed
from waypost._runs.options import Ruling, check_id
from waypost._runs.session.relatives import Relatives
from waypost._runs.session.seen import check_seen
from waypost._runs.session.session import Session
from waypost._storage.catalog import Point


class Verdict:
    def __init__(self, ruling: Ruling, value: Any, by: str | None) -> None:
        self.ruling = ruling
        self.value = value  # the result of a call that is done, or the reason why one failed or is denied
        self.by = by


def rule(store: AnyStore, id: str, call: str, verdict: Verdict, seen: int | None, wait: float) -> int:
    """Returns the SEQ that has the ruling; or, if the run is at work, the one at which it was left in its inbox."""
    with contextlib.ExitStack() as stack:
        try:
            session = stack.enter_context(borrowed(store, id, "journal", seen=seen, wait=wait))
        except RunBusy as busy:
            return _rule_from_outside(store, id, call, verdict, seen, busy)
        seq = _rule_as_owner(store, session, call, verdict)
        update_ancestors(store, session)
        return seq


def rule_as_owner(session: Session, call: str, ruling: Ruling, value: Any, by: str | None, seen: int | None) -> int:
    session.check_open()
    check_seen(session, seen)
    return _rule_as_owner(session.memos[Relatives].store, session, call, Verdict(ruling, value, by))


def _rule_as_owner(store: AnyStore, session: Session, call: str, verdict: Verdict) -> int:
    delegate, is_childs, rest = str(call).partition(SEPARATOR)
    pending = session.draft.pending(delegate) if is_childs else None
    if pending is None or not pending.child:
        return judge(session, call, verdict.ruling, verdict.value, verdict.by)
    held_call(session.run.id, session.fold, call, verdict.ruling, session.storage.now(), live=True)
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(borrowed(store, pending.child, "journal"))
        except RunBusy as busy:
            _rule_from_outside(store, pending.child, rest, verdict, None, busy)
            return session.seq
        child.parent = session
        if not any(each.id == rest and each.hold for each in child.fold.progress.pending):  # a kill came in between
            _commit_copies(session, delegate, child)
            raise UsageError(f"Call {call} has been decided already. Resume run {session.run.id}.")
        _rule_as_owner(store, child, rest, verdict)
        return _commit_copies(session, delegate, child)


def _commit_copies(parent: Session, call_id: str, child: Session) -> int:
    copy_holds(parent, call_id, child)
    return parent.commit("resolve", files=False, state=False, reason=f"{child.run.id}: {child.fold.last.reason}")


def update_ancestors(store: AnyStore, child: Session) -> None:
    """One that is at work sees for itself that its child can go on."""
    catalog = child.storage.catalog
    tie = catalog.children.tie_of(child.run.number)
    if tie is None:
        return
    with contextlib.suppress(RunBusy, UsageError), borrowed(store, catalog.name(tie.parent), "journal") as parent:
        for pending in parent.fold.progress.pending:
            if pending.child == child.run.id and not pending.of_call:
                _commit_copies(parent, pending.id, child)
                update_ancestors(store, parent)


def _rule_from_outside(store: AnyStore, id: str, call: str, verdict: Verdict, seen: int | None, busy: RunBusy) -> int:
    storage = storage_of(store)
    run = storage.catalog.find(check_id(id))
    seq = storage.catalog.head(run.number)
    fold = journal_of(store).fold(Point(run.number, seq))
    if seen not in (None, seq):
        raise RunMoved(
            f"Run {id} is running, and has moved on since checkpoint {seen}. Look again with `waypost show {id}`."
        )
    holds = {pending.id: pending for pending in fold.progress.pending if pending.hold}
    if call not in holds:
        raise busy
    now = storage.now()
    hold, pending = held_call(id, fold, call, verdict.ruling, now, live=True)
    if pending.of_call and pending.child:
        rule(store, pending.child, call.rpartition(SEPARATOR)[2], verdict, None, 0)
        return seq
    value = secrets_in(store).hide(as_data(verdict.value))
    decision = Decision(call, verdict.ruling, value, verdict.by or user_name(), now, seq, hold.status, hold.reason)
    if not post(storage, run, "decision", lambda: decision, f"decision:{call}"):
        raise UsageError(f"Call {call} has been decided already, and run {id} is about to take that in.")
    return seq
