"""Waits and children from the command line, and the example service."""

import shutil
import sys

import pytest

from support.core import PROJECT
from support.server import Failure
from waypost.testing import Reply

HANDLER = """
import waypost

def trip(id):
    with waypost.Store().run(id) as run:
        run.finish([run.metadata["n"], run.wait_for("paid", timeout=3600)])
"""

TOOLS = """
import waypost

def note(line):
    with open("log", "a") as log:
        log.write(line + "\\n")

@waypost.tool(effect="idempotent", undo=lambda: note("cancel"))
def book() -> None:
    "Book."
    note("book")
"""


def test_a_handler_is_driven_from_the_command_line(cli, tmp_path):
    (tmp_path / "trips.py").write_text(HANDLER)
    work = ("worker", "--handler", "trips.py:trip", "--until-idle")
    cli("submit", "--id", "t", "--metadata", '{"n": 1}')
    cli(*work)
    assert "sleeping: for paid until 20" in cli("ls").stdout
    assert cli("show", "t").stdout.endswith("To send the signal: waypost signal t paid\n")
    assert "not JSON" in cli("signal", "t", "paid", "{oops", code=2).stderr
    assert cli.json("signal", "t", "paid", "-5") == {"id": "t", "sent": True}
    assert cli.json("show", "t")["signals"] == ["paid"]
    cli(*work)
    assert cli("submit", "--id", "t", "--follow").stdout == "[1, -5]\n"


def test_a_long_rate_limit_is_a_sleep_for_a_worker_on_a_folder_store(cli, serve, store):
    answers = [Failure(429, headers={"retry-after": "3600"})]
    serve(lambda prompt: answers.pop() if answers else "Done.")
    cli("submit", "Go.", "--id", "r", "--model", "openai:scripted")
    cli("worker", "--until-idle")
    view = store.read("r")
    assert view.status == "sleeping" and 3500 < (view.wake_at - view.checkpoint.time).total_seconds() < 3700
    assert cli("resume", "r").stdout == "Done.\n"


def test_a_rewind_undoes_with_the_runs_own_tools(cli, serve, tmp_path, workspace):
    (tmp_path / "tools.py").write_text(TOOLS)
    serve(lambda prompt: "Done." if prompt.turn else Reply(calls=[("book", {})]))
    cli("run", "Go.", "--id", "r", "--model", "openai:scripted", "--tools", "tools.py", "--workspace", workspace)
    cli("rewind", "r@1", "--undo")
    cli("resume", "r")
    assert (tmp_path / "log").read_text().split() == ["book", "cancel", "book"]


def test_the_model_delegates_and_the_family_is_listed_as_a_tree(cli, serve, workspace):
    def script(prompt):
        if prompt.turn:
            return "Done."
        if "delegate" in prompt.tools:
            return Reply(calls=[("delegate", {"task": f"name={name}"}) for name in "ab"])
        assert "Be brief." in str(prompt.messages)
        return Reply(calls=[("write_file", {"path": prompt.text.partition("name=")[2][0], "content": "x"})])

    serve(script)
    words = ("--model", "openai:scripted", "--workspace", workspace, "--rule", "Be brief.")
    cli("run", "Go.", "--id", "lead", "--delegate", *words)
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "b"]
    assert [line[:15] for line in cli("ls").stdout.splitlines()[2:]] == ["  lead.delegate"] * 2
    assert cli("show", "lead").stdout.count("lead.delegate-") == 2


@pytest.mark.parametrize("sample", [2, pytest.param(None, marks=[pytest.mark.soak, pytest.mark.timeout(3000)])])
def test_the_refund_service_passes_a_crash_test(cli, serve, tmp_path, sample):
    serve(lambda prompt: "Fine.")
    (folder := tmp_path / "service").mkdir()
    for file in PROJECT.glob("examples/refund_*.py"):
        shutil.copy(file, folder)
    words = ["--sample", sample] if sample else []
    env = {"MODEL": "openai:scripted", "FOLLOW_UP_SECONDS": "0.2"}
    check = "grep -rhx '.*' outside | sort; test $(ls outside | wc -l) = 5"
    command = ("--check", check, "--yes", "--json", *words, "--", sys.executable, "refund_client.py")
    crashtest = cli.start("crashtest", "--folder", folder, *command, env=env)
    printed, complaints = crashtest.communicate()
    assert crashtest.returncode == 0 and '"in_doubt"' not in printed, printed + complaints
