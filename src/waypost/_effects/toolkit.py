"""The tools that a run was last given, by name."""

from __future__ import annotations

from collections.abc import Iterable

from blake3 import blake3

from waypost._base.errors import UsageError
from waypost._dialects import Dialect, Json
from waypost._dialects.blocks import kind_of
from waypost._effects.access import signature_of
from waypost._effects.tools import AnyTool, Tool

Offered = AnyTool | Json  # a dict is one of the provider's own tools, such as its web search, in its own words


class Toolkit:
    def __init__(self, tools: list[Offered], unless_named: Iterable[AnyTool] = ()) -> None:
        self.given = tools
        self.by_name: dict[str, AnyTool] = {}
        self.provider_tools: list[Json] = []
        for tool in tools:
            if isinstance(tool, dict) and kind_of(tool) not in ("", "function"):
                self.provider_tools.append(tool)
            elif not isinstance(tool, Tool):
                raise UsageError(f"{tool!r:.60} is not a tool. Decorate it with @waypost.tool.")
            elif self.by_name.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"Two tools are named {tool.name}. Rename one, or pass name=.")
        for tool in unless_named:
            self.by_name.setdefault(tool.name, tool)
        self.schemas = [signature_of(tool).schema for tool in self.by_name.values()]
        facts = [(signature_of(tool).schema, tool.effect, tool.version) for _, tool in sorted(self.by_name.items())]
        self.version = blake3(repr(facts + self.provider_tools).encode()).hexdigest(8)
        self._offered: dict[str, list[Json]] = {}

    def offered_in(self, dialect: Dialect) -> list[Json]:
        """A provider's definition stands for a tool of ours with its name, which then carries out its calls."""
        if dialect.name not in self._offered:
            defined = [tool.get("name") for tool in self.provider_tools]
            ours = [dialect.tool(schema) for schema in self.schemas if schema.name not in defined]
            self._offered[dialect.name] = ours + self.provider_tools
        return self._offered[dialect.name]
