"""Judging an episode: its contract's allowed changes, then its verifier, on a copy or in its own runtime."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import shlex
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from waypost._base import faults
from waypost._base.errors import SandboxGone, WaypostError
from waypost._base.text import name_some, sendable
from waypost._episodes import changes, folders, uploads
from waypost._episodes.blame import Reach
from waypost._episodes.changes import Review
from waypost._episodes.grading import SCORE, Outcome, Verifier, VerifierBroken, grade, last_line
from waypost._episodes.made_folder import workspace_in
from waypost._episodes.overlay import lay_over
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.services import start_services
from waypost._journal.markers import TASK_READY
from waypost._runtimes import sandboxes
from waypost._runtimes.sandbox import Sandbox
from waypost._runtimes.scratch import scratch_in
from waypost._storage.blobs import Batch, BlobReader
from waypost._workspace import trees
from waypost._workspace.restore import restore

_MOST_SCRIPTS = 100
_MENTIONS_SCORE = (
    'for word; do for file in "$word" "$(command -v -- "$word")"; do '
    f'[ -f "$file" ] && grep -qs -e {SCORE} -- "$file" && exit; done; done; false'
)


class EpisodeArtifact(Struct, frozen=True):
    """A file that leaves a finished episode.

    Attributes:
        path: From the workspace's root.
        size: In bytes.
        sha256: Of its content, in hex.
        executable: Whether it has the executable bit.
    """

    path: str
    size: int
    sha256: str
    executable: bool = False


class EpisodeVerdict(Struct, frozen=True, kw_only=True):
    """How an episode did.

    Attributes:
        episode: Its id.
        seq: The checkpoint that was judged.
        time: When it was judged.
        status: `passed` or `failed`; or `unverified` if it kept its contract and has no verifier.
        score: The verifier's score. None if it is unverified.
        reason: Why it has that status.
        exit_code: The verifier's, if it ran to its end.
        log: What the verifier printed.
        violations: Changed paths that the contract does not allow.
        reverted: Changed paths that the verifier got as they were at first.
        artifacts: The files that leave the episode.
        withheld: Paths that match the contract's `artifacts` and do not leave, each with the reason.
        telemetry: Where and how it was judged, such as the baseline, the isolation and the time taken.
        rewards: All that a Harbor task's tests reported.
    """

    episode: str
    seq: int
    time: datetime
    status: Literal["passed", "failed", "unverified"]
    score: float | None
    reason: str
    exit_code: int | None = None
    log: str = ""
    violations: list[str] = []
    reverted: list[str] = []
    artifacts: list[EpisodeArtifact] = []
    withheld: dict[str, str] = {}
    telemetry: dict[str, Any] = {}
    rewards: dict[str, float] = {}


class Judgement(NamedTuple):
    verdict: EpisodeVerdict
    refs: list[bytes]  # one for each artifact


def judge(episode: OwnedEpisode, verifier: Verifier, *, shared: bool = False) -> Judgement:
    """Judge the last checkpoint. Raises `VerifierBroken` if the verifier would fail so on any agent's work.

    The episode must be stopped; or with `shared` running, and then its runtime is left with the verifier's files.
    """
    session = episode.session
    began = time.monotonic()
    command = verifier.command
    first = _first_tree(episode)
    last = episode.workspace_tree()
    may_change = episode.contract.may_change
    batch = Batch(session.storage.blobs)  # for the verifier's trees, which no commit needs
    try:
        review = changes.review_workspace(batch, first, last, may_change, command or "", verifier.hidden)
        outcome = Outcome("no verifier", None)
        if command and shared:
            outcome = _verify_in_place(episode, batch, review, verifier)
        elif command:
            with scratch_in(session.storage.folder) as scratch:
                review = _with_persisted(episode, batch, review, scratch)
                outcome = _verify_copy(episode, batch, review, scratch, verifier)
        if not review.violations:
            _check_not_broken(episode, batch, verifier, outcome, shared)
    finally:
        batch.discard()
    faults.reach("verifier.returned")
    if review.violations:
        reason = f"changed what it may not: {name_some(review.violations)}"
        outcome = outcome._replace(reason=reason, score=0.0, passed=False)
    elif review.reverted and not outcome.passed:
        unseen = f"judged without its changes to {name_some(review.reverted)}, which `may_change` does not name"
        outcome = outcome._replace(reason=f"{outcome.reason} ({unseen})")
    verdict, refs = judgement_of(episode, outcome, command, began)
    return Judgement(replace(verdict, violations=list(review.violations), reverted=review.reverted), refs)


def judgement_of(episode: OwnedEpisode, outcome: Outcome, command: str | None, began: float) -> Judgement:
    """`began` is when the verifier did, by the monotonic clock."""
    session = episode.session
    contract = episode.contract
    last = episode.workspace_tree()
    artifacts, refs, withheld = _artifacts(session.batch, last, contract.artifacts)
    status: Literal["passed", "failed", "unverified"] = "passed" if outcome.passed else "failed"
    if outcome.score is None:
        status = "unverified"
    progress = session.fold.progress
    facts = episode.facts
    verdict = EpisodeVerdict(
        episode=episode.id,
        seq=session.seq,
        time=datetime.now(UTC),
        status=status,
        score=outcome.score,
        reason=session.secrets.hide(outcome.reason),
        exit_code=outcome.code,
        log=session.secrets.hide(outcome.log).decode(errors="replace"),
        artifacts=artifacts,
        withheld=withheld,
        rewards=session.secrets.hide(outcome.rewards or {}),
        telemetry={
            "baseline": facts.baseline or None,
            "owner": contract.owner,
            "revision": contract.revision,
            "trace_id": session.fold.trace,
            "isolation": facts.isolation,
            "runtime_id": facts.runtime,
            "verifier": session.secrets.hide(command),
            "verifier_runtime_id": outcome.runtime,
            "verifier_seconds": round(time.monotonic() - began, 3),
            "turns": progress.turn,
            "input_tokens": progress.input_tokens,
            "output_tokens": progress.output_tokens,
            "changed_paths": len(trees.changed_names(session.batch, _first_tree(episode), last)),
        },
    )
    return Judgement(verdict, refs)


def _check_not_broken(episode: OwnedEpisode, batch: Batch, verifier: Verifier, outcome: Outcome, shared: bool) -> None:
    """An agent's code can print any complaint, so one counts only if the untouched files bring it about too."""
    reach = Reach(episode.recipe, episode.contract.may_change, verifier.hidden, shared)
    if not outcome.lacked or reach.covers(outcome.lacked, verifier.command or ""):
        return
    session = episode.session
    untouched = _first_tree(episode)
    if episode.recipe.persist:
        only_workspace = [trees.TreeEntry(b"workspace", trees.FOLDER, 0o755, ref=untouched)]
        untouched = ready_tree(episode) or batch.put(trees.encode_listing(only_workspace))
    with scratch_in(session.storage.folder) as scratch:
        control = _verify_copy(episode, batch, Review(untouched, []), scratch, verifier)
    if control.lacked == outcome.lacked:
        log = session.secrets.hide(outcome.log)
        raise VerifierBroken(
            f"The verifier cannot start, with or without the agent's changes: {last_line(log).rstrip('.')}. "
            "Correct the verifier, or give its baseline what it lacks.",
            log.decode(errors="replace"),
        )


