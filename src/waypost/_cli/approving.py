"""Asking the person at the terminal whether a call may run."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import termios
from typing import Any

from waypost._base.errors import OpenCall
from waypost._cli.app import say

_QUESTION = "Approve? [y]es, [n]o, or leave it [w]aiting: "
_HELP = "Type y, n or w. After n you can add a reason, which the model is told."


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def ask_approval(call: OpenCall) -> bool | str | None:
    """The verdict, as `Agent(confirm=...)` takes it. A terminal that has gone leaves the call waiting."""
    if _is_in_background():
        return None
    try:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the call was shown is no answer to it
        say(f"\n{_visible(call.tool)} needs approval:", error=True)
        for line in _argument_lines(call.args):
            say(f"  | {_visible(line)}", error=True)
        return _read_verdict()
    except (EOFError, KeyboardInterrupt) as stop:
        with contextlib.suppress(OSError):
            say(error=True)
        if isinstance(stop, KeyboardInterrupt):
            raise
        return None
    except (OSError, termios.error):
        return None


def ask_yes(question: str, lines: list[str]) -> bool:
    """Show the lines, and ask. Anything but a yes is a no. A background job cannot be asked, and goes on."""
    if _is_in_background():
        return True
    try:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        for line in lines:
            say(line, error=True)
        return _read_line(f"{question} [y/N] ").lower() in ("y", "yes")
    except (EOFError, OSError, termios.error):
        return False


def _is_in_background() -> bool:
    """A background job that touched its terminal would be suspended, with the run still in its hands."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) != os.getpgrp()
    except OSError:  # not the controlling terminal, so no job control applies
        return False


def _read_verdict() -> bool | str | None:
    while True:
        match _read_line(_QUESTION).split(maxsplit=1):
            case [word] if word.lower() in ("y", "yes"):
                return True
            case [word] if word.lower() in ("w", "wait", "waiting"):
                return None
            case [word] if word.lower() in ("n", "no"):
                return _read_line("Why not? The model is told; Enter gives no reason: ") or False
            case [word, reason] if word.lower().rstrip(",:") in ("n", "no"):
                return reason
            case _:
                say(_HELP, error=True)


def _read_line(prompt: str) -> str:
    say(prompt, error=True, end="")
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()


def _argument_lines(args: Any) -> list[str]:
    """All of every argument, with text on its own lines, so that a script reads as it was written."""
    if not isinstance(args, dict):
        return [json.dumps(args, ensure_ascii=False, default=repr)]
    lines = []
    for name, value in args.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
        first, *rest = text.split("\n")
        lines.append(f"{name}: {first}")
        lines += [f"  {line}" for line in rest]
    return lines


def _visible(text: str) -> str:
    """Stricter than `printable`: an invisible character or an odd space can change what a command does."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
