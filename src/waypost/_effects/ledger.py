"""The ledger that a run shares with its forks and its abandoned branches, read from their journals.

An effect is *foreign* to a branch if it was first begun by a record outside the branch's lineage, and outside the
children that belong to the branch. A child's branch is that of the run at the top of its tree.
The effects of a child whose call has failed are foreign too, to all that comes after the failure.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct

from waypost._base.errors import StoreDamaged, warn
from waypost._dialects import results_in
from waypost._journal.kinds import CallStatus
from waypost._journal.reader import Journal, Span
from waypost._journal.records import Effect, Record
from waypost._storage.catalog import SEQS, Point, RunRow
from waypost._storage.children import Tie

ANY_TOOL = "*"  # stands for effects that a damaged journal may hold
_RANK = {"begun": 0, "unknown": 1, "failed": 2, "denied": 2, "done": 3}
_RECHECK_SECONDS = 1.0


class Known(Struct):
    """All that the lines read so far say of one effect."""

    key: str
    call: str
    tool: str
    status: Literal["begun"] | CallStatus = "begun"
    args: Any = None
    result: Any = None
    wrote: bool = False
    unheld: bool = False
    first: Point | None = None  # where it was first begun, if that line was read
    retrying: frozenset[int] = frozenset()  # the runs whose retry of it has no outcome
    version: str = ""
    whole: bytes | None = None
    undoes: str = ""  # the key of the effect that it takes back
    time: float = 0.0  # when it was first begun


def result_of(effect: Effect, record: Record) -> Any:
    return effect.result if effect.message < 0 else results_in(record.messages[effect.message])[0][1]


def learn(known: dict[str, Known], run: int, records: Iterable[Record]) -> None:
    """Fold the ledger lines of one run's records into `known`."""
    for record in records:
        for line in record.effects:
            effect = known.get(line.key) or known.setdefault(line.key, Known(line.key, line.call, line.tool))
            if line.status == "begun":
                effect.args = line.args
                effect.unheld = line.unheld
                effect.version = line.version
                effect.undoes = line.undoes
                effect.first = Point(run, record.seq)
                effect.time = record.time
            elif line.status == "again":
                effect.retrying |= {run}
                if effect.status == "failed":
                    effect.status = "begun"
            else:
                effect.retrying -= {run}
                # One branch's failure says nothing of another's retry, which may have landed.
                if _RANK[line.status] > _RANK[effect.status] and not (line.status == "failed" and effect.retrying):
                    effect.status = line.status
                    effect.result = result_of(line, record)
                    effect.wrote = line.wrote
                    effect.whole = line.whole


def own_children(ties: list[Tie], lineage: list[Span], *, with_open: bool = True) -> list[Tie]:
    """The descendants that belong to a branch: those whose call has its outcome in the lineage.

    `with_open` adds those that were made since the branch last parted from another, up to now.
    """
    own: dict[int, Tie] = {}
    tip = lineage[-1]
    for tie in ties:
        has_outcome = any(span.run == tie.parent and span.first <= (tie.ended or 0) <= span.last for span in lineage)
        is_of_tip = with_open and tie.parent == tip.run and tie.begun >= tip.first
        if has_outcome or is_of_tip or tie.parent in own:
            own[tie.run] = tie
    return list(own.values())


def _failed_before(ties: list[Tie], run: int, lineage: list[Span]) -> set[int]:
    """The children whose calls had failed when `run` came to its work. It may be about to do theirs again."""
    by_run = {tie.run: tie for tie in ties}
    last_seq = dict.fromkeys([run, *(span.run for span in lineage)], SEQS)  # by parent, up to which failures count
    above = by_run.get(run)
    while above:
        last_seq[above.parent] = above.begun
        above = by_run.get(above.parent)
    failed: set[int] = set()
    for tie in ties:
        if tie.parent in failed or (tie.failed and (tie.ended or SEQS) <= last_seq.get(tie.parent, 0)):
            failed.add(tie.run)
    return failed


def effects_of_branch(journal: Journal, run: RunRow, point: Point, *, with_open: bool = True) -> dict[str, Known]:
    """By key, the effects in the history of `point` and in the children that belong to it."""
    return _effects_in(journal, _spans_of_branch(journal, run, point, with_open))


def effects_since(journal: Journal, run: RunRow, head: Point, target: Point) -> list[Known]:
    """Those that the branch of `head` began and that of `target` knows nothing of. What both share is not read."""
    ours = _spans_of_branch(journal, run, head, with_open=True)
    theirs = _spans_of_branch(journal, run, target, with_open=False)
    kept = _effects_in(journal, _only_in(theirs, ours))
    since = _effects_in(journal, _only_in(ours, theirs))
    return [effect for key, effect in since.items() if effect.first and key not in kept]


def _spans_of_branch(journal: Journal, run: RunRow, point: Point, with_open: bool) -> list[Span]:
    catalog = journal.catalog
    spans = journal.lineage(point)
    children = own_children(catalog.children.in_family(run.family), spans, with_open=with_open)
    return spans + [Span(tie.run, 1, catalog.head(tie.run)) for tie in children]


