"""The tools of an MCP server, as waypost tools."""

from __future__ import annotations

import asyncio
import contextlib
import json
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import jsonschema  # type: ignore[import-untyped,unused-ignore]
import mcp_types as types
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
from referencing import Registry

from waypost._base.errors import ToolFailed, UsageError, WaypostError, describe
from waypost._base.media import MEDIA_TYPES, Media, from_base64
from waypost._base.text import name_some
from waypost._effects.tools import OUTSIDE, AnyTool, Call, Tool
from waypost._runs.calls.async_drive import off_loop
from waypost.integrations._calls import Effects, declared
from waypost.integrations._host import name_for
from waypost.integrations._mcp_client import ServerLink, first_cause

__all__ = ["McpTools"]

T = TypeVar("T")
_LONGEST_NAME = 64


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


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _structured(result: types.CallToolResult) -> list[str]:
    """The structured content as JSON, unless the text says the same, as it does from most servers."""
    data = result.structured_content
    if data is None:
        return []
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    values = [_parsed(text) for text in texts]
    said = [*texts, *values, texts, values] if texts else []
    if any(data in (value, {"result": value}) for value in said):  # the Python SDK wraps what is no object
        return []
    return [json.dumps(data, ensure_ascii=False)]


def _text(result: types.CallToolResult) -> str:
    return "\n".join([*map(_as_text, result.content), *_structured(result)])


def _content(result: types.CallToolResult) -> str | list[str | Media]:
    parts = [_as_media(block) or _as_text(block) for block in result.content]
    has_media = any(isinstance(part, Media) for part in parts)
    return [*parts, *_structured(result)] if has_media else _text(result)


def _names_for_models(names: list[str]) -> list[str]:
    """Providers take few characters in a name. Those that become alike get an ending, whatever their order."""
    cleaned = [re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_LONGEST_NAME] for name in names]
    shown = []
    for name, clean in zip(names, cleaned, strict=True):
        is_ambiguous = clean != name and cleaned.count(clean) > 1
        ending = f"_{name_for(name)}" if is_ambiguous else ""
        shown.append(clean[: _LONGEST_NAME - len(ending)] + ending)
    return shown


def _unreachable(error: Exception) -> str:
    return f"Cannot reach the MCP server: {describe(first_cause(error))}"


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
            self._link = ServerLink(self._server)
            stack.callback(self._portal.call, self._link.close)
            try:
                offered = self._portal.call(self._link.open)
            except Exception as error:
                raise WaypostError(f"{_unreachable(error)}. Check its command or URL.") from None
            names = [tool.name for tool in offered]
            if unknown := sorted(self._effects.keys() - names):
                raise UsageError(f"The MCP server has no tool {unknown[0]!r}. It has: {name_some(names, 50)}.")
            shown = _names_for_models([self._prefix + name for name in names])
            self._tools = [self._as_tool(tool, name) for tool, name in zip(offered, shown, strict=True)]
            self._stack = stack.pop_all()
            return self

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

    async def _on_client_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return await asyncio.wrap_future(self._portal.start_task_soon(work))

    async def _connected_client(self, effect: str) -> Client:
        # An earlier attempt at an `idempotent` call may have landed, so that one must not end as a failure.
        not_sent = WaypostError if effect == "idempotent" else ToolFailed
        if self._tools is None:
            raise not_sent("The MCP server is no longer connected, so nothing was sent.")
        try:
            return await self._on_client_loop(self._link.client)
        except Exception as error:
            raise not_sent(f"{_unreachable(error)}. Nothing was sent.") from None

    def _as_tool(self, offered: types.Tool, name: str) -> AnyTool:
        async def call(_waypost_call: Call, **arguments: Any) -> str | list[str | Media]:
            if problem := _misfit(offered.input_schema, arguments):
                raise ToolFailed(f"Bad arguments, so nothing was sent. {problem}")
            client = await self._connected_client(options["effect"])
            meta: Any = {"waypost/key": _waypost_call.key}
            try:
                result = await self._on_client_loop(partial(client.call_tool, offered.name, arguments, meta=meta))
            except (ConnectionClosedError, RequestTimeoutError):
                raise  # not the server's words, so no refusal
            except MCPError as error:
                text = error.message
            else:
                if not result.is_error:
                    return _content(result)
                text = _text(result)
            if options["effect"] not in OUTSIDE or (self._is_refusal and self._is_refusal(offered.name, text)):
                raise ToolFailed(text)
            # Servers give one for any exception, even after the effect has landed. No error code rules that out.
            raise WaypostError(f"the server's error: {text}")

        effect = "read" if offered.annotations and offered.annotations.read_only_hint else "external"
        options: dict[str, Any] = {"effect": effect, "timeout": self._timeout} | self._effects.get(offered.name, {})
        return Tool(call, name=name, description=offered.description or "", schema=offered.input_schema, **options)
