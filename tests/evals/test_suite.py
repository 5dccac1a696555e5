import itertools
import json
from statistics import fmean

import pytest

from waypost import UsageError
from waypost._evals.plan import attempt_id
from waypost._evals.scores import pass_at, summarize
from waypost._evals.suite import load_suite
from waypost._runs.options import check_id

TOP = 'baseline = "demo"\nagent = { command = "true" }\n'
TASK = '[[tasks]]\nid = "café"\ngoal = """Two\nlines."""\nverify = "true"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_inline_and_jsonl_tasks_read_alike_however_they_are_saved(tmp_path, encoding, ending):
    (folder := tmp_path / "mes tâches").mkdir()
    row = json.dumps({"id": "café", "goal": "Two\nlines.", "verify": "true", "tokens": None}, ensure_ascii=False)
    texts = {"inline.toml": f"\n{TOP}\n{TASK}\n", "rows.toml": TOP + 'tasks = "t.jsonl"', "t.jsonl": f"\n{row}\n \n\n"}
    for name, text in texts.items():
        (folder / name).write_bytes(text.replace("\n", ending).encode(encoding))
    (task,) = load_suite(folder / "inline.toml").tasks
    assert (task.id, task.goal) == ("café", "Two\nlines.")
    assert load_suite(folder / "rows.toml").tasks == [task]


def test_options_win_over_a_task_and_a_task_over_its_suite(tmp_path):
    (path := tmp_path / "s.toml").write_text(f"{TOP}turns = 1\ntokens = 1\nseconds = 1\n{TASK}tokens = 2\nseconds = 2")
    (task,) = load_suite(path, overrides={"seconds": 3.0, "tokens": None}).tasks
    assert (task.turns, task.tokens, task.seconds) == (1, 2, 3)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (TOP + TASK + 'verfy = "x"', ["task 'café'", "'verfy' is unknown", "'verify'?"]),
        (TOP + TASK + "seconds = -1", ["task 'café'", "'seconds' is -1"]),
        (TOP + TASK + "seconds = nan", ["task 'café'", "'seconds' is nan"]),
        (TOP + TASK + "tokens = true", ["task 'café'", "'tokens' is True"]),
        (TOP + TASK + 'may_change = "src"', ["task 'café'", "'may_change'", "a list"]),
        (TOP + TASK + 'files = "absent"', ["task 'café'", "'files'", "does not exist"]),
        (TOP + TASK + 'files = "s.toml"', ["task 'café'", "'files'", "Name a folder"]),
        (TOP + TASK + 'files = { "../x" = "" }', ["task 'café'", "'files' has the path '../x'"]),
        (TOP + TASK + 'verify_files = { a = "", "a/b" = "" }', ["task 'café'", "'verify_files' has the path 'a/b'"]),
        (TOP + TASK + 'may_change = ["/workspace/calc.py"]', ["task 'café'", "patterns start at the workspace"]),
        (TOP + TASK + "metadata = { day = 2020-01-01 }", ["task 'café'", "'metadata'"]),
        (TOP + TASK + 'baseline = "absent.toml"', ["task 'café'", "'baseline'", "does not exist"]),
        (TOP + TASK + TASK, ["task 'café' (number 2)", "'id' is that of an earlier task"]),
        (TOP + TASK.replace('verify = "true"', ""), ["task 'café'", "'verify' is missing"]),
        (TOP + TASK.replace('id = "café"', ""), ["task number 1", "'id' is missing"]),
        (TOP + "attempts = 0\n" + TASK, ["'attempts' is 0"]),
        (TOP, ["'tasks' lists no task"]),
        (TASK, ["'agent' is missing"]),
        ('agent = { command = "a", model = "b" }\n' + TASK, ["agent", "exactly one"]),
        ('agent = { comand = "a" }\n' + TASK, ["agent", "'command'?"]),
        ('agent = { model = "gpt" }\n' + TASK, ["agent", "'model'", "PROVIDER:NAME"]),
        ('agent = { function = "s.toml" }\n' + TASK, ["agent", "'function'", "FILE.py:FUNCTION"]),
        (TOP + "[[tasks]", ["not valid TOML"]),
    ],
)
def test_an_error_names_the_file_the_task_and_the_key(tmp_path, text, parts):
    (path := tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError) as refusal:
        load_suite(path)
    assert [part for part in (str(path), *parts) if part not in str(refusal.value)] == []
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 is not JSON"),
        ("[]", "line 2 is not a JSON object"),
        ('{"id": 7}', r"task 7 \(on line 2\).*'goal'"),
    ],
)
def test_an_error_in_jsonl_names_the_line(tmp_path, line, message):
    (tmp_path / "s.toml").write_text(TOP + 'tasks = "t.jsonl"')
    (tmp_path / "t.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(UsageError, match=f"t.jsonl.*{message}"):
        load_suite(tmp_path / "s.toml")


def test_every_task_has_a_run_id_of_its_own():
    tasks = ["HumanEval/0", "HumanEval-0", "HumanEval:0", "x" * 200, "x" * 199, "é", "è"]
    assert len({check_id(attempt_id("s" * 37, task, 10_000)) for task in tasks}) == len(tasks)


@pytest.mark.parametrize(("scored", "passed"), [(n, c) for n in (1, 4, 7) for c in range(n + 1)])
def test_pass_at_k_is_the_share_of_k_attempts_that_hold_a_pass(scored, passed):
    attempts = [True] * passed + [False] * (scored - passed)
    for k in range(1, scored + 1):
        assert pass_at(scored, passed, k) == pytest.approx(fmean(map(any, itertools.combinations(attempts, k))))


def test_errors_are_not_wrong_answers():
    def row(task, status):
        reward = {"passed": 1.0, "failed": 0.0, "error": None}[status]
        return {"task": task, "status": status, "reward": reward} | dict.fromkeys(
            ["retries", "input_tokens", "output_tokens", "seconds"], 1
        )

    rows = [row("a", "passed"), row("a", "error"), row("b", "failed"), row("b", "failed"), row("c", "error")]
    summary = summarize(rows)
    assert [task["pass_at"] for task in summary["tasks"]] == [
        {"1": 1, "2": None},
        {"1": 0, "2": 0},
        {"1": None, "2": None},
    ]
    assert [summary["total"][key] for key in ("reward", "errors", "failed", "tokens")] == [0.5, 2, 2, 10]
