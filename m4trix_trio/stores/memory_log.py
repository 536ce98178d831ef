"""One context's events in memory.

An append is `list.append` and nothing else. The indexes catch up at the next read.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain

from ..core.envelope import StoredEvent, new_id
from .forks import ForkCopier, between_generations
from .log import ContextLog
from .run_pages import page_length


class _Index:
    __slots__ = ("by_id", "by_name", "by_run", "generation", "size")

    def __init__(self) -> None:
        self.generation = new_id()
        self.size = 0
        self.by_id: dict[str, int] = {}
        self.by_name: dict[str, list[int]] = {}
        self.by_run: dict[str, list[StoredEvent]] = {}


class MemoryLog(ContextLog):
    __slots__ = ("_index", "events")

    def __init__(self) -> None:
        self.events: list[StoredEvent] = []
        self._index: _Index | None = None

    @property
    def generation(self) -> str:
        return self._indexed().generation

    @property
    def size(self) -> int:
        return len(self.events)

    def clear(self) -> None:
        self.events.clear()
        self._index = None

    @property
    def runs(self) -> dict[str, list[StoredEvent]]:
        """The events of each run, in the order of their first."""
        return self._indexed().by_run

    def copy_into(self, fork: "MemoryLog", context_id: str, before: str | None) -> None:
        cut = self.size if before is None else self.position_of(self.run(before)[0].event_id)
        copier = ForkCopier(context_id, between_generations(self.generation, fork.generation))
        fork.events += map(copier.copy, self.events[:cut])
        fork.events += copier.ends()

    def position_of(self, event_id: str) -> int | None:
        return self._indexed().by_id.get(event_id)

    def run(self, run_id: str) -> Sequence[StoredEvent]:
        return self._indexed().by_run.get(run_id, ()) if self.events else ()

    def run_page(self, run_id: str, after: str | None, limit: int, backward: bool) -> list[StoredEvent] | None:
        events = self.run(run_id)
        indexes = range(len(events))
        if after is not None:
            by_id = self._indexed().by_id
            if after not in by_id or self.events[by_id[after]].stamp.run_id != run_id:
                return None
            index = bisect_left(events, by_id[after], key=lambda event: by_id[event.event_id])
            indexes = indexes[:index] if backward else indexes[index + 1 :]
        page = [events[index] for index in indexes[:: -1 if backward else 1][:limit]]
        return page[: page_length(len(event.data) for event in page)]

    def has_run(self, run_id: str) -> bool:
        return bool(self.run(run_id))

    def extend(self, events: Sequence[StoredEvent]) -> bool:
        if is_new := self._indexed().by_id.keys().isdisjoint([event.event_id for event in events]):
            self.events.extend(events)
        return is_new

    def find(
        self, names: Sequence[str] | None, low: int, high: int, count: int, *, newest: bool
    ) -> list[tuple[int, StoredEvent]]:
        end = slice(-count, None) if newest else slice(count)
        positions: Sequence[int] = range(low, high)[end]
        if names is not None:
            by_name, parts = self._indexed().by_name, []
            for name in set(names) & by_name.keys():
                span = range(bisect_left(by_name[name], low), bisect_left(by_name[name], high))[end]
                parts.append(by_name[name][span.start : span.stop])
            positions = sorted(chain.from_iterable(parts))[end]
        return [(position, self.events[position]) for position in positions]

    def _indexed(self) -> _Index:
        index = self._index = self._index or _Index()
        for position in range(index.size, len(self.events)):
            event = self.events[position]
            index.by_id[event.event_id] = position
            index.by_name.setdefault(event.name, []).append(position)
            index.by_run.setdefault(event.stamp.run_id, []).append(event)
            index.size = position + 1
        return index
