"""A hold or a pause that is raised inside a tool reaches whoever drives the run."""

import asyncio

import pytest

import waypost
from support.core import call, results, resumed
from support.tools import reply
from waypost import RunPaused, RunWaiting, tool

HALTS = [RunWaiting("child", []), RunPaused("Run child is paused.")]


def raising(error, **options):
    def act():
        raise error

    return tool(**options)(act)


@pytest.mark.parametrize("halt", HALTS)
@pytest.mark.parametrize("effect", ["read", "workspace", "idempotent", "external"])
@pytest.mark.parametrize("timeout", [None, 60])
def test_it_gets_out_of_every_class(store, halt, effect, timeout):
    with pytest.raises(type(halt)), store.run("r", goal="Go.") as run:
        call(run, raising(halt, effect=effect, timeout=timeout))
    view = store.read("r")
    assert (view.status, results(view), len(view.open_calls)) == ("paused", [], 1)


@pytest.mark.parametrize("halt", HALTS)
def test_it_gets_out_of_a_task_group_and_a_wrapper(store, halt):
    async def child():
        raise RuntimeError("the sub-agent stopped") from halt

    @tool(effect="read")
    async def act():
        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    with pytest.raises(type(halt)), store.run("r", goal="Go.") as run:
        call(run, act)


@pytest.mark.parametrize("role", ["approve", "key"])
def test_it_gets_out_of_a_hook(store, role):
    def hook():
        raise RunPaused("Not now.")

    with pytest.raises(RunPaused), store.run("r", goal="Go.") as run:
        call(run, tool(name="act", **{role: hook})(lambda: "acted"))


def test_a_read_goes_on_once_its_sub_agent_may(store):
    buy = tool(name="buy", approve=True)(lambda: "bought")
    looks = []
    look = tool(name="look", effect="read")(lambda: looks.append(1) or "seen")

    @tool(effect="read")
    def delegate():
        with store.run("child", goal="Buy.") as child:
            if not child.turn:
                child.append(reply(("buy", {})))
            child.advance([buy])
            return results(child)[-1]

    with pytest.raises(RunWaiting) as waiting, store.run("r", goal="Go.", policy=waypost.Policy()) as run:
        run.append(reply(("delegate", {}), ("look", {})))
        run.advance([delegate, look])
    store.approve(waiting.value.run, waiting.value.holds[0].id)
    resumed(store, delegate, look)
    assert sorted(results(store.read("r"))) == ["bought", "seen"] and looks == [1]
