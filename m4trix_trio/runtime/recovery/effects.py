"""The effect log of one invocation: what it records, and how a rerun is held to what is stored (G22).

The store always has a prefix of what an attempt did. So a faithful rerun repeats all that is stored of a scope without
finishing anything new there.

- If the scope has one task, its effects have one order. Anything but the next stored effect is a contradiction.
- If it has several, a new effect waits until the others have repeated the rest. If they cannot, or if the scope returns
  first, that is a contradiction.
- But the agent's own lock may be keeping them back, held by the task that waits. So if a task is waiting for a lock,
  and nothing is repeated for `PATIENCE_SECONDS`, new effects go ahead. New emits are held back even then, until a
  request, a wait for an answer, a read or a new step's emit must come after them.

Tasks are given their outcomes in the order of the log, in the first attempt as in a rerun, so that an agent may act on
which came first. If no task asks for the next one for `PATIENCE_SECONDS`, the earliest that is asked for goes ahead.
"""

import bisect
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio
from trio.lowlevel import Task

from ...agents.scopes import Effect, Kind, Normalize, Outcome, Past, Scope, State
from ...core.errors import DivergedError
from ...core.scheduling import Alarm
from ...core.tasks import is_held_up, waits_for_a_lock
from . import records
from .journal import Note
from .past import OPTIONAL, Rerun, ScopePast, StoredEffect, describe
from .records import EffectRecord

PATIENCE_SECONDS = 1.0
#: A task that is busy outside any effect is given this long to come to what is stored.
MOST_PATIENCE_SECONDS = 600.0
#: An outcome is given once no earlier one has been asked for in this many turns of the scheduler.
QUIET_TURNS = 6
#: The store must have these soon, since a deadline is in them.
_TIMED = ("sleep", "wait", "request")


class Recorder(NamedTuple):
    """What the log needs of its run."""

    #: Takes a note, the place that it must not be stored before, and whether it needs a write of its own.
    note: Callable[[Note, int, bool], int]
    #: Waits until the note with this number is stored, or with None all.
    stored: Callable[[int | None], Awaitable[None]]
    place: Callable[[], int]
    is_open: Callable[[], bool]
    diverge: Callable[[str], DivergedError]


class _Replay:
    """One scope of a rerun."""

    def __init__(self, past: ScopePast) -> None:
        self.past = past
        #: Set once new effects may go ahead. Once it has been stuck, some may whenever a task waits for a lock.
        self.is_over = trio.Event()
        self.is_stuck = False
        self.held: list[Callable[[], object]] = []
        #: The tasks that can repeat nothing more until something new finishes, with their nurseries before that.
        self.blocked: dict[Task, int] = {}
        if not past.unrepeated:
            self.is_over.set()

    def make_way_for(self, kind: Kind) -> None:
        """It is stuck, and a new effect goes ahead. The lock may order that after any task's emits, so all go first."""
        if kind == "request" or (kind == "wait" and self.held):  # its answer may depend on later ones too
            self.finish()
        elif kind in ("emit", "read"):
            self._release()

    def finish(self) -> None:
        self.is_over.set()
        self._release()

    def _release(self) -> None:
        held, self.held = self.held, []
        for act in held:
            act()


