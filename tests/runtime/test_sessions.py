import pytest
import trio

from m4trix_trio import (
    ArgumentError,
    DuplicateRunError,
    FencedError,
    Principal,
    RunFailedError,
    SessionClosedError,
    SessionExistsError,
    UnknownSessionError,
)
from m4trix_trio.stores import MemoryStore
from m4trix_trio.testing import FaultyStore, check_history, explore
from tests.kit import (
    COMPLETED,
    Done,
    Note,
    Start,
    WaitingStore,
    Work,
    collect,
    failing_on,
    finisher,
    names,
    network_of,
    on,
    sleeper,
)


async def events_of(plane):
    return (await plane.history("chat").context()).events


async def test_create_needs_an_empty_context_and_resume_one_with_events(autojump_clock, store):
    async with network_of(finisher, store=store).run() as plane:
        with pytest.raises(UnknownSessionError):
            await plane.open_session("chat", mode="resume").__aenter__()
        async with plane.open_session("chat", mode="create") as session:
            await session.execute(Start(), run_id="used")
            with pytest.raises(ArgumentError, match="context_id"):
                await session.execute(Start(), context_id="other")
        with pytest.raises(SessionClosedError):
            await session.execute(Start())
        with pytest.raises(SessionExistsError):
            await plane.open_session("chat", mode="create").__aenter__()
        async with plane.open_session("chat", mode="resume") as session:
            async with plane.open_session("chat", mode="create", principal=Principal("ada")) as theirs:
                await theirs.execute(Start())
            with pytest.raises(DuplicateRunError):
                await session.execute(Start(), run_id="used")
            async with session.stream(Start()) as events:
                assert names(await collect(events)) == ["start", "done", COMPLETED]


async def test_its_runs_take_turns(autojump_clock, store):
    async with network_of(sleeper, store=store).run() as plane, plane.open_session("chat", mode="create") as session:
        async with trio.open_nursery() as nursery:
            for n in 3, 2, 1:
                nursery.start_soon(session.execute, Start(n))
        assert names(await events_of(plane)) == ["start", "done", COMPLETED] * 3


async def test_another_writer_fences_it_in_the_middle_of_a_run_and_for_good(autojump_clock, store, caplog):
    async with network_of(sleeper, store=store).run() as plane, plane.open_session("chat", mode="create") as session:
        async with session.stream(Start(5)) as events:
            await plane.execute(Start(), context_id="chat")
            with pytest.raises(RunFailedError, match="store-error") as first:
                await collect(events)
        with pytest.raises(RunFailedError) as second:
            await session.execute(Start())
        assert names(await events_of(plane)) == ["start", "start", "done", COMPLETED]
    assert (type(first.value.__cause__), type(second.value.__cause__), caplog.records) == (FencedError, FencedError, [])


@pytest.mark.parametrize("lost", ["done", COMPLETED])
async def test_after_an_append_that_failed_for_good_it_refuses_to_write(autojump_clock, lost):
    store = WaitingStore(before=failing_on(lost))
    async with network_of(finisher, store=store).run() as plane, plane.open_session("chat", mode="create") as session:
        async with session.stream(Start()) as events:
            await events.run.wait()
        store.attempts.clear()
        with pytest.raises(RunFailedError, match="Open the session again"):
            await session.execute(Note())
    assert store.attempts == []


def test_children_in_its_context_share_the_writer_even_when_acknowledgements_are_lost():
    @on(Note)
    async def parent(ctx):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(lambda: ctx.execute(Start(), context_id="chat"))
            nursery.start_soon(ctx.execute, Work())
        ctx.emit(Done())

    @on(Work)
    async def elsewhere(ctx):
        await ctx.execute(Start(), context_id="chat")
        ctx.complete()

    async def scenario():
        network = network_of(parent, elsewhere, finisher, store=FaultyStore(latency=(0, 1), lost_ack_rate=0.05))
        async with network.run() as plane, plane.open_session("chat", mode="create") as session:
            await session.execute(Note())
            assert (len(events := await events_of(plane)), check_history(events)) == (15, [])

    explore(scenario, schedules=20)


async def test_opening_reads_one_event_and_keeps_the_context_in_memory(autojump_clock):
    reads = []

    class Counting(MemoryStore):
        async def read_context(self, key, **options):
            reads.append(options)
            return await super().read_context(key, **options)

    async with network_of(finisher, store=Counting(max_contexts=1)).run() as plane:
        async with plane.open_session("chat", mode="create") as session:
            for other in "abc":
                await session.execute(Start())
                await plane.execute(Start(), context_id=other)
    assert reads == [{"limit": 1}]
