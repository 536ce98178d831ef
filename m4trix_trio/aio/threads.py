"""Ending the worker threads that a guest run of Trio has used.

Trio keeps an idle worker for ten seconds, and has no public way to end it sooner. A host that has left its last block
should find no thread of ours, so this module, and no other, uses Trio's private thread cache.
"""

import asyncio
import threading
from collections.abc import Callable

import trio
from trio._core import _thread_cache

_IDLE_SECONDS = _thread_cache.IDLE_TIMEOUT
_POLL_SECONDS = 0.001
#: A Trio run in another thread may take one of the workers meanwhile, and that worker is then not waited for.
_PATIENCE_SECONDS = 1.0


def end_idle_threads(loop: asyncio.AbstractEventLoop, then: Callable[[], None]) -> None:
    """Give each idle worker an empty job, after which it finds that its time to idle is up."""
    threads = [worker._thread for worker in list(_thread_cache.THREAD_CACHE._idle_workers)]
    all_have_jobs, deadline = threading.Event(), loop.time() + _PATIENCE_SECONDS
    _thread_cache.IDLE_TIMEOUT = 0
    for _ in threads:
        trio.lowlevel.start_thread_soon(all_have_jobs.wait, lambda _: None)
    all_have_jobs.set()

    def poll() -> None:
        if any(thread.is_alive() for thread in threads) and loop.time() < deadline:
            loop.call_later(_POLL_SECONDS, poll)
        else:
            _thread_cache.IDLE_TIMEOUT = _IDLE_SECONDS
            then()

    poll()
