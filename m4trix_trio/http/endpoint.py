"""What each route does, once a request has its principal."""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Literal

import attrs
import msgspec
from starlette.requests import ClientDisconnect, Request

from m4trix_trio import (
    Bridge,
    Feed,
    Issue,
    Plane,
    Principal,
    Run,
)
from m4trix_trio.stores import StoreKey

from . import ids
from .clients import client_of
from .conversations import history_as_json, write_followed
from .exchange import Exchange, query_bytes
from .origins import refuse_prefetch
from .questions import page_as_json, wanted_page
from .refusals import Refusal, invalid
from .sse import end_unstarted, keep_alive, write_stream

OnRequest = Callable[[Request, Any], Any]
HISTORY_EVENTS = 100


def _model_fields(model: Any) -> object:
    """What `on_request` returns may hold Pydantic models."""
    return model.model_dump(mode="json", by_alias=True)


def _not_issued() -> Refusal:
    return Refusal(404, "context_not_found", message="Without a principal, only a context id from this server will do.")


@attrs.frozen(kw_only=True)
class Endpoint:
    plane: Plane
    bridge: Bridge
    idempotency: ids.Idempotency
    trigger_events: Collection[type]
    on_request: OnRequest | None
    request_to_context_id: ids.ChooseId | None
    request_to_run_id: ids.ChooseId | None
    names: Collection[str] | None
    heartbeat: float
    on_busy: Literal["parallel", "queue", "reject", "interrupt"]
    log: Callable[[str, Exception], None]

    async def stream(self, exchange: Exchange, principal: Principal | None) -> None:
        request = exchange.request
        client = client_of(request) if principal is None else None
        if (last := ids.last_event(request)) is not None:
            await self._check_may_use(request, last[0], principal)
            async with exchange.while_connected():
                run = await self._attach(last[0], last[1], principal)
                async with self.bridge.follow(run, after=last[2], client=client) as feed:
                    await write_stream(exchange, feed, self.names, self.heartbeat, self.log)
            return
        if request.method == "POST":
            body = (await exchange.body()).strip() or b"{}"
        else:
            refuse_prefetch(request)
            body = exchange.parameter("payload").strip() or b"{}"
        context_id = await self._context_id(request, principal)
        payload = await self._start_event(request, body)
        start: Callable[..., AbstractAsyncContextManager[Feed]] = self.bridge.start
        run_id = await ids.chosen_id(self.request_to_run_id, request, "runId")
        if key := request.headers.get("idempotency-key", ""):
            context_id, keys_run_id = await self.idempotency.ids(key, principal, context_id, body)
            run_id = run_id or keys_run_id
        if run_id is not None and context_id is not None:
            start = partial(self.bridge.start_once, run_id=run_id, cause=ids.fingerprint(key or run_id, body))
        elif run_id is not None:
            start = partial(self.bridge.start, run_id=run_id)
        queued_as: tuple[str, str] | None = None

        async def while_queued(context_id: str, run_id: str) -> None:
            nonlocal queued_as
            queued_as = context_id, run_id
            await keep_alive(exchange, context_id, run_id, self.heartbeat)

        async with exchange.while_connected():
            try:
                async with start(
                    payload,
                    client=client,
                    while_queued=while_queued,
                    context_id=context_id,
                    principal=principal,
                    on_busy=self.on_busy,
                ) as feed:
                    queued_as = None
                    if context_id is None and principal is not None:
                        self._name_context(feed.run.context_id, principal)
                    await write_stream(exchange, feed, self.names, self.heartbeat, self.log)
            except Exception as error:
                if queued_as is not None and not isinstance(error, ClientDisconnect):
                    await end_unstarted(exchange, *queued_as, error)
                raise

    async def history(self, exchange: Exchange, principal: Principal | None) -> None:
        request = exchange.request
        context_id = await self._context_to_read(request, principal)
        after, limit = wanted_page(request, HISTORY_EVENTS)
        before = query_bytes(request, "before").decode("latin-1") or None
        if before and after:
            raise invalid([Issue("before", "Expected before or after, not both")])
        page = await self.bridge.history(context_id, principal=principal, before=before, after=after, limit=limit)
        await exchange.respond(200, history_as_json(context_id, page, self.names), {"cache-control": "no-store"})

    async def follow(self, exchange: Exchange, principal: Principal | None) -> None:
        request = exchange.request
        refuse_prefetch(request)
        context_id = await self._context_to_read(request, principal)
        after = request.headers.get("last-event-id") or query_bytes(request, "after").decode("latin-1") or None
        following = self.bridge.follow_context(context_id, principal=principal, after=after, client=client_of(request))
        async with exchange.while_connected(), following as feed:
            await write_followed(exchange, context_id, feed, self.names, self.heartbeat, self.log)

    async def reply(self, exchange: Exchange, principal: Principal | None) -> None:
        context_id, run_id = await self._named_run(exchange.request, principal)
        await self.bridge.publish(await self._attach(context_id, run_id, principal), await exchange.body())
        await exchange.respond(202, b"{}", ids.headers(context_id, run_id))

    async def cancel(self, exchange: Exchange, principal: Principal | None) -> None:
        context_id, run_id = await self._named_run(exchange.request, principal)
        await self.bridge.cancel_by_id(run_id, "client-cancel", context_id=context_id, principal=principal)
        await exchange.respond(202, b"{}", ids.headers(context_id, run_id))

    async def questions(self, exchange: Exchange, principal: Principal | None) -> None:
        context_id = await self._context_of_questions(exchange.request, principal)
        after, limit = wanted_page(exchange.request)
        page = await self.bridge.questions(principal=principal, context_id=context_id, after=after, limit=limit)
        await exchange.respond(200, page_as_json(page, principal), {"cache-control": "no-store"})

    async def answer(self, exchange: Exchange, principal: Principal | None) -> None:
        context_id = await self._context_of_questions(exchange.request, None) if principal is None else None
        key = exchange.request.headers.get("idempotency-key") or None
        await self.bridge.answer(await exchange.body(), principal=principal, context_id=context_id, key=key)
        await exchange.respond(202, b"{}")

    async def _context_of_questions(self, request: Request, principal: Principal | None) -> str | None:
        """A principal's questions may be of anyone's contexts, so the server chooses only for an anonymous client."""
        if principal is None and (chosen := await self._chosen_context(request)):
            return chosen
        context_id = ids.given_id(request, "x-context-id", "contextId")
        if principal is None:
            if context_id is None:
                raise invalid([Issue("contextId", "Expected the id that the stream's headers gave, or a principal")])
            if not ids.ISSUED.fullmatch(context_id):
                raise _not_issued()
        return context_id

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
            return self.bridge.decode_trigger(msgspec.json.encode(built, enc_hook=_model_fields))
        except RecursionError:
            raise invalid([Issue("$", "Expected JSON that is less deeply nested")]) from None

    async def _chosen_context(self, request: Request) -> str | None:
        return await ids.chosen_id(self.request_to_context_id, request, "contextId")

    async def _context_to_read(self, request: Request, principal: Principal | None) -> str:
        if (context_id := await self._context_id(request, principal)) is None:
            raise invalid([Issue("contextId", "Expected the id that the stream's headers gave")])
        return context_id

    async def _context_id(self, request: Request, principal: Principal | None) -> str | None:
        if chosen := await self._chosen_context(request):
            return chosen
        context_id = ids.given_id(request, "x-context-id", "contextId")
        if context_id is None or principal is not None:
            return context_id
        if ids.ISSUED.fullmatch(context_id) and (await self.plane.history(context_id).context(limit=1)).events:
            return context_id
        raise _not_issued()

    def _name_context(self, context_id: str, principal: Principal | None) -> None:
        """The in-memory store drops a named context last."""
        store = self.plane.store
        if hasattr(store, "hold") and (hold := store.hold(StoreKey.of(context_id, principal), named=True)):
            hold.release()

    async def _named_run(self, request: Request, principal: Principal | None) -> tuple[str, str]:
        context_id = ids.given_id(request, "x-context-id", "contextId") or await self._chosen_context(request)
        run_id = ids.given_id(request, "x-run-id", "runId")
        if context_id is None or run_id is None:
            raise invalid(
                [Issue("runId" if context_id else "contextId", "Expected the id that the stream's headers gave")]
            )
        await self._check_may_use(request, context_id, principal)
        return context_id, run_id

    async def _attach(self, context_id: str, run_id: str, principal: Principal | None) -> Run:
        return await self.plane.attach(run_id, context_id=context_id, principal=principal)

    async def _check_may_use(self, request: Request, context_id: str, principal: Principal | None) -> None:
        """For a request that names a run. If the server chooses a context for it, it has no other."""
        chosen = await self._chosen_context(request)
        if not (context_id == chosen if chosen else principal is not None or ids.ISSUED.fullmatch(context_id)):
            raise Refusal(404, "run_not_found")
