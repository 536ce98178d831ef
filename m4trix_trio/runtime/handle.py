"""`Run`: what a caller holds of a run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio
from typing_extensions import TypeForm

from ..agents.host import REPLY_TIMEOUT, Expectation
from ..core import checks
from ..core.codec import Draft
from ..core.envelope import Envelope, StoredEvent
from ..core.errors import ArgumentError, RunHandedOverError, RunUnavailableError, TransportError, UnknownRunError
from ..core.events import outside_spec
from ..core.hosting import require_trio
from ..core.outcome import Outcome
from ..stores import StoreKey
from ..wiring.routes import Channels, Route
from ..wiring.setup import MAIN, Channel
from . import door, endings
from .holder import HeldRun
from .locator import Locator
from .readers import EventReader, Reader
from .replay import Replay
from .replies import Request

if TYPE_CHECKING:
    from .services import Services

T = TypeVar("T")


class Run:
    """A live or ended run, from `plane.start`, `plane.attach` or a stream's `.run`."""

    def __init__(self, services: Services, key: StoreKey, run_id: str, known: HeldRun | Outcome | None) -> None:
        self._services = services
        self._where = Locator(services, key, run_id, known)

    @property
    def id(self) -> str:
        """The run's id, which is unique in its context."""
        return self._where.id

    @property
    def context_id(self) -> str:
        """The id of the run's conversation."""
        return self._where.key.context_id

    @property
    def outcome(self) -> Outcome | None:
        """How the run ended; None until its end is written."""
        return self._where.outcome

    def cancel(self, reason: str = "cancelled") -> None:
        """End the run as cancelled, unless it has ended. The reason is public.

        For a run of another plane, this plane sends the request meanwhile, and logs it if that fails.
        """
        self._services.check_thread("Run.cancel")
        if not isinstance(reason, str):
            raise checks.refuse("reason", "a string", reason)
        if (live := self._where.live) is not None:
            if live.handed_over:
                raise live.ended_error()
            live.end(endings.cancelled(checks.encodable(reason)))
        elif self.outcome is None:
            if not self._where.may_be_elsewhere:
                raise self._where.unavailable()
            self._services.run_errand(partial(self._cancel, checks.encodable(reason)), f"cancel run {self.id!r}")

    async def wait(self) -> Outcome:
        """Return the outcome, whatever it is. Cancelling the wait leaves the run alone.

        Raises `RunHandedOverError` if the run is left for another plane to recover.
        """
        require_trio()
        where, again = self._where, False
        if where.live is None or where.live.outcome is not None:
            await trio.lowlevel.checkpoint()
        while remote := await where.find(patient=True, again=again):
            try:
                await remote.wait()
            except (RunUnavailableError, TransportError) as error:  # it may have ended meanwhile, or have a new owner
                again = isinstance(error, RunUnavailableError)
        if (live := where.live) is not None:
            await live.finished()
            if live.handed_over:
                await trio.lowlevel.checkpoint_if_cancelled()  # whatever stopped the plane may stop this task too
                raise live.ended_error()
        assert where.outcome is not None
        return where.outcome

    async def publish(self, payload: object, *, channel: Channels = MAIN, correlation_id: str | None = None) -> None:
        """Publish an event into the run, when its mailboxes have room, and return once it is stored.

        Cancelled while it waits for room, it has published nothing. Cancelled later, the event still goes out.
        """
        if correlation_id is not None:
            checks.identifier("correlation_id", correlation_id)
        await self._publish(*self._services.prepare(payload, channel), correlation_id)

    async def publish_and_await(
        self,
        payload: object,
        reply_type: TypeForm[T],
        *,
        channel: Channels = MAIN,
        where: Callable[[Envelope[T]], object] | None = None,
        timeout: float = REPLY_TIMEOUT,
    ) -> Envelope[T]:
        """Publish a request, and return the first event that answers it, has this type and passes `where`.

        Raises `ReplyTimeoutError` after `timeout` seconds, or `RunEndedError` if the run ends first.
        """
        expectation = Expectation(reply_type, where, timeout)
        route, draft = self._services.prepare(payload, channel)
        if self._where.may_be_elsewhere and (remote := await self._where.find()):
            return await remote.request(route, draft, expectation, Reader(self._services.pacing_clock, None))
        live = self._where.open_here()
        with Request(live, route, expectation) as request:
            await door.publish(live, route, draft, request.id)
            await request.wait()
        return await request.reply()

    async def reply(self, request: Envelope[Any], payload: object, *, channel: Channels | None = None) -> None:
        """Answer a request of this run. It goes on the main channel, or else on the first that accepts it."""
        if not isinstance(request, Envelope | StoredEvent):
            raise checks.refuse("The request to reply to", "its envelope", type(request))
        if (request.meta.run_id, request.meta.context_id) != (self.id, self.context_id):
            raise ArgumentError(f"That request is of run {request.meta.run_id!r}. Reply through that run.")
        if request.meta.correlation_id is None:
            raise ArgumentError(f'"{request.name}" is not a request: it has no correlation id. Use publish().')
        if channel is None:
            channel = self._services.routes.first_accepting(outside_spec(payload).name)
        await self.publish(payload, channel=channel, correlation_id=request.meta.correlation_id)

    @asynccontextmanager
    async def events(
        self, channel: Channel | str | None = None, *, after: Envelope[Any] | str | None = None
    ) -> AsyncIterator[EventReader]:
        """Read the run's stored events and then its live ones, with no gap, up to the run-end event.

        `after` is an event of the run, or its id. Leaving the block does not cancel the run.
        """
        after = after.event_id if isinstance(after, Envelope | StoredEvent) else after
        async with self._replay(self._services.routes.channel_name(channel), after) as reader:
            yield reader

    async def _publish(self, route: Route, draft: Draft, correlation_id: str | None) -> None:
        if self._where.may_be_elsewhere and (remote := await self._where.find()):
            return await remote.publish(route, draft, correlation_id)
        live = self._where.open_here()
        seq = await door.publish(live, route, draft, correlation_id)
        await trio.lowlevel.cancel_shielded_checkpoint()
        await live.stored(seq)

    async def _cancel(self, reason: str) -> None:
        await trio.lowlevel.checkpoint()
        if remote := await self._where.find():
            await remote.cancel(reason)
        else:
            self.cancel(reason)

    @asynccontextmanager
    async def _replay(
        self, channel: str | None, after: str | None, *, for_bridge: bool = False
    ) -> AsyncIterator[Replay]:
        """For a bridge, `after` must be a stored event."""
        if after is not None:
            checks.identifier("after", after)
        reader = Replay(self._where, channel)
        async with AsyncExitStack() as stack:
            stack.callback(reader.leave)
            live, missing = None, None
            try:
                if remote := await self._where.find():
                    live = await stack.enter_async_context(remote.followed_by(reader, holds=for_bridge))
                elif self._where.live is not None and self.outcome is None:
                    live = stack.enter_context(self._where.live.followed_by(reader, holds=for_bridge))
            except (RunUnavailableError, RunHandedOverError, TransportError, UnknownRunError) as error:
                missing = error  # what is stored of it comes first
            await trio.lowlevel.checkpoint()
            await reader.begin(after, live, stored_only=for_bridge)
            if live is None:
                reader.finish(None if self.outcome else missing)
            yield reader

    def __repr__(self) -> str:
        return f"<Run {self.id!r}: {self.outcome.status if self.outcome else 'not ended'}>"


async def attach(services: Services, key: StoreKey, run_id: str) -> Run:
    require_trio()
    await trio.lowlevel.checkpoint()
    run = Run(services, key, checks.identifier("run_id", run_id), None)
    if not await run._where.look_here() and not await run._where.read_last():
        await run._where.find()
    return run


def local(services: Services, key: StoreKey, run_id: str) -> Run:
    """The run as far as this plane knows it, without asking the store."""
    registry = services.registry
    known = registry.find(key, checks.identifier("run_id", run_id)) or registry.remembered.get((key, run_id))
    return Run(services, key, run_id, known)
