"""What a transport must do. `m4trix_trio.testing.run_transport_contract` holds an implementation to it."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from ..core.envelope import StoredEvent


class Message(msgspec.Struct, frozen=True, gc=False):
    """An event on its way from the plane `sender` to the other planes of `network`.

    It is in its stored form even if it is transient, so secrets are already redacted.
    """

    network: str
    sender: str
    event: StoredEvent


class Listener(Protocol):
    """Gets a subscription's messages, in the subscriber's Trio thread. Neither method waits or raises."""

    def receive(self, message: Message) -> None:
        """Take the next message."""

    def fail(self, error: Exception) -> None:
        """Learn that a message was lost. Nothing follows."""


class Transport(ABC):
    """Carries events between planes. Mailboxes, replies, limits and endings stay in each run's own plane."""

    @abstractmethod
    def publish(self, message: Message) -> None:
        """Send to the subscribers of each of the event's channels. It buffers, and never waits."""

    @abstractmethod
    def subscribe(self, network: str, channel: str, listener: Listener) -> AbstractAsyncContextManager[object]:
        """While the block is open, pass on each later message of this channel once, in its sender's order."""
