"""`Store`: where runs live. Each method loads its machinery at first use, so that opening a store stays quick."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, Unpack

from waypost._base import faults
from waypost._base.errors import RunBusy, UsageError
from waypost._base.secrets import SecretSource, registered
from waypost._journal.reader import Journal, Span
from waypost._runs.options import POLL_SECONDS, UNSET, Path, RunOptions, check_id, check_positive, one_verdict
from waypost._runs.upkeep import Upkeep
from waypost._storage import Storage

if TYPE_CHECKING:
    from waypost._runs.lifecycle import Purpose
    from waypost._runs.log import Checkpoint, RunInfo
    from waypost._runs.run import Run
    from waypost._runs.session import Session
    from waypost._runs.views import RunView

STATUSES = ("running", "interrupted", "waiting", "paused", "failed", "done")


class Store(Upkeep):
    """A folder of runs: `location`, else `$WAYPOST_STORE`, else the user's data folder. Threads may share one.

    Args:
        secrets: Values to keep out of the store, by name; or the path of a `.env` file. Provider keys in
            the environment always count.
        lease_seconds: How long a run stays with an owner that has gone silent but cannot be proved dead.
    """

    def __init__(
        self, location: Path | None = None, *, secrets: SecretSource | None = None, lease_seconds: float | None = None
    ) -> None:
        check_positive("lease_seconds", lease_seconds := _lease_seconds(lease_seconds))
        self._secrets = registered(secrets)
        if faults.trial:  # a crash test must never reach a real store, whichever the program names
            from waypost._runs import auditing

            location = os.path.join(faults.trial, "store")
            auditing.start()
        self._storage = Storage(location, lease_seconds)
        self._journal = Journal(self._storage.catalog)

    def __repr__(self) -> str:
        return f"<Store {self.location}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def location(self) -> str:
        return self._storage.location

    def close(self) -> None:
        """Let go of the store, and of any run still open in it."""
        self._storage.close()

    def run(self, id: str, **options: Unpack[RunOptions]) -> Run:
        """Create the run, or resume it, and own it until it is closed.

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
            owner: Your name in the run's vector clock; `user@host` by default.
            trace: A W3C trace id or `traceparent` for a new run.
            versions: Further versions for checkpoints to record.
            metadata: Plain data to keep with the run, merged by key.
            context_window: The model's window in tokens. With it, the run hands over at 70%.
            handover_turns: Hand over after this many turns in one context.
            archive: A folder that gets STATE.md and the old context at each handover.
            rules: To pin: no handover cuts or rewords them.
            assumptions: What the run relies on, checked again when it has aged.
            start_from: A STATE.md that gives a new run its goal and working state.
        """
        from waypost._runs.lifecycle import open_session
        from waypost._runs.run import Run

        return Run(open_session(self._storage, self._secrets, id, options))

    def _borrow(self, id: str, purpose: Purpose, **options: Unpack[RunOptions]) -> AbstractContextManager[Session]:
        from waypost._runs.lifecycle import borrowed

        return borrowed(self._storage, self._secrets, id, options, purpose)

    def read(self, id: str, at: int | str | None = None) -> RunView:
        """The run at a SEQ, a label or `"turn:N"`; by default, at its latest checkpoint."""
        from waypost._runs.views import RunView

        run = self._storage.catalog.find(check_id(id))
        if at is None and (listed := self._storage.catalog.list_runs(id)):
            status = listed[0].status
            at = listed[0].seq
        else:
            status = None
        return RunView(self._storage, run, self._journal.locate(run, at), status)

    def runs(self, *, status: str | None = None) -> list[RunInfo]:
        """The runs, the most recently changed first."""
        from waypost._runs.log import RunInfo, moment

        if status not in (None, *STATUSES):
            raise UsageError(f"There is no status {status!r:.60}. Use one of {', '.join(STATUSES)}.")
        rows = (row for row in self._storage.catalog.list_runs() if status in (None, row.status))
        return [RunInfo(row.id, row.status, row.seq, row.turn, moment(row.time), row.title, row.cost) for row in rows]

    def log(self, id: str, *, after: int = 0) -> list[Checkpoint]:
        """The run's checkpoints, oldest first, those of abandoned branches too."""
        from waypost._runs.log import checkpoints

        run = self._storage.catalog.find(check_id(id))
        return list(
            checkpoints(self._journal, Span(run.number, max(after, 0) + 1, self._storage.catalog.head(run.number)))
        )

    def follow(self, id: str, *, after: int = 0) -> Iterator[Checkpoint]:
        """Checkpoints as they are committed. Ends when no process is at work on the run and all have been given."""
        while True:
            new, live = self._poll(id, after)
            yield from new
            after = new[-1].seq if new else after
            if not live:
                return
            time.sleep(POLL_SECONDS)

    def _poll(self, id: str, after: int) -> tuple[list[Checkpoint], bool]:
        live = self._storage.leases.is_owned(self._storage.catalog.find(check_id(id)).number)
        return self.log(id, after=after), live

    def resolve(
        self,
        id: str,
        call: str,
        *,
        done: Any = UNSET,
        retry: bool = False,
        failed: str | None = None,
        by: str | None = None,
        wait: float = 0,
    ) -> int:
        """Settle a call that is in doubt or a repeat: it is `done` with this result, may be retried, or `failed`.

        The checkpoint, whose SEQ is returned, records who said so: `by`, or else this user.
        """
        return self._judge(id, call, *one_verdict(done, retry, failed), by, wait)

    def approve(self, id: str, call: str, *, by: str | None = None, wait: float = 0) -> int:
        """Let a call that needs approval run when the run is next advanced."""
        return self._judge(id, call, "approve", None, by, wait)

    def deny(self, id: str, call: str, *, reason: str = "", by: str | None = None, wait: float = 0) -> int:
        """Refuse a call that needs approval. The model gets the reason."""
        return self._judge(id, call, "deny", reason, by, wait)

    def _judge(self, id: str, call: str, verdict: str, value: Any, by: str | None, wait: float) -> int:
        from waypost._runs import holds

        with self._borrow(id, "journal", wait=wait) as session:
            return holds.judge(session, call, verdict, value, by)

    def handover(self, id: str, *, archive: Path | None = None) -> int | None:
        """As `Run.handover`. If the run has an owner, ask it to hand over at its next turn, and return None."""
        from waypost._runs import handover

        try:
            with self._borrow(id, "journal", archive=archive) as session:
                return handover.on_demand(session)
        except RunBusy:
            view = self.read(id)
            handover.check_own_loop(id, view._fold.setup, "hand it over")
            self._storage.catalog.mark(view._point, handover.request_mark(view._fold.progress.context))
            return None


def _lease_seconds(given: float | None) -> float:
    if given is not None:
        return given
    try:
        return float(os.environ.get("WAYPOST_LEASE_SECONDS") or 30)
    except ValueError:
        raise UsageError("WAYPOST_LEASE_SECONDS is not a number. Give seconds, or unset it.") from None
