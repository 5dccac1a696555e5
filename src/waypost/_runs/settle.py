"""Taking one call to its outcome.

These generators commit, but never call a user's function: they yield an `Invocation` and are sent its
`Outcome`. So the sync and the async driver share them.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import RunWaiting, ToolFailed, UsageError, WaypostError, describe
from waypost._base.values import LEAVES
from waypost._dialects import ToolCall
from waypost._dialects.media import Media, Part, why_unsendable
from waypost._effects import decide as verbs
from waypost._effects.decide import CallFacts, decide, inherit
from waypost._effects.invoke import Invocation, Outcome
from waypost._effects.ledger import Known
from waypost._effects.results import LEAST_SHOWN, as_data, show
from waypost._effects.tools import OUTSIDE, AnyTool, BadArguments, Call, is_async
from waypost._journal.records import FRAMEWORK, RUNNING, Effect, Note, Pending
from waypost._runs import content, files
from waypost._runs.handover import result_limit
from waypost._runs.messages import mark_for
from waypost._runs.session import Session
from waypost._runs.views import open_calls
from waypost._runs.watching import tell
from waypost._storage.catalog import KinMoved

T = TypeVar("T")
Steps = Generator[list[Invocation], list[Outcome], T]
Settled = tuple[str, Any]  # done, failed or unknown; and the result

ATTEMPTS = 3
_FIRST_BACKOFF_SECONDS = 0.25


class Job:
    """A call on its way. `call.dialect` is empty if code made the call, and no model waits for the result."""

    __slots__ = ("arguments", "business", "call", "facts", "key", "tool")

    def __init__(self, session: Session, call: ToolCall, tool: AnyTool | None, problem: str = "") -> None:
        self.call, self.tool, self.business = call, tool, ""
        self.arguments: dict[str, Any] = {}
        pending = session.pending(call.id)
        self.key = (pending and pending.key) or os.urandom(16).hex()
        if tool and not problem:
            try:
                self.arguments = tool._signature.bind(call.args) if call.dialect else call.args
            except BadArguments as error:
                problem = str(error)
        self.facts = CallFacts(tool, problem)

    def context(self, session: Session) -> Call:
        folder = session.workspace.path if session.workspace else None
        call = Call(self.key, folder, session.options.get("deps"), self.call.id)
        call._session = session
        return call

    def _fresh_arguments(self) -> dict[str, Any]:
        """A function may change its arguments. That must reach neither its next attempt nor the model's reply."""
        if LEAVES.issuperset(map(type, self.arguments.values())):
            return self.arguments
        assert self.tool
        args: dict[str, Any] = _unshared(self.call.args)
        return self.tool._signature.bind(args) if self.call.dialect else args

    def invocation(self, session: Session) -> Invocation:
        tool, arguments, call = self.tool, self._fresh_arguments(), None
        assert tool
        signature = tool._signature
        tell("call", session, self.call)
        if signature.call_names:
            call = self.context(session)
            arguments = arguments | dict.fromkeys(signature.call_names, call)
        return Invocation(tool.function, arguments, call, tool.timeout, signature.is_async, tool.effect != "read")

    def ask(self, session: Session, hook: Callable[..., Any]) -> Steps[Outcome]:
        assert self.tool
        call = self.context(session)
        arguments = self.tool._signature.for_hook(hook, self._fresh_arguments(), call)
        return (yield [Invocation(hook, arguments, call, self.tool.timeout, is_async(hook))])[0]


def _unshared(value: Any) -> Any:
    """Copy the lists and dicts. Code may also pass objects, such as a client, that cannot be copied."""
    if type(value) is dict:
        return {key: _unshared(item) for key, item in value.items()}
    return list(map(_unshared, value)) if type(value) is list else value


