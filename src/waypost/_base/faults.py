"""Named points at which a test can have this process really killed.

`WAYPOST_FAULT=NAME:N` sends SIGKILL the Nth time that NAME is reached.
`WAYPOST_FAULT_LOG=FILE` appends each point's name as it is passed.

`waypost crashtest` also sets `WAYPOST_TRIAL`, a trial's scratch folder. Then the count is that of the log, so
it spans the program's processes, and the kill takes their whole group.
"""

from __future__ import annotations

import os

_name, _, _count = os.environ.get("WAYPOST_FAULT", "").partition(":")
_left = int(_count) if _count.isdecimal() else 1
_log = os.environ.get("WAYPOST_FAULT_LOG")
trial = os.environ.get("WAYPOST_TRIAL", "")
harness = "waypost.testing._trial:TrialHarness" if trial else ""  # what the core is to use as its `Harness`
armed = bool(_name or _log)


def reach(name: str) -> None:
    global _left
    if not armed:
        return
    if _log:
        with open(_log, "a") as log:
            log.write(name + "\n")
    if name == _name and trial and _log:
        with open(_log) as log:
            if log.read().split().count(name) >= _left:
                os.killpg(0, 9)
    elif name == _name:
        _left -= 1
        if _left == 0:
            os.kill(os.getpid(), 9)
