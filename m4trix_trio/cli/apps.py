"""What `m4trix serve` can serve: a network, what `expose` returns, or an app that mounts some of those."""

from collections.abc import Iterator
from typing import Any

import click

from m4trix_trio import AgentNetwork
from m4trix_trio.http import ExposedNetwork, expose


def app_for(target: Any) -> tuple[Any, list[ExposedNetwork]]:
    """Return the ASGI app, and the exposed networks in it."""
    app = _exposed(target) if isinstance(target, AgentNetwork) else target
    if not (exposed := list(dict.fromkeys(_mounted_in(app, set())))):
        raise click.ClickException(
            f"That has the type {type(target).__name__}, and is neither a network, nor what expose returns, "
            "nor a Starlette or FastAPI app that mounts that."
        )
    return app, exposed


def _mounted_in(app: object, seen: set[int]) -> Iterator[ExposedNetwork]:
    """A router has `routes`. A mount or a middleware has the `app` behind it."""
    if isinstance(app, ExposedNetwork):
        yield app
    elif app is not None and id(app) not in seen:
        seen.add(id(app))
        for inner in *getattr(app, "routes", ()), getattr(app, "app", None):
            yield from _mounted_in(inner, seen)


def _exposed(network: AgentNetwork) -> ExposedNetwork:
    """A bare network is exposed on its one SSE channel, and is triggered by what only the outside can send."""
    channels = [name for name, each in network.channels.items() if any(proxy.kind == "sse" for proxy in each.proxies)]
    bindings, main = network.agent_registrations.values(), network.main_channel
    emitted = {cls for binding in bindings for cls in binding.agent.all_emits}
    heard = [spec.type for each in bindings if main in each.subscribed_to for spec in each.agent.listens_to.values()]
    triggers = main.event_types or list(dict.fromkeys(cls for cls in heard if cls not in emitted))
    if len(channels) != 1 or not triggers:
        raise click.ClickException(
            "To serve it as it is, a network needs one channel with proxy.sse(), and an event on main that no agent "
            "emits. Serve what expose(network, channel=, trigger_events=) returns instead."
        )
    return expose(network, channel=channels[0], trigger_events=triggers)
