"""msgspec Structs, attrs classes, dataclasses and Pydantic models, treated alike."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from .models import EXTRA, is_model


def is_record(cls: object) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls) or attrs.has(cls) or is_model(cls)
    )


def field_names(value: Any) -> tuple[str, ...] | None:
    """None unless the value is a record."""
    if isinstance(value, msgspec.Struct):
        return value.__struct_fields__
    if dataclasses.is_dataclass(type(value)):
        return tuple(field.name for field in dataclasses.fields(value))
    if attrs.has(type(value)):
        return tuple(field.name for field in attrs.fields(type(value)))
    if is_model(type(value)):
        return (*type(value).model_fields, EXTRA)
    return None


def map_parts(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a container or a record, with `function` applied to each part. Anything else is returned as it is."""
    if type(value) is dict:
        return {key: function(part) for key, part in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(function, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(function, value))
    if (names := field_names(value)) is None:
        return value
    record = copy.copy(value)
    for name in names:
        if hasattr(value, name):
            set_field(record, name, function(getattr(value, name)))
    return record


def set_field(record: Any, name: str, value: object) -> None:
    """Even on a frozen record, so only for one that nobody else has yet."""
    setter: Any = msgspec.structs.force_setattr if isinstance(record, msgspec.Struct) else object.__setattr__
    setter(record, name, value)
