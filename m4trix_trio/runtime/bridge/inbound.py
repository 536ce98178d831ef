"""Reading the messages that a proxy lets in. A fault is reported with its path in the message."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from ...core import checks
from ...core.bad_fields import parse_listing_issues
from ...core.codec import Codec
from ...core.errors import (
    ArgumentError,
    EventValidationError,
    Issue,
    RefusalReason,
    UnknownQuestionError,
)
from ...core.events import listed
from ...wiring.routes import Route


class _Inbound(msgspec.Struct, rename="camel"):
    name: Any = None
    payload: Any = {}
    correlation_id: str | None = None


class _Answer(msgspec.Struct):
    id: str
    name: str | None = None
    payload: Any = {}


class _Verbatim(msgspec.Struct):
    payload: msgspec.Raw = msgspec.Raw(b"{}")


_INBOUND = Codec(_Inbound, "the message")
_ANSWER = Codec(_Answer, "the answer")
_VERBATIM = msgspec.json.Decoder(_Verbatim)
_JSON = str | bytes | bytearray | memoryview


def decode_event(data: object, allowed: dict[str, Route], max_bytes: float) -> tuple[Any, Route, str | None]:
    """The payload, route and correlation id of `{name, payload, correlationId?}`."""
    message = _INBOUND.parse(data := _encoded(data), max_bytes)
    if not isinstance(message.name, str) or (route := allowed.get(message.name)) is None:
        names = listed(each.spec for each in allowed.values()) or "none, since no event may come in"
        raise invalid("$.name", f"Expected one of: {names}", "undeclared")
    with issues_under_payload():
        return parse_listing_issues(route.codec, _payload_of(data, message.payload)), route, message.correlation_id


def decode_answer(data: object, max_bytes: float) -> tuple[str, str | None, object]:
    """The fields of `{id, name?, payload}`. The payload is left to be checked against its question."""
    message = parse_listing_issues(_ANSWER, data := _encoded(data), max_bytes)
    try:
        checks.identifier("id", message.id)
    except ArgumentError:
        raise UnknownQuestionError("No question has such an id. Take it from the list of questions.") from None
    with issues_under_payload():
        return message.id, message.name, _payload_of(data, message.payload)


def _encoded(data: object) -> object:
    return data.encode(errors="surrogatepass") if isinstance(data, str) else data


def invalid(path: str, message: str, reason: RefusalReason = "invalid-payload") -> EventValidationError:
    issue = Issue(path, message)
    return EventValidationError(f"The message is not valid at {issue}.", reason=reason, issues=[issue])


def _payload_of(data: object, decoded: object) -> object:
    """From JSON, the payload's own bytes, since a number that has been through a float may have lost digits."""
    if isinstance(decoded, _JSON):  # a codec would read it as JSON a second time
        raise invalid("$", "Expected `object`, got `str`")
    return bytes(_VERBATIM.decode(data).payload) if isinstance(data, _JSON) else decoded


@contextmanager
def issues_under_payload() -> Iterator[None]:
    """An event of the wrong name is a fault of the message around the payload, and keeps its path."""
    try:
        yield
    except EventValidationError as error:
        if error.reason != "undeclared":
            error.issues = [msgspec.structs.replace(issue, path=f"$.payload{issue.path[1:]}") for issue in error.issues]
        raise
