"""What waypost does not recognise as a finished reply never ends a run, and its calls never run."""

import typing

import pytest
from anthropic.types.beta import BetaStopReason

import waypost
from support.replies import DIALECTS, Canned, history, response
from waypost import ModelRefused, UsageError, WaypostError
from waypost._dialects import anthropic

REFUSALS = [
    ("anthropic", "refusal"),
    ("openai", "content_filter"),
    ("openai", "sensitive"),
    ("openai-responses", "content_filter"),
]
BREAKS = [
    ("anthropic", "schema_enforcement_failed"),
    ("anthropic", "server_timeout"),
    ("openai", "network_error"),
    ("openai", "error"),
    *[(dialect, "a_reason_of_tomorrow") for dialect in DIALECTS],
]
CUTS = [("anthropic", "max_tokens"), ("openai", "length"), ("openai-responses", "max_output_tokens")]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    return waypost.tool(name="pay")(lambda: paid.append(1))


def loop(store, dialect, tools, *responses):
    """A user's own loop. The last response repeats."""
    model = Canned(dialect, *responses)
    with store.run("r", goal="Pay.", dialect=dialect) as run:
        while run.advance(tools):
            run.append(model.reply(run.request(tools), None))
    return model.requests


def test_every_stop_reason_that_the_sdk_documents_has_a_meaning():
    assert set(typing.get_args(BetaStopReason)) <= anthropic._STOPS.keys()


@pytest.mark.parametrize(("dialect", "stop"), REFUSALS)
def test_a_refusal_fails_the_run_and_a_resume_asks_again(store, pay, paid, dialect, stop):
    with pytest.raises(ModelRefused, match=stop):
        loop(store, dialect, [pay], response(dialect, "Half", [("pay", {}), ("pay", {})], stop=stop))
    view = store.read("r")
    assert (view.status, view.answer, view.checkpoint.input_tokens, paid) == ("failed", None, 100, [])
    (request,) = loop(store, dialect, [pay], response(dialect, "Done."))
    assert history(request) == [{"role": "user", "content": "Pay."}] and store.read("r").answer == "Done."


def test_a_handover_after_a_refusal_leaves_the_last_reply_and_calls_behind(store):
    look = waypost.tool(name="look", effect="read")(lambda path: "contents")
    looking = response("anthropic", "I will read the manual.", [("look", {"path": "toxins.txt"})])
    with pytest.raises(ModelRefused, match="waypost handover r"):
        loop(store, "anthropic", [look], looking, response("anthropic", "", stop="refusal"))
    with store.run("r") as run:
        run.handover()
        sent = str(run.request([look]))
    assert "Pay." in sent
    assert "toxins" not in sent and "the manual" not in sent


@pytest.mark.parametrize(("dialect", "stop"), REFUSALS + BREAKS + CUTS)
def test_leaving_the_block_after_such_a_reply_is_not_done(store, dialect, stop):
    with store.run("r", goal="Pay.") as run:
        run.append(response(dialect, "Half", stop=stop))
    assert (store.read("r").status, store.read("r").answer) == ("paused", None)


@pytest.mark.parametrize(("dialect", "stop"), BREAKS)
def test_a_broken_reply_is_asked_for_again_but_not_for_ever(store, pay, paid, dialect, stop):
    with pytest.raises(WaypostError, match=f"3 unusable replies.*{stop}"):
        loop(store, dialect, [pay], response(dialect, "Half", [("pay", {})], stop=stop))
    assert store.read("r").checkpoint.input_tokens == 300
    loop(store, dialect, [pay], response(dialect, "Half", stop=stop), response(dialect, "Whole."))
    assert (store.read("r").answer, store.read("r").turn, paid) == ("Whole.", 1, [])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_reply_is_met_with_one_notice(store, dialect, text):
    requests = loop(store, dialect, [], *[response(dialect, text)] * 2, response(dialect, "Here."))
    assert [len(history(request)) for request in requests] == [1, 2, 2]
    assert "was empty" in history(requests[1])[1]["content"] and store.read("r").answer == "Here."


@pytest.mark.parametrize(("dialect", "stop"), CUTS)
def test_a_cut_reply_is_continued_in_your_own_loop(store, dialect, stop):
    loop(store, dialect, [], response(dialect, "One, t", stop=stop), response(dialect, "wo."))
    assert store.read("r").answer == "One, two."
    with pytest.raises(WaypostError, match="keep reaching the token limit"), store.run("s", goal="Go.") as run:
        while run.advance():
            run.append(response(dialect, stop=stop))


def test_a_call_that_is_announced_and_missing_is_no_answer(store):
    loop(store, "openai", [], response("openai", "I will pay.", stop="tool_calls"), response("openai", "Paid."))
    assert store.read("r").answer == "Paid."


def test_a_bare_message_is_judged_too(store):
    with store.run("r", goal="Go.") as run:
        run.append({"role": "assistant", "content": ""})
        assert run.advance() and run.answer is None
        run.append({"role": "assistant", "content": None, "refusal": "I will not."})
        with pytest.raises(ModelRefused, match="I will not"):
            run.advance()


def test_a_call_that_waypost_cannot_run_is_no_answer_but_the_program_may_answer_it(store):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"}
    with store.run("r", goal="Go.") as run:
        run.append(response("openai-responses", "Asking.") | {"output": [call]})
        assert run.advance() and call not in run.request()["input"]
        run.append({"type": "custom_tool_call_output", "call_id": "c", "output": "1"})
        assert run.advance() and call in run.request()["input"]


@pytest.mark.parametrize(
    ("foreign", "words"),
    [
        ({"role": "assistant", "content": [{"toolUse": {"name": "pay"}}]}, "has no type"),
        ({"candidates": [{"content": {"role": "model"}}]}, "candidates"),
        ({"role": "model", "parts": [{"text": "Hi"}]}, "'model'"),
        ({"role": "user", "parts": [{"text": "Hi"}]}, "parts"),
        ({"type": "ai", "content": "Hi"}, "'ai'"),
        ({"type": "error", "error": {"message": "Overloaded"}}, "'error'"),
        ({"type": "content_block_delta", "index": 0}, "content_block_delta"),
        ({"role": "assistant", "content": [{"type": "tool-call", "toolName": "pay"}]}, "tool-call"),
        ({"model": "qwen", "message": {"role": "assistant", "content": "Hi"}, "done": True}, "no role"),
        ({}, "no role"),
        (response("openai", "Hi"), "dialect openai,"),
        ({"role": "tool", "tool_call_id": "c", "content": "Hi"}, "dialect openai,"),
        ({"type": "function_call", "call_id": "c", "name": "pay"}, "dialect openai-responses"),
    ],
)
def test_a_foreign_object_is_refused_by_name(store, foreign, words):
    with store.run("r", goal="Go.", dialect="anthropic") as run:
        with pytest.raises(UsageError, match=words):
            run.append(foreign)
        assert len(run.messages) == 1
