"""`waypost rewind` and `waypost fork`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from waypost._base.errors import UsageError, WaypostError
from waypost._base.text import name_some
from waypost._cli import completion
from waypost._cli.app import JsonOption, Reference, SeenOption, StoreOption, app, open_store, say, say_json, split
from waypost._cli.approving import ask_yes, has_terminal
from waypost._cli.diff_text import as_text, diff_lines
from waypost._cli.next_step import command_in
from waypost._cli.paging import show
from waypost._cli.settings import recorded_secrets
from waypost._cli.tools_file import load_tools
from waypost._effects.tools import AnyTool
from waypost._journal.extensions import COMMAND
from waypost._runs.access import set_secrets, setup_of
from waypost._runs.api.views import RunView

if TYPE_CHECKING:
    from waypost._runs.branches.preview import RewindPreview


@app.command()
def rewind(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="ID@SEQ",
            help="The checkpoint to go back to: ID@SEQ, ID@LABEL or ID@turn:N.",
            autocompletion=completion.checkpoints,
        ),
    ],
    force: Annotated[
        bool,
        typer.Option("--force", help="If the workspace has changes that no checkpoint holds, save them and go on."),
    ] = False,
    only: Annotated[
        Literal["files", "conversation"] | None, typer.Option(help="Rewind only the files, or only the conversation.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Take back other people's work without asking.")] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="First take back the outside effects whose tools have an undo.")
    ] = False,
    tools: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE.py", help="With --undo: the file of those tools. Default: the files that the run was given."
        ),
    ] = None,
    seen: SeenOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Take a run's conversation and files back to a checkpoint.

    Its state goes back too. Outside effects, such as a payment, stay unless you give --undo. The later checkpoints are
    kept, so a rewind can be taken back.

    Examples:
        waypost rewind fix@turn:2 --dry-run
        waypost rewind fix@turn:2
        waypost rewind fix@turn:1 --only conversation
    """
    from waypost._runs.branches.rewind import rewind_run

    id, to = split(reference)
    if to is None:
        raise UsageError(f"Say which checkpoint to go back to, as {id}@SEQ. `waypost log {id}` lists them.")
    if tools and not undo:
        raise UsageError("--tools names the tools for --undo. Add --undo, or leave --tools out.")
    with open_store(store) as opened:
        set_secrets(opened, recorded_secrets(opened.read(id)))
        undoing = _tools_for_undo(opened.read(id), tools) if undo else None
        if dry_run:
            preview = opened.preview_rewind(id, to, only=only)
            if json:
                say_json(preview)
            else:
                _say_preview(preview, undoing or [], refused=not force and only != "conversation")
            return
        if has_terminal() and sys.stdout.isatty() and not (yes or json):
            preview = opened.preview_rewind(id, to, only=only)
            if force or not preview.unsaved:
                _ask_about_others(preview)
        record, seq, others, undone = rewind_run(opened, id, to, force=force, only=only, seen=seen, undo=undoing)
        back = command_in(opened, "rewind", f"{id}@{record.seq - 1}")
    assert record.progress
    if json:
        say_json(
            {"id": id, "seq": seq, "turn": record.progress.turn, "undo": record.seq - 1, "others": others}
            | ({"undone": undone} if undo else {})
        )
    else:
        for effect in undone:
            say(f"Undone: {effect['tool']} {as_text(effect['args'], 200)}")
        say(f"Rewound {id} {record.reason}. To undo: {back}")
        if undone:
            say("That would bring back its checkpoints, and not those effects.")


def _tools_for_undo(view: RunView, files: list[str] | None) -> list[AnyTool]:
    files = files or (COMMAND.of(setup_of(view)) or {}).get("tools")
    if not files:
        raise UsageError(f"Run {view.id} names no tools file, so no undo is known. Give one with --tools FILE.py.")
    tools, _ = load_tools(files)
    return tools


def _ask_about_others(preview: RewindPreview) -> None:
    """`--force` has answered for the unsaved changes already."""
    if {path for work in preview.others for path in work.paths} <= set(preview.unsaved):
        return
    if not ask_yes("Rewind?", _others_lines(preview)):
        raise WaypostError("Nothing was rewound. To keep the files, rewind with --only conversation, or fork.")


def _others_lines(preview: RewindPreview) -> list[str]:
    from waypost._runs.branches.others import describe_work

    return [f"This would take back {describe_work(work)}." for work in preview.others]


def _say_preview(preview: RewindPreview, undoing: list[AnyTool], *, refused: bool) -> None:
    show(diff_lines(preview.diff, sums_up_git=True), may_page=False)
    can_undo = {tool.name for tool in undoing if tool.undo}
    undone = [effect for effect in preview.effects if effect["tool"] in can_undo and effect["status"] == "done"]
    staying = [effect for effect in preview.effects if effect not in undone]
    for fate, effects in (("be undone", undone), ("stay", staying)):
        if effects:
            say(f"\noutside effects that would {fate}")
        for effect in effects:
            doubt = "" if effect["status"] == "done" else " (in doubt)"
            say(f"  {effect['tool']} {as_text(effect['args'], 200)}{doubt}")
    for line in _others_lines(preview):
        say(f"\n{line}")
    if preview.unsaved:
        outcome = "The rewind needs --force, which saves them first." if refused else "They would be saved first."
        say(f"\nNo checkpoint holds the changes to {name_some(preview.unsaved)}. {outcome}")


@app.command()
def fork(
    reference: Reference,
    id: Annotated[
        str | None, typer.Option("--id", metavar="NEW", help="The fork's id. Default: the run's, with a suffix.")
    ] = None,
    workspace: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder for the fork's files. With --count, each fork gets one under it."
        ),
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, metavar="N", help="Make N forks, named NEW-1 to NEW-N.")] = None,
    allow_repeats: Annotated[
        bool, typer.Option("--allow-repeats", help="Do not hold calls that repeat another branch's outside effects.")
    ] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Start new runs from a checkpoint, and print their ids.

    A fork has the conversation, state and files of that checkpoint, in a workspace of its own. The first run stays as
    it is. Without --workspace the folder is in the store, and `waypost show` gives its path.

    Examples:
        waypost fork fix@turn:2 --id other --workspace ../other
        waypost fork fix@turn:1 --id try --count 3
    """
    source, at = split(reference)
    holds = False if allow_repeats else None
    with open_store(store) as opened:
        if at is None:
            set_secrets(opened, recorded_secrets(opened.read(source)))
        if count is None:
            ids = [opened.fork(source, at, new_id=id, workspace=workspace, hold_repeats=holds)]
        else:
            ids = opened.fork_many(source, at, count=count, new_id=id, workspace=workspace, hold_repeats=holds)
        if json:
            say_json([{"id": view.id, "seq": view.seq, "workspace": view.workspace} for view in map(opened.read, ids)])
        else:
            say("\n".join(ids))
