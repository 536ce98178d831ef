"""Writing a run's events to a store that really waits.

What must stay true (G4):

- Events wait in the outbox in the run's order, transient ones too, so that none overtakes.
- One batch is written at a time, and then released. Nobody has seen an event past `released`.
- Writes are shielded from cancellation, so only a deadline stops one.
- Once a batch has failed for good, nothing more is released, and the run fails with `store-error`.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any, TypeVar

import trio

from ...core.envelope import Envelope
from ...core.errors import FencedError, StoreTimeoutError
from ...core.scheduling import Pacer, ReusedShield
from ...observe.observer import RunTrace
from ...stores.interface import timed_out
from ...wiring.routes import Route
from .endings import REFUSED_STARTS
from .environment import RunEnvironment
from .idle import IdleTimer, Spawn
from .logs import OverruledError, Retry, RunLog
from .state import RunState

T = TypeVar("T")

#: The pause before each attempt at a write.
PAUSES = (0.0, 0.010, 0.020)
#: On SQLite, other runs wait for all of a commit.
MAX_BATCH_EVENTS = 128
#: An agent gets from a question to its wait, or from waking to its answer, in this many turns of the scheduler.
LINGER_TURNS = 6
#: Answers of the store, which another attempt would not change.
REFUSALS = (FencedError, OverruledError, *REFUSED_STARTS)


class Writer:
    def __init__(
        self,
        log: RunLog,
        env: RunEnvironment,
        state: RunState,
        idle: IdleTimer,
        spawn: Spawn,
        on_stored: Callable[[Route, Envelope[Any]], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.log = log
        #: The place of the last event that is stored and delivered.
        self.released = state.seq
        #: Why a batch failed for good, if one has.
        self.error: Exception | None = None
        self._timeout, self._clock, self._pacing_clock = env.store_timeout, env.clock, env.pacing_clock
        self._state, self._idle = state, idle
        self._spawn, self._on_stored, self._on_failure = spawn, on_stored, on_failure
        self._trace: RunTrace | None = None
        self._outbox: deque[tuple[Route, Envelope[Any]]] = deque()
        self._waiters = trio.lowlevel.ParkingLot()
        self._shield = ReusedShield()
        self._has_task = self._lingers = False
        #: After `share_one_timeout`: the time left for all further writes, and when it runs out for the one in flight.
        self._allowance = self._deadline = math.inf

    def report_to(self, trace: RunTrace) -> None:
        self._trace = trace

    def close(self) -> None:
        """The run has finished. Without these, the two are in no reference cycle."""
        del self._spawn, self._on_stored, self._on_failure

    def submit(self, route: Route, envelope: Envelope[Any]) -> None:
        if not self._outbox and not route.durable:
            self._release(route, envelope)
            return
        self._outbox.append((route, envelope))
        if not self._has_task:
            self.write_soon()

    def write_soon(self) -> None:
        """The outbox or the log has something to write."""
        if not self._has_task:
            self._has_task = True
            self._idle.begin_work()
            self._spawn(self._write_all, "m4trix writer")

    def linger(self) -> None:
        """More is about to follow, so put the next write off for `LINGER_TURNS`. That often saves a commit."""
        self._lingers = True

    async def wait(self, seq: int) -> bool:
        """Return whether the event at this place was released. Not a checkpoint if that is known already."""
        while self.released < seq and self.error is None:
            await self._waiters.park()
        return self.released >= seq

    @property
    def is_idle(self) -> bool:
        return not self._has_task or self.error is not None

    async def wait_until(self, is_stored: Callable[[], bool]) -> None:
        """Wait until the condition holds after a write, or no more will be written."""
        while not is_stored() and self.error is None:
            await self._waiters.park()

    def share_one_timeout(self, since: float | None = None) -> None:
        """From now on, all writes share one `store_timeout`.

        That runs down only during writes, so a slow `finally` does not cost the run its stored end.
        """
        if self._allowance == math.inf:
            self._allowance = self._timeout
            self._deadline = (self._clock() if since is None else since) + self._allowance

    async def write_now(self, write: Callable[[Retry], Awaitable[T]]) -> T:
        """Make a write in the calling task, before the run's nursery has opened or after it has closed."""
        try:
            return await write(self.retry)
        finally:
            self._shield.close()

    async def retry(self, call: Callable[[], Awaitable[object]], *, shield: bool = True) -> Exception | None:
        """Make a call of the store, up to three times. Return the error if it failed for good."""
        self._deadline = self._clock() + self._allowance
        error: Exception | None = timed_out(self._timeout) if self._allowance <= 0 else None
        for pause in PAUSES:
            if pause:
                began = self._clock()
                with trio.CancelScope(shield=shield):
                    await trio.sleep(pause)
                self._share_timeout_if_cancelled(since=began)
            if (began := self._clock()) >= self._deadline:
                break
            deadline, succeeded = min(began + self._timeout, self._deadline), False
            try:
                with self._shield.until(deadline) if shield else trio.move_on_at(deadline):
                    await call()
                    succeeded = True
                error = None if succeeded else timed_out(self._timeout)
            except Exception as failure:
                error = failure
            if self._trace is not None:
                self._trace.appended(began, ok=succeeded)
            if succeeded or isinstance(error, REFUSALS):
                break
            self._share_timeout_if_cancelled(since=began)
        self._allowance = self._deadline - self._clock()
        return error

    def _share_timeout_if_cancelled(self, since: float) -> None:
        """During `write_now` no task is left to notice a cancellation as it comes, so assume the earliest time (G4)."""
        if trio.current_effective_deadline() == -math.inf:
            self.share_one_timeout(None if self._has_task else since)

    @trio.lowlevel.enable_ki_protection
    async def _write_all(self) -> None:
        outbox = self._outbox
        try:
            while outbox or self.log.has_unsaved_progress:
                if self._lingers:
                    for _ in range(LINGER_TURNS):
                        await trio.lowlevel.cancel_shielded_checkpoint()
                    self._lingers = False
                batch = list(islice(outbox, MAX_BATCH_EVENTS))
                events = [envelope.to_stored(route.channels) for route, envelope in batch if route.durable]
                through = batch[-1][1].seq if batch else 0
                error = await self.log.write(events, through if len(batch) < len(outbox) else None, self.retry)
                # A failed write of progress alone does not fail a run that has stopped: no event was lost.
                if error and (outbox or self._state.is_open or isinstance(error, OverruledError)):
                    self._fail(error)
                    return
                await self._release_through(through)
                # An agent that was waiting for the batch often emits at once, and a step costs less than a new task.
                for _ in range(2):
                    if not outbox and self._idle.work > 1 and self._state.is_open:
                        await trio.lowlevel.cancel_shielded_checkpoint()
        except BaseException as error:
            self._fail(StoreTimeoutError(f"The write was interrupted by {type(error).__name__}."))
            raise
        finally:
            self._shield.close()
        self._has_task = False
        self._idle.end_work()
        if self._waiters:
            self._waiters.unpark_all()

    async def _release_through(self, seq: int) -> None:
        """Release what was written, and the transient events after it, which need not wait for the next write."""
        outbox, pacer = self._outbox, Pacer(self._pacing_clock)
        while outbox and (self.released < seq or not outbox[0][0].durable):
            self._release(*outbox.popleft())
            if outbox and pacer.due():
                if self.released >= seq:  # transient events may keep coming, and must not hold up the waiters
                    self._waiters.unpark_all()
                await pacer.pause_shielded()
        if self._waiters:
            self._waiters.unpark_all()

    def _release(self, route: Route, envelope: Envelope[Any]) -> None:
        self.released = envelope.seq
        self._on_stored(route, envelope)

    def _fail(self, error: Exception) -> None:
        self.error = error
        self._outbox.clear()
        self.share_one_timeout()
        self._on_failure(error)
        self._waiters.unpark_all()
