"""The client of Anthropic's Messages API."""

from __future__ import annotations

import json
from types import ModuleType
from typing import Any

from waypost._agent.models.base import BrokenStream, Json, OnText, open_stream, unstreamed_response, without_nulls
from waypost._dialects import plain

ANTHROPIC_REPLY_TOKENS = 16384  # its API has no default


class AnthropicClient:
    key_variables: tuple[str, ...] = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    base_url_variable = "ANTHROPIC_BASE_URL"
    silence_seconds = 300.0  # the API sends pings while its model thinks

    def sdk(self) -> ModuleType:
        import anthropic

        return anthropic

    def connect(self, key: str | None) -> Any:
        return self.sdk().Anthropic(api_key=key)

    def reply(self, client: Any, request: Json, on_text: OnText) -> Json:
        defaults = {"max_tokens": ANTHROPIC_REPLY_TOKENS, "cache_control": {"type": "ephemeral"}}
        messages = client.beta.messages if request.get("betas") else client.messages
        message = _StreamedMessage()
        # The SDK's own `stream()` raises on tool input that is not JSON, and drops the deltas of beta blocks.
        with open_stream(messages.create, defaults | self._with_output_config(request)) as stream:
            if whole := unstreamed_response(stream):
                return whole
            for event in map(plain, stream):
                on_text(message.add(event))
                if event.get("type") == "message_stop":
                    return message.whole()
        if not message.fields.get("stop_reason"):
            raise BrokenStream
        return message.whole()

    def _with_output_config(self, request: Json) -> Json:
        """`output_format`, a Python type, is an option of the SDK's `stream()` that the API does not know."""
        options = dict(request)
        if output_format := options.pop("output_format", None):
            from pydantic import TypeAdapter

            schema = self.sdk().transform_schema(TypeAdapter(output_format).json_schema())
            wanted = {"format": {"type": "json_schema", "schema": schema}}
            options["output_config"] = dict(options.get("output_config") or {}) | wanted
        return options


class _StreamedMessage:
    """A message, as far as its events have come."""

    def __init__(self) -> None:
        self.fields: Json = {"type": "message", "role": "assistant", "stop_reason": None}
        self._content: list[Json] = []
        self._blocks: dict[int, Json] = {}  # by the stream's index, which a block that is left out gives up
        self._inputs: dict[int, list[str]] = {}

    def add(self, event: Json) -> str:
        """Take in one event, and return the text that it adds."""
        match event.get("type"):
            case "message_start":
                self.fields |= event["message"]
                self._content = self.fields.pop("content", None) or []
            case "content_block_start":
                return self._start_block(event["index"], event["content_block"])
            case "content_block_delta":
                return self._extend_block(event["index"], event["delta"])
            case "content_block_stop":
                self._stop_block(event["index"], left_out=bool(event.get("incomplete")))
            case "message_delta":
                self._update(event)
        return ""

    def whole(self) -> Json:
        for index in list(self._inputs):
            self._stop_block(index, left_out=False)
        return self.fields | {"content": self._content}

    def _start_block(self, index: int, block: Json) -> str:
        self._blocks[index] = block
        self._content.append(block)
        if block.get("type") == "fallback":  # another model wrote the rest, at its own price
            self.fields["model"] = block["to"]["model"]
        return block.get("text") or ""

    def _extend_block(self, index: int, delta: Json) -> str:
        block = self._blocks[index]
        match delta.pop("type"):
            case "input_json_delta":
                self._inputs.setdefault(index, []).append(delta["partial_json"])
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or []), delta["citation"]]
            case "signature_delta" | "compaction_delta":  # each comes whole
                block |= delta
            case _:  # text and thinking: the delta names the field that grows
                for name, piece in delta.items():
                    if isinstance(piece, str):
                        block[name] = (block.get(name) or "") + piece
        return delta.get("text") or ""

    def _stop_block(self, index: int, *, left_out: bool) -> None:
        written = "".join(self._inputs.pop(index, []))
        if left_out:
            self._content = [block for block in self._content if block is not self._blocks[index]]
        elif written.strip():
            self._blocks[index]["input"] = _tool_input(written)

    def _update(self, event: Json) -> None:
        beside_delta = {name: value for name, value in event.items() if name not in ("type", "delta", "usage")}
        self.fields |= without_nulls(event.get("delta")) | without_nulls(beside_delta)
        # The counts are totals so far, and one that is left out keeps its earlier value.
        self.fields["usage"] = (self.fields.get("usage") or {}) | without_nulls(event.get("usage"))


def _tool_input(written: str) -> Any:
    """Input that is not whole JSON stays text, which no tool takes. A part of it could pass for the whole."""
    try:
        return json.loads(written)
    except ValueError:
        return written
