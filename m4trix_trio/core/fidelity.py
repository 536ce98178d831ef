"""Finds where JSON would change a value.

This is the codec's slow path: it runs only when encoding failed, or when `==` cannot vouch for
the decoded copy. No message here quotes a value.
"""

import datetime
import decimal
import enum
import json
import math
import uuid
from array import array
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import msgspec

from .errors import Issue
from .records import field_names, set_field
from .secret import Secret
from .shape import MAX_NESTING

#: Types whose JSON form says all that they do.
_FAITHFUL = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, decimal.Decimal, enum.Enum)
_SCALARS = (str, int, float, type(None))
_PLAIN = {str, int, bool, type(None)}
_SEQUENCES = (list, tuple)

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))

TOO_DEEP = f"it nests more than {MAX_NESTING} levels deep, or contains itself"


class Unfaithful(Exception):
    """Carries the issue up the walk, which adds the path on the way."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.path = ""

    @property
    def issue(self) -> Issue:
        return Issue("$" + self.path, self.message)


def nests_too_deep(data: bytes) -> bool:
    """Whether JSON text passes the nesting limit, without parsing it."""
    if len(data) <= MAX_NESTING or data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return False
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.split(b'"')[::2])
    return max(accumulate(array("b", outside_strings)), default=0) > MAX_NESTING


def find_unencodable(value: object, error: Exception, encode: Callable[[object], bytes]) -> Issue:
    """Follow the failure of `encode(value)` down to the innermost value that causes it."""
    path = "$"
    # In a cycle every level fails alike, so the first few say as much as all of them.
    for _ in range(3 if isinstance(error, RecursionError) else MAX_NESTING):
        for step, part in _parts(value):
            try:
                encode(part)
            except Exception as inner:
                path, value, error = path + step, part, inner
                break
        else:
            break
    if isinstance(error, RecursionError):
        return Issue(path, TOO_DEEP)
    if isinstance(error, UnicodeEncodeError):
        return Issue(path, "the text holds a lone surrogate, which is not valid Unicode")
    if isinstance(value, dict):
        return Issue(path, "it has a key that JSON cannot hold; use strings")
    return Issue(path, f"{_a(value)} has no JSON form; convert it first")


class Comparison:
    """Compares what was sent with what JSON gave back, and notes any secret on the way."""

    def __init__(self, *, trust_equality: bool) -> None:
        self._trust_equality = trust_equality
        self.found_secret = False

    def check(self, sent: Any, got: Any) -> None:
        """Raise `Unfaithful` unless `got` says all that `sent` does."""
        if isinstance(sent, Secret):
            self.found_secret = True
        elif isinstance(got, Secret):
            raise Unfaithful(f"{_a(sent)} stands where a Secret is declared; wrap it in Secret()")
        elif isinstance(sent, float) and not math.isfinite(sent):
            raise Unfaithful("JSON has no NaN or infinity; use None or a string")
        elif ((self._trust_equality or isinstance(sent, _SCALARS)) and sent == got) or _is_form_of(sent, got):
            return
        elif (pairs := _pair(sent, got)) is not None:
            for key, sent_part, got_part in pairs:
                if type(sent_part) in _PLAIN and sent_part == got_part:  # most parts are, and a call costs more
                    continue
                try:
                    self.check(sent_part, got_part)
                except Unfaithful as error:
                    error.path = _step(sent, key) + error.path
                    raise
        elif sent != got and not _is_form_of(got, sent):
            changed = "changed" if type(sent) is type(got) else f"as {_a(got)}"
            raise Unfaithful(f"{_a(sent)} would come back {changed}; declare its type, or convert it first")


def with_secrets(sent: Any, got: Any) -> Any:
    """Put the secrets of `sent` back into `got`, its freshly decoded copy."""
    if isinstance(sent, Secret):
        return sent
    parts = {key: with_secrets(sent_part, got_part) for key, sent_part, got_part in _pair(sent, got) or ()}
    if parts and isinstance(got, list | tuple):
        return getattr(got, "_make", type(got))(parts.values())
    for key, part in parts.items():
        if isinstance(got, dict):
            got[key] = part
        else:
            set_field(got, str(key), part)
    return got


def _is_form_of(value: object, form: object) -> bool:
    return isinstance(value, _FAITHFUL) and isinstance(form, _SCALARS)


def _pair(sent: Any, got: Any) -> Iterator[tuple[object, Any, Any]] | None:
    """The parts of two containers side by side, or None unless they are alike."""
    if isinstance(sent, _SEQUENCES) and isinstance(got, _SEQUENCES) and len(sent) == len(got):
        return zip(range(len(sent)), sent, got, strict=True)
    if isinstance(sent, dict) and isinstance(got, dict):
        if sent.keys() != got.keys():
            raise Unfaithful("its keys would not come back the same; use strings, or declare their type")
        return ((key, part, got[key]) for key, part in sent.items())
    if (names := field_names(sent)) is None:
        return None
    if type(got) is type(sent):
        return ((name, getattr(sent, name, None), getattr(got, name, None)) for name in names)
    if isinstance(got, dict):  # a record in an untyped field
        keys = getattr(sent, "__struct_encode_fields__", names)
        if not isinstance(sent, msgspec.Struct) and not all(key in got for key in keys):
            raise Unfaithful(f"{_a(sent)} would lose a field; convert it first")
        return ((key, getattr(sent, name), got[key]) for name, key in zip(names, keys, strict=True) if key in got)
    return None


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    parts: Any
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        parts = enumerate(value)
    else:
        parts = ((name, getattr(value, name, None)) for name in field_names(value) or ())
    return ((_step(value, key), part) for key, part in parts)


def _step(container: object, key: object) -> str:
    if isinstance(container, dict):
        return f"[{json.dumps(str(key))}]"
    return f"[{key}]" if isinstance(key, int) else f".{key}"


def _a(value: object) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
