"""A run's turns and checkpoints, as a person reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from waypost._base.text import clip, name_some
from waypost._cli.app import local_time, spell_cost, table_lines
from waypost._cli.paging import Line

if TYPE_CHECKING:
    from waypost._runs.api.log import Checkpoint
    from waypost._runs.history.turns import Turn

_MOST_LANES = 12
_MOST_FILES = 4


def turn_lines(turns: list[Turn]) -> list[Line]:
    """A heading, and then one line for each turn."""
    rows = []
    for turn in turns:
        number = str(turn.turn) if turn.kind == "turn" else "-"
        what = "  => ".join(filter(None, [spell_turn(turn), spell_files(turn)]))
        rows.append([number, str(turn.seq), spell_cost(turn.cost), local_time(turn.time), what])
    heading, *lines = table_lines(["TURN", "SEQ", "COST", "TIME", "WHAT  => FILES"], rows, optional="COST")
    styled: list[Line] = [(heading, "bold")]
    for turn, line in zip(turns, lines, strict=True):
        if turn.kind != "turn":
            styled.append((line, "yellow"))
        else:
            styled.append((line, "" if turn.files or turn.hidden else "dim"))
    return styled


def total_lines(turns: list[Turn]) -> list[Line]:
    """Nothing unless every turn's cost is known."""
    costs = [turn.cost for turn in turns if turn.kind == "turn"]
    if len(costs) < 2 or None in costs:
        return []
    total = f"These {len(costs)} turns cost {spell_cost(round(sum(filter(None, costs)), 9))}"
    if rewound := sum(turn.cost or 0 for turn in turns if turn.kind == "rewind"):
        total += f", and those that were rewound {spell_cost(round(rewound, 9))}"
    return [(f"{total}.", "dim")]


def spell_turn(turn: Turn) -> str:
    labels = [f"[{label}]" for label in turn.labels]
    if turn.calls:
        what = clip("; ".join(clip(call, 100) for call in turn.calls), 240)
    elif turn.kind == "turn":
        what = f'"{clip(turn.text, 100)}"' if turn.text else ""
    else:
        what = f"({clip(turn.text, 100)})"
    return " ".join([*labels, what])


def spell_files(turn: Turn) -> str:
    ignored = f"({turn.hidden} ignored by git)" if turn.hidden else ""
    return f"{name_some(turn.files, _MOST_FILES)} {ignored}".strip()


def checkpoint_lines(found: list[Checkpoint], last: int | None = None) -> list[Line]:
    rows = []
    drawn = list(zip(found, _draw(found), strict=True))
    for checkpoint, (node, split_line) in drawn[-last:] if last else drawn:
        numbers = [str(checkpoint.seq), str(checkpoint.turn), spell_cost(checkpoint.cost)]
        rows.append([node, *numbers, local_time(checkpoint.time), checkpoint.kind, _what(checkpoint)])
        if split_line:
            rows.append([split_line, "", "", "", "", "", ""])
    heading, *lines = table_lines(["", "SEQ", "TURN", "COST", "TIME", "KIND", "WHAT"], rows, optional="COST")
    return [(heading, "bold"), *((line, "") for line in lines)]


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
