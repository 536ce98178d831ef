"""Against a real server, in real time."""

import math
import shutil
import traceback
from contextlib import asynccontextmanager

import coredis
import pytest
import trio

from benchmarks.servers import free_port
from m4trix_trio import ArgumentError, TransportError
from m4trix_trio.testing import run_transport_contract
from m4trix_trio.transports import open_redis_transport
from m4trix_trio.transports.redis import connection, receiver, sender
from tests.kit import Done, Note, Start, collect, finisher, network_of, on
from tests.proxy import Proxy


@on(Start)
async def counter(ctx):
    for n in range(ctx.payload.n):
        ctx.emit(Note(n))
        await trio.sleep(0.001 * (n % 10 == 0))
    ctx.emit(Done())


@asynccontextmanager
async def plane_at(url, name="test"):
    network = network_of(counter, name=name, max_events=math.inf)
    async with open_redis_transport(url) as transport, network.run(transport=transport) as plane:
        yield plane


async def notes(events, into=None):
    """The numbers of one run."""
    seen = [] if into is None else into
    with trio.fail_after(30):
        async for each in events:
            if each.name == "note":
                seen.append(each.payload.n)
            elif each.name.startswith("m4trix:"):
                return seen


def test_it_keeps_the_contract(redis):
    run_transport_contract(lambda: open_redis_transport(redis.url))


async def test_a_subscriber_hears_its_own_network_on_every_plane_and_no_other(redis):
    async with plane_at(redis.url) as here, plane_at(redis.url) as there, plane_at(redis.url, "other") as stranger:
        async with here.subscribe("main") as events:
            for plane, count in (stranger, 5), (here, 2), (there, 3):
                await plane.execute(Start(count))
            assert [await notes(events), await notes(events)] == [[0, 1], [0, 1, 2]]
        with pytest.raises(ArgumentError, match="name="):
            network_of(finisher).run(transport=here._subscriptions._transport)


async def test_across_cuts_lost_replies_and_a_restart_each_event_comes_once_and_in_order(redis):
    async def disturb():
        for _ in range(3):
            sending.cut_reply_to(b"note")
            reading.cut_reply_with(b"note")
            await trio.sleep(0.25)
        await trio.to_thread.run_sync(redis.restart)

    with Proxy(redis.port) as sending, Proxy(redis.port) as reading:
        async with plane_at(reading.instead_of(redis.url)) as here, plane_at(sending.instead_of(redis.url)) as there:
            async with here.subscribe("main") as events, trio.open_nursery() as nursery:
                nursery.start_soon(disturb)
                await there.start(Start(8000))
                assert await notes(events) == list(range(8000))
    assert sending.cuts and reading.cuts  # noqa: PT018


async def test_while_redis_is_down_runs_and_local_readers_go_on_and_the_others_catch_up(redis, monkeypatch, caplog):
    monkeypatch.setattr(receiver, "SUBSCRIBE_SECONDS", 1)
    async with plane_at(redis.url) as here, plane_at(redis.url) as there:
        async with here.subscribe("main") as local, there.subscribe("main") as remote:
            await trio.to_thread.run_sync(redis.stop)
            async with here.stream(Start(3)) as events:
                assert (len(await collect(events)), await notes(local)) == (6, [0, 1, 2])
            with pytest.raises(TransportError, match="cannot be reached"):
                async with here.subscribe("side"):
                    pass
            await trio.to_thread.run_sync(redis.start)
            assert await notes(remote) == [0, 1, 2]
    assert "Runs go on" in caplog.text
    assert redis.password not in caplog.text


