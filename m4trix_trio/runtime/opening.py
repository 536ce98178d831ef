"""A plane's life. Its runs end first, and what serves them closes after."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from ..core.limits import Limits
from ..core.scheduling import ungrouped
from ..transports import Relay
from .plane import Plane
from .remote.link import Link
from .remote.owner import answerer
from .services import Services


@asynccontextmanager
async def open_plane(services: Services, limits: Limits, lease: float | None) -> AsyncIterator[Plane]:
    """With a `lease`, it recovers runs."""
    await trio.lowlevel.checkpoint()
    options = services.options
    with ungrouped:
        async with trio.open_nursery() as nursery:
            if isinstance(relay := services.transport, Relay):
                services.link = Link(
                    relay, options.name or "", services.hub.id, partial(answerer, services), options.log
                )
                nursery.start_soon(services.link.serve, name="m4trix link")
            try:
                if lease is not None and services.store.ledger is not None:
                    from .recovery.keeper import Keeper  # few programs need it, and it costs import time

                    services.keeper = Keeper(services, services.store.ledger, lease, nursery)
                    await services.keeper.begin()
                with ungrouped:
                    async with trio.open_nursery() as services.errands:
                        yield Plane(services, nursery, limits)
                        await services.registry.close(math.inf, "plane-closed")
            finally:
                services.errands = None
                with trio.CancelScope(shield=True):
                    await services.registry.close(0, "plane-closed")
                services.hub.close()
                if services.keeper is not None:
                    await services.keeper.close()
                if services.link is not None:
                    services.link.close()
