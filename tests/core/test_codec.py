"""A payload comes back equal, or is refused with its path."""

import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import uuid
import zoneinfo
from typing import Annotated, Any

import attrs
import msgspec
import pytest

from m4trix_trio import EmitValidationError, EventValidationError, Secret, agent, event
from m4trix_trio.core.codec import Codec


class Colour(enum.Enum):
    RED = "red"


class Point(msgspec.Struct, frozen=True):
    x: float


class Point3(Point, frozen=True):
    z: float


@dataclasses.dataclass
class Derived:
    x: int
    double: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.double = 2 * self.x


@dataclasses.dataclass
class Uncompared:
    x: float | None = dataclasses.field(compare=False)


@attrs.define(eq=False)
class ByIdentity:
    x: float | None


class HandWritten(msgspec.Struct):
    x: float | None

    def __eq__(self, other):
        return True


def tampered():
    value = Derived(1)
    value.double = 3
    return value


def cyclic():
    value = []
    value.append(value)
    return value


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


@event("go")
class Go(msgspec.Struct): ...


async def emitted(declared, value, raw=False):
    """What a receiver gets when `value` is emitted in a field of this type."""
    cls = event("box")(msgspec.defstruct("Box", [("v", declared)]))

    @agent(emits=[cls])
    async def sender(ctx):
        ctx.emit_raw(cls, value) if raw else ctx.emit(cls(value))

    return (await sender.invoke(Go()))[0].v


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (Colour, Colour.RED),
        (tuple[int, str], (1, "a")),
        (dict[int, str], {1: "a"}),
        (frozenset[int], frozenset({1, 2})),
        (bytes, b"\x00\xff"),
        (float, 1),
        (int, 10**30),
        (str, "NUL \0 and \U0001f30d"),
        (datetime.datetime, datetime.datetime(2027, 1, 2, tzinfo=datetime.UTC)),
        (Derived, Derived(1)),
        (list[Point], [Point(1.5)]),
        (Any, nested(199)),
        (Any, ['[{"\\' * 500, "\\"]),
    ],
)
async def test_a_value_comes_back_equal(declared, value):
    assert await emitted(declared, value) == value


@pytest.mark.parametrize(
    ("value", "form"),
    [
        ((1, 2), [1, 2]),
        (datetime.date(2027, 1, 2), "2027-01-02"),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (decimal.Decimal("1.10"), "1.10"),
        ({"a": [Colour.RED]}, {"a": ["red"]}),
        (Point(1.5), {"x": 1.5}),
        (Secret("hunter2"), "<redacted>"),
    ],
)
async def test_an_untyped_field_gives_the_faithful_json_form(value, form):
    assert await emitted(Any, value) == form


@pytest.mark.parametrize(
    ("declared", "value", "path", "says"),
    [
        (int, "1", "$.v", "Expected `int`"),
        (int, True, "$.v", "Expected `int`"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, "$.v", ">= 1"),
        (float | None, math.nan, "$.v", "NaN"),
        (float, math.inf, "$.v", "NaN"),
        (list[Point], [Point(0), Point(math.nan)], "$.v[1].x", "NaN"),
        (Any, {"rows": [1, -math.inf]}, '$.v["rows"][1]', "NaN"),
        (str, b"bytes", "$.v", "a bytes would come back as a str"),
        (Any, {1, 2}, "$.v", "a set would come back as a list"),
        (Any, {1: "a"}, "$.v", "keys"),
        (Any, {1: "a", "1": "b"}, "$.v", "keys"),
        (Any, {(1, 2): "a"}, "$.v", "key"),
        (Point, Point3(1, 2), "$.v", "a Point3 would come back as a Point"),
        (Derived, tampered(), "$.v.double", "changed"),
        (Uncompared, Uncompared(math.nan), "$.v.x", "NaN"),
        (ByIdentity, ByIdentity(math.nan), "$.v.x", "NaN"),
        (HandWritten, HandWritten(math.nan), "$.v.x", "NaN"),
        (list[str], ["a", "\ud800"], "$.v[1]", "surrogate"),
        (Any, [{"a": object()}], '$.v[0]["a"]', "an object has no JSON form"),
        (pathlib.Path, pathlib.PurePosixPath("."), "$.v", "no JSON form"),
        (Secret, "hunter2", "$.v", "wrap it"),
        (list[str], [Secret("hunter2")], "$.v[0]", "declare Secret"),
        (Any, cyclic(), "$.v[0][0]", "contains itself"),
        (Any, nested(200), "$", "200 levels"),
        (str, "x" * 2**24, "$", "max_event_bytes"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_what_json_would_change_is_refused_with_its_path(declared, value, path, says):
    with pytest.raises(EmitValidationError) as raised:
        await emitted(declared, value)
    assert [issue.path for issue in raised.value.issues] == [path]
    assert says in str(raised.value)


async def test_nesting_far_past_the_limit_is_refused_like_any_other():
    with pytest.raises(EventValidationError, match="200 levels"):
        await emitted(Any, nested(50_000))
    with pytest.raises(EventValidationError, match="200 levels"):
        await emitted(Any, '{"v":' + "[" * 50_000 + "]" * 50_000 + "}", raw=True)


@pytest.mark.parametrize("data", ['{\n "v": {"x": 1}, "more": 0}', b'{"v": {"x": 1}}', {"v": {"x": 1}, "more": 0}])
async def test_emit_raw_takes_text_bytes_or_plain_values(data):
    assert await emitted(Point, data, raw=True) == Point(1)


@pytest.mark.parametrize(
    ("data", "path"),
    [
        ('{"v": {"x": "1"}}', "$.v.x"),
        ({"v": {}}, "$.v.x"),
        ({"v": {"x": math.nan}}, "$.v.x"),
        ("Sure!", "$"),
        ('"\ud800"', "$"),
    ],
)
async def test_emit_raw_refuses_with_the_path(data, path):
    with pytest.raises(EmitValidationError) as raised:
        await emitted(Point, data, raw=True)
    assert raised.value.issues[0].path == path


async def test_a_payload_with_a_secret_is_still_decoded_like_any_other():
    @event("login", transient=True)
    class Login(msgspec.Struct, frozen=True):
        keys: tuple[Secret, ...]
        day: datetime.date

    @agent(emits=[Login])
    async def sender(ctx):
        ctx.emit(Login([Secret("a")], "2027-01-02"))

    assert await sender.invoke(Go()) == [Login((Secret("a"),), datetime.date(2027, 1, 2))]


@pytest.mark.parametrize(("month", "day", "fold", "hours"), [(10, 25, 0, 2), (10, 25, 1, 1), (3, 29, 0, 1)])
def test_a_time_that_the_clocks_repeat_or_skip_keeps_its_offset(month, day, fold, hours):
    def holders(time):
        return time, (time,), frozenset([time]), {time: time}

    time = datetime.datetime
    sent = time(2026, month, day, 2, 30, fold=fold, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
    codec = Codec(tuple[time, tuple[time, ...], frozenset[time], dict[time, time]], "times")
    got = codec.encode(holders(sent), math.inf)[0]
    assert got == holders(time(2026, month, day, 2, 30, tzinfo=datetime.timezone(datetime.timedelta(hours=hours))))
    assert got[0].utcoffset() == sent.utcoffset()
