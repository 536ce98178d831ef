"""From a call of `execute`, `start` or `stream` to a run that may admit its start event."""

from collections.abc import Mapping
from typing import Any

import trio

from ..core import checks
from ..core.envelope import new_id
from ..core.errors import StoreTimeoutError
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..stores import StoreKey
from ..stores.interface import duplicate_run
from ..wiring.setup import MAIN
from . import endings
from .handle import prepare
from .live import LiveRun
from .options import checked_on_busy
from .services import Services


@trio.lowlevel.enable_ki_protection
async def arrive(services: Services, limits: Limits, payload: object, given: Mapping[str, Any]) -> LiveRun:
    """Check everything, and wait for the run's turn. The caller must then have the run held.

    Nothing is awaited before the run has its place in line. Cancelled or refused, it leaves nothing.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    options = dict(given)
    context_id, run_id = options.pop("context_id", None), options.pop("run_id", None)
    principal, on_busy = options.pop("principal", None), options.pop("on_busy", None)
    key = StoreKey.of(new_id() if context_id is None else context_id, principal)
    if run_id is not None:
        checks.identifier("run_id", run_id)
    on_busy = services.options.on_busy if on_busy is None else checked_on_busy(on_busy)
    limits = limits.override(options)
    start = prepare(services, payload, MAIN)
    services.registry.check_open()

    hold = services.store.hold(key, named=context_id is not None) if hasattr(services.store, "hold") else None
    run = LiveRun(services, key, run_id, new_id(), principal, limits, start, hold)
    try:
        if run_id is not None and hold is not None and hold.has_run(run_id):
            raise duplicate_run(key, run_id)
        must_wait = services.registry.arrive(run, on_busy)
        # Otherwise the start event's own append finds a used id, before anything has happened.
        if run_id is not None and hold is None and (must_wait or not start[0].durable):
            await _refuse_used_id(services, key, run_id)
        if must_wait:
            await services.registry.take_turn(run, on_busy)
    except BaseException:
        run.end(endings.cancelled("caller-cancelled"))
        await run.finish()
        raise
    if run.rules.ending is not None:
        await run.finish()
        (await run.finished()).raise_for_status()
    return run


async def _refuse_used_id(services: Services, key: StoreKey, run_id: str) -> None:
    with trio.move_on_after(services.options.store_timeout):
        if await services.store.read_run(key, run_id):
            raise duplicate_run(key, run_id)
        return
    raise StoreTimeoutError(f"The store did not say within store_timeout whether the run id {run_id!r} is used.")


async def begun(run: LiveRun, admitted: trio.Event) -> Outcome | None:
    """Wait until the start event is stored. If it never will be, return the outcome or raise the refusal."""
    await admitted.wait()
    if run.seq and (run.writer is None or await run.writer.wait(1)):
        return None
    outcome = await run.finished()
    if run.refusal is not None:
        raise run.refusal
    return outcome
