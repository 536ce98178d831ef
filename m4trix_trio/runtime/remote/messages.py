"""What planes say to each other about runs."""

from typing import Any, Self

import msgspec

from ...core import errors
from ...core.envelope import StoredEvent
from ...stores import StoreKey


class _Body(msgspec.Struct, frozen=True, tag=True, gc=False):
    pass


class Question(_Body, frozen=True):
    key: StoreKey
    run_id: str


class Locate(Question, frozen=True):
    """Only the plane that has the run answers."""


class Publish(Question, frozen=True):
    name: str
    transient: bool
    data: bytes
    channels: tuple[str, ...]
    correlation_id: str | None


class Cancel(Question, frozen=True):
    reason: str


class Wait(Question, frozen=True):
    """Answered by `Ended`."""


class Follow(Question, frozen=True):
    """Answered by `Began` and then `Events`, unless the run has ended, and at last by `Ended`."""

    channel: str | None = None
    #: Only the events that have this.
    correlation_id: str | None = None
    #: The follower is a client, and holds off the reconnect window. Servers of other versions read this name.
    holds: bool = False


class Done(_Body, frozen=True):
    pass


class Began(_Body, frozen=True):
    """What comes after the place `delivered` will follow."""

    token: str
    delivered: int


class Events(_Body, frozen=True):
    events: list[StoredEvent]


class Ended(_Body, frozen=True):
    end: StoredEvent
    terminal: StoredEvent | None


class Refused(_Body, frozen=True):
    """One of our errors, to be raised again by the caller."""

    kind: str
    message: str
    details: dict[str, Any]

    @classmethod
    def of(cls, error: errors.M4trixError) -> Self:
        return cls(type(error).__name__, str(error), vars(error))

    def error(self) -> Exception:
        kind: type[Exception] = getattr(errors, self.kind, errors.M4trixError)
        error = kind.__new__(kind, self.message)  # its own constructor may want more than was sent
        vars(error).update(self.details)
        if isinstance(error, errors.EventValidationError):
            error.issues = msgspec.convert(self.details["issues"], list[errors.Issue])
        return error


class Drop(_Body, frozen=True):
    """The caller has gone."""


class Alive(_Body, frozen=True):
    """The sender is still in these calls, as their caller or as their server."""

    calls: list[str]


Answer = Done | Began | Events | Ended | Refused


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    sender: str
    call: str
    body: Locate | Publish | Cancel | Wait | Follow | Answer | Drop | Alive


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Frame).decode
