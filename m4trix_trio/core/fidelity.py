"""Finds where JSON would change a value.

This is the codec's slow path: it runs only when encoding failed, or when `==` cannot vouch for
the decoded copy. No public message here quotes a value.
"""

import datetime
import decimal
import enum
import math
import uuid
from array import array
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from typing import Any, Literal

import msgspec

from .errors import EventValidationError, Issue
from .files import File
from .models import EXTRA, adapter_of, is_model, is_pydantic_class, is_pydantic_secret
from .records import field_names, map_parts, set_field
from .secret import Secret
from .shape import MAX_NESTING

#: Types whose JSON form says all that they do.
_FAITHFUL = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, decimal.Decimal, enum.Enum)
_SCALARS = (str, int, float, type(None))
_PLAIN = {str, int, bool, type(None)}
_SEQUENCES = (list, tuple)

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))

#: JSON never holds a `Secret`'s text. The decoded copy keeps it or has it redacted, or else the value is refused.
SecretPolicy = Literal["keep", "redact", "refuse"]

TOO_DEEP = f"it nests more than {MAX_NESTING} levels deep, or contains itself"


class Unfaithful(Exception):
    """Carries the issue up the walk, which adds the path on the way."""

    def __init__(self, message: str, path: str = "") -> None:
        self.message = message
        self.path = path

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
    if is_pydantic_class(type(value)):
        return Issue(path, f"Pydantic cannot write {_a(value)} as JSON: {error}", private=True)
    if isinstance(value, dict):
        return Issue(path, "it has a key that JSON cannot hold; use strings")
    return Issue(path, f"{_a(value)} has no JSON form; convert it first")


class Comparison:
    """Compares what was sent with what JSON gave back, and notes any secret on the way."""

    def __init__(self, *, trust_equality: bool, secrets: SecretPolicy, union_pairs: Collection[object] | None) -> None:
        """`union_pairs` is None unless the declared type holds a Pydantic type."""
        self._union_pairs = union_pairs
        self._secrets = secrets
        self._holds_model = union_pairs is not None
        self._trust_equality = trust_equality
        self.found_secret = False

    def check(self, sent: Any, got: Any) -> None:
        """Raise `Unfaithful` unless `got` says all that `sent` does."""
        if isinstance(sent, Secret):
            if self._secrets == "refuse":
                raise Unfaithful("a Secret would be stored redacted; leave it out, and get it from a resource")
            if self._holds_model and not isinstance(got, Secret):
                raise Unfaithful("a Secret stands where another type is declared; declare Secret")
            self.found_secret = True
        elif isinstance(got, Secret):
            raise Unfaithful(f"{_a(sent)} stands where a Secret is declared; wrap it in Secret()")
        elif isinstance(sent, float) and not math.isfinite(sent):
            raise Unfaithful("JSON has no NaN or infinity; use None or a string")
        elif self._union_pairs and (type(sent), type(got)) in self._union_pairs and sent != got:
            raise Unfaithful(f"{_a(sent)} would come back as {_a(got)}; use a union whose members differ in JSON")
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
        elif is_pydantic_class(type(sent)):
            self._check_pydantic(sent, got)
        elif _with_fixed_offsets(sent) != got and not _is_form_of(got, sent):
            raise self._changed(sent, got)

    def _check_pydantic(self, sent: Any, got: Any) -> None:
        if is_model(type(sent)) and _generic_origin(sent) is _generic_origin(got):
            self._check_model(sent, got)
        elif is_pydantic_secret(type(sent)):
            if type(sent) is not type(got) or not (self._secrets == "keep" or sent == got):
                raise Unfaithful(f"{_a(sent)} would come back masked; declare it in a transient event, or leave it out")
            self.found_secret = True
        elif type(got) in (*_SCALARS, bool, list, dict):  # it is in an untyped field, and arrives in its JSON form
            self._check_alone(sent, got)
        elif sent != got:
            raise self._changed(sent, got)

    def _check_model(self, sent: Any, got: Any) -> None:
        for name, sent_part, got_part in _model_pairs(sent, got):
            try:
                self.check(sent_part, got_part)
            except Unfaithful as error:
                error.path = _step(sent, name) + error.path
                raise
        if sent.__pydantic_private__ != got.__pydantic_private__:
            raise Unfaithful(f"{_a(sent)} would lose what its private attributes hold; make them fields")

    def _check_alone(self, sent: Any, got: Any) -> None:
        codec = adapter_of(type(sent)).codec
        if codec.shape.holds_secret:
            raise Unfaithful(f"{_a(sent)} would lose its secret in an untyped field; declare its type")
        try:
            data = codec.encode(sent, math.inf)[1]
        except EventValidationError as error:
            issue = error.issues[0]
            raise Unfaithful(issue.public_message, issue.path[1:]) from None
        if msgspec.json.decode(data) != got:
            raise self._changed(sent, got)

    def _changed(self, sent: Any, got: Any) -> Unfaithful:
        changed = "changed" if type(sent) is type(got) else f"as {_a(got)}"
        remedy = "declare its type, or convert it first"
        if self._holds_model and (type(sent) is type(got) or got is None):
            remedy = "do not exclude the field, and let its validators leave their own result as it is"
        return Unfaithful(f"{_a(sent)} would come back {changed}; {remedy}")


