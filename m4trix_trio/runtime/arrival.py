"""From a call of `execute`, `start` or `stream` to a run that may admit its start event."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import trio

from ..core import checks
from ..core.hosting import require_trio
from ..core.limits import Limits
from ..core.scheduling import ungrouped
from ..stores.interface import duplicate_run
from ..wiring.setup import MAIN
from . import endings
from .fence import Fence
from .holder import HeldRun
from .options import OnBusy, checked_on_busy
from .services import Services

#: Called with the context's id and the run's if a run has to wait for its turn, and cancelled when the wait is over.
WhileQueued = Callable[[str, str], Awaitable[object]]


@trio.lowlevel.enable_ki_protection
async def arrive(
    services: Services,
    limits: Limits,
    payload: object,
    given: Mapping[str, Any],
    fence: Fence | None,
    while_queued: WhileQueued | None = None,
    cause: str | None = None,
) -> HeldRun:
    """Check everything, and wait for the run's turn. The caller must then have the run held.

    Cancelled or refused, it leaves nothing.
    """
    require_trio()
    await trio.lowlevel.checkpoint_if_cancelled()
    options = dict(given)
    context_id, run_id = options.pop("context_id", None), options.pop("run_id", None)
    principal, on_busy = options.pop("principal", None), options.pop("on_busy", None)
    if run_id is not None:
        checks.identifier("run_id", run_id)
    on_busy = services.options.on_busy if on_busy is None else checked_on_busy(on_busy)
    limits = limits.override(options, beside="context_id, run_id, principal, on_busy")
    start = services.prepare(payload, MAIN)
    services.registry.check_open()

    run = HeldRun(services, context_id, run_id, principal, limits, start, fence)
    run.cause = cause
    try:
        if services.keeper is not None and fence is None:
            services.keeper.enrol(run)
        await _line_up(run, on_busy, start[0].durable, while_queued)
    except BaseException:
        run.end(endings.cancelled("caller-cancelled"))
        await run.finish()
        raise
    if run.rules.ending is not None:
        await run.finish()
        await raise_for_false_start(run)
    return run


async def _line_up(run: HeldRun, on_busy: OnBusy, durable_start: bool, while_queued: WhileQueued | None) -> None:
    registry, named = run.services.registry, run.id is not run.token
    if run.id_is_used:
        raise duplicate_run(run.key, run.id)
    # In a store that waits, the run's first append finds a used id. Where that would be too late, it is asked first.
    writer = run.writer if named and run.context_hold is None else None
    if writer is not None and (run.key, run.id) in registry.remembered:
        await writer.check_unused()
        if run.rules.ending is not None:
            return
        registry.check_open()
    must_wait = registry.arrive(run, on_busy)
    if writer is not None and (must_wait or not durable_start):
        await writer.check_unused()
    if must_wait:
        async with calling(while_queued, run) if while_queued and run.rules.ending is None else nullcontext():
            await registry.take_turn(run, on_busy)


@asynccontextmanager
async def calling(while_queued: WhileQueued, run: HeldRun) -> AsyncIterator[None]:
    """Run `while_queued` beside the block."""
    with ungrouped:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(while_queued, run.key.context_id, run.id)
            yield
            nursery.cancel_scope.cancel()


async def raise_for_false_start(run: HeldRun) -> None:
    """Say why a run finished without storing its start event."""
    outcome = await run.finished()
    if run.refusal is not None:
        raise run.refusal
    outcome.raise_for_status()
