"""The tools of an MCP server, as waypost tools."""

from __future__ import annotations

import asyncio
import contextlib
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import jsonschema  # type: ignore[import-untyped,unused-ignore]
import mcp_types as types
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from referencing import Registry

from waypost._base.errors import ToolFailed, UsageError, WaypostError, describe
from waypost._base.text import name_some
from waypost._dialects.media import MEDIA_TYPES, Media, from_base64
from waypost._effects.tools import OUTSIDE, AnyTool, Call, Tool
from waypost._runs.calls.async_drive import off_loop
from waypost.integrations._calls import Effects, declared

__all__ = ["McpTools"]

_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)  # the server did not start the tool


def _as_text(block: types.ContentBlock) -> str:
    inner = getattr(block, "resource", block)
    if hasattr(inner, "text"):
        return str(inner.text)
    about = getattr(inner, "uri", None) or getattr(inner, "mime_type", None)
    return f"[{block.type}: {about}]"


def _as_media(block: types.ContentBlock) -> Media | None:
    """None unless the block holds an image or a PDF that a model can be given."""
    name = ""
    claimed: str | None
    if isinstance(block, types.ImageContent):
        encoded = block.data
        claimed = block.mime_type
    elif isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.BlobResourceContents):
        encoded = block.resource.blob
        claimed = block.resource.mime_type
        name = posixpath.basename(str(block.resource.uri))
    else:
        return None
    data = from_base64("".join(encoded.split()))  # some encoders break their lines
    if not data or (claimed or "").startswith(("audio/", "video/", "text/")):
        return None
    media = Media(data, claimed, name)
    return media if media.media_type in MEDIA_TYPES else None


def _text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content)
    return "\n".join(map(_as_text, result.content))


def _content(result: types.CallToolResult) -> str | list[str | Media]:
    parts = [_as_media(block) or _as_text(block) for block in result.content]
    has_media = any(isinstance(part, Media) for part in parts)
    return parts if has_media else _text(result)


def _misfit(schema: dict[str, Any], arguments: dict[str, Any]) -> str:
    """What is wrong with the arguments. Found here, it is certain that nothing ran; a server's error is not."""
    try:
        # With a registry of its own, a `$ref` to a URL is not fetched.
        validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
        error = jsonschema.exceptions.best_match(validator.iter_errors(arguments))
    except Exception:  # a schema that cannot be used here is left to its server
        return ""
    return f"{error.json_path}: {error.message:.500}" if error else ""


class McpTools:
    """`with McpTools(server) as tools:` connects, and `tools` goes to `Agent` or `Run.advance`. So does `async with`.

    A tool with the read-only hint is a `read`. Every other is `external`, whatever else its hints claim.
    The images and PDFs in a result reach the model as such.

    Args:
        server: A command as a list of words, a URL, an `mcp.Client` not yet entered, or whatever that takes.
        effects: By the server's name for a tool, an effect class or options of `@waypost.tool`.
        prefix: Put before each name, to tell two servers apart.
        timeout: Seconds for one call. A call that is not a read is then in doubt.
        is_refusal: Given the server's name for a tool and the text of its error, True if that proves that nothing
            happened. Any other error from an `external` or `idempotent` tool is recovered as a crash is.
    """

    def __init__(
        self,
        server: Any,
        *,
        effects: Effects | None = None,
        prefix: str = "",
        timeout: float | None = None,
        is_refusal: Callable[[str, str], object] | None = None,
    ) -> None:
        if isinstance(server, str) and not server.startswith(("http://", "https://")):
            raise UsageError(f"{server!r:.60} is not a URL. Give a command as a list of words.")
        if isinstance(server, Sequence) and not isinstance(server, str):
            if not server:
                raise UsageError("The MCP server's command is empty. Give the program and its arguments.")
            server = StdioServerParameters(command=str(server[0]), args=[str(word) for word in server[1:]])
        self._server = server
        self._effects = declared(effects)
        self._prefix = prefix
        self._timeout = timeout
        if not (is_refusal is None or callable(is_refusal)):
            raise UsageError(f"is_refusal is {is_refusal!r:.60}. Give a function of a tool's name and its error text.")
        self._is_refusal = is_refusal
        self._tools: list[AnyTool] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # The client has a loop of its own, so that sync runs and any other loop can share it.
            self._portal = stack.enter_context(start_blocking_portal())
            client = self._server if isinstance(self._server, Client) else Client(self._server)
            try:
                self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
                offered = self._portal.call(self._list)
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                problem = WaypostError(f"Cannot reach the MCP server: {describe(error)}. Check its command or URL.")
            else:
                names = [tool.name for tool in offered]
                unknown = sorted(self._effects.keys() - names)
                if not unknown:
                    self._tools = [self._as_tool(tool) for tool in offered]
                    self._stack = stack.pop_all()
                    return self
                problem = UsageError(f"The MCP server has no tool {unknown[0]!r}. It has: {name_some(names, 50)}.")
        raise problem  # outside the client's task group, which would wrap it

    def __exit__(self, *_: object) -> None:
        self._tools = None
        self._stack.close()

    async def __aenter__(self) -> Self:
        return await off_loop(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await off_loop(self.__exit__)

    def __iter__(self) -> Iterator[AnyTool]:
        if self._tools is None:
            raise UsageError("The MCP server is not connected. Use its tools inside `with McpTools(...) as tools:`.")
        return iter(self._tools)

    async def _list(self) -> list[types.Tool]:
        page = await self._client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    def _as_tool(self, offered: types.Tool) -> AnyTool:
        async def call(_waypost_call: Call, **arguments: Any) -> str | list[str | Media]:
            if self._tools is None:
                raise ToolFailed("The MCP server is no longer connected, so nothing was sent.")
            if problem := _misfit(offered.input_schema, arguments):
                raise ToolFailed(f"Bad arguments, so nothing was sent. {problem}")
            meta: Any = {"waypost/key": _waypost_call.key}
            try:
                send = partial(self._client.call_tool, offered.name, arguments, meta=meta)
                result = await asyncio.wrap_future(self._portal.start_task_soon(send))
            except MCPError as error:
                if error.code in _REFUSALS:
                    raise ToolFailed(error.message) from error
                raise
            if not result.is_error:
                return _content(result)
            text = _text(result)
            if options["effect"] not in OUTSIDE or (self._is_refusal and self._is_refusal(offered.name, text)):
                raise ToolFailed(text)
            # Servers give one for any exception, even after the effect has landed.
            raise WaypostError(f"the server's error: {text}")

        effect = "read" if offered.annotations and offered.annotations.read_only_hint else "external"
        options: dict[str, Any] = {"effect": effect, "timeout": self._timeout} | self._effects.get(offered.name, {})
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + offered.name)[:64]
        return Tool(call, name=name, description=offered.description or "", schema=offered.input_schema, **options)
