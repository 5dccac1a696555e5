"""Taking one call to its outcome: ask `decide` what is next, and do it."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import ToolFailed, UsageError, describe, warn
from waypost._base.retry import backoff
from waypost._base.values import differences
from waypost._dialects import ToolCall
from waypost._effects.access import is_unheld, signature_of
from waypost._effects.decide import Verb, decide, inherit
from waypost._effects.invoke import Invocation, Outcome, halt_in
from waypost._effects.ledger import Known
from waypost._effects.results import as_data
from waypost._effects.tools import OUTSIDE, AnyTool
from waypost._journal import markers
from waypost._journal.extensions import CHILD
from waypost._journal.records import Effect, Pending
from waypost._runs.calls import retries, timers
from waypost._runs.calls.child_files import apply_changes
from waypost._runs.calls.child_holds import halt_of_child, set_aside_for_child, with_child
from waypost._runs.calls.job import CallJob, Steps
from waypost._runs.calls.other_branches import hold_if_undone, outcome_elsewhere, outcomes_taken
from waypost._runs.calls.outcomes import Settled, conclude, whole_result
from waypost._runs.calls.replay import begin_anew, replay_state
from waypost._runs.calls.waiting import hold_run, waiting
from waypost._runs.folder.interruptions import interrupt_now
from waypost._runs.handover.repeats import warn_of_repeat
from waypost._runs.harness import harness
from waypost._runs.session.marks import mark_for
from waypost._runs.session.relatives import Relatives, accounted_in_tree, claim_key, release_key
from waypost._runs.session.session import Session
from waypost._runs.session.standing import spell_time
from waypost._runs.session.state import StateUsers
from waypost._storage.catalog import KinMoved

ATTEMPTS = 3
_FIRST_BACKOFF_SECONDS = 0.25


class Reapprovals:
    """A memo of the session: approved calls that went back to the model as outdated. A repeat keeps its approval."""

    def __init__(self) -> None:
        # The turn in which each may come, its tool, the version that was approved, and its arguments.
        self.calls: list[tuple[int, str, str, Any]] = []


def settle(session: Session, job: CallJob) -> Steps[Settled]:
    """Raises `RunWaiting` if the call has to wait."""
    id = job.call.id
    if id in session.running:
        raise UsageError(f"This call to {job.call.tool} is already running. Advance a run from one place at a time.")
    session.running.add(id)
    try:
        if job.tool and (job.tool.key or job.tool.approve) and not job.facts.problem:
            yield from _ask_hooks(session, job, job.tool)
            yield from _await_siblings(session, job)
        attempts = 0
        settled = None
        while settled is None:
            if session.fold.progress.pending:
                yield from timers.wait_for_attempt(session, id)
            _gather(session, job)
            verb, reason = decide(job.facts)
            if session.fold.progress.context and (warning := _repeat_warning(session, job, verb)):
                verb = "refuse"
                reason = warning
            if verb == "reconcile":
                settled = yield from _reconcile(session, job)
            elif verb != "run":
                settled = _close_without_running(session, job, verb, reason)
            elif _begin(session, job):
                attempts += 1
                (outcome,) = yield [job.invocation(session)]
                settled = _plain_success(session, job, outcome) or (
                    yield from _after_attempt(session, job, outcome, attempts)
                )
        return settled
    finally:
        session.running.discard(id)
        if session.parent:
            release_key(session, job.business)


def _await_siblings(session: Session, job: CallJob) -> Steps[None]:
    """Siblings' intents do not shut each other out, so one business key is with one of them at a time."""
    while session.parent and job.tool and job.tool.key and not claim_key(session, job.business):
        yield from timers.nap(session)


def _ask_hooks(session: Session, job: CallJob, tool: AnyTool) -> Steps[None]:
    if tool.key:
        outcome = yield from job.ask(session, tool.key)
        if outcome.error:
            why = describe(outcome.error, session.secrets.hide)
            job.facts.problem = f"The tool's key function failed, so nothing was run: {why}"
        elif outcome.value is not None:
            job.business = mark_for("business", [tool.name, as_data(outcome.value)])
    pending = session.draft.pending(job.call.id)
    was_asked = pending is not None and (pending.approved or pending.hold == "needs_approval")
    reapprovals = session.memos[Reapprovals].calls
    this_call = (session.fold.progress.turn, tool.name, tool.version, job.call.args)
    if this_call in reapprovals:
        reapprovals.remove(this_call)
    elif callable(tool.approve) and not was_asked:
        outcome = yield from job.ask(session, tool.approve)
        job.facts.wants_approval = bool(outcome.error or outcome.value)  # when in doubt, ask
    else:
        job.facts.wants_approval = bool(tool.approve)


