import asyncio

import pytest
from agents import (
    Agent,
    LocalShellTool,
    ModelBehaviorError,
    RunHooks,
    Runner,
    ToolOutputImage,
    ToolOutputText,
    function_tool,
    handoff,
)
from agents.memory import SessionSettings
from pydantic import BaseModel

import waypost
from support.server import unpaired
from waypost.integrations.openai_agents import WaypostSession, run, run_streamed
from waypost.testing import Reply


@pytest.fixture
def session(store):
    return WaypostSession(store, "s")


def payer(paid, error=None, **options):
    @function_tool(**options)
    async def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        await asyncio.sleep(0.01)
        paid.append("end")
        if error:
            raise error
        return f"paid {amount}"

    return pay


def calling(*calls):
    return lambda prompt: " | ".join(prompt.results) if prompt.results else Reply("", calls)


def test_the_session_works_with_the_plain_runner(serve, session):
    serve(lambda prompt: f"{prompt.text.count('hi')} times")

    async def chat():
        agent = Agent(name="a", model="m")
        assert [(await Runner.run(agent, "hi", session=session)).final_output for _ in "12"] == ["1 times", "2 times"]
        items = await session.get_items()
        assert await session.get_items(2) == items[-2:]
        assert await session.pop_item() == items[-1]
        assert await session.get_items() == items[:-1]
        await session.clear_session()
        assert await session.pop_item() is None
        assert (await Runner.run(agent, "hi", session=session)).final_output == "1 times"

    asyncio.run(chat())


def test_calls_run_in_turn_and_a_finished_input_is_answered_from_the_journal(serve, store, session):
    class Receipt(BaseModel):
        total: int

    class Hooks(RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            heard.append(result)

    calls = [("pay", {"amount": 1}), ("pay", {"amount": "many"}), ("pay", {"amount": 2})]
    server, paid, heard = serve(lambda prompt: '{"total": 3}' if prompt.results else Reply("", calls)), [], []
    agent = Agent(name="a", model="m", tools=[payer(paid)], output_type=Receipt)
    for _ in range(2):
        result = asyncio.run(run(agent, "Pay.", session=session, hooks=Hooks()))
        assert result.final_output == Receipt(total=3) and result.last_agent is agent
    assert (paid, len(server.requests), len(heard)) == ([1, "end", 2, "end"], 2, 3)
    assert server.prompts[-1].results[1].startswith("Error: Invalid JSON input")
    asyncio.run(run(agent, "Pay.", session=session, key="again"))
    assert server.prompts[-1].text.count("Pay.") == 2
    assert store.read("s").status == "done"


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff])
def test_an_exception_after_a_handoff_is_a_doubt_and_the_second_agent_resumes(wrap, serve, store, session):
    def script(prompt):
        if "pay" not in prompt.tools:
            return Reply("", [("transfer_to_teller", {})])
        return prompt.results[-1] if len(prompt.results) > 1 else Reply("", [("pay", {"amount": 5})])

    server, paid = serve(script), []
    teller = Agent(name="teller", model="m", tools=[payer(paid, ConnectionResetError())])
    front = Agent(name="front", model="m", handoffs=[wrap(teller)])
    with pytest.raises(waypost.RunWaiting) as waiting:
        asyncio.run(run(front, "Pay.", session=session))
    with pytest.raises(waypost.RunWaiting):
        asyncio.run(run(front, "Something else.", session=session))
    store.resolve("s", waiting.value.holds[0].id, done="it landed")
    result = asyncio.run(run(front, "Pay.", session=session))
    assert (result.final_output, result.last_agent, paid, len(server.requests)) == ("it landed", teller, [5, "end"], 3)
    assert unpaired(store.read("s").messages) is None


def test_needs_approval_is_a_hold(serve, store, session):
    async def large(context, arguments, call_id):
        return arguments["amount"] > 10

    serve(calling(("pay", {"amount": 1}), ("pay", {"amount": 50}), ("pay", {"amount": 2})))
    agent = Agent(name="a", model="m", tools=[payer(paid := [], needs_approval=large)])
    with pytest.raises(waypost.RunWaiting) as waiting:
        asyncio.run(run(agent, "Pay.", session=session))
    assert paid == [1, "end"]
    store.approve("s", waiting.value.holds[0].id)
    assert asyncio.run(run(agent, "Pay.", session=session)).final_output == "paid 1 | paid 50 | paid 2"
    assert paid[::2] == [1, 50, 2]


def test_an_image_stays_in_the_history(serve, session):
    @function_tool
    def draw():
        """Draw."""
        return [ToolOutputText(text="a cat"), ToolOutputImage(image_url="data:image/png;base64,AAAA")]

    server, agent = serve(calling(("draw", {}))), Agent(name="a", model="m", tools=[draw])
    for text in ("Draw.", "Look again."):
        asyncio.run(run(agent, text, session=session))
        (output,) = (item["output"] for item in server.requests[-1]["input"] if "output" in item)
        assert [part["type"] for part in output] == ["input_text", "input_image"]