def settle(session: Session, job: Job) -> Steps[Settled]:
    """Raises `RunWaiting` if the call needs a person."""
    id = job.call.id
    if id in session.running:
        raise UsageError(f"This call to {job.call.tool} is already running. Advance a run from one place at a time.")
    session.running.add(id)
    try:
        if job.tool and (job.tool.key or job.tool.approve) and not job.facts.problem:
            yield from _ask_hooks(session, job, job.tool)
        failures = 0
        while True:
            _gather(session, job)
            verb, reason = decide(job.facts)
            if verb == verbs.RUN:
                if not _begin(session, job):
                    continue
                (outcome,) = yield [job.invocation(session)]
                if settled := _end(session, job, outcome, last=(failures := failures + 1) >= ATTEMPTS):
                    return settled
                job.facts.not_found = False
                yield [Invocation(partial(time.sleep, _FIRST_BACKOFF_SECONDS * 2 ** (failures - 1)), {})]
                session.pause_if_stopping()
            elif verb == verbs.RECONCILE:
                if settled := (yield from _reconcile(session, job)):
                    return settled
            else:
                return _close_without_running(session, job, verb, reason)
    finally:
        session.running.discard(id)


def _ask_hooks(session: Session, job: Job, tool: AnyTool) -> Steps[None]:
    if tool.key:
        outcome = yield from job.ask(session, tool.key)
        if outcome.error:
            why = describe(outcome.error, session.secrets.hide)
            job.facts.problem = f"The tool's key function failed, so nothing was run: {why}"
        elif outcome.value is not None:
            job.business = mark_for("business", [tool.name, as_data(outcome.value)])
    pending = session.pending(job.call.id)
    if (same := (session.fold.progress.turn, tool.name, job.call.args)) in session.approved_again:
        session.approved_again.remove(same)
    elif callable(tool.approve) and not (pending and (pending.approved or pending.hold == verbs.NEEDS_APPROVAL)):
        outcome = yield from job.ask(session, tool.approve)
        job.facts.wants_approval = bool(outcome.error or outcome.value)  # when in doubt, ask
    else:
        job.facts.wants_approval = bool(tool.approve)


def _gather(session: Session, job: Job) -> None:
    """Bring the facts that the journal and the ledger hold up to date."""
    facts, tool, id, ledger = job.facts, job.tool, job.call.id, session.ledger
    pending = session.pending(id)
    if pending and pending.stage == RUNNING:  # this process left it, by an exception that was then caught
        files.interrupt(session, [pending], session.workspace.snapshot() if session.workspace else None)
        pending = session.pending(id)
    outside = (pending.effect if pending else tool.effect if tool else "external") in OUTSIDE
    recorded: Known | None = None
    if outside:
        ledger.refresh(force=pending is not None)
        if ledger.elsewhere:
            recorded = ledger.of_call(id)
            if tool and not tool._unheld and job.call.dialect and session.fold.setup.hold_repeats:
                facts.unaccounted = len(ledger.unaccounted(tool.name, session.fold.accounted))
    if job.business and not (recorded and recorded.status == "done"):
        anywhere = outside and session.fold.setup.hold_repeats
        recorded = ledger.of_business(job.business, None if anywhere else session.head) or recorded
    if recorded and tool:
        pending = inherit(pending or _new_pending(session, job), recorded, elsewhere=recorded.key in ledger.elsewhere)
        job.key = pending.key or job.key
    facts.pending, facts.recorded = pending, recorded


def _own_args(session: Session, call: ToolCall) -> Any:
    """None if the last reply has them. A framework may change them, or add another agent's reply after it."""
    in_reply = call.dialect and FRAMEWORK not in session.fold.setup.options
    return None if in_reply else session.secrets.hide(as_data(call.args))


def _new_pending(session: Session, job: Job) -> Pending:
    call = job.call
    args = _own_args(session, call)
    return Pending(
        call.id, call.tool, effect=job.tool.effect if job.tool else "external", args=args, business=job.business
    )


