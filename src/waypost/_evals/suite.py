"""Reading a suite. Everything that can be wrong with one is found here, before anything starts."""

from __future__ import annotations

import difflib
import json
import os
import re
import tomllib
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from waypost._base.errors import UsageError
from waypost._base.text import read_typed
from waypost._base.values import freeze
from waypost._episodes.changes import words_of
from waypost._episodes.contract import checked_patterns
from waypost._episodes.grading import Verifier
from waypost._episodes.overlay import Files, is_plain_path, read_folder
from waypost._episodes.recipe import Recipe

MOST_ATTEMPTS = 10_000
MOST_COMMAND_BYTES = 100_000
MOST_SECONDS = 1e7
_MOST_TASKS_BYTES = 256 << 20
_MOST_SCRIPT_BYTES = 1 << 20
TASK_ID = re.compile(r"\w[\w.:+/-]{0,199}")
ORACLE = "oracle"
NOP = "nop"
CLAUDE_CODE = "claude-code"
CODEX = "codex"
AGENT_NAMES = (ORACLE, NOP, CLAUDE_CODE, CODEX)

AgentChoice = Mapping[str, Any] | str  # a table as in a suite, or a name
Kind = tuple[Any, str]  # a type, and what to tell someone who gave another
_TEXT: Kind = (Annotated[str, Meta(pattern=r"\S")], "text that is not empty")
_TEXTS: Kind = (list[str], "a list of patterns")
_COUNT: Kind = (Annotated[int, Meta(gt=0, lt=1 << 62)], "a whole number above 0")
_SECONDS: Kind = (Annotated[float, Meta(gt=0, le=MOST_SECONDS)], "seconds, above 0 and up to 10,000,000")
_FILES: Kind = (str | dict[str, str], "a folder's path, or a table of paths and their text")
_TABLE: Kind = (dict[str, Any], "a table")
_SHARED = {  # what a task may set, and a suite may set for all its tasks
    **dict.fromkeys(("baseline", "goal", "setup", "verify", "solution"), _TEXT),
    "verifier": (Literal["fresh", "shared"], '"fresh" or "shared"'),
    "must_pass": (Annotated[list[_TEXT[0]], Meta(min_length=1)], "a list of one or more tests' names"),  # type: ignore[valid-type]
    **dict.fromkeys(("files", "verify_files"), _FILES),
    **dict.fromkeys(("may_change", "artifacts"), _TEXTS),
    **dict.fromkeys(("seconds", "verify_seconds"), _SECONDS),
    **dict.fromkeys(("tokens", "turns"), _COUNT),
    "cost": (Annotated[float, Meta(gt=0, le=1e7)], "US dollars, above 0"),
    "metadata": _TABLE,
}
_TASK = _SHARED | {"id": (str | int, "text")}
_SUITE = _SHARED | {
    "agent": (dict[str, Any] | str, "a table, or a name"),
    "attempts": (Annotated[int, Meta(gt=0, le=MOST_ATTEMPTS)], f"a whole number from 1 to {MOST_ATTEMPTS:,}"),
    "tasks": (str | list[dict[str, Any]], "[[tasks]] tables, or the path of a JSONL file"),
}
_HANDOVER = dict.fromkeys(("context_window", "handover_turns"), _COUNT)
_AGENTS: dict[str, dict[str, Kind]] = {
    "name": {"name": _TEXT, "model": _TEXT, "arguments": (list[str], "a list of words")},
    "command": {"command": _TEXT, "checkpoint_seconds": _SECONDS},
    "function": {"function": _TEXT, "system": _TEXT, "dialect": _TEXT, "options": _TABLE, **_HANDOVER},
    "model": {"model": _TEXT, "system": _TEXT, "reply_tokens": _COUNT, "options": _TABLE, **_HANDOVER},
}


class AgentSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Exactly one of `name`, `command`, `function` and `model` is set, but that a named agent may have a `model`."""

    name: str | None = None
    command: str | None = None
    function: str | None = None  # /absolute/file.py:name
    model: str | None = None
    checkpoint_seconds: float | None = None
    script: Files = {}  # the command's own, from beside the suite
    system: str | None = None
    dialect: str | None = None
    reply_tokens: int | None = None
    context_window: int | None = None
    handover_turns: int | None = None
    options: dict[str, Any] = {}
    arguments: list[str] = []  # for a named agent's program

    @property
    def is_foreign(self) -> bool:
        """Whether it is someone else's program, given by its name."""
        return self.name in (CLAUDE_CODE, CODEX)

    @property
    def own_model(self) -> str | None:
        """The model that waypost's own loop drives."""
        return None if self.name else self.model


class HarborTerms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What only a Harbor task has. A variable's value may be a template, such as `${KEY}`."""

    env: dict[str, str] = {}  # those of the container that are templates
    verify_user: str = ""
    verify_env: dict[str, str] = {}
    solution_env: dict[str, str] = {}
    artifacts: list[str] = []  # paths in the container


class HarborImage(Struct, frozen=True, kw_only=True):
    context: Path | None  # the folder of its Dockerfile
    prebuilt: str
    build_seconds: float
    recipe: Recipe  # all of it that does not depend on the image


