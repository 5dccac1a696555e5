"""Every way in which LangChain and LangGraph reach a tool, and everything that they put between it and the ledger."""

import asyncio
import pickle
import sys
import threading
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ToolRetryMiddleware,
)
from langchain.chat_models import init_chat_model
from langchain.tools import tool
from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langgraph.channels import DeltaChannel
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy
from pydantic import TypeAdapter

import waypost
from support.named_blocks import files
from support.server import Failure
from support.tools import wait_until
from waypost.integrations import current_call
from waypost.integrations.langgraph import WaypostMiddleware, WaypostSaver, _middleware, _saver, _thread
from waypost.testing import Prompt, Reply

CONFIG = {"configurable": {"thread_id": "t"}}
GO = {"messages": ["go"]}
PAY = Reply("", [("pay", {})])


@pytest.fixture
def saver(store):
    with WaypostSaver(store) as made:
        yield made


class Bank:
    """Its `pay` raises each of `errors` in turn, after the payment."""

    def __init__(self, *errors):
        self.payments = 0
        self.errors = list(errors)

    def pay(self):
        """Pay."""
        self.payments += 1
        if self.errors:
            raise self.errors.pop(0)
        return "paid"


def until_paid(prompt):
    return "over" if "paid" in prompt.results or len(prompt.results) > 2 else PAY


def invoke(graph, given, mode="sync"):
    return graph.invoke(given, CONFIG) if mode == "sync" else asyncio.run(graph.ainvoke(given, CONFIG))


def hold_of(graph, given, mode="sync"):
    with pytest.raises(waypost.RunWaiting) as waiting:
        invoke(graph, given, mode)
    assert pickle.loads(pickle.dumps(waiting.value)).holds == waiting.value.holds
    (hold,) = waiting.value.holds
    return hold


@pytest.mark.parametrize(("effect", "error"), [("read", OSError()), ("external", waypost.ToolFailed("Busy."))])
def test_a_retry_that_is_safe_still_happens(effect, error, serve, saver):
    server = serve(until_paid)
    bank = Bank(error)
    middleware = [WaypostMiddleware(effects={"pay": effect}), ToolRetryMiddleware(initial_delay=0)]
    invoke(create_agent("openai:m", [bank.pay], checkpointer=saver, middleware=middleware), GO)
    assert (bank.payments, len(server.requests)) == (2, 2)


