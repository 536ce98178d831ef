"""Respelling a type so that msgspec hands its Pydantic parts to Pydantic.

msgspec calls a hook for a class that it does not know, which is enough for a model. But it refuses a union
of models, would read a Pydantic dataclass without its validators, and ignores `Annotated[int, Field(gt=0)]`.
Each of those becomes a `StandIn`, a class that msgspec does not know. A record with such a field becomes
a `Shadow`, a Struct with the same JSON form, from which the record is made. Any other type stays as it is.
"""

import dataclasses
import itertools
import sys
import types
import typing
from typing import Annotated, Any, ClassVar

import attrs
import msgspec
from msgspec._utils import get_class_annotations  # type: ignore[attr-defined]
from typing_extensions import TypedDict, is_typeddict

from .aliases import unaliased
from .models import adapter_of, is_model, is_pydantic_class, is_pydantic_note
from .records import is_record, map_parts, set_field

_UNIONS = (typing.Union, types.UnionType)


class StandIn(type):
    """The metaclass of a stand-in, whose `adapter` reads the type that it stands for."""

    adapter: Any

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks what the hook returns, which Pydantic has already done


class Shadow(msgspec.Struct, dict=True):
    """Makes its record while msgspec is decoding, so that an error from the record's own checks gets a path."""

    __record_class__: ClassVar[Any]

    def __post_init__(self) -> None:
        values = {name: unshadowed(getattr(self, name)) for name in self.__struct_fields__}
        vars(self)["__record__"] = _construct(self.__record_class__, values)


def unshadowed(value: Any) -> Any:
    """The decoded value, with each shadow replaced by its record."""
    if isinstance(value, Shadow):
        return vars(value)["__record__"]
    return map_parts(value, unshadowed) if isinstance(value, list | tuple | dict | set | frozenset) else value


def adapter_for(cls: Any) -> Any:
    """The adapter of a class that msgspec does not know, or None unless it is Pydantic's."""
    if isinstance(cls, StandIn):
        return cls.adapter
    return adapter_of(cls) if is_pydantic_class(cls) else None


def is_pydantic_type(declared: Any) -> bool:
    """Whether Pydantic reads all of this type, rather than some part of it or none."""
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if origin is Annotated:
        return any(map(is_pydantic_note, arguments[1:]))
    if origin in _UNIONS:
        members = [member for member in arguments if member not in (type(None), msgspec.UnsetType)]
        return len(members) > 1 and any(
            is_pydantic_type(_bare(member)) or is_pydantic_type(member) for member in members
        )
    return is_pydantic_class(origin or declared)


def respelled(declared: Any) -> Any:
    """The type to give msgspec, which is `declared` itself unless it needs a stand-in."""
    return _respell(declared, {}) if "pydantic" in sys.modules else declared


def union_pairs(declared: Any, seen: list[Any] | None = None) -> set[tuple[object, object]]:
    """Each two classes that share a union in this type. Pydantic may read one's JSON as the other."""
    seen = [] if seen is None else seen
    if declared in seen:
        return set()
    seen.append(declared)
    cls = typing.get_origin(declared) or declared
    fields = getattr(cls, "__pydantic_fields__", None)
    parts = _parts(declared) if fields is None else [field.annotation for field in fields.values()]
    members = [typing.get_origin(part) or part for part in map(_bare, parts)] if cls in _UNIONS else []
    return set(itertools.permutations(members, 2)).union(*(union_pairs(part, seen) for part in parts))


def _respell(declared: Any, shadows: dict[Any, Any]) -> Any:
    if not _needs_stand_in(declared, []):
        return declared
    if is_pydantic_type(declared):
        return StandIn("StandIn", (), {"adapter": adapter_of(declared)})
    if _has_fields(declared):
        return shadows.get(declared) or _shadow(declared, shadows)
    origin, parts = typing.get_origin(declared), tuple(_respell(part, shadows) for part in _parts(declared))
    if _aliased(declared) is not None:
        return parts[0]
    if origin is Annotated:
        return Annotated[(*parts, *declared.__metadata__)]
    return (typing.Union if origin in _UNIONS else origin)[parts if len(parts) > 1 else parts[0]]


def _needs_stand_in(declared: Any, seen: list[Any]) -> bool:
    if is_pydantic_type(declared):
        return not is_model(declared)
    if declared in seen:
        return False
    seen.append(declared)
    return any(_needs_stand_in(part, seen) for part in _parts(declared)) or _has_model_default(declared)


