import sys

import pytest
import trio

from m4trix_trio import ArgumentError, ContextExpiredError, Meta, Principal, StoredEvent
from m4trix_trio.stores import START, MemoryStore, StoreKey
from m4trix_trio.stores.interface import hold_context
from m4trix_trio.testing import STORE_CONTRACT, FaultyStore
from tests.kit import COMPLETED, Done, Note, Start, Work, finisher, names, network_of, on, stored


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


@pytest.mark.parametrize("given", [None, "chosen"])
@pytest.mark.parametrize("wrap", [lambda store: store, FaultyStore])
async def test_a_dropped_context_is_not_read_as_empty_until_it_is_deleted(autojump_clock, given, wrap):
    async with network_of(finisher, store=wrap(MemoryStore(ttl=10, clock=trio.current_time))).run() as plane:
        outcome = await plane.execute(Start(), context_id=given)
        assert await plane.history(outcome.context_id, run_id="unknown").run() == []
        await trio.sleep(11)
        history = plane.history(outcome.context_id, run_id=outcome.run_id)
        for read in history.run, history.context, lambda: history.context(after=START), lambda: history.latest(Start):
            with pytest.raises(ContextExpiredError, match="ttl=10"):
                await read()
        await plane.store.delete_context(StoreKey.of(outcome.context_id))
        assert (await history.run(), (await history.context()).events) == ([], [])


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


@pytest.mark.parametrize("principal", [None, Principal("ada")])
@pytest.mark.parametrize("bound", [{"ttl": 10}, {"max_contexts": 1}])
async def test_a_dropped_context_refuses_every_way_to_go_on_whoever_chose_its_id(autojump_clock, bound, principal):
    @on(Work)
    async def parent(ctx):
        with pytest.raises(ContextExpiredError):
            await ctx.execute(Start(), context_id=context_id)
        ctx.emit(Done())

    async with network_of(finisher, parent, store=MemoryStore(**bound, clock=trio.current_time)).run() as plane:
        for given in None, "chosen", "a" * 32:
            context_id = (await plane.execute(Start(), context_id=given, principal=principal)).context_id
            await plane.execute(Start(), context_id=f"after {given}")
            await trio.sleep(11)
            with pytest.raises(ContextExpiredError):
                await plane.history(context_id, principal=principal).context()
            key = StoreKey.of(context_id, principal)
            assert plane.store.hold(key, named=False) is None
            with pytest.raises(ContextExpiredError):
                await plane.execute(Start(), context_id=context_id, principal=principal)
            with pytest.raises(ContextExpiredError):
                async with plane.open_session(context_id, mode="resume", principal=principal):
                    pass
            await plane.execute(Work(), principal=principal)

            for _ in range(2):
                await plane.store.delete_context(key)
            await trio.sleep(11)
            await plane.execute(Start(), context_id=context_id, principal=principal)
            await plane.execute(Start(), context_id=f"again after {given}")
            await trio.sleep(11)
            with pytest.raises(ContextExpiredError):
                await plane.execute(Start(), context_id=context_id, principal=principal)


async def test_an_issued_id_is_new_to_other_principals_and_stores_and_after_deletion(autojump_clock):
    async with network_of(finisher).run() as plane, network_of(finisher).run() as other:
        context_id = (await plane.execute(Start())).context_id
        await plane.store.delete_context(StoreKey.of(context_id))
        for where, principal in (plane, None), (plane, Principal("ada")), (other, None):
            outcome = await where.execute(Start(), context_id=context_id, principal=principal)
            assert outcome.status == "completed"


def test_every_digit_of_an_issued_id_varies():
    store = MemoryStore()
    ids = [store.hold_new("anonymous")[0].context_id for _ in range(1000)]
    assert [set(digits) for digits in zip(*ids, strict=True)] == [set("0123456789abcdef")] * 32


@pytest.mark.parametrize(("chosen", "bytes_each"), [(False, 0.1), (True, 11)])
def test_no_drop_is_forgotten_and_only_chosen_ids_cost_memory(chosen, bytes_each):
    store, event = MemoryStore(max_contexts=1), StoredEvent.of("note", Meta("run", "context", "event", 0, 0), {})

    def converse(n):
        key, hold = hold_context(store, str(n) if chosen else None, None)
        hold.append_nowait(event)
        hold.release()
        return key

    first = converse(0)
    for n in range(1, 101_000):
        converse(n)
    with pytest.raises(ContextExpiredError):
        store.hold(first, named=True)
    records = store._absent._exceptions.values()
    assert sum(map(sys.getsizeof, records)) < 101_000 * bytes_each
