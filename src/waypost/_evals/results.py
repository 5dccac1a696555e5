"""The row of an attempt, which is read from its journal."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

import msgspec

from waypost import _dialects
from waypost._base.errors import RunNotFound
from waypost._episodes.finishing import kept_in
from waypost._evals.plan import Plan, attempt_id
from waypost._evals.restarts import tries_in
from waypost._evals.results_file import FORMAT
from waypost._evals.suite import Task
from waypost._journal.extensions import ATTEMPT_ENDED, AttemptEnding
from waypost._journal.fold import Fold
from waypost._journal.notes import OfferedTools, Sampled, SentTools
from waypost._journal.reader import Journal
from waypost._journal.records import MODEL, ORIGINS, Progress, Record
from waypost._runs.access import fold_of, point_of, row_of, setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.session.session import Session
from waypost._storage.blobs import BlobReader
from waypost._storage.catalog import Point

LOG_CHARACTERS = 4000
_ENDING_FIELDS = ("stopped", "agent_exit_code", "agent_log", "seconds", "retries")


def note_tools(session: Session) -> None:
    """The journal has only a hash of the tools' schemas, and a row needs them as the model saw them."""
    toolkit = session.driver.toolkit
    schemas = [list(schema) for schema in toolkit.schemas] if toolkit else []
    version = toolkit.version if toolkit else ""
    latest = next((note for note in reversed(session.fold.notes) if note.kind == OfferedTools.KIND), None)
    if latest is None or latest.text != version:
        session.draft.note(OfferedTools(version, schemas))


def inherited(view: RunView) -> Progress:
    """How far the run had come when it was forked."""
    journal = Journal(storage_of(view).catalog)
    parents = [span for span in journal.lineage(point_of(view)) if span.run != row_of(view).number]
    return journal.fold(Point(parents[-1].run, parents[-1].last)).progress if parents else Progress()


def ending(view: RunView) -> AttemptEnding | None:
    return ending_in(fold_of(view))


def ending_in(fold: Fold) -> AttemptEnding | None:
    ended = ATTEMPT_ENDED.of(fold.setup)
    return ended if ended and ended["trace"] == fold.trace else None


def contexts(view: RunView) -> list[dict[str, Any]]:
    """For each context in which this run's model spoke: its last request, and the reply to that.

    Messages are only ever added, so each earlier request of a context is a prefix of the last. A change of
    system prompt or tools starts a new entry, as a handover does.
    """
    journal = Journal(storage_of(view).catalog)
    rollout = _Rollout(storage_of(view).blobs)
    for span in journal.lineage(point_of(view)):
        for record in journal.records(span):
            rollout.read(journal.with_media(record), is_own=span.run == row_of(view).number)
    rollout.close_entry()
    return rollout.entries


class _SentWith(NamedTuple):
    dialect: str
    system: Any
    schemas: list[Any]


class _Rollout:
    """Folds a run's records, and makes an entry of each context as it ends."""

    def __init__(self, blobs: BlobReader) -> None:
        self._blobs = blobs
        self._samples: list[dict[str, Any]] = []
        self.entries: list[dict[str, Any]] = []
        self._fold = Fold()
        self._schemas: list[Any] = []
        self._sent_with: _SentWith | None = None  # set while a reply awaits its entry
        self._reply_at = 0
        self._reasoning_from = 0
        self._inherited = 0  # how many of this context's messages are from the run that was forked

    def read(self, record: Record, *, is_own: bool) -> None:
        fold = self._fold
        if record.keyframe:
            self.close_entry()
            self._inherited = 0
        fold.apply([record])
        for offered in OfferedTools.among(record.notes):
            self._schemas = offered.schemas
        for sent in SentTools.among(record.notes):
            self._schemas = sent.tools
        if not is_own:
            self._inherited = len(fold.messages)
        elif MODEL in record.origins:
            sent_with = _SentWith(fold.setup.dialect or "openai", fold.setup.whole_system(), self._schemas)
            if sent_with != self._sent_with:
                self.close_entry()
            self._sent_with = sent_with
            self._reply_at = fold.progress.reply_at
            self._reasoning_from = fold.progress.reasoning_from
            for sampled in Sampled.among(record.notes):
                self._samples.append(json.loads(self._blobs.read(bytes.fromhex(sampled.text))) | {"turn": sampled.turn})

    def close_entry(self) -> None:
        if self._sent_with is None:
            return
        dialect, system, tools = self._sent_with
        self._sent_with = None
        fold = self._fold
        reply_at = self._reply_at
        speaker = _dialects.DIALECTS[dialect]
        sent = speaker.sendable(fold.messages[:reply_at], self._reasoning_from)
        offered = [tool if isinstance(tool, dict) else speaker.tool(_dialects.Schema(*tool)) for tool in tools]
        request = speaker.request(_dialects.Prompt(messages=[m for _, m in sent], system=system, tools=offered))
        added_count = len(request.get("messages", sent)) - len(sent)  # the system prompt, where that is a message
        origins = ["system"] * added_count + [ORIGINS[fold.origins[at]] for at, _ in sent]
        before = added_count + sum(at < self._inherited for at, _ in sent) if self._inherited else 0
        end = next((at for at in range(reply_at, len(fold.origins)) if fold.origins[at] != MODEL), len(fold.origins))
        self.entries.append(
            {"request": request, "reply": fold.messages[reply_at:end], "origins": origins, "inherited": before}
        )
        if self._samples:
            self.entries[-1]["samples"] = self._samples
            self._samples = []


