"""A live run's side of its record.

That an invocation has finished is a mark at a place in the run's order. A write carries the marks that its events
reach, so the record never says more than history can bear out.
"""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from ...stores import StoreKey
from ...stores.ledger import Claim, Entry, Opening
from . import records
from .records import Charter, Progress

if TYPE_CHECKING:
    from ..live import LiveRun
    from .keeper import Keeper
    from .rerun import Rerun
    from .taken import TakenRun


class Journal:
    __slots__ = (
        "_carried",
        "_claims",
        "children",
        "claim",
        "family",
        "in_plane",
        "keeper",
        "made",
        "marks",
        "progress",
        "recorded",
        "reruns",
        "salt",
    )

    def __init__(self, keeper: Keeper, claim: Claim, family: str, claims: msgspec.Raw | None) -> None:
        self.keeper = keeper
        self.claim = claim
        self.family = family
        #: None once the record exists.
        self._claims = claims
        self.salt = keeper.salt
        #: No caller holds the run, so a closing plane hands it over.
        self.in_plane = False
        self.progress = Progress()
        #: A place; and for a finished invocation its agent and its trigger's place.
        self.marks: deque[tuple[int, str | None, int]] = deque()
        #: How many marks have been made, have gone into a write, and are stored.
        self.made = self._carried = self.recorded = 0
        #: The invocations that an earlier owner may have begun, by agent and trigger.
        self.reruns: dict[tuple[str, int], Rerun] = {}
        #: The unfinished children of those, until they are repeated.
        self.children: dict[tuple[StoreKey, str], TakenRun] = {}

    def mark(self, run: LiveRun, agent_id: str | None = None, trigger: int = 0) -> int:
        """Have the progress written, and return the number to wait for."""
        assert run.writer is not None
        self.marks.append((run.seq, agent_id, trigger))
        self.made += 1
        run.writer.work()
        return self.made

    def entry(self, run: LiveRun, through: int | None) -> Entry:
        """For a write of the events up to a place, or with None of all so far."""
        progress, marks = self.progress, self.marks
        while marks and (through is None or marks[0][0] <= through):
            _, agent_id, trigger = marks.popleft()
            self._carried += 1
            if agent_id is not None:
                progress.finish(agent_id, trigger)
        if through is None and (ending := run.rules.ending) is not None and not ending.lost_events:
            route, draft = run.services.lifecycle(ending.payload)
            progress.ending, progress.usage = (route.name, msgspec.Raw(draft[1])), run.rules.usage
            progress.underway.clear()
        opening = None if self._claims is None else self._opening(run, self._claims)
        return Entry(self.claim, records.encode(progress), opening)

    def written(self, *, exists: bool) -> None:
        """The last entry is stored, or was not needed because the run has no durable event yet."""
        self.recorded = self._carried
        if exists:
            self._claims = None

    def cancel_orphans(self) -> None:
        """The run is ending, so the children that it has not repeated never will be."""
        for orphan in self.children.values():
            self.keeper.cancel_orphan(orphan)

    def _opening(self, run: LiveRun, claims: msgspec.Raw) -> Opening:
        keeper, left = self.keeper, run.expires - run.services.clock()
        parent = run.caller.run.journal.claim if run.caller and run.caller.run.journal else None
        deadline = None if left == math.inf else records.wall_clock() + left
        limits = keeper.written_limits(run.rules.limits)
        charter = Charter(keeper.wiring, limits, self.salt, claims, deadline, parent[0] if parent else None)
        return Opening(keeper.network, self.family, keeper.plane, parent, records.encode(charter))
