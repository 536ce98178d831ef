"""Planes of one network, with no transport between them."""

import msgspec
import trio

from m4trix_trio import AgentNetwork, event
from m4trix_trio.stores import open_sqlite_store
from tests.kit import Done, Note, Start, collect, network_of, on


async def test_an_unwired_class_in_one_plane_does_not_affect_another(autojump_clock):
    network = AgentNetwork.setup(lambda net: None)
    for field in "text", "title":
        payload = event("memo")(msgspec.defstruct("Memo", [(field, str)], frozen=True))("hello")
        async with network.run() as plane:
            run = await plane.start(payload)
            run.cancel()
            await run.wait()
            async with run.events() as events:
                assert (await collect(events))[0].payload == payload


async def test_waiting_for_another_planes_run_reads_only_its_last_events(tmp_path, monkeypatch):
    read, written, polled = [], trio.Event(), trio.Event()

    @on(Start)
    async def talker(ctx):
        for n in range(500):
            ctx.emit(Note(n))
        await ctx.flush()
        written.set()
        await polled.wait()
        await trio.sleep(0.5)
        ctx.emit(Done(7))

    def counted(method):
        async def counting(*args, **options):
            result = await method(*args, **options)
            read.append(len(getattr(result, "events", result) or ()))
            polled.set()
            return result

        return counting

    network, path = network_of(talker, name="talk"), tmp_path / "runs.db"
    async with (
        network.run(store=open_sqlite_store(path), recover=True) as owner,
        network.run(store=open_sqlite_store(path), recover=True) as other,
    ):
        run = await owner.start(Start())
        await written.wait()
        for name in "read_run", "read_run_page", "read_context":
            monkeypatch.setattr(type(other.store), name, counted(getattr(type(other.store), name)))
        outcome = await (await other.attach(run.id, context_id=run.context_id)).wait()
    assert outcome.result(Done) == Done(7)
    assert max(read) <= 16
