"""What is stored of a run beside its history. Changing these shapes changes the stores' format."""

import math
import zlib
from collections.abc import Iterable
from time import time
from typing import Any, Literal

import attrs
import msgspec

from ...core.codec import MAX_EVENT_BYTES, Codec
from ...core.errors import ArgumentError, EventValidationError
from ...core.limits import Limits
from ...core.principal import Principal
from ...core.usage import Usage
from ...wiring.setup import Binding

CHECKED_REPORTS = 100
#: After this many deaths in a row a run is a suspect, and after that many it fails if it is known to be at fault.
SUSPECT_STRIKES, MAX_STRIKES = 2, 3

#: How a suspect is being tried: see `probation.py`. "exited" means that its own agent called `sys.exit`.
Trial = Literal["newest", "alone", "exited"]

_CLAIMS = Codec(dict[str, Any], "claims")
_EMPTY = msgspec.Raw(b"{}")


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
    """An invocation that has something to remember until it finishes."""

    trigger: int
    attempt: int = 1
    #: By place, the stored emits whose number in their attempt is not one more than that of the one before.
    jumps: dict[int, int] = {}
    #: A checksum of each usage report that has counted, with its number in its attempt.
    reports: set[int] = set()
    #: What its children have used. Those of a later attempt count only for what they use beyond this.
    children: Usage | None = None
    #: The highest number of a report.
    reported: int = 0

    def next_attempt(self) -> int:
        self.attempt += 1
        return self.attempt

    def note_report(self, number: int, usage: Usage) -> bool:
        """Return whether it is new. Every write repeats the checksums, so later reports are known by number alone."""
        if number > CHECKED_REPORTS:
            is_new = number > self.reported
        else:
            is_new = (checksum := zlib.crc32(encode((number, usage)))) not in self.reports
            self.reports.add(checksum)
        self.reported = max(self.reported, number)
        return is_new

    def note_children(self, usage: Usage, in_this_rerun: Usage | None) -> Usage:
        """Return the part of a child's usage that earlier attempts have not counted."""
        if in_this_rerun is not None and self.children is not None:
            usage = in_this_rerun.beyond(self.children)
        self.children = usage.merged(self.children)
        return usage


class Progress(_Record):
    """How far a run has got. It never runs ahead of the events that are stored with it."""

    #: For each agent, the place of the last event that it has finished with.
    done: dict[str, int] = {}
    underway: dict[str, Unfinished] = {}
    #: Less what the children of unfinished invocations have used.
    usage: Usage | None = None
    own_usage: Usage | None = None
    #: When `max_duration` runs out, in seconds since the epoch.
    deadline: float | None = None
    #: The name and the payload of the run-end event, once that is decided.
    ending: tuple[str, msgspec.Raw] | None = None
    cause: str | None = None
    #: How many of the record's deaths have been looked at, and how many in a row interrupted the same work.
    deaths: int = 0
    strikes: int = 0
    #: With the fencing token of the owner that tried it.
    trial: tuple[Trial, int] | None = None

    @property
    def whole_usage(self) -> Usage | None:
        total = self.usage
        for each in self.underway.values():
            total = each.children.merged(total) if each.children else total
        return total

    def spend(self, usage: Usage) -> None:
        self.usage = usage.merged(self.usage)

    def end(self, name: str, payload: bytes, usage: Usage | None, cause: str | None) -> None:
        self.ending, self.usage, self.cause = (name, msgspec.Raw(payload)), usage, cause
        self.underway.clear()

    def set_deadline(self, deadline: float | None) -> None:
        self.deadline = deadline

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
            self._settle(agent_id)
            found = self.underway[agent_id] = Unfinished(trigger)
        return found

    def finish(self, agent_id: str, trigger: int) -> None:
        self.done[agent_id] = trigger
        self._settle(agent_id)

    def _settle(self, agent_id: str) -> None:
        if (over := self.underway.pop(agent_id, None)) is None:
            return
        if over.children is not None:
            self.spend(over.children)
        if over.attempt > 1 and all(each.attempt == 1 for each in self.underway.values()):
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
