"""What a checkpoint holds, when one is made, and what stops a run."""

import collections
import datetime
import time

import pytest

import waypost
from support.core import Crash, call, calling, kinds, results
from support.tools import reply, wait_until
from waypost import Budget, Policy, RunPaused, UsageError, WaypostError, tool
from waypost._base.values import MAX_DEPTH
from waypost._journal import frames


@tool(effect="read")
def look():
    return "seen"


@tool
def pay():
    return "paid"


def completion(*calls):
    choice = {"message": reply(*calls, text="Hm."), "finish_reason": "stop"}
    return {"model": "m-1", "choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 20}}


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_a_checkpoint_describes_itself(store):
    trace, budget = "4bf92f3577b34da6a3ce929d0e0e4736", Budget(turns=5, tokens=1000)
    began = datetime.datetime.now(datetime.UTC)
    with store.run("r", goal="Go.", trace=f"00-{trace}-00f067aa0ba902b7-01", budget=budget, owner="a") as run:
        run.append(completion(("pay", {})))
        run.advance([pay])
    create, intent, outcome = store.log("r")
    assert [point.resume_at for point in (create, intent, outcome)] == ["model", "calls", "model"]
    assert (outcome.seq, outcome.turn, outcome.input_tokens, outcome.output_tokens) == (3, 1, 100, 20)
    assert outcome.budget_left == {"turns": 4, "tokens": 880} and outcome.trace_id == trace
    assert began <= create.time <= outcome.time <= datetime.datetime.now(datetime.UTC)
    assert outcome.versions.keys() >= {"format", "model", "tools", "policy"} and outcome.versions["model"] == "m-1"
    for owner in "ba":
        with store.run("r", owner=owner) as run:
            run.advance([pay, look])
            run.checkpoint()
    last = store.read("r").checkpoint
    assert last == store.log("r")[-1] and last.clock == {"a": 2, "b": 1} and last.trace_id == trace
    assert last.versions["tools"] != outcome.versions["tools"]


def test_an_exception_drops_what_is_staged_and_records_why(store):
    with pytest.raises(KeyError), store.run("r", goal="Go.") as run:
        run.state["kept"] = 1
        run.checkpoint()
        run.state["lost"] = 1
        run.append(reply(text="lost"))
        raise KeyError("the cause")
    view = store.read("r")
    assert (view.status, view.state, len(view.messages)) == ("failed", {"kept": 1}, 1)
    assert view.checkpoint.reason == "KeyError: 'the cause'"
    assert [run.id for run in store.runs(status="failed")] == ["r"]


def test_a_closed_run_takes_nothing(store):
    with store.run("r") as run:
        pass
    for use in (run.checkpoint, run.advance, lambda: run.append(reply(text="x")), lambda: run.send("x")):
        with pytest.raises(UsageError, match="closed"):
            use()


def test_the_goal_is_fixed_and_the_system_prompt_is_not(store):
    store.run("r", goal="Go.", system="One.", dialect="anthropic").close()
    with pytest.raises(UsageError, match="has the goal 'Go"):
        store.run("r", goal="Stay.")
    with store.run("r", goal="Go.", system="Two.") as run:
        assert run.request() == {"messages": [{"role": "user", "content": "Go."}], "system": "Two."}
    assert (store.read("r", 1).system, store.read("r").system) == ("One.", "Two.")


def test_a_message_is_sent_once_and_waits_for_a_reply_in_flight(store):
    with store.run("r", goal="Go.") as run:
        run.request()
        assert run.send("Wait.", key="k") and not run.send("Wait.", key="k")
        run.append(reply(text="Gone."))
        assert run.advance()
    with store.run("r") as run:
        assert not run.send("Wait.", key="k")
        assert [message["content"] for message in run.messages] == ["Go.", "Gone.", "Wait."]
        assert run.origins == ["user", "model", "user"]


def test_labels_and_turns_name_checkpoints_and_follow_ends(store):
    with store.run("r", goal="Go.") as run:
        call(run, pay)
        seq = run.checkpoint("paid")
        call(run, pay)
    assert store.read("r", "paid").seq == store.read("r", "turn:1").seq == seq
    assert [point.seq for point in store.follow("r", after=seq)] == [seq + 1, seq + 2]
    for at in (0, -1, 99, 2**80, "unpaid", "turn:9", True, 1.0):
        with pytest.raises(UsageError):
            store.read("r", at)


class TestValues:
    @pytest.mark.parametrize(
        "value", [(1,), {1}, collections.OrderedDict(), datetime.date.min, {None: 1}, {True: 1}, 1j, print], ids=repr
    )
    def test_what_would_not_come_back_is_refused_by_its_path(self, store, value):
        with store.run("r") as run:
            run.state["plan"] = [0, {"step": value}]
            with pytest.raises(UsageError, match=r"state\['plan'\]\[1\]\['step'\]"):
                run.checkpoint()
            run.state["plan"].pop()
        assert store.read("r").state == {"plan": [0]}

    def test_nesting_up_to_the_limit_comes_back(self, store):
        with store.run("r") as run:
            run.state["deep"] = nested(MAX_DEPTH - 1)
            run.state["odd"] = "\ud800"
        assert store.read("r").state["deep"] == nested(MAX_DEPTH - 1)

    def test_deeper_or_endless_nesting_is_refused(self, store):
        (loop := []).append(loop)
        for value in (nested(MAX_DEPTH + 1), nested(100_000), loop):
            with pytest.raises(UsageError, match=f"over {MAX_DEPTH} deep"), store.run("r") as run:
                run.state["deep"] = value
            with store.run("r") as run, pytest.raises(UsageError, match=f"over {MAX_DEPTH} deep"):
                run.append({"role": "user", "content": value})

    def test_a_checkpoint_over_the_size_limit_is_refused(self, store, monkeypatch):
        monkeypatch.setattr(frames, "MAX_RECORD_BYTES", 1 << 20)
        with store.run("r") as run:
            run.state["big"] = bytes(2 << 20)
            with pytest.raises(UsageError, match="limit is 1 MB"):
                run.checkpoint()
            run.state["big"] = b"small"
        assert store.read("r").state == {"big": b"small"}

    def test_a_batch_of_messages_is_staged_whole_or_not_at_all(self, store):
        with store.run("r") as run:
            for bad in ("text", [reply(text="x")], {"role": "user", "content": {1}}, {"choices": []}):
                with pytest.raises(UsageError):
                    run.append(reply(text="fine"), bad)
            assert run.messages == []

    def test_a_small_change_to_a_large_state_stores_little(self, store):
        with store.run("r") as run:
            run.state |= {"rows": [{"n": n} for n in range(5000)], "text": "".join(map(str, range(50_000)))}
            run.checkpoint()
            run.state["rows"][2500]["n"] = -1
            run.state["rows"].append(None)
            run.state["text"] += "!"
            assert len(repr(run._session.draft.edits())) < 200


class TestVersions:
    @pytest.fixture(autouse=True)
    def saved(self, store):
        with store.run("r", state_version=2) as run:
            run.state["name"] = "a b"

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"state_version": 3}, "state version 2, and this program has state version 3"),
            ({"state_version": 4, "migrations": {2: dict}}, "migrations={3: function}"),
            ({}, "newer program"),
            ({"state_version": 3, "migrations": {2: lambda state: state["absent"]}}, "from state version 2 failed"),
            ({"state_version": 3, "migrations": {2: list}}, "gave a list"),
        ],
    )
    def test_a_change_without_a_migration_is_refused_by_name(self, store, options, words):
        with pytest.raises(WaypostError) as refusal:
            store.run("r", **options)
        assert words in str(refusal.value) and kinds(store) == ["create", "close"]
        store.run("r", state_version=2).close()

    def test_migrations_run_in_order_and_once(self, store):
        migrations = {2: lambda state: {"parts": state["name"].split()}, 3: lambda state: state["parts"].append("c")}
        for _ in range(2):
            with store.run("r", state_version=4, migrations=migrations) as run:
                assert run.state == {"parts": ["a", "b", "c"]}

    def test_a_run_in_another_format_is_refused_by_name(self, store):
        with store.run("r", state_version=2) as run:
            run._session.draft.set_version("format", "99")
            run.checkpoint()
        with pytest.raises(WaypostError, match=r"format 99.*Upgrade"):
            store.run("r", state_version=2)


