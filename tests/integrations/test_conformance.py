"""The rules that every loop keeps, ours or a framework's. A new adapter needs a driver in support/drivers.py.

These run in one process, with an exception where a crash would be. test_kills.py has the real kills.
"""

import contextlib
import pkgutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from agents import ModelRefusalError
from pydantic_ai.exceptions import ContentFilterError

import waypost
import waypost.integrations
from support.drivers import DRIVERS, RUN, this_call
from support.handlers import HANDLERS
from support.server import FORMS, Failure, refusing, unpaired
from support.tools import wait_until
from waypost._storage import Storage
from waypost.integrations._calls import _warn_once
from waypost.testing import Reply

# Each other module of waypost.integrations must have a driver.
WITHOUT_A_LOOP = {
    "claude_agent": "Claude Code runs its tools in another process, and the manual says that it has no ledger",
    "inspect_ai": "it is a sandbox, and each command of a sample runs in an episode",
    "mcp": "it gives tools to our own loop",
    "otel": "it only listens",
    "transcripts": "it only converts",
}


@pytest.fixture(params=DRIVERS)
def drive(request, store):
    def start(*tools, effects=None, **options):
        return DRIVERS[request.param](store, list(tools), effects or {}, **options)

    return start


def pay_then_report(prompt):
    return prompt.results[-1] if prompt.results else Reply("", [("pay", {"amount": 5})])


@pytest.fixture
def model(serve):
    return serve(pay_then_report)


def payer(*errors):
    """A tool that pays and then raises the next of `errors`, and the list of the keys that it paid with."""
    keys = []

    def pay(amount: int) -> str:
        """Pay."""
        keys.append(this_call().key)
        if len(keys) <= len(errors):
            raise errors[len(keys) - 1]
        return f"paid {amount}"

    return pay, keys


def held(drive, *tools, **options):
    with pytest.raises(waypost.RunWaiting) as waiting:
        drive(*tools, **options)
    (hold,) = waiting.value.holds
    return hold


def adapter_of(name):
    return name.partition("-")[0]


def test_every_adapter_that_runs_tools_has_a_driver():
    folder = Path(waypost.integrations.__file__).parent
    adapters = {module.name for module in pkgutil.iter_modules([folder]) if not module.name.startswith("_")}
    assert adapters - set(map(adapter_of, DRIVERS)) == WITHOUT_A_LOOP.keys()
    assert adapters - HANDLERS.keys() == WITHOUT_A_LOOP.keys()


def test_an_answered_input_makes_no_new_effect_and_no_new_request(drive, model, store):
    pay, keys = payer()
    assert [drive(pay), drive(pay)] == ["paid 5", "paid 5"]
    assert (len(keys), len(model.requests), store.read(RUN).status) == (1, 2, "done")


def test_a_finished_effect_outlives_a_failure_of_the_model(drive, serve, store):
    down = [True]
    serve(lambda prompt: Failure(401) if prompt.results and down else pay_then_report(prompt))
    pay, keys = payer()
    with pytest.raises(Exception, match="401"):
        drive(pay)
    assert store.read(RUN).status != "done"
    down.clear()
    assert (drive(pay), len(keys)) == ("paid 5", 1)


def test_an_exception_after_an_effect_is_a_doubt_until_a_person_settles_it(drive, model, store):
    pay, keys = payer(ConnectionResetError())
    hold = held(drive, pay)
    assert (hold.status, hold.tool, hold.args) == ("in_doubt", "pay", {"amount": 5})
    assert held(drive, pay).id == hold.id
    store.resolve(RUN, hold.id, done="it landed")
    assert (drive(pay), len(keys), len(model.requests)) == ("it landed", 1, 2)
    assert unpaired(store.read(RUN).messages) is None


def test_an_idempotent_call_is_tried_again_with_the_same_key(drive, model):
    pay, keys = payer(ConnectionResetError())
    assert drive(pay, effects={"pay": "idempotent"}) == "paid 5"
    assert keys == [keys[0], keys[0]]


def test_reconcile_settles_a_doubt(drive, model):
    pay, keys = payer(ConnectionResetError())
    assert drive(pay, effects={"pay": {"reconcile": lambda amount: f"found {amount}"}}) == "found 5"
    assert len(keys) == 1


