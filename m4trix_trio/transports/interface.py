"""What a transport must do. `m4trix_trio.testing.run_transport_contract` holds an implementation to it."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

import msgspec
from typing_extensions import TypeVar

from ..core.envelope import StoredEvent


class Message(msgspec.Struct, frozen=True, gc=False):
    """An event on its way from the plane `sender` to the other planes of `network`.

    It is in its stored form even if it is transient, so secrets are already redacted.
    """

    network: str
    sender: str
    event: StoredEvent


T_contra = TypeVar("T_contra", contravariant=True, default=Message)


class Listener(Protocol[T_contra]):
    """Gets a subscription's messages, in the subscriber's Trio thread. Neither method waits or raises."""

    def receive(self, message: T_contra) -> None:
        """Take the next message."""

    def fail(self, error: Exception) -> None:
        """Learn that a message was lost. Nothing follows."""


class Transport(ABC):
    """Carries events between planes. Mailboxes, replies, limits and endings stay in each run's own plane."""

    #: Other programs may share what it runs on, so only a network with a `name` may use it.
    needs_name = False

    @abstractmethod
    def publish(self, message: Message) -> None:
        """Send to the subscribers of each of the event's channels. It buffers, and never waits."""

    @abstractmethod
    def subscribe(self, network: str, channel: str, listener: Listener) -> AbstractAsyncContextManager[object]:
        """While the block is open, pass on each later message of this channel once, in its sender's order."""


@runtime_checkable
class Relay(Protocol):
    """What a transport adds so that a plane can read, publish into and cancel the runs of another."""

    def send(self, network: str, address: str, data: bytes) -> None:
        """Send to all who listen at an address. It buffers, and never waits."""

    def listen(self, network: str, address: str, listener: Listener[bytes]) -> AbstractAsyncContextManager[object]:
        """As `Transport.subscribe`, for what is sent to an address."""
