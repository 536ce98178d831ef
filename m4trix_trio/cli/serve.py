"""Serving an exposed network under Hypercorn, and stopping within a grace period.

Hypercorn cannot cancel a send to a client that has stopped reading. So the plane and the store live beside it, not
inside it: they close first, and if a stalled client then still holds the server, the process leaves without it.
"""

import logging
import math
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Any

import click
import trio

from m4trix_trio import AgentNetwork, needs_extra
from m4trix_trio.http import ExposedNetwork, expose
from m4trix_trio.transports import open_redis_transport

from .database import Database
from .terminal import note

with needs_extra("http"):
    import hypercorn.trio

#: A client that takes no data for this long is dropped, and can resume.
STALLED_MILLISECONDS = 30_000


def app_for(target: object) -> ExposedNetwork:
    """A bare network is exposed on its one SSE channel, and is triggered by what only the outside can send."""
    if isinstance(target, ExposedNetwork):
        return target
    if not isinstance(target, AgentNetwork):
        raise click.ClickException(f"That is a {type(target).__name__}, and neither a network nor what expose returns.")
    channels = [name for name, each in target.channels.items() if any(proxy.kind == "sse" for proxy in each.proxies)]
    bindings = target.agent_registrations.values()
    emitted = {cls for binding in bindings for cls in binding.agent.all_emits}
    heard = [cls for each in bindings if target.main_channel in each.subscribed_to for cls in each.agent.trigger_types]
    triggers = target.main_channel.event_types or list(dict.fromkeys(cls for cls in heard if cls not in emitted))
    if len(channels) != 1 or not triggers:
        raise click.ClickException(
            "To serve it as it is, a network needs one channel with proxy.sse(), and an event on main that no agent "
            "emits. Serve what expose(network, channel=, trigger_events=) returns instead."
        )
    return expose(target, channel=channels[0], trigger_events=triggers)


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_MILLISECONDS)
    return listener


async def serve(
    app: ExposedNetwork, listener: socket.socket, db: Database, redis: str | None, grace: float, **options: Any
) -> None:
    if not math.isfinite(grace):
        raise click.ClickException("--grace takes a number of seconds.")
    host, port = listener.getsockname()[:2]
    config = hypercorn.Config()
    config.bind, config.backlog, config.graceful_timeout = [f"fd://{listener.detach()}"], 2048, grace
    config.errorlog = logging.getLogger("hypercorn.error")
    stopping, stopped = trio.Event(), trio.Event()

    async def run_server(task_status: trio.TaskStatus[list[str]]) -> None:
        await hypercorn.trio.serve(app, config, shutdown_trigger=stopping.wait, task_status=task_status)  # type: ignore[arg-type]
        stopped.set()

    async def watch_signals(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        stopping.set()
        opening.cancel()
        await trio.sleep(0.9 * grace)
        if not drained:
            note("m4trix: An agent's cleanup or the store outlasted --grace, so some runs may have no stored end.")
        sys.stdout.flush()
        os._exit(0 if drained else 1)

    opening, drained = trio.CancelScope(), False
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_signals, signals)
            with opening:
                async with (
                    nullcontext() if app.network.has_own_store else db.open() as store,
                    open_redis_transport(redis) if redis else nullcontext() as transport,
                    app.open(store=store, transport=transport, **options) as plane,
                ):
                    opening = trio.CancelScope()  # from here on, a signal drains it instead
                    await nursery.start(run_server)
                    note(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
                    await stopping.wait()
                    await plane.drain(grace / 2)
                    drained = True
                await stopped.wait()
            nursery.cancel_scope.cancel()
