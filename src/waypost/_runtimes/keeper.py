"""Runs one shell command, and ends all that it started when the run's owner goes, even by SIGKILL.

A script, not a module: `keeper.py LIFELINE REPORT`. The command comes down the pipe LIFELINE, ended by a
NUL; the pipe then closes when the owner dies. The exit code goes up REPORT, with "&" if processes remain.
"""

import contextlib
import os
import select
import signal
import sys
import time

_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _reap(shell: int, report: int) -> bool:
    """Collect the dead. True while any child lives."""
    status = None
    any_lives = True
    try:
        while True:
            pid, its_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid == shell:
                status = its_status
    except ChildProcessError:
        any_lives = False
    if status is not None:
        with contextlib.suppress(OSError):
            more = b"&" if any_lives or _group_lives(shell) else b""
            os.write(report, b"%d" % os.waitstatus_to_exitcode(status) + more)
    return any_lives


def _group_lives(shell: int, number: int = 0) -> bool:
    try:
        os.killpg(shell, number)
    except OSError:
        return False
    return True


def _read_command(lifeline: int) -> str | None:
    """None if the owner died before it had sent the whole."""
    command = b""
    while not command.endswith(b"\0"):
        more = os.read(lifeline, 1 << 16)
        if not more:
            return None
        command += more
    return os.fsdecode(command[:-1])


def _wake_on_signals() -> int:
    """Returns a descriptor that is readable whenever a signal has come."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return woken


def _outlives_owner(shell: int, lifeline: int, report: int, woken: int) -> bool:
    """Wait until the command's processes have all ended, or else until the owner goes."""
    while True:
        has_children = _reap(shell, report)
        if not has_children and not _group_lives(shell):
            return False
        timeout = None if has_children else 1  # only a child's end sends a signal
        ready, _, _ = select.select([lifeline, woken], [], [], timeout)
        if lifeline in ready:
            return True
        if woken in ready:
            os.read(woken, 1024)


def _end_all(shell: int, report: int) -> None:
    _group_lives(shell, signal.SIGKILL)
    while _reap(shell, report):
        for child in _children():
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
        time.sleep(0.002)


def main(lifeline: int, report: int) -> None:
    if sys.platform == "linux":  # orphans, daemons among them, become our children instead of init's
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = _read_command(lifeline)
    if command is None:
        return
    woken = _wake_on_signals()
    for descriptor in (lifeline, report):
        os.set_inheritable(descriptor, False)
    program = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)
    shell = os.posix_spawn(program, [program, "-c", command], os.environ, setpgroup=0, setsigdef=defaults)
    if _outlives_owner(shell, lifeline, report, woken):
        _end_all(shell, report)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