def _effects_in(journal: Journal, spans: Iterable[Span]) -> dict[str, Known]:
    known: dict[str, Known] = {}
    for span in spans:
        learn(known, span.run, journal.records(span))
    return known


class _Effects:
    """What the records read so far say, arranged so that a turn need not look through it."""

    def __init__(self) -> None:
        self.by_key: dict[str, Known] = {}
        self.by_call: dict[str, list[Known]] = {}
        self.by_tool: dict[str, list[Known]] = {}
        self.undos: dict[str, Known] = {}

    def add(self, effect: Known) -> None:
        self.by_key[effect.key] = effect
        self.by_call.setdefault(effect.call, []).append(effect)
        self.by_tool.setdefault(effect.tool, []).append(effect)

    def learn(self, run: int, record: Record) -> None:
        for line in record.effects:
            if line.key not in self.by_key:
                self.add(Known(line.key, line.call, line.tool))
            if line.undoes:
                self.undos[line.key] = self.by_key[line.key]
        learn(self.by_key, run, [record])


class Ledger:
    def __init__(self, journal: Journal, run: RunRow, head: int, earlier: Ledger | None = None) -> None:
        """`earlier` is the run's ledger from before a rewind, which must not be used again."""
        self._journal = journal
        self._run = run
        self._head = head
        self._earlier = earlier.latest_read() if earlier else None
        self._due = 0.0
        self._effects = _Effects()
        self._changed: dict[str, Known] = {}  # since `take_news`
        self._all_accounted: dict[str, set[str]] = {}  # by tool, a set that was found to have all its effects
        self.lineage: list[Span] = []  # empty until the first read
        self.read_to: dict[int, int] = {}
        self.elsewhere = self._effects.by_key  # what records outside the lineage say, by key
        self.kin = 0  # the sum of the other runs' heads when they were read; an intent commits only if it holds
        self.root = 0  # the top of this run's tree, if it is in one. The tree's own heads are not in `kin`

    def latest_read(self) -> Ledger | None:
        return self if self.lineage else self._earlier

    def expire(self) -> None:
        """Have the next `refresh` read, whatever the heads say."""
        self._due = 0.0

    def refresh(self, force: bool = False) -> None:
        """Read what the family has added. A lone run looks seldom: its next intent checks in any case."""
        is_due = force or time.monotonic() > self._due
        if is_due or (self.kin and self.kin != self._journal.catalog.kin(self._run, self.root)):
            self._read_family()

    def _read_family(self) -> None:
        catalog = self._journal.catalog
        heads = catalog.family(self._run)
        ties = catalog.children.in_family(self._run.family) if len(heads) > 1 else []
        root = next((tie.root for tie in ties if tie.run == self._run.number), self._run.number)
        if not self.lineage:
            head = self._head if root == self._run.number else catalog.head(root)
            self.lineage = self._journal.lineage(Point(root, head))
        own = {tie.run for tie in own_children(ties, self.lineage)} - _failed_before(
            ties, self._run.number, self.lineage
        )
        earlier = self._earlier
        self._earlier = None
        if earlier and own.isdisjoint(earlier.read_to):
            self._take_over(earlier)
        for run, head in heads:
            last = self.lineage[-1].last if run == root else head  # the root's later records are all lineage
            if run in own or last == self.read_to.get(run):
                continue
            for span in _outside(self.lineage, Span(run, self.read_to.get(run, 0) + 1, last)):
                self._read(span)
            self.read_to[run] = last
        tree = {tie.run for tie in ties if tie.root == root}
        self.root = root if tree else 0
        self.kin = sum(head for run, head in heads if run != root and run not in tree)
        self._due = time.monotonic() + _RECHECK_SECONDS

    def _take_over(self, earlier: Ledger) -> None:
        """Keep what was read before the rewind, unless reading afresh could give anything else."""
        if any(_read_only_in(self.lineage, earlier.lineage, earlier.read_to)):  # it has come into the lineage
            return
        left_behind = list(_read_only_in(earlier.lineage, self.lineage, earlier.read_to))
        try:
            lines = (line for span in left_behind for record in self._journal.records(span) for line in record.effects)
            if any(line.key in earlier.elsewhere for line in lines):  # an effect's lines must be read in order
                return
        except StoreDamaged:
            return
        self._effects = earlier._effects
        self.elsewhere = earlier.elsewhere
        self._changed = self.elsewhere.copy()
        for span in left_behind:
            self._read(span)
        self.read_to = earlier.read_to  # last, so that nothing is skipped if the store fails above

    def _read(self, span: Span) -> None:
        self._all_accounted = {}
        try:
            for record in self._journal.records(span):
                self._effects.learn(span.run, record)
                for line in record.effects:
                    self._changed[line.key] = self.elsewhere[line.key]
        except StoreDamaged as error:
            key = f"damaged-{span.run}"
            name = self._journal.catalog.name(span.run)
            if key not in self.elsewhere:
                warn(f"Part of the shared ledger cannot be read, so the next outside effect will be held. {error}")
                args = f"whatever the damaged checkpoints of run {name} did"
                self._changed[key] = Known(key, "", ANY_TOOL, args=args, first=Point(span.run, span.first))
                self._effects.add(self._changed[key])

    def foreign(self) -> list[Known]:
        """The effects that did or may have happened outside this branch. One that was undone there is left out."""
        return self._foreign_among(self.elsewhere.values())

    def _foreign_among(self, effects: Iterable[Known]) -> list[Known]:
        happened = [e for e in effects if e.first and e.status not in ("failed", "denied")]
        undone = self.undone() if happened else set()
        return sorted((e for e in happened if e.key not in undone and e.undoes not in undone), key=attrgetter("first"))

    def take_news(self, but: set[str]) -> list[Known]:
        """The foreign effects of which something has been read since the last call, other than those keys."""
        changed = self._changed
        if not changed:
            return []
        self._changed = {}
        return self._foreign_among(effect for key, effect in changed.items() if key not in but)

    def undone(self) -> set[str]:
        """The keys of the effects that were both made and taken back outside this branch."""
        undos = (effect for effect in self._effects.undos.values() if effect.undoes and effect.status == "done")
        return {undo.undoes for undo in undos if undo.undoes in self.elsewhere and self.elsewhere[undo.undoes].first}

    def undos_of_branch(self, accounted: set[str]) -> list[Known]:
        """What other branches have done, or may have, to take back this branch's effects. It has yet to weigh these."""
        undos = [undo for undo in self._effects.undos.values() if undo.status not in ("failed", "denied")]
        found = []
        for undo in undos:
            target = self.elsewhere.get(undo.undoes)
            is_ours = target is None or target.first is None or target.key in accounted
            if is_ours and undo.key not in accounted:
                found.append(undo)
        return found

    def unaccounted(self, tool: str, accounted: set[str]) -> list[Known]:
        """`accounted` may gain keys between calls, but never lose any."""
        if self._all_accounted.get(tool) is accounted:
            return []
        alike = [effect for name in {tool, ANY_TOOL} for effect in self._effects.by_tool.get(name, ())]
        found = self._foreign_among(e for e in alike if not e.unheld and e.key not in accounted)
        if not found:
            self._all_accounted[tool] = accounted
        return found

    def of_call(self, call: str, taken: Container[str] = ()) -> Known | None:
        """What another branch did with this very call. An outcome whose key this branch has `taken` stands for good."""
        if call not in self._effects.by_call:
            return None
        if earlier := _first_taken(self._effects.by_call[call], taken):
            return earlier
        undone = self.undone()
        found = [effect for effect in self._effects.by_call[call] if effect.key not in undone]
        return max(found, key=lambda effect: _RANK[effect.status], default=None)

    def has_finished(self, key: str) -> bool:
        """Whether another branch has seen the effect through."""
        return key in self.elsewhere and self.elsewhere[key].status == "done"

    def of_business(
        self,
        mark: str,
        within: Point | None = None,
        *,
        is_void: Callable[[Known], bool] | None = None,
        taken: Container[str] = (),
    ) -> Known | None:
        """The effect that did or may have done the named action: on any branch, or in the lineage of `within`.

        One that was undone on the other branch that made it does not count, nor does one that `is_void`.
        `taken` is as for `of_call`.
        """
        known: dict[str, Known] = {}
        points = self._journal.catalog.marked(self._run, mark)
        if within and points:
            latest = self._journal.latest_in(self._journal.lineage(within), points)
            points = [latest] if latest else []
        for point in sorted(points):
            record = self._journal.record(point)
            record.effects = record.effects[-1:]  # a marked line is the last of its record
            learn(known, point.run, [record])
        if earlier := _first_taken(known.values(), taken):
            return earlier
        standing = [effect for effect in known.values() if effect.status != "failed"]
        if standing:
            undone = self.undone()
            standing = [effect for effect in standing if effect.key not in undone and not (is_void and is_void(effect))]
        return max(standing, key=lambda effect: _RANK[effect.status], default=None)


def _first_taken(effects: Iterable[Known], taken: Container[str]) -> Known | None:
    return next((effect for effect in effects if effect.key in taken and effect.status == "done"), None)


def _read_only_in(one: list[Span], other: list[Span], read_to: dict[int, int]) -> Iterator[Span]:
    """As `_only_in`, as far as their runs have been read."""
    for run, first, last in _only_in(one, other):
        if first <= read_to.get(run, 0):
            yield Span(run, first, min(last, read_to[run]))


def _only_in(one: list[Span], other: list[Span]) -> Iterator[Span]:
    """The parts of a lineage that another lacks."""
    shared = set(one) & set(other)
    rest = [span for span in other if span not in shared]
    for span in one:
        if span not in shared:
            yield from _outside(rest, span)


def _outside(lineage: list[Span], span: Span) -> Iterator[Span]:
    """The parts of `span` that the lineage does not cover."""
    run, due, last = span
    for _, first, covered in sorted(part for part in lineage if part.run == run):
        if due < first and due <= last:
            yield Span(run, due, min(first - 1, last))
        due = max(due, covered + 1)
    if due <= last:
        yield Span(run, due, last)
