"""What a run believes about the world, checked again before it acts on an old belief."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from waypost._base.codec import encode
from waypost._base.errors import ToolFailed, UsageError, describe
from waypost._context.entries import quote
from waypost._context.state_file import working_summary
from waypost._dialects import ToolCall
from waypost._effects.invoke import Invocation, Outcome, raise_halt
from waypost._effects.results import as_data
from waypost._effects.tools import is_async
from waypost._journal import markers
from waypost._journal.notes import Artifact, Assumed, Reading, removal
from waypost._journal.records import Pending
from waypost._runs.calls.job import CallJob, Steps
from waypost._runs.calls.other_branches import outcome_elsewhere
from waypost._runs.calls.outcomes import stage_outcome
from waypost._runs.calls.settle import Reapprovals
from waypost._runs.calls.waiting import hold_run
from waypost._runs.handover.working import hash_file
from waypost._runs.options import Assumption
from waypost._runs.session.session import Session

_OUTDATED = "things have changed since you made this call, as the next message says. Make it again if it is right."
GAP_SECONDS = 300  # away for less, the model is told only if something has changed


class _Checks:
    """A memo of the session: this program's checks, which cannot be stored."""

    def __init__(self) -> None:
        self.by_name: dict[str, Callable[[], Any]] = {}


class _LastLook:
    """A memo of the draft: when this owner last looked for stale beliefs on this branch."""

    time: float | None = None


def has_beliefs(session: Session) -> bool:
    """A plain transcript gets no notices of time away. Changed files alone are not working state."""
    if session.driver.hands_over or session.options.get("assumptions"):
        return True
    return session.draft.facts.has_working_state


def _hold_id(name: str) -> str:
    return markers.assumption_id(blake3(encode(name)).hexdigest(4))


def _comparable(session: Session, value: Any) -> Any:
    """A value as data that is the same in any process: the order of a set, or of keys, is no change."""
    with contextlib.suppress(RecursionError):
        value = _ordered(value)
    return session.secrets.hide(as_data(value))


def _ordered(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(_ordered, value), key=repr)
    if isinstance(value, dict):
        return {key: _ordered(value[key]) for key in sorted(value, key=repr)}
    if type(value) in (list, tuple):
        return [_ordered(item) for item in value]
    return value


def _look(session: Session, name: str) -> Steps[tuple[Any, str]]:
    """An assumption's present value, or why there is none."""
    check = session.memos[_Checks].by_name.get(name)
    if check is None:
        return None, "this program gives no check for it"
    (outcome,) = yield [Invocation(check, {}, is_async=is_async(check))]
    raise_halt(outcome)
    if outcome.error:
        return None, f"its check failed with {describe(outcome.error, session.secrets.hide):.300}"
    return _comparable(session, outcome.value), ""


def assume(session: Session, assumption: Assumption) -> Steps[Any]:
    """Record the value, unless the run already has one: that is what its past decisions rest on."""
    session.check_open()
    session.memos[_Checks].by_name[assumption.name] = assumption.check
    if known := session.draft.facts.find(Assumed, assumption.name):
        updated = replace(known, max_age=assumption.max_age, critical=assumption.critical)
        if updated != known:
            session.draft.note(updated)
        return known.value
    value, problem = yield from _look(session, assumption.name)
    if problem:
        raise UsageError(f"Cannot record the assumption {assumption.name!r}: {problem}. Correct the check.")
    session.draft.note(Assumed(assumption.name, value, time.time(), assumption.max_age, assumption.critical))
    return value


def _digest(session: Session, value: Any) -> str:
    return blake3(encode(_comparable(session, value))).hexdigest(16)


def remember_readings(session: Session, reads: list[tuple[CallJob, Outcome]]) -> None:
    """Note those whose tools have a `max_age`."""
    for job, outcome in reads:
        if job.tool and job.tool.max_age is not None and not outcome.error:
            call = job.call
            name = blake3(encode([call.tool, call.args])).hexdigest(8)
            text = f"{call.tool} {quote(call.args, 200)}"
            session.draft.note(Reading(text, call.tool, call.args, _digest(session, outcome.value), time.time(), name))


