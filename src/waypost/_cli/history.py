"""`waypost log`, `diff` and `cat`."""

from __future__ import annotations

import codecs
import json as jsonlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost._base.errors import StoreDamaged
from waypost._base.text import clip, name_some
from waypost._base.values import spell
from waypost._cli.app import (
    JsonOption,
    Reference,
    RunId,
    StoreOption,
    app,
    jsonable,
    local_time,
    open_store,
    say,
    say_json,
    say_table,
    spell_cost,
    split,
)
from waypost._dialects import calls_in, results_in, text_of
from waypost._journal.reader import Span
from waypost._runs.access import journal_of, storage_of
from waypost._runs.api.log import Checkpoint, checkpoints
from waypost._runs.api.upkeep import locate
from waypost._runs.api.views import stream_file
from waypost._runs.options import check_id

if TYPE_CHECKING:
    from waypost._upkeep.compare import Diff

_SIGNS = {"removed": "-", "added": "+", "changed": "~"}
_MOST_LANES = 12


@app.command()
def log(id: RunId, store: StoreOption = None, json: JsonOption = False) -> None:
    """List a run's checkpoints, oldest first. * marks the present branch, o one that a rewind left."""
    found: list[Checkpoint] = []
    damage = None
    with open_store(store) as opened:
        catalog = storage_of(opened).catalog
        run = catalog.find(check_id(id)).number
        try:
            found.extend(checkpoints(journal_of(opened), Span(run, 1, catalog.head(run))))  # those before damage stay
        except StoreDamaged as error:
            damage = error
    if json:
        say_json(found)
    else:
        rows = []
        for checkpoint, (node, split_line) in zip(found, _draw(found), strict=True):
            numbers = [str(checkpoint.seq), str(checkpoint.turn), spell_cost(checkpoint.cost)]
            rows.append([node, *numbers, local_time(checkpoint.time), checkpoint.kind, _what(checkpoint)])
            if split_line:
                rows.append([split_line, "", "", "", "", "", ""])
        say_table(["", "SEQ", "TURN", "COST", "TIME", "KIND", "WHAT"], rows, optional="COST")
    if damage:
        raise damage


def _what(checkpoint: Checkpoint) -> str:
    notes = []
    if checkpoint.label:
        notes.append(f"[{checkpoint.label}]")
    if not checkpoint.restorable:
        notes.append("(pruned)")
    if checkpoint.forks:
        notes.append(f"(forked as {name_some(checkpoint.forks, 5)})")
    return " ".join([*notes, clip(checkpoint.summary, 100)])


def _draw(found: list[Checkpoint]) -> list[tuple[str, str]]:
    """For each checkpoint, its line of the graph, and the line on which later branches part from it."""
    children: dict[int, list[int]] = {}
    for checkpoint in found:
        children.setdefault(checkpoint.parent or 0, []).append(checkpoint.seq)
    current = {checkpoint.seq for checkpoint in found if checkpoint.current}
    lanes: list[int] = []  # the checkpoint that each lane runs to, or 0
    lines = []

    def free_lane(start: int) -> int:
        if 0 not in lanes[start:]:
            lanes.append(0)
        return lanes.index(0, start)

    def text(cells: list[str], joined: range = range(0)) -> str:
        line = "".join(cell + ("-" if lane in joined else " ") for lane, cell in enumerate(cells))
        return line[: 2 * _MOST_LANES].rstrip()

    for seq in (checkpoint.seq for checkpoint in found):
        lane = lanes.index(seq) if seq in lanes else free_lane(0)
        cells = ["|" if due else " " for due in lanes]
        cells[lane] = cells[min(lane, _MOST_LANES - 1)] = "*" if seq in current else "o"
        # The present branch keeps the lane, so that it runs straight down.
        first, *others = sorted(children.get(seq, [0]), key=lambda child: (child not in current, -child))
        lanes[lane] = first
        new = []
        for child in others:
            new.append(free_lane(lane + 1))
            lanes[new[-1]] = child
        parting = ""
        if new:
            marks = {lane: "+"} | dict.fromkeys(new, ".")
            parting = text([marks.get(at, "|" if due else " ") for at, due in enumerate(lanes)], range(lane, max(new)))
        lines.append((text(cells), parting))
    return lines


@app.command()
def diff(
    old: Annotated[str, typer.Argument(metavar="A", help="A checkpoint: ID, ID@SEQ, ID@LABEL or ID@turn:N.")],
    new: Annotated[str, typer.Argument(metavar="B", help="Another, of any run.")],
    patch: Annotated[bool, typer.Option("--patch", help="Only the files, in a form for `git apply`.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show how messages, state and files differ between two checkpoints."""
    with open_store(store) as opened:
        if patch:
            for reference in (old, new):
                storage_of(opened).catalog.restorable(locate(opened, *split(reference))[1])
        found = opened.diff(old, new)
    if json:
        say_json(found)
    elif patch:
        _write(change.patch.encode() for change in found.files or ())
    else:
        say_diff(found)


def as_text(value: Any, limit: int) -> str:
    try:
        return clip(jsonlib.dumps(jsonable(value), ensure_ascii=False), limit)
    except ValueError:
        return "<a number too large to show>"


def say_diff(found: Diff) -> None:
    from waypost._upkeep.compare import spell_move

    say(f"{found.old} -> {found.new}")
    if found.files == [] and not (found.messages or found.state):
        say("No differences.")
    _say_section("messages", _message_lines(found))
    _say_section("state", _state_lines(found))
    _say_section("files", _file_lines(found))
    _say_section("git refs", [spell_move(move) for move in found.refs])
    patches = "".join(change.patch for change in found.files or ())
    if patches:
        say("\n" + patches, end="")


def _say_section(title: str, lines: list[str]) -> None:
    if lines:
        say(f"\n{title}")
    for line in lines:
        say(f"  {line}")


def _message_lines(found: Diff) -> list[str]:
    lines = []
    for item in found.messages:
        calls = [f"{call.tool} {as_text(call.args, 2000)}" for call in calls_in(item.message)]
        parts = [text_of(item.message), *calls, *(text for _, text in results_in(item.message))]
        lines.append(f"{_SIGNS[item.change]} {item.origin}: {clip('  '.join(filter(None, parts)), 2000)}")
    return lines


def _state_lines(found: Diff) -> list[str]:
    lines = []
    for edit in found.state:
        values = []
        if edit.change != "added":
            values.append(as_text(edit.old, 200))
        if edit.change != "removed":
            values.append(as_text(edit.new, 200))
        lines.append(f"{_SIGNS[edit.change]} {spell('state', edit.path)}: {' -> '.join(values)}")
    return lines


def _file_lines(found: Diff) -> list[str]:
    from waypost._upkeep.compare import is_git_data

    if found.files is None:
        return ["not compared: retention has dropped one of these checkpoints"]
    lines = []
    for change in found.files:
        if not is_git_data(change.path):
            slash = "/" if change.kind == "folder" else ""
            lines.append(f"{_SIGNS[change.change]} {name_some([change.path])}{slash}")
    hidden = len(found.files) - len(lines)
    if hidden:
        lines.append(f"~ {hidden} path(s) under .git")
    return lines


@app.command()
def cat(
    reference: Reference,
    path: Annotated[str, typer.Argument(metavar="PATH", help="From the workspace's root; or an output:... reference.")],
    store: StoreOption = None,
) -> None:
    """Print one file as it was at a checkpoint."""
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
