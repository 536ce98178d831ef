"""A type as a model is told of it, and reading what a model wrote for it."""

from typing import Any, Generic, TypeVar

from typing_extensions import TypeForm

from .bad_fields import add_other_issues
from .codec import Codec
from .errors import ArgumentError, EventValidationError
from .json_schema import json_schema

T = TypeVar("T")


class Schema(Generic[T]):
    """Of a Struct, an attrs class, a dataclass or a Pydantic model."""

    def __init__(self, record_type: TypeForm[T]) -> None:
        try:
            self._codec = Codec(record_type, getattr(record_type, "__name__", "value"))
            schema, definitions = json_schema(record_type)
            root = dict(definitions[schema["$ref"].rpartition("/")[2]])
        except (TypeError, NameError, KeyError) as error:
            remedy = "Use a Struct, an attrs class, a dataclass or a Pydantic model, whose fields JSON can describe"
            raise ArgumentError(f"{record_type!r} has no schema: {error}. {remedy}.") from error
        #: JSON Schema, with an object at its root.
        self.json_schema: dict[str, Any] = root | {"$defs": definitions}

    def parse(self, data: object) -> T:
        """Make a value from JSON text or plain values, or raise `EventValidationError` with every problem."""
        try:
            value: T = self._codec.parse(data)
        except EventValidationError as error:
            add_other_issues(error, self._codec.type, data)
            raise
        return value
