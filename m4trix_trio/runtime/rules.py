"""The rules of a run, as a state machine with no I/O and no clock.

A run is open until it has an ending, and the first ending wins. Only a store error or the loss of the run
to another plane replaces one, because the events that led to the earlier ending were never stored.

While the run is open, an event is admitted unless it would pass `max_depth` or `max_events`. An
admitted terminal event completes the run. Usage always counts, even after the ending; a report
that passes a budget fails an open run.
"""

from collections.abc import Iterable
from typing import Any

from ..core.envelope import Envelope
from ..core.limits import Limits
from ..core.terminal import TerminalEvent
from ..core.usage import Usage
from . import endings
from .endings import Ending


class Rules:
    """The methods that return an ending only propose it. `end` decides."""

    __slots__ = ("ending", "events", "limits", "usage")

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.events = 0
        self.usage: Usage | None = None
        self.ending: Ending | None = None

    def check_depth(self, name: str, depth: int, agent_id: str | None) -> Ending | None:
        """The ending that refuses an event this far from the outside, if any."""
        if depth > self.limits.max_depth:
            return endings.limit_exceeded("depth", self.limits.max_depth, agent_id, name)
        return None

    def count(self, name: str, agent_id: str | None) -> Ending | None:
        """Count an event toward `max_events`, or return the ending that refuses it."""
        if self.events >= self.limits.max_events:
            return endings.limit_exceeded("events", self.limits.max_events, agent_id, name)
        self.events += 1
        return None

    def judge(self, envelope: Envelope[Any], terminals: Iterable[TerminalEvent]) -> Ending | None:
        """The ending that an admitted event brings, if any."""
        try:
            if any(end.when is None or end.when(envelope.copy(end.spec)) for end in terminals):
                return endings.terminal_event(envelope)
        except Exception as error:
            error.add_note(f'Raised by the when= of ends_on, for "{envelope.name}".')
            return endings.agent_error(error, envelope.meta.agent_id)
        return None

    def spend(self, more: Usage, agent_id: str) -> Ending | None:
        """Count a usage report, and return the ending if the run is then over a budget."""
        self.usage = usage = more.merged(self.usage)
        if usage.total_tokens > self.limits.max_tokens:
            return endings.limit_exceeded("tokens", self.limits.max_tokens, agent_id)
        if usage.cost_usd > self.limits.max_cost_usd:
            return endings.limit_exceeded("cost", self.limits.max_cost_usd, agent_id)
        return None

    def end(self, ending: Ending) -> bool:
        """Take this ending if it wins."""
        wins = self.ending is None or (ending.lost_events and not self.ending.lost_events)
        if wins:
            self.ending = ending
        return wins