def _begin(session: Session, job: Job) -> bool:
    """Commit the intent. False if another branch got in first, so that the call must be judged again."""
    tool, call, earlier = job.tool, job.call, job.facts.pending
    assert tool
    if tool.effect == "read":
        return True
    if faults.trial and tool.effect in OUTSIDE:
        faults.reach("outside")  # where a crash test stops to ask
    before, kin = session.pending(call.id), None
    args = _own_args(session, call)
    recovers = tool.effect != "external" or tool.reconcile is not None or tool.on_doubt == "tell"
    tree = session.snapshot()
    pending = Pending(call.id, tool.name, RUNNING, job.key, tool.effect, time.time(), recovers, tree)
    pending.args, pending.business = args, job.business
    if earlier:
        pending.approved, pending.cleared = earlier.approved, earlier.cleared
    session.set_pending(call.id, pending)
    lines, marks = len(session.staged.effects), len(session.marks)
    if tool.effect in OUTSIDE:
        if earlier and earlier.began:
            line = Effect(job.key, "again", call.id, tool.name)
        else:
            line = Effect(job.key, "begun", call.id, tool.name, -1, call.args if call.dialect else args)
            line.unheld = tool._unheld
        session.staged.effects.append(line)
        if job.business:
            session.marks.append(job.business)
        kin = session.ledger.kin if session.fold.setup.hold_repeats and not tool._unheld else None
    try:
        session.commit("intent", files=False, kin=kin)
    except BaseException as error:
        session.set_pending(call.id, before)
        del session.staged.effects[lines:], session.marks[marks:]
        if not isinstance(error, KinMoved):
            raise
        session.ledger.refresh(force=True)
        return False
    return True


def _end(session: Session, job: Job, outcome: Outcome, *, last: bool) -> Settled | None:
    """Record what came of running the tool. None if that is unknown, and recovery has to take over."""
    tool, error = job.tool, outcome.error
    assert tool
    if faults.armed:
        faults.reach("tool.returned")
    pending = session.pending(job.call.id)
    if error is None:
        return conclude(session, job.call, pending, "done", outcome.value)
    if isinstance(error, RunWaiting):  # from an effect that the tool itself performed
        if pending and pending.stage == RUNNING:
            files.interrupt(session, [pending], session.workspace.snapshot() if session.workspace else None)
        raise error
    if isinstance(error, ToolFailed) or tool.effect not in OUTSIDE:
        note = " It may still be running." if outcome.still_running else ""
        return conclude(session, job.call, pending, "failed", describe(error, session.secrets.hide) + note)
    assert pending
    busy = "it is still running" if outcome.still_running else "another call is running" * (len(session.running) > 1)
    if not busy:
        session.drop_state_changes()
    files.interrupt(
        session,
        [pending],
        session.workspace.snapshot() if session.workspace else None,
        why=f"it failed with {describe(error, session.secrets.hide):.500}" + f" on attempt {ATTEMPTS}" * last,
        disturbed=busy,
        # `reconcile` cannot see an action that is yet to land, but a second one with the same key is safe.
        unsure=last or (outcome.still_running and tool.effect == "external"),
    )
    return None


def _reconcile(session: Session, job: Job) -> Steps[Settled | None]:
    assert job.tool and job.tool.reconcile
    outcome = yield from job.ask(session, job.tool.reconcile)
    faults.reach("reconcile.returned")
    if outcome.error:
        job.facts.reconcile_error = f"{describe(outcome.error, session.secrets.hide):.500}"
    elif outcome.value is False and not job.tool._signature.returns_bool:  # more likely "no" than the result
        job.facts.reconcile_error = "it returned False, where None means that the call did not happen"
    elif outcome.value is None:
        job.facts.not_found = True
    else:
        return conclude(session, job.call, job.facts.pending, "done", outcome.value, reason="found by reconcile")
    return None