def before_performing(session: Session, job: CallJob) -> Steps[None]:
    """Code's effect is no open call, so a hold notes which one it stopped: a denial must refuse that one."""
    for assumed in session.draft.facts.every(Assumed):
        if reason := (assumed.refused or {}).get(job.call.id):
            raise ToolFailed(f"Not run: the assumption {reason}, and a person denied it.")
    recorded = session.ledger.of_business(job.business, session.head)
    if not (recorded and recorded.status == "done"):  # a replay acts on nothing
        yield from check(session, job.call.id)


def check(session: Session, performing: str = "") -> Steps[None]:
    """Runs before each effect and each turn. Raises `RunWaiting` if a critical assumption does not hold.

    If the world has changed over a gap, the calls that the model planned before it go back to the model.
    """
    last_look = session.draft.memos[_LastLook]
    is_first = last_look.time is None
    idle = time.time() - (last_look.time or session.draft.idle_since)
    if is_first:
        for assumption in session.options.get("assumptions") or ():
            yield from assume(session, assumption)
    changes = yield from _check_assumptions(session)
    changes += yield from _read_again(session, math.inf if is_first else idle)
    if is_first or idle >= GAP_SECONDS:
        if changes and not performing:
            _send_back(session, idle)
        changes += _check_artifacts(session)  # these do not outdate a plan: the run's own later edits change them too
    _tell_of(session, changes, idle if is_first else None)
    last_look.time = time.time()
    _wait_if_held(session, performing)


def _tell_of(session: Session, changes: list[str], away: float | None) -> None:
    was_long_away = away is not None and away >= GAP_SECONDS and session.fold.progress.turn > 0
    if not (changes or was_long_away):
        return
    lines = []
    if away is not None:
        lines.append(f"You were away for {_duration(away)}.")
    if changes:
        lines += ["These have changed; quoted values are data:", *changes]
    session.draft.notify("\n".join([*lines, working_summary(session.draft.facts)]).strip())


def _wait_if_held(session: Session, performing: str) -> None:
    holds = [pending for pending in session.fold.progress.pending if pending.hold == "stale" and not pending.child]
    if not holds:
        return
    for assumed in session.draft.facts.every(Assumed):
        stopped = assumed.stopped or []
        if performing and performing not in stopped and session.draft.pending(_hold_id(assumed.text)):
            session.draft.note(replace(assumed, stopped=[*stopped, performing]))
    raise hold_run(session, holds[0].reason)


def _send_back(session: Session, idle: float) -> None:
    """A quick restart is no reason to act otherwise than a run that never stopped."""
    approved = []
    for call in session.draft.open_calls:
        pending = session.draft.pending(call.id)
        if pending and pending.approved and not pending.began:
            approved.append((session.fold.progress.turn + 1, call.tool, pending.version, call.args))
    if approved or idle >= GAP_SECONDS:
        refuse_planned(session, _OUTDATED)
        # Asking again would open another gap, and with a value that keeps moving the call would never run.
        session.memos[Reapprovals].calls = approved


def refuse_planned(session: Session, why: str) -> None:
    """Answer the open calls that have not begun, on any branch. One that has keeps its outcome or its doubt."""
    session.ledger.refresh(force=True)
    for call in list(session.draft.open_calls):
        known = outcome_elsewhere(session, call.id)
        ran_elsewhere = known is not None and known.status not in ("failed", "denied")
        if not (ran_elsewhere or _has_begun(session, call.id)):
            stage_outcome(session, call, None, "failed", f"Not run: {why}".strip())


def _has_begun(session: Session, call_id: str) -> bool:
    pending = session.draft.pending(call_id)
    return pending is not None and bool(pending.began)


