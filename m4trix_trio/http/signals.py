"""Learning that an asyncio server has been told to stop.

Such a server waits for its open responses before it tells the app, and a stream may stay open for minutes. So the
app listens to the same signals: its handler goes in front of the server's, and calls that one too.
"""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

_listeners: dict[Callable[[], object], asyncio.AbstractEventLoop] = {}
_server_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
#: The signals that have come since there were last no listeners. A server still takes requests for a moment after one.
_received: set[int] = set()


def _on_signal(number: int, frame: FrameType | None) -> None:
    _received.add(number)
    for listener, loop in list(_listeners.items()):
        loop.call_soon_threadsafe(listener)
    _server_handlers[number](number, frame)


@contextmanager
def on_stop_signal(listener: Callable[[], object]) -> Iterator[None]:
    """Inside the block, SIGTERM and Ctrl-C also call the listener, on the running loop.

    A signal that no server handles is left alone, since it stops the program by itself.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _listeners:
        _received.clear()
        for number in signal.SIGINT, signal.SIGTERM:
            handler = signal.getsignal(number)
            if callable(handler) and handler not in (signal.default_int_handler, _on_signal):
                _server_handlers[number] = handler
                signal.signal(number, _on_signal)
    _listeners[listener] = asyncio.get_running_loop()
    try:
        if _received:
            listener()
        yield
    finally:
        del _listeners[listener]
        if not _listeners:
            for handled, previous in _server_handlers.items():
                if signal.getsignal(handled) is _on_signal:
                    signal.signal(handled, previous)


@asynccontextmanager
async def after_stop_signal(action: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run the action beside the block, from the first such signal. Leaving the block cancels it."""
    signalled = asyncio.Event()

    async def wait_and_act() -> None:
        await signalled.wait()
        await action()

    task = asyncio.create_task(wait_and_act())
    try:
        with on_stop_signal(signalled.set):
            yield
    finally:
        task.cancel()
        await asyncio.wait([task])
