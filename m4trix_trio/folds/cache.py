"""A plane's fold states, within bounds. Dropping one costs only the time to rebuild it."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import trio

from ..core import checks
from ..core.envelope import Envelope, StoredEvent
from ..observe.log import Log
from ..observe.observer import Observer
from ..stores import Store, StoreKey
from .fold import Fold, SkipReason
from .reader import FoldReader

REMEMBERED_WARNINGS = 100_000


@attrs.frozen(kw_only=True)
class FoldCacheOptions:
    """Each plane keeps the `max_entries` states that were last read, for `ttl` seconds after that read."""

    max_entries: float = 1000
    ttl: float = 1800
    #: By default, Trio's.
    clock: Callable[[], float] = trio.current_time

    def __attrs_post_init__(self) -> None:
        checks.count("max_entries", self.max_entries)
        checks.amount("ttl", self.ttl)
        checks.function("clock", self.clock)


class FoldCache:
    """A state that is being read is in `_busy`, where no bound can drop it, so reads of it never overlap."""

    def __init__(self, store: Store, options: FoldCacheOptions, log: Log, observer: Observer | None = None) -> None:
        self._store = store
        self._options = options
        self._log = log
        self._observer = observer
        #: With when each expires, least recently read first.
        self._idle: OrderedDict[tuple[Fold[Any], StoreKey], tuple[FoldReader, float]] = OrderedDict()
        #: With how many reads each has.
        self._busy: dict[tuple[Fold[Any], StoreKey], tuple[FoldReader, int]] = {}
        self._warned: OrderedDict[int, None] = OrderedDict()

    def new_reader(self, fold: Fold[Any], key: StoreKey, run_id: str, store: Store | None = None) -> FoldReader:
        return FoldReader(
            fold, self._store if store is None else store, key, run_id, partial(self._warn_once, fold), self._observer
        )

    def borrow(self, fold: Fold[Any], key: StoreKey) -> FoldReader:
        """The reader of a context-scoped fold, until `give_back`."""
        self._trim()
        name = fold, key
        reader, reads = self._busy.get(name) or (self._idle.pop(name, (None,))[0], 0)
        self._busy[name] = (reader := reader or self.new_reader(fold, key, "")), reads + 1
        return reader

    def give_back(self, fold: Fold[Any], key: StoreKey) -> None:
        reader, reads = self._busy.pop(name := (fold, key))
        if reads > 1:
            self._busy[name] = reader, reads - 1
        else:
            self._idle[name] = reader, self._options.clock() + self._options.ttl
            self._trim()

    def _trim(self) -> None:
        idle, now = self._idle, self._options.clock()
        while idle and (len(idle) > self._options.max_entries or next(iter(idle.values()))[1] <= now):
            idle.popitem(last=False)

    def _warn_once(self, fold: Fold[Any], event: StoredEvent | Envelope[Any], reason: SkipReason, why: str) -> None:
        if self._observer is not None:
            self._observer.measure("m4trix.fold.read.skipped", 1, fold=fold.name, reason=reason)
        if (mark := hash((fold, event.meta))) not in self._warned:
            self._warned[mark] = None
            if len(self._warned) > REMEMBERED_WARNINGS:
                self._warned.popitem(last=False)
            self._log.warning(fold.left_out(event, why))
