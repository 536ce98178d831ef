import pytest
import trio

from m4trix_trio import ArgumentError, ContextExpiredError
from m4trix_trio.stores import MemoryStore, StoreKey
from m4trix_trio.testing import STORE_CONTRACT
from tests.kit import COMPLETED, Done, Note, Start, finisher, names, network_of, stored


@pytest.mark.parametrize("case", STORE_CONTRACT)
async def test_it_keeps_the_contract(case):
    await case(MemoryStore())


async def contexts(plane):
    return {key.context_id for key in await plane.store.list_contexts()}


async def test_contexts_that_nobody_named_are_dropped_first(autojump_clock):
    async with network_of(finisher, store=MemoryStore(max_contexts=3)).run() as plane:
        await plane.execute(Start(), context_id="named")
        adopted = (await plane.execute(Start())).context_id
        await plane.execute(Start(), context_id=adopted)
        last = [await plane.execute(Start()) for _ in range(5)][-1]
        assert await contexts(plane) == {"named", adopted, last.context_id}


async def test_a_dropped_named_context_refuses_runs_until_it_is_deleted(autojump_clock):
    async with network_of(finisher, store=MemoryStore(max_contexts=2)).run() as plane:
        await plane.execute(Start(), context_id="a")
        await plane.execute(Start(), context_id="b")
        await plane.history("a").context()  # a read is a use
        await plane.execute(Start(), context_id="c")
        assert await contexts(plane) == {"a", "c"}
        with pytest.raises(ContextExpiredError, match=r"max_contexts=2.*open_sqlite_store"):
            await plane.execute(Start(), context_id="b")
        await plane.store.delete_context(StoreKey.of("b"))
        assert (await plane.execute(Start(), context_id="b")).status == "completed"


async def test_a_context_expires_after_its_last_event_and_reads_do_not_extend_it(autojump_clock):
    async with network_of(finisher, store=MemoryStore(ttl=10, clock=trio.current_time)).run() as plane:
        await plane.execute(Start(), context_id="a")
        await trio.sleep(9)
        head = (await plane.history("a").context()).head
        await trio.sleep(2)
        page = await plane.history("a").context(after=head)
        assert (page.events, page.reset) == ([], True)
        with pytest.raises(ContextExpiredError, match="ttl=10"):
            await plane.start(Start(), context_id="a")


async def test_a_context_with_a_live_run_is_never_dropped(autojump_clock):
    async with network_of(finisher, store=MemoryStore(ttl=1, max_contexts=1, clock=trio.current_time)).run() as plane:
        run = await plane.start(Note())
        for _ in range(5):
            await plane.execute(Start())
            await trio.sleep(2)
        await run.publish(Done())
        await run.wait()
        assert names(await stored(plane, run)) == ["note", "done", COMPLETED]


async def test_a_live_run_goes_on_in_a_context_that_was_deleted(autojump_clock):
    async with network_of().run() as plane:
        run = await plane.start(Note())
        head = (await plane.history(run.context_id).context()).head
        await plane.store.delete_context(StoreKey.of(run.context_id))
        await run.publish(Start())
        page = await plane.history(run.context_id).context(after=head)
        assert (names(page.events), page.reset) == (["start"], True)


@pytest.mark.parametrize("options", [{"ttl": 0}, {"max_contexts": 0}, {"clock": 1}])
def test_its_options_are_checked(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        MemoryStore(**options)
