"""A refusal lists every bad field."""

import dataclasses
import json
from typing import Annotated, Generic, Literal, NotRequired, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest

from m4trix_trio import EventValidationError, event
from m4trix_trio.core import bad_fields
from m4trix_trio.http import expose
from tests.http.direct import call, closing
from tests.kit import Start

T = TypeVar("T")
checked = []


class Cat(msgspec.Struct, tag=True):
    lives: int
    name: str


class Dog(msgspec.Struct, tag=True):
    name: int


class Pair(msgspec.Struct, Generic[T], forbid_unknown_fields=True):
    left: T
    right: T


@dataclasses.dataclass
class Row:
    x: int
    y: int

    def __post_init__(self):
        checked.append(self)


@attrs.define
class Point:
    x: int
    y: int


class Extra(TypedDict):
    a: NotRequired[int]
    b: int


@event("order")
class Order(msgspec.Struct, rename="camel"):
    count: Annotated[int, msgspec.Meta(ge=1)]
    item_name: str
    size: Literal["s", "m"] = "s"
    rows: list[Row] = []
    pet: Dog | Cat | None = None
    pair: Pair[int] | None = None
    points: dict[str, Point] = {}
    extra: Extra | None = None
    both: tuple[int, str] = (0, "")


class Line(pydantic.BaseModel):
    x: int
    y: int


@event("invoice")
class Invoice(pydantic.BaseModel):
    count: int
    item_name: str = pydantic.Field(alias="itemName")
    rows: list[Line] = []


@pydantic.dataclasses.dataclass
class Aliased:
    long_name: int = pydantic.Field(alias="n")


@event("mixed")
class Mixed(msgspec.Struct):
    count: int
    item_name: str = msgspec.field(name="itemName")
    rows: list[Line | Invoice] | None = None
    lines: list[Line] = []
    aliased: Aliased | None = None


GOOD = {"count": 1, "itemName": "tea"}


async def issues_of(body, triggers=(Order,)):
    app = expose(closing(), channel="client", trigger_events=triggers)
    async with app.open():
        response = await call(app, json.dumps(body).encode())
    assert response.is_refusal(400)
    assert b"hunter2" not in response.body
    return response.json["issues"]


@pytest.mark.parametrize(
    ("body", "paths"),
    [
        ({"count": "hunter2", "itemName": 1}, ["count", "itemName"]),
        ({}, ["count", "itemName"]),
        ({"count": 0, "size": "hunter2"}, ["count", "size", "itemName"]),
        (GOOD | {"rows": [{"x": 1, "y": 1}, {"x": None}, 3]}, ["rows[1].x", "rows[1].y", "rows[2]"]),
        (GOOD | {"pet": {"type": "Cat", "lives": "", "name": 1}}, ["pet.lives", "pet.name"]),
        (GOOD | {"pet": {"type": "hunter2"}, "count": 0}, ["count", "pet.type"]),
        (GOOD | {"pair": {"left": "", "right": "", "up": 1, "down": 1}}, ["pair.left", "pair.right", "pair", "pair"]),
        (GOOD | {"points": {"hunter2": {"x": ""}}}, ["points[...].x", "points[...].y"]),
        (GOOD | {"extra": {"a": ""}, "both": ["", 0]}, ["extra.a", "extra.b", "both[0]", "both[1]"]),
    ],
)
async def test_every_bad_field_is_listed_once(body, paths):
    assert [issue["path"] for issue in await issues_of(body)] == paths
    named = await issues_of({"name": "order", "payload": body}, [Order, Start])
    assert [issue["path"] for issue in named] == [f"payload.{path}" for path in paths]


async def test_pydantic_models_list_their_bad_fields_in_the_same_spelling():
    lines = [{"x": "hunter2"}, {"x": 1, "y": []}]
    alone = await issues_of({"count": "hunter2", "rows": lines}, [Invoice])
    assert [issue["path"] for issue in alone] == ["count", "itemName", "rows[0].x", "rows[0].y", "rows[1].y"]
    inside = await issues_of({"lines": lines, "count": "hunter2", "aliased": {"n": []}}, [Mixed])
    paths = ["lines[0].x", "lines[0].y", "lines[1].y", "count", "aliased.n", "itemName"]
    assert sorted(issue["path"] for issue in inside) == sorted(paths)


@pytest.mark.parametrize("body", [{}, {"name": 1}, {"name": []}, {"name": "hunter2"}])
async def test_a_body_that_names_no_trigger_is_told_the_choices(body):
    assert await issues_of(body, [Order, Start]) == [{"path": "name", "message": 'Expected one of: "order", "start"'}]


async def test_the_issues_and_the_work_of_finding_them_are_bounded():
    assert len(await issues_of(GOOD | {"rows": [{}] * 10_000})) == bad_fields.MAX_ISSUES
    checked.clear()
    issues = await issues_of({"count": 0, "itemName": "", "rows": [0] + [{"x": 1, "y": 1}] * 20_000})
    assert [issue["path"] for issue in issues] == ["count", "rows[0]"]
    assert 0 < len(checked) <= bad_fields.MAX_DECODES


async def test_a_bridge_lists_the_bad_fields_of_plain_values_too():
    async with closing().run() as plane:
        with pytest.raises(EventValidationError) as refusal:
            plane.bridge("client", trigger_events=[Order]).decode_trigger({"count": "", "itemName": 1})
    assert [issue.path for issue in refusal.value.issues] == ["$.count", "$.itemName"]
