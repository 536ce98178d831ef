"""A plane's lease. It only says when another plane may take a run: the run's fencing token is what stops a writer."""

import math

import trio

from ..run.run import LiveRun
from .claim import ClaimLog
from .owner import Owner

RENEWALS_PER_LEASE = 5


class Lease:
    def __init__(self, owner: Owner, seconds: float, recovers: bool) -> None:
        self.interval = seconds / RENEWALS_PER_LEASE
        #: Waiting runs whose claims went with the lease, until they are sent to join their lines again.
        self.displaced: list[LiveRun] = []
        self._owner, self._seconds, self._recovers = owner, seconds, recovers
        self._in_doubt_until = 0.0

    @property
    def may_take_runs(self) -> bool:
        """Not for a lease after it was cut off: whatever kept it from the store may have kept the others too."""
        return trio.current_time() >= self._in_doubt_until

    async def take(self) -> bool:
        """Return False if the plane had no lease, or it had run out."""
        owner = self._owner
        return await owner.in_time(owner.ledger.renew(owner.id, owner.network, self._seconds, self._recovers))

    async def keep(self) -> None:
        while True:
            await trio.sleep(self.interval)
            await self._owner.attempt("renew its lease", self._renew)

    async def _renew(self) -> None:
        before, self._in_doubt_until = self._in_doubt_until, math.inf  # it has failed until the store answers
        try:
            had_not_lapsed = await self.take()
        finally:
            self._in_doubt_until = trio.current_time() + self._seconds
        if had_not_lapsed:
            self._in_doubt_until = before
        if not self.may_take_runs:
            await self._stop_lost_runs()

    async def _stop_lost_runs(self) -> None:
        """The lease ran out, so stop whatever has been taken, rather than learn that at its next write."""
        owner, table = self._owner, self._owner.table
        claimed = {run: log for run in table.live_runs() if isinstance(log := run.claim, ClaimLog) and log.has_stored}
        queued = {run: log for run in table.waiting_runs() if isinstance(log := run.claim, ClaimLog) and log.is_in_line}
        owned = await owner.in_time(owner.ledger.owned(owner.id, owner.network))
        for run, log in claimed.items():
            if run.state.is_open and log.claim not in owned:
                log.lose_family()
        self.displaced = [run for run, log in queued.items() if log.claim not in owned]
