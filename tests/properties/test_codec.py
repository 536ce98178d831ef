"""Round trips through the codec."""

import dataclasses
import datetime
import enum
import json
import math
import uuid
from typing import Any

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio import EventValidationError, Meta, StoredEvent
from m4trix_trio.core.codec import Codec

from .budget import cases


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass(frozen=True)
class Inner:
    at: datetime.date
    colour: Colour | None


class Typed(msgspec.Struct):
    text: str
    blob: bytes
    id: uuid.UUID
    by_number: dict[int, Inner]
    pair: tuple[bool, int]
    flags: frozenset[int]


class Untyped(msgspec.Struct):
    value: Any


TYPED, UNTYPED = Codec(Typed, "typed"), Codec(Untyped, "untyped")

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
lossy = st.sampled_from([math.nan, -math.inf, b"x", {1}, {1: 2}, "\ud800", object()])
plain = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@cases(0.1)
@given(st.builds(Typed, by_number=st.dictionaries(st.integers(), st.builds(Inner), max_size=2)))
def test_a_typed_value_comes_back_equal_and_is_never_shared(value):
    snapshot, data, copier = TYPED.encode(value, math.inf)
    assert value == snapshot == TYPED.decode(data) == copier(snapshot, data)
    assert len({id(value.by_number), id(snapshot.by_number), id(copier(snapshot, data).by_number)}) == 3


@cases(0.1)
@given(plain)
def test_plain_json_survives_the_codec_and_the_stored_form(value):
    snapshot, data, _ = UNTYPED.encode(Untyped(value), math.inf)
    line = StoredEvent("untyped", data, (), Meta("r", "c", "e", 0, 0)).to_json()
    assert (
        snapshot.value == StoredEvent.from_json(line).payload["value"] == json.loads(line)["payload"]["value"] == value
    )
    assert b"\n" not in line


@cases(0.1)
@given(lossy, st.lists(st.tuples(st.text('ab"\\'), st.lists(scalars, max_size=2)), max_size=4))
def test_a_lossy_value_is_refused_with_its_path_wherever_it_is(value, layers):
    path = ""
    for key, siblings in layers:
        value, path = {key: [*siblings, value]}, f"[{json.dumps(key)}][{len(siblings)}]{path}"
    with pytest.raises(EventValidationError) as raised:
        UNTYPED.encode(Untyped(value), math.inf)
    assert raised.value.issues[0].path == f"$.value{path}"


@cases(0.1)
@given(st.integers(195, 205), st.text('[]{}"\\'))
def test_nesting_is_counted_exactly_whatever_the_strings_hold(levels, noise):
    value = noise
    for level in range(levels - 1):
        value = [noise, value] if level % 2 else {noise: value}
    if levels <= 200:
        assert UNTYPED.encode(Untyped(value), math.inf)[0].value == value
    else:
        with pytest.raises(EventValidationError, match="200 levels"):
            UNTYPED.encode(Untyped(value), math.inf)
