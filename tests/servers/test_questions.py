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
        await stream.until("m4trix:run.")
    assert (sorted(statuses), stream.names) == ([202, 409], ["ask", "done", COMPLETED])
    assert (stream.events[1]["payload"]["n"], entries(stream.diary)) == (statuses[202], ["before", "after"])


async def move(http, diary, depth, first, second):
    """The stream stays open on one server while the other loads its run. Either may, so this tries until that does."""
    for attempt in range(1, 20):
        stream = errand(http, diary.with_suffix(f".{attempt}"), depth=depth)
        async with stream.at(first):
            await stream.until("ask")
            await trio.sleep(0.1 * attempt)
            assert await answer(stream, second, 7) == 202
            await stream.until("m4trix:run.")
        assert (stream.names, entries(stream.diary)) == (["ask", "done", COMPLETED], ["before", "after"])
        if f"after {second.pid} " in stream.diary.read_text():
            return
    pytest.fail("No run went on in the other server.")


async def remind(stream, first, second):
    async with stream.at(first):
        await stream.until("note")
        assert await answer(stream, second, 7) == 202
        await stream.until("m4trix:run.")
    assert (stream.names, entries(stream.diary)) == (["ask", "note", "done", COMPLETED], ["before", "remind", "after"])


@pytest.mark.parametrize(
    ("db", "has_redis"),
    [("sqlite", False), ("postgres", True), *[("sqlite", True), ("postgres", False)] * IS_THOROUGH],
    indirect=["db"],
)
async def test_two_servers_share_runs_that_wait(db, has_redis, request, tmp_path):
    joined = ["--redis", request.getfixturevalue("redis").url] if has_redis else []
    with servers(2, "--db", db, "--recover", "--unload-after", "0", *joined, app=APP) as both:
        async with client() as http, trio.open_nursery() as nursery:
            for n in range(40 if IS_THOROUGH else 3):
                nursery.start_soon(race, errand(http, tmp_path / f"race{n}", depth=n % 2), *both)
                nursery.start_soon(move, http, tmp_path / f"move{n}", n % 3, *both)
                nursery.start_soon(remind, errand(http, tmp_path / f"remind{n}", patience=0.5), *both)
        assert [len(each.log().splitlines()) for each in both] == [1, 1], [each.log() for each in both]


@pytest.mark.parametrize("db", ["sqlite", *["postgres"] * IS_THOROUGH], indirect=True)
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
                        await stream.until("m4trix:run.")
                    write(stream.diary, "go")
            for stream in stepping, resumed, waiting, childs:
                async with stream.at(new):
                    if not stream.events:
                        await stream.until("ask")
                    assert await answer(stream, new, 7) == 202
                    await stream.until("m4trix:run.")
                restarts = ["m4trix:agent.restarted"] * (stream in (stepping, resumed))
                assert stream.names == [*restarts, "ask", "done", COMPLETED]
    assert entries(waiting.diary) == entries(childs.diary) == ["before", "after"]
    assert (
        sorted(entries(stepping.diary)) == sorted(entries(resumed.diary)) == ["after", "before", "go", "slow", "slow"]
    )
