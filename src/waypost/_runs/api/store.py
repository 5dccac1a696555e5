"""`Store`: where runs live. Each method loads its machinery at first use, so that opening a store stays quick."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack

from waypost._base.errors import RunBusy, RunNotFound, UsageError
from waypost._base.lazy import lazy_module
from waypost._base.retry import POLL_SECONDS
from waypost._base.secrets import SecretSource, registered
from waypost._runs.access import fold_of, row_of, storage_of
from waypost._runs.api.history import History
from waypost._runs.api.reaching import Reaching
from waypost._runs.api.upkeep import Upkeep
from waypost._runs.harness import harness
from waypost._runs.options import UNSET, Path, Ruling, RunOptions, check_id, check_positive, one_ruling
from waypost._storage import Storage

if TYPE_CHECKING:
    from waypost._journal import reader
    from waypost._runs import lifecycle
    from waypost._runs.api import log as logs
    from waypost._runs.api import run as owned
    from waypost._runs.api import views
else:
    reader = lazy_module("waypost._journal.reader")
    lifecycle = lazy_module("waypost._runs.lifecycle")
    logs = lazy_module("waypost._runs.api.log")
    owned = lazy_module("waypost._runs.api.run")
    views = lazy_module("waypost._runs.api.views")

STATUSES = ("running", "interrupted", "waiting", "paused", "failed", "done", "sleeping", "queued")


class Store(History, Upkeep, Reaching):
    """A folder of runs: `location`, else `$WAYPOST_STORE`, else the user's data folder. Threads may share one.

    Args:
        secrets: Values to keep out of the store, by name; or the path of a `.env` file. Provider keys in
            the environment always count.
        lease_seconds: How long a run stays with an owner that has gone silent but cannot be proved dead.
    """

    def __init__(
        self, location: Path | None = None, *, secrets: SecretSource | None = None, lease_seconds: float | None = None
    ) -> None:
        lease_seconds = _lease_seconds(lease_seconds)
        check_positive("lease_seconds", lease_seconds)
        self._secrets = registered(secrets)
        self._storage = Storage(harness().store_location(location), lease_seconds)

    def __repr__(self) -> str:
        return f"<Store {self.location}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opened(self) -> Self:
        return self

    @property
    def location(self) -> str:
        """The store's folder or URL, without any password."""
        return self._storage.location

    def close(self) -> None:
        """Let go of the store, and of any run still open in it."""
        self._storage.close()

    def run(self, id: str, **options: Unpack[RunOptions]) -> owned.Run:
        """Create the run `id`, or resume it, and own it until it is closed.

        Args:
            goal: The first user message: text, or a list of text and `Media`. A run's goal cannot change.
            workspace: The folder to snapshot with every checkpoint. By default, the one that the run last used.
            system: The system prompt. It is journalled, and may change.
            dialect: `anthropic`, `openai` or `openai-responses`; else the first reply tells.
            deps: Reaches tools as `call.deps`. Never stored.
            wait: Seconds to wait for another owner to leave, before `RunBusy`.
            policy: When to commit, if not at every step.
            budget: Turns, tokens, dollars or seconds after which the run pauses.
            state_version: The version of your `state`'s layout, 1 by default.
            migrations: For each older version, a function that takes `state` to the next.
            differences: `keep` or `restore`, for a folder that differs from the checkpoint.
            hold_repeats: False lets this run repeat the outside effects of other branches, as rollouts do.
            owner: The name that your checkpoints record; `user@host` by default.
            trace: A W3C trace id or `traceparent` for a new run.
            versions: Further versions for checkpoints to record.
            metadata: Plain data to keep with the run, merged by key.
            context_window: The model's window in tokens. With it, the run hands over at 70%.
            handover_turns: Hand over after this many turns in one context.
            archive: A folder that gets STATE.md and the old context at each handover.
            rules: To pin: no handover cuts or rewords them.
            assumptions: What the run relies on, checked again when it has aged.
            start_from: A STATE.md that gives a new run its goal and working state.
            linger: A wait whose deadline is within this many seconds, 10 by default, is waited out in place.
            max_children: How many `delegate` calls of one reply run at once; 16 by default.
        """
        return owned.Run(lifecycle.open_session(self, id, options))

    def read(self, id: str, at: int | str | None = None) -> views.RunView:
        """The run `id` as of a checkpoint. `at` is a SEQ, a label or `"turn:N"`; by default it is the latest."""
        run = self._storage.catalog.find(check_id(id))
        listed = self._storage.catalog.list_runs(id)
        if at is None and listed:
            at = listed[0].seq
        point = self._journal.locate(run, at)
        if point.run != run.number:  # a fork's label or turn may be a checkpoint of its parent
            with contextlib.suppress(RunNotFound):
                run = self._storage.catalog.find(self._storage.catalog.name(point.run))
            listed = self._storage.catalog.list_runs(run.id) if run.number == point.run else []
        status = listed[0].status if listed and listed[0].seq == point.seq else None
        return views.RunView(self._storage, run, point, status)

    def runs(self, *, status: str | None = None, limit: int | None = None) -> list[logs.RunInfo]:
        """The runs, the most recently changed first: only those that have the `status`, and at most `limit`."""
        check_positive("limit", limit, whole=True)
        if status not in (None, *STATUSES):
            raise UsageError(f"There is no status {status!r:.60}. Use one of {', '.join(STATUSES)}.")
        listed = self._storage.catalog.list_runs(limit=None if status else limit)  # a status depends on the lease too
        return logs.run_infos([row for row in listed if status in (None, row.status)][:limit])

    def log(self, id: str, *, after: int = 0) -> list[logs.Checkpoint]:
        """The checkpoints of the run `id` beyond the SEQ `after`, oldest first, those of abandoned branches too."""
        run = self._storage.catalog.find(check_id(id))
        span = reader.Span(run.number, max(after, 0) + 1, self._storage.catalog.head(run.number))
        return list(logs.checkpoints(self._journal, span))

    def follow(self, id: str, *, after: int = 0) -> Iterator[logs.Checkpoint]:
        """As `log`, and then each new checkpoint as it is committed. It ends when no process has the run `id`."""
        while True:
            new, is_live = poll(self, id, after)
            yield from new
            if not is_live:
                return
            if new:
                after = new[-1].seq
            time.sleep(POLL_SECONDS)

    def resolve(
        self,
        id: str,
        call: str,
        *,
        done: Any = UNSET,
        retry: bool = False,
        failed: str | None = None,
        by: str | None = None,
        seen: int | None = None,
        wait: float = 0,
    ) -> int:
        """Settle a call of the run `id` that is in doubt or a repeat. Returns the SEQ of the checkpoint that does.

        Args:
            call: The call's id, from `open_calls`.
            done: It happened, with this result.
            retry: Run it.
            failed: It did not happen, for this reason, and is not to be run.
            by: Who says so; by default, this user.
            seen: The SEQ that they were shown. If the run has a later one, this raises `RunMoved`.
            wait: Seconds to wait for the run's owner to leave, before it is left in the run's inbox.
                The SEQ returned is then the one at which it was left. A call that is no hold raises `RunBusy`.
        """
        return self._judge(id, call, *one_ruling(done, retry, failed), by, seen, wait)

    def approve(self, id: str, call: str, *, by: str | None = None, seen: int | None = None, wait: float = 0) -> int:
        """Let a `call` that needs approval run when the run `id` is next advanced. The rest is as for `resolve`."""
        return self._judge(id, call, "approve", None, by, seen, wait)

    def deny(
        self, id: str, call: str, *, reason: str = "", by: str | None = None, seen: int | None = None, wait: float = 0
    ) -> int:
        """Refuse a `call` that needs approval. The model gets the `reason`. The rest is as for `resolve`."""
        return self._judge(id, call, "deny", reason, by, seen, wait)

    def _judge(
        self, id: str, call: str, ruling: Ruling, value: Any, by: str | None, seen: int | None, wait: float
    ) -> int:
        from waypost._runs.children.decisions import Verdict, rule

        return rule(self, id, call, Verdict(ruling, value, by), seen, wait)

    def handover(self, id: str, *, archive: Path | None = None) -> int | None:
        """As `Run.handover`. If the run `id` has an owner, ask it to hand over at its next turn, and return None.

        `archive` is a folder that gets STATE.md and the old context.
        """
        from waypost._runs.handover import trigger
        from waypost._runs.inbox.posting import request_handover
        from waypost._runs.session.driver import loop_policy_for

        try:
            with lifecycle.borrowed(self, id, "journal", archive=archive) as session:
                return trigger.on_demand(session)
        except RunBusy:
            view = self.read(id)
            fold = fold_of(view)
            loop_policy_for(fold.setup).check_may(id, "hand it over")
            request_handover(self._storage, row_of(view), fold.progress.context)
            return None


def poll(store: Store, id: str, after: int) -> tuple[list[logs.Checkpoint], bool]:
    """A run's new checkpoints, and whether more may come."""
    storage = storage_of(store)
    is_live = storage.leases.is_owned(storage.catalog.find(check_id(id)).number)
    return store.log(id, after=after), is_live


def _lease_seconds(given: float | None) -> float:
    if given is not None:
        return given
    try:
        return float(os.environ.get("WAYPOST_LEASE_SECONDS") or 30)
    except ValueError:
        raise UsageError("WAYPOST_LEASE_SECONDS is not a number. Give seconds, or unset it.") from None
