"""Pydantic AI's messages as the journal keeps them."""

from __future__ import annotations

import json
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse

from waypost._dialects import Reply
from waypost._formats.chat import chat_reply
from waypost.integrations._host import name_for

# Pydantic AI names its counts as genai-prices does. Only some providers report each.
_PRICED_USAGE = ("cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens", "web_searches")


def dump(message: ModelMessage) -> Any:
    return ModelMessagesTypeAdapter.dump_python([message], mode="json")


def load(data: Any) -> Any:
    return ModelMessagesTypeAdapter.validate_json(json.dumps(data))[0]


def reply_name(response: ModelResponse) -> str:
    return name_for(response.timestamp.timestamp(), [call.tool_call_id for call in response.tool_calls])


def as_reply(response: ModelResponse) -> Reply:
    calls = [(call.tool_call_id, call.tool_name, call.args or {}) for call in response.tool_calls]
    usage = response.usage
    return Reply(
        messages=[chat_reply(response.text or "", calls)],
        dialect="openai",
        model=response.model_name or "",
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        priced_usage={name: getattr(usage, name, 0) for name in _PRICED_USAGE},
        service_tier=str((response.provider_details or {}).get("service_tier") or ""),
    )


def words(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part for part in content if isinstance(part, str))
