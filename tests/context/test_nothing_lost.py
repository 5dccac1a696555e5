import pytest

import waypost
from support.history import mailer
from support.tools import reply
from waypost.testing import Reply, ScriptedModel


def started(store, tmp_path, page):
    (tmp_path / "STATE.md").write_text(page)
    store.run("new", start_from=tmp_path / "STATE.md").close()
    return store.read("new")


@pytest.mark.parametrize("by_tool", [True, False])
def test_an_answer_keeps_its_question(store, tmp_path, by_tool):
    question = "Which tables may I drop?"
    with store.run("r", goal="Tidy up.") as run:
        if by_tool:
            run.append(reply(("ask_user", {"question": question})))
            with pytest.raises(waypost.RunWaiting):
                run.advance(run.working.tools)
        else:
            run.append(reply(text=question))
        run.send("None")
        for _ in range(2):
            run.handover()
            assert f'after the model asked "{question}":\n```\nNone\n```' in run.messages[1]["content"]
    first = started(store, tmp_path, store.read("r").state_md()).state_data()["user_messages"][0]
    assert (first["text"], first["answers"]) == ("None", question)


def test_a_handover_does_not_make_an_answer_of_a_cut_off_reply(store):
    choice = {"index": 0, "finish_reason": "length", "message": {"role": "assistant", "content": "The total is"}}
    with store.run("r", goal="Add up.") as run:
        run.append({"object": "chat.completion", "choices": [choice]})
    store.handover("r")
    with store.run("r") as run:
        assert run.advance() and run.answer is None


def test_a_request_with_too_many_bytes_does_not_shrink_the_window(store):
    with store.run("r", goal="Describe it. " * 50, context_window=200_000) as run:
        run.append(reply(text="Show me."))
        run.send("Here.")
        assert run.overflowed(ValueError("413 request_too_large: Request exceeds the maximum size"))
        run.append(reply(text="Go on. " * 2000))
        run.send("More.")
        assert run.advance() and run.messages[-1]["content"] == "More." and "model" in run.origins


@pytest.mark.parametrize(
    ("typed", "mandate"),
    [
        ("Make this pass:\n```\nmake test\n```", "Make this pass:\n```\nmake test\n```"),
        ("Mend it.\n### Scope\nThe north side only.", "Mend it.\n### Scope\nThe north side only."),
        ("Mend it.\n---", "Mend it."),
        ("Mend it.\nNorth side only.\n---", "Mend it.\nNorth side only."),
    ],
)
def test_a_typed_mandate_is_whole(store, tmp_path, typed, mandate):
    assert started(store, tmp_path, f"## Mandate\n{typed}\n").state_data()["mandate"] == mandate


def test_rules_under_subheadings_are_rules_and_a_bare_heading_is_a_note(store, tmp_path):
    page = "## Mandate\nMend.\n## Rules\n- Use oak.\n### Never\n- dig\n## Mind the dog\n"
    data = started(store, tmp_path, page).state_data()
    assert (data["rules"], data["notes"]) == (["Use oak.", "Never: dig"], ["Mind the dog"])


@pytest.mark.parametrize(("heading", "kind"), [("Notes", "extra"), ("User messages", "user"), ("Next step", "next")])
def test_typed_text_too_long_for_the_page_can_be_recalled_whole(store, tmp_path, heading, kind):
    text = "word " * 3000 + "end"
    view = started(store, tmp_path, f"## Mandate\nMend.\n## {heading}\n{text}\n")
    hit = view.recall("", kind=kind)[0]
    assert [whole.text for whole in view.recall(hit.ref)] == [text]


def test_a_page_that_points_into_its_old_run_says_so(store, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("waypost._context.state_parser.warn", warnings.append)
    with store.run("r", goal="Go.") as run:
        run.send("word " * 3000)
    (message,) = started(store, tmp_path, store.read("r").state_md()).state_data()["user_messages"]
    assert message["text"].startswith("Only the start") and "cannot reach the old run" in warnings[0]


def test_a_trial_is_not_given_the_real_folder_by_way_of_a_link(tmp_path):
    import threading

    from waypost.testing._scratch import Scratch

    (real := tmp_path.resolve() / "real").mkdir()
    (tmp_path / "link").symlink_to(real)
    scratch = Scratch(tmp_path / "trial", real, real, threading.Event())
    assert scratch.run("first", ["touch", str(tmp_path / "link/made")], {}, None) == 0
    assert (scratch.folder / "made").exists() and not (real / "made").exists()


def test_an_unread_notice_outlasts_handovers_in_a_row(store, workspace):
    store.run("r", goal="Go.", workspace=workspace).close()
    (workspace / "theirs").write_text("x")
    with store.run("r") as run:
        run.advance()
        for _ in range(3):
            run.handover()
            assert run.origins == ["user", "waypost", "waypost"] and "someone else" in run.messages[-1]["content"]


def test_an_answer_is_never_given_to_a_question_that_the_user_did_not_see(store):
    with store.run("r", goal="Tidy up.") as run:
        run.append(reply(("ask_user", {"question": "Tabs?"}), ("ask_user", {"question": "Delete the backups?"})))
        with pytest.raises(waypost.RunWaiting, match="Tabs"):
            run.advance(run.working.tools)
        run.send("Yes.")
        run.advance(run.working.tools)
    assert store.read("r").state_data()["user_messages"][0]["answers"] == "Tabs?"


def test_a_finished_run_keeps_its_last_words_for_the_answer(store):
    with store.run("r", goal="Plan it.") as run:
        run.append(reply(text="1) oak 2) ash. Which?"))
        run.handover()
        run.send("The second.")
        assert "2) ash" in run.messages[1]["content"]
        run.append(reply(("look", {})))
        run.advance()
    data = store.read("r").state_data()
    assert (data["user_messages"][0]["answers"], data["last_reply"]) == ("1) oak 2) ash. Which?", "")


def test_a_message_that_waits_behind_a_hold_is_shown_and_found(store, cli):
    with store.run("r", goal="Pay.") as run:
        run.append(reply(("pay", {})))
        run.send("Never touch PAYOUTS.")
    assert all("PAYOUTS" in cli(*words).stdout for words in (["state", "r"], ["show", "r"], ["recall", "r", "payouts"]))


def test_every_pointer_to_a_long_message_leads_to_it(store):
    with store.run("r", goal="Go.") as run:
        run.send(long := "word " * 2000)
        run.handover()
        run.append(reply(text="Noted."))
    (message,) = store.read("r").state_data()["user_messages"]
    assert not message["whole"] and store.read("r").recall(message["ref"])[0].text == long


def test_a_system_prompt_given_as_a_message_stays_one(store):
    system = {"role": "system", "content": "Be brief. " * 1000}
    with store.run("r") as run:
        run.append(system, {"role": "user", "content": "Hello."})
        for _ in range(2):
            run.append(reply(text="Hi."))
            run.handover()
            assert run.messages[0] == system and "Be brief" not in str(run.messages[1:])


def test_shell_commands_do_not_crowd_out_other_effects(store, workspace):
    mail, _ = mailer()
    model = ScriptedModel([Reply(calls=[("mail", {"to": "ann"}), *[("shell", {"command": ": " + "x" * 200})] * 62])])
    view = waypost.Agent(model, tools=[mail], store=store, shell="allow").run("r", goal="Go.", workspace=workspace)
    assert "receipt-ann" in view.state_md()
    store.rewind("r", 1)
    with store.run("r") as run:
        run.advance()
        commands, actions = (message["content"] for message in run.messages[-2:])
        assert "receipt-ann" in actions and "32 of shell" in commands
