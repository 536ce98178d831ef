"""`Plane`: a running network."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, Unpack

import attrs
import trio
from typing_extensions import TypeForm

from ..agents.host import REPLY_TIMEOUT
from ..core import checks
from ..core.envelope import Envelope
from ..core.hosting import require_trio
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.scheduling import ungrouped
from ..stores import History, Store, StoreKey
from ..wiring.routes import Channels
from ..wiring.setup import MAIN, Channel
from . import endings, handle
from .arrival import arrive, raise_for_false_start
from .bridge import Bridge, BridgeOptions, BridgePlan
from .fence import Fence
from .handle import Run
from .options import RunOptions
from .readers import Audience, EventReader
from .services import Services
from .session import Session, SessionMode, open_session
from .stream import EventStream, RunStream

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class PlaneStatistics:
    """What a plane holds at one moment."""

    active_runs: int
    mailboxes: int
    #: Events queued in mailboxes, not counting those being handled.
    pending_events: int
    #: Subscriptions, and readers of live runs.
    subscribers: int
    #: Those who wait for a reply, for room in a mailbox, or for their context's turn.
    waiters: int
    remembered_runs: int
    #: Transient events that gave way in a full mailbox, since the plane opened.
    dropped_events: int


class Plane:
    """Starts runs and talks to them. `async with network.run()` opens one."""

    def __init__(self, services: Services, nursery: trio.Nursery, limits: Limits, fence: Fence | None = None) -> None:
        self._fence = fence
        self._services = services
        self._nursery = nursery
        self._limits = limits

    @property
    def store(self) -> Store:
        """Where this plane keeps history."""
        return self._services.store

    @property
    def run_limits(self) -> Limits:
        """The limits of a run that overrides none."""
        return self._limits

    async def execute(self, payload: object, **options: Unpack[RunOptions]) -> Outcome:
        """Run in the calling task, and return the outcome if the run completes.

        Otherwise raises `RunFailedError` or `RunCancelledError`. Cancelling the call cancels the run.
        """
        live = await arrive(self._services, self._limits, payload, options, self._fence)
        await live.hold("caller-cancelled")
        outcome = live.result()
        outcome.raise_for_status()
        return outcome

    async def start(self, payload: object, **options: Unpack[RunOptions]) -> Run:
        """Put a run in the plane, and return once its start event is stored.

        Cancelled before it returns, it cancels that run. If the start event cannot be stored, it raises
        `RunFailedError`.
        """
        live = await arrive(self._services, self._limits, payload, options, self._fence)
        live.put_in(self._nursery)
        try:
            begun = await live.begun()
        except BaseException:
            live.end(endings.cancelled("caller-cancelled"))
            raise
        if not begun:
            await raise_for_false_start(live)
        return Run(self._services, live.key, live.id, live)

    @asynccontextmanager
    async def stream(
        self, payload: object, *, channel: Channel | str | None = None, **options: Unpack[RunOptions]
    ) -> AsyncIterator[EventStream]:
        """Run inside the block, and read the run's envelopes on one channel, or on all.

        The run-end event is the last. If the run failed, the step after it raises `RunFailedError`.
        Leaving the block cancels a run that has not ended.
        """
        name = self._services.routes.channel_name(channel)
        live = await arrive(self._services, self._limits, payload, options, self._fence)
        live.stream = events = RunStream(live, Run(self._services, live.key, live.id, live), name)
        live.audience = Audience()
        live.audience.add(events)
        try:
            with ungrouped:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(live.hold, "caller-cancelled", name="m4trix run")
                    try:
                        # If only the store failed, the reader learns that from the run-end event.
                        if not await live.begun() and (live.refusal or not live.seq):
                            await raise_for_false_start(live)
                        yield events
                    finally:
                        live.end(endings.cancelled("stream-closed"))
                        events.leave()
        finally:
            live.stream = None
            if not events.raised:
                live.log_failure()

    async def attach(self, run_id: str, *, context_id: str, principal: Principal | None = None) -> Run:
        """Return a live or stored run of this principal, or raise `UnknownRunError`."""
        return await handle.attach(self._services, StoreKey.of(context_id, principal), run_id)

    def subscribe(
        self, channel: Channel | str, *, where: Callable[[Envelope[Any]], object] | None = None
    ) -> AbstractAsyncContextManager[EventReader]:
        """Read every run's envelopes on a channel from now on, across principals, until the plane closes."""
        name = self._services.routes.channel_name(channel)
        if name is None:
            raise checks.refuse("A channel", "a Channel or its name", channel)
        return self._services.hub.subscribe(name, where and checks.plain_function("where", where))

    async def publish(
        self,
        payload: object,
        *,
        run_id: str,
        context_id: str,
        channel: Channels = MAIN,
        principal: Principal | None = None,
        correlation_id: str | None = None,
    ) -> None:
        """`Run.publish`, by the run's ids. It never starts a run."""
        run = handle.local(self._services, StoreKey.of(context_id, principal), run_id)
        await run.publish(payload, channel=channel, correlation_id=correlation_id)

    async def publish_and_await(
        self,
        payload: object,
        reply_type: TypeForm[T],
        *,
        run_id: str,
        context_id: str,
        channel: Channels = MAIN,
        principal: Principal | None = None,
        where: Callable[[Envelope[T]], object] | None = None,
        timeout: float = REPLY_TIMEOUT,
    ) -> Envelope[T]:
        """`Run.publish_and_await`, by the run's ids."""
        run = handle.local(self._services, StoreKey.of(context_id, principal), run_id)
        return await run.publish_and_await(payload, reply_type, channel=channel, where=where, timeout=timeout)

    def history(self, context_id: str, *, run_id: str | None = None, principal: Principal | None = None) -> History:
        """The stored events of a principal's context. With `run_id`, its `run()` reads that run."""
        run_id = None if run_id is None else checks.identifier("run_id", run_id)
        return History(self.store, StoreKey.of(context_id, principal), run_id)

    def open_session(
        self, context_id: str, *, mode: SessionMode, principal: Principal | None = None
    ) -> AbstractAsyncContextManager[Session]:
        """Become the one writer of a context, from where it ends now. This does not read its history.

        "create" refuses a context that has events, and "resume" one that has none.
        """
        fenced = partial(Plane, self._services, self._nursery, self._limits)
        return open_session(self.store, fenced, context_id, mode, principal)

    def bridge(self, channel: Channel | str, **options: Unpack[BridgeOptions]) -> Bridge:
        """For the code of a channel's proxy: start runs, read them and publish into them, all in wire form."""
        routes = self._services.routes
        return Bridge(
            self._services, self._nursery, self._limits, BridgePlan(routes, routes.channel(channel), **options)
        )

    async def drain(self, timeout: float) -> None:
        """Refuse new runs, wait up to `timeout` seconds for live ones, cancel the rest, and end subscriptions.

        A recovering plane hands over the runs that no caller holds, instead of cancelling them.
        """
        checks.amount("timeout", timeout, zero=True)
        require_trio()
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._services.registry.close(timeout, "drained")
        self._services.hub.close()
        if self._services.keeper is not None:
            await self._services.keeper.close()
        await trio.lowlevel.cancel_shielded_checkpoint()

    def statistics(self) -> PlaneStatistics:
        """Count what the plane holds. It takes time in proportion to the live runs."""
        services, registry = self._services, self._services.registry
        runs = registry.live_runs()
        readers = sum(len(run.audience.everyone()) for run in runs if run.audience is not None)
        waiters = sum(len(run.requests) + (len(run.door.waiting) if run.door else 0) for run in runs)
        return PlaneStatistics(
            active_runs=len(runs),
            mailboxes=sum(len(run.workers) for run in runs),
            pending_events=sum(worker.queued for run in runs for worker in run.workers.values()),
            subscribers=services.hub.subscribers + readers,
            waiters=waiters + len(registry.waiting_runs()),
            remembered_runs=len(registry.remembered),
            dropped_events=services.dropped_events,
        )