class Task(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    goal: str
    verify: str
    baseline: str  # a TOML file's absolute path, or a name
    files: Files = {}
    verify_files: Files = {}
    setup: str | None = None
    may_change: list[str] | None = None
    artifacts: list[str] = []
    seconds: float = 3600
    verify_seconds: float = 600
    tokens: int | None = None
    turns: int | None = None
    metadata: dict[str, Any] = {}
    verifier: Literal["fresh", "shared"] = "fresh"
    must_pass: list[str] = []
    cost: float | None = None
    solution: str | None = None  # the oracle's command
    solution_files: Files = {}  # for /solution, in a Harbor task
    harbor: HarborTerms | None = None

    def verifier_terms(self) -> Verifier:
        return Verifier(self.verify, self.verify_files, self.verify_seconds, self.must_pass)


class Suite(Struct, frozen=True):
    path: Path
    agent: AgentSpec
    attempts: int
    tasks: list[Task]
    images: dict[str, HarborImage] = {}  # by the `baseline` of a Harbor task
    runtime: str | None = None  # in place of the one that each baseline's file names


def _fits_a_command(text: str) -> bool:
    return "\0" not in text and len(text.encode()) <= MOST_COMMAND_BYTES


class _Table:
    """Values from one place in a file, which errors name."""

    def __init__(self, where: str, folder: Path, values: Mapping[str, Any], kinds: Mapping[str, Kind]) -> None:
        self.where = where
        self.folder = folder
        self.values = {}
        for key, value in values.items():
            if key not in kinds:
                close = difflib.get_close_matches(key, kinds, 1)
                self.refuse(key, "is unknown", f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(kinds)}.")
            if value is None:  # as tables exported to JSON spell an empty cell
                continue
            try:
                self.values[key] = msgspec.convert(value, kinds[key][0])
                if key not in ("tasks", "agent"):  # their own keys are checked one by one
                    json.dumps(freeze(self.values[key], key), allow_nan=False, ensure_ascii=False).encode()
            except (msgspec.ValidationError, UsageError, ValueError, TypeError):
                plain = " with no dates, NaN or broken text" if isinstance(value, dict) else ""
                self.refuse(key, f"is {value!r:.60}", f"Give {kinds[key][1]}{plain}.")

    def refuse(self, key: str, problem: str, advice: str) -> NoReturn:
        raise UsageError(f"{self.where}: the key {key!r:.60} {problem}. {advice}") from None

    def path(self, key: str, name: str) -> Path:
        path = Path(os.path.abspath(self.folder / os.path.expanduser(name.replace("\0", " "))))
        if not os.path.exists(path):
            self.refuse(key, f"names {path}, which does not exist", "Give a path relative to this file.")
        return path

    def check_commands(self, *keys: str) -> None:
        for key in keys:
            if not _fits_a_command(self.values.get(key, "")):
                self.refuse(key, f"has a NUL, or over {MOST_COMMAND_BYTES:,} bytes", "Put long text in a file.")

    def task_values(self) -> dict[str, Any]:
        """The values that make a task, with paths resolved and folders read."""
        values = {key: value for key, value in self.values.items() if key in _SHARED}
        self.check_commands("setup", "verify", "solution")
        if values.get("baseline", "").lower().endswith(".toml"):
            values["baseline"] = str(self.path("baseline", values["baseline"]))
        for key in values.keys() & {"files", "verify_files"}:
            values[key] = self._files(key, values[key])
        for key in values.keys() & {"may_change", "artifacts"}:
            try:
                checked_patterns(values[key])
            except ValueError as error:
                self.refuse(key, f"has a bad pattern: {error}", "Write patterns as in .gitignore.")
        return values

    def _files(self, key: str, given: str | dict[str, str]) -> Files:
        if isinstance(given, str):
            folder = self.path(key, given)
            try:
                return read_folder(folder)
            except UsageError as error:
                raise UsageError(f"{self.where}: the key {key!r}: {error}") from None
        for path in given:
            if not is_plain_path(path) or any(str(parent) in given for parent in Path(path).parents):
                self.refuse(key, f"has the path {path!r:.80}", "Give a file's path from the workspace, with no '..'.")
        return {path: (0o755 if text.startswith("#!") else 0o644, text.encode()) for path, text in given.items()}


def _read_agent(where: str, folder: Path, values: Mapping[str, Any]) -> AgentSpec:
    from waypost._agent.models import Provider
    from waypost._dialects import DIALECTS

    kinds = [kind for kind in _AGENTS if kind in values]
    if kinds == ["name", "model"]:
        kinds.pop()
    if len(kinds) != 1:
        _Table(where, folder, values, {key: kind for keys in _AGENTS.values() for key, kind in keys.items()})
        raise UsageError(f"{where}: give exactly one of the keys 'name', 'command', 'function' and 'model'.")
    table = _Table(where, folder, values, _AGENTS[kinds[0]])
    table.check_commands("command")
    found = table.values
    _check_name(table)
    if "command" in found:
        found["script"] = _script(table, found["command"])
    if "function" in found:
        file, _, name = found["function"].rpartition(":")
        if not (file and name.isidentifier()):
            table.refuse("function", f"is {found['function']!r:.60}", "Write FILE.py:FUNCTION.")
        found["function"] = f"{table.path('function', file)}:{name}"
    if found.get("dialect") not in (None, *DIALECTS):
        table.refuse("dialect", f"is {found['dialect']!r:.60}", f"Use one of {', '.join(DIALECTS)}.")
    if kinds == ["model"]:
        try:
            Provider(found["model"])
        except UsageError as error:
            raise UsageError(f"{where}: the key 'model': {error}") from None
    return AgentSpec(**found)


def _check_name(table: _Table) -> None:
    name = table.values.get("name")
    if name not in (None, *AGENT_NAMES):
        advice = f"Use one of {', '.join(AGENT_NAMES)}; or give the agent as a model, a function or a command."
        table.refuse("name", f"is {name!r:.60}", advice)
    if name in (ORACLE, NOP) and len(table.values) > 1:
        table.refuse("name", f"is {name}, which takes no model and no arguments", "Leave those out.")


def _script(table: _Table, command: str) -> Files:
    """The file that `./solve.sh` or `sh solve.sh` means, if it lies beside the suite, as a function's would."""
    for word in [word for word in words_of(command) if not word.startswith("-")][:2]:
        name = word.removeprefix("./")
        file = table.folder / name
        if is_plain_path(name) and os.path.isfile(file):
            try:
                if file.stat().st_size > _MOST_SCRIPT_BYTES:
                    table.refuse("command", f"names {file}, which is over 1 MB", "Put it in the baseline.")
                return {name: (0o755, file.read_bytes())}
            except OSError as error:
                table.refuse("command", f"names {file}: {error.strerror}", "Make it readable.")
    return {}


def _rows(suite: _Table, path: Path) -> Iterator[tuple[str, str, Path, dict[str, Any]]]:
    """Each task's file, its place there, the folder that its paths start from, and its values."""
    tasks = suite.values.get("tasks", [])
    if isinstance(tasks, list):
        yield from ((str(path), f"number {number}", suite.folder, row) for number, row in enumerate(tasks, 1))
        return
    file = suite.path("tasks", tasks)
    for number, line in enumerate(read_typed(file, "tasks file", _MOST_TASKS_BYTES).split("\n"), 1):
        line = line.strip(" \t\ufeff")  # files that were joined have a BOM each
        if not line:
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too large")
            raise UsageError(f"{file}: line {number} is not JSON ({problem}). Write one task on each line.") from None
        if not isinstance(row, dict):
            raise UsageError(f"{file}: line {number} is not a JSON object. Write one task on each line.")
        yield str(file), f"on line {number}", file.parent, row


def _as_table(agent: AgentChoice | None) -> Mapping[str, Any] | None:
    if isinstance(agent, str):
        return {"name": agent}
    if not isinstance(agent, Mapping | None):
        raise UsageError(f'The agent is {agent!r:.60}. Give a name, or a table such as {{"function": "a.py:solve"}}.')
    return agent


def _is_same_kind(own: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    if "name" in given or "name" in own:
        return bool(own.get("name") == given.get("name"))
    return bool(own.keys() & given.keys() & _AGENTS.keys())


def _choose_agent(suite: _Table, choice: AgentChoice | None) -> AgentSpec:
    own = _as_table(suite.values.get("agent"))
    given = _as_table(choice)
    if given:  # another of the same kind keeps the suite's settings
        kept = own if own and _is_same_kind(own, given) else {}
        return _read_agent("The options", Path.cwd(), {**kept, **given})
    if own is None:
        advice = 'Add agent = { command = "..." }, or a function or a model. Or pass --command or --model.'
        suite.refuse("agent", "is missing", advice)
    return _read_agent(f"{suite.where}, agent", suite.folder, own)


def _task_id(table: _Table, taken: Container[str]) -> str:
    if "id" not in table.values:
        table.refuse("id", "is missing", "Give each task its own.")
    id = str(table.values["id"])
    if not TASK_ID.fullmatch(id):
        table.refuse("id", f"is {id!r:.60}", "Use up to 200 letters, digits and . : + / - _, with no space.")
    if id in taken:
        table.refuse("id", "is that of an earlier task", "Give each task its own.")
    return id


def _check_goal(agent: AgentSpec, where: str, goal: str) -> None:
    if (agent.command or agent.is_foreign) and not _fits_a_command(goal):
        raise UsageError(
            f"{where}: the key 'goal' has a NUL, or is too long for a command's environment. Put it in `files`."
        )


def suite_of(path: Path, tasks: list[Task], agent: AgentChoice, overrides: Mapping[str, Any]) -> Suite:
    """For tasks that come from no suite's file."""
    forced = _Table("The options", Path.cwd(), overrides, _SUITE)
    spec = _choose_agent(forced, agent)
    for task in tasks:
        _check_goal(spec, f"{path}, task {task.id!r}", task.goal)
    tasks = [replace(task, **forced.task_values()) for task in tasks]
    return Suite(path, spec, forced.values.get("attempts", 1), tasks)


def load_suite(
    file: str | os.PathLike[str], *, agent: AgentChoice | None = None, overrides: Mapping[str, Any] | None = None
) -> Suite:
    """`agent` and `overrides` come from the caller, and win over the suite and its tasks."""
    path = Path(file)
    try:
        values = tomllib.loads(read_typed(path, "suite"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct it.") from None
    suite = _Table(str(path), path.absolute().parent, values, _SUITE)
    forced = _Table("The options", Path.cwd(), overrides or {}, _SUITE)
    spec = _choose_agent(suite, agent)
    defaults = suite.task_values()
    tasks = dict[str, Task]()
    for source, place, folder, row in _rows(suite, path):
        name = f"{row['id']!r:.60} ({place})" if "id" in row else place
        table = _Table(f"{source}, task {name}", folder, row, _TASK)
        found = defaults | table.task_values() | forced.task_values()
        id = _task_id(table, taken=tasks)
        for key in ("goal", "verify", "baseline"):
            if key not in found:
                table.refuse(key, "is missing", "Set it for the task, or at the top of the suite.")
        _check_goal(spec, table.where, found["goal"])
        tasks[id] = Task(id=id, **found)
    if not tasks:
        suite.refuse("tasks", "lists no task", "Add a [[tasks]] table, or name a JSONL file that has one.")
    return Suite(path.absolute(), spec, (suite.values | forced.values).get("attempts", 1), list(tasks.values()))
