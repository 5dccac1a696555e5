"""Processes that an earlier owner of a run left behind. They carry its tag in their environment."""

from __future__ import annotations

import contextlib
import os

from waypost._base.errors import WaypostError
from waypost._base.retry import wait_while_busy

TAG = "WAYPOST_PROCESS_TAG"
_PATIENCE_SECONDS = 10


class _StillRunning(WaypostError):
    """Processes were found, and have been sent SIGKILL."""


def end_tagged(tag: str) -> None:
    """Kill every process whose tag starts so, and its descendants, and return once they are gone."""
    import psutil

    def is_alive(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    doomed: list[psutil.Process] = []

    def kill_remaining() -> None:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get(TAG, "").startswith(tag) and process not in doomed:
                    doomed.extend([*process.children(recursive=True), process])
        doomed[:] = [process for process in doomed if process.pid != os.getpid() and is_alive(process)]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if doomed:
            pids = ", ".join(str(process.pid) for process in doomed)
            raise _StillRunning(f"Processes of this run would not end: {pids}. End them, then resume.")

    wait_while_busy(kill_remaining, _PATIENCE_SECONDS, busy=_StillRunning, poll=0.005)
