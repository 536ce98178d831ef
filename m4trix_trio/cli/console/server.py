"""The console's HTTP server. It needs no extra: the standard library's threads hand each request to Trio.

It shows private data, so a request must pass three checks. Its Host is a loopback name, which a site that points its
own name at this machine cannot give. No browser says that another site made it. And its path begins with the token,
which keeps out the machine's other users. The token is in no cookie, since a browser sends those to every port.
"""

import re
import secrets
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl

import click
import msgspec
import trio

from m4trix_trio import AgentNetwork, M4trixError, StoreError
from m4trix_trio.stores import RunQuery

from ..database import Database
from .api import Api, Given, Handler, NotFoundError
from .page import build_page

MOST_BODY_BYTES = 16 * 1024 * 1024
#: Any port will do, since a tunnel may have another at its near end.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")


@asynccontextmanager
async def open_console(db: Database, networks: Sequence[AgentNetwork], port: int) -> AsyncIterator[str]:
    """Serve until the block ends, and give the URL. With no networks, the store is opened only to be read."""
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(db.open(read_only=True))
        await store.list_runs(RunQuery(), limit=1)  # this refuses an older format, which opening to write would upgrade
        if networks:
            store = await stack.enter_async_context(db.open())
        try:
            server = stack.enter_context(_Server(port, Api(store, db.path.name if db.path else "PostgreSQL", networks)))
        except OSError as error:
            raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}. Give --port.") from None
        threading.Thread(target=server.serve_forever, args=[0.05], name="m4trix ui", daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/{server.token}/"
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(server.shutdown)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int, api: Api) -> None:
        self.api, self.page = api, build_page(is_live=True)
        self.token, self.trio_token = secrets.token_urlsafe(18), trio.lowlevel.current_trio_token()
        super().__init__(("127.0.0.1", port), _Request)

    def server_bind(self) -> None:
        """`HTTPServer`'s own would look the machine's name up."""
        TCPServer.server_bind(self)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | trio.RunFinishedError | trio.Cancelled):
            super().handle_error(request, client_address)


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line has the token in it."""

    def do_GET(self) -> None:
        try:
            path, _, query = self._checked_path().partition("?")
            if self.command == "GET" and not path:
                self._send(200, "text/html", self.server.page.head + self.server.page.tail)
            else:
                handler = self._handler(path)
                given = dict(parse_qsl(query)) if self.command == "GET" else self._body()
                self._send(200, "application/json", msgspec.json.encode(self._call(handler, given)))
        except _Refusal as refusal:
            self._send(refusal.status, "text/plain", str(refusal).encode(errors="replace"))

    do_POST = do_GET

    def _checked_path(self) -> str:
        """What follows the token."""
        if not _LOOPBACK.fullmatch(host := self.headers.get("Host", "")):
            raise _Refusal(403, "The console answers only to the names 127.0.0.1 and localhost.")
        site, origin = self.headers.get("Sec-Fetch-Site", "none"), self.headers.get("Origin")
        if site not in ("none", "same-origin") or origin not in (None, f"http://{host}"):
            raise _Refusal(403, "The console refuses requests from other sites. Paste its URL into the address bar.")
        token, slash, rest = self.path[1:].partition("/")
        if not (secrets.compare_digest(token.encode(), self.server.token.encode()) and slash):
            raise _Refusal(403, "Open the whole URL that `m4trix ui` printed. It has a new token at every start.")
        return rest

    def _handler(self, path: str) -> Handler:
        api = self.server.api
        if self.command == "POST" and not api.actions:
            raise _Refusal(403, "This console only reads. To answer or cancel, start it with MODULE:NAME.")
        if (handler := (api.reads if self.command == "GET" else api.actions).get(path)) is None:
            raise _Refusal(404, "The console has no such page.")
        return handler

    def _body(self) -> Given:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch("[0-9]{1,9}", length) or int(length) > MOST_BODY_BYTES:
            raise _Refusal(413, f"A request needs a Content-Length of at most {MOST_BODY_BYTES:,}.")
        try:
            return msgspec.json.decode(self.rfile.read(int(length)), type=dict[str, str])
        except ValueError as error:
            raise _Refusal(400, f"The body must be a JSON object of strings: {error}.") from None

    def _call(self, handler: Handler, given: Given) -> object:
        try:
            return trio.from_thread.run(handler, given, trio_token=self.server.trio_token)
        except NotFoundError as error:
            raise _Refusal(404, str(error)) from None
        except (M4trixError, click.ClickException) as error:
            raise _Refusal(503 if isinstance(error, StoreError) else 400, str(error)) from None

    def _send(self, status: int, type: str, body: bytes) -> None:
        self.send_response_only(status)
        for name, value in {
            "Content-Type": f"{type}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"{self.server.page.policy}; frame-ancestors 'none'",
            "Cache-Control": "no-store",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
