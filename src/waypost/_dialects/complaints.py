"""What a provider's error says about the request. Most providers have no code for this, so their words are read."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from waypost._base.errors import WaypostError


class Complaint(Struct):
    """A refusal that another request for the same run might escape.

    Attributes:
        kind: `too_long` is too many tokens, and `too_large` too many bytes. `bound_thinking` is a thinking block
            that was made under another system prompt or other tools. `history` is anything else in the messages.
        limit: The most tokens that the provider takes, if it said.
    """

    kind: Literal["too_long", "too_large", "bound_thinking", "history"]
    limit: int = 0


class RequestRefused(WaypostError):
    """A provider's refusal in our words. It carries the complaint, which those words may no longer show."""

    def __init__(self, message: str, complaint: Complaint | None = None) -> None:
        super().__init__(message)
        self.complaint = complaint


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_TOO_LONG = _any_of(
    r"context_length_exceeded|model_context_window_exceeded|model_max_prompt_tokens_exceeded",
    r"(prompt|input|conversation) (is |was )?too long",  # Anthropic, Bedrock, Ollama
    r"max(imum)? (context|prompt) length",  # vLLM, OpenRouter, DeepSeek, Mistral, xAI
    r"exceed(s|ed)? (the |this )?(model.{1,2}s )?(available |maximum )?context",  # llama.cpp, OpenAI, Anthropic
    r"(longer|greater) than the (model.{1,2}s )?(context|maximum model) length",  # SGLang, LM Studio, vLLM
    r"context (length|window|size) (has been |is |was )?exceed|context length of only",
    r"input token count.{0,40}exceeds|input tokens exceed|prompt token count.{0,30}exceeds",  # Gemini, OpenAI, Copilot
    r"reduce the length of the messages",  # Groq, Cerebras
    r"exceeded model token limit|prompt exceeds max length|range of input length",  # Moonshot, Z.ai, Alibaba
    r"`inputs` tokens \+ `max_new_tokens`|`inputs` must have less than",  # Together, Hugging Face
    r"too many (input )?tokens:|input length \(?\d+\)? exceeds",  # Cohere, NVIDIA
)
# One request that is over a whole minute's allowance. An ordinary rate limit says "Rate limit reached" instead.
_OVER_A_MINUTES_TOKENS = _any_of(r"request too large.{0,300}? on (input )?tokens per min")
_STATED_LIMIT = _any_of(
    r"\d+ (?:tokens )?> (\d+)",
    r"(?:context|prompt|model) (?:length|size|window) (?:is |of (?:only )?|\()(\d+)",
    r"(\d+) maximum context length",
    r"n_ctx\D{1,4}(\d+)",
    r"limit(?: of| is|:)? (\d+)\b(?! \+)",
    r"allowed (?:token size )?\(?(\d+)",
    r"(?:must be <=|must have less than|should be \[1,) (\d+)",
)
_TOO_LARGE = _any_of(r"request_too_large|(request entity|payload) too large")
_BOUND_THINKING = _any_of(r"bound to a different conversation")
_OUT_OF_MONEY = _any_of(
    r"insufficient[_ ](quota|credits?|balance|funds)",  # OpenAI, OpenRouter, DeepSeek, Z.ai
    r"(spend(ing)?|billing_hard)[_ ](limit|cap)|usage_limit_(exceeded|reached)|specified (workspace )?API usage limits",
    r"credit[_ ]balance|billing_(error|not_active)|linked_billing_required|billing_unavailable",
    r"exceeded_current_quota|budget has been exceeded|budget_exceeded|key limit exceeded",  # Moonshot, gateways
    r"(all available|monthly included|out of|requires more) credits|credits are depleted",  # xAI, Hugging Face, Gemini
)
_POLICY = _any_of(r"invalid_prompt|content[_ ]filter|_policy\b|policy_violation|(usage|content|management) polic")
# Groq checks the model's calls itself, and reports a bad one as a bad request.
_BAD_GENERATION = _any_of(r"tool_use_failed|output_parse_failed|json_validate_failed")
_INVALID_REQUEST = _any_of(r"invalid_request|invalid_\w*image|image_(too|parse|file)_|_image(_file|_media_type)?$")
_NAMES_A_MESSAGE = _any_of(r"\b(messages|input|contents)(\.|\[|', )\d")
_NAMES_SOMETHING_ELSE = _any_of(
    r"api[_ -]?key|authentication|data_residency|location is not supported",
    r"model_(not_found|decommissioned)|(invalid|unknown|no such|valid) model|model.{0,80}(not exist|not found)",
    r"\btools(\.|\[|', )\d|\btools:|input_schema|invalid schema|json schema|function_declarations|tool names must",
    r"(function tools|tool use|tool calling).{0,60}not (supported|enabled)|not support (tool|function)",
    r"(unsupported|unknown|unrecognized|invalid) (request )?(parameter|argument|name)\b|extra inputs|extra_forbidden",
    r"\b(temperature|top_[pk]|max_(\w+_)?tokens|budget_tokens|tool[_ ]choice|(reasoning_)?effort|response_format)\b",
    r"\b(stream_options|service_tier|output_config|anthropic-beta|thinking\.\w+|adaptive thinking)\b",
    r"\bsystem(\.\d|:)|property '\w+' is unsupported",
)
_THE_SYSTEM_ROLE = _any_of(r"does not support \W{0,2}(system|developer)")


