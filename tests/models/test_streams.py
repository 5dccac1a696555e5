"""`Provider` against the streams, errors and options of real servers, through the official SDKs."""

import json
import threading

import anthropic
import openai
import pydantic
import pytest

from support.replies import DIALECTS
from support.server import Events, Failure
from waypost import Agent, UsageError, WaypostError, tool
from waypost._agent.models import Provider, Transient
from waypost._dialects.complaints import Complaint, complaint_of

DONE = "data: [DONE]\n\n"


def request_in(dialect):
    return {"input" if dialect == "openai-responses" else "messages": [{"role": "user", "content": "Go."}]}


@pytest.fixture
def heard():
    return []


@pytest.fixture
def ask(serve, heard):
    """The response that `Provider` makes of an answer. A list is a stream's events."""
    server = serve(None)

    def ask(dialect, answer, **options):
        server.script = lambda _: Events(answer) if isinstance(answer, list) else answer
        return Provider(f"{dialect}:m").reply(request_in(dialect) | options, heard.append)

    ask.server = server
    return ask


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def chat_message(ask, *deltas):
    return ask("openai", [*(chunk(**delta) for delta in deltas), chunk("stop"), DONE])["choices"][0]["message"]


def block(index, start, *deltas, **stop):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index, **stop},
    ]


def message(*blocks, stop="end_turn", usage=None, **delta):
    start = {"type": "message", "role": "assistant", "model": "m", "content": []}
    return [
        {"type": "message_start", "message": start | {"usage": {"input_tokens": 5, "cache_read_input_tokens": 7}}},
        *(event for events in blocks for event in events),
        {"type": "message_delta", "delta": {"stop_reason": stop, **delta}, "usage": usage or {"output_tokens": 3}},
        {"type": "message_stop"},
    ]


def written(*pieces):
    return [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]


def failed(code):
    return [{"type": "response.failed", "response": {"output": [], "error": {"code": code, "message": "No."}}}]


@pytest.mark.parametrize(("end", "reason"), [(DONE, None), ("data:[DONE]", None), (chunk("stop"), "stop")])
def test_either_end_of_a_chat_stream_is_enough(ask, end, reason):
    (choice,) = ask("openai", [": keep-alive\r\n\r\n", chunk("", content="Hi."), end])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hi.", reason)


