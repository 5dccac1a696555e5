"""Running one of the SDK's tools so that no failure which may follow an effect is taken for a result."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from agents import (
    Agent,
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    ImageGenerationTool,
    ModelBehaviorError,
    ProgrammaticToolCallingTool,
    RunContextWrapper,
    ShellTool,
    ToolSearchTool,
    WebSearchTool,
)
from agents.sandbox import SandboxAgent
from agents.tool import maybe_invoke_function_tool_failure_error_function, set_function_tool_failure_error_function
from agents.tool_context import ToolContext

from waypost._base.errors import ToolFailed, UsageError, WaypostError
from waypost._effects.invoke import halt_in
from waypost._effects.tools import OUTSIDE
from waypost.integrations._calls import warn_of_misspellings
from waypost.integrations.openai_agents._intercept import intercept

Declared = dict[str, dict[str, Any]]
_AT_THE_PROVIDER = (
    CodeInterpreterTool,
    FileSearchTool,
    HostedMCPTool,
    ImageGenerationTool,
    ProgrammaticToolCallingTool,
    ToolSearchTool,
    WebSearchTool,
)


def handoff_target(handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | None:
    """None for a handoff that chooses its agent when it is called."""
    if isinstance(handoff, Agent):
        return handoff
    reference = handoff._agent_ref  # noqa: SLF001 - the SDK has no public way to a handoff's agent
    target = reference() if reference else None
    return target if isinstance(target, Agent) else None


def _agent_in(tool: FunctionTool) -> Agent[Any] | None:
    agent: Agent[Any] | None = tool._agent_instance  # noqa: SLF001 - nor to the agent of `as_tool`
    return agent


def _server_of(tool: FunctionTool) -> Any:
    reference = tool._mcp_server_ref  # noqa: SLF001 - nor to the server of an MCP tool
    return reference() if reference else None


def _is_outside(tool: FunctionTool, effects: Declared, default: str = "external") -> bool:
    """Whether an effect may have landed before an error."""
    hints = tool._mcp_annotations  # noqa: SLF001 - nor to its hints
    if hints and hints.read_only_hint:
        default = "read"
    return effects.get(tool.name, {}).get("effect", default) in OUTSIDE


def check_agent(agent: Agent[Any]) -> None:
    if isinstance(agent, SandboxAgent):
        raise UsageError(
            f"{agent.name!r} is a SandboxAgent, whose calls would not be in the ledger and whose files would not be "
            "saved. Use an Agent with function tools, and give the session a workspace."
        )


def check_tool(tool: Any, effects: Declared) -> None:
    """Refuse a tool that could repeat an effect where the ledger does not see it."""
    if not isinstance(tool, FunctionTool):
        is_hosted_shell = isinstance(tool, ShellTool) and not tool.executor
        if not (is_hosted_shell or isinstance(tool, _AT_THE_PROVIDER)):
            raise UsageError(
                f"The calls of a {type(tool).__name__} would not be in the ledger. Make it a function tool."
            )
    elif getattr(_server_of(tool), "max_retry_attempts", 0) and _is_outside(tool, effects):
        raise UsageError(
            f"With max_retry_attempts, the MCP client would send {tool.name} again after it may have taken effect. "
            'Set it to 0, or declare the tool as "read".'
        )


def _team(agent: Agent[Any]) -> list[Agent[Any]]:
    """An agent that is used as a tool, and those that it can hand off to."""
    team = [agent]
    for member in team:
        check_agent(member)
        for handoff in member.handoffs:
            target = handoff_target(handoff)
            if target is None:
                raise UsageError(
                    f"{member.name!r} runs inside a tool, and has a Handoff whose agent cannot be known. "
                    "Make it with agents.handoff()."
                )
            if not any(target is known for known in team):
                team.append(target)
    return team


def _check_inner_tool(tool: Any, outer: FunctionTool, effects: Declared) -> None:
    check_tool(tool, effects)
    if not isinstance(tool, FunctionTool):
        return
    options = effects.get(tool.name, {})
    where = f"{tool.name} runs inside the agent of the tool {outer.name}, which is one call in the ledger"
    if tool.needs_approval or options.get("approve") or options.get("key"):
        raise UsageError(
            f"{where}, so it can have no approval or business key of its own. Hand off to that agent instead, "
            f"or ask for approval of {outer.name}."
        )
    outer_effect = effects.get(outer.name, {}).get("effect", "external")
    if options.get("effect") in OUTSIDE and outer_effect != "external":
        raise UsageError(f'{where}. As {outer_effect!r}, that call would run it again. Declare it as "external".')


def check_agent_tool(tool: Any, effects: Declared, seen: tuple[int, ...] = ()) -> None:
    """Refuse, before anything runs, what an agent that is used as a tool could not do safely."""
    agent = _agent_in(tool) if isinstance(tool, FunctionTool) else None
    if agent is None or id(agent) in seen:
        return
    for member in _team(agent):
        for inner in member.tools:
            _check_inner_tool(inner, tool, effects)
            check_agent_tool(inner, effects, (*seen, id(agent)))


async def _raise_server_errors(call_tool: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Servers mark a result as an error for any exception, even after the effect has landed."""
    result = await call_tool(*args, **options)
    if result.is_error:
        text = "\n".join(getattr(block, "text", "") for block in result.content)
        raise WaypostError(f"the server's error: {text}")
    return result


