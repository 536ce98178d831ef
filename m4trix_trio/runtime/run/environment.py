"""What a run is given, and never changes: a `RunEnvironment` by its plane, and a `RunSpec` by its caller."""

import math
from collections.abc import Callable, Collection, Mapping
from threading import get_ident
from typing import Any, Protocol

import msgspec
import trio

from ...agents.resources import Resources
from ...core.codec import Draft
from ...core.envelope import Envelope, Meta, new_id
from ...core.errors import InvocationError
from ...core.events import outside_spec
from ...core.limits import Limits
from ...core.principal import Principal
from ...core.scheduling import Pacer
from ...folds.cache import FoldCache
from ...observe.log import Log
from ...observe.observer import Observer, RunTrace
from ...stores import ContextHold, Store, StoreKey
from ...stores.interface import hold_context
from ...stores.questions import Answer, StoredQuestion
from ...wiring.routes import Channels, Route, Routes
from ...wiring.setup import Binding
from .children import Caller
from .concurrency import ConcurrencyCap
from .deadlocks import WaitGraph
from .logs import Fence

#: An event that is validated and encoded, and has no place in a run yet. Its route says who gets it.
Prepared = tuple[Route, Draft]


class Subscribers(Protocol):
    """Those who get the events of all runs: subscriptions, the transport and tracers."""

    #: Whether there are any.
    wanted: bool

    def broadcast(self, route: Route, envelope: Envelope[Any], trace: RunTrace | None) -> None: ...


class RunList(Protocol):
    """The plane's list of its live runs."""

    is_closing: bool

    def add(self, run: Any) -> object: ...

    def announce(self, run: Any) -> None: ...

    def remove(self, run: Any) -> None: ...

    def count_dropped_event(self) -> None: ...

    def give_up_turn(self, spec: "RunSpec") -> None: ...

    async def regain_turn(self, spec: "RunSpec") -> None: ...


class QuestionKeeper(Protocol):
    """Where a run's open questions are listed: its claim, or on a store without claims its plane."""

    def note_question(self, question: StoredQuestion, on_answer: Callable[[Answer], None]) -> None: ...

    def note_closed(self, id: str) -> None: ...

    def note_all_closed(self, ids: Collection[str]) -> None:
        """The run has ended with these open."""

    async def answer_of(self, id: str) -> Answer | None: ...


class RunEnvironment(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """What all the runs of one plane share. The caps and the wait graph are shared by all planes of the network."""

    routes: Routes
    caps: Mapping[Binding, ConcurrencyCap]
    waits: WaitGraph
    capacity: float
    store: Store
    store_never_waits: bool
    folds: FoldCache
    resources: Resources
    subscribers: Subscribers
    runs: RunList
    questions: QuestionKeeper
    observer: Observer | None
    log: Log
    continues_after_errors: bool
    max_event_bytes: float
    store_timeout: float
    end_grace: float
    unload_after: float
    thread: int
    token: trio.lowlevel.TrioToken
    clock: Callable[[], float]
    #: Runs at the pace of `clock`, and is cheaper to read.
    pacing_clock: Callable[[], float]
    #: One serves all the plane's agents, since one task runs at a time and only restarts it when it has just waited.
    pacer: Pacer

    def prepare(self, payload: object, channel: Channels) -> Prepared:
        """Validate and route a payload from outside a run."""
        self.check_thread("The plane")
        spec = outside_spec(payload)
        route = self.routes.outside(spec, channel)
        if route.spec is not spec:  # the network has a class of its own for this name
            payload = route.codec.decode(spec.codec.encode(payload, self.max_event_bytes)[1])
        return route, route.codec.encode(payload, self.max_event_bytes)

    def prepare_lifecycle(self, payload: object) -> Prepared:
        route = self.routes.lifecycle[type(payload)]
        return route, route.codec.encode(payload, math.inf)

    def check_thread(self, method: str) -> None:
        if get_ident() != self.thread:
            remedy = "Call it through trio.from_thread, or under aio.call through aio.call_trio."
            raise InvocationError(f"{method} was called outside the plane's thread. {remedy}")


class RunSpec(msgspec.Struct, frozen=True, eq=False):
    key: StoreKey
    #: Keeps the context from being evicted, in a store that evicts. The run releases it when it finishes.
    pin: ContextHold | None
    id: str
    #: What its events' ids begin with. It is random, so those are unique even if the run's id is a repeat.
    token: str
    principal: Principal | None
    limits: Limits
    #: The fence of the session that this run, or an ancestor, was started in.
    fence: Fence | None = None
    #: The causation id and the depth of its start event.
    cause: str | None = None
    depth: int = 0
    #: The invocation that waits for this run, if it is a child.
    caller: Caller | None = None
    #: Whether it waits for its context's turn, as under any `on_busy` but "parallel".
    takes_turns: bool = False

    @classmethod
    def new(
        cls, store: Store, context_id: str | None, run_id: str | None, principal: Principal | None, *rest: Any
    ) -> "RunSpec":
        """Pin the context, and make up the ids that are not given. `rest` is the fields from `limits` on."""
        token = new_id()
        return cls(*hold_context(store, context_id, principal), run_id or token, token, principal, *rest)

    @property
    def own_fence(self) -> Fence | None:
        """The fence that this run's writes go behind. A child in another context has none."""
        return self.fence if self.fence is not None and self.fence.key == self.key else None

    def stamp(
        self, correlation_id: str | None, depth: int = 0, cause: str | None = None, agent_id: str | None = None
    ) -> Meta:
        """The part of their meta that events of one origin share. By default they come from outside."""
        principal_id = None if self.principal is None else self.principal.id
        return Meta(self.id, self.key.context_id, self.token, 0, depth, cause, correlation_id, principal_id, agent_id)

    def describe(self, what: str) -> str:
        return f"Run {self.id!r} of context {self.key.context_id!r}: {what}."
