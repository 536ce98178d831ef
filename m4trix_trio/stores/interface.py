"""What a store must do. `m4trix_trio.testing.run_store_contract` holds an implementation to it."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol, Self

import attrs

from ..core import checks
from ..core.envelope import StoredEvent, new_id
from ..core.errors import ArgumentError, ContextBusyError, DuplicateRunError, FencedError, StoreTimeoutError
from ..core.principal import Principal, checked_principal
from .run_info import PAGE_RUNS, RunPage, RunQuery, RunSummary

if TYPE_CHECKING:
    from .ledger import Ledger


class AnyHead(enum.Enum):
    """The type of `ANY`."""

    ANY = "any"


#: As `expected_head`: append wherever the context ends.
ANY: Final = AnyHead.ANY
#: As `after`: read forward from the context's first event. Every store knows this cursor.
START: Final = "start"
#: What the runtime keeps for itself is in namespaces that begin so. It is no conversation, and does not age.
OWN_NAMESPACES: Final = "m4trix:"
PAGE_EVENTS: Final = 1000


class StoreKey(NamedTuple):
    """One principal's context. Two principals that use the same context id have different keys."""

    namespace: str
    context_id: str

    @classmethod
    def of(cls, context_id: str, principal: Principal | None = None) -> Self:
        """The key under which runs of this context and principal are stored."""
        return cls(cls.namespace_of(principal), checks.identifier("context_id", context_id))

    @property
    def principal_id(self) -> str | None:
        """None for an anonymous context."""
        return self.namespace.removeprefix("principal:") if self.namespace.startswith("principal:") else None

    @staticmethod
    def namespace_of(principal: Principal | None) -> str:
        """What the keys of all this principal's contexts share."""
        return "anonymous" if principal is None else f"principal:{checked_principal(principal).id}"  # type: ignore[union-attr]


@attrs.frozen
class EventPage:
    """Part of a context's history, oldest first."""

    events: list[StoredEvent]
    #: Pass it as `before` for the older page. None when there is none, and in forward reads.
    cursor: str | None = None
    #: Pass it as `after` for what follows this page. None when the page is empty.
    head: str | None = None
    #: The cursor was not of this history, so whatever was derived from earlier pages is stale.
    reset: bool = False


class LatestEvent(NamedTuple):
    """An event, and a cursor at it that works as `after`."""

    event: StoredEvent
    cursor: str


class ContextHold(Protocol):
    """A live run's claim on its context, in a store that never waits."""

    @property
    def append_nowait(self) -> Callable[[StoredEvent], None]:
        """Stores one event, and cannot fail."""

    def has_run(self, run_id: str) -> bool:
        """Whether the context has events of this run."""

    def release(self) -> None:
        """The run is over."""


