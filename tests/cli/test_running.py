"""`waypost run` and its neighbours, as real processes."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from support.core import assert_one_line, results, stored_bytes
from support.server import Failure
from support.tools import reply
from waypost.testing import Reply

TOOLS = '''import waypost

@waypost.tool
def mail(to: str) -> str:
    """Send a mail. É."""
    with open("outbox", "a") as outbox:
        print(to, file=outbox)
    return f"sent to {to}"
'''
RUN = ("run", "Do it.", "--id", "r", "--model", "openai:scripted", "--workspace", "workspace")


def steps(*calls, answer="All done."):
    return lambda prompt: Reply(calls=[calls[prompt.turn]]) if prompt.turn < len(calls) else answer


def test_a_run_is_killed_resolved_and_finished_by_the_same_command(cli, serve, tmp_path, workspace):
    (tmp_path / "tools.py").write_text(TOOLS, encoding="utf-16", newline="\r\n")
    (tmp_path / "system.md").write_text("Be brief.", encoding="utf-8-sig")
    model = serve(steps(("write_file", {"path": "a", "content": "1"}), ("mail", {"to": "x"})))
    command = (*RUN, "--tools", "tools.py", "--system", "system.md")
    first = cli(*command, env={"WAYPOST_FAULT": "tool.returned:2"}, code=-signal.SIGKILL)
    assert "approval" in first.stderr.splitlines()[1] and "turn 1: write_file" in first.stderr
    assert "\x1b" not in first.stderr
    assert [run["status"] for run in cli.json("ls")] == ["interrupted"]
    held = cli(*command, code=3)
    (call,) = cli.json("show", "r")["open_calls"]
    assert (call["tool"], call["args"], call["status"]) == ("mail", {"to": "x"}, "in_doubt")
    assert f"waypost resolve r {call['id']}" in held.stderr and held.stdout == ""
    cli("resolve", "r", call["id"], "--done", "it went")
    assert cli("resume", "r").stdout == "All done.\n"
    assert cli(*command, env={"OPENAI_API_KEY": ""}).stdout == "All done.\n"
    assert len(model.requests) == 3 and model.prompts[-1].results == ["Wrote a.", "it went"]
    assert model.prompts[-1].messages[0] == {"role": "system", "content": "Be brief."}
    assert (tmp_path / "outbox").read_text() == "x\n"


def test_shell_commands_are_approved_or_denied_and_secrets_stay_out(cli, serve, store, tmp_path, workspace):
    (tmp_path / ".env").write_text("PASSWORD=correct-horse\n")
    serve(steps(("shell", {"command": "cat ../.env; touch one"}), ("shell", {"command": "touch two"})))
    (first,) = cli.json(*RUN, "--env-file", ".env", code=3)["open_calls"]
    cli("approve", "r", first["id"])
    (second,) = cli.json("resume", "r", code=3)["open_calls"]
    cli("deny", "r", second["id"], "--reason", "not correct-horse")
    assert cli.json("resume", "r", "--message", "It is correct-horse.")["status"] == "done"
    assert os.listdir(workspace) == ["one"] and results(store.read("r"))[0] == "PASSWORD=[secret:PASSWORD]\n"
    assert b"correct-horse" not in stored_bytes(store)


def test_a_budget_pauses_and_a_failure_fails(cli, serve, store, workspace):
    serve(lambda prompt: Reply(calls=[("search_files", {})]) if prompt.turn < 3 else Failure(400, "bad\nrequest"))
    assert "budget of 2 turns" in cli(*RUN, "--max-turns", 2, "--checkpoint", "turns=5,decision", code=5).stderr
    cli("resume", "r", code=5)
    assert (store.read("r").status, store.read("r").turn) == ("paused", 2)
    assert_one_line(cli("resume", "r", "--max-turns", 0, code=1).stderr.splitlines()[-1], "refused the request")
    assert "failed: openai:scripted refused" in cli("show", "r").stdout and len(results(store.read("r"))) == 3


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, "deadline"])
def test_a_stop_while_the_model_is_silent_saves_the_run(cli, serve, store, workspace, stop):
    asked, released = threading.Event(), threading.Event()
    serve(lambda prompt: asked.set() or released.wait() if prompt.turn else Reply(calls=[("search_files", {})]))
    child = cli.start(*RUN, "--checkpoint", "manual", *["--deadline", 2] * (stop == "deadline"))
    if stop != "deadline":
        assert asked.wait(120)
        assert_one_line(cli("resume", "r", code=4).stderr, f"process {child.pid}")
        child.send_signal(stop)
    assert "Traceback" not in child.communicate()[1] and child.returncode == 5
    released.set()
    view = store.read("r")
    assert view.status == "paused" and len(results(view)) == view.turn >= asked.is_set()


def test_a_terminal_gets_live_progress_and_stored_text_cannot_drive_it(serve, tmp_path, workspace):
    serve(steps(("read_file", {"path": "\x1b]0;title\x07"}), answer="\x1b]0;title\x07[bold]End."))
    ours, theirs = pty.openpty()
    command, env = [sys.executable, "-m", "waypost", *RUN], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=theirs, stderr=theirs) as child:
        os.close(theirs)
        screen = b"".join(iter(lambda: read_terminal(ours), b""))
    os.close(ours)
    assert child.returncode == 0 and b"\x1b[2K" in screen and b"turn 1: read_file" in screen
    assert b"\x1b]0" not in screen and b"\\x1b]0;title\\x07[bold]End." in screen


def read_terminal(descriptor):
    try:
        return os.read(descriptor, 4096)
    except OSError:  # Linux's word for the end
        return b""


def test_show_prints_any_stored_value(cli, store):
    with store.run("r", goal="Go \ud800") as run:
        run.state |= {"bytes": b"\xff", "nan": float("nan"), 1: "\ud800", "huge": 10**5000}
        run.append(reply(("mail", {"to": "\0"})))
    assert json.loads(cli("show", "r", "--json").stdout, parse_constant=pytest.fail)["state"]["1"] == "\ud800"
    assert "pending" in cli("show", "r", "--messages", env={"PYTHONIOENCODING": "ascii"}).stdout


NEW = ("run", "Go.", "--model", "openai:m", "--workspace", "workspace")


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ((*NEW, "--id", "a/b"), 2, "cannot be a run id"),
        ((*NEW, "--id", "old"), 2, "has the goal"),
        (("run", " ", *NEW[2:]), 2, "goal is empty"),
        (("run", "Go."), 2, "needs a model"),
        ((*NEW, "--model", "gpt"), 2, "PROVIDER:NAME"),
        ((*NEW, "--model", "anthropic:m"), 1, "ANTHROPIC_API_KEY is not set"),
        ((*NEW, "--workspace", "/"), 2, "workspace cannot be /"),
        ((*NEW, "--tools", "absent.py"), 2, "Cannot read the tools file"),
        ((*NEW, "--tools", "syntax.py"), 2, "syntax.py failed at line 2"),
        ((*NEW, "--tools", "raises.py"), 2, "raises.py failed at line 2: KeyError"),
        ((*NEW, "--tools", "empty.py"), 2, "has no tools"),
        ((*NEW, "--system", "workspace"), 2, "Cannot read the system prompt"),
        ((*NEW, "--secret", "NOT_SET"), 2, "NOT_SET"),
        ((*NEW, "--checkpoint", "often"), 2, "no policy 'often'"),
        ((*NEW, "--store", "empty.py"), 1, "Cannot write to the store"),
        (("resume", "old"), 2, "To carry on, start your program again."),
        (("resume", "absent"), 2, "no run absent"),
        (("show", "old@9"), 2, "no checkpoint"),
        (("resolve", "old", "x"), 2, "exactly one decision"),
        (("approve", "old", "x"), 2, "no open call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_changes_nothing(cli, store, tmp_path, workspace, words, code, said):
    for name, text in {"syntax.py": "\ndef (", "raises.py": "\n{}['x']", "empty.py": ""}.items():
        (tmp_path / name).write_text(text)
    store.run("old", goal="Stay.").close()
    before = store.runs()
    done = cli(*words, code=code, env={"OPENAI_API_KEY": "dummy"})
    assert_one_line(done.stderr, said)
    assert done.stdout == "" and store.runs() == before


def test_tools_kept_in_a_lost_workspace_come_back_with_it(cli, serve, tmp_path, workspace):
    (workspace / "tools.py").write_text(TOOLS)
    serve(steps(("mail", {"to": "x"}), ("mail", {"to": "y"})))
    cli(*RUN, "--tools", "workspace/tools.py", "--max-turns", 1, code=5)
    shutil.rmtree(workspace)
    resume = ("resume", "r", "--max-turns", 0, "--workspace", "elsewhere")
    cli(*resume, env={"WAYPOST_FAULT": "restore.partial:1"}, code=-9)
    assert cli(*resume).stdout == "All done.\n"
    assert (tmp_path / "outbox").read_text() == "x\ny\n"


def test_a_finished_run_answers_while_another_has_its_folder(cli, serve, store, workspace):
    serve(steps())
    cli(*RUN, env={"OPENAI_API_KEY": "from-a-windows-file\r"})
    with store.run("other", workspace=workspace):
        assert cli(*RUN).stdout == "All done.\n"
        cli("resume", "r", "--message", "More.", code=4)


def test_bad_input_leaves_a_waiting_run_waiting(cli, serve, store, workspace):
    serve(steps(("shell", {"command": "true"})))
    cli(*RUN, code=3)
    cli("resume", "r", "--message", " ", code=2)
    assert store.read("r").status == "waiting"


def test_a_bad_address_is_one_line(cli, serve, workspace):
    serve(steps())
    done = cli(*RUN, env={"OPENAI_BASE_URL": "http://127.0.0.1:port/v1"}, code=1)
    assert "Cannot set up openai:scripted" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("words", [[], ["ls"], ["show"], ["import"], ["ls", "--store"]], ids=str)
def test_a_misplaced_address_is_refused_without_its_password(cli, words):
    address = "postgresql://" * ("--store" not in words) + "me:hunter2@127.0.0.1:1/db"
    refusal = cli(*words, address, code=2).stderr
    assert refusal and "hunter2" not in refusal


def test_the_shell_completes_commands_and_run_ids(cli, store):
    for id in ("night", "nap;rm", "other"):
        store.run(id).close()
    for typed, offered in [("waypost sho", "show"), ("waypost show n", "night")]:
        shell = {"_WAYPOST_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
        assert cli(env=shell).stdout.split() == [offered]
