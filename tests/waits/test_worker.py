"""The embedded worker."""

import multiprocessing
import os
import signal
import threading

import pytest

import waypost
from support.tools import wait_until
from support.waits import Shop, worker
from waypost._runs.lifecycle import borrowed
from waypost.testing import Reply, ScriptedModel


def test_a_worker_calls_its_handler_only_for_the_due_runs_of_its_queue(store):
    calls = []

    def handler(id):
        calls.append(id)
        with store.run(id) as run:
            run.finish([run.metadata["n"], run.wait_for("go")])

    store.submit("a", queue="q", metadata={"n": 1})
    store.submit("b", queue="other")
    assert store.read("a").status == "queued"
    for _ in range(2):
        store.work(handler, queue="q", until_idle=True)
    assert calls == ["a"]
    store.signal("a", "go", 2)
    store.work(handler, queue="q", until_idle=True)
    store.submit("a", queue="q")
    store.work(handler, queue="q", until_idle=True)
    assert calls == ["a", "a"] and store.read("a").result == [1, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault", ["raises inside", "raises before", "returns"])
def test_five_tries_without_progress_fail_the_run_until_it_is_submitted_again(store, fault):
    calls = []

    def handler(id):
        calls.append(id)
        if fault == "raises inside":
            with store.run(id):
                raise KeyError("boom")
        if fault == "raises before":
            raise KeyError("boom")

    store.submit("r")
    store.work(handler, until_idle=True)
    view = store.read("r")
    assert (view.status, len(calls)) == ("failed", 5)
    assert ("work to do" if fault == "returns" else "boom") in view.checkpoint.reason
    store.submit("r")
    store.work(handler, until_idle=True)
    assert len(calls) == 10


def test_on_hold_is_told_and_an_approval_wakes_the_run(store):
    shop = Shop(approve=True)
    agent = waypost.Agent(ScriptedModel([Reply(calls=[("book", {"what": "hotel"})])]), tools=[shop.book], store=store)
    store.submit("r", goal="Go.")
    with worker(store, agent.run, on_hold=lambda id: store.approve(id, store.read(id).open_calls[0].id)):
        wait_until(lambda: store.read("r").status == "done")
    assert shop.log == ["book hotel"]


def test_a_message_wakes_an_agent_that_is_done_and_the_submitted_limit_stays(store):
    agent = waypost.Agent(ScriptedModel(["One.", "Two.", "Three."]), store=store)
    store.submit("r", goal="Go.", budget=waypost.Budget(turns=2))
    for text in ("More.", "Yet more."):
        store.work(agent.run, until_idle=True)
        store.send("r", text)
    store.work(agent.run, until_idle=True)
    assert (store.read("r").status, store.read("r").turn) == ("paused", 2)


def test_workers_leave_a_cancelled_run_alone_until_it_is_submitted_again(store):
    def handler(id):
        with store.run(id) as run:
            run.finish(run.wait_for("go"))

    store.submit("r")
    store.work(handler, until_idle=True)
    assert [store.cancel("r"), store.cancel("r")] == [True, False]
    store.signal("r", "go", 1)
    store.work(handler, until_idle=True)
    assert store.read("r").status == "paused"
    store.submit("r")
    store.work(handler, until_idle=True)
    assert store.read("r").result == 1


def test_a_worker_that_stops_hands_its_run_back(store):
    steps = []
    stop = threading.Event()

    def handler(id):
        with store.run(id, linger=3600) as run:
            run.step("first", lambda: steps.append("first") or stop.set())
            run.finish(run.wait_for("go", timeout=3000))

    store.submit("r")
    store.work(handler, stop=stop)
    store.signal("r", "go", "went")
    store.work(handler, until_idle=True)
    assert steps == ["first"] and store.read("r").result == "went"


def test_a_cancelled_run_can_be_refunded_by_a_rewind_and_stays_cancelled(store):
    shop = Shop()

    def handler(id):
        with store.run(id) as run:
            run.perform("charge", shop.book, what="charge")
            run.wait_for("never")

    store.submit("r")
    store.work(handler, until_idle=True)
    store.cancel("r")
    store.rewind("r", 1, undo=[shop.book])
    store.work(handler, until_idle=True)
    assert shop.log == ["book charge", "cancel charge"]


def test_submitting_again_keeps_the_queue_and_the_values_that_the_run_began_with(store):
    def handler(id):
        with store.run(id) as run:
            run.finish([run.metadata["n"], run.wait_for("go")])

    store.submit("r", queue="q", metadata={"n": 1})
    store.work(handler, queue="q", until_idle=True)
    with pytest.raises(waypost.UsageError, match="other metadata"):
        store.submit("r", metadata={"n": 2})
    store.submit("r", metadata={"n": 1})
    store.signal("r", "go", 3)
    store.work(handler, queue="q", until_idle=True)
    assert store.read("r").result == [1, 3]


@pytest.mark.parametrize("in_child", [False, True])
def test_a_run_goes_on_when_another_branch_has_settled_its_call_in_doubt(store, in_child):
    sent = []

    @waypost.tool(key=lambda: "the letter")
    def mail() -> str:
        """Send the letter."""
        sent.append("letter")
        raise OSError("the line dropped")

    @waypost.tool(effect="delegate")
    def helper(call: waypost.Call) -> str:
        """Have a child send it."""
        with call.child() as child:
            return child.perform("mail", mail)

    def handler(id):
        with store.run(id) as run:
            run.finish(run.perform("work", helper if in_child and id == "r" else mail))

    store.submit("r")
    store.work(handler, until_idle=True)
    assert store.read("r").status == "waiting"
    store.fork("r", 1, new_id="f")
    with pytest.raises(waypost.RunWaiting) as waiting:
        handler("f")
    store.resolve("f", waiting.value.holds[0].id, done="sent")

    def is_done():
        store.work(handler, until_idle=True)
        return store.read("r").status == "done"

    wait_until(is_done, "the run to wake")
    assert (store.read("r").result, sent) == ("sent", ["letter"])


def test_a_parent_that_was_killed_with_an_old_copy_of_its_childs_hold_is_woken(store):
    shop = Shop(approve=True)
    test_process = os.getpid()

    @waypost.tool(effect="delegate")
    def helper(call: waypost.Call) -> None:
        """Have a child book a hotel, and wait for word."""
        try:
            with call.child() as child:
                child.perform("book", shop.book, what="hotel")
                child.wait_for("word")
        finally:
            if os.getpid() != test_process:
                os.kill(os.getpid(), signal.SIGKILL)

    def handler(id):
        with store.run(id) as run:
            run.finish(run.perform("work", helper))

    store.submit("r")
    store.work(handler, until_idle=True)
    (hold,) = (call for call in store.read("r").open_calls if call.is_hold)
    with borrowed(store, "r", "journal"):  # so the parent's copy stays
        store.approve(hold.run, hold.id.partition("/")[2])
    killed = multiprocessing.get_context("fork").Process(target=handler, args=["r"])
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    with borrowed(store, "r", "journal"):  # so the lease no longer tells of the death
        pass
    store.work(handler, until_idle=True)
    assert [call.status for call in store.read("r").open_calls if call.is_hold] == ["signal"]
