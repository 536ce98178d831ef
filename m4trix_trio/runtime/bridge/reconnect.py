"""The reconnect window: cancelling a run whose client has gone and not come back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

import attrs
import trio

from ..arrival import Starter
from ..lookout import NOTE_SECONDS
from ..run.idle import IdleTimer
from ..run.run import LiveRun

ABORT = "client-abort"


@attrs.frozen
class _ReconnectWindow:
    """The owner of the timer that runs while a run has no client."""

    nursery: trio.Nursery
    on_idle_timeout: Callable[[], None]

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        self.nursery.start_soon(function, name=name)


def time_clients(starter: Starter, live: LiveRun, window: float) -> None:
    """Cancel the run once it has had no client for the reconnect window, here or through the store."""
    services, token = starter.services, live.spec.token
    lookout, ref = services.lookout, services.table.ref(live)

    async def abort_unless_read_elsewhere() -> None:
        assert lookout is not None
        if await lookout.has_client_elsewhere(token, window):
            await trio.sleep(max(NOTE_SECONDS - window, 0))
            timer.restart()
        elif ref.run is not None and not timer.work:
            ref.run.cancel(ABORT)

    on_timeout: Callable[[], None] = partial(live.cancel, ABORT)
    if lookout is not None:
        on_timeout = partial(lookout.start_soon, abort_unless_read_elsewhere, "m4trix reconnect window")
    timer = IdleTimer(window, services.env.clock, _ReconnectWindow(starter.nursery, on_timeout))
    live.readers.time_clients(timer)