def _gather(session: Session, job: CallJob) -> None:
    """Bring the facts that the journal and the ledger hold up to date."""
    pending = _own_pending(session, job.call.id) if session.fold.progress.pending else None
    is_outside = (pending.effect if pending else job.effect) in OUTSIDE
    recorded = None
    # A new call of an independent attempt has nothing to learn from other branches, of which there may be thousands.
    if is_outside and (session.fold.setup.hold_repeats or pending or job.business):
        session.ledger.refresh(force=pending is not None)
        if session.ledger.elsewhere:
            recorded = outcome_elsewhere(session, job.call.id, outcomes_taken(session, job))
            job.facts.unaccounted = _unaccounted(session, job)
    if job.business and not (recorded and recorded.status == "done"):
        recorded = _with_same_business(session, job, is_outside) or recorded
    if recorded and job.tool:
        is_elsewhere = recorded.key in session.ledger.elsewhere
        pending = inherit(pending or _new_pending(session, job), recorded, elsewhere=is_elsewhere)
        job.key = pending.key or job.key
    # Never taken back: an owner that dies after `reconcile` has looked may have acted in between.
    if pending and pending.left_with and not session.storage.leases.presence.is_dead(pending.left_with):
        job.facts.may_be_running = True
    job.facts.pending = pending
    job.facts.recorded = recorded


def _own_pending(session: Session, call_id: str) -> Pending | None:
    """What this branch has of the call, made ready to be judged again."""
    pending = session.draft.pending(call_id)
    if pending and pending.stage == "running":  # this process left it, by an exception that was then caught
        interrupt_now(session, pending)
        pending = session.draft.pending(call_id)
    if pending and pending.gave_up:
        pending = retries.revived(session, pending)
    return pending


def _with_same_business(session: Session, job: CallJob, is_outside: bool) -> Known | None:
    anywhere = is_outside and session.fold.setup.hold_repeats
    is_void = partial(_is_undone, session) if job.call.dialect else None  # code that replays must find its result
    within = None if anywhere else session.head
    return session.ledger.of_business(job.business, within, is_void=is_void, taken=outcomes_taken(session, job))


def _repeat_warning(session: Session, job: CallJob, verb: Verb) -> str:
    """Only for a model's new outside call, and before a person is asked to approve it."""
    is_new = job.facts.pending is None and verb in ("run", "needs_approval")
    if is_new and job.call.dialect and job.effect in OUTSIDE:
        return warn_of_repeat(session, job.call)
    return ""


def _is_undone(session: Session, effect: Known) -> bool:
    undo = session.ledger.of_business(mark_for("undo", effect.key))
    return undo is not None and undo.status == "done"


def _unaccounted(session: Session, job: CallJob) -> int:
    """How many of this tool's effects on other branches the call might repeat."""
    if job.tool is None or is_unheld(job.tool) or job.undoes or not session.fold.setup.hold_repeats:
        return 0
    # Code's effect is found on other branches by its name. A new child's is not, since names belong to one child.
    if not job.call.dialect and CHILD.of(session.fold.setup) is None:
        return 0
    return len(session.ledger.unaccounted(job.tool.name, accounted_in_tree(session)))


def _own_args(session: Session, call: ToolCall) -> Any:
    """None if the last reply has them."""
    if call.dialect and not session.driver.policy.records_arguments:
        return None
    return session.secrets.hide(as_data(call.args))


def _new_pending(session: Session, job: CallJob) -> Pending:
    call = job.call
    return Pending(call.id, call.tool, effect=job.effect, args=_own_args(session, call), business=job.business)


