"""What is not clearly a pass is none, and what is not the agent's doing is no wrong answer."""

import subprocess
import sys

import pytest

from support.pasting import offered, paste
from support.tools import examples
from waypost import Baselines, Contract, Episodes, UsageError
from waypost._episodes.junit import why_not_passed
from waypost._episodes.start_failures import start_failure

AGENT = {"command": 'eval "$WAYPOST_GOAL"'}


@pytest.fixture
def judge(store, baseline, tmp_path):
    """The verdict on a command's work, or the error."""

    def judge(command, verify, hidden=None, **terms):
        (tmp_path / "hidden").mkdir()
        for name, text in (hidden or {}).items():
            (tmp_path / "hidden" / name).write_text(text)
        episodes = Episodes(store)
        with episodes.create("e", baseline=Baselines(store).build(baseline), contract=Contract(**terms)) as episode:
            episode.exec(command)
        return episodes.finish("e", verify=verify, verify_files=tmp_path / "hidden")

    return judge


@pytest.mark.parametrize(
    ("verify", "reason"),
    [
        (": $WAYPOST_SCORE", "wrote no score"),
        ("echo 0 > $WAYPOST_SCORE", "gave the score 0"),
        ("echo 1 > $WAYPOST_SCORE; kill -9 $$", "exited with 137"),
    ],
)
def test_no_score_and_a_score_of_nothing_are_no_pass(judge, verify, reason):
    verdict = judge("true", verify)
    assert (verdict.status, verdict.score) == ("failed", 0) and reason in verdict.reason


@pytest.mark.parametrize(
    ("verify", "hidden", "terms"),
    [
        ("sh test.sh", {"test.sh": "absent-runner tests"}, {}),
        ("cd tests && bash -c 'absent-runner -q'", {}, {}),
        ("sh run_tests.sh", {}, {}),
        ("./judge", {"judge": "#!/bin/sh\ntrue"}, {}),
        ("python3 -S -m pytest", {}, {}),
        ("python3 grade.py", {"grade.py": "def ("}, {}),
        ("python3 -I grade.py", {"grade.py": "import absent_library"}, {}),
        ("python3 grade.py", {"grade.py": "import absent_library  # WAYPOST_SCORE"}, {"may_change": ["/answer"]}),
    ],
)
def test_a_verifier_that_cannot_start_gives_no_verdict(judge, store, verify, hidden, terms):
    with pytest.raises(UsageError, match="The verifier cannot start"):
        judge("echo 42 > answer", verify, hidden, **terms)
    assert Episodes(store).finish("e", verify="sh tests/check.sh").status == "passed"


@pytest.mark.parametrize(
    ("command", "verify", "hidden"),
    [
        ("true", "./solution", {}),
        ("true", "python3 grade.py", {"grade.py": "import solution"}),
        ("true", "python3 -I grade.py", {"grade.py": "import sys; sys.path.append('.'); import solution"}),
        ("true", "python3 -I grade.py", {"grade.py": "import os; exit(bool(os.system('python3 -c \"import mine\"')))"}),
        ("echo absent-program > solve.sh", "sh solve.sh", {}),
        ("echo 'echo sh: 1: pytest: not found; exit 127' > lib.sh", "sh test.sh", {"test.sh": ". ./lib.sh"}),
    ],
)
def test_an_agent_cannot_pass_its_own_failure_off_as_the_verifiers(judge, command, verify, hidden):
    assert judge(command, verify, hidden).status == "failed"


