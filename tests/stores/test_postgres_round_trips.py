"""What a commit to PostgreSQL costs in round trips, and that sending it whole gives up nothing."""

import math
from contextlib import ExitStack, asynccontextmanager

import psycopg
import pytest
import trio

from m4trix_trio import ContextBusyError, FencedError
from m4trix_trio.core.envelope import new_id
from m4trix_trio.stores import ANY, StoreKey, open_postgres_store
from m4trix_trio.stores.ledger import Entry, Opening
from m4trix_trio.stores.run_info import RunSummary
from m4trix_trio.stores.sql import postgres as postgres_store
from m4trix_trio.stores.sql.writes import Append, append_all
from m4trix_trio.testing.contract import new_event
from tests.kit import needs_server
from tests.proxy import Proxy
from tests.stores.servers import PgBouncer
from tests.stores.test_postgres import KEY, payloads, sql


@pytest.fixture(params=["direct", "pooled"])
def watched(request, dsn, postgres, monkeypatch):
    """Opens a store behind a proxy. However busy the machine is, no commit is late and no connection is idle."""
    for name, value in ("LATE_SECONDS", 60), ("IDLE_SECONDS", math.inf), ("_CLOCK_ERROR_MS", 60_000):
        monkeypatch.setattr(postgres_store, name, value)

    @asynccontextmanager
    async def watched():
        with Proxy(port) as proxy:
            async with open_postgres_store(proxy.instead_of(url)) as store:
                proxy.round_trips = 0
                proxy.sent.clear()
                yield store, proxy

    with ExitStack() as stack:
        port, url = postgres.port, dsn
        if request.param == "pooled":
            pooler = stack.enter_context(needs_server(PgBouncer)(postgres, sessions=2))
            port, url = pooler.port, pooler.instead_of(dsn)
        yield watched


def opening(token, on_busy="parallel"):
    summary = RunSummary("running", None, None, None, None) if on_busy == "parallel" else None
    return Entry((token, 0), token, b"{}", Opening("net", token, "plane", None, True, b"{}", on_busy), summary)


async def commit(store, *appends):
    return await store._threads.write(lambda db: append_all(db, appends))


async def test_each_commit_of_a_run_takes_one_round_trip(watched):
    end = Entry(("run", 0), "run", None, summary=RunSummary("completed", None, None, None, None))
    async with watched() as (store, proxy):
        head = None
        for count, entry in enumerate([opening("run"), Entry(("run", 0), "run", b"{}"), end], 1):
            head = await store.ledger.append(KEY, [new_event(payload=count)], entry, head)
            assert proxy.round_trips == count
        assert (await payloads(store), (await store.read_context(KEY)).head) == ([1, 2, 3], head)


async def test_runs_that_queue_for_one_context_share_a_round_trip_and_one_statement(watched, dsn):
    async with watched() as (store, proxy):
        joins = [Append(KEY, (), ANY, True, opening(f"run {n}", "queue")) for n in range(10)]
        assert (await commit(store, *joins), proxy.round_trips) == ([True] + [False] * 9, 1)
        assert b"".join(proxy.sent).count(b"INSERT INTO claims") == 1
        with pytest.raises(ContextBusyError):
            await store.ledger.join_line(KEY, opening("late", "reject"))
    line = sql(dsn, "SELECT token, rank() OVER (ORDER BY place) FROM m4trix.claims ORDER BY 2")
    assert line == [(b"run %d" % n, n + 1) for n in range(10)]


async def test_a_read_that_needs_the_time_takes_one_round_trip(watched):
    async with watched() as (store, proxy):
        await store.ledger.renew("plane", "net", 600, True)
        await store.ledger.join_line(KEY, opening("run", "queue"))
        proxy.round_trips = 0
        standing = await store.ledger.standing(KEY, "run")
        assert (proxy.round_trips, 500 < standing.lease_left < 700, standing.can_be_taken) == (1, True, True)


@pytest.mark.parametrize("size", [1, 20_000, 2_000_000])
async def test_a_refusal_spares_the_rest_of_its_commit_and_the_connection(watched, size):
    other = StoreKey.of("other")
    async with watched() as (store, proxy):
        await store.append(KEY, [new_event(payload="first")])
        stale, sound = Append(KEY, [new_event()], None, False), [new_event(payload="x" * size)]
        refusal, head = await commit(store, stale, Append(other, sound, None, False))
        page = await store.read_context(other)
        assert (type(refusal), page.head, [event.payload for event in page.events]) == (FencedError, head, ["x" * size])
        assert await payloads(store) == ["first"]
        assert not any(b"SCRAM" in request for request in proxy.sent)


async def test_a_commit_that_waits_for_a_lock_until_it_is_late_is_made_all_the_same(dsn):
    async with open_postgres_store(dsn) as store, trio.open_nursery() as nursery:
        with psycopg.connect(dsn) as other:
            other.execute("LOCK m4trix.events")
            nursery.start_soon(store.append, KEY, [new_event(payload=1)])
            await trio.sleep(2 * postgres_store.LATE_SECONDS)
    assert sql(dsn, "SELECT count(*), max(size) FROM m4trix.events, m4trix.contexts") == [(1, 1)]


async def test_a_commit_that_was_given_up_cannot_land_after_the_next(dsn, postgres, monkeypatch):
    monkeypatch.setattr(postgres_store, "IDLE_SECONDS", math.inf)
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            await store.append(KEY, [new_event(payload=1)])
            proxy.stall_at = b""  # before any of it, so that it holds no lock
            async with trio.open_nursery() as nursery:
                nursery.start_soon(store.append, KEY, [new_event(payload="given up")])
                await trio.to_thread.run_sync(proxy.has_stalled.wait)
                nursery.cancel_scope.cancel()
            await store.append(KEY, [new_event(payload=2)])
            proxy.resume.set()
            await trio.sleep(0.5)
            assert await payloads(store) == [1, 2]


async def test_a_process_that_freezes_while_it_sends_a_large_commit_loses_its_locks(dsn, postgres, monkeypatch):
    monkeypatch.setitem(postgres_store._SETTINGS, "idle_in_transaction_session_timeout", "500ms")
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as frozen, open_postgres_store(dsn) as other:
            await frozen.append(KEY, [new_event(payload=1)])
            proxy.stall_at = b"the middle"
            async with trio.open_nursery() as nursery:
                nursery.start_soon(frozen.append, KEY, [new_event(payload="the middle".center(20_000))])
                await trio.to_thread.run_sync(proxy.has_stalled.wait)
                await trio.sleep(0.1)
                with trio.fail_after(20):
                    await other.append(KEY, [new_event(payload=2)])
                nursery.cancel_scope.cancel()


@pytest.mark.parametrize("is_analysed", [False, True])
async def test_a_commit_reads_none_of_a_long_contexts_events(dsn, is_analysed):
    async with open_postgres_store(dsn) as store:
        await commit(store, *(Append(StoreKey.of(f"{n}"), [new_event()], ANY, False) for n in range(200)))
        if is_analysed:
            sql(dsn, "ANALYZE")
        for count in 1, 2000, 1:  # the plan is made while the context is short
            await store.ledger.append(KEY, [new_event(run_id=f"{count}") for _ in range(count)], opening(new_id()))
        await store._threads.write(lambda db: db.execute("SELECT 1 FROM pg_stat_force_next_flush()"))
    query = "SELECT sum(idx_scan), sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'events'"
    [(scans, rows)] = sql(dsn, query)
    assert (scans > 200, rows < 100) == (True, True)
