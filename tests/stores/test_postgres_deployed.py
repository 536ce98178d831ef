"""The PostgreSQL store behind a pooler, through a failover, over TLS, and on a network that loses connections."""

import math
from functools import partial

import psycopg
import pytest
import trio
import trustme

from benchmarks.servers import Postgres
from m4trix_trio import StoreError
from m4trix_trio.stores import open_postgres_store
from m4trix_trio.stores.sql import postgres as postgres_store
from m4trix_trio.testing import run_store_contract
from m4trix_trio.testing.contract import new_event
from tests.kit import COMPLETED, Start, finisher, names, needs_server, network_of, stored
from tests.proxy import Proxy
from tests.stores.servers import PgBouncer, Standby, TlsPostgres
from tests.stores.test_postgres import KEY, payloads, sql

SESSION_STATE = (
    "SELECT name, setting FROM pg_settings WHERE name <> 'application_name'"  # which the pooler itself sets
    " AND name NOT LIKE 'plpgsql.%'"  # which appear, with their defaults, once the views' functions are made
    " UNION ALL SELECT name, statement FROM pg_prepared_statements"
    " UNION ALL SELECT locktype, mode FROM pg_locks WHERE locktype = 'advisory' ORDER BY 1"
)


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)


def test_it_keeps_the_contract_through_a_pooler(dsn, postgres):
    with needs_server(PgBouncer)(postgres, sessions=3) as pooler:
        run_store_contract(lambda: open_postgres_store(pooler.instead_of(dsn)))


@pytest.mark.parametrize("sessions", [1, 3])
async def test_two_schemas_share_a_poolers_sessions_and_leave_nothing_in_them(dsn, postgres, sessions):
    async def use(schema):
        async with open_postgres_store(pooled, schema=schema) as store:
            for count in range(1, 21):
                await store.append(KEY, [new_event(payload=schema)])
                assert await payloads(store) == [schema] * count
                assert await store.ledger.renew("plane", "net", 60, False) == (count > 1)

    with needs_server(PgBouncer)(postgres, sessions) as pooler:
        pooled = pooler.instead_of(dsn)
        sql(pooled, "CREATE TEMPORARY TABLE events (left_by_another_program int)")
        before = sql(pooled, SESSION_STATE)
        async with trio.open_nursery() as nursery:
            for schema in "one", "two's \\ %s":
                nursery.start_soon(use, schema)
        assert [sql(pooled, SESSION_STATE) for _ in range(sessions)] == [before] * sessions
    assert sql(dsn, "SELECT count(*) FROM one.events") == [(20,)]


async def test_reads_and_writes_bring_their_settings_whatever_a_pooled_session_has(dsn, postgres):
    def settings(db):
        return db.execute("SELECT current_setting('enable_seqscan'), current_setting('transaction_isolation')")[0]

    with needs_server(PgBouncer)(postgres, sessions=1) as pooler:
        async with open_postgres_store(pooled := pooler.instead_of(dsn)) as store:
            sql(pooled, "SET enable_seqscan = on; SET default_transaction_isolation = serializable")
            assert await store._threads.write(settings) == ("off", "read committed")
            assert (await store._threads.read(settings))[0] == "off"


async def test_a_direct_connection_prepares_its_statements_once(dsn, postgres):
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            for _ in range(10):
                proxy.sent.clear()
                await store.append(KEY, [new_event()])
            assert proxy.sent
            assert not any(b"INSERT" in request for request in proxy.sent)


