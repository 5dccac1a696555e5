"""An MCP server whose payments are lines in a file: bank_server.py LEDGER [PORT]."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

server = MCPServer("bank", log_level="CRITICAL")


@server.tool(name="account.balance", annotations=ToolAnnotations(read_only_hint=True))
def balance() -> int:
    """The balance."""
    return 100


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def pay(amount: int) -> str:
    """Pay. The server dies after a payment of 13, and raises after one of 7."""
    if amount > 100:
        raise ToolError("Not enough money.")
    with open(sys.argv[1], "a") as ledger:
        ledger.write(f"{amount}\n")
    if amount == 13:
        os._exit(1)
    if amount == 7:
        raise ConnectionResetError
    return f"paid {amount}"


if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
