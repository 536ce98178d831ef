"""What all the runs of one plane share."""

import math
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import trio

from ..agents.resources import Resources
from ..core.codec import Draft
from ..core.errors import InvocationError, PlaneClosedError
from ..core.events import outside_spec
from ..core.scheduling import pacing_clock
from ..folds.cache import FoldCache
from ..observe.observer import Observer
from ..stores import Store
from ..stores.memory import never_waits
from ..transports import Transport
from ..wiring.routes import Channels, Route, Routes
from ..wiring.setup import Binding
from .cap import Cap
from .hub import Hub
from .options import NetworkOptions
from .registry import Registry
from .remote.link import Link

if TYPE_CHECKING:
    from .recovery.keeper import Keeper


class Services:
    def __init__(
        self,
        options: NetworkOptions,
        routes: Routes,
        caps: Mapping[Binding, Cap],
        *,
        capacity: float,
        store: Store,
        transport: Transport | None,
        resources: Resources,
    ) -> None:
        self.options = options
        self.routes = routes
        self.caps = caps
        self.capacity = capacity
        self.store = store
        self.transport = transport
        self.store_never_waits = never_waits(store)
        self.resources = resources
        self.thread = threading.get_ident()
        self.clock = trio.lowlevel.current_clock().current_time
        self.pacing_clock = pacing_clock()
        hooked = options.tracers or options.on_metric is not None
        self.observer = Observer(options.name, options.tracers, options.on_metric, options.log) if hooked else None
        self.registry = Registry()
        self.hub = Hub(options, routes, transport, self.pacing_clock)
        self.folds = FoldCache(store, options.fold_cache, options.log, self.observer)
        self.dropped_events = 0
        self.errands: trio.Nursery | None = None
        self.keeper: Keeper | None = None
        self.link: Link | None = None

    @property
    def reaches_others(self) -> bool:
        """Whether a run that is not here may yet be reached."""
        return self.link is not None or self.keeper is not None

    def run_errand(self, errand: Callable[[], Awaitable[None]], what: str) -> None:
        """For a synchronous call that has to wait. The plane waits for it as it closes."""

        async def run() -> None:
            try:
                await errand()
            except Exception as error:
                self.options.log.error(f"The plane could not {what}.", error)

        if self.errands is None:
            raise PlaneClosedError(f"The plane is closed, and cannot {what}. Attach from an open one.")
        self.errands.start_soon(run, name="m4trix errand")

    def lifecycle(self, payload: object) -> tuple[Route, Draft]:
        route = self.routes.lifecycle[type(payload)]
        return route, route.spec.codec.encode(payload, math.inf)

    def prepare(self, payload: object, channel: Channels) -> tuple[Route, Draft]:
        """Validate and route a payload from outside."""
        self.check_thread("The plane")
        spec, max_bytes = outside_spec(payload), self.options.max_event_bytes
        route = self.routes.outside(spec, channel)
        if route.spec is not spec:  # the network has a class of its own for this name
            payload = route.codec.decode(spec.codec.encode(payload, max_bytes)[1])
        return route, route.codec.encode(payload, max_bytes)

    def check_thread(self, method: str) -> None:
        if threading.get_ident() != self.thread:
            remedy = "Call it through trio.from_thread, or under aio.call through aio.call_trio."
            raise InvocationError(f"{method} was called outside the plane's thread. {remedy}")
