"""Tool schemas are mended for each provider, judged by the draft's own validator and the providers' stated rules."""

import copy
import json
import re

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, TypeAdapter

from waypost import UsageError
from waypost._dialects.schemas import fit_for_anthropic, fit_for_openai

both = pytest.mark.parametrize("fit", [fit_for_anthropic, fit_for_openai])


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


def taking(**properties):
    return {"type": "object", "properties": properties}


def dicts_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from dicts_in(each)


def fitted(fit, schema):
    before = repr(schema)
    sent = fit("find", schema)
    assert repr(schema) == before
    json.dumps(sent, allow_nan=False)
    Draft202012Validator.check_schema(sent, format_checker=None)
    assert sent["type"] == "object"
    assert not {"oneOf", "anyOf", "allOf", "$ref"} & sent.keys()
    if fit is fit_for_anthropic:
        assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in sent["properties"])
    else:
        assert not {"enum", "not"} & sent.keys()
        assert all(isinstance(node.get("items"), dict) for node in dicts_in(sent) if node.get("type") == "array")
    assert fit("find", sent) == sent
    return sent


@both
def test_a_fine_schema_comes_back_equal(fit):
    schema = taking(
        type={"type": ["string", "null"], "default": None, "pattern": "^a+$"},
        required={"type": "boolean"},
        items={"type": "array", "items": {"$ref": "#/$defs/row"}, "default": []},
        example={"default": {"type": "nonsense", "items": [1], "$ref": "data"}},
    )
    schema |= {"$defs": {"row": {"enum": [1, 2]}}, "required": [], "additionalProperties": False, "x-mine": [1]}
    assert fitted(fit, copy.deepcopy(schema)) == schema


SPAN = TypeAdapter(tuple[int, str]).json_schema()
OLD_SPAN = {"type": "array", "items": [{"type": "integer"}, {"type": "string"}], "additionalItems": False}
BY_KIND = [
    taking(kind={"const": "id"}, id={"type": "integer"}) | {"required": ["kind", "id"]},
    taking(kind={"const": "name"}, name={"$ref": "#/oneOf/0/properties/id"}) | {"required": ["kind", "name"]},
]
MENDED = {
    "nothing": ({}, [{}], []),
    "nulls": ({"type": "object", "properties": None, "required": None, "description": None}, [{}], []),
    "bare array": (taking(a={"anyOf": [{"type": "array"}, {"type": "null"}]}), [{"a": [1]}], [{"a": 1}]),
    "tuple": (taking(a=SPAN), [{"a": [1, "x"]}], [{"a": ["x", 1]}, {"a": [1, "x", 2]}]),
    "old tuple": (taking(a=OLD_SPAN), [{"a": [1, "x"]}], [{"a": ["x", 1]}, {"a": [1, "x", 2]}]),
    "ref into an old tuple": (taking(a=OLD_SPAN, b={"$ref": "#/properties/a/items/1"}), [{"b": "x"}], [{"b": 1}]),
    "old bound": (taking(a={"minimum": 0, "exclusiveMinimum": True}), [{"a": 1}], [{"a": 0}]),
    "old open bound": (taking(a={"maximum": 5, "exclusiveMaximum": False}), [{"a": 5}], [{"a": 6}]),
    "old required": (taking(a={"type": "string", "required": True}, b={"required": False}), [{"a": ""}], [{}]),
    "a type's name": (taking(a="string"), [{"a": ""}], [{"a": 1}]),
    "ref at the top": (Tree.model_json_schema(), [{"label": "", "children": [{"label": ""}]}], [{"children": [{}]}]),
    "union": ({"oneOf": BY_KIND}, [{"kind": "id", "id": 1}, {"kind": "name", "name": 2}], [{}, {"kind": "other"}]),
    "all of": ({"allOf": [{"required": ["a"]}, taking(a={"type": "string"})]}, [{"a": ""}], [{}, {"a": 1}]),
    "object or null": ({"anyOf": [taking(a={"type": "string"}), {"type": "null"}]}, [{"a": ""}], [{"a": 1}]),
}


@both
@pytest.mark.parametrize(("schema", "taken", "refused"), MENDED.values(), ids=MENDED)
def test_a_mended_schema_means_what_it_meant(fit, schema, taken, refused):
    validator = Draft202012Validator(fitted(fit, schema))
    assert [arguments for arguments in taken + refused if validator.is_valid(arguments)] == taken


@both
def test_what_cannot_stay_a_keyword_is_described(fit):
    schema = taking(a={"type": "number", "default": float("nan"), "description": "A limit."}, b={"type": "int"})
    sent = fitted(fit, schema | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})
    assert sent["description"] == 'oneOf: [{"required": ["a"]}, {"required": ["b"]}]'
    assert sent["properties"] == {
        "a": {"type": "number", "description": "A limit.\ndefault: NaN"},
        "b": {"description": 'type: "int"'},
    }


def test_each_provider_gets_only_its_own_mends():
    schema = taking(**{"$top": {"type": "integer"}, "word": {"pattern": r"\p{L}+"}})
    schema |= {"required": ["$top"], "additionalProperties": False, "not": {"required": ["all"]}}
    anthropic = fitted(fit_for_anthropic, schema)
    assert 'required property "$top"' in anthropic["description"]
    assert anthropic["properties"] == {"word": {"pattern": r"\p{L}+"}}
    assert Draft202012Validator(anthropic).is_valid({"$top": 3})
    openai = fitted(fit_for_openai, schema)
    assert openai["description"] == 'not: {"required": ["all"]}'
    assert openai["properties"] == {"$top": {"type": "integer"}, "word": {"description": r'pattern: "\\p{L}+"'}}


@both
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string"}, "has the type 'string'"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "allows no object"),
        (taking(a={"$ref": "#/$defs/gone"}), "#/$defs/gone"),
        (taking(a={"$ref": "other.json"}), "other.json"),
        (taking(a=7), "has 7 where a schema belongs"),
        ({"$ref": "#"}, "made of itself"),
        ([], "is a list"),
    ],
)
def test_a_schema_beyond_mending_is_refused_by_name(fit, schema, cause):
    with pytest.raises(UsageError, match=f"^Tool find: .*{re.escape(cause)}.*leave the tool out"):
        fit("find", schema)