def ready_tree(episode: OwnedEpisode) -> bytes | None:
    """The run's folder as an evaluation handed it to the agent, if this episode descends from one."""
    session = episode.session
    marked = session.storage.catalog.marked(session.run, f"label:{TASK_READY}")
    point = session.journal.latest_in(session.journal.lineage(session.head), marked)
    if not point:
        return None
    progress = session.journal.record(point).progress
    assert progress and progress.tree
    return progress.tree


def _first_tree(episode: OwnedEpisode) -> bytes:
    ready = ready_tree(episode)
    if not ready:
        return episode.first_tree()
    return trees.inside(trees.find(episode.session.batch, ready, b"workspace")) if episode.recipe.persist else ready


def _with_persisted(episode: OwnedEpisode, batch: Batch, review: Review, scratch: Path) -> Review:
    """Widen the review of the workspace to the run's whole folder."""
    session = episode.session
    roots = episode.recipe.persist
    may_change = episode.contract.may_change
    last = session.fold.progress.tree
    if not (roots and last):
        return review
    if may_change is not None:
        first = ready_tree(episode)
        if not first:  # a first start fills the persisted folders from the baseline
            fresh = scratch / "first"
            fresh.mkdir()
            sandboxes.start(replace(episode.spec(fresh), home=scratch / "sandboxes")).stop()
            first = folders.pack(fresh, batch, (), session.storage.folder, "the baseline").tree
        outside = changes.review_persisted(batch, first, last, may_change, roots)
        review = review._replace(reverted=review.reverted + outside.reverted)
        last = outside.tree
    return review._replace(tree=changes.with_workspace(batch, last, review.tree))


