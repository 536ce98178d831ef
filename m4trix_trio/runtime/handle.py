"""`Run`: what a caller holds of a run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import trio
from typing_extensions import TypeForm

from ..agents.host import REPLY_TIMEOUT, Expectation
from ..core import checks
from ..core.envelope import Envelope, StoredEvent, place_of
from ..core.errors import ArgumentError, RunUnavailableError, UnknownRunError
from ..core.events import outside_spec
from ..core.lifecycle import RUN_END_NAMES, RunCompleted
from ..core.outcome import Outcome
from ..stores import StoreKey
from ..wiring.routes import Channels
from ..wiring.setup import MAIN, Channel
from . import door, endings
from .holder import HeldRun
from .live import ended_error
from .readers import Audience
from .replay import Replay, following
from .replies import Request
from .services import Services

T = TypeVar("T")


class Run:
    """A live or ended run, from `plane.start`, `plane.attach` or a stream's `.run`."""

    def __init__(self, services: Services, key: StoreKey, run_id: str, known: HeldRun | Outcome | None) -> None:
        self._services = services
        self._key = key
        self._id = run_id
        self._live = known if isinstance(known, HeldRun) else None
        self._outcome = known if isinstance(known, Outcome) else None

    @property
    def id(self) -> str:
        """The run's id, which is unique in its context."""
        return self._id

    @property
    def context_id(self) -> str:
        """The id of the run's conversation."""
        return self._key.context_id

    @property
    def outcome(self) -> Outcome | None:
        """How the run ended; None until its end is written."""
        return self._live.outcome if self._live else self._outcome

    def cancel(self, reason: str = "cancelled") -> None:
        """End the run as cancelled, unless it has ended. The reason is public."""
        self._services.check_thread("Run.cancel")
        if not isinstance(reason, str):
            raise checks.refuse("reason", "a string", reason)
        if self._live is not None:
            self._live.end(endings.cancelled(checks.encodable(reason)))
        elif self._outcome is None:
            raise self._unavailable()

    async def wait(self) -> Outcome:
        """Return the outcome, whatever it is. Cancelling the wait leaves the run alone."""
        if self._live is not None and self._live.outcome is None:
            return await self._live.finished()
        await trio.lowlevel.checkpoint()
        if self.outcome is None:
            await self._read()
        if self.outcome is None:
            raise self._unavailable()
        return self.outcome

    async def publish(self, payload: object, *, channel: Channels = MAIN, correlation_id: str | None = None) -> None:
        """Publish an event into the run, when its mailboxes have room, and return once it is stored.

        Cancelled while it waits for room, it has published nothing. Cancelled later, the event still goes out.
        """
        if correlation_id is not None:
            checks.identifier("correlation_id", correlation_id)
        route, draft = self._services.prepare(payload, channel)
        live = self._open()
        seq = await door.publish(live, route, draft, correlation_id)
        await trio.lowlevel.cancel_shielded_checkpoint()
        await live.stored(seq)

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
        live = self._open()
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
    ) -> AsyncIterator[AsyncIterator[Envelope[Any]]]:
        """Read the run's stored events and then its live ones, with no gap, up to the run-end event.

        `after` is an event of the run, or its id. Leaving the block does not cancel the run.
        """
        after = after.meta.event_id if isinstance(after, Envelope | StoredEvent) else after
        async with self._replay(self._services.routes.channel_name(channel), after) as (reader, _):
            yield reader

    @asynccontextmanager
    async def _replay(
        self, channel: str | None, after: str | None, *, stored_only: bool = False
    ) -> AsyncIterator[tuple[Replay, list[StoredEvent]]]:
        """Gives the reader, and the run's whole history. With `stored_only`, `after` must be in that."""
        if after is not None:
            checks.identifier("after", after)
        reader = Replay(self._services.pacing_clock, channel)
        live = self._live if self.outcome is None else None
        if live is not None:
            live.audience = audience = Audience() if live.audience is None else live.audience
            audience.add(reader)
            delivered = live.seq if live.writer is None else live.writer.released
        try:
            await trio.lowlevel.checkpoint()
            stored = await self._read()
            if live is None:
                stored = self._whole(stored)
                reader.finish(None if self.outcome else self._unavailable())
            whole = stored
            if after is not None:
                if stored_only and all(event.meta.event_id != after for event in stored):
                    raise UnknownRunError(f"Run {self.id!r} has no stored event {after!r}.")
                stored = following(stored, after, None if live is None else live.token)
            if live is not None:
                stored = [event for event in stored if place_of(event.meta.event_id) <= delivered]
            reader.begin_with(stored, self._services.routes, place_of(after or ""))
            yield reader, whole
        finally:
            reader.leave()
            if live is not None:
                audience.remove(reader)

    async def _read(self) -> list[StoredEvent]:
        """Read the run's history, and learn its outcome if that has one."""
        stored = list(await self._services.store.read_run(self._key, self.id))
        if self._live is None and self._outcome is None and stored and stored[-1].name in RUN_END_NAMES:
            end = self._services.routes.decode(stored[-1]).payload
            terminal = end.event if isinstance(end, RunCompleted) else None
            event = next((event for event in reversed(stored) if event.name == terminal), None)
            envelope = None if event is None else self._services.routes.decode(event)
            self._outcome = Outcome(self.id, self.context_id, end, None, envelope, stored[-1])
        return stored

    def _whole(self, stored: list[StoredEvent]) -> list[StoredEvent]:
        """The history of a run that is not live, with its end even if that could not be stored."""
        outcome = self.outcome
        if not stored and not (outcome and outcome.kind == "store-error"):
            raise RunUnavailableError(f"The history of run {self.id!r} was deleted or has expired.")
        if outcome is None or outcome.end_event is None or (stored and stored[-1].name in RUN_END_NAMES):
            return stored
        return [*stored, outcome.end_event]

    def _open(self) -> HeldRun:
        if self.outcome is not None:
            raise ended_error(self.id)
        if self._live is None:
            raise unknown_run(self._key, self.id)
        return self._live

    def _unavailable(self) -> RunUnavailableError:
        return RunUnavailableError(
            f"Run {self.id!r} has no end in its history, and this plane is not running it. "
            "Another plane has it, or its process stopped."
        )

    def __repr__(self) -> str:
        return f"<Run {self.id!r}: {self.outcome.status if self.outcome else 'not ended'}>"


async def attach(services: Services, key: StoreKey, run_id: str) -> Run:
    await trio.lowlevel.checkpoint()
    # A run that is still starting may yet turn out to repeat the id of the one that is meant.
    if starting := services.registry.live.get(key, {}).get(checks.identifier("run_id", run_id)):
        await starting.begun()
    run = local(services, key, run_id)
    if run._live is None and run.outcome is None and not await run._read():
        raise unknown_run(key, run_id)
    return run


def local(services: Services, key: StoreKey, run_id: str) -> Run:
    """The run as far as this plane knows it, without asking the store."""
    registry = services.registry
    known = registry.find(key, checks.identifier("run_id", run_id)) or registry.remembered.get((key, run_id))
    return Run(services, key, run_id, known)


def unknown_run(key: StoreKey, run_id: str) -> UnknownRunError:
    return UnknownRunError(
        f"There is no run {run_id!r} in context {key.context_id!r} here. Check the ids and principal=; "
        "only start, execute and stream begin a run."
    )
