"""Writing a run's events to a store that really waits.

Events wait in the outbox in the run's order, transient ones too, so that none overtakes. One task
writes a batch at a time and then releases it. Nothing past `released` has been seen by anyone.

Whatever it awaits is shielded, so only a deadline stops a write. Once a batch has failed for good, nothing
more is released.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import trio

from ..core.envelope import Envelope, StoredEvent
from ..core.errors import ContextExpiredError, DuplicateRunError, FencedError, StoreTimeoutError
from ..core.scheduling import Pacer
from ..stores.interface import duplicate_run, timed_out
from ..stores.ledger import Entry
from ..stores.run_pages import read_run_page
from ..wiring.routes import Route
from .timebox import Timebox

if TYPE_CHECKING:
    from .fence import Fence
    from .live import LiveRun

#: The pause before each attempt at a write.
ATTEMPTS = (0.0, 0.010, 0.020)
#: Other runs share the commit, and wait for all of it.
MAX_BATCH_EVENTS = 256

#: Answers of the store, which another attempt would not change.
REFUSALS = (FencedError, DuplicateRunError, ContextExpiredError)


class Writer:
    def __init__(self, run: LiveRun, fence: Fence | None) -> None:
        self._run = run
        self._fence = fence
        self._outbox: deque[tuple[Route, Envelope[Any]]] = deque()
        self._progress = trio.lowlevel.ParkingLot()
        self._allowance = self._deadline = math.inf
        self._working = False
        self._timebox = Timebox()
        #: The place of the last event that is stored and delivered.
        self.released = 0
        #: Whether the store has acknowledged any event of the run.
        self.began = False
        #: Why a batch failed for good, if one has.
        self.error: Exception | None = None

    @property
    def failed(self) -> bool:
        return self.error is not None

    def close(self) -> None:
        """The run has finished. With the cycle between the two broken, neither waits for the garbage collector."""
        self._allowance = 0
        del self._run

    def submit(self, route: Route, envelope: Envelope[Any]) -> None:
        if not self._outbox and not route.durable:
            self._release(route, envelope)
            return
        self._outbox.append((route, envelope))
        if not self._working:
            self.work()

    def work(self) -> None:
        """There is something to write."""
        if not self._working:
            self._working = True
            self._run.busy += 1
            self._run.spawn(self._work, "m4trix writer")

    async def wait(self, seq: int) -> bool:
        """Return whether the event at this place was released. Not a checkpoint if that is known already."""
        while self.released < seq and not self.failed:
            await self._progress.park()
        return self.released >= seq

    async def wait_for_mark(self, number: int) -> None:
        """Until the run's journal has this mark stored, or never will."""
        while (journal := self._run.journal) and journal.recorded < number and not self.failed:
            await self._progress.park()

    def hurry(self, since: float | None = None) -> None:
        """The run or its holder is cancelled, so all remaining writes share one `store_timeout`.

        It runs down only during writes. A slow `finally` must not cost the run its stored end.
        """
        if self._allowance == math.inf:
            self._allowance = self._run.services.options.store_timeout
            self._deadline = (self._run.services.clock() if since is None else since) + self._allowance

    async def check_unused(self) -> None:
        """Before the run begins: end it unless the store says that its id is new."""
        run = self._run

        async def look() -> None:
            if await read_run_page(run.services.store, run.key, run.id, limit=1):
                raise duplicate_run(run.key, run.id)

        if run.rules.ending is None and (error := await self._attempt(look, shield=False)):
            run.store_failed(error)

    async def write_end(self, event: StoredEvent) -> None:
        """Write the run-end event, in the holder's own task."""
        run, journal = self._run, self._run.journal
        entry = Entry(journal.claim, None) if journal is not None and self.began else None
        # Not if it would be the run's only stored event, nor in a session that has said why it cannot.
        if not self.failed or (self.began and self._fence is None):
            error = await self._write([event], entry)
            self._timebox.close()
            if error is None:
                return
            if entry is not None and isinstance(error, FencedError):
                run.lose()
                return
            run.log("its end could not be stored", error)
        if journal is not None:
            journal.keeper.owe_end(journal.claim, run.key, event)

    @trio.lowlevel.enable_ki_protection
    async def _work(self) -> None:
        outbox, journal = self._outbox, self._run.journal
        try:
            while outbox or (journal is not None and journal.marks):
                batch = list(islice(outbox, MAX_BATCH_EVENTS))
                events = [envelope.to_stored(route.channels) for route, envelope in batch if route.durable]
                through = batch[-1][1].seq if batch else 0
                cut_at = through if len(batch) < len(outbox) else None
                entry = None if journal is None else journal.entry(self._run, cut_at)
                error = await self._write(events, entry) if events or (entry and self.began) else None
                if error is None and journal is not None:
                    journal.written(exists=self.began)
                # Progress is no event, so a run that has ended does not fail for want of it.
                if error and (outbox or not self._run.rules.ending or isinstance(error, FencedError)):
                    self._fail(error)
                    return
                await self._release_through(through)
                # An agent that was waiting for the batch often emits at once, and a step costs less than a new task.
                for _ in range(2):
                    if not outbox and self._run.busy > 1 and self._run.rules.ending is None:
                        await trio.lowlevel.cancel_shielded_checkpoint()
        except BaseException as error:
            self._fail(StoreTimeoutError(f"The write was interrupted by {type(error).__name__}."))
            raise
        finally:
            self._timebox.close()
        self._working = False
        self._run.rest()

    async def _release_through(self, seq: int) -> None:
        """Release what was written, and the transient events after it, which need not wait for the next write."""
        outbox, pacer = self._outbox, Pacer(self._run.services.pacing_clock)
        while outbox and (self.released < seq or not outbox[0][0].durable):
            self._release(*outbox.popleft())
            if outbox and pacer.due():
                if self.released >= seq:  # transient events may keep coming, and must not hold up the waiters
                    self._progress.unpark_all()
                await trio.lowlevel.cancel_shielded_checkpoint()
                pacer.restart()
        if self._progress:
            self._progress.unpark_all()

    def _release(self, route: Route, envelope: Envelope[Any]) -> None:
        self.released = envelope.seq
        self._run.deliver(route, envelope)
        for binding in route.listeners:
            if (worker := self._run.workers.get(binding)) is not None and worker.current is envelope:
                worker.wake()

    async def _write(self, events: list[StoredEvent], entry: Entry | None = None) -> Exception | None:
        run, fence = self._run, self._fence
        if fence is not None:
            with trio.CancelScope(shield=True):
                await fence.lock.acquire()
        try:
            if fence is not None and fence.broken:
                return fence.refusal()
            self._deadline = run.services.clock() + self._allowance
            error = await self._attempt(partial(self._append, events, entry), shield=True)
            self._allowance = self._deadline - run.services.clock()
            self.began |= error is None
            if fence is not None:
                # A used run id is a clear answer that nothing was written, so the end is still known.
                fence.broken = error is not None and not isinstance(error, DuplicateRunError)
            return error
        finally:
            if fence is not None:
                fence.lock.release()

    async def _append(self, events: list[StoredEvent], entry: Entry | None) -> None:
        run, began, ok = self._run, self._run.services.clock(), False
        try:
            if entry is not None and run.journal is not None:
                await run.journal.keeper.ledger.append(run.key, events, entry)
            elif (fence := self._fence) is None:
                await run.services.store.append(run.key, events, new_run=not self.began)
            else:
                fence.head = await run.services.store.append(
                    run.key, events, expected_head=fence.head, new_run=not self.began
                )
            ok = True
        finally:
            if run.trace is not None:
                run.trace.appended(began, ok=ok)

    async def _attempt(self, call: Callable[[], Awaitable[object]], *, shield: bool) -> Exception | None:
        """Return the error, if the call failed for good."""
        clock, timeout = self._run.services.clock, self._run.services.options.store_timeout
        error: Exception | None = None
        for pause in ATTEMPTS:
            if pause:
                with trio.CancelScope(shield=shield):
                    await trio.sleep(pause)
            if (began := clock()) >= self._deadline:
                break
            try:
                deadline = min(began + timeout, self._deadline)
                with self._timebox.until(deadline) if shield else trio.move_on_at(deadline):
                    await call()
                    return None
                error = None
            except REFUSALS as refusal:
                return refusal
            except Exception as failure:
                error = failure
            # While the holder writes the end, nothing tells it of a cancellation, so it looks.
            if trio.current_effective_deadline() == -math.inf:
                self.hurry(since=began)
        return error or timed_out(timeout)

    def _fail(self, error: Exception) -> None:
        self.error = error
        self._outbox.clear()
        self.hurry()
        self._run.store_failed(error)
        self._progress.unpark_all()
