"""Valid replies in shapes that only some providers use, in a loop of your own."""

import pytest

from waypost import tool

OPUS = "claude-opus-4-8"
SONNET = "claude-sonnet-4-6"
look = tool(effect="read", name="look")(lambda at="": f"seen {at}")


def completion(usage=None, model="m", **message):
    choice = {"finish_reason": "", "message": {"role": "assistant", **message}}
    return {"model": model, "choices": [choice], "usage": usage}


def call(id, at):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": f'{{"at": "{at}"}}'}}


def claude(usage, *blocks, model=SONNET):
    content = [*blocks, {"type": "text", "text": "Done."}]
    reply = {"type": "message", "role": "assistant", "model": model, "stop_reason": "end_turn"}
    return reply | {"content": content, "usage": usage}


@pytest.fixture
def spend(store):
    """The view of a run that has had one reply."""

    def spend(response):
        with store.run(f"r{len(store.runs())}", goal="Go.") as run:
            run.append(response)
        return store.read(run.id)

    return spend


def test_fields_that_a_server_leaves_blank_mean_nothing(store):
    blank = {"audio": {"id": "", "data": ""}, "function_call": {"name": "", "arguments": ""}, "refusal": ""}
    with store.run("r", goal="Look.") as run:
        run.append(completion(tool_calls=[call("a", "x") | {"custom": {"name": "", "input": ""}}], **blank))
        assert run.advance([look])
        assert run.request([look])["messages"][1:] == [
            {"role": "assistant", "content": None, "tool_calls": [call("a", "x")]},
            {"role": "tool", "tool_call_id": "a", "content": "seen x"},
        ]
        run.append(completion(content="Done.", **blank))
        assert not run.advance([look])
    assert store.read("r").answer == "Done."


@pytest.mark.parametrize("id", ["", None, "same"])
def test_calls_without_ids_of_their_own_are_sent_with_some(store, id):
    with store.run("r", goal="Look.") as run:
        run.append(completion(tool_calls=[call(id, "x"), call(id, "y")]))
        run.advance([look])
        sent = run.request([look])["messages"]
    ids = [made["id"] for made in sent[1]["tool_calls"]]
    assert all(ids) and len(set(ids)) == 2
    assert {result["tool_call_id"]: result["content"] for result in sent[2:]} == {ids[0]: "seen x", ids[1]: "seen y"}
    with store.run("r") as run:
        assert run.request([look])["messages"] == sent
        assert [made["id"] for made in run.messages[1]["tool_calls"]] == [id, id]


def test_a_response_may_call_itself_complete(spend):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    assert spend({"object": "response", "status": "complete", "output": [said]}).answer == "Done."


def test_reasoning_that_only_the_total_counts_is_output(spend):
    usage = {"prompt_tokens": 30, "completion_tokens": 10, "total_tokens": 100}
    assert spend(completion(usage, content="Done.")).checkpoint.output_tokens == 70


def test_tokens_counted_as_both_read_and_written_are_priced_once(spend):
    def cost(**details):
        usage = {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": details}
        return spend(completion(usage, "gemini-2.5-flash", content="Done.")).cost

    assert cost(cached_tokens=1000, cache_write_tokens=1000) == cost(cached_tokens=1000) > 0


def test_a_compaction_and_an_advisor_are_paid_for_at_their_own_prices(spend):
    own = {"input_tokens": 200, "output_tokens": 10}
    compaction = {"input_tokens": 50_000, "output_tokens": 100}
    advice = {"input_tokens": 3000, "output_tokens": 50}
    iterations = [compaction | {"type": "compaction"}, advice | {"type": "advisor_message", "model": OPUS}]
    view = spend(claude(own | {"iterations": [*iterations, own | {"type": "message"}]}))
    apart = spend(claude(own)).cost + spend(claude(compaction)).cost + spend(claude(advice, model=OPUS)).cost
    assert view.cost == pytest.approx(apart)
    assert view.checkpoint.input_tokens == 53_200


SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
]
SUMMED = {"input_tokens": 400_000, "output_tokens": 10}
SEARCHED = [{"type": "web_search_call", "id": "s"}, {"type": "message", "role": "assistant", "content": "Done."}]


@pytest.mark.parametrize(
    "response",
    [
        claude(SUMMED, *SEARCH),
        claude(SUMMED | {"iterations": [{"type": "message", "input_tokens": 40_000}] * 10}, *SEARCH),
        {"object": "response", "status": "completed", "output": SEARCHED, "usage": SUMMED},
    ],
    ids=["anthropic", "anthropic with iterations", "responses"],
)
def test_tokens_summed_over_the_providers_searches_are_not_the_size_of_the_context(store, response):
    with store.run("r", goal="Search.", context_window=200_000) as run:
        run.append(response)
        run.send("More.")
        assert run.advance() and "model" in run.origins and run.messages[-1]["content"] == "More."
    assert store.read("r").checkpoint.input_tokens == 400_000
