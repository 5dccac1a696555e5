"""A job in a hosted sandbox. It runs in the background there, and its streams are files that are fetched in pieces.

So nothing depends on how a service cuts, decodes or logs a command and its output, or on how long a request may take.
"""

from __future__ import annotations

import os
import queue
import select
import threading
import time
from collections.abc import Callable, Sequence

from waypost._base import faults
from waypost._base.errors import SandboxLost
from waypost._runtimes.hosted.link import INSIDE, Bounded, Link, verb
from waypost._runtimes.jobs import KILLED, SandboxJob

JOBS = f"{INSIDE}/jobs"
_PIECE_BYTES = 8 << 20  # as `most_bytes` in inside.sh
# In hundredths of a second. A command that keeps printing is asked less and less often, to spare the rate limit.
_CALM = (30, 50, 100, 100, 200, 200, 500)
_LONGEST_POLL = 2000
_LOOK_SECONDS = 0.05
_BEGIN_SECONDS = 900
_MOST_KILLED_POLLS = 5


class RemoteJob:
    """Carries one `SandboxJob`, whose attributes get the outcome. `check_input` sees all that is sent."""

    def __init__(self, link: Link, job: SandboxJob, stdin: bytes | int, check_input: Callable[[bytes], None]) -> None:
        self._link = link
        self._job = job
        self._check_input = check_input
        self._stem = f"{JOBS}/{job.id}"
        self._source = stdin if isinstance(stdin, int) else None
        self._first = job.script + (b"" if isinstance(stdin, int) else stdin)
        self._pieces = 0
        self._polls = 0
        self._offsets = [0, 0]

    def attend(self, give_up: Callable[[], bool], finished: Sequence[str]) -> None:
        """Return once the job is over or `give_up()` is true. `finished` are earlier jobs, whose files can go."""
        self._check_input(self._first)
        self._link.upload(f"{self._stem}.0", self._first)
        begin = verb("begin", self._job.id, "once" if self._source is None else "more", *finished)
        deadline = time.monotonic() + _BEGIN_SECONDS
        is_over = self._poll_now(f"{begin} && ", _CALM[0], _CALM[0] + 20)  # not to be left before the job can be ended
        faults.reach("hosted.begun")
        while not is_over:
            if not self._job.begun and time.monotonic() > deadline:
                with self._link.losing("run a command"):
                    raise TimeoutError("it did not begin")
            if not self._wait(lambda: self._job.begun and give_up()):
                self._poll_now("", 0, 0)  # for what it has printed so far
                return
            is_over = self._fetch()

    def _next_poll(self, calm: int, longest: int) -> str:
        self._polls += 1
        return verb("poll", self._job.id, self._polls, self._job.mark, *self._offsets, calm, longest)

    def _poll_now(self, first: str, calm: int, longest: int) -> bool:
        self._run_poll(first, self._next_poll(calm, longest))
        return self._fetch()

    def _run_poll(self, first: str, poll: str) -> None:
        """The job may kill every process that it sees, this one too."""
        for _ in range(_MOST_KILLED_POLLS):
            if self._link.must("follow a command", first + poll, also=KILLED) == 0:
                return
            first = ""
        with self._link.losing("follow a command"):
            raise OSError("its processes keep being killed")

    def _wait(self, give_up: Callable[[], bool]) -> bool:
        """Poll on a thread, so that input and `give_up` are served meanwhile. False once it is given up."""
        poll = self._next_poll(_CALM[min(self._polls, len(_CALM) - 1)], _LONGEST_POLL)
        outcome: queue.SimpleQueue[SandboxLost | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                self._run_poll("", poll)
                outcome.put(None)
            except SandboxLost as error:
                outcome.put(error)

        if give_up():
            return False
        threading.Thread(target=work, name="waypost-poll", daemon=True).start()
        while not give_up():
            self._send_input()
            try:
                error = outcome.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                continue
            if error:
                raise error
            return True
        return False

    def _send_input(self) -> None:
        if self._source is None or not _is_readable(self._source):
            return
        piece = bytearray(os.read(self._source, _PIECE_BYTES))
        while piece and len(piece) < _PIECE_BYTES and _is_readable(self._source):
            more = os.read(self._source, _PIECE_BYTES)
            if not more:
                break
            piece += more
        if not piece:
            self._source = None
        self._check_input(bytes(piece))
        self._pieces += 1
        self._link.upload(f"{self._stem}.piece", bytes(piece))
        self._link.must("pass on input", f"mv {self._stem}.piece {self._stem}.{self._pieces}")

    def _fetch(self) -> bool:
        """Hand on the output of the latest poll. True if the job is over."""
        reply = Bounded(2 * _PIECE_BYTES + 100)
        self._link.download(f"{self._stem}.reply{self._polls}", reply)
        with self._link.losing("read a command's output"):
            state, out_size, errors_size = reply.readline(100).split()
            out = reply.read(int(out_size))
            errors = reply.read()
            if (len(out), len(errors)) != (int(out_size), int(errors_size)):
                raise ValueError("the reply was cut short")
        self._offsets[0] += len(out)
        self._offsets[1] += len(errors)
        return self._job.hear(out, errors, is_last=state == b"closed")


def _is_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
