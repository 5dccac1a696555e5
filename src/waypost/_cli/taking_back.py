"""`waypost restore`, `revert`, `apply` and `bisect`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from waypost._base.errors import MergeConflict, UsageError
from waypost._base.text import name_some
from waypost._cli import completion
from waypost._cli.app import (
    JsonOption,
    Reference,
    RunId,
    SeenOption,
    StoreOption,
    app,
    open_store,
    say,
    say_json,
    split,
)
from waypost._cli.diff_text import file_lines, patch_lines
from waypost._cli.log_text import spell_files, spell_turn
from waypost._cli.next_step import command_in
from waypost._cli.paging import Line, show
from waypost._cli.settings import recorded_secrets
from waypost._runs.access import set_secrets
from waypost._runs.api.store import Store

if TYPE_CHECKING:
    from waypost._runs.history.bisect import Bisection
    from waypost._runs.history.edits import FolderEdit

_MOST_LISTED = 40
_OUTPUT_LINES = 10

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")]
Keep = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Leave this path as it is now, to settle a conflict. May be repeated."),
]


@contextlib.contextmanager
def _editing(location: str | None, id: str, *, as_json: bool) -> Iterator[Store]:
    with open_store(location) as store:
        set_secrets(store, recorded_secrets(store.read(id)))
        try:
            yield store
        except MergeConflict as conflict:
            if as_json:
                say_json({"conflicts": conflict.conflicts, "hunks": conflict.hunks})
            else:
                show(_hunk_lines(conflict.hunks), may_page=False)
            raise


@app.command()
def restore(
    reference: Reference,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders, from the workspace's root.")],
    dry_run: DryRun = False,
    seen: SeenOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Put some files back as they were at a checkpoint.

    The other files and the conversation stay. Whatever this overwrites is saved first.

    Examples:
        waypost restore fix@turn:1 src/parser.py
    """
    id, at = split(reference)
    with _editing(store, id, as_json=json) as opened:
        edit = opened.restore(id, at, paths, dry_run=dry_run, seen=seen)
    _report(opened, edit, f"Restored from {reference}", dry_run=dry_run, as_json=json)


@app.command()
def revert(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="ID@turn:N",
            help="The turn to take back. Or ID@SEQ, for one checkpoint.",
            autocompletion=completion.checkpoints,
        ),
    ],
    keep: Keep = None,
    dry_run: DryRun = False,
    seen: SeenOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Take back one turn's changes to files, and keep later ones.

    The model is told of it. If a later change conflicts, nothing is changed.

    Examples:
        waypost revert fix@turn:2 --dry-run
        waypost revert fix@turn:2
    """
    id, at = split(reference)
    if at is None:
        raise UsageError(f"Say which turn to take back, as {id}@turn:N. `waypost log {id}` lists them.")
    with _editing(store, id, as_json=json) as opened:
        edit = opened.revert(id, at, keep=keep or (), dry_run=dry_run, seen=seen)
    _report(opened, edit, f"Reverted {reference}", dry_run=dry_run, as_json=json)
    if str(at).isdecimal() and not (edit.files or edit.hidden or edit.skipped):
        say(f"{reference} is checkpoint {at}. For turn {at}, write {id}@turn:{at}.", error=True)


@app.command()
def apply(
    id: RunId,
    to: Annotated[str, typer.Option(metavar="DIR", help="The folder to change.")] = ".",
    keep: Keep = None,
    dry_run: DryRun = False,
    seen: SeenOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Merge a fork's changes into a folder.

    It takes the changes made since the fork began. Whatever this overwrites is saved first. If a change conflicts,
    nothing is changed.

    Examples:
        waypost apply try-2 --dry-run
        waypost apply try-2 --to ../project
    """
    with _editing(store, id, as_json=json) as opened:
        edit = opened.apply(id, to=to, keep=keep or (), dry_run=dry_run, seen=seen)
    _report(opened, edit, f"Applied {id}", dry_run=dry_run, as_json=json)


