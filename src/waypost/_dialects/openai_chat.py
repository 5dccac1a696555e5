"""OpenAI's Chat Completions API, and the many servers that imitate it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from waypost._base.errors import UsageError
from waypost._base.media import PDF, InlineMedia, Media, Part, as_data_url, in_data_url
from waypost._dialects.base import CHAT, Prompt, Reply, Schema, Sent, Stop, ToolCall
from waypost._dialects.blocks import (
    FAILED,
    NO_OUTPUT,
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

_STOPS: dict[str, Stop] = {
    "stop": "finished",
    "tool_calls": "calls",
    "function_call": "calls",
    "length": "cut",
    "content_filter": "refused",
    # The rest are compatible servers' words. Theirs for a failure, such as `error`, need no entry.
    "": "finished",
    "eos": "finished",
    "eos_token": "finished",
    "end_turn": "finished",
    "stop_sequence": "finished",
    "tool_use": "calls",
    "max_tokens": "cut",
    "model_length": "cut",
    "model_context_window_exceeded": "cut",
    "refusal": "refused",
    "sensitive": "refused",
}
_MEDIA_BLOCKS = ("image_url", "file", "input_audio")
# Servers send these and refuse to take them back. Other unknown fields stay: they may hold reasoning or signatures.
_ONE_WAY_FIELDS = (
    *("annotations", "audio", "channel", "executed_tools", "function_call", "images", "index", "parsed"),
    *("refusal", "token_id"),
)
_MEDIA_FOLLOWS = "(The attachments of this result are in the next user message.)"


class OpenAIChat:
    name = CHAT
    reply_limit_parameter = "max_completion_tokens"

    def read_response(self, response: Json) -> Reply | None:
        if "choices" not in response or "role" in response:
            return None
        choices = dicts_in(response["choices"])
        if not choices or type(choices[0].get("message")) is not dict:
            raise UsageError("This response has no message. Append a whole completion, not a chunk of a stream.")
        stop, explanation = _stop_of(choices[0])
        usage = as_dict(response.get("usage"))
        cached = count_at(usage, "prompt_tokens_details", "cached_tokens") or count_at(usage, "prompt_cache_hit_tokens")
        prompt_tokens = count_at(usage, "prompt_tokens")
        # For Gemini, OpenRouter counts a token as both written to the cache and read from it.
        written = min(count_at(usage, "prompt_tokens_details", "cache_write_tokens"), max(prompt_tokens - cached, 0))
        return Reply(
            messages=[choices[0]["message"]],
            dialect=self.name,
            model=str(response.get("model") or ""),
            input_tokens=prompt_tokens,
            output_tokens=_output_tokens(usage),
            stop=stop,
            explanation=explanation,
            priced_usage={"cache_read_tokens": cached, "cache_write_tokens": written},
            service_tier=str(response.get("service_tier") or ""),
            sampled=_sampled(response, choices[0]),
        )

    def claims(self, message: Json) -> bool:
        if "tool_calls" in message or message.get("role") in ("tool", "function"):
            return True
        return any(block.get("type") in ("image_url", "file") for block in dicts_in(message.get("content")))

    def calls_in(self, message: Json) -> list[tuple[Any, Any, Any]]:
        calls = []
        for call in dicts_in(message.get("tool_calls")):
            if "custom" in call and _is_custom(call):
                custom = call["custom"]
                calls.append((call.get("id"), custom.get("name"), custom.get("input")))
            else:
                function = as_dict(call.get("function"))
                calls.append((call.get("id"), function.get("name"), parse_arguments(function.get("arguments"))))
        return calls

    def results_in(self, message: Json) -> list[tuple[Any, str]]:
        if message.get("role") != "tool":
            return []
        return [(message.get("tool_call_id"), text_in(message.get("content")))]

    def unrunnable_call(self, messages: Sequence[Json]) -> str:
        is_called = any(as_dict(message.get("function_call")).get("name") for message in messages)
        return "function_call" if is_called else ""

    def inline_media(self, block: Json) -> InlineMedia | None:
        if block.get("type") == "image_url":
            return in_data_url(("image_url", "url"), as_dict(block.get("image_url")).get("url"))
        return in_data_url(("file", "file_data"), as_dict(block.get("file")).get("file_data"))

    def user_message(self, parts: Sequence[Part]) -> Json:
        return {"role": "user", "content": [_block(part) for part in parts]}

    def result_message(self, call: ToolCall, content: str | Sequence[Part], *, failed: bool) -> Json:
        if not isinstance(content, str):
            return {"role": "tool", "tool_call_id": call.provider_id, "content": [_block(part) for part in content]}
        return {"role": "tool", "tool_call_id": call.provider_id, "content": FAILED + content if failed else content}

    def join_results(self, earlier: Json, later: Json) -> Json | None:
        return None

    def tool(self, schema: Schema) -> Json:
        function = schema._replace(parameters=fit_for_openai(schema.name, schema.parameters))
        return {"type": "function", "function": function._asdict()}

    def binds_reasoning(self, model: str) -> bool:
        return False

    def sendable(self, messages: Sequence[Json], reasoning_from: int) -> list[Sent]:
        sent: list[Sent] = []
        attachments: list[Sent] = []  # a tool's message can hold only text, and nothing may stand between results
        for at, message in enumerate(_with_distinct_call_ids(messages)):
            if message.get("role") == "tool":
                result, media = _apart_from_media(message)
                sent.append(Sent(at, result))
                if media:
                    attachments.append(Sent(at, media))
                continue
            sent += attachments
            attachments = []
            if message.get("role") != "assistant":
                sent.append(Sent(at, message))
                continue
            is_answered = at + 1 < len(messages) and messages[at + 1].get("role") == "function"
            reply = message if is_answered else _sendable_reply(message)
            if reply:
                sent.append(Sent(at, reply))
        return sent + attachments

    def request(self, prompt: Prompt) -> Json:
        arguments: Json = {"messages": prompt.messages}
        if prompt.system:
            arguments["messages"] = [{"role": "system", "content": prompt.system}, *prompt.messages]
        if prompt.tools:
            arguments["tools"] = list(prompt.tools)
        return arguments


def _output_tokens(usage: Json) -> int:
    """Gemini bills its reasoning as output, but counts it only in the total."""
    completion_tokens = count_at(usage, "completion_tokens")
    if prompt_tokens := count_at(usage, "prompt_tokens"):
        return max(completion_tokens, count_at(usage, "total_tokens") - prompt_tokens)
    return completion_tokens


def _is_custom(call: Json) -> bool:
    """Whether its input is free text. Snowflake sends every field that it knows, with the unused ones blank."""
    return bool(as_dict(call.get("custom")).get("name"))


def _with_distinct_call_ids(messages: Sequence[Json]) -> list[Json]:
    """Some servers give a reply's calls no ids, or the same one. Results then answer those calls in order."""
    mended = []
    unanswered: list[tuple[Any, Any]] = []  # each call's stored id, and the one that is sent
    for at, message in enumerate(messages):
        if calls := dicts_in(message.get("tool_calls")):
            stored = [call.get("id") for call in calls]
            sent = _distinct_ids(stored, at)
            unanswered = list(zip(stored, sent, strict=True))
            calls = [call | {"id": id} for call, id in zip(calls, sent, strict=True)]
            message = message | {"tool_calls": calls}
        elif message.get("role") == "tool":
            ids = next((ids for ids in unanswered if ids[0] == message.get("tool_call_id")), None)
            if ids:
                unanswered.remove(ids)
                message = message | {"tool_call_id": ids[1]}
        mended.append(message)
    return mended


