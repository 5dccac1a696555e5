"""Never repeated silently, never dropped silently."""

import asyncio
import contextlib
import signal
import threading
from typing import Annotated

import pydantic
import pytest

import waypost
from support.core import Crash, call, crash_in, kinds, results, resumed
from support.tools import reply, wait_until
from waypost import RunWaiting, ToolFailed, UsageError, tool


def flaky(*failures, **options):
    """A tool `act` that writes a line, then meets each failure in turn. Also gives the keys of its attempts."""
    attempts = []

    def act(call: waypost.Call, order: str = "7"):
        attempts.append(call.key)
        if call.workspace:
            with open(call.workspace / "lines", "a") as lines:
                lines.write("line\n")
        if len(attempts) <= len(failures):
            raise failures[len(attempts) - 1]
        return f"acted on {order}"

    return tool(**options)(act), attempts


def hold_of(store, *tools, **options):
    with pytest.raises(RunWaiting) as waiting:
        resumed(store, *tools, **options)
    (hold,) = waiting.value.holds
    assert store.read("r").status == "waiting" and store.read("r").open_calls == [hold]
    return hold


def held_at_once(store, act, **args):
    with pytest.raises(RunWaiting) as waiting, store.run("r", goal="Go.") as run:
        call(run, act, **args)
    return waiting.value.holds[0]


def test_a_read_runs_again(store):
    act, attempts = flaky(Crash, effect="read")
    crash_in(store, act)
    assert resumed(store, act) == "acted on 7" and len(attempts) == 2


@pytest.mark.parametrize("effect", ["workspace", "idempotent"])
def test_files_are_saved_as_found_then_put_back_and_the_key_stays(store, workspace, effect, caplog):
    act, attempts = flaky(Crash, effect=effect)
    crash_in(store, act, workspace=workspace)
    assert resumed(store, act) == "acted on 7"
    assert (workspace / "lines").read_text() == "line\n"
    assert attempts == [attempts[0]] * 2
    found = kinds(store).index("found") + 1
    assert store.read("r", found).read_file("lines") == b"line\n" and store.read("r", found + 1).files() == []
    assert "put back: lines" in caplog.text and f"r@{found}" in caplog.text


@pytest.mark.parametrize(
    ("verdict", "told", "runs"),
    [
        ({"done": "it went"}, "it went", 1),
        ({"retry": True}, "acted on 7", 2),
        ({"failed": "bounced"}, "Error: bounced", 1),
    ],
)
def test_an_external_call_is_in_doubt_until_a_person_says(store, verdict, told, runs):
    act, attempts = flaky(Crash)
    crash_in(store, act, {"order": "7"})
    hold = hold_of(store, act)
    assert hold == hold_of(store, act) and len(attempts) == 1
    assert (hold.tool, hold.args, hold.status) == ("act", {"order": "7"}, "in_doubt")
    seq = store.resolve("r", hold.id, by="the night shift", **verdict)
    assert "the night shift" in store.read("r", seq).checkpoint.reason
    assert resumed(store, act) == told and attempts == [attempts[0]] * runs


def test_a_retry_covers_one_attempt(store):
    act, attempts = flaky(Crash, Crash)
    crash_in(store, act)
    store.resolve("r", store.read("r").open_calls[0].id, retry=True)
    with pytest.raises(Crash):
        resumed(store, act)
    assert hold_of(store, act).status == "in_doubt" and len(attempts) == 2


def test_a_tool_may_tell_the_model_instead(store, workspace):
    act, attempts = flaky(Crash, on_doubt="tell")
    crash_in(store, act, workspace=workspace)
    told = resumed(store, act)
    assert "interrupted" in told and "lines" in told and len(attempts) == 1
    assert (workspace / "lines").exists()


@pytest.mark.parametrize(("found", "told", "runs"), [("seen", "seen", 1), (0, "0", 1), (None, "acted on 9", 2)])
def test_reconcile_decides(store, found, told, runs):
    asked = []
    act, attempts = flaky(Crash, reconcile=lambda order, call: asked.append((order, call.key)) or found)
    crash_in(store, act, {"order": "9"})
    assert resumed(store, act) == told and len(attempts) == runs
    assert asked == [("9", attempts[0])]


