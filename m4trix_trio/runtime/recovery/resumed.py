"""A run that goes on from where an earlier owner left it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ...core.envelope import Meta
from .. import endings
from ..endings import Ending
from ..holder import HeldRun
from . import records
from .journal import Journal

if TYPE_CHECKING:
    from ..services import Services
    from ..worker import Worker
    from .keeper import Keeper
    from .taken import TakenRun

MAX_STRIKES = 3


class ResumedRun(HeldRun):
    """Like any run, it has no place in its order until it is held, so that nothing is admitted before its queues."""

    __slots__ = ("_taken",)

    def __init__(self, services: Services, keeper: Keeper, taken: TakenRun, caller: Worker | None = None) -> None:
        record, progress = taken.record, taken.progress
        super().__init__(
            services, record.key.context_id, record.run_id, taken.principal, taken.limits, None, None, caller
        )
        assert self.writer is not None
        self.token = record.claim[0]
        self._taken: TakenRun | None = taken
        self._requests_made = self.writer.released = taken.base
        self._last_name = taken.events[-1].name
        self.writer.began = True
        self.rules.events, self.rules.usage = taken.counted, progress.whole_usage
        self.journal = journal = Journal(keeper, record.claim, record.family, None)
        journal.progress, journal.salt = progress, taken.charter.salt
        journal.reruns, journal.children = taken.reruns, taken.children
        if (decided := taken.ending(services.routes)) is not None:
            self.rules.end(Ending(decided, event=taken.terminal))
        elif progress.strikes >= MAX_STRIKES:
            self.rules.end(endings.crash_loop(MAX_STRIKES))
        elif self._time_left(taken) <= 0:
            self.rules.end(endings.max_duration(taken.limits.max_duration))

    def _begin(self, cause: Meta | None) -> None:
        assert self._taken is not None
        taken, self._taken = self._taken, None
        self.seq = taken.base
        self._set_out(taken.events[0].name, self._time_left(taken))
        for rerun in taken.reruns.values():
            self.requests.update(rerun.overheard)  # type: ignore[arg-type]
        for binding, (first, *rest) in taken.queues.items():
            (worker := self._hire(binding)).hand(first)
            for envelope in rest:
                worker.queue_durable(envelope)
        self._set_deadline()
        self._reach_milestone()

    async def finish(self) -> None:
        if self._taken is not None:  # it ended before it was held
            self.seq, self._taken = self._taken.base, None
        await super().finish()

    @staticmethod
    def _time_left(taken: TakenRun) -> float:
        return math.inf if taken.charter.deadline is None else taken.charter.deadline - records.wall_clock()
