"""Steps, timers, signals, retries, time limits and undo."""

import asyncio
import itertools
import time

import pytest

import waypost
from support.tools import reply
from support.waits import Shop, held


def test_a_step_runs_once_and_state_is_not_changed_twice(store):
    numbers = itertools.count(7)

    def flow():
        with store.run("r", linger=0) as run:
            run.state["count"] = run.state.get("count", 0) + 1
            drawn = run.step("draw", lambda: next(numbers))
            run.state["count"] += 10
            run.finish([drawn, run.wait_for("go")])

    for _ in range(3):
        assert held(flow).is_sleeping
    store.signal("r", "go", {"a": 1})
    flow()
    flow()
    view = store.read("r")
    assert (view.status, view.result, view.state) == ("done", [7, {"a": 1}], {"count": 11})


def test_a_deadline_is_fixed_when_first_reached_and_outlasts_a_rewind(store):
    def flow():
        with store.run("r") as run:
            run.sleep("nap", 3600)

    first = held(flow).wake_at
    assert 3590 < first.timestamp() - time.time() <= 3600
    assert held(flow).wake_at == store.read("r").wake_at == first
    assert store.read("r").status == "sleeping"
    store.rewind("r", 1)
    assert held(flow).wake_at == first


def test_a_near_deadline_is_waited_out_in_place(store):
    began = time.time()
    with store.run("r") as run:
        run.sleep("nap", 0.1)
        with pytest.raises(TimeoutError):
            run.wait_for("never", timeout=0.05)
    assert time.time() - began >= 0.15


@pytest.mark.parametrize(("is_in_time", "result"), [(True, "paid"), (False, "late")])
def test_only_a_signal_stored_by_the_deadline_wins(store, is_in_time, result):
    def flow():
        with store.run("r", linger=0) as run:
            try:
                run.finish(run.wait_for("pay", timeout=1))
            except waypost.WaitTimedOut:
                run.finish("late")

    if is_in_time:
        store.run("r").close()
    wake_at = held(flow).wake_at.timestamp()
    if is_in_time:
        store.signal("r", "pay", "paid")
    time.sleep(max(wake_at - time.time(), 0) + 0.02)
    store.signal("r", "pay", "too late")
    flow()
    assert store.read("r").result == result


def test_signals_are_taken_oldest_first_once_for_a_key_and_again_after_a_rewind(store):
    def flow():
        with store.run("r") as run:
            return [run.wait_for(f"round {n}", signal="n") for n in range(2)]

    held(flow)
    assert [store.signal("r", "n", n, key=key) for n, key in enumerate("aab")] == [True, False, True]
    assert flow() == [0, 2]
    assert not store.signal("r", "n", 9, key="a")
    store.rewind("r", 1)
    assert flow() == [0, 2]