def test_a_reconcile_that_raises_leaves_the_doubt_until_it_works(store):
    answers = []
    act, attempts = flaky(Crash, reconcile=lambda: answers.pop())
    crash_in(store, act)
    assert "reconcile failed (IndexError" in hold_of(store, act).reason
    answers.append("seen")
    assert resumed(store, act) == "seen" and len(attempts) == 1


@pytest.mark.parametrize("effect", ["workspace", "idempotent", "external"])
def test_a_missing_tool_leaves_the_doubt(store, effect):
    crash_in(store, flaky(Crash, effect=effect)[0])
    assert hold_of(store).status == "in_doubt"


@pytest.mark.parametrize("now", ["read", "workspace", "idempotent"])
def test_the_class_recorded_with_the_intent_governs(store, now):
    crash_in(store, flaky(Crash)[0])
    relabelled, attempts = flaky(effect=now)
    assert hold_of(store, relabelled).status == "in_doubt" and attempts == []


@pytest.mark.parametrize(
    ("effect", "error", "told"),
    [
        ("read", ValueError("no"), "Error: ValueError: no"),
        ("workspace", OSError("no"), "Error: OSError: no"),
        ("idempotent", ToolFailed("Card declined."), "Error: Card declined."),
        ("external", ToolFailed("Card declined."), "Error: Card declined."),
    ],
)
def test_a_known_failure_goes_to_the_model(store, effect, error, told):
    act, attempts = flaky(error, effect=effect)
    with store.run("r", goal="Go.") as run:
        assert call(run, act) == told and len(attempts) == 1


def test_an_exception_is_no_proof_that_nothing_happened(store):
    act, attempts = flaky(ConnectionResetError("reset"))
    hold = held_at_once(store, act)
    assert hold.status == "in_doubt" and "ConnectionResetError" in hold.reason and len(attempts) == 1


@pytest.mark.parametrize("options", [{"effect": "idempotent"}, {"reconcile": lambda: None}])
def test_retries_keep_the_key_and_are_bounded(store, options):
    act, attempts = flaky(OSError(), OSError(), **options)
    with store.run("lucky", goal="Go.") as run:
        assert call(run, act) == "acted on 7" and attempts == [attempts[0]] * 3
    act, attempts = flaky(*[OSError()] * 9, **options)
    assert held_at_once(store, act).status == "in_doubt" and len(attempts) == 3
    assert hold_of(store, act).status == "in_doubt"
    # The next owner gives an idempotent call three more, since its service may be back.
    assert attempts == [attempts[0]] * (6 if options.get("effect") == "idempotent" else 3)


@pytest.mark.parametrize("args", [{"order": 7}, {"colour": "red"}, [1], "{not json"])
def test_bad_arguments_run_nothing(store, args):
    act, attempts = flaky()
    with store.run("r", goal="Go.") as run:
        run.append(reply(("act", args), ("absent", {})))
        assert run.advance([act])
        assert "othing was run" in results(run)[0] and "no tool 'absent'" in results(run)[1]
    assert attempts == [] and "intent" not in kinds(store)


def test_the_same_id_and_arguments_are_a_new_call(store):
    act, attempts = flaky(effect="idempotent")
    with store.run("r", goal="Go.") as run:
        call(run, act), call(run, act)
    assert len(set(attempts)) == 2
    assert kinds(store) == ["create", "intent", "outcome", "intent", "outcome"]


def test_a_finished_call_of_the_same_reply_never_reruns(store):
    first, firsts = flaky(name="first")
    second, seconds = flaky(Crash, effect="idempotent", name="second")
    with pytest.raises(Crash), store.run("r", goal="Go.") as run:
        run.append(reply(("first", {}), ("second", {}), ("first", {"order": "8"})))
        run.advance([first, second])
    assert len(firsts) == 1
    assert resumed(store, first, second) == "acted on 8" and (len(firsts), len(seconds)) == (2, 2)


def test_a_tool_sees_its_intent_on_disk_and_its_deps(store):
    @tool
    def peek(call: waypost.Call):
        view = store.read("r")
        return [view.state, [open.tool for open in view.open_calls], call.deps.name]

    with store.run("r", goal="Go.", deps=threading.current_thread()) as run:
        run.state["step"] = 1
        assert call(run, peek) == f'[{{"step": 1}}, ["peek"], "{threading.current_thread().name}"]'


