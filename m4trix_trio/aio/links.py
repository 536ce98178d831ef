"""Pairing an asyncio loop with a Trio run, whichever of the two the program began with.

An asyncio program gets Trio as a guest on its own loop and thread, for as long as anything runs there. A Trio program
gets an asyncio loop in another thread, from its first `aio.call` to the end of its `trio.run`, since pools and
clients belong to the loop that made them.
"""

import asyncio
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from typing import Protocol

import trio

from m4trix_trio import InvocationError

from .threads import end_idle_threads

Callback = Callable[[], object]
Work = Callable[[], Awaitable[None]]


class Link(Protocol):
    """An asyncio loop and a Trio run that can schedule work on each other."""

    loop: asyncio.AbstractEventLoop

    def spawn(self, work: Work, context: Context, then: Callback) -> None:
        """From asyncio, start a Trio task, and call `then` on asyncio's thread when it is over. It must not raise."""

    def on_trio_thread(self, callback: Callback) -> None: ...

    def on_asyncio_thread(self, callback: Callback) -> None: ...

    def schedule(self, callback: Callback) -> None:
        """From Trio, have the asyncio loop itself make this call."""


class _ThisThread(threading.local):
    link: Link | None = None


_TASK_NAME = "m4trix call from asyncio"
_THREAD = _ThisThread()
_TRIO_RUN = trio.lowlevel.RunVar[Link | None]("m4trix asyncio link", default=None)


def link_to_trio() -> Link:
    """The link of the running asyncio loop."""
    if trio.lowlevel.in_trio_task():
        raise InvocationError(
            "This part of m4trix_trio.aio is for asyncio code, and was called on Trio, where agents, tools and hooks "
            "run. Await the Trio API itself there. An aio plane's own is plane.trio."
        )
    loop = asyncio.get_running_loop()
    if _THREAD.link is None or _THREAD.link.loop is not loop:
        _THREAD.link = _Guest(loop)
    return _THREAD.link


def link_to_asyncio() -> Link:
    """The link of the running Trio task."""
    if not trio.lowlevel.in_trio_task():
        raise InvocationError("aio.call is for agents, tools and hooks. In asyncio code, await the function itself.")
    if (link := _TRIO_RUN.get()) is None:
        _TRIO_RUN.set(link := _OwnLoop())
    return link


def check_function(name: str, fn: object) -> None:
    if inspect.iscoroutine(fn):
        fn.close()
        raise InvocationError(f"{name} takes a function and its arguments, as in {name}({fn.__name__}, ...).")


class _Guest:
    """Trio in guest mode. A thread can have one Trio run, so all planes share it, and the last task stops it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tasks = 0
        #: While Trio runs or is stopping, what stops it.
        self._stop: trio.Event | None = None
        self._after_stopping: list[Callback] = []

    def spawn(self, work: Work, context: Context, then: Callback) -> None:
        if self._stop is None:
            self._start()
        elif not self._tasks:
            self._after_stopping.append(partial(self.spawn, work, context, then))
            return
        self._tasks += 1
        trio.lowlevel.spawn_system_task(self._run, work, then, name=_TASK_NAME, context=context)

    def on_trio_thread(self, callback: Callback) -> None:
        callback()

    on_asyncio_thread = on_trio_thread

    def schedule(self, callback: Callback) -> None:
        self.loop.call_soon(callback)

    def _start(self) -> None:
        stop, on_interrupt, context = trio.Event(), signal.getsignal(signal.SIGINT), Context()
        trio.lowlevel.start_guest_run(
            stop.wait,
            run_sync_soon_threadsafe=partial(self.loop.call_soon_threadsafe, context=context),
            run_sync_soon_not_threadsafe=partial(self.loop.call_soon, context=context),
            done_callback=lambda _: end_idle_threads(self.loop, then=self._stopped),
            host_uses_signal_set_wakeup_fd=True,
        )
        if signal.getsignal(signal.SIGINT) is not on_interrupt:  # Ctrl-C stays the host's business
            signal.signal(signal.SIGINT, on_interrupt)
        _TRIO_RUN.set(self)
        self._stop = stop

    async def _run(self, work: Work, then: Callback) -> None:
        await work()
        self._tasks -= 1
        if self._tasks:
            then()
        else:  # the last caller goes on only when nothing of Trio is left
            assert self._stop is not None
            self._after_stopping.append(then)
            self._stop.set()

    def _stopped(self) -> None:
        callbacks, self._after_stopping, self._stop = self._after_stopping, [], None
        for callback in callbacks:
            callback()


class _OwnLoop:
    """An asyncio loop in a thread of ours, for a program that runs on Trio."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._token = trio.lowlevel.current_trio_token()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="m4trix asyncio loop", daemon=True)
        self._thread.start()
        trio.lowlevel.spawn_system_task(self._close_with_trio, name="m4trix asyncio loop")

    def spawn(self, work: Work, context: Context, then: Callback) -> None:
        async def run() -> None:
            await work()
            self.schedule(then)

        self.on_trio_thread(partial(trio.lowlevel.spawn_system_task, run, name=_TASK_NAME, context=context))

    def on_trio_thread(self, callback: Callback) -> None:
        self._token.run_sync_soon(callback)

    def schedule(self, callback: Callback) -> None:
        self.loop.call_soon_threadsafe(callback)

    on_asyncio_thread = schedule

    def _serve(self) -> None:
        _THREAD.link = self
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._stop.wait())

    async def _close_with_trio(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            self.schedule(self._stop.set)
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._thread.join)
