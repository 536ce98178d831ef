"""Where each event goes, worked out once."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from ..core.envelope import Envelope, StoredEvent
from ..core.errors import ChannelError, EventValidationError, ReservedEventNameError
from ..core.events import EventSpec
from ..core.lifecycle import LIFECYCLE
from ..core.outcome import Outcome
from ..core.terminal import TerminalEvent
from .setup import MAIN, Binding, Channel, Wiring

Channels = Channel | str | Sequence[Channel | str]


class Route:
    """One event type on one set of channels, with all that admission asks about it at hand."""

    __slots__ = (
        "channels",
        "codec",
        "counted",
        "durable",
        "has_consumers",
        "hidden",
        "listeners",
        "name",
        "spec",
        "terminals",
    )

    def __init__(
        self,
        spec: EventSpec,
        channels: tuple[str, ...],
        listeners: tuple[Binding, ...] = (),
        terminals: tuple[TerminalEvent, ...] = (),
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.codec = spec.codec
        self.channels = channels
        #: The agents that it triggers, each once.
        self.listeners = listeners
        #: The declarations by which it may complete the run.
        self.terminals = terminals
        #: Whether it triggers any agent, or may complete the run.
        self.has_consumers = bool(listeners or terminals)
        self.durable = not spec.transient
        #: Whether it counts toward `max_events`.
        self.counted = self.durable and not spec.reserved
        #: Stored, and given to no reader.
        self.hidden = spec.reserved and not channels


class Routes:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self.channel = wiring.channel
        self._subscribers: dict[Channel, list[Binding]] = {channel: [] for channel in wiring.channels.values()}
        for binding in wiring.bindings:
            for channel in binding.subscribed_to:
                self._subscribers[channel].append(binding)
        #: The class that decodes each stored name.
        self.specs = {spec.name: spec for spec in reversed([*LIFECYCLE, *wiring.specs()])}
        self._wired = set(wiring.specs())
        #: Whether two classes have one name, so that an agent may be sent another class than it listens to.
        self.has_namesakes = any(spec.type is not self.specs[spec.name].type for spec in self._wired)
        self.lifecycle = {spec.type: Route(spec, tuple(wiring.channels)) for spec in LIFECYCLE}
        self.emitted = {
            binding: {
                cls: self._route(spec, binding.lands_on(spec.name)) for cls, spec in binding.agent.all_emits.items()
            }
            for binding in wiring.bindings
        }
        #: Those of `emitted` that the agent itself declares, and not just one of its tools.
        self.own = {
            binding: {cls: routes[cls] for cls in binding.agent.emits} for binding, routes in self.emitted.items()
        }
        joins = (each for each in wiring.bindings if each.agent.is_join or not each.agent.may_compact)
        #: For each join, gather and aggregator, all agents whose emits can lead to it.
        self.upstream_of_joins = {each: self._upstream(each) for each in joins}
        self._plain: dict[tuple[str, bool], EventSpec] = {}
        self._checkpoints: dict[str, Route] = {}
        self._outside: dict[tuple[EventSpec, str | tuple[str, ...]], Route] = {}

    def fork(self) -> Self:
        """A copy for one plane, so that no other plane learns the unwired classes that are published there."""
        fork = copy(self)
        fork.specs, fork._plain, fork._outside = dict(self.specs), {}, {}
        return fork

    def outside(self, spec: EventSpec, channel: Channels) -> Route:
        """The route of an event that is published from outside. Every one of the channels must accept it."""
        if type(channel) is str and (route := self._outside.get((spec, channel))):
            return route
        given: Sequence[Any] = channel if isinstance(channel, list | tuple) else [channel]
        channels = tuple(dict.fromkeys(map(self._wiring.channel, given)))
        if not channels:
            raise ChannelError("An event needs at least one channel.")
        key = spec, channels[0].name if len(channels) == 1 else tuple(each.name for each in channels)
        if key not in self._outside:
            for each in channels:
                if not each.accepts(spec.name):
                    remedy = f"Add {spec.type.__name__} to its .events(), or publish on another channel."
                    message = f'Channel "{each.name}" does not accept "{spec.name}". {remedy}'
                    raise EventValidationError(message, event_name=spec.name, reason="channel")
            first = spec if spec.type is object else self.specs.setdefault(spec.name, spec)
            self._outside[key] = self._route(
                first if first in self._wired and spec not in self._wired else spec, channels
            )
        return self._outside[key]

    def named(self, name: str, channels: Sequence[str], *, transient: bool = False) -> Route:
        """`outside`, for an event that comes as JSON. If no class here has its name, its payload stays plain values."""
        spec = self.specs.get(name) or self._plain.setdefault(
            (name, transient), EventSpec(object, name, transient=transient)
        )
        if spec.reserved:
            raise ReservedEventNameError(f'"{name}" belongs to the runtime, and cannot be published.')
        return self.outside(spec, channels)

    def of_answer(self, event: StoredEvent) -> tuple[Route, Envelope[Any]]:
        """An answer goes on the first channel that accepts it, or on none."""
        if self._wiring.channel(channel := self.first_accepting(event.name)).accepts(event.name):
            return self.named(event.name, [channel]), self.decode(event)
        return self.checkpoint(event.name), self.decode(event)

    def checkpoint(self, name: str) -> Route:
        if name not in self._checkpoints:
            self._checkpoints[name] = Route(EventSpec(dict, name), ())
        return self._checkpoints[name]

    def channel_name(self, channel: Channel | str | None) -> str | None:
        return None if channel is None else self._wiring.channel(channel).name

    def first_accepting(self, name: str) -> str:
        return next((channel.name for channel in self._wiring.channels.values() if channel.accepts(name)), MAIN)

    def decode(self, event: StoredEvent) -> Envelope[Any]:
        """An event from history or from another plane. If no class has its name, the payload stays plain JSON."""
        return event.to_envelope(self.specs.get(event.name))

    def outcome(self, end: StoredEvent, terminal: StoredEvent | None) -> Outcome:
        """The outcome of a run that this plane did not see end."""
        envelope = None if terminal is None else self.decode(terminal)
        return Outcome(end.stamp.run_id, end.stamp.context_id, self.decode(end).payload, None, envelope, end)

    def stored_outcome(self, history: Sequence[StoredEvent]) -> Outcome:
        """The same, from a history that has its end."""
        terminal = getattr(self.decode(history[-1]).payload, "event", None)
        return self.outcome(history[-1], next((event for event in reversed(history) if event.name == terminal), None))

    def _upstream(self, join: Binding) -> list[Binding]:
        found = [join]
        for downstream in found:  # which grows meanwhile
            for binding, routes in self.emitted.items():
                if binding not in found and any(downstream in route.listeners for route in routes.values()):
                    found.append(binding)
        return found

    def _route(self, spec: EventSpec, channels: Sequence[Channel]) -> Route:
        terminals = tuple(terminal for terminal in self._wiring.terminals if terminal.spec.name == spec.name)
        subscribers = dict.fromkeys(binding for channel in channels for binding in self._subscribers[channel])
        always_ends = any(terminal.when is None for terminal in terminals)
        listeners = () if always_ends else tuple(binding for binding in subscribers if binding.agent.hears(spec.name))
        return Route(spec, tuple(channel.name for channel in channels), listeners, terminals)
