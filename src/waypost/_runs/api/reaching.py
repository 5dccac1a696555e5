"""The methods of `Store` that reach a run without owning it, and that give runs to workers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from waypost._runs.api.parts import StorePart
from waypost._runs.options import Budget, Content, Path, RunOptions


class Reaching(StorePart):
    def send(self, id: str, content: Content, key: str | None = None) -> bool:
        """Leave a user message in the inbox of the run `id`, whether or not it is at work.

        `content` is text, or a list of text and `Media`. False if a message with this `key` has been sent before.
        """
        from waypost._runs.inbox.posting import send

        return send(self, id, content, key)

    def signal(self, id: str, name: str, data: Any = None, key: str | None = None) -> bool:
        """Leave plain `data` for the run `id`, which keeps it until it comes to `wait_for(name)`.

        False if a signal with this `name` and `key` has been sent before.
        """
        from waypost._runs.inbox.posting import signal

        return signal(self, id, name, data, key)

    def cancel(self, id: str) -> bool:
        """Have the run `id` and its children pause at their next safe points.

        Workers then leave it alone, until it is submitted again or opened by name.
        False if it had nothing left to do, or was cancelled already.
        """
        from waypost._runs.worker.submitting import cancel

        return cancel(self, id)

    def submit(
        self,
        id: str,
        *,
        queue: str | None = None,
        goal: Content | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Budget | None = None,
        workspace: Path | None = None,
        system: Any = None,
        rules: Sequence[str] | None = None,
        dialect: str | None = None,
    ) -> None:
        """Give the run `id` to the workers of `queue`, after creating it if it is new. Repeating this adds nothing.

        It also takes back a cancel, and has a run that is paused or has failed tried again.

        Args:
            queue: By default the one that it has, or else `"default"`.
            goal: As for `run`, like `workspace`, `system`, `rules` and `dialect`. Only a new run takes these.
            metadata: Plain data for the handler, merged by key. A value cannot change while the run is under way.
            budget: Limits that stay, whatever the handler gives.
        """
        from waypost._runs.worker.submitting import submit

        options: RunOptions = {"goal": goal, "metadata": metadata, "budget": budget, "workspace": workspace}
        options |= {"system": system, "rules": rules, "dialect": dialect}
        submit(self, id, queue, options)

    def work(
        self,
        handler: Callable[[str], Any],
        *,
        queue: str = "default",
        slots: int = 16,
        until_idle: bool = False,
        on_hold: Callable[[str], Any] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        """Call `handler(id)`, sync or async, for each run of `queue` that is due, until SIGTERM or Ctrl-C.

        The handler opens the run. If five tries make no progress, the run has failed.

        Args:
            slots: How many runs to work on at once, each on a thread.
            until_idle: Return once nothing is due.
            on_hold: Called with a run's id, at least once, when it starts to need a person.
            stop: Set it, from any thread, to stop as for a signal: runs are handed back at their next safe points.
        """
        from waypost._runs.worker.embedded import Worker, draining_on_signals

        worker = Worker(self, handler, on_hold, queue, slots)
        stop = stop or threading.Event()
        with draining_on_signals(stop):
            worker.work(stop, until_idle=until_idle)
