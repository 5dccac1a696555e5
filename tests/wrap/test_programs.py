"""`waypost wrap` on programs that have no profile, or one of the user's own: signals, limits, replays, the sandbox."""

import os
import shlex
import signal
import termios
import time

import pytest

from support.pasting import offered
from support.wrapped import KEY, PORT, TASK, Terminal, is_running, steps_done, wait_for

# With a file's name, it keeps its session there.
AGENT = """
import json, os, subprocess, sys, urllib.request
file, task = ([None, "Do the steps."] if len(sys.argv) == 1 else sys.argv[1:3])
messages = [json.loads(line) for line in open(file)] if file and os.path.exists(file) else []
def add(message):
    messages.append(message)
    if file:
        open(file, "a").write(json.dumps(message) + "\\n")
add({"role": "user", "content": task})
while True:
    if len(messages) == 3 and os.path.exists("../aside"):
        messages.append({"role": "user", "content": "An aside."})
    body = {"model": "gpt-4o", "messages": messages, "tools": [{"type": "function", "function": {"name": "sh"}}]}
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
    add(json.load(reply)["choices"][0]["message"])
    for call in messages[-1].get("tool_calls") or sys.exit():
        command = json.loads(call["function"]["arguments"])["command"]
        output = subprocess.run(command, shell=True, capture_output=True, text=True).stdout
        add({"role": "tool", "tool_call_id": call["id"], "content": output})
"""
PROFILE = """
[session]
file = "{home}/sessions/{session}.jsonl"
start = ["agent.py", "{file}"]
resume = ["agent.py", "{file}"]
result = '"tool_call_id": "{call}"'
"""
PLAIN = ["--", "python3", "agent.py"]
WITH_PROFILE = ["--profile", "../own.toml", "--", "python3", TASK]


@pytest.fixture(autouse=True)
def agent(lab):
    (lab.workspace / "agent.py").write_text(AGENT)
    (lab.folder / "own.toml").write_text(PROFILE)
    lab.env["PATH"] = os.defpath + ":/usr/sbin:/sbin"


def stop_in_step(lab, step, command, number=signal.SIGKILL, before="true"):
    nap = f"sleep 60.{time.time_ns()}"
    flag = lab.folder / "is-first-time"
    flag.touch()
    lab.model.script.extra[step] = f"{before}; if [ -e {flag} ]; then setsid {nap}; fi"
    child = lab.start(*command)
    wait_for(lambda: is_running(nap.replace(" ", "\0")))
    child.send_signal(number)
    said = child.communicate(timeout=60)[1]
    wait_for(lambda: not is_running(nap.replace(" ", "\0")), 10)
    flag.unlink()
    lab.model.asked.clear()
    return child.returncode, said


def test_outside_a_sandbox_a_replay_must_be_allowed_and_then_pays_for_nothing_twice(lab, store):
    stop_in_step(lab, 2, ["wrap", "--id", "r", *PLAIN])
    assert "Pass --replay" in lab("resume", "r", code=2).stderr
    assert (lab.model.asked, lab.notes()) == ([], "12")
    assert offered(lab("show", "r").stdout) == {"Next": "waypost resume r --replay"}
    lab("resume", "r", "--replay")
    assert (list(map(steps_done, lab.turns)), lab.notes()) == ([2, 3], "123")
    view = store.read("r")
    assert (view.status, view.turn, view.checkpoint.input_tokens, view.goal) == ("done", 4, 400, TASK)
    assert store.read("r", "turn:2").read_file("notes.txt") == b"1\n2\n"
    assert lab("wrap", "--id", "r", *PLAIN).stdout == "Done.\n"
    assert (len(lab.turns), lab.notes()) == (2, "123")


def test_an_id_from_another_project_is_refused(lab, store):
    lab("wrap", "--id", "r", *PLAIN)
    seq = store.read("r").seq
    first = lab.workspace
    lab.workspace = lab.folder / "another project"
    lab.workspace.mkdir()
    assert f"works in {first}. To work here, choose another --id" in lab("wrap", "--id", "r", *PLAIN, code=2).stderr
    assert store.read("r").seq == seq
    assert lab("wrap", "--id", "r", "--workspace", first, *PLAIN).stdout == "Done.\n"


