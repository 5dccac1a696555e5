"""The connection behind `McpTools`, which is made again when the server has gone."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import Any

import mcp_types as types
from mcp import Client, MCPError


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _every_tool(client: Client) -> list[types.Tool]:
    """An empty cursor is a cursor, by the protocol. Some servers mean the end by it, and then refuse or repeat."""
    page = await client.list_tools()
    tools = {tool.name: tool for tool in page.tools}
    followed = set()
    while page.next_cursor is not None and page.next_cursor not in followed:
        cursor = page.next_cursor
        followed.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor:
                raise
            break
        tools |= {tool.name: tool for tool in page.tools}
    return list(tools.values())


class _Connection:
    """A client must be entered and left in one task, and a network error ends that task. So it has its own."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.tools: asyncio.Future[list[types.Tool]] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._task = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        try:
            async with self.client:
                self.tools.set_result(await _every_tool(self.client))
                await self._closing.wait()
        except Exception as error:  # once it is connected, each call hears of a loss for itself
            if not self.tools.done():
                self.tools.set_exception(first_cause(error))

    async def answers(self) -> bool:
        """Asked before each call, since a loss that the call itself finds would leave it in doubt."""
        if self._task.done() or not self.tools.done():
            return False
        try:
            await self.client.list_tools(cache_mode="bypass")  # newer servers have no ping
        except Exception:
            return False
        return True

    async def close(self) -> None:
        self._closing.set()
        if not self.tools.done():
            self._task.cancel()
        await asyncio.wait([self._task])


class ServerLink:
    """All of its methods run on one event loop."""

    def __init__(self, server: Any) -> None:
        self._client = server if isinstance(server, Client) else Client(server)
        self._connection: _Connection | None = None
        self._lock = asyncio.Lock()

    async def open(self) -> list[types.Tool]:
        self._connection = _Connection(self._client)
        return await asyncio.shield(self._connection.tools)

    async def client(self) -> Client:
        """One that the server has just answered."""
        async with self._lock:
            if not (self._connection and await self._connection.answers()):
                await self.close()
                self._client = dataclasses.replace(self._client)  # a client can be entered only once
                await self.open()
            return self._client

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()
