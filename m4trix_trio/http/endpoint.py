"""What each route does, once a request has its principal."""

import inspect
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import msgspec
import trio
from starlette.requests import Request

from m4trix_trio import (
    Bridge,
    ContextBusyError,
    DuplicateRunError,
    Feed,
    Issue,
    Plane,
    Principal,
    Run,
    TooManyRunsError,
    UnknownRunError,
)

from . import ids
from .exchange import Exchange
from .refusals import Refusal, invalid
from .sse import write_stream

OnRequest = Callable[[Request, Any], Any]


@attrs.frozen(kw_only=True)
class Endpoint:
    plane: Plane
    bridge: Bridge
    idempotency: ids.Idempotency
    trigger_events: Collection[type]
    on_request: OnRequest | None
    names: Collection[str] | None
    heartbeat: float
    run_options: Mapping[str, Any]
    log: Callable[[str, Exception], None]

    async def stream(self, exchange: Exchange, principal: Principal | None) -> None:
        request = exchange.request
        if (last := ids.last_event(request)) is not None:
            async with exchange.while_connected():
                await self._follow(exchange, await self._attach(last[0], last[1], principal), last[2])
            return
        is_post = request.method == "POST"
        body = (await exchange.body() if is_post else exchange.parameter("payload")).strip() or b"{}"
        context_id, run_id = await self._context_id(request, principal), None
        payload = await self._start_event(request, body)
        if key := request.headers.get("idempotency-key"):
            context_id, run_id = await self.idempotency.ids(key, principal, context_id, body)
        elif context_id is None and principal is not None:
            context_id = secrets.token_hex(16)  # named, so that the in-memory store says if it drops the context
        async with exchange.while_connected():
            await self._start(exchange, payload, context_id, run_id, principal)

    async def reply(self, exchange: Exchange, principal: Principal | None) -> None:
        run = await self._named_run(exchange.request, principal)
        await self.bridge.publish(run, await exchange.body())
        await exchange.respond(202, b"{}", self._id_headers(run))

    async def cancel(self, exchange: Exchange, principal: Principal | None) -> None:
        run = await self._named_run(exchange.request, principal)
        await self.bridge.cancel(run, "client-cancel")
        await exchange.respond(202, b"{}", self._id_headers(run))

    async def _start(
        self,
        exchange: Exchange,
        payload: object,
        context_id: str | None,
        run_id: str | None,
        principal: Principal | None,
    ) -> None:
        options: dict[str, Any] = {
            **self.run_options,
            "context_id": context_id,
            "run_id": run_id,
            "principal": principal,
        }
        while True:
            try:
                async with self.bridge.start(payload, **options) as feed:
                    return await self._write(exchange, feed)
            except (DuplicateRunError, TooManyRunsError, ContextBusyError) as refusal:
                if context_id is None or run_id is None:
                    raise
                try:
                    return await self._follow(exchange, await self._attach(context_id, run_id, principal), None)
                except UnknownRunError:
                    if not isinstance(refusal, DuplicateRunError):
                        raise refusal from None
            await trio.sleep(0.05)  # the first request is still waiting for its turn, and may yet give up

    async def _follow(self, exchange: Exchange, run: Run, after: str | None) -> None:
        async with self.bridge.follow(run, after=after) as feed:
            await self._write(exchange, feed)

    async def _write(self, exchange: Exchange, feed: Feed) -> None:
        await write_stream(exchange, feed, self.names, self.heartbeat, self.log)

    async def _start_event(self, request: Request, body: bytes) -> object:
        if self.on_request is None:
            return self.bridge.decode_trigger(body)
        try:
            data = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise invalid([Issue("$", "Expected JSON")]) from None
        built = self.on_request(request, data)
        built = await built if inspect.isawaitable(built) else built
        if type(built) in self.trigger_events:
            return built
        try:
            return self.bridge.decode_trigger(msgspec.json.encode(built))
        except RecursionError:
            raise invalid([Issue("$", "Expected JSON that is less deeply nested")]) from None

    async def _context_id(self, request: Request, principal: Principal | None) -> str | None:
        context_id = ids.given_id(request, "x-context-id", "contextId")
        if context_id is None or principal is not None:
            return context_id
        if ids.ISSUED.fullmatch(context_id) and (await self.plane.history(context_id).context(limit=1)).events:
            return context_id
        raise Refusal(
            404, "context_not_found", message="Without a principal, only a context id from this server will do."
        )

    async def _named_run(self, request: Request, principal: Principal | None) -> Run:
        context_id, run_id = (
            ids.given_id(request, "x-context-id", "contextId"),
            ids.given_id(request, "x-run-id", "runId"),
        )
        if context_id is None or run_id is None:
            raise invalid(
                [Issue("runId" if context_id else "contextId", "Expected the id that the stream's headers gave")]
            )
        return await self._attach(context_id, run_id, principal)

    async def _attach(self, context_id: str, run_id: str, principal: Principal | None) -> Run:
        if principal is None and not ids.ISSUED.fullmatch(context_id):
            raise Refusal(404, "run_not_found")
        return await self.plane.attach(run_id, context_id=context_id, principal=principal)

    def _id_headers(self, run: Run) -> dict[str, str]:
        return {"x-context-id": ids.encoded(run.context_id), "x-run-id": ids.encoded(run.id)}
