"""What the ready-made agent adds to a plain loop: typed answers, instructions, approvals and a stop for repeats."""

import pydantic
import pytest

import waypost
from support.core import results
from support.replies import DIALECTS, Canned, response
from waypost import Agent, RunPaused, RunWaiting, UsageError, WaypostError
from waypost.testing import Reply, ScriptedModel


class Verdict(pydantic.BaseModel):
    refund: bool
    cents: int


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_typed_answer_is_validated_and_survives_a_restart(store, dialect):
    answers = ["Yes.", '{"refund": true}', '```json\n{"refund": true, "cents": 40}\n```']
    model = Canned(dialect, *(response(dialect, text) for text in answers))
    for _ in range(2):
        assert Agent(model, output=Verdict, store=store).run("r", goal="Judge.").output == Verdict(
            refund=True, cents=40
        )
    assert len(model.requests) == 3 and "cents" in str(model.requests[0])
    assert "cents: Field required" in str(model.requests[2])
    assert store.read("r").output == {"refund": True, "cents": 40}
    assert [checkpoint.status for checkpoint in store.log("r")].count("done") == 1


def test_an_answer_that_never_fits_fails_the_run(store):
    with pytest.raises(WaypostError, match="4 answers in a row"):
        Agent(Canned("openai", response("openai", "Yes.")), output=list[int], store=store).run("r", goal="Count.")
    assert (store.read("r").status, store.read("r").output) == ("failed", None)
    with pytest.raises(UsageError, match="gives no schema"):
        Agent("openai:m", output=waypost.Store)


def test_the_providers_tools_stand_beside_ours(store):
    search = {"type": "web_search_20250305", "name": "web_search"}
    bash = {"type": "bash_20250124", "name": "bash"}
    model = Canned(
        "anthropic", response("anthropic", calls=[("bash", {"command": "ls"})]), response("anthropic", "Ok.")
    )
    tools = [bash, waypost.tool(name="bash")(lambda command: f"ran {command}")]
    view = Agent(model, tools=tools, model_options={"tools": [search]}, store=store).run("r", goal="Go.")
    offered = model.requests[0]["tools"]
    assert offered[-2:] == [bash, search] and [tool["name"] for tool in offered].count("bash") == 1
    assert "recall" in str(offered) and results(view) == ["ran ls"]


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_agents_md_is_added_to_the_system_prompt(store, workspace, system):
    model = Canned("anthropic", response("anthropic", "Done."))
    agent = Agent(model, system=system, store=store, shell="off")
    (workspace / "AGENTS.md").write_text("Use tabs.\r\n", encoding="utf-16")
    agent.run("r", goal="Go.", workspace=workspace)
    (workspace / "AGENTS.md").write_text("Use spaces.")
    assert agent.run("r", message="Again.").system == system
    first, second = (request["system"] for request in model.requests)
    assert first.startswith(system or "You are an agent") and first.endswith("Use tabs.")
    assert second == first.replace("tabs", "spaces")


def test_a_script_sees_agents_md_but_not_the_default_prompt(store, workspace):
    agent = Agent(ScriptedModel(lambda prompt: prompt.messages[0]["content"]), store=store, shell="off")
    assert agent.run("plain", goal="Go.", workspace=workspace).answer == "Go."
    (workspace / "AGENTS.md").write_text("Use tabs.")
    answer = agent.run("told", goal="Go.", workspace=workspace).answer
    assert answer.startswith("The project's instructions") and answer.endswith("Use tabs.")


def test_agents_md_cannot_lead_out_of_the_workspace(store, workspace, tmp_path):
    (tmp_path / "private").write_text("My diary.")
    (workspace / "AGENTS.md").symlink_to(tmp_path / "private")
    model = Canned("anthropic", response("anthropic", "Done."))
    events = list(Agent(model, store=store, shell="off").stream("r", goal="Go.", workspace=workspace))
    assert "diary" not in str(model.requests) and any("leads out" in event.text for event in events)


def test_approvals_are_asked_for_in_place(store):
    verdicts = [True, "Too much.", None]
    pay = waypost.tool(name="pay", approve=True)(lambda cents: f"paid {cents}")
    model = ScriptedModel([Reply(calls=[("pay", {"cents": cents}) for cents in (1, 2, 3)])])
    with pytest.raises(RunWaiting) as waiting:
        Agent(model, tools=[pay], store=store, confirm=lambda call: verdicts.pop(0)).run("r", goal="Pay.")
    paid, denied = results(store.read("r"))
    assert paid == "paid 1" and denied.endswith("Too much.") and waiting.value.holds[0].args == {"cents": 3}


def test_a_model_that_repeats_itself_is_told_and_then_paused(store):
    look = waypost.tool(effect="read", name="look")(lambda: "nothing")
    agent = Agent(ScriptedModel(lambda prompt: Reply(calls=[("look", {})])), tools=[look], store=store)
    for turns in (12, 24):
        with pytest.raises(RunPaused, match=f"same result, {turns} times"):
            agent.run("r", goal="Look.")
    messages = store.read("r").messages
    assert "same call 4 times" in messages[9]["content"] and str(messages).count("[waypost]") == 2


def test_polling_whose_result_changes_is_no_repeat(store):
    ticks = iter(range(99))
    poll = waypost.tool(effect="read", name="poll")(lambda: next(ticks))
    view = Agent(ScriptedModel([Reply(calls=[("poll", {})])] * 20), tools=[poll], store=store).run("r", goal="Wait.")
    assert view.answer == "Done." and "waypost" not in view.origins
