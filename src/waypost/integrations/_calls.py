"""A framework's tool as a waypost tool: its declared effect, and one call's attempts at running it."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from waypost._base.errors import UsageError, warn
from waypost._effects.tools import AnyTool, Call, Tool

# By tool name: an effect class, or options of `@tool`.
Effects = Mapping[str, str | Mapping[str, Any]]

_OPTIONS = ("effect", "reconcile", "approve", "key", "timeout", "on_doubt", "version", "retry", "approve_within")
_ALIKE = 0.8  # by difflib: `refnud` is like `refund`, and `read_file` is not like `edit_file`
_current: ContextVar[Call | None] = ContextVar("waypost_call", default=None)


def current_call() -> Call:
    """Inside a framework's tool, its `Call`: `key` is the idempotency key, the same on every attempt."""
    call = _current.get()
    if call is None:
        raise UsageError("No tool call of a waypost integration is running here. Call current_call() inside a tool.")
    return call


def declared(effects: Effects | None) -> dict[str, dict[str, Any]]:
    """The options of each named tool, checked now so that a mistake does not wait for the first call."""
    if not isinstance(effects, Mapping | None):
        raise UsageError(f"effects is {effects!r:.60}. Give a mapping of tool names to effect classes.")
    found = {}
    for name, given in (effects or {}).items():
        options = dict(given) if isinstance(given, Mapping) else {"effect": given}
        if unknown := options.keys() - _OPTIONS:
            raise UsageError(f"effects[{name!r}] has no option {min(unknown)!r}. Use {', '.join(_OPTIONS)}.")
        try:
            Tool(print, name="tool", **options)
        except UsageError as error:
            raise UsageError(f"effects[{name!r}]:{str(error).partition(':')[2]}") from None
        found[name] = options
    return found


def warn_of_misspellings(effects: Mapping[str, Any], offered: Iterable[str]) -> None:
    """A name that no tool has is no error: tools come and go, and agents may share one `effects`."""
    tools = frozenset(offered)
    if unused := frozenset(effects) - tools:
        _warn_once(unused, tools.difference(effects))


@functools.lru_cache
def _warn_once(unused: frozenset[str], undeclared: frozenset[str]) -> None:
    by_lower_case = {tool.lower(): tool for tool in sorted(undeclared)}
    for name in sorted(map(str, unused)):
        for near in difflib.get_close_matches(name.lower(), by_lower_case, 1, _ALIKE):
            tool = by_lower_case[near]
            warn(
                f"effects names {name!r:.80}, but the tool is called {tool!r:.80}. So it runs as an undeclared "
                f"one, and no approval, key or class from effects applies to it. Name {tool!r:.80} in effects."
            )


def is_read(effects: Mapping[str, Mapping[str, Any]], tool: str) -> bool:
    return effects.get(tool, {}).get("effect") == "read"


class FrameworkCall:
    """Runs one call the framework's way. A subclass has `run` or `arun`, which return the result as text.

    They may set `native`: plain data that rebuilds the framework's own form of the result after a restart.
    """

    suspensions: tuple[type[Exception], ...] = ()  # with these the framework pauses, to run the tool again later

    def __init__(self) -> None:
        self.native: Any = None

    def run(self) -> Any:
        raise NotImplementedError

    async def arun(self) -> Any:
        raise NotImplementedError

    def before_outcome(self) -> None:
        """An attempt has ended. This runs under the run's lock, and may stage what must be committed with it."""

    def as_tool(self, name: str, options: Mapping[str, Any], *, is_async: bool) -> AnyTool:
        def run(_waypost_call: Call, **_: Any) -> Any:
            token = _current.set(_waypost_call)
            try:
                return self.run()
            finally:
                _current.reset(token)

        async def arun(_waypost_call: Call, **_: Any) -> Any:
            _current.set(_waypost_call)  # it has a task, and so a context, of its own
            return await self.arun()

        function: Callable[..., Any] = arun if is_async else run
        tool = Tool(function, name="tool", schema={}, **options)
        tool.name = name  # the framework has its own rules for names
        return tool
