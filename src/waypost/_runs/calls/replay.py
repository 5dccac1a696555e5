"""Code that is run again from its top: the names that it has recorded, and the state that it changes on the way."""

from __future__ import annotations

from waypost._base.errors import RunWaiting, UsageError
from waypost._journal.kinds import NameUse
from waypost._journal.records import Named
from waypost._runs.session.marks import latest_marked, mark_for
from waypost._runs.session.session import Session


class Opening:
    """A memo of the session."""

    turn = 0  # at which this owner came in


class Replay:
    """A memo of the draft: how far the program has come in this opening."""

    def __init__(self) -> None:
        self.names: dict[str, dict[str, NameUse]] = {}  # by the id of the call whose tool used them, or by ""
        self.is_over = False  # it has begun something that no earlier opening came to
        self.asleep: RunWaiting | None = None


def claim_name(session: Session, name: str, use: NameUse, of_call: str = "") -> None:
    """Only `perform` may be asked twice by one name, since it then gives the same result."""
    if not isinstance(name, str) or not 0 < len(name) <= 1000:
        raise UsageError(
            f"{name!r:.60} cannot name a {use}. Give up to 1,000 characters that stay the same on a restart."
        )
    names = session.draft.memos[Replay].names.setdefault(of_call, {})
    earlier = names.get(name)
    if earlier and not earlier == use == "perform":
        raise UsageError(
            f"Run {session.run.id} has just used the name {name!r:.60} for {earlier}(). "
            f"Give this {use}() a name of its own; in a loop, add the number of the round."
        )
    names[name] = use


def free_name(session: Session, name: str) -> None:
    """For a step that has raised, and may be tried again."""
    session.draft.memos[Replay].names[""].pop(name, None)


def forget_names_inside(session: Session, call_id: str) -> None:
    """The call's tool starts from its top, and will name its waits again."""
    session.draft.memos[Replay].names.pop(call_id, None)


def find_named(session: Session, mark: str) -> Named | None:
    """What this branch has recorded under the mark."""
    if mark in session.draft.marks:  # its commit is yet to come
        records = [session.draft.as_record()]
    elif point := latest_marked(session, mark):
        records = [session.journal.record(point)]
    else:
        return None
    return next((named for record in records for named in record.named if named.mark == mark), None)


def replay_state(session: Session, own_call: str = "") -> None:
    """The program has come to a recorded name, so its last checkpoint has the changes to `state` that led there."""
    progress = session.fold.progress
    is_catching_up = not session.draft.memos[Replay].is_over and progress.turn == session.memos[Opening].turn
    if progress.steps and is_catching_up and session.running <= {own_call}:
        session.draft.drop_state_changes()


def failure_mark(call_id: str) -> str:
    return mark_for("failed", call_id)


def begin_anew(session: Session, id: str, what: str, *, even_if_finished: bool = False) -> None:
    """An effect, step or wait begins. If it follows another effect's failure, the run has now acted on that."""
    progress = session.fold.progress
    if progress.finished and not even_if_finished:
        raise UsageError(f"{what} is new, and run {session.run.id} has finished. Rewind it, or start another.")
    if progress.steps:
        end_replay(session)
    if progress.failure:
        if progress.failure.mark != failure_mark(id):
            session.draft.add_named(progress.failure)
        session.draft.set_failure(None)


def end_replay(session: Session) -> None:
    replay = session.draft.memos[Replay]
    replay.is_over = True


def fall_asleep(session: Session, waiting: RunWaiting) -> None:
    """Code that catches `waiting` must not get past its wait."""
    replay = session.draft.memos[Replay]
    replay.asleep = waiting
    session.listener.next_look = 0.0  # so that `advance` comes to `raise_if_asleep`


def start_again(session: Session) -> None:
    """This owner is about to run the program from its top, as a new owner would."""
    replay = session.draft.memos[Replay]
    replay.names = {}
    replay.is_over = False
    replay.asleep = None
    session.memos[Opening].turn = session.fold.progress.turn


def raise_if_asleep(session: Session) -> None:
    if asleep := session.draft.memos[Replay].asleep:
        raise RunWaiting(asleep.run, asleep.holds, _directions=session.directions())
