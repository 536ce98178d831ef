"""A run in progress: the one path of every event, and its one ending.

`admit` and `end` are synchronous, so a run has one order whatever the schedule. An event enters its
mailboxes as it is admitted, which is how it takes its room. With a store that waits, nothing acts on
it until the writer has released it.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Awaitable, Callable
from time import time
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import enable_ki_protection

from ..core.codec import Draft
from ..core.envelope import Envelope, Meta, StoredEvent, new_id
from ..core.errors import ContextExpiredError, DuplicateRunError, FencedError, RunEndedError, RunHandedOverError
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.scheduling import Alarm
from ..core.usage import Usage
from ..stores import ContextHold, StoreKey
from ..wiring.routes import Route
from ..wiring.setup import Binding
from . import endings
from .children import callers_of
from .endings import Ending
from .observed import ObservedWorker
from .readers import Audience
from .rules import Rules
from .worker import Worker
from .writer import Writer

if TYPE_CHECKING:
    from ..folds.fold import Fold
    from ..folds.reader import FoldReader
    from ..observe.observer import RunTrace
    from .door import Door
    from .fence import Fence
    from .recovery.journal import Journal
    from .replies import Request
    from .services import Services
    from .stream import PacingReader


class LiveRun:
    __slots__ = (
        "_append",
        "_context",
        "_context_id",
        "_deadline",
        "_hub",
        "_last_name",
        "_principal_id",
        "_requests_made",
        "alarm",
        "audience",
        "busy",
        "caller",
        "door",
        "expires",
        "fence",
        "folds",
        "id",
        "journal",
        "key",
        "nursery",
        "outcome",
        "principal",
        "refusal",
        "requests",
        "rules",
        "seq",
        "services",
        "spared",
        "stream",
        "token",
        "trace",
        "workers",
        "writer",
    )

    nursery: trio.Nursery

    def __init__(
        self,
        services: Services,
        key: StoreKey,
        run_id: str | None,
        principal: Principal | None,
        limits: Limits,
        hold: ContextHold | None,
        fence: Fence | None,
        caller: Worker | None,
    ) -> None:
        self.services = services
        self.key = key
        #: Makes the ids of this run's events unique, even if its own id is a repeat.
        self.token = new_id()
        self.id = run_id or self.token
        #: The invocation that is waiting for this run, if it is a child.
        self.caller = caller
        self.trace: RunTrace | None = None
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
        self.stream: PacingReader | None = None
        #: Wakes the holder, or the caller that waits for this run's turn.
        self.alarm = Alarm()
        self.outcome: Outcome | None = None
        #: Why the run never took place, if it was refused after it arrived.
        self.refusal: Exception | None = None
        #: That of the session that it, or an ancestor, runs in. It guards only the session's own context.
        self.fence = fence
        own_fence = fence if fence is not None and fence.key == key else None
        direct = hold is not None and services.store_never_waits and own_fence is None
        #: Its side of its record, if it can be recovered.
        self.journal: Journal | None = None
        self.writer = None if direct else Writer(self, own_fence)
        self._append = hold.append_nowait if hold is not None and self.writer is None else None
        self._hub = services.hub
        self._context_id = key.context_id
        self._principal_id = principal.id if principal else None
        self._context = contextvars.copy_context()
        self._requests_made = 0
        self._last_name = ""
        self.expires = self._deadline = math.inf
        #: The worker that completed the run, and may finish.
        self.spared: Worker | None = None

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
        if route.counted and (breach := self.rules.count(name, stamp.agent_id)) is not None:
            raise self.breach(breach)
        self.seq = seq = self.seq + 1
        payload, data, copier = draft
        envelope = Envelope(name, payload, data, copier, stamp, seq, now := time())
        if self.writer is not None:
            self.writer.submit(route, envelope)
        else:
            if route.durable:
                self._append(StoredEvent(name, data, route.channels, stamp, seq, now))  # type: ignore[misc]
            if self.audience is not None or self._hub.wanted:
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

    def admit_from_outside(self, route: Route, draft: Draft, stamp: Meta) -> int:
        """Only an outside event can find the run idle, so only it can restart the idle timeout."""
        self.admit(route, draft, stamp, None)
        self._set_deadline()
        return self.seq

    def deliver(self, route: Route, envelope: Envelope[Any]) -> None:
        if self.audience is not None:
            for reader in self.audience.of[route]:
                reader.push(envelope)
        if self._hub.wanted:
            self._hub.broadcast(route, envelope, self.trace)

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
        if self.journal is None:
            worker = (Worker if self.trace is None else ObservedWorker)(self, binding)
        else:
            worker = self.journal.keeper.hire(self, binding)
        self.workers[binding] = worker
        return worker

    def spend(self, usage: Usage, agent_id: str) -> None:
        if ending := self.rules.spend(usage, agent_id):
            self.end(ending)

    # Time

    def rest(self) -> None:
        """A worker or the writer has nothing left to do."""
        self.busy -= 1
        if not self.busy:
            self._set_deadline()

    def _set_deadline(self) -> None:
        deadline = self.expires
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

    @property
    def handed_over(self) -> bool:
        return self.rules.ending is not None and self.rules.ending.hands_over

    @property
    def root(self) -> LiveRun:
        return [self, *(caller.run for caller in callers_of(self))][-1]

    @enable_ki_protection
    def end(self, ending: Ending, by: Worker | None = None, *, already_cancelled: bool = False) -> bool:
        """Return whether this ending wins. It starts no task and calls no user code.

        Cancelling again what Trio is already cancelling would recurse through every generation of child runs.
        """
        if self.writer is not None and ending.is_cancellation:
            self.writer.hurry()
            if self.journal and not self.rules.ending and any(caller.run.handed_over for caller in callers_of(self)):
                ending = endings.handed_over(self.id)
        if not self.rules.end(ending):
            return False
        self.spared = by if ending.completes else None
        for worker in self.workers.values():
            worker.close(spare=worker is self.spared, cancel=not already_cancelled)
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

    def stop(self, reason: str) -> None:
        """The plane is closing. A run that no caller holds is handed over if it can be, with its children."""
        root = self.root
        if (
            root.journal is not None
            and root.journal.in_plane
            and root.rules.ending is None
            and (root.seq or root.journal.claim[1])
        ):
            root.end(endings.handed_over(root.id))
        self.end(endings.cancelled(reason))

    def lose(self) -> None:
        """The store says that the run is no longer this plane's. A family is taken whole, so all of it stops."""
        if not self.handed_over:
            self.log("another plane has taken it over, so it stops here")
        for run in self.root, self:
            run.end(endings.handed_over(run.id))

    def store_failed(self, error: Exception) -> None:
        if self.journal is not None and isinstance(error, FencedError):
            self.lose()
            return
        if isinstance(error, DuplicateRunError | ContextExpiredError) and not (self.writer and self.writer.began):
            self.refusal = error
        elif self.error is not None:
            self.log("it was failing when its store failed too", self.error)
        self.end(endings.store_error(error))

    def ended_error(self) -> Exception:
        return RunHandedOverError(str(self.error)) if self.handed_over else ended_error(self.id)

    def log(self, what: str, error: BaseException | None = None) -> None:
        self.services.options.log.report(f"Run {self.id!r} of context {self._context_id!r}: {what}.", error)


def ended_error(run_id: str) -> RunEndedError:
    return RunEndedError(f"Run {run_id!r} has ended. Start a new run in its context to go on.")
