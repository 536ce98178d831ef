"""What an agent has finished with, and what of its work repeats an earlier attempt (G21, G22).

An agent begins an invocation only once the store has the end of the one before. So after a crash, only the first event
that it has not finished with can have been in its hands.
"""

import hashlib
import itertools
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ...agents.agent import Logic
from ...agents.context import Context
from ...core.codec import Draft, canonical_json
from ...core.envelope import Envelope
from ...core.usage import Usage
from ...wiring.routes import Route
from ..run.environment import Prepared
from ..run.hooks import FindChild
from ..run.parts import RunParts
from ..run.replies import Request
from .records import Progress, Unfinished
from .stored import Rerun, StoredRun

#: The context id and run id of one child, and then of each run that would take its place.
ChildIds = Iterator[tuple[str, str]]


class Journal:
    """A run's progress, and the changes to it that wait to be written.

    A change is marked at a place in the run's order. A write carries only the marks that its events reach, so the
    record never says more than history can bear out.
    """

    def __init__(self, salt: str, stored: StoredRun | None) -> None:
        self.salt = salt if stored is None else stored.start.salt
        self.progress = Progress() if stored is None else stored.progress
        #: The invocations that an earlier owner may have begun, by agent and trigger, and the requests they made.
        self.reruns = {} if stored is None else stored.reruns
        self.requests = {} if stored is None else stored.requests
        #: A place; and for a finished invocation its agent and its trigger's place.
        self.marks: deque[tuple[int, str | None, int]] = deque()
        #: How many marks have been made, and how many are stored.
        self._made = self.stored_marks = 0

    def mark(self, place: int, agent_id: str | None = None, trigger: int = 0) -> int:
        """Return what `stored_marks` must reach for this one to be stored."""
        self.marks.append((place, agent_id, trigger))
        self._made += 1
        return self._made

    def apply_marks(self, through: int | None) -> int:
        """Bring `progress` up to a place, or with None up to now. Return how many marks it then reflects."""
        while self.marks and (through is None or self.marks[0][0] <= through):
            _, agent_id, trigger = self.marks.popleft()
            if agent_id is not None:
                self.progress.finish(agent_id, trigger)
        return self._made - len(self.marks)

    def confirm(self, marks: int) -> None:
        self.stored_marks = marks


class RunCallbacks(NamedTuple):
    """What the hooks need of the run's log."""

    #: Returns once a run that is a suspect may go on.
    before_rerun: Callable[[], Awaitable[None]]
    #: An agent is ending the process. The argument says whether that is its own doing.
    on_exit: Callable[[bool], None]
    find_child: Callable[..., Awaitable[Any]]


class RecoveryHooks:
    _trigger: Envelope[Any]

    def __init__(
        self,
        agent_id: str,
        parts: RunParts,
        journal: Journal,
        run: RunCallbacks,
    ) -> None:
        assert parts.writer is not None
        self._agent_id, self._parts, self._writer, self._journal = agent_id, parts, parts.writer, journal
        self._run = run
        #: The mark that must be stored before the agent's next invocation.
        self._last_mark = 0
        self._reset()

    def _reset(self) -> None:
        self._rerun: Rerun | None = None
        self._children: Counter[bytes] | None = None
        self._child_usage: Usage | None = None
        self._reports = 0

    @property
    def attempt(self) -> int:
        return 1 if self._rerun is None else self._rerun.attempt

    def wrap(self, logic: Logic) -> Logic:
        return partial(self._invoke, logic)

    async def _invoke(self, logic: Logic, context: Context[Any, Any, Any]) -> None:
        journal, self._trigger = self._journal, context.trigger
        if journal.reruns and (rerun := journal.reruns.pop((self._agent_id, self._trigger.seq), None)):
            await self._run.before_rerun()
            # Its attempt and the run's strike are stored only now, so a run that never got its turn is not blamed.
            self._rerun, self._last_mark = rerun, self._mark()
        if journal.stored_marks < self._last_mark:
            await self._writer.wait_until(lambda: journal.stored_marks >= self._last_mark)
        try:
            if self._parts.state.is_open:
                await logic(context)
        except BaseException as error:
            raised = BaseExceptionGroup("", [error])
            if raised.subgroup((KeyboardInterrupt, SystemExit)):  # before it unwinds, which would cancel the children
                self._mark()
                self._run.on_exit(raised.subgroup(SystemExit) is not None)
            raise

    def on_finished(self, trigger: Envelope[Any]) -> None:
        if self._can_run_again(trigger):
            self._last_mark = self._mark(self._agent_id, trigger.seq)
        for id in () if self._rerun is None else self._rerun.stored.values():
            self._journal.requests.pop(id, None)
        self._reset()

    def is_repeated_emit(self, route: Route, draft: Draft, request: Request | None) -> bool:
        if (rerun := self._rerun) is None or not route.durable:
            return False
        number, is_in_sequence = rerun.next_number()
        if (emit := (number, route.name, canonical_json(*draft[:2]), request is not None)) in rerun.stored:
            if request is not None and (id := rerun.stored[emit]) is not None:
                request.resume(id, self._journal.requests.pop(id))
            return True
        if not is_in_sequence:
            self._unfinished().jumps[self._parts.state.seq + 1] = number
        rerun.note_stored(number)
        return False

    def is_repeated_checkpoint(self, name: str) -> bool:
        if self._rerun is None or not self._rerun.checkpoints[name]:
            return False
        self._rerun.checkpoints[name] -= 1
        return True

    def is_repeated_usage(self, usage: Usage) -> bool:
        self._reports += 1
        is_new = not self._can_run_again(self._trigger) or self._unfinished().note_report(self._reports, usage)
        if not is_new and self._rerun is not None:
            return True
        self._journal.progress.spend(usage)
        self._mark_usage()
        return False

    def new_part_of_child_usage(self, usage: Usage) -> Usage:
        if self._can_run_again(self._trigger):
            self._child_usage = usage.merged(self._child_usage)
            usage = self._unfinished().note_children(usage, self._child_usage if self._rerun else None)
        else:
            self._journal.progress.spend(usage)
        self._mark_usage()
        return usage

    def plan_child(self, start: Prepared, context_id: str | None) -> FindChild | None:
        """The nth child with one start has the same ids in every attempt."""
        if not self._writer.log.has_stored:  # there is no record for a child's to hang on
            return None
        self._children = self._children or Counter()
        what = hashlib.sha256(repr((start[0].name, context_id)).encode() + canonical_json(*start[1][:2])).digest()
        self._children[what] += 1
        child = (
            self._journal.salt,
            self._parts.spec.token,
            self._trigger.seq,
            self._agent_id,
            what,
            self._children[what],
        )
        digests = (hashlib.sha256(repr((*child, number)).encode()).hexdigest() for number in itertools.count())
        ids = ((context_id or digest[:32], digest[32:]) for digest in digests)
        return partial(self._run.find_child, start, ids, self.attempt > 1)

    def _can_run_again(self, trigger: Envelope[Any]) -> bool:
        """An invocation whose trigger is transient cannot."""
        spec = self._parts.env.routes.specs.get(trigger.name)
        return spec is None or not spec.transient

    def _unfinished(self) -> Unfinished:
        return self._journal.progress.begun(self._agent_id, self._trigger.seq)

    def _mark_usage(self) -> None:
        if self._parts.state.ending is None:  # otherwise the run-end event will have it
            self._mark()

    def _mark(self, agent_id: str | None = None, trigger: int = 0) -> int:
        self._writer.write_soon()
        return self._journal.mark(self._parts.state.seq, agent_id, trigger)
