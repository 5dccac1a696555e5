"""The public names and the command line, as data; and what a later release may not do to them.

Run as a program, it prints the description. That loads every integration, so the test gives it a process.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import json
import pkgutil
import re
import sys
import textwrap
import typing
from importlib.metadata import entry_points
from unittest import mock

import typer.main

import waypost.integrations

MADE_BY_WAYPOST = {"AsyncRun", "Attempt", "Episode", "Run", "RunView", "StreamedRun"}  # no user calls these classes
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__iter__", "__aiter__", "__await__"}


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] == "waypost"


@functools.cache
def names_in(module_name):
    """A module's names, with those that it imports only for the type checker."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    for block in ast.parse(inspect.getsource(module)).body:
        if isinstance(block, ast.If) and ast.unparse(block.test) == "TYPE_CHECKING":
            exec(compile(ast.Module(block.body, []), module_name, "exec"), names)
    return names


def classes_in(annotation, module_name):
    """Our classes that an annotation mentions."""
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str):
        text = inspect.formatannotation(annotation)
    found = []
    for first, *rest in (word.split(".") for word in re.findall(r"[\w.]+", text)):
        value = names_in(module_name).get(first, sys.modules.get(first))
        for name in rest:
            value = getattr(value, name, None)
        found += [kind for kind in (value, *typing.get_args(value)) if inspect.isclass(kind) and is_ours(kind)]
    return found


def describe_default(value):
    if value is inspect.Parameter.empty:
        return "required"
    if value is None or isinstance(value, bool | int | float | str | bytes | tuple):
        return repr(value)
    return "optional"


def describe_parameters(function):
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            parameters["*"] = {"default": "optional"}
        elif parameter.kind is parameter.VAR_KEYWORD:
            parameters |= describe_keywords(function, parameter.annotation)
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            parameters[f"#{position}"] = {"default": describe_default(parameter.default)}
        elif not parameter.name.startswith("_"):
            parameters[parameter.name] = {"default": describe_default(parameter.default)}
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                parameters[parameter.name]["position"] = position
    return parameters


def describe_keywords(function, annotation):
    if "Unpack[" not in str(annotation):
        return {"**": {"default": "optional"}}
    (options,) = classes_in(annotation, function.__module__)
    return {name: {"default": "optional"} for name in options.__annotations__ if not name.startswith("_")}


def assigned_attributes(kind):
    """The names that `__init__` sets on `self`."""
    init = vars(kind).get("__init__")
    if not inspect.isfunction(init) or init.__code__.co_filename.startswith("<"):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stored if ast.unparse(node.value) == "self"]


class Library:
    """Describes the exported names, and in `classes` every class that can be reached from them."""

    def __init__(self):
        self.classes = {}

    def keys_of(self, annotation, module_name):
        return [self.add_class(kind) for kind in classes_in(annotation, module_name)]

    def describe_function(self, function):
        returned = inspect.signature(function).return_annotation
        return {
            "parameters": describe_parameters(function),
            "async": inspect.iscoroutinefunction(function),
            "gives": self.keys_of(returned, function.__module__),
        }

    def describe_member(self, member):
        if isinstance(member, property):
            described = {"gives": self.describe_function(member.fget)["gives"]}
            if member.fset:
                described["settable"] = True
            return described
        if isinstance(member, functools.cached_property):
            return {"gives": self.describe_function(member.func)["gives"]}
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            return self.describe_function(function)
        return {"gives": []}

    def add_class(self, kind):
        key = f"{kind.__module__}.{kind.__qualname__}"
        if key in self.classes:
            return key
        members = self.classes[key] = {}
        for base in filter(is_ours, reversed(kind.__mro__)):
            for name in assigned_attributes(base):
                if not name.startswith("_"):
                    members[name] = {"gives": []}
            for name, member in vars(base).items():
                if not name.startswith("_") or name in PROTOCOLS:
                    members[name] = self.describe_member(member)
            for name, annotation in inspect.get_annotations(base).items():
                if not name.startswith("_"):
                    members[name] = {"gives": self.keys_of(annotation, base.__module__)}
        return key

    def describe_export(self, name, value):
        if not inspect.isclass(value):
            return self.describe_function(value)
        bases = [base.__name__ for base in value.__mro__[1:] if not is_ours(base) or base.__name__ in waypost.__all__]
        described = {"gives": [self.add_class(value)], "bases": bases}
        if name not in MADE_BY_WAYPOST:
            with contextlib.suppress(ValueError):  # an error that takes what Exception takes has no signature
                described["parameters"] = describe_parameters(value)
        return described


