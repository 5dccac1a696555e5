"""The rules of docs/architecture.md that neither ruff nor the import contracts can see."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import waypost

SOURCE = Path(waypost.__file__).parent
STAGED = {"fold", "progress", "staged", "draft"}


def found_outside(is_wrong, *allowed):
    found = []
    for path in sorted(SOURCE.rglob("*.py")):
        name = str(path.relative_to(SOURCE))
        if not name.startswith(allowed):
            found += [f"{name}:{node.lineno}" for node in ast.walk(ast.parse(path.read_text())) if is_wrong(node)]
    return found


def writes_staged_state(node):
    if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store | ast.Del)):
        return False
    *holders, name = ast.unparse(node).split(".")
    return bool(STAGED.intersection(holders)) or (holders[-1] == "session" and name in STAGED)


def reaches_into_a_bag(node):
    if not isinstance(node, ast.Attribute):
        return False
    holder = ast.unparse(node.value)
    return (node.attr == "detail" and "note" in holder) or (node.attr == "options" and "setup" in holder)


@pytest.mark.parametrize(
    ("is_wrong", "wrong", "right"),
    [
        (writes_staged_state, "session.fold.progress.turn += 1", "turn = session.fold.progress.turn"),
        (writes_staged_state, "progress.inbox = ()", "progress = session.fold.progress"),
        (writes_staged_state, "session.fold = other", "self.fold = other"),
        (reaches_into_a_bag, "note.detail['name']", "Plan.of(note).steps"),
        (reaches_into_a_bag, "fold.setup.options.get('command')", "session.options.get('wait')"),
    ],
)
def test_the_checks_tell_wrong_from_right(is_wrong, wrong, right):
    assert any(map(is_wrong, ast.walk(ast.parse(wrong))))
    assert not any(map(is_wrong, ast.walk(ast.parse(right))))


def test_only_the_session_writes_staged_state():
    builds_records_of_its_own = ("_journal/", "_upkeep/json_checkpoint.py")
    assert found_outside(writes_staged_state, "_runs/session/", *builds_records_of_its_own) == []


def test_notes_and_options_are_read_through_their_types():
    allowed = ("_journal/notes.py", "_journal/extensions.py", "_runs/session/draft.py")  # a draft only redacts them
    assert found_outside(reaches_into_a_bag, *allowed) == []


def test_the_core_names_no_feature_that_is_built_on_it():
    texts = {path.name: path.read_text() for path in (SOURCE / "_runs").rglob("*.py")}
    assert [name for name, text in texts.items() if re.search("episode|framework|trial", text, re.IGNORECASE)] == []


def test_mypy_refuses_a_word_that_no_record_has(tmp_path):
    pytest.importorskip("mypy")
    lines = ["from waypost._journal.records import Record", 'Record(1, "hold", 0.0)', 'Record(1, "hodl", 0.0)']
    (tmp_path / "typo.py").write_text("\n".join(lines))
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "typo.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert re.findall(r"^typo.py:(\d+): error", said, re.MULTILINE) == ["3"]
