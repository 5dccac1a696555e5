"""Mend a tool's JSON schema so that a provider takes it. One schema that it refuses fails the whole request.

Both providers want valid JSON Schema 2020-12, with a plain object at the top. A rule that cannot stay as a keyword
moves into the description, where the model still reads it. The names and shapes of the arguments never change, so a
call needs no translating back.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from waypost._base.errors import UsageError

Json = dict[str, Any]

_ONE_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties", "contentSchema"}
_LIST_OF_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_ANTHROPIC_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


class _Unusable(Exception):
    """The schema cannot be mended. The message gives the cause."""


def fit_for_anthropic(tool: str, schema: Json) -> Json:
    """A copy of `schema` that Anthropic takes as the `input_schema` of `tool`.

    Raises `UsageError` if it cannot be mended.
    """
    fitted = _fit(tool, schema, refused_at_top=_COMBINATIONS)
    _describe_refused_names(fitted)
    return _with_references_kept(tool, fitted, schema)


def fit_for_openai(tool: str, schema: Json) -> Json:
    """A copy of `schema` that both of OpenAI's APIs take as the `parameters` of `tool`, which is not strict.

    Raises `UsageError` if it cannot be mended.
    """
    fitted = _fit(tool, schema, refused_at_top=(*_COMBINATIONS, "enum", "const", "not"))
    fitted = _with_references_kept(tool, fitted, schema)
    for node in _nodes(fitted):
        _give_items(node)
        if "pattern" in node and not _compiles(node["pattern"]):
            _move_to_description(node, "pattern")
    return fitted


def _refusal(tool: str, cause: object) -> UsageError:
    return UsageError(f"Tool {tool}: its schema {cause}. Correct the schema, or leave the tool out.")


def _fit(tool: str, schema: Json, refused_at_top: tuple[str, ...]) -> Json:
    if not isinstance(schema, dict):
        raise _refusal(tool, f"is a {type(schema).__name__}, not a JSON object")
    try:
        top = _inlined(_valid(schema), schema)
        _flatten(top, schema)
        for keyword in refused_at_top:
            if keyword in top:
                _move_to_description(top, keyword)
        if not _may_be_object(top):
            raise _Unusable(f"has the type {top['type']!r}, but a model passes an object of named arguments")
    except _Unusable as cause:
        raise _refusal(tool, cause) from None
    except RecursionError:
        raise _refusal(tool, "is nested too deeply, or is made of itself") from None
    top["type"] = "object"
    top.setdefault("properties", {})
    return top


# Valid JSON Schema 2020-12


def _valid(schema: Any) -> Any:
    """A deep copy in which every keyword has a value that the draft allows."""
    if isinstance(schema, bool):
        return schema
    if isinstance(schema, str) and schema in _TYPES:
        return {"type": schema}
    if not isinstance(schema, dict):
        raise _Unusable(f"has {schema!r:.60} where a schema belongs")
    node = dict(schema)
    _update_old_tuple(node)
    _update_old_bounds(node)
    _update_old_required(node)
    _drop_repeats(node)
    for keyword in list(node):
        _check_keyword(node, keyword)
    return {keyword: _valid_value(keyword, value) for keyword, value in node.items()}


def _valid_value(keyword: str, value: Any) -> Any:
    if keyword in _ONE_SCHEMA:
        return _valid(value)
    if keyword in _LIST_OF_SCHEMAS:
        return [_valid(each) for each in value]
    if keyword in _SCHEMAS_BY_NAME:
        return {name: _valid(each) for name, each in value.items()}
    if isinstance(value, str | int):
        return value
    return json.loads(json.dumps(value))


def _update_old_tuple(node: Json) -> None:
    """Before 2020-12 a tuple was a list under `items`."""
    if isinstance(node.get("items"), list | tuple):
        positions = node.pop("items")
        if positions:
            node["prefixItems"] = positions
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")


def _update_old_bounds(node: Json) -> None:
    """In draft 4 and OpenAPI 3.0, `exclusiveMinimum` is a flag on `minimum`."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool):
            is_exclusive = node.pop(flag)
            if is_exclusive and bound in node:
                node[flag] = node.pop(bound)


