"""Questions, steps and deadlines on real server processes."""

import os
from contextlib import suppress

import httpx
import pytest
import trio

from tests.kit import COMPLETED

from .asking_app import entries, until_written, write
from .kit import Stream, client, servers

pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")

APP = "tests.servers.asking_app:app"
IS_THOROUGH = "M4TRIX_CASES" in os.environ


def errand(http, diary, **fields):
    diary.touch()
    stream = Stream(http)
    stream.body, stream.diary = {"diary": str(diary), **fields}, diary
    return stream


async def answer(stream, server, n):
    (asked,) = [event for event in stream.events if event["name"] == "ask"]
    body = {"id": asked["meta"]["correlationId"], "payload": {"n": n}}
    return (await stream.client.post(f"{server.url}/answer", json=body, headers=stream.ids)).status_code


async def race(stream, first, second):
    """The one of two answers that is accepted is the one that the open stream shows."""
    statuses = {}

    async def try_answer(server, n):
        statuses[await answer(stream, server, n)] = n

    async with stream.at(first):
        await stream.until("ask")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(try_answer, first, 1)
            nursery.start_soon(try_answer, second, 2)
        await stream.until("m4trix:")
    assert (sorted(statuses), stream.names) == ([202, 409], ["ask", "done", COMPLETED])
    assert (stream.events[1]["payload"]["n"], entries(stream.diary)) == (statuses[202], ["before", "after"])


async def move(stream, first, second):
    """The stream stays open on one server while its run is unloaded, and is answered on the other."""
    async with stream.at(first):
        await stream.until("ask")
        await trio.sleep(0.3)
        assert await answer(stream, second, 7) == 202
        await stream.until("m4trix:")
    assert (stream.names, entries(stream.diary)) == (["ask", "done", COMPLETED], ["before", "after"])


async def remind(stream, first, second):
    async with stream.at(first):
        await stream.until("note")
        assert await answer(stream, second, 7) == 202
        await stream.until("m4trix:")
    assert (stream.names, entries(stream.diary)) == (["ask", "note", "done", COMPLETED], ["before", "remind", "after"])


@pytest.mark.parametrize("has_redis", [False, True], ids=["alone", "redis"])
async def test_two_servers_share_runs_that_wait(db, has_redis, request, tmp_path):
    if has_redis != db.startswith("postgres") and not IS_THOROUGH:
        pytest.skip("Set M4TRIX_CASES for each store both with and without Redis.")
    joined = ["--redis", request.getfixturevalue("redis").url] if has_redis else []
    with servers(2, "--db", db, "--recover", "--unload-after", "0", *joined, app=APP) as both:
        async with client() as http, trio.open_nursery() as nursery:
            for n in range(40 if IS_THOROUGH else 3):
                nursery.start_soon(race, errand(http, tmp_path / f"race{n}", depth=n % 2), *both)
                nursery.start_soon(move, errand(http, tmp_path / f"move{n}", depth=n % 3), *both)
                nursery.start_soon(remind, errand(http, tmp_path / f"remind{n}", patience=0.5), *both)
        writers = [{line.split()[1] for line in diary.read_text().splitlines()} for diary in tmp_path.glob("move*")]
        assert {str(each.pid) for each in both} in writers, "No run went on in the other server."
        assert [len(each.log().splitlines()) for each in both] == [1, 1], [each.log() for each in both]


async def test_a_kill_in_the_middle_of_steps_and_waits_repeats_no_finished_step(db, tmp_path):
    options = "--db", db, "--recover", "--lease", "2"
    async with client() as http:
        stepping, waiting = errand(http, tmp_path / "a", is_slow=True), errand(http, tmp_path / "b")
        childs, resumed = errand(http, tmp_path / "c", depth=2), errand(http, tmp_path / "d", depth=1, is_slow=True)
        with servers(2, *options, app=APP) as (old, new):
            async with stepping.at(old), waiting.at(old), childs.at(old), resumed.at(old):
                await waiting.until("ask")
                await childs.until("ask")
                for stream in stepping, resumed:
                    await until_written(stream.diary, "slow")
                old.kill()
                for stream in stepping, resumed:
                    with suppress(httpx.RemoteProtocolError):
                        await stream.until("m4trix:")
                    write(stream.diary, "go")
            for stream in stepping, resumed, waiting, childs:
                async with stream.at(new):
                    if not stream.events:
                        await stream.until("ask")
                    assert await answer(stream, new, 7) == 202
                    await stream.until("m4trix:")
                assert stream.names == ["ask", "done", COMPLETED]
    assert entries(waiting.diary) == entries(childs.diary) == ["before", "after"]
    assert (
        sorted(entries(stepping.diary)) == sorted(entries(resumed.diary)) == ["after", "before", "go", "slow", "slow"]
    )
