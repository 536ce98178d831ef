"""The ASGI application that `expose` returns."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    Plane,
    Principal,
    StoreError,
)

from .endpoint import Endpoint
from .exchange import Exchange
from .origins import Origins
from .refusals import Refusal, refusal_for

Auth = Callable[[Request], Awaitable[Principal | None]]
Resources = AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]]

_ROUTES = {"": ("stream", "GET, POST"), "/reply": ("reply", "POST"), "/cancel": ("cancel", "POST")}


class ExposedNetwork:
    """An ASGI application. Unless it was given a plane, the server's lifespan opens one, or `open` does."""

    def __init__(
        self,
        network: AgentNetwork,
        endpoint_for: Callable[[Plane], Endpoint],
        auth: Auth | None,
        origins: Origins,
        plane: Plane | Callable[[], Plane] | None,
        resources: Resources | None,
    ) -> None:
        self.network = network
        self._endpoint_for = endpoint_for
        self._auth = auth
        self._origins = origins
        self._plane = plane
        self._resources = resources
        self._endpoint = endpoint_for(plane) if isinstance(plane, Plane) else None

    @asynccontextmanager
    async def open(self, **options: Any) -> AsyncIterator[Plane]:
        """Open the resources and a plane, and serve from it in the block. Leaving drains it at once.

        The options are those of `network.run`, such as `store`, `transport` and `recover`.
        """
        if self._plane is not None:
            raise ArgumentError("This app has a plane already.")
        async with AsyncExitStack() as stack:
            manager = self._resources
            if manager is not None and not isinstance(manager, AbstractAsyncContextManager):
                manager = manager()
            resources = None if manager is None else await stack.enter_async_context(manager)
            self._plane = plane = await stack.enter_async_context(
                self.network.run(**{"resources": resources or (), **options})
            )
            try:
                self._endpoint = self._endpoint_for(plane)
                yield plane
                await plane.drain(0)
            finally:
                self._plane = None  # the endpoint stays, and answers that it is shutting down

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection, or the lifespan."""
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            exchange = Exchange(scope, receive, send, self.network.max_event_bytes)
            try:
                await self._handle(exchange)
            except ClientDisconnect:
                pass
            except Exception as error:
                if (refusal := refusal_for(error)) is None or isinstance(error, StoreError):
                    log_error(self.network, "A request failed.", error)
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
        request.state.principal = principal = None if self._auth is None else await self._auth(request)
        if not isinstance(principal, Principal | None):
            raise ArgumentError(f"auth must return a Principal or None, not a {type(principal).__name__}.")
        await getattr(self._current_endpoint(), action)(exchange, principal)

    def _current_endpoint(self) -> Endpoint:
        if callable(self._plane):
            plane = self._plane()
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
                if self._plane is None:
                    await stack.enter_async_context(self.open())
            except Exception as error:
                await send({"type": "lifespan.startup.failed", "message": f"{type(error).__name__}: {error}"})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})


def log_error(network: AgentNetwork, message: str, error: Exception) -> None:
    with suppress(Exception):
        network.logger.error(message, exc_info=error)