def _plain(value: Any) -> Any:
    """Strict JSON has no bytes and no NaN; a message may. They become text."""
    return json.loads(json.dumps(value, default=repr), parse_constant=str)


def blank_row(evaluation: str | None, task: Task, number: int, id: str) -> dict[str, Any]:
    """Until the attempt has a verdict, its status is `error`."""
    row: dict[str, Any] = {"format": FORMAT, "evaluation": evaluation, "task": task.id, "attempt": number}
    row |= {"status": "error", "reward": None, "rewards": {}, "reason": "", "stopped": None, "run": id, "seq": None}
    row |= {"baseline": None, "parent": None, "rescored": None, "model": None}
    row |= {"turns": 0, "input_tokens": 0, "output_tokens": 0, "child_tokens": 0, "cost": None, "seconds": 0.0}
    row |= {"retries": 0, "restarts": 0}
    row |= {"agent_exit_code": None, "agent_log": "", "violations": [], "reverted": [], "log": "", "artifacts": []}
    return row | {"metadata": task.metadata, "dialect": None, "contexts": []}


def agent_fields(view: RunView) -> dict[str, Any]:
    """What the agent did and spent in this run. Tries that were lost to a restart count in its cost."""
    progress = fold_of(view).progress
    start = inherited(view)
    tries = tries_in(setup_of(view))
    fields: dict[str, Any] = {"dialect": view.dialect, "turns": progress.turn - start.turn}
    fields["input_tokens"] = progress.input_tokens - start.input_tokens + tries["lost_input_tokens"]
    fields["output_tokens"] = progress.output_tokens - start.output_tokens + tries["lost_output_tokens"]
    fields["child_tokens"] = _child_tokens(progress) - _child_tokens(start)
    fields["restarts"] = tries["restarts"]
    if progress.known_cost is not None:
        fields["cost"] = round(progress.cost_with_children - start.cost_with_children + tries["lost_cost"], 9)
    fields |= {name: value for name, value in (ending(view) or {}).items() if name in _ENDING_FIELDS}
    return fields | {"contexts": _plain(contexts(view))}


def _child_tokens(progress: Progress) -> int:
    return progress.tokens_with_children - progress.input_tokens - progress.output_tokens


def verdict_fields(view: RunView) -> dict[str, Any]:
    kept = kept_in(view)
    if not kept:
        return {"seq": view.seq, "reason": fold_of(view).last.reason if view.status == "failed" else ""}
    verdict = kept.verdict
    return {
        "status": verdict.status,
        "reward": verdict.score,
        "rewards": verdict.rewards,
        "reason": verdict.reason,
        "seq": verdict.seq,
        "violations": verdict.violations,
        "reverted": verdict.reverted,
        "log": verdict.log[-LOG_CHARACTERS:],
        "artifacts": msgspec.to_builtins(verdict.artifacts),
    }


def make_row(store: Store, evaluation: str, task_id: str, number: int, plan: Plan) -> dict[str, Any]:
    id = attempt_id(evaluation, task_id, number)
    entry = plan.tasks[task_id]
    task = msgspec.json.decode(storage_of(store).blobs.read(entry.task), type=Task)
    row = blank_row(evaluation, task, number, id)
    row |= {"baseline": entry.baseline, "parent": str(plan.source) if plan.source else None, "model": plan.agent.model}
    if plan.rescored:
        row["rescored"] = attempt_id(plan.rescored, task_id, number)
    with contextlib.suppress(RunNotFound):
        view = store.read(id)
        row |= verdict_fields(view)
        row |= agent_fields(store.read(row["rescored"]) if plan.rescored else view)
    if plan.agent.model:
        for context in row["contexts"]:
            context["request"] |= plan.agent.options
    return row
