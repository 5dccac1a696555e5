"""A diff, as a person reads it."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from waypost._base.text import clip, name_some
from waypost._base.values import spell
from waypost._cli.app import jsonable
from waypost._cli.paging import Line, Style
from waypost._dialects import calls_to_show, results_in, text_of

if TYPE_CHECKING:
    from waypost._upkeep.compare import Diff, FileChange

_SIGNS = {"removed": "-", "added": "+", "changed": "~", "renamed": ">"}
_STYLES: dict[str, Style] = {"-": "red", "+": "green", "@": "cyan"}
_BAR_WIDTH = 40
_MOST_NAME_WIDTH = 60
PRUNED = "not compared: one of these checkpoints has been pruned"


def as_text(value: Any, limit: int) -> str:
    try:
        return clip(json.dumps(jsonable(value), ensure_ascii=False), limit)
    except ValueError:
        return "<a number too large to show>"


def diff_lines(found: Diff, *, only_files: bool = False, sums_up_git: bool = False) -> list[Line]:
    from waypost._upkeep.compare import is_git_data, spell_move

    lines: list[Line] = [(f"{found.old} -> {found.new}", "bold")]
    if not only_files:
        lines += _section("messages", _message_lines(found))
        lines += _section("state", _state_lines(found))
    files = [change for change in found.files or () if not (sums_up_git and is_git_data(change.path))]
    listed = [PRUNED] if found.files is None else file_lines(files)
    if under_git := len(found.files or ()) - len(files):
        listed.append(f"~ {under_git} path(s) under .git")
    lines += _section("files", listed + hidden_lines(found.hidden))
    lines += _section("git refs", [spell_move(move) for move in found.refs])
    if len(lines) == 1:
        lines.append(("No files differ." if only_files else "No differences.", ""))
    if patches := patch_lines(files):
        lines += [("", ""), *patches]
    return lines


def hidden_lines(count: int) -> list[str]:
    return [f"{count} more file(s), under .git or ignored by git: --all shows them"] if count else []


def _section(title: str, items: list[str]) -> list[Line]:
    if not items:
        return []
    return [("", ""), (title, "bold"), *((f"  {item}", _STYLES.get(item[0], "")) for item in items)]


def _message_lines(found: Diff) -> list[str]:
    lines = []
    for item in found.messages:
        calls = [f"{tool} {as_text(args, 2000)}" for tool, args in calls_to_show(item.message)]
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


def _name(change: FileChange) -> str:
    name = name_some([change.path])
    if change.old_path is not None:
        return f"{name_some([change.old_path])} -> {name}"
    return f"{name}/" if change.kind == "folder" else name


def file_lines(files: list[FileChange]) -> list[str]:
    return [f"{_SIGNS[change.change]} {_name(change)}" for change in files]


def patch_lines(files: list[FileChange]) -> list[Line]:
    lines: list[Line] = []
    is_header = False
    for line in "".join(change.patch for change in files).split("\n")[:-1]:
        if line.startswith(("diff --git ", "@@ ")):
            is_header = line.startswith("diff")
        lines.append((line, "bold" if is_header else _STYLES.get(line[:1], "")))
    return lines


def stat_lines(found: Diff) -> list[Line]:
    if found.files is None:
        return [(PRUNED, "")]
    files = [change for change in found.files if change.kind != "folder"]
    name_width = min(max((len(_name(change)) for change in files), default=0), _MOST_NAME_WIDTH)
    most = max([_BAR_WIDTH, *(change.lines_added + change.lines_removed for change in files)])
    lines: list[Line] = []
    for change in files:
        plus_count = -(-change.lines_added * _BAR_WIDTH // most)
        minus_count = -(-change.lines_removed * _BAR_WIDTH // most)
        size = "Bin" if "\nBinary files " in change.patch else change.lines_added + change.lines_removed
        row = f" {_name(change):{name_width}} | {size:>5} {'+' * plus_count}{'-' * minus_count}"
        lines.append((row.rstrip(), _STYLES.get(_SIGNS[change.change], "")))
    added = sum(change.lines_added for change in files)
    removed = sum(change.lines_removed for change in files)
    lines.append((f" {len(files)} file(s) changed, {added} line(s) added, {removed} removed", "bold"))
    return lines + [(f" {line}", "dim") for line in hidden_lines(found.hidden)]
