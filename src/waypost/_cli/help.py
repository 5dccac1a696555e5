"""How `--help` is laid out. A command's words are in its docstring, which ends with an `Examples:` section."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption
from typer.models import CommandFunctionType

# The commands by job, as `waypost --help` and the manual's reference list them.
GROUPS = {
    "Run an agent": ("wrap", "run", "resume", "demo"),
    "See what it did": ("ls", "show", "log", "diff", "ui"),
    "Answer or steer it": ("approve", "deny", "resolve", "send", "signal", "cancel", "handover"),
    "Go back, or try another way": ("rewind", "revert", "restore", "fork", "apply"),
    "Search the history": ("search", "recall", "cat", "state", "bisect"),
    "Evaluate and test": ("eval", "report", "crashtest"),
    "Work in sandboxes": ("baseline", "episode", "doctor"),
    "Serve runs": ("submit", "worker", "servers", "mcp"),
    "Look after the store": ("size", "prune", "delete", "gc", "verify", "export", "import", "copy"),
}

_EXAMPLES = "\nExamples:\n"
_RANGE = re.compile(r"  \[(\d+<=)?x[<>]=\d+\]|; (\d+<=)?x[<>]=\d+(?=\])")


def _split_examples(docstring: str | None) -> tuple[str, str | None]:
    text, _, examples = inspect.cleandoc(docstring or "").partition(_EXAMPLES)
    return text.strip(), inspect.cleandoc("\n" + examples) or None


def _write_examples(examples: str | None, formatter: Any) -> None:
    """They are never wrapped, so that they can be pasted."""
    if examples:
        with formatter.section("Examples"):
            for line in examples.splitlines():
                formatter.write(f"  {line}\n")


def _option_rows(command: TyperCommand | TyperGroup, ctx: Any) -> list[tuple[str, str]]:
    """Without Typer's `[x>=0]`. A number out of range is refused with a message that gives the range."""
    records = [option.get_help_record(ctx) for option in command.get_params(ctx) if isinstance(option, TyperOption)]
    return [(flags, _RANGE.sub("", text)) for flags, text in filter(None, records)]


class Command(TyperCommand):
    """A command whose `epilog` is its examples, one a line, and whose arguments are shown as their `metavar` is."""

    def __init__(self, name: str | None, **options: Any) -> None:
        super().__init__(name, **options)
        self.help, self.epilog = _split_examples(self.help)

    def _arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(argument.metavar) for argument in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(str(argument.metavar), argument.help or "") for argument in self._arguments()]
        _write_examples(self.epilog, formatter)  # first, since some commands have a screen of options
        for title, rows in (("Arguments", arguments), ("Options", _option_rows(self, ctx))):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=24)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The examples have been shown above the options."""


class Group(TyperGroup):
    """A command that has sub-commands. Its `epilog` is its examples too."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.help, self.epilog = _split_examples(self.help)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog, formatter)


class Root(TyperGroup):
    """`waypost` itself."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        widest = max(map(len, self.commands))
        for title, names in GROUPS.items():
            rows = [(name.ljust(widest), self.commands[name].get_short_help_str(200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)
        with formatter.section("Options"):
            formatter.write_dl(_option_rows(self, ctx))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        formatter.write_text(self.epilog)


class Commands(typer.Typer):
    """A Typer whose commands are of the class `Command`, unless they name another."""

    def command(self, name: str | None = None, **options: Any) -> Callable[[CommandFunctionType], CommandFunctionType]:
        options.setdefault("cls", Command)
        return super().command(name, **options)