def test_a_bad_state_does_not_cost_the_outcome(store):
    @tool
    def spoil():
        run.state["bad"] = object()
        return "paid"

    with pytest.raises(UsageError, match=r"state\['bad'\]"), store.run("r", goal="Go.") as run:
        call(run, spoil)
    assert results(store.read("r")) == ["paid"] and store.read("r").open_calls == []


class TestApprovals:
    def test_an_approval_outlives_restarts_and_covers_one_call(self, store):
        act, attempts = flaky(Crash, effect="idempotent", approve=True)
        hold = held_at_once(store, act)
        assert hold.status == "needs_approval" and hold == hold_of(store, act) and attempts == []
        with waypost.Store() as other:
            other.approve("r", hold.id)
        with pytest.raises(Crash):
            resumed(store, act)
        assert resumed(store, act) == "acted on 7"
        assert held_at_once(store, act).id != hold.id and len(attempts) == 2

    def test_a_denial_reaches_the_model(self, store):
        act, attempts = flaky(approve=True)
        store.deny("r", held_at_once(store, act).id, reason="Too much.")
        told = resumed(store, act)
        assert "denied" in told and "Too much." in told and attempts == []

    def test_a_predicate_chooses_and_a_broken_one_asks(self, store):
        act, attempts = flaky(approve=lambda order: int(order) > 100)
        with store.run("r", goal="Go.") as run:
            assert call(run, act, order="5") == "acted on 5"
            for order in ("500", "many"):
                with pytest.raises(RunWaiting):
                    call(run, act, order=order)
                run.deny(run.open_calls[0].id)
        assert len(attempts) == 1

    def test_a_verdict_must_fit_the_hold(self, store):
        hold = held_at_once(store, flaky(approve=True)[0])
        seq = store.read("r").seq
        for verdict in ({"done": "x"}, {"retry": True}, {}, {"retry": True, "failed": "x"}):
            with pytest.raises(UsageError):
                store.resolve("r", hold.id, **verdict)
        with pytest.raises(UsageError, match=hold.id):
            store.approve("r", "no-such-call")
        assert store.read("r").seq == seq

    def test_a_held_run_stays_waiting_when_it_is_resumed_with_new_options(self, store):
        act, _ = flaky(approve=True)
        hold = held_at_once(store, act)
        assert hold_of(store, act, system="Be brief.") == hold

    def test_a_message_waits_behind_the_hold(self, store):
        act, attempts = flaky(approve=True)
        hold = held_at_once(store, act)
        with pytest.raises(RunWaiting), store.run("r") as run:
            run.send("Any news?")
            run.advance([act])
        assert store.read("r").status == "waiting"
        store.approve("r", hold.id)
        resumed(store, act)
        told, words = [message["content"] for message in store.read("r").messages[-2:]]
        assert "Not run: the user has written" in told and words == "Any news?" and attempts == []


class TestBusinessKeys:
    def test_a_repeat_gets_the_recorded_result_across_restarts(self, store):
        act, attempts = flaky(key=lambda order: order.strip())
        for order, told in [("7", "acted on 7"), (" 7 ", "acted on 7"), ("8", "acted on 8"), ("7", "acted on 7")]:
            with store.run("r", goal="Go.") as run:
                assert call(run, act, order=order) == told
        assert len(attempts) == 2

    def test_a_known_failure_may_be_tried_again(self, store):
        act, attempts = flaky(ToolFailed("Declined."), key=lambda order: order)
        with store.run("r", goal="Go.") as run:
            assert [call(run, act) for _ in range(3)] == ["Error: Declined.", "acted on 7", "acted on 7"]
        assert len(attempts) == 2

    def test_a_resolved_result_is_the_recorded_one(self, store):
        act, attempts = flaky(Crash, key=lambda order: order)
        crash_in(store, act)
        store.resolve("r", hold_of(store, act).id, done="by hand")
        with store.run("r") as run:
            assert call(run, act) == "by hand" and len(attempts) == 1

    def test_an_unknown_outcome_is_not_run_again(self, store):
        act, attempts = flaky(OSError(), key=lambda order: order, on_doubt="tell")
        with store.run("r", goal="Go.") as run:
            assert all("did not finish" in call(run, act) for _ in range(3)) and len(attempts) == 1

    def test_a_broken_key_runs_nothing(self, store):
        act, attempts = flaky(key=lambda order: 1 / 0)
        with store.run("r", goal="Go.") as run:
            assert "key function failed" in call(run, act) and attempts == []


