"""`waypost export` and `waypost import`."""

from __future__ import annotations

import json as jsonlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from waypost._base.errors import UsageError
from waypost._cli.app import JsonOption, Reference, StoreOption, app, open_store, say, say_result, split
from waypost._runs.api.store import Store

ARCHIVE = "archive"


def _transcript(format: str, store: Store, id: str, at: str | None) -> str:
    from waypost._formats import export_transcript

    return export_transcript(store, id, format=format, at=at)


# The other formats: each gives one checkpoint, or the way to it, as text.
TEXT_FORMATS: dict[str, Callable[[Store, str, str | None], str]] = {
    "json": lambda store, id, at: jsonlib.dumps(store.export_checkpoint(id, at), indent=2) + "\n",
    "atif": partial(_transcript, "atif"),
    "chat": partial(_transcript, "chat"),
}


@app.command()
def export(
    reference: Reference,
    output: Annotated[
        str | None,
        typer.Option(
            "--out", "--output", "-o", metavar="FILE", help="Default: ID.waypost for an archive, else standard output."
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{ARCHIVE} (the default for ID), {', '.join(TEXT_FORMATS)}."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file.")] = False,
    store: StoreOption = None,
    json: Annotated[bool, typer.Option("--json", help="As --format json, which is the default for ID@SEQ.")] = False,
) -> None:
    """Write a whole run as one portable file, one checkpoint as plain JSON, or its history as ATIF or chat JSONL."""
    from waypost._upkeep.transfer import new_file

    id, at = split(reference)
    if not format:
        wants_json = json or at or (output or "").lower().endswith(".json")
        format = "json" if wants_json else ARCHIVE
    if format not in (ARCHIVE, *TEXT_FORMATS):
        raise UsageError(f"There is no format {format!r:.60}. Use one of {', '.join([ARCHIVE, *TEXT_FORMATS])}.")
    if format == ARCHIVE and at:
        raise UsageError(f"An archive holds a whole run. Export {id}, or fork {reference} and export the fork.")
    if format == ARCHIVE and output == "-":
        raise UsageError("An archive is written to a file. Name one with --out.")
    with open_store(store) as opened:
        if format == ARCHIVE:
            output = output or f"{id}.waypost"
            opened.export(id, output, overwrite=force)
        else:
            text = TEXT_FORMATS[format](opened, id, at)
            if output is None or output == "-":
                _print_whole(text)
                return
            with new_file(output, overwrite=force) as file:
                file.write(text.encode())
    say(output)


def _print_whole(text: str) -> None:
    if sys.stdout.isatty():
        say(text, end="")
    else:
        sys.stdout.buffer.write(text.encode())


@app.command("import")
def import_(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="An export, a list of messages, a Claude Code log or ATIF.")
    ],
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Default: the id in an export, else the file's name.")
    ] = None,
    max_size: Annotated[
        int | None, typer.Option(min=1, metavar="MB", help="The limit on an archive and on each snapshot: 16384.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Add an exported run or another agent's transcript, and print its id. It brings no folder, tools or approvals."""
    from waypost._formats import import_transcript
    from waypost._upkeep.transfer import NotOurs

    with open_store(store) as opened:
        try:
            id = opened.import_run(file, id=id, max_bytes=None if max_size is None else max_size << 20)
        except NotOurs:
            id = import_transcript(opened, file, id=id)
        view = opened.read(id)
    say_result({"id": id, "seq": view.seq, "turn": view.turn}, id, as_json=json)
