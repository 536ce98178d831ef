"""What the `wire` function of `AgentNetwork.setup` builds with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

from ..agents.agent import Agent
from ..core import checks
from ..core.envelope import Envelope
from ..core.errors import ArgumentError, ChannelError, NetworkFrozenError
from ..core.events import EventSpec, own_spec
from ..core.terminal import TerminalEvent
from .proxy import Proxy

T = TypeVar("T")

MAIN = "main"
_KEBAB_CASE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


class Channel:
    """A named path for events."""

    def __init__(self, wiring: Wiring, name: str) -> None:
        self._wiring = wiring
        self._name = name
        self._specs: tuple[EventSpec, ...] = ()
        self._proxies: tuple[Proxy, ...] = ()

    @property
    def name(self) -> str:
        """The channel's name, which will do wherever a channel is taken."""
        return self._name

    @property
    def event_types(self) -> tuple[type, ...]:
        """What `events` declared. Empty if the channel accepts every event."""
        return tuple(spec.type for spec in self._specs)

    @property
    def proxies(self) -> tuple[Proxy, ...]:
        """What `proxy` declared."""
        return self._proxies

    def events(self, *event_types: type) -> Self:
        """Accept only these events, and those of earlier calls. Lifecycle events always pass."""
        self._wiring.check_open()
        if not event_types:
            raise ChannelError(f'Channel "{self.name}" was given no events. Leave .events() out to accept all.')
        self._specs += tuple(map(own_spec, event_types))
        return self

    def proxy(self, *proxies: Proxy) -> Self:
        """Declare links to the outside."""
        self._wiring.check_open()
        for proxy in proxies:
            if not isinstance(proxy, Proxy):
                raise checks.refuse("A proxy", "made by proxy.sse() or proxy.custom()", proxy)
        self._proxies += proxies
        return self

    def declares(self, name: str) -> bool:
        """Whether `events` named this event."""
        return any(spec.name == name for spec in self._specs)

    def accepts(self, name: str) -> bool:
        """Whether an event of this name may be published here."""
        return not self._specs or self.declares(name)

    def __repr__(self) -> str:
        return f'<Channel "{self.name}">'


class Binding:
    """An agent's place in a network."""

    def __init__(self, wiring: Wiring, agent: Agent) -> None:
        self._wiring = wiring
        self._agent = agent
        self.task_name = f'm4trix agent "{agent.id}"'
        self._subscribed: dict[Channel, None] = {}
        self._published: dict[Channel, None] = {}

    @property
    def agent(self) -> Agent:
        """The agent that was registered."""
        return self._agent

    @property
    def subscribed_to(self) -> tuple[Channel, ...]:
        """The channels that it hears."""
        return tuple(self._subscribed)

    @property
    def publishes_to(self) -> tuple[Channel, ...]:
        """The channels that its emits go to."""
        return tuple(self._published)

    def subscribe(self, *channels: Channel | str) -> Self:
        """Hear these channels. An event that comes on several of them arrives once."""
        self._wiring.check_open()
        self._subscribed.update(dict.fromkeys(map(self._wiring.channel, channels)))
        return self

    def publish_to(self, *channels: Channel | str) -> Self:
        """Send each emit to those of these channels that accept it."""
        self._wiring.check_open()
        self._published.update(dict.fromkeys(map(self._wiring.channel, channels)))
        return self

    def lands_on(self, name: str) -> tuple[Channel, ...]:
        """The channels that an emit of this name goes to."""
        return tuple(channel for channel in self._published if channel.accepts(name))

    def __repr__(self) -> str:
        return f'<Binding of agent "{self.agent.id}">'


class Wiring:
    """Everything that was declared."""

    def __init__(self) -> None:
        self.channels = {MAIN: Channel(self, MAIN)}
        self.bindings: list[Binding] = []
        self.terminals: list[TerminalEvent] = []
        self.frozen = False

    def check_open(self) -> None:
        if self.frozen:
            raise NetworkFrozenError("A network does not change after setup. Do this inside its wire function.")

    def channel(self, channel: Channel | str) -> Channel:
        name = channel.name if isinstance(channel, Channel) else channel
        if not isinstance(name, str):
            raise checks.refuse("A channel", "a Channel or its name", channel)
        if name not in self.channels:
            known = ", ".join(f'"{known}"' for known in self.channels)
            raise ChannelError(f"There is no channel {name!r}. Use one of {known}, or create it in setup first.")
        return self.channels[name]

    def specs(self) -> Iterator[EventSpec]:
        """Every mention of an event. Where a name has several definitions, the first one decodes its history."""
        for channel in self.channels.values():
            yield from map(own_spec, channel.event_types)
        for binding in self.bindings:
            yield from binding.agent.listens_to.values()
            yield from binding.agent.all_emits.values()
            yield from (spec for fold in binding.agent.folds for spec in fold.specs.values() if not spec.reserved)
        yield from (terminal.spec for terminal in self.terminals)


class NetworkSetup:
    """What a `wire` function gets."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring

    @property
    def main_channel(self) -> Channel:
        """The channel "main", where each run's start event is published."""
        return self._wiring.channels[MAIN]

    def create_channel(self, name: str) -> Channel:
        """Add a channel, with a kebab-case name."""
        self._wiring.check_open()
        if not isinstance(name, str) or not _KEBAB_CASE.fullmatch(name):
            raise ChannelError(f'The channel name {name!r} is not kebab-case. Use a name such as "tool-results".')
        if name in self._wiring.channels:
            raise ChannelError(f'The channel "{name}" exists already. Use that one, or choose another name.')
        channel = self._wiring.channels[name] = Channel(self._wiring, name)
        return channel

    def register_agent(self, agent: Agent) -> Binding:
        """Add an agent, and return its binding to subscribe and publish with."""
        self._wiring.check_open()
        if not isinstance(agent, Agent):
            raise checks.refuse("An agent", "made by @agent, @join, @gather, .produce() or .map_to_emit()", agent)
        self._wiring.bindings.append(binding := Binding(self._wiring, agent))
        return binding

    def register_aggregator(self, aggregator: Agent) -> Binding:
        """Add what `EventAggregator.map_to_emit` made, which is an agent like any other."""
        return self.register_agent(aggregator)

    def ends_on(self, event_type: type[T], when: Callable[[Envelope[T]], object] | None = None) -> None:
        """Complete a run when this event is published in it and `when`, if given, accepts its envelope."""
        self._wiring.check_open()
        if isinstance(when, type):
            raise ArgumentError(f"ends_on takes one event, and {when.__name__} is no when=. Call it once for each.")
        self._wiring.terminals.append(TerminalEvent(own_spec(event_type), when and checks.plain_function("when", when)))