def test_a_replay_names_the_results_that_differ_and_goes_live_where_it_parts(lab, store):
    lab.model.script.extra[1] = "date +%N"
    lab("wrap", "--id", "r", "--max-turns", 3, *PLAIN, code=5)
    said = lab("wrap", "--id", "r", "--replay", *PLAIN, code=5).stderr
    assert "differed from the record at turn 1." in said
    assert (len(lab.turns), lab.notes()) == (3, "123")

    (lab.folder / "aside").touch()
    lab.model.asked.clear()
    said = lab("wrap", "--id", "r", "--replay", "--max-turns", 0, *PLAIN).stderr
    assert "parted from the record after 1 of 3 turns" in said
    assert (list(map(steps_done, lab.turns)), lab.notes()) == ([1, 2, 3], "123")
    assert (store.read("r").turn, store.read("r").origins.count("tool")) == (4, 3)


def test_a_sandbox_has_no_key_no_network_and_none_of_the_users_files(lab, store):
    (lab.home / "private").write_text("for-the-user-alone")
    (lab.folder / "shown").write_text("for-the-agent")
    lab.env |= {"OTHER_TOKEN": "not-passed-on", "GIVEN": "was-passed-on"}
    reach = f"python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", {PORT}))' && echo reached-$((1))"
    files = f"{lab.home}/private {lab.folder}/shown /proc/*/environ; head -c 6 {store.location}/*"
    lab.model.script.extra[1] = f"cat {files}; {reach}; touch {lab.folder}/outside /usr/outside"
    lab("wrap", "--id", "r", "--sandbox", "--env", "GIVEN", "--mount", "../shown", *PLAIN)
    seen = lab.turns[-1].text
    assert "for-the-agent" in seen and "was-passed-on" in seen
    assert [text for text in (KEY, "for-the-user-alone", "not-passed-on", "reached-1", "SQLite") if text in seen] == []
    assert not (lab.folder / "outside").exists()
    assert lab.turns[-1].headers["authorization"] == f"Bearer {KEY}"

    store.fork("r", "turn:1", new_id="f", workspace=lab.folder / "fork")
    lab.model.asked.clear()
    lab("resume", "f")
    assert (list(map(steps_done, lab.turns)), lab.notes(lab.folder / "fork")) == ([1, 2, 3], "123")


def test_sigterm_pauses_and_another_prompt_is_a_message_that_arrives_once(lab, store):
    command = ["wrap", "--id", "r", *WITH_PROFILE]
    code, said = stop_in_step(lab, 2, command, signal.SIGTERM)
    assert (code, store.read("r").status) == (5, "paused")
    assert said.splitlines()[-1].endswith("Next: waypost resume r")
    lab(*command[:-1], "A second thought.")
    assert lab.turns[0].history[-1]["content"].endswith("\n\nA second thought.")
    assert lab(*command[:-1], "A second thought.").stdout == "Done.\n"
    said = "".join(str(message["content"]) for message in store.read("r").messages)
    assert [said.count(text) for text in (TASK, "A second thought.")] == [1, 1]


@pytest.mark.parametrize("limit", [("--max-tokens", 200), ("--max-cost", 0.0005)])
def test_a_budget_pauses_between_steps_and_a_larger_one_carries_on(limit, lab, store):
    said = lab("wrap", "--id", "r", *limit, *WITH_PROFILE, code=5).stderr
    assert limit[0] in said
    assert (len(lab.turns), lab.notes(), store.read("r").status, store.read("r").open_calls) == (2, "12", "paused", [])
    lab(*shlex.split(offered(said)["Next"])[1:])
    assert (list(map(steps_done, lab.turns)), lab.notes()) == ([0, 1, 2, 3], "123")


def test_a_deadline_and_a_cancel_pause_a_program_that_asks_nothing(lab, store):
    assert "deadline" in lab("wrap", "--id", "d", "--deadline", 0.2, "--", "sleep", "60", code=5).stderr
    child = lab.start("wrap", "--id", "c", "--", "sleep", "60")
    assert "has begun" in child.stderr.readline()
    store.cancel("c")
    assert child.wait(50) == 5


