"""Reaching Temporal, from code that is not async."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError

from waypost._base.errors import UsageError, WaypostError, describe
from waypost._base.threads import on_thread

T = TypeVar("T")


class Temporal:
    """Temporal's own variables and profile give the rest: the namespace, TLS and an API key."""

    def __init__(self, address: str | None) -> None:
        self._given = address
        self._client: Client | None = None
        self.address = address or os.environ.get("TEMPORAL_ADDRESS") or "localhost:7233"

    async def client(self) -> Client:
        """The client, which connects at the first call."""
        if self._client is None:
            try:
                config = ClientConfig.load_client_connect_config()
                self.address = self._given or config.get("target_host") or self.address
                config["target_host"] = self.address
                if "@" in self.address:
                    raise UsageError("Temporal's address has a password. Give HOST:PORT, and set TEMPORAL_API_KEY.")
                self._client = await Client.connect(**config)
            except (RuntimeError, ValueError) as error:
                raise self.failure(error) from None
        return self._client

    def failure(self, error: Exception) -> WaypostError:
        """The error to show for one of Temporal's. It has no password."""
        why = "no connection" if "transport" in str(error).lower() else f"{describe(error):.200}"
        return WaypostError(
            f"Cannot use Temporal at {self.address.rpartition('@')[2]} ({why}). Start it, or set TEMPORAL_ADDRESS."
        )

    def call(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Make a request, and wait for its answer."""

        async def ask() -> T:
            try:
                return await request(await self.client())
            except RPCError as error:
                raise self.failure(error) from None

        answer: T = on_thread(lambda: asyncio.run(ask())).result()  # the caller's thread may have a loop already
        return answer