def test_a_middleware_cannot_run_a_finished_call_again(serve, saver, caplog):
    class Twice(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            handler(request)
            return handler(request)

    serve(until_paid)
    bank = Bank()
    agent = create_agent("openai:m", [bank.pay], checkpointer=saver, middleware=[WaypostMiddleware(), Twice()])
    assert "a second time" in hold_of(agent, GO).reason
    assert bank.payments == 1 and "callback" not in caplog.text


def graph_of(saver, function, effect="external", **options):
    def model(state):
        return {"messages": [AIMessage("", tool_calls=[{"id": "0", "name": "pay", "args": {}}])]}

    ledger = WaypostMiddleware(effects={"pay": effect})
    tools = ToolNode([function], wrap_tool_call=ledger.wrap_tool_call, handle_tool_errors=True)
    builder = StateGraph(MessagesState).add_node("model", model).add_node("tools", tools, **options)
    return builder.add_edge(START, "model").add_edge("model", "tools").compile(checkpointer=saver)


def test_a_hold_gets_through_a_tool_node_and_its_policies(saver):
    bank = Bank(ConnectionResetError())
    graph = graph_of(saver, bank.pay, retry_policy=RetryPolicy(), error_handler=lambda state: {"messages": ["failed"]})
    assert (hold_of(graph, GO).status, bank.payments) == ("in_doubt", 1)


@pytest.mark.parametrize("effect", ["read", "external"])
@pytest.mark.parametrize("error", [waypost.RunWaiting("other", []), waypost.RunPaused("A budget.")], ids=repr)
def test_another_runs_stop_gets_out_of_a_tool(error, effect, saver):
    bank = Bank(error)
    with pytest.raises(type(error)):
        invoke(graph_of(saver, bank.pay, effect), GO)
    assert bank.payments == 1


def test_bad_arguments_go_to_the_model_but_a_validation_error_in_the_tool_is_a_doubt(serve, saver):
    serve(lambda prompt: Reply("", [("pay", {"amount": 5 if prompt.results else "five"})]))
    paid = []

    def pay(amount: int):
        """Pay."""
        paid.append(amount)
        return TypeAdapter(int).validate_python("an odd receipt")

    agent = create_agent("openai:m", [pay], checkpointer=saver, middleware=[WaypostMiddleware()])
    assert (hold_of(agent, GO).args, paid) == ({"amount": 5}, [5])


def first_tool(prompt):
    return prompt.results[-1] if prompt.results else Reply("", [(prompt.tools[0], {})])


def delegating(saver, inner, **effects):
    delegate = tool("delegate", description="Delegate.")(lambda: inner.invoke(GO)["messages"][-1].text)
    return create_agent("openai:m", [delegate], checkpointer=saver, middleware=[WaypostMiddleware(effects=effects)])


def test_a_sub_agent_outside_the_ledger_is_refused_inside_a_read(serve, saver):
    serve(first_tool)
    bank = Bank()
    inner = create_agent("openai:m", [bank.pay], middleware=[ToolRetryMiddleware(initial_delay=0)])
    with pytest.raises(waypost.UsageError, match="inside delegate would run pay outside the ledger"):
        invoke(delegating(saver, inner, delegate="read"), GO)
    assert bank.payments == 0
    assert invoke(delegating(saver, inner, delegate="read", pay="read"), None)["messages"][-1].text == "paid"


def test_a_sub_agents_hold_does_not_clear_the_effect_around_it(serve, store, saver):
    serve(first_tool)
    inner = create_agent("openai:m", [Bank(TimeoutError()).pay], middleware=[WaypostMiddleware()])
    with pytest.raises(waypost.RunWaiting):
        invoke(delegating(saver, inner), GO)
    saver.close()
    assert {call.tool: call.status for call in store.read("t").open_calls} == dict.fromkeys(
        ["delegate", "pay"], "in_doubt"
    )


def agent_in_a_task(saver, bank):
    agent = create_agent("openai:m", [bank.pay], middleware=[WaypostMiddleware()])

    @task(retry_policy=RetryPolicy())
    def step():
        return agent.invoke(GO)["messages"][-1].text

    return entrypoint(checkpointer=saver)(lambda _: step().result())


def tool_node_in_a_task(saver, bank, *, saves_the_reply=True):
    model = init_chat_model("openai:m").bind_tools([bank.pay])
    tools = ToolNode([bank.pay], wrap_tool_call=WaypostMiddleware().wrap_tool_call)

    @task
    def ask(messages):
        return model.invoke(messages)

    @task
    def act(reply):
        return tools.invoke([reply])

    @entrypoint(checkpointer=saver)
    def flow(_):
        reply = ask(["go"]).result() if saves_the_reply else model.invoke(["go"])
        return ask(["go", reply, *act(reply).result()]).result().text

    return flow


@pytest.mark.parametrize("build", [agent_in_a_task, tool_node_in_a_task])
def test_the_functional_api_has_its_calls_in_the_ledger(build, serve, store, saver):
    server = serve(until_paid)
    bank = Bank(TimeoutError())
    flow = build(saver, bank)
    store.resolve("t", hold_of(flow, 1).id, done="paid", wait=30)
    assert (invoke(flow, None), bank.payments, len(server.requests)) == ("over", 1, 2)
    assert (invoke(flow, 1), bank.payments) == ("over", 2)


@pytest.mark.parametrize("build", [agent_in_a_task, tool_node_in_a_task])
def test_starting_an_unfinished_workflow_afresh_holds_its_repeats(build, serve, store, saver):
    serve(until_paid)
    bank = Bank(TimeoutError())
    flow = build(saver, bank)
    store.resolve("t", hold_of(flow, 1).id, done="paid", wait=30)
    repeat = hold_of(flow, 1)
    assert (repeat.status, hold_of(flow, None).id) == ("repeat", repeat.id)
    store.resolve("t", repeat.id, done="paid", wait=30)
    assert (invoke(flow, None), bank.payments) == ("over", 1)


def test_a_call_whose_reply_no_task_saved_is_refused(serve, saver, monkeypatch):
    monkeypatch.setattr(_thread, "_TASK_RESULT_SECONDS", 0.1)
    serve(until_paid)
    bank = Bank()
    with pytest.raises(waypost.UsageError, match="Ask the model in a @task"):
        invoke(tool_node_in_a_task(saver, bank, saves_the_reply=False), 1)
    assert bank.payments == 0


def test_a_message_needs_no_id(saver):
    def add(state, writes):
        return [*(state or []), *convert_to_messages([message for write in writes for message in write])]

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(add)]

    reply = AIMessage("", tool_calls=[{"id": "0", "name": "pay", "args": {}}])
    builder = StateGraph(State).add_node("model", lambda _: {"messages": [reply]})
    builder.add_node("tools", ToolNode([Bank().pay], wrap_tool_call=WaypostMiddleware().wrap_tool_call))
    graph = builder.add_edge(START, "model").add_edge("model", "tools").compile(checkpointer=saver)
    assert invoke(graph, GO)["messages"][-1].text == "paid"


