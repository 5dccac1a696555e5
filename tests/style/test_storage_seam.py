"""Only `_storage` knows the tables."""

import ast
import re
from pathlib import Path

import pytest

import waypost

SOURCE = Path(waypost.__file__).parent
SQL = re.compile(
    r"\b(SELECT\b.*\bFROM|INSERT INTO|UPDATE\b.*\bSET|DELETE FROM|(CREATE|ALTER|DROP) (TABLE|INDEX)|PRAGMA|VACUUM)\b",
    re.DOTALL,
)
# A crash test compares the SQLite files that the program under test has written. Those are not a store.
READS_OTHER_DATABASES = ("sqlite_schema", 'SELECT * FROM "')


def leaks(code):
    """Each use of a `db` attribute, and each string that holds SQL."""
    found = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and node.attr in ("db", "_db"):
            found.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and SQL.search(node.value):
            found.append(node.value)
    return found


def test_no_other_package_touches_the_database():
    found = []
    for path in SOURCE.rglob("*.py"):
        package = path.relative_to(SOURCE).parts[0]
        if package == "_storage":
            continue
        for leak in leaks(path.read_text()):
            if not (package == "testing" and any(words in leak for words in READS_OTHER_DATABASES)):
                found.append(f"{path.relative_to(SOURCE)}: {leak}")
    assert found == []


@pytest.mark.parametrize("code", ["storage.db.now()", "x = journal.catalog.db", "'SELECT id FROM runs'", "'VACUUM'"])
def test_a_leak_is_noticed(code):
    assert len(leaks(code)) == 1
