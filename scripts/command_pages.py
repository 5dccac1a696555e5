"""The manual's page on the command, which is every `--help` at one fixed width."""

from __future__ import annotations

import importlib
from typing import Any

import typer

from waypost._cli import _COMMANDS
from waypost._cli.app import app
from waypost._cli.help import GROUPS

WIDTH = 100


def help_of(command: Any, name: str, parent: Any) -> list[str]:
    context = typer.Context(command, info_name=name, parent=parent)
    paragraphs = [f"### `{context.command_path}`", f"```text\n{command.get_help(context).strip()}\n```"]
    for inner_name, inner in getattr(command, "commands", {}).items():
        paragraphs += help_of(inner, inner_name, context)
    return paragraphs


def command_pages() -> dict[str, list[str]]:
    """The page's paragraphs, by the name of its file."""
    for module in _COMMANDS:
        importlib.import_module(f"waypost._cli.{module}")
    root: Any = typer.main.get_command(app)
    context = typer.Context(root, info_name="waypost", terminal_width=WIDTH, **root.context_settings)
    rows = ["| Job | Commands |", "| --- | --- |"]
    sections = []
    for job, names in GROUPS.items():
        rows.append(f"| {job} | {', '.join(f'[`{name}`](#waypost-{name})' for name in names)} |")
        sections.append(f"## {job}")
        for name in names:
            sections += help_of(root.commands[name], name, context)
    opening = (
        "This is what `waypost COMMAND --help` prints, for every command. "
        "[Exit codes and variables](../reference.md) has what they all share."
    )
    return {"commands.md": ["# Commands", opening, "\n".join(rows), *sections]}
