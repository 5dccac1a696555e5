"""The command group, and what its commands share: options, references and safe printing."""

from __future__ import annotations

import json
import logging
import math
import os
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from waypost._base.errors import UsageError, WaypostError, describe
from waypost._base.secrets import Secrets
from waypost._base.text import printable
from waypost._cli import completion
from waypost._cli.help import Commands, Root
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.lifecycle import borrowed

app = Commands(
    cls=Root,
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage, 3 waiting, 4 another process owns the run, 5 paused.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


RunId = Annotated[
    str, typer.Argument(metavar="ID", autocompletion=completion.runs, help="The run's id, as `waypost ls` lists it.")
]
Reference = Annotated[
    str,
    typer.Argument(
        metavar="ID[@SEQ]",
        autocompletion=completion.checkpoints,
        help="A run as it is now, or one of its checkpoints: ID@SEQ, ID@LABEL or ID@turn:N.",
    ),
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="LOCATION",
        help="The store: a folder or a postgresql:// URL. Default: $WAYPOST_STORE, else your data folder.",
    ),
]
SeenOption = Annotated[
    int | None,
    typer.Option(
        metavar="SEQ", help="Refuse if the run has gone past this checkpoint, the last one that you looked at."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"waypost {version('waypost')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Durable runs for AI agents: a killed run carries on, with its files.

    New here? Try `waypost demo`, which needs no key. Then `waypost wrap --help` shows how to use the coding agent
    that you already have. Every command's --help has examples.
    """


def open_store(location: str | None) -> Store:
    """A folder that a kill left half restored is finished first, whatever the command was to do."""
    store = Store(location)
    for id in storage_of(store).catalog.half_restored():
        from waypost._runs.folder.restore import finish_untouched_restore

        try:
            with borrowed(store, id, "journal") as session:
                finish_untouched_restore(session)
            complain(f"Finished the restore of run {id}, which had been interrupted.")
        except WaypostError as error:
            complain(f"The files of run {id} are half restored. {describe(error)} Resume or rewind the run to finish.")
    return store


def split(reference: str) -> tuple[str, str | None]:
    id, at_sign, at = reference.partition("@")
    if at_sign and not at:
        raise UsageError(f"{reference!r} names no checkpoint. Write ID@SEQ, ID@LABEL or ID@turn:N.")
    return id, at or None


def say(text: str = "", *, error: bool = False, end: str = "\n") -> None:
    """Print stored or typed text so that it stays text, in any terminal and any encoding."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, end=end, flush=True)


def complain(message: str) -> None:
    say(f"waypost: {Secrets({}).hide(message)}", error=True)


def report_warnings() -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            complain(record.getMessage())

    logger = logging.getLogger("waypost")
    logger.addHandler(Handler())
    logger.propagate = False


def jsonable(value: Any) -> Any:
    """Stored data as strict JSON. Bytes, non-finite numbers and integers too long to print become text."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {jsonable(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return repr(value)
    if isinstance(value, int) and value.bit_length() > 14_000:
        return hex(value)
    return str(value) if isinstance(value, Path) else value


def say_json(value: Any, *, indent: int | None = 2) -> None:
    print(json.dumps(jsonable(value), indent=indent if sys.stdout.isatty() else None), flush=True)


def say_result(value: Any, text: str, *, as_json: bool) -> None:
    """Print a command's result as JSON or in words."""
    if as_json:
        say_json(value)
    else:
        say(text)


def say_table(header: list[str], rows: list[list[str]], *, optional: str | None = None) -> None:
    say("\n".join(table_lines(header, rows, optional=optional)))


def table_lines(header: list[str], rows: list[list[str]], *, optional: str | None = None) -> list[str]:
    """Plain columns. The last may be of any length. The one headed `optional` is left out if it is empty."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    if optional is not None:
        at = header.index(optional)
        if not any(row[at] for row in rows):
            cells = [row[:at] + row[at + 1 :] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def spell_cost(dollars: float | None) -> str:
    """Empty if the cost is not known."""
    if dollars is None:
        return ""
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    return f"${dollars:,.2f}" if dollars >= 1 else f"${dollars:.4f}"


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise UsageError(f"{question} There is no terminal to ask on, so pass --yes.")
    typer.confirm(printable(question), abort=True, err=True)


def new_run_id(random_bytes: int = 2) -> str:
    """For a run that the user has given none."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(random_bytes).hex()}"
