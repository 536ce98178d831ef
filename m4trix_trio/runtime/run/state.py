"""The phases of a run, its counts and its ending: a state machine with no I/O and no clock.

Nothing else changes any of these. A signal that the table lacks for the current phase is ignored, which is how the
first ending wins (G13).
"""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from ...core.envelope import Envelope
from ...core.limits import Limits
from ...core.terminal import TerminalEvent
from ...core.usage import Usage
from . import endings
from .endings import Ending


class Phase(StrEnum):
    NEW = "It has no event yet, and may be waiting for its context's turn"
    RESTORED = "It was read back from the store, and its tasks have not started"
    OPEN = "It admits events"
    WAITING = "Its invocations are asleep or waiting for an answer. Its time stands still, and it may be unloaded"
    ENDING = "It has its ending. Its tasks are exiting, and what it admitted is being stored"
    FAILING = "As in ENDING, but the store has refused or lost a write, and that decided its ending"
    LEAVING = "It is stopping here, with no ending, to go on in another plane"
    WITHDRAWING = "It is stopping, and history will have no trace of it"
    ENDED = "Its tasks have exited, and readers have been given its run-end event"
    LEFT = "Its tasks have exited, and another plane may take it"
    WITHDRAWN = "It never took place"


class Signal(StrEnum):
    START = "its tasks start"
    WAIT = "all its invocations wait"
    WAKE = "a wait is over, and it has its turn"
    END = "it completes, fails or is cancelled"
    STORE_FAILURE = "a write fails for good"
    OVERRULE = "the store has another ending for it"
    REFUSAL = "the store refuses its id or its context"
    HAND_OVER = "its plane closes, or unloads it"
    TAKEOVER = "another plane has taken it"
    NOTHING_STORED = "there is nothing stored to take"
    FINISH = "its last task has exited"


_STOPS = {
    Signal.END: Phase.ENDING,
    Signal.STORE_FAILURE: Phase.FAILING,
    Signal.OVERRULE: Phase.FAILING,
    Signal.REFUSAL: Phase.WITHDRAWING,
    Signal.HAND_OVER: Phase.LEAVING,
    Signal.TAKEOVER: Phase.LEAVING,
}
TRANSITIONS: dict[Phase, dict[Signal, Phase]] = {
    Phase.NEW: {
        Signal.START: Phase.OPEN,
        Signal.END: Phase.WITHDRAWING,
        Signal.STORE_FAILURE: Phase.WITHDRAWING,
        Signal.REFUSAL: Phase.WITHDRAWING,
    },
    Phase.RESTORED: {
        Signal.START: Phase.OPEN,
        Signal.END: Phase.ENDING,
        Signal.HAND_OVER: Phase.LEAVING,
        Signal.TAKEOVER: Phase.LEAVING,
    },
    Phase.OPEN: {Signal.WAIT: Phase.WAITING, **_STOPS},
    Phase.WAITING: {Signal.WAKE: Phase.OPEN, **_STOPS},
    # The events that led to the ending may not be stored yet, so the store and a new owner can still overrule it.
    Phase.ENDING: {
        Signal.STORE_FAILURE: Phase.FAILING,
        Signal.OVERRULE: Phase.FAILING,
        Signal.REFUSAL: Phase.WITHDRAWING,
        Signal.TAKEOVER: Phase.LEAVING,
        Signal.FINISH: Phase.ENDED,
    },
    Phase.FAILING: {Signal.FINISH: Phase.ENDED},
    Phase.LEAVING: {Signal.REFUSAL: Phase.WITHDRAWING, Signal.NOTHING_STORED: Phase.ENDING, Signal.FINISH: Phase.LEFT},
    Phase.WITHDRAWING: {Signal.FINISH: Phase.WITHDRAWN},
    Phase.ENDED: {},
    Phase.LEFT: {},
    Phase.WITHDRAWN: {},
}


