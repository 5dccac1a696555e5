"""A program can name the type of whatever a public call returns, and read what the call is for."""

import importlib
import inspect
import pkgutil
import typing

import pytest

import waypost
import waypost.integrations
from waypost._base import errors

INTEGRATIONS = [module.name for module in pkgutil.iter_modules(waypost.integrations.__path__)]
MODULES = ["waypost", "waypost.testing", "waypost.integrations"]
MODULES += [f"waypost.integrations.{name}" for name in INTEGRATIONS if not name.startswith("_")]


@pytest.fixture(scope="module")
def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("waypost.")


def callables(exported):
    """Functions, classes, and the methods and properties that we wrote. LangChain's base class is not ours."""
    for name, thing in exported.items():
        if inspect.isfunction(thing):
            yield name, thing
        elif inspect.isclass(thing) and is_ours(thing):
            if not any(base.__module__.startswith("lang") for base in thing.__mro__):
                yield name, thing
            for member in dir(thing):
                function = inspect.getattr_static(thing, member)
                function = getattr(function, "fget", None) or getattr(function, "__func__", function)
                if inspect.isfunction(function) and is_ours(function) and (member[0] != "_" or member == "__init__"):
                    yield f"{name}.{member}", function


def types_in(hint):
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from types_in(inner)
    yield typing.get_origin(hint) or hint


def test_every_returned_type_is_exported(exported):
    missing = []
    for name, thing in callables(exported):
        hints = typing.get_type_hints(thing)
        given_out = [field for field in hints if field[0] != "_"] if inspect.isclass(thing) else ["return"]
        for kind in types_in([hints.get(field) for field in given_out]):
            if inspect.isclass(kind) and is_ours(kind) and kind not in exported.values():
                missing.append(f"{kind.__name__}, from {name}")
    assert missing == []


def test_every_error_is_exported(exported):
    kinds = [kind for kind in vars(errors).values() if inspect.isclass(kind) and issubclass(kind, errors.WaypostError)]
    assert len(kinds) > 10 and [kind for kind in kinds if kind not in exported.values()] == []


def test_every_public_callable_has_a_docstring(exported):
    undocumented = [name for name, thing in callables(exported) if not inspect.getdoc(thing)]
    assert [name for name in undocumented if not name.endswith("__init__")] == []
