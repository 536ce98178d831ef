"""Checking stored events against the guarantees."""

from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import attrs

from ..core import checks
from ..core.envelope import StoredEvent, place_of, token_of
from ..core.errors import ArgumentError, EventValidationError
from ..core.events import EventSpec, own_spec
from ..core.lifecycle import LIFECYCLE, RUN_END_NAMES
from ..core.limits import LimitOptions, Limits
from ..folds.checkpoints import is_fold_checkpoint
from ..runtime.network import AgentNetwork
from ..stores import EventPage
from ..stores.questions import is_childs_question

_LIFECYCLE = {spec.name: spec for spec in LIFECYCLE}

#: A guarantee's number, and what is wrong with an event.
_Findings = Iterator[tuple[int, str]]


@attrs.frozen
class Violation:
    """A broken guarantee, such as "G13", and the event that shows it."""

    guarantee: str
    message: str
    event: StoredEvent = attrs.field(repr=False)

    def __str__(self) -> str:
        return f"{self.guarantee}: {self.message}"


def check_history(
    events: Iterable[StoredEvent] | EventPage, *, network: AgentNetwork | None = None, **limits: Unpack[LimitOptions]
) -> list[Violation]:
    """Return the violations that the stored events of one or more whole runs show; none if they are sound.

    With the `network`, it also checks wiring, payloads, terminal events, `max_depth` and `max_events`; give as keywords
    any limits that the plane or the run overrode. A missing run end is no violation: the run may be live, or its store
    may have failed.
    """
    if network is not None:
        checks.instance("network", network, AgentNetwork)
    Limits().override(limits, beside="network")
    if limits and network is None:
        raise ArgumentError("check_history checks limits only when it is given the network.")
    runs: dict[tuple[str | None, str, str], list[StoredEvent]] = {}
    #: The run of each token, which is what an event's id begins with.
    owners: dict[str, object] = {}
    violations = []
    for event in events.events if isinstance(events, EventPage) else events:
        if not isinstance(event, StoredEvent):
            raise checks.refuse("Each event", "a StoredEvent from history", type(event))
        meta = event.meta
        runs.setdefault(run := (meta.principal_id, meta.context_id, meta.run_id), []).append(event)
        if place_of(meta.event_id) and owners.setdefault(token_of(meta.event_id), run) != run:
            violations.append(
                Violation("G18", f'"{event.name}" has another principal, context or id than its run', event)
            )
    checker = _RunCheck if network is None else lambda run: _NetworkCheck(run, network, limits)
    return violations + [violation for run in runs.values() for violation in checker(run).violations()]


class _RunCheck:
    """What a run's events must show, whatever its network."""

    def __init__(self, events: list[StoredEvent]) -> None:
        self.events = events
        self.index = {event.meta.event_id: index for index, event in reversed(list(enumerate(events)))}
        #: The events so far, less checkpoints.
        self.published: list[StoredEvent] = []
        self.correlations: set[str | None] = set()
        #: The place of the trigger that each agent was last seen to handle.
        self.handling: dict[str, int] = {}

    def violations(self) -> Iterator[Violation]:
        for index, event in enumerate(self.events):
            for number, problem in self.check(index, event):
                where = f'event {index} of run {event.meta.run_id!r}, "{event.name}",'
                yield Violation(f"G{number}", f"{where} {problem}", event)

    def check(self, index: int, event: StoredEvent) -> _Findings:
        meta, previous = event.meta, self.events[index - 1] if index else None
        if self.index[meta.event_id] != index:
            yield 4, "is stored twice"
        elif previous and 0 < place_of(meta.event_id) < place_of(previous.meta.event_id):
            yield 1, "was admitted before the event that it follows"
        if previous and previous.name in RUN_END_NAMES:
            yield 13, "comes after the run's end"
        if is_fold_checkpoint(event):
            return
        self.published.append(event)
        if meta.agent_id is not None:
            yield from self.check_emit(index, event, meta.agent_id)
        elif meta.depth and index:
            yield 12, f"came from outside, yet has depth {meta.depth}"
        if event.name in _LIFECYCLE:
            yield from self.check_lifecycle(index, event)
        self.correlations.add(meta.correlation_id)

    def check_emit(self, index: int, event: StoredEvent, agent_id: str) -> _Findings:
        meta = event.meta
        if meta.causation_id is None:
            yield 12, "was emitted, yet has no trigger"
            return
        if place_of(meta.causation_id) < self.handling.get(agent_id, 0):
            yield 2, f'is from an invocation of "{agent_id}" that another had already followed'
        self.handling[agent_id] = place_of(meta.causation_id)
        if (trigger := self.trigger_of(event)) is None:
            return  # it may have been transient
        if self.index[meta.causation_id] >= index:
            yield 1, "comes before its trigger"
        if trigger.name in _LIFECYCLE:
            yield 2, "was triggered by a lifecycle event"
        if meta.depth != trigger.meta.depth + (event.name not in _LIFECYCLE):
            yield 12, f"has depth {meta.depth}, and its trigger has {trigger.meta.depth}"
        inherited = meta.correlation_id == trigger.meta.correlation_id
        if not inherited and (meta.correlation_id is None or meta.correlation_id in self.correlations):
            yield 11, "has neither its trigger's correlation id nor a fresh one"

    def check_lifecycle(self, index: int, event: StoredEvent) -> _Findings:
        if (payload := _decoded(event, _LIFECYCLE[event.name])) is None:
            yield 13, "does not have the payload of that lifecycle event"
        elif getattr(payload, "reason", None) == "terminal-event" and event.name == "m4trix:run.completed":
            earlier = [each.name for each in self.published[:-1]]
            if payload.event in earlier and earlier[-1] != payload.event:
                yield 13, f'says that "{payload.event}" ended the run, but other events came after that'

    def trigger_of(self, event: StoredEvent) -> StoredEvent | None:
        index = self.index.get(event.meta.causation_id or "")
        return None if index is None else self.events[index]


