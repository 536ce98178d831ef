"""An event with its circumstances: typed for receivers, and as JSON for stores and transports."""

import os
import time
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

import msgspec

from .codec import Copier, issue_from, to_json
from .errors import ArgumentError, EventValidationError
from .events import EventSpec, spec_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def new_id() -> str:
    """128 random bits, which nobody can guess."""
    return os.urandom(16).hex()


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Meta(msgspec.Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """Where an event stands. `ts` is in milliseconds since the epoch."""

    run_id: str
    context_id: str
    event_id: str
    ts: int
    depth: int
    causation_id: str | None = None
    correlation_id: str | None = None
    principal_id: str | None = None
    agent_id: str | None = None


class _Wire(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    meta: Meta
    payload: msgspec.Raw
    channels: tuple[str, ...] | None = None


_decode_wire = msgspec.json.Decoder(_Wire).decode


class Envelope(msgspec.Struct, Generic[T_co], frozen=True, eq=False):
    """An event as agents and readers get it: `name`, `meta` and the typed `payload`.

    `data` is the payload's JSON. `copier` and `seq`, the place in the run's order, are the runtime's.
    """

    name: str
    meta: Meta
    payload: T_co
    data: bytes
    copier: Copier | None = None
    seq: int = 0

    def to_json(self) -> bytes:
        """Return `{"name", "meta", "payload"}` as one line of UTF-8."""
        return to_json(_Wire(self.name, self.meta, msgspec.Raw(self.data)))

    def copy(self, spec: EventSpec | None = None) -> "Envelope[Any]":
        """An envelope that one receiver may keep, with the payload as `spec`'s class if that differs."""
        if spec is not None and spec.type is not type(self.payload):
            return Envelope(self.name, self.meta, spec.decode(self.data), self.data, spec.codec.redecode, self.seq)
        if self.copier is None:
            return self
        return Envelope(self.name, self.meta, self.copier(self.payload, self.data), self.data, self.copier, self.seq)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Envelope) and (self.name, self.meta, self.data) == (other.name, other.meta, other.data)

    def __hash__(self) -> int:
        return hash(self.meta)

    def __repr__(self) -> str:
        return f"Envelope(name={self.name!r}, meta={self.meta!r}, payload={self.payload!r})"


class StoredEvent(msgspec.Struct, frozen=True, gc=False):
    """An event as history keeps it, with the `channels` that it went to. `data` is the payload's JSON."""

    name: str
    meta: Meta
    channels: tuple[str, ...]
    data: bytes

    @classmethod
    def of(cls, name: str, meta: Meta, payload: object, channels: Iterable[str] = ()) -> Self:
        """Make one from plain JSON values."""
        return cls(name, meta, tuple(channels), to_json(payload))

    @property
    def payload(self) -> Any:
        """The payload as plain JSON values, decoded anew each time."""
        return msgspec.json.decode(self.data)

    def decode(self, event_type: type[T]) -> T:
        """Return the typed payload, through the event's `upgrade` if it no longer fits."""
        spec = spec_of(event_type)
        if spec.name != self.name:
            message = f'This is a "{self.name}" event, and {event_type.__name__} is "{spec.name}". Check .name first.'
            raise EventValidationError(message, event_name=self.name)
        decoded: T = spec.decode(self.data)
        return decoded

    def to_json(self) -> bytes:
        """Return `{"name", "meta", "payload", "channels"}` as one line of UTF-8."""
        return to_json(_Wire(self.name, self.meta, msgspec.Raw(self.data), self.channels))

    @classmethod
    def from_json(cls, data: bytes | str) -> Self:
        """Read what `to_json` wrote, whatever has become of its spacing and key order."""
        try:
            wire = _decode_wire(data)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"This is not a stored event's JSON, at {issue_from(error)}.") from error
        return cls(wire.name, wire.meta, wire.channels or (), msgspec.json.format(bytes(wire.payload), indent=-1))

    def to_envelope(self, spec: EventSpec | None) -> Envelope[Any]:
        """With no spec, the payload is plain JSON values."""
        if spec is None:
            return Envelope(self.name, self.meta, self.payload, self.data, _plain_copy)
        copier = None if spec.codec.shape.immutable else lambda _, data: spec.decode(data)
        return Envelope(self.name, self.meta, spec.decode(self.data), self.data, copier)


def _plain_copy(snapshot: object, data: bytes) -> Any:
    return msgspec.json.decode(data)
