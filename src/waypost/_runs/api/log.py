"""What is listed of runs and of their checkpoints."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from operator import attrgetter

from msgspec import Struct

from waypost._base.text import clip
from waypost._dialects import calls_in, results_in, text_of
from waypost._journal.markers import NOTICE
from waypost._journal.notes import SetAside
from waypost._journal.reader import Journal, Span
from waypost._journal.records import MODEL, ORIGINS, Owner, Progress, Record, Setup
from waypost._runs.session.standing import budget_left
from waypost._storage.catalog import ListedRun, Point


class RunInfo(Struct, frozen=True):
    """A line of `Store.runs`.

    Attributes:
        id: The run's id.
        status: `queued`, `running`, `interrupted`, `waiting`, `sleeping`, `paused`, `failed` or `done`.
        seq: Its latest checkpoint.
        turn: How many replies the model has given.
        time: When it last changed.
        goal: Its goal's first 200 characters.
        cost: As `Checkpoint.cost`.
        parent_run: The id of the run whose child it is.
    """

    id: str
    status: str
    seq: int
    turn: int
    time: datetime
    goal: str
    cost: float | None = None
    parent_run: str | None = None


class Checkpoint(Struct, frozen=True, kw_only=True):
    """What a checkpoint records about itself, and its place among the run's branches when it was read.

    Attributes:
        seq: Its number in the run.
        kind: What it was made for, such as `step`, `intent`, `outcome`, `hold` or `rewind`.
        time: When it was committed.
        turn: How many replies the model had given.
        summary: What happened, in one line.
        label: The name that it was given, if any.
        source: The checkpoint that a fork or a rewind goes on from.
        parent: The SEQ that it follows. None at the start, and if that checkpoint is another run's.
        current: False once a rewind has left its branch.
        forks: The ids of the living runs that start here.
        status: The run's status as it was recorded; `active` if the run was to go on.
        reason: Why it was made, such as the cause of a pause or a failure.
        resume_at: What comes next: `model`, `calls`, `person`, `wait` or `end`.
        restorable: False once it has been pruned.
        input_tokens: Sent to the model so far.
        output_tokens: Received from the model so far.
        context_tokens: The size of the context.
        budget_left: What remains of each budget: `turns`, `tokens`, `seconds` and `cost`.
        trace_id: The run's W3C trace id.
        owner: The name of the owner that committed it.
        clock: By each owner's name, how often it has taken the run.
        versions: Those of the format, the model and whatever else the run records.
        cost: US dollars spent so far. None unless every reply had a known price.
    """

    seq: int
    kind: str
    time: datetime
    turn: int
    summary: str
    label: str | None
    source: str | None
    parent: int | None
    current: bool
    forks: list[str]
    status: str
    reason: str | None
    resume_at: str
    restorable: bool
    input_tokens: int
    output_tokens: int
    context_tokens: int
    budget_left: dict[str, float]
    trace_id: str
    owner: str
    clock: dict[str, int]
    versions: dict[str, str]
    cost: float | None = None


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def run_infos(rows: Iterable[ListedRun]) -> list[RunInfo]:
    return [
        RunInfo(row.id, row.status, row.seq, row.turn, moment(row.time), row.title, row.cost, row.parent)
        for row in rows
    ]


def as_trees(runs: list[RunInfo]) -> Iterator[tuple[RunInfo, int]]:
    """Each child after its parent, with how many levels down it is."""
    listed = {run.id for run in runs}
    children: dict[str | None, list[RunInfo]] = defaultdict(list)
    for run in runs:
        children[run.parent_run if run.parent_run in listed else None].append(run)

    def below(parent: str | None, depth: int) -> Iterator[tuple[RunInfo, int]]:
        for run in children[parent]:
            yield run, depth
            yield from below(run.id, depth + 1)

    return below(None, 0)


def _summary(record: Record) -> str:
    parts = [record.reason] if record.reason else []
    added = [] if record.kind == "handover" else list(zip(record.messages, record.origins, strict=True))
    parts += [f"{aside.kind.replace('_', ' ')} reply: {clip(aside.text, 80)}" for aside in SetAside.among(record.notes)]
    shows_calls = False
    for message, origin in added[-4:]:
        parts += [f"→ {clip(text, 80)}" for _, text in results_in(message)]
        if origin == MODEL and (calls := calls_in(message)):
            shows_calls = True
            parts.append(" ".join(f"{call.tool}()" for call in calls))
        if text := text_of(message).removeprefix(NOTICE).strip():
            parts.append(f"{ORIGINS.get(origin, 'tool')}: {clip(text, 80)}")
    if record.kind == "intent" and record.progress and not shows_calls:  # its reply is in an earlier checkpoint
        parts += [f"{call.tool}()" for call in record.progress.pending if call.stage == "running"]
    return clip(" · ".join(parts), 200)


class Branches:
    """Where a run's journal does not simply go on, and where others start from it."""

    def __init__(self, journal: Journal, run: int) -> None:
        catalog = journal.catalog
        self.current = [span for span in journal.lineage(Point(run, catalog.head(run))) if span.run == run]
        self.jumps = {seq: parent.seq if parent.run == run else 0 for seq, parent in catalog.parents(run).items()}
        self.forks = catalog.forks_of(run)

    def is_current(self, seq: int) -> bool:
        """Whether the checkpoint leads to the run's latest."""
        following = bisect.bisect(self.current, seq, key=attrgetter("first"))
        return following > 0 and seq <= self.current[following - 1].last


def checkpoints(journal: Journal, span: Span) -> Iterator[Checkpoint]:
    """The checkpoints of one run, those of abandoned branches too, in the order of their SEQ."""
    if span.first > span.last:
        return
    start = journal.fold(Point(span.run, span.first))
    setup = start.setup
    owner = start.owner or Owner("", 0, {})
    trace = start.trace
    dropped = journal.catalog.dropped(*span)
    branches = Branches(journal, span.run)
    for record in journal.records(span):
        setup = record.setup or setup
        owner = record.owner or owner
        trace = record.trace or trace
        progress = record.progress or start.progress
        yield checkpoint_of(record, progress, setup, owner, trace, record.seq not in dropped, branches)


def checkpoint_of(
    record: Record, progress: Progress, setup: Setup, owner: Owner, trace: str, kept: bool, branches: Branches
) -> Checkpoint:
    return Checkpoint(
        seq=record.seq,
        kind=record.kind,
        time=moment(record.time),
        turn=progress.turn,
        summary=_summary(record),
        label=record.label or None,
        source=record.source or None,
        parent=branches.jumps.get(record.seq, record.seq - 1) or None,
        current=branches.is_current(record.seq),
        forks=branches.forks.get(record.seq, []),
        status=progress.status,
        reason=record.reason or None,
        resume_at=progress.resume_at,
        restorable=kept,
        input_tokens=progress.input_tokens,
        output_tokens=progress.output_tokens,
        context_tokens=progress.context_tokens,
        budget_left=budget_left(setup, progress, record.time),
        trace_id=trace,
        owner=owner.name,
        clock=owner.clock,
        versions=setup.versions,
        cost=progress.known_cost,
    )