def test_an_agent_whose_checkpoint_fails_is_stopped_before_its_next_tool(lab, store):
    lab.model.script.extra[2] = "printf '\\377\\0' > .waypostignore; head -c 2000000 /dev/zero >> .waypostignore"
    said = lab("wrap", "--id", "r", *PLAIN, code=1).stderr
    assert "could not be written" in said and ".waypostignore" in said
    assert (lab.notes(), store.read("r").status) == ("12", "failed")


def test_what_is_not_being_saved_is_said(lab, store):
    said = lab("wrap", "--", "sh", "-c", "echo made > file; exit 7", code=7).stderr
    (run,) = store.runs()
    assert "No request for a model has reached the gateway" in said and run.id in said.splitlines()[-1]
    assert (run.status, store.read(run.id).read_file("file")) == ("failed", b"made\n")

    (lab.folder / "own.toml").write_text(PROFILE.replace('"{file}"', '"../elsewhere"'))
    lab.model.script.count = 1
    assert "cannot be started again" in lab("wrap", "--id", "r", *WITH_PROFILE).stderr
    assert "session was not saved" in lab("resume", "r", "--message", "More.", code=2).stderr


ON_A_TERMINAL = """
import os, signal, sys, time, tty
def say(*words):  # one handler may interrupt another, which `print` does not allow
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
signal.signal(signal.SIGWINCH, lambda *_: say("size", *os.get_terminal_size()))
signal.signal(signal.SIGINT, lambda *_: say("interrupted"))
say("size", *os.get_terminal_size())
print("read", input().upper(), flush=True)
tty.setraw(0)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("options", [[], ["--sandbox"]])
def test_the_terminal_its_size_ctrl_c_and_the_exit_code_are_the_agents(options, lab):
    terminal = Terminal(lab, "wrap", *options, "--", "python3", "-c", ON_A_TERMINAL)
    terminal.wait_to_show("size 120 40")
    terminal.resize(30, 100)
    terminal.wait_to_show("size 100 30")
    terminal.type("\x03")
    terminal.wait_to_show("interrupted")
    terminal.type("words\n")
    assert terminal.wait_for_exit() == 128 + signal.SIGKILL
    assert (terminal.text().count("interrupted"), terminal.text().count("readWORDS")) == (1, 1)
    assert termios.tcgetattr(terminal.theirs) == terminal.modes


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--", "no-such-program"], "There is no program 'no-such-program'"),
        (["--profile", "nobody", "--", "sh"], "There is no profile 'nobody'"),
        (["--env", "HOME", "--", "sh"], "--env goes with --sandbox"),
        (["--sandbox", "--env", "OPENAI_API_KEY", "--", "sh"], "would put a key"),
        (["--sandbox", "--mount", "agent.py:/data", "--", "sh"], "is in the workspace"),
        (["--rule", "Be brief.", "--", "sh"], "cannot be given a message or a rule"),
        (["--", "sh", f"--key={KEY}"], "has a key in it"),
    ],
)
def test_what_cannot_work_is_refused_before_there_is_a_run(words, complaint, lab, store):
    assert complaint in lab("wrap", *words, code=2).stderr
    assert store.runs() == []


def test_an_imported_run_has_no_command_and_goes_on_when_it_is_given_one(lab, store):
    lab("wrap", "--id", "r", "--max-turns", 1, *WITH_PROFILE, code=5)
    lab("export", "r", "--out", "../r.waypost")
    lab.env["WAYPOST_STORE"] = str(lab.folder / "other-store")
    lab("import", "../r.waypost")
    assert "no recorded model" in lab("resume", "r", code=2).stderr
    lab.model.asked.clear()
    lab("wrap", "--id", "r", "--workspace", ".", *WITH_PROFILE)
    assert (list(map(steps_done, lab.turns)), lab.turns[0].text.count(TASK), lab.notes()) == ([1, 2, 3], 1, "123")


def test_a_run_is_not_taken_over_by_another_agent(lab, store):
    store.run("own", goal="A goal.").close()
    assert "was not made by `waypost wrap`" in lab("wrap", "--id", "own", "--", "true", code=2).stderr
    lab("wrap", "--id", "r", "--", "true")
    assert "wraps true" in lab("wrap", "--id", "r", "--", "false", code=2).stderr
    assert "no use for --model" in lab("resume", "r", "--model", "openai:m", code=2).stderr
    assert "belongs to the agent that it wraps" in lab("handover", "r", code=2).stderr
