"""The one checkpoint that ends a context and opens the next with STATE.md."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.codec import encode
from waypost._base.errors import StoreDamaged, UsageError, WaypostError
from waypost._base.machine import private_opener
from waypost._base.text import sendable
from waypost._context import state_file
from waypost._context.dating import DATED
from waypost._context.entries import Utterance, is_system
from waypost._context.facts import CAP_BYTES, Facts
from waypost._context.gathering import gather, regain_words
from waypost._context.sizes import estimate
from waypost._dialects import Json, text_of, user_message
from waypost._journal import markers
from waypost._journal.extensions import WINDOW
from waypost._journal.fold import Fold
from waypost._journal.notes import LastReply, RecentCall, UserWords, removal
from waypost._journal.records import MODEL, USER, WAYPOST, Note, Record
from waypost._runs.handover.repeats import carry_unread_warnings, marks_for_handover
from waypost._runs.handover.window import page_window, window, words_allowance
from waypost._runs.session.session import Session
from waypost._runs.session.standing import state_head

_MOST_STALLS = 3
_REMEMBERED_CONTEXTS = 4
_Gathered = tuple[list[Record], Facts, list[Utterance], int]


def hand_over(session: Session, reason: str, *, is_wanted: bool = False, refusal: str = "") -> None:
    """Archive the context, and open a fresh one with the goal, STATE.md and what the model has yet to answer.

    Args:
        is_wanted: A person brought it about. Any other handover that follows no progress is a step towards giving up.
        refusal: The provider's words, if it has refused something in the old context.
    """
    stalls = _stage_handover(session, _read_old_context(session), is_wanted, refusal)
    try:
        session.commit("handover", files=False, state=False, reason=reason)
    except BaseException:
        session.reload()
        raise
    if stalls >= _MOST_STALLS:
        raise WaypostError(
            f"Run {session.run.id} has handed over {stalls} times in a row with no progress ({reason}). "
            "Resume it with a larger context window, or with a message that puts it back on track."
        )


def _read_old_context(session: Session) -> _Gathered:
    """Commit it whole, since it is archived by being in the journal, and gather its facts."""

    def read() -> _Gathered:
        records = list(session.journal.history(session.head, whole=False))
        return records, *gather(records, session.fold.setup.goal)

    if not session.draft.is_empty() or session.workspace or not session.seq:
        session.commit("step")
    gathered = session.guests.admit_during(read)
    if not session.draft.has_news():
        return gathered
    if session.draft.open_calls:
        raise UsageError(f"A reply with calls was appended as run {session.run.id} began a handover. Advance it first.")
    with session.guests.kept_out():  # or one that keeps coming would put the handover off for ever
        session.commit("step", files=False)
        return read()


def _stage_handover(session: Session, gathered: _Gathered, is_wanted: bool, refusal: str) -> int:
    """Returns how many contexts in a row have done nothing new."""
    fold = session.fold
    records, facts, utterances, count = gathered
    allowance = words_allowance(session)
    _bring_up_to_date(session, facts, allowance)
    unanswered = _unanswered(utterances, page_window(session))
    told = {said.text for said in unanswered}
    unanswered[:0] = [said for said in carry_unread_warnings(facts, utterances) if said.text not in told]
    notes, omitted = facts.carried(allowance)
    head = state_head(session.run.id, fold, time.time())
    layout = _layout(session, allowance, _names_of(unanswered, facts))
    for_page = Facts(notes, omitted)
    for_page.take_words_of(facts)  # it makes its own choice, since those that follow it take none of its room
    opening = _opening(session, state_file.render(head, for_page, layout), unanswered)
    work, stalls = _weigh_progress(fold, utterances, is_wanted)
    carried = {"messages": count, "omitted": omitted, "work": work, "stalls": stalls % _MOST_STALLS}
    carried["allowance"] = allowance
    carried["repeated"] = list(range(count + len(opening) - len(unanswered) + 1, count + len(opening) + 1))
    if refusal:
        carried["refused"] = refusal
    if archive := session.options.get("archive"):
        _archive(Path(archive), session, head, facts, allowance)
    if limit := window(session):
        session.draft.extend(WINDOW, limit)
    for mark in marks_for_handover(session, records):
        session.draft.add_mark(mark)
    session.draft.start_context(opening, notes, carried, session.options.get("dialect") or fold.setup.dialect)
    session.draft.set_owner(session.owner)
    session.driver.toolkit = None
    return stalls


def opening_refusal(fold: Fold) -> str:
    """The refusal that made the present context begin, if one did."""
    return str(fold.carried.get("refused", ""))


def _unanswered(utterances: list[Utterance], limit: int) -> list[Utterance]:
    """What the model has yet to respond to follows STATE.md as messages, if there is room."""
    last: list[Utterance] = []
    tokens = limit or 100_000
    room = tokens * 0.3
    for utterance in reversed(utterances):
        room -= estimate(utterance.text)
        if utterance.kind in ("model", "result", "system") or room < 0:
            break
        if utterance.text != markers.GO_ON and not markers.is_rule_notice(utterance.text):
            last.append(utterance)
    return last[::-1]


def _bring_up_to_date(session: Session, facts: Facts, allowance: int) -> None:
    """Add what the context's own records do not tell."""
    fold = session.fold
    messages = facts.every(UserWords)
    has_lost_words = UserWords.KIND in facts.omitted or any(words.length for words in messages)
    if has_lost_words and allowance > fold.carried.get("allowance", 0):
        with contextlib.suppress(StoreDamaged):  # a run goes on without its archive
            regain_words(facts, session.records(whole=True), fold.setup.goal)
    if fold.undelivered():  # it came while the model wrote its summary
        facts.add(replace(dated, later_message="").stored() for dated in map(facts.find, DATED) if dated)
    if fold.progress.setback == "refused":  # the page must not quote what the model has just objected to
        facts.add(map(removal, [*facts.every(RecentCall), *facts.every(LastReply)]))


