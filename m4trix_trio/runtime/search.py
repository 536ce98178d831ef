"""Finding out where a run is, when this plane does not have it.

Nothing records which plane has a run, so nothing can be out of date: the planes are asked. History is read between
the askings, since the run may end meanwhile.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import trio

from ..core.envelope import token_of
from .remote.caller import RemoteRun
from .remote.link import BEAT_SECONDS, EVERYONE, SILENT_BEATS, Call, Link, cut_off
from .remote.messages import Locate

if TYPE_CHECKING:
    from .handle import Run

ROUND_SECONDS = 0.25


async def search(run: Run, *, patient: bool = False, again: bool = False) -> RemoteRun | None:
    """Return the run on another plane, or None once `run` is live here or has its outcome.

    Raises `UnknownRunError`, `RunUnavailableError` or `TransportError`. A recovering plane first waits out the owner's
    lease, and if it is `patient`, for as long as the run is unfinished. If it looks `again`, it asks only briefly.
    """
    services, question = run._services, Locate(run._key, run.id)
    link, keeper = services.link, services.keeper
    patience, is_first = (1 if again else SILENT_BEATS) * BEAT_SECONDS if link else 0, True
    deadline = trio.current_time() + patience
    with link.call(question, None) if link else nullcontext() as call:
        owner = link and call and await _ask(link, call, link.owners.get((run._key, run.id)))
        while not owner:
            stored = await run._read()
            if await run._look_here():
                return None
            if link and call and (owner := await _ask(link, call, EVERYONE)):
                break
            if not stored:
                raise run._unknown()
            left = keeper and await keeper.takeover.prospect(token_of(stored[0].event_id))
            # With no record left it has just ended, or never had one. One more round tells which.
            if keeper and (is_first or left == 0 or (patient and left)):
                deadline = max(deadline, trio.current_time() + (left or 0) + patience + 4 * ROUND_SECONDS)
            elif trio.current_time() >= deadline:
                is_deaf = link and trio.current_time() - link.heard_at > BEAT_SECONDS
                raise cut_off(question) if is_deaf else run._unavailable()
            is_first = False
            if not link:
                await trio.sleep(ROUND_SECONDS)
    assert link is not None
    link.found(question, owner)
    return RemoteRun(link, services, owner, run._key, run.id, run._learn)


async def _ask(link: Link, call: Call, address: str | None) -> str | None:
    """The call stays open between rounds, so a slow answer still counts."""
    if address is not None:
        with trio.move_on_after(ROUND_SECONDS):
            await link.ready.wait()
            link.ask(call, address)
            await call.answer()
    return call.peer
