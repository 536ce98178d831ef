"""History and folds as a network ported from TypeScript expects them."""

import datetime
import math

import msgspec
import pytest
import trio

from m4trix_trio import ArgumentError, EventAggregator, FoldCacheOptions, event
from m4trix_trio.stores import MemoryStore
from tests.folds.kit import notes_fold, noting, scripted
from tests.kit import (
    Answer,
    Ask,
    Bag,
    Done,
    Note,
    Start,
    WaitingStore,
    finisher,
    names,
    network_of,
    on,
    stored,
)


async def test_the_planes_of_a_network_share_its_default_store(autojump_clock):
    network = network_of(finisher)
    async with network.run() as plane:
        outcome = await plane.execute(Start(7))
    async with network.run() as same, network_of(finisher).run() as other:
        assert ((await stored(same, outcome))[0].decode(Start), await stored(other, outcome)) == (Start(7), [])


async def test_history_has_the_encoded_form_and_decode_gives_the_typed_one(autojump_clock):
    @event("booked")
    class Booked(msgspec.Struct, rename="camel"):
        first_day: datetime.date

    booked = Booked(datetime.date(2027, 1, 2))
    async with network_of().run() as plane:
        (first,) = await stored(plane, await plane.start(booked))
    assert (first.payload, first.decode(Booked)) == ({"firstDay": "2027-01-02"}, booked)


async def test_changing_a_payload_after_its_emit_changes_nothing_stored(autojump_clock, store):
    @on(Start)
    async def fickle(ctx):
        ctx.emit(bag := Bag([1]))
        bag.value.append(2)
        ctx.complete()

    async with network_of(fickle, store=store).run() as plane:
        assert (await stored(plane, await plane.execute(Start())))[1].payload == {"value": [1]}


async def test_the_runs_of_one_context_write_at_the_same_time(autojump_clock):
    store = WaitingStore(latency=1)
    async with network_of(finisher, store=store).run() as plane, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(lambda: plane.execute(Start(), context_id="chat"))
    assert [time for time, batch in store.attempts if "start" in batch] == [0, 0, 0]


async def test_a_store_is_never_asked_for_an_empty_list_of_names(autojump_clock):
    class Watched(WaitingStore):
        async def read_context(self, key, **options):
            asked.append(options["names"])
            return await super().read_context(key, **options)

    asked = []
    async with network_of(store=Watched()).run() as plane:
        for wanted in [], [Note]:
            await plane.history("chat").context(names=wanted)
            await plane.history("chat").latest(wanted)
    assert asked == [["note"], ["note"]]


@pytest.mark.parametrize(("bounds", "left"), [({}, [1000, 1000, 0]), ({"ttl": math.inf}, [1000] * 3)])
async def test_the_memory_store_keeps_a_thousand_contexts_for_thirty_minutes(autojump_clock, bounds, left):
    store, counts = MemoryStore(clock=trio.current_time, **bounds), []
    async with network_of(finisher, store=store).run() as plane:
        for _ in range(1001):
            await plane.execute(Start())
    for seconds in 0, 1799, 2:
        await trio.sleep(seconds)
        counts.append(len(await store.list_contexts()))
    assert counts == left


async def test_both_callbacks_of_an_aggregator_read_the_runs_history(autojump_clock, store):
    async def has_two(ctx):
        return names(await ctx.history.run()).count("note") == 2

    async def total(ctx):
        return Done(sum(each.payload["n"] for each in await ctx.history.run()))

    summer = EventAggregator().listens_to(Note).emits(Done).emit_when(has_two).map_to_emit(total)
    async with network_of(summer, store=store).run() as plane:
        run = await plane.start(Note(1))
        await trio.sleep(1)
        await run.publish(Note(2))
    assert run.outcome.result(Done) == Done(3)


async def test_a_read_after_a_request_sees_another_agents_compaction(autojump_clock, store):
    fold, states = notes_fold(), []

    @on(Start, folds=[fold])
    async def reader(ctx):
        states.append(await noting(fold, 1, 2)(ctx))
        await ctx.emit_and_await(Ask(), Answer)
        states.append(await ctx.read(fold))
        ctx.complete()

    @on(Ask, folds=[fold])
    async def compactor(ctx):
        await ctx.compact(fold, lambda state: (sum(state),))
        ctx.emit(Answer())

    async with network_of(reader, compactor, store=store).run() as plane:
        await plane.execute(Start())
    assert states == [(1, 2), (3,)]


async def test_a_read_whose_emit_will_never_be_stored_is_cancelled(autojump_clock):
    fold, results = notes_fold(), []

    @on(Start, folds=[fold])
    async def reader(ctx):
        runs[0].cancel()
        try:
            results.append(await noting(fold, 1)(ctx))
        except trio.Cancelled:
            results.append("cancelled")
            raise

    async with network_of(reader).run() as plane:
        runs = [await plane.start(Bag())]
        await runs[0].publish(Start())
    assert results == ["cancelled"]


async def test_agents_share_the_state_of_one_fold_object_but_not_of_one_name(autojump_clock):
    shared_calls, twin_calls, metrics = [], [], []
    shared, twin = notes_fold(calls=shared_calls), notes_fold(calls=twin_calls, version=2)

    def reader(name, fold):
        @on(Note, folds=[fold], id=name)
        async def read(ctx):
            await ctx.read(fold)

        return read

    readers = reader("a", shared), reader("b", shared), reader("c", twin)
    async with network_of(*readers, on_metric=metrics.append).run() as plane:
        await plane.start(Note(1))
    reads = [each.attributes["fold"] for each in metrics if each.name == "m4trix.fold.read.events"]
    assert (shared_calls, twin_calls, reads) == ([1], [1], ["notes"] * 3)


@pytest.mark.parametrize(("bounds", "folded"), [({}, [1, 1]), ({"ttl": math.inf, "max_entries": math.inf}, [1])])
async def test_a_state_is_cached_for_thirty_minutes_after_its_last_read(autojump_clock, bounds, folded):
    calls, now = [], 0
    options = FoldCacheOptions(clock=lambda: now, **bounds)
    async with scripted(fold := notes_fold(calls=calls), fold_cache=options) as turn:
        await turn(noting(fold, 1))
        for _ in range(2):
            now += 1799
            await turn(noting(fold))
        assert calls == [1]
        now += 1801
        await turn(noting(fold))
    assert calls == folded


def test_the_network_shows_its_fold_cache_options():
    assert network_of().fold_cache_options.max_entries == 1000
    assert network_of(fold_cache=FoldCacheOptions(max_entries=5)).fold_cache_options.max_entries == 5


@pytest.mark.parametrize("options", [{"max_entries": 0}, {"max_entries": 1.5}, {"ttl": -1}, {"clock": 0}])
def test_a_bad_bound_of_the_fold_cache_is_refused(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        FoldCacheOptions(**options)
