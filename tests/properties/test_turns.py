"""Two planes share a context and suffer generated mishaps. Each commit of the store is held against the model."""

import logging
import random
from contextlib import suppress

import trio
from hypothesis import example, given
from hypothesis import strategies as st

from m4trix_trio import ContextBusyError, M4trixError
from m4trix_trio.stores import StoreKey
from m4trix_trio.stores.sql.writes import Append
from m4trix_trio.testing import check_history, explore
from m4trix_trio.testing.turn_model import Line
from tests.kit import Done, Note, Start, network_of, on
from tests.recovery.kit import Process, new_disk

from .budget import cases

QUIET = logging.getLogger("turns property")
QUIET.disabled = True
LEASE, LONG = 2, 3
PLANES = st.integers(0, 1)
POLICIES = st.sampled_from(["queue", "queue", "interrupt", "reject", "parallel"])
ARRIVALS = st.tuples(st.just("arrive"), PLANES, POLICIES, st.sampled_from([0, 0.05, 1, LONG]), st.integers(0, 2))
STEPS = st.one_of(
    ARRIVALS,
    ARRIVALS,
    st.tuples(st.just("cancel"), PLANES, st.integers(0, 3)),
    st.tuples(st.sampled_from(["crash", "deploy"]), PLANES, st.booleans()),
    st.tuples(st.sampled_from(["freeze", "cut_off"]), PLANES, st.sampled_from([0.5, 2 * LEASE])),
    st.tuples(st.just("lose_answers"), PLANES),
)
#: Each step is followed by a pause. A call of the store takes a millisecond.
PAUSES = st.sampled_from([0, 0.001, 0.002, 0.01, 0.05, 0.3, 1, LEASE + 0.5])
SCENARIOS = st.tuples(
    st.tuples(st.booleans(), st.booleans()), st.lists(st.tuples(STEPS, PAUSES), min_size=4, max_size=12)
)


class Server(Process):
    """While it is frozen, its calls of the store and its agents stand still."""

    def __init__(self, disk, recovers):
        super().__init__(disk)
        self.recovers, self.frozen_until, self.loses_answers, self.was_disturbed = recovers, 0, False, False

    async def thawed(self):
        while not self.dead and trio.current_time() < self.frozen_until:  # noqa: ASYNC110
            await trio.sleep_until(self.frozen_until)

    async def write(self, work, urgent=False):
        await self.thawed()
        result = await super().write(work)
        await self.thawed()
        if self.loses_answers and random.random() < 0.2:
            raise ConnectionError("the answer was lost")
        return result

    read = write


