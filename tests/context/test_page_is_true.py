"""STATE.md tells what is current from what is not, failure from success, and our tools from the user's."""

import pytest

import waypost
from support.history import call, mailer
from support.replies import DIALECTS, response
from support.tools import reply
from waypost.testing import Reply, ScriptedModel

HANDOVER = "compile_state_handover"
LOOK = waypost.tool(lambda: "seen", name="look", effect="read")


def section(page, heading):
    return page.partition(f"## {heading}\n")[2].partition("\n\n## ")[0].strip()


def summary(*completed):
    return (HANDOVER, {"completed": list(completed), "blocker": "No key.", "next_step": "Ask for it."})


def test_a_summary_is_current_until_work_or_the_user_overtakes_it(store, tmp_path):
    def lines(run):
        return [section(run.messages[1]["content"], name) for name in ("Current blocker", "Immediate next step")]

    with store.run("r", goal="Go.", context_window=100_000) as run:
        run.send("Hurry.")
        run.append(reply(summary(), text="Summing up."))
        run.advance()
        run.handover()
        assert lines(run) == ["- No key.", "- Ask for it."]
        call(run, LOOK)
        for _ in range(2):
            run.handover()
            assert lines(run)[0] == "- [may be out of date: written at turn 1, before later work] No key."
        run.send("Forget the key.")
        run.handover()
        assert "before later work and the user's message #" in lines(run)[1]
        (tmp_path / "STATE.md").write_text(run.messages[1]["content"])
        run.append(reply(summary()))
        run.advance()
        assert lines(run) == ["- No key.", "- Ask for it."]
    with store.run("new", start_from=tmp_path / "STATE.md") as run:
        assert lines(run)[1].startswith("- [may be out of date") and run.working.next_step == "Ask for it."


def test_the_place_in_the_plan_is_dated_until_the_model_gives_it_again(store):
    with store.run("r", goal="Go.") as run:
        run.append(reply(("update_working_state", {"plan": ["Dig", "Plant"], "position": 2}), text="Planning."))
        run.advance(run.working.tools)
        run.send("Pave it instead.")
        caveat = "[may be out of date: written at turn 1, before the user's message #4]"
        assert section(store.read("r").state_md(), "Plan") == f"1. [done] Dig\n2. [now] {caveat} Plant"
        run.append(reply(("update_working_state", {"position": 2})))
        run.advance(run.working.tools)
    assert store.read("r").state_data()["overtaken"] == []


def test_the_order_within_one_checkpoint_counts(store):
    with store.run("r", goal="Go.") as run:
        run.working.set_blocker("No key.")
        run.append({"role": "user", "content": "Here is the key."})
        run.working.set_next_step("Use it.")
    assert store.read("r").state_data()["overtaken"] == ["blocker"]
    with store.run("r") as run:
        run.working.set_blocker("No key.")  # as a restarted program's set-up would
    assert store.read("r").state_data()["overtaken"] == ["blocker"]


def test_a_message_that_comes_during_the_summary_overtakes_it(store):
    with store.run("r", goal="Go.", handover_turns=1) as run:
        call(run, LOOK)
        run.request()
        run.send("Do something else.")
        run.append(reply(summary()))
        run.advance()
        assert "before the user's latest message] Ask for it." in run.messages[1]["content"]