def test_a_tool_that_knows_that_nothing_happened_tells_the_model(drive, model):
    pay, keys = payer(waypost.ToolFailed("No funds."))
    assert "No funds." in drive(pay)
    assert len(keys) == 1


def test_a_call_that_needs_approval_runs_only_after_it(drive, model, store):
    pay, keys = payer()
    effects = {"pay": {"approve": True}}
    hold = held(drive, pay, effects=effects)
    assert (hold.status, keys) == ("needs_approval", [])
    store.approve(RUN, hold.id)
    assert (drive(pay, effects=effects), len(keys)) == ("paid 5", 1)


@pytest.mark.parametrize("name", sorted(DRIVERS.keys() - {"loop", "Agent"}))  # those take no `effects`
def test_a_misspelt_name_in_effects_is_warned_of_once(name, model, store, caplog):
    pay, _ = payer()
    _warn_once.cache_clear()
    effects = {"Pays": {"approve": True}, "another_agents_tool": "read"}
    assert DRIVERS[name](store, [pay], effects) == "paid 5"
    (warning,) = (message for message in caplog.messages if message.startswith("effects names"))
    assert "'Pays', but the tool is called 'pay'" in warning


def test_a_name_that_is_only_like_a_declared_tools_is_not_warned_of(drive, model, caplog):
    pay, _ = payer()
    _warn_once.cache_clear()
    assert drive(pay, effects={"pay": "external", "pays": "read"}) == "paid 5"
    assert not any(message.startswith("effects names") for message in caplog.messages)


def test_a_holds_hint_is_tied_to_the_checkpoint_that_it_waits_at(drive, model, store):
    pay, _ = payer()
    for _ in range(2):
        with pytest.raises(waypost.RunWaiting) as waiting:
            drive(pay, effects={"pay": {"approve": True}})
        assert f"--seen {store.read(RUN).seq}\n" in str(waiting.value)
    store.approve(RUN, waiting.value.holds[0].id, seen=waiting.value.seq)


def test_an_approval_is_for_one_version_of_the_tool(drive, model, store):
    pay, keys = payer()
    store.approve(RUN, held(drive, pay, effects={"pay": {"approve": True, "version": "1"}}).id)
    newer = {"pay": {"version": "2"}}
    hold = held(drive, pay, effects=newer)
    assert (hold.status, keys) == ("needs_approval", [])
    assert "version '1' of its tool, not '2'" in hold.reason and held(drive, pay, effects=newer) == hold
    store.approve(RUN, hold.id)
    assert (drive(pay, effects=newer), len(keys)) == ("paid 5", 1)


def test_a_denied_call_never_runs(drive, model, store):
    pay, keys = payer()
    effects = {"pay": {"approve": True}}
    store.deny(RUN, held(drive, pay, effects=effects).id, reason="Too much.")
    assert "Too much." in drive(pay, effects=effects)
    assert keys == []


def test_a_budget_pauses_the_run_and_a_larger_one_carries_it_on(drive, model, store):
    pay, keys = payer()
    with pytest.raises(waypost.RunPaused):
        drive(pay, budget=waypost.Budget(turns=1))
    assert store.read(RUN).status == "paused"
    assert (drive(pay, budget=waypost.Budget(turns=5)), len(keys), len(model.requests)) == ("paid 5", 1, 2)


def test_after_a_rewind_a_repeat_is_held(drive, model, store):
    pay, keys = payer()
    drive(pay)
    store.rewind(RUN, "turn:0")
    assert (held(drive, pay).status, len(keys)) == ("repeat", 1)


@pytest.mark.parametrize("effect", ["read", "external"])
@pytest.mark.parametrize(
    "halt", [waypost.RunPaused("At its budget."), waypost.RunWaiting("inner", [])], ids=["pause", "hold"]
)
def test_a_hold_or_a_pause_gets_out_of_any_tool(halt, effect, drive, model, store):
    pay, keys = payer(halt)
    with pytest.raises(type(halt)):
        drive(pay, effects={"pay": effect})
    assert (len(keys), len(model.requests)) == (1, 1)
    assert store.read(RUN).status != "done"


