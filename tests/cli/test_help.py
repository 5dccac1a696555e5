"""Every command is in a group, explains its arguments and options, and has examples that the parser accepts."""

import re
import shlex

import pytest
import typer

from waypost._cli import _load_commands
from waypost._cli.app import app
from waypost._cli.help import GROUPS

_load_commands([])
ROOT = typer.main.get_command(app)


def below(group, path):
    for name, command in group.commands.items():
        if not command.hidden:
            yield (*path, name), command
            if hasattr(command, "commands"):
                yield from below(command, (*path, name))


COMMANDS = [pytest.param(path, command, id=" ".join(path)) for path, command in below(ROOT, ())]


def parse(words):
    """As the command does, but without running it. Raises for words that it would refuse."""
    command = ROOT
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    return command.make_context(name, words)


def test_every_command_is_in_one_group():
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(ROOT.commands)


def test_the_list_has_one_whole_line_for_each_command(cli):
    text = cli("--help", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "waypost demo" in text.partition(next(iter(GROUPS)))[0]
    for title, names in GROUPS.items():
        lines = text.partition(f"\n{title}:\n")[2].partition("\n\n")[0].splitlines()
        assert [line.split()[0] for line in lines] == list(names)
        assert all(re.search(r"\w\.$", line) for line in lines), lines


@pytest.mark.parametrize(("path", "command"), COMMANDS)
def test_a_command_has_examples_that_are_accepted(path, command):
    examples = [shlex.split(line) for line in (command.epilog or "").splitlines()]
    assert examples, "end its docstring with an `Examples:` section"
    for words in examples:
        assert words[: len(path) + 1] == ["waypost", *path]
        parse(words[1:])


@pytest.mark.parametrize(
    "words", ["show", "show a b", "ls --nothing", "rewind a@1 --only half", "episode create a", "run --max-turns x"]
)
def test_a_wrong_example_would_be_refused(words):
    with pytest.raises(Exception, match=r"Missing|No such option|unexpected extra|not one of|valid|should be"):
        parse(words.split())


@pytest.mark.parametrize(("path", "command"), COMMANDS)
def test_a_commands_help_explains_it_in_80_columns(path, command):
    assert [parameter.name for parameter in command.params if not (parameter.help or "").endswith(".")] == []
    text = command.get_help(typer.Context(command, info_name=" ".join(["waypost", *path]), terminal_width=78))
    assert max(map(len, text.splitlines())) <= 80
    assert all(f"\n  {example}" in text for example in command.epilog.splitlines())
    assert "None" not in text.partition("\n")[0], "give each argument a metavar"
