"""Calls that stopped with no outcome, and what becomes of the files that they had changed."""

from __future__ import annotations

from msgspec.structs import replace

from waypost._base.errors import warn
from waypost._base.text import name_some
from waypost._journal.kinds import Stage
from waypost._journal.records import Pending
from waypost._runs.folder.rehome import sparing_git
from waypost._runs.folder.restore import put_back, without_spared
from waypost._runs.session.session import Session
from waypost._workspace import trees

_NEVER_PUT_BACK = ("external", "delegate")  # a child carries on from its own checkpoints


def interrupt_now(
    session: Session, call: Pending, *, why: str = "it was interrupted", disturbed: str = "", unsure: bool = False
) -> None:
    """As `interrupt`, for a call of this process, with the folder as it is."""
    found = session.guests.admit_during(session.workspace.snapshot) if session.workspace else None
    interrupt(session, [call], found, why=why, disturbed=disturbed, unsure=unsure)


def interrupt(
    session: Session,
    calls: list[Pending],
    found: bytes | None,
    *,
    why: str = "it was interrupted",
    disturbed: str = "",
    unsure: bool = False,
) -> None:
    """Record that calls stopped with no outcome, and undo their files where their class allows.

    Args:
        found: The folder's tree now.
        disturbed: Why the changes may not all be those calls' own. Nothing is then put back.
        unsure: They are not to be run again without a person.
    """
    if not calls:
        return
    if not disturbed and any(call.entangled for call in calls):
        disturbed = "a call that has finished changed some of the same files"
    before = next((call.before for call in calls if call.effect not in _NEVER_PUT_BACK), None)
    if before and found and not disturbed:
        before = sparing_git(session, found, before)
    to_undo = trees.changed_names(session.batch, before, found) if before else []
    for call in calls:
        stage: Stage = "unsure" if unsure else "interrupted"
        if call.effect not in _NEVER_PUT_BACK and to_undo and disturbed:
            stage = "unsure"
            reason = f"{why} and {disturbed} (not put back: {name_some(to_undo)})"
        else:
            reason = _with_changed_files(session, call, found, why)
        session.draft.set_pending(replace(call, stage=stage, reason=reason))
        session.draft.drop_copies_of_holds(call.id)  # its child may have gone on to others
    tools = ", ".join(call.tool for call in calls)
    if found and before and to_undo and not disturbed:
        put_back(session, found, before, f"{tools}: {why}; put back {name_some(to_undo)}")
        _warn_of_undone(session, tools, to_undo)
    else:
        _keep_files(session, found, tools, why)


def _with_changed_files(session: Session, call: Pending, found: bytes | None, why: str) -> str:
    """An external call's files stay, and help a person to tell whether it happened."""
    if call.effect != "external" or not found:
        return why
    changed = trees.changed_names(session.batch, call.before, found) if call.before else []
    return f"{why} (files changed: {name_some(changed, 40) or 'none'})"


def _warn_of_undone(session: Session, tools: str, paths: list[str]) -> None:
    if undone := without_spared(session, paths):
        warn(
            f"{tools} did not finish, so these paths were put back: {name_some(undone)}. "
            f"The files as found are checkpoint {session.run.id}@{session.seq - 1}."
        )


def _keep_files(session: Session, found: bytes | None, tools: str, why: str) -> None:
    if changed := trees.changed_names(session.batch, session.fold.progress.tree, found):
        session.draft.notify(
            f"These files changed during or after the unfinished call to {tools}: {name_some(changed, 40)}."
        )
    session.draft.set_tree(found)
    session.commit("found", files=False, reason=f"{tools}: {why}")
