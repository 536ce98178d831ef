"""Runs that an agent starts and waits for.

A child is held in its caller's task, so whatever cancels the caller cancels the child. It takes no turn and
passes a closing plane, since its parent is already in.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import trio

from ..core import checks
from ..core.errors import ConcurrencyDeadlockError
from ..core.outcome import Outcome
from ..core.usage import Usage
from ..wiring.setup import MAIN

if TYPE_CHECKING:
    from .holder import HeldRun
    from .live import LiveRun
    from .worker import Worker


class Child:
    """A child run that has been checked, and has not started."""

    def __init__(self, caller: Worker, payload: object, context_id: str | None, limits: Mapping[str, Any]) -> None:
        self._caller = caller
        self._context_id = None if context_id is None else checks.identifier("context_id", context_id)
        self._limits = caller.run.rules.limits.override(limits, beside="context_id")
        self._start = caller.run.services.prepare(payload, MAIN)

    async def execute(self, *, log_failure: bool) -> Outcome:
        await trio.lowlevel.checkpoint_if_cancelled()
        caller, parent, name = self._caller, self._caller.run, self._start[0].name
        if caller.closed and not caller.is_spared:
            raise parent.ended_error()
        cause = caller.new_stamp(None)
        if breach := parent.rules.check_depth(name, cause.depth, cause.agent_id):
            raise parent.breach(breach)
        if isinstance(run := await self._find_or_make(), Outcome):
            return run
        parent.services.registry.arrive(run, "parallel")
        if breach := run.rules.check_depth(name, cause.depth, None):
            run.end(breach)
            await trio.lowlevel.cancel_shielded_checkpoint()
        await run.hold("caller-cancelled", cause)
        outcome = run.result()
        if log_failure:
            run.log_failure()
        return outcome

    async def _find_or_make(self) -> HeldRun | Outcome:
        return self._caller.run.new_child(self._caller, self._context_id, None, self._limits, self._start)


def charge_callers(caller: Worker | None, usage: Usage | None) -> None:
    """What a child uses counts in each of its ancestors."""
    while caller is not None and usage is not None:
        usage, caller = caller.charge_for_child(usage), caller.run.caller


def callers_of(run: LiveRun) -> Iterator[Worker]:
    """The invocations that are waiting for this run, nearest first."""
    while run.caller is not None:
        yield run.caller
        run = run.caller.run


def cap_deadlock(worker: Worker) -> ConcurrencyDeadlockError | None:
    """The error for a worker that is about to wait for a permit, if an ancestor holds one while it waits in turn.

    It waits for the child itself, or for a reply that the child's caller may owe it.
    """
    for caller in callers_of(worker.run):
        askers = (request.asker for request in caller.run.requests.values())
        if caller.binding is worker.binding or worker.binding in askers:
            break
    else:
        return None
    return ConcurrencyDeadlockError(
        f'Agent "{worker.agent.id}" is at concurrency={worker.agent.concurrency}, and an invocation of it waits in an '
        "ancestor of this child run, so the child might wait for ever. Raise the cap, or give the child its own agent."
    )