class TestPerform:
    def perform(self, store, act, name="refund"):
        with store.run("r") as run:
            return run.perform(name, act, order="7")

    def test_a_name_is_performed_once(self, store):
        act, attempts = flaky()
        assert [self.perform(store, act, name) for name in "aaba"] == ["acted on 7"] * 4 and len(attempts) == 2
        assert store.read("r").messages == []

    def test_a_crash_is_recovered_by_class(self, store):
        act, attempts = flaky(Crash, effect="idempotent")
        with pytest.raises(Crash):
            self.perform(store, act)
        assert self.perform(store, act) == "acted on 7" and attempts == [attempts[0]] * 2

    def held(self, store, act):
        with pytest.raises(RunWaiting) as waiting:
            self.perform(store, act)
        assert waiting.value.holds[0].args == {"order": "7"}
        return waiting.value.holds[0].id

    def test_a_doubt_is_resolved_with_a_value(self, store):
        act, attempts = flaky(OSError())
        store.resolve("r", self.held(store, act), done={"cents": 5})
        assert self.perform(store, act) == {"cents": 5} and len(attempts) == 1

    def test_a_doubt_resolved_as_failed_is_not_run_again(self, store):
        act, attempts = flaky(OSError())
        store.resolve("r", self.held(store, act), failed="Do not send it.")
        for _ in range(2):
            with pytest.raises(ToolFailed, match="Do not send it"):
                self.perform(store, act)
        assert len(attempts) == 1

    def test_a_denial_stands(self, store):
        act, attempts = flaky(approve=True)
        store.deny("r", self.held(store, act))
        for _ in range(2):
            with pytest.raises(ToolFailed, match="denied"):
                self.perform(store, act)
        assert attempts == []

    def test_inside_a_tool_that_is_run_again(self, store):
        pay, payments = flaky()
        crashes = [Crash]

        @tool(effect="idempotent")
        def outer(call: waypost.Call):
            paid = run.perform(call.key, pay)
            if crashes:
                raise crashes.pop()
            return paid

        with pytest.raises(Crash), store.run("r", goal="Go.") as run:
            call(run, outer)
        with store.run("r") as run:
            run.advance([outer])
        assert results(run) == ["acted on 7"] and len(payments) == 1

    def test_wrong_arguments_show_before_any_intent(self, store):
        with store.run("r") as run, pytest.raises(UsageError, match="colour"):
            run.perform("x", flaky()[0], colour="red")
        assert kinds(store) == ["create"]


class TestTimeLimits:
    @pytest.fixture
    def hang(self):
        def hang():
            released.wait()

        released = threading.Event()
        yield hang
        released.set()

    @pytest.mark.parametrize("effect", ["read", "workspace"])
    def test_the_model_is_told(self, store, hang, effect):
        with store.run("r", goal="Go.") as run:
            assert "time limit of 0.05 s" in call(run, tool(effect=effect, timeout=0.05)(hang))

    def test_an_external_call_that_may_yet_land_is_not_run_again(self, store, hang):
        hold = held_at_once(store, tool(timeout=0.05, reconcile=lambda: None)(hang))
        assert hold.status == "in_doubt" and kinds(store).count("intent") == 1

    @pytest.mark.parametrize("reconcile", [None, lambda: None])
    def test_its_hold_says_that_it_may_yet_land(self, store, hang, reconcile):
        hold = held_at_once(store, tool(timeout=0.05, reconcile=reconcile)(hang))
        assert "it may still be running, and can take effect until its process ends" in hold.reason

    def test_an_async_tool_is_cancelled_and_tried_again(self, store):
        keys = []

        @tool(effect="idempotent", timeout=0.3)
        async def slow(call: waypost.Call):
            keys.append(call.key)
            await asyncio.sleep(600 if len(keys) == 1 else 0)
            return "through"

        with store.run("r", goal="Go.") as run:
            assert call(run, slow) == "through" and len(keys) > 1 and len(set(keys)) == 1

    def test_a_tool_that_polls_may_still_give_its_result(self, store):
        @tool(timeout=1)
        def patient(call: waypost.Call):
            return wait_until(lambda: call.cancelled) and "half of it"

        with store.run("r", goal="Go.") as run:
            assert call(run, patient) == "half of it"


