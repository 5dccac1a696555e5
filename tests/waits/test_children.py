"""Child runs: side by side, with one ledger, one budget, and their holds in the parent."""

import asyncio
import json
import os
import threading

import pytest

import waypost
from support.core import kinds, results
from support.tools import reply, wait_until
from support.waits import Shop, booking, held, team
from waypost._storage.folder import DiskFull


def test_children_run_side_by_side_and_their_like_effects_are_no_repeats(store):
    shop = Shop()
    together = threading.Barrier(6, timeout=60)

    def work(task, prompt):
        together.wait()
        return booking("same", prompt)

    view = team(store, [shop.book], work, "abcdef").run("lead", goal="Go.")
    assert results(view) == ["same is booked"] * 6 and shop.log == ["book same"] * 6
    assert [store.read(id).parent_run for id in view.children] == ["lead"] * 6
    assert {run.id: run.parent_run for run in store.runs()} == {"lead": None} | dict.fromkeys(view.children, "lead")


def test_a_childs_hold_is_settled_through_its_parent_while_siblings_finish(store):
    shop = Shop(approve=lambda what: what == "b")
    lead = team(store, [shop.book], booking, "abc")
    (hold,) = held(lead.run, "lead", goal="Go.").holds
    assert sorted(shop.log) == ["book a", "book c"]
    assert hold in store.read("lead").open_calls and store.read(hold.run).goal == "b"
    store.approve("lead", hold.id)
    assert sorted(results(lead.run("lead"))) == ["a is booked", "b is booked", "c is booked"]


def test_after_a_rewind_new_children_are_held_and_a_late_fork_owns_the_old_ones(store):
    shop = Shop()
    lead = team(store, [shop.book], booking, "ab")
    first = lead.run("lead", goal="Go.")
    assert store.read(store.fork("lead")).children == first.children
    assert len(store.preview_rewind("lead", 1).effects) == 2
    store.rewind("lead", 1)
    assert [hold.status for hold in held(lead.run, "lead").holds] == ["repeat", "repeat"]
    assert len(shop.log) == 2 and set(store.read("lead").children).isdisjoint(first.children)


def test_a_parents_budget_stops_its_children(store):
    def endless(task, prompt):
        return waypost.testing.Reply(calls=[("book", {"what": f"{task}{prompt.turn}"})])

    with pytest.raises(waypost.RunPaused, match="token"):
        team(store, [Shop().book], endless, "ab").run("lead", goal="Go.", budget=waypost.Budget(tokens=20_000))
    spent = {run.id: store.read(run.id).checkpoint.input_tokens for run in store.runs()}
    assert spent["lead"] < 5000 and 15_000 < sum(spent.values()) < 30_000
    assert {run.status for run in store.runs()} == {"paused"}


def test_a_signal_for_a_child_wakes_the_family(store):
    @waypost.tool(effect="delegate")
    def ask(call: waypost.Call) -> str:
        """Have a child wait."""
        with call.child() as child:
            child.finish(child.wait_for("word"))
        return child.result

    def handler(id):
        with store.run(id) as run:
            run.finish(run.perform("ask", ask))

    store.submit("lead")
    store.work(handler, until_idle=True)
    view = store.read("lead")
    assert view.status == "sleeping" and f"for the child {view.children[0]}" in view.state_md()
    store.signal(view.children[0], "word", "yes")
    store.work(handler, until_idle=True)
    assert store.read("lead").result == "yes"


def test_async_children_run_side_by_side(store):
    async def main():
        together = asyncio.Barrier(3)

        @waypost.tool(effect="delegate")
        async def echo(call: waypost.Call, word: str) -> str:
            """Have a child say a word."""
            async with call.child(goal=word) as child:
                await together.wait()
                child.append(reply(text=word))
            return child.answer

        async with waypost.AsyncStore() as opened, opened.run("lead", goal="Go.") as run:
            run.append(reply(*[("echo", {"word": word}) for word in "abc"]))
            await run.advance([echo])
            return sorted(results(run))

    assert asyncio.run(main()) == ["a", "b", "c"]


def test_a_family_has_a_greatest_depth(store):
    @waypost.tool(effect="delegate")
    def deeper(call: waypost.Call) -> str:
        """Delegate again."""
        with call.child() as child:
            return child.perform("deeper", deeper)

    with store.run("lead") as run, pytest.raises(waypost.ToolFailed, match="8 levels down"):
        run.perform("deeper", deeper)
    assert len(store.runs()) == 9


def test_a_child_is_carried_on_only_by_its_parent(store):
    lead = team(store, [Shop(approve=True).book], booking, "a")
    child = held(lead.run, "lead", goal="Go.").holds[0].run
    for wrong in (store.run, store.submit, store.delete, lambda id: store.rewind(id, 1)):
        with pytest.raises(waypost.UsageError, match="lead"):
            wrong(child)


def test_cancel_and_delete_take_in_descendants(store):
    lead = team(store, [Shop(approve=True).book], booking, "ab")
    held(lead.run, "lead", goal="Go.")
    store.cancel("lead")
    assert [run.status for run in store.runs()] == ["paused"] * 3
    store.delete("lead")
    assert store.runs() == []
    store.gc()
    assert store.verify().ok and store._storage.catalog.all_runs() == []