def test_a_refusal_does_not_leave_the_run_done(drive, serve, store, monkeypatch):
    for path in ("/v1/chat/completions", "/v1/responses"):
        monkeypatch.setitem(FORMS, path, refusing(FORMS[path]))
    serve(pay_then_report)
    pay, keys = payer()
    for _ in range(2):
        with contextlib.suppress(waypost.ModelRefused, ModelRefusalError, ContentFilterError):  # LangChain raises none
            drive(pay)
        store.run(RUN).close()
        assert (store.read(RUN).status != "done", len(keys)) == (True, 1)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "handler"), [(name, handler) for name in DRIVERS for handler in HANDLERS.get(adapter_of(name), ())]
)
def test_a_doubt_and_a_pause_get_through_any_error_handler_in_any_order(name, handler, side, model, store):
    def drive(**options):
        return DRIVERS[name](store, [pay], {}, **{side: [HANDLERS[adapter_of(name)][handler]()]}, **options)

    pay, keys = payer(ConnectionResetError())
    hold = held(drive)
    assert (hold.status, len(keys), len(model.requests), store.read(RUN).status) == ("in_doubt", 1, 1, "waiting")
    assert "ConnectionResetError" in hold.reason
    store.resolve(RUN, hold.id, done="it landed")
    with pytest.raises(waypost.RunPaused):
        drive(budget=waypost.Budget(turns=1))
    assert (len(model.requests), store.read(RUN).status) == (1, "paused")
    assert (drive(), len(keys)) == ("it landed", 1)


