"""What a handover keeps of the user's words, of the proposals that they answer, and of their images."""

import base64
import json
import re

import pytest

import waypost
from support.history import call
from support.replies import DIALECTS, png, response
from support.tools import reply

LOOK = waypost.tool(lambda: "seen", name="look", effect="read")
OPTIONS = "".join(
    f"Option {n}: the way of {name}. " + "It has its merits. " * 60 + "\n" for n, name in enumerate("xyz", 1)
)


def page(run):
    return next(message["content"] for message in run.messages if str(message.get("content")).startswith("# STATE"))


def fenced_messages(text):
    return re.findall(r"^```\n(.*?)\n```$", text.partition("## User messages")[2], re.DOTALL | re.MULTILINE)


def talk(run, messages, dialect="openai"):
    for message in messages:
        run.append({"role": "user", "content": message}, response(dialect, "Done, and the tests pass."))


def numbered(count, length=60):
    return [f"Message {n}: ".ljust(length, "w") for n in range(count)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_all_words_that_fit_a_tenth_of_the_window_cross_every_handover_once_and_in_order(store, dialect):
    messages = [*numbered(300, 160), 'é "x"\n' * 4500]
    assert 79_000 < len("".join(messages).encode()) < 80_000
    with store.run("r", goal="Go.", dialect=dialect, context_window=200_000) as run:
        for start in range(0, 301, 100):
            talk(run, messages[start : start + 100], dialect)
            run.handover()
        assert fenced_messages(page(run)) == messages and "more: recall" not in page(run)


def test_an_owner_that_is_given_no_window_keeps_to_the_runs(store):
    with store.run("r", goal="Go.", context_window=400_000) as run:
        talk(run, numbered(200, 600))
    assert fenced_messages(store.read("r").state_md()) == numbered(200, 600)
    store.handover("r")
    assert fenced_messages(page(store.read("r"))) == numbered(200, 600)


def test_a_run_that_was_never_given_a_window_goes_by_its_model(store):
    with store.run("r", goal="Go.") as run:
        talk(run, numbered(100, 600))
        run.append(response("openai", "Done.", model="gpt-5"))
        run.handover()
        assert fenced_messages(page(run)) == numbered(100, 600)


def test_long_text_is_cut_before_any_short_message_goes(store):
    short = numbered(40)
    pastes = [f"Start {n}. " + "log line\n" * 3000 + f"End {n}." for n in range(20)]
    with store.run("r", goal="Go.", context_window=32_000) as run:
        for n, paste in enumerate(pastes):
            talk(run, [short[2 * n], paste, short[2 * n + 1]])
            run.handover()
        shown = fenced_messages(page(run))
    assert [text for text in shown if text.startswith("Message")] == short and len("".join(shown)) <= 12_800
    for n, text in enumerate(shown[1::3]):
        assert text.startswith(f"Start {n}.") and text.endswith(f"End {n}.")
        assert store.read("r").recall(re.search(r"recall (#\d+)", text)[1])[0].text == pastes[n]


def test_the_page_counts_what_it_leaves_out_and_a_larger_window_brings_it_back(store):
    messages = numbered(300, 100)
    with store.run("r", goal="Go.", context_window=32_000) as run:
        for start in range(0, 300, 100):
            talk(run, messages[start : start + 100])
            run.handover()
        shown = fenced_messages(page(run))
        assert len(shown) == 128 and '(172 more: recall with kind="user"' in page(run)
        assert shown == messages[:64] + messages[-64:]
    with store.run("r", context_window=200_000) as run:
        run.handover()
        assert fenced_messages(page(run)) == messages and "more: recall" not in page(run)


def test_an_unanswered_message_is_not_doubled_by_handovers_in_a_row(store):
    with store.run("r", goal="Go.", context_window=200_000) as run:
        run.append(reply(text="Shall I?"))
        run.send("Yes.")
        run.send("Gently.")
        for _ in range(3):
            run.handover()
            assert [message["content"] for message in run.messages[2:]] == ["Yes.", "Gently."]
            assert fenced_messages(page(run)) == ["Yes."]
        run.append(reply(text="Done."))
        run.handover()
        assert fenced_messages(page(run)) == ["Yes.", "Gently."]


def test_few_words_restart_within_3000_tokens_however_much_else_there_is(store):
    with store.run("r", goal="Go.", context_window=1_000_000) as run:
        for n in range(25):
            run.working.decide(f"Decision {n} " + "long " * 100)
            run.append(reply(text=OPTIONS * 3))
            run.send("Option 2, please, and go on with it.")
        run.append(reply(text=OPTIONS))
        run.handover()
        assert len(json.dumps(run.messages)) // 4 <= 3000 and len(fenced_messages(page(run))) == 25


def test_a_long_system_prompt_leaves_the_words_less_room(store):
    with store.run("r", goal="Go.", system="word " * 21_000, dialect="openai", context_window=40_000) as run:
        talk(run, numbered(150, 100))
        run.handover()
        assert len(json.dumps(run.request())) // 4 < 40_000 * 0.75 and "more: recall" in page(run)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("way", ["plain", "beside a call", "then a question", "by tool", "across a handover"])
def test_a_short_answer_comes_with_its_proposal(store, dialect, way):
    with store.run("r", goal="Go.", dialect=dialect, context_window=200_000) as run:
        calls = {"beside a call": [("look", {})], "then a question": [("look", {})]}
        calls["by tool"] = [("ask_user", {"question": "Which?"})]
        run.append(response(dialect, OPTIONS, calls.get(way, ())))
        if way == "by tool":
            with pytest.raises(waypost.RunWaiting):
                run.advance(run.working.tools)
        else:
            run.advance([LOOK])
        if way == "then a question":
            run.append(response(dialect, "Which shall it be?"))
        if way == "across a handover":
            run.handover()
            assert "the way of y" in page(run)
        run.send("Yes, option 2")
        for _ in range(2):
            run.append(response(dialect, calls=[("look", {})]))
            run.advance([LOOK])
            run.handover()
            assert re.search(r'after the model \w+ "Option 1.*way of y.*way of z.*":\n```\nYes, option 2\n', page(run))


def test_a_proposal_that_is_cut_keeps_the_chosen_option_and_its_number(store):
    with store.run("r", goal="Go.", context_window=200_000) as run:
        for answer in ["The second.", *["Take 3."] * 10]:
            run.append(reply(text=OPTIONS))
            run.send(answer)
        run.handover()
        label = next(line for line in page(run).splitlines() if line.startswith("#3 "))
    assert "follows the model's #2" in label and "way of y" in label and "way of z" not in label


def test_what_the_model_said_long_before_is_not_taken_for_the_proposal(store):
    with store.run("r", goal="Go.") as run:
        run.append(reply(("look", {}), text="Let me look."))
        run.advance([LOOK])
        for _ in range(4):
            call(run, LOOK)
        run.send("Stop.")
    assert store.read("r").state_data()["user_messages"] == [{"ref": "#12", "text": "Stop.", "whole": True}]


def test_a_page_with_cuts_and_proposals_starts_a_run(store, tmp_path, monkeypatch):
    monkeypatch.setattr("waypost._context.state_parser.warn", lambda _: None)
    with store.run("r", goal="Go.", context_window=32_000) as run:
        talk(run, ["Start. " + "log " * 9000 + "End."])
        run.append(reply(text=OPTIONS * 4))
        run.send("Option 2.")
        run.handover()
        (tmp_path / "STATE.md").write_text(page(run))
    store.run("new", start_from=tmp_path / "STATE.md", context_window=200_000).close()
    data = store.read("new").state_data()
    paste, answer = data["user_messages"]
    assert paste["text"].startswith("Only the start and the end") and paste["text"].endswith("End.")
    assert "#2" not in paste["text"] and answer["text"] == "Option 2." and "way of y" in answer["answers"]
    assert (data["next_step"], data["notes"]) == ("", [])


def recalled(run, dialect, query):
    run.append(response(dialect, calls=[("recall", {"query": query})]))
    run.advance()
    return str(run.request())


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("place", ["goal", "message", "cut message"])
def test_an_image_stays_within_reach_of_another_provider_too(store, dialect, place):
    image = png()
    filler = "word " * (5000 if place == "cut message" else 1)
    given = [filler, waypost.Media(image), filler]
    with store.run("r", goal=given if place == "goal" else "Go.", dialect="anthropic", context_window=32_000) as run:
        run.send("Hello." if place == "goal" else given)
        run.append(response("anthropic", "Seen."))
        run.handover()
        run.send("Again.")
    with store.run("r", dialect=dialect, context_window=32_000) as run:
        run.handover()
        assert "To see an image" in page(run)
        ref = re.search(r"output:[0-9a-f]+", str(run.messages))[0]
        assert base64.b64encode(image).decode() in recalled(run, dialect, ref)


@pytest.mark.parametrize(
    ("dialect", "block"),
    [
        ("anthropic", {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}),
        ("anthropic", {"type": "image", "source": {"type": "file", "file_id": "file_1"}}),
        ("openai", {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
        ("openai-responses", {"type": "input_image", "file_id": "file_1"}),
    ],
)
def test_an_image_that_is_kept_elsewhere_comes_back_by_its_messages_number(store, dialect, block):
    with store.run("r", goal="Go.", dialect=dialect) as run:
        run.send(["Like this.", block])
        run.append(response(dialect, "Seen."))
        run.handover()
        assert "Like this.\n[image, attached to #2" in page(run)
        assert str(block) in recalled(run, dialect, "#2")


def test_an_image_beside_a_result_is_the_users(store):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png()).decode()}
    with store.run("r", goal="Go.") as run:
        run.append(response("anthropic", calls=[("look", {})]))
        result = {"type": "tool_result", "tool_use_id": run.messages[-1]["content"][-1]["id"], "content": "seen"}
        run.append({"role": "user", "content": [result, {"type": "image", "source": source}]})
    data = store.read("r").state_data()
    assert "stored as output:" in data["user_messages"][0]["text"] and data["last_calls"][0].endswith('"seen"')
