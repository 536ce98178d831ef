"""The log of a run on a SQL store. Each write has the run's events, its claim and its row, behind its fencing token."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial

import msgspec

from ...core.envelope import StoredEvent
from ...core.errors import ContextExpiredError
from ...core.lifecycle import RunCancelled
from ...core.usage import Usage
from ...stores import ANY, AnyHead
from ...stores.ledger import CancelledInStoreError, ClaimLostError, Entry, Opening, Rest
from ...stores.questions import Answer, StoredQuestion
from ...stores.run_info import RunSummary
from ...wiring.setup import Binding
from ..run import endings
from ..run.environment import RunSpec
from ..run.hooks import InvocationHooks
from ..run.logs import OverruledError, Retry
from ..run.parts import RunParts
from ..run.state import Phase, RunState
from ..run.summary import describe_cause, summary_of_end
from ..run.writer import Writer
from . import records
from .journal import Batch, Closed, Journal, Note, Rested, Spent
from .owner import Owner, PendingEnd
from .records import EffectRecord, Progress

#: A deadline later than this many seconds after the epoch is none.
_NEVER = 1e15


class ClaimLog:
    """As it is, for a run that ends if its plane dies. `RecoveryLog` adds what another plane needs to go on."""

    can_recover = False

    def __init__(self, owner: Owner, spec: RunSpec, parent: ClaimLog | None = None) -> None:
        self.claim = (spec.token, 0)
        self.has_stored = self.is_in_line = self.has_turn = self.has_stored_end = False
        self._owner, self._spec, self._parent = owner, spec, parent
        #: The log of the first ancestor, whose token names the family.
        self._root: ClaimLog | None = None if parent is None else parent._root or parent
        self._journal = Journal(Progress())
        self._is_decided = self._is_lost = self._may_have_claim = False
        #: What the run's row said after the last write.
        self._summary: RunSummary | None = None

    @property
    def _progress(self) -> Progress:
        return self._journal.progress

    @property
    def family(self) -> str:
        return (self._root or self).claim[0]

    def attach(
        self, state: RunState, writer: Writer, stop: Callable[[str], None], lose: Callable[[Exception], None]
    ) -> None:
        self._state, self._writer, self._stop, self._lose = state, writer, stop, lose

    def close(self) -> None:
        if self._state.is_leaving and self._parent is None:
            self._owner.release_later(self.claim)
        del self._writer, self._stop, self._lose

    def for_child(self, spec: RunSpec) -> ClaimLog:
        return ClaimLog(self._owner, spec, self if self.has_stored else None)

    def hooks_for(self, binding: Binding, parts: RunParts) -> InvocationHooks | None:
        return None

    def lose_family(self) -> None:
        """A family is taken whole, so all of it stops."""
        for log in dict.fromkeys([self._root or self, self]):
            log._is_lost = True
            log._lose(log._loss())

    def _loss(self) -> Exception:
        """Whoever took the run ends it: as it had decided if that was stored, and otherwise as abandoned."""
        return OverruledError((self._is_decided and self._state.ending) or endings.abandoned())

    # The context's line

    async def join_line(self, on_busy: str, retry: Retry) -> Exception | None:
        async def join() -> None:
            self.has_turn = await self._owner.ledger.join_line(self._spec.key, entry)

        entry = Entry(self.claim, self._spec.id, records.encode(self._progress), self._opening(on_busy))
        error = await retry(join)
        self.is_in_line, self._may_have_claim = error is None, not isinstance(error, endings.REFUSED_STARTS)
        if not self.has_turn:
            self._owner.has_news.set()
        return error

    async def rejoin_line(self, retry: Retry) -> Exception | None:
        async def rejoin() -> None:
            self.has_turn = await self._owner.ledger.rejoin_line(self._spec.key, self.claim)

        await self.stored(None)  # which may be what gives up its old place
        if isinstance(error := await retry(rejoin), ClaimLostError):
            self.lose_family()
            return None
        self.is_in_line = error is None
        if not self.has_turn:
            self._owner.has_news.set()
        return error

    def give_turn(self) -> None:
        self.has_turn = True

    def lose_place(self) -> None:
        self.is_in_line = self.has_turn = False

    async def withdraw(self, retry: Retry) -> None:
        if self._may_have_claim:
            entry = Entry(self.claim, self._spec.id, None)
            if await retry(lambda: self._owner.ledger.append(self._spec.key, (), entry)):
                self._owner.end_later(PendingEnd(self._spec.key, entry, None))

    # Notes for the next write

    def note(self, note: Note, place: int = 0, is_urgent: bool = True) -> int:
        """It is not stored before the event at `place`, or the run's last. Return its number, for `stored`."""
        number = self._journal.add(place or self._state.seq, note)
        if is_urgent and self._state.is_open:
            if _is_followed_at_once(note):
                self._writer.linger()
            self._write_soon()
        return number

    def is_stored(self, number: int) -> bool:
        return self._journal.stored >= number

    async def stored(self, number: int | None) -> None:
        """Wait until this note is stored, or with None all so far, or the run has stopped."""
        journal, state = self._journal, self._state
        if journal.stored < (wanted := journal.made if number is None else number) and state.is_open:
            self._write_soon()
            await self._writer.wait_until(lambda: journal.stored >= wanted or not state.is_open)

    def mark_progress(self) -> None:
        self._journal.add(self._state.seq, None)
        self._write_soon()

    def note_usage(self, usage: Usage, *, is_own: bool) -> None:
        self.note(Spent(usage, is_own))

    def note_traceparent(self, traceparent: str | None) -> None:
        self._progress.traceparent = traceparent

    def note_waiting(self, due: float, time_left: float, holds_turn: bool) -> None:
        seconds = records.wall_clock() + due - self._owner.env.clock()
        self.note(Rested(True, Rest(math.ceil(seconds * 1000) if seconds < _NEVER else None, holds_turn), time_left))
        if not holds_turn:
            self.lose_place()

    def note_awake(self, time_left: float) -> None:
        self.note(Rested(False, Rest(0, True), time_left))

    def note_question(self, question: StoredQuestion, on_answer: Callable[[Answer], None]) -> None:
        """Its answer comes through the store."""
        self._owner.note_question()
        self.note(question)

    def note_closed(self, id: str) -> None:
        self.note(Closed(id))

    def note_all_closed(self, ids: Collection[str]) -> None:
        """The write of the run's end closes them."""

    async def answer_of(self, id: str) -> Answer | None:
        return await self._owner.ledger.answer_of(id)

    def _write_soon(self) -> None:
        self._journal.hasten()
        self._writer.write_soon()

    # Writing

    @property
    def has_unsaved_progress(self) -> bool:
        return self._journal.needs_write

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        state, progress, batch = self._state, self._progress, self._journal.take(through)
        if not events and not self.has_stored:  # a run has no row until it has a durable event
            self._journal.confirm()
            return None
        if progress.deadline is None and state.deadline < math.inf and not progress.is_waiting:
            progress.note_time_left(state.deadline - self._owner.env.clock())
        if through is None and state.phase is Phase.ENDING and state.ending is not None and progress.ending is None:
            route, draft = self._owner.env.prepare_lifecycle(state.ending.payload)
            progress.end(route.name, draft[1], (state.usage, state.own_usage), describe_cause(state.error))
        summary = RunSummary(
            "waiting" if progress.is_waiting else "running", None, self._parent_id, state.usage, state.own_usage
        )
        entry = self._entry(records.encode(progress), None if summary == self._summary else summary, batch)
        if (error := await self._append(events, entry, retry)) is None:
            self._summary, self._is_decided = summary, entry.is_decided
            self._journal.confirm()
            if entry.rest is not None and not entry.rest.holds_turn and self._owner.table.has_lines:
                self._owner.has_news.set()
        return error

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        state = self._state
        assert state.ending is not None
        if self._is_lost:
            return None
        end = msgspec.structs.replace(state.ending.payload, usage=state.usage) if state.usage else state.ending.payload
        summary = summary_of_end(
            end, self._parent_id, state.own_usage, describe_cause(state.error) or self._progress.cause
        )
        is_unsure, error = after_failure and not self.has_stored, None
        if not is_unsure:
            error = await self._append(
                [event], self._entry(None, summary, self._journal.take(None)), retry, is_fenced=not after_failure
            )
            self.has_stored_end = error is None
        if is_unsure or (error and not isinstance(error, OverruledError | ContextExpiredError | ClaimLostError)):
            self._owner.end_later(self._pending_end(event, summary, yields=self._yields_to_cancellation))
            self._owner.has_work.set()
        return error

    def _pending_end(self, event: StoredEvent, summary: RunSummary, *, yields: bool) -> PendingEnd:
        def instead(end: RunCancelled) -> PendingEnd:
            route, draft = self._owner.env.prepare_lifecycle(end := msgspec.structs.replace(end, usage=usage))
            cancelled = msgspec.structs.replace(event, name=route.name, data=draft[1])
            return self._pending_end(cancelled, summary_of_end(end, self._parent_id, own_usage, None), yields=False)

        usage, own_usage, has_asked = self._state.usage, self._state.own_usage, self._progress.has_asked
        entry = Entry(self.claim, self._spec.id, None, summary=summary, unless_cancelled=yields, closes_all=has_asked)
        return PendingEnd(self._spec.key, entry, event, is_unsure=not self.has_stored, instead=instead)

    @property
    def _yields_to_cancellation(self) -> bool:
        """Whether a stored cancellation would replace the run's ending (G25)."""
        state = self._state
        return (
            state.phase is Phase.ENDING and state.ending is not None and type(state.ending.payload) is not RunCancelled
        )

    @property
    def _parent_id(self) -> str | None:
        return None if self._spec.caller is None else self._spec.caller.run_id

    def _entry(self, progress: bytes | None, summary: RunSummary | None, batch: Batch | None) -> Entry:
        opening = None if self.has_stored or self.is_in_line else self._opening("parallel")
        is_decided = progress is None or self._progress.ending is not None
        yields = is_decided and self._yields_to_cancellation
        fields = self.claim, self._spec.id, progress, opening, summary, is_decided, yields and opening is None
        closes_all = progress is None and self._progress.has_asked
        if batch is None or progress is None:  # once the run has ended, there is no rerun to store anything for
            return Entry(*fields, closes_all=closes_all)
        return Entry(*fields, batch.effects, batch.asked, batch.closed, closes_all, batch.rest)

    async def _append(
        self, events: list[StoredEvent], entry: Entry, retry: Retry, *, is_fenced: bool = True
    ) -> Exception | None:
        append, fence = partial(self._append_at, events, entry), self._spec.own_fence
        error = await (fence.write(append, retry) if fence and events and is_fenced else retry(append))
        self.has_stored |= error is None
        if isinstance(error, ClaimLostError):
            error = self._loss()
            self.lose_family()
        return error

    async def _append_at(self, events: list[StoredEvent], entry: Entry, head: str | AnyHead | None = ANY) -> str:
        try:
            return await self._owner.ledger.append(self._spec.key, events, entry, head)
        except CancelledInStoreError as error:
            raise OverruledError(endings.cancelled(str(error))) from None

    def _opening(self, on_busy: str) -> Opening:
        owner, parent = self._owner, None if self._parent is None else self._parent.claim
        start = self._start_record(
            records.StartRecord(
                channels=owner.channels, parent=parent and parent[0], takes_turns=self._spec.takes_turns
            )
        )
        known = owner.network, self.family, owner.id, parent, self.can_recover
        return Opening(*known, records.encode(start), on_busy, None if self._parent is None else self._parent._spec.key)

    def _start_record(self, start: records.StartRecord) -> records.StartRecord:
        return start


def _is_followed_at_once(note: Note) -> bool:
    """Asking, waiting and waking each make several notes, in different tasks."""
    if isinstance(note, EffectRecord):
        return note.kind in ("sleep", "wait")
    return isinstance(note, StoredQuestion) or (isinstance(note, Rested) and not note.is_waiting)