class Address(pydantic.BaseModel):
    town: str


class TestDeclaring:
    def test_the_schema_comes_from_the_signature_and_docstring(self, store):
        @tool
        def ship(call: waypost.Call, to: Address, boxes: int = 1):
            """Send boxes.

            Args:
                boxes: How many.
            """
            return Address(town=to.town * boxes)

        assert ship(None, Address(town="a"), 2).town == "aa"
        with store.run("r", goal="Go.", dialect="anthropic") as run:
            (schema,) = run.request([ship])["tools"]
        with store.run("s", goal="Go.") as run:
            assert call(run, ship, to={"town": "b"}, boxes="3") == '{"town": "bbb"}'
        assert (schema["name"], schema["description"]) == ("ship", "Send boxes.")
        assert schema["input_schema"]["required"] == ["to"] and list(schema["input_schema"]["properties"]) == [
            "to",
            "boxes",
        ]
        assert schema["input_schema"]["properties"]["boxes"] == {
            "type": "integer",
            "default": 1,
            "description": "How many.",
        }

    def test_a_method_is_a_tool(self, store):
        class Till:
            total = 0

            @tool
            def ring(self, cents: int):
                self.total += cents
                return self.total

        with store.run("r", goal="Go.") as run:
            till = Till()
            assert [call(run, till.ring, cents=5), call(run, till.ring, cents=2)] == ["5", "7"]

    @pytest.mark.parametrize(
        "options",
        [
            {"effect": "write"},
            {"timeout": 0},
            {"name": "two words"},
            {"effect": "read", "key": str},
            {"effect": "idempotent", "reconcile": str},
        ],
    )
    def test_bad_options_are_refused(self, options):
        with pytest.raises(UsageError):
            flaky(**options)

    def test_bad_lists_of_tools_are_refused(self, store):
        with store.run("r", goal="Go.") as run:
            for tools in ([print], [flaky()[0], flaky()[0]], flaky()[0]):
                with pytest.raises(UsageError):
                    run.advance(tools)


@pytest.mark.parametrize("role", ["reconcile", "approve", "key"])
def test_a_hook_that_cannot_be_called_is_refused_before_any_call(store, role):
    pay = tool(name="pay", **{role: lambda args: args["order"]})(lambda order, amount=1: "paid")
    with store.run("r", goal="Go.") as run, pytest.raises(waypost.UsageError, match=f"{role}.*'args'.*order, amount"):
        run.advance([pay])


def test_a_retry_starts_from_the_state_of_the_intent(store):
    attempts = []

    @waypost.tool(effect="idempotent")
    def charge() -> str:
        totals["charged"] += 1
        attempts.append(1)
        if len(attempts) == 1:
            raise ConnectionResetError
        return "charged"

    with store.run("r", goal="Charge.") as run:
        totals = run.state.setdefault("totals", {"charged": 0})
        run.append(reply(("charge", {})))
        run.advance([charge])
    assert len(attempts) == 2 and store.read("r").state == {"totals": {"charged": 1}}


def test_a_program_that_catches_ctrl_c_carries_on(store):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with store.run("r", goal="Go.") as run:
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            assert run.advance()
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("effect", ["idempotent", "external"])
def test_an_effect_that_the_program_never_performs_again_is_held_at_its_end(store, effect):
    act, attempts = flaky(Crash, effect=effect)

    def program():
        with store.run("r", goal="Go.") as run:
            while run.advance():
                run.append(reply(text="Done.") if run.turn else reply(("look", {})))
                run.perform(f"bill-{run.turn}", act)

    with pytest.raises(Crash):
        program()
    for _ in range(2):
        with pytest.raises(RunWaiting, match="not performed it again") as waiting:
            program()
    store.resolve("r", waiting.value.holds[0].id, done="billed by hand")
    program()
    assert len(attempts) == 2 and store.read("r").status == "done"


def test_an_effect_after_the_loop_is_carried_on_by_the_program(store):
    act, attempts = flaky(Crash, effect="idempotent")
    for failure in (pytest.raises(Crash), contextlib.nullcontext()):
        with failure, store.run("r") as run:
            run.advance()
            run.perform("last", act)
    assert attempts == [attempts[0]] * 2 and store.read("r").open_calls == []