def _close_without_running(session: Session, job: Job, verb: str, reason: str) -> Settled:
    call, pending, recorded = job.call, job.facts.pending, job.facts.recorded
    if verb == verbs.REFUSE:
        return conclude(session, call, None, "failed", reason)
    if verb == verbs.TELL:
        text = f"This call did not finish: {reason}. It was not run again, and may have taken effect in part or whole."
        return conclude(session, call, pending, "unknown", text)
    if verb == verbs.ADOPT:
        assert recorded
        if recorded.key in session.ledger.elsewhere:
            session.account_for(recorded.key)
            if recorded.wrote:
                session.notify(
                    f"{call.tool} ran on another branch. Its result stands, but its file changes are not here."
                )
        result = recorded.result if recorded.status == "done" else str(recorded.result).removeprefix("Error: ")
        return conclude(session, call, None, recorded.status, result, reason="took the recorded outcome")
    held = replace(pending or _new_pending(session, job), hold=verb, reason=session.secrets.hide(reason))
    if held != session.pending(call.id) or session.has_staged():
        session.set_pending(call.id, held)
        session.commit("hold", reason=f"{call.tool}: {reason}")
    raise waiting(session)


def waiting(session: Session) -> RunWaiting:
    return RunWaiting(
        session.run.id, [call for call in open_calls(session.fold, live=True) if call.status != "pending"]
    )


def _shown(session: Session, value: Any) -> str:
    short = value is None or (type(value) is str and len(value) <= LEAST_SHOWN)  # spares looking up the window
    return show(value, session.secrets, session.keep, session.shown_characters if short else result_limit(session))


def _shown_parts(session: Session, parts: list[Part]) -> list[Part]:
    shown: list[Part] = []
    for part in parts:
        part = content.without_secrets(session, part)
        if isinstance(part, Media) and (problem := why_unsendable(part)):
            shown.append(f"[{part.media_type} that {problem}, stored as output:{session.keep(part.data).hex()}]")
        elif not isinstance(part, str):
            shown.append(part)
        elif part.strip():
            shown.append(_shown(session, part))
    return shown


def stage_outcome(session: Session, call: ToolCall, pending: Pending | None, status: str, value: Any) -> Any:
    """Stage a call's result and, if `pending` has begun an outside effect, its ledger line."""
    line = None
    parts = content.result_parts(value, call.dialect) if call.dialect and status == "done" else None
    if parts:
        parts = _shown_parts(session, parts)
        value = content.as_text(parts)
    if pending and ((pending.began and pending.effect in OUTSIDE) or pending.business):
        line = Effect(pending.key, status, call.id, call.tool)
        line.wrote = pending.before is not None and pending.before != session.fold.progress.tree
    if not call.dialect or (pending and pending.business):
        value = session.secrets.hide(as_data(value))
        if line:
            line.result = value
    elif line:
        line.message = len(session.staged.messages)
    if call.dialect:
        session.stage_result(call, parts or _shown(session, value), failed=status != "done")
    if line and pending:
        session.staged.effects.append(line)
        if pending.business:
            session.marks.append(pending.business)
        if pending.key in session.ledger.elsewhere:
            session.account_for(pending.key)
    if FRAMEWORK in session.fold.setup.options:  # it may ask for this call again, whoever settled it
        outcome = {"call": call.id, "status": status, "result": session.secrets.hide(as_data(value))}
        session.stage_note(Note("outcome", detail=outcome))
    session.set_pending(call.id, None)
    tell("outcome", session, (call, status, value))
    return value


def conclude(
    session: Session, call: ToolCall, pending: Pending | None, status: str, value: Any, *, reason: str = ""
) -> Settled:
    """Commit an outcome. A bad state or an unreadable folder is an error, but must not cost the outcome."""
    if pending is None and not call.dialect and not session.pending(call.id) and not session.staged.accounted:
        return status, value  # code has been given a recorded result: there is nothing new
    failure = None
    try:
        session.snapshot()
    except WaypostError as error:
        failure = error
    value = stage_outcome(session, call, pending, status, value)
    try:
        session.commit("outcome", files=False, reason=reason)
    except UsageError:
        session.commit("outcome", files=False, state=False, reason=reason)
        raise
    if failure:
        raise failure
    return status, value