def test_an_answered_message_makes_no_new_effect_but_a_new_or_edited_one_does(serve, store, saver):
    serve(lambda prompt: "over" if prompt.messages[-1]["role"] == "tool" else PAY)
    bank = Bank()
    agent = create_agent("openai:m", [bank.pay], checkpointer=saver, middleware=[WaypostMiddleware()])
    for words, id in [("Pay.", "a"), ("Pay.", "b"), ("Pay more.", "b")]:
        invoke(agent, {"messages": [HumanMessage(words, id=id)]})
    saver.close()
    before = agent.get_state(CONFIG).values
    assert invoke(agent, {"messages": [{"role": "user", "content": "Pay.", "id": "a"}]}) == before
    assert bank.payments == 3


def test_a_graph_that_acts_on_an_answered_message_is_held(store, saver):
    bank = Bank()
    graph = graph_of(saver, bank.pay)
    given = {"messages": [{"role": "user", "content": "Pay.", "id": "a"}]}
    invoke(graph, given)
    hold = hold_of(graph, given)
    assert (hold.status, bank.payments) == ("repeat", 1)
    store.resolve("t", hold.id, retry=True, wait=30)
    assert (invoke(graph, None)["messages"][-1].text, bank.payments) == ("paid", 2)


@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
def test_a_server_that_dies_under_langchains_mcp_client_leaves_a_doubt(serve, saver, tmp_path):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import as_langchain_tool

    serve(lambda prompt: "over" if prompt.turn > 1 else Reply("", [("pay", {"amount": 13})]))
    words = [str(Path(__file__).with_name("bank_server.py")), str(tmp_path / "payments")]

    async def work():
        client = Client(StdioTransport(sys.executable, words, keep_alive=False))
        async with client:
            tools = [await as_langchain_tool(each, client) for each in await client.list_tools() if each.name == "pay"]
        await create_agent("openai:m", tools, checkpointer=saver, middleware=[WaypostMiddleware()]).ainvoke(GO, CONFIG)

    with pytest.raises(waypost.RunWaiting, match="outcome is unknown"):
        asyncio.run(work())
    assert (tmp_path / "payments").read_text() == "13\n"


def test_an_async_tool_awaits_its_sleep(serve, store, saver):
    async def pay():
        """Pay."""
        await current_call().sleep("a moment", 0.05)
        return "paid"

    serve(until_paid)
    agent = create_agent("openai:m", [pay], checkpointer=saver, middleware=[WaypostMiddleware(effects={"pay": "read"})])
    assert invoke(agent, GO, "async")["messages"][-1].text == "over"
    assert "sleep a moment is over" in [each.reason for each in store.log("t")]


def test_a_cancel_stands_though_the_saver_has_let_the_run_go_during_a_slow_node(store, saver):
    def slow(state):
        wait_until(lambda: saver.close() or not _saver.threads_of(saver).held("t"))
        store.cancel("t")
        return {"messages": [AIMessage("", tool_calls=[{"id": "c", "name": "pay", "args": {}}])]}

    bank = Bank()
    builder = StateGraph(MessagesState)
    builder.add_sequence([slow, ("tools", ToolNode([bank.pay], wrap_tool_call=WaypostMiddleware().wrap_tool_call))])
    graph = builder.add_edge(START, "slow").compile(checkpointer=saver)
    with pytest.raises(waypost.RunPaused, match="cancelled"):
        graph.invoke(GO, CONFIG, durability="sync")
    assert bank.payments == 0
    assert (invoke(graph, None)["messages"][-1].text, bank.payments) == ("paid", 1)


def deep_agent(saver, bank):
    """The one that the manual builds."""
    exec(files("langgraph")["deep.py"], names := {})
    return names["make_agent"](init_chat_model("openai:m"), [bank.pay], saver)


