"""`waypost log`, `diff`, `cat` and `search`."""

from __future__ import annotations

import codecs
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost._base.errors import StoreDamaged, UsageError
from waypost._cli import completion
from waypost._cli.app import JsonOption, Reference, RunId, StoreOption, app, open_store, say, say_json, split
from waypost._cli.diff_text import PRUNED, diff_lines, patch_lines, stat_lines
from waypost._cli.help import Command
from waypost._cli.log_text import checkpoint_lines, total_lines, turn_lines
from waypost._cli.paging import Line, show
from waypost._journal.reader import Span
from waypost._runs.access import journal_of, storage_of
from waypost._runs.api.log import Checkpoint, checkpoints
from waypost._runs.api.store import Store
from waypost._runs.api.upkeep import locate
from waypost._runs.api.views import stream_file

if TYPE_CHECKING:
    from waypost._runs.history.steps import Step
    from waypost._runs.history.turns import Turn

_FOLLOW_SECONDS = 0.5
_AFTER_DASHES = "waypost.words_after_dashes"

Paths = Annotated[list[str] | None, typer.Argument(metavar="[-- PATH...]", help="Only these files or folders.")]
AllOption = Annotated[bool, typer.Option("--all", help="Include the files under .git, and those that git ignores.")]


@app.command()
def log(
    id: RunId,
    paths: Paths = None,
    patch: Annotated[bool, typer.Option("--patch", "-p", help="Show each turn's changes to files.")] = False,
    last: Annotated[int | None, typer.Option("--last", "-n", min=1, metavar="N", help="List only the last N.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing for as long as the run is running.")
    ] = False,
    all: AllOption = False,
    by_checkpoint: Annotated[
        bool,
        typer.Option(
            "--checkpoints",
            help="List checkpoints, not turns. * marks the present branch, and o one that a rewind left.",
        ),
    ] = False,
    by_turn: Annotated[bool, typer.Option("--turns", help="With --json: give turns, not checkpoints.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """List a run's turns, with their calls, files and cost.

    The oldest comes first.

    Examples:
        waypost log fix
        waypost log fix --patch -- src/parser.py
        waypost log fix --checkpoints
    """
    needs_turns = bool(by_turn or paths or patch or all)
    if by_checkpoint and needs_turns:
        raise UsageError("--checkpoints takes no paths, -p, --all or --turns. Leave one or the other out.")
    if json and patch:
        raise UsageError("For a turn's patches as JSON, use `waypost diff ID@turn:N --json`.")
    with open_store(store) as opened:
        locate(opened, id, None)
        has_no_turns = not follow and storage_of(opened).catalog.list_runs(id)[0].turn == 0
        if not needs_turns and (by_checkpoint or json or has_no_turns):
            _log_checkpoints(opened, id, last, follow=follow, as_json=json)
            return
        listing = _TurnLog(opened, id, paths, all=all, patch=patch, as_json=json)
        if follow:
            listing.follow(last)
        else:
            listing.show(last)


def _log_checkpoints(store: Store, id: str, last: int | None, *, follow: bool, as_json: bool) -> None:
    found: list[Checkpoint] = []
    _, head = locate(store, id, None)
    try:
        found.extend(checkpoints(journal_of(store), Span(head.run, 1, head.seq)))
    finally:  # those before damage are shown
        latest = found[-last:] if last else found
        if not as_json:
            show(checkpoint_lines(found, last), may_page=not follow)
        elif not follow:
            say_json(latest)
    if follow:
        for checkpoint in store.follow(id, after=latest[0].seq - 1 if as_json else head.seq):
            if as_json:
                say_json(checkpoint, indent=None)
            else:
                show(checkpoint_lines([checkpoint])[1:])


class _TurnLog:
    def __init__(
        self, store: Store, id: str, paths: list[str] | None, *, all: bool, patch: bool, as_json: bool
    ) -> None:
        self._store = store
        self._id = id
        self._paths = paths
        self._all = all
        self._patch = patch
        self._as_json = as_json

    def _rows(self, last: int | None) -> list[tuple[Step, Turn]]:
        from waypost._runs.history.turns import list_turns

        _, head = locate(self._store, self._id, None)
        return list_turns(storage_of(self._store), head, self._paths, last, all=self._all)

    def show(self, last: int | None) -> None:
        try:
            rows = self._rows(last)
        except StoreDamaged:
            if not self._as_json:
                _log_checkpoints(self._store, self._id, last, follow=False, as_json=False)
            raise
        if self._as_json:
            say_json([turn for _, turn in rows])
        else:
            show(self._lines(rows) + total_lines([turn for _, turn in rows]))

    def follow(self, last: int | None) -> None:
        """A turn is printed once its calls have ended, so that its line is whole."""
        from waypost._runs.history.turns import list_turns, list_turns_since

        storage = storage_of(self._store)
        printed: set[tuple[str, Any]] = set()
        seen = None
        is_live = True
        while is_live:
            run, head = locate(self._store, self._id, None)
            is_live = storage.leases.is_owned(run.number) or head != locate(self._store, self._id, None)[1]
            if head != seen or not is_live:
                if seen is None:
                    rows = list_turns(storage, head, self._paths, None, all=self._all)
                else:
                    rows = list_turns_since(storage, head, seen, self._paths, all=self._all)
                rows = [row for row in rows if not (is_live and row[0].is_open)]
                new = [(step, turn) for step, turn in rows if (f"{step.kind} {step.turn}", step.before) not in printed]
                printed |= {(f"{step.kind} {step.turn}", step.before) for step, _ in new}
                self._print(new[-last:] if last and seen is None else new, with_heading=seen is None)
                seen = head
            time.sleep(_FOLLOW_SECONDS if is_live else 0)

    def _print(self, rows: list[tuple[Step, Turn]], *, with_heading: bool) -> None:
        if self._as_json:
            for _, turn in rows:
                say_json(turn, indent=None)
        else:
            show(self._lines(rows)[0 if with_heading else 1 :], may_page=False)

    def _lines(self, rows: list[tuple[Step, Turn]]) -> list[Line]:
        heading, *lines = turn_lines([turn for _, turn in rows])
        if not self._patch:
            return [heading, *lines]
        from waypost._runs.history.diffs import files_of_step

        shown = [heading]
        for (step, _), (line, _) in zip(rows, lines, strict=True):
            files = files_of_step(storage_of(self._store), step, self._paths, all=self._all)
            patches = [(PRUNED, "dim")] if files is None else patch_lines(files)
            shown += [(line, "yellow"), *patches, ("", "")] if patches else [(line, "yellow")]
        return shown


class _WithPaths(Command):
    """As in git, what follows `--` is paths. The parser does not say where that was."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_AFTER_DASHES] = len(args) - args.index("--") - 1 if "--" in args else 0
        return super().parse_args(ctx, args)


@app.command(cls=_WithPaths)
def diff(
    context: typer.Context,
    old: Annotated[
        str,
        typer.Argument(
            metavar="A",
            help="A run, or a checkpoint: ID@SEQ, ID@LABEL or ID@turn:N.",
            autocompletion=completion.checkpoints,
        ),
    ],
    new: Annotated[
        str | None,
        typer.Argument(
            metavar="[B]",
            help="A second run or checkpoint, to compare with the first.",
            autocompletion=completion.checkpoints,
        ),
    ] = None,
    paths: Paths = None,
    patch: Annotated[
        bool, typer.Option("--patch", help="Print only the changes to files, in a form for `git apply`.")
    ] = False,
    stat: Annotated[bool, typer.Option("--stat", help="Print only how many lines of each file differ.")] = False,
    all: AllOption = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show what a run or a turn changed, or compare two checkpoints.

    ID alone shows the whole run's changes, and ID@turn:N those of one turn.

    Examples:
        waypost diff fix
        waypost diff fix@turn:2
        waypost diff try-1 try-2 --stat
    """
    if new is not None and context.meta[_AFTER_DASHES] == len(paths or ()) + 1:
        paths = [new, *(paths or ())]
        new = None
    with open_store(store) as opened:
        if json:
            say_json(opened.diff(old, new, paths=paths))
            return
        if patch:
            _write([opened.patch(old, new, paths=paths, all=all)])
            return
        found = opened.diff(old, new, paths=paths, all=all, renames=True)
    is_whole_run = new is None and "@" not in old
    show(stat_lines(found) if stat else diff_lines(found, only_files=is_whole_run or bool(paths)))


@app.command()
def search(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="The words to look for.")],
    kind: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="Only hits of this kind: user, model, result, effect, decision, milestone or file."
        ),
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="Show at most N hits.")] = 20,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Search the history of every run.

    This includes the contexts that handovers have archived, but not turns that were rewound.

    Examples:
        waypost search "parser.py"
    """
    with open_store(store) as opened:
        hits = opened.search(query, kind=kind, limit=limit)
    if json:
        say_json(hits)
        return
    if not hits:
        say("Nothing found.", error=True)
    elif not any(hit.exact for hit in hits):
        say("Nothing matches exactly. These come nearest.", error=True)
    lines: list[Line] = []
    for hit in hits:
        lines.append((f"{hit.run}@turn:{hit.turn}  {hit.kind} {hit.ref}".rstrip(), "yellow"))
        lines += [(f"  {line}", "") for line in hit.text.strip().split("\n")]
    show(lines)


@app.command()
def cat(
    reference: Reference,
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="The file, from the workspace's root. Or the output:... reference of a long result."
        ),
    ],
    store: StoreOption = None,
) -> None:
    """Print one file as it was at a checkpoint.

    Examples:
        waypost cat fix@turn:2 src/parser.py
    """
    with open_store(store) as opened:
        view = opened.read(*split(reference))
        is_output = path.startswith("output:") and len(path) == 73
        _write([view.read_output(path)] if is_output else stream_file(view, path))


def _write(chunks: Any) -> None:
    """Exact bytes for a file or a pipe; for a terminal, text that cannot drive it."""
    if not sys.stdout.isatty():
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
        return
    for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
        say(text, end="")