class TestWaits:
    """A tool waits, is retried and has a child in the same way under every loop."""

    @pytest.fixture
    def skip_ahead(self, monkeypatch):
        return lambda seconds: monkeypatch.setattr(Storage, "now", lambda _: time.time() + seconds)

    SAFE = pytest.mark.parametrize("effect", ["read", "idempotent"])

    @SAFE
    def test_a_tool_sleeps_and_starts_again_with_its_key(self, effect, drive, model, store, skip_ahead):
        def pay(amount: int) -> str:
            """Pay."""
            keys.append(this_call().key)
            this_call().sleep("until morning", 3600)
            return "paid"

        keys = []
        for _ in range(2):
            assert held(drive, pay, effects={"pay": effect}).status == "timer"
            assert (store.read(RUN).status, len(keys)) == ("sleeping", 1)
        skip_ahead(3601)
        assert (drive(pay, effects={"pay": effect}), len(model.requests)) == ("paid", 2)
        assert (store.read(RUN).status, store.read(RUN).open_calls, keys) == ("done", [], [keys[0]] * 2)

    @SAFE
    def test_a_tool_cannot_catch_its_wait_and_a_worker_brings_it_the_signal(self, effect, drive, model, store):
        def pay(amount: int) -> str:
            """Pay."""
            try:
                return this_call().wait_for("cleared")
            except Exception:
                return "never mind"

        def work():
            store.work(lambda id: drive(pay, effects={"pay": effect}), until_idle=True)
            return store.read(RUN)

        store.submit(RUN)
        assert (work().status, len(model.requests)) == ("sleeping", 1)
        store.signal(RUN, "cleared", "by the bank")
        view = work()
        assert (view.status, view.answer, len(model.requests)) == ("done", "by the bank", 2)

    @SAFE
    @pytest.mark.parametrize("name", [name for name in DRIVERS if adapter_of(name) in HANDLERS])
    def test_new_input_to_a_framework_does_not_get_past_a_wait(self, name, effect, serve, store, skip_ahead):
        def pay(amount: int) -> str:
            """Pay."""
            this_call().sleep("until morning", 3600)
            return "paid"

        def drive(**options):
            return DRIVERS[name](store, [pay], {"pay": effect}, **options)

        model = serve(lambda prompt: "Hello." if "Well?" in prompt.text else pay_then_report(prompt))
        sleep = held(drive)
        assert (held(drive, text="Well?"), len(model.requests)) == (sleep, 1)
        skip_ahead(3601)
        if effect == "idempotent":  # the framework has dropped the call, which may have acted before its sleep
            doubt = held(drive, text="Well?")
            assert (doubt.status, doubt.tool) == ("in_doubt", "pay")
            store.resolve(RUN, doubt.id, failed="It had not.")
        assert (drive(text="Well?"), store.read(RUN).open_calls, store.read(RUN).status) == ("Hello.", [], "done")

    def test_an_external_tool_may_not_wait(self, drive, model):
        def pay(amount: int) -> str:
            """Pay."""
            this_call().sleep("a moment", 1)
            return "paid"

        assert "Tool pay is external, so it cannot wait" in held(drive, pay).reason

    def test_a_retry_backs_off_with_no_process(self, drive, model, store, skip_ahead):
        pay, keys = payer(ConnectionResetError())
        effects = {"pay": {"effect": "idempotent", "retry": waypost.Retry(first_pause=200)}}
        for _ in range(2):
            assert (held(drive, pay, effects=effects).status, store.read(RUN).status) == ("timer", "sleeping")
        skip_ahead(201)
        assert (drive(pay, effects=effects), keys) == ("paid 5", [keys[0]] * 2)

    def test_an_approval_that_comes_too_late_is_a_denial(self, drive, model, skip_ahead):
        pay, keys = payer()
        effects = {"pay": {"approve": True, "approve_within": 600}}
        assert held(drive, pay, effects=effects).wake_at
        skip_ahead(601)
        assert ("Nobody approved" in drive(pay, effects=effects), keys) == (True, [])

    def test_a_childs_hold_is_settled_through_its_parent(self, drive, model, store):
        transfer = waypost.tool(approve=True, name="transfer", description="Send.")(lambda: paid.append(1))

        def pay(amount: int) -> str:
            """Pay."""
            with this_call().child() as child:
                child.perform("it", transfer)
            return "paid"

        paid = []
        for _ in range(2):
            hold = held(drive, pay, effects={"pay": "delegate"})
            assert (hold.tool, [hold.run], store.read(RUN).status) == ("transfer", store.read(RUN).children, "waiting")
        store.approve(RUN, hold.id)
        assert (drive(pay, effects={"pay": "delegate"}), paid, store.read(RUN).status) == ("paid", [1], "done")

    @pytest.mark.parametrize("name", [name for name in DRIVERS if adapter_of(name) in HANDLERS])
    def test_new_input_to_a_framework_leaves_a_waiting_childs_call_in_doubt(self, name, serve, store):
        def pay(amount: int) -> str:
            """Pay."""
            with this_call().child() as child:
                return child.wait_for("cleared")

        def drive(**options):
            return DRIVERS[name](store, [pay], {"pay": "delegate"}, **options)

        serve(lambda prompt: "Hello." if "Well?" in prompt.text else pay_then_report(prompt))
        of_child = held(drive)
        with pytest.raises(waypost.RunWaiting) as waiting:
            drive(text="Well?")
        (doubt,) = [hold for hold in waiting.value.holds if hold != of_child]
        assert (doubt.tool, doubt.status, of_child in waiting.value.holds) == ("pay", "in_doubt", True)
        store.resolve(RUN, doubt.id, failed="Forget it.")
        assert (drive(text="Well?"), store.read(RUN).open_calls) == ("Hello.", [])

    def test_a_cancel_stops_the_run_before_its_next_effect(self, drive, serve, store):
        cancels = [RUN]  # one only: an Agent may pause before the reply comes, and then asks for it again

        def cancel_and_pay(prompt):
            if cancels:
                store.cancel(cancels.pop())
            return pay_then_report(prompt)

        serve(cancel_and_pay)
        pay, keys = payer()
        with pytest.raises(waypost.RunPaused, match="cancelled"):
            drive(pay)
        assert (keys, store.read(RUN).status) == ([], "paused")
        assert (drive(pay), len(keys)) == ("paid 5", 1)


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """The URL of bank_server.py, and the file of its payments."""
    payments = tmp_path_factory.mktemp("bank") / "payments"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, Path(__file__).with_name("bank_server.py"), payments, str(port)]) as server:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}/mcp", payments
        finally:
            server.kill()


@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
def test_an_mcp_error_after_an_effect_is_a_doubt(drive, serve, store, bank):
    url, payments = bank
    payments.write_text("")
    serve(lambda prompt: prompt.results[-1] if prompt.results else Reply("", [("pay", {"amount": 7})]))
    hold = held(drive, mcp=url)
    assert hold.status == "in_doubt" and "Error executing tool pay" in hold.reason
    store.resolve(RUN, hold.id, done="it landed")
    assert (drive(mcp=url), payments.read_text()) == ("it landed", "7\n")
