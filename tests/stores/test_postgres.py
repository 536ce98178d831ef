"""Against a real server, in real time."""

import traceback

import psycopg
import pytest
import trio

from benchmarks.servers import free_port
from m4trix_trio import ArgumentError, FencedError, RunFailedError, StoreError, StoreFormatError
from m4trix_trio.stores import START, StoreKey, open_postgres_store
from m4trix_trio.stores.sql import threads
from m4trix_trio.testing import run_store_contract
from m4trix_trio.testing.contract import new_event
from tests.kit import Start, finisher, network_of
from tests.proxy import Proxy

KEY = StoreKey.of("chat")


def sql(dsn, statement):
    with psycopg.connect(dsn, autocommit=True) as db:
        return cursor.fetchall() if (cursor := db.execute(statement)).description else None


async def payloads(store):
    return [event.payload for event in (await store.read_context(KEY)).events]


def test_it_keeps_the_contract(dsn):
    run_store_contract(lambda: open_postgres_store(dsn))


async def test_servers_that_start_together_write_in_order_and_a_reader_of_head_misses_nothing(dsn):
    async def write(name):
        async with open_postgres_store(dsn) as store:
            for n in range(40):
                async with trio.open_nursery() as nursery:  # the same contexts, in one group, in different orders
                    for key in KEY, StoreKey.of("other"):
                        nursery.start_soon(store.append, key, [new_event(payload=[name, n])])

    seen, head = [], START
    async with trio.open_nursery() as nursery:
        for name in "abcd":
            nursery.start_soon(write, name)
        async with open_postgres_store(dsn) as store:
            with trio.fail_after(60):
                while len(seen) < 160:
                    page = await store.read_context(KEY, after=head)
                    seen, head = seen + [event.payload for event in page.events], page.head or head
            assert seen == await payloads(store)
    assert all([n for who, n in seen if who == name] == list(range(40)) for name in "abcd")


async def test_ready_writes_share_a_commit_that_is_flushed_whatever_the_database_says(dsn, postgres):
    sql(dsn, f"ALTER DATABASE {dsn.rpartition('/')[2]} SET synchronous_commit = off")
    async with open_postgres_store(dsn) as store:
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(store.append, KEY, [new_event()])
        assert await store._threads.write(lambda db: db.execute("SHOW synchronous_commit")) == [("on",)]
    assert sql(dsn, "SELECT count(*), count(DISTINCT xmin::text) <= 4 FROM m4trix.events") == [(50, True)]


async def test_a_session_is_fenced_by_another_server(dsn):
    network = network_of(finisher)
    async with open_postgres_store(dsn) as one, open_postgres_store(dsn) as other:
        async with network.run(store=one) as here, network.run(store=other) as there:
            async with here.open_session("chat", mode="create") as session:
                await session.execute(Start())
                await there.execute(Start(), context_id="chat")
                with pytest.raises(RunFailedError) as failure:
                    await session.execute(Start())
    assert isinstance(failure.value.__cause__, FencedError)


async def test_a_commit_whose_answer_is_lost_is_stored_once_and_a_restart_costs_nothing(dsn, postgres):
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            proxy.cut_reply_with(b"COMMIT")
            head = await store.append(KEY, [new_event(payload=1)], expected_head=None, new_run=True)
            await trio.to_thread.run_sync(postgres.stop)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.to_thread.run_sync, postgres.start)
                await store.append(KEY, [new_event(payload=2)], expected_head=head)
            assert (await payloads(store), proxy.cuts) == ([1, 2], 1)


async def test_a_server_that_stalls_holds_up_no_cancellation_and_one_that_is_gone_is_named(dsn, postgres, monkeypatch):
    monkeypatch.setattr(threads, "RECONNECT_SECONDS", 0.1)
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            for call in lambda: store.append(KEY, [new_event(payload="given up")]), lambda: payloads(store):
                proxy.flowing.clear()
                with trio.move_on_after(0.2) as waiting:
                    await call()
                await trio.sleep(0.5)
                proxy.flowing.set()
                await store.append(KEY, [new_event(payload=waiting.cancelled_caught)])
            assert await payloads(store) == [True, True]
    async with open_postgres_store(dsn) as store:
        await trio.to_thread.run_sync(postgres.stop)
        try:
            with pytest.raises(StoreError, match="refused"):
                await store.append(KEY, [new_event()])
        finally:
            await trio.to_thread.run_sync(postgres.start)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE m4trix.m4trix_format SET version = 99", "newer format version 99"),
        ("DROP TABLE m4trix.m4trix_format", "another program's"),
        ("DROP TABLE m4trix.events CASCADE", "damaged"),
    ],
)
async def test_a_schema_that_is_not_ours_to_use_is_refused(dsn, change, message):
    async with open_postgres_store(dsn):
        sql(dsn, change)
    with pytest.raises(StoreFormatError, match=message):
        async with open_postgres_store(dsn):
            pass
    async with open_postgres_store(dsn, schema='a "second" one?') as store:
        await store.append(KEY, [new_event(payload=1)])
        assert await payloads(store) == [1]


async def test_opening_can_be_cancelled_while_another_session_holds_a_lock(dsn):
    async with open_postgres_store(dsn):
        with psycopg.connect(dsn) as other, trio.move_on_after(0.3) as waiting:
            other.execute("LOCK m4trix.m4trix_format")
            async with open_postgres_store(dsn):
                pass
    assert waiting.cancelled_caught


async def test_a_page_of_some_names_reads_only_its_own_rows(dsn):
    async with open_postgres_store(dsn) as store:
        await store.append(KEY, [new_event("rare"), *(new_event("ab"[n % 2]) for n in range(5000))])
        sql(dsn, "ANALYZE")
        for name in "a", "rare":

            def plan(db, name=name):
                text, parameters = db.select_named(1, name, 0, 5001, "DESC", 3)
                return str(db.execute(f"EXPLAIN ANALYZE {text}", *parameters))

            steps = await store._threads.read(plan)
            assert ("events_by_name" in steps, "Sort" in steps, "Removed" in steps) == (True, False, False)


async def test_read_only_makes_and_changes_nothing(dsn):
    with pytest.raises(StoreFormatError, match="empty"):
        async with open_postgres_store(dsn, read_only=True):
            pass
    async with open_postgres_store(dsn), open_postgres_store(dsn, read_only=True) as store:
        with pytest.raises(StoreError, match="read_only"):
            await store.append(KEY, [new_event()])


@pytest.mark.parametrize(
    "given",
    [
        "postgresql://m4trix:wrong-swordfish@127.0.0.1:{port}/postgres",
        "postgresql://m4trix:swordfish@127.0.0.1:{closed}/postgres",
        "postgresql://m4trix:a@swordfish@127.0.0.1:{port}/postgres",
        "postgresql://m4trix:swordfish/x@127.0.0.1:{port}/postgres",
        "postgresql://m4trix:sword%zzswordfish@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 password=a swordfish",
    ],
)
async def test_no_error_holds_the_password(postgres, given):
    with pytest.raises((StoreError, ArgumentError)) as failure:
        async with open_postgres_store(given.format(port=postgres.port, closed=free_port())):
            pass
    assert "swordfish" not in "".join(traceback.format_exception(failure.value))
