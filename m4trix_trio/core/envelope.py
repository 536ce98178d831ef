"""An event with its circumstances: typed for receivers, and as JSON for stores and transports."""

import os
import time
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

import msgspec

from .codec import MAX_EVENT_BYTES, Copier, issue_from, to_json
from .errors import ArgumentError, EventValidationError
from .events import EventSpec, spec_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def new_id() -> str:
    """128 random bits, which nobody can guess."""
    return os.urandom(16).hex()


#: Each owner of a run numbers its events from a multiple of this, so no id of a lost transient event is given again.
PLACES_PER_OWNER = 10**10


def place_of(event_id: str) -> int:
    """An event's place in its run's order, which ends its id; 0 for an id of another form."""
    digits = event_id.rpartition("-")[2]
    return int(digits) if digits.isascii() and digits.isdecimal() and len(digits) < 19 else 0


def token_of(event_id: str) -> str:
    """What the ids of one run's events begin with."""
    return event_id.rpartition("-")[0]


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
    #: For the answer to a question, the id of the principal that gave it.
    answered_by: str | None = None


class _Wire(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    meta: Meta
    payload: msgspec.Raw
    channels: tuple[str, ...] | None = None


_decode_wire = msgspec.json.Decoder(_Wire).decode


def _event_id(event: "Envelope[Any] | StoredEvent") -> str:
    return f"{event.stamp.event_id}-{event.seq}" if event.seq else event.stamp.event_id


def _meta(event: "Envelope[Any] | StoredEvent") -> Meta:
    """Few events are ever asked for their meta, so the emits of one invocation share a `stamp`.

    That is a meta whose event id is the run's token. An event adds its place `seq` and its `time`, in
    seconds. With no `seq`, the stamp is the whole meta.
    """
    stamp = event.stamp
    if not event.seq:
        return stamp
    return Meta(
        stamp.run_id,
        stamp.context_id,
        f"{stamp.event_id}-{event.seq}",
        int(event.time * 1000),
        stamp.depth,
        stamp.causation_id,
        stamp.correlation_id,
        stamp.principal_id,
        stamp.agent_id,
        stamp.answered_by,
    )


class Envelope(msgspec.Struct, Generic[T_co], frozen=True, eq=False, gc=False):
    """An event as agents and readers get it: `name`, `meta` and the typed `payload`, whose JSON is `data`."""

    name: str
    payload: T_co
    data: bytes
    copier: Copier | None
    stamp: Meta
    seq: int = 0
    time: float = 0.0

    @property
    def meta(self) -> Meta:
        """Where the event stands."""
        return _meta(self)

    @property
    def event_id(self) -> str:
        """`meta.event_id`, without making the rest of `meta`."""
        return _event_id(self)

    def to_json(self) -> bytes:
        """Return `{"name", "meta", "payload"}` as one line of UTF-8."""
        return to_json(_Wire(self.name, _meta(self), msgspec.Raw(self.data)))

    def to_stored(self, channels: tuple[str, ...]) -> "StoredEvent":
        """The form for a store or a transport."""
        return StoredEvent(self.name, self.data, channels, self.stamp, self.seq, self.time)

    def copy(self, spec: EventSpec | None = None) -> "Envelope[Any]":
        """An envelope that one receiver may keep, with the payload as `spec`'s class if that differs."""
        copier: Copier | None
        if spec is not None and spec.type is not type(self.payload):
            payload, copier = spec.decode(self.data), spec.redecode
        elif (copier := self.copier) is not None:
            payload = copier(self.payload, self.data)
        else:
            return self
        return _Copy(self.name, payload, self.data, copier, self.stamp, self.seq, self.time)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Envelope) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.meta)

    def __repr__(self) -> str:
        return f"Envelope(name={self.name!r}, meta={self.meta!r}, payload={self.payload!r})"


def lone_envelope(
    spec: EventSpec, payload: object, run_id: str, context_id: str, principal_id: str | None = None
) -> Envelope[Any]:
    """Validate and wrap a payload that is in no network's run."""
    meta = Meta(run_id, context_id, new_id(), now_ms(), 0, principal_id=principal_id)
    return Envelope(spec.name, *spec.codec.encode(payload, MAX_EVENT_BYTES), meta)


class _Copy(Envelope[Any], frozen=True, gc=True):
    """A receiver can make its own mutable payload refer to the envelope, so the garbage collector must see it."""


class StoredEvent(msgspec.Struct, frozen=True, gc=False, eq=False):
    """An event as history keeps it: `name`, `meta`, `payload`, and the `channels` that it went to."""

    name: str
    data: bytes
    channels: tuple[str, ...]
    stamp: Meta
    seq: int = 0
    time: float = 0.0

    @classmethod
    def of(cls, name: str, meta: Meta, payload: object, channels: Iterable[str] = ()) -> Self:
        """Make one from plain JSON values."""
        return cls(name, to_json(payload), tuple(channels), meta)

    @property
    def meta(self) -> Meta:
        """Where the event stands."""
        return _meta(self)

    @property
    def event_id(self) -> str:
        """`meta.event_id`, without making the rest of `meta`."""
        return _event_id(self)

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
        return to_json(_Wire(self.name, _meta(self), msgspec.Raw(self.data), self.channels))

    def to_wire(self) -> bytes:
        """Return the very bytes that its envelope's `to_json` gave."""
        return to_json(_Wire(self.name, self.meta, msgspec.Raw(self.data)))

    @classmethod
    def from_json(cls, data: bytes | str) -> Self:
        """Read what `to_json` wrote, whatever has become of its spacing and key order."""
        try:
            wire = _decode_wire(
                data if isinstance(data, str) else str(data, "utf-8")
            )  # a raw payload's UTF-8 is not checked
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"This is not a stored event's JSON, at {issue_from(error)}.") from error
        return cls(wire.name, msgspec.json.format(bytes(wire.payload), indent=-1), wire.channels or (), wire.meta)

    def to_envelope(self, spec: EventSpec | None) -> Envelope[Any]:
        """With no spec, the payload is plain JSON values."""
        if spec is None:
            return Envelope(self.name, self.payload, self.data, _plain_copy, self.stamp, self.seq, self.time)
        copier = None if spec.codec.shape.immutable else spec.redecode
        return Envelope(self.name, spec.decode(self.data), self.data, copier, self.stamp, self.seq, self.time)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredEvent) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.meta)

    def __repr__(self) -> str:
        return f"StoredEvent(name={self.name!r}, meta={self.meta!r}, channels={self.channels}, data={self.data!r})"


def _plain_copy(snapshot: object, data: bytes) -> Any:
    return msgspec.json.decode(data)
