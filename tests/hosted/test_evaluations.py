"""Evaluations on Runloop give the verdicts that bubblewrap gives, whatever happens to the devboxes."""

import json
import os
import time
from pathlib import Path

import pytest

import waypost
from support.core import assert_one_line
from support.harbor import write_task
from support.runloop import HangUp, Refusal
from support.tools import missing, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/repair"


def verdicts(file):
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    return {(row["task"], row["attempt"]): (row["status"], row["reward"]) for row in rows if "task" in row}


def is_command(request, word):
    return request.body["path"].endswith(b".0") and word.encode() in request.body["file"]


def evict_after(runloop, *words):
    """For each word in turn, the devbox that is sent a command with it is destroyed while that runs."""

    def arm(word):
        def hook(request):
            if not is_command(request, word):
                return runloop.AGAIN
            runloop.before["download_file"] = [lambda _: runloop.evict()]
            return None

        return hook

    runloop.before["upload_file"] = [arm(word) for word in words]


@pytest.mark.parametrize(
    ("agent", "tasks", "status"),
    [
        ("fix", ["durations"], "passed"),
        pytest.param("fix", [], "passed", marks=pytest.mark.soak),
        pytest.param("idle", [], "failed", marks=pytest.mark.soak),
        pytest.param("cheat", [], "failed", marks=pytest.mark.soak),
    ],
)
def test_the_example_suite_with_a_kill_and_evictions(runloop, cli, tmp_path, agent, tasks, status):
    if not (EXAMPLE / "../../.venv").exists():
        missing("the example borrows pytest from .venv")
    words = [
        "eval",
        EXAMPLE / "suite.toml",
        "--function",
        f"{EXAMPLE}/agent.py:{agent}",
        "--jobs",
        "1",
        "--retries",
        "3",
    ]
    words += ["--attempts", "1", *(word for task in tasks for word in ("--task", task))]
    cli(*words, "--out", "local.jsonl")
    words += ["--runtime", "runloop", "--out", "hosted.jsonl"]

    def kill(request):
        """At the first edit, or else verifier. Its attempt's process follows the evaluation's within 0.1 s."""
        if not is_command(request, "touch -d" if agent == "fix" else "pytest -q"):
            return runloop.AGAIN
        killed.kill()
        time.sleep(1)
        raise HangUp

    runloop.before["upload_file"] = [kill]
    killed = cli.start(*words)
    killed.communicate()
    assert (killed.returncode, len(runloop.running())) == (-9, 1)
    # In a file tool, in the agent's command, and in the verifier. Only `fix` has the first two.
    evict_after(runloop, *(["touch -d", "pytest -q"] if agent == "fix" else []), "pytest -q")
    cli(*words)
    assert verdicts(tmp_path / "hosted.jsonl") == verdicts(tmp_path / "local.jsonl")
    assert {found for found, _ in verdicts(tmp_path / "hosted.jsonl").values()} == {status}
    assert [devbox.reason for devbox in runloop.devboxes.values()].count("ttl_expired") == (3 if agent == "fix" else 1)
    waypost.Store().gc()


@pytest.fixture
def suite(recipe, tmp_path, monkeypatch):
    def write(more):
        (tmp_path / "suite.toml").write_text(f'baseline = "{recipe().name}"\n{more}\n[[tasks]]\nid = "t"\ngoal = "Go."')
        return tmp_path / "suite.toml"

    return write


def test_an_attempt_that_is_judged_with_its_processes_starts_over(runloop, suite, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_"))]:
        monkeypatch.delenv(name)
    more = 'agent = {command = "echo up > /tmp/server"}\nverifier = "shared"\nverify = "grep up /tmp/server"'

    def evict_once_home(request, _):
        return runloop.evict() if request.body["command"].count(" pull ") else runloop.AGAIN

    runloop.after["execute"] = [evict_once_home]
    waypost.evaluate(suite(more), out=tmp_path / "out.jsonl")
    assert verdicts(tmp_path / "out.jsonl") == {("t", 1): ("passed", 1.0)} and len(runloop.devboxes) == 2


def test_the_gateway_and_harbor_tasks_are_refused_before_any_request(runloop, suite, tmp_path):
    with pytest.raises(waypost.UsageError, match="runloop cannot reach the gateway"):
        waypost.evaluate(suite('agent = {command = "my-agent"}\nverify = "true"'), out=tmp_path / "a.jsonl")
    with pytest.raises(waypost.UsageError, match="A Harbor task needs a container, and runloop makes none"):
        waypost.evaluate(
            write_task(tmp_path / "task", test="true"), agent="oracle", runtime="runloop", out=tmp_path / "b.jsonl"
        )
    assert runloop.requests == []


AGENT = """
def work(run, attempt):
    attempt.exec("sleep 1; echo one > a")
    run.advance([])  # which pauses at a deadline
    attempt.exec("echo two > b")
"""


def test_an_outage_takes_none_of_the_agents_time(runloop, suite, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    more = 'agent = {function = "agent.py:work"}\nseconds = 8\nverify = "test -e a -a -e b"'

    def put_off(_):
        raise Refusal(429, "too many requests", {"Retry-After": "10"})

    def arm(request):
        if not is_command(request, "echo one"):
            return runloop.AGAIN
        runloop.before["download_file"] = [put_off]
        return None

    runloop.before["upload_file"] = [arm]
    waypost.evaluate(suite(more), out=tmp_path / "out.jsonl")
    (row,) = [row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()) if "task" in row]
    assert (row["status"], row["stopped"], runloop.before["download_file"]) == ("passed", "finished", [])


def test_a_stopped_evaluation_leaves_no_devbox(runloop, suite, cli, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT.replace("sleep 1", "sleep 600"))
    file = suite('agent = {function = "agent.py:work"}\nverify = "true"')
    evaluation = cli.start("eval", file, "--out", "out.jsonl")

    def has_begun():
        uploads = [request for request in list(runloop.requests) if request.name == "upload_file"]
        return any(is_command(request, "sleep 600") for request in uploads)

    wait_until(has_begun, "the agent's command", 120)
    evaluation.terminate()
    evaluation.communicate()
    assert (evaluation.returncode, len(runloop.devboxes), runloop.running()) == (5, 1, [])


def test_a_wrong_key_or_a_forgotten_runtime_stops_an_evaluation_in_one_line(runloop, cli, tmp_path):
    (tmp_path / "baseline.toml").write_text('name = "plain"')
    (tmp_path / "suite.toml").write_text(
        'baseline = "baseline.toml"\ntasks = [{id = "t", goal = "Go.", solution = "true", verify = "true"}]'
    )
    words = ["eval", "suite.toml", "--agent", "oracle", "--out", "out.jsonl"]
    cli(*words, "--runtime", "runloop")
    wrong_key = cli(*words, "--attempts", 2, "--runtime", "runloop", env={"RUNLOOP_API_KEY": "ak_wrong_key"}, code=1)
    assert_one_line(wrong_key.stderr, "refused the key")
    assert_one_line(cli(*words, code=2).stderr, "began on runloop, not bubblewrap. Pass --runtime runloop.")
    assert list(verdicts(tmp_path / "out.jsonl").values()) == [("passed", 1.0)]
