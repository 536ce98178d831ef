"""What `explore(restarts=True)` does: it hands each run over as its effects are stored, and lets it be taken again."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import msgspec
import trio

from ..core.errors import ArgumentError, DivergedError
from ..core.outcome import Outcome
from ..core.scheduling import Wakeup
from ..runtime.network import PLANE_STAND_IN, AgentNetwork, PlaneOpener
from ..runtime.plane import Plane
from ..runtime.recovery.records import EffectRecord
from ..runtime.run.run import LiveRun
from ..runtime.run_table import RunTable
from ..stores.sql.writes import Append
from .disk import ENDLESS_LEASE, DiskAccess, new_disk

#: A failure lists this many of the last restarts.
SHOWN_RESTARTS = 8


class Restarts:
    """One schedule's. Even seeds restart at every effect, and odd ones at about half, so that some attempts go far."""

    def __init__(self, seed: int) -> None:
        #: What each restart came after.
        self.log: list[str] = []
        self._chance, self._random = 0.5 if seed % 2 else 1.0, random.Random(seed)
        self._disks: dict[AgentNetwork, DiskAccess] = {}
        self._tables: dict[RunTable, AgentNetwork] = {}
        self._seen: set[object] = set()
        #: By key, the words for each effect that has begun. The record of its end has no name.
        self._names: dict[str, str] = {}
        self._cleanup = ExitStack()
        self._scope = trio.CancelScope()
        self._diverged: DivergedError | None = None

    async def run(self, scenario: Callable[[], Awaitable[object]]) -> None:
        """A run that diverges fails the scenario, whether or not that looks at its outcome."""
        PLANE_STAND_IN.set(self._open_plane)
        try:
            with self._cleanup, self._scope:
                await scenario()
        except Exception:
            if self._diverged is None:
                raise
        if self._diverged is not None:
            raise self._diverged
        if not self._seen:
            raise ArgumentError(
                "restarts=True found nothing to interrupt. In the scenario, open a plane with network.run(), and begin "
                "a run with plane.start or plane.execute whose agents have an effect before its end."
            )

    def describe(self) -> str:
        lines = self.log[-SHOWN_RESTARTS:]
        which = "" if len(lines) == len(self.log) else f", the last {len(lines)} of them"
        return "\n  ".join([f"Restarts: {len(self.log)}{which}", *lines])

    @asynccontextmanager
    async def _open_plane(self, network: AgentNetwork, open_on: PlaneOpener) -> AsyncIterator[Plane]:
        if network not in self._disks:
            self._disks[network] = DiskAccess(self._cleanup.enter_context(new_disk()), self._on_commit, polls=False)
        access = self._disks[network]
        async with open_on(access.store, ENDLESS_LEASE) as opened:
            plane = _Plane(opened)
            self._tables[plane.table] = network
            try:
                yield plane
                # A closing plane takes no run, so the last one stays open while any is at work or between attempts.
                access.disk.listeners.add(changed := Wakeup())
                while list(self._tables.values()).count(network) == 1 and not plane.table.is_closing:
                    if not access.disk.execute("SELECT 1 FROM claims WHERE due = 0 AND token = family"):
                        break
                    await changed.wait()
            finally:
                del self._tables[plane.table]

    def _on_commit(self, work: object, result: object) -> None:
        if not isinstance(work, Append) or (entry := work.entry) is None:
            return
        for table in self._tables:
            if (run := table.find_live(work.key, entry.run_id)) is None:
                continue
            if isinstance(run.state.error, DivergedError):
                self._diverged = self._diverged or run.state.error
                self._scope.cancel()
            elif run.state.is_open and not table.is_closing and (root := _root_of(run, table)) is not None:
                new = [text for id, text in self._effects_in(work) if self._is_new((run.spec.token, id))]
                if new and self._random.random() < self._chance:
                    self.log.append(f"after {new[-1]}")
                    root.hand_over_or_cancel("plane-closed")

    def _effects_in(self, write: Append) -> Iterator[tuple[object, str]]:
        """What tells each effect from the run's others, and the words for it."""
        for event in write.events:
            if event.meta.agent_id is not None:
                yield event.event_id, f'agent "{event.meta.agent_id}" emitted "{event.name}"'
        for _, data in () if write.entry is None else write.entry.effects:
            record = msgspec.json.decode(data, type=EffectRecord)
            if not record.event and record.kind != "attempt":
                id = record.agent, record.trigger, record.scope, record.key, record.state
                name = f' "{record.name}"' if record.kind in ("step", "tool", "child") and record.name else ""
                what = self._names.setdefault(record.key, f"{record.kind}{name}")
                yield id, f'agent "{record.agent}" {"finished" if record.state else "began"} its {what}'

    def _is_new(self, effect: object) -> bool:
        """One that an agent's own timeout cuts off is stored again by every attempt."""
        is_new = effect not in self._seen
        self._seen.add(effect)
        return is_new


def _root_of(run: LiveRun, table: RunTable) -> LiveRun | None:
    """The run that no agent started, if it would go on after being handed over."""
    root, caller = run, run.spec.caller
    while caller is not None and caller.parent is not None:
        caller = caller.parent
    if caller is not None:
        root = next(each for each in table.live_runs() if each.state is caller.state)
    return root if root.can_be_unloaded and root.state.is_open else None


class _Plane(Plane):
    """Its `execute` does not hold the run, which can therefore be restarted."""

    def __init__(self, plane: Plane) -> None:
        vars(self).update(vars(plane))
        self.table = self._services.table

    async def execute(self, payload: object, **options: Any) -> Outcome:
        run = await self.start(payload, **options)
        try:
            outcome = await run.wait()
        except trio.Cancelled:
            if not self.table.is_closing:
                run.cancel("caller-cancelled")
            raise
        outcome.raise_for_status()
        return outcome
