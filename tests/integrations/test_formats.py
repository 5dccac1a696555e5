import json

import pytest

import waypost
from support.server import unpaired
from support.tools import reply
from waypost._dialects import calls_in, results_in
from waypost.integrations.transcripts import export_transcript, import_transcript
from waypost.testing import ScriptedModel


def user(text):
    return {"role": "user", "content": text}


def result(text, id="call_0"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def jsonl(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


# Both calls have one id, as providers do give.
CHAT = [
    {"role": "system", "content": "Be brief."},
    user("Book a café\u2028for two."),
    reply(("book", {"seats": 2})),
    result("booking ZX81"),
    reply(("cancel", {})),
    result("cancelled"),
    reply(text="Done."),
]


@pytest.fixture
def load(store, tmp_path):
    def load(content, id="r"):
        path = tmp_path / "given.json"
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return store.read(import_transcript(store, path, id=id))

    return load


def calls(view):
    return [call.tool for message in view.messages for call in calls_in(message)]


@pytest.mark.parametrize(
    "content",
    [
        CHAT,
        {"model": "m", "messages": CHAT},
        jsonl(CHAT),
        jsonl([{"messages": CHAT}]),
        "\ufeff" + jsonl(CHAT).replace("\n", "\r\n\r\n"),
        {"task": 7, "tags": ["a"], "traj": CHAT},
        {"instructions": "Be brief.", "input": CHAT[1:]},
        "\n".join(json.dumps(message, indent=2) for message in CHAT),
        jsonl(CHAT[:-2]) + jsonl(CHAT[-2:]).replace("\n", "") + "\0" * 9,
        jsonl(CHAT).encode("utf-16"),
        jsonl(CHAT).encode("utf-16-be"),
        jsonl(CHAT) + '{"role": "user", "con',
        (jsonl(CHAT) + '{"role": "user", "content": "é').encode()[:-1],
        (jsonl(CHAT) + '{"role": "us').encode("utf-16")[:-1],
    ],
    ids=lambda _: "",
)
def test_every_form_reads_like_the_clean_list(load, content):
    view = load(content)
    assert (view.messages, view.system, view.goal) == (CHAT[1:], "Be brief.", CHAT[1]["content"])
    assert (view.turn, view.dialect, view.status, view.answer) == (3, "openai", "done", "Done.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no messages"),
        ("[]", "no messages"),
        ('[\n{"role": "user"},\n{"role"}]', "line 3 is not JSON"),
        (jsonl(CHAT[:2]) + "{oops\n" + jsonl(CHAT[2:]), "line 3 is not JSON"),
        (jsonl([user("a"), {"role": "robot"}]), "line 2 has the role 'robot'"),
        (jsonl([user("a"), user("b")]).encode() + b'{"role": "user", "content": "\xe9"}\n', "line 3 is neither"),
        ([user("a"), 7], "message 2 is not a message"),
        ([{"role": "assistant", "tool_calls": "x"}], "message 1 has tool_calls"),
        (jsonl([{"messages": CHAT}] * 2), "line 1 is a whole conversation"),
        ([{"traj": CHAT}] * 2, "item 1 is a whole conversation"),
        (jsonl(CHAT[:2]) + '{"content": [\n' + jsonl(CHAT[2:]), "line 3 is not JSON by line 5"),
        ({"schema_version": "ATIF-v2.0", "steps": []}, "reads ATIF-v1"),
        ({"schema_version": "ATIF-v1.5", "steps": [{"source": "cat"}]}, "step 1 has the source"),
        ("[" * 100_000, "nested too deeply"),
        ('[{"role": "user", "content": ' + "[" * 300 + "]" * 300 + "}]", "nested over"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_its_place_and_cause_and_leaves_no_run(load, store, content, cause):
    with pytest.raises(waypost.UsageError, match=cause):
        load(content)
    assert store.runs() == []
    assert load(CHAT).turn == 3


def test_imported_calls_never_run_at_any_turn_and_the_history_is_valid(load, store):
    aborted = [user("Go."), reply(("book", {})), user("Stop!"), reply(text=""), result("late", "gone")]
    view = load([*aborted, reply(("book", {}), ("book", {})), result("booked", "call_1")])
    assert unpaired(view.messages) is None
    texts = [text for message in view.messages for _, text in results_in(message)]
    assert ["no result" in text for text in texts] == [True, False, True]
    book = waypost.tool(name="book")(lambda: pytest.fail("history was run"))
    for turn in range(4):
        fork = store.fork("r", f"turn:{turn}")
        assert (store.read(fork).turn, store.read(fork).open_calls) == (turn, [])
        agent = waypost.Agent(ScriptedModel(lambda _: "Carried on."), tools=[book], store=store)
        assert agent.run(fork, message="Go on.").answer == "Carried on."


def test_an_empty_user_message_is_kept_but_not_sent(load, store):
    assert len(load([user("Go."), reply(text="Hi."), user(""), user("More.")]).messages) == 4
    with store.run("r", dialect="anthropic") as run:
        assert all(message["content"] for message in run.request([])["messages"])


def test_an_import_can_be_searched_and_handed_over(load, store):
    assert "ZX81" in load(CHAT).recall("ZX81")[0].text
    store.handover("r")
    assert "ZX81" in store.read("r").messages[1]["content"]
    with pytest.raises(waypost.UsageError, match="already a run"):
        load(CHAT)
    contexts = [json.loads(line)["messages"] for line in export_transcript(store, "r", format="chat").splitlines()]
    assert (contexts[0], len(contexts)) == (CHAT, 2)
    steps = json.loads(export_transcript(store, "r", format="atif"))["steps"]
    assert [step["source"] for step in steps] == ["system", "user", "agent", "agent", "agent", "system"]


def line(uuid, parent, role, content, id=None, **more):
    message = {"role": role, "content": content} | ({"id": id, "usage": {"output_tokens": 7}} if id else {})
    return {"type": role, "uuid": uuid, "parentUuid": parent, "message": message} | more


def use(id):
    return [{"type": "tool_use", "id": id, "name": f"Tool{id}", "input": {}}]


def answer(id):
    return [{"type": "tool_result", "tool_use_id": id, "content": f"result {id}"}]


THINKING = {"type": "thinking", "thinking": "Hmm.", "signature": "sig"}
LOG = [
    {"type": "queue-operation"},
    line("u", None, "user", "Fix it."),
    line("a1", "u", "assistant", [THINKING], "m1"),
    line("a2", "a1", "assistant", use("A"), "m1"),
    line("rA", "a2", "user", answer("A")),
    line("a3", "a2", "assistant", use("B"), "m1"),
    line("s1", None, "user", "A sub-agent's task.", isSidechain=True),
    line("s2", "s1", "assistant", use("S"), "ms", isSidechain=True),
    line("rB", "a3", "user", answer("B")),
    line("x", "rB", "assistant", use("X"), "abandoned"),
    {"type": "system", "uuid": "compact", "parentUuid": None, "logicalParentUuid": "rB"},
    line("b", "compact", "assistant", [{"type": "text", "text": "Fixed."}], "m2"),
    line("b", "compact", "assistant", [{"type": "text", "text": "Fixed."}], "m2"),
]


def test_a_claude_code_log_gives_its_last_branch_with_whole_replies(load):
    view = load(jsonl(LOG))
    assert view.messages == [
        user("Fix it."),
        {"role": "assistant", "content": [THINKING, *use("A"), *use("B")]},
        user(answer("A") + answer("B")),
        {"role": "assistant", "content": [{"type": "text", "text": "Fixed."}]},
    ]
    assert (view.turn, view.dialect, view.checkpoint.output_tokens) == (2, "anthropic", 14)
    assert load(LOG, "as-a-list").messages == view.messages
    assert calls(load(jsonl(LOG[6:8]), "side")) == ["ToolS"]


def test_anthropic_and_responses_lists_keep_their_form(load):
    messages = [user("Go."), {"role": "assistant", "content": [THINKING, *use("A")]}, user(answer("A"))]
    view = load({"system": "Be brief.", "messages": messages})
    assert (view.messages, view.system, view.dialect) == (messages, "Be brief.", "anthropic")
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    items = [user("Go."), {"type": "reasoning"}, call, {"type": "function_call_output", "call_id": "c", "output": "ok"}]
    view = load(items, "responses")
    assert (view.messages, view.turn, view.dialect) == (items, 1, "openai-responses")


def test_an_observation_without_a_call_is_not_the_users_words(load):
    steps = [{"source": "user", "message": [{"type": "text", "text": "List."}]}]
    steps += [{"source": "agent", "message": "ls", "observation": {"results": [{"content": "a.txt"}]}}]
    view = load({"schema_version": "ATIF-v1.7", "steps": steps})
    assert (view.origins, view.messages[-1]["content"], view.goal) == (["user", "model", "waypost"], "a.txt", "List.")


def test_the_commands_take_a_log_out_and_back_in(cli, store, tmp_path):
    (tmp_path / "my session.jsonl").write_text(jsonl(LOG))
    done = cli("import", "my session.jsonl")
    assert done.stdout == "my-session\n" and "2 line(s) of side chains" in done.stderr
    cli("export", "my-session", "--format", "atif", "-o", "out.json")
    step = json.loads((tmp_path / "out.json").read_text())["steps"][1]
    assert (step["step_id"], step["reasoning_content"], step["metrics"]["completion_tokens"]) == (2, "Hmm.", 7)
    assert step["observation"]["results"][1] == {"source_call_id": "B", "content": "result B"}
    assert cli.json("import", "out.json")["turn"] == 2
    assert calls(store.read("out")) == ["ToolA", "ToolB"]
    chat = cli("export", "my-session", "--format", "chat").stdout
    assert chat == export_transcript(store, "out", format="chat")
    assert unpaired(json.loads(chat)["messages"]) is None


REFUSAL = {"id": "m", "type": "message", "role": "assistant", "content": "Well", "stop_reason": "refusal"}


@pytest.mark.parametrize(
    "content",
    [
        [user("Go."), {"role": "assistant", "content": None, "refusal": "I cannot."}],
        [user("Go."), {"role": "assistant", "content": " "}],
        [user("Go."), REFUSAL],
        jsonl([{"type": "user", "message": user("Go.")}, {"type": "assistant", "message": REFUSAL}]),
    ],
)
def test_a_transcript_that_ends_in_a_refusal_or_in_nothing_is_not_done(load, store, content):
    view = load(content)
    assert (view.status, view.turn, view.answer) == ("paused", 1, None)
    assert json.loads(export_transcript(store, "r", format="atif"))["final_metrics"]["total_steps"] == 2
    assert waypost.Agent(ScriptedModel(lambda prompt: "Gone."), store=store).run("r").answer == "Gone."


def test_images_are_imported_whole_and_left_out_of_exports(load, store):
    data = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    messages = [
        user([{"type": "text", "text": "What is it?"}, image]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "zoom", "input": {}}]},
        user([{"type": "tool_result", "tool_use_id": "t", "content": [image, {"type": "text", "text": "zoomed"}]}]),
        {"role": "assistant", "content": "A dot."},
    ]
    assert load(messages).messages == messages
    chat = json.loads(export_transcript(store, "r", format="chat"))["messages"]
    assert [message["content"] for message in chat] == ["What is it?", None, "zoomed", "A dot."]
    trajectory = export_transcript(store, "r", format="atif")
    assert "zoomed" in trajectory and data not in trajectory