def delegate_and_pay(prompt):
    if "task" in prompt.tools and not prompt.results:
        return Reply("", [("task", {"description": "Pay.", "subagent_type": "general-purpose"})])
    return prompt.results[-1] if prompt.results else PAY


def test_the_manuals_deep_agent_recovers_its_sub_agents_call(serve, store, saver):
    server = serve(delegate_and_pay)
    bank = Bank(TimeoutError())
    hold = hold_of(deep_agent(saver, bank), GO)
    store.resolve("t", hold.id, done="paid", wait=30)
    answer = invoke(deep_agent(saver, bank), None)["messages"][-1].text
    assert (hold.tool, answer, bank.payments, len(server.requests)) == ("pay", "paid", 1, 4)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_file_in_a_deep_agents_state_is_there_though_the_tool_is_replayed(mode, serve, store, monkeypatch):
    write = Reply("", [("write_file", {"file_path": "/notes", "content": "kept"})])
    serve(lambda prompt: prompt.results[-1] if prompt.results else write)

    def die(attempt, result):
        raise waypost.WaypostError("after the outcome, and before LangGraph has saved the node")

    with WaypostSaver(store) as saver, monkeypatch.context() as patch, pytest.raises(waypost.WaypostError):
        patch.setattr(_middleware._ToolCall, "answer", die)
        invoke(deep_agent(saver, Bank()), GO, mode)
    with WaypostSaver(store) as saver:
        state = invoke(deep_agent(saver, Bank()), None, mode)
    assert (state["messages"][-1].text, state["files"]["/notes"]["content"]) == ("Updated file /notes", "kept")
    assert [each.kind for each in store.log("t")].count("intent") == 1


def delegate_until_paid(prompt):
    if "task" not in prompt.tools:
        return "over" if prompt.results else PAY
    return "over" if "over" in prompt.results else delegate_and_pay(Prompt([], prompt.tools))


def test_new_input_does_not_get_past_a_sub_agents_call(serve, store, saver):
    server = serve(delegate_until_paid)
    bank = Bank(TimeoutError())
    agent = deep_agent(saver, bank)
    doubt = hold_of(agent, GO)
    assert hold_of(agent, {"messages": ["well?"]}).id == doubt.id
    assert len(server.requests) == 2
    store.resolve("t", doubt.id, done="paid", wait=30)
    assert (hold_of(agent, None).status, bank.payments) == ("repeat", 1)


def test_a_sub_agent_that_fails_after_it_has_paid_does_not_pay_again(serve, saver):
    class FailsAfterATool(AgentMiddleware):
        def before_model(self, state, runtime):
            if state["messages"][-1].type == "tool":
                raise ConnectionError("the provider is down")

    serve(delegate_until_paid)
    bank = Bank()
    ledger = WaypostMiddleware(effects={"task": "read"})
    inner = create_agent("openai:m", [bank.pay], middleware=[FailsAfterATool(), ledger])

    def task(description: str, subagent_type: str):
        """Delegate."""
        return inner.invoke(GO)["messages"][-1].text

    outer = create_agent("openai:m", [task], middleware=[ledger], checkpointer=saver)
    assert (hold_of(outer, GO).status, bank.payments) == ("repeat", 1)


def test_a_deep_agent_is_told_what_came_of_a_call_that_new_input_dropped(serve, store, saver):
    serve(until_paid)
    bank = Bank(TimeoutError())
    agent = deep_agent(saver, bank)
    hold = hold_of(agent, GO)
    again = hold_of(agent, {"messages": ["well?"]})
    assert again.id == hold.id and again.reason.endswith("and the conversation cannot go on until that is settled")
    store.resolve("t", hold.id, done="paid", wait=30)
    assert (invoke(agent, None)["messages"][-1].text, bank.payments) == ("over", 1)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_retry_of_a_deep_agents_task_does_not_pay_again(order, mode, serve, store, saver):
    from deepagents import create_deep_agent
    from deepagents.middleware.subagents import GENERAL_PURPOSE_SUBAGENT

    def script(prompt):
        if "task" not in prompt.tools and prompt.results and outages:
            return outages.pop()
        return delegate_until_paid(prompt)

    outages = [Failure(400)]
    serve(script)
    bank = Bank()
    ledger = WaypostMiddleware(effects={"task": "read"})
    agent = create_deep_agent(
        init_chat_model("openai:m"),
        [bank.pay],
        checkpointer=saver,
        middleware=[ledger, ToolRetryMiddleware(initial_delay=0, retry_on=lambda error: True)][::order],
        subagents=[{**GENERAL_PURPOSE_SUBAGENT, "middleware": [ledger]}],
    )
    hold = hold_of(agent, GO, mode)
    assert (hold.status, hold.tool, bank.payments) == ("repeat", "pay", 1)
    store.resolve("t", hold.id, done="paid", wait=30)
    assert (invoke(agent, None, mode)["messages"][-1].text, bank.payments) == ("over", 1)


