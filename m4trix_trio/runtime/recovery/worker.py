"""A worker whose run can be recovered.

It begins an invocation only once the store has the end of the one before. So after a crash, only the first event that
an agent has not finished with can have been in its hands.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from ...agents.agent import Logic
from ...agents.context import Context
from ...core.codec import Draft, canonical_json
from ...core.envelope import Envelope
from ...core.usage import Usage
from ...wiring.routes import Route
from ...wiring.setup import Binding
from ..children import Child
from ..observed import ObservedWorker
from ..worker import Worker
from .children import RecordedChild
from .rerun import Rerun

if TYPE_CHECKING:
    from ..live import LiveRun
    from .journal import Journal


class RecordedWorker(Worker):
    __slots__ = ("_child_usage", "_children", "_journal", "_mark", "_reports", "_rerun")

    def __init__(self, run: LiveRun, binding: Binding) -> None:
        super().__init__(run, binding)
        self._journal = cast("Journal", run.journal)
        #: What must be stored before its next invocation.
        self._mark = 0
        self._rerun: Rerun | None = None
        self._children: Counter[bytes] | None = None
        self._child_usage: Usage | None = None
        self._reports = 0

    @property
    def logic(self) -> Logic:
        return partial(self._invoke_in_turn, super().logic)

    @property
    def attempt(self) -> int:
        return 1 if self._rerun is None else self._rerun.attempt

    async def _invoke_in_turn(self, logic: Logic, context: Context[Any, Any, Any]) -> None:
        journal, writer = self._journal, self.run.writer
        if journal.reruns and (rerun := journal.reruns.pop((self.agent.id, self._trigger.seq), None)):
            # Its attempt and the run's strike are stored only now, so a run that never got its turn is not blamed.
            self._rerun, self._mark = rerun, journal.mark(self.run)
        if journal.recorded < self._mark and writer is not None:
            await writer.wait_for_mark(self._mark)
        try:
            if not self.closed:
                await logic(context)
        except BaseException as error:
            raised = BaseExceptionGroup("", [error])
            if raised.subgroup((KeyboardInterrupt, SystemExit)):  # before it unwinds, which would cancel the children
                journal.progress.strikes += raised.subgroup(SystemExit) is not None
                journal.mark(self.run)
                self.run.stop("plane-closed")
            raise

    def advance(self) -> Envelope[Any] | None:
        """An invocation that the run's end overtook has not finished: its last emits were ignored."""
        if not self.closed and not self._is_fleeting:
            self._mark = self._journal.mark(self.run, self.agent.id, self._trigger.seq)
        if self._rerun is not None:
            for id in self._rerun.overheard:
                self.run.requests.pop(id, None)
        self._rerun = self._children = self._child_usage = None
        self._reports = 0
        return super().advance()

    @property
    def _is_fleeting(self) -> bool:
        """Its trigger is transient, so it can never run again."""
        spec = self.run.services.routes.specs.get(self._trigger.name)
        return spec is not None and spec.transient

    def publish(self, route: Route, draft: Draft) -> None:
        if (rerun := self._rerun) is None or not route.durable:
            super().publish(route, draft)
            return
        number, rerun.next = rerun.next, rerun.next + 1
        if (emit := (number, route.name, canonical_json(*draft[:2]), self._asking is not None)) in rerun.stored:
            if self._asking is not None and (id := rerun.stored[emit]) is not None:
                rerun.overheard.pop(id).pass_to(self.run.requests[self._asking], id)
            return
        if number != rerun.expected:
            self._journal.progress.begun(self.agent.id, self._trigger.seq).jumps[self.run.seq + 1] = number
        rerun.expected = number + 1
        super().publish(route, draft)

    def store_checkpoint(self, name: str, data: bytes) -> None:
        if self._rerun is not None and self._rerun.checkpoints[name]:
            self._rerun.checkpoints[name] -= 1
        else:
            super().store_checkpoint(name, data)

    def spend(self, usage: Usage) -> None:
        """As with emits, a report that repeats a stored one counts once."""
        self._reports += 1
        if not self._is_fleeting:
            underway = self._journal.progress.begun(self.agent.id, self._trigger.seq)
            if not underway.note_report(self._reports, usage) and self._rerun is not None:
                return
        self._journal.progress.spend(usage)
        super().spend(usage)
        self._record_usage()

    def charge_for_child(self, usage: Usage) -> Usage:
        if self._is_fleeting:
            self._journal.progress.spend(usage)
        else:
            underway = self._journal.progress.begun(self.agent.id, self._trigger.seq)
            self._child_usage = usage.merged(self._child_usage)
            if self._rerun is not None and underway.children is not None:
                usage = self._child_usage.beyond(underway.children)
            underway.children = usage.merged(underway.children)
        super().charge_for_child(usage)
        self._record_usage()
        return usage

    def _record_usage(self) -> None:
        if self.run.rules.ending is None or self.run.handed_over:
            self._journal.mark(self.run)

    def plan_child(self, payload: object, context_id: str | None, limits: Mapping[str, Any]) -> Child:
        if self.run.writer is None or not self.run.writer.began:  # there is no record for a child's to hang on
            return super().plan_child(payload, context_id, limits)
        return RecordedChild(self, payload, context_id, limits)

    def child_ids(self, name: str, data: bytes, context_id: str | None) -> Iterator[tuple[str, str]]:
        """Those of the nth child with this start, and then of its successors. They are the same in every attempt."""
        self._children = self._children or Counter()
        start = hashlib.sha256(repr((name, context_id)).encode() + data).digest()
        self._children[start] += 1
        child = self._journal.salt, self.run.token, self._trigger.seq, self.agent.id, start, self._children[start]
        digests = (hashlib.sha256(repr((*child, number)).encode()).hexdigest() for number in itertools.count())
        return ((context_id or digest[:32], digest[32:]) for digest in digests)


class ObservedRecordedWorker(RecordedWorker, ObservedWorker):
    __slots__ = ()
