"""One context's events in memory.

An append is `list.append` and nothing else. The indexes catch up at the next read.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain

from ..core.envelope import StoredEvent, new_id
from .interface import START, EventPage

_CURSOR = re.compile(r"([0-9a-f]+):([0-9]{1,18})")


class _Index:
    __slots__ = ("by_id", "by_name", "by_run", "generation", "size")

    def __init__(self) -> None:
        #: Tells this history's cursors from those of one that was deleted.
        self.generation = new_id()
        self.size = 0
        self.by_id: dict[str, int] = {}
        self.by_name: dict[str, list[int]] = {}
        self.by_run: dict[str, list[StoredEvent]] = {}


class MemoryLog:
    __slots__ = ("_index", "events")

    def __init__(self) -> None:
        self.events: list[StoredEvent] = []
        self._index: _Index | None = None

    def clear(self) -> None:
        self.events.clear()
        self._index = None

    def cursor(self, position: int) -> str:
        return f"{self._indexed().generation}:{position}"

    def head(self) -> str | None:
        return self.cursor(len(self.events) - 1) if self.events else None

    def position_of(self, event_id: str) -> int | None:
        return self._indexed().by_id.get(event_id)

    def run(self, run_id: str) -> Sequence[StoredEvent]:
        return self._indexed().by_run.get(run_id, ()) if self.events else ()

    def page(self, limit: int | None, before: str | None, after: str | None, names: Sequence[str] | None) -> EventPage:
        size = self._indexed().size
        low, high, reset = 0, size, False
        if before is not None:
            position = self._position(before)
            high, reset = position or 0, position is None
        elif after is not None:
            position = self._position(after)
            low, reset = 0 if position is None else position + 1, position is None

        # One more than the limit tells whether an older page exists.
        reach = size if limit is None else limit + 1
        if after is not None:
            found, older = self._find(names, low, high, slice(reach))[:limit], False
        else:
            found = self._find(names, low, high, slice(-reach, None))
            older = limit is not None and len(found) > limit
            found = found[older:]
        if not found:
            return EventPage([], reset=reset)
        events = [self.events[position] for position in found]
        return EventPage(events, self.cursor(found[0]) if older else None, self.cursor(found[-1]), reset)

    def _find(self, names: Sequence[str] | None, low: int, high: int, end: slice) -> Sequence[int]:
        """One end of the positions from `low` up to `high` that have one of these names."""
        if names is None:
            return range(low, high)[end]
        by_name = self._indexed().by_name
        parts = []
        for name in set(names) & by_name.keys():
            positions = by_name[name]
            span = range(bisect_left(positions, low), bisect_left(positions, high))[end]
            parts.append(positions[span.start : span.stop])
        return sorted(chain.from_iterable(parts))[end]

    def _position(self, cursor: str) -> int | None:
        if cursor == START:
            return -1
        index, match = self._indexed(), _CURSOR.fullmatch(cursor)
        return int(match[2]) if match and match[1] == index.generation and int(match[2]) < index.size else None

    def _indexed(self) -> _Index:
        index = self._index = self._index or _Index()
        for position in range(index.size, len(self.events)):
            event = self.events[position]
            index.by_id[event.meta.event_id] = position
            index.by_name.setdefault(event.name, []).append(position)
            index.by_run.setdefault(event.stamp.run_id, []).append(event)
            index.size = position + 1
        return index
