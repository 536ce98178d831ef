"""`plane.runs`, `plane.fork` and `plane.cancel`, on every store."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec
import pytest
import trio

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    Context,
    DuplicateRunError,
    Principal,
    UnknownRunError,
    UnknownSessionError,
    agent,
    aio,
    event,
)
from m4trix_trio.stores import MemoryStore, StoreKey, open_postgres_store, open_sqlite_store
from m4trix_trio.testing import FaultyStore
from m4trix_trio.testing.contract import new_event
from tests.folds.kit import notes_fold, noting, scripted

ANN = Principal("ann")


@event("listing.do")
class Do(msgspec.Struct, frozen=True):
    what: str = ""


@agent
async def doer(ctx: Context[Do]) -> None:
    if ctx.payload.what in ("spend", "delegate"):
        ctx.report_usage(input_tokens=10, cost_usd=0.5, model="small")
    if ctx.payload.what == "delegate":
        await ctx.execute(Do("spend"))
    if ctx.payload.what == "fail":
        raise ValueError("the secret \x1b[2J")
    if ctx.payload.what == "hang":
        await trio.sleep_forever()
    ctx.complete()


network = AgentNetwork.setup(lambda net: net.register_agent(doer).subscribe(net.main_channel), name="listing")


@pytest.fixture(params=["memory", "wrapped", "sqlite", "postgres"])
def opened(request, tmp_path):
    dsn = request.getfixturevalue("dsn") if request.param == "postgres" else None

    @asynccontextmanager
    async def open_plane(network=network):
        block = {
            "memory": lambda: nullcontext(MemoryStore()),
            "wrapped": lambda: nullcontext(FaultyStore()),
            "sqlite": lambda: open_sqlite_store(tmp_path / "store.db"),
            "postgres": lambda: open_postgres_store(dsn),
        }[request.param]()
        async with block as store, network.run(store=store) as plane:
            yield plane

    return open_plane


async def listed(plane, **filters):
    return [each async for each in plane.runs(**filters)]


async def ids(plane, **filters):
    return "".join(each.id for each in await listed(plane, **filters))


async def test_runs_are_listed_newest_first_under_each_filter(opened):
    async with opened() as plane:
        await plane.execute(Do(), run_id="a", context_id="chat")
        await (await plane.start(Do("fail"), run_id="b", context_id="chat", principal=ANN)).wait()
        between = datetime.now(UTC)
        await plane.execute(Do(), run_id="c", principal=ANN)
        hanging = await plane.start(Do("hang"), run_id="d")
        assert [(each.id, each.status, each.principal_id, each.ended_at is None) for each in await listed(plane)] == [
            ("d", "running", None, True),
            ("c", "completed", "ann", False),
            ("b", "failed", "ann", False),
            ("a", "completed", None, False),
        ]
        await plane.cancel("d", context_id=hanging.context_id, reason="enough")
        assert (await hanging.wait()).reason == "enough"
        assert await ids(plane, status="completed") == "ca"
        assert await ids(plane, status=["cancelled", "failed"]) == "db"
        assert await ids(plane, status=[]) == await ids(plane, status="waiting") == ""
        assert (await ids(plane, principal=ANN), await ids(plane, principal=None)) == ("cb", "da")
        assert await ids(plane, context_id="chat") == "ba"
        assert await ids(plane, context_id="chat", principal=None) == "a"
        assert await ids(plane, context_id="other") == ""
        assert (await ids(plane, since=between), await ids(plane, since=timedelta.max)) == ("dc", "dcba")
        assert await ids(plane, since=between, principal=ANN, status="completed") == "c"


async def test_a_child_is_listed_on_request_and_own_usage_counts_it_once(opened):
    async with opened() as plane:
        await plane.execute(Do("delegate"), run_id="a")
        assert await ids(plane) == "a"
        child, parent = await listed(plane, children=True)
        assert (child.parent_id, child.usage.input_tokens, child.own_usage.input_tokens) == ("a", 10, 10)
        assert (parent.parent_id, parent.usage.input_tokens, parent.own_usage.input_tokens) == (None, 20, 10)
        parent.own_usage.by_model.clear()
        assert (await listed(plane))[0].own_usage.by_model["small"].cost_usd == 0.5


async def test_the_private_cause_is_not_in_history_and_goes_with_its_context(opened):
    async with opened() as plane:
        await (await plane.start(Do("fail"), run_id="a", context_id="chat")).wait()
        [failed] = await listed(plane)
        assert failed.kind == "agent-error"
        assert "Traceback" in failed.error
        assert "ValueError: the secret" in failed.error
        assert "secret" not in repr(failed) + repr(await plane.history("chat").context())
        await plane.fork("chat")
        await plane.store.delete_context(StoreKey.of("chat"))
        assert await listed(plane) == []
        await plane.execute(Do(), run_id="a", context_id="chat")
        assert [each.error for each in await listed(plane)] == [None]


async def test_pages_miss_and_repeat_nothing_while_runs_are_added(opened):
    async with opened() as plane:
        async with trio.open_nursery() as nursery:
            for n in range(250):
                options = {"run_id": str(n), "context_id": "c", "principal": Principal(str(n % 40))}
                nursery.start_soon(partial(plane.execute, Do(), **options))
        seen = []
        async for each in plane.runs(context_id="c"):
            if not seen:
                await plane.execute(Do(), context_id="c")
            seen.append(each)
        assert sorted(int(each.id) for each in seen) == list(range(250))
        assert seen == sorted(seen, key=lambda each: each.started_at, reverse=True)


@pytest.mark.parametrize(
    "filters",
    [
        {"status": "done"},
        {"status": 3},
        {"principal": "ann"},
        {"context_id": ""},
        {"since": 5},
        {"children": "no"},
        {"since": datetime(2027, 1, 1)},
        {"since": timedelta(-1)},
    ],
)
async def test_a_bad_filter_is_refused_by_name(filters):
    async with network.run() as plane:
        with pytest.raises(ArgumentError, match=next(iter(filters))):
            plane.runs(**filters)


async def test_a_fork_has_the_earlier_history_and_shares_nothing(opened):
    async with opened() as plane:
        for run_id in "abc":
            await plane.execute(Do("spend"), run_id=run_id, context_id="chat", principal=ANN)
        fork = await plane.fork("chat", before="c", principal=ANN)
        assert await ids(plane) == "cba"
        await plane.execute(Do(), run_id="c", context_id=fork, principal=ANN)
        assert len((await plane.history("chat", principal=ANN).context()).events) == 6
        await plane.store.delete_context(StoreKey.of("chat", ANN))
        events = (await plane.history(fork, principal=ANN).context()).events
        assert [(each.meta.run_id, each.meta.context_id) for each in events] == [(id, fork) for id in "aabbcc"]
        assert [(each.id, each.usage.cost_usd) for each in await listed(plane)] == [("c", 0)]
        assert (await (await plane.attach("a", context_id=fork, principal=ANN)).wait()).status == "completed"


async def test_a_fork_of_many_pages_keeps_every_event_in_order(opened):
    payloads = [[n, "x" * 100_000 * (n % 200 < 4)] for n in range(2100)]
    async with opened() as plane:
        await plane.store.append(StoreKey.of("chat"), [new_event(payload=each) for each in payloads])
        page = await plane.history(await plane.fork("chat")).context()
        assert [each.payload for each in page.events] == payloads


async def test_a_fork_before_the_first_run_is_empty_and_usable(opened):
    async with opened() as plane:
        await plane.execute(Do(), run_id="a", context_id="chat")
        fork = await plane.fork("chat", before="a")
        await plane.execute(Do(), run_id="b", context_id=fork)
        assert {each.meta.run_id for each in (await plane.history(fork).context()).events} == {"b"}


async def test_a_run_that_a_fork_cuts_short_is_cancelled_there_alone(opened):
    async with opened() as plane:
        hanging = await plane.start(Do("hang"), run_id="a", context_id="chat")
        copy = await plane.attach("a", context_id=await plane.fork("chat"))
        assert (await copy.wait()).reason == "forked"
        async with copy.events() as events:
            assert [each.name async for each in events] == ["listing.do", "m4trix:run.cancelled"]
        assert await ids(plane, status="running") == "a"
        hanging.cancel()


async def test_what_is_unknown_or_another_principals_cannot_be_forked_or_cancelled(opened):
    async with opened() as plane:
        await plane.execute(Do(), run_id="a", context_id="chat", principal=ANN)
        for options in {"before": "a"}, {"before": "b", "principal": ANN}:
            with pytest.raises(UnknownRunError):
                await plane.fork("chat", **options)
        with pytest.raises(UnknownSessionError):
            await plane.fork("chat")
        with pytest.raises(UnknownRunError):
            await plane.cancel("a", context_id="chat")


async def test_a_forks_fold_starts_from_its_own_copy_of_the_checkpoint(opened):
    folded = []
    fold = notes_fold(calls=folded)
    async with opened() as plane, scripted(fold, store=plane.store) as turn:
        await turn(noting(fold, 1, 2))
        await turn(lambda ctx: ctx.compact(fold, lambda state: (sum(state),)))
        await turn(noting(fold, 4))
        await turn(noting(fold, 8), run_id="last")
        fork = await plane.fork(await plane.fork("chat", before="last"))
        await plane.store.delete_context(StoreKey.of("chat"))
        folded.clear()
        assert await turn(noting(fold, 16), context_id=fork) == (3, 4, 16)
        assert folded == [4, 16]


async def test_a_run_with_nothing_to_add_to_its_history_is_not_noted():
    class Noting(MemoryStore):
        def note_run(self, key, run_id, summary):
            noted.append(run_id)
            raise OSError("full")

    noted = []
    async with network.run(store=Noting()) as plane:
        await plane.execute(Do(), run_id="plain")
        await plane.execute(Do("spend"), run_id="spender")
    assert noted == ["spender"]


async def test_a_refused_repeat_of_an_id_leaves_the_first_runs_record(opened):
    async with opened() as plane:
        await plane.execute(Do("spend"), run_id="a", context_id="chat")
        before = await listed(plane)
        with pytest.raises(DuplicateRunError):
            await plane.execute(Do(), run_id="a", context_id="chat")
        assert await listed(plane) == before


def test_asyncio_callers_list_fork_and_cancel():
    async def main():
        async with aio.open(network) as plane:
            await plane.execute(Do(), run_id="a", context_id="chat")
            hanging = await plane.start(Do("hang"), run_id="b", context_id=await plane.fork("chat"))
            await plane.cancel("b", context_id=hanging.context_id)
            await hanging.wait()
            return [(each.id, each.status) async for each in plane.runs()]

    assert asyncio.run(main()) == [("b", "cancelled"), ("a", "completed")]
