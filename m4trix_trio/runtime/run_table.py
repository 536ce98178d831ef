"""A plane's runs by context, and whose turn it is (G3).

A run is listed from its arrival until its end is written. It is `waiting` while it stands in line, and `live` after
that. Only the first in line can be next, so each end wakes one waiter. On a SQL store the line that counts is the
store's, which has the runs of all planes (G25).
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import trio

from ..core.errors import PlaneClosedError
from ..core.outcome import Outcome
from ..core.tracebacks import clear_locals
from ..stores import StoreKey
from ..stores.interface import context_busy, duplicate_run
from .options import OnBusy
from .run.environment import RunSpec
from .run.run import LiveRun

REMEMBERED_RUNS = 1000


class RunRef:
    """What the handles of a run share. It lets go of a run that leaves an open plane."""

    __slots__ = ("if_left", "run")

    def __init__(self, run: LiveRun | None) -> None:
        self.run = run
        self.if_left: Callable[[], None] | None = None

    def call_if_left(self, callback: Callable[[], None]) -> None:
        """Only the first callback counts."""
        self.if_left = self.if_left or callback

    def finish(self, has_left: bool) -> None:
        callback, self.if_left = self.if_left, None
        if has_left:
            self.run = None
            if callback is not None:
                callback()


class RunTable:
    def __init__(self) -> None:
        self._live: dict[StoreKey, dict[str, LiveRun]] = {}
        self._waiting: dict[StoreKey, OrderedDict[str, LiveRun]] = {}
        #: Live runs that gave up their turn while they wait for an answer. One that has woken stands in line too.
        self._resting: dict[StoreKey, dict[str, LiveRun]] = {}
        self._emptied = trio.lowlevel.ParkingLot()
        #: The outcomes of the runs that ended last.
        self.remembered: OrderedDict[tuple[StoreKey, str], Outcome] = OrderedDict()
        self._refs: dict[LiveRun, RunRef] = {}
        self._on_restored: Callable[[tuple[StoreKey, str]], None] | None = None
        self._watchers: dict[StoreKey, list[Callable[[LiveRun | None], None]]] = {}
        self.is_closing = False
        self.dropped_events = 0
        self._on_turn_free: Callable[[], None] | None = None
        self._before_stopping: Callable[[str], Awaitable[None]] | None = None

    def notify(self, on_turn_free: Callable[[], None], before_stopping: Callable[[str], Awaitable[None]]) -> None:
        """Call these when a context that has waiters is no longer busy here, and when a closing plane's time is up."""
        self._on_turn_free, self._before_stopping = on_turn_free, before_stopping

    def on_restored(self, callback: Callable[[tuple[StoreKey, str]], None]) -> None:
        """Call this with the context and the id of each run that is read back from the store."""
        self._on_restored = callback

    @contextmanager
    def watching(self, key: StoreKey, callback: Callable[[LiveRun | None], None]) -> Iterator[None]:
        """Call this with each of the context's runs that is here or begins here, and with None as the plane closes."""
        self.check_open()
        self._watchers.setdefault(key, []).append(callback)
        try:
            for run in (*self._live.get(key, {}).values(), *self._resting.get(key, {}).values()):
                if run.state.has_started:
                    callback(run)
            yield
        finally:
            self._watchers[key].remove(callback)
            if not self._watchers[key]:
                del self._watchers[key]

    def announce(self, run: LiveRun) -> None:
        """The run is about to give its first event here."""
        if self._watchers:
            for callback in self._watchers.get(run.spec.key, ()):
                callback(run)

    def ref(self, run: LiveRun) -> RunRef:
        if run.outcome is not None:
            return RunRef(None if self.is_moving_on(run) else run)
        return self._refs.get(run) or self._refs.setdefault(run, RunRef(run))

    def is_moving_on(self, run: LiveRun) -> bool:
        """Whether the run is leaving, or has left, while this plane stays open to find it again."""
        return run.state.is_leaving and not self.is_closing

    @property
    def is_empty(self) -> bool:
        return not self._live and not self._waiting and not self._resting

    @property
    def has_lines(self) -> bool:
        return bool(self._waiting)

    def first_waiters(self) -> list[tuple[StoreKey, LiveRun]]:
        """Those of the contexts that have no live run here."""
        return [(key, next(iter(line.values()))) for key, line in self._waiting.items() if key not in self._live]

    def live_runs(self) -> list[LiveRun]:
        return [run for table in (self._live, self._resting) for runs in table.values() for run in runs.values()]

    def waiting_runs(self) -> list[LiveRun]:
        return [run for runs in self._waiting.values() for run in runs.values()]

    def find_live(self, key: StoreKey, run_id: str) -> LiveRun | None:
        """It may not have started yet."""
        run = self._live[key].get(run_id) if key in self._live else None
        return self._resting[key].get(run_id) if run is None and key in self._resting else run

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
        if key in self._resting and run_id in self._resting[key]:
            raise duplicate_run(key, run_id)
        if is_busy := key in self._live or key in self._waiting:
            if self.find_live(key, run_id) or self.find_waiting(key, run_id):
                raise duplicate_run(key, run_id)
            if on_busy == "reject":
                raise context_busy(key)
        if on_busy != "parallel" and (is_busy or run.claim is not None):
            self._waiting.setdefault(key, OrderedDict())[run_id] = run
            return True
        self._live.setdefault(key, {})[run_id] = run
        if run.state.seq and self._on_restored is not None:
            self._on_restored((key, run_id))
        return False

    def interrupt_for(self, run: LiveRun) -> None:
        """Cancel the runs of this plane that are ahead of this one."""
        line = self._waiting[key := run.spec.key]
        while (ahead := next(iter(line.values()))) is not run:
            ahead.cancel("interrupted")
            del line[ahead.spec.id]
        for other in list(self._live.get(key, {}).values()):
            other.cancel("interrupted")

    def take_turn(self, run: LiveRun) -> bool:
        """Make a waiting run live if its turn has come, and return whether it has."""
        key = run.spec.key
        is_first = next(iter(self._waiting[key].values())) is run if run.claim is None else run.claim.has_turn
        if is_first and key not in self._live:
            self._live[key] = {run.spec.id: run}
            _unlist(self._waiting, run)
            _unlist(self._resting, run)
            return True
        return False

    def give_up_turn(self, spec: RunSpec) -> None:
        _unlist(self._live, run := self._live[spec.key][spec.id])
        self._resting.setdefault(spec.key, {})[spec.id] = run
        self._pass_turn_on(spec.key)

    async def regain_turn(self, spec: RunSpec) -> None:
        """Return when a resting run has its turn again, or has been stopped."""
        run = self._resting[spec.key][spec.id]
        if not spec.takes_turns:
            _unlist(self._resting, run)
            self._live.setdefault(spec.key, {})[spec.id] = run
        elif run.state.is_open:
            self._waiting.setdefault(spec.key, OrderedDict())[spec.id] = run
            while run.state.is_open and not self.take_turn(run):
                await (run.join_line("queue") if run.claim and not run.claim.is_in_line else run.wait_for_turn())

    def _pass_turn_on(self, key: StoreKey) -> None:
        if key in self._waiting and key not in self._live:
            next(iter(self._waiting[key].values())).give_turn()
            if self._on_turn_free is not None:
                self._on_turn_free()

    def remove(self, run: LiveRun) -> None:
        """The run has finished."""
        key, outcome = run.spec.key, run.outcome
        _unlist(self._live, run)
        if ref := self._refs.pop(run, None):
            ref.finish(self.is_moving_on(run))
        if self._resting:
            _unlist(self._resting, run)
        if self._waiting:
            _unlist(self._waiting, run)
            self._pass_turn_on(key)
        if outcome is not None and outcome.end_event is not None:
            if outcome.error is not None:
                clear_locals(outcome.error)
            self.remembered[key, run.spec.id] = outcome
            if len(self.remembered) > REMEMBERED_RUNS:
                self.remembered.popitem(last=False)
        if self.is_closing and self.is_empty:
            self._emptied.unpark_all()

    async def close(self, timeout: float, reason: str) -> None:
        """Refuse new runs, wait for those listed, stop what is left at the timeout, and wait for that too."""
        self.is_closing = True
        if timeout:
            for run in self.live_runs():
                if (waiting := run.waiting()) is not None:  # it is unloaded now, if it can be
                    waiting.look_again()
            with trio.move_on_after(timeout):
                await self._until_empty()
        if self._before_stopping is not None:
            await self._before_stopping(reason)
        self.stop(self.waiting_runs() + self.live_runs(), reason)
        await self._until_empty()
        for callbacks in self._watchers.values():
            for callback in callbacks:
                callback(None)

    def stop(self, runs: list[LiveRun], reason: str) -> None:
        """Parents go first, since whether a child is handed over depends on them."""
        for run in sorted(runs, key=lambda run: run.spec.caller is not None):
            run.hand_over_or_cancel(reason)

    async def _until_empty(self) -> None:
        while not self.is_empty:
            await self._emptied.park()


def _unlist(table: MutableMapping[StoreKey, Any], run: LiveRun) -> None:
    key, run_id = run.spec.key, run.spec.id
    if (runs := table.get(key)) and runs.get(run_id) is run:
        del runs[run_id]
        if not runs:
            del table[key]
