"""Copies of the user's agents whose function tools go through the ledger. The originals are left as they were."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from agents import Agent, FunctionTool, Handoff, ItemHelpers, RunConfig, RunContextWrapper
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from waypost._dialects import ToolCall, results_in
from waypost._runs.calls.async_drive import off_loop
from waypost.integrations._calls import FrameworkCall, warn_of_misspellings
from waypost.integrations._host import Host
from waypost.integrations.openai_agents._context import KeptContext
from waypost.integrations.openai_agents._invoking import (
    Declared,
    check_agent,
    check_agent_tool,
    check_tool,
    handoff_target,
    invoke,
)


def output_item(tool: FunctionTool, output: Any) -> Any:
    """What the model is sent when `tool` returns `output`."""
    call = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")
    return ItemHelpers.tool_call_output_item(call, output, output_json_schema=tool.output_json_schema)


class _ToolCall(FrameworkCall):
    def __init__(self, tool: FunctionTool, execute: Callable[[], Awaitable[Any]], context: KeptContext) -> None:
        super().__init__()
        self._context = context
        self._tool = tool
        self._execute = execute
        self.returned: list[Any] = []

    async def arun(self) -> str:
        output = await self._execute()
        self.returned = [output]
        item = output_item(self._tool, output)
        if not isinstance(item["output"], str):
            self.native = item["output"]
        return results_in(item)[0][1]

    def before_outcome(self) -> None:
        self._context.keep()


class Guard:
    def __init__(self, host: Host, effects: Declared, config: RunConfig, context: KeptContext) -> None:
        self.context = context
        self._host = host
        self._effects = effects
        self._config = config
        self._copies: dict[int, Agent[Any]] = {}
        self.originals: dict[int, Agent[Any]] = {}
        self.calls: list[ToolCall] = []  # those of the latest reply that no tool has claimed yet

    def named(self, name: str) -> Agent[Any] | None:
        return next((agent for agent in self._copies.values() if agent.name == name), None)

    def agent(self, original: Agent[Any]) -> Agent[Any]:
        if known := self._copies.get(id(original)):
            return known
        check_agent(original)
        guarded = self._copies[id(original)] = copy.copy(original)
        self.originals[id(guarded)] = original

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Any]:
            tools = await original.get_all_tools(run_context)
            warn_of_misspellings(self._effects, (tool.name for tool in tools if isinstance(tool, FunctionTool)))
            return [self._tool(tool) for tool in tools]

        guarded.get_all_tools = get_all_tools  # type: ignore[method-assign]
        guarded.handoffs = [self.agent(to) if isinstance(to, Agent) else self._handoff(to) for to in original.handoffs]
        return guarded

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def on_invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await original.on_invoke_handoff(context, arguments))

        if target := handoff_target(original):
            self.agent(target)  # so that a restart can find it by name
        guarded = copy.copy(original)
        guarded.on_invoke_handoff = on_invoke_handoff
        return guarded

    def _tool(self, tool: Any) -> Any:
        check_tool(tool, self._effects)
        check_agent_tool(tool, self._effects)
        if not isinstance(tool, FunctionTool):
            return tool  # it runs at the provider
        options = {"timeout": tool.timeout_seconds} | self._effects.get(tool.name, {})

        async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
            call = self._claim(context.tool_call_id)
            context.run_config = self._config  # an agent in the tool inherits it, and must not get our replay

            async def needs_approval() -> Any:
                asks = tool.needs_approval
                answer = asks(context, call.args, call.provider_id) if callable(asks) else asks
                return await answer if inspect.isawaitable(answer) else answer

            async def execute() -> Any:
                if tool.tool_output_guardrails:
                    await off_loop(lambda: self._withhold_result(call))
                return await invoke(tool, context, arguments, self._effects)

            attempt = _ToolCall(tool, execute, self.context)
            approval = {"approve": needs_approval} if tool.needs_approval else {}
            result = await self._host.acall(call, attempt, approval | options)
            if result.done and attempt.returned:
                return attempt.returned[0]
            return result.text if result.done else f"Error: {result.text}"

        outer = copy.copy(tool)
        outer.on_invoke_tool = on_invoke_tool
        outer.needs_approval = False
        outer.timeout_seconds = None
        return outer

    def _withhold_result(self, call: ToolCall) -> None:
        """The outcome is committed before the tool's guardrails have seen it. This note is committed with it."""
        with self._host.lock:
            self._host.note(withheld=call.provider_id, after=len(self._host.session.fold.messages))

    def _claim(self, provider_id: str) -> ToolCall:
        call = next(call for call in self.calls if call.provider_id == provider_id)
        self.calls.remove(call)
        return call
