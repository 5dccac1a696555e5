"""Copies of the user's agents whose function tools go through the ledger. The originals are never changed."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    ItemHelpers,
    LocalShellTool,
    ModelBehaviorError,
    RunContextWrapper,
    ShellTool,
)
from agents.tool import set_function_tool_failure_error_function
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from waypost._base.errors import ToolFailed, UsageError
from waypost._dialects import ToolCall, results_in
from waypost._effects.tools import OUTSIDE
from waypost.integrations._calls import FrameworkCall
from waypost.integrations._host import Host


class _ToolCall(FrameworkCall):
    def __init__(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> None:
        super().__init__()
        self._tool = tool
        self._context = context
        self._arguments = arguments
        self.returned: list[Any] = []

    async def arun(self) -> str:
        try:
            output = await self._tool.on_invoke_tool(self._context, self._arguments)
        except ModelBehaviorError as error:
            if error.message.startswith("Invalid JSON input"):  # raised before the function is called
                raise ToolFailed(error.message) from error
            raise
        self.returned = [output]
        call = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")
        item: Any = ItemHelpers.tool_call_output_item(call, output, output_json_schema=self._tool.output_json_schema)
        if not isinstance(item["output"], str):
            self.native = item["output"]
        return results_in(item)[0][1]


class Guard:
    def __init__(self, host: Host, effects: dict[str, dict[str, Any]]) -> None:
        self._host = host
        self._effects = effects
        self._copies: dict[int, Agent[Any]] = {}
        self.originals: dict[int, Agent[Any]] = {}
        self.calls: list[ToolCall] = []  # those of the latest reply that no tool has claimed yet

    def named(self, name: str) -> Agent[Any] | None:
        return next((agent for agent in self._copies.values() if agent.name == name), None)

    def agent(self, original: Agent[Any]) -> Agent[Any]:
        if known := self._copies.get(id(original)):
            return known
        guarded = self._copies[id(original)] = copy.copy(original)
        self.originals[id(guarded)] = original

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Any]:
            return [self._tool(tool) for tool in await original.get_all_tools(run_context)]

        guarded.get_all_tools = get_all_tools  # type: ignore[method-assign]
        guarded.handoffs = [self.agent(to) if isinstance(to, Agent) else self._handoff(to) for to in original.handoffs]
        return guarded

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def on_invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await original.on_invoke_handoff(context, arguments))

        reference = original._agent_ref  # noqa: SLF001 - the SDK has no public way to a handoff's agent
        target = reference() if reference else None
        if isinstance(target, Agent):
            self.agent(target)  # so that a restart can find it by name
        guarded = copy.copy(original)
        guarded.on_invoke_handoff = on_invoke_handoff
        return guarded

    def _tool(self, tool: Any) -> Any:
        if isinstance(tool, ApplyPatchTool | ComputerTool | CustomTool | LocalShellTool) or (
            isinstance(tool, ShellTool) and tool.executor
        ):
            raise UsageError(
                f"The calls of a {type(tool).__name__} would not be in the ledger. Make it a function tool."
            )
        if not isinstance(tool, FunctionTool):
            return tool  # it runs at the provider
        options = {"timeout": tool.timeout_seconds} | self._effects.get(tool.name, {})
        inner = copy.copy(tool)
        outer = copy.copy(tool)
        if options.get("effect", "external") in OUTSIDE:
            # The SDK would turn an exception into a result, though it is no proof that nothing happened.
            set_function_tool_failure_error_function(inner, None)

        async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
            call = self._claim(context.tool_call_id)

            async def needs_approval() -> Any:
                asks = tool.needs_approval
                answer = asks(context, call.args, call.provider_id) if callable(asks) else asks
                return await answer if inspect.isawaitable(answer) else answer

            attempt = _ToolCall(inner, context, arguments)
            approval = {"approve": needs_approval} if tool.needs_approval else {}
            result = await self._host.acall(call, attempt, approval | options)
            if result.done and attempt.returned:
                return attempt.returned[0]
            return result.text if result.done else f"Error: {result.text}"

        outer.on_invoke_tool = on_invoke_tool
        outer.needs_approval = False
        outer.timeout_seconds = None
        return outer

    def _claim(self, provider_id: str) -> ToolCall:
        call = next(call for call in self.calls if call.provider_id == provider_id)
        self.calls.remove(call)
        return call