def _distinct_ids(ids: list[Any], place: int) -> list[Any]:
    """A new id depends only on its place, so prompts stay cached. It has nine characters, as Mistral demands."""
    distinct: list[Any] = []
    for number, id in enumerate(ids):
        distinct.append(id if id and id not in distinct else f"c{place:05}{number:03}")
    return distinct


def _sampled(response: Json, choice: Json) -> Json | None:
    """`logprobs` is OpenAI's. vLLM adds the ids of the tokens, and some servers put the prompt's in the choice."""
    prompt = response.get("prompt_token_ids") or choice.get("prompt_token_ids")
    if not (prompt or choice.get("token_ids") or choice.get("logprobs")):
        return None
    return {
        "model": response.get("model"),
        "finish_reason": choice.get("finish_reason"),
        "prompt_token_ids": prompt,
        "token_ids": choice.get("token_ids"),
        "logprobs": as_dict(choice.get("logprobs")).get("content"),
    }


def _stop_of(choice: Json) -> tuple[Stop, str]:
    if error := choice.get("error"):
        return "broken", str(as_dict(error).get("message") or error)
    if refusal := choice["message"].get("refusal"):
        return "refused", str(refusal)
    reason = str(choice.get("finish_reason") or "")
    return _STOPS.get(reason.lower(), "broken"), reason


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Media):
        return part
    if part.media_type == PDF:
        return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": as_data_url(part)}}
    return {"type": "image_url", "image_url": {"url": as_data_url(part)}}


def _apart_from_media(result: Json) -> tuple[Json, Json | None]:
    """A tool's result as text, and a user message with its images and documents, if it has any."""
    content = result.get("content")
    if not content:
        return result | {"content": NO_OUTPUT}, None
    media = [block for block in dicts_in(content) if kind_of(block) in _MEDIA_BLOCKS]
    if not media:
        return result, None
    label = {"type": "text", "text": f"[waypost] The attachments of the result of {result.get('tool_call_id')}:"}
    text = f"{text_in(content)}\n{_MEDIA_FOLLOWS}".lstrip()
    return result | {"content": text}, {"role": "user", "content": [label, *media]}


def _sendable_reply(message: Json) -> Json | None:
    """None for one that says and calls nothing."""
    calls = [_sendable_call(call) for call in dicts_in(message.get("tool_calls"))]
    content = message.get("content") or message.get("refusal") or message.get("content")
    if type(content) is list:
        content = [block for block in content if not is_blank_text(block)] or None
    audio = as_dict(message.get("audio")).get("id")
    if not (calls or audio or text_in(content).strip()):
        return None
    reply = {name: value for name, value in without(message, _ONE_WAY_FIELDS).items() if value is not None}
    reply.pop("tool_calls", None)  # an empty list is refused
    reply["content"] = content
    if calls:
        reply["tool_calls"] = calls
    if audio:
        reply["audio"] = {"id": audio}
    return reply


def _sendable_call(call: Json) -> Json:
    if _is_custom(call):
        return without(call, ["index", "function"])
    call = without(call, ["index", "custom"])
    if type(call.get("function")) is not dict:
        return call
    function = with_sendable_arguments(without(call["function"], ["parsed_arguments"]))
    return call | {"type": "function", "function": function}
