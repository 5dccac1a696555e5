"""When a context is handed over, and the one checkpoint that does it."""

from __future__ import annotations

import json
import time
from itertools import takewhile
from pathlib import Path
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.codec import encode
from waypost._base.errors import UsageError, WaypostError, describe
from waypost._base.machine import private_opener
from waypost._base.text import sendable
from waypost._base.values import freeze
from waypost._context import state_file
from waypost._context.entries import Utterance, is_system
from waypost._context.facts import Facts, gather
from waypost._context.sizes import estimate, window_of
from waypost._dialects import results_in, text_of, user_message
from waypost._dialects.complaints import complaint_of
from waypost._effects.results import LEAST_SHOWN
from waypost._journal.fold import GO_ON
from waypost._journal.markers import SUMMARY_REQUEST
from waypost._journal.records import FRAMEWORK, MODEL, USER, WAYPOST, Keyframe, Note, Setup
from waypost._runs.session import Session
from waypost._runs.views import state_head

DUE, FULL = 0.7, 0.9  # shares of the window: ask for a summary; no room left even for that
_SMALLEST_WINDOW = 4096  # below DUE of this, no model's window needs looking up
_ASKS, _MOST_STALLS, _REMEMBERED_CONTEXTS = 2, 3, 4
_REQUEST_SECONDS = 1.0
FORCED = _ASKS + 1  # as `Progress.asks`: hand over as soon as no call is open


def request_mark(context: int) -> str:
    """By this mark someone without the lease asks the owner to hand over."""
    return f"handover:{context}"


def context_tokens(session: Session) -> int:
    """The provider's last count, plus an estimate for what has been added since."""
    fold, progress = session.fold, session.fold.progress
    if not progress.context_tokens:
        progress.context_tokens = estimate([fold.setup.whole_system(), session.toolkit and session.toolkit.schemas])
    progress.context_tokens += estimate(fold.messages[progress.measured :])
    progress.measured = len(fold.messages)
    return progress.context_tokens


def _window_source(session: Session) -> list[Any]:
    return [session.fold.setup.versions.get("model"), session.options.get("context_window")]


def window(session: Session, tokens: int = _SMALLEST_WINDOW) -> int | None:
    """What a provider's refusal taught, else what the user gave, else the model's own."""
    if (learned := session.facts.one("window")) and learned.detail["source"] == _window_source(session):
        return int(learned.detail["tokens"])
    if (given := session.options.get("context_window")) or not session.model:
        return given
    return window_of(session.model) if tokens >= DUE * _SMALLEST_WINDOW else None


