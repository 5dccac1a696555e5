"""The core's guides, followed from top to bottom: each example prints what its page shows, and does what it says."""

import json
import re
from pathlib import Path

import pytest

import waypost
from support.reader import steps
from support.tools import examples

DOCS = Path(__file__).parents[2] / "docs"
GUIDES = [
    "agent",
    "children",
    "crashtest",
    "effects",
    "handover",
    "history",
    "importing",
    "models",
    "replies",
    "rewind",
    "runs",
    "serving",
    "upkeep",
    "viewer",
    "waiting",
    "workspace",
]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def store(home, monkeypatch, tmp_path):
    """The store is where the pages show it, and what a command keeps in the temporary folder goes with the test."""
    monkeypatch.setenv("WAYPOST_STORE", str(home / ".local/share/waypost"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with waypost.Store() as opened:
        yield opened


@pytest.fixture
def provider(serve):
    return serve(lambda prompt: "Done.")


@pytest.fixture
def follow(request, home, store, provider):
    """`follow()` goes through the guide that the test is named after, and then through its details."""

    def follow(fails=()):
        taken = []
        for page in pages_of(request.node.name.removeprefix("test_")):
            for step in steps(page.read_text(), home):
                step.check()
                taken.append(step)
        assert [(step.source, step.code) for step in taken if step.code] == [(command, 1) for command in fails]
        return taken

    return follow


def pages_of(guide):
    return [*DOCS.glob(f"{guide}.md"), *DOCS.glob(f"details/{guide}.md")]


def printed_by(taken, words):
    (step,) = [step for step in taken if words in step.source]
    return step.printed


@pytest.mark.parametrize("guide", GUIDES)
def test_no_example_goes_unrun(guide):
    assert f"test_{guide}" in globals()
    languages = {name for page in pages_of(guide) for name in re.findall(r"^ *`{3,}(\w+)", page.read_text(), re.M)}
    assert "python" in languages and languages <= {"python", "console", "sh", "text"}


@pytest.mark.parametrize(
    "page",
    [
        "```python\nprint(1)\n```\n\nIt prints:\n\n```text\n2\n```\n",
        "```python\nraise SystemExit(1)\n```\n",
        "```python\n# unused.py\n```\n",
        "```console\n$ echo a; echo b\nb\na\n```\n",
    ],
)
def test_a_wrong_page_is_noticed(page, home):
    with pytest.raises(AssertionError):
        for step in steps(page, home):
            step.check()


def test_runs(follow, store, provider):
    taken = follow(fails=["python ticket.py --crash"])
    assert "reply 1" not in taken[1].printed
    assert (store.read("tides").dialect, store.read("tides").answer) == ("anthropic", "Done.")
    assert (store.read("chat").dialect, store.read("chat").answer) == ("openai-responses", "Done.")
    assert store.read("count").state == {"total": 3}


def test_replies(follow, store, provider):
    taken = follow()
    assert "cannot help" not in str(store.read("essay").messages)
    assert str(store.read("invoice").messages).count("application/pdf") == 2
    assert float(printed_by(taken, "view.cost")) == store.read("tides").cost > 0
    assert {"type": "web_search_20250305", "name": "web_search"} in provider.requests[-1]["tools"]


def test_effects(follow, store):
    follow(fails=["python refund.py --crash"])
    assert store.read("ticket-42").status == store.read("ticket-43").status == "done"


def test_agent(follow, store):
    follow()
    assert store.read("notes").read_file("CHANGELOG.md") == b"# Changelog"
    assert store.read("review").turn == 2


def test_models(follow, provider):
    follow()
    first, second = provider.requests
    assert (first["output_config"], first["max_tokens"]) == ({"effort": "low"}, 16384)
    assert (second["model"], second["min_p"], provider.headers[1]["X-Team"]) == ("my-model", 0.05, "support")


def test_workspace(follow, store):
    taken = follow(fails=["python notes.py --crash"])
    (found,) = re.findall(r"checkpoint notes@(\d+)", taken[2].printed)
    assert store.read("notes", int(found)).read_file("notes.txt") == b"Copy the rows\nComp"


def test_waiting(follow, store):
    follow()
    assert [call.status for call in store.read("call-pat").open_calls] == ["timer"]


def test_children(follow, store):
    follow()
    children = [store.read(id) for id in store.read("report").children]
    assert {(child.goal, child.parent_run) for child in children} == {("SQLite", "report"), ("DuckDB", "report")}


def test_serving(follow, store):
    follow()
    assert str(store.read("c1").messages).count("Refund order 7.") == 1


def test_history(follow, home):
    follow(fails=["waypost revert night@turn:3"])
    assert (home / "project/app.conf").read_text() == "name = Shop\n\nport = 8000\n\nlog = warning\n"


def test_rewind(follow, store):
    follow()
    assert store.read("fix", 3).read_file("plan.md") == b"Rewrite it all.\n"
    assert store.read("try-1").state == {"idea": "cache"}


def test_after_a_rewind_an_effect_of_code_is_known_by_its_name(store):
    sent = []

    @waypost.tool
    def mail(to: str) -> str:
        """Send it."""
        sent.append(to)
        return f"sent to {to}"

    with store.run("news") as run:
        run.checkpoint("before")
        run.perform("announce", mail, to="sales")
        run.rewind("before")
        assert run.perform("announce", mail, to="sales") == "sent to sales"
        run.perform("another", mail, to="support")
    assert sent == ["sales", "support"]


def test_upkeep(follow, home):
    taken = follow()
    before, after = re.findall(r"([\d.]+) MB", printed_by(taken, "waypost gc"))
    assert round(float(before) - float(after)) == 3
    assert (home / "project/report.bin").exists()


def test_handover(follow, store, provider):
    follow()
    context = str(store.read("move").messages)
    assert "Never drop a table." in context and "Yes, after 22:00." in context
    assert {tool["name"] for tool in provider.requests[0]["tools"]} == {"recall", "compile_state_handover"}


def test_importing(follow, store, home):
    follow()
    assert (store.read("monday").turn, store.read("retry").turn) == (2, 1)
    assert json.loads((home / "trajectory.json").read_text())["schema_version"] == "ATIF-v1.6"


def test_viewer(follow, store, cli):
    follow()
    (hold,) = store.read("approve-me").open_calls
    store.approve("approve-me", hold.id)
    assert cli.python(examples("docs/viewer.md")[0]).stdout == "Order 7 is refunded.\n"


def test_crashtest(follow, home):
    follow(fails=["waypost crashtest --yes --sample 2 -- python agent.py"])
    assert not (home / "refunds.txt").exists()
