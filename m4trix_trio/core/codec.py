"""Turns values of one type into JSON and back.

Encoding and then decoding with the type is the whole validation, and the decoded value is the
snapshot that receivers get. A value is accepted only if nothing was lost on the way.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from .errors import EventValidationError, Issue
from .fidelity import TOO_DEEP, Comparison, Unfaithful, find_unencodable, nests_too_deep, with_secrets
from .secret import REDACTED, Secret
from .shape import shape_of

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


def _encode_custom(value: object) -> str:
    if isinstance(value, Secret):
        return REDACTED
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _decode_custom(declared: type, value: Any) -> object:
    if declared is Secret and not isinstance(value, Secret):
        return Secret(value)
    return value  # msgspec then checks that it is an instance


to_json = msgspec.json.Encoder(enc_hook=_encode_custom).encode

_to_sorted_json = msgspec.json.Encoder(enc_hook=_encode_custom, order="sorted").encode


def canonical_json(snapshot: object, data: bytes) -> bytes:
    """The same for equal values in any process, which `data` is not: the order of a set goes by the hash seed."""
    try:
        return _to_sorted_json(snapshot)
    except TypeError:  # it has a set or keys that cannot be sorted
        return data


#: Writes a secret as an empty list, which only a `Secret` field or an untyped one takes.
_probe = msgspec.json.Encoder(enc_hook=lambda secret: []).encode


def issue_from(error: Exception) -> Issue:
    """Split msgspec's message into a path and the rest, which may quote the value."""
    if isinstance(error, RecursionError):
        return Issue("$", TOO_DEEP)
    message, path = located.groups() if (located := _LOCATED.fullmatch(str(error))) else (str(error), "$")
    if missing := _MISSING.fullmatch(message):
        path += f".{missing[1]}"
    is_msgspecs_own = isinstance(error, msgspec.MsgspecError) and error.__cause__ is None
    return Issue(path, message, private=not (is_msgspecs_own and _HARMLESS.match(message)))


def public_path(issue: Issue) -> str:
    """The issue's path without the keys of dicts, which are part of the value."""
    return _KEY.sub("[...]", issue.path)


class Codec:
    """The codec of one type. Every refusal is an `EventValidationError` with the offending path."""

    __slots__ = ("_comparable", "_copier", "_decoder", "_keeps_secrets", "_may_nest", "name", "shape", "type")

    def __init__(self, declared: Any, name: str, *, keeps_secrets: bool = False) -> None:
        self.type = declared
        self.name = name
        self.shape = shape_of(declared)
        self._decoder = msgspec.json.Decoder(declared, dec_hook=_decode_custom)
        self._keeps_secrets = keeps_secrets
        self._comparable = self.shape.comparable and not self.shape.holds_secret
        self._may_nest = not self.shape.shallow
        self._copier = None if self.shape.immutable else self._redecode

    def encode(self, value: object, max_bytes: float) -> Draft:
        """Validate and copy a value."""
        try:
            data = to_json(value)
        except Exception as error:
            raise self._refusal(find_unencodable(value, error, to_json)) from None
        if len(data) > max_bytes or self._may_nest:
            self._check_extent(data, max_bytes)
        try:
            snapshot = self._decoder.decode(data)
            if self._comparable and snapshot == value:
                return snapshot, data, self._copier
            comparison = Comparison(trust_equality=self._comparable)
            comparison.check(value, snapshot)
        except Unfaithful as error:
            raise self._refusal(error.issue) from None
        except Exception as error:
            issue = issue_from(error)
            hint = " (which is how None, NaN and infinity are written)" * issue.message.endswith("got `null`")
            raise self._refusal(Issue(issue.path, issue.message + hint, issue.private)) from error
        if comparison.found_secret:
            self._check_secret_fields(value)
            if self._keeps_secrets:
                return with_secrets(value, snapshot), data, self._redecode_with_secrets
        return snapshot, data, self._copier

    def parse(self, data: object, max_bytes: float = float("inf")) -> Any:
        """Make a value from JSON text, JSON bytes or plain values."""
        if isinstance(data, str):
            data = data.encode(errors="surrogatepass")
        try:
            if not isinstance(data, bytes | bytearray | memoryview):
                return msgspec.convert(data, self.type, str_keys=True, dec_hook=_decode_custom)
            self._check_extent(bytes(data), max_bytes)
            return self._decoder.decode(data)
        except EventValidationError:
            raise
        except Exception as error:
            raise self._refusal(issue_from(error)) from error

    def decode(self, data: bytes) -> Any:
        """Make a value from JSON that was checked when it was published."""
        try:
            return self._decoder.decode(data)
        except Exception as error:
            raise self._refusal(issue_from(error)) from error

    def _redecode(self, snapshot: object, data: bytes) -> Any:
        return self._decoder.decode(data)

    def _redecode_with_secrets(self, snapshot: object, data: bytes) -> Any:
        return with_secrets(snapshot, self._decoder.decode(data))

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

    def _refusal(self, issue: Issue) -> EventValidationError:
        return EventValidationError(f'"{self.name}" is not valid at {issue}.', event_name=self.name, issues=[issue])