class Play:
    def __init__(self, disk):
        self.disk, self.line, self.servers = disk, Line(), {}
        #: For each run: the server that it came to, its script, and what its caller was told.
        self.origins, self.scripts, self.told = {}, {}, {}
        self.stored_ids, self.violations = set(), []
        self._apply, disk.apply = disk.apply, self.apply

    def require(self, holds, rule):
        """An exception here would be taken for a failure of the store."""
        if not holds:
            self.violations.append(f"{rule}, at {trio.current_time():.3f} s with {self.line.unfinished}")
        return holds

    def apply(self, work):
        result = self._apply(work)
        if self.violations:
            pass
        elif isinstance(work, Append):
            self.on_append(work, result)
        elif work.__name__ == "cancel" and result is not None:
            self.line.cancel(result.run_id)
        return result

    def on_append(self, append, result):
        line, entry, run = self.line, append.entry, append.run_id
        is_refused = isinstance(result, ContextBusyError)
        is_repeat = append.events and append.events[-1].event_id in self.stored_ids
        if is_repeat or (isinstance(result, Exception) and not is_refused):
            return
        if entry.opening and run not in line.unfinished and run not in line.ends:
            expected = line.arrive(run, append.on_busy, is_recoverable=self.origins[run].recovers)
            found = "refused" if is_refused else "has the turn" if result else "waits"
            if not self.require(found == expected, f"G25: {run} {found}, and the model says {expected}") or is_refused:
                return
        self.stored_ids.update(event.event_id for event in append.events)
        if append.events and append.events[-1].name.startswith("m4trix:run."):
            how = entry.summary.kind if entry.summary.status == "failed" else append.events[-1].name.rpartition(".")[2]
            may_end = line.may_end(run, how, owner_was_lost=self.origins[run].was_disturbed)
            if self.require(may_end, f"G25, G26: {run} may not end as {how}"):
                line.end(run, how)
        elif entry.progress is None:
            if run in line.unfinished:
                line.withdraw(run)
        else:
            self.require(not append.events or line.may_write(run), f"G25: {run} writes out of turn")
            if entry.is_decided and run in line.unfinished:
                line.store_ending(run)

    async def serve(self, server, task_status):
        @on(Start)
        async def worker(ctx):
            seconds, style = self.scripts[ctx.trigger.meta.run_id]
            ctx.emit(Note())
            await trio.sleep(seconds)
            await server.thawed()
            if style == 2:
                raise ValueError
            ctx.emit(Done())
            await trio.sleep(style / 2)  # its ending is stored before its run-end event

        network = network_of(worker, name="turns", logger=QUIET, store_timeout=1000)
        with server.scope:
            async with server.running(network, server.recovers, lease=LEASE) as server.plane:
                task_status.started()
                await trio.sleep_forever()

    async def open(self, number, recovers):
        await self.nursery.start(self.serve, server := Server(self.disk, recovers))
        self.servers[number] = server

    async def call(self, server, run, on_busy):
        try:
            handle = await server.plane.start(Start(), context_id="chat", run_id=run, on_busy=on_busy)
            outcome = await handle.wait()
            self.told[run] = outcome.kind if outcome.status == "failed" else outcome.status
        except M4trixError as error:
            self.told[run] = error

    # The steps

    async def arrive(self, number, on_busy, *script):
        run = f"run-{len(self.origins)}"
        self.origins[run], self.scripts[run] = self.servers[number], script
        self.nursery.start_soon(self.call, self.servers[number], run, on_busy)

    async def cancel(self, number, back):
        async def cancel(plane):
            with suppress(M4trixError, ConnectionError):
                (await plane.attach(f"run-{len(self.origins) - 1 - back}", context_id="chat")).cancel()

        self.nursery.start_soon(cancel, self.servers[number].plane)

    async def crash(self, number, next_recovers):
        self.servers[number].was_disturbed = True
        self.servers[number].kill()
        await self.open(number, next_recovers)

    async def deploy(self, number, next_recovers):
        self.nursery.start_soon(self.servers[number].plane.drain, 0)
        await self.open(number, next_recovers)

    async def freeze(self, number, seconds):
        server = self.servers[number]
        server.was_disturbed, server.frozen_until = True, trio.current_time() + seconds

    async def cut_off(self, number, seconds):
        async def reconnect():
            await trio.sleep(seconds)
            server.cut_off = False

        server = self.servers[number]
        server.was_disturbed = server.cut_off = True
        self.nursery.start_soon(reconnect)

    async def lose_answers(self, number):
        self.servers[number].was_disturbed = self.servers[number].loses_answers = True

    async def play(self, recovers, steps):
        async with trio.open_nursery() as self.nursery:
            for number in 0, 1:
                await self.open(number, recovers[number])
            for (name, *arguments), pause in steps:
                await getattr(self, name)(*arguments)
                await trio.sleep(pause)
            for server in self.servers.values():
                server.loses_answers = False
            if any(server.recovers for server in self.origins.values()):
                await self.open(2, True)
            with trio.move_on_after(5 * LEASE + (LONG + 1) * len(self.origins)):
                while not self.violations and (self.disk.unfinished() or len(self.told) < len(self.origins)):  # noqa: ASYNC110
                    await trio.sleep(0.5)
            self.require(not self.disk.unfinished() and not self.line.unfinished, "G26: a run never ends")
            self.require(self.told.keys() == self.origins.keys(), f"G25: only {list(self.told)} were answered")
            violations = list(self.violations)
            for server in {*self.servers.values(), *self.origins.values()}:
                server.kill()
            self.nursery.cancel_scope.cancel()
        assert not violations, violations[0]
        await self.check_the_store()

    async def check_the_store(self):
        events = (await Process(self.disk).store.read_context(StoreKey.of("chat"))).events
        assert check_history(events) == []
        assert {event.stamp.run_id for event in events} == self.line.ends.keys(), "G26: a stored run has no end"
        rows = dict(self.disk.execute("SELECT run_id, CASE status WHEN 'failed' THEN kind ELSE status END FROM runs"))
        assert rows == self.line.ends, "G26: the rows and history disagree"
        for run, told in self.told.items():
            if isinstance(told, str) and not self.origins[run].was_disturbed:
                assert told == self.line.ends.get(run), f"G26: the caller of {run} was told of another end"


@cases(1 / 8)
@example(((False, False), [(("arrive", 0, "queue", LONG, 0), 1), (("crash", 0, False), 0)]), 0)
@example(((False, False), [(("lose_answers", 1), 0), *[(("arrive", n % 2, "queue", 1, 0), 0.1) for n in range(24)]]), 0)
@example(
    (
        (False, False),
        [
            (("arrive", 0, "queue", 0.05, 2), 0),
            *[(("arrive", 0, "queue", 0, 0), 0)] * 2,
            (("cancel", 1, 2), 0),
            (("freeze", 1, 0.5), 0.01),
            (("cut_off", 0, 0.5), 0),
        ],
    ),
    0,
)
@given(SCENARIOS, st.integers(0, 1000))
def test_on_two_planes_runs_take_turns_in_order_and_each_ends_once(scenario, seed):
    async def play():
        with new_disk() as disk:
            await Play(disk).play(*scenario)

    explore(play, seed=seed, max_steps=10**6)