def describe_library():
    modules = ["waypost", "waypost.testing", "waypost.integrations"]
    for found in pkgutil.iter_modules(waypost.integrations.__path__):
        if not found.name.startswith("_"):
            modules.append(f"waypost.integrations.{found.name}")
    library = Library()
    names = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            names[f"{module.__name__}.{name}"] = library.describe_export(name, getattr(module, name))
    return {"names": names, "classes": library.classes}


def describe_command(command, name):
    parameters = {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        described = {
            "default": "required" if parameter.required else describe_default(parameter.default),
            "is_flag": getattr(parameter, "is_flag", False),
            "repeats": parameter.multiple or parameter.nargs != 1,
        }
        if parameter in arguments:
            parameters[f"#{arguments.index(parameter)}"] = described
        else:
            parameters |= dict.fromkeys(parameter.opts + parameter.secondary_opts, described)
    commands = {name: {"parameters": parameters, "gives": []}}
    for word, below in getattr(command, "commands", {}).items():
        commands |= describe_command(below, f"{name} {word}")
    return commands


def describe_commands():
    """Taken from what the installed command hands to Typer, since `--help` hides the aliases."""
    (script,) = entry_points(group="console_scripts", name="waypost")
    with (
        mock.patch("typer.main.get_command", wraps=typer.main.get_command) as get_command,
        mock.patch("sys.argv", ["waypost", "--help"]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        script.load()()
    return describe_command(typer.main.get_command(*get_command.call_args_list[0].args), "waypost")


def parameter_breaks(old, new, where):
    for name, was in old.items():
        if name not in new:
            yield f"{where} no longer takes {name}"
            continue
        for aspect, value in was.items():
            is_free = aspect == "default" and value == "required"
            is_spelled_out = value == "optional" and new[name]["default"] != "required"
            if new[name].get(aspect) != value and not is_free and not is_spelled_out:
                yield f"{where}: the {aspect} of {name} was {value} and is {new[name].get(aspect)}"
    for name in new.keys() - old.keys():
        if new[name]["default"] == "required":
            yield f"{where} now requires {name}"


class Comparison:
    """Classes are paired by where they are reached, so one that is not exported may move or change its name."""

    def __init__(self, old, new):
        self.old = old
        self.new = new
        self.compared = {}

    def breaks(self):
        return sorted(set(self.member_breaks(self.old["names"], self.new["names"], "")))

    def member_breaks(self, old, new, prefix):
        for name, was in old.items():
            if name in new:
                yield from self.value_breaks(was, new[name], prefix + name)
            else:
                yield f"{prefix}{name} is gone"

    def value_breaks(self, old, new, where):
        if ("async" in old) != ("async" in new) or old.get("async") != new.get("async"):
            yield f"{where} is called in another way"
        if old.get("settable") and not new.get("settable"):
            yield f"{where} can no longer be set"
        for base in set(old.get("bases", [])) - set(new.get("bases", [])):
            yield f"{where} is no longer a {base}"
        if "parameters" in old:
            yield from parameter_breaks(old["parameters"], new.get("parameters", {}), where)
        for key in old["gives"]:
            candidates = [self.class_breaks(key, other) for other in new["gives"]]
            yield from min(candidates, key=len, default=[f"{where} no longer gives a {key}"])

    def class_breaks(self, old_key, new_key):
        pair = (old_key, new_key)
        if pair not in self.compared:
            self.compared[pair] = []  # a class may lead back to itself
            prefix = old_key.rpartition(".")[2] + "."
            found = self.member_breaks(self.old["classes"][old_key], self.new["classes"][new_key], prefix)
            self.compared[pair] = list(found)
        return self.compared[pair]


if __name__ == "__main__":
    surface = describe_library()
    surface["names"] |= describe_commands()
    json.dump(surface, sys.stdout)