@pytest.mark.parametrize("loss", ["trimmed", "wiped", "rolled back", "too much waiting"])
async def test_a_reader_that_missed_something_gets_an_error_and_never_a_gap(redis, monkeypatch, loss):
    data, seen = redis.folder / "appendonlydir", []
    with Proxy(redis.port) as proxy:
        async with plane_at(proxy.instead_of(redis.url)) as here, plane_at(redis.url) as there:
            async with here.subscribe("main") as events:
                await there.execute(Start(1))
                assert await notes(events) == [0]
                proxy.flowing.clear()
                if loss == "trimmed":
                    monkeypatch.setattr(connection, "KEEP_BYTES", 2000)
                elif loss == "too much waiting":
                    monkeypatch.setattr(sender, "MAX_WAITING_BYTES", 500)
                shutil.copytree(data, redis.folder / "earlier")
                await there.execute(Start(300))
                await trio.sleep(0.3)
                if loss in ("wiped", "rolled back"):
                    await trio.to_thread.run_sync(redis.stop)
                    shutil.rmtree(data)
                    if loss == "rolled back":
                        (redis.folder / "earlier").rename(data)
                    await trio.to_thread.run_sync(redis.start)
                proxy.cut_all()
                proxy.flowing.set()
                with pytest.raises(TransportError, match="missed"):
                    await notes(events, seen)
            assert seen == list(range(len(seen)))
            monkeypatch.undo()
            await trio.sleep(0.5)
            async with here.subscribe("main") as events:
                await there.execute(Start(2))
                assert await notes(events) == [0, 1]


async def test_a_server_that_stops_during_an_outage_leaves_an_error_and_one_that_signed_off_none(redis, monkeypatch):
    monkeypatch.setattr(sender, "CHECK_SECONDS", 0.2)
    monkeypatch.setattr(receiver, "ROLL_CALL_SECONDS", 1.5)
    async with plane_at(redis.url) as here, here.subscribe("main") as events:
        async with plane_at(redis.url) as there:
            await there.execute(Start(1))
        await trio.to_thread.run_sync(redis.restart)
        await trio.sleep(2)
        async with plane_at(redis.url) as there:
            await there.execute(Start(2))
            assert [await notes(events), await notes(events)] == [[0], [0, 1]]
            await trio.to_thread.run_sync(redis.stop)
            await there.execute(Start(3))
        await trio.to_thread.run_sync(redis.start)
        with pytest.raises(TransportError, match="missed"):
            await notes(events)


async def test_subscriptions_come_and_go_without_using_up_connections(redis):
    async with plane_at(redis.url) as plane, coredis.Redis.from_url(redis.url) as client:
        for _ in range(150):
            async with plane.subscribe("main"):
                await trio.sleep(0.002)
        assert (await client.info())["total_connections_received"] < 10


async def test_streams_are_trimmed_by_size_and_by_age_and_every_key_expires(redis, monkeypatch):
    monkeypatch.setattr(connection, "KEEP_BYTES", 20_000)
    key = connection.stream_key("4:test:channel:main")
    async with plane_at(redis.url) as plane, coredis.Redis.from_url(redis.url) as client:
        await plane.execute(Start(2000))
        await trio.sleep(0.3)
        assert 0 < sum(len(entry.field_values[b"data"]) for entry in await client.xrange(key)) < 30_000
        assert all([await client.ttl(each) > 0 for each in await client.keys("*")])
        monkeypatch.setattr(connection, "KEEP_SECONDS", 1.5)
        async with plane.subscribe("main"):
            with trio.fail_after(20):
                while await client.xlen(key):  # noqa: ASYNC110
                    await trio.sleep(0.1)


@pytest.mark.parametrize(
    "given",
    [
        "redis://:wrong-swordfish@127.0.0.1:{port}",
        "redis://:swordfish@127.0.0.1:{closed}",
        "redis://:swordfish/x@127.0.0.1:{port}",
        "redis://a:1#swordfish@127.0.0.1:{port}",
        ":swordfish@127.0.0.1:{port}",
    ],
)
async def test_no_error_holds_the_password(redis, given):
    with pytest.raises((TransportError, ArgumentError)) as failure:
        async with open_redis_transport(given.format(port=redis.port, closed=free_port())):
            pass
    assert "swordfish" not in "".join(traceback.format_exception(failure.value))
