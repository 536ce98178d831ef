"""Three server processes on one PostgreSQL and one Redis, with no sticky sessions."""

import random
import signal
from contextlib import suppress

import httpx
import pytest
import trio

from m4trix_trio.stores import open_postgres_store
from m4trix_trio.testing import check_history
from tests.kit import COMPLETED
from tests.proxy import Proxy

from .app import network
from .kit import Stream, client, servers

# httpx leaves the async generators of a response that is not read to its end.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")


async def test_any_server_resumes_answers_and_cancels_a_run_of_another(dsn, redis):
    with servers(3, "--db", dsn, "--redis", redis.url, "--lease", "2") as (a, b, c):
        async with client() as http:
            key = {"idempotency-key": "a key that is long enough"}
            stream, repeat, cancelled, orphan = Stream(http, **key), Stream(http, **key), Stream(http), Stream(http)
            async with stream.at(a):
                await stream.until("ask")
            async with stream.at(b), repeat.at(c):
                await trio.sleep(5)  # past the reconnect window
                assert await stream.answer(c, 7) == 202
                for each in stream, repeat:
                    await each.until("m4trix:")
            assert (stream.names, stream.events[2]["payload"]) == (["ask", "token", "done", COMPLETED], {"n": 7})
            assert (repeat.events, await stream.answer(b, 8)) == (stream.events, 409)

            async with cancelled.at(a):
                assert await cancelled.cancel(b) == 202
                assert (await cancelled.until("m4trix:"))["payload"] == {"reason": "client-cancel"}

            async with orphan.at(a):
                await orphan.until("ask")
            async with orphan.at(b):
                a.kill()
                assert (await orphan.until("m4trix:"))["payload"]["error"]["kind"] == "abandoned"


async def test_without_redis_any_server_resumes_a_run_and_repeats_or_cancels_a_queued_request(db):
    with servers(2, "--db", db) as (a, b):
        async with client() as http:
            async with (first := Stream(http)).at(a):
                await first.until("ask")
                context = {"x-context-id": first.ids["x-context-id"]}
            keyed = {**context, "idempotency-key": "a key that is long enough"}
            queued, repeat = Stream(http, "start", 2, **keyed), Stream(http, "start", 2, **keyed)
            async with first.at(b), queued.at(a), repeat.at(b), (unwanted := Stream(http, **context)).at(a):
                assert await unwanted.cancel(b) == 202
                assert (await unwanted.until("m4trix:"))["payload"] == {"reason": "client-cancel"}
                await trio.sleep(5)  # past the reconnect window
                assert await first.answer(a, 7) == 202
                for each in first, queued, repeat:
                    await each.until("m4trix:")
    assert (first.names, queued.names) == (["ask", "done", COMPLETED], ["note", "note", "done", COMPLETED])
    assert repeat.events == queued.events


async def test_under_load_restarts_and_cut_commits_lose_and_double_nothing(dsn, postgres, redis):
    streams, calm = [], trio.Event()

    async def load(http, cluster):
        while not calm.is_set():
            streams.append(stream := Stream(http, "start", 12))
            for until in "note", *["m4trix:"] * 20:  # it moves after its first note, and again whenever it is cut off
                with suppress(httpx.HTTPStatusError):
                    async with stream.at(random.choice(cluster)):
                        last = await stream.until(until)
                    if last and last["payload"].get("error", {}).get("kind") in ("run-unavailable", "stream-error"):
                        stream.events.pop()
                    elif last and last["name"].startswith("m4trix:"):
                        break

    with Proxy(postgres.port) as proxy, servers(3, "--db", proxy.instead_of(dsn), "--redis", redis.url) as cluster:
        async with client() as http, trio.open_nursery() as nursery:
            for _ in range(12):
                nursery.start_soon(load, http, cluster)
            for restart in postgres.restart, redis.restart, lambda: postgres.restart(signal.SIGQUIT), proxy.cut_all:
                for _ in range(5):
                    proxy.cut_reply_with(b"COMMIT")
                    await trio.sleep(0.2)
                await trio.to_thread.run_sync(restart)
            await trio.sleep(1)
            calm.set()
        assert not any("hunter2" in server.log() for server in cluster)

    async with open_postgres_store(dsn) as store:
        histories = {key.context_id: (await store.read_context(key)).events for key in await store.list_contexts()}
    assert [each for events in histories.values() for each in check_history(events, network=network)] == []
    for stream in streams:
        kept = [event.event_id for event in histories[stream.ids["x-context-id"]][1:]]
        assert [event["meta"]["eventId"] for event in stream.events] == kept
    assert proxy.cuts >= 10
    assert sum(stream.names[-1] == COMPLETED for stream in streams) > len(streams) / 2
