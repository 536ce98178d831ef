"""From a call of `execute`, `start` or `stream` to a run that may admit its start event."""

from collections.abc import Mapping
from typing import Any

import trio

from ..core import checks
from ..core.limits import Limits
from ..stores.interface import duplicate_run
from ..wiring.setup import MAIN
from . import endings
from .fence import Fence
from .holder import HeldRun
from .options import OnBusy, checked_on_busy
from .services import Services


@trio.lowlevel.enable_ki_protection
async def arrive(
    services: Services, limits: Limits, payload: object, given: Mapping[str, Any], fence: Fence | None
) -> HeldRun:
    """Check everything, and wait for the run's turn. The caller must then have the run held.

    Cancelled or refused, it leaves nothing.
    """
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
    try:
        if services.keeper is not None and fence is None:
            services.keeper.enrol(run)
        await _line_up(run, on_busy, start[0].durable)
    except BaseException:
        run.end(endings.cancelled("caller-cancelled"))
        await run.finish()
        raise
    if run.rules.ending is not None:
        await run.finish()
        await raise_for_false_start(run)
    return run


async def _line_up(run: HeldRun, on_busy: OnBusy, durable_start: bool) -> None:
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
        await registry.take_turn(run, on_busy)


async def raise_for_false_start(run: HeldRun) -> None:
    """Say why a run finished without storing its start event."""
    outcome = await run.finished()
    if run.refusal is not None:
        raise run.refusal
    outcome.raise_for_status()