def _verify_copy(episode: OwnedEpisode, batch: Batch, review: Review, scratch: Path, verifier: Verifier) -> Outcome:
    """The copy is made ready before its runtime starts, so that no code of the agent's can race with that."""
    session = episode.session
    copy = scratch / "files"
    copy.mkdir()
    if session.fold.progress.tree:
        restore(copy, batch, trees.EMPTY, review.tree)
        _copy_times(batch, episode.folder, session.fold.progress.tree, copy, review.tree)
    else:
        episode.lay_out(copy)
    spec = replace(episode.spec(copy), home=scratch / "sandboxes")
    lay_over(workspace_in(copy, episode.recipe), verifier.hidden)
    with sandboxes.start(spec) as sandbox:
        scores = _reports_score(episode, batch, sandbox, verifier, review.kept)
        try:
            start_services(sandbox, episode.recipe, session.secrets)
        except SandboxGone:
            raise
        except WaypostError as error:  # they started on the baseline's files, so this is the episode's doing
            return Outcome(str(error).rpartition(". ")[0], runtime=sandbox.id)
        return grade(sandbox, verifier, scores=scores)._replace(runtime=sandbox.id)


def _verify_in_place(episode: OwnedEpisode, batch: Batch, review: Review, verifier: Verifier) -> Outcome:
    sandbox = episode.sandbox
    assert sandbox
    workdir = episode.recipe.workdir
    uploads.turn_into(sandbox, workdir, batch, episode.workspace_tree(), review.tree)
    uploads.lay_over(sandbox, workdir, verifier.hidden)
    scores = _reports_score(episode, batch, sandbox, verifier, review.kept)
    return grade(sandbox, verifier, scores=scores)._replace(runtime=sandbox.id)


def _copy_times(blobs: BlobReader, folder: Path, last: bytes, copy: Path, tree: bytes) -> None:
    """Snapshots hold no times, and `make` goes by them. What was put back stays newer than all that was built."""
    put_back = {change.name for change in trees.changes(blobs, last, tree)}
    now = time.time_ns()
    for path, entry in trees.walk(blobs, tree):
        name = os.fsdecode(path)
        if entry.kind == trees.FILE and name not in put_back:
            with contextlib.suppress(OSError):
                then = min(os.lstat(folder / name).st_mtime_ns, now)
                os.utime(copy / name, ns=(then, then))


def _named_files(blobs: BlobReader, tree: bytes, command: str) -> list[str]:
    """The workspace's files that a command may mean: after a `cd`, in quotes, or as a module."""
    words = changes.words_of(command)
    with contextlib.suppress(ValueError):
        words += shlex.split(command)
    names = {*map(posixpath.basename, words), *(f"{word.rpartition('.')[2]}.py" for word in words)}
    files = (os.fsdecode(path) for path, entry in trees.walk(blobs, tree) if entry.kind == trees.FILE)
    return [path for path in files if posixpath.basename(path) in names][:_MOST_SCRIPTS]


def _reports_score(
    episode: OwnedEpisode, blobs: BlobReader, sandbox: Sandbox, verifier: Verifier, changed: Collection[str]
) -> bool:
    """Whether the verifier asks for a score file. If it had one unasked, the code under test could fill it in."""
    command = verifier.command or ""
    if SCORE in command or any(SCORE.encode() in content for _, content in verifier.hidden.values()):
        return True
    agents_own = set(map(posixpath.basename, changed))
    scripts = _named_files(blobs, _first_tree(episode), command)
    words = {word for word in [*changes.words_of(command), *scripts] if posixpath.basename(word) not in agents_own}
    return sandbox.exec(["/bin/sh", "-c", _MENTIONS_SCORE, "sh", *words]).code == 0


def _artifacts(
    blobs: BlobReader, tree: bytes, patterns: Sequence[str]
) -> tuple[list[EpisodeArtifact], list[bytes], dict[str, str]]:
    """They are read from the snapshot, in which a link is only ever its own text."""
    from pathspec import GitIgnoreSpec

    if not patterns:
        return [], [], {}
    artifacts = []
    refs = []
    withheld = {}
    matches = GitIgnoreSpec.from_lines(patterns).match_file
    for path, entry in sorted(trees.walk(blobs, tree), key=lambda pair: pair[0]):
        name = os.fsdecode(path)
        as_matched = name if entry.kind == trees.FILE else f"{name}/"  # a link may stand where a folder was meant
        if entry.kind == trees.FOLDER or not matches(as_matched):
            continue
        if entry.kind == trees.FILE and sendable(name) == name:
            digest = hashlib.sha256()
            for block in blobs.stream(entry.ref):
                digest.update(block)
            artifacts.append(EpisodeArtifact(name, entry.size, digest.hexdigest(), bool(entry.mode & 0o100)))
            refs.append(entry.ref)
        else:
            reasons = {trees.FILE: "its name is not UTF-8", trees.LINK: "a link", trees.FIFO: "a pipe"}
            withheld[sendable(name)] = reasons.get(entry.kind) or entry.ref.decode(errors="replace")
    return artifacts, refs, withheld