class RunState:
    """The methods that return an ending only propose it. `move` decides."""

    __slots__ = ("deadline", "ending", "events", "is_open", "last_name", "limits", "own_usage", "phase", "seq",
                 "time_left", "usage")  # fmt: skip

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.phase = Phase.NEW
        #: False from the first signal that stops the run, for good.
        self.is_open = True
        #: None while the run is open, and if it leaves its plane.
        self.ending: Ending | None = None
        #: The place of the last event in the run's order, and that event's name.
        self.seq = 0
        self.last_name = ""
        #: How many events count toward `max_events`.
        self.events = 0
        #: With its children's, and without.
        self.usage: Usage | None = None
        self.own_usage: Usage | None = None
        #: When `max_duration` runs out, on Trio's clock.
        self.deadline = math.inf
        #: What was left of it when the run last began to wait.
        self.time_left = math.inf

    @property
    def has_started(self) -> bool:
        return self.seq > 0 and self.phase is not Phase.RESTORED

    @property
    def is_leaving(self) -> bool:
        """Whether it is leaving its plane, or has left."""
        return not self.is_open and self.ending is None

    @property
    def error(self) -> Exception | None:
        return None if self.ending is None else self.ending.error

    def stopped_error(self, run_id: str) -> Exception:
        """For whoever publishes into the run, or waits for it, once it is no longer open."""
        return (endings.left_error if self.is_leaving else endings.ended_error)(run_id)

    def move(self, signal: Signal, ending: Ending | None = None) -> bool:
        """Follow the table, and return whether it has this signal for the current phase."""
        if (phase := TRANSITIONS[self.phase].get(signal)) is None:
            return False
        self.phase, self.is_open = phase, phase is Phase.OPEN or phase is Phase.WAITING
        if signal is not Signal.FINISH:
            self.ending = ending
        return True

    def restore(self, seq: int, last_name: str, events: int, usage: Usage | None, own_usage: Usage | None) -> None:
        """Begin from what an earlier owner stored, instead of from nothing."""
        self.phase, self.seq, self.last_name, self.events = Phase.RESTORED, seq, last_name, events
        self.usage, self.own_usage = usage, own_usage

    def start(self, deadline: float) -> None:
        self.deadline = deadline
        self.move(Signal.START)

    def wait(self, now: float) -> None:
        if self.move(Signal.WAIT):
            self.time_left, self.deadline = self.deadline - now, math.inf

    def wake(self, now: float) -> bool:
        if has_woken := self.move(Signal.WAKE):
            self.deadline = now + self.time_left
        return has_woken

    def take_place(self, name: str, counted: bool) -> int:
        """Give an event the next place in the order, or return 0 if it would pass `max_events` (G12)."""
        if counted:
            if self.events >= self.limits.max_events:
                return 0
            self.events += 1
        self.last_name = name
        self.seq = seq = self.seq + 1
        return seq

    def check_depth(self, name: str, depth: int, agent_id: str | None) -> Ending | None:
        """The ending that refuses an event this many hops from the outside, if any."""
        if depth > self.limits.max_depth:
            return endings.limit_exceeded("depth", self.limits.max_depth, agent_id, name)
        return None

    def check_terminal(self, envelope: Envelope[Any], terminals: Iterable[TerminalEvent]) -> Ending | None:
        """The ending that this event brings, if any."""
        try:
            for end in terminals:
                if end.when is None or end.when(envelope.copy(end.spec)):
                    return endings.terminal_event(envelope)
        except Exception as error:
            error.add_note(f'Raised by the when= of ends_on, for "{envelope.name}".')
            return endings.agent_error(error, envelope.meta.agent_id)
        return None

    def spend(self, more: Usage, agent_id: str, *, is_own: bool) -> Ending | None:
        """Count usage, even after the ending, and return the ending for a run that is now over a budget."""
        self.usage = usage = more.merged(self.usage)
        if is_own:
            self.own_usage = more.merged(self.own_usage)
        if usage.total_tokens > self.limits.max_tokens:
            return endings.limit_exceeded("tokens", self.limits.max_tokens, agent_id)
        if usage.cost_usd > self.limits.max_cost_usd:
            return endings.limit_exceeded("cost", self.limits.max_cost_usd, agent_id)
        return None
