"""A plane's runs by context, and whose turn it is.

A run is listed from its arrival until its end is written. It is `waiting` while it stands in line, and
`live` after that. Only the first in line can be next, so each end wakes one waiter.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

import trio

from ..core.errors import ContextBusyError, PlaneClosedError
from ..core.outcome import Outcome
from ..core.tracebacks import clear_locals
from ..stores import StoreKey
from ..stores.interface import duplicate_run
from . import endings
from .options import OnBusy

if TYPE_CHECKING:
    from .holder import HeldRun

REMEMBERED_RUNS = 1000


class Registry:
    def __init__(self) -> None:
        self.live: dict[StoreKey, dict[str, HeldRun]] = {}
        self.waiting: dict[StoreKey, OrderedDict[str, HeldRun]] = {}
        self.remembered: OrderedDict[tuple[StoreKey, str], Outcome] = OrderedDict()
        self.closing = False
        self._emptied = trio.lowlevel.ParkingLot()

    def live_runs(self) -> list[HeldRun]:
        return [run for runs in self.live.values() for run in runs.values()]

    def waiting_runs(self) -> list[HeldRun]:
        return [run for runs in self.waiting.values() for run in runs.values()]

    def find(self, key: StoreKey, run_id: str) -> HeldRun | None:
        """A run that has admitted its start event and has not finished."""
        run = self.live[key].get(run_id) if key in self.live else None
        return run if run is not None and run.seq else None

    def find_waiting(self, key: StoreKey, run_id: str) -> HeldRun | None:
        return self.waiting[key].get(run_id) if key in self.waiting else None

    def knows(self, key: StoreKey, run_id: str) -> bool:
        return run_id in self.live.get(key, ()) or (key, run_id) in self.remembered

    def check_open(self) -> None:
        if self.closing:
            raise PlaneClosedError("The plane is closing, and takes no new runs. Start them inside its block.")

    def arrive(self, run: HeldRun, on_busy: OnBusy) -> bool:
        """List a new run, and return whether it must `take_turn` first."""
        key = run.key
        if key in self.live or key in self.waiting:
            if run.id in self.live.get(key, ()) or run.id in self.waiting.get(key, ()):
                raise duplicate_run(key, run.id)
            if on_busy == "reject":
                raise ContextBusyError(
                    f'Context {key.context_id!r} has a live run. Try again when it ends, or use on_busy="queue".'
                )
            if on_busy != "parallel":
                self.waiting.setdefault(key, OrderedDict())[run.id] = run
                return True
        self.live.setdefault(key, {})[run.id] = run
        return False

    async def take_turn(self, run: HeldRun, on_busy: OnBusy) -> None:
        """Return when the run is live, or has been cancelled while it waited."""
        key = run.key
        if on_busy == "interrupt" and run.rules.ending is None:
            line = self.waiting[key]
            while (ahead := next(iter(line.values()))) is not run:
                ahead.end(endings.cancelled("interrupted"))
                del line[ahead.id]
            for other in list(self.live.get(key, {}).values()):
                other.end(endings.cancelled("interrupted"))
        while run.rules.ending is None:
            if key not in self.live and next(iter(self.waiting[key])) == run.id:
                self.live[key] = {run.id: run}
                _unlist(self.waiting, run)
                return
            await run.alarm.wait()

    def leave(self, run: HeldRun, outcome: Outcome | None) -> None:
        key = run.key
        _unlist(self.live, run)
        if self.waiting:
            _unlist(self.waiting, run)
            if key in self.waiting and key not in self.live:
                next(iter(self.waiting[key].values())).alarm.ring()
        if outcome is not None:
            if outcome.error is not None:
                clear_locals(outcome.error)
            self.remembered[key, run.id] = outcome
            if len(self.remembered) > REMEMBERED_RUNS:
                self.remembered.popitem(last=False)
        if self.closing and not self.live and not self.waiting:
            self._emptied.unpark_all()

    async def close(self, timeout: float, reason: str) -> None:
        """Refuse new runs, wait for those listed, cancel what is left at the timeout, and wait for that too."""
        self.closing = True
        if timeout:
            with trio.move_on_after(timeout):
                await self._until_empty()
        for run in self.waiting_runs() + self.live_runs():
            run.stop(reason)
        await self._until_empty()

    async def _until_empty(self) -> None:
        while self.live or self.waiting:
            await self._emptied.park()


def _unlist(
    table: dict[StoreKey, dict[str, HeldRun]] | dict[StoreKey, OrderedDict[str, HeldRun]], run: HeldRun
) -> None:
    if (runs := table.get(run.key)) and runs.get(run.id) is run:
        del runs[run.id]
        if not runs:
            del table[run.key]