def result_limit(session: Session) -> int:
    """Characters for the next result. From the journal alone, so that a restart shows the model the same.

    The results of one reply share a quarter of the window, or a wide batch would overflow every fresh context.
    """
    if (limit := window(session)) is None:
        return session.shown_characters
    fold = session.fold
    used = sum(len(text) for message in fold.messages[fold.progress.reply_at :] for _, text in results_in(message))
    share = min(limit * 6 // 10, (limit - used) // max(1, len(session.open)))
    return min(session.shown_characters, max(LEAST_SHOWN, share))


def may_be_due(session: Session) -> bool:
    """For a run with no window, which hands over only when it is asked to. It looks for a request seldom."""
    if session.fold.progress.asks or session.options.get("dialect") not in (None, session.fold.setup.dialect):
        return True
    if time.monotonic() < session.request_due:
        return False
    session.request_due = time.monotonic() + _REQUEST_SECONDS
    return _is_requested(session)


def before_model_speaks(session: Session) -> None:
    """Hand over, or ask for the summary, if that is due. No call is open."""
    fold, progress = session.fold, session.fold.progress
    tokens = context_tokens(session)
    limit, turns = window(session, tokens), progress.turn - progress.context_turn
    full = limit is not None and tokens >= FULL * limit
    if session.options.get("dialect") not in (None, fold.setup.dialect):
        hand_over(session, "another provider takes over", counts=False)
    elif progress.asks == FORCED:
        hand_over(session, "a person asked for it", counts=False)
    elif session.facts.one("summary"):
        hand_over(session, "the model summarised its work")
    elif full:
        _check_goal_fits(session, limit)
        hand_over(session, f"the context reached {tokens} of {limit} tokens")
    elif progress.asks:
        if progress.turn > progress.asked_turn and progress.asks < _ASKS:
            _ask(session)
        elif progress.turn > progress.asked_turn:
            hand_over(session, "the model gave no usable summary")
    elif turns and (
        (limit is not None and tokens >= DUE * limit)
        or turns >= (session.options.get("handover_turns") or turns + 1)
        or _is_requested(session)
    ):
        _ask(session)


def _is_requested(session: Session) -> bool:
    """A request made of a parent, or on a branch that a rewind has left, does not count."""
    marked = session.storage.catalog.marked(session.run, request_mark(session.fold.progress.context))
    own = [point for point in marked if point.run == session.run.number]
    return bool(own and session.journal.latest_in(session.journal.lineage(session.head), own))


def _ask(session: Session) -> None:
    progress = session.fold.progress
    progress.asks, progress.asked_turn = progress.asks + 1, progress.turn
    session.stage([user_message(SUMMARY_REQUEST)], WAYPOST)
    session.toolkit = None


def _check_goal_fits(session: Session, limit: int | None) -> None:
    setup = session.fold.setup
    rules = [note.text for note in session.facts.all("rule")]
    needed = estimate([setup.goal, setup.whole_system(), rules, session.toolkit and session.toolkit.schemas])
    if limit and needed >= FULL * limit:
        raise WaypostError(
            f"The goal, rules, system prompt and tools of run {session.run.id} take about {needed} tokens, and the "
            f"context window is {limit}. Use a model with a larger window, or move the bulk into a file."
        )


def hand_over_if_goal_fits(session: Session, reason: str) -> None:
    _check_goal_fits(session, window(session))
    hand_over(session, reason)


def learn_window(session: Session, tokens: int) -> None:
    session.stage_note(Note("window", "", {"tokens": tokens, "source": _window_source(session)}))


def overflowed(session: Session, error: BaseException) -> bool:
    """Mend the context that a provider has refused, if a refusal of that kind can be mended."""
    complaint = complaint_of(error)
    if complaint is None or session.open:
        return False
    progress = session.fold.progress
    if complaint.kind == "too_long":
        _hand_over_long_prompt(session, complaint.limit)
    elif complaint.kind == "bound_thinking" and progress.reasoning_from < len(session.fold.messages):
        progress.reasoning_from = len(session.fold.messages)
        session.open_request = None
        session.commit("step", reason="the provider refused earlier reasoning, which is no longer sent")
    elif complaint.kind == "too_large" and not (progress.context and _is_fresh(session)):
        hand_over(session, "the provider refused the request as too large")  # that says nothing of the window
    elif _is_fresh(session) or _was_just_refused(session):
        return False
    else:
        why = f"the provider refused the context: {describe(error, session.secrets.hide):.300}"
        hand_over(session, why, refused=True)
    return True


def _is_fresh(session: Session) -> bool:
    """Whether the context has only what it opened with, so that a handover would leave nothing behind."""
    fold = session.fold
    later = fold.origins[max(fold.progress.reply_at, 1) :]
    return MODEL not in fold.origins and USER not in later


def _was_just_refused(session: Session) -> bool:
    """A provider that refuses every history must not get a handover for each turn."""
    progress = session.fold.progress
    return bool(session.fold.carried.get("refused")) and progress.turn - progress.context_turn <= 1


def _hand_over_long_prompt(session: Session, stated: int) -> None:
    # A stated limit that the prompt seems to be under also counts the reply, or shows the estimate to be low.
    tokens = context_tokens(session)
    limit = stated if 0 < stated < tokens / DUE else min(stated or tokens, int(tokens * FULL))
    _check_goal_fits(session, limit)
    learn_window(session, limit)
    hand_over(session, f"the provider refused the prompt as too long; the window is now {limit} tokens")


def check_own_loop(id: str, setup: Setup, action: str) -> None:
    """A framework keeps its own account of the run, which work done behind its back would make false."""
    if framework := setup.options.get(FRAMEWORK):
        raise UsageError(
            f"Run {id} is driven by {framework}, so waypost cannot {action}. Start its program again, "
            f"or give the output of `waypost state {id}` to `waypost run --from`."
        )


def on_demand(session: Session) -> int:
    """Hand over now, from the journal alone; or, while calls are open, as soon as they are settled."""
    session.check_open()
    check_own_loop(session.run.id, session.fold.setup, "hand it over")
    if session.running:
        raise UsageError(f"A call of run {session.run.id} is running. Hand over once it has ended.")
    if session.open:
        session.fold.progress.asks = FORCED
        return session.commit("checkpoint", reason="a handover is due once the open calls are settled")
    hand_over(session, "a person asked for it", counts=False)
    return session.seq


def hand_over(session: Session, reason: str, *, counts: bool = True, refused: bool = False) -> None:
    """`counts`: a handover that follows no progress is a step towards giving up."""
    if session.has_staged() or session.workspace:
        session.commit("step")  # the old context is archived by being in the journal
    fold, old = session.fold, session.fold.progress
    facts, entries, count = gather(session.records(whole=False), fold.setup.goal)
    limit = window(session)
    unanswered = _unanswered(entries, limit)
    for entry in unanswered:  # an answer also stays on the page, beside its question
        if (note := facts.one("user", f"#{entry.number}")) and "answers" not in note.detail:
            facts.add([Note("user", "", note.detail | {"gone": True})])
    notes, omitted = facts.carried()
    head = state_head(session.run.id, fold, time.time())
    cap = min(state_file.CAP_BYTES, max(2500, (limit or state_file.CAP_BYTES) * 6 // 10))
    page = state_file.render(head, Facts(notes, omitted), cap=cap, goal_above=True)
    opening = [] if fold.setup.goal is None else [(user_message(sendable(fold.setup.goal)), USER)]
    opening += [(message, USER) for message in _system_messages(session)]
    opening += [(user_message(page), WAYPOST)]
    opening += [(user_message(entry.text), USER if entry.kind == "user" else WAYPOST) for entry in unanswered]
    work, earlier = _fingerprint(entries, old.tree), fold.carried.get("work", "").split()
    stalls = fold.carried.get("stalls", 0) + 1 if counts and work in ("", *earlier) else 0
    recent = " ".join([*earlier, work][-_REMEMBERED_CONTEXTS:])
    carried = {"messages": count, "omitted": omitted, "work": recent, "stalls": stalls % _MOST_STALLS}
    if refused:
        carried["refused"] = True
    if archive := session.options.get("archive"):
        _archive(Path(archive), session, head, facts)
    staged = session.staged
    staged.keyframe = Keyframe(freeze(fold.state, "state"), sorted(fold.told), sorted(fold.accounted), carried)
    staged.setup = replace(fold.setup, dialect=session.options.get("dialect") or fold.setup.dialect)
    staged.owner, staged.folder, staged.trace, staged.notes = session.owner, fold.folder, fold.trace, notes
    staged.messages, staged.origins = [message for message, _ in opening], "".join(o for _, o in opening)
    staged.progress = replace(
        old, reply="", reply_at=len(opening), ending="", context_tokens=0, measured=0, asks=0,
        context=old.context + 1, context_turn=old.turn, answer=None if old.ending == "cut" else fold.answer(),
        prompt_tokens=0, prefix=b"", reasoning_from=0, setback="", setbacks=0, container="",
    )  # fmt: skip
    fold.apply([staged])
    session.facts, session.open_request, session.toolkit = Facts(notes, omitted), None, None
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


def _system_messages(session: Session) -> list[Any]:
    """A system prompt that was appended as a message. Anthropic has no such role, so there it is the user's."""
    fold = session.fold
    ahead = takewhile(lambda pair: pair[1] != MODEL, zip(fold.messages, fold.origins, strict=True))
    found = [message for message, _ in ahead if is_system(message)]
    return [user_message(text_of(m)) for m in found] if session.options.get("dialect") == "anthropic" else found


def _unanswered(entries: list[Utterance], limit: int | None) -> list[Utterance]:
    """What the model has yet to respond to follows STATE.md as messages, if there is room."""
    last: list[Utterance] = []
    room = (limit or 100_000) * 0.3
    for entry in reversed(entries):
        if entry.kind in ("model", "result", "system") or (room := room - estimate(entry.text)) < 0:
            break
        if entry.text != GO_ON and not entry.text.startswith("[waypost] A rule from the user"):
            last.append(entry)
    return last[::-1]


def _fingerprint(entries: list[Utterance], tree: bytes | None) -> str:
    """The same for two contexts that did the same things; empty for one that did nothing.

    What a model says beside its calls does not count: it never says the same twice.
    """
    work = [entry for entry in entries if entry.kind == "result" or (entry.kind == "model" and not entry.call)]
    done = {repr((entry.call.tool, entry.call.args) if entry.call else ()) + entry.text for entry in work}
    done |= {entry.text for entry in entries if entry.kind == "user"}
    return blake3(encode([sorted(done), tree])).hexdigest(16) if work else ""


def _archive(root: Path, session: Session, head: state_file.Head, facts: Facts) -> None:
    """Written before the commit, so a kill cannot skip it: the repeated handover writes it again."""
    branch = session.journal.lineage(session.head)[-1].first  # after a rewind, the same index comes again
    folder = root.expanduser() / session.run.id / (f"handover-{head.index:04}" + f"-after-{branch}" * (branch > 1))
    contents = {
        "STATE.md": state_file.render(head, facts),
        "state.json": json.dumps(state_file.as_data(head, facts), indent=2, default=repr) + "\n",
        "context.jsonl": "".join(json.dumps(message, default=repr) + "\n" for message in session.fold.messages),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            with open(folder / name, "w", encoding="utf-8", opener=private_opener) as file:
                file.write(text)
            faults.reach("archive.written")
    except OSError as error:
        raise WaypostError(f"Cannot write the archive {folder}: {error.strerror}. Name another folder.") from None


def start_from(session: Session, notes: list[Note]) -> None:
    """Open a new run's first context with the facts of a state file."""
    for note in notes:
        session.stage_note(Note(note.kind, session.secrets.hide(note.text), session.secrets.hide(note.detail)))
    head = state_head(session.run.id, session.fold, time.time())
    session.stage([user_message(state_file.render(head, session.facts, goal_above=True))], WAYPOST)
