"""Reads that give a rerun what they gave before (G22). Each records how far history went, and not what it read."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec

from ...agents.scopes import Scope, digest
from ...core.codec import to_json
from ...core.envelope import StoredEvent
from ...folds.fold import Fold
from ...folds.reader import FoldReader
from ...stores import EventPage, History, LatestEvent, Store, StoreKey
from ...stores.history import Names, listed_names
from ...stores.ledger import Ledger
from ..run.environment import RunEnvironment, RunSpec

T = TypeVar("T")


async def _read(
    scope: Scope,
    name: str,
    now: Callable[[], Awaitable[T]],
    extent: Callable[[T], object],
    as_before: Callable[[Any], Awaitable[T]],
) -> T:
    effect = await scope.effect_of_task("read", name)
    if (stored := await effect.stored_outcome()) is not None:
        return await as_before(msgspec.json.decode(stored.value))
    result = await now()
    effect.record()
    effect.end("succeeded", to_json(extent(result)))
    await effect.in_order()
    return result


class _AsOf:
    """As much of a store as a fold's reader uses, cut off after a cursor."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cursor = ""

    def move_to(self, cursor: str) -> None:
        self._cursor = cursor

    async def read_run(self, key: StoreKey, run_id: str) -> list[StoredEvent]:
        return await self._ledger.run_as_of(key, self._cursor, run_id)

    async def read_context(
        self,
        key: StoreKey,
        *,
        limit: int | None = None,
        before: str | None = None,
        after: str | None = None,
        names: Sequence[str] | None = None,
    ) -> EventPage:
        return await self._ledger.page_as_of(key, self._cursor, limit, before, after, names)


class PastFolds:
    """The folds of one rerun. Each read goes on from the last, so that a thousand of them cost one pass."""

    def __init__(self, env: RunEnvironment, spec: RunSpec, ledger: Ledger) -> None:
        self._env, self._spec, self._ledger = env, spec, ledger
        self._idle: dict[Fold[Any], tuple[_AsOf, FoldReader]] = {}

    async def read(
        self, scope: Scope, fold: Fold[Any], now: Callable[[], Awaitable[tuple[Any, str]]]
    ) -> tuple[Any, str]:
        async def as_before(cursor: str) -> tuple[Any, str]:
            store, reader = self._idle.pop(fold) if fold in self._idle else self._new_reader(fold)
            store.move_to(cursor)
            state = (await reader.read())[0]
            self._idle[fold] = store, reader
            return state, cursor

        return await _read(scope, f"fold {fold.name}", now, lambda read: read[1], as_before)

    def _new_reader(self, fold: Fold[Any]) -> tuple[_AsOf, FoldReader]:
        store = _AsOf(self._ledger)
        return store, self._env.folds.new_reader(fold, self._spec.key, self._spec.id, cast(Store, store))


class RepeatableHistory(History):
    def __init__(self, now: History, key: StoreKey, ledger: Ledger, scope: Callable[[], Scope]) -> None:
        self._now, self._key, self._ledger, self._scope = now, key, ledger, scope

    async def run(self) -> list[StoredEvent]:
        async def as_before(length: int) -> list[StoredEvent]:
            return (await self._now.run())[:length]

        return await _read(self._scope(), "run", self._now.run, len, as_before)

    async def context(
        self,
        *,
        limit: int | None = None,
        before: str | None = None,
        after: str | None = None,
        names: Names | None = None,
    ) -> EventPage:
        wanted = None if names is None else listed_names(names)

        async def as_before(extent: tuple[str | None, int, bool]) -> EventPage:
            head, length, reset = extent
            if head is None:
                return EventPage([], reset=reset)
            return await self._ledger.page_as_of(self._key, head, length, None, after, wanted)

        return await _read(
            self._scope(),
            f"context {digest(limit, before, after, wanted)}",
            lambda: self._now.context(limit=limit, before=before, after=after, names=wanted),
            lambda page: (page.head, len(page.events), page.reset),
            as_before,
        )

    async def latest(self, names: Names) -> LatestEvent | None:
        page = await self.context(limit=1, names=names)
        return None if page.head is None else LatestEvent(page.events[0], page.head)
