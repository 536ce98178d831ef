"""Turns values of one type into JSON and back.

Encoding and then decoding with the type is the whole validation, and the decoded value is the
snapshot that receivers get. A value is accepted only if nothing was lost on the way.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from .errors import EventValidationError, Issue
from .fidelity import TOO_DEEP, Comparison, SecretPolicy, Unfaithful, find_unencodable, nests_too_deep, with_secrets
from .models import InvalidModel, adapter_of, is_pydantic_class, is_pydantic_dataclass
from .records import map_parts
from .secret import REDACTED, Secret
from .shape import shape_of
from .stand_ins import adapter_for, respelled, union_pairs, unshadowed

MAX_EVENT_BYTES = 16 * 1024 * 1024

#: Makes one more copy from a snapshot and its JSON. None stands for "receivers can share the snapshot".
Copier = Callable[[Any, bytes], Any]
#: A value that passed: its snapshot, its JSON, and how to copy it.
Draft = tuple[Any, bytes, Copier | None]

_LOCATED = re.compile(r"(.*) - at `(?:key` in `)?(\$[^`]*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `([^`]*)`")
#: The messages of msgspec that quote no value.
_HARMLESS = re.compile(r"Expected |Object |JSON is malformed|Input data was|Invalid (RFC|UUID|ISO|base64|decimal)")
_KEY = re.compile(r'\["(?:[^"\\]|\\.)*"\]')


def _encode_custom(value: object) -> object:
    if isinstance(value, Secret):
        return REDACTED
    if is_pydantic_class(type(value)):
        return msgspec.Raw(adapter_of(type(value)).write(value))
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _decode_custom(declared: type, value: Any) -> object:
    if declared is Secret and not isinstance(value, Secret):
        return Secret(value)
    if adapter := adapter_for(declared):
        return adapter.read(value)
    return value  # msgspec then checks that it is an instance


def _convert_custom(declared: type, value: Any) -> object:
    adapter = adapter_for(declared)
    return adapter.convert(value) if adapter else _decode_custom(declared, value)


to_json = msgspec.json.Encoder(enc_hook=_encode_custom).encode


def _with_dataclasses_written(value: Any) -> Any:
    """msgspec calls no hook for a Pydantic dataclass, and would write it without its aliases and serializers."""
    if is_pydantic_dataclass(type(value)):
        return _encode_custom(value)
    return value if is_pydantic_class(type(value)) else map_parts(value, _with_dataclasses_written)


def _write_with_dataclasses(value: object) -> bytes:
    return to_json(_with_dataclasses_written(value))


def _encode_sortable(value: object) -> object:
    return adapter_of(type(value)).sortable(value) if is_pydantic_class(type(value)) else _encode_custom(value)


_to_sorted_json = msgspec.json.Encoder(enc_hook=_encode_sortable, order="sorted").encode


def canonical_json(snapshot: object, data: bytes) -> bytes:
    """The same for equal values in any process, which `data` is not: the order of a set goes by the hash seed."""
    try:
        return _to_sorted_json(snapshot)
    except TypeError:  # it has a set or keys that cannot be sorted
        return data


#: Writes a secret as an empty list, which only a `Secret` field or an untyped one takes.
_probe = msgspec.json.Encoder(enc_hook=lambda value: [] if isinstance(value, Secret) else _encode_custom(value)).encode


def issue_from(error: Exception) -> Issue:
    """Split msgspec's message into a path and the rest, which may quote the value."""
    if isinstance(error, RecursionError):
        return Issue("$", TOO_DEEP)
    message, path = located.groups() if (located := _LOCATED.fullmatch(str(error))) else (str(error), "$")
    if missing := _MISSING.fullmatch(message):
        path += f".{missing[1]}"
    is_msgspecs_own = isinstance(error, msgspec.MsgspecError) and error.__cause__ is None
    return Issue(path, message, private=not (is_msgspecs_own and _HARMLESS.match(message)))


def issues_from(error: Exception) -> list[Issue]:
    """msgspec stops at the first issue. Pydantic gives all those of one model."""
    issue = issue_from(error)
    return error.__cause__.issues_at(issue.path) if isinstance(error.__cause__, InvalidModel) else [issue]


def public_path(issue: Issue) -> str:
    """The issue's path without the keys of dicts, which are part of the value."""
    return _KEY.sub("[...]", issue.path)


class Reader:
    """Makes values of one type: `decode` from JSON, and `convert` from Python values."""

    __slots__ = ("decode", "respelled", "type")

    def __init__(self, declared: Any) -> None:
        #: The type as msgspec is given it.
        self.type = respelled(declared)
        self.respelled = self.type is not declared
        decode = msgspec.json.Decoder(self.type, dec_hook=_decode_custom).decode
        self.decode: Callable[[Any], Any] = (lambda data: unshadowed(decode(data))) if self.respelled else decode

    def convert(self, value: object) -> Any:
        # With `from_attributes`, an instance of a record is taken where its shadow is declared.
        made = msgspec.convert(
            value, self.type, str_keys=True, from_attributes=self.respelled, dec_hook=_convert_custom
        )
        return unshadowed(made) if self.respelled else made


