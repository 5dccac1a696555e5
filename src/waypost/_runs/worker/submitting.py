"""Giving a run to the workers of a queue, and taking it from them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from waypost._base.errors import RunBusy, RunNotFound, UsageError
from waypost._base.values import freeze
from waypost._dialects.intake import user_parts
from waypost._journal.extensions import SUBMITTED, Submission
from waypost._journal.records import Setup
from waypost._runs import lifecycle
from waypost._runs.access import AnyStore, journal_of, storage_of
from waypost._runs.due import open_children
from waypost._runs.folder.attach import attach
from waypost._runs.inbox.posting import post, secrets_in
from waypost._runs.inbox.taking import lift_cancels
from waypost._runs.options import Budget, RunOptions, check_id, check_options
from waypost._runs.session import content
from waypost._runs.session.session import Session
from waypost._runs.session.stopping import CANCELLED
from waypost._storage import Storage
from waypost._storage.catalog import Point, RunRow

_RACE_SECONDS = 5  # for another process that is submitting the same new run


def check_queue(queue: str) -> str:
    if not (isinstance(queue, str) and re.fullmatch(r"\w[\w .-]{0,99}", queue)):
        raise UsageError(f"{queue!r:.60} cannot name a queue. Use up to 100 letters, digits, spaces and any of '_.-'.")
    return queue


def submit(store: AnyStore, id: str, queue: str | None, options: RunOptions) -> None:
    """`options` may give a new run its goal, metadata, budget and the like, and change an old one's last two."""
    storage = storage_of(store)
    check_id(id)
    queue = check_queue((queue_of(storage, id) or "default") if queue is None else queue)
    check_options(options)
    if not isinstance(options.get("metadata") or {}, Mapping):
        raise UsageError(f"metadata is {options['metadata']!r:.60}. Give a dict.")
    storage.check_may_wait()
    try:
        session = lifecycle.open_session(store, id, options, "submit")
    except RunBusy:
        if _exists(storage, id):
            _submit_while_at_work(store, storage.catalog.find(id), queue, options)
            return
        session = lifecycle.open_session(store, id, options | {"wait": _RACE_SECONDS}, "submit")
    try:
        _submit_as_owner(session, queue)
    finally:
        session.closed = True
        lifecycle.close_session(session, None)


def queue_of(storage: Storage, id: str) -> str | None:
    """None unless there is such a run, and it has been submitted."""
    with contextlib.suppress(RunNotFound):
        return storage.catalog.schedule.queue_of(storage.catalog.find(id).number)
    return None


def _exists(storage: Storage, id: str) -> bool:
    with contextlib.suppress(RunNotFound):
        return bool(storage.catalog.find(id))
    return False


def _limits(setup: Setup, options: RunOptions) -> dict[str, Any]:
    earlier = (SUBMITTED.of(setup) or {}).get("limits", {})
    given = asdict(options.get("budget") or Budget())
    return earlier | {name: limit for name, limit in given.items() if limit is not None}


def _submit_as_owner(session: Session, queue: str) -> None:
    draft = session.draft
    setup = session.fold.setup
    is_new = not session.seq
    refuse_child(session.storage, session.run)
    submission: Submission = SUBMITTED.of(setup) or {"is_unopened": is_new}
    limits = _limits(setup, session.options)
    if is_new:
        lifecycle.stage_creation(session, None)
        lifecycle.configure(session)
        attach(session)
    else:
        lifecycle.check_same_goal(session)
        metadata = session.secrets.hide(freeze(dict(session.options.get("metadata") or {}), "metadata"))
        if not submission.get("is_unopened") and session.fold.progress.status != "failed":
            _check_same_values(session.run.id, setup.metadata, metadata)
        draft.change_setup(metadata=setup.metadata | metadata)
    draft.extend(SUBMITTED, submission | {"limits": limits})
    status = session.fold.progress.status
    is_stopped = status in ("active", "paused", "failed")
    if not (is_stopped or draft.changes_setup()):
        _enqueue(session.storage, session.run, queue)
        return
    draft.count_step()
    draft.add_write(lambda _: _enqueue(session.storage, session.run, queue))
    reason = f"submitted to the queue {queue}"
    session.commit(
        "create" if is_new else "submit", files=False, status="queued" if is_stopped else status, reason=reason
    )


def _check_same_values(id: str, recorded: dict[str, Any], given: dict[str, Any]) -> None:
    """A replay would go on with the new value from effects that were made with the old."""
    for key, value in given.items():
        if recorded.get(key, value) != value:
            raise UsageError(f"Run {id} has begun with other metadata for {key!r:.60}. Use a new id, or send a signal.")


def _submit_while_at_work(store: AnyStore, run: RunRow, queue: str, options: RunOptions) -> None:
    """Repeating a submission must not fail because a worker has just taken the run up."""
    storage = storage_of(store)
    refuse_child(storage, run)
    setup = journal_of(store).fold(Point(run.number, storage.catalog.head(run.number))).setup
    hide = secrets_in(store).hide
    goal = options.get("goal")
    if goal is not None and setup.goal != hide(content.as_text(user_parts(goal, "goal", setup.dialect))):
        raise lifecycle.other_goal(run.id, setup.goal)
    metadata = setup.metadata | hide(freeze(dict(options.get("metadata") or {}), "metadata"))
    if metadata != setup.metadata or _limits(setup, options) != _limits(setup, {}):
        raise RunBusy(f"Run {run.id} is running, so its metadata and limits cannot change now. Cancel it first.")
    _enqueue(storage, run, queue)


def refuse_child(storage: Storage, run: RunRow) -> None:
    if tie := storage.catalog.children.tie_of(run.number):
        root = storage.catalog.name(tie.root)
        raise UsageError(f"Run {run.id} is a child, which only its parent's call carries on. Submit {root}.")


def _enqueue(storage: Storage, run: RunRow, queue: str) -> None:
    def enqueue() -> None:
        storage.allow_waits()
        storage.catalog.schedule.add(run.number, queue)
        lift_cancels(storage, run.number)

    storage.transaction(enqueue, scope=())


def cancel(store: AnyStore, id: str) -> bool:
    """False if the run had nothing left to do, or was cancelled already."""
    storage = storage_of(store)
    run = storage.catalog.find(check_id(id))
    progress = journal_of(store).progress(Point(run.number, storage.catalog.head(run.number)))
    if progress.finished or (progress.status == "done" and not _may_go_on(storage, run)):
        return False
    is_new = post(storage, run, "cancel", lambda: None, "cancel")
    record_cancel(store, id)
    for child in open_children(progress):
        with contextlib.suppress(RunNotFound):
            cancel(store, child)
    return is_new


def _may_go_on(storage: Storage, run: RunRow) -> bool:
    return storage.leases.is_owned(run.number) or bool(storage.inbox.kinds(run.number))


def record_cancel(store: AnyStore, id: str) -> None:
    """Have the journal say that the run is paused. An owner that is at work does that itself."""
    with contextlib.suppress(RunBusy), lifecycle.borrowed(store, id, "journal") as session:
        is_cancelled = "cancel" in session.storage.inbox.kinds(session.run.number)
        if is_cancelled and session.fold.progress.status not in ("paused", "done", "failed"):
            session.commit("pause", files=False, status="paused", reason=CANCELLED)
