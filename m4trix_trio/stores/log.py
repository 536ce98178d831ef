"""The rules of paging and appending, over one context's numbered events. Each of our stores supplies the lookups.

A cursor is `<generation>:<position>`. The generation is random, and new whenever a history starts over, so a
cursor names its history. Checkpoints store cursors, so this form must not change.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..core.envelope import StoredEvent
from ..core.errors import ArgumentError
from .interface import ANY, START, AnyHead, EventPage, StoreKey, duplicate_run, fenced

_CURSOR = re.compile(r"([0-9a-f]+):(0|[1-9][0-9]{0,17})")


class ContextLog(ABC):
    """A context's events, at the positions from 0 up to `size`."""

    __slots__ = ()

    @property
    @abstractmethod
    def generation(self) -> str: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def position_of(self, event_id: str) -> int | None: ...

    @abstractmethod
    def has_run(self, run_id: str) -> bool: ...

    @abstractmethod
    def find(
        self, names: Sequence[str] | None, low: int, high: int, count: int, *, newest: bool
    ) -> list[tuple[int, StoredEvent]]:
        """The oldest or newest `count` events from `low` up to `high` that have one of these names, in order."""

    @abstractmethod
    def extend(self, events: Sequence[StoredEvent]) -> bool:
        """Add the events, or if one of them is there already, add none and return False."""

    def append(
        self, key: StoreKey, events: Sequence[StoredEvent], expected_head: str | AnyHead | None, new_run: bool
    ) -> str:
        """`Store.append`. If it refuses, it has written nothing."""
        refusal: Exception | None = None
        if expected_head is not ANY and expected_head != (self._cursor(self.size - 1) if self.size else None):
            refusal = fenced(key)
        elif new_run and self.size and self.has_run(run_id := events[0].stamp.run_id):
            refusal = duplicate_run(key, run_id)
        elif self.extend(events):
            return self._cursor(self.size - 1)
        # Whatever else is wrong with it, a batch that is stored already succeeds.
        if (cursor := self.cursor_of(events[-1].event_id)) is not None:
            return cursor
        raise refusal or ArgumentError("Part of this batch is stored already. Repeat a batch whole, or not at all.")

    def page(self, limit: int | None, before: str | None, after: str | None, names: Sequence[str] | None) -> EventPage:
        """`Store.read_context`."""
        low, high, reset = 0, self.size, False
        if before is not None:
            position = self._position(before)
            high, reset = max(position or 0, 0), position is None
        elif after is not None:
            position = self._position(after)
            low, reset = 0 if position is None else position + 1, position is None
        limit, backward = min(limit or self.size, self.size), after is None
        # Going back, one more than the limit tells whether an older page exists.
        found = self.find(names, low, high, limit + backward, newest=backward) if low < high else []
        older = len(found) > limit
        if not (found := found[older:]):
            return EventPage([], reset=reset)
        cursor = self._cursor(found[0][0]) if older else None
        return EventPage([event for _, event in found], cursor, self._cursor(found[-1][0]), reset)

    def cursor_of(self, event_id: str) -> str | None:
        return None if (position := self.position_of(event_id)) is None else self._cursor(position)

    def _cursor(self, position: int) -> str:
        return f"{self.generation}:{position}"

    def _position(self, cursor: str) -> int | None:
        if cursor == START:
            return -1
        match = _CURSOR.fullmatch(cursor)
        return int(match[2]) if match and int(match[2]) < self.size and match[1] == self.generation else None
