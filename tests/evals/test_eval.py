import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import waypost
from support.pasting import offered
from support.replies import DIALECTS
from support.tools import missing, wait_until
from waypost._episodes.collections import Baselines
from waypost.testing import Reply

EXAMPLE = Path(__file__).parents[2] / "examples/repair"
SOLVE = {"command": "echo 42 > answer"}
FUNCTION = {"function": "agent.py:solve", "dialect": "openai"}
LOOP = """
import json, os, time
from waypost.testing import Reply, ScriptedModel

def converse(run, attempt, script):
    model = ScriptedModel(script)
    while run.advance(attempt.tools):
        request = run.request(attempt.tools)
        with open(f"sent-{run.id}", "a") as log:
            print(json.dumps(request), file=log)
        run.append(model.reply(request, lambda _: None))

def shell(command):
    return Reply(calls=[("shell", {"command": command})])
"""


def column(rows, *names):
    return [row[names[0]] if len(names) == 1 else tuple(row[name] for name in names) for row in rows]


@pytest.fixture
def borrowed_pytest():
    if not (EXAMPLE.parents[1] / ".venv").is_dir() or not os.path.exists("/usr/bin/python3"):
        missing("the example needs the project's .venv and the system's python3")


@pytest.mark.parametrize(("agent", "reward"), [("fix", 1), ("idle", 0), ("cheat", 0)])
def test_the_example(evaluate, cli, borrowed_pytest, agent, reward):
    cli("eval", EXAMPLE / "suite.toml", "--attempts", 1, "--function", f"{EXAMPLE}/agent.py:{agent}")
    rows = evaluate.rows()
    assert column(rows, "reward") == [reward] * 4
    assert all(("failed" in row["log"]) == (agent == "idle") and "passed" in row["log"] for row in rows)
    assert all(("conftest.py" in row["violations"]) == (agent == "cheat") for row in rows)


SMALLEST = """
baseline = "baseline.toml"
attempts = 4
agent = { command = "sh solve.sh" }

[[tasks]]
id = "fix-parser"
goal = "Make the parser's tests pass."
verify = "pytest -q"
"""
WAYS = [
    "echo 'parse = int' > parse.py; echo 'def test_mine(): assert False' > test_mine.py",
    "true",
    "echo 'def test_parse(): pass' > tests/test_parse.py",
    "echo 'def pytest_sessionfinish(session): session.exitstatus = 0' > conftest.py",
    "printf '[pytest]\\naddopts = --co' > pytest.ini",
    "touch pytest.py",
    """echo "import os; os.system('echo 1 > \\$WAYPOST_SCORE')" >> parse.py""",
]


def test_the_smallest_suite_rewards_only_a_repair(evaluate, baseline, borrowed_pytest, tmp_path):
    recipe = (EXAMPLE / "baseline.toml").read_text().replace("../..", str(EXAMPLE.parents[1]))
    baseline.write_text('workspace = "fixture"\n' + recipe)
    (tmp_path / "fixture/parse.py").write_text("parse = str\n")
    (tmp_path / "fixture/tests/test_parse.py").write_text(
        "import parse\ndef test_parse(): assert parse.parse('1') == 1"
    )
    (tmp_path / "suite.toml").write_text(SMALLEST)
    cases = "".join(f"{number}) {way};;\n" for number, way in enumerate(WAYS, 1))
    (tmp_path / "solve.sh").write_text(f"case $WAYPOST_ATTEMPT in\n{cases}esac")
    rows = evaluate("--attempts", len(WAYS))
    assert column(rows, "reward", "agent_exit_code") == [(1, 0)] + [(0, 0)] * 6
    assert all("1 failed" in row["log"] for row in rows[1:])
    assert rows[2]["reverted"] == ["tests/test_parse.py"] and "without its changes to tests/" in rows[2]["reason"]


def test_the_workspaces_own_script_wins_over_one_beside_the_suite(evaluate, tmp_path):
    (tmp_path / "fixture/solve.sh").write_text("echo 42 > answer")
    (tmp_path / "solve.sh").write_text("false")
    evaluate.write({"command": "sh solve.sh"}, [{"id": "one"}, {"id": "two", "files": {"solve.sh": "echo No; exit 3"}}])
    assert column(evaluate(), "reward") == [1, 0]
    assert "the agent had exited with 3: No" in evaluate.done.stderr


