"""The working state: notes folded into facts, and the bounded part of them that a handover carries."""

from __future__ import annotations

import re
from collections.abc import Iterable

from waypost._base.text import clip
from waypost._context.entries import ANSWER_FOLLOWS, ASK_TOOL, Entry, Reader, as_json
from waypost._effects.ledger import Known, learn
from waypost._journal.records import Note, Record

# How many of each kind a handover carries; the rest stay within reach of `recall`. Other kinds are carried whole.
_CARRIED = {"user": 80, "effect": 60, "decision": 200, "milestone": 200, "file": 200, "call": 6, "reading": 20}
_CARRIED |= {"artifact": 500, "question": 200}
_SINGLE = ("plan", "position", "blocker", "next", "reply", "summary", "window")
SEEN = "seen"  # a digest of a file as the model last read or wrote it
# Integrations keep notes of other kinds.
_KINDS = frozenset({*_CARRIED, *_SINGLE, "rule", "assumption", "extra", SEEN})
LONGEST_CARRIED_TEXT = 8000
_QUESTION_LENGTH, REPLY_LENGTH = 300, 1000


class Facts:
    """Notes by kind, oldest first. A note replaces the one with its name; `{"gone": True}` removes it."""

    def __init__(self, notes: Iterable[Note] = (), omitted: dict[str, int] | None = None) -> None:
        self._kinds: dict[str, dict[str, Note]] = {}
        self.omitted = dict(omitted or {})
        self.add(notes)

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note.kind == "files":
                self.add(Note("file", path) for path in note.detail["paths"])
            if note.kind not in _KINDS:
                continue
            named = self._kinds.setdefault(note.kind, {})
            name = "" if note.kind in _SINGLE else note.detail.get("name", note.text)
            if note.kind != "rule" or note.detail:  # rules keep their order
                named.pop(name, None)
            if not note.detail.get("gone"):
                named[name] = note

    def has_working_state(self) -> bool:
        return not self._kinds.keys() <= {"file", SEEN}

    def all(self, kind: str) -> list[Note]:
        return list(self._kinds.get(kind, {}).values())

    def one(self, kind: str, name: str = "") -> Note | None:
        return self._kinds.get(kind, {}).get(name)

    def text(self, kind: str) -> str:
        return note.text if (note := self.one(kind)) else ""

    def carried(self) -> tuple[list[Note], dict[str, int]]:
        """The notes for the next context, and how many of each kind have been left behind in all."""
        notes, omitted = [], dict(self.omitted)
        for kind in self._kinds.keys() - {"summary"}:
            # The latest count most; but a hundred shell commands must not crowd out one payment.
            kept, most = sorted(self.all(kind), key=lambda note: "minor" not in note.detail), _CARRIED.get(kind)
            if most and len(kept) > most:
                omitted[kind] = omitted.get(kind, 0) + len(kept) - most
                # A user's earliest words are the likeliest to be standing instructions.
                kept = kept[: most // 2] + kept[-most // 2 :] if kind == "user" else kept[-most:]
            notes += kept
        return sorted(notes, key=lambda note: note.kind), omitted


def effect_note(effect: Known, where: str = "") -> Note:
    outcomes = {"done": "returned", "failed": "failed with", "denied": "was denied:"}
    outcome = (
        f"{outcomes[effect.status]} {quote(effect.result, 240)}" if effect.status in outcomes else "outcome unknown"
    )
    detail = {"name": effect.key, "minor": True} if effect.unheld else {"name": effect.key}
    return Note("effect", f"{where}{effect.tool} {quote(effect.args, 160)} {outcome}", detail)


def quote(value: object, limit: int) -> str:
    """Data as JSON on one line, so that it cannot pose as a heading, a rule or a user's words."""
    text = value if isinstance(value, str) else as_json(value)
    if len(text) > limit or isinstance(value, str):
        text = as_json(text[: limit - 1] + "…" if len(text) > limit else text)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def gather(records: Iterable[Record], goal: str | None) -> tuple[Facts, list[Entry], int]:
    """What one context's records add to the facts that it began with; its entries; and its last message's number."""
    facts, reader = Facts(), Reader()
    entries: list[Entry] = []
    effects: dict[str, Known] = {}
    for record in records:
        if record.keyframe:
            facts.omitted = dict(record.keyframe.carried.get("omitted", {}))
        facts.add(record.notes)
        learn(effects, 0, [record])
        facts.add(effect_note(effects[line.key]) for line in record.effects)
        new = list(reader.entries(record))
        if goal is not None and (record.keyframe or record.kind == "create"):
            new = new[1:]  # the goal opens every context
        for entry in new:
            if note := _note_of(entry):
                if entry.kind == "user" and (question := _last_question(entries, facts)):
                    note.detail["answers"] = question
                facts.add([note])
            entries.append(entry)
    return facts, entries, reader.count


def _last_question(entries: list[Entry], facts: Facts) -> str:
    """What the user has just been asked, if anything. "Yes" or "the second one" means nothing without it."""
    for entry in reversed(entries):
        if entry.kind == "user":
            return ""
        if entry.kind == "model":
            break
        if entry.call and entry.call.tool == ASK_TOOL and entry.text == ANSWER_FOLLOWS:
            return clip(str(entry.call.args["question"]), _QUESTION_LENGTH)
    return end if re.search("[?\uff1f\u061f]", end := facts.text("reply")[-_QUESTION_LENGTH:]) else ""


def _note_of(entry: Entry) -> Note | None:
    name = {"name": f"#{entry.number}"}
    if entry.kind == "user":
        cut = {"length": len(entry.text)} if len(entry.text) > LONGEST_CARRIED_TEXT else {}
        return Note("user", entry.text[:200] if cut else entry.text, name | cut)
    if entry.kind == "model":  # words to the user, who may yet answer them, stand until the model goes on
        return Note("reply", "", {"gone": True}) if entry.call else Note("reply", entry.text[-REPLY_LENGTH:])
    if entry.kind == "result" and entry.call:
        call = f"{clip(entry.call.tool, 64)} {quote(entry.call.args, 120)}"
        return Note(
            "call", f"#{entry.number} {call} {'failed with' if entry.failed else 'returned'} {quote(entry.text, 160)}"
        )
    return None


def find_evidence(claim: str, facts: Facts, entries: list[Entry]) -> str:
    """Where the journal bears a claimed piece of evidence out, or nothing. Only the world's answers count."""
    claim = claim.strip().strip("`\"'")
    if facts.one("file", claim.removeprefix("./")):
        return f"changed the file {quote(claim, 120)}"
    for entry in reversed(entries):
        if entry.kind == "result" and entry.call and not entry.failed:
            if claim in (f"#{entry.number}", entry.call.provider_id):
                return f"#{entry.number} {entry.call.tool} returned {quote(entry.text, 80)}"
            if len(claim) >= 4 and claim in entry.text:
                return f"#{entry.number} {entry.call.tool} said {quote(claim, 80)}"
    return ""
