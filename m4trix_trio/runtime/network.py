"""`AgentNetwork`: agents and channels, wired, checked and frozen."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from ..agents.resources import ResourceOptions, Resources
from ..core import checks
from ..core.codec import MAX_EVENT_BYTES
from ..core.errors import ArgumentError, NetworkWiringError
from ..core.limits import LimitOptions, Limits
from ..core.terminal import TerminalEvent
from ..folds.cache import FoldCacheOptions
from ..observe.console import ConsoleTracer
from ..observe.log import DEFAULT_LOGGER, Log, Logger
from ..observe.metrics import Metric
from ..observe.tracer import Tracer
from ..stores import MemoryStore, Store
from ..stores.interface import checked_store
from ..transports import Transport
from ..wiring.check import WARNING_CODES, WiringReport, check_wiring
from ..wiring.routes import Routes
from ..wiring.setup import MAIN, Binding, Channel, NetworkSetup, Wiring
from .opening import Shared, open_plane
from .options import NetworkOptions, OnAgentError, OnBusy, checked_on_busy, checked_tracer, checked_transport
from .plane import Plane
from .questions import Inbox, inbox_of
from .run.concurrency import ConcurrencyCap
from .run.deadlocks import WaitGraph

if TYPE_CHECKING:
    from .bridge import BridgeOptions

T = TypeVar("T")

MAX_LEASE = 86_400

#: `explore` sets this, so that a network at module level does not carry history from one schedule to the next.
DEFAULT_STORES: ContextVar[dict[AgentNetwork, Store] | None] = ContextVar("default_stores", default=None)
#: Opens a recovering plane on this store, with this lease.
PlaneOpener = Callable[[Store, float], AbstractAsyncContextManager[Plane]]
#: While `testing.explore` restarts runs, it chooses the store of every plane.
PLANE_STAND_IN: ContextVar[Callable[[AgentNetwork, PlaneOpener], AbstractAsyncContextManager[Plane]] | None] = (
    ContextVar("plane_stand_in", default=None)
)


class PlaneOptions(LimitOptions, total=False):
    """The keywords of `network.run`, beside the limits."""

    capacity: float
    store: Store | AbstractAsyncContextManager[Store] | None
    transport: Transport | AbstractAsyncContextManager[Transport] | None
    resources: ResourceOptions
    recover: bool
    lease: float
    unload_after: float


def _block_of(given: Any, method: str, check: Callable[[Any], T]) -> AbstractAsyncContextManager[T]:
    """What is open already has the method, and is checked at once. Anything else is checked once it is entered."""
    if hasattr(given, method) or not isinstance(given, AbstractAsyncContextManager):
        return nullcontext(check(given))

    @asynccontextmanager
    async def entered() -> AsyncIterator[T]:
        async with given as value:
            yield check(value)

    return entered()


class AgentNetwork:
    """Made by `AgentNetwork.setup`. It can live at module level, and serve any number of planes."""

    def __init__(self, wiring: Wiring, options: NetworkOptions) -> None:
        self._wiring = wiring
        self._options = options
        self._default_store = MemoryStore()
        self._routes = Routes(wiring)
        caps = {b: ConcurrencyCap(b.agent.concurrency) for b in wiring.bindings if b.agent.concurrency < math.inf}
        self._shared = Shared(options, self._routes, caps, WaitGraph())

    @classmethod
    def setup(
        cls,
        wire: Callable[[NetworkSetup], object],
        *,
        name: str | None = None,
        on_agent_error: OnAgentError = "fail",
        on_busy: OnBusy = "parallel",
        logger: Logger | None = None,
        on_metric: Callable[[Metric], object] | None = None,
        tracer: Tracer | None = None,
        console_tracing: bool = False,
        store: Store | None = None,
        transport: Transport | None = None,
        fold_cache: FoldCacheOptions | None = None,
        ignore_warnings: Iterable[str] = (),
        max_event_bytes: float = MAX_EVENT_BYTES,
        store_timeout: float = 10.0,
        end_grace: float = 5.0,
        **limits: Unpack[LimitOptions],
    ) -> Self:
        """Call `wire` to declare channels, agents and terminal events, then check the result.

        Raises `NetworkWiringError` with every contradiction, and logs each warning.
        """
        ignored = [ignore_warnings] if isinstance(ignore_warnings, str) else ignore_warnings
        if isinstance(on_metric, type):
            raise checks.refuse("on_metric", "a function or an instance", on_metric)
        tracers = ([] if tracer is None else [checked_tracer(tracer)]) + ([ConsoleTracer()] if console_tracing else [])
        options = NetworkOptions(
            name=None if name is None else checks.label("name", name),
            on_agent_error=checks.choice("on_agent_error", on_agent_error, ("fail", "continue")),
            on_busy=checked_on_busy(on_busy),
            log=Log(DEFAULT_LOGGER if logger is None else checks.methods("logger", logger, "warning", "error")),
            on_metric=None if on_metric is None else checks.plain_function("on_metric", on_metric),
            tracers=tuple(tracers),
            store=None if store is None else checked_store(store),
            transport=checked_transport(transport),
            fold_cache=checks.instance("fold_cache", fold_cache or FoldCacheOptions(), FoldCacheOptions),
            ignore_warnings=frozenset(checks.choice("A code to ignore", code, WARNING_CODES) for code in ignored),
            max_event_bytes=checks.count("max_event_bytes", max_event_bytes),
            store_timeout=checks.amount("store_timeout", store_timeout),
            end_grace=checks.amount("end_grace", end_grace, zero=True),
            limits=Limits().override(limits),
        )
        checks.plain_function("wire", wire)
        wiring = Wiring()
        wire(NetworkSetup(wiring))
        wiring.frozen = True
        network = cls(wiring, options)
        report = network.validate()
        if report.errors:
            listing = "".join(f"\n  {error}" for error in report.errors)
            raise NetworkWiringError(f"The network's wiring contradicts itself:{listing}", report.errors)
        for warning in report.warnings:
            options.log.warning(str(warning))
        return network

    def run(
        self,
        *,
        capacity: float = 16,
        store: Store | AbstractAsyncContextManager[Store] | None = None,
        transport: Transport | AbstractAsyncContextManager[Transport] | None = None,
        resources: ResourceOptions = (),
        recover: bool = False,
        lease: float = 10.0,
        unload_after: float = 60.0,
        **limits: Unpack[LimitOptions],
    ) -> AbstractAsyncContextManager[Plane]:
        """Open a plane. Leaving the block waits for its runs; an exception or a cancellation cancels them.

        `capacity` is the size of each mailbox. The store, the transport and the limits override the network's.
        Given what `open_sqlite_store` and its like return, the plane opens that and closes it.

        On a SQL store, its runs may be taken once it has not been heard from for `lease` seconds, and then fail as
        `abandoned`. With `recover` they go on instead, in any plane of the network that has `recover` too. Then a
        run that has waited for `unload_after` seconds leaves memory, until something wakes it.
        """
        options = self._options
        plane_limits = options.limits.override(limits)
        plane_resources = Resources(resources)
        checks.count("capacity", capacity)
        checks.amount("unload_after", unload_after, zero=True)
        if not checks.amount("lease", lease) <= MAX_LEASE:
            raise checks.refuse("lease", f"at most {MAX_LEASE:,} seconds", lease)
        if checks.instance("recover", recover, bool) and options.name is None:
            raise ArgumentError("A plane recovers the runs of its own network, so give AgentNetwork.setup a name=.")

        def usable_store(given: Store | None) -> Store:
            chosen = self.store if given is None else checked_store(given)
            if recover and getattr(chosen, "ledger", None) is None:
                raise ArgumentError("recover=True needs a store from open_sqlite_store or open_postgres_store.")
            return chosen

        def usable_transport(given: Transport | None) -> Transport | None:
            chosen = options.transport if given is None else checked_transport(given)
            if options.name is None and getattr(chosen, "needs_name", False):
                raise ArgumentError("Other networks may share this transport, so give AgentNetwork.setup a name=.")
            return chosen

        def open_on(
            store: Store | AbstractAsyncContextManager[Store] | None, lease: float, recover: bool = True
        ) -> AbstractAsyncContextManager[Plane]:
            store_block = _block_of(store, "append", usable_store)
            transport_block = _block_of(transport, "publish", usable_transport)
            blocks = store_block, transport_block
            return open_plane(
                self._shared, *blocks, plane_resources, capacity, plane_limits, lease, recover, unload_after
            )

        stand_in = PLANE_STAND_IN.get()
        return open_on(store, lease, recover) if stand_in is None else stand_in(self, open_on)

    def validate(self) -> WiringReport:
        """Run the wiring check, less the warnings that the network ignores."""
        return check_wiring(self._wiring, self._routes, self._options.ignore_warnings)

    def inbox(self, store: Store) -> Inbox:
        """List and answer this network's questions in an open SQL store, with no plane. It takes and runs no run."""
        options = self._shared.options
        return inbox_of(store, self._shared.routes.fork(), options.name, options.max_event_bytes)

    def check_bridge(self, channel: Channel | str, **options: Unpack[BridgeOptions]) -> None:
        """Raise now what `plane.bridge` would raise later."""
        from .bridge import BridgePlan  # only a server needs it, and it costs import time

        BridgePlan(self._routes.fork(), self._wiring.channel(channel), **options)

    def check_run_options(self, *, on_busy: OnBusy = "parallel", **limits: Unpack[LimitOptions]) -> None:
        """Raise now what starting a run with these options would raise later."""
        checked_on_busy(on_busy)
        self._options.limits.override(limits)

    def to_mermaid(self) -> str:
        """Draw the channels, agents, proxies and terminal events as a Mermaid flowchart."""
        from ..wiring.graph import to_mermaid  # few programs need it, and it costs import time

        return to_mermaid(self._wiring)

    @property
    def name(self) -> str | None:
        """Planes hear each other over a transport only if their networks have the same name."""
        return self._options.name

    @property
    def channels(self) -> Mapping[str, Channel]:
        """The channels by name."""
        return MappingProxyType(self._wiring.channels)

    @property
    def main_channel(self) -> Channel:
        """Where start events are published."""
        return self._wiring.channels[MAIN]

    @property
    def agent_registrations(self) -> Mapping[str, Binding]:
        """Each agent's binding, by its id."""
        return MappingProxyType({binding.agent.id: binding for binding in self._wiring.bindings})

    @property
    def event_types(self) -> tuple[type, ...]:
        """Every event class that the wiring mentions."""
        return tuple(dict.fromkeys(spec.type for spec in self._wiring.specs()))

    @property
    def terminal_events(self) -> tuple[TerminalEvent, ...]:
        """What `ends_on` declared."""
        return tuple(self._wiring.terminals)

    @property
    def agent_error_policy(self) -> OnAgentError:
        """The `on_agent_error` option."""
        return self._options.on_agent_error

    @property
    def run_limits(self) -> Limits:
        """The limits, with defaults filled in."""
        return self._options.limits

    @property
    def store(self) -> Store:
        """The `store` option, or the network's own in-memory store."""
        if self._options.store is not None:
            return self._options.store
        stores = DEFAULT_STORES.get()
        return self._default_store if stores is None else stores.setdefault(self, MemoryStore())

    @property
    def has_own_store(self) -> bool:
        """Whether it was given a `store`."""
        return self._options.store is not None

    @property
    def max_event_bytes(self) -> float:
        """The most JSON that one payload may take."""
        return self._options.max_event_bytes

    @property
    def transport(self) -> Transport | None:
        """The `transport` option."""
        return self._options.transport

    @property
    def fold_cache_options(self) -> FoldCacheOptions:
        """The `fold_cache` option, with defaults filled in."""
        return self._options.fold_cache

    @property
    def logger(self) -> Logger:
        """The `logger` option, or the standard logger `m4trix_trio`."""
        return self._options.log.logger

    @property
    def ignore_warnings(self) -> frozenset[str]:
        """The warning codes that the wiring check leaves out."""
        return self._options.ignore_warnings