def test_after_a_rewind_the_model_is_told_and_a_repeat_is_held(serve, store, session):
    server = serve(calling(("pay", {"amount": 5})))
    agent = Agent(name="a", model="m", tools=[payer(paid := [])])
    asyncio.run(run(agent, "Pay.", session=session))
    store.rewind("s", "turn:0")
    with pytest.raises(waypost.RunWaiting) as waiting:
        asyncio.run(run(agent, "Pay.", session=session))
    assert (waiting.value.holds[0].status, paid) == ("repeat", [5, "end"])
    assert "another branch" in server.prompts[-1].text


def test_set_ups_that_cannot_keep_the_promise_are_refused(serve, store, session):
    serve(lambda _: "hi")
    agent, trimmed = Agent(name="a", model="m"), {"session_settings": SessionSettings(limit=2)}
    with pytest.raises(waypost.UsageError, match="call_model_input_filter"):
        asyncio.run(run(agent, "Go.", session=session, run_config=trimmed))
    waypost.Agent("openai:m", store=store).run("own", goal="Go.")
    with pytest.raises(waypost.UsageError, match="belongs to another loop"):
        asyncio.run(run(agent, "Go.", session=WaypostSession(store, "own")))
    assert "framework" not in store.read("own")._fold.setup.options
    with pytest.raises(waypost.UsageError, match="LocalShellTool"):
        asyncio.run(run(Agent(name="a", model="m", tools=[LocalShellTool(print)]), "Go.", session=session))


def test_a_new_input_closes_the_calls_that_never_began(serve, session):
    class Veto(RunHooks):
        async def on_llm_end(self, context, agent, response):
            raise PermissionError

    serve(calling(("pay", {"amount": 5})))
    agent = Agent(name="a", model="m", tools=[payer(paid := [])])
    with pytest.raises(PermissionError):
        asyncio.run(run(agent, "Pay.", session=session, hooks=Veto()))
    assert asyncio.run(run(agent, "Never mind.", session=session)).final_output.startswith("Error: The conversation")
    assert paid == []


def test_a_stream_raises_a_hold_and_carries_on_after_it(serve, store, session, caplog):
    server = serve(calling(("pay", {"amount": 5})))
    agent = Agent(name="a", model="m", tools=[payer(paid := [], needs_approval=True)])

    async def stream():
        result = run_streamed(agent, "Pay.", session=session)
        events = [event async for event in result.stream_events()]
        assert result.is_complete and result.last_agent is agent
        text = "".join(getattr(event.data, "delta", "") for event in events if event.type == "raw_response_event")
        return (
            result.final_output,
            text,
            [event.item.output for event in events if "tool_output" in vars(event).values()],
        )

    with pytest.raises(waypost.RunWaiting) as waiting:
        asyncio.run(stream())
    store.approve("s", waiting.value.holds[0].id)
    assert asyncio.run(stream()) == ("paid 5", "paid 5", ["paid 5"])
    assert "answered this input before" not in caplog.text
    assert asyncio.run(stream()) == ("paid 5", "paid 5", [])
    assert "answered this input before" in caplog.text
    assert (paid, len(server.requests), store.read("s").status) == ([5, "end"], 2, "done")


@pytest.mark.parametrize("streamed", [False, True])
def test_an_effect_that_is_cancelled_records_its_outcome(streamed, serve, store, session):
    serve(calling(("pay", {}), ("pay", {})))
    paid, running = [], []

    @function_tool
    async def pay():
        """Pay."""
        paid.append(1)
        if running:
            running.pop().cancel()
            await asyncio.sleep(0.4)  # longer than the SDK waits for a cancelled tool
        return "paid"

    async def cancelled():
        if streamed:
            running.append(result := run_streamed(agent, "Pay.", session=session))
            return [event async for event in result.stream_events()]
        running.append(task := asyncio.create_task(run(agent, "Pay.", session=session)))
        return await asyncio.wait([task])

    agent = Agent(name="a", model="m", tools=[pay])
    asyncio.run(cancelled())
    view = store.read("s")
    assert (view.status, [call.status for call in view.open_calls], paid) == ("paused", ["pending"], [1])
    assert (asyncio.run(run(agent, "Pay.", session=session)).final_output, paid) == ("paid | paid", [1, 1])


@pytest.mark.parametrize("unusable", [Reply("", [("no_such_tool", {})]), Reply("not JSON")])
def test_the_model_is_asked_again_for_a_reply_that_the_runner_could_not_use(unusable, serve, session):
    replies = iter([Reply("", [("pay", {"amount": 5})]), unusable, '{"response": 5}'])
    server = serve(lambda _: next(replies))
    agent = Agent(name="a", model="m", tools=[payer(paid := [])], output_type=int)
    with pytest.raises(ModelBehaviorError):
        asyncio.run(run(agent, "Pay.", session=session))
    assert (asyncio.run(run(agent, "Pay.", session=session)).final_output, paid) == (5, [5, "end"])
    assert server.prompts[-1].results[0] == "paid 5" and "not JSON" not in server.prompts[-1].text
