"""How a batch of a run's events is stored: plainly, or behind a session's fence. A SQL store has a log of its own."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ...core.envelope import StoredEvent
from ...core.errors import DuplicateRunError, FencedError, M4trixError
from ...core.lifecycle import RUN_END_NAMES
from ...stores import START, AnyHead, Store, StoreKey
from .endings import Ending

#: Makes a call of the store, with the writer's attempts and deadlines. Returns the error if it failed for good.
Retry = Callable[[Callable[[], Awaitable[object]]], Awaitable[Exception | None]]
#: Appends a batch if the context ends at this head, and returns the new head.
AppendAt = Callable[[str | AnyHead | None], Awaitable[str]]


class OverruledError(M4trixError):
    """A write was refused because the store has another ending for the run."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class RunLog(Protocol):
    """Its writes return their error, if they have one."""

    #: Whether the store has acknowledged any event of the run.
    has_stored: bool

    @property
    def has_unsaved_progress(self) -> bool:
        """Whether it has something of its own to write, even with no event."""

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        """`through` is the place that the batch reaches, or None if it has all that the run has admitted."""

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None: ...


class Fence:
    """Where a session last knew its context to end. Each append names that, and the store checks it."""

    def __init__(self, store: Store, key: StoreKey, head: str | None) -> None:
        self.key = key
        self._store = store
        self._head = head
        self._lock = trio.StrictFIFOLock()
        self._is_broken = False

    async def write(self, append: AppendAt, retry: Retry) -> Exception | None:
        """One write at a time makes all its attempts. If one fails for good, the end is unknown and no more go."""
        with trio.CancelScope(shield=True):
            await self._lock.acquire()
        try:
            if self._is_broken:
                return FencedError(
                    f"This session of context {self.key.context_id!r} was fenced or lost a write, and writes no more. "
                    "Open the session again."
                )
            error = await retry(lambda: self._append(append))
            # These are clear answers that nothing was written, so the end is still known.
            self._is_broken = error is not None and not isinstance(error, DuplicateRunError | OverruledError)
            return error
        finally:
            self._lock.release()

    async def _append(self, append: AppendAt) -> None:
        """The end of an earlier run, which is written late if its process died, does not fence a session."""
        try:
            self._head = await append(self._head)
        except FencedError:
            since = await self._store.read_context(self.key, after=self._head or START, limit=100)
            if since.reset or not since.events or any(event.name not in RUN_END_NAMES for event in since.events):
                raise
            self._head = await append(since.head)


class PlainLog:
    has_unsaved_progress = False

    def __init__(self, store: Store, key: StoreKey, fence: Fence | None) -> None:
        self.has_stored = False
        self._store = store
        self._key = key
        self._fence = fence

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        if not events:
            return None
        store, key, is_new = self._store, self._key, not self.has_stored
        if self._fence is None:
            error = await retry(lambda: store.append(key, events, new_run=is_new))
        else:
            error = await self._fence.write(
                lambda at: store.append(key, events, expected_head=at, new_run=is_new), retry
            )
        self.has_stored |= error is None
        return error

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        """If the store has lost all of a run's events, it is not given the run's end alone."""
        if after_failure and (self._fence is not None or not self.has_stored):
            return None
        return await self.write([event], None, retry)
