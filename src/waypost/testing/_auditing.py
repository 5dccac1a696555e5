"""In a crash test, note the files that a tool writes although its class says that it does not.

Comparing outcomes cannot see a write that comes out the same when it is done twice, yet no rewind undoes it.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from waypost._base import faults
from waypost._runs.session.events import watchers
from waypost._runs.session.session import Session

STRAY_WRITES = "stray-writes"  # in the trial's folder: a JSON line of tool, class and path for each


class _Auditor:
    def __init__(self) -> None:
        self._calls: set[str] = set()
        self._opened: dict[str, object] | None = None  # with each file's stamp before; None unless one call runs alone

    def hear_python(self, event: str, args: tuple[Any, ...]) -> None:
        if (opened := self._opened) is None or event not in ("open", "os.rename"):
            return
        if event == "os.rename":
            path = args[1]
        else:
            path = args[0] if args[2] & (os.O_WRONLY | os.O_RDWR) else None
        if isinstance(path, str | bytes | os.PathLike):
            real = os.path.realpath(os.fsdecode(path))
            opened.setdefault(real, _stamp(real))

    def hear_run(self, event: str, session: Session, detail: Any) -> None:
        if event == "call":
            self._calls.add(detail.id)
            self._opened = {} if len(self._calls) == 1 else None
        elif event == "outcome":
            opened = self._opened or {}
            self._opened = None
            call = detail[0]
            self._calls.discard(call.id)
            tool = session.driver.tool_named(call.tool)
            if tool and tool.effect in ("read", "workspace"):
                allowed = f"{session.workspace.path}/" if session.workspace and tool.effect == "workspace" else "\0"
                paths = [p for p, was in opened.items() if _stamp(p) not in (was, None) and not p.startswith(allowed)]
                with open(os.path.join(faults.trial, STRAY_WRITES), "a") as log:
                    log.writelines(json.dumps([tool.name, tool.effect, path]) + "\n" for path in paths)


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and not path.startswith(("/proc/", "/sys/")):
            status = os.stat(path)
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def start() -> None:
    auditor = _Auditor()
    sys.addaudithook(auditor.hear_python)
    watchers.append(auditor.hear_run)
