"""Usage over time, without reading every run at each look.

The sums of each quarter of an hour are kept. A run that has ended never changes, so a quarter is read again only while
runs can still start in it, or if its unfinished runs are not as they were. Only a recount notices a deletion.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import attrs
import msgspec
import trio

from m4trix_trio import ModelUsage
from m4trix_trio.stores import PeriodUsage, StoreInspector

from .entries import Json

#: Every time zone's hours and days begin with one of these.
PERIOD = 900
#: A run's first write may reach the store this long after its start.
LATE_SECONDS = 120
#: After this long, a look returns what it has, and the page asks again.
LOOK_SECONDS = 0.5
MOST_SECONDS = 366 * 86400
_PERIODS_AT_ONCE = 96


@attrs.frozen
class _Sums:
    usage: PeriodUsage | None
    #: The sums of the unfinished runs, just before `usage` was read.
    unfinished: PeriodUsage | None
    is_settled: bool


class Totals:
    def __init__(self, inspector: StoreInspector) -> None:
        self._inspector = inspector
        self._kept: dict[int, _Sums] = {}
        self._lock = trio.Lock()

    async def between(self, edges: Sequence[int], *, recount: bool = False) -> Json:
        """A bar from each time to the next. The newest are read first, and `left` is the part still to be read."""
        async with self._lock:
            if recount:
                self._kept.clear()
            now = time.time()
            first = min(max(edges[0], int(now) - MOST_SECONDS), int(now))
            periods = range(int(now) // PERIOD * PERIOD, first // PERIOD * PERIOD - 1, -PERIOD)
            unfinished = await self._inspector.usage(
                periods[-1], periods[0] + PERIOD, PERIOD, statuses=("running", "waiting")
            )
            stale = [
                each
                for each in periods
                if not ((kept := self._kept.get(each)) and kept.is_settled and kept.unfinished == unfinished.get(each))
            ]
            deadline = trio.current_time() + LOOK_SECONDS
            for stretch in _stretches(stale):
                found = await self._inspector.usage(stretch[-1], stretch[0] + PERIOD, PERIOD)
                for each in stretch:
                    self._kept[each] = _Sums(found.get(each), unfinished.get(each), each + PERIOD + LATE_SECONDS < now)
                    stale.remove(each)
                # The newest periods are stale at every look, so only an older stretch is progress.
                if trio.current_time() > deadline and self._kept[stretch[-1]].is_settled:
                    break
        bars = [self._bar(max(start, first), min(end, periods[0] + PERIOD)) for start, end in pairwise(edges)]
        return {"bars": bars, "left": len(stale) / len(periods)}

    def _bar(self, start: int, end: int) -> Json:
        runs, models = Counter[str](), defaultdict[str | None, list[tuple[float, ...]]](list)
        for each in range(start // PERIOD * PERIOD, end // PERIOD * PERIOD, PERIOD):
            if (kept := self._kept.get(each)) and kept.usage:
                runs.update(kept.usage.runs)
                for model, share in kept.usage.by_model.items():
                    models[model].append(msgspec.structs.astuple(share))
        sums = [(model, ModelUsage(*map(sum, zip(*shares, strict=True)))) for model, shares in models.items()]
        return {"runs": dict(runs), "models": sums}


def _stretches(periods: list[int]) -> list[list[int]]:
    """Split periods, which are newest first, into those that follow one another and can be read together."""
    stretches: list[list[int]] = []
    for each in periods:
        if stretches and stretches[-1][-1] == each + PERIOD and len(stretches[-1]) < _PERIODS_AT_ONCE:
            stretches[-1].append(each)
        else:
            stretches.append([each])
    return stretches
