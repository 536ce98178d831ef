"""A rerun in which another task gets the agent's own lock first."""

import pytest
import trio

from m4trix_trio.stores import StoreKey
from tests.kit import Note, Start, Work, network_of, on
from tests.recovery.kit import Process, crash, new_disk


async def rerun(worker):
    """Return the kind of the run's failure, if any, and the name and number of each event that the worker emitted."""
    network = network_of(worker, name="locks")
    with new_disk() as disk:
        ids = await crash(disk, network, Start())
        async with Process(disk).running(network) as plane:
            outcome = await (await plane.attach(**ids)).wait()
            events = await plane.store.read_run(StoreKey.of("chat"), "run")
    return outcome.kind, [(each.name, each.payload["n"]) for each in events if each.name in ("note", "work")]


async def take_turns(ctx, count, turn):
    """The first attempt dies after turn 0. In the rerun, the tasks get the lock in the opposite order."""

    async def take_turn(n):
        await trio.sleep(0.01 * (n if ctx.attempt == 1 else count - n))
        async with lock:
            await turn(n)
            await trio.sleep(5 if ctx.attempt == 1 else 0.1)

    lock = trio.Lock()
    async with trio.open_nursery() as nursery:
        for n in range(count):
            nursery.start_soon(take_turn, n)


async def test_events_keep_the_order_that_the_lock_gives_them(autojump_clock):
    @on(Start)
    async def worker(ctx):
        async def work(n) -> None:
            ctx.emit(Work(n))

        async def turn(n):
            await ctx.step(f"turn {n}", work, n)
            ctx.emit(Note(n))

        await take_turns(ctx, 3, turn)
        ctx.complete()

    assert await rerun(worker) == (None, [(name, n) for n in (0, 2, 1) for name in ("work", "note")])


@pytest.mark.parametrize(("varies", "kind"), [(False, None), (True, "diverged")])
async def test_new_steps_go_ahead_and_a_contradicting_event_stays_back(autojump_clock, varies, kind):
    @on(Start)
    async def worker(ctx):
        async def note():
            ctx.emit(Note(ctx.attempt * varies))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(note)
            await take_turns(ctx, 2, lambda n: ctx.step(f"turn {n}", trio.sleep, 0))
        ctx.complete()

    assert await rerun(worker) == (kind, [("note", int(varies))])


async def test_once_the_lock_is_free_no_new_step_goes_ahead_of_what_was_not_repeated(autojump_clock):
    taken = []

    @on(Start)
    async def worker(ctx):
        async def take(name) -> None:
            taken.append(name)

        async with trio.open_nursery() as nursery:
            if ctx.attempt == 1:
                nursery.start_soon(ctx.step, "left out", take, "left out")
            await take_turns(ctx, 2, lambda n: ctx.step(f"turn {n}", take, n))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.step, "pay", take, "pay")

    assert (await rerun(worker), set(taken)) == (("diverged", []), {"left out", 0, 1})