def _names_of(unanswered: list[Utterance], facts: Facts) -> frozenset[str | None]:
    """The user's among them are the last that the facts have, though a handover may have renumbered them since."""
    messages = facts.every(UserWords)
    names = set()
    for said in reversed(unanswered):
        if said.kind == "user" and messages and (messages[-1].length or len(messages[-1].text)) == len(said.text):
            names.add(messages.pop().name)
    return frozenset(names)


def _layout(session: Session, allowance: int, words_below: frozenset[str | None] = frozenset()) -> state_file.Layout:
    limit = page_window(session) or CAP_BYTES
    cap = min(CAP_BYTES, max(2500, limit * 6 // 10))
    return state_file.Layout(allowance=allowance, cap=cap, goal_above=True, words_below=words_below)


def _opening(session: Session, page: str, unanswered: list[Utterance]) -> list[tuple[Json, str]]:
    """The new context's messages, each with its origin."""
    opening = []
    goal = session.fold.setup.goal
    if goal is not None:
        opening.append((user_message(sendable(goal)), USER))
    opening += [(message, USER) for message in _system_messages(session)]
    opening.append((user_message(page), WAYPOST))
    opening += [(user_message(said.text), USER if said.kind == "user" else WAYPOST) for said in unanswered]
    return opening


def _system_messages(session: Session) -> list[Any]:
    """A system prompt that was appended as a message. Anthropic has no such role, so there it is the user's."""
    fold = session.fold
    first_reply = fold.origins.index(MODEL) if MODEL in fold.origins else len(fold.origins)
    found = [message for message in fold.messages[:first_reply] if is_system(message)]
    if session.options.get("dialect") == "anthropic":
        return [user_message(text_of(message)) for message in found]
    return found


def _weigh_progress(fold: Fold, utterances: list[Utterance], is_wanted: bool) -> tuple[str, int]:
    """The fingerprints of the last few contexts, this one included; and how many in a row have done nothing new."""
    work = _fingerprint(utterances, fold.progress.tree)
    earlier = fold.carried.get("work", "").split()
    has_stalled = not is_wanted and work in ("", *earlier)
    stalls = fold.carried.get("stalls", 0) + 1 if has_stalled else 0
    return " ".join([*earlier, work][-_REMEMBERED_CONTEXTS:]), stalls


def _fingerprint(utterances: list[Utterance], tree: bytes | None) -> str:
    """The same for two contexts that did the same things; empty for one that did nothing.

    What a model says beside its calls does not count: it never says the same twice.
    """
    work = [said for said in utterances if said.kind == "result" or (said.kind == "model" and not said.call)]
    if not work:
        return ""
    done = {repr((said.call.tool, said.call.args) if said.call else ()) + said.text for said in work}
    done |= {said.text for said in utterances if said.kind == "user"}
    return blake3(encode([sorted(done), tree])).hexdigest(16)


def _archive(root: Path, session: Session, head: state_file.Head, facts: Facts, allowance: int) -> None:
    """Written before the commit, so a kill cannot skip it: the repeated handover writes it again."""
    name = f"handover-{head.index:04}"
    branch = session.journal.lineage(session.head)[-1].first
    if branch > 1:  # after a rewind, the same index comes again
        name += f"-after-{branch}"
    folder = root.expanduser() / session.run.id / name
    contents = {
        "STATE.md": state_file.render(head, facts, state_file.Layout(allowance=allowance)),
        "state.json": json.dumps(state_file.as_data(head, facts), indent=2, default=repr) + "\n",
        "context.jsonl": "".join(json.dumps(message, default=repr) + "\n" for message in session.fold.messages),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file_name, text in contents.items():
            with open(folder / file_name, "w", encoding="utf-8", opener=private_opener) as file:
                file.write(text)
            faults.reach("archive.written")
    except OSError as error:
        raise WaypostError(f"Cannot write the archive {folder}: {error.strerror}. Name another folder.") from None


def start_from(session: Session, notes: list[Note]) -> None:
    """Open a new run's first context with the facts of a state file."""
    for note in notes:
        session.draft.note(note)
    head = state_head(session.run.id, session.fold, time.time())
    page = state_file.render(head, session.draft.facts, _layout(session, words_allowance(session)))
    session.draft.add_message(user_message(page), WAYPOST)
