"""Resuming, heartbeats, and clients that go or stall."""

import json

import pytest
import trio

from m4trix_trio.runtime.run import readers
from m4trix_trio.stores import open_sqlite_store
from tests.kit import COMPLETED, FAILED, Answer, Bag, Start, Work

from .kit import Connection, events_in, eventually, exposed, frames, performing


async def answer(client, connection, request):
    body = {
        "name": "answer",
        "payload": {"n": 5},
        "correlationId": json.loads(request["data"])["meta"]["correlationId"],
    }
    assert (await client.post("/reply", json=body, headers=connection.ids)).status_code == 202


async def test_a_dropped_stream_resumes_live_and_later_from_any_id_byte_for_byte(tmp_path):
    async with open_sqlite_store(tmp_path / "db") as store:
        async with exposed(network := performing(store=store), Work, inbound_events=[Answer]) as client:
            first = await Connection().open(client)
            start, note, token, ask = await first.until("event: ask")
            await first.drop()
            second = await Connection().open(client, last_event_id=note["id"])
            assert await second.until("event: ask") == [ask]
            await answer(client, second, ask)
            sent = [start, note, *await second.until(COMPLETED)]
            await second.drop()
        async with exposed(network, Work) as client:
            for index, frame in enumerate(sent):
                response = await client.get("/", params={"lastEventId": frame["id"], "payload": "{}"})
                assert [each for each in frames(response.text) if "" not in each] == (sent[index + 1 :] or sent[-1:])
        assert (len(await store.list_contexts()), [frame["event"] for frame in sent[1:]], "id" in token) == (
            1,
            ["note", "ask", "done", COMPLETED],
            False,
        )


async def test_an_unknown_or_malformed_id_gets_the_same_404():
    async with exposed() as client:
        good = frames((await client.post("/")).text)[0]["id"]
        for bad in "nonsense", "a/b/c", "//", "%ff/b/c", good + "/more", good + "99", good[:-1] + "2", "0" + good[1:-1]:
            response = await client.get("/", headers={"last-event-id": bad})
            assert (response.status_code, response.json()) == (404, {"error": "run_not_found"})
        assert client.plane.statistics().remembered_runs == 1


async def test_a_run_that_nobody_is_running_gets_its_replay_and_then_run_unavailable():
    async with exposed(network := performing(), Work) as owner, exposed(network, Work) as other:
        connection = await Connection().open(owner)
        start = (await connection.until("event: ask"))[0]
        response = await other.get("/", headers={"last-event-id": start["id"]})
        await connection.drop()
    *replay, (name, payload) = events_in(response)
    assert (len(replay), name, payload["error"]["kind"], "id" in frames(response.text)[-1]) == (
        2,
        FAILED,
        "run-unavailable",
        False,
    )


async def test_an_idle_stream_has_a_heartbeat():
    async with exposed(trigger=Work, heartbeat=0.02) as client:
        connection = await Connection().open(client)
        assert (await connection.until(": ping\n\n: ping"))[-1] == {"": "ping"}
        await connection.drop()


async def test_a_run_with_no_reader_for_the_window_is_cancelled_and_a_reader_keeps_it():
    async with exposed(trigger=Work, reconnect_window=0.5) as client:
        first = await Connection().open(client)
        start = (await first.until("event: ask"))[0]
        run = await client.plane.attach(first.ids["x-run-id"], context_id=first.ids["x-context-id"])
        await first.drop()
        second = await Connection().open(client, last_event_id=start["id"])
        await trio.sleep(0.8)
        assert run.outcome is None
        await second.drop()
        assert (await run.wait()).reason == "client-abort"


async def test_a_client_that_leaves_while_it_is_queued_starts_nothing():
    async with exposed(trigger=Work) as client:
        first, second = [await Connection().open(client, authorization="ada", x_context_id="chat") for _ in range(2)]
        await eventually(lambda: client.plane.statistics().waiters == 2)  # a reply, and a turn
        for connection in first, second:
            await connection.drop()
        await eventually(lambda: client.plane.statistics().waiters == 1)
        assert client.plane.statistics().active_runs == 1


async def test_a_malformed_connection_and_a_stalled_reader_stop_nobody_else():
    async with exposed(trigger=[Start, Bag]) as client:
        stalled = await Connection().open(client, b'{"name": "bag", "payload": {"value": 30}}')
        async with await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as malformed:
            await malformed.send_all(b"\x00\xff nonsense\r\n\r\n")
            await eventually(lambda: client.plane.statistics().active_runs)
            assert events_in(await client.post("/", json={"name": "start"}))[-1][0] == COMPLETED
        await stalled.drop()


async def test_a_reader_that_falls_too_far_behind_gets_stream_error(monkeypatch, caplog):
    monkeypatch.setattr(readers, "MAX_BEHIND_EVENTS", 2)
    async with exposed(trigger=Bag) as client:
        *kept, (_, payload) = events_in(await client.post("/", json={"value": 3}))
        assert client.plane.statistics().active_runs == 1
    assert (len(kept), payload["error"]["kind"], "SubscriberOverflowError" in caplog.text) == (2, "stream-error", True)


@pytest.mark.parametrize("body", [b"{}", b"not JSON"])
async def test_a_response_that_ends_by_closing_its_connection_closes_it(body):
    """That is HTTP/1.0, which nginx speaks to its upstreams unless it is told otherwise."""
    async with exposed() as client:
        connection = await Connection().open(client, body)
        with trio.fail_after(4):  # the server's own timeout would close it at 5 s
            response = b"".join([data async for data in connection.stream])
        await connection.drop()
    assert (b"run.completed" if body == b"{}" else b"invalid_request") in response
