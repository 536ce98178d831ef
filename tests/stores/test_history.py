import pytest

from m4trix_trio import ArgumentError, EventDefinitionError, stores
from tests.kit import COMPLETED, Bag, Done, Start, finisher, names, network_of, on


async def test_a_conversation_is_paged_both_ways_by_types_or_names(autojump_clock, store):
    async with network_of(finisher, store=store).run() as plane:
        for n in range(5):
            await plane.execute(Start(n), context_id="chat")
        history = plane.history("chat")
        newest = await history.context(limit=2, names=[Done])
        older = await history.context(limit=2, names="done", before=newest.cursor)
        first = await history.context(limit=3, after=stores.START)
        latest = await history.latest([Start, "unused"])
        assert [each.decode(Done).n for each in older.events + newest.events] == [1, 2, 3, 4]
        assert names(first.events) == ["start", "done", COMPLETED]
        assert names((await history.context(after=latest.cursor)).events) == ["done", COMPLETED]
        assert ((await history.context(names=[])).events, await history.latest([])) == ([], None)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"limit": 0}, ArgumentError),
        ({"limit": 1.5}, ArgumentError),
        ({"before": "a", "after": "b"}, ArgumentError),
        ({"after": 3}, ArgumentError),
        ({"names": [int]}, EventDefinitionError),
    ],
)
async def test_a_bad_read_is_refused(options, error):
    async with network_of().run() as plane:
        with pytest.raises(error):
            await plane.history("chat").context(**options)
        with pytest.raises(ArgumentError, match="run_id="):
            await plane.history("chat").run()


async def test_nul_survives_in_a_key_a_value_and_a_context_id(autojump_clock, store):
    @on(Bag)
    async def completer(ctx):
        ctx.complete()

    async with network_of(completer, store=store).run() as plane:
        await plane.execute(Bag({"k\0": "v\0"}), context_id="c\0")
        first = (await plane.history("c\0").context()).events[0]
    assert (first.decode(Bag), first.meta.context_id) == (Bag({"k\0": "v\0"}), "c\0")


async def test_twice_the_turns_store_twice_the_bytes(autojump_clock, store):
    async with network_of(finisher, store=store).run() as plane:
        sizes = []
        for _ in range(2):
            for _ in range(50):
                await plane.execute(Start(), context_id="chat")
            sizes.append(sum(len(each.to_json()) for each in (await plane.history("chat").context()).events))
    assert sizes[1] == 2 * sizes[0]
