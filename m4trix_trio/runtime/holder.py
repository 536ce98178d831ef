"""A run's life, from the point of view of the task that holds it.

The holder sleeps from the start event to the ending. Both timeouts are the deadline of its nursery, and Trio
tells it of any cancellation in the cancelling call, so that ending takes its place in the order at once.
When every task of the run has exited, the holder writes the run-end event.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from ..core.codec import Draft
from ..core.envelope import Meta
from ..core.lifecycle import RunEnd
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.scheduling import ungrouped
from ..stores.interface import duplicate_run, hold_context
from ..wiring.routes import Route
from . import endings
from .endings import Ending
from .live import LiveRun
from .readers import Audience, Reader

if TYPE_CHECKING:
    from .feed import Tether
    from .fence import Fence
    from .services import Services
    from .worker import Worker


class HeldRun(LiveRun):
    """Once made, it must be held or finished."""

    __slots__ = ("_if_cancelled", "_milestone", "_start", "cause", "context_hold", "tether")

    def __init__(
        self,
        services: Services,
        context_id: str | None,
        run_id: str | None,
        principal: Principal | None,
        limits: Limits,
        start: tuple[Route, Draft] | None,
        fence: Fence | None,
        caller: Worker | None = None,
    ) -> None:
        key, self.context_hold = hold_context(services.store, context_id, principal)
        super().__init__(services, key, run_id, principal, limits, self.context_hold, fence, caller)
        self._start = start
        #: The causation id of the start event, if a bridge was given one for it.
        self.cause: str | None = None
        #: What cancels it when its remote readers have all gone, if a bridge started it.
        self.tether: Tether | None = None
        self._milestone: trio.Event | None = None

    def new_child(
        self, caller: Worker, context_id: str | None, run_id: str | None, limits: Limits, start: tuple[Route, Draft]
    ) -> HeldRun:
        return HeldRun(self.services, context_id, run_id, self.principal, limits, start, self.fence, caller)

    @property
    def id_is_used(self) -> bool:
        """As far as a store that never waits can say."""
        return self.id is not self.token and self.context_hold is not None and self.context_hold.has_run(self.id)

    @enable_ki_protection
    async def hold(self, if_cancelled: str, cause: Meta | None = None) -> None:
        """Take the run from its start event to its end, in the calling task. A child's start has a `cause`.

        It is one coroutine, since each frame is memory that every waiting run holds.
        """
        self._if_cancelled, returns = if_cancelled, False
        try:
            if self.id_is_used:
                self.store_failed(duplicate_run(self.key, self.id))
            if self.rules.ending is None:
                with ungrouped:
                    async with trio.open_nursery() as self.nursery:
                        try:
                            self._begin(cause)
                            if self.rules.ending is None:
                                await self.alarm.wait(self._cancelled)
                            if self.journal is not None and any(each.active for each in self.workers.values()):
                                self.journal.mark(self)  # so that a crash in their cleanup cannot undo the ending
                            if self.spared is not None and self.spared.active is not None:
                                self.spared.scope.relative_deadline = self.services.options.end_grace
                            if self.writer is not None:
                                await self.writer.wait(self.seq)
                        except BaseException:
                            self.end(self._for_cancellation())
                            raise
            returns = True
        finally:
            await self.finish()
            if not returns:  # so the caller will never look at the outcome
                self.log_failure()

    def _begin(self, cause: Meta | None) -> None:
        assert self._start is not None
        (route, draft), self._start = self._start, None
        self._set_out(route.name, self.rules.limits.max_duration)
        stamp = self.stamp(None, 0, self.cause) if cause is None else self.stamp(None, cause.depth, cause.causation_id)
        self.admit_from_outside(route, draft, stamp)
        self._reach_milestone()

    def _set_out(self, start_name: str, duration: float) -> None:
        self.expires = self.services.clock() + duration
        if (observer := self.services.observer) is not None:
            parent = self.caller.run.trace if self.caller else None
            self.trace = observer.start_run(self.id, self.key.context_id, self._principal_id, start_name, parent)
            self._append = self._append and self.trace.timed(self._append)

    def _for_cancellation(self) -> Ending:
        """A recoverable run in the plane is shielded, so only the likes of `KeyboardInterrupt` bring it here."""
        if self.journal is not None and self.journal.in_plane and self.rules.ending is None:
            return endings.handed_over(self.id)
        return endings.cancelled(self._if_cancelled)

    def _cancelled(self) -> None:
        """The holder's nursery was cancelled, from outside or by its own deadline."""
        limits = self.rules.limits
        if self.services.clock() < self._deadline:
            ending = self._for_cancellation()
        elif self._deadline == self.expires:
            ending = endings.max_duration(limits.max_duration)
        else:
            lacks = [lack for worker in self.workers.values() if worker.memo and (lack := worker.memo.lacking())]
            ending = endings.idle_timeout(limits.idle_timeout, self._last_name, lacks)
        self.end(ending, already_cancelled=True)

    @enable_ki_protection
    async def finish(self) -> None:
        """Every task of the run has exited: write its end. A run that admitted nothing leaves nothing."""
        ending = self.rules.ending
        assert ending is not None
        if self.journal is not None and self.writer is not None:
            if ending.hands_over and not self.writer.began:  # there is nothing for another plane to find
                error = self.writer.error
                ending = self.rules.ending = endings.store_error(error) if error else endings.cancelled("plane-closed")
            if not ending.hands_over:
                self.journal.cancel_orphans()
        payload = ending.payload
        if self.rules.usage is not None:
            payload = msgspec.structs.replace(payload, usage=self.rules.usage)
        if not self.seq or self.refusal is not None or ending.hands_over:
            self._leave_without_end(payload)
            return
        route, draft = self.services.lifecycle(payload)
        envelope = self.preview(route, draft, None)
        event = envelope.to_stored(route.channels)
        try:
            if self._append is not None:
                self._append(event)
            elif self.writer is not None:
                await self.writer.write_end(event)
        finally:
            if self.rules.ending is not ending:
                self._leave_without_end(payload)
            else:
                self.deliver(route, envelope)
                self._leave(Outcome(self.id, self._context_id, payload, ending.error, ending.event, event))

    def _leave_without_end(self, payload: RunEnd) -> None:
        if self.journal is not None and self.handed_over:
            self.refusal = self.error
            if self.caller is None:
                self.journal.keeper.owe_release(self.journal.claim)
        self._leave(Outcome(self.id, self._context_id, payload, self.error))

    def _leave(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.workers.clear()
        if self.writer is not None:
            self.writer.close()
        if self.context_hold is not None:
            self.context_hold.release()
        self.services.registry.leave(self, outcome if outcome.end_event else None)
        if self.audience is not None:
            for reader in self.audience.everyone():
                reader.finish(self.refusal)
        if self.trace is not None:
            self.trace.end(outcome, self.rules.events)
        self.tether = self.spared = self.caller = self.folds = self.trace = self.stream = None
        self.context_hold = self._append = self.journal = None
        self._reach_milestone()

    def log_failure(self) -> None:
        """For a failure that no caller is raising."""
        if self.outcome is not None and self.outcome.error is not None and self.refusal is None:
            self.log(f"it failed with {self.outcome.kind}", self.outcome.error)

    # Waiting for the run, from any task

    async def begun(self) -> bool:
        """Return True once the start event is stored, or False once the run has finished without that."""
        if not self.seq and self.outcome is None:
            await self._next_milestone()
        if self.seq and (self.writer is None or await self.writer.wait(1)):
            return True
        await self.finished()
        return False

    async def finished(self) -> Outcome:
        """Not a checkpoint if the run has finished."""
        while self.outcome is None:
            await self._next_milestone()
        return self.outcome

    @contextmanager
    def followed_by(self, reader: Reader, *, holds: bool) -> Iterator[tuple[str, int]]:
        """Gives the run's token, and the place after which the reader gets every event.

        A reader that `holds` keeps a bridge's run from being cancelled.
        """
        self.audience = audience = self.audience or Audience()
        audience.add(reader)
        try:
            with self.tether.reading() if holds and self.tether else nullcontext():
                yield self.token, self.seq if self.writer is None else self.writer.released
        finally:
            reader.leave()
            audience.remove(reader)

    def result(self) -> Outcome:
        """Once it has been held, for a caller who will raise or log its failure."""
        if self.refusal is not None:
            raise self.refusal
        assert self.outcome is not None
        return self.outcome

    def put_in(self, nursery: trio.Nursery, then: Callable[[], None] | None = None) -> None:
        """Have the run held for no caller, by a task of its plane."""
        if self.journal is not None:
            self.journal.in_plane = True
        nursery.start_soon(self._hold_in_plane, then, name="m4trix run")

    async def _hold_in_plane(self, then: Callable[[], None] | None) -> None:
        """The plane stops a recoverable run itself, so that its children know a handover from a cancellation."""
        try:
            with nullcontext() if self.journal is None else trio.CancelScope(shield=True):
                await self.hold("plane-closed")
        finally:
            if then is not None:
                then()
        self.log_failure()

    def _reach_milestone(self) -> None:
        if self._milestone is not None:
            self._milestone.set()
            self._milestone = None

    async def _next_milestone(self) -> None:
        """The run admits its start event, or finishes."""
        if self._milestone is None:
            self._milestone = trio.Event()
        await self._milestone.wait()
