"""Giving bare payloads the meta that they would have in a run, for `invoke` and `apply_all`."""

import time
from collections.abc import Collection
from typing import Any

from .codec import Draft
from .envelope import Envelope, Meta, StoredEvent, new_id


class EventSequence:
    """The events of a made-up run, in order.

    Folds attach events by their causes, so one is assumed for each name in `folded`: the latest event of another
    name. Several replies in a row thus share their request. Other events come from outside, and joins take them so.
    """

    def __init__(self, folded: Collection[str], principal_id: str | None = None) -> None:
        self._folded = folded
        self.run_id, self.context_id, self._token = new_id(), new_id(), new_id()
        self._principal_id = principal_id
        self._count = 0
        self._last: Envelope[Any] | StoredEvent | None = None
        #: The latest event whose name differs from that of `_last`.
        self._last_other: Envelope[Any] | StoredEvent | None = None

    def add(
        self, name: str, draft: Draft, *, cause: Envelope[Any] | None = None, agent_id: str | None = None
    ) -> Envelope[Any]:
        """Wrap the next payload."""
        assumed = self._last_other if self._last and self._last.name == name else self._last
        source = cause or (assumed if name in self._folded else None)
        depth, cause_id = (source.stamp.depth + 1, source.event_id) if source else (0, None)
        stamp = Meta(self.run_id, self.context_id, self._token, 0, depth, cause_id, None, self._principal_id, agent_id)
        self._count += 1
        self.note(envelope := Envelope(name, *draft, stamp, self._count, time.time()))
        return envelope

    def note(self, event: Envelope[Any] | StoredEvent) -> None:
        """Take an event that has its meta already as the next one."""
        if self._last and self._last.name != event.name:
            self._last_other = self._last
        self._last = event
