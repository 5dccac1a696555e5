"""OpenAI's Responses API. One reply is several *items*, and each is stored as a message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from waypost._base.errors import UsageError
from waypost._base.media import PDF, InlineMedia, Media, Part, as_data_url, in_data_url
from waypost._dialects.base import RESPONSES, Prompt, Reply, Schema, Sent, Stop, ToolCall
from waypost._dialects.blocks import (
    FAILED,
    Json,
    as_dict,
    count_at,
    dicts_in,
    is_blank_text,
    kind_of,
    parse_arguments,
    text_in,
    with_sendable_arguments,
    without,
)
from waypost._dialects.schemas import fit_for_openai

_INCOMPLETE: dict[str, Stop] = {
    "": "cut",  # compatible servers give no reason, and know no other
    "max_output_tokens": "cut",
    "max_messages": "cut",
    "reasoning_deadline_exceeded": "cut",
    "steered": "paused",
    "content_filter": "refused",
}
_OWN_BLOCKS = ("input_text", "input_image", "input_file", "output_text")
# The client is to carry these out, and they are no function calls.
_UNRUNNABLE_CALLS = ("apply_patch_call", "computer_call", "custom_tool_call", "local_shell_call", "shell_call")
_PROVIDER_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")
_APPROVAL_REQUEST = "mcp_approval_request"
# Beside the calls, these come from the provider.
_MODEL_ITEMS = frozenset(
    {
        *("reasoning", "reasoning_deadline", "compaction", "current_time_reminder", "additional_tools"),
        *("program", "program_output", "tool_search_output", "mcp_list_tools", _APPROVAL_REQUEST),
    }
)
_CLIENT_ITEMS = ("item_reference", "mcp_approval_response", "configuration_update", "compaction_trigger")


def is_model_item(item: Json) -> bool:
    """For an item that has no role."""
    kind = kind_of(item)
    return kind in _MODEL_ITEMS or kind.endswith("_call")


def is_item(item: Json) -> bool:
    """Whether an object that has no role is an item of this API at all."""
    kind = kind_of(item)
    if kind.endswith(("_call", "_call_output")):
        return "call_id" in item or (kind not in ("function_call", "tool_call") and "id" in item)
    return kind in _MODEL_ITEMS or kind in _CLIENT_ITEMS


class OpenAIResponses:
    name = RESPONSES
    reply_limit_parameter = "max_output_tokens"

    def read_response(self, response: Json) -> Reply | None:
        is_unlabelled = "object" not in response and "type" not in response and "status" in response
        if response.get("object") != "response" and not (is_unlabelled and type(response.get("output")) is list):
            return None
        if response.get("status") in ("in_progress", "queued"):
            raise UsageError(f"This response is {response['status']}, not complete. Append it once it has ended.")
        items = dicts_in(response.get("output"))
        stop, explanation = _stop_of(response, items)
        usage = as_dict(response.get("usage"))
        return Reply(
            messages=items,
            dialect=self.name,
            model=str(response.get("model") or ""),
            input_tokens=count_at(usage, "input_tokens"),
            output_tokens=count_at(usage, "output_tokens"),
            stop=stop,
            explanation=explanation,
            priced_usage={
                "cache_read_tokens": count_at(usage, "input_tokens_details", "cached_tokens"),
                "cache_write_tokens": count_at(usage, "input_tokens_details", "cache_write_tokens"),
                "web_searches": sum(kind_of(item) == "web_search_call" for item in items),
            },
            service_tier=str(response.get("service_tier") or ""),
            context_edited=response.get("truncation") == "auto",
            last_prompt_tokens=0 if any(kind_of(item) in _PROVIDER_CALLS for item in items) else None,
        )

    def claims(self, message: Json) -> bool:
        if "role" not in message:
            return True
        return any(block.get("type") in _OWN_BLOCKS for block in dicts_in(message.get("content")))

    def calls_in(self, message: Json) -> list[tuple[Any, Any, Any]]:
        if message.get("type") != "function_call":
            return []
        return [(message.get("call_id"), message.get("name"), parse_arguments(message.get("arguments")))]

    def results_in(self, message: Json) -> list[tuple[Any, str]]:
        if not kind_of(message).endswith("_output"):
            return []
        return [(message.get("call_id"), text_in(message.get("output")))]

    def unrunnable_call(self, messages: Sequence[Json]) -> str:
        answered = _answered_ids(messages)
        return next((kind_of(item) for item in messages if _awaits_client(item, answered)), "")

    def inline_media(self, block: Json) -> InlineMedia | None:
        name = "file_data" if block.get("type") == "input_file" else "image_url"
        return in_data_url((name,), block.get(name))

    def user_message(self, parts: Sequence[Part]) -> Json:
        return {"role": "user", "content": [_block(part) for part in parts]}

    def result_message(self, call: ToolCall, content: str | Sequence[Part], *, failed: bool) -> Json:
        result = {"type": "function_call_output", "call_id": call.provider_id}
        if not isinstance(content, str):
            return result | {"output": [_block(part) for part in content]}
        return result | {"output": FAILED + content if failed else content}

    def join_results(self, earlier: Json, later: Json) -> Json | None:
        return None

    def tool(self, schema: Schema) -> Json:
        function = schema._replace(parameters=fit_for_openai(schema.name, schema.parameters))
        # A tool is strict by default here, which would make its optional parameters required.
        return {"type": "function", **function._asdict(), "strict": False}

    def binds_reasoning(self, model: str) -> bool:
        return False

    def sendable(self, messages: Sequence[Json], reasoning_from: int) -> list[Sent]:
        answered = _answered_ids(messages)
        sent: list[Sent] = []
        reasoning: list[Sent] = []  # it is refused without the item that it led to
        for at, item in enumerate(messages):
            if item.get("type") == "reasoning":
                reasoning.append(Sent(at, _sendable_item(item)))
                continue
            if _is_blank_reply(item) or _awaits_client(item, answered):
                continue
            if item.get("role") == "assistant" or is_model_item(item):
                sent += reasoning
            reasoning = []
            sent.append(Sent(at, _sendable_item(item)))
        return sent

    def request(self, prompt: Prompt) -> Json:
        optional = {"instructions": prompt.system, "tools": list(prompt.tools)}
        return {"input": prompt.messages} | {name: value for name, value in optional.items() if value}


def _stop_of(response: Json, items: list[Json]) -> tuple[Stop, str]:
    status = response.get("status") or "completed"
    if status == "incomplete":
        reason = str(as_dict(response.get("incomplete_details")).get("reason") or "")
        return _INCOMPLETE.get(reason, "broken"), reason
    if status not in ("completed", "complete"):
        error = as_dict(response.get("error"))
        code = str(error.get("code"))
        is_refusal = "policy" in code or code == "invalid_prompt"
        return "refused" if is_refusal else "broken", str(error.get("message") or status)
    for item in items:
        for block in dicts_in(item.get("content")):
            if block.get("type") == "refusal":
                return "refused", str(block.get("refusal"))
    return "finished", status


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if not isinstance(part, Media):
        return part
    if part.media_type == PDF:
        return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": as_data_url(part)}
    return {"type": "input_image", "image_url": as_data_url(part), "detail": "auto"}


def _answered_ids(items: Sequence[Json]) -> set[str]:
    ids = {str(item.get("call_id")) for item in items if kind_of(item).endswith("_output")}
    return ids | {str(item["approval_request_id"]) for item in items if "approval_request_id" in item}


def unrunnable_in(item: Json) -> list[tuple[str, Any]]:
    """The tool and the input of an item that calls on the client, and is no function call."""
    kind = kind_of(item)
    if kind not in _UNRUNNABLE_CALLS:
        return []
    tool = item.get("name") or kind.removesuffix("_call")
    return [(str(tool), item.get("input") or item.get("action") or item.get("operation"))]


def _awaits_client(item: Json, answered: set[str]) -> bool:
    kind = kind_of(item)
    if kind == _APPROVAL_REQUEST:
        return str(item.get("id")) not in answered
    is_clients = kind in _UNRUNNABLE_CALLS or (kind == "tool_search_call" and item.get("execution") == "client")
    return is_clients and str(item.get("call_id")) not in answered


def _is_blank_reply(item: Json) -> bool:
    content = item.get("content")
    if item.get("role") != "assistant":
        return False
    if type(content) is list:
        return all(is_blank_text(block) for block in content)
    return not text_in(content).strip()


def _sendable_item(item: Json) -> Json:
    item = without(item, ["created_by", "parsed_arguments"])
    if item.get("status", "") is None:  # what an SDK's plain dump adds
        item = without(item, ["status"])
    if item.get("type") == "function_call":
        return with_sendable_arguments(item)
    return item
