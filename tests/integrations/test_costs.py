"""Whichever framework runs the loop, a reply costs what the provider bills, and a cost budget stops the run."""

import asyncio

import pytest
from genai_prices import Usage, calc_price

import waypost
from support.server import FORMS, chat_form, responses_form
from waypost.testing import Reply

MODEL = "gpt-4o"
CLAUDE = "claude-sonnet-4-5"
# 2,000 fresh tokens at $2.50 a million, 8,000 cached ones at $1.25, and 10 of output at $10.
PER_REPLY = 0.0151


def look() -> str:
    """Look around."""
    return "a shop"


@pytest.fixture
def served(serve, monkeypatch):
    """A model that looks three times, then answers. Each prompt has 10,000 tokens, of which 8,000 are cached."""

    def billed(form, details):
        def billed_form(reply, calls, cut, tokens):
            whole, events, last = form(reply, calls, cut, 10_000)
            whole["model"] = server.requests[-1]["model"]
            whole["usage"][details] = {"cached_tokens": 8_000}
            return whole, events, last

        return billed_form

    def script(prompt):
        return Reply("", [("look", {})]) if prompt.tools and len(prompt.results) < 3 else "Done."

    monkeypatch.setitem(FORMS, "/v1/chat/completions", billed(chat_form, "prompt_tokens_details"))
    monkeypatch.setitem(FORMS, "/v1/responses", billed(responses_form, "input_tokens_details"))
    server = serve(script)
    return server


def in_langgraph(store, text, model=MODEL, tools=(look,), examples=(), **options):
    from langchain.agents import create_agent

    from waypost.integrations.langgraph import WaypostMiddleware, WaypostSaver

    with WaypostSaver(store, **options) as saver:
        agent = create_agent(f"openai:{model}", tools, checkpointer=saver, middleware=[WaypostMiddleware()])
        config = {"configurable": {"thread_id": "r"}}
        is_resumed = bool(agent.get_state(config).next)
        agent.invoke(None if is_resumed else {"messages": [*examples, ("user", text)]}, config)


def in_openai_agents(store, text, model=MODEL, tools=(look,), **options):
    from agents import Agent, function_tool

    from waypost.integrations.openai_agents import WaypostSession, run

    agent = Agent(name="a", model=model, tools=[function_tool(tool) for tool in tools])
    asyncio.run(run(agent, text, session=WaypostSession(store, "r", **options)))


def in_pydantic_ai(store, text, model=MODEL, tools=(look,), **options):
    from pydantic_ai import Agent

    from waypost.integrations.pydantic_ai import WaypostCapability

    agent = Agent(f"openai-chat:{model}", tools=tools)
    agent.run_sync(text, capabilities=[WaypostCapability(store, "r", **options)])


every_framework = pytest.mark.parametrize("ask", [in_langgraph, in_openai_agents, in_pydantic_ai])


@every_framework
def test_a_cost_budget_pauses_the_run_and_a_larger_one_finishes_it_with_each_reply_paid_once(served, store, ask):
    with pytest.raises(waypost.RunPaused, match=r"budget of \$0.02"):
        ask(store, "Go.", budget=waypost.Budget(cost=0.02))
    assert len(served.requests) == 2
    assert store.read("r").checkpoint.cost == pytest.approx(2 * PER_REPLY)

    ask(store, "Go.", budget=waypost.Budget(cost=1))
    view = store.read("r")
    assert (view.status, len(served.requests)) == ("done", 4)
    assert view.checkpoint.cost == pytest.approx(4 * PER_REPLY)


@every_framework
def test_a_chat_with_a_model_that_has_no_price_cannot_go_on_under_a_cost_budget(served, store, ask):
    options = {"model": "home-made", "tools": [], "budget": waypost.Budget(cost=1)}
    ask(store, "One.", **options)
    with pytest.raises(waypost.UsageError, match="no known price for the replies of home-made"):
        ask(store, "Two.", **options)
    assert len(served.requests) == 1
    assert store.read("r").checkpoint.cost is None


