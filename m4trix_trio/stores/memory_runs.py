"""One context's runs in memory. They are worked out from its events when someone lists them."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count, islice

from ..core.envelope import StoredEvent
from .interface import StoreKey
from .run_info import RunInfo, RunQuery, RunSummary, time_of

#: When a run started, the number of its context, and its id.
Place = tuple[int, int, str]

_numbers = count()


class MemoryRuns:
    __slots__ = ("_copied", "_number", "_places", "summaries")

    def __init__(self, copied: int = 0) -> None:
        """The first `copied` runs of a fork ran in its source, and are not listed."""
        self._copied = copied
        self._number = next(_numbers)
        self._places: list[Place] = []
        #: Only of the runs whose events do not tell all.
        self.summaries: dict[str, RunSummary] = {}

    def newest_first(
        self, key: StoreKey, runs: dict[str, list[StoredEvent]], query: RunQuery, before: Place
    ) -> Iterator[tuple[Place, RunInfo]]:
        places = self._places
        if new := len(runs) - self._copied - len(places):
            places += [(time_of(runs[id][0]), self._number, id) for id in islice(reversed(runs), new)]
            places.sort()
        for index in reversed(range(bisect_left(places, (query.since_microseconds,)), bisect_left(places, before))):
            id = places[index][2]
            info = RunInfo.of(key, runs[id][0], runs[id][-1], self.summaries.get(id))
            if info.status in query.statuses and (query.children or info.parent_id is None):
                yield places[index], info
