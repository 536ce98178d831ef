"""Ids, as they travel in headers and frames, and those that follow from an idempotency key."""

import hashlib
import hmac
import inspect
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from decimal import Decimal
from urllib.parse import quote, unquote

import msgspec
from starlette.requests import Request

from m4trix_trio import ArgumentError, FencedError, Issue, Meta, Principal, StoredEvent
from m4trix_trio.stores import Store, StoreKey

from .exchange import query_bytes
from .refusals import Refusal, invalid

#: The form of the context ids that a server issues, which are 128 bits that nobody can guess.
ISSUED = re.compile(r"[0-9a-f]{32}")

ChooseId = Callable[[Request], str | Awaitable[str | None] | None]

MIN_ANONYMOUS_KEY = 16
_SECRET = StoreKey("m4trix:http", "idempotency-secret")
_read_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_write_sorted = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


def encoded(id: str) -> str:
    """As JavaScript's `encodeURIComponent` does it."""
    return id if id.isascii() and id.replace("-", "").isalnum() else quote(id, safe="!*'()")


def headers(context_id: str, run_id: str) -> dict[str, str]:
    return {"x-context-id": encoded(context_id), "x-run-id": encoded(run_id)}


def given_id(request: Request, header: str, parameter: str) -> str | None:
    raw = request.headers.get(header)
    try:
        id = _decoded(raw) if raw else query_bytes(request, parameter).decode()
        return StoreKey.of(id).context_id if id else None
    except (ArgumentError, UnicodeError):
        raise invalid([Issue(parameter, "Expected URI-encoded UTF-8 text of at most 1024 bytes")]) from None


async def chosen_id(choose: ChooseId | None, request: Request, name: str) -> str | None:
    """The id that the app's own function gives, if any. That may come from a header, so a bad one is a bad request."""
    id = None if choose is None else choose(request)
    id = await id if inspect.isawaitable(id) else id
    if not isinstance(id, str | None):
        raise ArgumentError(f"The function that chooses the {name} must return a string or None, not {id!r}.")
    try:
        return StoreKey.of(id).context_id if id else None
    except ArgumentError:
        raise invalid([Issue(name, "Expected text of at most 1024 bytes")]) from None


def last_event(request: Request) -> tuple[str, str, str] | None:
    """The context, run and event that the client wants to go on after."""
    if not (id := request.headers.get("last-event-id") or query_bytes(request, "lastEventId").decode("latin-1")):
        return None
    try:
        context_id, run_id, event_id = (StoreKey.of(_decoded(part)).context_id for part in id.split("/"))
    except ValueError:
        raise Refusal(404, "run_not_found") from None
    return context_id, run_id, event_id


def _decoded(header: str) -> str:
    return unquote(header.encode("latin-1").decode(), errors="strict")


def fingerprint(key: str, body: bytes) -> str:
    """The same for two requests with this key whose bodies differ only in spacing or the order of keys."""
    with suppress(ValueError, ArithmeticError, RecursionError):  # a field that no event has can hold anything
        body = _write_sorted(_read_exactly(body))
    return "request:" + hmac.digest(key.encode(), body, "sha256").hex()[:32]


class Idempotency:
    """A key always gives the same ids, so the store's own refusal of a used run id finds a repeat, on any server.

    An anonymous client has only its context's id to keep others out. So without a context, its key must be long, and
    the context's id follows from the body too, and from a secret that the store keeps.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._secret: bytes | None = None

    async def ids(self, key: str, principal: Principal | None, context_id: str | None, body: bytes) -> tuple[str, str]:
        """Return the context's id and the run's."""
        context_digest = digest = hashlib.sha256(key.encode()).hexdigest()
        if principal is None and context_id is None:
            if len(key) < MIN_ANONYMOUS_KEY:
                message = f"Expected a random key of at least {MIN_ANONYMOUS_KEY} characters, such as a UUID"
                raise invalid([Issue("Idempotency-Key", message)])
            context_digest = hmac.digest(await self._stored_secret(), b"%s\n%s" % (key.encode(), body), "sha256").hex()
        return context_id or context_digest[:32], digest[32:]

    async def _stored_secret(self) -> bytes:
        if self._secret is None:
            meta = Meta("secret", _SECRET.context_id, secrets.token_hex(16), time.time_ns() // 1_000_000, 0)
            with suppress(FencedError):  # there is one already
                await self._store.append(
                    _SECRET, [StoredEvent.of("secret", meta, secrets.token_hex(32))], expected_head=None
                )
            self._secret = (await self._store.read_context(_SECRET)).events[0].data
        return self._secret
