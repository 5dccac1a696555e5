"""One start of a wrapped agent, from opening its run to the checkpoint after its end."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from waypost._base.errors import RunPaused, UsageError, warn
from waypost._gateway import Gateway, Recorder
from waypost._gateway.replay import Replay
from waypost._runs.access import AnyStore
from waypost._runs.session.session import Session
from waypost._runtimes.orphans import TAG, end_tagged
from waypost._runtimes.scratch import scratch_in
from waypost._wrap import sandbox
from waypost._wrap.briefing import Briefing, brief
from waypost._wrap.habits import WrappedHabits
from waypost._wrap.opening import Order, check_program, owned, profile_in, put_first_files_back, queue_message
from waypost._wrap.process import Program
from waypost._wrap.profile import Start
from waypost._wrap.reminder import REMINDER_FILE
from waypost._wrap.session_files import SessionFile, saved_session

_SILENCE_SECONDS = 60
_LOOK_AROUND_SECONDS = 0.5
_NO_REQUEST = (
    "No request for a model has reached the gateway, so no conversation and no step is saved: only the files, at "
    "the start and the end. If the program has a model, it takes its base URL from elsewhere: write it a profile."
)


class Ending(NamedTuple):
    exit_code: int  # as a shell gives it
    can_resume: bool
    has_run: bool = True  # False if the run had finished, and there was nothing to tell its agent


def wrap(store: AnyStore, order: Order, *, was_done: bool, on_start: Callable[[Session], None]) -> Ending:
    """Raises `RunPaused` at a budget, a deadline, a cancel or SIGTERM."""
    with owned(store, order) as session, scratch_in(session.storage.folder) as scratch:
        wrapping = _Wrapping(session, order, scratch)
        queue_message(session, order.message)
        if was_done and not (session.fold.undelivered() or wrapping.profile.is_interactive() or order.replay):
            session.commit("close", files=False, status="done")
            return Ending(0, wrapping.profile.has_sessions, has_run=False)
        return wrapping.run(on_start)


class _Wrapping:
    def __init__(self, session: Session, order: Order, scratch: Path) -> None:
        assert session.workspace
        self._session = session
        self._order = order
        self._folder = session.workspace.path
        self.profile = profile_in(self._folder, order.settings)
        check_program(self.profile)
        self._scratch = scratch / "given"
        self._scratch.mkdir()
        (self._scratch / REMINDER_FILE).touch()
        self._sandbox: sandbox.Sandbox | None = None
        self._environment = _environment_outside()
        home = scratch / "home" if self.profile.invocation.is_sealed else None
        if home:
            home.mkdir()
            settings = order.settings
            self._sandbox = sandbox.Sandbox(
                session.storage.folder, self._folder, self._scratch, home, settings.get("mount", [])
            )
            self._environment = sandbox.environment_inside(os.environ, settings.get("env", []), session.secrets)
            self._environment["HOME"] = str(home)
        self._environment |= {TAG: session.owner_tag, "PWD": str(self._folder)}
        self._file = None
        if self.profile.has_sessions:
            self._file = SessionFile(self.profile, self.profile.sessions_folder(self._environment), home)
        self._habits = WrappedHabits(self.profile, self._file, self._scratch)

    def run(self, on_start: Callable[[Session], None]) -> Ending:
        session = self._session
        start = self._prepare_session()
        replay = self._prepare_replay() if not self._file and session.fold.progress.turn else None
        recorder = Recorder(session, self._habits, keeps_replies=not self._file, replay=replay)
        with Gateway(recorder, self.profile.upstreams()) as gateway:
            program = self._program(gateway, start)
            on_start(session)
            if replay:
                put_first_files_back(session)
            exit_code = program.run(_Watch(program, recorder, self.profile.is_interactive()).look_around)
        if sys.platform != "linux":  # only there does the keeper inherit the agent's orphans
            end_tagged(session.owner_tag)
        if not recorder.requests and not self.profile.is_interactive():
            warn(_NO_REQUEST)
        elif not recorder.requests:
            warn("No request for a model reached the gateway, so no turn was saved.")
        if unsaved := self._habits.what_is_unsaved():
            warn(unsaved)
        if program.stopped_by:
            recorder.finish(-program.stopped_by, is_finished=False)
            stopped = f"Run {session.run.id} was stopped by {program.stopped_by.name}, and is saved."
            raise RunPaused(f"{stopped} {session.directions().carry_on()}")
        is_at_rest = not (self._file and (session.fold.progress.pending or session.fold.model_is_next()))
        recorder.finish(exit_code, is_finished=exit_code == 0 and is_at_rest)
        return Ending(exit_code if exit_code >= 0 else 128 - exit_code, self.profile.has_sessions and not unsaved)

    def _prepare_session(self) -> Start:
        """Put the agent's session in place, and say what it is to be told."""
        session = self._session
        start = Start(self._environment, str, self._scratch, None, is_resumed=False, message=None)
        if self._file is None:
            return start
        saved = saved_session(session)
        progress = session.fold.progress
        if saved is None and progress.turn > 1:
            raise UsageError(
                f"The agent's own session was not saved in run {session.run.id}, so it cannot go on from here. "
                f"The files are in place. Start a new run, and give it the output of `waypost state {session.run.id}`."
            )
        if saved is None:
            self._habits.briefing = self._first_briefing()
            resumed = None if self.profile.names_sessions else self._file.begin()
            return start._replace(session=resumed, message=self._habits.briefing.text() or None)
        resumed, content = self._file.put_back(session, saved)
        is_in_the_middle = bool(progress.pending) or session.fold.model_is_next()
        was_cut_short = saved.is_of_this_branch and is_in_the_middle
        self._habits.briefing = brief(session, self.profile, content, saved.folder, was_cut_short=was_cut_short)
        return start._replace(session=resumed, is_resumed=True, message=self._habits.briefing.text() or None)

    def _first_briefing(self) -> Briefing:
        """For an agent that has no session yet. Empty if its command is to run as it was typed."""
        session = self._session
        if not (session.fold.progress.inbox or session.fold.progress.turn):
            return Briefing()
        return brief(session, self.profile, b"", str(self._folder), task=self.profile.prompt())

    def _prepare_replay(self) -> Replay:
        if not (self._sandbox or self._order.replay):
            raise UsageError(
                f"The program of run {self._order.id} has no profile, so it can only be started afresh and served the "
                "recorded replies. That would run its commands again, with whatever they do outside the workspace. "
                "Pass --replay to allow that, or --sandbox to keep them inside."
            )
        return Replay(self._session)

    def _program(self, gateway: Gateway, start: Start) -> Program:
        if self._sandbox:
            gateway.listen_at(self._scratch / sandbox.SOCKET)
        port = sandbox.PORT if self._sandbox else gateway.listen()
        self._environment |= gateway.variables(port)
        words = self.profile.command(start._replace(url=partial(gateway.url, port)))
        if self._sandbox:
            words = self._sandbox.command(words, self._environment)
        # A command that is repeated may pipe its task in again, and the agent has that already.
        is_repeated = start.is_resumed and self._order.message is None and not self.profile.is_interactive()
        has_input = not is_repeated or os.isatty(0)
        return Program(words, self._environment, self._folder, is_sandboxed=bool(self._sandbox), has_input=has_input)


def _environment_outside() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WAYPOST_FAULT")}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        direct = environment.get("no_proxy") or environment.get("NO_PROXY")  # a proxy could not reach the gateway
        environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1" if direct else "127.0.0.1")
    return environment


class _Watch:
    def __init__(self, program: Program, recorder: Recorder, is_interactive: bool) -> None:
        self._program = program
        self._recorder = recorder
        self._is_interactive = is_interactive
        self._next_look = 0.0
        self._complain_at = None if is_interactive else time.monotonic() + _SILENCE_SECONDS

    def look_around(self) -> None:
        now = time.monotonic()
        if halt := self._recorder.halt:
            self._program.end(gently=self._is_interactive and isinstance(halt, RunPaused))
        elif now >= self._next_look:
            self._next_look = now + _LOOK_AROUND_SECONDS
            self._recorder.look_around()
        if self._complain_at and now > self._complain_at and not self._recorder.requests:
            self._complain_at = None
            warn(f"No request for a model has reached the gateway in {_SILENCE_SECONDS} s, so no step is saved yet.")
