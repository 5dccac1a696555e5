"""The `waypost` command. Each module here adds its commands to `app`, and imports heavy things only when run."""

from __future__ import annotations

import importlib
import os
import re
import sys

from waypost._base.errors import RunBusy, RunPaused, RunWaiting, UsageError, WaypostError, describe
from waypost._cli import completion
from waypost._cli.app import app, complain, report_warnings

_EXIT_CODES = {UsageError: 2, RunWaiting: 3, RunBusy: 4, RunPaused: 5, WaypostError: 1}

# Only the module of the command that is asked for is loaded.
_COMMANDS = {
    "running": "run resume",
    "wrap": "wrap",
    "run_status": "ls show",
    "holds": "resolve approve deny",
    "inbox": "send signal cancel",
    "history": "log diff cat search",
    "taking_back": "restore revert apply bisect",
    "branching": "rewind fork",
    "context": "state recall handover",
    "upkeep": "size prune delete gc verify",
    "transfer": "export import",
    "episodes": "baseline episode",
    "evals": "eval episode",
    "report": "report",
    "doctor": "doctor",
    "fleet": "worker submit copy servers",
    "mcp": "mcp",
    "crashtest": "crashtest",
    "ui": "ui",
    "demo": "demo",
}


def _mask_typed_passwords() -> None:
    """A URL in the wrong place is quoted by whatever refuses it, perhaps cut short."""
    matches = [re.match(r"(postgres(?:ql)?://[^/:@]*:)[^/]*@", word) for word in sys.argv]
    starts = [re.escape(match[1]) for match in matches if match]
    if not starts:
        return
    password = re.compile(f"({'|'.join(starts)})[^@\\s]*")
    write = sys.stderr.write

    def write_masked(text: str) -> int:
        if isinstance(text, str):  # click writes bytes, to learn what kind of stream this is
            text = password.sub(r"\1***", text)
        return write(text)

    sys.stderr.write = write_masked  # type: ignore[method-assign]


def _spell(error: WaypostError) -> str:
    """`describe` would fold the spaces in a quoted path, and so spoil the command to type next."""
    text = str(error) if isinstance(error, RunWaiting | RunPaused) else describe(error)
    return " ".join([text, *getattr(error, "__notes__", [])])


def _load_commands(words: list[str]) -> None:
    asked = [module for module, commands in _COMMANDS.items() if set(words[1:2]) & set(commands.split())]
    for name in asked or _COMMANDS:
        importlib.import_module(f"{__name__}.{name}")


def main() -> None:
    if os.environ.get(completion.REQUEST, "").startswith("complete_"):
        _load_commands(completion.typed_words())
        sys.exit(completion.answer(lambda: app(prog_name="waypost")))
    _load_commands(sys.argv)
    report_warnings()
    _mask_typed_passwords()
    try:
        app(prog_name="waypost")
    except WaypostError as error:
        complain(_spell(error))
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except OSError as error:
        if os.environ.get("WAYPOST_DEBUG"):
            raise
        complain(f"{error.filename or 'The system'}: {error.strerror or error}. Put that right, then try again.")
        sys.exit(1)