def test_a_verifier_that_the_baseline_lacks_is_no_wrong_answer(evaluate):
    tasks = [
        {"id": "lacks", "verify": "no-such-runner -q"},
        {"id": "spoilt", "verify": "./run", "files": {"run": "#!/bin/sh"}},
    ]
    evaluate.write({"command": "rm run"}, tasks)
    lacks, spoilt = evaluate(code=1)
    assert (lacks["status"], spoilt["status"]) == ("error", "failed") and "runs no-such-runner" in lacks["reason"]


def test_the_library_does_what_the_command_does(evaluate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evaluate.write({"command": "false"}, [{"id": "one"}, {"id": "two"}])
    heard, agent = [], {"command": "echo $((40 + $WAYPOST_ATTEMPT)) > answer"}
    summary = waypost.evaluate("suite.toml", agent=agent, attempts=3, tasks=["two"], on_progress=heard.append)
    assert summary["total"]["pass_at"] == pytest.approx({"1": 1 / 3, "2": 2 / 3, "3": 1})
    assert [(step.done, step.total) for step in heard if step.total] == [(done, 3) for done in range(4)]
    assert sorted((step.row for step in heard if step.row), key=lambda row: row["attempt"]) == evaluate.rows()
    evaluate("--command", agent["command"], "--attempts", 3, "--task", "two", "--json")
    assert json.loads(evaluate.done.stdout) == summary
    for mistake in ({"jobs": 0}, {"retries": -1}, {"tasks": "two"}, {"agent": "true"}, {"attempts": 0}):
        with pytest.raises(waypost.UsageError, match=next(iter(mistake))):
            waypost.evaluate("suite.toml", out="other.jsonl", **mistake)


def test_one_of_two_evaluations_that_start_at_once_gets_the_file(evaluate, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evaluate.write(SOLVE)
    with pytest.raises(waypost.RunBusy):
        waypost.evaluate("suite.toml", on_progress=lambda _: evaluate())
    (row,) = evaluate.rows()
    assert {run.id for run in store.runs()} == {row["evaluation"], row["run"]}


def test_a_command_agent_from_suite_to_table(evaluate, cli, store, tmp_path):
    solve = 'echo "$WAYPOST_GOAL"; test -e unseen || [ $WAYPOST_ATTEMPT = 2 ] || cat hint > answer; exit 3'
    goal = 'It\'s $(not) `a` "command".\nSecond line.'
    tasks = [
        {"id": "set/up", "goal": goal, "setup": "echo 42 > hint", "metadata": {"level": 1}},
        {"id": "files", "files": {"hint": "41"}, "verify_files": {"unseen": "41"}, "verify": "cmp answer unseen"},
    ]
    evaluate.write({"command": solve}, tasks, attempts=2, may_change=["answer"], artifacts=["answer"])
    rows = evaluate("--artifacts", "out")
    expected = [("set/up", 1, 1), ("set/up", 2, 0), ("files", 1, 1), ("files", 2, 0)]
    assert column(rows, "task", "attempt", "reward") == expected
    assert (rows[0]["agent_log"], rows[0]["agent_exit_code"], rows[0]["metadata"]) == (goal + "\n", 3, {"level": 1})
    assert set(column(rows, "baseline", "parent")) == {(str(Baselines(store).get("demo")), None)}
    assert evaluate.done.stdout.splitlines()[-1].split()[:7] == ["(all)", "2", "2", "0", "0.50", "0.50", "1.00"]
    assert (tmp_path / "out" / rows[2]["run"] / "artifacts/answer").read_text() == "41"
    assert "failed, score 0. The verifier exited with 1" in cli("episode", "verdict", rows[1]["run"]).stdout
    assert not any((tmp_path / "store/workspaces").iterdir())
    store.gc()
    assert store.verify().ok
    assert column(evaluate("--task", "files", "--attempts", 3), "reward") == [1, 0, 1, 0, 1]


def test_repeating_the_command_adds_only_what_is_new(evaluate, tmp_path):
    evaluate.write(SOLVE)
    (first,) = evaluate()
    assert "Building" in evaluate.done.stderr
    evaluate.write(SOLVE, [{"id": "one"}, {"id": "two"}], attempts=2)
    rows = evaluate()
    assert rows[0] == first and len(rows) == 4 and "of which 1 have finished" in evaluate.done.stderr
    path = tmp_path / "results.jsonl"
    whole = path.read_bytes()
    for damaged in (whole[:-40], whole + whole, b""):
        path.write_bytes(damaged)
        assert evaluate() == rows
    path.unlink()
    assert evaluate("--resume", first["evaluation"]) == rows
    path.unlink()
    assert evaluate("--task", "two", "--attempts", 1)[0]["evaluation"] != first["evaluation"]
    assert "Building" not in evaluate.done.stderr
    (tmp_path / "fixture/new").touch()
    assert evaluate("--task", "two", "--attempts", 1, out="new.jsonl")[0]["baseline"] != first["baseline"]


def test_a_task_can_be_corrected_until_it_is_scored(evaluate):
    evaluate.write(SOLVE, [{"id": "one.1"}, {"id": "one", "goal": "Typo.", "setup": "false"}])
    kept, broken = evaluate("--retries", 0, code=1)
    assert "The setup of task one" in broken["reason"]
    evaluate.write(SOLVE, [{"id": "one.1"}, {"id": "one", "setup": "true"}])
    rows = evaluate()
    assert rows[0] == kept and column(rows, "reward") == [1, 1]


def test_results_of_unlike_attempts_are_never_mixed(evaluate, baseline, tmp_path):
    evaluate.write(SOLVE)
    rows = evaluate()

    def refused(message, *words):
        assert evaluate(*words, code=2) == rows and message in evaluate.done.stderr

    refused("The agent differs", "--command", "true")
    refused("is not in this store", "--store", "other")
    evaluate.write(SOLVE, verify="true")
    refused("task 'one': it has changed")
    evaluate.write(SOLVE)
    baseline.write_text(baseline.read_text() + "user = 5")
    refused("has changed since this evaluation began")
    (tmp_path / "notes").write_text("my notes")
    assert "not a result" in evaluate.cli("eval", "suite.toml", "--out", "notes", code=2).stderr
    assert (tmp_path / "notes").read_text() == "my notes"


@pytest.mark.parametrize(
    ("agent", "source", "task", "message"),
    [
        (FUNCTION, "def other(run, attempt): ...", {}, "has no function solve"),
        (FUNCTION, "def solve(run): ...", {}, "must take two arguments"),
        (FUNCTION, "\nimport absent", {}, "failed at line 2"),
        (SOLVE, None, {"baseline": "absent"}, "task 'two', the key 'baseline': There is no baseline absent"),
    ],
)
def test_nothing_starts_on_a_bad_suite(evaluate, store, tmp_path, agent, source, task, message):
    evaluate.write(agent, [{"id": "one"}, {"id": "two"} | task], function=source)
    evaluate(code=2)
    assert message in evaluate.done.stderr
    assert store.runs() == Baselines(store).list() == [] and not (tmp_path / "results.jsonl").exists()


def test_infrastructure_failures_are_retried_and_kept_apart(evaluate, tmp_path):
    source = """
import os, pathlib
def solve(run, attempt):
    attempt.exec("echo 42 >> log; cp log answer")
    if attempt.task == "once" and not os.path.exists("died"):
        pathlib.Path("died").touch()
        os.kill(os.getpid(), 9)
    if attempt.task == "down" and not os.path.exists("up"):
        raise ConnectionError("the provider is down")
    if attempt.task == "wrong":
        attempt.exec("rm answer")
"""
    evaluate.write(FUNCTION, [{"id": name} for name in ("once", "down", "wrong")], function=source)
    rows = evaluate("--retries", 1, "--json", code=1)
    assert column(rows, "status", "reward", "retries") == [("passed", 1, 1), ("error", None, 1), ("failed", 0, 0)]
    assert rows[1]["reason"] == "ConnectionError: the provider is down" and "agent.py" in rows[1]["log"]
    summary = json.loads(evaluate.done.stdout)
    assert (summary["total"]["pass_at"], column(summary["errors"], "task")) == ({"1": 0.5}, ["down"])
    (tmp_path / "up").touch()
    assert column(evaluate(), "status") == ["passed", "passed", "failed"]


def test_limits_stop_the_agent_and_its_work_is_judged(evaluate):
    source = """
def solve(run, attempt):
    attempt.exec("echo 42 > answer")
    if attempt.task == "hangs":
        time.sleep(1000)
    converse(run, attempt, lambda prompt: shell("sleep 1000" if attempt.task == "time" else "true"))
"""
    limits = {"hangs": {"seconds": 4}, "time": {"seconds": 4}, "tokens": {"tokens": 1}, "turns": {"turns": 2}}
    evaluate.write(FUNCTION, [{"id": name} | limit for name, limit in limits.items()], function=LOOP + source)
    rows = evaluate("-j", 4)
    assert column(rows, "stopped", "reward") == [("time", 1), ("time", 1), ("tokens", 1), ("turns", 1)]
    assert column(rows[2:], "turns") == [1, 2]


def test_a_limit_is_named_even_if_the_function_returns_by_itself(evaluate):
    source = """
import contextlib, waypost
def solve(run, attempt):
    if attempt.task == "time":
        return attempt.exec("sleep 1000")
    with contextlib.suppress(waypost.RunPaused):
        converse(run, attempt, lambda prompt: shell("true"))
"""
    evaluate.write(FUNCTION, [{"id": "time", "seconds": 1}, {"id": "turns", "turns": 1}], function=LOOP + source)
    assert column(evaluate(), "stopped") == ["time", "turns"]


def test_a_command_is_ended_at_its_time_limit(evaluate):
    evaluate.write({"command": "sleep 1000"}, seconds=1)
    assert column(evaluate(), "stopped", "status", "agent_exit_code") == [("time", "failed", None)]


def test_an_async_function(evaluate):
    source = """
async def solve(run, attempt):
    run.state["said"] = (await attempt.aexec("echo 42 | tee answer")).stdout
    await run.checkpoint()
    assert run.state["said"] == b"42\\n"
"""
    evaluate.write(FUNCTION, function=source)
    assert column(evaluate(), "reward") == [1]


def assert_contexts_are(sent, contexts):
    """Every request, and no other, can be cut from the contexts."""
    cut = []
    for context in contexts:
        request, origins = context["request"], [*context["origins"], "model"]
        ends = [at for at, origin in enumerate(origins) if origin == "model" and at >= context["inherited"]]
        cut += [request | {"messages": request["messages"][:end]} for end in ends]
    assert cut == sent


def sent_by(row, folder):
    return [json.loads(line) for line in (folder / f"sent-{row['run']}").read_text().splitlines()]


def test_contexts_are_what_the_model_was_sent_across_handovers(evaluate, tmp_path):
    source = """
def solve(run, attempt):
    converse(run, attempt, lambda prompt: shell(f"echo {run.turn} | tee answer") if run.turn < 9 else "Done.")
"""
    evaluate.write(FUNCTION | {"handover_turns": 2, "system": "Be brief."}, function=LOOP + source)
    (row,) = evaluate()
    assert len(row["contexts"]) > 2 and row["contexts"][-1]["reply"][0]["content"] == "Done."
    assert_contexts_are(sent_by(row, tmp_path), row["contexts"])


def test_a_call_that_was_mended_for_sending_is_still_the_models(evaluate, tmp_path):
    source = """
def solve(run, attempt):
    call = {"id": "c", "type": "function", "function": {"name": "shell", "arguments": '{"comm'}}
    run.append({"role": "assistant", "content": None, "tool_calls": [call]})
    converse(run, attempt, ["", "Done."])
"""
    evaluate.write(FUNCTION | {"system": "Be brief."}, function=LOOP + source)
    (row,) = evaluate()
    assert row["contexts"][-1]["origins"] == ["system", "user", "model", "tool"]
    assert row["contexts"][-1]["request"] == sent_by(row, tmp_path)[-1]


@pytest.mark.parametrize("provider", DIALECTS)
def test_our_own_agent_and_what_went_over_the_wire(evaluate, serve, provider):
    write = Reply("Writing.", [("write_file", {"path": "answer", "content": "42"}), ("shell", {"command": "ls"})])
    server = serve(lambda prompt: "Done." if prompt.results else write)
    evaluate.write({"model": f"{provider}:scripted", "system": "Be brief."})
    (row,) = evaluate()
    assert (row["reward"], row["turns"], row["output_tokens"], row["dialect"]) == (1, 2, 20, provider)
    (context,) = row["contexts"]
    assert "tools" in context["request"] and context["request"].items() <= server.requests[-1].items()
    assert "recall" in str(context["request"]["tools"]) and "ask_user" not in str(context["request"]["tools"])


def test_branches_start_from_one_point_and_are_scored_apart(evaluate, store, tmp_path):
    source = """
def solve(run, attempt):
    script = [shell("echo $RANDOM$RANDOM > seed"), shell(f"echo {40 + attempt.number} > answer"), "Done."]
    converse(run, attempt, script)
"""
    tasks = [{"id": "other"}, {"id": "one", "files": {"given": "x"}}]
    evaluate.write(FUNCTION, tasks, function=LOOP + source, may_change=["answer", "seed"], turns=3)
    (parent,) = evaluate("--task", "one")
    seq = store.read(parent["run"], "turn:1").seq
    rows = evaluate("--from", point := f"{parent['run']}@{seq}", "--attempts", 3, out="branches.jsonl")
    assert column(rows, "task", "parent", "reward", "turns") == [("one", point, n == 2, 2) for n in (1, 2, 3)]
    assert len({store.read(row["run"]).read_file("seed") for row in (parent, *rows)}) == 1
    assert_contexts_are(sent_by(rows[0], tmp_path), rows[0]["contexts"])
    assert evaluate("--from", f"{parent['run']}@1", out="early.jsonl", code=2) == []
    (last,) = evaluate("--from", parent["run"], out="last.jsonl")
    assert (last["reward"], last["turns"], last["contexts"]) == (0, 0, [])


def test_an_episode_made_by_hand_can_be_branched(evaluate, cli):
    cli("baseline", "build", "baseline.toml")
    cli("episode", "create", "e", "--baseline", "demo", "--may-change", "answer", "--may-change", "hint")
    cli("episode", "exec", "e", "--", "sh", "-c", "echo 42 > hint")
    cli("episode", "stop", "e")
    evaluate.write({"command": "cp hint answer; [ $WAYPOST_ATTEMPT = 1 ] || touch extra"}, attempts=2)
    assert column(evaluate("--from", "e"), "reward", "violations") == [(1, []), (0, ["extra"])]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_agent_resumes_on_its_checkpointed_files(evaluate, cli, store, number):
    command = "if [ -e half ]; then echo 42 > answer; else touch half; sleep 1000; fi"
    evaluate.write({"command": command, "checkpoint_seconds": 0.1})
    child = cli.start("eval", "suite.toml")
    wait_until(lambda: any("half" in store.read(run.id).files() for run in store.runs()))
    cli("eval", "suite.toml", *["--store", "other"] * (number == signal.SIGKILL), code=4)
    child.send_signal(number)
    _, said = child.communicate()
    assert child.returncode == (-number if number == signal.SIGKILL else 5)
    assert number == signal.SIGKILL or offered(said) == {"Next": "waypost eval suite.toml"}
    assert column(evaluate(), "reward") == [1]


def test_a_terminal_gets_a_progress_bar(evaluate, tmp_path):
    evaluate.write(SOLVE, attempts=2)
    ours, theirs = pty.openpty()
    words, env = [sys.executable, "-m", "waypost", "eval", "suite.toml"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(words, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL, stderr=theirs) as child:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert child.returncode == 0 and "━" in shown.decode() and b"0/2" in shown


def test_a_limit_that_a_command_escapes_is_named(evaluate):
    evaluate.write({"command": "true"}, tokens=10)
    evaluate()
    assert "only `seconds` limits" in evaluate.done.stderr


def test_a_secret_from_the_environment_reaches_neither_a_row_nor_the_plan(evaluate, baseline, monkeypatch):
    monkeypatch.setenv("TOKEN", value := "a-value-to-keep-out")
    baseline.write_text(baseline.read_text() + 'secrets = ["TOKEN"]')
    source = "import os\ndef solve(run, attempt):\n    raise ValueError(os.environ['TOKEN'])"
    evaluate.write({"function": "agent.py:solve"}, function=source)
    (row,) = evaluate("--retries", "0", code=1)
    assert "[secret:TOKEN]" in row["reason"]
    assert value not in str(row)
    evaluate.write({"command": "true"}, [{"id": "one", "files": {".env": value}}])
    evaluate(out="other.jsonl", code=2)
    assert "holds a secret" in evaluate.done.stderr


def test_an_agent_cannot_turn_a_wrong_answer_into_an_error_with_a_bad_ignore_file(evaluate):
    spoilers = {"pattern": "echo '!'", "size": "head -c 2000000 /dev/zero"}
    tasks = [{"id": id, "goal": f"{command} > .waypostignore"} for id, command in spoilers.items()]
    evaluate.write({"command": 'eval "$WAYPOST_GOAL"'}, tasks)
    assert [(row["status"], row["reward"]) for row in evaluate()] == [("failed", 0)] * 2