class InvocationEffects:
    def __init__(self, agent_id: str, trigger: int, run: Recorder, rerun: Rerun | None, is_lenient: bool) -> None:
        """It `is_lenient` in a run that format 2 began, which stored no scopes, and let a rerun differ."""
        self._agent_id, self._trigger, self._run = agent_id, trigger, run
        self._rerun, self._is_lenient = rerun, is_lenient
        self._replays = {} if rerun is None else {id: _Replay(past) for id, past in rerun.scopes.items()}
        #: The outcomes that tasks are asking for, latest first.
        self._asked_for: list[tuple[int, Alarm]] = []
        #: The scope's id and the key of the effect that began last, and the number of its note.
        self._last_begun: tuple[tuple[str, str], int] | None = None

    # Comparing

    def recall(self, effect: Effect, normalize: Normalize | None) -> Past | None:
        scope = effect.scope
        if self._rerun is None or not self._run.is_open():
            return None
        replay = self._replays.get("" if self._is_lenient and effect.kind in ("emit", "request") else scope.id)
        found = None if replay is None else replay.past.find(effect, normalize, in_any_order=self._is_lenient)
        if self._is_lenient and not found and self._rerun.repeats_format_2(effect):
            return Past("", outcome=Outcome("succeeded", b"null", 0))
        if replay is not None and not self._is_lenient:
            self._check(effect, found, replay)
        return found.as_past(trio.current_time() - records.wall_clock()) if found else None

    def _check(self, effect: Effect, found: StoredEffect | None, replay: _Replay) -> None:
        unrepeated, now = replay.past.unrepeated, describe(effect.kind, effect.name)
        if effect.kind in ("request", "question") and replay.past.is_ambiguous(effect):
            raise self._run.diverge(f"two of its tasks made {now} with equal payloads, which cannot be told apart")
        is_optional = effect.kind in OPTIONAL or (found is not None and not found.must_be_repeated)
        expected = next(iter(unrepeated), found)
        if expected is not None and expected is not found and not is_optional and effect.scope.is_sequential:
            if (expected.record.kind, expected.name) == (effect.kind, effect.name):
                raise self._run.diverge(f"{now} has other values than before")
            raise self._run.diverge(f"it came to {now} where before it had {expected}")
        if found is not None and found in unrepeated:
            del unrepeated[found]
            if not unrepeated:
                replay.finish()

    def _unfinished_replay(self, scope: Scope) -> _Replay | None:
        replay = None if self._is_lenient else self._replays.get(scope.id)
        return None if replay is None or replay.is_over.is_set() else replay

    async def before_doing(self, effect: Effect) -> None:
        scope = effect.scope
        if effect.past is None:
            self._make_way_in_ancestors(scope, effect.kind)
        if (replay := self._unfinished_replay(scope)) is None:
            return
        if effect.past is not None and effect.past.cancellations:  # more may follow once it is cancelled again
            return
        task = scope.waiting_task
        replay.blocked[task] = len(task.child_nurseries)
        stalled = 0.0
        while effect.past is None and not replay.is_over.is_set() and not scope.is_sequential:
            if replay.is_stuck and waits_for_a_lock(scope.task, replay.blocked.get):
                return replay.make_way_for(effect.kind)
            left = len(replay.past.unrepeated)
            with trio.move_on_after(PATIENCE_SECONDS):
                await replay.is_over.wait()
            stalled = stalled + PATIENCE_SECONDS if left == len(replay.past.unrepeated) else 0
            if not stalled or replay.is_over.is_set():
                continue
            if waits_for_a_lock(scope.task, replay.blocked.get):
                replay.is_stuck = True
            elif stalled >= MOST_PATIENCE_SECONDS or is_held_up(scope.task, replay.blocked.get):
                if effect.kind in OPTIONAL:
                    return
                raise self._not_repeated(replay)

    def _make_way_in_ancestors(self, scope: Scope, kind: Kind) -> None:
        """What a new step publishes or reads must come after the emits that were held back before it began."""
        for each in () if scope.parent is None or not self._replays else scope.parent.and_ancestors():
            if (replay := self._unfinished_replay(each)) is not None and replay.is_stuck and replay.held:
                replay.make_way_for(kind)

    def when_sure(self, scope: Scope, act: Callable[[], object]) -> None:
        replay = None if self._is_lenient else self._replays.get(scope.id)
        if replay is not None and replay.past.unrepeated and scope.is_sequential:
            raise self._not_repeated(replay)
        if replay is None or replay.is_over.is_set():
            self._make_way_in_ancestors(scope, "emit")
            act()
        else:
            replay.held.append(act)

    def close_scope(self, scope: Scope, has_returned: bool) -> None:
        replay = None if self._is_lenient else self._replays.pop(scope.id, None)
        if replay is not None and replay.past.unrepeated and has_returned and self._run.is_open():
            raise self._not_repeated(replay)

    def _not_repeated(self, replay: _Replay) -> DivergedError:
        return self._run.diverge(f"it did not repeat {next(iter(replay.past.unrepeated))}")

    async def in_stored_order(self, scope: Scope, position: int, note: int = 0) -> None:
        replay = self._replays.get(scope.id)
        ungiven: dict[int, None] = {} if replay is None else replay.past.ungiven
        if all(each.is_sequential for each in scope.and_ancestors()):
            ungiven.pop(position, None)
            if note:
                await self._run.stored(note)
            return
        asked_for, entry, quiet = self._asked_for, (position, Alarm()), 0
        bisect.insort(asked_for, entry, key=lambda each: -each[0])
        try:
            if note:
                await self._run.stored(note)
            while quiet < QUIET_TURNS:
                if asked_for[-1] is not entry:
                    quiet = 0
                    await entry[1].wait()
                elif next(iter(ungiven), position) < position:
                    with trio.move_on_after(PATIENCE_SECONDS) as patience:
                        await entry[1].wait()
                    # If an earlier one has been asked for meanwhile, it is that one which goes ahead.
                    may_go_ahead = patience.cancelled_caught and asked_for[-1] is entry
                    while may_go_ahead and next(iter(ungiven), position) < position:
                        del ungiven[next(iter(ungiven))]
                else:
                    quiet += 1
                    await trio.lowlevel.checkpoint()
        finally:
            ungiven.pop(position, None)
            asked_for.pop() if asked_for[-1] is entry else asked_for.remove(entry)
            if asked_for:
                asked_for[-1][1].ring()

    # Recording

    def record(self, effect: Effect, event: int) -> None:
        if not self._run.is_open() or (effect.kind == "emit" and not effect.scope.id):
            return
        left = effect.deadline - trio.current_time()
        record = self._new_record(
            effect,
            name="" if event else effect.name,
            input=records.NULL if event else msgspec.Raw(effect.input),
            # A first attempt does not compare its emits, so equal ones are counted when they are read back.
            number=0 if effect.kind == "emit" else effect.number,
            event=event,
            deadline=None if left == math.inf else records.wall_clock() + left,
            is_twin=effect.is_twin,
        )
        self._last_begun = (effect.scope.id, effect.key), self._run.note(record, record.after, effect.kind in _TIMED)

    def record_end(self, effect: Effect, state: State, value: bytes) -> int:
        if (replay := self._replays.get(effect.scope.id)) is not None:
            replay.blocked.pop(effect.scope.waiting_task, None)
        if not self._run.is_open():
            return 0
        record = self._new_record(effect, state=state, value=msgspec.Raw(value))
        return self._run.note(record, record.after, effect.kind not in (*OPTIONAL, "request"))

    def _new_record(self, effect: Effect, event: int = 0, **fields: Any) -> EffectRecord:
        place, at = event or self._run.place(), round(records.wall_clock(), 3)
        ids = self._agent_id, self._trigger, effect.kind, effect.scope.id, effect.key
        return EffectRecord(*ids, event=event, after=place, at=at, **fields)

    async def stored(self, but: Effect | None = None) -> None:
        last = self._last_begun
        await self._run.stored(last[1] - 1 if last and but and last[0] == (but.scope.id, but.key) else None)