def test_an_example_in_the_models_mouth_costs_nothing(served, store):
    examples = [("user", "Hello."), ("assistant", "Hello to you.")]
    in_langgraph(store, "Go.", examples=examples, budget=waypost.Budget(cost=1))
    assert store.read("r").checkpoint.cost == pytest.approx(4 * PER_REPLY)


@pytest.mark.parametrize("model", [None, f"openai/{MODEL}"])
def test_the_agents_sdks_default_model_and_its_prefix_have_a_price(served, store, monkeypatch, model):
    monkeypatch.setenv("OPENAI_DEFAULT_MODEL", MODEL)
    in_openai_agents(store, "Go.", model=model, tools=[])
    assert store.read("r").checkpoint.cost == pytest.approx(PER_REPLY)


def test_claude_pays_once_for_a_reply_in_parts_and_also_for_a_sub_agents(store):
    from waypost.integrations.claude_agent import WaypostSessionStore

    def line(uuid, reply, output):
        usage = {"input_tokens": 100, "cache_read_input_tokens": 8000, "cache_creation_input_tokens": 900}
        message = {"id": reply, "role": "assistant", "model": CLAUDE, "content": [{"type": "text", "text": uuid}]}
        return {"type": "assistant", "uuid": uuid, "message": message | {"usage": usage | {"output_tokens": output}}}

    key = {"project_key": "p", "session_id": "s"}
    batches = [
        (key, [line("a", "main", 1)]),
        (key, [line("a", "main", 1), line("b", "main", 50)]),
        (key | {"subpath": "subagents/x"}, [line("c", "sub", 1), line("d", "sub", 50)]),
    ]
    for where, lines in batches:
        with WaypostSessionStore(store) as sessions:
            asyncio.run(sessions.append(where, lines))
    usage = Usage(input_tokens=9000, cache_read_tokens=8000, cache_write_tokens=900, output_tokens=50)
    view = store.read("s")
    assert (view.turn, view.checkpoint.input_tokens, view.checkpoint.output_tokens) == (1, 18_000, 100)
    assert view.checkpoint.cost == pytest.approx(2 * float(calc_price(usage, CLAUDE).total_price))


def test_claude_code_is_stopped_at_a_cost_budget(claude_on_loopback, serve, store, workspace, monkeypatch):
    from claude_agent_sdk import ClaudeAgentOptions, query

    from waypost.integrations.claude_agent import WaypostSessionStore

    form = FORMS["/v1/messages"]

    def billed_form(reply, calls, cut, tokens):
        whole, events, last = form(reply, calls, cut, 10_000)  # 3 cents
        whole["model"] = events[0]["message"]["model"] = CLAUDE
        return whole, events, last

    def script(prompt):
        return Reply("", [("Bash", {"command": "true"})]) if len(prompt.results) < 8 else "Done."

    async def ask(cost, **more):
        options = ClaudeAgentOptions(tools=["Bash"], allowed_tools=["Bash"], setting_sources=[], **more)
        with WaypostSessionStore(store, workspace=workspace, budget=waypost.Budget(cost=cost)) as sessions:
            return [message async for message in query(prompt="Go.", options=sessions.attach(options))][-1]

    monkeypatch.setitem(FORMS, "/v1/messages", billed_form)
    server = serve(script)
    id = asyncio.run(ask(0.05)).session_id
    view = store.read(id)
    assert view.status == "paused" and 2 <= view.turn < 8
    assert view.checkpoint.cost == pytest.approx(view.turn * 0.03015)

    asked = len(server.requests)
    asyncio.run(ask(0.05, resume=id))
    assert (len(server.requests), store.read(id).status) == (asked, "paused")
    assert asyncio.run(ask(5, resume=id)).result == "Done."
    assert store.read(id).status == "done"
