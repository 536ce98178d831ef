"""Copying a mutable state for a reader.

`copy.deepcopy` would do, at a hundred times the cost for a long conversation. This shares whatever is
immutable, and copies a list of flat records without running Python code for each one.
"""

import copy
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import msgspec

from ..core.envelope import Envelope
from ..core.models import is_model
from ..core.records import field_names, set_field
from ..core.shape import shape_of

T = TypeVar("T")


@lru_cache(maxsize=1024)
def is_immutable(declared: Any) -> bool:
    try:
        return shape_of(declared).immutable
    except (NameError, TypeError):
        return False


def copied(state: T) -> T:
    duplicate: T = _copy(state, {})
    return duplicate


def _all_immutable(values: Iterable[object]) -> bool:
    return all(map(is_immutable, set(map(type, values))))


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    """`memo` is as in `deepcopy`: what is reached twice is copied once."""
    cls: Any = type(value)
    if is_immutable(cls):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if cls is tuple:
        return memo.setdefault(id(value), tuple(_copies(value, memo)))
    if cls is list:
        items = memo[id(value)] = []
        items += _copies(value, memo)
        return items
    if cls is dict:
        entries = memo[id(value)] = value.copy()
        if not _all_immutable(value.values()):
            entries.update(zip(value, _copies(value.values(), memo), strict=True))
        return entries
    if cls is set and _all_immutable(value):
        return memo.setdefault(id(value), value.copy())
    if isinstance(value, Envelope):
        return memo.setdefault(id(value), value.copy())
    if is_model(cls) or (names := field_names(value)) is None:  # a model also has private attributes
        return copy.deepcopy(value, memo)
    record = memo[id(value)] = copy.copy(value)
    attributes = getattr(value, "__dict__", {})
    for name in names:
        if name not in attributes:
            set_field(record, name, _copy(getattr(value, name), memo))
    if attributes:
        vars(record).update(zip(attributes, _copies(attributes.values(), memo), strict=True))
    return record


def _copies(values: Any, memo: dict[int, Any]) -> Any:
    classes = set(map(type, values))
    if all(map(is_immutable, classes)):
        return values
    cls: Any = classes.pop()
    ids = list(map(id, values))
    is_struct = issubclass(cls, msgspec.Struct) and not cls.__struct_config__.dict
    if (cls is dict or is_struct) and not classes and len(set(ids)) == len(ids) and memo.keys().isdisjoint(ids):
        parts: Any = msgspec.structs.astuple if is_struct else dict.values
        if _all_immutable(chain.from_iterable(map(parts, values))):
            copies = list(map(cls.__copy__ if is_struct else dict.copy, values))
            memo.update(zip(ids, copies, strict=True))
            return copies
    return [_copy(value, memo) for value in values]
