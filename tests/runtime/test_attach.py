"""Reaching a run again, and reading it from any point."""

import pytest
import trio

from m4trix_trio import ArgumentError, DuplicateRunError, RunEndedError, RunUnavailableError, UnknownRunError
from m4trix_trio.stores import StoreKey
from tests.kit import (
    COMPLETED,
    Done,
    Note,
    Start,
    Token,
    WaitingStore,
    assert_nothing_left,
    collect,
    finisher,
    names,
    network_of,
    on,
    stored,
)


@on(Start)
async def ticker(ctx):
    for n in range(10):
        ctx.emit(Note(n))
        ctx.emit(Token(n))
        await trio.sleep(0.0007)
    ctx.emit(Done(7))


@pytest.mark.parametrize("delay", [n * 0.0005 for n in range(22)])
async def test_events_gives_the_stored_then_the_live_ones_with_no_gap(autojump_clock, store, delay):
    async with network_of(ticker, store=store).run() as plane, plane.stream(Start()) as stream:
        await trio.sleep(delay)
        async with stream.run.events() as events:
            late = await collect(events)
        everything = await collect(stream)
    assert [each for each in late if each.name != "token"] == [each for each in everything if each.name != "token"]
    assert late == [each for each in everything if each in late]
    assert_nothing_left(plane)


async def test_events_can_begin_after_any_event_even_a_transient_one(autojump_clock, store):
    async with network_of(ticker, store=store).run() as plane, plane.stream(Start()) as stream:
        everything = await collect(stream)
        for index, envelope in enumerate(everything):
            async with stream.run.events(after=envelope.meta.event_id) as events:
                assert await collect(events) == [each for each in everything[index + 1 :] if each.name != "token"]
        async with stream.run.events("side") as events:
            assert names(await collect(events)) == [COMPLETED]
        with pytest.raises(ArgumentError, match="no event 'nonsense-1'"):
            await stream.run.events(after="nonsense-1").__aenter__()


async def test_leaving_events_does_not_cancel_the_run(autojump_clock, store):
    async with network_of(ticker, store=store).run() as plane:
        started = await plane.start(Start())
        run = await plane.attach(started.id, context_id=started.context_id)
        async with run.events() as events:
            await anext(events)
        assert (await run.wait()).status == "completed"


async def test_another_plane_attaches_to_a_stored_run(autojump_clock, store):
    network = network_of(ticker, store=store)
    async with network.run() as plane:
        first = await plane.execute(Start())
    async with network.run() as plane:
        run = await plane.attach(first.run_id, context_id=first.context_id)
        assert (run.outcome.result(Done), run.outcome.event, await run.wait()) == (Done(7), first.event, run.outcome)
        async with run.events() as events:
            assert names(await collect(events)) == names(await stored(plane, run))
        with pytest.raises(RunEndedError):
            await run.publish(Note())
        with pytest.raises(UnknownRunError):
            await plane.attach(first.run_id, context_id="another")


async def test_a_run_with_no_end_that_is_not_ours_is_unavailable_after_its_replay(autojump_clock, store):
    network = network_of(store=store)
    async with network.run() as owner, network.run() as plane:
        owned = await owner.start(Start())
        run = await plane.attach(owned.id, context_id=owned.context_id)
        async with run.events() as events:
            assert (await anext(events)).payload == {
                "n": 0
            }  # the class is not wired, and only the other plane has seen it
            with pytest.raises(RunUnavailableError):
                await anext(events)
        with pytest.raises(RunUnavailableError):
            await run.wait()
        owned.cancel()
        await owned.wait()
        assert (await run.wait()).status == "cancelled"


async def test_a_run_whose_history_is_gone_gives_an_error_and_not_a_gap(autojump_clock):
    async with network_of(finisher).run() as plane:
        run = await plane.start(Start())
        await run.wait()
        await plane.store.delete_context(StoreKey.of(run.context_id))
        with pytest.raises(RunUnavailableError, match="deleted"):
            await run.events().__aenter__()


async def test_several_tasks_can_wait_for_a_run_and_wait_again(autojump_clock, store):
    async with network_of(store=store).run() as plane, trio.open_nursery() as nursery:
        run = await plane.start(Start())
        nursery.start_soon(run.wait)
        with trio.move_on_after(1):
            await run.wait()
        assert (await run.wait()).kind == "idle-timeout"


async def test_overlapping_retries_of_a_run_id_all_attach_to_the_real_run(autojump_clock, store):
    network, statuses = network_of(finisher, store=store), []

    async def retry(plane):
        with pytest.raises(DuplicateRunError):
            await plane.start(Start(), context_id="c", run_id="r")
        statuses.append((await (await plane.attach("r", context_id="c")).wait()).status)

    async with network.run() as first, network.run() as second:
        await first.execute(Start(), context_id="c", run_id="r")
        async with trio.open_nursery() as nursery:
            for plane in first, first, second, second:
                nursery.start_soon(retry, plane)
    assert statuses == ["completed"] * 4


async def test_events_after_one_that_is_stored_but_not_yet_acknowledged_repeats_nothing(autojump_clock):
    async def acknowledge_slowly(events):
        await trio.sleep(5)

    async with network_of(store=WaitingStore(after=acknowledge_slowly)).run() as plane:
        run = await plane.start(Start())
        with trio.move_on_after(1):
            await run.publish(Note())
        async with run.events(after=(await stored(plane, run))[-1]) as events:
            await run.publish(Done())
            assert names(await collect(events)) == ["done", COMPLETED]


async def test_events_can_follow_a_transient_start(autojump_clock, store):
    async with network_of(store=store).run() as plane, plane.stream(Token()) as stream:
        async with stream.run.events(after=await anext(stream)) as events:
            await stream.run.publish(Done())
            assert names(await collect(events)) == ["done", COMPLETED]