class _NetworkCheck(_RunCheck):
    """What they must also show in this network."""

    def __init__(self, events: list[StoredEvent], network: AgentNetwork, limits: LimitOptions) -> None:
        super().__init__(events)
        self.network = network
        self.bindings = network.agent_registrations
        self.limits = network.run_limits.override(limits)
        self.specs = {spec.name: spec for spec in map(own_spec, reversed(network.event_types))}
        self.counted = 0

    def check(self, index: int, event: StoredEvent) -> _Findings:
        yield from super().check(index, event)
        if is_fold_checkpoint(event):
            return
        if self.follows_terminal() and not _may_follow_terminal(event) and not self.follows_emit_at_end():
            yield 13, "comes after a terminal event"
        if event.name in _LIFECYCLE:
            yield from self.check_ending(index, event)
            return
        self.counted += 1
        if self.counted == self.limits.max_events + 1:
            yield 12, f"is past max_events={self.limits.max_events}"
        if event.meta.depth > self.limits.max_depth:
            yield 12, f"is past max_depth={self.limits.max_depth}"
        if spec := self.specs.get(event.name):
            if spec.transient:
                yield 8, "is transient, yet stored"
            if _decoded(event, spec) is None:
                yield 19, f"does not decode as {spec.type.__name__}"

    def check_emit(self, index: int, event: StoredEvent, agent_id: str) -> _Findings:
        yield from super().check_emit(index, event, agent_id)
        if (binding := self.bindings.get(agent_id)) is None:
            yield 2, f'is from "{agent_id}", which is not in the network'
            return
        agent, trigger = binding.agent, self.trigger_of(event)
        if trigger is None:
            may_be_transient = not agent.listens_to or any(spec.transient for spec in agent.listens_to.values())
            if not may_be_transient and not is_childs_question(event):
                yield 4, "has a durable trigger that is not stored"
        elif not agent.hears(trigger.name) or not any(each.name in trigger.channels for each in binding.subscribed_to):
            yield 2, f'was triggered by "{trigger.name}", which "{agent_id}" does not hear'
        if event.name not in _LIFECYCLE and event.name not in [spec.name for spec in agent.all_emits.values()]:
            yield 17, f'is not among the emits of "{agent_id}"'
        elif event.name not in _LIFECYCLE and set(event.channels) != {
            each.name for each in binding.lands_on(event.name)
        }:
            yield 2, f'is not on the channels that "{agent_id}" publishes it to'

    def check_ending(self, index: int, event: StoredEvent) -> _Findings:
        if set(event.channels) != self.network.channels.keys():
            yield 13, "is not on every channel"
        if event.name == "m4trix:agent.error" and self.network.agent_error_policy == "fail":
            yield 17, 'was published under on_agent_error="fail"'
        name = getattr(_decoded(event, _LIFECYCLE[event.name]), "event", None)
        may_be_unstored = any(end.spec.name == name and end.spec.transient for end in self.network.terminal_events)
        if name and not may_be_unstored and not self.follows_terminal():
            yield 13, f'says that "{name}" ended the run, but no terminal event comes before it'

    def follows_emit_at_end(self) -> bool:
        """In a run that was cancelled or failed, an agent's last events may be from `emit_at_end`, and end nothing."""
        end = self.events[-1]
        if end.name not in RUN_END_NAMES or end.name == "m4trix:run.completed":
            return False
        last_events = self.events[self.index[self.published[-2].meta.event_id] : -1]
        return all(each.meta.agent_id is not None for each in last_events)

    def follows_terminal(self) -> bool:
        if len(self.published) < 2:
            return False
        event = self.published[-2]
        ends = [end for end in self.network.terminal_events if end.spec.name == event.name]
        try:
            return any(end.when is None or end.when(event.to_envelope(end.spec)) for end in ends)
        except Exception:  # a payload that does not decode, or a `when` that failed the run instead
            return False


def _may_follow_terminal(event: StoredEvent) -> bool:
    payload = _decoded(event, _LIFECYCLE[event.name]) if event.name in RUN_END_NAMES else None
    kind = getattr(getattr(payload, "error", None), "kind", None)
    return kind == "store-error" or getattr(payload, "event", None) is not None


def _decoded(event: StoredEvent, spec: EventSpec) -> Any:
    try:
        return spec.decode(event.data)
    except EventValidationError:
        return None
