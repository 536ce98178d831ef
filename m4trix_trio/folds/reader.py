"""One fold's state in one context or run, kept up with history.

A context's state is that of its newest usable checkpoint, or the initial one, with every event after the
checkpoint's cursor folded in. A warm read may go on from where the last one stopped only while that still
holds: a reset, or a checkpoint that it has not weighed, makes it start again. So a warm read equals a cold one.

`_cursor` is None whenever the working state cannot be trusted, as it cannot in the middle of a page.
"""

from collections.abc import Sequence
from typing import Any, Literal

import trio

from ..core.envelope import StoredEvent
from ..core.errors import FoldReadError
from ..core.scheduling import Pacer, pacing_clock
from ..observe.observer import Observer
from ..stores import START, Store, StoreKey
from .checkpoints import checkpoint_name, decode_checkpoint
from .fold import Fold, Report

PAGE_EVENTS = 1000
MAX_REBASES = 100


class FoldReader:
    def __init__(
        self, fold: Fold[Any], store: Store, key: StoreKey, run_id: str, report: Report, observer: Observer | None
    ) -> None:
        self._fold = fold
        self._store = store
        self._key = key
        self._run_id = run_id if fold.scope == "run" else None
        self._report = report
        self._observer = observer
        self._checkpoint_name = checkpoint_name(fold)
        self._names = [*fold.specs, self._checkpoint_name] if fold.can_compact else list(fold.specs)
        self._lock = trio.StrictFIFOLock()
        self._working: Any = None
        self._cursor: str | None = None
        #: The newest checkpoint when the state was restored, until the fold has gone past it.
        self._weighed: str | None = None
        #: The events of a run that were folded already, though they may lie past the cursor.
        self._ahead: set[str] = set()
        #: How the last read began, and how many events it folded.
        self._start: Literal["cold", "warm", "reset"] = "cold"
        self._folded = 0

    async def read(self) -> tuple[Any, str]:
        """Return the state for one reader, and the cursor that it stands at."""
        async with self._lock:
            self._start, self._folded = "cold" if self._cursor is None else "warm", 0
            for _ in range(MAX_REBASES):
                if restored := self._cursor is None:
                    await (self._restore() if self._run_id is None else self._read_run(self._run_id))
                if (cursor := await self._catch_up(restored)) is not None:
                    if self._observer is not None:
                        self._observer.measure(
                            "m4trix.fold.read.events", self._folded, fold=self._fold.name, start=self._start
                        )
                    return self._fold.snapshot(self._working), cursor
                self._cursor = None
        raise FoldReadError(
            f'Fold "{self._fold.name}" had to start again {MAX_REBASES} times in one read. The store\'s pages do not '
            "follow its cursors: check it with run_store_contract."
        )

    async def _catch_up(self, restored: bool) -> str | None:
        """Return the new cursor, or None if the state must be made again.

        If this read has `restored` the state, a newer checkpoint came after the read began. So it stops just
        before that one, and frequent compaction cannot keep it from ever finishing.
        """
        limit, is_last = PAGE_EVENTS, False
        # START is a cursor of every history, so a checkpoint must not be made from it.
        head = (await self._store.read_context(self._key, limit=1)).head if self._cursor == START else None
        while limit:
            cursor = self._cursor
            page = await self._store.read_context(self._key, after=cursor, names=self._names, limit=limit)
            if page.reset:
                self._start = "reset"
                return None
            if (known := self._before_new_checkpoint(page.events)) < len(page.events):
                if not restored or is_last:
                    return None
                limit, is_last = known, True
                continue
            if any(event.name == self._checkpoint_name and event.event_id == self._weighed for event in page.events):
                self._weighed = None
            await self._apply(page.events)
            self._cursor = page.head or (head if cursor == START and head else cursor)
            if is_last or len(page.events) < limit:
                break
        self._ahead.clear()
        return self._cursor if self._weighed is None else None

    def _before_new_checkpoint(self, events: Sequence[StoredEvent]) -> int:
        weighed = self._weighed
        for index, event in enumerate(events):
            if event.name == self._checkpoint_name:
                if weighed is None:
                    return index
                if event.event_id == weighed:
                    weighed = None
        return len(events)

    async def _apply(self, events: Sequence[StoredEvent]) -> None:
        self._cursor = None
        fold, run_id, ahead, pacer = self._fold, self._run_id, self._ahead, Pacer(pacing_clock())
        for event in events:
            if event.name not in fold.specs:
                continue
            if run_id is not None and (event.stamp.run_id != run_id or (ahead and event.event_id in ahead)):
                continue
            self._working = fold.apply(self._working, event, self._report)
            self._folded += 1
            if pacer.due():
                await pacer.pause()

    async def _restore(self) -> None:
        fold, names, before = self._fold, [self._checkpoint_name], None
        self._weighed = None
        while fold.can_compact:
            page = await self._store.read_context(self._key, names=names, limit=1, before=before)
            if not page.events:
                break
            self._weighed = self._weighed or page.events[0].event_id
            if (restored := decode_checkpoint(fold, page.events[0])) is None:
                why = "it no longer decodes, so the state is rebuilt from older events"
                self._report(page.events[0], "checkpoint", why)
            else:
                # A cursor of this history has at least the checkpoint itself after it.
                probe = await self._store.read_context(self._key, names=names, limit=1, after=restored[0])
                if probe.events and not probe.reset:
                    self._working, self._cursor = fold.resume(restored[1]), restored[0]
                    return
            if (before := page.cursor) is None:
                break
        self._working, self._cursor = fold.begin(), START

    async def _read_run(self, run_id: str) -> None:
        """The run's events so far, without reading the rest of a long context."""
        head = (await self._store.read_context(self._key, limit=1)).head
        events = [event for event in await self._store.read_run(self._key, run_id) if event.name in self._fold.specs]
        self._working, self._ahead = self._fold.begin(), set()
        await self._apply(events)
        self._ahead, self._cursor = {event.event_id for event in events}, head or START
