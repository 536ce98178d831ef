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
    try:
        duplicate: T = _copy(state)
    except RecursionError:  # it contains itself
        duplicate = copy.deepcopy(state)
    return duplicate


def _all_immutable(values: Iterable[object]) -> bool:
    return all(map(is_immutable, set(map(type, values))))


def _copy(value: Any) -> Any:
    cls: Any = type(value)
    if is_immutable(cls):
        return value
    if cls is list or cls is tuple:
        return cls(_copies(value))
    if cls is dict:
        return (
            value.copy() if _all_immutable(value.values()) else dict(zip(value, _copies(value.values()), strict=True))
        )
    if cls is set and _all_immutable(value):
        return value.copy()
    if isinstance(value, Envelope):
        return value.copy()
    if (names := field_names(value)) is None:
        return copy.deepcopy(value)
    record = copy.copy(value)
    for name in names:
        set_field(record, name, _copy(getattr(value, name)))
    return record


def _copies(values: Any) -> Any:
    classes = set(map(type, values))
    if all(map(is_immutable, classes)):
        return values
    if len(classes) == 1:
        cls = classes.pop()
        if cls is dict and _all_immutable(chain.from_iterable(map(dict.values, values))):
            return map(dict.copy, values)
        if issubclass(cls, msgspec.Struct) and _all_immutable(
            chain.from_iterable(map(msgspec.structs.astuple, values))
        ):
            return map(cls.__copy__, values)  # type: ignore[attr-defined]
    return map(_copy, values)
