"""Each store, by itself and under runs."""

import trio

from harness import TEXT, Meter
from m4trix_trio import Context, Principal, agent
from m4trix_trio.stores import START
from ours import Begin, Done, Ping, Pong, chain, network_of, time_runs

from . import case, plane_on

BEGIN = Begin(0, TEXT, True)


@agent
async def filler(ctx: Context[Begin, Ping | Pong]) -> None:
    for i in range(ctx.payload.i):
        ctx.emit((Ping, Pong)[i % 2](i, TEXT, True))
    ctx.complete()


for store in "memory", "sqlite", "postgres":

    @case(f"one run at a time, {store}", "run", 50, store=store)
    async def serial(n: int, meter: Meter, store: str, recover: bool = False) -> None:
        async with plane_on(store, chain(name="chain"), recover=recover) as plane:
            with meter.time(n):
                for _ in range(n):
                    assert (await plane.execute(BEGIN, context_id="one")).result(Done).i == 3

    @case(f"pages of a deep history, {store}", "event", 10_000, store=store, names=None)
    @case(f"pages of some names, {store}", "event", 10_000, store=store, names=[Ping, Pong])
    async def pages(n: int, meter: Meter, store: str, names: list[type] | None) -> None:
        async with plane_on(store, network_of(filler)) as plane:
            history = plane.history((await plane.execute(Begin(n, TEXT, True))).context_id)
            seen, head = 0, START
            with meter.time(n):
                while (page := await history.context(after=head, limit=100, names=names)).events:
                    seen, head = seen + len(page.events), page.head
            assert seen == n + 2 * (names is None)

    @case(f"replay of a run, {store}", "event", 10_000, store=store, busy=False)
    @case(f"replay beside a busy agent, {store}", "event", 500, store=store, busy=True)
    async def replay(n: int, meter: Meter, store: str, busy: bool) -> None:
        async def spin() -> None:
            while busy:
                sum(range(20_000))
                await trio.lowlevel.checkpoint()

        async with plane_on(store, network_of(filler)) as plane, trio.open_nursery() as nursery:
            outcome = await plane.execute(Begin(n, TEXT, True))
            nursery.start_soon(spin)
            with meter.time(n):
                async with (await plane.attach(outcome.run_id, context_id=outcome.context_id)).events() as events:
                    assert len([each async for each in events]) == n + 2
            busy = False


for store in "sqlite", "postgres":
    case(f"one run at a time, {store}, recovering", "run", 50, store=store, recover=True)(serial)

    @case(f"many runs, {store}, recovering", "run", 300, store=store)
    async def recovering(n: int, meter: Meter, store: str) -> None:
        async with plane_on(store, chain(name="chain"), recover=True) as plane:
            await time_runs(plane, n, meter)

    @case(f"retention, {store}", "context", 500, store=store)
    async def retention(n: int, meter: Meter, store: str) -> None:
        async with plane_on(store, chain()) as plane:
            await time_runs(plane, n, Meter())
            await plane.execute(BEGIN, principal=Principal("ada"))
            with meter.time(n):
                assert await plane.store.delete_contexts(older_than=0) == n + 1