def _begin(session: Session, job: CallJob) -> bool:
    """Commit the intent. False if another branch got in first, so that the call must be judged again."""
    tool = job.tool
    assert tool
    draft = session.draft
    progress = session.fold.progress
    if progress.pending:
        timers.reopen_waits_inside(session, job.call.id)
    if job.effect == "read":
        return True
    is_outside = job.effect in OUTSIDE
    if not job.call.dialect or progress.steps or progress.failure or progress.finished:
        _check_workflow(session, job)
    if faults.harness and is_outside:
        harness().before_outside_effect()
    if len(session.running) == 1:
        session.memos.pop(StateUsers, None)
    savepoint = draft.savepoint()
    pending = _running(session, job, tool)
    draft.set_pending(pending)
    kin = _stage_intent_line(session, job, tool, pending) if is_outside else None
    try:
        session.commit("intent", files=False, kin=kin)
    except BaseException as error:
        draft.return_to(savepoint)
        if not isinstance(error, KinMoved):
            raise
        session.ledger.refresh(force=True)
        return False
    return True


def _check_workflow(session: Session, job: CallJob) -> None:
    """Before an effect of the program's own code, or any effect in a run that has had one."""
    if session.ledger.elsewhere and job.effect in OUTSIDE and not job.call.dialect:
        hold_if_undone(session, job, job.facts.pending or _new_pending(session, job))
    begin_anew(session, job.call.id, f"Effect {job.call.tool}", even_if_finished=bool(job.undoes))


def _check_kin_of_tree(session: Session) -> None:
    """In a tree the check leaves out the tree's own runs, which commit side by side."""
    ledger = session.ledger
    check = partial(session.storage.catalog.check_kin, session.run, ledger.root, ledger.kin)
    session.draft.add_write(lambda _: check())


def _running(session: Session, job: CallJob, tool: AnyTool) -> Pending:
    pending = Pending(
        job.call.id,
        tool.name,
        stage="running",
        key=job.key,
        effect=tool.effect,
        before=session.snapshot() if session.workspace else session.fold.progress.tree,
        began=time.time(),
        recovers=tool.effect != "external" or tool.reconcile is not None or tool.on_doubt == "tell",
        args=_own_args(session, job.call),
        business=job.business,
        version=tool.version,
        holder=session.storage.leases.presence.id if tool.reconcile else "",
    )
    if earlier := job.facts.pending:
        pending = replace(
            pending,
            approved=earlier.approved,
            cleared=earlier.cleared,
            tries=earlier.tries,
            failing_since=earlier.failing_since,
            child=earlier.child,
            has_folder=earlier.has_folder,
            tree_before_child=earlier.tree_before_child,
        )
    if tool.effect == "delegate":
        pending = with_child(session, pending)
    return pending


def _stage_intent_line(session: Session, job: CallJob, tool: AnyTool, pending: Pending) -> int | None:
    """Returns the `kin` that the commit is to check, if any."""
    call = job.call
    unheld = is_unheld(tool)
    if job.facts.pending and job.facts.pending.began:
        line = Effect(job.key, "again", call.id, tool.name)
    else:
        args = call.args if call.dialect else pending.args
        line = Effect(
            job.key, "begun", call.id, tool.name, args=args, unheld=unheld, version=tool.version, undoes=job.undoes
        )
    session.draft.add_effect(line, job.business)
    if unheld or not session.fold.setup.hold_repeats:
        return None
    if session.ledger.root:
        _check_kin_of_tree(session)
        return None
    return session.ledger.kin


def _plain_success(session: Session, job: CallJob, outcome: Outcome) -> Settled | None:
    """The usual end of an attempt. None if it may have halted: by an error, a child, or a wait that is pending too."""
    if faults.armed:
        faults.reach("tool.returned")
    pendings = session.fold.progress.pending
    if outcome.error is None and len(pendings) == 1 and pendings[0].id == job.call.id and not pendings[0].child:
        return conclude(session, job.call, pendings[0], "done", outcome.value)
    return None


def _after_attempt(session: Session, job: CallJob, outcome: Outcome, number: int) -> Steps[Settled | None]:
    """None if what came of it is unknown, and recovery has to take over."""
    pending = session.draft.pending(job.call.id)
    error = outcome.error
    _raise_if_halted(session, job, pending, outcome)
    if error is None and pending and pending.child and (conflict := (yield from apply_changes(session, pending))):
        error = ToolFailed(f"{conflict} Its result was: {outcome.value}")
    if error is None:
        return conclude(session, job.call, pending, "done", outcome.value)
    return (yield from _after_failure(session, job, pending, outcome, error, number))