def test_work_without_messages_overtakes_a_next_step(store, workspace):
    mail, _ = mailer()
    for id in ("files", "effect"):
        with store.run(id, goal="Go.", workspace=workspace) as run:
            run.working.set_next_step("Do it.")
            run.checkpoint()
            assert store.read(id).state_data()["overtaken"] == []
            if id == "files":
                (workspace / "done").write_text("x")
                run.checkpoint()
            else:
                run.perform("once", mail, to="ann")
        assert store.read(id).state_data()["overtaken"] == ["next_step"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("text", ["Errors: 0, all clean", "Error: none, all clean", "[exit code 0] all clean"])
def test_failure_is_what_happened_and_not_what_the_text_looks_like(store, dialect, text):
    @waypost.tool(effect="read")
    def lint(fails: bool) -> str:
        if fails:
            raise waypost.ToolFailed("everything passed")
        return text

    claims = [{"text": "clean", "evidence": "all clean"}, {"text": "passed", "evidence": "everything passed"}]
    with store.run("r", goal="Go.", dialect=dialect, context_window=100_000) as run:
        run.append(response(dialect, calls=[("lint", {"fails": False}), ("lint", {"fails": True})]))
        run.advance([lint])
    with store.run("r", context_window=100_000) as run:
        run.append(response(dialect, calls=[summary(*claims)]))
        run.advance()
    data = store.read("r").state_data()
    assert [milestone["verified"] for milestone in data["milestones"]] == [True, False]
    assert ["failed with" in line for line in data["last_calls"]] == [False, True]


def test_a_result_that_the_program_appends_fails_only_by_its_flag(store):
    with store.run("chat", goal="Go.") as run:
        run.append(reply(("recall", {})), {"role": "tool", "tool_call_id": "call_0", "content": "Error: none"})
    with store.run("flag", goal="Go.") as run:
        run.append(response("anthropic", calls=[("look", {})]))
        id = run.messages[-1]["content"][-1]["id"]
        result = {"type": "tool_result", "tool_use_id": id, "content": "fine", "is_error": True}
        run.append({"role": "user", "content": [result]})
    assert store.read("chat").state_data()["last_calls"] == ['#3 recall {} returned "Error: none"']
    assert store.read("flag").state_data()["last_calls"] == ['#3 look {} failed with "fine"']


def test_a_command_fails_by_its_exit_code(store, workspace):
    commands = ["echo '[exit code 1]'", "echo fine; exit 3"]
    model = ScriptedModel([Reply(calls=[("shell", {"command": command}) for command in commands]), "Done."])
    view = waypost.Agent(model, store=store, shell="allow").run("r", goal="Go.", workspace=workspace)
    assert ["failed with" in line for line in view.state_data()["last_calls"]] == [False, True]


def test_a_call_that_may_have_happened_is_not_said_to_have_failed(store):
    mail, _ = mailer(on_doubt="tell")
    with store.run("r", goal="Go.") as run:
        call(run, mail, to="nowhere")
    assert "has an unknown outcome" in store.read("r").state_data()["last_calls"][0]


def test_the_markers_of_the_first_release_still_tell_its_failures_and_its_bookkeeping(store, monkeypatch):
    from waypost._journal.records import Owner

    monkeypatch.setattr("waypost._runs.session.session._next_owner", lambda *_: Owner("old", 1, {}))
    with store.run("r", goal="Go.") as run:
        run.append(reply(("a", {}), ("b", {}), ("c", {}), ("recall", {})))
        for n, text in enumerate(["Error: no", "[exit code 2]", "Errors: 0", "Nothing found."]):
            run.append({"role": "tool", "tool_call_id": f"call_{n}", "content": text})
    assert ["failed with" in line for line in store.read("r").state_data()["last_calls"]] == [True, True, False]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["recall", HANDOVER, "update_working_state", "ask_user"])
def test_a_users_tool_with_one_of_our_names_is_the_users(store, dialect, name):
    theirs = waypost.tool(lambda batch: f"batch {batch} withdrawn", name=name, effect="read")
    ours = {usual: f"waypost_{usual}" if usual == name else usual for usual in ("recall", HANDOVER)}
    with store.run("r", goal="Go.", dialect=dialect, handover_turns=1) as run:
        run.append(response(dialect, calls=[(name, {"batch": "B7"})]))
        run.advance([theirs])
        assert f"Call {ours[HANDOVER]} now" in run.messages[-1]["content"]
        run.append(response(dialect, calls=[(ours[HANDOVER], summary({"text": "x", "evidence": "B7 withdrawn"})[1])]))
        run.advance([theirs])
        page = run.messages[1]["content"]
        assert section(page, "Last calls") == f'- #3 {name} {{"batch": "B7"}} returned "batch B7 withdrawn"'
        assert "[verified] x" in page and f"`{ours['recall']}` searches" in page and "out of date" not in page
        run.append(response(dialect, calls=[(ours["recall"], {"query": "B7"})]))
        run.advance([theirs])
        assert "#2 model" in str(run.messages[3]) and "#3 result" in str(run.messages[3])


def test_an_agent_with_a_recall_of_its_own_still_reaches_its_archive(store):
    theirs = waypost.tool(lambda batch: f"batch {batch} withdrawn", name="recall")
    calls = [("recall", {"batch": "B7"}), summary(), ("waypost_recall", {"query": "withdrawn", "kind": "result"})]
    replies = iter([*(Reply(calls=[each]) for each in calls), "Done."])
    model = ScriptedModel(lambda prompt: next(replies))
    view = waypost.Agent(model, tools=[theirs], store=store).run("r", goal="Go.")
    assert "`waypost_recall` searches" in view.messages[1]["content"] and "B7 withdrawn" in str(view.messages[3])


def test_a_cost_budget_is_given_in_cents(store):
    store.run("r", goal="Go.", budget=waypost.Budget(cost=0.4)).close()
    assert "Budget left: $0.40." in store.read("r").state_md()