def _report(store: Store, edit: FolderEdit, done: str, *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        say_json(edit)
    else:
        show(_edit_lines(store, edit, done, dry_run), may_page=dry_run)
    if edit.conflicts:
        raise MergeConflict(edit.conflicts, edit.hunks)


def _hunk_lines(hunks: dict[str, str]) -> list[Line]:
    lines: list[Line] = []
    for path, text in list(hunks.items())[:_MOST_LISTED]:
        lines.append((f"Conflict in {name_some([path])}:", "bold"))
        lines += [(f"  {line}", "") for line in text.replace("\r\n", "\n").split("\n")[:-1]]
    return lines


def _edit_lines(store: Store, edit: FolderEdit, done: str, dry_run: bool) -> list[Line]:
    listed = file_lines(edit.files)
    if len(listed) > _MOST_LISTED and not dry_run:
        listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED} more"]
    if edit.hidden:
        listed.append(f"{edit.hidden} file(s) that git ignores")
    if listed or edit.checkpoint:
        heading = f"This would change {edit.folder}:" if dry_run else f"{done} in {edit.folder}:"
    elif edit.conflicts:
        heading = f"Every change to {edit.folder} has a conflict."
    else:
        heading = f"Nothing to change in {edit.folder}."
    lines: list[Line] = [(heading, "bold"), *((f"  {line}", "") for line in listed)]
    by_reason: dict[str, list[str]] = {}
    for path, why in edit.skipped.items():
        by_reason.setdefault(why, []).append(path)
    lines += [(f"Left alone, because {why}: {name_some(paths)}", "yellow") for why, paths in by_reason.items()]
    if edit.checkpoint:
        back = command_in(store, "revert", edit.checkpoint)
        lines.append((f"The files as they were are {edit.saved}. To undo: {back}", ""))
    if dry_run and (patches := patch_lines(edit.files)):
        lines += [("", ""), *patches]
    return lines + _hunk_lines(edit.hunks)


@app.command()
def bisect(
    reference: Reference,
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...",
            help="The test. It exits with 0 for good, 125 to skip a turn, and anything else for bad.",
        ),
    ],
    good: Annotated[
        str | None,
        typer.Option(
            metavar="turn:N",
            help="A turn, SEQ or label at which the test passes. Default: the start.",
            autocompletion=completion.places,
        ),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Count a test that takes longer than this as bad.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Find the first turn after which a command fails.

    The command runs on this machine, in a scratch copy of the files.

    Examples:
        waypost bisect fix -- pytest -q
    """
    id, at = split(reference)
    is_shell_line = len(command) == 1 and " " in command[0]
    with open_store(store) as opened:
        found = opened.bisect(
            id,
            command[0] if is_shell_line else command,
            good=good and good.removeprefix(f"{id}@"),
            bad=at,
            timeout=timeout,
            progress=lambda line: say(line, error=True),
        )
    if json:
        say_json(found)
    else:
        show(_bisection_lines(opened, id, found), may_page=False)


def _bisection_lines(store: Store, id: str, found: Bisection) -> list[Line]:
    step = found.step
    if step.kind == "turn":
        culprit = f"turn {found.turn}"
        reference = f"{id}@turn:{found.turn}"
    else:
        culprit = f"checkpoint {found.seq}, which follows turn {found.turn}"
        reference = f"{step.run}@{found.seq}"
    lines: list[Line] = [(f"It first fails after {culprit}: {spell_turn(step)}", "bold")]
    lines.append((f"  changed: {spell_files(step) or 'only folders or git data'}", ""))
    lines += [(f"  | {line}", "dim") for line in found.output.strip().splitlines()[-_OUTPUT_LINES:]]
    if found.untested:
        turns = name_some(list(map(str, found.untested)))
        lines.append((f"The cause may also be in turn {turns}, which could not be tested.", "yellow"))
    lines.append((f"To see it: {command_in(store, 'diff', reference)}", ""))
    lines.append((f"To take it back: {command_in(store, 'revert', reference)}", ""))
    return lines