@pytest.mark.parametrize(
    ("dialect", "events"),
    [
        ("openai", [chunk(content="Hi"), {"choices": [], "usage": {"prompt_tokens": 1}}]),
        ("openai", [chunk(content="Hi"), 'data: {"choi']),
        ("openai", [DONE]),
        ("openai", [chunk(content="Hi"), chunk("error"), DONE]),
        ("openai", [chunk(content="Hi"), chunk("insufficient_system_resource"), DONE]),
        ("openai", [chunk(content="Hi"), {"error": {"code": 502, "message": "Upstream is down."}}, DONE]),
        ("openai", [{"error": {"code": "tool_use_failed", "type": "invalid_request_error", "status_code": 400}}]),
        ("anthropic", message(block(0, {"type": "text", "text": "Hi"}))[:-2]),
        ("anthropic", [{"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}]),
        ("openai-responses", [{"type": "response.output_text.delta", "delta": "Hi"}, DONE]),
        ("openai-responses", failed("server_error")),
    ],
)
def test_a_stream_that_breaks_or_fails_is_worth_asking_again(ask, dialect, events):
    with pytest.raises(Transient):
        ask(dialect, events)


@pytest.mark.parametrize(
    ("dialect", "events", "kind"),
    [
        ("anthropic", [{"type": "error", "error": {"type": "invalid_request_error", "message": "Odd."}}], "history"),
        ("openai", [{"error": {"code": 400, "message": "Odd."}}], "history"),
        ("openai-responses", [{"type": "error", "code": "context_length_exceeded", "message": "No."}], "too_long"),
        ("openai-responses", failed("context_length_exceeded"), "too_long"),
        ("openai-responses", failed("invalid_base64_image"), "history"),
    ],
)
def test_a_complaint_inside_a_stream_is_heard(ask, dialect, events, kind):
    with pytest.raises(WaypostError) as raised:
        ask(dialect, events)
    assert complaint_of(raised.value) == Complaint(kind)


@pytest.mark.parametrize("code", ["invalid_prompt", "bio_policy", "misalignment_policy_violation"])
def test_a_response_that_failed_under_a_policy_is_an_answer(ask, code):
    response = ask("openai-responses", failed(code))
    assert (response["status"], response["error"]["code"]) == ("failed", code)


def test_an_error_that_only_explains_the_token_limit_loses_no_text(ask):
    events = [chunk("length", content="One, t"), chunk() | {"error": {"code": 400, "message": "Token limit"}}, DONE]
    (choice,) = ask("openai", events)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("One, t", "length")


def test_reasoning_fragments_are_joined_block_by_block(ask):
    def text(**fields):
        return {"type": "reasoning.text", "index": 0, "format": "f"} | fields

    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "AA"}
    pieces = [text(text="", signature=""), text(text="ha"), text(text="ha"), text(signature="S")]
    pieces += [text(text="Next."), text(text="Other.", index=1), sealed, sealed]
    joined = chat_message(ask, *({"reasoning_details": [piece]} for piece in pieces))["reasoning_details"]
    assert joined == [
        text(text="haha", signature="S"),
        text(text="Next."),
        text(text="Other.", index=1),
        sealed,
        sealed,
    ]


def test_labels_that_every_delta_repeats_are_not_joined(ask):
    delta = {"role": "assistant", "channel": "analysis", "novel": "x", "reasoning": "ha"}
    assert chat_message(ask, delta, delta) == delta | {"reasoning": "haha", "content": None}


def test_content_may_be_blocks_and_then_text(ask, heard):
    def thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    pieces = ["", [thinking("Hm")], [thinking("m.")], [{"type": "text", "text": "Y"}], "es", "", "."]
    joined = chat_message(ask, *({"content": piece} for piece in pieces))["content"]
    assert joined == [thinking("Hmm."), {"type": "text", "text": "Yes."}]
    assert "".join(heard) == "Yes."


def test_a_line_separator_in_the_text_does_not_end_its_event(ask):
    event = f"data: {json.dumps(chunk('stop', content='a' + chr(0x2028) + 'b'), ensure_ascii=False)}\n\n"
    assert ask("openai", [event])["choices"][0]["message"]["content"] == "a\u2028b"


@pytest.mark.parametrize(
    "parts",
    [
        [(0, "a", "f", '{"n"'), (1, "b", "f", '{"n"'), (0, None, None, ":1}"), (1, None, None, ":2}")],
        [(0, "a", "f", '{"n":1}'), (0, "b", "f", '{"n":2}')],
        [(None, "", "f", '{"n":1}'), (None, "", "f", '{"n":2}')],
        [(0, "a", "f", '{"n"'), (0, "a", "f", ":1}"), (1, "b", "f", '{"n"'), (1, "c", "", ":2}")],
    ],
    ids=["interleaved", "one index", "no index and no id", "repeated names and changing ids"],
)
def test_two_calls_stay_two(ask, parts):
    deltas = [
        {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}
        for index, id, name, arguments in parts
    ]
    functions = [call["function"] for call in chat_message(ask, *deltas)["tool_calls"]]
    assert functions == [{"name": "f", "arguments": '{"n":1}'}, {"name": "f", "arguments": '{"n":2}'}]


def test_tokens_are_found_where_groq_counts_them(ask):
    usage = {"prompt_tokens": 4, "completion_tokens": 2}
    assert ask("openai", [chunk("stop", content="Hi.") | {"x_groq": {"usage": usage}}])["usage"] == usage


def test_a_server_may_ignore_the_request_to_stream(ask):
    whole = {"object": "chat.completion", "choices": [{"message": {"role": "assistant", "content": "Hi."}}]}
    assert ask("openai", Events([json.dumps(whole)], content_type="application/json")) == whole


def test_anthropics_blocks_and_totals_come_whole(ask):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    cited = {"type": "web_search_result_location", "cited_text": "x"}
    compaction = {"content": "So far.", "encrypted_content": "E"}
    thought = [{"type": "thinking_delta", "thinking": "Hm."}, {"type": "signature_delta", "signature": "S"}]
    said = [{"type": "citations_delta", "citation": cited}, {"type": "text_delta", "text": "Hi."}]
    events = message(
        block(0, {"type": "compaction", "content": None}, {"type": "compaction_delta", **compaction}),
        block(1, {"type": "thinking", "thinking": "", "signature": ""}, *thought),
        block(2, search, *written("", '{"que', 'ry": "q"}')),
        block(3, {"type": "text", "text": ""}, *said),
        usage={"input_tokens": 50, "output_tokens": 9, "cache_read_input_tokens": None},
        stop="refusal",
        stop_details={"type": "refusal", "category": "cyber"},
        container={"id": "c"},
    )
    response = ask("anthropic", events)
    assert response["content"] == [
        {"type": "compaction", **compaction},
        {"type": "thinking", "thinking": "Hm.", "signature": "S"},
        search | {"input": {"query": "q"}},
        {"type": "text", "text": "Hi.", "citations": [cited]},
    ]
    assert response["usage"] == {"input_tokens": 50, "output_tokens": 9, "cache_read_input_tokens": 7}
    assert (response["stop_details"]["category"], response["container"]) == ("cyber", {"id": "c"})


def test_a_block_that_a_fallback_model_cut_short_is_left_out(ask):
    fallback = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "other"}}
    call = {"type": "tool_use", "id": "t", "name": "pay", "input": {}}
    response = ask("anthropic", message(block(0, call, *written("{}"), incomplete=True), block(0, fallback)))
    assert (response["content"], response["model"]) == ([fallback], "other")


def test_items_that_share_an_id_are_all_kept(ask):
    calls = [{"type": "function_call", "id": "x", "call_id": id, "name": "f", "arguments": "{}"} for id in "ab"]
    events = [{"type": "response.output_item.done", "item": call} for call in calls]
    events.append({"type": "response.completed", "response": {"output": calls}})
    assert ask("openai-responses", events)["output"] == calls


