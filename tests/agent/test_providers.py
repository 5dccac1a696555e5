"""The agent in all three dialects, through the official SDKs."""

import asyncio
import contextlib
import re
import threading

import anthropic
import openai
import pytest

import waypost
from support.core import kinds, results
from support.replies import DIALECTS
from support.server import Failure, Unfinished
from waypost import Agent, RunWaiting, UsageError, WaypostError, tool
from waypost._agent import model_request
from waypost.testing import Reply


@pytest.fixture(params=DIALECTS)
def dialect(request, monkeypatch):
    monkeypatch.setattr(model_request, "_FIRST_BACKOFF_SECONDS", 0.001)
    return request.param


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(dialect, store, paid):
    @tool
    def pay(cents: int):
        """Pay someone."""
        paid.append(cents)
        return f"paid {cents}"

    return lambda **options: Agent(f"{dialect}:scripted", **{"tools": [pay], "store": store} | options)


def in_turn(*replies):
    remaining = list(replies)
    return lambda _: remaining.pop(0)


def paying(*amounts, text=""):
    return Reply(text, [("pay", {"cents": cents}) for cents in amounts])


def test_a_tool_loop_and_a_follow_up(serve, agent, paid, dialect):
    model = serve(in_turn(paying(1, 2, text="Both."), "Paid ✓", "Welcome."))
    events = list(agent(system="Be brief.").stream("r", goal="Pay."))
    assert [(event.kind, event.text) for event in events if event.kind != "call"] == [
        *[("start", "r"), ("text", "Both."), ("reply", "Both."), ("result", "paid 1"), ("result", "paid 2")],
        *[("text", "Paid ✓"), ("reply", "Paid ✓"), ("done", "Paid ✓")],
    ]
    assert [event.call.args for event in events if event.kind == "call"] == [{"cents": 1}, {"cents": 2}]
    assert agent().run("r", goal="Pay.").answer == "Paid ✓" and len(model.requests) == 2
    view = agent().run("r", message="Thanks.")
    assert (view.answer, view.turn, view.checkpoint.output_tokens, paid) == ("Welcome.", 3, 30, [1, 2])
    assert view.checkpoint.versions["model"] == f"{dialect}:scripted"
    # A prompt cache needs each request to start with the one before it, across owners too.
    second, third = (prompt.messages for prompt in model.prompts[1:])
    assert third[: len(second)] == second and model.requests[1]["tools"] == model.requests[2]["tools"]
    assert "Be brief." in str(model.requests[2])
    assert dialect != "anthropic" or model.requests[0]["cache_control"] == {"type": "ephemeral"}


def test_your_own_loop_appends_the_sdks_responses(serve, store, dialect):
    serve(in_turn(Reply(calls=[("look", {})]), "Seen."))
    create = {
        "anthropic": lambda **request: anthropic.Anthropic().messages.create(max_tokens=99, **request),
        "openai": lambda **request: openai.OpenAI().chat.completions.create(**request),
        "openai-responses": lambda **request: openai.OpenAI().responses.create(**request),
    }[dialect]
    tools = [tool(effect="read", name="look")(lambda: "a bird")]
    for _ in range(3):
        with store.run("r", goal="Look.", dialect=dialect) as run:
            if run.advance(tools):
                run.append(create(model="scripted", **run.request(tools)))
    assert (run.answer, results(run), store.read("r").status) == ("Seen.", ["a bird"], "done")


def test_a_busy_provider_is_asked_again(serve, agent):
    serve(in_turn(Failure(429, headers={"retry-after": "0.2"}), Failure(500), Failure(529), "At last."))
    events = list(agent().stream("r", goal="Go."))
    notices = [event.text for event in events if event.kind == "notice"]
    assert len(notices) == 3 and "again in 0.2 s" in notices[0] and events[-1].text == "At last."