class Store(ABC):
    """A log of events for each key. Its owner opens and closes it; a network only uses it."""

    #: What planes need to share runs, and to recover them. A store that wraps another passes this on.
    ledger: "Ledger | None" = None

    @abstractmethod
    async def append(
        self,
        key: StoreKey,
        events: Sequence[StoredEvent],
        *,
        expected_head: str | AnyHead | None = ANY,
        new_run: bool = False,
    ) -> str:
        """Write a batch of one run atomically, and return the cursor of its last event.

        In one transaction: a batch that is already stored, by event id, succeeds; otherwise a head
        other than `expected_head` (None means empty) raises `FencedError`; otherwise `new_run` with
        a run id that the context has used raises `DuplicateRunError`.
        """

    @abstractmethod
    async def read_run(self, key: StoreKey, run_id: str) -> list[StoredEvent]:
        """Return one run's events in order."""

    @abstractmethod
    async def read_context(
        self,
        key: StoreKey,
        *,
        limit: int | None = None,
        before: str | None = None,
        after: str | None = None,
        names: Sequence[str] | None = None,
    ) -> EventPage:
        """Return the newest `limit` events before `before`, or the oldest `limit` after `after`.

        A cursor is a position in the whole log, whatever `names` keeps, and positions only grow. One
        of another history gives a page with `reset`: from the start as `after`, and empty as `before`.
        """

    async def read_run_page(
        self, key: StoreKey, run_id: str, *, after: str | None = None, limit: int = PAGE_EVENTS, backward: bool = False
    ) -> list[StoredEvent] | None:
        """Return the run's next events after the one with the id `after`, or None if the run has no such event.

        `backward` reads from the newest to the oldest. `limit` is how many the caller wants: a page may be shorter
        or longer, but is empty only at the end. Optional: by default, the page is all the rest of `read_run`.
        """
        events = list(await self.read_run(key, run_id))[:: -1 if backward else 1]
        if after is None:
            return events
        return next((events[index + 1 :] for index, event in enumerate(events) if event.event_id == after), None)

    async def read_latest(self, key: StoreKey, names: Sequence[str]) -> LatestEvent | None:
        """Return the newest event with one of these names."""
        page = await self.read_context(key, limit=1, names=names)
        return None if page.head is None else LatestEvent(page.events[0], page.head)

    async def delete_context(self, key: StoreKey) -> None:
        """Remove a context's history. Optional."""
        raise NotImplementedError(f"{type(self).__name__} cannot delete contexts.")

    async def list_contexts(self, namespace: str | None = None) -> list[StoreKey]:
        """Return the keys that have events, in one namespace or in all. Optional."""
        raise NotImplementedError(f"{type(self).__name__} cannot list contexts.")

    async def list_runs(self, query: RunQuery, *, before: str | None = None, limit: int = PAGE_RUNS) -> RunPage:
        """Return up to `limit` of the runs that the query takes, newest first. `before` is a page's cursor. Optional.

        `RunInfo.of` makes each from its events, and from what `note_run` was told.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot list runs. Give it list_runs and note_run.")

    def note_run(self, key: StoreKey, run_id: str, summary: RunSummary) -> None:  # noqa: B027
        """Keep for `list_runs`, in place of the last one, what a run's events do not tell. It must not wait. Optional.

        It is called just before the append of a child's first event, and of the end of a run that has a parent, usage
        or a private cause, so a store can write both together. A summary is deleted with its context.
        """

    async def fork_context(self, key: StoreKey, before: str | None = None) -> StoreKey | None:
        """Copy the events before this run's first, or all, into a new context of the same namespace. Optional.

        Return its key, or None if there is no such run or context. The events go through a `ForkCopier`, and
        `list_runs` leaves the copied runs out.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot fork contexts. Give it fork_context.")

    def hold(self, key: StoreKey, *, named: bool) -> ContextHold | None:
        """Keep a context from eviction while a run lives. A store that evicts nothing returns None.

        `named` says that a caller gave the context's id. A store that wraps another passes this on.
        """
        return None

    def hold_new(self, namespace: str) -> tuple[StoreKey, ContextHold | None]:
        """Make the key of a new context, with an id of 32 hex digits that nobody can guess, and `hold` it.

        A store that evicts can make ids that it will know again. A store that wraps another passes this on.
        """
        key = StoreKey(namespace, new_id())
        return key, self.hold(key, named=False) if hasattr(self, "hold") else None


def hold_context(
    store: Store, context_id: str | None, principal: Principal | None
) -> tuple[StoreKey, ContextHold | None]:
    """Hold the context that a caller named, or else a new one. The store need not be a subclass of `Store`."""
    if context_id is None:
        namespace = StoreKey.namespace_of(principal)
        return store.hold_new(namespace) if hasattr(store, "hold_new") else Store.hold_new(store, namespace)
    key = StoreKey.of(context_id, principal)
    return key, store.hold(key, named=True) if hasattr(store, "hold") else None


def optional_method(store: Store, name: str) -> Callable[..., Any]:
    """The store's method, or else that of `Store`, of which it need not be a subclass."""
    return getattr(store, name, None) or partial(getattr(Store, name), store)


def checked_store(store: Store) -> Store:
    return checks.methods("store", store, "append", "read_run", "read_context")


def check_read(limit: int | None, before: str | None, after: str | None) -> None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise checks.refuse("limit", "a whole number of at least 1, or None for all", limit)
    if before is not None and after is not None:
        raise ArgumentError("Give before= to read backward or after= to read forward, not both.")
    for name, cursor in ("before", before), ("after", after):
        if cursor is not None and not isinstance(cursor, str):
            raise checks.refuse(name, "a page's cursor or head", cursor)


def check_batch(events: Sequence[StoredEvent]) -> None:
    if not events:
        raise ArgumentError("A batch needs at least one event.")
    if len(events) > 1 and len({event.event_id for event in events}) < len(events):
        raise ArgumentError("Two events of this batch have the same id.")


def timed_out(seconds: float) -> StoreTimeoutError:
    return StoreTimeoutError(f"The store did not answer within store_timeout={seconds:g} s.")


def fenced(key: StoreKey) -> FencedError:
    return FencedError(f"Another writer has changed context {key.context_id!r}. Read it again before you write.")


def context_busy(key: StoreKey) -> ContextBusyError:
    return ContextBusyError(
        f'Context {key.context_id!r} has a live run. Try again when it ends, or use on_busy="queue".'
    )


def duplicate_run(key: StoreKey, run_id: str) -> DuplicateRunError:
    return DuplicateRunError(
        f"Context {key.context_id!r} has already used the run id {run_id!r}. Attach to that run, or give another id."
    )
