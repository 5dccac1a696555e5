"""Opening the child of a `delegate` call."""

from __future__ import annotations

from collections.abc import Callable

from waypost._base.errors import UsageError
from waypost._journal.extensions import CHILD
from waypost._runs.access import AnyStore, with_more_secrets
from waypost._runs.children.folders import ChildFolder, FolderUse, borrow, folder_use, fork_files
from waypost._runs.lifecycle import close_session, open_session
from waypost._runs.options import RunOptions, check_options
from waypost._runs.session.relatives import Relatives, ancestors, report_spending
from waypost._runs.session.session import Session

MOST_DEPTH = 8


def open_child(
    parent: Session,
    call_id: str,
    given: RunOptions,
    *,
    folder: FolderUse | None = None,
    secrets: dict[str, str] | None = None,
    check: Callable[[Session], None] | None = None,
) -> Session:
    """Create the call's child, or resume it. It keeps out its parent's secrets, and these further `secrets`."""
    check_options(given)
    with parent.lock:
        parent.check_open()
        pending = parent.draft.pending(call_id)
        if pending is None or not pending.child or call_id not in parent.running:
            raise UsageError("A child can be opened only while its `delegate` call is running.")
        if len(list(ancestors(parent))) >= MOST_DEPTH:
            raise UsageError(
                f"Run {parent.run.id} is {MOST_DEPTH} levels down, which is the limit. It must do this itself."
            )
        store: AnyStore = with_more_secrets(parent.memos[Relatives].store, secrets or {})
        use = folder_use(parent, folder, given.get("workspace"))
        options = _options(parent, given, pending.key)
        parent.storage.catalog.add_child(parent.run, pending.child, parent.seq)

    def link(child: Session) -> None:
        if check:
            check(child)
        child.parent = parent
        child.driver.event_loop = parent.driver.event_loop
        child.driver.is_worker = parent.driver.is_worker

    policy = ChildFolder(is_ahead=True)
    if use == "borrow":
        lent, policy = borrow(parent, call_id)
        options |= lent
    child = open_session(store, pending.child, options, policy=policy, check=link)
    try:
        if use == "fork":
            fork_files(parent, child)
    except BaseException as error:
        close_session(child, error)
        raise
    report_spending(child)
    with parent.lock:
        parent.memos[Relatives].children[call_id] = child
        parent.draft.drop_copies_of_holds(call_id)  # it is at work again, and its holds are copied afresh when it stops
    child.stop.reason = child.stop.reason or parent.stop.reason
    return child


def _options(parent: Session, given: RunOptions, key: str) -> RunOptions:
    options: RunOptions = {
        "deps": parent.options.get("deps"),
        "linger": parent.options.get("linger"),
        "owner": parent.options.get("owner"),
        "hold_repeats": parent.fold.setup.hold_repeats,
        "trace": parent.fold.trace,
        "wait": parent.storage.leases.seconds,  # for an owner that has lost the parent, and is yet to lose the child
    }
    options.update(given)
    options["_recorded"] = given.get("_recorded", {}) | CHILD.entry(key)
    return options
