"""msgspec Structs, attrs classes and dataclasses, treated alike."""

import dataclasses
from typing import Any

import attrs
import msgspec


def is_record(cls: object) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls) or attrs.has(cls)
    )


def field_names(value: Any) -> tuple[str, ...] | None:
    """None unless the value is a record."""
    if isinstance(value, msgspec.Struct):
        return value.__struct_fields__
    if dataclasses.is_dataclass(type(value)):
        return tuple(field.name for field in dataclasses.fields(value))
    if attrs.has(type(value)):
        return tuple(field.name for field in attrs.fields(type(value)))
    return None


def set_field(record: Any, name: str, value: object) -> None:
    """Even on a frozen record, so only for one that nobody else has yet."""
    setter: Any = msgspec.structs.force_setattr if isinstance(record, msgspec.Struct) else object.__setattr__
    setter(record, name, value)