def _after_failure(
    session: Session, job: CallJob, pending: Pending | None, outcome: Outcome, error: BaseException, number: int
) -> Steps[Settled | None]:
    """The call has failed for good, or is to be tried again, or is in doubt."""
    why = describe(error, session.secrets.hide)
    assert job.tool
    retry = None if isinstance(error, ToolFailed) else job.tool.retry
    if retry and (later := retries.scheduled(session, pending or _new_pending(session, job), retry, why)):
        _record_for_retry(session, later, outcome)
        job.facts.not_found = False
        return None
    if isinstance(error, ToolFailed) or job.effect not in OUTSIDE:
        if outcome.still_running:
            why += " It may still be running."
        return conclude(session, job.call, pending, "failed", why)
    assert pending
    why = f"it failed with {why:.500}"
    if outcome.still_running:  # whoever checks now would find nothing, and run it a second time
        why += " (it may still be running, and can take effect until its process ends)"
    job.facts.not_found = False
    if retry or number >= ATTEMPTS:
        _give_up(session, pending, outcome, f"{why} on attempt {max(number, pending.tries + 1)}")
        return None
    _record_unknown_outcome(session, pending, outcome, why)
    yield [Invocation(partial(time.sleep, backoff(number, first=_FIRST_BACKOFF_SECONDS)), {})]
    session.pause_if_stopping()
    return None


def _raise_if_halted(session: Session, job: CallJob, pending: Pending | None, outcome: Outcome) -> None:
    had_child = job.call.id in session.memos[Relatives].children if pending and pending.child else False
    halt = _halt_of(session, job, pending, outcome)
    if halt is None:
        return
    if pending and pending.stage == "running" and pending.child:
        set_aside_for_child(session, pending, was_open=had_child)
    elif pending and pending.stage == "running":
        _interrupt_for(session, pending, outcome)
    raise halt


def _halt_of(session: Session, job: CallJob, pending: Pending | None, outcome: Outcome) -> Exception | None:
    """What must reach whoever drives the run: from a wait, an effect or a run inside the tool. It cannot catch that."""
    if pending and pending.child and (halt := halt_of_child(session, pending, outcome.error)):
        return halt
    if timers.is_asleep_inside(session, job.call.id):
        return waiting(session)
    return halt_in(outcome.error)


def _interrupt_for(session: Session, pending: Pending, outcome: Outcome) -> None:
    busy = _other_work(session, outcome)
    if timers.is_asleep_inside(session, pending.id) and not busy:  # it is run again from its start
        _record_unknown_outcome(session, pending, outcome, "it was interrupted")
    else:
        interrupt_now(session, pending, disturbed=busy)


def _record_for_retry(session: Session, pending: Pending, outcome: Outcome) -> None:
    if pending.stage == "running":
        _record_unknown_outcome(session, pending, outcome, pending.reason)
    else:  # a read, which has no intent
        session.draft.set_pending(pending)


def _give_up(session: Session, pending: Pending, outcome: Outcome, why: str) -> None:
    is_safe = pending.effect == "idempotent" and not pending.entangled and not _other_work(session, outcome)
    _record_unknown_outcome(session, retries.given_up(session, pending, is_safe), outcome, why, is_last=True)


def _other_work(session: Session, outcome: Outcome) -> str:
    """Why the files and the state may be changing still, now that an attempt has ended."""
    if outcome.still_running:
        return "it is still running"
    return "another call is running" if len(session.running) > 1 else ""


def _record_unknown_outcome(
    session: Session, pending: Pending, outcome: Outcome, why: str, *, is_last: bool = False
) -> None:
    busy = _other_work(session, outcome)
    is_state_mixed = not busy and not _take_back_state(session, pending.tool)
    if is_state_mixed:
        why += ", and its changes to run.state cannot be told from another thread's"
        pending = replace(pending, gave_up=False)
    # `reconcile` cannot see an action that is yet to land, but a second one with the same key is safe.
    is_unsure = is_last or is_state_mixed or (outcome.still_running and pending.effect == "external")
    interrupt_now(session, pending, why=why, disturbed=busy, unsure=is_unsure)


