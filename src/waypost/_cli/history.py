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
    split,
)
from waypost._dialects import calls_in, results_in, text_of
from waypost._journal.reader import Span
from waypost._runs.log import Checkpoint, checkpoints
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
        catalog = opened._storage.catalog
        run = catalog.find(check_id(id)).number
        try:
            found.extend(checkpoints(opened._journal, Span(run, 1, catalog.head(run))))  # those before damage stay
        except StoreDamaged as error:
            damage = error
    if json:
        say_json(found)
    else:
        rows = []
        for checkpoint, (node, split_line) in zip(found, _draw(found), strict=True):
            notes = [f"[{checkpoint.label}]"] if checkpoint.label else []
            notes += [] if checkpoint.restorable else ["(pruned)"]
            notes += [f"(forked as {name_some(checkpoint.forks, 5)})"] if checkpoint.forks else []
            what = " ".join([*notes, clip(checkpoint.summary, 100)])
            rows.append(
                [node, str(checkpoint.seq), str(checkpoint.turn), local_time(checkpoint.time), checkpoint.kind, what]
            )
            if split_line:
                rows.append([split_line, "", "", "", "", ""])
        say_table(["", "SEQ", "TURN", "TIME", "KIND", "WHAT"], rows)
    if damage:
        raise damage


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
        lanes[lane], new = first, []
        for child in others:
            new.append(free_lane(lane + 1))
            lanes[new[-1]] = child
        parting = ["+" if at == lane else "." if at in new else "|" if due else " " for at, due in enumerate(lanes)]
        lines.append((text(cells), text(parting, range(lane, max(new))) if new else ""))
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
        for reference in (old, new) if patch else ():
            opened._storage.catalog.restorable(opened._locate(*split(reference))[1])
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
    from waypost._upkeep.compare import is_git_data, spell_move

    say(f"{found.old} -> {found.new}")
    if found.files == [] and not (found.messages or found.state):
        say("No differences.")
    if found.messages:
        say("\nmessages")
    for item in found.messages:
        calls = [f"{call.tool} {as_text(call.args, 2000)}" for call in calls_in(item.message)]
        parts = [text_of(item.message), *calls, *(text for _, text in results_in(item.message))]
        say(f"  {_SIGNS[item.change]} {item.origin}: {clip('  '.join(filter(None, parts)), 2000)}")
    if found.state:
        say("\nstate")
    for edit in found.state:
        values = [edit.old] * (edit.change != "added") + [edit.new] * (edit.change != "removed")
        say(f"  {_SIGNS[edit.change]} {spell('state', edit.path)}: {' -> '.join(as_text(v, 200) for v in values)}")
    if found.files is None:
        say("\nfiles\n  not compared: retention has dropped one of these checkpoints")
    elif found.files:
        say("\nfiles")
        shown = [change for change in found.files if not is_git_data(change.path)]
        for change in shown:
            say(f"  {_SIGNS[change.change]} {name_some([change.path])}{'/' * (change.kind == 'folder')}")
        if hidden := len(found.files) - len(shown):
            say(f"  ~ {hidden} path(s) under .git")
    if found.refs:
        say("\ngit refs")
    for move in found.refs:
        say(f"  {spell_move(move)}")
    if patches := "".join(change.patch for change in found.files or ()):
        say("\n" + patches, end="")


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
        _write([view.read_output(path)] if is_output else view._stream_file(path))


def _write(chunks: Any) -> None:
    """Exact bytes for a file or a pipe; for a terminal, text that cannot drive it."""
    if not sys.stdout.isatty():
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
        return
    for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
        say(text, end="")