def calling_it_bare(saver, function, *before):
    """A graph whose last node invokes the tool itself. `before` are nodes, each with its name."""
    bare = tool(function)
    nodes = [*before, ("bare", lambda _: {"messages": [AIMessage(bare.invoke({}))]})]
    return StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0][0]).compile(checkpointer=saver)


class TestAToolThatANodeInvokesItself:
    @pytest.fixture
    def mail(self):
        def mail():
            """Mail."""
            mail.sent += 1
            return "sent"

        mail.sent = 0
        return mail

    @pytest.mark.parametrize("mode", ["sync", "async"])
    def test_is_refused_if_it_has_a_declared_effect(self, mode, mail, saver, caplog):
        ledger = WaypostMiddleware(effects={"mail": "idempotent"})
        with pytest.raises(waypost.UsageError, match="runs mail outside the ledger"):
            invoke(calling_it_bare(saver, mail), GO, mode)
        assert mail.sent == 0 and "callback" not in caplog.text
        assert tool(mail).invoke({}) == "sent"  # outside a graph
        del ledger

    def test_is_refused_in_a_thread_with_a_ledger_unless_it_is_a_read(self, mail, store):
        def start(given, **effects):
            reply = AIMessage("", tool_calls=[{"id": "0", "name": "pay", "args": {}}])
            tools = ToolNode([Bank().pay], wrap_tool_call=WaypostMiddleware(effects=effects).wrap_tool_call)
            with WaypostSaver(store) as saver:
                graph = calling_it_bare(saver, mail, ("model", lambda _: {"messages": [reply]}), ("tools", tools))
                return invoke(graph, given)["messages"][-1].text

        for given in (GO, None):
            with pytest.raises(waypost.UsageError, match="runs mail outside the ledger"):
                start(given)
        assert (start(None, mail="read"), mail.sent) == ("sent", 1)

    def test_is_warned_of_once_under_the_saver_alone(self, saver, caplog):
        def ring():
            """Ring."""
            return "rung"

        for _ in range(2):
            assert invoke(calling_it_bare(saver, ring), GO)["messages"][-1].text == "rung"
        assert caplog.text.count("runs ring outside the ledger") == 1


def test_a_holds_seq_counts_what_the_graph_saves_on_its_way_out_and_nothing_later(store, saver):
    def slow(state):
        assert started.wait(30)
        wait_until(lambda: store.read("t").open_calls[0].status == "needs_approval")
        return {"messages": ["meanwhile"]}

    def model(state):
        return {"messages": [AIMessage("", tool_calls=[{"id": "0", "name": "pay", "args": {}}])]}

    def ask():
        started.set()
        return True

    started = threading.Event()
    ledger = WaypostMiddleware(effects={"pay": {"approve": ask}})
    builder = StateGraph(MessagesState).add_node(model).add_node(slow)
    builder.add_node("tools", ToolNode([Bank().pay], wrap_tool_call=ledger.wrap_tool_call))
    builder.add_edge(START, "model").add_edge("model", "tools").add_edge("model", "slow")
    graph = builder.compile(checkpointer=saver)
    with pytest.raises(waypost.RunWaiting) as waiting:
        invoke(graph, GO)
    assert waiting.value.seq == store.read("t").seq
    graph.update_state(CONFIG, {"messages": ["Do not pay."]}, as_node="slow")
    with pytest.raises(waypost.RunMoved):
        store.approve("t", waiting.value.holds[0].id, seen=waiting.value.seq)


def test_a_decision_on_a_thread_does_not_suggest_resume(cli, saver):
    hold = hold_of(graph_of(saver, Bank(TimeoutError()).pay), GO)
    saver.close()
    said = cli("resolve", "t", hold.id, "--done", "paid").stdout
    assert said.endswith("start your program again.\n") and "waypost resume" not in said
