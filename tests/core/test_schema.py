"""Reading what a model wrote, and the schemas that it is shown."""

import dataclasses
import json
from decimal import Decimal
from typing import Any, Literal

import attrs
import msgspec
import pydantic
import pytest
from jsonschema import Draft202012Validator

from m4trix_trio import ArgumentError, EventValidationError, Schema
from m4trix_trio.core.schema import RemoteParameters

MAKERS = {
    "struct": lambda name, fields: msgspec.defstruct(name, list(fields.items())),
    "dataclass": lambda name, fields: dataclasses.make_dataclass(name, fields.items()),
    "attrs": lambda name, fields: attrs.define(type(name, (), {"__annotations__": fields})),
    "pydantic": lambda name, fields: pydantic.create_model(name, **{key: (hint, ...) for key, hint in fields.items()}),
}


@pytest.fixture(params=MAKERS)
def record(request):
    return lambda name="Record", **fields: MAKERS[request.param](name, fields)


class ByNumber(msgspec.Struct, tag=True):
    id: int


class ByName(msgspec.Struct, tag=True):
    id: str


class Tree(msgspec.Struct):
    size: int
    children: list["Tree"] = []


def read(declared, json_text):
    return Schema(msgspec.defstruct("Record", [("x", declared)])).parse(f'{{"x": {json_text}}}').x


def check_portable(schema):
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}

    def check(node):
        assert node.get("type") != "array" or isinstance(node["items"], dict)
        assert "enum" not in node or "type" in node
        assert "$ref" not in node or node["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        return node

    json.loads(json.dumps(schema), object_hook=check)


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_values_are_converted_at_any_depth_in_every_kind_of_record(record, form):
    inner = record("Inner", n=int)
    outer = record(a=int, b=list[inner], c=inner | None, d=str)
    value = Schema(outer).parse(form({"a": 3.0, "b": '[{"n": "1"}]', "c": '{"n": 2.0}', "d": "4"}))
    assert repr(value) == "Record(a=3, b=[Inner(n=1)], c=Inner(n=2), d='4')"


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        (int, "9007199254740993.0", 9007199254740993),
        (int, '"1e3"', 1000),
        (float, '"2.5"', 2.5),
        (bool, '"false"', False),
        (int | None, '"null"', None),
        (Literal[1, 2], '"2"', 2),
        (dict[str, int], '{"a": "1"}', {"a": 1}),
        (tuple[int, int | str, Any, str | None], '["1", "2", "3", "null"]', (1, "2", "3", "null")),
        (tuple[int, Decimal], '["1", 0.10000000000000000001]', (1, Decimal("0.10000000000000000001"))),
        (
            list[ByNumber | ByName],
            '[{"type": "ByNumber", "id": "1"}, {"type": "ByName", "id": "1"}]',
            [ByNumber(1), ByName("1")],
        ),
        (Tree, '{"size": 1, "children": [{"size": "2", "children": "[]"}]}', Tree(1, [Tree(2)])),
    ],
)
def test_a_value_is_converted_only_as_far_as_its_type_needs(declared, given, expected):
    assert repr(read(declared, given)) == repr(expected)


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        *((int, each) for each in ("3.5", '"3.5"', "3.00000000000000000001", '"007"', "true", '""', "1e999999999")),
        (int, '"1e9999999999999999999999"'),
        (float, '"NaN"'),
        (float, '"9007199254740993"'),
        (bool, '"1"'),
        (list[int], '"3"'),
        pytest.param(list, '"' + "[" * 5000 + "]" * 5000 + '"', id="deep"),
    ],
)
def test_a_value_that_would_lose_something_is_refused(declared, given):
    with pytest.raises(EventValidationError):
        read(declared, given)


def test_every_problem_is_reported_and_nothing_that_can_be_converted(record):
    with pytest.raises(EventValidationError) as raised:
        Schema(record(a=int, b=int, c=list[int], d=str)).parse({"a": "1", "b": "x", "c": '[1, "y"]'})
    assert sorted(issue.path for issue in raised.value.issues) == ["$.b", "$.c[1]", "$.d"]


def test_a_schema_keeps_to_what_providers_accept(record):
    fields = {"a": list, "b": list[Any], "c": Literal["x", "y"], "d": Literal[1, "x"], "e": tuple[int, str]}
    schema = Schema(record(**fields, f=record("Inner", g=Literal["z"]))).json_schema
    check_portable(schema)
    assert "$ref" not in json.dumps(schema)
    good = {"a": [1], "b": [{}], "c": "x", "d": 1, "e": [1, "a"], "f": {"g": "z"}}
    fits = Draft202012Validator(schema).is_valid
    assert fits(good)
    assert not any(fits(good | bad) for bad in ({"d": 2}, {"e": [1, "a", 1]}, {"f": {"g": "y"}}))


def test_a_recursive_record_keeps_its_reference():
    check_portable(schema := Schema(Tree).json_schema)
    fits = Draft202012Validator(schema).is_valid
    assert [fits({"size": 1, "children": [{"size": 1, "children": [{"size": n}]}]}) for n in (1, "x")] == [True, False]


def test_records_that_are_each_used_twice_do_not_make_a_huge_schema():
    declared = int
    for level in range(25):
        declared = msgspec.defstruct(f"Level{level}", [("left", declared), ("right", declared)])
    check_portable(schema := Schema(declared).json_schema)
    assert len(json.dumps(schema)) < 200_000


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_a_union_at_the_root_of_a_remote_schema_becomes_one_object(union):
    by_id = {"properties": {"id": {"type": "integer"}, "more": {"$ref": "#"}}, "required": ["id"]}
    by_tags = {"allOf": [{"properties": {"tags": {"type": "array"}}}, {"required": ["tags"]}]}
    remote = RemoteParameters({union: [{"$ref": "#/definitions/ById"}, by_tags], "definitions": {"ById": by_id}})
    check_portable(schema := remote.json_schema)
    assert (list(schema["properties"]), schema["description"]) == (["id", "more", "tags"], "Give (id) or (tags).")
    assert remote.parse({"id": "1", "more": {"tags": "[2]"}}) == {"id": 1, "more": {"tags": [2]}}


@pytest.mark.parametrize("declared", [int, list[Tree], pydantic.RootModel[list[int]]])
def test_what_is_not_an_object_has_no_schema(declared):
    with pytest.raises(ArgumentError, match="has no schema"):
        Schema(declared)
