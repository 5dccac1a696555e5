"""`--max-cost`, `--attach`, and the cost that the commands show."""

import base64

import pytest

from support.core import assert_one_line
from support.replies import PDF, png
from waypost.testing import Reply

PNG = png()


def run(model="claude-sonnet-5-5"):
    return "run", "Do it.", "--id", "r", "--model", f"anthropic:{model}", "--workspace", "workspace"


def two_searches(prompt):
    return Reply(calls=[("search_files", {"text": str(prompt.turn)})]) if prompt.turn < 2 else "Done."


def test_a_cost_cap_is_recorded_and_lifted_and_the_cost_is_shown(cli, serve, store, workspace):
    serve(two_searches)
    *_, cost_line, last = cli(*run(), "--max-cost", "0.0001", code=5).stderr.splitlines()
    assert cost_line == f"run r: cost ${store.read('r').cost:.4f} in all" and "paused" in last
    cli("resume", "r", code=5)
    assert store.read("r").turn == 1 and "budget left  $0.0000\n" in cli("show", "r").stdout
    done = cli("resume", "r", "--max-cost", 0)
    cost = store.read("r").cost
    assert done.stdout == "Done.\n" and done.stderr.endswith(f"cost ${cost:.4f} in all\n")
    for words in (["ls"], ["show", "r"], ["log", "r"]):
        assert f" ${cost:.4f}" in cli(*words).stdout
    assert cli.json("ls")[0]["cost"] == cli.json("show", "r")["cost"] == cli.json("log", "r")[-1]["cost"] == cost


def test_a_model_with_no_price_shows_none_and_takes_no_cap(cli, serve, store, workspace):
    serve(two_searches)
    assert_one_line(cli(*run("scripted"), "--max-cost", 1, code=2).stderr, "price")
    assert "--max-cost" in cli(*run(), "--max-cost", "nan", code=2).stderr
    assert store.runs() == []
    printed = cli(*run("scripted")).stderr + cli("ls").stdout + cli("show", "r").stdout + cli("log", "r").stdout
    assert "$" not in printed and "cost " not in printed.lower()
    assert cli.json("ls")[0]["cost"] is None


def test_attachments_reach_the_model_once(cli, serve, tmp_path, workspace):
    (tmp_path / "shot.png").write_bytes(PNG)
    (tmp_path / "terms.pdf").write_bytes(PDF)
    model = serve(lambda prompt: "Seen.")
    for _ in range(2):
        cli(*run(), "--attach", "shot.png", "--attach", "terms.pdf")
    for _ in range(2):
        cli("resume", "r", "--attach", "shot.png", "--message-key", "one")
    assert len(model.requests) == 2
    goal, _, message = (message["content"] for message in model.requests[-1]["messages"])
    assert goal[0]["text"] == "Do it."
    assert [base64.b64decode(block["source"]["data"]) for block in goal[1:] + message] == [PNG, PDF, PNG]
    assert "[application/pdf]" in cli("show", "r", "--messages").stdout


@pytest.mark.parametrize(("file", "said"), [("absent.png", "Check the path"), ("notes.txt", "is not a PNG")])
def test_a_bad_attachment_starts_nothing(cli, store, tmp_path, workspace, file, said):
    (tmp_path / "notes.txt").write_text("words")
    assert_one_line(cli(*run(), "--attach", file, code=2).stderr, said)
    assert store.runs() == []