def _take_back_state(session: Session, tool: str) -> bool:
    """Undo a failed attempt's changes to `state`. False if that would also undo another thread's or task's."""
    users = session.memos[StateUsers]
    if not users.others:
        session.draft.drop_state_changes()
    elif differences(session.fold.state, session.draft.state, "state"):
        if users.tools:
            return False
        warn(f"Another thread or task changed run.state during a failed attempt at {tool}. Those changes are kept.")
    return True


def _reconcile(session: Session, job: CallJob) -> Steps[Settled | None]:
    assert job.tool and job.tool.reconcile
    outcome = yield from job.ask(session, job.tool.reconcile)
    faults.reach("reconcile.returned")
    if outcome.error:
        job.facts.reconcile_error = f"{describe(outcome.error, session.secrets.hide):.500}"
    elif outcome.value is False and not signature_of(job.tool).returns_bool:  # more likely "no" than the result
        job.facts.reconcile_error = "it returned False, where None means that the call did not happen"
    elif outcome.value is None:
        job.facts.not_found = True
    else:
        return conclude(session, job.call, job.facts.pending, "done", outcome.value, reason="found by reconcile")
    return None


def _close_without_running(session: Session, job: CallJob, verb: Verb, reason: str) -> Settled:
    call = job.call
    if verb == "refuse":
        return conclude(session, call, None, "failed", reason)
    if verb == "tell":
        text = f"This call did not finish: {reason}. It was not run again, and may have taken effect in part or whole."
        return conclude(session, call, job.facts.pending, "unknown", text)
    if verb == "adopt":
        assert job.facts.recorded
        return _adopt(session, call, job.facts.recorded)
    assert verb != "run" and verb != "reconcile"
    pending = job.facts.pending or _new_pending(session, job)
    deadline = _approval_deadline(session, job, pending) if verb == "needs_approval" else 0.0
    if deadline and session.storage.now() >= deadline and pending.hold and not pending.began:
        return _deny_as_late(session, call, pending, deadline)
    timers.reopen_waits_inside(session, call.id)  # one that is over would keep the run due
    is_asked_already = pending.hold == "needs_approval" and not pending.approved
    if verb == "needs_approval" and job.tool and not (pending.began or is_asked_already):
        pending = replace(pending, version=job.tool.version, approved=False)
    is_new = session.draft.hold(replace(pending, wake_at=deadline), verb, reason)
    raise hold_run(session, f"{call.tool}: {reason}", is_new=is_new)


def _approval_deadline(session: Session, job: CallJob, pending: Pending) -> float:
    """0 if it has none. It is fixed when the approval is first asked for."""
    if pending.began:  # a denial would say that it never ran
        return 0.0
    if pending.hold == "needs_approval":
        return pending.wake_at
    if job.tool and job.tool.approve_within is not None:
        return session.storage.now() + job.tool.approve_within
    return 0.0


def _deny_as_late(session: Session, call: ToolCall, pending: Pending, deadline: float) -> Settled:
    text = f"Nobody approved this call by {spell_time(deadline)}, so it was denied and not run."
    reason = f"{call.tool} {call.id}: deny, by its time limit"
    if call.dialect:
        return conclude(session, call, None, "failed", text, reason=reason)
    return conclude(session, call, replace(pending, key=call.id), "denied", text, reason=reason)


def _adopt(session: Session, call: ToolCall, recorded: Known) -> Settled:
    assert recorded.status != "begun"
    if recorded.key in session.fold.accounted and not call.dialect:  # code has taken this outcome before
        replay_state(session, call.id)
    elif recorded.key in session.ledger.elsewhere:
        session.draft.account_for(recorded.key)
        if recorded.wrote:
            session.draft.notify(
                f"{call.tool} ran on another branch. Its result stands, but its file changes may not be here."
            )
    result = whole_result(session, recorded)
    if recorded.status != "done":
        result = markers.without_failure_prefix(str(result))
    return conclude(session, call, None, recorded.status, result, reason="took the recorded outcome")
