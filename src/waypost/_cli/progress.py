"""A run's events on standard error: live in a terminal, plain lines in a pipe."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from waypost._base.errors import OpenCall
from waypost._base.text import clip, printable
from waypost._cli.app import say

if TYPE_CHECKING:
    from rich.live import Live
    from rich.text import Text

    from waypost._agent.events import Event


def spell_call(call: OpenCall, limit: int = 200) -> str:
    text = json.dumps(call.args, ensure_ascii=False, default=repr)
    return f"{call.tool} {text if len(text) <= limit else text[: limit - 1] + '…'}"


def _line(event: Event) -> str | None:
    if event.kind == "start":
        return f"run {event.text}: " + (f"resuming after turn {event.turn}" if event.turn else "starting")
    if event.kind == "call" and event.call:
        return f"turn {event.turn}: {spell_call(event.call)}"
    if event.kind in ("result", "error"):
        return f"  {'→' if event.kind == 'result' else 'error:'} {clip(event.text, 160)}"
    if event.kind == "discard":
        return f"turn {event.turn}: a partial reply was discarded: {event.text}"
    return event.text if event.kind in ("notice", "handover") else None


class _Status:
    """The last line of a terminal: what is going on now, and for how long."""

    def __init__(self) -> None:
        self._begin("opening")

    def _begin(self, doing: str) -> None:
        self.doing = doing
        self.text = ""
        self.since = time.monotonic()

    def hear(self, event: Event) -> None:
        if event.kind == "text":
            self.text = (self.text + event.text)[-400:]
            return
        doing = event.call.tool if event.kind == "call" and event.call else "the model"
        self._begin(f"turn {event.turn} · {doing}")

    def __rich__(self) -> Text:
        from rich.text import Text

        tail = " ".join(self.text.split())[-70:]
        line = printable(f"{self.doing} · {time.monotonic() - self.since:.0f} s  {tail}")
        return Text(line, style="dim", no_wrap=True, overflow="ellipsis")


class Progress:
    """Shows one opening of a run."""

    def __init__(self) -> None:
        self.has_started = False
        self._status = _Status()
        self._live: Live | None = None
        self._reply: Event | None = None  # held back: the last reply is the answer, which goes to standard output
        self._last_call = ""

    def show(self, events: Iterable[Event]) -> list[Event]:
        """Report the events, and return those that ended the run."""
        ending = []
        self._start_status_line()
        try:
            for event in events:
                self.has_started = True
                self._status.hear(event)
                if event.kind in ("done", "waiting", "paused"):
                    ending.append(event)
                else:
                    self._report(event)
        finally:
            self._stop_status_line()
        return ending

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Take the status line away, which would otherwise be redrawn over a question."""
        self._stop_status_line()
        yield
        self._start_status_line()

    def _start_status_line(self) -> None:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self._live = Live(self._status, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._live.start(refresh=True)
            self._live.console.show_cursor()  # or a kill would leave the terminal without one

    def _stop_status_line(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _report(self, event: Event) -> None:
        if event.kind == "reply":
            self._reply = event
            return
        if event.kind == "call" and event.call:
            if event.call.id == self._last_call:  # it comes again once it has been approved
                return
            self._last_call = event.call.id
        line = _line(event)
        if not line:
            return
        with contextlib.suppress(OSError):  # a closed pipe must not end the run
            if self._reply and self._reply.text.strip():
                say(f"turn {self._reply.turn}: {clip(self._reply.text, 600)}", error=True)
            say(line, error=True)
        self._reply = None
