import trio

from m4trix_trio.testing import run_transport_contract
from m4trix_trio.transports import MemoryTransport
from tests.kit import COMPLETED, Bag, Start, collect, finisher, names, network_of


def test_it_keeps_the_contract():
    run_transport_contract(MemoryTransport)


async def test_one_instance_joins_the_planes_of_a_network_and_nobody_hears_twice(autojump_clock, store):
    transport = MemoryTransport()
    network = network_of(finisher, name="ours", store=store, transport=transport)
    async with (
        network.run() as first,
        network.run() as second,
        network_of(name="theirs").run(transport=transport) as stranger,
        first.subscribe("main") as near,
        second.subscribe("main", where=lambda envelope: envelope.name != "done") as far,
        stranger.subscribe("main") as unrelated,
    ):
        await first.execute(Start(3))
        for plane in first, second, stranger:
            await plane.drain(0)
        heard = await collect(near)
        assert names(heard) == ["start", "done", COMPLETED]
        assert (await anext(far)).payload == Start(3)
        assert (await collect(far), await collect(unrelated)) == (heard[2:], [])


async def test_planes_with_no_transport_do_not_hear_each_other(autojump_clock):
    network = network_of(finisher)
    async with network.run() as first, network.run() as second, second.subscribe("main") as events:
        await first.execute(Start())
        await second.drain(0)
        assert await collect(events) == []


async def test_it_reaches_a_plane_in_another_thread():
    network = network_of(finisher, transport=MemoryTransport())

    async def elsewhere():
        async with network.run() as plane:
            (await plane.start(Bag([1]))).cancel()

    async with network.run() as plane, plane.subscribe("main") as events:
        await trio.to_thread.run_sync(trio.run, elsewhere)
        assert (await anext(events)).payload == Bag([1])
