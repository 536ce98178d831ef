"""Keeping a subscriber's events whole and in order while runs change owners.

The transport keeps one sender's order, so only a change of owner can upset a run's. Each owner numbers its events from
a higher multiple of `PLACES_PER_OWNER`, so an event's place shows such a change. What must stay true:

- Of each run, only an event with a higher place than the last is passed on. That drops what a thawed owner sends late.
- Before a new owner's first event, what the earlier owners stored and never sent is read from history and passed on.
- A run that goes quiet is looked up, since its owner may have stored its end and died before sending it.
- Memory is bounded. Where forgetting a run could cost a hole or a repeat, the subscriber gets an error instead.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from ..core.envelope import PLACES_PER_OWNER, Envelope, Meta, StoredEvent, now_ms, place_of, token_of
from ..core.errors import SubscriberOverflowError
from ..core.lifecycle import RUN_END_NAMES, RunFailed
from ..core.principal import Principal
from ..core.scheduling import Wakeup
from ..folds.checkpoints import is_fold_checkpoint
from ..stores import Store, StoreKey
from ..stores.ledger import RunKey
from ..stores.run_pages import read_run_page
from ..wiring.routes import Routes
from .lookout import Lookout
from .run.readers import MAX_BEHIND_BYTES, MAX_BEHIND_EVENTS, Reader

REMEMBERED_RUNS = 100_000
#: Quiet runs are looked up this often, or less often if that would be more than `QUIET_RUNS_A_SECOND`.
QUIET_SECONDS, QUIET_RUNS_A_SECOND = 5.0, 1000
PAGE_EVENTS = 64


class _Passed:
    """The last event of one run that was passed on. `time` is in milliseconds."""

    __slots__ = ("has_ended", "is_quiet", "place", "stamp", "time")

    def __init__(self, stamp: Meta, place: int, time: int, has_ended: bool) -> None:
        self.stamp, self.place, self.time, self.has_ended = stamp, place, time, has_ended
        self.is_quiet = False


class OrderingReader(Reader):
    """Stands before a subscriber's reader. Its own buffer has what comes in while history is being read."""

    def __init__(
        self, clock: Callable[[], float], reader: Reader, routes: Routes, store: Store, lookout: Lookout
    ) -> None:
        super().__init__(clock, reader.channel)
        self._reader, self._routes, self._store, self._lookout = reader, routes, store, lookout
        #: By token, the least recent first.
        self._passed: OrderedDict[str, _Passed] = OrderedDict()
        self._subscribed_at = now_ms()
        #: No event of a run that has been forgotten was later than this.
        self._forgotten_until = 0
        self._is_holding = False
        self._has_work = Wakeup()
        self._life = trio.CancelScope()
        lookout.start_soon(self._serve, "m4trix subscriber")

    def push(self, envelope: Envelope[Any]) -> None:
        if not self._open:
            return
        token, place, time = _position(envelope)
        if self._is_holding or self._may_follow_a_hole(envelope, token, place, time):
            self._is_holding = True
            super().push(envelope)
            self._has_work.set()
        else:
            self._pass_on(envelope, token, place, time)

    def finish(self, error: Exception | None = None) -> None:
        super().finish(error)
        if not self._is_holding:
            self._life.cancel()
            self._reader.finish(self._error)

    def leave(self) -> None:
        self._is_holding = False
        super().leave()
        self._reader.leave()

    def _may_follow_a_hole(self, envelope: Envelope[Any], token: str, place: int, time: int) -> bool:
        passed = self._passed.get(token)
        if passed is None and time <= self._forgotten_until:
            return True
        if place // PLACES_PER_OWNER > (0 if passed is None else passed.place // PLACES_PER_OWNER):
            return True
        # A write that seemed to fail may have been stored, and its events were never sent.
        return type(envelope.payload) is RunFailed and envelope.payload.error.kind == "store-error"

    def _pass_on(self, envelope: Envelope[Any], token: str, place: int, time: int, *, was_sent: bool = True) -> None:
        passed = self._passed.get(token)
        if passed is not None and place <= passed.place:
            return
        has_ended = envelope.name in RUN_END_NAMES
        if has_ended and was_sent and place < PLACES_PER_OWNER:  # its only owner has nothing more to send
            self._passed.pop(token, None)
        else:
            self._passed[token] = _Passed(envelope.stamp, place, time, has_ended)
            self._passed.move_to_end(token)
            if len(self._passed) > REMEMBERED_RUNS:
                self._forgotten_until = max(self._forgotten_until, self._passed.popitem(last=False)[1].time)
        self._reader.push(envelope)

    async def _serve(self) -> None:
        next_look = trio.current_time() + QUIET_SECONDS
        try:
            with self._life:
                while self._open or self._buffer:
                    await self._has_work.wait(max(next_look - trio.current_time(), 0))
                    await self._pass_on_held()
                    if self._open and trio.current_time() >= next_look:
                        quiet = await self._end_quiet_runs()
                        next_look = trio.current_time() + max(QUIET_SECONDS, quiet / QUIET_RUNS_A_SECOND)
        except Exception as error:
            self._reader.finish(error)
        finally:
            self._buffer.clear()
            self._is_holding = False
            self.finish()

    async def _pass_on_held(self) -> None:
        while self._buffer:
            envelope = self._buffer.popleft()
            token, place, time = _position(envelope)
            if self._may_follow_a_hole(envelope, token, place, time):
                if token not in self._passed and time <= self._forgotten_until:
                    raise _forgotten(envelope.stamp)
                self._pass_on_stored(await self._missed(envelope.stamp, token), before=place)
            self._pass_on(envelope, token, place, time)
        self._is_holding = False

    async def _end_quiet_runs(self) -> int:
        """Pass on the rest of each run that has ended unheard. Return how many runs were looked up."""
        quiet: dict[RunKey, tuple[str, _Passed]] = {}
        for token, passed in self._passed.items():
            if passed.is_quiet and not passed.has_ended:
                quiet[_key_of(passed.stamp), passed.stamp.run_id] = token, passed
            passed.is_quiet = True
        unfinished = None
        with suppress(Exception):  # the store is down, so they are looked up again next time
            unfinished = await self._lookout.glance(quiet) if quiet else None
        for run, (token, passed) in quiet.items():
            if unfinished is not None and run not in unfinished and self._passed.get(token) is passed:
                missed = await self._missed(passed.stamp, token)
                # With no end in history, it was deleted or its plane keeps no claims. It is not looked up again.
                passed.has_ended = True
                self._pass_on_stored(missed, before=float("inf"))
        return len(quiet)

    async def _missed(self, stamp: Meta, token: str) -> list[StoredEvent]:
        """The run's stored events since the last that was passed on, or else since the subscription, newest first."""
        passed, forgotten_until, key = self._passed.get(token), self._forgotten_until, _key_of(stamp)
        missed: list[StoredEvent] = []
        after, size = None, 0
        while page := await self._lookout.in_time(
            read_run_page(self._store, key, stamp.run_id, after=after, limit=PAGE_EVENTS, backward=True)
        ):
            for event in page:
                its_token, place, time = _position(event)
                if its_token != token or (place <= passed.place if passed else time < self._subscribed_at):
                    return missed
                if self.channel in event.channels and not is_fold_checkpoint(event):
                    if passed is None and time <= forgotten_until:
                        raise _forgotten(stamp)
                    missed.append(event)
                    size += len(event.data)
            if len(missed) > MAX_BEHIND_EVENTS or size > MAX_BEHIND_BYTES:
                raise SubscriberOverflowError(
                    f"The subscriber missed more of run {stamp.run_id!r} than it can hold, since the run's plane "
                    "stopped. Read that run's history, and subscribe again."
                )
            after = page[-1].event_id
        return missed

    def _pass_on_stored(self, newest_first: list[StoredEvent], before: float) -> None:
        for event in reversed(newest_first):
            token, place, time = _position(event)
            if place < before:
                self._pass_on(self._routes.decode(event), token, place, time, was_sent=False)


def _position(event: Envelope[Any] | StoredEvent) -> tuple[str, int, int]:
    """Its run's token, its place, and its time in milliseconds."""
    if event.seq:
        return event.stamp.event_id, event.seq, int(event.time * 1000)
    return token_of(event.event_id), place_of(event.event_id), event.meta.ts


def _key_of(stamp: Meta) -> StoreKey:
    return StoreKey.of(stamp.context_id, None if stamp.principal_id is None else Principal(stamp.principal_id))


def _forgotten(stamp: Meta) -> SubscriberOverflowError:
    return SubscriberOverflowError(
        f"A subscriber keeps its place in the last {REMEMBERED_RUNS:,} runs, and run {stamp.run_id!r} is older, so its "
        "events might be missed or repeated. Read that run's history, and subscribe again."
    )
