import asyncio
import json
import operator
import random
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import waypost
from support.tools import wait_until
from waypost._runs.api.store import poll
from waypost.integrations.langgraph import WaypostSaver


def thread(id="t"):
    return {"configurable": {"thread_id": id}}


def chain(state, saver, *nodes):
    builder = StateGraph(state).add_sequence([(f"n{at}", node) for at, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(checkpointer=saver)


def echo(state):
    return {"messages": [AIMessage("re: " + state["messages"][-1].text)]}


class Log(TypedDict):
    log: Annotated[list, operator.add]


@pytest.fixture
def saver(store):
    with WaypostSaver(store) as made:
        yield made


def test_a_thread_can_be_rewound_and_deleted_straight_after_an_invoke(store, saver):
    graph = chain(MessagesState, saver, echo)
    graph.invoke({"messages": ["one"]}, thread())
    first = store.read("t").seq
    graph.invoke({"messages": ["two"]}, thread())
    store.rewind("t", to=first)
    assert len(graph.invoke({"messages": ["three"]}, thread())["messages"]) == 4
    store.delete("t")
    assert not graph.get_state(thread()).values


def test_conformance(tmp_path_factory):
    @checkpointer_test(name="waypost")
    async def fresh():
        with waypost.Store(tmp_path_factory.mktemp("store")) as store, WaypostSaver(store) as saver:
            yield saver

    results = asyncio.run(validate(fresh)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.soak
def test_a_thousand_turns_take_at_most_three_times_their_transcript(tmp_path):
    draw = random.Random(8)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(2, 9))) for _ in range(5000)]
    builder = StateGraph(MessagesState)
    for name, kind in (("user", HumanMessage), ("model", AIMessage)):
        builder.add_node(name, lambda _, kind=kind: {"messages": [kind(" ".join(draw.choices(words, k=60))[:200])]})
    builder.add_edge(START, "user").add_edge("user", "model")
    builder.add_conditional_edges("model", lambda state: END if len(state["messages"]) == 2000 else "user")
    with waypost.Store(tmp_path / "big") as store, WaypostSaver(store) as saver:
        graph = builder.compile(checkpointer=saver)
        messages = graph.invoke({"messages": []}, thread() | {"recursion_limit": 3000}, durability="sync")["messages"]
        assert WaypostSaver(store).get(thread())["channel_values"]["messages"] == messages
        assert store.read("t").turn == 1000
    transcript = len(json.dumps([{"role": message.type, "content": message.text} for message in messages]))
    on_disk = sum(path.stat().st_size for path in (tmp_path / "big").rglob("*") if path.is_file())
    print(f"{on_disk} bytes for a transcript of {transcript}: {on_disk / transcript:.2f} times")
    assert on_disk <= 3 * transcript


def test_an_interrupt_in_a_subgraph_resumes_under_another_saver(store):
    ran = []

    def build(saver):
        inner = chain(Log, None, lambda _: ran.append(1) or {"log": ["a"]}, lambda _: {"log": [interrupt("name?")]})
        return chain(Log, saver, inner, lambda _: {"log": ["end"]})

    with WaypostSaver(store) as saver:
        assert build(saver).invoke({"log": []}, thread())["__interrupt__"][0].value == "name?"
    assert store.read("t").status == "paused"
    with WaypostSaver(waypost.AsyncStore()) as saver:
        assert asyncio.run(build(saver).ainvoke(Command(resume="Ada"), thread())) == {"log": ["a", "Ada", "end"]}
    assert (ran, store.read("t").status) == ([1], "done")


def test_time_travel_leaves_both_branches_readable(store, saver):
    graph = chain(Log, saver, lambda _: {"log": ["a"]}, lambda state: {"log": [f"after {state['log'][-1]}"]})
    graph.invoke({"log": []}, thread())
    last, middle, *_ = graph.get_state_history(thread())
    assert graph.invoke(None, graph.update_state(middle.config, {"log": ["b"]})) == {"log": ["a", "b", "after b"]}
    graph.checkpointer = WaypostSaver(store)
    assert graph.get_state(last.config).values == {"log": ["a", "after a"]}
    assert graph.get_state(thread()).values == {"log": ["a", "b", "after b"]}


def test_a_delta_channel_survives_pruning(saver):
    class Deltas(TypedDict):
        log: Annotated[list, DeltaChannel(lambda log, writes: sum(writes, log), snapshot_frequency=5)]

    graph = chain(Deltas, saver, lambda state: {"log": [len(state["log"])]})
    for _ in range(4):
        graph.invoke({"log": ["in"]}, thread())
    saver.prune(["t"])
    saver.close()
    assert len(list(saver.list(thread()))) == 1
    assert graph.get_state(thread()).values == {"log": ["in", 1, "in", 3, "in", 5, "in", 7]}


def test_messages_that_are_removed_or_changed_in_place_load_as_they_were_saved(store, saver):
    def tamper(state):
        state["messages"][1].content = "changed"
        return {"messages": [RemoveMessage(state["messages"][0].id)]}

    graph = chain(MessagesState, saver, echo, tamper)
    graph.invoke({"messages": ["hi"]}, thread(), durability="sync")
    graph.checkpointer = WaypostSaver(store)
    history = [[message.text for message in state.values["messages"]] for state in graph.get_state_history(thread())]
    assert history == [["changed"], ["hi", "re: hi"], ["hi"], []]


