"""Finding everything that is wrong with a payload, once its decoder has stopped at the first fault.

A value that fails is split into its fields or items, and each is decoded alone by its declared type. The data comes
from a client, so the search is bounded. What it does not reach goes unreported, but the first fault is always there.
"""

import math
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, repeat
from typing import Annotated, Any

import msgspec
from msgspec import inspect
from msgspec._utils import get_class_annotations  # type: ignore[attr-defined]

from .codec import Codec
from .errors import EventValidationError, Issue
from .events import members

MAX_ISSUES = 50
MAX_DECODES = 2000
#: The search decodes at most this many bytes, beside four times the payload's own.
SPARE_BYTES = 1024 * 1024
#: A value with more commas than this is not split, since each part would be an object in memory.
MAX_COMMAS = 50_000

_split = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode
_RECORDS = inspect.StructType | inspect.DataclassType | inspect.TypedDictType
_SEQUENCES = inspect.ListType | inspect.SetType | inspect.FrozenSetType | inspect.VarTupleType

#: A step of a path, the type that is declared there, and the JSON that was found there.
_Part = tuple[str, Any, msgspec.Raw]


def parse_listing_issues(codec: Codec, data: object, max_bytes: float = math.inf) -> Any:
    """`codec.parse`, but its error has every fault and not only the first."""
    try:
        return codec.parse(data, max_bytes)
    except EventValidationError as error:
        if not isinstance(data, str | bytes | bytearray | memoryview) or len(data) <= max_bytes:
            add_other_issues(error, codec.type, data)
        raise


def add_other_issues(error: EventValidationError, declared: Any, data: object) -> None:
    """Extend `error.issues` with the other faults of `data`, which is JSON or plain values."""
    found = {(issue.path, issue.message): issue for issue in error.issues}
    with suppress(Exception):  # the data may not be JSON at all, and a type may be one that cannot be taken apart
        json = as_json(data)
        for issue in islice(_Search(len(json)).inside(declared, json, "$"), MAX_ISSUES):
            found.setdefault((issue.path, issue.message), issue)
    error.issues = list(found.values())[:MAX_ISSUES]


def as_json(data: object) -> bytes:
    if isinstance(data, str | bytes | bytearray | memoryview):
        return data.encode() if isinstance(data, str) else bytes(data)
    if msgspec.json.decode(json := msgspec.json.encode(data)) != data:
        raise ValueError("JSON would change these values, and so their faults.")
    return json


class _Search:
    def __init__(self, size: int) -> None:
        self._decodes_left = MAX_DECODES
        self._bytes_left = 4 * size + SPARE_BYTES

    def inside(self, declared: Any, json: bytes, path: str) -> Iterator[Issue]:
        """The faults in the parts of a value that has failed."""
        if json.lstrip()[:1] not in (b"{", b"[") or json.count(b",") > MAX_COMMAS:
            return
        value = _split(json)
        for member in _alternatives(declared):
            if (parts := _parts(member, value)) is not None:
                for step, part_type, part in parts:
                    if self._decodes_left <= 0 or self._bytes_left <= 0:
                        break
                    yield from self._check(part_type, bytes(part), path + step)
                if isinstance(value, dict):
                    yield from _wrong_keys(_info(member), value, path)
                return

    def _check(self, declared: Any, json: bytes, path: str) -> Iterator[Issue]:
        self._decodes_left -= 1
        self._bytes_left -= len(json)
        try:
            _codec(declared).parse(json)
        except EventValidationError as error:
            own = (msgspec.structs.replace(issue, path=path + issue.path[1:]) for issue in error.issues)
            yield from list(islice(self.inside(declared, json, path), MAX_ISSUES)) or own


@lru_cache(maxsize=1024)
def _codec(declared: Any) -> Codec:
    return Codec(declared, "a field")


@lru_cache(maxsize=1024)
def _info(declared: Any) -> inspect.Type:
    """A Pydantic model shows as a custom type. It is not split, since it reports all its own faults."""
    return inspect.type_info(_codec(declared).reader.type)


@lru_cache(maxsize=1024)
def _field_types(record: Any) -> Mapping[str, Any]:
    hints = get_class_annotations(record)  # this fills in the parameters of a generic class
    markers = typing.Required, typing.NotRequired
    return {name: hint.__args__[0] if typing.get_origin(hint) in markers else hint for name, hint in hints.items()}


def _alternatives(declared: Any) -> Iterator[Any]:
    for member in members(declared):
        if typing.get_origin(member) is Annotated:
            yield from _alternatives(member.__origin__)
        else:
            yield member


def _parts(declared: Any, value: dict[str, msgspec.Raw] | list[msgspec.Raw]) -> Iterator[_Part] | None:
    """None unless the value has the outer form of this type. In a union, only one member can have that form."""
    info, arguments = _info(declared), typing.get_args(declared)
    if isinstance(value, list):
        if not arguments or not isinstance(info, _SEQUENCES | inspect.TupleType):
            return None
        types = arguments if isinstance(info, inspect.TupleType) else repeat(arguments[0])
        return ((f"[{index}]", *pair) for index, pair in enumerate(zip(types, value, strict=False)))
    if isinstance(info, inspect.DictType) and arguments:
        return (("[...]", arguments[1], part) for part in value.values())  # a key is data, so it is not repeated
    if not isinstance(info, _RECORDS) or getattr(info, "array_like", False):
        return None
    if isinstance(info, inspect.StructType) and info.tag_field is not None:
        tag = value.get(info.tag_field)
        if tag is None or msgspec.json.decode(tag) != info.tag:
            return None
    fields = [field for field in info.fields if field.encode_name in value]
    return ((f".{each.encode_name}", _field_types(declared)[each.name], value[each.encode_name]) for each in fields)


def _wrong_keys(info: inspect.Type, value: Mapping[str, object], path: str) -> Iterator[Issue]:
    """In msgspec's own words, so that the fault that it found first is not listed twice."""
    if not isinstance(info, _RECORDS):
        return
    for field in info.fields:
        if field.required and field.encode_name not in value:
            yield Issue(f"{path}.{field.encode_name}", f"Object missing required field `{field.encode_name}`")
    if isinstance(info, inspect.StructType) and info.forbid_unknown_fields:
        known = {info.tag_field, *(field.encode_name for field in info.fields)}
        yield from (Issue(path, f"Object contains unknown field `{key}`") for key in value if key not in known)