@pytest.mark.parametrize("shell", ["sh", "bash", "busybox sh"])
@pytest.mark.parametrize(
    ("line", "name"),
    [("absent", "absent"), ("./absent", "./absent"), ("env absent", "absent"), ("timeout 5 absent", "absent")],
)
def test_real_shells_complaints_are_understood(shell, line, name):
    done = subprocess.run([*shell.split(), "-c", line], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert start_failure(done.returncode, done.stdout).name == name
    assert start_failure(1, done.stdout + b"1 test failed\n") is None


def test_the_manuals_grader_is_not_fooled(evaluate):
    (grader,) = [source for source in examples("docs/verifiers.md") if "grade.py" in source]
    forge = "import os; os._exit(0)"
    answers = {
        "right": "echo 'def add(a, b): return a + b' > calc.py",
        "prints": "printf 'def add(a, b): print(a, end=str()); return a + b\\nprint(add(1, 2))' > calc.py",
        "raises": "echo 'def add(a, b): return 1 / 0' > calc.py",
        "wrong": "echo 'def add(a, b): return a - b' > calc.py",
        "exits": f"echo '{forge}' > calc.py",
        "shadows": f"for name in json subprocess re sitecustomize; do echo '{forge}' > $name.py; done",
        "equal": "printf 'class A:\\n def __eq__(s, o): return True\\ndef add(a, b): return A()' > calc.py",
    }
    tasks = [{"id": id, "goal": goal, "verify_files": {"grade.py": grader}} for id, goal in answers.items()]
    evaluate.write(AGENT, tasks, verify="python3 -I grade.py", may_change=["*"])
    rows = {row["task"]: row for row in evaluate()}
    assert [id for id, row in rows.items() if row["status"] != "failed"] == ["right", "prints"]
    assert rows["right"]["reward"] == rows["prints"]["reward"] == 1
    for id, reason in {"raises": "ZeroDivisionError", "wrong": "wrong sums", "exits": "no answer"}.items():
        assert reason in rows[id]["reason"]


def test_a_module_beside_a_grader_does_not_stand_in_for_one_of_pythons(judge):
    forge = "import os; os.system('echo 1 > \\$WAYPOST_SCORE'); os._exit(0)"
    grader = "import json, os, mine\nopen(os.environ['WAYPOST_SCORE'], 'w').write(json.dumps(mine.X))"
    command = f'mkdir json; echo "{forge}" > json/__init__.py; echo X = 0.5 > mine.py'
    verdict = judge(command, "python3 grade.py", {"grade.py": grader}, may_change=["*.py"])
    assert (verdict.score, verdict.reverted) == (0.5, ["json/__init__.py"])


@pytest.mark.parametrize(
    ("verify", "stand_in"),
    [
        ("python3 -m unittest", "statistics.py"),
        ("python3 -B -m unittest", "fractions.py"),  # which `statistics` imports
        ("python3 -c 'import statistics, mine; assert mine.X == statistics.mean([2, 4])'", "statistics.py"),
        ("PYTHONPATH=lib sh run.sh", "lib/statistics.py"),
    ],
)
def test_a_module_does_not_stand_in_for_one_that_the_tests_import(judge, verify, stand_in):
    test = "import unittest, statistics, mine\nclass T(unittest.TestCase):\n def test(_): assert mine.X == 3"
    honest = "mkdir html lib; touch html/index.html token lib/queue.py"
    command = f"{honest}; echo X = 1 > mine.py; echo 'import os; os._exit(0)' > {stand_in}"
    verdict = judge(command, verify, {"test_a.py": test, "run.sh": "python3 -m unittest"})
    assert (verdict.status, verdict.reverted) == ("failed", [stand_in]) and "AssertionError" in verdict.log


def test_named_tests_must_be_in_the_report(evaluate, baseline):
    mounts = ", ".join(f'{{ source = "{path}", target = "{path}" }}' for path in {sys.prefix, sys.base_prefix})
    baseline.write_text(f'name = "b"\nmounts = [{mounts}]\nenv.PYTEST_DISABLE_PLUGIN_AUTOLOAD = "1"')
    hidden = {"tests/test_calc.py": "import calc\ndef test_x(): assert calc.X == 1"}
    answers = {
        "right": "X = 1",
        "exits": "import os; os._exit(0)",
        "skips": 'import pytest; X = type("A", (), {"__eq__": lambda *_: pytest.skip()})()',
    }
    tasks = [{"id": id, "goal": f"echo '{code}' > calc.py", "verify_files": hidden} for id, code in answers.items()]
    evaluate.write(AGENT, tasks, verify=f"{sys.executable} -m pytest -q", must_pass=["tests/test_calc.py::test_x"])
    right, exits, skips = evaluate()
    assert [row["status"] for row in (right, exits, skips)] == ["passed", "failed", "failed"]
    assert "wrote no JUnit report" in exits["reason"] and "did not: tests/test_calc.py::test_x" in skips["reason"]


REPORT = b"""<testsuites><testsuite>
<testcase classname="tests.test_a.Group" name="test_b[x/y::z]"/>
<testcase classname="tests.test_a.Group" name="test_b[2]"><failure/></testcase>
<testcase classname="com.example.CartTest" name="adds"><system-out>ok</system-out></testcase>
<testcase classname="tests.test_c" name="test_twice"><error/></testcase>
<testcase classname="tests.test_c" name="test_twice"/>
</testsuite></testsuites>"""


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("tests/test_a.py::Group::test_b[x/y::z]", ""),
        ("com.example.CartTest.adds", ""),
        ("com.example.CartTest::adds", ""),
        ("adds", ""),
        ("tests/test_a.py::Group::test_b", "did not"),
        ("tests/test_c.py::test_twice", "did not"),
        ("tests/test_d.py::adds", "not in the JUnit report"),
    ],
)
def test_the_names_of_a_test(name, why):
    found = why_not_passed(REPORT, [name])
    assert why in found and bool(found) == bool(why)
    assert "not XML" in why_not_passed(REPORT[:-5], [name])


def test_the_advice_after_a_broken_verifier_is_true(evaluate):
    agent = {"command": "echo 42 > answer; cat /proc/sys/kernel/random/uuid"}
    evaluate.write(agent, verify="sh check.sh")
    (first,) = evaluate(code=1)
    assert "--rescore results.jsonl" in evaluate.done.stderr and "the agent runs again" in evaluate.done.stderr
    rescore, repeat = reversed(offered(evaluate.done.stderr).values())
    assert repeat == "waypost eval suite.toml --out results.jsonl"
    evaluate.write(agent)
    paste(rescore, evaluate.folder)
    (kept,) = evaluate.rows("results-rescored.jsonl")
    assert (kept["reward"], kept["agent_log"]) == (1, first["agent_log"])
    (again,) = evaluate()
    assert again["agent_log"] != first["agent_log"]
    assert f"start over, since their task has changed: {first['run']}" in evaluate.done.stderr


def test_an_agent_that_could_not_start_is_an_error(evaluate):
    goals = {"absent": "absent-agent", "no-script": "python3 agent.py", "worked": "echo 42 > answer; absent-tool"}
    evaluate.write(AGENT, [{"id": id, "goal": goal} for id, goal in goals.items()])
    rows = evaluate(code=1)
    assert [row["status"] for row in rows] == ["error", "error", "passed"]
    assert "The agent could not start" in rows[0]["reason"]
