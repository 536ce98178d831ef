"""One request and its response, over ASGI."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import parse_qs

import trio
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from m4trix_trio import Issue

from .refusals import Refusal, invalid


def query_bytes(request: Request, name: str) -> bytes:
    """A query parameter's very bytes, so that bad UTF-8 is refused and not mended."""
    query: dict[str, list[str]] = parse_qs(request.scope["query_string"].decode("latin-1"), encoding="latin-1")
    return query.get(name, [""])[-1].encode("latin-1")


class Exchange:
    """Whoever reads the request's body, it is cut off at `max_bytes`."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, max_bytes: float) -> None:
        self.request = Request(scope, self._receive_within_limit)
        #: For whichever response it gets.
        self.headers: dict[str, str] = {}
        self.begun = self._ending = False
        self._receive = receive
        self._send = send
        self._max_bytes = max_bytes
        self._received = 0

    async def body(self) -> bytes:
        length = self.request.headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._max_bytes:
            raise self._too_large()
        body = await self.request.body()
        if length.isdecimal() and length.strip("0") and not body:  # uvicorn on httptools drops that of an upgrade
            raise invalid([Issue("$", "Expected the body that Content-Length announces. Send no Upgrade header")])
        return body

    def parameter(self, name: str) -> bytes:
        if len(value := query_bytes(self.request, name)) > self._max_bytes:
            raise self._too_large()
        return value

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Cancels its block when the client goes. A send to a client that has gone does not say so."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not self._ending:  # the last send brings a disconnect itself, and must go on to close the connection
                nursery.cancel_scope.cancel()

        failure = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            try:
                yield
            except Exception as error:  # it comes out as itself, and not in a group
                failure = error
            nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.begun = True
        pairs = [(name.encode(), value.encode("latin-1")) for name, value in {**self.headers, **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data: bytes, *, last: bool) -> None:
        self._ending = last
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def respond(self, status: int, body: bytes = b"", headers: Mapping[str, str] | None = None) -> None:
        """A server may not send while what it has read of the body is waiting, so that is thrown away meanwhile."""
        described = {"content-type": "application/json", "content-length": str(len(body))} if body else {}
        async with self.while_connected():
            await self.begin(status, {**described, **(headers or {})})
            await self.write(body, last=True)

    async def _receive_within_limit(self) -> Message:
        message = await self._receive()
        self._received += len(message.get("body", b""))
        if self._received > self._max_bytes:
            raise self._too_large()
        return message

    def _too_large(self) -> Refusal:
        return Refusal(413, "payload_too_large", {"connection": "close"}, maxBytes=self._max_bytes)
