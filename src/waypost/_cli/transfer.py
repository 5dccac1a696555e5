"""`waypost export` and `waypost import`."""

from __future__ import annotations

import contextlib
import json as jsonlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from waypost._base.errors import UsageError
from waypost._cli.app import (
    JsonOption,
    Reference,
    StoreOption,
    app,
    complain,
    open_store,
    say,
    say_json,
    say_result,
    split,
)
from waypost._runs.api.store import Store

ARCHIVE = "archive"
GIT = "git"
_IMPORT_STATUSES = ("imported", "updated", "skipped", "ignored", "failed")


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
            "--out",
            "--output",
            "-o",
            metavar="FILE",
            help="Where to write. Default: ID.waypost for an archive, the workspace's repository for git, and "
            "otherwise standard output.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"One of {ARCHIVE} (the default for ID), {GIT}, {', '.join(TEXT_FORMATS)}."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file or the branch.")] = False,
    branch: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --format git: the branch to write. Default: waypost/ID.")
    ] = None,
    store: StoreOption = None,
    json: Annotated[bool, typer.Option("--json", help="As --format json, which is the default for ID@SEQ.")] = False,
) -> None:
    """Write a run to a file, or to a git branch.

    An archive is the whole run, for `waypost import`. json is one checkpoint. git is the history of the files, as
    commits. atif and chat are transcripts for other tools.

    Examples:
        waypost export fix --out fix.waypost
        waypost export fix --format git
        waypost export fix --format atif --out trajectory.json
    """
    from waypost._upkeep.transfer import new_file

    id, at = split(reference)
    if not format:
        wants_json = json or at or (output or "").lower().endswith(".json")
        format = "json" if wants_json else ARCHIVE
    if format == GIT:
        _export_git(store, id, at, output, branch, force=force, as_json=json)
        return
    if branch is not None:
        raise UsageError("Only a git export has a branch. Add --format git, or leave out --branch.")
    if format not in (ARCHIVE, *TEXT_FORMATS):
        raise UsageError(f"There is no format {format!r:.60}. Use one of {', '.join([ARCHIVE, GIT, *TEXT_FORMATS])}.")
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


def _export_git(
    store: str | None, id: str, at: str | None, to: str | None, branch: str | None, *, force: bool, as_json: bool
) -> None:
    if to == "-":
        raise UsageError("A branch is written to a repository. Name one, or a new folder, with --out.")
    with open_store(store) as opened:
        done = opened.export_git(id, at, to=to, branch=branch, overwrite=force)
    say_result(
        done, f"Wrote {done.commits} commit(s) to the branch {done.branch} of {done.repository}.", as_json=as_json
    )


def _print_whole(text: str) -> None:
    if sys.stdout.isatty():
        say(text, end="")
    else:
        sys.stdout.buffer.write(text.encode())


@app.command("import")
def import_(
    file: Annotated[
        str, typer.Argument(metavar="FILE|DIR", help="An export, another agent's transcript, or a folder of those.")
    ],
    id: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="ID", help="The new run's id. Default: the id in an export, else the file's name."
        ),
    ] = None,
    max_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="MB", help="Refuse an archive or a snapshot that is larger than this. Default: 16384."
        ),
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Add an exported run, or another agent's transcript.

    It prints the new run's id. An import brings no workspace, tools or approvals.

    A folder is searched for transcripts at any depth. Those that the store has are skipped, and one that has grown is
    brought up to date. The exit code is 1 if any could not be read.

    Examples:
        waypost import fix.waypost --id fix-again
        waypost import ~/.codex/sessions
    """
    from waypost._formats.sources import events_of

    is_folder = os.path.isdir(file)
    if is_folder and id is not None and not events_of(Path(file)):
        raise UsageError(f"{file} is a folder, and --id names one run. Leave it out, or give one file.")
    with open_store(store) as opened:
        if is_folder and id is None:
            _import_folder(opened, file, as_json=json)
            return
        id = _import_one(opened, file, id, None if max_size is None else max_size << 20)
        view = opened.read(id)
    say_result({"id": id, "seq": view.seq, "turn": view.turn}, id, as_json=json)


def _import_one(store: Store, path: str, id: str | None, max_bytes: int | None) -> str:
    from waypost._formats import import_transcript
    from waypost._upkeep.transfer import NotOurs

    if not os.path.isdir(path):
        with contextlib.suppress(NotOurs):
            return store.import_run(path, id=id, max_bytes=max_bytes)
    return import_transcript(store, path, id=id)


def _import_folder(store: Store, folder: str, *, as_json: bool) -> None:
    from waypost._formats import ImportedFile, import_transcripts

    def show(file: ImportedFile, done: int, total: int) -> None:
        place = f"[{done}/{total}]"
        if file.status == "failed":
            complain(f"{place} {file.reason}")
        elif file.status == "ignored":
            say(f"{place} ignored {file.path}: {file.reason}", error=True)
        else:
            say(f"{place} {file.status} {file.path}: run {file.id}. {file.reason}".rstrip(), error=True)
        for warning in file.warnings:
            complain(f"{file.id}: {warning}")
        if file.status in ("imported", "updated") and not as_json:
            say(str(file.id))

    files = import_transcripts(store, folder, progress=show)
    counts = {status: sum(file.status == status for file in files) for status in _IMPORT_STATUSES}
    if as_json:
        say_json(counts | {"files": files})
    say(", ".join(f"{count} {status}" for status, count in counts.items()) + ".", error=True)
    if counts["failed"]:
        say("Could not import:", error=True)
        say("\n".join(f"  {file.path}" for file in files if file.status == "failed"), error=True)
        raise typer.Exit(1)