async def _inner_tools(
    outer: FunctionTool, effects: Declared, default: str, get_all_tools: Callable[..., Any], *args: Any, **options: Any
) -> list[Any]:
    tools = []
    for tool in await get_all_tools(*args, **options):
        _check_inner_tool(tool, outer, effects)  # those of its MCP servers are known only now
        tools.append(_as_inner_tool(tool, effects, default) if isinstance(tool, FunctionTool) else tool)
    warn_of_misspellings(effects, (tool.name for tool in tools if isinstance(tool, FunctionTool)))
    return tools


def _as_inner_tool(tool: FunctionTool, effects: Declared, default: str) -> FunctionTool:
    """A failure that leaves its effect unknown ends the inner agent, whose model would otherwise try again."""

    async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
        try:
            return await invoke(tool, context, arguments, effects, default)
        except ToolFailed as error:
            return f"Error: {error}"

    strict = copy.copy(tool)
    strict.on_invoke_tool = on_invoke_tool
    if _is_outside(tool, effects, default):
        strict.timeout_behavior = "raise_exception"
    return strict


async def invoke(
    tool: FunctionTool, context: ToolContext[Any], arguments: str, effects: Declared, default: str = "external"
) -> Any:
    """Raises `ToolFailed` if nothing happened. `default` is the tool's effect class if `effects` has none for it."""
    is_outside = _is_outside(tool, effects, default)

    async def on_error(context: RunContextWrapper[Any], error: Exception) -> Any:
        if is_outside or halt_in(error):
            return None  # the SDK then raises it
        return await maybe_invoke_function_tool_failure_error_function(function_tool=tool, context=context, error=error)

    strict = set_function_tool_failure_error_function(copy.copy(tool), on_error)
    with contextlib.ExitStack() as stack:
        server = _server_of(tool)
        if server is not None and is_outside:
            stack.enter_context(intercept(server, "call_tool", _raise_server_errors))
        if agent := _agent_in(tool):
            inner_tools = partial(_inner_tools, tool, effects, "external" if is_outside else "read")
            for member in _team(agent):
                stack.enter_context(intercept(member, "get_all_tools", inner_tools))
        try:
            return await strict.on_invoke_tool(context, arguments)
        except ModelBehaviorError as error:
            if error.message.startswith(f"Invalid JSON input for tool {context.tool_name}"):  # it was never called
                raise ToolFailed(error.message) from error
            raise
