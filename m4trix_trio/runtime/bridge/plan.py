"""A bridge's options."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Unpack

from ...core import checks
from ...core.errors import (
    ArgumentError,
    ChannelError,
)
from ...core.events import own_spec
from ...core.limits import LimitOptions, Limits
from ...wiring.routes import Routes
from ...wiring.setup import MAIN, Channel


class BridgeOptions(LimitOptions, total=False):
    """The keywords of `plane.bridge`, beside the limits of the runs that it starts."""

    #: The events that may start a run.
    trigger_events: Iterable[type]
    #: The events that `publish` lets in. By default, those that the channel declares, if it has an inbound proxy.
    inbound_events: Iterable[type]
    #: A run that it started is cancelled with "client-abort" after this long with no reader. By default 30 s.
    reconnect_window: float
    #: Past this many of its runs, live or in line, `start` raises `TooManyRunsError`. So do `follow` and
    #: `follow_context`, each past this many feeds of its own.
    max_runs: float
    #: The same for each user: a principal, or else a `client`, or else an anonymous context.
    max_runs_per_user: float
    #: Whether `history` and `follow_context` also give the trigger event that each run began with. By default not.
    show_start_events: bool


class BridgePlan:
    """A bridge's options, checked against the network."""

    def __init__(
        self,
        routes: Routes,
        channel: Channel,
        *,
        trigger_events: Iterable[type] = (),
        inbound_events: Iterable[type] | None = None,
        reconnect_window: float = 30.0,
        max_runs: float = math.inf,
        max_runs_per_user: float = math.inf,
        show_start_events: bool = False,
        **limits: Unpack[LimitOptions],
    ) -> None:
        if not channel.proxies:
            raise ChannelError(f'Channel "{channel.name}" has no proxy. Declare one with .proxy() to bridge it.')
        self.channel = channel.name
        self.sends = any(proxy.direction != "inbound" for proxy in channel.proxies)
        receives = any(proxy.direction != "outbound" for proxy in channel.proxies)
        if inbound_events is None:
            inbound_events = channel.event_types if receives else ()
        self.triggers = {spec.name: routes.outside(spec, MAIN) for spec in map(own_spec, trigger_events)}
        self.inbound = {
            spec.name: routes.outside(spec, channel if receives else routes.first_accepting(spec.name))
            for spec in map(own_spec, inbound_events)
        }
        for name, route in self.triggers.items():
            if not route.durable:
                raise ArgumentError(f'"{name}" is transient, so a run that it starts could not be resumed.')
        self.window = checks.amount("reconnect_window", reconnect_window, zero=True)
        self.max_runs = checks.count("max_runs", max_runs)
        self.max_runs_per_user = checks.count("max_runs_per_user", max_runs_per_user)
        self.start_names = set(self.triggers if checks.instance("show_start_events", show_start_events, bool) else ())
        Limits().override(
            limits, beside="trigger_events, inbound_events, reconnect_window, max_runs, max_runs_per_user"
        )
        self.limits = limits
