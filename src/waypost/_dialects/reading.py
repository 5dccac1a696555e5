"""Reading any stored message. A history may mix dialects, so each is asked in turn."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from waypost._base.media import InlineMedia
from waypost._dialects.base import DIALECTS, Reply, ToolCall
from waypost._dialects.blocks import Json, dicts_in, text_in
from waypost._dialects.openai_responses import is_model_item, unrunnable_in


def read_response(response: Json) -> Reply | None:
    """Take the envelope off a provider's whole response. None for anything else, such as a bare message."""
    if "role" in response and "type" not in response:
        return None
    for dialect in DIALECTS.values():
        if reply := dialect.read_response(response):
            return reply
    return None


def dialect_of(message: Json) -> str | None:
    """The dialect that a message must be in, if its shape tells."""
    for dialect in DIALECTS.values():
        if dialect.claims(message):
            return dialect.name
    return None


def calls_in(message: Json, reply: str = "", before: int = 0) -> list[ToolCall]:
    """The calls in one message from the model, numbered on from the `before` earlier ones of its reply."""
    for dialect in DIALECTS.values():
        calls = []
        for provider_id, tool, args in dialect.calls_in(message):
            before += 1
            calls.append(ToolCall(f"{reply}.{before}", provider_id, str(tool), args, dialect.name))
        if calls:
            return calls
    return []


def calls_to_show(message: Json) -> list[tuple[str, Any]]:
    """The tool and the arguments of each call, with those that only a wrapped agent can run."""
    return [(call.tool, call.args) for call in calls_in(message)] or unrunnable_in(message)


def results_in(message: Json) -> list[tuple[Any, str]]:
    """The provider's call id and the text of each tool result in a message."""
    for dialect in DIALECTS.values():
        if results := dialect.results_in(message):
            return results
    return []


def answered(message: Json) -> list[Any]:
    return [provider_id for provider_id, _ in results_in(message)]


def text_of(message: Json) -> str:
    """What a message says, without its reasoning, calls or results."""
    if message.get("role") == "tool":
        return ""
    return text_in(message.get("content")) or text_in(message.get("refusal"))


def reasoning_of(message: Json) -> str:
    """As much of the model's reasoning as a message has in plain words. Compatible servers each have a field."""
    texts = [message.get("reasoning_content") or message.get("reasoning")]
    if not texts[0]:  # they would repeat it
        texts += [detail.get("text") or detail.get("summary") for detail in dicts_in(message.get("reasoning_details"))]
    for block in dicts_in(message.get("summary") or message.get("content")):
        if block.get("type") in ("thinking", "summary_text", "reasoning_text"):
            texts.append(text_in(block.get("thinking")) or block.get("text"))
    return "\n".join(text for text in texts if isinstance(text, str) and text)


def has_hidden_reasoning(message: Json) -> bool:
    """Whether a message has reasoning that only its provider can read."""
    parts = [message, *dicts_in(message.get("content")), *dicts_in(message.get("reasoning_details"))]
    kinds = ("reasoning", "thinking", "redacted_thinking", "reasoning.encrypted")
    sealed = ("encrypted_content", "signature", "data")
    return any(part.get("type") in kinds and any(map(part.get, sealed)) and not part.get("thinking") for part in parts)


def refusal_in(message: Json) -> str:
    """What the model said in declining, if it did."""
    if "refusal" not in message and type(message.get("content")) is not list:
        return ""
    blocks = [block for block in dicts_in(message.get("content")) if block.get("type") == "refusal"]
    return text_in(message.get("refusal")) or text_in(blocks)


def is_flagged_as_error(message: Json, provider_id: Any) -> bool:
    """Only Anthropic has a field for that."""
    blocks = dicts_in(message.get("content"))
    return any(block.get("tool_use_id") == provider_id and block.get("is_error") for block in blocks)


def is_from_model(message: Json) -> bool:
    if "role" in message:
        return bool(message["role"] == "assistant")
    return is_model_item(message)


def join_results(earlier: Json, later: Json) -> Json | None:
    """One message for two of results, if their dialect wants that."""
    for dialect in DIALECTS.values():
        if joined := dialect.join_results(earlier, later):
            return joined
    return None


def inline_media(block: Json) -> InlineMedia | None:
    for dialect in DIALECTS.values():
        if found := dialect.inline_media(block):
            return found
    return None


def media_in(holder: Json, path: tuple[str | int, ...] = ()) -> Iterator[InlineMedia]:
    """Every image and document that a message holds as base64, with its path from the message."""
    name = "output" if "output" in holder else "content"
    blocks = holder.get(name)
    if type(blocks) is not list:
        return
    for at, block in enumerate(blocks):
        if type(block) is not dict:
            continue
        if found := inline_media(block):
            yield replace(found, path=(*path, name, at, *found.path))
        else:
            yield from media_in(block, (*path, name, at))
