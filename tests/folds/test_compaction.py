import pathlib
from typing import Any

import pytest
import trio

from m4trix_trio import (
    ArgumentError,
    ContextView,
    FoldCompactionError,
    RunFailedError,
    Secret,
    SegmentedFold,
    is_fold_checkpoint,
)
from m4trix_trio.stores import MemoryStore, StoreKey
from m4trix_trio.testing import FaultyStore, check_history
from tests.kit import Done, Note, Start, collect, network_of, on

from .kit import notes_fold, noting, scripted


def compacting(fold, function=lambda state: (sum(state),), after=0):
    async def slowly(state):
        await trio.sleep(after)
        return function(state)

    async def script(ctx):
        return await ctx.compact(fold, slowly if after else function)

    return script


async def cold_read(fold, store):
    async with scripted(fold, store=store) as turn:
        return await turn(noting(fold))


async def checkpoints(turn):
    return list(filter(is_fold_checkpoint, (await turn.plane.history("chat").context()).events))


async def test_a_checkpoint_is_stored_and_later_reads_start_from_it(autojump_clock, store):
    fold = notes_fold(calls=(calls := []), version=3)
    async with scripted(fold, store=store) as turn:
        await turn(noting(fold, 1, 2))
        through = (await turn.plane.history("chat").latest([Note])).cursor
        assert await turn(compacting(fold)) == (3,)
        assert await turn(noting(fold, 4)) == (3, 4)
        (checkpoint,) = await checkpoints(turn)
    assert (checkpoint.name, checkpoint.channels) == ("m4trix:fold.checkpoint:notes@3", ())
    assert checkpoint.payload == {"fold": "notes", "version": 3, "through": through, "state": [3]}
    assert (await cold_read(fold, store), calls) == ((3, 4), [1, 2, 4, 4])


async def test_a_checkpoint_reaches_no_reader_and_counts_against_no_limit(autojump_clock, store):
    fold = notes_fold()

    @on(Start, folds=[fold])
    async def compactor(ctx):
        await ctx.compact(fold, lambda state: tuple(range(1000)))
        ctx.emit(Done())
        await ctx.compact(fold, lambda state: state[-1:])  # the agent that completed the run may still compact

    network = network_of(compactor, store=store, max_events=2, max_event_bytes=100)
    async with network.run() as plane, plane.stream(Start(), context_id="chat") as events:
        live = await collect(events)
        async with events.run.events() as replay:
            assert (len(live), await collect(replay)) == (3, live)
        assert check_history(await plane.history("chat").context(), network=network) == []
    assert await cold_read(fold, store) == (999,)


async def test_what_is_published_meanwhile_is_kept_and_the_last_checkpoint_wins(autojump_clock, store):
    async with scripted(fold := notes_fold(), store=store) as turn:
        await turn(noting(fold, 1, 2))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn, compacting(fold, lambda state: (-sum(state),), after=10))
            await trio.sleep(1)
            await turn(noting(fold, 4))
            assert await turn(compacting(fold)) == (7,)
            await turn(noting(fold, 5))
        assert await turn(noting(fold)) == await cold_read(fold, store) == (-3, 4, 5)


async def test_a_checkpoint_of_another_version_or_that_no_longer_decodes_is_passed_over(autojump_clock, store, caplog):
    async with scripted(fold := notes_fold(state=tuple[int | str, ...]), store=store) as turn:
        await turn(noting(fold, 1, 2))
        await turn(compacting(fold))
        await turn(noting(fold, 4))
        await turn(compacting(fold, lambda state: ("text",)))
    assert await cold_read(notes_fold(version=2), store) == (1, 2, 4)
    assert await cold_read(notes_fold(), store) == (3, 4)
    assert "no longer decodes" in caplog.text


async def test_a_checkpoint_of_a_deleted_history_is_passed_over(autojump_clock):
    async with scripted(fold := notes_fold()) as turn:
        await turn(noting(fold, 1, 2))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn, compacting(fold, after=10))
            await trio.sleep(1)
            await turn.plane.store.delete_context(StoreKey.of("chat"))
            await turn(noting(fold, 7, 8, 9))
        assert (await turn(noting(fold)), len(await checkpoints(turn))) == ((7, 8, 9), 1)


@pytest.mark.parametrize(
    ("options", "result", "reason"),
    [
        ({"scope": "run"}, (), "unsupported"),
        ({"state": None}, (), "unsupported"),
        ({}, ("one",), "invalid-state"),
        ({}, None, "invalid-state"),
        ({"state": tuple[pathlib.Path, ...]}, (pathlib.Path(),), "invalid-state"),
    ],
)
async def test_a_refused_compaction_stores_nothing(autojump_clock, options, result, reason):
    async with scripted(fold := notes_fold(**options)) as turn:
        with pytest.raises(RunFailedError) as raised:
            await turn(compacting(fold, lambda state: result))
        assert (raised.value.__cause__.reason, await checkpoints(turn)) == (reason, [])


async def test_a_cancelled_compaction_stores_nothing(autojump_clock, store):
    async with scripted(fold := notes_fold(), store=store) as turn:
        with trio.move_on_after(1):
            await turn(compacting(fold, after=10))
        assert await checkpoints(turn) == []


async def test_outside_a_network_nothing_can_compact():
    with pytest.raises(FoldCompactionError, match="outside a network"):
        await on(Start, folds=[fold := notes_fold()])(compacting(fold)).invoke(Start())


async def test_so_is_one_that_was_made_before_the_fold_had_any_event(autojump_clock):
    async with scripted(fold := notes_fold()) as turn:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn, compacting(fold, lambda state: (99,), after=10))
            await trio.sleep(1)
            await turn.plane.store.delete_context(StoreKey.of("chat"))
        assert await turn(noting(fold)) == ()


async def test_frequent_compaction_does_not_starve_a_slow_reader(autojump_clock):
    async def compact_for_ever(turn):
        while True:
            await turn(compacting(fold, after=0.09))

    async with scripted(fold := notes_fold(), store=(store := MemoryStore())) as turn, trio.open_nursery() as nursery:
        await turn(noting(fold, 1, 2))
        nursery.start_soon(compact_for_ever, turn)
        await trio.sleep(1)
        assert await cold_read(fold, FaultyStore(store, latency=0.05)) == (3,)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("item", [Secret, Any, str])
async def test_a_secret_in_the_state_is_refused_and_not_stored_redacted(autojump_clock, item):
    fold = notes_fold(state=tuple[item, ...])

    async def script(ctx):
        with pytest.raises(FoldCompactionError, match=r"at \$\[0\]: a Secret would be stored redacted"):
            await ctx.compact(fold, lambda state: (Secret("hunter2"),))

    async with scripted(fold) as turn:
        await turn(script)
        assert await checkpoints(turn) == []


async def test_a_budget_of_nothing_is_refused_before_it_drops_the_segments(autojump_clock):
    fold = SegmentedFold("numbers", data=int)
    fold.open(Note)(lambda envelope: envelope.payload.n)

    async def script(ctx):
        await noting(fold, 1, 2)(ctx)
        with pytest.raises(ArgumentError, match="budget must be a number of tokens above 0"):
            await ctx.compact(fold, view=ContextView(fold), budget=0)
        return await ctx.read(fold)

    async with scripted(fold) as turn:
        assert len((await turn(script)).segments) == 2
