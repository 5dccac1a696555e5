"""Python as it is used: forks, threads, subclasses, exits and event loops."""

import asyncio
import contextlib
import gc
import sys
import threading

import pytest

import waypost
from support.core import call
from support.tools import reply
from waypost import RunWaiting, tool
from waypost._runs.access import session_of
from waypost._runs.folder import restore as folder_restore
from waypost._runs.handover import commit as handover_commit
from waypost._runs.handover import working as working_notes

FORKING = """
import os, sys, waypost

def child_exits(code):
    pid = os.fork()
    if not pid:
        try:
            run.checkpoint()
        except waypost.UsageError as error:
            print("stays with the parent" in str(error), flush=True)
        sys.exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

os.mkdir("work")
with waypost.Store() as store, store.run("r", workspace="work") as run:
    run.state["n"] = 1
    print(child_exits(0), flush=True)
    print(run.perform("x", waypost.tool(child_exits), code=3), flush=True)
    run.state["n"] = 2
"""


def test_a_forked_child_leaves_the_run_to_its_parent(store, cli):
    assert cli.python(FORKING).stdout.split() == ["True", "0", "True", "3"]
    assert store.read("r").state == {"n": 2}
    assert [checkpoint.kind for checkpoint in store.log("r")] == ["create", "intent", "outcome", "close"]


def test_a_thread_may_change_the_state_during_commits(store):
    stop = threading.Event()

    def churn():
        count = 0
        while not stop.wait(0.0001):
            count += 1
            run.state[count] = run.state["inner"][count] = count
            run.state["fresh"] = fresh = dict.fromkeys(range(2000), 1)
            fresh[-count] = 1
            del run.state["rows"][: 500 * (count % 2)]
            run.state["rows"] += [[count]] * 250

    interval = sys.getswitchinterval()
    with store.run("r") as run:
        run.state |= {"inner": dict.fromkeys(map(str, range(5000)), 0), "rows": [[0]] * 2000}
        run.state |= dict.fromkeys(map(str, range(5000)), 0)
        thread = threading.Thread(target=churn)
        sys.setswitchinterval(1e-5)
        thread.start()
        try:
            for _ in range(20):
                run.checkpoint()
        finally:
            stop.set()
            thread.join()
            sys.setswitchinterval(interval)
    assert store.read("r").state == run.state


def test_an_override_that_calls_super_keeps_its_own_rules(store):
    class Payments:
        @tool
        def pay(self, amount: int):
            return "paid"

    class Careful(Payments):
        @tool(approve=lambda amount: amount > 100)
        def pay(self, amount: int):
            return super().pay(amount)

    service = Careful()
    with store.run("r", goal="Go.") as run:
        assert call(run, service.pay, amount=5) == "paid" and service.pay is service.pay
        with pytest.raises(RunWaiting):
            call(run, service.pay, amount=5000)


@pytest.mark.parametrize(("code", "state"), [(0, {"n": 1}), (None, {"n": 1}), (1, {})])
def test_an_exit_ends_an_async_run_as_it_does_a_sync_one(store, code, state):
    async def main():
        async with waypost.AsyncStore() as opened, opened.run("r") as run:
            run.state["n"] = 1
            sys.exit(code)

    with pytest.raises(SystemExit):
        asyncio.run(main())
    assert store.read("r").state == state


def test_overlapping_reads_leave_the_collector_on(store):
    store.run("r").close()
    paused = threading.Event()
    looked = threading.Event()
    first_done = threading.Event()

    def read(after, announce, wait_for):
        def switch(frame, event, function):
            if event == "c_return" and function is after:
                announce.set()
                wait_for.wait(60)

        sys.setprofile(switch)
        store.read("r")

    first = threading.Thread(target=read, args=(gc.disable, paused, looked))
    second = threading.Thread(target=read, args=(gc.isenabled, looked, first_done))
    first.start()
    paused.wait(60)
    second.start()
    first.join()
    first_done.set()
    second.join()
    assert looked.is_set() and gc.isenabled()


@pytest.mark.parametrize(("slow", "fails"), [("snapshot", False), ("append", False), ("append", True)])
def test_the_loop_stages_work_while_a_commit_is_at_the_disk(store, workspace, monkeypatch, slow, fails):
    inside = threading.Event()
    staged = threading.Event()

    def stall(holder):
        real = getattr(holder, slow)

        def stalled(*args):
            monkeypatch.setattr(holder, slow, real)
            inside.set()
            assert staged.wait(30), "the loop is waiting for this commit"
            if fails:
                raise waypost.WaypostError("The disk is full.")
            return real(*args)

        monkeypatch.setattr(holder, slow, stalled)

    async def main():
        options = {"goal": "Go.", "workspace": workspace, "dialect": "openai"}
        async with waypost.AsyncStore() as opened, opened.run("r", **options) as run:
            session = session_of(run)
            stall(session.workspace if slow == "snapshot" else session.storage.catalog)
            sending = asyncio.create_task(run.send("More."))
            await asyncio.to_thread(inside.wait)
            assert len(run.request([tool(name="look")(lambda: "")])["messages"]) == 2
            run.append(reply(text="Done."))
            run.working.decide("Stop here.", reason="It is done.")
            run.state = {"n": 1}
            staged.set()
            (sent,) = await asyncio.gather(sending, return_exceptions=True)
            assert isinstance(sent, waypost.WaypostError) if fails else sent is True

    asyncio.run(main())
    view = store.read("r")
    assert (view.origins, view.answer, view.state) == (["user", "user", "model"], "Done.", {"n": 1})
    assert view.working.decisions == [("Stop here.", "It is done.")] and "tools" in view.checkpoint.versions


