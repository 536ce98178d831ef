"""Leases, fences and handing over, on a virtual clock."""

from contextlib import AsyncExitStack

import pytest
import trio

from m4trix_trio import RunCancelledError, RunFailedError, RunHandedOverError, tool
from m4trix_trio.stores import StoreKey
from m4trix_trio.testing import FaultyStore
from m4trix_trio.transports import MemoryTransport
from tests.kit import (
    CANCELLED,
    COMPLETED,
    FAILED,
    Answer,
    Ask,
    Done,
    Note,
    Start,
    Work,
    assert_nothing_left,
    collect,
    names,
    on,
    quiet,
    stored,
)

from .kit import Process, crash
from .test_resuming import hang_once, named, recovered


def slow_network(calls):
    @on(Start)
    async def slow(ctx):
        calls.append((ctx.trigger.meta.run_id, ctx.attempt))
        await trio.sleep(ctx.payload.n)
        ctx.emit(Done(ctx.attempt))

    return named(slow)


async def test_a_healthy_tool_runs_once_through_ten_leases(autojump_clock, disk):
    calls = []

    @tool
    async def dig() -> int:
        """Takes long."""
        calls.append(await trio.sleep(100))
        return 1

    @on(Start, tools=[dig])
    async def digger(ctx):
        ctx.emit(Done(await ctx.tools.execute("dig")))

    network = named(digger)
    async with Process(disk).running(network) as plane, Process(disk).running(network) as rival:
        run = await plane.start(Start())
        outcome = await (await rival.attach(run.id, context_id=run.context_id)).wait()
    assert (outcome.result(Done), len(calls)) == (Done(1), 1)


async def test_of_several_planes_exactly_one_takes_each_run_once_the_lease_is_out(autojump_clock, disk):
    network, owner = slow_network(calls := []), Process(disk)
    async with AsyncExitStack() as stack:
        for _ in range(3):
            await stack.enter_async_context(Process(disk).running(network))
        with owner.scope:
            async with owner.running(network, lease=20) as plane:
                runs = [await plane.start(Start(5)) for _ in range(10)]
                await quiet()
                owner.kill()
        await trio.sleep_until(19)
        assert len(calls) == 10
        await trio.sleep(10)
    assert (sorted(calls), disk.unfinished()) == (sorted((run.id, n) for run in runs for n in (1, 2)), 0)


@pytest.mark.parametrize("then", ["emits", "starts a child", "completes", "only waits"])
async def test_an_owner_that_comes_back_after_its_run_was_taken_cannot_write(autojump_clock, disk, then):
    thawed = trio.Event()

    @on(Start)
    async def worker(ctx):
        if ctx.attempt == 1:
            await thawed.wait()
            if then == "emits":
                ctx.emit(Note())
            elif then == "starts a child":
                await ctx.execute(Work())
            elif then == "completes":
                ctx.complete()
            await trio.sleep_forever()
        ctx.emit(Done())

    frozen, network = Process(disk), named(worker)
    async with frozen.running(network) as plane:
        run = await plane.start(Start())
        frozen.cut_off = True
        await recovered(disk, network, {"run_id": run.id, "context_id": run.context_id})
        frozen.cut_off = False
        thawed.set()
        assert (await run.wait()).status == "completed"
        assert names(await stored(plane, run)) == ["start", "done", COMPLETED]
        assert await plane.store.list_contexts() == [StoreKey.of(run.context_id)]
        assert_nothing_left(plane)


async def test_an_outage_that_all_planes_share_moves_no_run(autojump_clock, disk):
    network, processes = slow_network(calls := []), [Process(disk), Process(disk)]
    async with processes[0].running(network) as one, processes[1].running(network) as other:
        await one.start(Start(100))
        await other.start(Start(100))
        for process in processes:
            process.cut_off = True
        await trio.sleep(30)
        for process in processes:
            process.cut_off = False
            await trio.sleep(5)
    assert [attempt for _, attempt in calls] == [1, 1]


