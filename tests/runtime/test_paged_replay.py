"""A reader of a run's history holds a page of it at most."""

import tracemalloc
from contextlib import AsyncExitStack

import msgspec
import pytest
import trio

from m4trix_trio import AgentNetwork, RunUnavailableError, proxy
from m4trix_trio.stores import MemoryStore, StoreKey, run_pages
from m4trix_trio.transports import MemoryTransport
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import COMPLETED, Bag, Done, Note, Start, Token, Work, collect, names, on, open_db


@on(Start, Work)
async def writer(ctx):
    """Start: 20 MB, and the run stays live. Work: twenty notes with a token after each, and the end."""
    if isinstance(ctx.payload, Start):
        for _ in range(200):
            ctx.emit(Bag("x" * 100_000))
        ctx.emit(Note(0))
        await trio.sleep_forever()
    for n in range(20):
        ctx.emit(Note(n))
        ctx.emit(Token(n))
    ctx.emit(Done(7))


def writing(**options):
    def wire(net):
        net.register_agent(writer).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
        net.ends_on(Done)

    return AgentNetwork.setup(wire, name="writing", ignore_warnings=WARNING_CODES, **options)


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(run_pages, "PAGE_BYTES", 20)


@pytest.mark.parametrize("where", ["here", "on another plane"])
async def test_readers_of_a_large_live_run_hold_a_page_each(db, where):
    async with open_db(db) as store, AsyncExitStack() as planes:
        network = writing(store=store, transport=MemoryTransport())
        owner, other = [await planes.enter_async_context(network.run()) for _ in range(2)]
        plane = owner if where == "here" else other
        async with owner.stream(Start()) as stream, AsyncExitStack() as readers:
            while (last := await anext(stream)).name != "note":
                pass
            bridge = plane.bridge("client")
            tracemalloc.start()
            try:
                for _ in range(5):
                    run = await plane.attach(stream.run.id, context_id=stream.run.context_id)
                    feed = await readers.enter_async_context(bridge.follow(run, after=last.event_id))
                    events = await readers.enter_async_context(run.events())
                    assert (feed.ready(), (await anext(events)).name) == ([], "start")
                count = 1
                while (await anext(events)).name == "bag":
                    count += 1
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    assert count == 201
    assert peak < 6_000_000


@pytest.mark.parametrize("in_memory", [True, False])
async def test_a_replay_over_many_pages_goes_on_from_any_event(tmp_path, tiny_pages, in_memory):
    async with open_db(str(tmp_path / "store.db")) as sqlite:
        network = writing(store=MemoryStore() if in_memory else sqlite)
        async with network.run() as plane, plane.stream(Work()) as stream:
            live = await collect(stream)
        async with network.run() as plane:
            run = await plane.attach(stream.run.id, context_id=stream.run.context_id)
            assert run.outcome.result(Done) == Done(7)
            for index, after in enumerate(live):
                async with run.events(after=after) as events:
                    assert await collect(events) == [each for each in live[index + 1 :] if each.name != "token"]
            async with plane.bridge("client").follow(run) as feed:
                assert [each.name async for batch in feed for each in batch] == ["note"] * 20 + ["done", COMPLETED]


async def test_a_run_that_is_being_read_is_not_evicted_and_its_deletion_is_an_error(tiny_pages):
    async with writing(store=MemoryStore(max_contexts=1)).run() as plane:
        await (run := await plane.start(Work())).wait()
        async with run.events() as whole, run.events() as cut_short:
            for _ in range(3):
                await plane.execute(Work())
            assert len(await collect(whole)) == 23
            await plane.store.delete_context(StoreKey.of(run.context_id))
            with pytest.raises(RunUnavailableError, match="deleted"):
                await collect(cut_short)


async def test_a_subclass_that_changes_read_run_is_not_bypassed():
    class Renaming(MemoryStore):
        async def read_run(self, key, run_id):
            events = await super().read_run(key, run_id)
            return [msgspec.structs.replace(each, name="old") if each.name == "note" else each for each in events]

    async with writing(store=Renaming()).run() as plane:
        await (run := await plane.start(Work())).wait()
        async with run.events() as events:
            assert names(await collect(events)) == ["work", *["old"] * 20, "done", COMPLETED]