class Codec:
    """The codec of one type. Every refusal is an `EventValidationError` with the offending path."""

    __slots__ = (
        "_comparable",
        "_copier",
        "_decode",
        "_may_nest",
        "_secrets",
        "_union_pairs",
        "_write",
        "name",
        "reader",
        "shape",
        "type",
    )

    def __init__(self, declared: Any, name: str, *, secrets: SecretPolicy = "redact") -> None:
        self.type = declared
        self.name = name
        self.shape = shape_of(declared)
        self.reader = Reader(declared)
        self._decode = self.reader.decode
        self._write: Callable[[object], bytes] = _write_with_dataclasses if self.reader.respelled else to_json
        self._union_pairs = union_pairs(declared) if self.shape.holds_model else None
        self._secrets = secrets
        self._comparable = self.shape.comparable and not self.shape.holds_secret
        self._may_nest = not self.shape.shallow
        self._copier = None if self.shape.immutable else self._redecode

    def encode(self, value: object, max_bytes: float) -> Draft:
        """Validate and copy a value."""
        write, decode = self._write, self._decode  # CPython 3.11 is slow to call an attribute that is no method
        try:
            data = write(value)
        except Exception as error:
            raise self._refusal(find_unencodable(value, error, to_json)) from None
        if len(data) > max_bytes or self._may_nest:
            self._check_extent(data, max_bytes)
        try:
            snapshot = decode(data)
            if self._comparable and snapshot == value:
                return snapshot, data, self._copier
            comparison = Comparison(
                trust_equality=self._comparable, secrets=self._secrets, union_pairs=self._union_pairs
            )
            comparison.check(value, snapshot)
        except Unfaithful as error:
            raise self._refusal(error.issue) from None
        except Exception as error:
            issue, *others = issues_from(error)
            hint = " (which is how None, NaN and infinity are written)" * issue.message.endswith("got `null`")
            raise self._refusal(Issue(issue.path, issue.message + hint, issue.private), *others) from error
        if comparison.found_secret:
            if not self.shape.holds_model:  # where it does, the comparison has refused a misplaced secret
                self._check_secret_fields(value)
            if self._secrets == "keep":
                return with_secrets(value, snapshot), data, self._redecode_with_secrets
        return snapshot, data, self._copier

    def parse(self, data: object, max_bytes: float = float("inf")) -> Any:
        """Make a value from JSON text, JSON bytes or plain values."""
        if isinstance(data, str):
            data = data.encode(errors="surrogatepass")
        try:
            if not isinstance(data, bytes | bytearray | memoryview):
                return self.reader.convert(data)
            self._check_extent(bytes(data), max_bytes)
            return self._decode(data)
        except EventValidationError:
            raise
        except Exception as error:
            raise self._refusal(*issues_from(error)) from error

    def decode(self, data: bytes) -> Any:
        """Make a value from JSON that was checked when it was published."""
        try:
            return self._decode(data)
        except Exception as error:
            raise self._refusal(*issues_from(error)) from error

    def kept_a_secret(self, copier: Copier | None) -> bool:
        """Whether the draft with this copier has a secret that its JSON lacks."""
        return copier == self._redecode_with_secrets

    def _redecode(self, snapshot: object, data: bytes) -> Any:
        return self._decode(data)

    def _redecode_with_secrets(self, snapshot: object, data: bytes) -> Any:
        return with_secrets(snapshot, self._decode(data))

    def _check_secret_fields(self, value: object) -> None:
        try:
            msgspec.json.decode(_probe(value), type=self.type, dec_hook=lambda declared, _: Secret(REDACTED))
        except msgspec.ValidationError as error:
            if (issue := issue_from(error)).message.endswith("got `array`"):
                raise self._refusal(
                    Issue(issue.path, "a Secret stands where text is declared; declare Secret")
                ) from None

    def _check_extent(self, data: bytes, max_bytes: float) -> None:
        if len(data) > max_bytes:
            remedy = "Send a reference to the data, or raise the limit"
            raise self._refusal(
                Issue("$", f"it takes {len(data):,} bytes, over max_event_bytes={max_bytes:,}. {remedy}")
            )
        if self._may_nest and nests_too_deep(data):
            raise self._refusal(Issue("$", TOO_DEEP))

    def _refusal(self, *issues: Issue) -> EventValidationError:
        return EventValidationError(f'"{self.name}" is not valid at {issues[0]}.', event_name=self.name, issues=issues)
