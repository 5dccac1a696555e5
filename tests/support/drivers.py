"""One way to start the same agent under each loop, for test_conformance.py.

A driver is `drive(store, tools, effects, **options)`. It sends GOAL to the run RUN, or carries that run on, and
returns the answer. `tools` are plain functions, `effects` is as the integrations take it, and `options` go to
`Store.run`. The model is the one that `serve` started. Each call builds everything anew, as a restart does.
"""

import asyncio
import functools
import inspect

import agents
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware

import waypost
from waypost.integrations import current_call, openai_agents
from waypost.integrations.langgraph import WaypostMiddleware, WaypostSaver
from waypost.integrations.pydantic_ai import WaypostCapability

RUN = "r"
GOAL = "Pay."
DRIVERS = {}  # by name: the adapter's module in waypost.integrations, then perhaps a dash and a variant
_own_calls = []


def driver(name):
    def register(drive):
        DRIVERS[name] = drive
        return drive

    return register


def current_key():
    """The idempotency key, inside a tool of any driver."""
    return _own_calls[-1].key if _own_calls else current_call().key


def _own_tool(function, declared):
    @functools.wraps(function)
    def with_call(call, **arguments):
        _own_calls.append(call)
        try:
            return function(**arguments)
        finally:
            _own_calls.pop()

    call = inspect.Parameter("call", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=waypost.Call)
    with_call.__signature__ = inspect.Signature([call, *inspect.signature(function).parameters.values()])
    with_call.__annotations__ = {"call": waypost.Call} | function.__annotations__
    options = {"effect": declared} if isinstance(declared, str) else {"effect": "external"} | declared
    return waypost.tool(**options)(with_call)


def _own_tools(tools, effects):
    return [_own_tool(function, effects.get(function.__name__, {})) for function in tools]


@driver("loop")
def own_loop(store, tools, effects, **options):
    tools = _own_tools(tools, effects)
    with openai.OpenAI() as client, store.run(RUN, goal=GOAL, dialect="openai", **options) as run:
        while run.advance(tools):
            run.append(client.chat.completions.create(model="m", **run.request(tools)))
    return store.read(RUN).answer


@driver("Agent")
def own_agent(store, tools, effects, **options):
    agent = waypost.Agent("openai:m", tools=_own_tools(tools, effects), store=store)
    return agent.run(RUN, goal=GOAL, **options).answer


def _langgraph_answer(store, tools, middleware, invoke, options):
    config = {"configurable": {"thread_id": RUN}}
    with WaypostSaver(store, **options) as saver:
        agent = create_agent("openai:m", tools, checkpointer=saver, middleware=middleware)
        given = {"messages": [{"role": "user", "content": GOAL, "id": "goal"}]}
        return invoke(agent, None if agent.get_state(config).next else given, config)["messages"][-1].text


@driver("langgraph")
def langgraph_invoke(store, tools, effects, **options):
    def invoke(agent, given, config):
        return agent.invoke(given, config)

    return _langgraph_answer(store, tools, [WaypostMiddleware(effects=effects)], invoke, options)


@driver("langgraph-async")
def langgraph_ainvoke(store, tools, effects, **options):
    def invoke(agent, given, config):
        return asyncio.run(agent.ainvoke(given, config))

    retries = [ModelRetryMiddleware(initial_delay=0, on_failure="error"), ToolRetryMiddleware(initial_delay=0)]
    return _langgraph_answer(store, tools, [*retries, WaypostMiddleware(effects=effects)], invoke, options)


def _openai_agent(tools):
    return agents.Agent(name="a", model="m", tools=[agents.function_tool(function) for function in tools])


@driver("openai_agents")
def openai_agents_run(store, tools, effects, **options):
    session = openai_agents.WaypostSession(store, RUN, **options)
    return asyncio.run(openai_agents.run(_openai_agent(tools), GOAL, session=session, effects=effects)).final_output


@driver("openai_agents-streamed")
def openai_agents_streamed(store, tools, effects, **options):
    async def stream():
        session = openai_agents.WaypostSession(store, RUN, **options)
        result = openai_agents.run_streamed(_openai_agent(tools), GOAL, session=session, effects=effects)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(stream())


@driver("pydantic_ai")
def pydantic_ai_run(store, tools, effects, **options):
    capability = WaypostCapability(store, RUN, effects=effects, **options)
    return pydantic_ai.Agent("openai-chat:m", tools=tools).run_sync(GOAL, capabilities=[capability]).output
