"""An outside call that repeats one from before a handover."""

import pytest

import waypost
from support.history import call, mailer
from support.replies import DIALECTS, response
from support.tools import reply
from waypost.testing import Reply, ScriptedModel

WARNING = "exactly repeats"


def mailed_and_handed_over(store, mail):
    with store.run("r", goal="Mail.") as run:
        call(run, mail, to="ann")
        run.handover()


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("effect", ["external", "idempotent"])
def test_a_repeat_is_pointed_out_and_runs_when_it_is_made_again(store, dialect, effect):
    mail, sent = mailer(effect=effect)

    def turn(*recipients):
        with store.run("r", goal="Mail.", dialect=dialect) as run:
            run.append(response(dialect, calls=[("mail", {"to": to}) for to in recipients]))
            run.advance([mail])
            return str(run.messages[-3:])

    turn("ann")
    store.handover("r")
    turn("bob")
    store.handover("r")
    told = turn("ann", "cy", "ann")
    assert sent == ["ann", "bob", "cy"] and told.count(WARNING) == 2 and "receipt-ann" in told
    turn("ann", "cy")
    assert sent[3:] == ["ann", "cy"]
    store.handover("r")
    assert WARNING in turn("ann") and len(sent) == 5


def test_the_spelling_of_the_arguments_makes_no_difference(store):
    paid = []
    pay = waypost.tool(lambda to, amount: paid.append(amount), name="pay")
    with store.run("r", goal="Pay.") as run:
        call(run, pay, to="ann", amount=5)
        run.handover()
        call(run, pay, amount=5.0, to="ann")
        call(run, pay, amount=6, to="ann")
    assert paid == [5, 6]


def test_reads_failures_and_calls_from_code_are_not_held_up(store):
    mail, sent = mailer()
    look = waypost.tool(lambda: "seen", name="look", effect="read")

    @waypost.tool
    def refund() -> str:
        raise waypost.ToolFailed("the bank is closed")

    with store.run("r", goal="Go.") as run:
        for name in ("first", "second"):
            run.handover()
            call(run, look)
            call(run, refund)
            run.perform(name, mail, to="ann")
        assert WARNING not in str(run.messages) and sent == ["ann", "ann"]


def test_the_model_is_told_before_a_person_is_asked(store):
    mailed_and_handed_over(store, mailer()[0])
    mail, sent = mailer(approve=True)
    with store.run("r") as run:
        call(run, mail, to="ann")
        assert WARNING in run.messages[-1]["content"]
        with pytest.raises(waypost.RunWaiting) as waiting:
            call(run, mail, to="ann")
        run.approve(waiting.value.holds[0].id)
        run.advance([mail])
    assert sent == ["ann"]


def test_a_warning_crosses_a_handover_only_until_the_model_goes_on(store):
    mail, sent = mailer()
    mailed_and_handed_over(store, mail)
    with store.run("r") as run:
        call(run, mail, to="ann")
        for _ in range(2):
            run.handover()
            assert [WARNING in message["content"] for message in run.messages[2:]] == [True]
        call(run, mail, to="bob")
        run.handover()
        call(run, mail, to="ann")
    assert sent == ["ann", "bob"]


def test_an_agent_that_hands_over_at_every_turn_can_still_repeat_a_call(store):
    mail, sent = mailer()

    def script(prompt):
        if "compile_state_handover now" in str(prompt.messages[-1]["content"]):
            return Reply(calls=[("compile_state_handover", {"completed": [], "blocker": "", "next_step": "Mail."})])
        return "Done." if len(sent) == 2 else Reply(calls=[("mail", {"to": "ann"})])

    view = waypost.Agent(ScriptedModel(script), tools=[mail], store=store).run("r", goal="Twice.", handover_turns=1)
    assert view.answer == "Done." and view.recall(WARNING, kind="result")


@pytest.mark.parametrize("handovers", [0, 1])
@pytest.mark.parametrize("way", ["fork", "copy.waypost", "copy.json", "older release"])
def test_a_repeat_is_known_wherever_the_run_has_gone(store, cli, tmp_path, way, handovers):
    mail, sent = mailer()
    mailed_and_handed_over(store, mail)
    if way.startswith("copy"):
        cli("export", "r", "--out", tmp_path / way, *(["--json"] if way.endswith("json") else []))
        store.import_run(tmp_path / way, id="other")
    else:
        store.fork("r", new_id="other")
    if way == "older release":
        store._storage.db.execute("DELETE FROM marks")
    with store.run("other") as run:
        for _ in range(handovers):
            run.handover()
        call(run, mail, to="ann")
        assert WARNING in str(run.messages[3:]) and sent == ["ann"]


def test_a_damaged_archive_does_not_let_a_repeat_through(store):
    mail, sent = mailer()
    mailed_and_handed_over(store, mail)
    store._storage.db.execute("UPDATE journal SET body = x'00' WHERE at % 4294967296 < ?", (store.read("r").seq,))
    with store.run("r") as run:
        run.append(reply(("mail", {"to": "ann"}), ("mail", {"to": "bob"})))
        run.advance([mail])
    assert sent == ["ann", "bob"]
