"""A model's limits on requests. They hold across threads and `trio.run` calls, so Trio's own primitives will not do."""

import math
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

import trio

from m4trix_trio import ArgumentError


class Slots:
    """A semaphore that serves the tasks of any thread in the order in which they came."""

    def __init__(self, count: float) -> None:
        self._free, self._lock = count, threading.Lock()
        self._waiting: OrderedDict[trio.Event, trio.lowlevel.TrioToken] = OrderedDict()

    async def __aenter__(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting[granted := trio.Event()] = trio.lowlevel.current_trio_token()
        try:
            await granted.wait()
        except BaseException:
            with self._lock:
                was_granted = self._waiting.pop(granted, None) is None
            if was_granted:
                self._release()
            raise

    async def __aexit__(self, *error: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._lock:
            while self._waiting:
                granted, token = self._waiting.popitem(last=False)
                with suppress(trio.RunFinishedError):
                    token.run_sync_soon(granted.set)
                    return
            self._free += 1


class Throttle:
    def __init__(self, concurrency: int | None, requests_per_minute: float | None) -> None:
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ArgumentError(f"concurrency must be a whole number of at least 1, not {concurrency!r}.")
        rate = math.inf if requests_per_minute is None else requests_per_minute
        if type(rate) not in (int, float) or not rate > 0:
            raise ArgumentError(f"requests_per_minute must be a number above 0, not {requests_per_minute!r}.")
        self._slots, self._interval = Slots(concurrency or math.inf), 60 / rate
        #: Only the first in line waits for the clock, so a task that gives up has used none of the rate.
        self._first_in_line = Slots(1)
        self._next_start, self._lock = -math.inf, threading.Lock()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        async with self._slots:
            async with self._first_in_line:
                waited_for = -math.inf
                while waited_for < self._next_start:  # a 429 may put it off meanwhile
                    waited_for = self._next_start
                    await trio.sleep(max(0, waited_for - monotonic()))
                self.hold_back(self._interval)
            yield

    def hold_back(self, seconds: float) -> None:
        """Let no request start for so long."""
        with self._lock:
            self._next_start = max(self._next_start, monotonic() + seconds)