def _update_old_required(node: Json) -> None:
    """In draft 3 a property says of itself that it is required. Its parent has read the flag by now."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties = node.get("properties")
    if not isinstance(properties, dict):
        return
    flagged = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
    listed = node.get("required") or []
    if flagged and _is_names(listed):
        node["required"] = [*listed, *flagged]


def _drop_repeats(node: Json) -> None:
    for keyword in ("required", "type"):
        if _is_names(node.get(keyword)):
            node[keyword] = list(dict.fromkeys(node[keyword]))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_names(value: Any) -> bool:
    return _is_list(value) and all(map(_is_text, value))


def _is_type(value: Any) -> bool:
    if _is_list(value):
        return bool(value) and all(each in _TYPES for each in value)
    return value in _TYPES


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and _is_json(value)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


_ALLOWED: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _is_names,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "$id": lambda value: _is_text(value) and not value.partition("#")[2],
    **dict.fromkeys(_ONE_SCHEMA, lambda value: value is not None),
    **dict.fromkeys(_LIST_OF_SCHEMAS, lambda value: _is_list(value) and len(value) > 0),
    **dict.fromkeys(_SCHEMAS_BY_NAME, lambda value: isinstance(value, dict)),
    **dict.fromkeys(("enum", "examples"), lambda value: _is_list(value) and _is_json(value)),
    **dict.fromkeys(("description", "title", "format", "pattern", "$ref", "$schema", "$comment"), _is_text),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _is_count),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), lambda value: isinstance(value, bool)),
}


def _check_keyword(node: Json, keyword: str) -> None:
    value = node[keyword]
    if _ALLOWED.get(keyword, _is_json)(value):
        return
    if value is None or value in ([], {}):  # how several languages write "not set"
        del node[keyword]
    else:
        _move_to_description(node, keyword)


def _move_to_description(node: Json, keyword: str) -> None:
    _describe(node, f"{keyword}: {_written(node.pop(keyword))}")


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _describe(node: Json, text: str) -> None:
    earlier = node.get("description")
    node["description"] = f"{earlier}\n{text}" if earlier else text


def _nodes(schema: Any) -> Iterator[Json]:
    """Every schema in a valid one, parents first. A parent may be changed before its children are found."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in list(schema.items()):
        if keyword in _ONE_SCHEMA:
            yield from _nodes(value)
        elif keyword in _LIST_OF_SCHEMAS:
            for each in value:
                yield from _nodes(each)
        elif keyword in _SCHEMAS_BY_NAME:
            for each in value.values():
                yield from _nodes(each)


# References