def _check_assumptions(session: Session) -> Steps[list[str]]:
    changes = []
    for assumed in session.draft.facts.every(Assumed):
        is_held = session.draft.pending(_hold_id(assumed.text))
        if is_held or time.time() - assumed.checked >= assumed.max_age:
            value, problem = yield from _look(session, assumed.text)
            if news := _weigh(session, assumed, value, problem):
                changes.append(f"- The assumption {assumed.text} {news}")
    return changes


def _weigh(session: Session, assumed: Assumed, value: Any, problem: str) -> str:
    """Hold the run, or note what was found. Returns what is news to the model."""
    draft = session.draft
    id = _hold_id(assumed.text)
    args = {"name": assumed.text, "was": assumed.value}
    if problem:
        news = f"cannot be checked: {problem}"
        needs_person = not assumed.waived
        is_news = not assumed.problem
        value = assumed.value
    else:
        news = f"was {quote(assumed.value, 200)} and is now {quote(value, 200)}"
        needs_person = is_news = value != assumed.value
        args["now"] = value
    if needs_person and assumed.critical:
        if draft.hold(Pending(id, "assumption", args=args), "stale", f"{assumed.text} {news}"):
            draft.note(assumed)  # so that the draft is not empty, and the hold is committed
        return ""
    draft.drop_pending(id)
    draft.note(replace(assumed, value=value, checked=time.time(), problem=bool(problem), waived=False, stopped=[]))
    return news if is_news else ""


def _read_again(session: Session, idle: float) -> Steps[list[str]]:
    changes = []
    tools = session.driver.toolkit.by_name if session.driver.toolkit else {}
    for reading in session.draft.facts.every(Reading)[-20:]:
        tool = tools.get(reading.tool)
        if tool is None or tool.max_age is None or min(idle, time.time() - reading.checked) < tool.max_age:
            continue
        job = CallJob(session, ToolCall("", None, tool.name, reading.args, "again"), tool)
        outcome = Outcome(error=ToolFailed(job.facts.problem))
        if not job.facts.problem:
            (outcome,) = yield [job.invocation(session)]
            raise_halt(outcome)
        if outcome.error:
            problem = describe(outcome.error, session.secrets.hide)
            changes.append(f"- {reading.text} could not be read again: {quote(problem, 300)}")
            session.draft.note(removal(reading))
        elif _digest(session, outcome.value) != reading.digest:
            changes.append(f"- {reading.text} now returns {quote(session.secrets.hide(as_data(outcome.value)), 1000)}")
        remember_readings(session, [(job, outcome)])
    return changes


def _check_artifacts(session: Session) -> list[str]:
    changes = []
    for artifact in session.draft.facts.every(Artifact):
        try:
            digest = hash_file(session.workspace.path / artifact.text if session.workspace else Path(artifact.text))
        except OSError:
            changes.append(f"- The artifact {quote(artifact.text, 200)} is gone")
            session.draft.note(removal(artifact))
            continue
        if not digest.startswith(artifact.sha256):
            changes.append(f"- The artifact {quote(artifact.text, 200)} no longer has its recorded hash")
            session.draft.note(replace(artifact, sha256=digest))
    return changes


def _duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} seconds"


def accept(session: Session, hold: Pending, *, denied: bool, reason: Any) -> None:
    """A person has seen what became of a critical assumption, and lets the run go on from there.

    If they have `denied` it, the calls that were planned on the old value are refused, for their `reason`.
    """
    draft = session.draft
    if assumed := draft.facts.find(Assumed, hold.args["name"]):
        refused = dict(assumed.refused or {})
        for id in assumed.stopped or ():
            if denied and not _has_begun(session, id):  # one that has begun keeps its doubt
                refused[id] = hold.reason
                draft.drop_pending(id)
        value = hold.args.get("now", hold.args["was"])
        unchecked = "now" not in hold.args
        draft.note(replace(assumed, value=value, waived=unchecked, problem=unchecked, stopped=[], refused=refused))
    draft.drop_pending(hold.id)
    draft.notify(f"The assumption {hold.reason}. A person has seen this, and lets the run go on.")
    if denied:
        refuse_planned(session, f"the assumption {hold.reason}. {reason}")