@pytest.mark.parametrize("dialect", ["anthropic", "openai"])
def test_a_spending_cap_is_not_worth_asking_again(ask, dialect):
    for failure in [
        Failure(429, "No.", fields={"details": {"error_code": "enforced_spend_limit_reached"}}),
        Failure(429, "No.", fields={"code": "project_spend_limit_exceeded"}),
        Failure(429, "No.", fields={"code": "insufficient_quota"}),
        Failure(400, "Your credit balance is too low."),
        Failure(403, "Your team has used all available credits."),
        Failure(402, "No."),
        [{"type": "error", "error": {"type": "billing_error", "message": "No."}}],
    ]:
        with pytest.raises(WaypostError, match=r"spending cap.*not retried") as raised:
            ask(dialect, failure)
        assert complaint_of(raised.value) is None


def test_a_model_that_takes_no_tools_in_chat_names_the_other_dialect(ask):
    with pytest.raises(WaypostError, match="openai-responses:m"):
        ask("openai", Failure(400, "To use function tools, use /v1/responses.", fields={"param": "reasoning_effort"}))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_options_that_the_sdk_does_not_know_reach_the_server(ask, dialect):
    ask(dialect, "Hi.", temperature=0, min_p=0.1, extra_body={"mine": 1}, stream_options=None)
    (body,) = ask.server.requests
    assert (body["temperature"], body["min_p"], body["mine"]) == (0, 0.1, 1)
    assert "stream_options" not in body


def test_anthropics_betas_and_output_format(ask):
    class Answer(pydantic.BaseModel):
        number: int

    ask("anthropic", "{}", betas=["one", "two"], output_format=Answer, output_config={"effort": "low"})
    (body,) = ask.server.requests
    assert ask.server.headers[0]["anthropic-beta"] == "one,two" and "betas" not in body
    assert body["output_config"]["effort"] == "low"
    assert body["output_config"]["format"]["schema"]["required"] == ["number"]


def test_asking_for_more_in_a_response_keeps_its_reasoning(ask):
    ask("openai-responses", "Hi.", include=["web_search_call.results"])
    assert ask.server.requests[0]["include"] == ["web_search_call.results", "reasoning.encrypted_content"]


@pytest.fixture
def silent(serve):
    released = threading.Event()
    serve(lambda _: Events([": hello\n\n"], then=released.wait))
    yield
    released.set()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_silent_stream_is_given_up(silent, monkeypatch, dialect):
    monkeypatch.setenv("WAYPOST_SILENCE_SECONDS", "0.2")
    with pytest.raises(Transient, match=r"sent nothing for 0\.2 s") as raised:
        Provider(f"{dialect}:m").reply(request_in(dialect), print)
    assert raised.value.timed_out


def test_a_clients_own_timeout_wins(silent):
    with pytest.raises(Transient, match=r"sent nothing for 0\.1 s"):
        Provider("anthropic:m", anthropic.Anthropic(), silence_seconds=0.1).reply(request_in("anthropic"), print)
    with pytest.raises(Transient, match="Timeout"):
        Provider("openai:m", openai.OpenAI(timeout=0.2), silence_seconds=9999).reply(request_in("openai"), print)


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_limit_on_silence_is_refused(monkeypatch, value):
    monkeypatch.setenv("WAYPOST_SILENCE_SECONDS", value)
    with pytest.raises(UsageError, match="WAYPOST_SILENCE_SECONDS"):
        Provider("openai:m")


def test_the_address_is_known_without_connecting(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    client = openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:2/v1/")
    assert Provider("openai-responses:m").base_url == "http://127.0.0.1:1/v1"
    assert Provider("openai:m", client).base_url == "http://127.0.0.1:2/v1/"
    assert Provider("anthropic:m").base_url is None


def test_the_agent_asks_again_after_silence_and_says_so(serve, store):
    released = threading.Event()
    answers = [Events([chunk(content="Ha")], then=released.wait)]
    serve(lambda _: answers.pop() if answers else "Whole.")
    events = list(Agent("openai:m", store=store, silence_seconds=0.5).stream("r", goal="Go."))
    released.set()
    assert any(event.kind == "notice" and "sent nothing for 0.5 s" in event.text for event in events)
    assert store.read("r").answer == "Whole."


@pytest.mark.parametrize("stop", ["max_tokens", "tool_use"])
def test_half_written_input_never_runs_and_is_sent_back_as_an_object(serve, store, stop):
    paid = []
    pay = tool(name="pay")(lambda cents=0: paid.append(cents))
    call = block(0, {"type": "tool_use", "id": "t", "name": "pay", "input": {}}, *written('{"cents": 10'))
    server = serve(lambda prompt: "Sorry." if prompt.results else Events(message(call, stop=stop)))
    assert Agent("anthropic:m", tools=[pay], store=store).run("r", goal="Pay.").answer == "Sorry."
    assert paid == []
    assert server.requests[1]["messages"][1]["content"][0]["input"] == {}