def _target(reference: str, root: Json) -> Any:
    """What a `$ref` points to in `root`, or None."""
    if reference != "#" and not reference.startswith("#/"):
        return _named(reference, root)
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if _is_list(found):
            found = {str(index): each for index, each in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _named(reference: str, value: Any) -> Any:
    """The schema that has `reference` for its `$id` or its anchor, or None."""
    if isinstance(value, dict):
        if reference in (value.get("$id"), f"#{value.get('$anchor')}"):
            return value
        value = list(value.values())
    if _is_list(value):
        for each in value:
            found = _named(reference, each)
            if found is not None:
                return found
    return None


def _valid_target(reference: str, original: Json) -> Any:
    target = _target(reference, original)
    if target is None:
        raise _Unusable(f"has a $ref to {reference!r:.100}, which is not in it")
    return _valid(target)


def _inlined(node: Any, original: Json) -> Json:
    """`node`, with what its own `$ref` points to written out in it."""
    if not isinstance(node, dict):
        return {}
    if "$ref" not in node:
        return node
    own = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
    target = _inlined(_valid_target(node["$ref"], original), original)
    merged = target | own
    if "properties" in target and "properties" in own:
        merged["properties"] = target["properties"] | own["properties"]
    if "required" in target and "required" in own:
        merged["required"] = list(dict.fromkeys([*target["required"], *own["required"]]))
    return merged


def _with_references_kept(tool: str, fitted: Json, original: Json) -> Json:
    """Mending moves schemas about. One that a `$ref` no longer finds is put under `$defs`."""
    moved: dict[str, str] = {}
    waiting = list(_nodes(fitted))
    while waiting:
        node = waiting.pop()
        reference = node.get("$ref")
        if reference is None or _target(reference, fitted) is not None:
            continue
        if reference not in moved:
            try:
                target = _valid_target(reference, original)
            except _Unusable as cause:
                raise _refusal(tool, cause) from None
            definitions = fitted.setdefault("$defs", {})
            name = f"moved{len(definitions)}"
            while name in definitions:
                name += "_"
            definitions[name] = target
            moved[reference] = f"#/$defs/{name}"
            waiting.extend(_nodes(target))
        node["$ref"] = moved[reference]
    return fitted


# The top of the schema


def _may_be_object(node: Json) -> bool:
    kind = node.get("type", "object")
    return kind == "object" or (_is_list(kind) and "object" in kind)


def _flatten(top: Json, original: Json) -> None:
    """Give `top` the properties of the schemas that it combines, and require what they require in every case."""
    for keyword in _COMBINATIONS:
        if keyword not in top:
            continue
        copies = [_inlined(_valid(branch), original) for branch in top[keyword]]
        branches = [branch for branch in copies if _may_be_object(branch)]
        if not branches:
            raise _Unusable(f"allows no object in its {keyword}, but a model passes an object of named arguments")
        for branch in branches:
            _flatten(branch, original)
        _gather_properties(top, branches, "allOf" if keyword == "allOf" else "anyOf")
        _gather_required(top, branches, every_branch_holds=keyword == "allOf")


def _gather_properties(top: Json, branches: list[Json], combination: str) -> None:
    forms: dict[str, list[Any]] = {}
    for branch in branches:
        for name, form in branch.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    properties = top.setdefault("properties", {})
    for name, found in forms.items():
        properties.setdefault(name, found[0] if len(found) == 1 else {combination: found})


def _gather_required(top: Json, branches: list[Json], *, every_branch_holds: bool) -> None:
    lists = [branch.get("required", []) for branch in branches]
    names = [name for each in lists for name in each]
    if not every_branch_holds:
        names = [name for name in names if all(name in each for each in lists)]
    if names:
        top["required"] = list(dict.fromkeys([*top.get("required", []), *names]))


# What only one provider refuses


def _describe_refused_names(top: Json) -> None:
    """Anthropic checks the names of the top properties only, and passes on arguments that the schema does not list."""
    required = top.get("required", [])
    for name in list(top["properties"]):
        if _ANTHROPIC_PROPERTY.fullmatch(str(name)):
            continue
        need = "required" if name in required else "optional"
        form = top["properties"].pop(name)
        _describe(top, f"Also takes the {need} property {_written(name)}, under exactly that name: {_written(form)}")
        if name in required:
            required.remove(name)
        top.pop("additionalProperties", None)
        top.pop("unevaluatedProperties", None)


def _give_items(node: Json) -> None:
    """OpenAI wants a schema under `items` in every array, a tuple too."""
    kind = node.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    if not is_array or isinstance(node.get("items"), dict):
        return
    if node.get("items") is False:
        length = len(node.get("prefixItems", []))
        node["maxItems"] = min(length, node.get("maxItems", length))
    node["items"] = {}


def _compiles(pattern: str) -> bool:
    """OpenAI refuses a pattern that Python cannot read, such as one with `\\p{L}`."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True
