"""What a run lets go of when it begins to wait, and takes back when it wakes: its `max_duration`, and its turn."""

from collections.abc import Callable
from typing import Protocol

import trio

from ...stores.run_info import RunStatus, RunSummary
from .environment import RunEnvironment, RunSpec
from .state import RunState
from .summary import note_run


class RestNotes(Protocol):
    """The run's claim, on a SQL store."""

    def note_waiting(self, due: float, time_left: float, holds_turn: bool) -> None: ...

    def note_awake(self, time_left: float) -> None: ...


class Resting:
    def __init__(
        self,
        env: RunEnvironment,
        spec: RunSpec,
        state: RunState,
        timer: trio.CancelScope,
        claim: RestNotes | None,
        unload: Callable[[], None] | None,
    ) -> None:
        """The deadline of `timer` is the run's `max_duration`."""
        #: None if a caller or a parent holds the run, or it cannot be recovered.
        self.unload = unload
        self._env, self._spec, self._state, self._timer, self._claim = env, spec, state, timer, claim

    def begin(self, due: float, gives_up_turn: bool) -> None:
        """`due` is when the first of its waits runs out."""
        self._state.wait(self._env.clock())
        self._timer.deadline = self._state.deadline
        if gives_up_turn:
            self._env.runs.give_up_turn(self._spec)
        if self._claim is None:
            self._note("waiting")
        else:
            self._claim.note_waiting(due, self._state.time_left, not gives_up_turn)

    async def regain_turn(self) -> None:
        await self._env.runs.regain_turn(self._spec)

    def end(self) -> None:
        if self._state.wake(self._env.clock()):
            self._timer.deadline = self._state.deadline
            if self._claim is None:
                self._note("running")
            else:
                self._claim.note_awake(self._state.time_left)

    def _note(self, status: RunStatus) -> None:
        spec, state = self._spec, self._state
        parent_id = None if spec.caller is None else spec.caller.run_id
        note_run(self._env, spec, RunSummary(status, None, parent_id, state.usage, state.own_usage))
