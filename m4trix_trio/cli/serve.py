"""`m4trix serve`: running an app under uvicorn, and stopping within a grace period.

After a signal, each exposed network gives its runs half of the grace and then ends them, and so their streams. At
six tenths, connections that are still open are dropped, which lets the app close its stores. If that is not done
at nine tenths, the process leaves without it.
"""

import asyncio
import logging
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any

import click

from m4trix_trio import needs_extra
from m4trix_trio.http import ExposedNetwork
from m4trix_trio.transports import open_redis_transport

from .database import Database
from .terminal import note

with needs_extra("http"):
    import uvicorn
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from .connection import Connection

#: A client that takes no data for this long is dropped, and can resume.
STALLED_MILLISECONDS = 30_000
_UVICORN_LOG = logging.getLogger("uvicorn.error")


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Connections inherit these. The standard loop sets the first only on sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_MILLISECONDS)
    return listener


def serve(
    app: ASGIApp,
    exposed: list[ExposedNetwork],
    listener: socket.socket,
    db: Database,
    redis: str | None,
    grace: float,
    **options: Any,
) -> None:
    """`exposed` is the app itself, or the networks that it mounts."""
    if not math.isfinite(grace):
        raise click.ClickException("--grace takes a number of seconds.")
    for each in exposed:
        store = None if each.network.has_own_store else db.open()
        transport = open_redis_transport(redis) if redis else None
        each.configure(store=store, transport=transport, grace=grace / 2, **options)
    _UVICORN_LOG.setLevel(logging.ERROR)  # it warns of each malformed request
    server = _Server(app, exposed, grace)
    try:
        server.run([listener])
    except SystemExit:  # how uvicorn says that the lifespan failed
        pass
    except asyncio.CancelledError:  # a signal came while it was opening
        return
    if server.failure is not None:
        raise server.failure


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, exposed: list[ExposedNetwork], grace: float) -> None:
        self._app = app
        self._exposed = exposed
        self._grace = grace
        self._has_shut_down = False
        self.failure: Exception | None = None
        config = uvicorn.Config(
            self._serve_scope,
            interface="asgi3",
            http=Connection,
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        host, port = sockets[0].getsockname()[:2]
        await super().startup(sockets)
        note(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again at the end, so that a clean stop would not exit with 0."""
        loop, main = asyncio.get_running_loop(), asyncio.current_task()
        assert main is not None
        # A thread keeps this deadline even if an agent blocks the loop. uvicorn itself takes up to 0.3 s to stop.
        deadline = threading.Timer(max(0.9 * self._grace, 0.5), self._leave_now)
        deadline.daemon = True

        def stop() -> None:
            if not self.started:
                main.cancel()
            loop.call_later(0.6 * self._grace, self._drop_connections)

        def on_signal(number: int, frame: object) -> None:
            if not self.should_exit:
                self.should_exit = True
                deadline.start()
                loop.call_soon_threadsafe(stop)

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, on_signal)
        yield

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _leave_now(self) -> None:
        has_runs = any(plane.trio.statistics().active_runs for each in self._exposed if (plane := each.plane))
        if has_runs:
            note("m4trix: An agent's cleanup or the store outlasted --grace, so some runs may have no stored end.")
        elif not self._has_shut_down:
            note("m4trix: The app's own shutdown outlasted --grace, and was cut off.")
        sys.stdout.flush()
        os._exit(0 if self._has_shut_down else 1)

    async def _serve_scope(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._lifespan if scope["type"] == "lifespan" else self._app)(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The app's own lifespan. Networks that it does not open itself are open inside it."""

        async def send_when_open(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                for each in self._exposed:
                    if each.plane is None and not each.was_given_plane:
                        await opened.enter_async_context(each.open())
            elif message["type"].endswith(".failed"):
                failures.append(message.get("message", ""))
                return  # an exception may follow, and the cause is told once
            await send(message)

        async def receive_when_closed() -> Message:
            if (message := await receive())["type"] == "lifespan.shutdown":
                await opened.aclose()
            return message

        failures: list[str] = []
        try:
            async with AsyncExitStack() as opened:
                await self._app(scope, receive_when_closed, send_when_open)
            if failures:
                raise click.ClickException(failures[0] or "The app's lifespan failed.")
            self._has_shut_down = True
        except Exception as error:
            self.failure, self.should_exit = error, True
            _UVICORN_LOG.disabled = True
            await send({"type": "lifespan.shutdown.failed" if self.started else "lifespan.startup.failed"})