IMPORTS = """
import asyncio, sys, waypost

@waypost.tool(effect="read")
def look(order: int, tags: list[str]) -> str:
    '''Look.

    Args:
        order: Its number.
    '''

async def main():
    async with waypost.AsyncStore() as store, store.run("r", goal="Go.", dialect="openai") as run:
        before = set(sys.modules)
        run.request([look, *run.working.tools])
        run.append({"role": "assistant", "content": "Done."})
        run.working.pin("No tabs.")
        print(sorted(set(sys.modules) - before))

asyncio.run(main())
"""


def test_what_is_not_awaited_imports_nothing(cli):
    assert cli.python(IMPORTS).stdout == "[]\n"


def test_an_async_stores_location_does_not_open_it(tmp_path):
    assert waypost.AsyncStore(tmp_path / "new").location == str(tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("users", "attempts", "state"),
    [
        ({"tool"}, 2, {"tool": 1}),
        ({"thread"}, 2, {"thread": 2}),
        ({"tool", "thread"}, 1, {"tool": 1, "thread": 1}),
    ],
)
def test_a_retry_takes_back_no_other_threads_changes_to_the_state(store, users, attempts, state):
    def count(user):
        if user in users:
            run.state[user] = run.state.get(user, 0) + 1

    @tool(effect="idempotent")
    def upload():
        count("tool")
        thread = threading.Thread(target=count, args=["thread"])
        thread.start()
        thread.join()
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionResetError

    tries = []
    is_held = pytest.raises(RunWaiting, match="cannot be told from another thread's")
    with is_held if attempts == 1 else contextlib.nullcontext(), store.run("r") as run:
        run.perform("upload", upload)
    assert (len(tries), store.read("r").state) == (attempts, state)


@pytest.mark.parametrize(
    ("work", "slow", "is_after"),
    [
        ("handover", "snapshot", False),
        ("handover", "gather", False),
        ("handover", "append", False),
        ("rewind", "snapshot", False),
        ("rewind", "append", False),
        ("rewind", "restore", True),
    ],
)
def test_the_loop_stages_work_during_a_handover_or_a_rewind(store, workspace, monkeypatch, work, slow, is_after):
    inside = threading.Event()
    staged = threading.Event()

    def stall(holder):
        real = getattr(holder, slow)

        def stalled(*args):
            monkeypatch.setattr(holder, slow, real)
            inside.set()
            assert staged.wait(30), "the loop is waiting for this"
            return real(*args)

        monkeypatch.setattr(holder, slow, stalled)

    async def main():
        async with waypost.AsyncStore() as opened, opened.run("r", goal="Go.", workspace=workspace) as run:
            session = session_of(run)
            run.append(reply(text="Done."))
            (workspace / "new").write_text("new")
            modules = {"gather": handover_commit, "restore": folder_restore}
            stall((modules | {"snapshot": session.workspace, "append": session.storage.catalog})[slow])
            working = asyncio.create_task(run.handover() if work == "handover" else run.rewind(1, force=True))
            await asyncio.to_thread(inside.wait)
            run.append({"role": "user", "content": "A late word."})
            staged.set()
            await working

    asyncio.run(main())
    having_it = [each.kind for each in store.log("r") if "A late word." in str(store.read("r", each.seq).messages)]
    assert having_it, "no checkpoint has it"
    assert (store.read("r").messages[-1]["content"] == "A late word.") == (work == "handover" or is_after)


def test_an_artifact_is_hashed_off_the_loop(store, workspace, monkeypatch):
    def hash_file(path):
        threads.append(threading.current_thread())
        return real(path)

    async def main():
        async with waypost.AsyncStore() as opened, opened.run("r", workspace=workspace) as run:
            return await run.working.add_artifact_async("report")

    threads = []
    real = working_notes.hash_file
    monkeypatch.setattr(working_notes, "hash_file", hash_file)
    (workspace / "report").write_text("text")
    assert {"report": asyncio.run(main())} == store.read("r").working.artifacts
    assert threads and threading.current_thread() not in threads


def test_opening_a_store_imports_nothing_that_reads_a_run(cli):
    loaded = cli(program=("-c", "import sys, waypost; waypost.Store(); print(*sys.modules)")).stdout.split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("waypost.")}
    assert packages == {"_base", "_runs", "_storage"} and "json" not in loaded
    assert {"zstandard", "waypost._storage.maintenance"}.isdisjoint(loaded)
