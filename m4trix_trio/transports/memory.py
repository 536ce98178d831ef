"""A transport between the planes of one process."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from .interface import Listener, Message, Transport


class _Subscription:
    def __init__(self, listener: Listener) -> None:
        self.listener: Listener | None = listener
        self.thread = threading.get_ident()
        self.token = trio.lowlevel.current_trio_token()

    def receive(self, message: Message) -> None:
        if self.listener is not None:
            self.listener.receive(message)


class MemoryTransport(Transport):
    """Joins the planes that are given the same instance, in one thread or in several."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subscriptions: dict[tuple[str, str], dict[_Subscription, None]] = {}

    def publish(self, message: Message) -> None:
        for channel in message.event.channels:
            with self._lock:
                subscriptions = tuple(self._subscriptions.get((message.network, channel), ()))
            for subscription in subscriptions:
                if subscription.thread == threading.get_ident():
                    subscription.receive(message)
                else:
                    with suppress(trio.RunFinishedError):
                        subscription.token.run_sync_soon(subscription.receive, message)

    @asynccontextmanager
    async def subscribe(self, network: str, channel: str, listener: Listener) -> AsyncIterator[None]:
        await trio.lowlevel.checkpoint()
        topic, subscription = (network, channel), _Subscription(listener)
        with self._lock:
            self._subscriptions.setdefault(topic, {})[subscription] = None
        try:
            yield
        finally:
            subscription.listener = None
            with self._lock:
                del self._subscriptions[topic][subscription]
                if not self._subscriptions[topic]:
                    del self._subscriptions[topic]