@pytest.mark.parametrize("how", ["cancelled", "drained", "an exception"])
async def test_a_closing_plane_hands_over_started_runs_with_their_children_and_cancels_held_ones(
    autojump_clock, disk, how, caplog
):
    @on(Start)
    async def parent(ctx):
        ctx.emit(Done((await ctx.execute(Work(ctx.payload.n))).result(Done).n))

    @on(Work)
    async def child(ctx):
        if ctx.payload.n:
            ctx.emit(Done((await ctx.execute(Work(ctx.payload.n - 1))).result(Done).n))
        await hang_once(ctx)
        ctx.emit(Done(ctx.attempt))

    async def expect(error, call, *arguments, **options):
        with pytest.raises(error):
            await call(*arguments, **options)

    async def read(run):
        async with run.events() as events:
            await collect(events)

    network = named(parent, child)
    async with trio.open_nursery() as outside:
        with trio.CancelScope() as scope, pytest.raises(KeyError) if how == "an exception" else trio.CancelScope():
            async with Process(disk).running(network) as plane:
                run = await plane.start(Start(2))
                outside.start_soon(expect, RunHandedOverError, run.wait)
                outside.start_soon(expect, RunHandedOverError, read, run)
                outside.start_soon(expect, RunHandedOverError, run.publish_and_await, Ask(), Answer)
                outside.start_soon(expect, RunCancelledError, plane.execute, Start(0))
                await trio.sleep(1)
                if how == "an exception":
                    raise KeyError
                scope.cancel() if how == "cancelled" else await plane.drain(1)
    await expect(RunHandedOverError, run.wait)
    assert (disk.unfinished(), caplog.text) == (4, "")
    began = trio.current_time()
    outcome, history = await recovered(disk, network, {"run_id": run.id, "context_id": run.context_id})
    assert (outcome.result(Done), names(history)) == (Done(2), ["start", "ask", "done", COMPLETED])
    assert trio.current_time() - began < 1  # no lease had to run out


async def test_handing_over_is_no_death_however_often(autojump_clock, disk):
    network = slow_network(calls := [])
    for number in range(5):
        async with Process(disk).running(network) as plane:
            if not number:
                await plane.start(Start(100), run_id="run", context_id="chat")
            await plane.drain(1)
    outcome = (await recovered(disk, network, {"run_id": "run", "context_id": "chat"}))[0]
    assert (outcome.result(Done), len(calls)) == (Done(6), 6)


async def test_after_a_death_an_executed_run_is_recovered_but_a_sessions_is_not(autojump_clock, disk):
    network, process = slow_network(calls := []), Process(disk)
    with process.scope:
        async with process.running(network) as plane, trio.open_nursery() as nursery:
            nursery.start_soon(lambda: plane.execute(Start(5), run_id="executed"))
            async with plane.open_session("chat", mode="create") as session, session.stream(Start(5), run_id="session"):
                await trio.sleep(1)
                process.kill()
                await trio.sleep(1)
    async with Process(disk).running(network):
        await trio.sleep(30)
    assert sorted(calls) == [("executed", 1), ("executed", 2), ("session", 1)]


async def test_a_run_whose_caller_was_told_of_a_store_error_does_not_come_back(autojump_clock, disk):
    network, process = slow_network(calls := []), Process(disk)

    async def outage():
        await trio.sleep(0.5)
        process.cut_off = True
        await trio.sleep(3)
        process.cut_off = False

    async with process.running(network) as plane, trio.open_nursery() as nursery:
        nursery.start_soon(outage)
        with pytest.raises(RunFailedError) as failure:
            await plane.execute(Start(1))
        await trio.sleep(5)
        assert names(await stored(plane, failure.value.outcome)) == ["start", FAILED]
    assert (disk.unfinished(), len(calls)) == (0, 1)


async def test_lost_answers_of_the_store_strand_no_run_and_double_none(autojump_clock, disk):
    network = slow_network(calls := [])
    ids = await crash(disk, network, Start(5))
    store = FaultyStore(Process(disk).store, seed=1)
    async with network.run(store=store, recover=True) as plane:
        take = store.inner.ledger.take

        async def lose_the_answer_once(*arguments):
            store.inner.ledger.take = take
            await take(*arguments)
            raise ConnectionError

        store.inner.ledger.take = lose_the_answer_once
        store.lost_ack_rate = 0.1
        assert (await trio.sleep(60), calls) == (None, [("run", 1), ("run", 2)])
        assert names(await plane.history(**ids).run()) == ["start", "done", COMPLETED]


async def test_a_far_waiter_and_a_cancellation_find_the_run_at_its_next_owner(autojump_clock, disk):
    network, owner, transport = slow_network([]), Process(disk), MemoryTransport()
    async with Process(disk).running(network, transport=transport) as other:
        with owner.scope:
            async with owner.running(network) as plane:
                runs = [await plane.start(Start(n)) for n in (20, 1000)]
                owner.kill()
        waited, cancelled = [await other.attach(run.id, context_id=run.context_id) for run in runs]
        cancelled.cancel()
        assert (await waited.wait()).result(Done) == Done(2)
        assert names(await stored(other, cancelled)) == ["start", CANCELLED]
