"""What all the runs of one plane share."""

import math
import threading
from collections.abc import Mapping

import trio

from ..agents.resources import Resources
from ..core.codec import Draft
from ..core.errors import InvocationError
from ..core.scheduling import pacing_clock
from ..folds.cache import FoldCache
from ..stores import Store
from ..stores.memory import never_waits
from ..transports import Transport
from ..wiring.routes import Route, Routes
from ..wiring.setup import Binding
from .cap import Cap
from .hub import Hub
from .options import NetworkOptions
from .registry import Registry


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
        self.store_never_waits = never_waits(store)
        self.resources = resources
        self.thread = threading.get_ident()
        self.clock = trio.lowlevel.current_clock().current_time
        self.pacing_clock = pacing_clock()
        self.registry = Registry()
        self.hub = Hub(options, routes, transport, self.pacing_clock)
        self.folds = FoldCache(store, options.fold_cache, options.log)
        self.dropped_events = 0

    def lifecycle(self, payload: object) -> tuple[Route, Draft]:
        route = self.routes.lifecycle[type(payload)]
        return route, route.spec.codec.encode(payload, math.inf)

    def check_thread(self, method: str) -> None:
        if threading.get_ident() != self.thread:
            raise InvocationError(f"{method} was called outside the plane's thread. Call it through trio.from_thread.")
