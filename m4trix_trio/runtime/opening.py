"""Building a plane, and closing it. Its runs end first, and what serves them closes after (G16)."""

import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import NamedTuple

import trio

from ..agents.resources import Resources
from ..core.errors import PlaneClosedError
from ..core.hosting import checkpoint
from ..core.limits import Limits
from ..core.scheduling import Pacer, pacing_clock, ungrouped
from ..folds.cache import FoldCache
from ..observe.log import Log
from ..observe.observer import Observer
from ..stores import Store
from ..stores.ledger import usable_ledger
from ..stores.memory import never_waits
from ..transports import Relay, Transport
from ..wiring.routes import Routes
from ..wiring.setup import Binding
from .arrival import Starter
from .handles.locator import Services
from .lookout import Lookout
from .options import NetworkOptions
from .plane import Plane
from .questions import QuestionDesk, QuestionsInMemory
from .run.concurrency import ConcurrencyCap
from .run.deadlocks import WaitGraph
from .run.environment import RunEnvironment
from .run_table import RunTable
from .subscriptions import Subscriptions


class Shared(NamedTuple):
    """What all planes of one network share."""

    options: NetworkOptions
    routes: Routes
    caps: Mapping[Binding, ConcurrencyCap]
    waits: WaitGraph


@asynccontextmanager
async def open_plane(
    shared: Shared,
    store_block: AbstractAsyncContextManager[Store],
    transport_block: AbstractAsyncContextManager[Transport | None],
    resources: Resources,
    capacity: float,
    limits: Limits,
    lease: float,
    recover: bool,
    unload_after: float,
) -> AsyncIterator[Plane]:
    await checkpoint()
    options, routes, table, link, ownership = shared.options, shared.routes.fork(), RunTable(), None, None
    is_observed = options.tracers or options.on_metric is not None
    observer = Observer(options.name, options.tracers, options.on_metric, options.log) if is_observed else None
    async with store_block as store, transport_block as transport:
        ledger = usable_ledger(store, recover=recover)
        lookout = Lookout(ledger, options.store_timeout, options.log, lambda: table.is_closing) if ledger else None
        subscriptions = Subscriptions(options, routes, transport, pacing_clock(), store, lookout)
        env = RunEnvironment(
            routes=routes,
            caps=shared.caps,
            waits=shared.waits,
            capacity=capacity,
            store=store,
            store_never_waits=never_waits(store),
            folds=FoldCache(store, options.fold_cache, options.log, observer),
            resources=resources,
            subscribers=subscriptions,
            runs=table,
            questions=(own_questions := QuestionsInMemory()),
            observer=observer,
            log=options.log,
            continues_after_errors=options.on_agent_error == "continue",
            max_event_bytes=options.max_event_bytes,
            store_timeout=options.store_timeout,
            end_grace=options.end_grace,
            unload_after=unload_after,
            thread=threading.get_ident(),
            token=trio.lowlevel.current_trio_token(),
            clock=trio.lowlevel.current_clock().current_time,
            pacing_clock=pacing_clock(),
            pacer=Pacer(pacing_clock()),
        )
        name, plane_id = options.name or "", subscriptions.plane_id
        with ungrouped:
            async with trio.open_nursery() as nursery:
                if isinstance(transport, Relay):
                    from .remote.client import Client  # many programs do without, and these cost import time
                    from .remote.rpc import Link
                    from .remote.server import answerer

                    link = Link(transport, name, plane_id, partial(answerer, env, table, bool(ledger)), options.log)
                    nursery.start_soon(link.serve, name="m4trix link")
                try:
                    if lookout is not None:
                        await nursery.start(lookout.serve, name="m4trix lookout")
                        table.on_restored(lookout.note_restored)
                    if ledger and (recover or not ledger.is_read_only):
                        from .recovery.ownership import Ownership  # many programs do without, and it costs import time

                        ownership = Ownership(env, table, nursery, ledger, (name, plane_id), lease, recover)
                        await ownership.start()
                    on_answer = (lambda: None) if ownership is None else ownership.note_answer
                    desk = QuestionDesk(
                        ledger or own_questions, routes, options.name, options.max_event_bytes, on_answer
                    )
                    others = None if link is None else Client(link, env, lookout is not None)
                    with ungrouped:
                        async with trio.open_nursery() as errands:
                            services = Services(
                                env, table, others, ownership, lookout, desk, partial(_start_errand, errands, env.log)
                            )
                            yield Plane(Starter(services, nursery, limits, options.on_busy), subscriptions)
                            if ownership is not None:
                                await ownership.catch_up()
                            await table.close(math.inf, "plane-closed")
                finally:
                    with trio.CancelScope(shield=True):
                        await table.close(0, "plane-closed")
                    subscriptions.close()
                    if lookout is not None:
                        lookout.close()
                    if ownership is not None:
                        await ownership.close()
                    if link is not None:
                        link.close()


def _start_errand(errands: trio.Nursery, log: Log, errand: Callable[[], Awaitable[None]], what: str) -> None:
    async def run() -> None:
        try:
            await errand()
        except Exception as error:
            log.error(f"The plane could not {what}.", error)

    try:
        errands.start_soon(run, name="m4trix errand")
    except RuntimeError:
        raise PlaneClosedError(f"The plane is closed, and cannot {what}. Attach from an open one.") from None
