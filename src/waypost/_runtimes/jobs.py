"""One command inside a sandbox, over three byte streams.

A base need hold no more than a POSIX shell, `cat` and `grep`, so the inner half is a shell script. It arrives as the
first line of standard input, which keeps variables off every command line. Background processes hold the output pipes
open, so a random mark in each stream, not its end, says that the command is over.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import select
import shlex
import time
from collections.abc import Callable, Sequence

from waypost._base.errors import UsageError

Sink = Callable[[bytes], object]
PRIVATE = "/dev/waypost"  # a folder inside, in memory and so in no layer
KILLED = 137
RECEIVE = 'IFS= read -r script; eval "$script"'

# Once the caller has gone the first `cat` fails, and the second spares background processes a broken pipe.
_SCRIPT = (
    'relay() {{ trap "" HUP INT TERM; exec 5>&-; cat 2>/dev/null; exec cat >/dev/null 2>&1; }}; '
    'for waypost_setsid in /usr/bin/setsid /bin/setsid ""; do [ -x "$waypost_setsid" ] && break; done; '
    "job() {{ trap : HUP INT TERM; exec 4>&2 2>/dev/null; "
    "(exec 2>&{errors} 4>&-; [ ! -f {private}/env ] || . {private}/env; export WAYPOST_JOB={id} {env}; "
    """exec $waypost_setsid /bin/sh -c 'printf "+$$;" >&5; cd -- "$1" || exit 126; shift; unset OLDPWD; """
    """exec "$@" 5>&-' sh {cwd} {argv}); """
    "code=$?; more=; [ -z \"$(grep -ls WAYPOST_JOB={id} /proc/[0-9]*/environ)\" ] || more='&'; "
    """printf '\\036{mark}%s;' "$code$more"; printf '\\036{mark};' >&4; }}; """
    "exec 5>&1; {{ job 2>&1 >&3 3>&- | relay >&2 3>&-; }} 3>&1 | relay"
)

# A job's processes are its first, those with its id in their environment, and their descendants and sessions. They are
# stopped until a pass finds no more, so that none can fork out of reach, and then killed.
END_JOB = r"""
doomed=" $1 "; kill -STOP $1
while :; do
  before=$doomed
  tagged=" $(echo $(grep -ls "WAYPOST_JOB=$0" /proc/[0-9]*/environ)) "
  for process in /proc/[0-9]*; do
    pid=${process#/proc/}
    case $doomed in *" $pid "*) continue; esac
    read -r stat < "$process/stat" || continue
    set -- ${stat##*) }
    case $tagged in *" $process/environ "*) ;; *) case $doomed in *" $2 "* | *" $4 "*) ;; *) continue; esac; esac
    kill -STOP "$pid"; doomed="$doomed$pid "
  done
  [ "$doomed" = "$before" ] && break
done
kill -KILL $doomed
for pid in $doomed; do
  while read -r stat < "/proc/$pid/stat"; do case ${stat##*) } in Z*) break; esac; done
done
"""


def quote(word: str) -> str:
    """A shell word on one line, for a script that starts with `NEWLINE`."""
    if "\0" in word:
        raise UsageError("A command cannot hold a NUL character. Put binary data in a file.")
    return shlex.quote(word).replace("\n", "'\"$waypost_nl\"'")


NEWLINE = "waypost_nl=${IFS#??}; "  # a new shell's IFS is a space, a tab and a line feed


def exports(env: dict[str, str]) -> str:
    """The text of the file from which every job takes its variables."""
    return "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in env.items())


class Channel:
    """The outer ends of a job's streams. This kind is for pipes."""

    def __init__(self, stdin: int, stdout: int, stderr: int) -> None:
        self.stdin: int | None = stdin
        self.stdout = stdout
        self.stderr = stderr
        for descriptor in (stdin, stdout, stderr):
            os.set_blocking(descriptor, False)

    def is_drained(self, descriptor: int) -> bool:
        """After an empty read: will nothing more ever come?"""
        return True

    def end_input(self) -> None:
        if self.stdin is not None:
            os.close(self.stdin)
            self.stdin = None

    def close(self) -> None:
        self.end_input()
        os.close(self.stdout)
        os.close(self.stderr)


class _Stream:
    """Hands on what comes before the mark, and keeps the word after it."""

    def __init__(self, mark: bytes, sink: Sink) -> None:
        self._mark = mark
        self._sink = sink
        self._held = b""
        self.trailer: bytes | None = None

    def add(self, data: bytes) -> None:
        data = self._held + data
        cut = data.find(self._mark)
        if cut >= 0:
            trailer, ended, _ = data[cut + len(self._mark) :].partition(b";")
            self.trailer = trailer if ended else None
        else:  # the data may end with the start of the mark
            cut = data.rfind(self._mark[:1], -len(self._mark))
            if cut < 0 or not self._mark.startswith(data[cut:]):
                cut = len(data)
        self._held = data[cut:]
        if cut:
            self._sink(data[:cut])


