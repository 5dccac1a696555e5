"""Opening a session, which creates or resumes its run, and closing it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Unpack

from msgspec.structs import asdict, replace

from waypost._base import faults
from waypost._base.errors import RunBusy, RunPaused, RunWaiting, UsageError, WaypostError, describe
from waypost._base.retry import wait_while_busy
from waypost._base.secrets import Secrets
from waypost._base.text import clip
from waypost._base.values import freeze
from waypost._journal import extensions
from waypost._journal.records import MODEL, USER, Note
from waypost._runs.access import AnyStore, secrets_of, storage_of
from waypost._runs.calls.other_branches import look_for_outcomes
from waypost._runs.calls.perform import hold_forgotten_effects
from waypost._runs.calls.replay import Opening
from waypost._runs.due import open_children
from waypost._runs.folder.attach import attach
from waypost._runs.folder.beside_files import unsaved_in_git
from waypost._runs.folder.policy import FolderPolicy, folder_policy_for, report_background_ended
from waypost._runs.handover.commit import start_from
from waypost._runs.handover.working import WorkingNotes
from waypost._runs.inbox.taking import lift_cancels, take_decisions, take_inbox
from waypost._runs.options import Budget, RunOptions, check_id, check_options
from waypost._runs.session import content
from waypost._runs.session.driver import loop_policy_for
from waypost._runs.session.events import tell
from waypost._runs.session.relatives import Relatives
from waypost._runs.session.seen import check_seen
from waypost._runs.session.session import Session
from waypost._runs.session.state import replace_in_place
from waypost._runs.worker_stint import stint_of
from waypost._storage.database import FIRST_FORMAT, FORMAT, RUN_FORMATS

# work: to carry the run on. files: to change its folder, taking what is there as it is. journal: no folder.
# submit: as journal, but a run that does not exist is made.
Purpose = Literal["work", "files", "journal", "submit"]
_WORKER_WAIT_SECONDS = 2.0  # whoever settles a hold has the run for a moment


def open_session(
    store: AnyStore,
    id: str,
    options: RunOptions,
    purpose: Purpose = "work",
    *,
    policy: FolderPolicy | None = None,
    check: Callable[[Session], None] | None = None,
) -> Session:
    """Own a run.

    Args:
        policy: In place of the folder policy that the run's setup names.
        check: Called under the lease, before anything is changed. It may raise to refuse the run.
    """
    check_id(id)
    check_options(options)
    notes = None
    if (file := options.get("start_from")) is not None:
        from waypost._context.state_parser import read_state_file

        if options.get("goal") is not None:
            raise UsageError("A state file has its own goal. Give a goal or a state file, not both.")
        options = options.copy()
        options["goal"], notes = read_state_file(file)

    def prepare(session: Session) -> None:
        _take_over(session, policy, check)
        if purpose in ("work", "files"):
            session.memos[FolderPolicy].prepare(session)
        if purpose == "work":
            _take_up(session, store)
            _start_work(session, notes)
        elif purpose == "files":
            attach(session, adopt=False)

    wait = options.get("wait") or 0
    if not wait and purpose == "work" and stint_of(storage_of(store), id):
        wait = _WORKER_WAIT_SECONDS
    return wait_while_busy(lambda: _open(store, id, options, purpose in ("work", "submit"), prepare), wait)


def _open(store: AnyStore, id: str, options: RunOptions, create: bool, prepare: Callable[[Session], None]) -> Session:
    storage = storage_of(store)
    run, lease = storage.catalog.own(id, create=create)
    session = None
    try:
        faults.reach("lease.taken")
        session = Session(storage, run, lease, Secrets(secrets_of(store) | storage.secrets), options)
        prepare(session)
        return session
    except BaseException as error:
        if session:
            tell("close", session, error)
        if session and session.workspace:
            session.workspace.close()
        storage.leases.release(lease)
        raise


def _take_over(session: Session, policy: FolderPolicy | None, check: Callable[[Session], None] | None) -> None:
    setup = session.fold.setup
    written = setup.versions.get("format", str(FIRST_FORMAT))
    if written not in RUN_FORMATS:
        raise WaypostError(
            f"Run {session.run.id} has format {written}; this waypost reads up to {FORMAT}. Upgrade waypost."
        )
    session.memos[FolderPolicy] = policy or folder_policy_for(setup)
    session.driver.policy = loop_policy_for(setup)
    session.memos[Opening].turn = session.fold.progress.turn
    tell("open", session)
    if session.lease.abandoned and session.seq:
        from waypost._runtimes.orphans import end_tagged

        end_tagged(session.process_tag)
    try:
        if check:
            check(session)
    finally:  # whatever this owner came for: the next one's lease will not show it
        if session.lease.abandoned and (holder := _earlier_owner_alive(session)):
            _leave_calls_with(session, holder)
    if session.fold.progress.pending:
        look_for_outcomes(session)


def _earlier_owner_alive(session: Session) -> str:
    """The holder that may still be inside a call, if any. The lease was abandoned.

    That need not be the lease's last holder, which may have taken the run from it and died before recording so.
    """
    lease = session.lease
    for call in session.fold.progress.pending:
        is_from_before = call.stage == "running" and call.holder not in ("", lease.last_holder)
        if is_from_before and not session.storage.leases.presence.is_dead(call.holder):
            return call.holder
    return lease.taken_from


def _leave_calls_with(session: Session, holder: str) -> None:
    """Record that the external calls under way may go on in `holder`, which no longer has the run."""
    pendings = session.fold.progress.pending
    calls = [call for call in pendings if call.stage == "running" and call.effect == "external" and not call.left_with]
    reconciled = [call for call in calls if call.recovers]  # the others wait for a person in any case
    for call in reconciled:
        session.draft.set_pending(replace(call, left_with=holder))
    if reconciled:
        reason = f"{', '.join(call.tool for call in reconciled)}: its owner may still be running it"
        session.commit("found", files=False, state=False, status=session.fold.progress.status, reason=reason)


def _take_up(session: Session, store: AnyStore) -> None:
    """Tell who is carrying the run on: its parent, a worker, or someone who has named it and so lifts a cancel."""
    session.memos[Relatives].store = store
    if session.parent is None:
        _refuse_child(session)
        if stint := stint_of(session.storage, session.run.id):
            session.driver.is_worker = True
            session.driver.is_retried = stint.retries
            stint.watch(session.stop)
        elif not session.options.get("_midway"):
            lift_cancels(session.storage, session.run.number, has_children=bool(open_children(session.fold.progress)))
    session.storage.inbox.listen(session.run.number, session.listener)


def _refuse_child(session: Session) -> None:
    catalog = session.storage.catalog
    tie = catalog.children.tie_of(session.run.number) if extensions.CHILD.of(session.fold.setup) else None
    if tie:
        root = catalog.name(tie.root)
        raise UsageError(f"Run {session.run.id} is a child, which only its parent's call carries on. Resume {root}.")


def _start_work(session: Session, notes: list[Note] | None) -> None:
    submitted = extensions.SUBMITTED.of(session.fold.setup)
    if submitted and submitted.get("is_unopened"):
        _stage_first_opening(session, notes)
        session.draft.extend(extensions.SUBMITTED, submitted | {"is_unopened": False})
    elif session.seq:
        check_same_goal(session)
    else:
        stage_creation(session, notes)
    configure(session)
    if not session.memos[FolderPolicy].is_tended:
        report_background_ended(session, "when the run stopped")
    attach(session)
    if session.draft.changes_setup():
        session.commit("resume" if session.seq else "create", files=False)
    if session.workspace:
        session.storage.leases.start_work(session.lease)
    take_inbox(session)


def _stage_first_opening(session: Session, notes: list[Note] | None) -> None:
    """It counts as the creation of a submitted run, but for what the submission has given."""
    session.draft.change_setup(state_version=session.options.get("state_version") or 1)
    if session.options.get("trace"):
        session.draft.set_trace(new_trace(session.options.get("trace")))
    if session.fold.setup.goal is None:
        _stage_goal(session, notes)
    else:
        check_same_goal(session)


def stage_creation(session: Session, notes: list[Note] | None) -> None:
    draft = session.draft
    options = session.options
    draft.set_trace(new_trace(options.get("trace")))
    draft.change_setup(state_version=options.get("state_version") or 1)
    _stage_goal(session, notes)


def _stage_goal(session: Session, notes: list[Note] | None) -> None:
    draft = session.draft
    options = session.options
    if options.get("goal") is not None:
        parts = content.read_user_content(session, options["goal"], "goal")
        draft.change_setup(goal=content.as_text(parts))
        draft.add_message(content.as_message(session, parts), USER)
    if notes is not None:
        start_from(session, notes)


def check_same_goal(session: Session) -> None:
    given = session.options.get("goal")
    recorded = session.fold.setup.goal
    if given is None or recorded in (given, content.as_text(content.read_user_content(session, given, "goal"))):
        return
    raise other_goal(session.run.id, recorded)


def other_goal(id: str, recorded: str | None) -> UsageError:
    """The refusal of a goal that is not the one which the run has."""
    has = f"the goal {clip(recorded, 60)!r}" if recorded else "no goal"
    return UsageError(f"Run {id} has {has}. Use a new id for a new goal, or send it as a message.")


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
    options = session.options
    setup = session.fold.setup
    budget = _budget(session)
    system = options.get("system")
    hold_repeats = options.get("hold_repeats")
    session.draft.change_setup(
        system=setup.system if system is None else freeze(system, "system"),
        dialect=_dialect(session),
        turn_budget=budget.turns,
        token_budget=budget.tokens,
        cost_budget=budget.cost,
        deadline=time.time() + budget.seconds if budget.seconds else None,
        hold_repeats=setup.hold_repeats if hold_repeats is None else bool(hold_repeats),
        versions=_versions(session),
        options=extensions.with_entries(setup, freeze(options.get("_recorded", {}), "options")),
        metadata=setup.metadata | freeze(dict(options.get("metadata") or {}), "metadata"),
    )
    if window := options.get("context_window"):
        session.draft.extend(extensions.WINDOW, window)
    _migrate(session)
    for rule in options.get("rules") or ():
        WorkingNotes(session).pin(rule)


def _budget(session: Session) -> Budget:
    """The limits that were submitted stay, unless someone who resumes the run by name gives others."""
    given = session.options.get("budget") or Budget()
    submitted = (extensions.SUBMITTED.of(session.fold.setup) or {}).get("limits")
    if not submitted:
        return given
    own = {name: limit for name, limit in asdict(given).items() if limit is not None}
    if session.driver.is_worker:
        return Budget(**own | submitted)
    return Budget(**submitted | own)


def _dialect(session: Session) -> str | None:
    """Once a model has spoken, only a handover changes it."""
    recorded = session.fold.setup.dialect
    if recorded and MODEL in session.fold.origins:
        return recorded
    return session.options.get("dialect") or recorded


def _versions(session: Session) -> dict[str, str]:
    recorded = session.fold.setup.versions
    policy = session.options.get("policy")
    ours = {"format": recorded.get("format", str(FIRST_FORMAT)), "policy": repr(policy) if policy else "every step"}
    given = {str(name): str(version) for name, version in (session.options.get("versions") or {}).items()}
    return recorded | ours | given


def _migrate(session: Session) -> None:
    stored = session.fold.setup.state_version
    wanted = session.options.get("state_version") or 1
    migrations = session.options.get("migrations") or {}
    differs = f"Run {session.run.id} has state version {stored}, and this program has state version {wanted}"
    if stored > wanted:
        raise WaypostError(f"{differs}. Resume it with the newer program.")
    if missing := [version for version in range(stored, wanted) if version not in migrations]:
        raise WaypostError(f"{differs}. Pass migrations={{{missing[0]}: function}} to take it to {missing[0] + 1}.")
    state = session.draft.state
    for version in range(stored, wanted):
        state = _migrated(state, version, migrations[version])
    replace_in_place(session.draft.state, state)
    session.draft.change_setup(state_version=wanted)


def _migrated(state: dict[Any, Any], version: int, migration: Callable[[dict[Any, Any]], Any]) -> dict[Any, Any]:
    try:
        changed = migration(state)
    except Exception as error:
        raise WaypostError(
            f"The migration from state version {version} failed: {describe(error)}. Correct it."
        ) from error
    if changed is None:
        return state
    if not isinstance(changed, dict):
        raise WaypostError(
            f"The migration from state version {version} gave a {type(changed).__name__}. Return a dict."
        )
    return changed


def close_session(session: Session, error: BaseException | None) -> None:
    """Commit what is staged; or, after an error, drop it as a crash would and record the reason."""
    if session.is_inherited:  # the run, its lease and its folder are the parent process's
        return
    if isinstance(error, SystemExit) and not error.code:
        error = None
    with session.lock:
        session.guests.are_welcome = False
        try:
            if session.closed:
                return
            if error is None:
                _commit_the_rest(session)
                hold_forgotten_effects(session)
            else:
                _record_stop(session, error)
            if session.fold.progress.status == "waiting":
                with contextlib.suppress(WaypostError):  # they stay in the inbox, for the next owner
                    take_decisions(session)
            if isinstance(error, RunWaiting) and error.run == session.run.id:
                error.seq = session.seq
        finally:
            if session.running and not session.closed:  # on other threads
                with contextlib.suppress(WaypostError):
                    _leave_calls_with(session, session.storage.leases.presence.id)
            session.closed = True
            if session.workspace:
                session.workspace.close()
            session.storage.leases.release(session.lease)
            tell("close", session, error)


def _commit_the_rest(session: Session) -> None:
    workspace = session.workspace
    try:
        if workspace and not session.running:
            workspace.distrust_shortcuts()
            session.snapshot()
        if _has_unsaved_work(session):
            session.commit("close", files=False)
        if workspace:
            workspace.save_cache()
    except WaypostError as failure:
        _record_stop(session, failure)
        raise


def _has_unsaved_work(session: Session) -> bool:
    progress = session.fold.progress
    if progress.status in ("failed", "paused", "queued") and session.fold.answer() is not None:
        return True  # it has finished, and its status has yet to say so
    if not session.draft.is_empty() or session.draft.marks or progress.tree != session.draft.saved_tree:
        return True
    return bool(unsaved_in_git(session))


def _record_stop(session: Session, error: BaseException) -> None:
    """Best effort: the store may be the very thing that failed, and the first error is the one to report."""
    last = session.fold.last.kind
    if isinstance(error, RunPaused | RunBusy) and last in ("hold", "pause"):
        return
    if isinstance(error, RunWaiting) and (last == "hold" or (last == "pause" and error.run != session.run.id)):
        return
    with contextlib.suppress(Exception):
        if isinstance(error, Exception):
            _record_error(session, error)
        else:
            _record_interruption(session, error)


def _record_error(session: Session, error: Exception) -> None:
    session.reload()
    reason = f"{describe(error, session.secrets.hide):.2000}"
    if not isinstance(error, RunWaiting | RunPaused):
        will_retry = session.driver.is_retried
        session.commit("failure", files=False, status="queued" if will_retry else "failed", reason=reason)
    elif isinstance(error, RunPaused) or error.run != session.run.id:  # it came out of a tool
        session.commit("pause", files=False, status="paused", reason=reason)
    elif session.fold.progress.status not in ("waiting", "sleeping"):  # the hold is one that an earlier owner committed
        session.commit("hold", files=False)


def _record_interruption(session: Session, error: BaseException) -> None:
    """Ctrl-C, SIGTERM or a cancelled task. A whole step that is staged is kept."""
    if not session.draft.is_at_boundary():
        if session.fold.last.kind == "pause" and session.draft.is_empty():
            return
        session.reload()
    if session.fold.progress.status == "done" and session.draft.is_empty():
        return
    cause = session.stop.reason or session.stop.signal_name or type(error).__name__
    session.commit("pause", files=False, status="paused", reason=f"stopped by {cause}")


@contextlib.contextmanager
def borrowed(
    store: AnyStore, id: str, purpose: Purpose, *, seen: int | None = None, **options: Unpack[RunOptions]
) -> Iterator[Session]:
    """Own a run for one operation, which makes its own commits. With `seen`, only if that is its latest SEQ."""
    session = open_session(store, id, options, purpose, check=lambda opened: check_seen(opened, seen))
    try:
        yield session
        if session.workspace:
            session.workspace.save_cache()
    finally:
        session.closed = True
        close_session(session, None)