@pytest.mark.parametrize("address", ["one that moves", "both hosts"])
async def test_a_run_goes_on_through_a_standbys_promotion(address):
    async def promote_later():
        await trio.sleep(2)
        await trio.to_thread.run_sync(standby.promote)

    with needs_server(Postgres)() as primary, Standby(primary) as standby, Proxy(primary.port) as proxy:
        sql(primary.url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        sql(primary.url, "SELECT pg_reload_conf()")
        await until(lambda: sql(primary.url, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        url = proxy.instead_of(primary.url)
        if address == "both hosts":
            url = primary.url.replace("@", f"@127.0.0.1:{standby.port},")
        async with open_postgres_store(url) as store, network_of(finisher).run(store=store) as plane:
            first = await plane.execute(Start(1), context_id="chat")
            await trio.to_thread.run_sync(primary.stop)
            proxy.target = standby.port
            with pytest.raises(StoreError, match="standby"):
                await open_postgres_store(standby.url).__aenter__()
            async with open_postgres_store(standby.url, read_only=True) as copy:
                assert len(await payloads(copy)) == 3
            async with trio.open_nursery() as nursery:
                nursery.start_soon(promote_later)
                second = await plane.execute(Start(2), context_id="chat")
            assert [names(await stored(plane, run)) for run in (first, second)] == [["start", "done", COMPLETED]] * 2


async def test_a_write_waits_out_a_database_that_is_read_only_for_a_while(dsn, postgres):
    alter = f"ALTER DATABASE {dsn.rpartition('/')[2]} SET default_transaction_read_only = "
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            sql(postgres.url, alter + "on")
            proxy.cut_all()
            proxy.sent.clear()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(store.append, KEY, [new_event(payload=1)])
                await until(lambda: sum(b"INSERT" in request for request in proxy.sent) >= 2)
                sql(postgres.url, alter + "off")
            assert await payloads(store) == [1]


async def test_a_read_that_the_server_refuses_fails_with_its_reason(dsn, caplog):
    async with open_postgres_store(dsn) as store:
        sql(dsn, "DROP TABLE m4trix.contexts CASCADE")
        with pytest.raises(StoreError, match='"contexts" does not exist'):
            await payloads(store)
    assert caplog.messages == []


async def fill_pool(store):
    async with trio.open_nursery() as nursery:
        for call in [store._threads.read] * 4 + [store._threads.write]:
            nursery.start_soon(call, lambda db: db.execute("SELECT 1 FROM pg_sleep(0.3)"))


async def test_after_one_silent_connection_a_run_tries_none_of_the_other_idle_ones(dsn, postgres, monkeypatch):
    monkeypatch.setattr(postgres_store, "IDLE_SECONDS", math.inf)
    with Proxy(postgres.port) as proxy:
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            async with network_of(finisher, store_timeout=2).run(store=store) as plane:
                await fill_pool(store)
                proxy.silence_all()
                outcome = await plane.execute(Start())
                assert names(await stored(plane, outcome)) == ["start", "done", COMPLETED]


async def test_calls_with_no_timeout_outlast_idle_connections_that_were_dropped_silently(
    dsn, postgres, monkeypatch, caplog
):
    monkeypatch.setattr(postgres_store, "IDLE_SECONDS", 0)
    monkeypatch.setattr(postgres_store, "FIRST_ANSWER_SECONDS", 0.5)
    with Proxy(postgres.port) as proxy, trio.fail_after(60):
        async with open_postgres_store(proxy.instead_of(dsn)) as store:
            for call in partial(store.append, KEY, [new_event(payload=1)]), partial(payloads, store):
                await fill_pool(store)
                proxy.silence_all()
                result = await call()
    assert (result, caplog.messages) == ([1], [])


async def test_tls_works_and_verify_full_refuses_another_host_or_authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ours.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    with needs_server(TlsPostgres)(authority.issue_cert("db.test")) as server:

        def dsn(host, root):
            options = {"hostaddr": "127.0.0.1", "sslmode": "verify-full", "sslrootcert": str(tmp_path / root)}
            return psycopg.conninfo.make_conninfo(server.url, host=host, **options)

        async with open_postgres_store(dsn("db.test", "ours.pem")) as store:
            await store.append(KEY, [new_event(payload="x" * 1_000_000)])
            assert await payloads(store) == ["x" * 1_000_000]
        for host, root, cause in (
            ("other.test", "ours.pem", "does not match"),
            ("db.test", "other.pem", "verify failed"),
        ):
            with pytest.raises(StoreError, match=cause):
                await open_postgres_store(dsn(host, root)).__aenter__()
