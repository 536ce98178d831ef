"""From a call of `execute`, `start` or `stream` to a run that may admit its start event."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import attrs
import trio

from ..core import checks
from ..core.hosting import require_trio
from ..core.limits import Limits
from ..core.scheduling import ungrouped
from ..wiring.setup import MAIN
from .handles.locator import Services
from .options import OnBusy, checked_on_busy
from .run.environment import RunSpec
from .run.logs import Fence
from .run.run import LiveRun

#: Called with the context's id and the run's if a run has to wait for its turn, and cancelled when the wait is over.
WhileQueued = Callable[[str, str], Awaitable[object]]


@attrs.frozen
class Starter:
    """Starts runs with the defaults of one plane, session or bridge."""

    services: Services
    #: The plane's nursery, for runs that no caller holds.
    nursery: trio.Nursery
    limits: Limits
    on_busy: OnBusy
    fence: Fence | None = None

    @trio.lowlevel.enable_ki_protection
    async def arrive(
        self,
        payload: object,
        given: Mapping[str, Any],
        while_queued: WhileQueued | None = None,
        cause: str | None = None,
    ) -> LiveRun:
        """Check everything, and wait for the run's turn. The caller must then run it.

        Cancelled or refused, it leaves nothing.
        """
        require_trio()
        await trio.lowlevel.checkpoint_if_cancelled()
        env, table, ownership, options = self.services.env, self.services.table, self.services.ownership, dict(given)
        context_id, run_id = options.pop("context_id", None), options.pop("run_id", None)
        principal, on_busy = options.pop("principal", None), options.pop("on_busy", None)
        if run_id is not None:
            checks.identifier("run_id", run_id)
        on_busy = self.on_busy if on_busy is None else checked_on_busy(on_busy)
        limits = self.limits.override(options, beside="context_id, run_id, principal, on_busy")
        start = env.prepare(payload, MAIN)
        table.check_open()

        spec = RunSpec.new(
            env.store, context_id, run_id, principal, limits, self.fence, cause, 0, None, on_busy != "parallel"
        )
        run = LiveRun(env, spec, start, None if ownership is None else ownership.new_claim(spec))
        try:
            # A run's first write finds a used id. The store is asked beforehand only where that would be too late.
            if run_id is not None:
                await run.check_id_is_unused(ask_store=(spec.key, run_id) in table.remembered)
                table.check_open()
            must_wait = run.state.is_open and table.add(run, on_busy)
            if run_id is not None and not (must_wait and ownership):  # joining the store's line finds it too
                await run.check_id_is_unused(ask_store=must_wait or not start[0].durable)
            if must_wait:
                await self._wait_for_turn(run, on_busy, while_queued)
        except BaseException:
            run.cancel("caller-cancelled")
            await run.finish()
            raise
        if not run.state.is_open:
            await run.finish()
            await raise_why_not_started(run)
        return run

    async def _wait_for_turn(self, run: LiveRun, on_busy: OnBusy, while_queued: WhileQueued | None) -> None:
        """Return when the run is live, or has been stopped while it waited."""
        table = self.services.table
        await self._join_line(run, on_busy)
        if on_busy == "interrupt" and run.state.is_open:
            table.interrupt_for(run)
        if run.state.is_open and not table.take_turn(run):
            async with calling(while_queued, run.spec.key.context_id, run.spec.id) if while_queued else nullcontext():
                while run.state.is_open and not table.take_turn(run):
                    await run.wait_for_turn()
                    await self._join_line(run, "queue")  # in case it has lost its place

    async def _join_line(self, run: LiveRun, on_busy: OnBusy) -> None:
        """On a SQL store. A context is not busy for a run whose plane has died, unless that run can go on."""
        ownership = self.services.ownership
        while ownership and run.claim and not run.claim.is_in_line and run.state.is_open:
            busy = await run.join_line(on_busy)
            await trio.lowlevel.checkpoint_if_cancelled()
            if busy is not None and not await ownership.clear_dead_from_line(run.spec.key):
                raise busy


@asynccontextmanager
async def calling(while_queued: WhileQueued, context_id: str, run_id: str) -> AsyncIterator[None]:
    """Run `while_queued` beside the block."""
    with ungrouped:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(while_queued, context_id, run_id)
            yield
            nursery.cancel_scope.cancel()


async def raise_why_not_started(run: LiveRun) -> None:
    """For a run that finishes without storing its start event."""
    await run.finished()
    run.result().raise_for_status()
