"""Replies are stored as they came, and sent as the provider takes them."""

import json

import pytest

import waypost
from support.core import kinds
from support.replies import Canned, history, response
from waypost import Agent, WaypostError
from waypost._dialects import join_results
from waypost._dialects.complaints import Complaint, RequestRefused

look = waypost.tool(effect="read", name="look")(lambda: "")
USER = {"role": "user", "content": "Go on."}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
TEXT = {"type": "text", "text": "Hello."}


def sent_after(store, dialect, *messages):
    with store.run("r", goal="Go.", dialect=dialect) as run:
        run.append(*messages)
        run.advance([look])
        assert run.messages[1 : 1 + len(messages)] == list(messages)
        return history(run.request([look]))[1:]


def test_anthropic_gets_no_blank_blocks_and_no_trailing_thinking(store):
    call = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    sent = sent_after(
        store,
        "anthropic",
        {"role": "assistant", "content": [THINKING]},
        USER,
        {"role": "assistant", "content": [THINKING, {"type": "text", "text": "\n"}, call, THINKING], "id": "m"},
    )
    assert sent[:2] == [USER, {"role": "assistant", "content": [THINKING, call]}]
    assert sent[2]["content"][0]["content"] == "(no output)"


def test_a_provider_call_stays_while_paused_and_goes_once_abandoned(store):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    paused = response("anthropic", stop="pause_turn") | {"content": [TEXT, search], "container": {"id": "box"}}
    with store.run("r", goal="Go.") as run:
        run.append(paused)
        assert run.advance()
        request = run.request()
        assert (request["messages"][-1]["content"], request["container"]) == ([TEXT, search], "box")
        run.append(USER)
        assert run.request()["messages"][1]["content"] == [TEXT]


def test_chat_gets_no_one_way_fields_and_no_empty_arguments(store):
    call = {"index": 0, "id": "c", "function": {"name": "look", "arguments": ""}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Hm."}
    said = {"role": "assistant", "content": "Hi.", "tool_calls": [], "annotations": [], "audio": None, "channel": "x"}
    first, _, second, _ = sent_after(store, "openai", said, USER, reply)
    assert first == {"role": "assistant", "content": "Hi."}
    mended = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    assert second == reply | {"tool_calls": [mended]}


def test_responses_gets_no_reasoning_that_led_to_nothing(store):
    first, second = ({"type": "reasoning", "id": id, "summary": []} for id in "ab")
    blank = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ""}]}
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    sent = sent_after(store, "openai-responses", first, blank, USER, second, call | {"status": None})
    assert sent[:3] == [USER, second, call]


@pytest.mark.parametrize(("model", "kept"), [("claude-sonnet-5-5", [False, True]), ("claude-opus-4-8", [True, True])])
def test_thinking_that_is_bound_to_other_tools_is_left_out_for_good(store, model, kept):
    thought = response("anthropic", model=model) | {"content": [THINKING, TEXT]}
    for tools in ([], [look]):
        with store.run("r", dialect="anthropic") as run:
            run.send("Again.")
            run.request(tools)
            run.append(thought)
    with store.run("r") as run:
        run.request()  # looking at a request changes nothing
        replies = run.request([look])["messages"][1::2]
    assert [THINKING in reply["content"] for reply in replies] == kept


def test_bound_thinking_that_the_provider_refuses_is_left_out_with_no_handover(store):
    thought = response("anthropic") | {"content": [THINKING, TEXT]}
    model = Canned("anthropic", thought, RequestRefused("bound", Complaint("bound_thinking")), thought)
    Agent(model, store=store).run("r", goal="Go.")
    assert Agent(model, store=store).run("r", message="Again.").answer == "Hello."
    assert model.requests[-1]["messages"][1]["content"] == [TEXT] and "handover" not in kinds(store)


def test_a_refused_history_is_handed_over_once(store):
    refusal = RequestRefused("No.", Complaint("history"))
    calling = response("openai", calls=[("look", {})])
    cured = Canned("openai", calling, refusal, response("openai", "Done."))
    assert Agent(cured, tools=[look], store=store).run("r", goal="Go.").answer == "Done."
    for id, replies in {"always": [refusal], "each-history": [refusal, calling, refusal]}.items():
        with pytest.raises(WaypostError, match="A handover has not cured this"):
            Agent(Canned("openai", calling, *replies), tools=[look], store=store).run(id, goal="Go.")
        assert kinds(store, id).count("handover") == 1
    with pytest.raises(WaypostError, match=r"^No\.$"):
        Agent(Canned("openai", refusal), store=store).run("first", goal="Go.")
    assert "handover" not in kinds(store, "first")


@pytest.mark.parametrize(("window", "handovers"), [(4000, True), (10**6, False)])
def test_a_server_that_truncates_in_silence_is_noticed(store, caplog, window, handovers):
    page = waypost.tool(effect="read", name="page")(lambda n: f"page {n} " * 400)

    def answer(request):
        tokens = (min(len(json.dumps(request["messages"])) // 4, window), 5)
        if len(model.requests) > 14:
            return response("openai", "Done.", tokens=tokens)
        return response("openai", calls=[("page", {"n": len(model.requests)})], tokens=tokens)

    model = Canned("openai", answer)
    assert Agent(model, tools=[page], store=store).run("r", goal="Read.").answer == "Done."
    assert ("handover" in kinds(store), "read only 4000 tokens" in caplog.text) == (handovers, handovers)


def test_a_count_that_falls_because_reasoning_is_dropped_is_no_truncation(store):
    with store.run("r", goal="Think. " * 900, dialect="anthropic") as run:
        for tokens in (30_000, 1900):
            run.request()
            run.append(response("anthropic", "Thought.", tokens=(tokens, 5)))
            assert not run.advance()
            run.send("More.")


@pytest.mark.parametrize("other", [{"role": "user", "parts": [{"text": "Hi."}]}, {"role": "user", "content": "Hi."}])
def test_no_dialect_joins_a_message_that_has_no_blocks(other):
    results = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "1"}]}
    assert join_results(other, results) is None
    assert join_results(results, other) is None
    assert join_results(results, results) == {"role": "user", "content": results["content"] * 2}
