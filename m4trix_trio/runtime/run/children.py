"""What a child run knows of the invocations that wait for it.

A child runs in its caller's task, so whatever cancels the caller cancels the child.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ...core.errors import ConcurrencyDeadlockError
from ...core.usage import Usage
from ...observe.observer import RunTrace
from ...wiring.setup import Binding
from .state import RunState


class Caller(msgspec.Struct, frozen=True, eq=False):
    """The invocation that started a child run. `state` and `trace` are those of that invocation's run."""

    parent: "Caller | None"
    run_id: str
    state: RunState
    trace: RunTrace | None
    #: Counts a child's usage in the caller's run.
    charge: Callable[[Usage], None]
    #: Whether an invocation of this agent is waiting in the caller's run: for the child, or for any reply.
    is_waiting: Callable[[Binding], bool]
    #: Gives the `Questions` of the caller's run.
    questions: Callable[[], Any]


def ancestors(caller: Caller | None) -> Iterator[Caller]:
    while caller is not None:
        yield caller
        caller = caller.parent


def charge_ancestors(caller: Caller | None, usage: Usage | None) -> None:
    for each in ancestors(caller):
        if usage is not None:
            each.charge(usage)


def cap_deadlock(binding: Binding, caller: Caller | None) -> ConcurrencyDeadlockError | None:
    """The error for an agent that needs a permit of a full cap, if an ancestor holds one while it waits in turn."""
    if not any(each.is_waiting(binding) for each in ancestors(caller)):
        return None
    return ConcurrencyDeadlockError(
        f'Agent "{binding.agent.id}" is at concurrency={binding.agent.concurrency}, and an invocation of it waits '
        "in an ancestor of this child run, so the child might wait for ever. Raise the cap, or give the child its own "
        "agent."
    )
