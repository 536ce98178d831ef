"""Conversations that the in-memory store has dropped."""

import pytest
import trio

from m4trix_trio.stores import MemoryStore
from tests.http.test_conversations import following, request, server
from tests.http.test_crowds import ADA, KEYED, serving, working


@pytest.mark.parametrize("headers", [{}, ADA, KEYED, ADA | KEYED])
async def test_a_dropped_conversation_gets_410_whoever_began_it(autojump_clock, headers):
    async with serving(working(store=MemoryStore(ttl=10, clock=trio.current_time))) as client:
        first = await client.ask(headers=headers)
        await trio.sleep(11)
        again = {**(ADA if "authorization" in headers else {}), "x-context-id": first.headers["x-context-id"].encode()}
        response = await client.ask(headers=again)
        assert (response.status, response.json["error"]) == (410, "context_expired")
        for _ in range(2):
            assert (await client.ask(headers={"x-context-id": b"a" * 32})).status == 404


async def test_anonymous_requests_do_not_push_out_a_principals_new_conversation(autojump_clock):
    async with serving(working(store=MemoryStore(max_contexts=2))) as client:
        context_id = (await client.ask(headers=ADA)).headers["x-context-id"]
        for _ in range(3):
            await client.ask()
        assert (await client.ask(headers={**ADA, "x-context-id": context_id.encode()})).status == 200


async def test_a_dropped_conversation_resets_its_followers_and_gives_later_readers_410(autojump_clock, caplog):
    async with server({"store": MemoryStore(ttl=10, clock=trio.current_time)}) as app:
        await request(app, method="POST", body=b'{"n": 0}')
        async with following(app) as seen:
            await trio.sleep(100)
        assert (seen[-1]["name"], caplog.records) == ("m4trix:context.reset", [])
        for path in "/history", "/follow":
            response = await request(app, path)
            assert (response.status, response.json["error"]) == (410, "context_expired")
