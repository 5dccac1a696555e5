"""What happens to a call next. One pure function, shared by the sync loop, the async loop and recovery."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from waypost._effects.ledger import Known
from waypost._effects.tools import AnyTool
from waypost._journal import markers
from waypost._journal.kinds import Hold, Stage
from waypost._journal.records import Pending

Verb = Literal[
    "run",  # commit an intent, then call the tool
    "adopt",  # take the outcome that the ledger has
    "reconcile",  # ask the tool's `reconcile`
    "refuse",  # give the model an error; nothing has run
    "tell",  # tell the model that the outcome is unknown
    Hold,  # wait for a person
]
_NEEDS_APPROVAL = "it needs approval"
_TOOL_MISSING = "the tools given lack it: resume with them, or deny it"


class CallFacts(Struct):
    tool: AnyTool | None
    problem: str = ""  # why it cannot be called: no such tool, bad arguments, a reply cut short
    missing: bool = False  # the tools that the run was advanced with lack it
    pending: Pending | None = None
    recorded: Known | None = None  # what the ledger has for this call, or for its business key
    unaccounted: int = 0  # this tool's effects on other branches
    wants_approval: bool = False
    not_found: bool = False  # `reconcile` has just said that it did not happen
    reconcile_error: str = ""
    may_be_running: bool = False  # in an earlier owner, which lost the run and may still be alive


def inherit(pending: Pending, recorded: Known, *, elsewhere: bool) -> Pending:
    """Make an effect that has no known outcome this call's own, with its key and its doubt."""
    if recorded.status not in ("begun", "unknown") or pending.cleared:
        return pending
    may_be_running_there = elsewhere and pending.stage == "interrupted" and pending.effect == "external"
    if pending.stage != "new" and not may_be_running_there:
        return pending
    stage: Stage = "unsure" if pending.effect == "external" else "interrupted"
    reason = "another branch began it" if elsewhere else "an earlier call began the same action"
    began = pending.began or markers.BEGAN_ELSEWHERE
    pending = replace(pending, recovers=pending.recovers or pending.effect != "external")
    return replace(pending, stage=stage, key=recorded.key, began=began, reason=reason, version=recorded.version)


def decide(facts: CallFacts) -> tuple[Verb, str]:
    """The next step, and the reason for it."""
    pending = facts.pending
    if facts.recorded and _is_its_outcome(facts.recorded, pending):
        return "adopt", ""
    if pending and pending.stage != "new":
        return _recover(facts, pending)
    if pending and (hold := _standing_hold(facts, pending)):
        return hold
    if facts.tool is None or facts.problem:
        return "refuse", facts.problem
    if facts.unaccounted and not (pending and pending.cleared):
        count = facts.unaccounted
        return "repeat", f"another branch has {count} call(s) of this tool that this one has not accounted for"
    return _run_if_approved(facts)


def _standing_hold(facts: CallFacts, pending: Pending) -> tuple[Hold, str] | None:
    """A hold is a fact in the journal, which no definition of the tool can lift."""
    if facts.missing and (pending.approved or pending.hold == "needs_approval"):
        return "needs_approval", _TOOL_MISSING
    if facts.tool is None and not facts.missing:  # a framework has gone past the call
        return None
    if pending.hold == "needs_approval" and not pending.approved:
        return "needs_approval", _NEEDS_APPROVAL if pending.reason == _TOOL_MISSING else pending.reason
    if facts.tool and pending.approved and not pending.began and facts.tool.version != pending.version:
        versions = f"version {pending.version!r} of its tool, not {facts.tool.version!r}"
        return "needs_approval", f"it needs approval again, since it was approved for {versions}"
    if pending.hold == "question":
        return "question", pending.reason
    if pending.hold == "repeat" and facts.problem:
        return "repeat", pending.reason
    return None


def _is_its_outcome(recorded: Known, pending: Pending | None) -> bool:
    if recorded.status == "done":
        return True
    if pending is None or pending.id != recorded.call:
        return False
    if recorded.status == "denied":
        return True
    # Another branch's failure is not that of a retry made here.
    is_same_attempt = pending.stage != "new" and not pending.cleared and recorded.key == pending.key
    return is_same_attempt and recorded.status != "begun"


def _run_if_approved(facts: CallFacts) -> tuple[Verb, str]:
    if facts.wants_approval and not (facts.pending and facts.pending.approved):
        return "needs_approval", _NEEDS_APPROVAL
    return "run", ""


def _recover(facts: CallFacts, pending: Pending) -> tuple[Verb, str]:
    """The call began and has no outcome. The class recorded with its intent governs, not today's tool."""
    tool = facts.tool
    why = markers.cause_of_doubt(pending.reason) or "it was interrupted"
    doubt = why + markers.IN_DOUBT
    if tool is None and not facts.missing:  # a framework has gone past the call
        return "in_doubt", f"{doubt}, and the conversation cannot go on until that is settled"
    if tool is None or facts.problem:
        return "in_doubt", f"{doubt}, and the tools given cannot recover it ({facts.problem})"
    if tool.version != pending.version:
        return "in_doubt", f"{doubt}, and it began under version {pending.version!r} of its tool, not {tool.version!r}"
    if pending.effect == "external" and tool.reconcile:
        if facts.reconcile_error:
            return "in_doubt", f"{doubt}, and reconcile failed ({facts.reconcile_error})"
        if not facts.not_found:
            return "reconcile", ""
        if facts.may_be_running:
            return "in_doubt", f"{doubt}: reconcile finds nothing yet, but its last owner may still be running it"
    elif pending.effect == "external":
        is_for_a_person = pending.hold or (pending.stage == "interrupted" and not pending.recovers)
        return ("tell", why) if tool.on_doubt == "tell" and not is_for_a_person else ("in_doubt", doubt)
    if pending.stage != "interrupted" or not pending.recovers:
        return "in_doubt", doubt
    return _run_if_approved(facts)  # an imported run, or another branch, may have begun it: that is no approval here