def with_secrets(sent: Any, got: Any) -> Any:
    """Put the secrets of `sent` back into `got`, its freshly decoded copy."""
    if isinstance(sent, Secret) or is_pydantic_secret(type(sent)):
        return sent
    pairs = _model_pairs(sent, got) if is_model(type(got)) else _pair(sent, got) or ()
    parts = {key: with_secrets(sent_part, got_part) for key, sent_part, got_part in pairs}
    if parts and isinstance(got, list | tuple):
        return getattr(got, "_make", type(got))(parts.values())
    for key, part in parts.items():
        if isinstance(got, dict):
            got[key] = part
        else:
            set_field(got, str(key), part)
    return got


def _with_fixed_offsets(value: Any) -> Any:
    """The value with each time zone replaced by its offset, which is what JSON keeps.

    In an hour that the clocks repeat or skip, Python holds a datetime unequal to every one in another zone (PEP 495).
    """
    if isinstance(value, datetime.datetime) and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=datetime.timezone(offset))
    return map_parts(value, _with_fixed_offsets)


def _is_form_of(value: object, form: object) -> bool:
    if type(value) is File and type(form) is dict:
        return bool(form == msgspec.to_builtins(value))
    return type(form) is not type(value) and isinstance(value, _FAITHFUL) and isinstance(form, _SCALARS)


def _generic_origin(value: object) -> object:
    """`Page` for an instance of `Page[Item]`, which Pydantic takes for the same class."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def _model_pairs(sent: Any, got: Any) -> Iterator[tuple[str, Any, Any]]:
    sent_fields, got_fields = vars(sent), vars(got)
    for name in type(got).model_fields:
        yield name, sent_fields.get(name), got_fields.get(name)
    if sent.__pydantic_extra__ or got.__pydantic_extra__:
        yield EXTRA, sent.__pydantic_extra__ or {}, got.__pydantic_extra__ or {}


def _pair(sent: Any, got: Any) -> Iterator[tuple[object, Any, Any]] | None:
    """The parts of two containers side by side, or None unless they are alike."""
    if isinstance(sent, _SEQUENCES) and isinstance(got, _SEQUENCES) and len(sent) == len(got):
        return zip(range(len(sent)), sent, got, strict=True)
    if isinstance(sent, dict) and isinstance(got, dict):
        if sent.keys() != got.keys():
            size, sent = len(sent), {_with_fixed_offsets(key): part for key, part in sent.items()}
            if len(sent) != size or sent.keys() != got.keys():
                raise Unfaithful("its keys would not come back the same; use strings, or declare their type")
        return ((key, part, got[key]) for key, part in sent.items())
    if (names := field_names(sent)) is None or EXTRA in names:  # a model is paired by `_model_pairs`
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
        import json  # only an error needs it, and it costs import time

        return f"[{json.dumps(str(key))}]"
    if key == EXTRA:
        return ""
    return f"[{key}]" if isinstance(key, int) else f".{key}"


def _a(value: object) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
