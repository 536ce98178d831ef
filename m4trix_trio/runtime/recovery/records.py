"""What is stored of a run beside its history. Changing these shapes changes the stores' format."""

import math
from collections.abc import Iterable
from time import time
from typing import Any, Literal

import attrs
import msgspec

from ...agents.scopes import Kind, State
from ...core.codec import MAX_EVENT_BYTES, Codec
from ...core.errors import ArgumentError, EventValidationError
from ...core.limits import Limits
from ...core.principal import Principal
from ...core.usage import Usage
from ...wiring.setup import Binding

#: After this many deaths in a row a run is a suspect, and after that many it fails if it is known to be at fault.
SUSPECT_STRIKES, MAX_STRIKES = 2, 3

#: How a suspect is being tried: see `probation.py`. "exited" means that its own agent called `sys.exit`.
Trial = Literal["newest", "alone", "exited"]

_CLAIMS = Codec(dict[str, Any], "claims")
_EMPTY, NULL = msgspec.Raw(b"{}"), msgspec.Raw(b"null")


class _Record(msgspec.Struct, rename="camel", omit_defaults=True):
    pass


class AgentWiring(_Record):
    #: Empty for a catch-all agent.
    events: list[str]
    channels: list[str]


class StartRecord(_Record, gc=False):
    """What is fixed when a run starts. Only a recoverable run has the fields from `wiring` on."""

    #: Where its run-end event goes.
    channels: tuple[str, ...] = ()
    parent: str | None = None
    takes_turns: bool = False
    #: An `AgentWiring` for each agent's id.
    wiring: msgspec.Raw = _EMPTY
    #: By name, with null for no limit.
    limits: msgspec.Raw = _EMPTY
    #: Keeps the ids of its children from being guessed.
    salt: str = ""
    claims: msgspec.Raw = _EMPTY
    #: When `max_duration` runs out, if format version 2 began the run. See `Progress.deadline`.
    deadline: float | None = None


class Unfinished(_Record):
    """An invocation that has been interrupted."""

    trigger: int
    attempt: int = 1
    #: How many usage reports format version 2 stored for it.
    reported: int = 0

    def next_attempt(self) -> int:
        self.attempt += 1
        return self.attempt


class EffectRecord(_Record):
    """A line of a run's effect log: the beginning of an effect, or with a `state` its end.

    `LoggedEffect` is its public form.
    """

    #: The invocation: its agent, and the place of its trigger.
    agent: str
    trigger: int
    kind: Kind
    scope: str = ""
    key: str = ""
    #: The place of the event that it published, which has its name and its input.
    event: int = 0
    #: The place of the run's last event by then, and the time in seconds since the epoch.
    after: int = 0
    at: float = 0.0
    name: str = ""
    input: msgspec.Raw = NULL
    number: int = 0
    deadline: float | None = None
    is_twin: bool = False
    state: State | None = None
    value: msgspec.Raw = NULL


class Progress(_Record):
    """How far a run has got. It never runs ahead of the events that are stored with it."""

    #: For each agent, the place of the last event that it has finished with.
    done: dict[str, int] = {}
    underway: dict[str, Unfinished] = {}
    #: Until the run has its ending, this leaves out its unfinished children.
    usage: Usage | None = None
    own_usage: Usage | None = None
    #: When `max_duration` runs out, in seconds since the epoch. While the run waits, how much is left instead.
    deadline: float | None = None
    time_left: float | None = None
    is_waiting: bool = False
    holds_turn: bool = True
    has_asked: bool = False
    #: The name and the payload of the run-end event, once that is decided.
    ending: tuple[str, msgspec.Raw] | None = None
    cause: str | None = None
    #: How many of the record's deaths have been looked at, and how many in a row interrupted the same work.
    deaths: int = 0
    strikes: int = 0
    #: With the fencing token of the owner that tried it.
    trial: tuple[Trial, int] | None = None
    #: See `TracedRun`. It is not in the start record, which a queued run stores before it has a span.
    traceparent: str | None = None

    def spend(self, usage: Usage, *, is_own: bool) -> None:
        if self.ending is None:
            self.usage = usage.merged(self.usage)
            self.own_usage = usage.merged(self.own_usage) if is_own else self.own_usage

    def end(self, name: str, payload: bytes, usages: tuple[Usage | None, Usage | None], cause: str | None) -> None:
        self.ending, (self.usage, self.own_usage), self.cause = (name, msgspec.Raw(payload)), usages, cause
        self.underway.clear()

    def note_time_left(self, seconds: float) -> None:
        is_limited = seconds < math.inf
        self.time_left = seconds if is_limited and self.is_waiting else None
        self.deadline = wall_clock() + seconds if is_limited and not self.is_waiting else None

    def rest(self, is_waiting: bool, holds_turn: bool, time_left: float) -> None:
        self.is_waiting, self.holds_turn = is_waiting, holds_turn
        self.note_time_left(time_left)
        if is_waiting:
            self.strikes, self.trial = 0, None

    def note_question(self) -> None:
        self.has_asked = True

    def note_trial(self, trial: Trial | None, fence: int) -> None:
        self.trial = None if trial is None else (trial, fence)

    def note_exit(self, fence: int) -> None:
        self.strikes, self.trial = self.strikes + 1, ("exited", fence)

    def take_over(self, deaths: int, fence: int, *, was_at_work: bool) -> Trial | None:
        """A new owner has the run, whose owners have died this many times in all. Return how the last one tried it."""
        has_died, (trial, tried_under) = was_at_work and deaths > self.deaths, self.trial or (None, 0)
        self.strikes += has_died
        self.deaths, self.trial = deaths, None
        return trial if trial != "alone" or (has_died and tried_under == fence - 1) else "newest"

    def begun(self, agent_id: str, trigger: int) -> Unfinished:
        if (found := self.underway.get(agent_id)) is None or found.trigger != trigger:
            found = self.underway[agent_id] = Unfinished(trigger)
        return found

    def finish(self, agent_id: str, trigger: int) -> None:
        self.done[agent_id] = trigger
        if self.underway.pop(agent_id, None) is not None and not self.underway:
            self.strikes, self.trial = 0, None  # all that was interrupted has now got through


encode = msgspec.json.Encoder().encode


def wall_clock() -> float:
    return time()


def describe_wiring(bindings: Iterable[Binding]) -> dict[str, AgentWiring]:
    return {
        b.agent.id: AgentWiring(list(b.agent.listens_to), [each.name for each in b.subscribed_to]) for b in bindings
    }


def write_limits(limits: Limits) -> msgspec.Raw:
    return msgspec.Raw(encode(attrs.asdict(limits, filter=attrs.filters.exclude("given"))))


def read_limits(data: msgspec.Raw) -> Limits:
    stored: dict[str, Any] = msgspec.json.decode(data)
    return Limits().override({name: math.inf if value is None else value for name, value in stored.items()})


def write_claims(principal: Principal | None) -> msgspec.Raw:
    if principal is None:
        return _EMPTY
    try:
        return msgspec.Raw(_CLAIMS.encode(dict(principal.claims), MAX_EVENT_BYTES)[1])
    except EventValidationError as error:
        message = f"With recover=True a principal's claims are stored, so they must be JSON values. {error}"
        raise ArgumentError(message) from None
