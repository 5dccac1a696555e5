"""Opening a session, which creates or resumes its run, and closing it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

from waypost._base import faults
from waypost._base.errors import RunBusy, RunPaused, RunWaiting, UsageError, WaypostError, describe
from waypost._base.secrets import Secrets
from waypost._base.text import clip
from waypost._base.values import freeze
from waypost._journal.records import MODEL, USER, Note
from waypost._runs import content, files, handover, sandboxed
from waypost._runs.advance import hold_forgotten_effects
from waypost._runs.options import POLL_SECONDS, Budget, RunOptions, check_id, check_options
from waypost._runs.session import Session
from waypost._runs.watching import tell
from waypost._runs.working import WorkingState
from waypost._storage import Storage
from waypost._storage.database import FIRST_FORMAT, FORMAT, RUN_FORMATS

# work: to carry the run on. files: to change its folder, taking what is there as it is. journal: no folder.
Purpose = Literal["work", "files", "journal"]
Prepare = Callable[[Session], None] | None


def open_session(
    storage: Storage,
    secrets: dict[str, str],
    id: str,
    options: RunOptions,
    purpose: Purpose = "work",
    *,
    prepare: Prepare = None,
) -> Session:
    """`prepare` is called under the lease, before anything is committed or any file is read."""
    check_id(id)
    check_options(options)
    notes = None
    if (file := options.get("start_from")) is not None:
        from waypost._context.state_parser import read_state_file

        if options.get("goal") is not None:
            raise UsageError("A state file has its own mandate. Give a goal or a state file, not both.")
        options = options.copy()
        options["goal"], notes = read_state_file(file)
    give_up = time.monotonic() + (options.get("wait") or 0)
    while True:
        try:
            return _open(storage, Secrets(secrets | storage.secrets), id, options, purpose, notes, prepare)
        except RunBusy:
            if time.monotonic() >= give_up:
                raise
            time.sleep(POLL_SECONDS)


def _open(
    storage: Storage,
    secrets: Secrets,
    id: str,
    options: RunOptions,
    purpose: Purpose,
    notes: list[Note] | None,
    prepare: Prepare,
) -> Session:
    run, lease = storage.catalog.own(id, create=purpose == "work")
    session = None
    try:
        faults.reach("lease.taken")
        session = Session(storage, run, lease, secrets, options)
        _check_format(session)
        tell("open", session)
        if lease.abandoned and session.seq:
            from waypost._runtimes.orphans import end_tagged

            end_tagged(session.process_tag)
        if prepare:
            prepare(session)
        elif purpose != "journal":
            sandboxed.prepare(session)
        if purpose == "work":
            _start_work(session, notes)
        elif purpose == "files":
            files.attach(session, adopt=False)
        return session
    except BaseException as error:
        if session:
            tell("close", session, error)
        if session and session.workspace:
            session.workspace.close()
        storage.leases.release(lease)
        raise


def _check_format(session: Session) -> None:
    written = session.fold.setup.versions.get("format", str(FIRST_FORMAT))
    if written not in RUN_FORMATS:
        raise WaypostError(
            f"Run {session.run.id} has format {written}; this waypost reads up to {FORMAT}. Upgrade waypost."
        )


def _start_work(session: Session, notes: list[Note] | None) -> None:
    fold = session.fold
    given = session.options.get("goal")
    parts = [] if given is None else content.read_user_content(session, given, "goal")
    goal = content.as_text(parts) if parts else None
    if not session.seq:
        fold.trace = session.staged.trace = new_trace(session.options.get("trace"))
        session.stage_setup(goal=goal, state_version=session.options.get("state_version") or 1)
        if goal is not None:
            session.stage([content.as_message(session, parts)], USER)
        if notes is not None:
            handover.start_from(session, notes)
    elif goal is not None and fold.setup.goal not in (goal, given):
        has = f"the goal {clip(fold.setup.goal, 60)!r}" if fold.setup.goal else "no goal"
        raise UsageError(f"Run {session.run.id} has {has}. Use a new id for a new goal, or send it as a message.")
    configure(session)
    if not session.tended:
        files.report_background_ended(session, "when the run stopped")
    files.attach(session)
    if session.staged.setup or session.staged.folder or session.staged.notes:
        session.commit("resume" if session.seq else "create", files=False)
    if session.workspace:
        session.storage.leases.start_work(session.lease)


def new_trace(given: str | None = None) -> str:
    """A W3C trace id: a new one, or the one in a given id or `traceparent` header."""
    if given is None:
        return os.urandom(16).hex()
    match = re.fullmatch(r"(?:[0-9a-f]{2}-)?([0-9a-f]{32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?", given.strip())
    if not match or not int(match[1], 16):
        raise UsageError(f"{given!r:.80} is not a W3C trace id. Give 32 hex digits, or a traceparent header.")
    return match[1]


def configure(session: Session) -> None:
    """Stage the options that the journal records."""
    options, setup, hide = session.options, session.fold.setup, session.secrets.hide
    budget, policy, holds = options.get("budget") or Budget(), options.get("policy"), options.get("hold_repeats")
    written = setup.versions.get("format", str(FIRST_FORMAT))
    versions = {"format": written, "policy": repr(policy) if policy else "every step"}
    versions |= hide({str(name): str(version) for name, version in (options.get("versions") or {}).items()})
    system = options.get("system")
    session.stage_setup(
        system=setup.system if system is None else hide(freeze(system, "system")),
        # Once a model has spoken, only a handover changes the dialect.
        dialect=(MODEL in session.fold.origins and setup.dialect) or options.get("dialect") or setup.dialect,
        turn_budget=budget.turns,
        token_budget=budget.tokens,
        cost_budget=budget.cost,
        deadline=budget.seconds and time.time() + budget.seconds,
        hold_repeats=setup.hold_repeats if holds is None else bool(holds),
        versions=setup.versions | versions,
        options=setup.options | hide(freeze(options.get("_recorded", {}), "options")),
        metadata=setup.metadata | hide(freeze(dict(options.get("metadata") or {}), "metadata")),
    )
    _migrate(session)
    for rule in options.get("rules") or ():
        WorkingState(session).pin(rule)


def _migrate(session: Session) -> None:
    stored, wanted = session.fold.setup.state_version, session.options.get("state_version") or 1
    migrations = session.options.get("migrations") or {}
    differs = f"Run {session.run.id} has state version {stored}, and this program has state version {wanted}"
    if stored > wanted:
        raise WaypostError(f"{differs}. Resume it with the newer program.")
    if missing := [version for version in range(stored, wanted) if version not in migrations]:
        raise WaypostError(f"{differs}. Pass migrations={{{missing[0]}: function}} to take it to {missing[0] + 1}.")
    state: Any = session.state
    for version in range(stored, wanted):
        try:
            state = state if (changed := migrations[version](state)) is None else changed
        except Exception as error:
            raise WaypostError(
                f"The migration from state version {version} failed: {describe(error)}. Correct it."
            ) from error
        if not isinstance(state, dict):
            raise WaypostError(
                f"The migration from state version {version} gave a {type(state).__name__}. Return a dict."
            )
    if state is not session.state:
        state = dict(state)
        session.state.clear()
        session.state.update(state)
    session.stage_setup(state_version=wanted)


def close_session(session: Session, error: BaseException | None) -> None:
    """Commit what is staged; or, after an error, drop it as a crash would and record the reason."""
    with session.lock:
        try:
            if session.closed:
                return
            if error is None:
                try:
                    _commit_the_rest(session)
                except WaypostError as failure:
                    _record(session, failure)
                    raise
                if session.ended:
                    hold_forgotten_effects(session)
            else:
                _record(session, error)
        finally:
            session.closed = True
            if session.workspace:
                session.workspace.close()
            session.storage.leases.release(session.lease)
            tell("close", session, error)


def _commit_the_rest(session: Session) -> None:
    saved, workspace = session.saved_tree, session.workspace
    if workspace and not session.running:
        workspace.distrust_shortcuts()
        session.snapshot()
    finished = session.fold.progress.status in ("failed", "paused") and session.fold.answer() is not None
    if finished or session.has_staged() or session.marks or session.fold.progress.tree != saved:
        session.commit("close", files=False)
    if workspace:
        workspace.save_cache()


def _record(session: Session, error: BaseException) -> None:
    """Best effort: the store may be the very thing that failed, and the first error is the one to report."""
    if isinstance(error, RunWaiting | RunPaused | RunBusy) and session.fold.last.kind in ("hold", "pause"):
        return
    stopped = not isinstance(error, Exception)  # Ctrl-C, SIGTERM, a cancelled task
    with contextlib.suppress(Exception):
        if not (stopped and session.is_at_boundary()):
            if stopped and session.fold.last.kind == "pause" and not session.has_staged():
                return
            session.reload()
        if stopped and session.fold.progress.status == "done" and not session.has_staged():
            return
        if isinstance(error, RunWaiting) and error.run == session.run.id:  # of a hold that an earlier owner committed
            if session.fold.progress.status != "waiting":
                session.commit("hold", files=False)
            return
        cause = f"{describe(error, session.secrets.hide):.2000}"
        reason = f"stopped by {session.stop_reason or session.stopped_by or type(error).__name__}" if stopped else cause
        kind, status = ("pause", "paused") if stopped or isinstance(error, RunWaiting) else ("failure", "failed")
        session.commit(kind, files=False, status=status, reason=reason)


@contextlib.contextmanager
def borrowed(
    storage: Storage, secrets: dict[str, str], id: str, options: RunOptions, purpose: Purpose
) -> Iterator[Session]:
    """Own a run for one operation, which makes its own commits."""
    session = open_session(storage, secrets, id, options, purpose)
    try:
        yield session
        if session.workspace:
            session.workspace.save_cache()
    finally:
        session.closed = True
        close_session(session, None)
