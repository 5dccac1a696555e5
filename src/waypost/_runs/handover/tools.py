"""The model's tools for its own context. They are reads: what they stage is committed with their result."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from waypost._base.errors import ToolFailed
from waypost._base.media import Media, Part
from waypost._context.attachments import attachments_in, find_message
from waypost._context.entries import our_tool_name
from waypost._context.gathering import find_evidence, gather
from waypost._context.long_recall import Searchable
from waypost._dialects.intake import parts_of
from waypost._effects.access import make_ask_user, make_bookkeeping
from waypost._effects.tools import AnyTool, Call, Tool, tool
from waypost._journal import notes
from waypost._journal.media import with_media
from waypost._journal.records import Setup
from waypost._runs.access import session_of
from waypost._runs.handover.working import WorkingNotes, write_dated
from waypost._runs.session.content import stored_media
from waypost._runs.session.session import Session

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
        write_dated(session, notes.Blocker(blocker or ""))
        write_dated(session, notes.NextStep(next_step))
        session.draft.note(notes.Summarised())
    return "Recorded."


def _confirm_position(session: Session, step: int) -> None:
    """A model that names the same step again says that it is still current."""
    working = WorkingNotes(session)
    if step == working.position:
        write_dated(session, notes.PlanPosition(step=step))
    else:
        working.set_position(step)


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
def recall(call: Call, query: str = "", kind: str | None = None, page: int = 1) -> str | Media | list[Part]:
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
        history = Searchable(session.storage, session.head, [session.draft.as_record()], session.batch)
        hits = history.search(query, kind=kind, limit=size, skip=size * max(page - 1, 0))
        attachments = _attachments(session, query) if any(hit.kind == "user" for hit in hits) else []
    text = "\n\n".join(f"[{hit.ref or '-'} {hit.kind}, turn {hit.turn}]\n{hit.text}" for hit in hits)
    return [text, *attachments] if attachments else text or "Nothing found."


def _attachments(session: Session, query: str) -> list[Part]:
    """The images and documents of the message that the query names by its number."""
    number = re.fullmatch(r"#(\d{1,12})", query.strip())
    found = find_message(session.records(whole=True), int(number[1])) if number else None
    if found is None:
        return []
    record, at = found
    parts: list[Part] = []
    for block in attachments_in(with_media(record, session.batch.read).messages[at]):
        parts += parts_of(block, session.fold.setup.dialect) or [f"This model cannot be given {block!r:.2000}"]
    return parts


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
        _confirm_position(session_of(call), position)
    if decision:
        working.decide(decision, reason=reason)
    if open_question:
        working.add_question(open_question)
    if closed_question:
        working.close_question(closed_question)
    if blocker is not None:
        write_dated(session_of(call), notes.Blocker(blocker))
    if next_step:
        write_dated(session_of(call), notes.NextStep(next_step))
    return "Recorded."


@tool(effect="read")
def ask_user(question: str) -> str:
    """Ask the user something that only they can settle. The task waits for the answer, perhaps for days."""
    return "The user has written in the meantime; the message follows. Ask again if it is not the answer."


def handover_tools(setup: Setup) -> list[AnyTool]:
    """The two that every handover needs, each under a name that no tool of the user's has."""
    return [_named(ours, our_tool_name(setup, ours.name)) for ours in HANDOVER_TOOLS]


@cache
def _named(ours: AnyTool, name: str) -> AnyTool:
    if name == ours.name:
        return ours
    renamed = Tool(ours.function, effect="read", name=name)
    make_bookkeeping(renamed)
    return renamed


make_ask_user(ask_user)
make_bookkeeping(compile_state_handover)
make_bookkeeping(recall)
make_bookkeeping(update_working_state)
HANDOVER_TOOLS = (compile_state_handover, recall)
CONTEXT_TOOLS = (*HANDOVER_TOOLS, update_working_state, ask_user)
