"""One HTTP/1.1 connection of `m4trix serve`: uvicorn's protocol on httptools, with its gaps closed.

As it comes, that protocol buffers headers and pipelined requests without limit, drops the body of a request that
offers an upgrade such as h2c, and does not tell a response that its client has gone if another request waits behind
it. Its protocol on h11 has none of these faults, but serves a fifth fewer requests.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

#: The most that a client may send between two pieces of body: a request's line and headers, or its trailers.
MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED_REQUESTS = 32


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _answering: RequestResponseCycle | None = None

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        data = bytes(data)
        self._head_bytes += len(data)
        while data:
            data = self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(f"A request's headers may take {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise httptools.HttpParserError
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def connection_lost(self, exc: Exception | None) -> None:
        self.cycle = self._answering or self.cycle
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """While this is true, uvicorn starts no response, and leaves the request to `_parse`."""
        return True

    def _parse(self, data: bytes) -> bytes:
        """Return what must be parsed again: a request whose upgrade is declined comes back without that header."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if self.scope["method"] == "CONNECT":
                self._refuse("This server is not a proxy.")
            elif super()._should_upgrade() and not self._is_answering():
                self.handle_websocket_upgrade()
            else:
                lines = [b"%s %s HTTP/1.1" % (self.scope["method"].encode(), self.url)]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _is_answering(self) -> bool:
        return self._answering is not None and not self._answering.response_complete

    def _refuse(self, message: str) -> None:
        """A refusal is not written into the middle of another response."""
        if self._answering is not None and self._is_answering():
            self._answering.disconnected = True
            if self._answering.response_started:
                self.transport.abort()
        if not self.transport.is_closing():
            self.send_400_response(message)
