"""The log of a run on a SQL store. Each write has the run's events, its claim and its row, behind its fencing token."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import msgspec

from ...core.envelope import StoredEvent
from ...core.errors import ContextExpiredError
from ...core.lifecycle import RunCancelled
from ...stores import ANY, AnyHead
from ...stores.ledger import CancelledInStoreError, ClaimLostError, Entry, Opening
from ...stores.run_info import RunSummary
from ...wiring.setup import Binding
from ..run import endings
from ..run.environment import RunSpec
from ..run.hooks import InvocationHooks
from ..run.logs import OverruledError, Retry
from ..run.parts import RunParts
from ..run.state import Phase, RunState
from ..run.summary import describe_cause, summary_of_end
from . import records
from .owner import Owner, PendingEnd
from .records import Progress


class ClaimLog:
    """As it is, for a run that ends if its plane dies. `RecoveryLog` adds what another plane needs to go on."""

    can_recover = False

    def __init__(self, owner: Owner, spec: RunSpec, parent: ClaimLog | None = None) -> None:
        self.claim = (spec.token, 0)
        self.has_stored = self.is_in_line = self.has_turn = self.has_stored_end = False
        self._owner, self._spec, self._parent = owner, spec, parent
        #: The log of the first ancestor, whose token names the family.
        self._root: ClaimLog | None = None if parent is None else parent._root or parent
        self._progress = Progress()
        self._is_marked = self._is_decided = self._is_lost = self._may_have_claim = False
        #: What the run's row said after the last write.
        self._summary: RunSummary | None = None

    @property
    def family(self) -> str:
        return (self._root or self).claim[0]

    def attach(self, state: RunState, stop: Callable[[str], None], lose: Callable[[Exception], None]) -> None:
        self._state, self._stop, self._lose = state, stop, lose

    def close(self) -> None:
        if self._state.is_leaving and self._parent is None:
            self._owner.release_later(self.claim)
        del self._stop, self._lose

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

    def give_turn(self) -> None:
        self.has_turn = True

    def lose_place(self) -> None:
        self.is_in_line = self.has_turn = False

    async def withdraw(self, retry: Retry) -> None:
        if self._may_have_claim:
            entry = Entry(self.claim, self._spec.id, None)
            if await retry(lambda: self._owner.ledger.append(self._spec.key, (), entry)):
                self._owner.end_later(PendingEnd(self._spec.key, entry, None))

    # Writing

    @property
    def has_unsaved_progress(self) -> bool:
        return self._is_marked

    def mark_progress(self) -> None:
        self._is_marked = True

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        self._is_marked = False
        self._progress.usage = self._state.usage
        return await self._write(events, through, retry)

    async def _write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        state, progress = self._state, self._progress
        if not events and not self.has_stored:  # a run has no row until it has a durable event
            return None
        progress.own_usage = state.own_usage
        if through is None and state.phase is Phase.ENDING and state.ending is not None and progress.ending is None:
            route, draft = self._owner.env.prepare_lifecycle(state.ending.payload)
            progress.end(route.name, draft[1], state.usage, describe_cause(state.error))
        summary = RunSummary("running", None, self._parent_id, state.usage, state.own_usage)
        entry = self._entry(records.encode(progress), None if summary == self._summary else summary)
        if (error := await self._append(events, entry, retry)) is None:
            self._summary, self._is_decided = summary, entry.is_decided
        return error

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        state, key = self._state, self._spec.key
        assert state.ending is not None
        if self._is_lost:
            return None
        end = msgspec.structs.replace(state.ending.payload, usage=state.usage) if state.usage else state.ending.payload
        summary = summary_of_end(
            end, self._parent_id, state.own_usage, describe_cause(state.error) or self._progress.cause
        )
        is_unsure, error = after_failure and not self.has_stored, None
        if not is_unsure:
            error = await self._append([event], self._entry(None, summary), retry, is_fenced=not after_failure)
            self.has_stored_end = error is None
        if is_unsure or (error and not isinstance(error, OverruledError | ContextExpiredError | ClaimLostError)):
            entry = Entry(self.claim, self._spec.id, None, summary=summary)
            self._owner.end_later(PendingEnd(key, entry, event, is_unsure=not self.has_stored))
            self._owner.has_work.set()
        return error

    @property
    def _parent_id(self) -> str | None:
        return None if self._spec.caller is None else self._spec.caller.run_id

    def _entry(self, progress: bytes | None, summary: RunSummary | None) -> Entry:
        state, opening = self._state, None if self.has_stored or self.is_in_line else self._opening("parallel")
        is_decided = progress is None or self._progress.ending is not None
        yields = is_decided and state.phase is Phase.ENDING and type(state.ending.payload) is not RunCancelled  # type: ignore[union-attr]
        return Entry(self.claim, self._spec.id, progress, opening, summary, is_decided, yields and opening is None)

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
        start = self._start_record(records.StartRecord(channels=owner.channels, parent=parent and parent[0]))
        return Opening(owner.network, self.family, owner.id, parent, self.can_recover, records.encode(start), on_busy)

    def _start_record(self, start: records.StartRecord) -> records.StartRecord:
        return start