@pytest.mark.parametrize(
    ("failure", "words", "requests"),
    [
        (Failure(500, "down"), "failed 3 times.*down", 3),
        (Failure(401, "who?"), "refused the key.*_API_KEY", 1),
        (Failure(404, "no such model"), "refused the request.*no such model", 1),
        (Failure(429, "insufficient_quota"), "refused the request", 1),
    ],
    ids=lambda value: getattr(value, "status", ""),
)
def test_a_failure_is_recorded_and_the_run_resumes(serve, agent, store, paid, failure, words, requests):
    serve(in_turn(paying(1), *[failure] * requests, "Back."))
    with pytest.raises(WaypostError, match=words) as raised:
        agent(retries=2).run("r", goal="Go.", policy=waypost.Policy())
    assert (store.read("r").status, store.read("r").checkpoint.reason) == ("failed", str(raised.value))
    assert agent().run("r").answer == "Back." and paid == [1]


def test_a_missing_key_is_named(agent):
    with pytest.raises(WaypostError, match="_API_KEY is not set"):
        agent().run("r", goal="Go.")


def test_a_broken_stream_is_discarded_whole(serve, agent, store, paid):
    serve(in_turn(Unfinished(paying(666, text="Half"), "broken"), "Whole."))
    heard = [event.kind for event in agent().stream("r", goal="Go.")]
    assert heard == ["start", "text", "discard", "notice", "text", "reply", "done"]
    assert paid == [] and "Half" not in str(store.read("r").messages) and store.read("r").turn == 1


def test_a_call_cut_off_at_the_token_limit_is_not_run(serve, agent, paid):
    serve(in_turn(Unfinished(paying(1, 2), "limit"), "Fine."))
    first, second = results(agent().run("r", goal="Go."))
    assert paid == [1] and first == "paid 1" and "cut off" in second


def test_text_cut_off_at_the_token_limit_is_continued(serve, agent):
    serve(in_turn(Unfinished(Reply("One, t"), "limit"), Unfinished(Reply("wo, th"), "limit"), "ree."))
    assert agent().run("r", goal="Count.").answer == "One, two, three."


def test_a_reply_cut_off_before_it_spoke_gets_more_room(serve, agent):
    model = serve(in_turn(Unfinished(Reply(), "limit"), "Now."))
    assert agent(reply_tokens=100).run("r", goal="Think.").turn == 1
    assert [value for body in model.requests for name, value in body.items() if name.startswith("max_")] == [100, 200]


def test_replies_that_never_end_stop_the_run_and_lose_nothing(serve, agent):
    serve(in_turn(*[Unfinished(Reply("a"), "limit")] * 6, "z"))
    with pytest.raises(WaypostError, match="keep reaching the token limit"):
        agent().run("r", goal="Go.")
    assert agent().run("r").answer == "aaaaaaz"


def test_an_empty_reply_is_not_sent_back(serve, agent):
    model = serve(in_turn("", "Sorry."))
    assert agent().run("r", goal="Go.").answer == "Sorry."
    assert [message for message in model.prompts[1].messages if message.get("role") == "assistant"] == []


def test_async_with_an_async_tool_and_an_approval(serve, agent, store):
    serve(in_turn(paying(5), "Done."))

    async def main():
        @tool(approve=True)
        async def pay(cents: int):
            return asyncio.get_running_loop() is loop

        loop, mine = asyncio.get_running_loop(), agent(tools=[pay])
        with pytest.raises(RunWaiting):
            await mine.arun("r", goal="Pay.")
        last = [event async for event in mine.astream("r")][-1]
        assert (last.kind, last.call.status) == ("waiting", "needs_approval")
        store.approve("r", last.call.id)
        return await mine.arun("r")

    view = asyncio.run(main())
    assert (view.answer, results(view)) == ("Done.", ["true"])


