"""`Run`: what a caller holds of a run."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

import trio
from typing_extensions import TypeForm

from ...agents.host import REPLY_TIMEOUT, Expectation
from ...core import checks
from ...core.envelope import Envelope, StoredEvent
from ...core.errors import ArgumentError
from ...core.events import outside_spec
from ...core.hosting import checkpoint, require_trio
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...wiring.routes import Channels
from ...wiring.setup import MAIN, Channel
from ..run.readers import EventReader, PacingReader
from ..run.run import LiveRun
from .follower import follow
from .locator import Locator, RunHere, Services

T = TypeVar("T")


class Run:
    """A live or ended run, from `plane.start`, `plane.attach` or a stream's `.run`."""

    def __init__(self, where: Locator) -> None:
        self._where = where
        self._env = where.services.env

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
        self._env.check_thread("Run.cancel")
        if not isinstance(reason, str):
            raise checks.refuse("reason", "a string", reason)
        self._where.cancel_soon(checks.encodable(reason))

    async def wait(self) -> Outcome:
        """Return the outcome, whatever it is. Cancelling the wait leaves the run alone.

        Raises `RunHandedOverError` if this plane closes, and leaves the run to another.
        """
        require_trio()
        if self._where.known is None or self.outcome is not None:
            await trio.lowlevel.checkpoint()
        return await self._where.wait()

    async def publish(self, payload: object, *, channel: Channels = MAIN, correlation_id: str | None = None) -> None:
        """Publish an event into the run, when its mailboxes have room, and return once it is stored.

        Cancelled while it waits for room, it has published nothing. Cancelled later, the event still goes out.
        """
        if correlation_id is not None:
            checks.identifier("correlation_id", correlation_id)
        route, draft = self._env.prepare(payload, channel)
        await self._where.publish(route, draft, correlation_id)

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
        route, draft = self._env.prepare(payload, channel)
        return await (self._where.known or await self._where.find_to_write()).request(route, draft, expectation)

    async def reply(self, request: Envelope[Any], payload: object, *, channel: Channels | None = None) -> None:
        """Answer a request of this run. It goes on the main channel, or else on the first that accepts it."""
        if not isinstance(request, Envelope | StoredEvent):
            raise checks.refuse("The request to reply to", "its envelope", type(request))
        if (request.meta.run_id, request.meta.context_id) != (self.id, self.context_id):
            raise ArgumentError(f"That request is of run {request.meta.run_id!r}. Reply through that run.")
        if request.meta.correlation_id is None:
            raise ArgumentError(f'"{request.name}" is not a request: it has no correlation id. Use publish().')
        if channel is None:
            channel = self._env.routes.first_accepting(outside_spec(payload).name)
        await self.publish(payload, channel=channel, correlation_id=request.meta.correlation_id)

    @asynccontextmanager
    async def events(
        self, channel: Channel | str | None = None, *, after: Envelope[Any] | str | None = None
    ) -> AsyncIterator[EventReader]:
        """Read the run's stored events and then its live ones, with no gap, up to the run-end event.

        `after` is an event of the run, or its id. Leaving the block does not cancel the run. On a SQL store it follows
        the run from plane to plane.
        """
        after = after.event_id if isinstance(after, Envelope | StoredEvent) else after
        async with follow(self._where, self._env.routes.channel_name(channel), after) as reader:
            yield reader

    def __repr__(self) -> str:
        return f"<Run {self.id!r}: {self.outcome.status if self.outcome else 'not ended'}>"


def locator_of(run: Run) -> Locator:
    return run._where


def handle_of(services: Services, run: LiveRun) -> Run:
    return Run(Locator(services, run.spec.key, run.spec.id, RunHere(run)))


async def attach(services: Services, key: StoreKey, run_id: str) -> Run:
    await checkpoint()
    where = Locator(services, key, checks.identifier("run_id", run_id), None)
    if not await where.look_here() and not await where.read_last():
        await where.find()
    return Run(where)


async def cancel_and_confirm(run: Run, reason: str) -> None:
    """Return once the cancellation can no longer be lost."""
    await checkpoint()
    await run._where.cancel(reason)


class EventStream(EventReader, Protocol):
    """What `plane.stream` gives: an async iterator of the run's envelopes."""

    @property
    def run(self) -> Run:
        """The run that is being streamed."""


class RunStream(PacingReader):
    """After the run-end event of a failed run, it raises that failure."""

    def __init__(self, run: Run, channel: str | None) -> None:
        super().__init__(run._env.pacing_clock, channel, math.inf)
        self.run = run
        self.has_raised = False

    def _stop(self) -> None:
        if self._error is None and self.run.outcome is not None and self.run.outcome.status == "failed":
            self.has_raised = True
            self.run.outcome.raise_for_status()
        super()._stop()
