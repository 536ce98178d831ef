"""Reading one context's history."""

import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from ..core.envelope import StoredEvent
from ..core.errors import ArgumentError
from ..core.events import spec_of
from ..core.hosting import checkpoint
from .interface import EventPage, LatestEvent, Store, StoreKey, check_read

Names = Iterable[str | type] | str | type


class History:
    """The durable events of one principal's context, read on demand.

    In an agent, each read first waits until what was emitted before it is stored.
    """

    def __init__(
        self,
        store: Store,
        key: StoreKey,
        run_id: str | None = None,
        settle: Callable[[], Awaitable[None]] = checkpoint,
    ) -> None:
        self._store = store
        self._key = key
        self._run_id = run_id
        self._settle = settle

    async def run(self) -> list[StoredEvent]:
        """Return the run's events so far, in order."""
        if self._run_id is None:
            raise ArgumentError("This history is of a whole context. Pass run_id= to plane.history to read one run.")
        await self._settle()
        if not (events := list(await self._store.read_run(self._key, self._run_id))):
            await self._store.read_context(self._key, limit=1)  # this raises if the store has dropped the context
        return events

    async def context(
        self,
        *,
        limit: int | None = None,
        before: str | None = None,
        after: str | None = None,
        names: Names | None = None,
    ) -> EventPage:
        """Return the context's newest `limit` events, or all, oldest first.

        Pass a page's `cursor` as `before` to go back. Pass its `head`, or `stores.START`, as `after`
        for the oldest `limit` events that follow. `names` keeps only those event types or names.
        """
        limit = None if limit == math.inf else limit
        check_read(limit, before, after)
        wanted = None if names is None else listed_names(names)
        await self._settle()
        if wanted == []:
            return EventPage([])
        return await self._store.read_context(self._key, limit=limit, before=before, after=after, names=wanted)

    async def latest(self, names: Names) -> LatestEvent | None:
        """Return the context's newest event with one of these types or names, and a cursor at it."""
        wanted = listed_names(names)
        await self._settle()
        read = getattr(self._store, "read_latest", partial(Store.read_latest, self._store))
        return await read(self._key, wanted) if wanted else None


def listed_names(names: Names) -> list[str]:
    several = names if isinstance(names, Iterable) and not isinstance(names, str | type) else [names]
    return list(dict.fromkeys(name if isinstance(name, str) else spec_of(name).name for name in several))
