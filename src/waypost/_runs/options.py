"""What a run can be opened with."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from msgspec import Struct

from waypost._base.errors import UsageError
from waypost._base.media import Media

Path = str | os.PathLike[str]
Content = str | Media | Sequence[str | Media | os.PathLike[str] | dict[str, Any]]  # a goal or a message
Only = Literal["files", "conversation"] | None  # what a rewind takes back, if not both
Ruling = Literal["done", "retry", "failed", "approve", "deny"]  # a person's, on a held call
UNSET: Any = type("Unset", (), {"__repr__": lambda _: "<unset>"})()
_NOT_IN_IDS = frozenset("@/\\ ")


def check_positive(name: str, value: object, *, whole: bool = False) -> None:
    kinds = int if whole else int | float
    if value is not None and (isinstance(value, bool) or not isinstance(value, kinds) or not value > 0):
        raise UsageError(f"{name} is {value!r:.60}. Give a {'whole ' if whole else ''}number above 0.")


class Policy(Struct, frozen=True, kw_only=True):
    """When `advance` commits. The conditions combine, and `Policy()` has none: checkpoints are then manual.

    Without a policy, every step commits. No policy skips the commits around a call that is not a read.

    Attributes:
        every_turns: Commit once this many turns have ended since the last checkpoint.
        every_seconds: Commit at the first step that ends this long after the last checkpoint.
        after_decision: Commit when a decision is recorded in the working state.
        before_tools: The names of reads that are risky enough to commit first.
        on_timeout: Commit when a tool or a model call runs out of time.
    """

    every_turns: int | None = None
    every_seconds: float | None = None
    after_decision: bool = False
    before_tools: Sequence[str] = ()
    on_timeout: bool = False

    def __post_init__(self) -> None:
        check_positive("every_turns", self.every_turns, whole=True)
        check_positive("every_seconds", self.every_seconds)
        if isinstance(self.before_tools, str):
            raise UsageError("before_tools is a list of tool names. Put the name in a list.")


class Budget(Struct, frozen=True, kw_only=True):
    """Limits that pause a run before it next asks the model.

    Args:
        turns: Replies on the run's present branch.
        tokens: Input and output tokens, over the run's whole life and with its descendants'.
            A rewind gives none back.
        seconds: Time from this opening.
        cost: US dollars, counted as tokens are. It is refused for a model that has no known price.
    """

    turns: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        check_positive("The cost budget", self.cost)
        check_positive("The turn budget", self.turns, whole=True)
        check_positive("The token budget", self.tokens, whole=True)
        check_positive("The deadline", self.seconds)


class _Checked(Struct, frozen=True):
    name: str
    check: Callable[[], Any]


class Assumption(_Checked, frozen=True, kw_only=True):
    """Something that a run relies on, under a `name`. `check()`, sync or async, gives its present value.

    Once the value is `max_age` seconds old, it is checked again before the next effect or turn. The model is
    told of a change. If a `critical` one has changed, or cannot be checked, the run waits for a person.
    """

    max_age: float = 60
    critical: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and callable(self.check)):
            raise UsageError("An assumption needs a name, and a function that gives its present value.")
        check_positive("max_age", self.max_age or None)


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `Store.run`, which describes them."""

    goal: Content | None
    workspace: Path | None
    system: Any
    dialect: str | None
    deps: Any
    wait: float | None
    policy: Policy | None
    budget: Budget | None
    state_version: int | None
    migrations: Mapping[int, Callable[[dict[Any, Any]], dict[Any, Any] | None]] | None
    differences: Literal["keep", "restore"] | None
    hold_repeats: bool | None
    owner: str | None
    trace: str | None
    versions: Mapping[str, str] | None
    metadata: Mapping[str, Any] | None
    context_window: int | None
    handover_turns: int | None
    archive: Path | None
    rules: Sequence[str] | None
    assumptions: Sequence[Assumption] | None
    start_from: Path | None
    linger: float | None
    max_children: int | None
    _lent: bool  # as `Folder.lent`
    _midway: bool  # its driver had let the run go between two steps, so this is no resume
    _recorded: dict[str, Any]  # for waypost's own features: entries of `extensions.py`


def check_options(options: RunOptions) -> None:
    from waypost._dialects import DIALECTS
    from waypost._dialects.intake import user_parts

    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if (goal := options.get("goal")) is not None:
        user_parts(goal, "goal", options.get("dialect"))
    if options.get("dialect") not in (None, *DIALECTS):
        raise UsageError(f"There is no dialect {options['dialect']!r:.60}. Use one of {', '.join(DIALECTS)}.")
    if options.get("differences") not in (None, "keep", "restore"):
        raise UsageError(f"differences is {options['differences']!r:.60}. Use 'keep' or 'restore'.")
    for name, kind in (("policy", Policy), ("budget", Budget), ("owner", str), ("trace", str)):
        if not isinstance(options.get(name), kind | None):
            raise UsageError(f"{name} is {options.get(name)!r:.60}. Give a {kind.__name__}.")
    for name in ("state_version", "context_window", "handover_turns", "max_children"):
        check_positive(name, options.get(name), whole=True)
    for name, of in (("rules", str), ("assumptions", Assumption)):
        given = options.get(name) or ()
        if not isinstance(given, list | tuple) or not all(isinstance(item, of) for item in given):
            raise UsageError(f"{name} is {given!r:.60}. Give a list of {of.__name__}.")
    check_positive("wait", options.get("wait") or None)
    check_positive("linger", options.get("linger") or None)


def check_id(id: str) -> str:
    is_text = isinstance(id, str) and 0 < len(id) <= 128 and id.isprintable()
    if is_text and id.count("@") == 1 and id.partition("@")[2].removeprefix("turn:").isdecimal():
        raise UsageError(f"{id!r:.60} cannot be a run id: it names a checkpoint. Leave out the '@' and what follows.")
    if not is_text or id[0] in "-." or not _NOT_IN_IDS.isdisjoint(id):
        raise UsageError(
            f"{id!r:.60} cannot be a run id. Use 1 to 128 printable characters, with no space, '@' or slash, "
            "that do not start with '-' or '.'."
        )
    return id


def one_ruling(done: Any, retry: bool, failed: str | None) -> tuple[Ruling, Any]:
    given: list[tuple[Ruling, Any]] = []
    if done is not UNSET:
        given.append(("done", done))
    if retry:
        given.append(("retry", None))
    if failed is not None:
        given.append(("failed", failed))
    if len(given) != 1:
        raise UsageError("Give exactly one decision: done with the result, retry, or failed with the reason.")
    return given[0]
