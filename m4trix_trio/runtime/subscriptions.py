"""Those who get the events of all of a plane's runs: its subscribers, its tracers, and other planes.

This plane's events go straight to its subscribers, secrets intact. The transport carries them only
to other planes, so a message from this one is ignored when it comes back.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from ..agents.host import Predicate
from ..core.envelope import Envelope, new_id
from ..core.errors import PlaneClosedError
from ..observe.observer import RunTrace
from ..stores import Store
from ..transports import Message, Transport
from ..wiring.routes import Route, Routes
from .lookout import Lookout
from .options import NetworkOptions
from .run.readers import Audience, FilteredReader, Reader


class Subscriptions:
    def __init__(
        self,
        options: NetworkOptions,
        routes: Routes,
        transport: Transport | None,
        clock: Callable[[], float],
        store: Store,
        lookout: Lookout | None,
    ) -> None:
        self.plane_id = new_id()
        self.routes = routes
        self.subscribers = 0
        #: Whether anyone but a run's own readers may want its events.
        self.wanted = self._always_wanted = transport is not None or bool(options.tracers)
        self._network = options.name or ""
        self._log = options.log
        self._transport = transport
        self._clock = clock
        self._store, self._lookout = store, lookout
        self._audience = Audience()
        self._closed = False

    def broadcast(self, route: Route, envelope: Envelope[Any], trace: RunTrace | None) -> None:
        if trace is not None and not route.hidden:
            trace.event(envelope, route.channels)
        for reader in self._audience.of[route]:
            reader.push(envelope)
        if self._transport is not None and route.channels:
            event = envelope.to_stored(route.channels)
            try:
                self._transport.publish(Message(self._network, self.plane_id, event))
            except Exception as error:
                self._log.error(f'The transport refused "{event.name}", so other planes will miss it.', error)

    @asynccontextmanager
    async def subscribe(self, channel: str, where: Predicate | None) -> AsyncIterator[Reader]:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise PlaneClosedError("The plane is closed. Subscribe inside the `async with network.run()` block.")
        reader = Reader(self._clock, channel) if where is None else FilteredReader(self._clock, channel, where)
        inlet = reader
        if self._transport is not None and self._lookout is not None:  # a run's events may come from several owners
            from .ordering import OrderingReader  # many programs do without, and it costs import time

            inlet = OrderingReader(self._clock, reader, self.routes, self._store, self._lookout)
        self._audience.add(inlet)
        self._count(+1)
        try:
            await trio.lowlevel.cancel_shielded_checkpoint()
            async with AsyncExitStack() as stack:
                if self._transport is not None:
                    await stack.enter_async_context(
                        self._transport.subscribe(self._network, channel, _FromOtherPlanes(self, inlet))
                    )
                yield reader
        finally:
            inlet.leave()
            self._audience.remove(inlet)
            self._count(-1)

    def close(self) -> None:
        self._closed = True
        for reader in self._audience.everyone():
            reader.finish()

    def _count(self, change: int) -> None:
        self.subscribers += change
        self.wanted = self.subscribers > 0 or self._always_wanted


class _FromOtherPlanes:
    """Passes the events of other planes to one reader."""

    def __init__(self, subscriptions: Subscriptions, reader: Reader) -> None:
        self._subscriptions = subscriptions
        self._reader = reader

    def receive(self, message: Message) -> None:
        if message.sender != self._subscriptions.plane_id:
            try:
                self._reader.push(self._subscriptions.routes.decode(message.event))
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        self._reader.finish(error)
