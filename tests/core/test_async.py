import asyncio
import signal
import threading

import pytest

import waypost
from support.core import results
from support.tools import reply, wait_until
from waypost import AsyncStore, RunWaiting, tool
from waypost.testing import ScriptedModel


def test_the_names_are_the_same():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(waypost.AsyncRun) == public(waypost.Run)
    assert public(AsyncStore) == public(waypost.Store)


def test_a_loop_with_both_kinds_of_tool_and_an_approval(workspace):
    places = []

    @tool(approve=True)
    async def pay(cents: int):
        places.append(asyncio.get_running_loop())
        return f"paid {cents}"

    @tool(effect="workspace")
    def note(call: waypost.Call):
        places.append(threading.current_thread())
        (call.workspace / "note").write_text("x")

    async def main():
        async with AsyncStore() as store:
            with pytest.raises(RunWaiting) as waiting:
                async with store.run("r", goal="Go.", workspace=workspace) as run:
                    run.append(reply(("note", {}), ("pay", {"cents": 5})))
                    await run.advance([pay, note])
            await store.approve("r", waiting.value.holds[0].id)
            async with store.run("r") as run:
                assert await run.advance([pay, note])
                assert [await run.send("More.", key="k"), await run.send("More.", key="k")] == [True, False]
                run.append(reply(text="Bye."))
                assert not await run.advance([pay, note])
            view = await store.read("r")
            assert (results(view), view.answer, view.files()) == (["Done.", "paid 5"], "Bye.", ["note"])
            assert [point async for point in store.follow("r")] == await store.log("r")
            assert places[0] is not threading.current_thread() and places[1:] == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_the_loop_runs_on_while_a_commit_waits_for_the_disk(store):
    """The commit can end only if the loop does its part meanwhile."""
    locked, released = threading.Event(), threading.Event()

    async def main():
        async with AsyncStore() as other, other.run("r") as run:
            lock = asyncio.to_thread(store._storage.db.transaction, lambda: locked.set() or released.wait(60))
            holder = asyncio.ensure_future(lock)
            await asyncio.to_thread(locked.wait)
            commit = asyncio.ensure_future(run.checkpoint())
            await asyncio.sleep(0.1)
            assert not commit.done()
            commit.cancel()
            await asyncio.sleep(0.05)
            assert not commit.done()
            released.set()
            with pytest.raises(asyncio.CancelledError):
                await commit
            assert await holder and run.seq == (await other.read("r")).seq == 2

    asyncio.run(main())


def call_once(function):
    async def main():
        async with AsyncStore() as store:
            async with store.run("r", goal="Go.") as run:
                run.append(reply((function.name, {})))
                await run.advance([function])
            return results(await store.read("r"))

    return main()


def before_a_tool_thread_starts(monkeypatch, action):
    start = threading.Thread.start

    def start_later(thread):
        if thread.name == "waypost-tool":
            action()
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_later)


def answers_of_the_loop(monkeypatch):
    """Whether the running loop answered, each time that a thread was about to start."""
    loop = asyncio.get_running_loop()
    answers = []

    def ask_the_loop():
        answered = threading.Event()
        loop.call_soon_threadsafe(answered.set)
        answers.append(answered.wait(20))

    before_a_tool_thread_starts(monkeypatch, ask_the_loop)
    return answers


def test_the_loop_runs_on_while_a_tool_waits_for_its_thread(monkeypatch):
    @tool(effect="external")
    def pay():
        return "paid"

    async def main():
        answers = answers_of_the_loop(monkeypatch)
        assert await call_once(pay) == ["paid"]
        assert answers == [True]

    asyncio.run(main())


def test_the_loop_runs_on_while_an_agent_waits_for_its_thread(monkeypatch, store):
    async def main():
        answers = answers_of_the_loop(monkeypatch)
        view = await waypost.Agent(ScriptedModel(["Done."]), store=store).arun("r", goal="Go.")
        assert view.status == "done"
        assert set(answers) == {True}

    asyncio.run(main())


