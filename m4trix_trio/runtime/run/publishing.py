"""Publishing into a run from outside: its start event, and whatever a handle publishes or requests (G6)."""

from functools import partial
from typing import Any

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled

from ...agents.host import Expectation
from ...core.codec import Draft
from ...core.envelope import Envelope, Meta
from ...stores.run_pages import read_run_page
from ...wiring.routes import Route
from .parts import RunParts
from .state import Phase


def admit_from_outside(run: RunParts, route: Route, draft: Draft, stamp: Meta) -> int:
    if not run.state.is_open:
        raise run.state.stopped_error(run.spec.id)
    seq = run.admit(route, draft, stamp, None)
    if not run.idle.work:  # no agent listens to it, and still it restarts the idle timeout (G15)
        run.idle.restart()
    return seq


async def publish(run: RunParts, route: Route, draft: Draft, correlation_id: str | None) -> None:
    """Return once the event is stored. Cancelled while it waits for room, it has published nothing."""
    await checkpoint_if_cancelled()
    if run.state.phase is Phase.WAITING:
        await run.awake()
    stamp = run.spec.stamp(correlation_id)
    if route.durable and not run.line.has_room(route) and not run.line.may_pass(route, draft, stamp):
        seq = await _wait_for_room(run, route, draft, stamp)
    else:
        seq = admit_from_outside(run, route, draft, stamp)
        await cancel_shielded_checkpoint()
    if run.writer is not None and not await run.writer.wait(seq) and not await _has_left_with(run, seq):
        raise run.state.stopped_error(run.spec.id) from run.state.error


async def request(run: RunParts, route: Route, draft: Draft, expectation: Expectation) -> Envelope[Any]:
    with run.replies.new_request(route, expectation, None) as pending, trio.move_on_at(pending.deadline):
        await checkpoint_if_cancelled()
        await run.awake()
        stamp = run.spec.stamp(pending.id)
        if route.durable and not run.line.has_room(route) and not run.line.may_pass(route, draft, stamp):
            await _wait_for_room(run, route, draft, stamp)
        else:
            admit_from_outside(run, route, draft, stamp)
        await pending.wait()
    return await pending.reply()


async def refuse(error: Exception) -> Any:
    """What `publish` and `request` come to once the run has finished."""
    await checkpoint_if_cancelled()
    raise error


async def _wait_for_room(run: RunParts, route: Route, draft: Draft, stamp: Meta) -> int:
    if run.readers.pacing is not None:
        run.readers.pacing.wake_flushes()
    return await run.line.wait(route, partial(admit_from_outside, run, route, draft, stamp), None)


async def _has_left_with(run: RunParts, seq: int) -> bool:
    """Whether the run has left with this event stored after all, by a write whose answer was lost."""
    if not run.state.is_leaving or run.env.runs.is_closing:
        return False
    spec = run.spec
    return await read_run_page(run.env.store, spec.key, spec.id, after=f"{spec.token}-{seq}", limit=1) is not None