@dataclass
class Order:
    number: int


def test_every_checkpoint_comes_back_as_it_was_put(store, saver):
    draw, config, log, put = random.Random(8), thread(), [], []
    for step in range(120):
        start = draw.randint(0, len(log))
        log = log[:start] + [draw.randint(0, 80) for _ in range(draw.choice([0, 1, 2, 50]))] + log[start + 3 :]
        versions = {"log": draw.choice([step, step + 0.5, f"{step}.1"]), "other": draw.randint(1, 999)}
        checkpoint = empty_checkpoint() | {"channel_versions": versions, "versions_seen": {"node": {"other": step}}}
        checkpoint["id"] = draw.choice([str, str.upper])(checkpoint["id"])
        checkpoint["channel_values"] = {"log": log, "other": draw.choice([None, step, [step]])}
        config = saver.put(config, checkpoint, {}, versions)
        put.append((config, checkpoint))
    reader = WaypostSaver(store)
    assert [reader.get(config) for config, _ in put] == [checkpoint for _, checkpoint in put]


def test_a_deleted_thread_starts_afresh_and_leaves_its_copy(store, saver):
    graph = chain(MessagesState, saver, echo)
    graph.invoke({"messages": ["one"]}, thread())
    saver.copy_thread("t", "copy")
    WaypostSaver(store).delete_thread("t")  # while the first saver still owns it
    assert [len(graph.invoke({"messages": ["two"]}, thread(id))["messages"]) for id in ("t", "copy")] == [2, 4]


def test_only_allowed_types_are_built(store, saver):
    chain(Log, saver, lambda _: {"log": [Order(7)]}).invoke({"log": []}, thread())
    assert saver.get(thread())["channel_values"]["log"] == [{"number": 7}]
    assert WaypostSaver(store, allow=[Order]).get(thread())["channel_values"]["log"] == [Order(7)]


def test_a_secret_is_not_stored():
    with waypost.Store(secrets={"TOKEN": "hunter2-hunter2"}) as store, WaypostSaver(store) as saver:
        chain(MessagesState, saver, echo).invoke({"messages": ["use hunter2-hunter2"]}, thread())
        saver.close()
        assert saver.get(thread())["channel_values"]["messages"][1].text == "re: use [secret:TOKEN]"
        fold = store.read("t")._fold
        assert "hunter2" not in repr([fold.notes, fold.messages])


def test_rewind_and_fork_take_the_graph_state_and_the_files(store, workspace):
    def write(state):
        (workspace / "last.txt").write_text(state["messages"][-1].text)
        return echo(state)

    with WaypostSaver(store, workspace=workspace) as saver:
        graph = chain(MessagesState, saver, write)
        graph.invoke({"messages": ["one"]}, thread())
        first = store.read("t").seq
        graph.invoke({"messages": ["two"]}, thread())
        wait_until(lambda: not poll(store, "t", 0)[1], "the idle thread to be let go")
        store.fork("t", new_id="copy")
        store.rewind("t", first)
        assert (workspace / "last.txt").read_text() == "one"
        assert len(graph.get_state(thread()).values["messages"]) == 2
        assert len(graph.get_state(thread("copy")).values["messages"]) == 4


def test_the_files_are_in_place_before_the_first_node_of_a_resumed_graph(store, tmp_path):
    def write(_):
        (tmp_path / "t" / "draft.txt").write_text("drafted")

    def read(_):
        return {"log": [(tmp_path / "copy" / "draft.txt").read_text()]}

    with WaypostSaver(store, workspace=lambda id: tmp_path / id) as saver:
        graph = chain(Log, saver, write, read)
        graph.invoke({"log": []}, thread(), interrupt_before=["n1"])
        saver.copy_thread("t", "copy")
        assert graph.invoke(None, thread("copy")) == {"log": ["drafted"]}


@pytest.mark.parametrize("id", ["a@b.c/d e", "-x", "100%", "é" * 200, 7])
def test_any_thread_id_will_do(saver, id):
    chain(MessagesState, saver, echo).invoke({"messages": ["hi"]}, thread(id))
    assert {found.config["configurable"]["thread_id"] for found in saver.list(None)} == {str(id)}


def test_messages_in_a_delta_channel_reach_the_transcript(store, saver):
    class Deltas(TypedDict):
        messages: Annotated[list, DeltaChannel(lambda messages, writes: sum(writes, messages))]

    chain(Deltas, saver, echo).invoke({"messages": [HumanMessage("hi")]}, thread())
    assert [message["content"] for message in store.read("t").messages] == ["hi", "re: hi"]


def test_a_url_in_place_of_the_store_is_refused_without_its_password():
    with pytest.raises(waypost.UsageError, match="is not a store") as refusal:
        WaypostSaver("postgresql://me:hunter2@127.0.0.1/runs")
    assert "hunter2" not in str(refusal.value)
