"""The source says one thing a line: no `a, b = x, y`, and no `text * condition`."""

import ast
from pathlib import Path

import pytest

import waypost

SOURCE = Path(waypost.__file__).parent
SEQUENCES = (ast.JoinedStr, ast.List, ast.Tuple)


def is_parallel_assignment(node):
    """A swap is excused, as it cannot be written one name at a time."""
    if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.Tuple):
        return False
    target = node.targets[0]
    if not isinstance(target, ast.Tuple):
        return False
    return sorted(map(ast.unparse, target.elts)) != sorted(map(ast.unparse, node.value.elts))


def is_sequence(node):
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | bytes)
    return isinstance(node, SEQUENCES)


def is_condition(node):
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        return name in ("bool", "any", "all", "isinstance", "startswith", "endswith") or name.startswith(
            ("is_", "has_")
        )
    return isinstance(node, ast.Compare | ast.BoolOp)


def is_count(node):
    """Without types, a bare name might be a flag. Write a real count as a number, a constant, a sum or `len(...)`."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("len", "int", "max", "min")
    if isinstance(node, ast.Name):
        return node.id.isupper() or node.id.endswith(("count", "width", "depth", "size", "length"))
    return isinstance(node, ast.Constant | ast.BinOp)


def is_product_with_condition(node):
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return False
    if is_condition(node.left) or is_condition(node.right):
        return True
    return is_sequence(node.left) and not is_count(node.right)


@pytest.mark.parametrize(
    ("is_tight", "tight", "plain"),
    [
        (is_parallel_assignment, "a, b = x, y", "a, b = pair"),
        (is_parallel_assignment, "a, b = b, 1", "a, b = b, a"),
        (is_product_with_condition, "'s' * (n != 1)", "'-' * 80"),
        (is_product_with_condition, "['--force'] * force", "['?'] * len(values)"),
        (is_product_with_condition, "text * bool(x)", "price * tokens"),
    ],
)
def test_the_check_tells_tight_from_plain(is_tight, tight, plain):
    assert any(map(is_tight, ast.walk(ast.parse(tight))))
    assert not any(map(is_tight, ast.walk(ast.parse(plain))))


@pytest.mark.parametrize("is_tight", [is_parallel_assignment, is_product_with_condition])
def test_the_source_is_plain(is_tight):
    found = []
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if is_tight(node):
                found.append(f"{path.relative_to(SOURCE)}:{node.lineno}: {ast.unparse(node)}")
    assert not found, "Write these as plain statements:\n" + "\n".join(found)