def test_a_thread_that_cannot_start_fails_its_call_and_no_later_one(monkeypatch):
    refusals = [RuntimeError("can't start new thread")]

    def refuse_once():
        if refusals:
            raise refusals.pop()

    @tool(effect="read")
    def look():
        return "seen"

    before_a_tool_thread_starts(monkeypatch, refuse_once)
    asyncio.run(call_once(look))
    failed, seen = asyncio.run(call_once(look))
    assert "can't start new thread" in failed
    assert seen == "seen"


def test_what_a_plain_tool_leaves_on_its_thread_does_not_reach_the_next_call():
    mine = threading.local()

    @tool(effect="external")
    def count():
        mine.calls = getattr(mine, "calls", 0) + 1
        return f"call {mine.calls}"

    asyncio.run(call_once(count))
    assert asyncio.run(call_once(count)) == ["call 1", "call 1"]


def test_plain_tools_start_in_a_forked_child(cli):
    program = """
import asyncio, os, waypost

@waypost.tool(effect="external")
def name() -> str:
    return str(os.getpid())

async def main():
    async with waypost.AsyncStore() as store, store.run(str(os.getpid())) as run:
        print(await run.perform("name", name) == str(os.getpid()), flush=True)

asyncio.run(main())
if os.fork():
    os.wait()
else:
    asyncio.run(main())
"""
    assert cli.python(program).stdout.split() == ["True", "True"]


def test_reads_overlap_and_effects_do_not():
    async def main():
        barrier, order = asyncio.Barrier(3), []

        @tool(effect="read")
        async def meet(n: int):
            await asyncio.wait_for(barrier.wait(), 60)
            return n

        @tool
        async def act(n: int):
            order.append(n)
            await asyncio.sleep(0.01)
            order.append(n)
            return n

        async with AsyncStore() as store, store.run("r", goal="Go.") as run:
            run.append(reply(*[("meet" if n < 3 else "act", {"n": n}) for n in range(5)]))
            await run.advance([meet, act])
            assert results(run) == list("01234") and order == [3, 3, 4, 4]

    asyncio.run(main())


@pytest.mark.parametrize(("effect", "saved"), [("external", ["landed"]), ("read", [])])
def test_cancellation_waits_for_an_effect_but_not_for_a_read(store, effect, saved):
    async def main():
        inside = asyncio.Event()

        @tool(effect=effect)
        async def slow(call: waypost.Call):
            inside.set()
            while effect == "read" or not call.cancelled:
                await asyncio.sleep(0.01)
            return "landed"

        async def work():
            async with AsyncStore() as other, other.run("r", goal="Go.") as run:
                run.append(reply(("slow", {}), ("slow", {})))
                await run.advance([slow])

        task = asyncio.create_task(work())
        await inside.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    view = store.read("r")
    assert (view.status, results(view)) == ("paused", saved)
    assert {call.status for call in view.open_calls} == {"pending"}
    store.run("r").close()


def test_more_waiters_than_threads_perform_one_effect():
    payments = []

    @tool
    async def pay():
        payments.append(1)
        return len(payments)

    async def request(store):
        async with store.run("r", wait=120) as run:
            return await run.perform("refund", pay)

    async def main():
        async with AsyncStore() as store:
            return await asyncio.gather(*(request(store) for _ in range(20)))

    assert asyncio.run(main()) == [1] * 20


PROGRAM = """
import asyncio, pathlib, waypost

@waypost.tool
async def slow(call: waypost.Call):
    pathlib.Path("inside").touch()
    while not call.cancelled:
        await asyncio.sleep(0.01)
    return "landed"

async def main():
    async with waypost.AsyncStore() as store, store.run("r", goal="Go.") as run:
        run.append({"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "slow", "arguments": ""}}]})
        await run.advance([slow])
        await asyncio.sleep(600)

asyncio.run(main())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_an_async_run(store, cli, tmp_path, number):
    child = cli.start(program=("-c", PROGRAM))
    wait_until((tmp_path / "inside").exists)
    child.send_signal(number)
    assert child.wait(60) != 0
    assert (store.read("r").status, results(store.read("r"))) == ("paused", ["landed"])
