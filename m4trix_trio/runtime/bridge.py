"""`Bridge`: how a proxy's code reads a channel in wire form, and lets wire data in.

Nothing in the data is trusted but an event's name, its payload and a correlation id. The principal and the
ids always come from the proxy's own code.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypedDict, Unpack

import msgspec
import trio

from ..core import checks
from ..core.codec import Codec
from ..core.errors import (
    ArgumentError,
    ChannelError,
    EventValidationError,
    Issue,
    RefusalReason,
    TooManyRunsError,
    UnknownRunError,
)
from ..core.events import listed, outside_spec, own_spec
from ..core.limits import Limits
from ..wiring.routes import Route, Routes
from ..wiring.setup import MAIN, Channel
from . import endings
from .arrival import arrive, raise_for_false_start
from .feed import Feed, Tether
from .handle import Run
from .options import RunOptions
from .readers import Reader
from .services import Services


class _Inbound(msgspec.Struct, rename="camel"):
    name: str
    payload: Any = {}
    correlation_id: str | None = None


class _Verbatim(msgspec.Struct):
    payload: msgspec.Raw = msgspec.Raw(b"{}")


_INBOUND = Codec(_Inbound, "the message")
_VERBATIM = msgspec.json.Decoder(_Verbatim)
_JSON = str | bytes | bytearray | memoryview


def _invalid(path: str, message: str, reason: RefusalReason = "invalid-payload") -> EventValidationError:
    issue = Issue(path, message)
    return EventValidationError(f"The message is not valid at {issue}.", reason=reason, issues=[issue])


class BridgeOptions(TypedDict, total=False):
    """The keywords of `plane.bridge`."""

    #: The events that may start a run.
    trigger_events: Iterable[type]
    #: The events that `publish` lets in. By default, those that the channel declares, if it has an inbound proxy.
    inbound_events: Iterable[type]
    #: A run that it started is cancelled with "client-abort" after this long with no reader. By default 30 s.
    reconnect_window: float
    #: Past this many of its runs, live or in line, `start` raises `TooManyRunsError`.
    max_runs: float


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


class Bridge:
    """What `plane.bridge` gives. Data is JSON text, JSON bytes or plain values."""

    def __init__(self, services: Services, nursery: trio.Nursery, limits: Limits, plan: BridgePlan) -> None:
        self._services = services
        self._nursery = nursery
        self._limits = limits
        self._plan = plan
        self._runs = 0

    def decode_trigger(self, data: object) -> Any:
        """Return the start event in the data: the payload if there is one trigger event, and else `{name, payload}`."""
        if len(self._plan.triggers) == 1:
            return next(iter(self._plan.triggers.values())).codec.parse(data, self._services.options.max_event_bytes)
        return self._decode(data, self._plan.triggers)[0]

    @asynccontextmanager
    async def start(self, payload: object, **options: Unpack[RunOptions]) -> AsyncIterator[Feed]:
        """Start a run in the plane, and read its events on the channel from the very first.

        Leaving the block does not cancel the run, unless nobody `follow`s it within the reconnect window.
        """
        self._check_sends()
        if outside_spec(payload).name not in self._plan.triggers:
            raise ArgumentError(f"A {type(payload).__name__} is not among this bridge's trigger_events.")
        if self._runs >= self._plan.max_runs:
            raise TooManyRunsError(f"There are max_runs={self._plan.max_runs} live runs. Try again later.")
        self._runs += 1
        try:
            live = await arrive(self._services, self._limits, payload, options, None)
        except BaseException:
            self._runs -= 1
            raise
        reader = Reader(self._services.pacing_clock, self._plan.channel)
        live.tether = Tether(live, self._plan.window, self._nursery)
        live.put_in(self._nursery, self._count_out)
        with live.followed_by(reader, holds=True):
            try:
                if not await live.begun():
                    await raise_for_false_start(live)
            except BaseException:
                if options.get("run_id") is None:  # nobody knows its id, so nobody could come back to it
                    live.end(endings.cancelled("client-abort"))
                raise
            run = Run(self._services, live.key, live.id, live)
            yield Feed(run, reader, self._services.routes, f"{live.token}-1")

    @asynccontextmanager
    async def follow(self, run: Run, *, after: str | None = None) -> AsyncIterator[Feed]:
        """Read a run's stored events on the channel, then its live ones. `after` is a `WireEvent.id`, or a `start_id`.

        Raises `UnknownRunError` if the run has no such stored event.
        """
        self._check_sends()
        async with run._replay(self._plan.channel, after, for_bridge=True) as (reader, stored):
            if not stored:
                raise UnknownRunError(f"Run {run.id!r} has no stored event.")
            yield Feed(run, reader, self._services.routes, stored[0].event_id if after is None else None)

    async def cancel(self, run: Run, reason: str) -> None:
        """`Run.cancel`, but it returns once the run's plane has it, and raises if no plane does."""
        await run._cancel(checks.encodable(reason))

    async def publish(self, run: Run, data: object) -> None:
        """Publish `{name, payload, correlationId?}` into a run, if it is one of the inbound events.

        It goes on the channel if that has an inbound proxy, and otherwise where `Run.reply` would put it.
        """
        payload, route, correlation_id = self._decode(data, self._plan.inbound)
        if correlation_id is not None:
            try:
                checks.identifier("correlationId", correlation_id)
            except ArgumentError:
                raise _invalid("$.correlationId", "Expected the correlationId of the request") from None
        await run.publish(payload, channel=route.channels, correlation_id=correlation_id)

    def _decode(self, data: object, allowed: dict[str, Route]) -> tuple[Any, Route, str | None]:
        data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        message = _INBOUND.parse(data, self._services.options.max_event_bytes)
        if (route := allowed.get(message.name)) is None:
            names = listed(each.spec for each in allowed.values()) or "none, since no event may come in"
            raise _invalid("$.name", f"Expected one of: {names}", "undeclared")
        if isinstance(message.payload, _JSON):  # the codec would read it as JSON a second time
            raise _invalid("$.payload", "Expected `object`, got `str`")
        # The payload's own bytes, since a number that has been through a float may have lost digits.
        payload = bytes(_VERBATIM.decode(data).payload) if isinstance(data, _JSON) else message.payload
        try:
            return route.codec.parse(payload), route, message.correlation_id
        except EventValidationError as error:
            error.issues = [msgspec.structs.replace(issue, path=f"$.payload{issue.path[1:]}") for issue in error.issues]
            raise

    def _check_sends(self) -> None:
        if not self._plan.sends:
            raise ChannelError(f'Channel "{self._plan.channel}" has only inbound proxies, so nothing may read it.')

    def _count_out(self) -> None:
        self._runs -= 1
