"""A crash must cost neither an attempt nor a verdict."""

import random
import signal
import time

import pytest

from support.tools import wait_until

# Each command appends, so one that ran twice or not at all changes the verdict.
AGENT = """
from waypost.testing import Reply, ScriptedModel

def solve(run, attempt):
    if "begun" not in run.state:
        attempt.exec("echo start >> steps", name="start")
        run.state["begun"] = True
    steps = [f"echo {step} >> steps" for step in range(2 + (int(attempt.task) + attempt.number) % 3)]
    model = ScriptedModel([Reply(calls=[("shell", {"command": step})]) for step in steps])
    while run.advance(attempt.tools):
        run.append(model.reply(run.request(attempt.tools), lambda _: None))
"""
FUNCTION = {"function": "agent.py:solve", "dialect": "openai"}
VERIFY = "cat steps; wc -l < steps > $WAYPOST_SCORE; [ $(wc -l < steps) = 5 ]"


def verdicts(rows):
    return [[row[name] for name in ("task", "attempt", "status", "reward", "log", "turns")] for row in rows]


@pytest.mark.soak
def test_twenty_tasks_times_four_attempts_killed_ten_times(evaluate, cli, store, tmp_path):
    tasks = [{"id": number, "files": {"steps": "given\n"}} for number in range(20)]
    evaluate.write(FUNCTION, tasks, function=AGENT, attempts=4, verify=VERIFY, may_change=["steps"])
    undisturbed, chance = evaluate("-j", 2, out="calm.jsonl"), random.Random(0)
    assert [(row["task"], row["attempt"]) for row in undisturbed] == [
        (str(t), a) for t in range(20) for a in (1, 2, 3, 4)
    ]
    assert {row["status"] for row in undisturbed} == {"passed", "failed"}
    kept, results = [], tmp_path / "results.jsonl"
    for life in range(10):
        child = cli.start("eval", "suite.toml", "-j", 3)
        wait_until(lambda: results.exists() and results.read_bytes().count(b"\n") >= len(kept) + 2)  # noqa: B023
        if life % 2:
            time.sleep(chance.uniform(0, 0.3))
        else:
            wait_until(lambda: any(run.turn == 1 for run in store.runs(status="running")))
        child.kill()
        child.communicate()
        assert child.returncode == -signal.SIGKILL
        earlier, kept = kept, evaluate.rows()
        assert all(row in kept for row in earlier)
    rows = evaluate("-j", 2)
    assert verdicts(rows) == verdicts(undisturbed)
    assert all(row in rows for row in kept)
    owners = [{sum(point.clock.values()) for point in store.log(row["run"]) if point.turn} for row in rows]
    assert any(len(clocks) > 1 for clocks in owners), "no attempt was resumed in mid-episode"


@pytest.mark.parametrize(
    "point",
    [
        "attempt.set_up",
        "tool.returned",
        "outcome.after",
        "attempt.ended",
        "verifier.returned",
        "finish.after",
        "result.before",
        "result.after",
    ],
)
def test_a_kill_at_each_step_of_an_attempt(evaluate, point):
    task = {"id": "one", "setup": "echo set-up >> steps", "files": {"steps": "given\n"}}
    evaluate.write({"command": "echo agent >> steps"}, [task], verify="cat steps")
    evaluate("--retries", 0, env={"WAYPOST_FAULT": point}, code=None)
    killed_last = 0 if point == "finish.after" else 1  # that attempt has its verdict all the same
    assert evaluate.done.returncode == (-signal.SIGKILL if point.startswith("result") else killed_last)
    assert verdicts(evaluate()) == [["one", 1, "passed", 1, "given\nset-up\nagent\n", 0]]
