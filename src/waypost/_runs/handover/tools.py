"""The model's tools for its own context. They are reads: what they stage is committed with their result."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from waypost._base.errors import ToolFailed
from waypost._context.facts import find_evidence, gather
from waypost._context.recall import documents, search
from waypost._dialects.media import Media
from waypost._effects.access import make_ask_user
from waypost._effects.tools import Call, tool
from waypost._journal import notes
from waypost._runs.access import session_of
from waypost._runs.handover.working import WorkingNotes
from waypost._runs.session.content import stored_media

_PAGE_HITS = 5
_PAGE_LISTED = 20


class Milestone(TypedDict):
    text: str
    evidence: NotRequired[str]


@tool(effect="read")
def compile_state_handover(
    call: Call, completed: list[Milestone | str] | str, blocker: str | None, next_step: str, **_: Any
) -> str:
    """Archive this context and go on in a fresh one. Call it when asked to, or when the context is cluttered.

    Args:
        completed: Milestones reached in this context. Evidence is a changed file's path, or an exact quote
            from a tool result.
        blocker: Empty if nothing stands in the way.
    """
    if not next_step.strip():
        raise ToolFailed("next_step is empty. Say what is to be done next.")
    session = session_of(call)
    with session.lock:
        facts, utterances, _count = gather(session.records(whole=False), session.fold.setup.goal)
        for text, claim in _milestones(completed):
            evidence = find_evidence(claim, facts, utterances) if claim else ""
            is_known = facts.find(notes.Milestone, session.secrets.hide(text))
            if text and (evidence or not is_known):
                session.draft.note(notes.Milestone(text, evidence))
        working = WorkingNotes(session)
        working.set_blocker(blocker or "")
        working.set_next_step(next_step)
        session.draft.note(notes.Summarised())
    return "Recorded."


def _milestones(completed: list[Milestone | str] | str) -> list[tuple[str, str]]:
    """Each one's text, and the evidence that is claimed for it."""
    found = []
    for item in [completed] if isinstance(completed, str) else completed:
        if isinstance(item, str):
            found.append((item.strip(), ""))
        else:
            found.append((item["text"].strip(), item.get("evidence", "")))
    return found


@tool(effect="read")
def recall(call: Call, query: str = "", kind: str | None = None, page: int = 1) -> str | Media:
    """Search everything in this task's history, archived contexts too. The query '#N' gives message N in full,
    and 'output:...' a stored image or PDF.

    Args:
        kind: Only user, model, result, effect, decision, milestone or file; with no query, lists them.
    """
    session = session_of(call)
    size = _PAGE_HITS if query.strip() else _PAGE_LISTED
    with session.lock:
        if media := stored_media(session, query):
            return media
        found = documents(session.records(whole=True), session.batch)
        hits = search(found, query, kind=kind, limit=size, skip=size * max(page - 1, 0))
    return (
        "\n\n".join(f"[{hit.ref or '-'} {hit.kind}, turn {hit.turn}]\n{hit.text}" for hit in hits) or "Nothing found."
    )


@tool(effect="read")
def update_working_state(
    call: Call,
    plan: list[str] = [],  # noqa: B006 - never changed
    position: int = 0,
    decision: str = "",
    reason: str = "",
    artifact: str = "",
    open_question: str = "",
    closed_question: str = "",
    blocker: str | None = None,
    next_step: str = "",
) -> str:
    """Record what must outlast this context. Give only what has changed.

    Args:
        position: The plan's step now under way, from 1.
        artifact: The path of a file that you have produced.
    """
    working = WorkingNotes(session_of(call))
    if artifact:
        if not (call.workspace and Path(os.path.realpath(call.workspace / artifact)).is_relative_to(call.workspace)):
            raise ToolFailed(f"{artifact} is outside the workspace. Use a path inside it.")
        working.add_artifact(artifact)
    if plan:
        working.set_plan(plan)
    if position:
        working.set_position(position)
    if decision:
        working.decide(decision, reason=reason)
    if open_question:
        working.add_question(open_question)
    if closed_question:
        working.close_question(closed_question)
    if blocker is not None:
        working.set_blocker(blocker)
    if next_step:
        working.set_next_step(next_step)
    return "Recorded."


@tool(effect="read")
def ask_user(question: str) -> str:
    """Ask the user something that only they can settle. The task waits for the answer, perhaps for days."""
    return "The user has written in the meantime; the message follows. Ask again if it is not the answer."


make_ask_user(ask_user)
HANDOVER_TOOLS = (compile_state_handover, recall)
CONTEXT_TOOLS = (*HANDOVER_TOOLS, update_working_state, ask_user)