def test_code_that_catches_a_sleep_does_not_get_past_it(store):
    shop = Shop()
    with pytest.raises(waypost.RunWaiting), store.run("r") as run:
        held(run.sleep, "nap", 3600)
        run.perform("hotel", shop.book, what="hotel")
    assert shop.log == []


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda run: run.sleep("s", -1), "seconds"),
        (lambda run: run.sleep("s", float("nan")), "seconds"),
        (lambda run: run.wait_for("s", timeout="1"), "seconds"),
        (lambda run: run.sleep("", 1), "name"),
        (lambda run: run.sleep("taken", 1), "recorded the name"),
        (lambda run: run.step("s", 5), "function"),
        (lambda run: run.step("s", object), "step"),
        (lambda run: run.finish(object()), "result"),
        (lambda run: run.undo("u", "book"), "list of tools"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(store, wrong, words):
    with store.run("r") as run:
        run.step("taken", lambda: 1)
    with store.run("r") as run:
        seq = run.seq
        with pytest.raises(waypost.UsageError, match=words):
            wrong(run)
    assert store.read("r").seq == seq


def test_a_name_is_used_once_in_an_opening_and_none_is_new_after_the_finish(store):
    with store.run("r") as run:
        run.step("a", lambda: 1)
        with pytest.raises(waypost.UsageError, match="just used"):
            run.step("a", lambda: 2)
        run.finish()
    with store.run("r") as run:
        assert run.step("a", lambda: 3) == 1
        with pytest.raises(waypost.UsageError, match="has finished"):
            run.step("b", lambda: 4)


def test_a_tool_waits_and_is_run_again_with_its_key(store):
    keys = []

    @waypost.tool(effect="idempotent")
    def confirm(call: waypost.Call) -> str:
        """Wait for a webhook."""
        keys.append(call.key)
        return call.wait_for("hook")

    def flow():
        with store.run("r", goal="Go.") as run:
            if not run.turn:
                run.append(reply(("confirm", {})))
            run.advance([confirm])
            return run.messages[-1]["content"]

    assert [hold.status for hold in held(flow).holds] == ["signal"]
    store.signal("r", "hook", "confirmed")
    assert flow() == "confirmed"
    assert keys == [keys[0]] * 2


def test_an_external_tool_may_not_wait(store):
    @waypost.tool
    def pay(call: waypost.Call) -> str:
        """Pay."""
        return call.sleep("nap", 0)

    with store.run("r") as run:
        assert "pay is external" in held(run.perform, "p", pay).holds[0].reason


def test_a_retry_sleeps_between_attempts_and_keeps_the_key(store):
    keys = []

    @waypost.tool(effect="idempotent", retry=waypost.Retry(first_pause=0.02, longest_pause=0.05))
    def charge(call: waypost.Call) -> str:
        """Charge."""
        keys.append(call.key)
        if len(keys) < 5:
            raise ConnectionError("503")
        return "charged"

    def flow(id):
        with store.run(id, linger=0) as run:
            run.finish(run.perform("charge", charge))

    store.submit("r")
    while store.read("r").status != "done":
        assert store.read("r").status in ("queued", "sleeping")
        store.work(flow, until_idle=True)
    assert keys == [keys[0]] * 5


def test_a_retry_that_runs_out_needs_a_person(store):
    attempts = []

    @waypost.tool(effect="idempotent", retry=waypost.Retry(attempts=2, first_pause=0.01))
    def charge() -> str:
        """Charge."""
        attempts.append(1)
        raise ConnectionError("503")

    with store.run("r") as run:
        assert held(run.perform, "charge", charge).holds[0].status == "in_doubt"
    assert len(attempts) == 2


def test_an_approval_that_nobody_gives_in_time_is_denied(store):
    shop = Shop(approve=True, approve_within=0.3)

    def flow():
        with store.run("r") as run:
            run.perform("hotel", shop.book, what="hotel")

    waiting = held(flow)
    assert store.read("r").status == "waiting"
    time.sleep(max(waiting.wake_at.timestamp() - time.time(), 0) + 0.02)
    with pytest.raises(waypost.UsageError):
        store.approve("r", waiting.holds[0].id)
    with pytest.raises(waypost.ToolFailed, match="denied"):
        flow()
    assert shop.log == []


def test_a_failure_is_replayed_only_once_the_run_has_acted_on_it(store):
    attempts = []

    @waypost.tool(effect="idempotent")
    def flight() -> str:
        """Book a flight."""
        attempts.append(1)
        raise waypost.ToolFailed("full")

    for acts in (False, True, True):
        with store.run("r") as run:
            with pytest.raises(waypost.ToolFailed, match="full"):
                run.perform("flight", flight)
            if acts:
                run.step("plan b", lambda: 1)
    assert len(attempts) == 2


def test_undo_takes_effects_back_newest_first_and_a_replay_undoes_no_later_one(store):
    shop = Shop()
    mail = waypost.tool(lambda: "sent", name="mail")
    for _ in range(2):
        with store.run("r") as run:
            run.perform("hotel", shop.book, what="hotel")
            run.perform("mail", mail)
            run.perform("car", shop.book, what="car")
            report = run.undo("back", [shop.book, mail])
            run.perform("train", shop.book, what="train")
        assert [effect["args"]["what"] for effect in report.undone] == ["car", "hotel"]
        assert [effect["tool"] for effect in report.left] == ["mail"]
    assert shop.log == ["book hotel", "book car", "cancel car", "cancel hotel", "book train"]


def test_effects_that_a_rewind_has_undone_hold_no_repeat(store):
    shop = Shop()

    def flow():
        with store.run("r", goal="Go.") as run:
            run.append(reply(("book", {"what": "hotel"})))
            run.advance([shop.book])

    flow()
    store.rewind("r", 1, undo=[shop.book])
    flow()
    assert shop.log == ["book hotel", "cancel hotel", "book hotel"]


def test_an_async_workflow(store):
    shop = Shop()

    async def draw():
        return 7

    async def main():
        async with waypost.AsyncStore() as opened:

            async def flow(id):
                async with opened.run(id, linger=0) as run:
                    drawn = await run.step("draw", draw)
                    await run.perform("hotel", shop.book, what="hotel")
                    await run.sleep("nap", 0)
                    word = await run.wait_for("word")
                    await run.undo("back", [shop.book])
                    await run.finish([drawn, word])

            await opened.submit("r")
            await opened.work(flow, until_idle=True)
            await opened.signal("r", "word", "no")
            await opened.work(flow, until_idle=True)

    asyncio.run(main())
    assert store.read("r").result == [7, "no"]
    assert shop.log == ["book hotel", "cancel hotel"]


def test_undo_keeps_its_order_when_the_clock_was_set_back(store, monkeypatch):
    shop = Shop()
    clock = time.time
    with store.run("r") as run:
        run.perform("hotel", shop.book, what="hotel")
        monkeypatch.setattr(time, "time", lambda: clock() - 5)
        run.perform("car", shop.book, what="car")
        run.undo("back", [shop.book])
    assert shop.log[2:] == ["cancel car", "cancel hotel"]


def test_an_outcome_taken_from_another_branch_replays_like_any_other(store):
    shop = Shop()

    def flow():
        with store.run("r") as run:
            run.step("first", int)
            run.state["count"] = run.state.get("count", 0) + 1
            run.perform("hotel", shop.book, what="hotel")
            run.wait_for("never")

    held(flow)
    store.rewind("r", 2)
    held(flow)
    seq = store.read("r").seq
    held(flow)
    assert (store.read("r").seq, store.read("r").state, shop.log) == (seq, {"count": 1}, ["book hotel"])


@pytest.mark.parametrize("undone_by", ["a fork", "an abandoned branch"])
def test_code_does_not_go_on_in_silence_from_an_effect_that_another_branch_has_undone(store, undone_by):
    shop = Shop()

    def flow(id):
        with store.run(id) as run:
            run.perform("charge", shop.book, what="charge")
            if run.wait_for("in stock"):
                run.perform("ship", shop.book, what="ship")
            else:
                run.undo("refund", [shop.book])

    seq = held(flow, "r").seq
    other = store.fork("r") if undone_by == "a fork" else "r"
    store.signal(other, "in stock", False)
    flow(other)
    if other == "r":
        store.rewind("r", seq)
        with store.run("r") as run:
            run.wait_for("the old signal", signal="in stock")
    store.signal("r", "in stock", True)
    (hold,) = held(flow, "r").holds
    assert hold.status == "needs_approval" and "undo_book" in hold.reason
    assert shop.log == ["book charge", "cancel charge"]
    store.approve("r", hold.id)
    flow("r")
    assert shop.log[2:] == ["book ship"]


@pytest.mark.parametrize("key", [None, lambda: "the order"])
def test_a_replay_keeps_the_result_that_it_took_from_a_branch_that_has_since_undone_it(store, key):
    payments = []

    @waypost.tool(effect="idempotent", undo=lambda: None, key=key)
    def pay() -> int:
        """Pay."""
        payments.append("paid")
        return len(payments)

    def program(id):
        with store.run(id) as run:
            run.step("start", int)
            run.state["steps"] = run.state.get("steps", 0) + 1
            receipt = run.perform("pay", pay)
            run.finish([receipt, run.wait_for("word"), run.state["steps"]])

    store.run("r").close()
    store.fork("r", new_id="f")
    for id in ("r", "f"):
        with pytest.raises(waypost.RunWaiting):
            program(id)
    with store.run("r") as run:
        run.undo("refund", [pay])
    store.signal("f", "word", "go")
    program("f")
    assert (store.read("f").result, payments) == ([1, "go", 1], ["paid"])