def _has_model_default(declared: Any) -> bool:
    """msgspec cannot put such a default in a schema, so the shadow has a factory instead."""
    cls = typing.get_origin(declared) or declared
    return is_record(cls) and any(is_pydantic_class(type(default)) for _, default, _ in _fields(cls).values())


def _bare(declared: Any) -> Any:
    if typing.get_origin(declared) is Annotated:
        return _bare(declared.__origin__)
    return declared if (target := _aliased(declared)) is None else _bare(target)


def _aliased(declared: Any) -> Any:
    """What a `NewType` or a `type` statement names, or None."""
    if (target := unaliased(declared)) is not declared:
        return target
    return declared.__supertype__ if isinstance(declared, typing.NewType) else None


def _has_fields(declared: Any) -> bool:
    cls = typing.get_origin(declared) or declared
    return is_record(cls) or is_typeddict(cls) or (isinstance(cls, type) and hasattr(cls, "_field_defaults"))


def _parts(declared: Any) -> tuple[Any, ...]:
    if (target := _aliased(declared)) is not None:
        return (target,)
    if _has_fields(declared):
        return tuple(_hints(declared).values())
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    return arguments[:1] if origin is Annotated else () if origin is typing.Literal else arguments


def _hints(declared: Any) -> dict[str, Any]:
    """The types of a record's fields, with the arguments of a generic record filled in."""
    hints: dict[str, Any] = get_class_annotations(declared)
    return {name: hint for name, hint in hints.items() if ClassVar not in (hint, typing.get_origin(hint))}


def _shadow(declared: Any, shadows: dict[Any, Any]) -> Any:
    cls, hints = typing.get_origin(declared) or declared, _hints(declared)
    shadow: Any
    if is_typeddict(cls):
        keys = {name: Any if name in cls.__required_keys__ else typing.NotRequired[Any] for name in hints}
        shadow = typing.cast(Any, TypedDict)(cls.__name__, keys)
    else:
        fields = _fields(cls)
        shadow = msgspec.defstruct(
            cls.__name__,
            [(name, Any, _field(*field)) for name, field in fields.items()],
            bases=(Shadow,),
            module=cls.__module__,
            namespace={"__record_class__": cls, "__doc__": _docstring(cls)},
            kw_only=True,
            eq=False,
            **_layout(cls),
        )
        hints = {name: hints.get(name, Any) for name in fields}
    # The fields get their types last, so that a record can hold itself.
    shadows[declared] = shadow
    shadow.__annotations__ = {name: _respell(hint, shadows) for name, hint in hints.items()}
    return shadow


def _docstring(cls: type) -> str | None:
    """None for the signature that a dataclass or a named tuple has in place of one."""
    return None if (cls.__doc__ or "").startswith(f"{cls.__name__}(") else cls.__doc__


def _layout(cls: Any) -> dict[str, Any]:
    if not issubclass(cls, msgspec.Struct):
        return {"array_like": issubclass(cls, tuple)}
    options = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
    return {option: getattr(cls.__struct_config__, option) for option in options}


def _fields(cls: Any) -> dict[str, tuple[str, Any, Any]]:
    """The key in JSON, the default and the default's factory of each field of a record or a named tuple."""
    if issubclass(cls, msgspec.Struct):
        return {f.name: (f.encode_name, f.default, f.default_factory) for f in msgspec.structs.fields(cls)}
    if dataclasses.is_dataclass(cls):
        return {f.name: (f.name, f.default, f.default_factory) for f in dataclasses.fields(cls)}
    if attrs.has(cls):
        return {f.name: (f.name, f.default, getattr(f.default, "factory", None)) for f in attrs.fields(cls)}
    return {name: (name, cls._field_defaults.get(name, msgspec.NODEFAULT), None) for name in cls._fields}


def _field(key: str, default: Any, factory: Any) -> Any:
    if callable(factory):
        return msgspec.field(default_factory=factory, name=key)
    if is_pydantic_class(type(default)):
        return msgspec.field(default_factory=lambda: default, name=key)
    if any(default is missing for missing in (msgspec.NODEFAULT, dataclasses.MISSING, attrs.NOTHING)):
        return msgspec.field(name=key)
    return msgspec.field(default=default, name=key)


def _construct(cls: Any, values: dict[str, Any]) -> Any:
    """Make a record as msgspec does: its checks run, and its `__init__` and converters do not."""
    if issubclass(cls, msgspec.Struct | tuple):
        return cls(**values)
    record = object.__new__(cls)
    for name, value in values.items():
        set_field(record, name, value)
    if attrs.has(cls):
        attrs.validate(record)
    for hook in ("__post_init__", "__attrs_post_init__"):
        if hasattr(record, hook):
            getattr(record, hook)()
    return record
