"""An *order* is what an agent's run is submitted with. It is recorded in the run, for any worker to read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any, cast

from msgspec import Struct

from waypost._agent.models import Provider
from waypost._base.errors import RunBusy, RunNotFound, UsageError
from waypost._base.values import freeze
from waypost._journal.extensions import COMMAND, CommandSettings
from waypost._runs.access import row_of, session_of, setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.api.working import WorkingState
from waypost._runs.inbox.posting import secrets_in
from waypost._runs.inbox.taking import lift_cancels, take_inbox
from waypost._runs.lifecycle import borrowed, other_goal
from waypost._runs.options import Path, RunOptions, check_id, check_options, check_positive
from waypost._runs.session.driver import loop_policy_for
from waypost._runs.worker.submitting import refuse_child
from waypost._storage.catalog import RunRow

_SEED_WAIT_SECONDS = 60  # for others who are submitting from the same folder


class Order(Struct, frozen=True, kw_only=True):
    """The arguments of `Fleet.submit`, which describes them."""

    goal: str | None
    workspace: Path | None
    baseline: str | None
    system: Any
    rules: Sequence[str]
    message: str | None
    message_key: str | None
    settings: CommandSettings


def checked_settings(
    model: str | None,
    max_turns: int | None,
    max_tokens: int | None,
    max_cost: float | None,
    context_window: int | None,
    handover_turns: int | None,
) -> CommandSettings:
    """Those that are given."""
    if model is not None:
        Provider(str(model))
    limits = {"max_turns": max_turns, "max_tokens": max_tokens}
    limits |= {"context_window": context_window, "handover_turns": handover_turns}
    for name, limit in limits.items():
        check_positive(name, limit or None, whole=True)
    check_positive("max_cost", max_cost or None)
    settings = {**limits, "max_cost": max_cost, "model": model}
    return cast(CommandSettings, {name: value for name, value in settings.items() if value is not None})


def check_order(id: str, order: Order) -> None:
    check_id(id)
    check_options({"goal": order.goal, "rules": order.rules})
    if order.message is not None and not (isinstance(order.message, str) and order.message.strip()):
        raise UsageError("The message is empty, or is not text. Say something.")


def record_order(store: Store, id: str, order: Order) -> RunRow:
    """Create the run if it is new, give it the order's settings and message, and take back any cancel."""
    goal = order.goal
    try:
        view = store.read(id)
    except RunNotFound:
        if goal is None:
            raise
        _create(store, id, order)
        view = store.read(id)
    loop_policy_for(setup_of(view)).check_may(id, "give it to the workers")
    refuse_child(storage_of(store), row_of(view))
    if goal is not None and view.goal not in (goal, secrets_in(store).hide(goal)):
        raise other_goal(id, view.goal)
    _change_settings(store, view, order)
    lift_cancels(storage_of(store), row_of(view).number)
    if order.message is not None:
        store.send(id, order.message, order.message_key)
        with contextlib.suppress(RunBusy), borrowed(store, id, "journal") as session:
            take_inbox(session)
    return row_of(view)


def _create(store: Store, id: str, order: Order) -> None:
    seed = order.workspace
    options: RunOptions = {"goal": order.goal, "system": order.system, "rules": order.rules}
    options["_recorded"] = COMMAND.entry(order.settings)
    if order.baseline is not None:
        from waypost._episodes.opening import open_episode

        if seed is not None:
            raise UsageError("An episode starts with its baseline's files. Give a baseline or a workspace.")
        open_episode(store, id, options, order.baseline, start=False).close()
        return
    if seed is not None and not os.path.isdir(os.path.expanduser(seed)):
        raise UsageError(f"The workspace {os.fspath(seed)} is not a folder. Name the folder of the first files.")
    options |= {"workspace": seed, "wait": _SEED_WAIT_SECONDS if seed else 0}
    with store.run(id, **options) as run:
        storage_of(store).leases.leave_folder(session_of(run).lease)


def _change_settings(store: Store, view: RunView, order: Order) -> None:
    hide = secrets_in(store).hide
    system = view.system if order.system is None else hide(freeze(order.system, "system"))
    recorded = COMMAND.of(setup_of(view)) or {}
    has_new_rules = any(hide(rule) not in view.working.rules for rule in order.rules)
    if recorded | order.settings == recorded and system == view.system and not has_new_rules:
        return
    with borrowed(store, view.id, "journal") as session:
        session.draft.change_setup(system=system)
        session.draft.extend(COMMAND, (COMMAND.of(session.fold.setup) or {}) | order.settings)
        for rule in order.rules:
            WorkingState(session).pin(rule)
        if session.draft.changes_setup():
            session.commit("resume", files=False)