def complaint_of(error: BaseException) -> Complaint | None:
    """What is wrong with the context that was sent. None if `error` is about something else, or is no refusal."""
    if isinstance(error, RequestRefused):
        return error.complaint
    words = _words_of(error)
    status = status_of(error)
    if _OVER_A_MINUTES_TOKENS.search(words) or (status != 429 and _TOO_LONG.search(words)):
        return Complaint("too_long", _stated_limit(words))
    if status == 413 or _TOO_LARGE.search(words):
        return Complaint("too_large")
    if _BOUND_THINKING.search(words):
        return Complaint("bound_thinking")
    if status in (400, 422) and not _is_about_something_else(error):
        return Complaint("history")
    return None


def status_of(error: BaseException) -> int | None:
    """The HTTP status of an error. Inside a stream, which began with 200, it is the status that the error implies."""
    fields = _fields_of(error)
    for status in (getattr(error, "status_code", None), fields.get("status_code"), fields.get("code")):
        if re.fullmatch(r"[45]\d\d", str(status)):
            return int(str(status))
    if any(_INVALID_REQUEST.search(str(fields.get(name))) for name in ("type", "code")):
        return 400
    return None


def is_out_of_money(error: BaseException) -> bool:
    """Whether this is a spending cap or exhausted credit. Many come as 429, but waiting does not help."""
    return status_of(error) == 402 or bool(_OUT_OF_MONEY.search(_words_of(error)))


def is_against_policy(error: BaseException) -> bool:
    """Whether the provider's usage policy stopped the request."""
    return bool(_POLICY.search(_words_of(error)))


def is_bad_generation(error: BaseException) -> bool:
    """Whether the provider rejected what its own model wrote, so that the same request may succeed next time."""
    return bool(_BAD_GENERATION.search(str(_fields_of(error).get("code"))))


def _is_about_something_else(error: BaseException) -> bool:
    words = _words_of(error)
    if is_out_of_money(error) or is_against_policy(error) or is_bad_generation(error):
        return True
    if _THE_SYSTEM_ROLE.search(words):
        return True
    parameter = _fields_of(error).get("param")
    if isinstance(parameter, str) and re.fullmatch(r"[\w.\[\]]+", parameter):
        return not parameter.startswith(("messages", "input"))
    return not _NAMES_A_MESSAGE.search(words) and bool(_NAMES_SOMETHING_ELSE.search(words))


def _fields_of(error: BaseException) -> dict[str, object]:
    """The error object that the provider sent. Gemini wraps it in a list, and only one SDK takes off `error`."""
    body = getattr(error, "body", None)
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {}


def _words_of(error: BaseException) -> str:
    """An SDK's text has only the message. Anthropic puts its code in `details`, and OpenRouter in `metadata`."""
    fields = _fields_of(error)
    parts = [error, getattr(error, "code", None)]
    parts += [fields.get(name) for name in ("message", "code", "type", "details", "metadata")]
    return " ".join(str(part) for part in parts if part)


def _stated_limit(words: str) -> int:
    without_separators = re.sub(r"(?<=\d),(?=\d{3}\b)", "", words)
    stated = _STATED_LIMIT.search(without_separators)
    return int(stated[stated.lastindex or 0]) if stated else 0
