"""The manual's pages on the Python API. griffe reads the source without running it, so no extra need be installed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

SOURCE = Path(__file__).parents[1] / "src"
WIDTH = 100
OTHER_TYPES = "These only describe values, and are not for import. A `Path` that waypost gives you is `pathlib`'s."

# A name goes to the first page that lists the start of its module's path.
PAGES = {
    "api-runs.md": ("Stores and runs", ("_runs.api", "_runs.options")),
    "api-agents.md": ("Tools and agents", ("_effects", "_agent", "_dialects", "_runs.waits", "_base.media")),
    "api-history.md": ("History and upkeep", ("_runs", "_upkeep", "_workspace", "_context", "_storage")),
    "api-episodes.md": ("Sandboxes, evaluations and fleets", ("_episodes", "_runtimes", "_evals", "_fleet")),
    "api-errors.md": ("Errors and holds", ("_base",)),
    "api-testing.md": ("Testing", ("testing",)),
    "api-integrations.md": ("Integrations", ("integrations",)),
}
# These open their pages. The rest follow in the order of the alphabet.
FIRST = ("Store", "Run", "RunView", "tool", "Call", "Agent", "Baselines", "Episodes", "Episode", "WaypostError")


def public_modules(module: Any) -> Iterator[Any]:
    if module.exports:
        yield module
    for name, inner in sorted(module.members.items()):
        if not inner.is_alias and inner.is_module and not name.startswith("_"):
            yield from public_modules(inner)


def target(thing: Any) -> Any:
    return thing.final_target if thing.is_alias else thing


def page_of(thing: Any) -> str:
    is_in_a_public_package = thing.path.startswith(("waypost.testing.", "waypost.integrations."))
    path = (thing.path if is_in_a_public_package else target(thing).path).removeprefix("waypost.")
    for page, (_, starts) in PAGES.items():
        if path.startswith(starts):
            return page
    raise LookupError(f"No page has {path}. Add its package to PAGES in {__file__}.")


def one_line(text: str) -> str:
    return " ".join(text.split())


def summary(thing: Any) -> str:
    return one_line(thing.docstring.value.partition("\n\n")[0]) if thing.docstring else ""


def prose(thing: Any) -> list[str]:
    """Its docstring as Markdown paragraphs. A section such as `Args:` becomes a list."""
    paragraphs = []
    for section in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if section.kind.value == "text":
            paragraphs.append(section.value)
        elif section.kind.value in ("parameters", "attributes"):
            paragraphs.append("\n".join(f"- `{item.name}`: {one_line(item.description)}" for item in section.value))
        elif section.kind.value == "raises":
            lines = [f"- Raises `{item.annotation}`: {one_line(item.description)}" for item in section.value]
            paragraphs.append("\n".join(lines))
        else:
            raise ValueError(f"{thing.path} has a docstring section that the manual cannot show: {section.kind.value}")
    return paragraphs


def spell_type(annotation: Any) -> str:
    """Without the private modules through which the source names some types: `views.RunView` is `RunView`."""
    text = str(annotation)
    for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
        if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("waypost._"):
            text = text.replace(f"{part.name}.", "")
    return text


def parameters(function: Any) -> list[str]:
    kinds = griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    words: list[str] = []
    before = None
    for parameter in function.parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if before is kinds.positional_only and parameter.kind is not before:
            words.append("/")
        if parameter.kind is kinds.keyword_only and before not in (kinds.keyword_only, kinds.var_positional):
            words.append("*")
        word = stars.get(parameter.kind, "") + parameter.name
        if parameter.annotation:
            word += f": {spell_type(parameter.annotation)}"
        if parameter.default is not None and parameter.kind not in stars:
            word += f" = {parameter.default}"
        words.append(word)
        before = parameter.kind
    return [*words, "/"] if before is kinds.positional_only else words


def signature(start: str, words: list[str], end: str = "") -> str:
    text = f"{start}({', '.join(words)}){end}"
    if len(text) > WIDTH:
        text = f"{start}(\n" + "".join(f"    {word},\n" for word in words) + f"){end}"
    return f"```text\n{text}\n```"


def is_field(member: Any) -> bool:
    return member.is_attribute and "property" not in member.labels and member.annotation is not None


def field(member: Any) -> str:
    has_default = member.value is not None and "class-attribute" in member.labels
    return f"{member.name}: {member.annotation}" + (f" = {member.value}" if has_default else "")


def struct_fields(kind: Any) -> list[str]:
    """In msgspec's order: a base's fields come first, and those that are keyword-only come last."""
    positional: list[str] = []
    named: list[str] = []
    for owner in reversed([kind, *kind.mro()]):
        fields = [member for member in owner.members.values() if is_field(member) and member.name[0] != "_"]
        (named if "kw_only" in owner.keywords else positional).extend(map(field, fields))
    return [*positional, "*", *named] if named else positional


def members(kind: Any) -> list[Any]:
    """Its own public members, then those that it inherits from classes of ours."""
    found = {}
    for owner in (kind, *kind.mro()):
        for name, member in owner.members.items():
            if not name.startswith("_") and not member.is_alias:
                found.setdefault(name, member)
    return list(found.values())


class Api:
    """The public names, and the private types that the signatures of the page in hand mention."""

    def __init__(self) -> None:
        self.package = griffe.load("waypost", search_paths=[SOURCE], allow_inspection=False)
        self.names = [module[str(name)] for module in public_modules(self.package) for name in module.exports]
        self.names.sort(key=lambda thing: FIRST.index(thing.name) if thing.name in FIRST else len(FIRST))
        self.public = {target(thing).path for thing in self.names}
        self.mentioned: dict[str, Any] = {}

    def private_types(self, *annotations: Any) -> list[Any]:
        parts = [part for each in annotations if isinstance(each, griffe.Expr) for part in each.iterate(flat=True)]
        paths = [part.canonical_path for part in parts if isinstance(part, griffe.ExprName)]
        found = [target(self.package[path.removeprefix("waypost.")]) for path in paths if path.startswith("waypost.")]
        return [thing for thing in found if thing.path not in self.public]

    def mention(self, *annotations: Any) -> None:
        for thing in self.private_types(*annotations):
            is_variable = thing.is_attribute and str(thing.value).startswith(("TypeVar(", "ParamSpec("))
            if thing.path not in self.mentioned and not is_variable and not self.is_internal(thing):
                self.mentioned[thing.path] = thing
                if thing.is_attribute:
                    self.mention(thing.value)
                elif thing.is_class:
                    self.mention(*(member.annotation for member in members(thing) if member.is_attribute))

    def is_internal(self, thing: Any) -> bool:
        """Whether a caller has no way to make one. An alias, a TypedDict and a Protocol only describe a value."""
        if not thing.is_class:
            return not thing.is_attribute
        bases = [str(base) for owner in (thing, *thing.mro()) for base in owner.bases]
        return not {"TypedDict", "Protocol"} & set(bases)

    def function(self, function: Any) -> list[str]:
        self.mention(function.returns, *(parameter.annotation for parameter in function.parameters))
        start = ("async " if "async" in function.labels else "") + function.name
        returns = f" -> {spell_type(function.returns)}" if function.returns else ""
        return [signature(start, parameters(function), returns), *prose(function)]

    def constructor(self, kind: Any) -> list[str]:
        """Nothing for a class that only waypost makes."""
        owners = (kind, *kind.mro())
        init = next((owner.members["__init__"] for owner in owners if "__init__" in owner.members), None)
        if init is None:
            fields = [member for member in members(kind) if is_field(member)]
            self.mention(*(member.annotation for member in fields))
            return [signature(kind.name, struct_fields(kind))] if fields else []
        annotations = [parameter.annotation for parameter in init.parameters]
        if any(map(self.is_internal, self.private_types(*annotations))):
            return []
        self.mention(*annotations)
        return [signature(kind.name, parameters(init))]

    def attribute(self, member: Any) -> str:
        # As in `read = _of_store(Store.read)`, which makes an async method of a sync one.
        if isinstance(member.value, griffe.ExprCall) and str(member.value.function).startswith("_of_"):
            return f"- `async {member.name}(...)`: as `{member.value.arguments[0]}`."
        self.mention(member.annotation)
        name = f"{member.name}: {member.annotation}" if member.annotation else member.name
        return f"- `{name}`" + (f": {one_line(member.docstring.value)}" if member.docstring else "")

    def body_of_class(self, kind: Any, level: str) -> list[str]:
        made = self.constructor(kind)
        paragraphs = [*made, *prose(kind)]
        private = [thing.name for thing in self.private_types(*kind.bases)]
        bases = [f"`{base}`" for base in kind.bases if str(base) not in (*private, "Struct", "TypedDict")]
        if bases:
            paragraphs.append(f"Extends {', '.join(bases)}.")
        said = "\n".join(paragraphs)
        has_fields = not any("__init__" in owner.members for owner in (kind, *kind.mro()))
        attributes = [
            self.attribute(member)
            for member in members(kind)
            if member.is_attribute
            and (member.docstring or not (has_fields and is_field(member)))
            and f"- `{member.name}`:" not in said
        ]
        if attributes:
            paragraphs += ["Members:", "\n".join(attributes)]
        for member in members(kind):
            if member.is_function:
                paragraphs += [f"{level} `{kind.name}.{member.name}`", *self.function(member)]
        return paragraphs

    def body(self, thing: Any, level: str) -> list[str]:
        if thing.is_class:
            return self.body_of_class(thing, level)
        if thing.is_function:
            return self.function(thing)
        return [f"```text\n{thing.name} = {thing.value}\n```", *prose(thing)]

    def page(self, name: str) -> list[str]:
        self.mentioned = {}
        paragraphs = [f"# {PAGES[name][0]}", "This page is part of the [Python API](api.md)."]
        for thing in self.names:
            if page_of(thing) == name:
                paragraphs += [f"## `{thing.path}`", *self.body(target(thing), "###")]
        if self.mentioned:
            paragraphs += ["## Other types in these signatures", OTHER_TYPES]
        for thing in sorted(self.mentioned.values(), key=lambda thing: (thing.name, thing.path)):
            paragraphs += [f"### `{thing.name}`", *self.body(thing, "####")]
        return paragraphs

    def index(self) -> list[str]:
        paragraphs = [
            "# Python API",
            "These are all the public names. They keep working from release to release, "
            "and anything that starts with `_` may not.",
        ]
        for page, (title, _) in PAGES.items():
            rows = ["| Name | What it is |", "| --- | --- |"]
            for thing in self.names:
                if page_of(thing) == page:
                    link = f"[`{thing.path.removeprefix('waypost.')}`]({page}#{thing.path.replace('.', '').lower()})"
                    rows.append(f"| {link} | {summary(target(thing))} |")
            paragraphs += [f"## [{title}]({page})", "\n".join(rows)]
        return paragraphs


def api_pages() -> dict[str, list[str]]:
    """Each page's paragraphs, by the name of its file."""
    api = Api()
    return {"api.md": api.index()} | {name: api.page(name) for name in PAGES}
