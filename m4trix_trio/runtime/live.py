"""A run in progress: the one path of every event, and the task that holds the run.

`admit` and `end` are synchronous, so a run has one order whatever the schedule. An event enters its
mailboxes as it is admitted, which is how it takes its room. With a store that waits, nothing acts on
it until the writer has released it.

The holder sleeps from the start event to the ending. Both timeouts are the deadline of its nursery,
and Trio tells it of any cancellation in the cancelling call, so that ending takes its place in the
order at once.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Awaitable, Callable
from time import time
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from ..core.codec import Draft
from ..core.envelope import Envelope, Meta
from ..core.errors import ContextExpiredError, DuplicateRunError, RunEndedError
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.scheduling import Alarm, ungrouped
from ..stores import ContextHold, StoreKey
from ..stores.interface import duplicate_run
from ..wiring.routes import Route
from ..wiring.setup import Binding
from . import endings
from .endings import Ending
from .readers import Audience
from .rules import Rules
from .worker import Worker
from .writer import Writer

if TYPE_CHECKING:
    from ..folds.fold import Fold
    from ..folds.reader import FoldReader
    from .door import Door
    from .replies import Request
    from .services import Services
    from .stream import RunStream


class LiveRun:
    __slots__ = (
        "_append",
        "_context",
        "_context_id",
        "_deadline",
        "_expires",
        "_hold",
        "_hub",
        "_if_cancelled",
        "_last_name",
        "_milestone",
        "_principal_id",
        "_requests_made",
        "_spared",
        "_start",
        "alarm",
        "audience",
        "busy",
        "door",
        "folds",
        "id",
        "key",
        "nursery",
        "outcome",
        "principal",
        "refusal",
        "requests",
        "rules",
        "seq",
        "services",
        "stream",
        "token",
        "workers",
        "writer",
    )

    nursery: trio.Nursery

    def __init__(
        self,
        services: Services,
        key: StoreKey,
        run_id: str | None,
        token: str,
        principal: Principal | None,
        limits: Limits,
        start: tuple[Route, Draft],
        hold: ContextHold | None,
    ) -> None:
        self.services = services
        self.key = key
        self.id = run_id or token
        self.principal = principal
        self.rules = Rules(limits)
        #: The place of the last event in the run's order.
        self.seq = 0
        #: How many workers have an event, plus one while the writer has. At 0 the run is idle.
        self.busy = 0
        self.workers: dict[Binding, Worker] = {}
        self.requests: dict[str | None, Request] = {}
        self.door: Door | None = None
        self.audience: Audience | None = None
        #: The states of run-scoped folds.
        self.folds: dict[Fold[Any], FoldReader] | None = None
        self.stream: RunStream | None = None
        #: Wakes the holder, or the caller that waits for this run's turn.
        self.alarm = Alarm()
        self.outcome: Outcome | None = None
        #: Why the run never took place, if it was refused after it arrived.
        self.refusal: Exception | None = None
        self.writer = None if hold is not None and services.store_never_waits else Writer(self)
        self._append = hold.append_nowait if hold is not None and self.writer is None else None
        self._hub = services.hub
        self._hold = hold
        self._start: tuple[Route, Draft] | None = start
        self.token = token
        self._context_id = key.context_id
        self._principal_id = principal.id if principal else None
        self._context = contextvars.copy_context()
        self._requests_made = 0
        self._last_name = ""
        self._expires = self._deadline = math.inf
        self._spared: Worker | None = None
        self._milestone: trio.Event | None = None

    # Events

    def stamp(
        self, correlation_id: str | None, depth: int = 0, cause: str | None = None, agent_id: str | None = None
    ) -> Meta:
        """What events of one origin share. By default they come from outside."""
        return Meta(
            self.id, self._context_id, self.token, 0, depth, cause, correlation_id, self._principal_id, agent_id
        )

    def preview(self, route: Route, draft: Draft, correlation_id: str | None) -> Envelope[Any]:
        """The envelope that an outside event would have if it were admitted now."""
        return Envelope(route.name, *draft, self.stamp(correlation_id), self.seq + 1, time())

    @enable_ki_protection
    def admit(self, route: Route, draft: Draft, stamp: Meta, by: Worker | None) -> None:
        """Give an event its place in the run, which must be open."""
        self._last_name = name = route.name
        if route.counted and (breach := self.rules.count(name)) is not None:
            raise self.breach(breach)
        self.seq = seq = self.seq + 1
        payload, data, copier = draft
        envelope = Envelope(name, payload, data, copier, stamp, seq, time())
        if self.writer is not None:
            self.writer.submit(route, envelope)
        else:
            if route.durable:
                self._append(envelope.to_stored(route.channels))  # type: ignore[misc]
            self.deliver(route, envelope)
        if stamp.correlation_id is not None and (request := self.requests.get(stamp.correlation_id)):
            request.offer(envelope)
        if not route.acts or self.rules.ending is not None:  # a reader's `where` may have cancelled the run
            return
        if route.terminals and (ending := self.rules.judge(envelope, route.terminals)):
            self.end(ending, by)
            return
        for binding in route.listeners:
            worker = self.workers.get(binding) or self._hire(binding)
            if worker.current is None:
                worker.hand(envelope)
            elif route.durable:
                worker.queue_durable(envelope)
            elif worker.queue_transient(envelope):
                self.services.dropped_events += 1

    def admit_from_outside(self, route: Route, draft: Draft, correlation: str | None) -> int:
        """Only an outside event can find the run idle, so only it can restart the idle timeout."""
        self.admit(route, draft, self.stamp(correlation), None)
        self._set_deadline()
        return self.seq

    def deliver(self, route: Route, envelope: Envelope[Any]) -> None:
        if self.audience is not None:
            for reader in self.audience.of[route]:
                reader.push(envelope)
        if self._hub.wanted:
            self._hub.broadcast(route, envelope)

    def new_correlation_id(self) -> str:
        self._requests_made += 1
        return f"{self.token}-r{self._requests_made}"

    async def stored(self, seq: int) -> None:
        """Wait until an admitted event is stored and delivered. Not always a checkpoint."""
        if self.writer is not None and not await self.writer.wait(seq):
            raise self.ended_error() from self.error

    async def settle(self) -> None:
        """Wait until everything admitted so far is stored and delivered."""
        seq = self.seq
        await trio.lowlevel.checkpoint()
        await self.stored(seq)

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        """Start a task of the run, with the context variables of the run's caller."""
        self._context.run(self.nursery.start_soon, function, name=name)  # type: ignore[arg-type]

    def _hire(self, binding: Binding) -> Worker:
        worker = self.workers[binding] = Worker(self, binding)
        self.spawn(worker.serve, binding.task_name)
        return worker

    # Time

    def rest(self) -> None:
        """A worker or the writer has nothing left to do."""
        self.busy -= 1
        if not self.busy:
            self._set_deadline()

    def _set_deadline(self) -> None:
        deadline = self._expires
        if self.rules.ending is not None:
            deadline = math.inf
        elif not self.busy:
            deadline = min(deadline, self.services.clock() + self.rules.limits.idle_timeout)
        if deadline != self._deadline:
            self._deadline = self.nursery.cancel_scope.deadline = deadline

    # The end

    @property
    def error(self) -> Exception | None:
        return self.rules.ending.error if self.rules.ending else None

    @enable_ki_protection
    def end(self, ending: Ending, by: Worker | None = None) -> bool:
        """Return whether this ending wins. It starts no task and calls no user code."""
        if self.writer is not None and ending.is_cancellation:
            self.writer.hurry()
        if not self.rules.end(ending):
            return False
        self._spared = by if ending.completes else None
        for worker in self.workers.values():
            worker.close(spare=worker is self._spared)
        for request in list(self.requests.values()):
            request.settle(self.ended_error())
        if self.door is not None:
            self.door.close()
        if self.stream is not None:
            self.stream.release_flushes()
        self._set_deadline()
        self.alarm.ring()
        return True

    def breach(self, ending: Ending) -> Exception:
        """End the run at a limit, and return the error for whoever passed it."""
        self.end(ending)
        assert ending.error is not None
        return ending.error

    def store_failed(self, error: Exception) -> None:
        if isinstance(error, DuplicateRunError | ContextExpiredError) and not (self.writer and self.writer.began):
            self.refusal = error
        elif self.error is not None:
            self.log("it was failing when its store failed too", self.error)
        self.end(endings.store_error(error))

    def ended_error(self) -> RunEndedError:
        return ended_error(self.id)

    @enable_ki_protection
    async def hold(self, if_cancelled: str) -> None:
        """Take the run from its start event to its end, in the calling task."""
        self._if_cancelled = if_cancelled
        try:
            if self.rules.ending is None and self._is_new():
                with ungrouped:
                    async with trio.open_nursery() as self.nursery:
                        await self._live()
        finally:
            await self.finish()

    def _is_new(self) -> bool:
        if self.id is not self.token and self._hold is not None and self._hold.has_run(self.id):
            self.store_failed(duplicate_run(self.key, self.id))
        return self.refusal is None

    def _cancelled(self) -> None:
        """The holder's nursery was cancelled, from outside or by its own deadline."""
        limits = self.rules.limits
        if self.services.clock() < self._deadline:
            self.end(endings.cancelled(self._if_cancelled))
        elif self._deadline == self._expires:
            self.end(endings.max_duration(limits.max_duration))
        else:
            self.end(endings.idle_timeout(limits.idle_timeout, self._last_name))

    def _begin(self) -> None:
        assert self._start is not None
        (route, draft), self._start = self._start, None
        self._expires = self.services.clock() + self.rules.limits.max_duration
        self.admit_from_outside(route, draft, None)
        self._reach_milestone()

    async def _live(self) -> None:
        try:
            self._begin()
            if self.rules.ending is None:
                await self.alarm.wait(self._cancelled)
            if self._spared is not None and self._spared.active is not None:
                self._spared.scope.relative_deadline = self.services.options.end_grace
            if self.writer is not None:
                await self.writer.wait(self.seq)
        except BaseException:
            self.end(endings.cancelled(self._if_cancelled))
            raise

    @enable_ki_protection
    async def finish(self) -> None:
        """Every task of the run has exited: write its end. A run that admitted nothing leaves nothing."""
        ending = self.rules.ending
        assert ending is not None
        payload = ending.payload
        if self.rules.usage is not None:
            payload = msgspec.structs.replace(payload, usage=self.rules.usage)
        if not self.seq or self.refusal is not None:
            self._leave(Outcome(self.id, self._context_id, payload, ending.error))
            return
        route, draft = self.services.lifecycle(payload)
        envelope = self.preview(route, draft, None)
        event = envelope.to_stored(route.channels)
        try:
            if self._append is not None:
                self._append(event)
            elif self.writer is not None and (self.writer.began or not self.writer.failed):
                await self.writer.write_end(event)
        finally:
            self.deliver(route, envelope)
            self._leave(Outcome(self.id, self._context_id, payload, ending.error, ending.event, event))

    def _leave(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.workers.clear()
        self._spared = self._append = self.folds = None
        if self._hold is not None:
            self._hold.release()
            self._hold = None
        self.services.registry.leave(self, outcome if outcome.end_event else None)
        if self.audience is not None:
            for reader in self.audience.everyone():
                reader.finish(self.refusal)
        self._reach_milestone()

    def _reach_milestone(self) -> None:
        if self._milestone is not None:
            self._milestone.set()
            self._milestone = None

    async def _next_milestone(self) -> None:
        """The run admits its start event, or finishes."""
        if self._milestone is None:
            self._milestone = trio.Event()
        await self._milestone.wait()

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

    def log(self, what: str, error: BaseException | None = None) -> None:
        log, message = self.services.options.log, f"Run {self.id!r} of context {self._context_id!r}: {what}."
        log.warning(message) if error is None else log.error(message, error)

    def log_failure(self) -> None:
        """For a failure that no caller is raising."""
        if self.outcome is not None and self.outcome.error is not None and self.refusal is None:
            self.log(f"it failed with {self.outcome.kind}", self.outcome.error)


def ended_error(run_id: str) -> RunEndedError:
    return RunEndedError(f"Run {run_id!r} has ended. Start a new run in its context to go on.")
