"""A rerun in which another task gets the agent's own lock first."""

import pytest
import trio

from m4trix_trio.stores import StoreKey
from tests.kit import Note, Start, Work, network_of, on
from tests.recovery.kit import Process, crash, new_disk


@pytest.mark.parametrize(("varies", "kind"), [(False, None), (True, "diverged")])
async def test_new_steps_go_ahead_and_a_contradicting_event_stays_back(autojump_clock, varies, kind):
    @on(Start)
    async def worker(ctx):
        async def emit(n) -> None:
            ctx.emit(Work(n))

        async def take_turn(n):
            await trio.sleep(0.01 * (n if ctx.attempt == 1 else 2 - n))
            async with lock:
                await ctx.step(f"turn {n}", emit, n)
                await trio.sleep(5 if ctx.attempt == 1 else 0.1)

        async def note():
            ctx.emit(Note(ctx.attempt * varies))

        lock = trio.Lock()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(note)
            for n in 0, 1:
                nursery.start_soon(take_turn, n)
        await ctx.step("last", emit, 2)
        ctx.complete()

    network = network_of(worker, name="locks")
    with new_disk() as disk:
        ids = await crash(disk, network, Start())
        async with Process(disk).running(network) as plane:
            outcome = await (await plane.attach(**ids)).wait()
            events = await plane.store.read_run(StoreKey.of("chat"), "run")
    notes, works = ([each.payload["n"] for each in events if each.name == name] for name in ("note", "work"))
    assert (outcome.kind, notes, works) == (kind, [int(varies)], [0, 1] if varies else [0, 1, 2])


async def test_once_the_lock_is_free_no_new_step_goes_ahead_of_what_was_not_repeated(autojump_clock):
    taken = []

    @on(Start)
    async def worker(ctx):
        async def take(name) -> None:
            taken.append(name)

        async def take_turn(n):
            await trio.sleep(0.01 * (n if ctx.attempt == 1 else 2 - n))
            async with lock:
                await ctx.step(f"turn {n}", take, n)
                await trio.sleep(5 if ctx.attempt == 1 else 0.1)

        lock = trio.Lock()
        async with trio.open_nursery() as nursery:
            if ctx.attempt == 1:
                nursery.start_soon(ctx.step, "left out", take, "left out")
            for n in 0, 1:
                nursery.start_soon(take_turn, n)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.step, "pay", take, "pay")

    network = network_of(worker, name="locks")
    with new_disk() as disk:
        ids = await crash(disk, network, Start())
        async with Process(disk).running(network) as plane:
            outcome = await (await plane.attach(**ids)).wait()
    assert (outcome.kind, set(taken)) == ("diverged", {"left out", 0, 1})
