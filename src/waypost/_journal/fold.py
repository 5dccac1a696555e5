"""A run as of one checkpoint: the fold of the records that lead to it."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from waypost._base.values import patch
from waypost._dialects import ToolCall, answered, calls_in, join_results, text_of
from waypost._journal.kinds import Status
from waypost._journal.markers import GO_ON
from waypost._journal.records import (
    MODEL,
    RESULT,
    TOOL,
    USER,
    Folder,
    Note,
    Owner,
    Pending,
    Progress,
    Record,
    Setup,
    Signal,
)


class Fold:
    def __init__(self) -> None:
        self.messages: list[Any] = []
        self.origins: list[str] = []
        self.state: dict[Any, Any] = {}
        self.notes: list[Note] = []
        self.told: set[str] = set()
        self.accounted: set[str] = set()
        self.carried: dict[str, Any] = {}
        self.signals: dict[str, Signal] = {}  # by their marks, those that no wait has taken, the oldest first
        self.progress = Progress()
        self.setup = Setup()
        self.owner: Owner | None = None
        self.folder: Folder | None = None
        self.trace = ""
        self.last = Record(0, "", 0.0)

    def apply(self, records: Iterable[Record]) -> None:
        """A resume spends its time in this loop, so the rare fields share one test."""
        record = self.last
        for record in records:
            if record.owner or record.setup or record.folder or record.trace or record.told or record.accounted:
                self._apply_rare(record)
            if record.messages:
                self.add(record.messages, record.origins)
            if record.edits:
                patch(self.state, record.edits)
            if record.notes:
                self.notes += record.notes
            if record.signals:
                self.add_signals(record.signals)
            self.progress = record.progress or self.progress
        self.last = record

    def _apply_rare(self, record: Record) -> None:
        if keyframe := record.keyframe:
            self.messages = []
            self.origins = []
            self.notes = []
            self.state = keyframe.state
            self.carried = keyframe.carried
            self.told = set(keyframe.told)
            self.accounted = set(keyframe.accounted)
            self.signals = {signal.mark: signal for signal in keyframe.signals}
        if record.kind == "fork":
            self.progress = branched(self.progress)
            self.folder = None
        self.setup = record.setup or self.setup
        self.owner = record.owner or self.owner
        self.folder = record.folder or self.folder
        self.trace = record.trace or self.trace
        self.told.update(record.told)
        self.accounted.update(record.accounted)

    def add_signals(self, signals: Iterable[Signal]) -> None:
        for signal in signals:
            if signal.name:
                self.signals[signal.mark] = signal
            else:
                self.signals.pop(signal.mark, None)

    def add(self, messages: list[Any], origins: str) -> None:
        if RESULT not in origins:
            self.messages += messages
            self.origins += origins
            return
        for message, origin in zip(messages, origins, strict=True):
            if origin == RESULT:
                self._add_beside_results(message)
            else:
                self.messages.append(message)
                self.origins.append(origin)

    def _add_beside_results(self, result: Any) -> None:
        at = len(self.messages)
        while at and self.origins[at - 1] not in (MODEL, TOOL):
            at -= 1
        joined = join_results(self.messages[at - 1], result) if at and self.origins[at - 1] == TOOL else None
        if joined:
            self.messages[at - 1] = joined
        else:
            self.messages.insert(at, result)
            self.origins.insert(at, TOOL)

    def with_tree(self, tree: bytes | None) -> Fold:
        """The same, with other files. It shares everything else."""
        other = copy.copy(self)
        other.progress = replace(self.progress, tree=tree)
        return other

    def undelivered(self) -> list[str]:
        """The user's messages that wait for the open calls to be settled."""
        return [text for origin, text in self.progress.inbox if origin == USER]

    def open_calls(self) -> list[ToolCall]:
        """The calls of the last reply that have no result yet."""
        progress = self.progress
        calls: list[ToolCall] = []
        if not progress.reply:
            return calls
        count = 0
        for at in range(progress.reply_at, len(self.messages)):
            if self.origins[at] == MODEL:
                found = calls_in(self.messages[at], progress.reply, count)
                calls += found
                count += len(found)
            elif self.origins[at] == TOOL:
                for provider_id in answered(self.messages[at]):
                    # One result answers one call, even if the provider gave several the same id.
                    call = next((call for call in calls if call.provider_id == provider_id), None)
                    if call:
                        calls.remove(call)
        return calls

    def model_is_next(self) -> bool:
        """Given that no call is open. A notice alone does not wake a finished run."""
        progress = self.progress
        if progress.setback:
            return True
        if not self.origins or (progress.answer is not None and self._at_rest()):
            return bool(self.undelivered())
        if self.origins[-1] != MODEL or progress.ending == "pause" or progress.asks:
            return True
        return bool(progress.inbox and self.undelivered())

    def _at_rest(self) -> bool:
        return self.progress.answer is not None and len(self.messages) == self.progress.reply_at

    def answer(self) -> str | None:
        """The text of the last reply, once the model has nothing more to do."""
        if not self.origins or self.model_is_next() or self.open_calls():
            return None
        if self._at_rest():
            return self.progress.answer
        parts = []
        for message, origin in zip(reversed(self.messages), reversed(self.origins), strict=True):
            if origin == MODEL:
                parts.append(text_of(message))
            elif message.get("content") != GO_ON:
                break
        return "".join(reversed(parts))


def branched(progress: Progress, *, keeps_children: bool = False) -> Progress:
    """The progress that a fork or rewind starts with. A child stays with the branch that made it."""
    pendings = progress.pending if keeps_children else _without_children(progress.pending, progress.tree)
    is_still_held = pendings == progress.pending or any(pending.hold for pending in pendings)
    status: Status = "active"
    if progress.status in ("done", "waiting", "sleeping") and is_still_held:
        status = progress.status
    pendings = tuple(_reopened(pending, progress.tree) for pending in pendings)
    return replace(progress, status=status, pending=pendings, restoring=None, worktree_move=None)


def _without_children(pendings: tuple[Pending, ...], tree: bytes | None) -> tuple[Pending, ...]:
    """A `delegate` call begins afresh, with a new key and so a new child."""
    delegates = {pending.id for pending in pendings if pending.effect == "delegate" and pending.child}
    kept = []
    for pending in pendings:
        if pending.id in delegates:
            kept.append(_afresh(pending, tree))
        elif pending.of_call not in delegates:
            kept.append(pending)
    return tuple(kept)


def _afresh(call: Pending, tree: bytes | None) -> Pending:
    fresh = Pending(call.id, call.tool, effect="delegate", approved=call.approved, args=call.args)
    if call.tree_before_child in (None, tree):
        return fresh
    reason = "the files of this checkpoint hold work of its child, which a new child would do again"
    return replace(fresh, stage="unsure", reason=reason, version=call.version, business=call.business)


def _reopened(pending: Pending, tree: bytes | None) -> Pending:
    pending = replace(pending, cleared=False)
    if pending.stage not in ("running", "interrupted"):
        return pending
    if pending.effect == "external":  # the branch that began it may be running it still
        return replace(
            pending, stage="unsure", reason="it was under way at the checkpoint that this branch starts from"
        )
    if pending.before != tree and pending.effect != "delegate":
        return replace(pending, stage="unsure", reason="the files of this checkpoint hold its half-done work")
    return replace(pending, stage="interrupted")
