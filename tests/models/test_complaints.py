"""What providers' errors are taken to mean, as the SDKs raise them and as `Provider` passes them on."""

import anthropic
import openai
import pytest

from support.server import Failure
from waypost import WaypostError
from waypost._agent.models import Provider, Transient
from waypost._dialects.complaints import Complaint, complaint_of

REQUEST = {"messages": [{"role": "user", "content": "Go."}]}
HISTORY = Complaint("history")


def too_long(limit=0):
    return Complaint("too_long", limit)


CASES = [
    (Failure(400, "prompt is too long: 210000 tokens > 200000 maximum"), too_long(200_000)),
    (Failure(400, "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000"), too_long(200_000)),
    (Failure(400, "Input tokens exceed the configured limit of 272,000 tokens."), too_long(272_000)),
    (Failure(400, "Shorten it.", fields={"code": "context_length_exceeded", "param": "input"}), too_long()),
    (Failure(400, "This model's maximum context length is 32768 tokens. You requested 40000"), too_long(32768)),
    (Failure(400, "This model's maximum prompt length is 131072 but the request contains 140000"), too_long(131072)),
    (Failure(400, "The input token count (9000) exceeds the maximum number of tokens allowed (8192)."), too_long(8192)),
    (
        Failure(400, "Prompt contains 40000 tokens, too large for model with 32768 maximum context length"),
        too_long(32768),
    ),
    (Failure(400, "Please reduce the length of the messages or completion."), too_long()),
    (Failure(400, "prompt too long; exceeded max context length by 900 tokens"), too_long()),
    (Failure(400, "request (5000 tokens) exceeds the available context size (4096 tokens)"), too_long(4096)),
    (Failure(422, "`inputs` tokens + `max_new_tokens` must be <= 8193. Given: 9000"), too_long(8193)),
    (Failure(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 31000."), too_long(30000)),
    (Failure(413, "Request too large for m on tokens per minute (TPM): Limit 6000, Requested 7000"), too_long(6000)),
    (Failure(429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."), None),
    (Failure(429, "Over 20,000 input tokens per minute. Reduce the prompt length, or try again later."), None),
    (Failure(413, "Request exceeds the maximum size"), Complaint("too_large")),
    (
        Failure(400, "messages.1.content.0: The block is bound to a different conversation."),
        Complaint("bound_thinking"),
    ),
    (Failure(400, "Words that nobody has seen before."), HISTORY),
    (Failure(422, "The encrypted content could not be verified."), HISTORY),
    (Failure(400, "messages.3.content.0.tool_use.caller: Extra inputs are not permitted"), HISTORY),
    (Failure(400, "Unknown parameter: 'input[2].status'.", fields={"param": "input[2].status"}), HISTORY),
    (Failure(400, "Invalid 'messages[1].tool_calls[0].id': string too long. Maximum length 40."), HISTORY),
    (Failure(400, "Not with this model.", fields={"param": "web_search_options"}), None),
    (Failure(400, "`temperature` may only be set to 1 when thinking is enabled."), None),
    (Failure(400, "max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens"), None),
    (Failure(400, "tools.0.custom.input_schema: JSON schema is invalid."), None),
    (Failure(400, "Function tools with reasoning_effort are not supported for m in /v1/chat/completions."), None),
    (Failure(400, "'messages[0].role' does not support 'system' with this model."), None),
    (Failure(400, "Your credit balance is too low."), None),
    (Failure(400, "API key not valid."), None),
    (Failure(400, "m-2 is not a valid model ID"), None),
    (Failure(400, "Flagged.", fields={"code": "content_filter"}), None),
    (Failure(400, "The call does not match its schema.", fields={"code": "tool_use_failed"}), None),
    (Failure(404, "Not here."), None),
    (Failure(500, "Words that nobody has seen before."), None),
]


@pytest.mark.parametrize("dialect", ["anthropic", "openai"])
def test_each_error_has_one_meaning_before_and_after_it_is_reworded(serve, dialect):
    model = serve(None)
    provider = Provider(f"{dialect}:m")
    if dialect == "anthropic":
        create = anthropic.Anthropic(max_retries=0).messages.create
    else:
        create = openai.OpenAI(max_retries=0).chat.completions.create
    for failure, complaint in CASES:
        model.script = lambda _, failure=failure: failure
        with pytest.raises((anthropic.APIError, openai.APIError)) as raw:
            create(model="m", max_tokens=9, **REQUEST)
        with pytest.raises((WaypostError, Transient)) as reworded:
            provider.reply(REQUEST, print)
        assert complaint_of(raw.value) == complaint, failure
        assert complaint_of(reworded.value) == complaint, failure


def test_other_errors_are_no_complaint():
    assert complaint_of(ValueError("messages.1 is odd")) is None
    assert complaint_of(WaypostError("The network is down.")) is None