class _Input:
    """What is still to be sent to a job: its script, then bytes or whatever a descriptor gives."""

    def __init__(self, script: bytes, stdin: bytes | int) -> None:
        self.source: int | None = None
        if isinstance(stdin, int):
            self.source = stdin
        else:
            script += stdin
        self.pending = memoryview(script)

    @property
    def is_finished(self) -> bool:
        return not self.pending and self.source is None

    def send(self, descriptor: int) -> None:
        try:
            written = os.write(descriptor, self.pending[: 1 << 20])
            self.pending = self.pending[written:]
        except BrokenPipeError:
            self.pending = memoryview(b"")
            self.source = None

    def refill(self, descriptor: int) -> None:
        self.pending = memoryview(os.read(descriptor, 1 << 16))
        if not self.pending:
            self.source = None


class SandboxJob:
    """One command in a sandbox. `attend` runs it, and leaves the outcome in the attributes."""

    def __init__(self, argv: Sequence[str], cwd: str, env: dict[str, str], merge: bool) -> None:
        self.id = secrets.token_hex(8)
        self.mark = secrets.token_hex(16)
        self._mark = b"\x1e" + self.mark.encode()
        script = _SCRIPT.format(
            private=PRIVATE,
            id=self.id,
            mark=self.mark,
            errors=1 if merge else 4,
            cwd=quote(cwd),
            env=" ".join(quote(f"{name}={value}") for name, value in env.items()),
            argv=" ".join(map(quote, argv)),
        )
        self.script = os.fsencode(NEWLINE + script + "\n")
        self.begun = False
        self.cut_off = False
        self.left_running = False
        self.pid = ""  # inside
        self.complaint = b""  # what the runtime said before the job began
        self.code: int | None = None

    def attend(
        self, channel: Channel, stdin: bytes | int, stdout: Sink, stderr: Sink, give_up: Callable[[], bool]
    ) -> None:
        """Move bytes until the command ends, its streams are cut off, or `give_up()` is true."""
        out = _Stream(self._mark, stdout)
        unfinished = {channel.stdout: out, channel.stderr: _Stream(self._mark, stderr)}
        feed = _Input(self.script, stdin)
        while unfinished:
            if give_up():
                return
            # A named pipe forgets what it holds if it is closed before its reader comes.
            if self.begun and feed.is_finished:
                channel.end_input()
            self._move(channel, feed, unfinished)
        self._conclude(out.trailer or b"")

    def send_output_to(self, stdout: Sink, stderr: Sink) -> None:
        """In place of `attend`, for a runtime that has no channel: it passes `script` on, and calls `hear`."""
        self._streams = (_Stream(self._mark, stdout), _Stream(self._mark, stderr))

    def hear(self, stdout: bytes, stderr: bytes, *, is_last: bool) -> bool:
        """Take the next bytes of both streams. True once the command has ended, or its streams are cut off."""
        out, errors = self._streams
        if out.trailer is None:
            self._take(stdout, out, is_stdout=True)
        if errors.trailer is None:
            self._take(stderr, errors, is_stdout=False)
        if not is_last and (out.trailer is None or errors.trailer is None):
            return False
        self._conclude(out.trailer or b"")
        return True

    def _move(self, channel: Channel, feed: _Input, unfinished: dict[int, _Stream]) -> None:
        """Wait briefly for descriptors to be ready, and serve each of them once."""
        readers = list(unfinished)
        writers = []
        if feed.pending and channel.stdin is not None:
            writers.append(channel.stdin)
        if not feed.pending and feed.source is not None:
            readers.append(feed.source)
        ready = _ready(readers, writers)
        moved = False
        for descriptor in ready:
            if descriptor in writers:
                feed.send(descriptor)
                moved = True
            elif descriptor == feed.source:
                feed.refill(descriptor)
                moved = True
            else:
                moved |= self._receive(channel, descriptor, unfinished)
        if ready and unfinished and not moved:
            time.sleep(0.01)  # plain files are always ready

    def _receive(self, channel: Channel, descriptor: int, unfinished: dict[int, _Stream]) -> bool:
        """True if any bytes came. A stream that has ended leaves `unfinished`."""
        stream = unfinished[descriptor]
        data = b""
        with contextlib.suppress(BlockingIOError):
            data = os.read(descriptor, 1 << 20)
            self._take(data, stream, is_stdout=descriptor == channel.stdout)
            if stream.trailer is not None or (not data and channel.is_drained(descriptor)):
                del unfinished[descriptor]
        return bool(data)

    def _conclude(self, trailer: bytes) -> None:
        """The trailer is the exit code, with "&" if processes remain."""
        code = trailer.rstrip(b"&")
        if self.begun and code.isdigit():
            self.code = int(code)
            self.left_running = trailer.endswith(b"&")
        else:
            self.code = KILLED
            self.cut_off = True

    def _take(self, data: bytes, stream: _Stream, *, is_stdout: bool) -> None:
        if not self.begun:
            greeting = re.search(rb"\+(\d+);", data)
            if is_stdout and greeting:
                self.begun = True
                self.pid = greeting[1].decode()
                data = data[greeting.end() :]
            else:
                self.complaint = (self.complaint + data.partition(self._mark)[0])[-2000:]
        stream.add(data)


def _ready(readers: list[int], writers: list[int]) -> list[int]:
    poll = select.poll()
    for descriptor in readers:
        poll.register(descriptor, select.POLLIN)
    for descriptor in writers:
        poll.register(descriptor, select.POLLOUT)
    return [descriptor for descriptor, _ in poll.poll(50)]