def test_cancellation_does_not_wait_for_a_silent_model(serve, agent, store):
    asked, released = threading.Event(), threading.Event()
    serve(lambda prompt: paying(1) if prompt.turn == 0 else asked.set() or (released.wait() and "Late."))

    async def main():
        task = asyncio.create_task(agent().arun("r", goal="Go."))
        await asyncio.to_thread(asked.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    released.set()
    assert (store.read("r").status, store.read("r").turn) == ("paused", 1)
    assert agent().run("r").answer == "Late."


@pytest.mark.parametrize(("stop_at", "turn"), [("text", 0), ("reply", 1), ("call", 1), ("result", 1)])
def test_a_stream_left_early_keeps_whole_replies_only(serve, agent, store, paid, stop_at, turn):
    serve(lambda prompt: "Done." if prompt.results else paying(1, text="Paying."))
    events = agent().stream("r", goal="Go.")
    next(event for event in events if event.kind == stop_at)
    events.close()
    assert (store.read("r").status, store.read("r").turn) == ("paused", turn)
    assert agent().run("r").answer == "Done." and paid == [1]


def test_a_run_stopped_at_its_last_reply_ends_as_done(serve, agent, store):
    serve(in_turn("Done."))
    events = agent().stream("r", goal="Go.")
    next(event for event in events if event.kind == "reply")
    events.close()
    assert (agent().run("r").status, store.read("r").answer) == ("done", "Done.")


@pytest.mark.parametrize("name", ["openai", "openai-responses"])
def test_half_written_arguments_are_stored_as_they_came_but_not_sent_back(store, name):
    """llama.cpp's server answers 500 to any request that holds them."""
    functions = [{"name": "look", "arguments": text} for text in ('{"a":  1}', '{"a": "b', '{"a":  2}')]
    calls = [{"type": "function_call", "call_id": f"c{n}", **function} for n, function in enumerate(functions)]
    if name == "openai":
        calls = [{"role": "assistant", "tool_calls": [{"id": f"c{n}", "function": f} for n, f in enumerate(functions)]}]
    with store.run("r", goal="Go.") as run:
        run.append(*calls)
        run.advance([tool(effect="read", name="look")(lambda a: a)])
        sent = re.findall("'arguments': '(.*?)'", str(run.request()))
    assert sent == ['{"a":  1}', "{}", '{"a":  2}'] and store.read("r").messages[1:-3] == calls


def test_a_model_that_times_out_is_a_moment_to_checkpoint(serve, store, monkeypatch):
    monkeypatch.setattr(model_request, "_FIRST_BACKOFF_SECONDS", 0.001)
    released = threading.Event()
    serve(lambda prompt: Reply(calls=[("look", {})]) if prompt.turn == 0 else released.wait() and "Done.")
    look = tool(effect="read", name="look")(lambda: "seen")
    agent = Agent("openai:scripted", tools=[look], store=store, client=openai.OpenAI(timeout=1))
    for event in agent.stream("r", goal="Go.", policy=waypost.Policy(on_timeout=True)):
        if event.kind == "result":
            assert kinds(store) == ["create"]
        elif event.kind == "notice" and event.turn:
            assert "Timeout" in event.text and results(store.read("r")) == ["seen"]
            released.set()
    assert event.text == "Done."


def test_bad_settings_are_refused(store):
    for model, options in [("gpt", {}), ("other:x", {}), ("openai:", {}), ("openai:x", {"shell": True})]:
        with pytest.raises(UsageError):
            Agent(model, **options)
    with pytest.raises(UsageError, match="sync client"):
        Agent("openai:x", client=openai.AsyncOpenAI(api_key="dummy"))
    with pytest.raises(UsageError, match="nothing to do"):
        Agent("openai:x", store=store).run("r")


def test_an_async_stream_that_is_left_runs_no_further_call(serve, agent, store, paid):
    serve(lambda prompt: paying(1))

    async def main():
        async with contextlib.aclosing(agent().astream("r", goal="Pay.")) as events:
            async for event in events:
                if event.kind == "call":
                    await asyncio.sleep(0.2)
                    break

    asyncio.run(main())
    assert paid == [] and store.read("r").status == "paused"


def test_a_reply_with_a_lone_surrogate_can_be_sent_back(serve, agent, store):
    serve(lambda prompt: "Done." if prompt.turn else Reply("half \ud83d", calls=[("pay", {"cents": 1})]))
    assert agent(retries=0).run("r", goal="Pay.").answer == "Done."
    assert "half \\ud83d" in ascii(store.read("r").messages)