@pytest.mark.parametrize("how", ["export", "export under another id", "copy"])
def test_a_waiting_family_carries_on_in_another_store(store, tmp_path, how):
    shop = Shop(approve=lambda what: what == "b")
    held(team(store, [shop.book], booking, "ab").run, "lead", goal="Go.")
    store.send("lead", "Thank you.")
    id = "moved" if "another" in how else "lead"
    with waypost.Store(tmp_path / "other") as other:
        if how == "copy":
            other.copy_from(os.environ["WAYPOST_STORE"])
        else:
            store.export("lead", tmp_path / "file")
            other.import_run(tmp_path / "file", id=id)
        view = other.read(id)
        assert view.undelivered == ["Thank you."] and [child.split(".")[0] for child in view.children] == [id, id]
        (hold,) = (call for call in view.open_calls if call.is_hold)
        assert hold.run in view.children
        other.approve(id, hold.id)
        assert team(other, [shop.book], booking, "ab").run(id).answer == "All done."
        assert shop.log == ["book a", "book b"] and len(other.runs()) == 3 and other.verify().ok


def test_a_json_checkpoint_of_a_workflow_is_not_taken_for_the_whole_run(store, tmp_path):
    with store.run("r") as run:
        run.step("draw", lambda: 7)
    (tmp_path / "r.json").write_text(json.dumps(store.export_checkpoint("r")))
    with pytest.raises(waypost.UsageError, match="only an archive"):
        store.import_run(tmp_path / "r.json", id="again")


def test_what_a_failed_child_did_is_held_when_the_next_child_would_repeat_it(store):
    shop = Shop()
    errors = [KeyError("boom")]

    @waypost.tool(effect="delegate")
    def arrange(call: waypost.Call) -> str:
        """Have a child book."""
        with call.child() as child:
            booked = child.perform("hotel", shop.book, what="hotel")
            if errors:
                raise errors.pop()
        return booked

    with store.run("lead") as run, pytest.raises(waypost.ToolFailed, match="boom"):
        run.perform("trip", arrange)
    with store.run("lead") as run:
        (hold,) = held(run.perform, "trip", arrange).holds
    assert hold.status == "repeat"
    store.resolve("lead", hold.id, done="as before")
    with store.run("lead") as run:
        assert run.perform("trip", arrange) == "as before"
    assert shop.log == ["book hotel"]


def test_a_childs_failure_does_not_hold_a_sibling_that_was_at_work(store):
    shop = Shop()
    together = threading.Barrier(2, timeout=60)

    def work(task, prompt):
        if not prompt.turn:
            together.wait()
        if task == "a" and prompt.turn:
            raise KeyError("boom")
        if task == "b":
            wait_until(lambda: "outcome" in kinds(store, "lead"))
        return booking(task, prompt)

    view = team(store, [shop.book], work, "ab").run("lead", goal="Go.")
    assert shop.log == ["book a", "book b"] and "child that failed" in str(view.messages)


def test_a_store_that_fails_under_a_child_does_not_fail_its_call(store):
    shop = Shop()
    errors = [DiskFull("The disk is full.")]

    def work(task, prompt):
        if prompt.turn and errors:
            raise errors.pop()
        return booking(task, prompt)

    lead = team(store, [shop.book], work, "a")
    with pytest.raises(DiskFull):
        lead.run("lead", goal="Go.")
    assert results(lead.run("lead")) == ["a is booked"] and shop.log == ["book a"]


KILLED_BEFORE_THE_COPY = """
import asyncio, os, sys, waypost
pay = waypost.tool(approve=True, name="pay", description="Pay.")(lambda: "paid")

@waypost.tool(effect="delegate")
def child(call: waypost.Call, is_idle: bool) -> None:
    "Delegate."
    try:
        with call.child() as run:
            run.wait_for("never" if is_idle else "go")
            run.perform("pay", pay)
    finally:
        if not is_idle and os.path.exists("die"):
            os.remove("die")
            os.kill(os.getpid(), 9)

async def handle(id):
    async with waypost.AsyncStore() as store, store.run(id, linger=0) as run:
        calls = [run.perform(kind, child, is_idle=kind == "idle") for kind in sys.argv[1:]]
        await asyncio.gather(*calls, return_exceptions=True)

waypost.Store().work(lambda id: asyncio.run(handle(id)), until_idle=True)
"""


@pytest.mark.parametrize("children", [["busy"], ["busy", "idle"]])
def test_a_childs_new_hold_reaches_a_parent_that_was_killed_and_then_only_opened(cli, store, tmp_path, children):
    store.submit("r")
    cli.python(KILLED_BEFORE_THE_COPY, *children)
    (waiter,) = [hold.run for hold in store.read("r").open_calls if hold.is_hold and hold.args["signal"] == "go"]
    store.signal(waiter, "go")
    (tmp_path / "die").touch()
    cli.python(KILLED_BEFORE_THE_COPY, *children, code=-9)
    store.run("r").close()
    cli.python(KILLED_BEFORE_THE_COPY, *children)
    holds = [hold.status for hold in store.read("r").open_calls if hold.is_hold]
    assert sorted(holds) == ["needs_approval", "signal"][: len(children)]
