"""Conversations that the in-memory store has dropped."""

import pytest
import trio

from m4trix_trio.stores import MemoryStore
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