class TestPolicies:
    def saved_turns(self, store, policy, *tools):
        with store.run("r", goal="Go.", policy=policy) as run:
            for each in tools:
                call(run, each)
            return [(point.kind, point.turn) for point in store.log("r", after=1)]

    def test_the_default_is_every_step(self, store):
        assert self.saved_turns(store, None, look, look) == [("step", 1), ("step", 1), ("step", 2), ("step", 2)]

    def test_every_n_turns(self, store):
        assert self.saved_turns(store, Policy(every_turns=3), *[look] * 7) == [("step", 3), ("step", 6)]
        assert len(results(store.read("r"))) == 7

    def test_no_policy_skips_the_commits_around_an_effect(self, store):
        assert self.saved_turns(store, Policy(), look, pay, look) == [("intent", 2), ("outcome", 2)]

    def test_conditions_combine(self, store):
        risky = tool(effect="read", name="risky")(look.function)
        stuck = tool(effect="read", name="stuck", timeout=0.01)(lambda: time.sleep(5))
        policy = Policy(every_turns=3, before_tools=["risky"], on_timeout=True)
        saved = self.saved_turns(store, policy, look, risky, stuck, look, look, look, look)
        assert [turn for _, turn in saved] == [2, 3, 6]

    def test_after_a_decision(self, store):
        with store.run("r", goal="Go.", policy=Policy(after_decision=True)) as run:
            call(run, look)
            assert run.seq == 1
            run.working.decide("Use the blue one.", reason="It is nearer.")
            run.advance([look])
            assert run.seq == 2

    def test_every_n_seconds(self, store):
        with store.run("r", goal="Go.", policy=Policy(every_seconds=600)) as run:
            call(run, look)
            assert run.seq == 1
            run._session.draft.saved_time -= 601
            call(run, look)
            assert run.seq == 2

    def test_a_stop_saves_the_whole_steps_that_a_policy_had_not(self, store):
        with pytest.raises(Crash), store.run("r", goal="Go.", policy=Policy()) as run:
            call(run, look)
            raise Crash
        assert results(store.read("r")) == ["seen"] and store.read("r").status == "paused"


