"""A type as a model is told of it, and reading what a model wrote for it. Tools and typed output both use this.

Models often write a value in the wrong JSON type: `"3"` or `3.0` for an integer, a list as JSON text. Such a value
is converted only where the schema does not take it as it is, and only if nothing is lost. The schema guides that,
and not the class, so it is the same for every kind of record and for the tools of an MCP server.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, Generic, TypeVar

import msgspec
from typing_extensions import TypeForm

from .bad_fields import as_json, parse_listing_issues
from .codec import Codec
from .errors import ArgumentError, EventValidationError
from .json_schema import json_schema
from .portable_schema import Node, json_type, portable, types_of

T = TypeVar("T")

#: A number with a fraction or an exponent stays as it was written, since a float would round it.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
#: A longer number, such as 1e999999, is not written out as an integer.
_MAX_DIGITS = 100


class Schema(Generic[T]):
    """Of a Struct, an attrs class, a dataclass or a Pydantic model."""

    def __init__(self, record_type: TypeForm[T]) -> None:
        try:
            self._codec = Codec(record_type, getattr(record_type, "__name__", "value"))
            #: JSON Schema that providers accept, with an object at its root.
            self.json_schema: dict[str, Any] = _schema_of(record_type)
        except (TypeError, NameError) as error:
            remedy = "Use a Struct, an attrs class, a dataclass or a Pydantic model, whose fields JSON can describe"
            raise ArgumentError(f"{record_type!r} has no schema: {error}. {remedy}.") from error

    def parse(self, data: object, max_bytes: float = math.inf) -> T:
        """Make a value from JSON text or plain values, or raise `EventValidationError` with every problem.

        `"3"` or `3.0` for an `int`, and a list or an object as JSON text, are converted.
        """
        value: T
        try:
            value = self._codec.parse(data, max_bytes)
        except EventValidationError:
            value = parse_listing_issues(self._codec, self._converted(data, max_bytes), max_bytes)
        return value

    def _converted(self, data: object, max_bytes: float) -> object:
        """What is not JSON, or is too large or too deep, is left for the codec to refuse."""
        with suppress(ValueError, TypeError, RecursionError, msgspec.MsgspecError):
            if len(json := as_json(data)) <= max_bytes:
                given = _decode(json)
                converted = msgspec.json.encode(_Converter(self.json_schema).convert(given, [self.json_schema]))
                return data if converted == msgspec.json.encode(given) else converted
        return data


class Parameters(Schema[Any]):
    """Of a tool's function, as a Struct. It raises `TypeError` or `NameError`, for `@tool` to explain."""

    def __init__(self, struct: type) -> None:
        self.json_schema = _schema_of(struct)
        del self.json_schema["title"]
        self._codec = Codec(struct, "arguments")


class RemoteParameters(Schema[dict[str, Any]]):
    """Of a tool that is known only by its JSON Schema, and checks its own arguments."""

    def __init__(self, schema: Node) -> None:
        self.json_schema = portable(schema)
        self._codec = Codec(dict[str, Any], "arguments")

    def parse(self, data: object, max_bytes: float = math.inf) -> dict[str, Any]:
        return super().parse(self._converted(data, max_bytes), max_bytes)


def _schema_of(record_type: Any) -> Node:
    schema, definitions = json_schema(record_type)
    if definitions.get(schema.get("$ref", "").rpartition("/")[2], {}).get("type") != "object":
        raise TypeError("it is not a record that JSON writes as an object")
    return portable(schema | {"$defs": definitions})


class _Converter:
    def __init__(self, root: Node) -> None:
        self._definitions = root.get("$defs", {})

    def convert(self, value: Any, schemas: list[Any]) -> Any:
        """The value in a JSON type that one of the schemas takes, or else as it is."""
        members = [member for schema in schemas for member in self._members(schema)]
        if not members or not all(map(types_of, members)):  # anything is allowed here
            return value
        value = _as_one_of(value, {kind for member in members for kind in types_of(member)})
        members = [member for member in members if json_type(value) in types_of(member)]
        if isinstance(value, list):
            return [self.convert(item, [_item(each, index) for each in members]) for index, item in enumerate(value)]
        if isinstance(value, dict):
            members = [member for member in members if _has_tags_of(member, value)] or members
            return {key: self.convert(part, _properties(members, key)) for key, part in value.items()}
        return value

    def _members(self, schema: Any) -> Iterator[Node]:
        if not isinstance(schema, dict):
            return
        if "$ref" in schema:
            yield from self._members(self._definitions.get(str(schema["$ref"]).rpartition("/")[2]))
        elif "anyOf" in schema and "type" not in schema:
            for member in schema["anyOf"]:
                yield from self._members(member)
        else:
            yield schema


def _as_one_of(value: Any, kinds: set[str]) -> Any:
    made = value
    if isinstance(value, str) and "string" not in kinds:
        with suppress(msgspec.MsgspecError):
            made = _decode(value)
    if isinstance(made, msgspec.Raw):
        if "number" in kinds:
            return made
        with suppress(ArithmeticError):
            number = Decimal(bytes(made).decode())
            if "integer" in kinds and number.adjusted() < _MAX_DIGITS and number == number.to_integral_value():
                return int(number)
        return value
    is_exact_float = type(made) is int and "number" in kinds and abs(made) <= 2**53
    return made if is_exact_float or json_type(made) in kinds else value


def _item(array: Node, index: int) -> Any:
    first = array.get("prefixItems", ())
    return first[index] if index < len(first) else array.get("items")


def _properties(objects: list[Node], key: str) -> list[Any]:
    return [each.get("properties", {}).get(key, each.get("additionalProperties")) for each in objects]


def _has_tags_of(member: Node, value: dict[str, Any]) -> bool:
    """Whether the value can be this member of a union, as far as its fields with fixed choices tell."""
    fields = member.get("properties", {}).items()
    return all(value[key] in field["enum"] for key, field in fields if key in value and "enum" in field)
