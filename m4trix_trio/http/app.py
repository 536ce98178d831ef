"""The ASGI application that `expose` returns."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import trio
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    Plane,
    Principal,
    StoreError,
    aio,
    explain_asyncio_error,
)

from .client_script import send_client_script
from .endpoint import Endpoint
from .exchange import Exchange
from .origins import Origins
from .refusals import Refusal, refusal_for
from .signals import after_stop_signal, on_stop_signal
from .tracing import in_clients_trace

Auth = Callable[[Request], Awaitable[Principal | None]]
Resources = AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]]
GivenPlane = Plane | aio.Plane | Callable[[], Plane | aio.Plane]

GRACE = 2.5
_ROUTES = {
    "": ("stream", "GET, POST"),
    "/history": ("history", "GET"),
    "/follow": ("follow", "GET"),
    "/client.js": ("script", "GET"),
    "/reply": ("reply", "POST"),
    "/cancel": ("cancel", "POST"),
    "/questions": ("questions", "GET"),
    "/answer": ("answer", "POST"),
}


class ExposedNetwork:
    """An ASGI application, for a server on asyncio or on Trio. Its requests are handled on Trio either way.

    Unless it was given a plane, the server's lifespan opens one, or `open` does.
    """

    def __init__(
        self,
        network: AgentNetwork,
        endpoint_for: Callable[[Plane], Endpoint],
        auth: Auth | None,
        origins: Origins,
        plane: GivenPlane | None,
        resources: Resources | None,
        plane_options: dict[str, Any],
    ) -> None:
        self.network = network
        #: Inside the block of `open`, what that gave.
        self.plane: Any = None
        self._endpoint_for = endpoint_for
        self._auth = auth
        self._origins = origins
        self._given = plane
        self._resources = resources
        self._plane_options = plane_options
        self._defaults: dict[str, Any] = {}
        self._is_open = False
        self._endpoint = None if plane is None or callable(plane) else endpoint_for(_on_trio(plane))

    def configure(self, **options: Any) -> None:
        """Set defaults for the options of `open`, whoever calls it. This is how `m4trix serve` passes on its own."""
        self._defaults = options

    @property
    def was_given_plane(self) -> bool:
        """Whether `expose` had `plane=`, so that the app opens none."""
        return self._given is not None

    @asynccontextmanager
    async def open(self, **options: Any) -> AsyncIterator[Any]:
        """Open the resources and a plane, and serve from it in the block. Leaving drains it at once.

        It gives a `Plane` on Trio, and an `aio.Plane` on asyncio. The options are those of `network.run`, and `grace`:
        under an asyncio server, how many seconds runs get to end after SIGTERM or Ctrl-C.
        """
        if self._given is not None or self._is_open:
            raise ArgumentError("This app has a plane already.")
        options = {**self._plane_options, **self._defaults, **options}
        if not isinstance(grace := options.pop("grace", GRACE), int | float) or not grace >= 0:
            raise ArgumentError(f"grace must be a number of seconds from 0, not {grace!r}.")
        self._is_open = True
        try:
            if trio.lowlevel.in_trio_task():
                async with self._open_on_trio(options) as self.plane:
                    yield self.plane
            else:
                async with aio.enter_trio(self._open_on_trio(options)) as plane:
                    self.plane = aio.Plane(plane)
                    async with after_stop_signal(partial(self.plane.drain, grace)):
                        yield self.plane
        finally:
            self.plane, self._is_open = None, False  # the endpoint stays, and answers that it is shutting down

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection, or the lifespan."""
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif trio.lowlevel.in_trio_task():
            await self._serve(scope, receive, send)
        elif self._given is None:
            await aio.call_trio(self._serve, scope, *_from_trio(receive, send))
        else:  # that plane is not ours to drain, but the server cannot stop while a stream is open
            stop, grace = trio.CancelScope(), self._defaults.get("grace", GRACE)
            with on_stop_signal(partial(asyncio.get_running_loop().call_later, grace, stop.cancel)):
                await aio.call_trio(self._serve, scope, *_from_trio(receive, send), stop)

    @asynccontextmanager
    async def _open_on_trio(self, options: dict[str, Any]) -> AsyncIterator[Plane]:
        if self._resources is not None and "resources" in options:
            raise ArgumentError("This app was given resources= by expose. Give them there or to open, not to both.")
        manager = self._resources or nullcontext()
        async with (
            manager if isinstance(manager, AbstractAsyncContextManager) else manager() as resources,
            self.network.run(**{"resources": resources or (), **options}) as plane,
        ):
            self._endpoint = self._endpoint_for(plane)
            yield plane
            await plane.drain(0)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, stop: trio.CancelScope | None = None) -> None:
        exchange = Exchange(scope, receive, send, self.network.max_event_bytes)
        try:
            with stop or nullcontext(), in_clients_trace(exchange.request.headers):
                return await self._handle(exchange)
            if not exchange.begun:
                raise Refusal(503, "shutting_down", {"retry-after": "1"})
            await exchange.write(b"", last=True)  # a client resumes a stream that just stops
        except ClientDisconnect:
            pass
        except Exception as error:
            if (refusal := refusal_for(error)) is None or isinstance(error, StoreError):
                log_error(self.network, "A request failed.", explain_asyncio_error(error))
            if not exchange.begun:
                refusal = refusal or Refusal(500, "internal_error")
                await exchange.respond(refusal.status, refusal.body, refusal.headers)

    async def _handle(self, exchange: Exchange) -> None:
        request = exchange.request
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")).rstrip("/")
        if path not in _ROUTES:
            raise Refusal(404, "not_found")
        action, methods = _ROUTES[path]
        exchange.headers = self._origins.check(request)
        if request.method == "OPTIONS" and exchange.headers:
            wanted = request.headers.get("access-control-request-headers", "")
            await exchange.respond(
                204, b"", {"access-control-allow-methods": methods, "access-control-allow-headers": wanted}
            )
            return
        if request.method not in methods.split(", "):
            raise Refusal(405, "method_not_allowed", {"allow": methods})
        if action == "script":  # it is the same for everyone, and an `import` can send no Authorization header
            await send_client_script(exchange)
            return
        request.state.principal = principal = None if self._auth is None else await self._auth(request)
        if not isinstance(principal, Principal | None):
            raise ArgumentError(f"auth must return a Principal or None, not {type(principal).__name__}.")
        await getattr(self._current_endpoint(), action)(exchange, principal)

    def _current_endpoint(self) -> Endpoint:
        if callable(self._given):
            plane = _on_trio(self._given())
            if self._endpoint is None or self._endpoint.plane is not plane:
                self._endpoint = self._endpoint_for(plane)
        if self._endpoint is None:
            raise ArgumentError(
                "The app has no plane. A mounted app gets no lifespan: give it plane=, or use app.open()."
            )
        return self._endpoint

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with AsyncExitStack() as stack:
            try:
                if self._given is None and not self._is_open:
                    await stack.enter_async_context(self.open())
            except Exception as error:
                await send({"type": "lifespan.startup.failed", "message": f"{type(error).__name__}: {error}"})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})


def _from_trio(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """An asyncio server's two functions, in a form that a Trio task can await.

    Each crossing costs time. A write always follows the headers at once, so they cross with it.
    """
    unsent: list[Message] = []

    async def send_all() -> None:
        while unsent:
            await send(unsent.pop(0))

    async def send_from_trio(message: Message) -> None:
        unsent.append(message)
        if message["type"] != "http.response.start":
            await aio.call(send_all)

    return lambda: aio.call(receive), send_from_trio


def _on_trio(plane: Plane | aio.Plane) -> Plane:
    return plane.trio if isinstance(plane, aio.Plane) else plane


def log_error(network: AgentNetwork, message: str, error: Exception) -> None:
    with suppress(Exception):
        network.logger.error(message, exc_info=error)