class TestBudgets:
    def turns_until_paused(self, store, **options):
        with pytest.raises(RunPaused) as paused, store.run("r", goal="Go.", **options) as run:
            while run.advance([look]):
                run.append(completion(("look", {})))
        view = store.read("r")
        assert view.status == "paused" and len(results(view)) == view.turn
        return view.turn, str(paused.value)

    @pytest.mark.parametrize("policy", [None, Policy()])
    def test_turns_count_over_the_whole_life(self, store, policy):
        turns = [self.turns_until_paused(store, budget=Budget(turns=n), policy=policy)[0] for n in (2, 2, 5)]
        assert turns == [2, 2, 5]

    def test_tokens(self, store):
        turn, why = self.turns_until_paused(store, budget=Budget(tokens=250))
        assert turn == 3 and "250 tokens" in why

    def test_a_deadline_lets_the_running_effect_finish_and_starts_no_other(self, store):
        @tool
        def slow(call: waypost.Call):
            return wait_until(lambda: call.cancelled) and "landed"

        with pytest.raises(RunPaused, match="deadline"), store.run("r", goal="Go.", budget=Budget(seconds=600)) as run:
            run.append(reply(("slow", {}), ("pay", {})))
            run._session.draft.change_setup(deadline=time.time() + 1)
            run.advance([slow, pay])
        assert results(store.read("r")) == ["landed"]
        with store.run("r", budget=Budget(seconds=600)) as run:
            assert run.advance([slow, pay]) and results(run) == ["landed", "paid"]

    def test_pause_from_code(self, store):
        with store.run("r", goal="Go.") as run:
            run.pause("lunch")
            with pytest.raises(RunPaused, match="lunch"):
                run.advance()
            assert run.advance()

    @pytest.mark.parametrize("limit", [0, -1, "5", True, float("nan")])
    def test_a_bad_limit_is_refused(self, limit):
        for name in ("turns", "tokens", "seconds"):
            with pytest.raises(UsageError):
                Budget(**{name: limit})


def test_metadata_is_the_users_alone(store, workspace):
    mine = {"episode": 3, "framework": "mine", "command": "make"}
    agent = waypost.Agent(calling(), store=store)
    assert agent.run("r", goal="Go.", workspace=workspace, metadata=mine).metadata == mine
    assert agent.run("r", message="More.", metadata={"episode": 4}).metadata == mine | {"episode": 4}
