"""A plane's runs by context, and whose turn it is (G3).

A run is listed from its arrival until its end is written. It is `waiting` while it stands in line, and `live` after
that. Only the first in line can be next, so each end wakes one waiter.
"""

from collections import OrderedDict
from collections.abc import MutableMapping
from typing import Any

import trio

from ..core.errors import ContextBusyError, PlaneClosedError
from ..core.outcome import Outcome
from ..core.tracebacks import clear_locals
from ..stores import StoreKey
from ..stores.interface import duplicate_run
from .options import OnBusy
from .run.run import LiveRun

REMEMBERED_RUNS = 1000


class RunTable:
    def __init__(self) -> None:
        self._live: dict[StoreKey, dict[str, LiveRun]] = {}
        self._waiting: dict[StoreKey, OrderedDict[str, LiveRun]] = {}
        self._emptied = trio.lowlevel.ParkingLot()
        #: The outcomes of the runs that ended last.
        self.remembered: OrderedDict[tuple[StoreKey, str], Outcome] = OrderedDict()
        self.is_closing = False
        self.dropped_events = 0

    def live_runs(self) -> list[LiveRun]:
        return [run for runs in self._live.values() for run in runs.values()]

    def waiting_runs(self) -> list[LiveRun]:
        return [run for runs in self._waiting.values() for run in runs.values()]

    def find_live(self, key: StoreKey, run_id: str) -> LiveRun | None:
        """It may not have started yet."""
        return self._live[key].get(run_id) if key in self._live else None

    def find_waiting(self, key: StoreKey, run_id: str) -> LiveRun | None:
        return self._waiting[key].get(run_id) if key in self._waiting else None

    def forget(self, key: StoreKey, run_id: str) -> None:
        self.remembered.pop((key, run_id), None)

    def count_dropped_event(self) -> None:
        self.dropped_events += 1

    def check_open(self) -> None:
        if self.is_closing:
            raise PlaneClosedError("The plane is closing, and takes no new runs. Start them inside its block.")

    def add(self, run: LiveRun, on_busy: OnBusy = "parallel") -> bool:
        """List a new run, and return whether it must `take_turn` first."""
        key, run_id = run.spec.key, run.spec.id
        if key in self._live or key in self._waiting:
            if self.find_live(key, run_id) or self.find_waiting(key, run_id):
                raise duplicate_run(key, run_id)
            if on_busy == "reject":
                raise ContextBusyError(
                    f'Context {key.context_id!r} has a live run. Try again when it ends, or use on_busy="queue".'
                )
            if on_busy != "parallel":
                self._waiting.setdefault(key, OrderedDict())[run_id] = run
                return True
        self._live.setdefault(key, {})[run_id] = run
        return False

    async def take_turn(self, run: LiveRun, on_busy: OnBusy) -> None:
        """Return when the run is live, or has been stopped while it waited."""
        key = run.spec.key
        if on_busy == "interrupt" and run.state.is_open:
            line = self._waiting[key]
            while (ahead := next(iter(line.values()))) is not run:
                ahead.cancel("interrupted")
                del line[ahead.spec.id]
            for other in list(self._live.get(key, {}).values()):
                other.cancel("interrupted")
        while run.state.is_open:
            if key not in self._live and next(iter(self._waiting[key].values())) is run:
                self._live[key] = {run.spec.id: run}
                _unlist(self._waiting, run)
                return
            await run.wait_for_turn()

    def remove(self, run: LiveRun) -> None:
        """The run has finished."""
        key, outcome = run.spec.key, run.outcome
        _unlist(self._live, run)
        if self._waiting:
            _unlist(self._waiting, run)
            if key in self._waiting and key not in self._live:
                next(iter(self._waiting[key].values())).give_turn()
        if outcome is not None and outcome.end_event is not None:
            if outcome.error is not None:
                clear_locals(outcome.error)
            self.remembered[key, run.spec.id] = outcome
            if len(self.remembered) > REMEMBERED_RUNS:
                self.remembered.popitem(last=False)
        if self.is_closing and not self._live and not self._waiting:
            self._emptied.unpark_all()

    async def close(self, timeout: float, reason: str) -> None:
        """Refuse new runs, wait for those listed, stop what is left at the timeout, and wait for that too."""
        self.is_closing = True
        if timeout:
            with trio.move_on_after(timeout):
                await self._until_empty()
        # Parents go first, since whether a child is handed over depends on them.
        for run in sorted(self.waiting_runs() + self.live_runs(), key=lambda run: run.spec.caller is not None):
            run.hand_over_or_cancel(reason)
        await self._until_empty()

    async def _until_empty(self) -> None:
        while self._live or self._waiting:
            await self._emptied.park()


def _unlist(table: MutableMapping[StoreKey, Any], run: LiveRun) -> None:
    key, run_id = run.spec.key, run.spec.id
    if (runs := table.get(key)) and runs.get(run_id) is run:
        del runs[run_id]
        if not runs:
            del table[key]
