"""The events of a scenario, and what all its actors share."""

import msgspec
import trio

from m4trix_trio import (
    EmitValidationError,
    RunLimitExceededError,
    RunTimeoutError,
    StoreTimeoutError,
    event,
)
from m4trix_trio.testing import InjectedFault, model

from ..scenarios import NAMES, TRANSIENT

IDLE_TIMEOUT = 1000
END_GRACE = 3


def payload_type(name):
    mutable = [("scratch", list[int], msgspec.field(default_factory=list))] * (name == "b")
    return event(name, transient=name in TRANSIENT)(msgspec.defstruct(name, [("n", int), *mutable], frozen=True))


TYPES = {name: payload_type(name) for name in NAMES}


class ScriptError(Exception):
    pass


EXPECTED_ERRORS = (
    ScriptError,
    InjectedFault,
    EmitValidationError,
    RunLimitExceededError,
    RunTimeoutError,
    StoreTimeoutError,
)


async def pause(kind, amount):
    if kind == "sleep":
        await trio.sleep(amount)
    else:
        for _ in range(amount):
            await trio.lowlevel.checkpoint()


def brief(item):
    """What the model and the plane must agree on, for an event of either."""
    if isinstance(item, model.Event):
        return item.name, item.value, item.depth
    payload = msgspec.json.decode(item.data)
    return item.name, payload.get("n", payload.get("agentId")), item.meta.depth


def is_end(event):
    return event.name.startswith("m4trix:run.")
