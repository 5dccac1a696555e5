"""Images and PDFs in goals, messages and results."""

import base64
import json
import re

import pytest

import waypost
from support.replies import DIALECTS, PDF, Canned, history, png, response
from waypost import Agent, Media, UsageError
from waypost._storage.blobs import Batch, ref_of

BLOCKS = {
    "anthropic": ["text", "image", "document"],
    "openai": ["text", "image_url", "file"],
    "openai-responses": ["input_text", "input_image", "input_file"],
}


def encoded(data):
    return base64.b64encode(data).decode()


def size_of(store):
    return sum(file.stat().st_size for file in (store._storage.folder / "packs").iterdir())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_goal_with_an_image_and_a_pdf_survives_a_restart(store, tmp_path, dialect):
    image = png()
    (tmp_path / "a.pdf").write_bytes(PDF)
    goal = ["What is this?", Media(image), tmp_path / "a.pdf"]
    store.run("r", goal=goal, dialect=dialect).close()
    with store.run("r", goal=goal) as run:
        (message,) = history(run.request())
    assert [block["type"] for block in message["content"]] == BLOCKS[dialect]
    assert encoded(image) in str(message) and encoded(PDF) in str(message)
    with pytest.raises(UsageError, match="has the goal"):
        store.run("r", goal=["What is this?", Media(png())])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("form", ["ours", "anthropic", "chat", "mcp"])
def test_a_tools_image_reaches_the_model_as_an_image(store, dialect, form):
    image = png()
    returned = {
        "ours": ["The page:", Media(image)],
        "anthropic": [
            {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded(image)}}
        ],
        "chat": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}"}},
        "mcp": [{"type": "image", "data": encoded(image), "mimeType": "image/png"}],
    }[form]
    shot = waypost.tool(name="shot")(lambda: returned)
    with store.run("r", goal="Look.") as run:
        run.append(response(dialect, calls=[("shot", {}), ("shot", {})]))
        run.advance([shot])
    with store.run("r") as run:
        sent = history(run.request())
    assert json.dumps(sent).count(f'"type": "{BLOCKS[dialect][1]}"') == 2 == json.dumps(sent).count("image/png")
    assert json.dumps(sent).count(encoded(image)) == 2
    if dialect == "openai":  # it takes no image in a tool's message
        assert [message["role"] for message in sent] == ["user", "assistant", "tool", "tool", "user", "user"]
        assert isinstance(sent[2]["content"], str)


def test_an_image_is_stored_once_and_comes_back_verbatim(store):
    image = png(600)
    block = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}", "detail": "low"}}
    message = {"role": "user", "content": [block]}
    for id in "ab":
        with store.run(id) as run:
            for _ in range(5):
                run.append(message)
                run.checkpoint()
    store.delete("a")
    store.gc()
    assert store.read("b").messages == [message] * 5 and store.read("b").checkpoint.versions["format"] == "2"
    assert len(image) < size_of(store) < 1.1 * len(image)
    assert ref_of(image) == Batch(store._storage.blobs).put(image)


def test_an_image_that_gc_takes_before_the_commit_is_stored_again(store):
    image = png()
    store.run("a", goal=Media(image), dialect="openai").close()
    with store.run("b", dialect="openai") as run:
        run.append(*store.read("a").messages)
        store.delete("a")
        store.gc()
    assert encoded(image) in str(store.read("b").messages)


def test_a_message_with_an_image_waits_for_the_open_call_across_a_restart(store):
    image = png()
    look = waypost.tool(effect="read", name="look")(lambda: "seen")
    with store.run("r", goal="Look.") as run:
        run.append(response("anthropic", calls=[("look", {})]))
        run.send(["First", Media(image), "then this."])
    store.gc()
    with store.run("r") as run:
        run.advance([look])
    blocks = store.read("r").messages[-1]["content"]
    assert [block["type"] for block in blocks] == ["text", "image", "text"]
    assert blocks[1]["source"]["data"] == encoded(image)


@pytest.mark.parametrize(("tool", "parameter"), [("recall", "query"), ("read_output", "ref")])
def test_after_a_handover_the_model_can_fetch_the_users_image(store, tool, parameter):
    image = png()
    with store.run("r", goal="Fix the page.", dialect="anthropic") as run:
        run.send(["Like this.", Media(image)])
        run.handover()

    def fetch(request):
        return response("anthropic", calls=[(tool, {parameter: re.search(r"output:\w+", str(request["messages"]))[0]})])

    model = Canned("anthropic", fetch, response("anthropic", "Seen."))
    Agent(model, store=store).run("r")
    assert [encoded(image) in str(request) for request in model.requests] == [False, True]


def test_what_no_provider_takes_is_refused_from_the_user_and_described_from_a_tool(store, tmp_path):
    (tmp_path / "a.bmp").write_bytes(b"BM" + bytes(60))
    for goal, words in [([tmp_path / "a.bmp"], "a.bmp is not a PNG"), ([tmp_path / "b"], "Cannot read"), ([7], "text")]:
        with pytest.raises(UsageError, match=words):
            store.run("r", goal=goal, dialect="openai")
    with pytest.raises(UsageError, match="Pass dialect="):
        store.run("r", goal=Media(png()))
    with store.run("r", goal="Listen.") as run:
        run.append(response("openai", calls=[("hear", {})]))
        run.advance([waypost.tool(name="hear")(lambda: Media(b"la la", "audio/wav"))])
    assert "audio/wav that is not a PNG" in str(store.read("r").messages[-1])


@pytest.mark.parametrize("data", [b"RIFF\x24\0\0\0WAVEfmt " + bytes(40), b"GIF89a is a format.", b"%PDF is another."])
def test_a_first_word_does_not_make_an_image(data):
    assert Media(data).media_type == "application/octet-stream"
