"""An agent with the tools of an MCP server, which here is `waypost mcp`. Needs waypost[mcp], and no key."""

import sys
from pathlib import Path

import waypost
from waypost.integrations.mcp import McpTools
from waypost.testing import Reply, ScriptedModel

Path("project").mkdir(exist_ok=True)
model = ScriptedModel(  # or a real one, such as "anthropic:claude-sonnet-5-5"
    lambda prompt: (
        prompt.results[-1]
        if prompt.results
        else Reply("", [("project_checkpoint", {"summary": "The tests pass"}), ("project_read_state", {})])
    )
)
with waypost.Store() as store:
    server = [sys.executable, "-m", "waypost", "mcp", "--workspace", "project", "--store", store.location]
    with McpTools(server, prefix="project_") as tools:
        print({tool.name: tool.effect for tool in tools})
        print(waypost.Agent(model, tools=tools, store=store).run("mcp-example", goal="Save the project.").answer)
