"""Checks of arguments. Each returns the value, or raises `ArgumentError` naming the option."""

import inspect
import math
import reprlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from .errors import ArgumentError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

MAX_ID_BYTES = 1024
_NUMBER = int, float


def refuse(name: str, expected: str, value: object) -> ArgumentError:
    return ArgumentError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def count(name: str, value: float, *, least: int = 1) -> float:
    if value == math.inf or (type(value) is int and value >= least):
        return value
    raise refuse(name, f"a whole number of at least {least}, or math.inf for no limit", value)


def amount(name: str, value: float, *, unit: str = "seconds", zero: bool = False) -> float:
    if isinstance(value, _NUMBER) and not isinstance(value, bool) and (value > 0 or (zero and value == 0)):
        return value
    raise refuse(name, f"a number of {unit} {'from' if zero else 'above'} 0, or math.inf for no limit", value)


def choice(name: str, value: T, choices: Collection[str]) -> T:
    if isinstance(value, str) and value in choices:
        return value
    raise refuse(name, "one of " + ", ".join(f'"{option}"' for option in choices), value)


def function(name: str, value: F) -> F:
    if callable(value):
        return value
    raise refuse(name, "a function", value)


def plain_function(name: str, value: F) -> F:
    """For a function whose result is used at once. A coroutine would count as true."""
    if inspect.iscoroutinefunction(function(name, value)):
        raise refuse(name, "a plain function, since it is not awaited", value)
    return value


def identifier(name: str, value: str) -> str:
    """An id may come from a client, so it can be any text that every store can keep."""
    if not isinstance(value, str) or not value:
        raise refuse(name, "a non-empty string", value)
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise refuse(name, "valid Unicode, without a lone surrogate", value) from None
    if size > MAX_ID_BYTES:
        raise refuse(name, f"at most {MAX_ID_BYTES} bytes long", value)
    return value


def label(name: str, value: str) -> str:
    """A name that a programmer chose. It goes as it is into logs, frames and diagrams."""
    if not identifier(name, value).isprintable() or value != value.strip():
        raise refuse(name, "printable text with no space at either end", value)
    return value


def instance(name: str, value: T, cls: type) -> T:
    if isinstance(value, cls):
        return value
    raise refuse(name, f"a {cls.__name__}", value)


def methods(name: str, value: T, *required: str) -> T:
    if isinstance(value, type) or not all(callable(getattr(value, method, None)) for method in required):
        raise refuse(name, f"an object with the methods {', '.join(required)}", value)
    return value


def encodable(text: str) -> str:
    """Text for a lifecycle event, which must never be refused."""
    return text.encode(errors="backslashreplace").decode()
