"""Anthropic's Messages API."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from waypost._base.media import PDF, InlineMedia, Media, Part, as_base64
from waypost._dialects.base import ANTHROPIC, Prompt, Reply, Schema, Sent, Stop, ToolCall
from waypost._dialects.blocks import (
    NO_OUTPUT,
    Json,
    as_dict,
    count_at,
    dicts_in,
    is_blank_text,
    kind_of,
    text_in,
    without,
)
from waypost._dialects.schemas import fit_for_anthropic

_STOPS: dict[str | None, Stop] = {
    None: "finished",  # some compatible servers give no reason
    "end_turn": "finished",
    "stop_sequence": "finished",
    "tool_use": "calls",
    "max_tokens": "cut",
    "model_context_window_exceeded": "cut",
    "pause_turn": "paused",
    "compaction": "paused",
    "refusal": "refused",
    "schema_enforcement_failed": "broken",
    "server_timeout": "broken",
}
_THINKING = ("thinking", "redacted_thinking")
_PROVIDER_CALLS = ("server_tool_use", "mcp_tool_use")
_OWN_BLOCKS = frozenset({"tool_use", "tool_result", "redacted_thinking", *_PROVIDER_CALLS})
_BILLED_APART = ("compaction", "advisor_message")  # iterations that the totals in `usage` leave out
_FIRST_BINDING_VERSION = (5, 1)


class AnthropicMessages:
    name = ANTHROPIC
    reply_limit_parameter = "max_tokens"

    def read_response(self, response: Json) -> Reply | None:
        if response.get("type") != "message" or not ("stop_reason" in response or "usage" in response):
            return None
        usage = as_dict(response.get("usage"))
        reason = response.get("stop_reason")
        stop = _STOPS.get(str(reason) if reason else None, "broken")
        content = response.get("content") or []
        return replace(
            _all_spending(usage, str(response.get("model") or "")),
            messages=[{"role": "assistant", "content": content}],
            stop=stop,
            explanation=str(as_dict(response.get("stop_details")).get("explanation") or reason),
            container=_container_to_go_on_in(response, stop),
            context_edited="context_management" in response,
            last_prompt_tokens=_last_prompt_tokens(usage, content),
        )

    def claims(self, message: Json) -> bool:
        for block in dicts_in(message.get("content")):
            kind = kind_of(block)
            if kind in _OWN_BLOCKS or (kind in ("image", "document") and "source" in block):
                return True
            if kind == "thinking" and type(block.get("thinking")) is not list:  # Mistral's is a list
                return True
        return False

    def calls_in(self, message: Json) -> list[tuple[Any, Any, Any]]:
        blocks = dicts_in(message.get("content"))
        return [(b.get("id"), b.get("name"), b.get("input", {})) for b in blocks if b.get("type") == "tool_use"]

    def results_in(self, message: Json) -> list[tuple[Any, str]]:
        blocks = dicts_in(message.get("content"))
        return [(b.get("tool_use_id"), text_in(b.get("content"))) for b in blocks if b.get("type") == "tool_result"]

    def unrunnable_call(self, messages: Sequence[Json]) -> str:
        return ""  # every call for the client is a `tool_use`

    def inline_media(self, block: Json) -> InlineMedia | None:
        source = as_dict(block.get("source"))
        if source.get("type") != "base64" or type(source.get("data")) is not str:
            return None
        return InlineMedia(("source", "data"), "", str(source.get("media_type")), source["data"])

    def user_message(self, parts: Sequence[Part]) -> Json:
        return {"role": "user", "content": [_block(part) for part in parts]}

    def result_message(self, call: ToolCall, content: str | Sequence[Part], *, failed: bool) -> Json:
        blocks = content if isinstance(content, str) else [_block(part) for part in content]
        result = {"type": "tool_result", "tool_use_id": call.provider_id, "content": blocks, "is_error": failed}
        return {"role": "user", "content": [result]}

    def join_results(self, earlier: Json, later: Json) -> Json | None:
        """All the results for a reply go in one message, ahead of any other blocks."""
        if later.get("role") != "user" or earlier.get("role") != "user":
            return None
        if type(earlier.get("content")) is not list or type(later.get("content")) is not list:
            return None
        blocks = [*earlier["content"], *later["content"]]
        blocks.sort(key=lambda block: kind_of(block) != "tool_result")
        return earlier | {"content": blocks}

    def tool(self, schema: Schema) -> Json:
        parameters = fit_for_anthropic(schema.name, schema.parameters)
        return {"name": schema.name, "description": schema.description, "input_schema": parameters}

    def binds_reasoning(self, model: str) -> bool:
        """Older models must not be treated so: they demand the thinking that led to a call."""
        version = re.search(r"claude-[a-z]+-(\d+)(?:[-.](\d{1,2})\b)?", model)
        if version is None:
            return False
        return (int(version[1]), int(version[2] or 0)) >= _FIRST_BINDING_VERSION

    def sendable(self, messages: Sequence[Json], reasoning_from: int) -> list[Sent]:
        abandoned = _abandoned_provider_calls(messages)
        sent = []
        for at, message in enumerate(messages):
            content = message.get("content")
            if type(content) is list:
                content = _sendable_blocks(content, abandoned, keeps_thinking=at >= reasoning_from)
            if not content or (type(content) is str and content.isspace()):
                continue
            if message.get("role") in ("user", "assistant"):
                sent.append(Sent(at, {"role": message["role"], "content": content}))
            else:
                sent.append(Sent(at, message))
        return sent

    def request(self, prompt: Prompt) -> Json:
        optional = {"system": prompt.system, "tools": list(prompt.tools), "container": prompt.container}
        return {"messages": prompt.messages} | {name: value for name, value in optional.items() if value}


def _spending(usage: Json, model: str) -> Reply:
    priced = {
        "cache_read_tokens": count_at(usage, "cache_read_input_tokens"),
        "cache_write_tokens": count_at(usage, "cache_creation_input_tokens"),
        "cache_write_1h_tokens": count_at(usage, "cache_creation", "ephemeral_1h_input_tokens"),
        "web_searches": count_at(usage, "server_tool_use", "web_search_requests"),
    }
    input_tokens = count_at(usage, "input_tokens") + priced["cache_read_tokens"] + priced["cache_write_tokens"]
    return Reply([], ANTHROPIC, model, input_tokens, count_at(usage, "output_tokens"), priced_usage=priced)


def _all_spending(usage: Json, model: str) -> Reply:
    parts = [_spending(usage, model)]
    for iteration in dicts_in(usage.get("iterations")):
        if kind_of(iteration) in _BILLED_APART:
            parts.append(_spending(iteration, str(iteration.get("model") or model)))
    if len(parts) == 1:
        return parts[0]
    parts = [part for part in parts if part.input_tokens or part.output_tokens]  # a reply may be a compaction alone
    input_tokens = sum(part.input_tokens for part in parts)
    output_tokens = sum(part.output_tokens for part in parts)
    return Reply([], ANTHROPIC, model, input_tokens, output_tokens, billed_parts=parts)


def _last_prompt_tokens(usage: Json, content: Any) -> int | None:
    iterations = dicts_in(usage.get("iterations"))
    readings = [iteration for iteration in iterations if kind_of(iteration) not in _BILLED_APART]
    if readings:
        return _spending(readings[-1], "").input_tokens
    if iterations or any(kind_of(block).endswith("_tool_result") for block in dicts_in(content)):
        return 0
    return None


def _container_to_go_on_in(response: Json, stop: Stop) -> str:
    """Code that the provider was running when it paused, or that called one of our tools, waits in its container."""
    blocks = dicts_in(response.get("content"))
    callers = [kind_of(block.get("caller")) for block in blocks if block.get("type") == "tool_use"]
    if stop == "paused" or any(caller.startswith("code_execution") for caller in callers):
        return str(as_dict(response.get("container")).get("id") or "")
    return ""


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Media):
        source = {"type": "base64", "media_type": part.media_type, "data": as_base64(part.data)}
        return {"type": "document" if part.media_type == PDF else "image", "source": source}
    return part


def _abandoned_provider_calls(messages: Sequence[Json]) -> set[str]:
    """The provider's own calls that had no result by the time that someone spoke, and so will never have one."""
    waiting: set[str] = set()
    abandoned: set[str] = set()
    for message in messages:
        blocks = dicts_in(message.get("content"))
        if message.get("role") != "assistant":
            if waiting and not (blocks and all(block.get("type") == "tool_result" for block in blocks)):
                abandoned |= waiting
            continue
        for block in blocks:
            if block.get("type") in _PROVIDER_CALLS:
                waiting.add(str(block.get("id")))
            elif "tool_use_id" in block:
                waiting.discard(str(block["tool_use_id"]))
    return abandoned & waiting


def _sendable_blocks(blocks: list[Any], abandoned: set[str], *, keeps_thinking: bool) -> list[Any]:
    kept = []
    for block in blocks:
        kind = kind_of(block)
        if is_blank_text(block) or (kind in _THINKING and not keeps_thinking):
            continue
        if kind in _PROVIDER_CALLS and str(block.get("id")) in abandoned:
            continue
        kept.append(_sendable_block(block, kind))
    while kept and kind_of(kept[-1]) in _THINKING:  # no message may end with thinking
        kept.pop()
    return kept


def _sendable_block(block: Any, kind: str) -> Any:
    if kind == "text":
        return without(block, ["parsed_output"])
    if kind == "tool_use" and type(block.get("input")) is not dict:
        return block | {"input": {}}
    if kind != "tool_result":
        return block
    content = block.get("content")
    if type(content) is list:
        content = [inner for inner in content if not is_blank_text(inner)]
    if not content or (type(content) is str and content.isspace()):
        content = NO_OUTPUT
    return block | {"content": content}
