"""What a declared type allows, worked out once so that no payload has to be asked."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec
from msgspec import inspect

from .secret import Secret
from .stand_ins import Shadow, adapter_for, respelled

MAX_NESTING = 200

_MUTABLE = (
    inspect.AnyType,
    inspect.ListType,
    inspect.SetType,
    inspect.DictType,
    inspect.TypedDictType,
    inspect.ByteArrayType,
    inspect.MemoryViewType,
)
_RECORDS = (inspect.StructType, inspect.DataclassType)


class Shape(msgspec.Struct):
    """The facts about one type."""

    #: No value of the type can be changed, at any depth, so receivers may share one.
    immutable: bool = True
    #: `==` looks at every field.
    comparable: bool = True
    #: No value can nest deeper than `MAX_NESTING`.
    shallow: bool = True
    holds_secret: bool = False
    holds_model: bool = False
    #: The classes in it that have no JSON form.
    opaque: list[type] = msgspec.field(default_factory=list)
    #: Equal for two types with the same JSON form, whatever their classes are called.
    outline: object = None
    #: The classes inside Pydantic models that have been looked at.
    foreign: set[type] = msgspec.field(default_factory=set)


def shape_of(declared: Any) -> Shape:
    """Raises `NameError` while a forward reference is unresolved, and `TypeError` if there is no round trip."""
    shape = Shape()
    shape.outline = _visit(inspect.type_info(respelled(declared)), shape, [], {})
    return shape


def _visit(node: object, shape: Shape, ancestors: list[object], seen: dict[int, int]) -> object:
    if isinstance(node, tuple):
        return tuple(_visit(item, shape, ancestors, seen) for item in node)
    if not isinstance(node, inspect.Type | inspect.Field):
        return node
    if hasattr(node, "fields"):
        if id(node) in seen:
            shape.shallow &= not any(node is ancestor for ancestor in ancestors)
            return seen[id(node)]
        seen[id(node)] = len(seen)
    if isinstance(node, inspect.CustomType) and (adapter := adapter_for(node.cls)):
        return _visit_model(adapter, shape)
    _note(node, shape)
    shape.shallow &= len(ancestors) < MAX_NESTING
    return [(name, _visit(part, shape, [*ancestors, node], seen)) for name, part in _parts(node)]


def _visit_model(adapter: Any, shape: Shape) -> object:
    shape.holds_model = True
    shape.comparable = shape.shallow = False
    shape.immutable &= adapter.immutable
    shape.holds_secret |= adapter.holds_secret
    unseen = [cls for cls in dict.fromkeys(adapter.foreign) if cls not in shape.foreign]
    shape.foreign.update(unseen)
    return adapter.outline, [_visit(inspect.type_info(respelled(cls)), shape, [], {}) for cls in unseen]


def _parts(node: inspect.Type | inspect.Field) -> Iterator[tuple[str, object]]:
    if isinstance(node, inspect.Field):
        yield node.encode_name, (node.required, node.type)
    elif isinstance(node, _RECORDS):
        yield "fields", node.fields
        yield "layout", (getattr(node, "tag", None), getattr(node, "array_like", False))
    elif isinstance(node, inspect.EnumType):
        yield "values", [member.value for member in node.cls]
    else:
        yield "kind", type(node)
        yield from (part for part in msgspec.structs.asdict(node).items() if part[0] != "cls")


def _note(node: object, shape: Shape) -> None:
    if isinstance(node, inspect.RawType):
        raise TypeError("a msgspec.Raw field would go out unchecked; declare it as Any")
    if isinstance(node, _MUTABLE):
        shape.immutable = False
        shape.shallow &= not isinstance(node, inspect.AnyType)
    elif isinstance(node, inspect.CustomType):
        if node.cls is Secret:
            shape.holds_secret = True
        else:
            shape.immutable = shape.shallow = False
            if node.cls is not object:
                shape.opaque.append(node.cls)
    elif isinstance(node, _RECORDS):
        _note_record(getattr(node.cls, "__origin__", node.cls), shape)


def _note_record(cls: Any, shape: Shape) -> None:
    if issubclass(cls, Shadow):
        cls = cls.__record_class__
    if issubclass(cls, tuple):
        return
    if issubclass(cls, msgspec.Struct):
        frozen, compared = cls.__struct_config__.frozen, True
    elif dataclasses.is_dataclass(cls):
        params = cls.__dataclass_params__  # type: ignore[union-attr]
        frozen, compared = params.frozen, params.eq and all(field.compare for field in dataclasses.fields(cls))
    else:
        for field in attrs.fields(cls):
            if field.name.startswith("_"):
                raise TypeError(f"the private field {cls.__name__}.{field.name} would be dropped; rename it")
        frozen = attrs.inspect(cls).is_frozen
        compared = "__eq__" in vars(cls) and all(field.eq and not field.eq_key for field in attrs.fields(cls))
    # A generated __eq__ has no source file. One written by hand may look at only some of the fields.
    code = getattr(cls.__eq__, "__code__", None)
    shape.comparable &= compared and (code is None or code.co_filename.startswith("<"))
    shape.immutable &= frozen
