"""`expose`: checks the options, and builds the application from them."""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, Unpack

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    Channel,
    ChannelError,
    LimitOptions,
    Plane,
    event_name,
)

from .ag_ui import AgUiEndpoint, check_triggers
from .app import Auth, ExposedNetwork, Resources, log_error
from .endpoint import Endpoint, OnRequest
from .ids import ChooseId, Idempotency
from .origins import Origins

MAX_DURATION = 600.0
#: An AG-UI client never reconnects, and stops an answer by closing the connection.
RECONNECT_WINDOWS = {"m4trix": 30.0, "ag-ui": 0.0}


def expose(
    network: AgentNetwork,
    *,
    channel: Channel | str,
    trigger_events: Iterable[type],
    protocol: Literal["m4trix", "ag-ui"] = "m4trix",
    auth: Auth | None = None,
    plane: Plane | Callable[[], Plane] | None = None,
    resources: Resources | None = None,
    events: Iterable[type | str] | None = None,
    inbound_events: Iterable[type] = (),
    on_request: OnRequest | None = None,
    request_to_context_id: ChooseId | None = None,
    request_to_run_id: ChooseId | None = None,
    show_start_events: bool = False,
    on_busy: Literal["parallel", "queue", "reject", "interrupt"] = "queue",
    allowed_origins: Iterable[str] = (),
    heartbeat: float = 15.0,
    reconnect_window: float | None = None,
    unload_after: float | None = None,
    max_runs: float = 10_000,
    max_runs_per_user: float | None = None,
    **limits: Unpack[LimitOptions],
) -> ExposedNetwork:
    """Return an ASGI app where a request starts a run, and its response streams the run's events on `channel`.

    `docs/http.md` has the options, the routes and the wire format, and `docs/ag-ui.md` has that protocol's.
    """
    name = channel.name if isinstance(channel, Channel) else channel
    if name not in network.channels or not any(proxy.kind == "sse" for proxy in network.channels[name].proxies):
        raise ChannelError(f"There is no channel {name!r} with proxy.sse(). Declare that in setup to expose it.")
    triggers, inbound = list(trigger_events), list(inbound_events)
    if not triggers:
        raise ArgumentError("trigger_events needs at least one event type, or no request could start a run.")
    if protocol not in tuple(RECONNECT_WINDOWS):
        raise ArgumentError(f'protocol must be "m4trix" or "ag-ui", not {protocol!r}.')
    if protocol == "ag-ui":
        check_triggers(triggers, on_request is not None)
    if reconnect_window is None:
        reconnect_window = RECONNECT_WINDOWS[protocol]
    if plane is not None and resources is not None:
        raise ArgumentError("Give the resources to the plane that you open, not to expose.")
    if unload_after is not None:
        if plane is not None:
            raise ArgumentError("Give unload_after to the plane that you open, not to expose.")
        if isinstance(unload_after, bool) or not isinstance(unload_after, int | float) or not unload_after >= 0:
            raise ArgumentError(f"unload_after must be a number of seconds from 0, or math.inf, not {unload_after!r}.")
    if auth is not None and not any(map(inspect.iscoroutinefunction, (auth, type(auth).__call__))):
        raise ArgumentError("auth must be an `async def` function of the request.")
    if isinstance(heartbeat, bool) or not isinstance(heartbeat, int | float) or not heartbeat > 0:
        raise ArgumentError(f"heartbeat must be a number of seconds above 0, or math.inf, not {heartbeat!r}.")
    for option, choose in ("request_to_context_id", request_to_context_id), ("request_to_run_id", request_to_run_id):
        if choose is not None and not callable(choose):
            raise ArgumentError(f"{option} must be a function of the request, not {choose!r}.")
    bridging: dict[str, Any] = {"trigger_events": triggers, "inbound_events": inbound}
    bridging |= {"reconnect_window": reconnect_window, "max_runs": max_runs, "show_start_events": show_start_events}
    if max_runs_per_user is not None:
        bridging["max_runs_per_user"] = max_runs_per_user
    network.check_bridge(name, **bridging)
    bridging.setdefault("max_runs_per_user", max_runs if max_runs == math.inf else max(10, max_runs // 10))
    network.check_run_options(on_busy=on_busy, **limits)
    names = None if events is None else {each if isinstance(each, str) else event_name(each) for each in events}

    def endpoint_for(plane: Plane) -> Endpoint:
        bounded = {} if "max_duration" in plane.run_limits.given else {"max_duration": MAX_DURATION}
        return (AgUiEndpoint if protocol == "ag-ui" else Endpoint)(
            plane=plane,
            bridge=plane.bridge(name, **{**bridging, **bounded, **limits}),
            idempotency=Idempotency(plane.store),
            trigger_events=triggers,
            on_request=on_request,
            request_to_context_id=request_to_context_id,
            request_to_run_id=request_to_run_id,
            names=names,
            heartbeat=heartbeat,
            on_busy=on_busy,
            log=partial(log_error, network),
        )

    plane_options = {} if unload_after is None else {"unload_after": unload_after}
    return ExposedNetwork(network, endpoint_for, auth, Origins(allowed_origins), plane, resources, plane_options)
