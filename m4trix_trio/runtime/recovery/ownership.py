"""What a plane on a SQL store does beside its runs: it keeps a lease, looks for what other planes have stored for it,
takes the runs of those that are gone, and hands its own over when it closes.
"""

from weakref import WeakSet

import trio

from ...core.errors import RunUnavailableError
from ...stores import StoreKey
from ...stores.ledger import Ledger, Standing
from ..handles.locator import Prospect
from ..run.environment import RunEnvironment, RunSpec
from ..run.run import LiveRun
from ..run_table import RunTable
from .claim import ClaimLog
from .lease import Lease
from .log import RecoveryLog
from .owner import Owner
from .takeover import Takeover

#: A plane opens after taking runs for this long, and takes the rest while it serves.
OPENING_SECONDS = 0.5
#: It looks this many times as often while a run is waiting for its turn.
POLLS_IN_LINE = 4
#: A closing plane lets its agents work for at most this long while it waits for each of two answers of the store.
HAND_OVER_SECONDS = 2.0
#: This many runs are stopped in no time, so none of them need go on working while the plane lets go of it.
FEW_RUNS = 1000


class Ownership:
    def __init__(
        self,
        env: RunEnvironment,
        table: RunTable,
        nursery: trio.Nursery,
        ledger: Ledger,
        name: tuple[str, str],
        lease: float,
        recovers: bool,
    ) -> None:
        """`name` is the network's name and the plane's id."""
        self.recovers = recovers
        self._table, self._nursery, self._ledger = table, nursery, ledger
        self._owner = Owner(env, table, ledger, *name)
        self._lease = Lease(self._owner, lease, recovers)
        self._takeover = Takeover(self._owner, self._lease, nursery, recovers)
        self._background = trio.CancelScope(shield=True)
        #: Set once the runs that had no owner when the plane opened are taken.
        self._caught_up = trio.Event()
        #: The logs of the waiting runs that have been reported as held up.
        self._held_up: WeakSet[object] = WeakSet()
        table.notify(self._owner.has_news.set, self._hand_over)
        ledger.report_changes(self._owner.has_work)
        ledger.report_changes(self._owner.has_news)

    async def start(self) -> None:
        if self.recovers:
            await self._lease.take()
        else:  # it opens while the store is down, as it would on any other store
            await self._owner.attempt("renew its lease", self._lease.take)
        self._nursery.start_soon(self._work_in_background, name="m4trix ownership")
        with trio.move_on_after(OPENING_SECONDS):
            await self._caught_up.wait()

    async def catch_up(self) -> None:
        await self._caught_up.wait()

    async def close(self) -> None:
        """Every run has left the plane. What is not released now is taken when the lease runs out."""
        owner = self._owner
        if not self._background.cancel_called:
            self._background.cancel()
            self._caught_up.set()
            with trio.move_on_after(owner.env.store_timeout, shield=True):
                await owner.attempt("store the ends of runs", owner.write_pending)
                await owner.attempt("hand over its runs", lambda: self._ledger.leave(owner.id, owner.network))

    def new_claim(self, spec: RunSpec) -> ClaimLog:
        """A session's runs cannot go on without the session's fence."""
        if self.recovers and spec.fence is None:
            return RecoveryLog(self._owner, self._takeover.probation, spec)
        return ClaimLog(self._owner, spec)

    # What handles and new runs ask

    def note_answer(self) -> None:
        self._owner.has_news.set()
        self._owner.has_work.set()

    async def prospect(self, key: StoreKey, run_id: str) -> Prospect | None:
        if self._table.is_closing or (standing := await self._ledger.standing(key, run_id)) is None:
            return None
        await self._attend(standing)
        if not standing.lease_left and not standing.is_cancelled and standing.family in self._takeover.refused:
            raise RunUnavailableError(self._takeover.refused[standing.family])
        comes_here = self._takeover.would_take(standing)
        if not (standing.lease_left or comes_here or standing.can_be_taken):
            return None
        return Prospect(standing.lease_left, comes_here and (self.recovers or not standing.lease_left))

    async def cancel(self, key: StoreKey, run_id: str, reason: str) -> bool:
        if (standing := await self._owner.in_time(self._ledger.cancel(key, run_id, reason))) is not None:
            self._owner.has_news.set()
            await self._attend(standing)
        return standing is not None

    async def clear_dead_from_line(self, key: StoreKey) -> bool:
        try:
            first = (await self._owner.in_time(self._ledger.firsts_in_line([key]))).get(key)
            return first is None or (_needs_attention(first) and await self._attend(first))
        except Exception as error:  # the store's last answer stands, which is that the context is busy
            self._owner.env.log.error("The plane could not check the owner of a busy context's run.", error)
            return False

    async def _attend(self, standing: Standing) -> bool:
        """Take the run if it has no living owner. That is not left half done, whoever asked."""
        with trio.CancelScope(shield=True):
            was_taken = not self._table.is_closing and await self._takeover.take_if_abandoned(standing)
        return was_taken

    # In the background

    async def _work_in_background(self) -> None:
        with self._background:
            async with trio.open_nursery() as nursery:
                for job in self._lease.keep, self._watch, self._take_runs, self._takeover.probation.serve:
                    nursery.start_soon(job)

    async def _take_runs(self) -> None:
        owner, next_look = self._owner, 0.0
        while True:
            await owner.attempt("store the ends of runs", owner.write_pending)
            if trio.current_time() >= next_look:
                next_look = trio.current_time() + min(self._lease.interval, 1)
                await owner.attempt("take over runs", self._takeover.release_dead)
            await owner.attempt("take over runs", self._takeover.take_available)
            self._caught_up.set()
            interval = self._lease.interval
            await owner.has_work.wait(min(interval, self._ledger.poll_seconds) if self.recovers else interval)

    async def _watch(self) -> None:
        owner, table = self._owner, self._table
        while True:
            poll = self._ledger.poll_seconds
            await owner.has_news.wait(poll / POLLS_IN_LINE if table.has_lines else poll)
            if not table.is_empty:
                await owner.attempt("look for cancellations", self._deliver_cancellations)
            if not table.is_empty and owner.has_questions:
                await owner.attempt("look for answers", self._deliver_answers)
            if table.has_lines:
                await owner.attempt("look whose turn it is", self._give_turns)

    async def _deliver_cancellations(self) -> None:
        for key, run_id, token, reason in await self._owner.in_time(self._ledger.cancellations(self._owner.id)):
            run = self._table.find_live(key, run_id) or self._table.find_waiting(key, run_id)
            if run is not None and run.spec.token == token:
                run.cancel(reason)

    async def _deliver_answers(self) -> None:
        for key, run_id, token, answer in await self._owner.in_time(self._ledger.answers(self._owner.id)):
            if (run := self._table.find_live(key, run_id)) is not None and run.spec.token == token:
                run.accept_answer(answer)

    async def _give_turns(self) -> None:
        """G25: the store says who is first in each line that no run of this plane is holding up."""
        # Only this task gives up places, so an answer about a run's old place never gives a turn to its new one.
        while self._lease.displaced:
            self._rejoin(self._lease.displaced.pop())
        asked = {key: run for key, run in self._table.first_waiters() if run.claim and run.claim.is_in_line}
        firsts = await self._owner.in_time(self._ledger.firsts_in_line(asked)) if asked else {}
        for key, waiter in asked.items():
            if (first := firsts.get(key)) is None:  # its claim is gone, with its context or its plane's lease
                self._rejoin(waiter)
            elif first.owner != self._owner.id:
                if _needs_attention(first) and await self._takeover.take_if_abandoned(first):
                    self._owner.has_news.set()
                else:
                    self._report_if_held_up(waiter, first)
            elif (run := self._table.find_waiting(key, first.run_id)) and isinstance(run.claim, ClaimLog):
                run.claim.give_turn()
                run.give_turn()

    def _rejoin(self, waiter: LiveRun) -> None:
        """Wake a run that has lost its place, to join the end of its line."""
        assert isinstance(waiter.claim, ClaimLog)
        if waiter is self._table.find_waiting(waiter.spec.key, waiter.spec.id):
            waiter.claim.lose_place()
            waiter.give_turn()

    def _report_if_held_up(self, waiter: LiveRun, first: Standing) -> None:
        if first.lease_left or self._takeover.would_take(first) or waiter.claim in self._held_up:
            return
        if not first.can_be_taken or first.family in self._takeover.refused:
            self._held_up.add(waiter.claim)
            waiter.log(
                f"it waits behind run {first.run_id!r}, whose plane is gone and which this plane cannot recover. "
                f"Start a plane of network {first.network!r} with recover=True and the wiring that started that run, "
                "or end it with `m4trix cancel`"
            )

    # Closing

    async def _hand_over(self, reason: str) -> None:
        """Let go of all recoverable runs in the store before they are stopped here, which takes far longer.

        Families that have a write in flight, or that must end here, are stopped first, so that nothing is lost.
        """
        runs = {run: run.claim for run in self._table.live_runs() if isinstance(run.claim, RecoveryLog)}
        if self._owner.has_handed_over or not runs:
            return
        self._owner.note_hand_over()
        busy = {log.family for run, log in runs.items() if len(runs) <= FEW_RUNS or not run.can_leave_at_once}
        others = [run for run in self._table.live_runs() if run not in runs or runs[run].family in busy]
        self._table.stop(self._table.waiting_runs() + others, reason)
        with trio.move_on_after(HAND_OVER_SECONDS):
            for run in others:
                if run.state.is_leaving:
                    await run.flushed()
        ending = [log.family for run, log in runs.items() if run.state.ending is not None]
        owner, keep = self._owner, [*ending, *self._owner.unended, *map(_token, self._table.waiting_runs())]
        with trio.move_on_after(HAND_OVER_SECONDS):
            await owner.attempt("hand over its runs", lambda: self._ledger.hand_over(owner.id, owner.network, keep))


def _needs_attention(first: Standing) -> bool:
    """A run that is asleep keeps its turn, and is not loaded because others are waiting."""
    return first.is_due or first.is_cancelled or not first.is_recoverable


def _token(run: LiveRun) -> str:
    return run.spec.token
