"""How a batch of a run's events is stored: plainly, or behind a session's fence. Recovery has a third way."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ...core.envelope import StoredEvent
from ...core.errors import DuplicateRunError, FencedError
from ...stores import Store, StoreKey

#: Makes a call of the store, with the writer's attempts and deadlines. Returns the error if it failed for good.
Retry = Callable[[Callable[[], Awaitable[object]]], Awaitable[Exception | None]]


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


class PlainLog:
    has_unsaved_progress = False

    def __init__(self, store: Store, key: StoreKey) -> None:
        self.has_stored = False
        self._store = store
        self._key = key

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        if not events:
            return None
        error = await retry(lambda: self._append(events))
        self.has_stored |= error is None
        return error

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        """If the store has lost all of a run's events, it is not given the run's end alone."""
        return None if after_failure and not self.has_stored else await self.write([event], None, retry)

    def _append(self, events: list[StoredEvent]) -> Awaitable[object]:
        return self._store.append(self._key, events, new_run=not self.has_stored)


class Fence:
    """Where a session last knew its context to end. Each append names that, and the store checks it."""

    def __init__(self, key: StoreKey, head: str | None) -> None:
        self.key = key
        self._head = head
        self._lock = trio.StrictFIFOLock()
        self._is_broken = False

    async def append(self, store: Store, events: list[StoredEvent], new_run: bool) -> None:
        self._head = await store.append(self.key, events, expected_head=self._head, new_run=new_run)

    async def guard(self, write: Callable[[], Awaitable[Exception | None]]) -> Exception | None:
        """One write at a time makes all its attempts. If one fails for good, the end is unknown and no more go."""
        with trio.CancelScope(shield=True):
            await self._lock.acquire()
        try:
            if self._is_broken:
                return FencedError(
                    f"This session of context {self.key.context_id!r} was fenced or lost a write, and writes no more. "
                    "Open the session again."
                )
            error = await write()
            # A used run id is a clear answer that nothing was written, so the end is still known.
            self._is_broken = error is not None and not isinstance(error, DuplicateRunError)
            return error
        finally:
            self._lock.release()


class FencedLog(PlainLog):
    def __init__(self, store: Store, fence: Fence) -> None:
        super().__init__(store, fence.key)
        self._fence = fence

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        write = super().write
        return await self._fence.guard(lambda: write(events, through, retry)) if events else None

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        return None if after_failure else await self.write([event], None, retry)

    def _append(self, events: list[StoredEvent]) -> Awaitable[object]:
        return self._fence.append(self._store, events, not self.has_stored)