def test_an_open_effect_of_a_finished_run_is_reported_and_can_still_be_performed(store, caplog):
    act, attempts = flaky(Crash, effect="idempotent")
    with pytest.raises(Crash), store.run("r") as run:
        run.perform("last", act)
    with store.run("r") as run:
        run.advance()
    assert "open call of act: it was interrupted" in caplog.text
    with store.run("r") as run:
        assert run.perform("last", act) == "acted on 7" and len(attempts) == 2


def test_a_name_reused_with_other_arguments_is_reported(store, caplog):
    act, attempts = flaky()
    with store.run("r") as run:
        for order, warned in [("7", False), ("7", False), ("8", True)]:
            assert run.perform("refund", act, order=order) == "acted on 7"
            assert ("other arguments" in caplog.text) == warned
    assert len(attempts) == 1


def test_an_unknown_outcome_is_not_reported_to_code_as_a_failure(store):
    with store.run("r") as run, pytest.raises(waypost.WaypostError, match="may have taken effect") as raised:
        run.perform("x", flaky(OSError(), on_doubt="tell")[0])
    assert not isinstance(raised.value, ToolFailed)


def test_a_retry_gets_the_arguments_as_the_model_gave_them(store):
    seen = []

    @tool(effect="idempotent")
    def notify(people: dict):
        seen.append(people["to"].pop(0))
        if len(seen) == 1:
            raise ConnectionResetError

    use = {"type": "tool_use", "id": "1", "name": "notify", "input": {"people": {"to": ["ann", "bob"]}}}
    with store.run("r", goal="Go.") as run:
        run.append({"role": "assistant", "content": [use]})
        run.advance([notify])
        assert seen == ["ann", "ann"] and run.messages[1]["content"] == [use]


@pytest.mark.parametrize(("answer", "held"), [(False, True), (0, False), ("", False)])
def test_false_from_reconcile_is_not_taken_for_a_result(store, answer, held):
    act, attempts = flaky(OSError(), reconcile=lambda: answer)
    with store.run("r", goal="Go.") as run:
        with pytest.raises(RunWaiting, match="returned False") if held else contextlib.nullcontext():
            call(run, act)
        assert len(attempts) == 1


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_tool_that_exits_with_an_error_has_failed(store, timeout):
    def parse():
        raise SystemExit(2)

    with store.run("r", goal="Go.") as run:
        assert "exited with 2" in call(run, tool(effect="workspace", timeout=timeout)(parse))


def test_a_validator_that_breaks_is_an_error_result(store):
    @tool
    def pay(to: Annotated[str, pydantic.AfterValidator({}.__getitem__)]):
        raise AssertionError

    with store.run("r", goal="Go.") as run:
        assert "nothing was run. KeyError" in call(run, pay, to="ann")


def test_a_child_that_a_tool_forks_can_be_ended(cli):
    program = """
import multiprocessing, time, waypost
@waypost.tool
def work():
    forking = multiprocessing.get_context("fork")
    child = forking.Process(target=lambda: (started.set(), time.sleep(60)))
    started = forking.Event()
    child.start(), started.wait(), child.terminate(), child.join()
    return child.exitcode
with waypost.Store().run("r") as run:
    print(run.perform("x", work))
"""
    assert cli.python(program).stdout == "-15\n"


def test_forgotten_effects_of_two_runs_do_not_share_a_key(store):
    act, attempts = flaky(effect="idempotent", approve=True)
    for id in ("alice", "bob"):
        with pytest.raises(RunWaiting) as waiting, store.run(id, goal="Go.") as run:
            run.perform("refund", act)
        store.approve(id, waiting.value.holds[0].id)
        with pytest.raises(RunWaiting, match="not performed it again"), store.run(id) as run:
            run.append(reply(text="Soon."))
            run.advance()
        store.resolve(id, waiting.value.holds[0].id, retry=True)
        with store.run(id) as run:
            run.perform("refund", act)
    assert len(set(attempts)) == 2


def test_an_approved_call_outlasts_an_owner_that_lacks_its_tool(store):
    act, attempts = flaky(approve=True)
    with pytest.raises(RunWaiting) as waiting, store.run("r", goal="Go.") as run:
        call(run, act)
    store.approve("r", waiting.value.holds[0].id)
    with pytest.raises(RunWaiting, match="the tools given lack it"):
        resumed(store)
    assert resumed(store, act) == "acted on 7" and len(attempts) == 1
