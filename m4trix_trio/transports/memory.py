"""A transport between the planes of one process."""

import threading
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import trio

from .interface import Listener, Message, Transport

_Topic = tuple[str, str, str]


class _Subscription:
    def __init__(self, listener: Listener[Any]) -> None:
        self.listener: Listener[Any] | None = listener
        self.thread = threading.get_ident()
        self.token = trio.lowlevel.current_trio_token()

    def receive(self, message: object) -> None:
        if self.listener is not None:
            self.listener.receive(message)


class MemoryTransport(Transport):
    """Joins the planes that are given the same instance, in one thread or in several. It is a `Relay` too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subscriptions: dict[_Topic, dict[_Subscription, None]] = {}

    def publish(self, message: Message) -> None:
        for channel in message.event.channels:
            self._pass_on((message.network, "channel", channel), message)

    def subscribe(self, network: str, channel: str, listener: Listener[Message]) -> AbstractAsyncContextManager[None]:
        return self._subscribed((network, "channel", channel), listener)

    def send(self, network: str, address: str, data: bytes) -> None:
        """`Relay.send`, within this process."""
        self._pass_on((network, "address", address), data)

    def listen(self, network: str, address: str, listener: Listener[bytes]) -> AbstractAsyncContextManager[None]:
        """`Relay.listen`, within this process."""
        return self._subscribed((network, "address", address), listener)

    def _pass_on(self, topic: _Topic, message: object) -> None:
        with self._lock:
            subscriptions = tuple(self._subscriptions.get(topic, ()))
        for subscription in subscriptions:
            if subscription.thread == threading.get_ident():
                subscription.receive(message)
            else:
                with suppress(trio.RunFinishedError):
                    subscription.token.run_sync_soon(subscription.receive, message)

    @asynccontextmanager
    async def _subscribed(self, topic: _Topic, listener: Listener[Any]) -> AsyncIterator[None]:
        await trio.lowlevel.checkpoint()
        subscription = _Subscription(listener)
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
