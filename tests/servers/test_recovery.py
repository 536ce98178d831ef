"""Real processes on SQLite and on PostgreSQL, killed, frozen and replaced."""

import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import trio

from m4trix_trio.testing import check_history
from m4trix_trio.transports import open_redis_transport
from tests.kit import CANCELLED, COMPLETED, names, open_db
from tests.test_examples import ENVIRONMENT

from .app import network
from .kit import Stream, client, servers

pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")

COUNTED = [*["note"] * 150, "done", COMPLETED]
RESTARTED = "m4trix:agent.restarted"


def without_restarts(event_names):
    return [name for name in event_names if name != RESTARTED]


async def histories(db):
    async with open_db(db, read_only=True) as store:
        found = [(await store.read_context(key)).events for key in await store.list_contexts("anonymous")]
    assert [each for events in found for each in check_history(events, network=network)] == []
    return found


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "deployed"])
async def test_a_client_that_reconnects_gets_the_rest_of_its_run(db, how):
    async with client() as http:
        counting, asking = Stream(http, "start", 150), Stream(http)
        options = "--db", db, "--recover", "--lease", "2", "--grace", "1"
        with servers(1, *options) as (old,):
            async with asking.at(old), counting.at(old):
                await asking.until("ask")
                await counting.until("note")
                old.send_signal(how)
                with suppress(httpx.RemoteProtocolError):
                    assert await counting.until("m4trix:run.") is None
            assert old.wait(30) == (0 if how == signal.SIGTERM else -how)
        with servers(1, *options) as (new,):
            async with counting.at(new), asking.at(new):
                assert await asking.answer(new, 7) == 202
                for stream in counting, asking:
                    await stream.until("m4trix:run.")
    assert (without_restarts(counting.names), counting.names.count(RESTARTED)) == (COUNTED, 1)
    assert without_restarts(asking.names) == ["ask", "token", "done", COMPLETED]
    assert [event["payload"]["n"] for event in counting.events if event["name"] == "note"] == list(range(150))
    assert sorted(len(without_restarts(names(events))) for events in await histories(db)) == [5, 153]


async def test_a_frozen_owner_that_thaws_has_its_writes_refused(db):
    with servers(3, "--db", db, "--recover", "--lease", "2") as (frozen, *others):
        async with client() as http:
            streams = [Stream(http, "start", 150) for _ in range(5)]
            for stream in streams:
                async with stream.at(frozen):
                    await stream.until("note")
            while True:  # frozen inside a commit, it would keep SQLite's one lock from everyone
                frozen.send_signal(signal.SIGSTOP)
                with trio.move_on_after(7 if "://" in db else 0.3):
                    async with open_db(db) as store:
                        await store.ledger.renew("probe", "none", 1, False)
                        break
                frozen.send_signal(signal.SIGCONT)
                await trio.sleep(0.003)
            with trio.fail_after(60):
                while any(events[-1].name != COMPLETED for events in await histories(db)):  # noqa: ASYNC110
                    await trio.sleep(0.2)
                frozen.send_signal(signal.SIGCONT)
                while "taken it over" not in frozen.log():  # noqa: ASYNC110
                    await trio.sleep(0.1)
                async with streams[-1].at(frozen):
                    await streams[-1].until("m4trix:run.")
        assert not any("taken it over" in other.log() for other in others)
    assert [without_restarts(names(events))[1:] for events in await histories(db)] == [COUNTED] * 5
    assert without_restarts(streams[-1].names) == COUNTED


async def test_with_redis_a_stream_on_a_third_server_outlives_the_owner(dsn, redis):
    with servers(3, "--db", dsn, "--redis", redis.url, "--recover", "--lease", "2") as (owner, one, other):
        async with client() as http:
            stream = Stream(http)
            async with stream.at(owner):
                await stream.until("ask")
            async with stream.at(one):
                owner.kill()
                assert await stream.answer(other, 7) == 202
                await stream.until("m4trix:run.")
    assert [name for name in without_restarts(stream.names) if name != "token"] == ["ask", "done", COMPLETED]


async def test_a_cancellation_holds_though_the_owner_is_frozen_and_thaws_after_the_takeover(dsn, redis):
    with servers(2, "--db", dsn, "--redis", redis.url, "--recover", "--lease", "2") as (owner, other):
        async with client() as http:
            async with (stream := Stream(http, "start", 1000)).at(owner):
                await stream.until("note")
                owner.send_signal(signal.SIGSTOP)
                assert await stream.cancel(other) == 202
                with trio.fail_after(60):
                    while (await histories(dsn))[0][-1].name != CANCELLED:  # noqa: ASYNC110
                        await trio.sleep(0.2)
                owner.send_signal(signal.SIGCONT)
                assert (await stream.until("m4trix:run."))["payload"] == {"reason": "client-cancel"}
    (history,) = await histories(dsn)
    assert [event["meta"]["eventId"] for event in stream.events] == [event.event_id for event in history[1:]]


async def test_a_subscriber_gets_history_exactly_while_owners_are_killed_and_frozen(dsn, redis):
    seen = {}
    with servers(3, "--db", dsn, "--redis", redis.url, "--recover", "--lease", "2") as (killed, frozen, _):
        async with (
            client() as http,
            network.run(store=open_db(dsn), transport=open_redis_transport(redis.url)) as plane,
            plane.subscribe("client") as events,
        ):

            async def read_until(ends):
                while sum(each[-1].name == COMPLETED for each in seen.values()) < ends:
                    event = await anext(events)
                    seen.setdefault(event.meta.run_id, []).append(event)

            for server in [killed, frozen] * 4:
                async with (stream := Stream(http, "start", 150)).at(server):
                    await stream.until("note")
            killed.kill()
            frozen.send_signal(signal.SIGSTOP)
            with trio.fail_after(60):
                await read_until(8)
            frozen.send_signal(signal.SIGCONT)
            with trio.move_on_after(2):
                await read_until(9)
    kept = {events[0].meta.run_id: [event.event_id for event in events[1:]] for events in await histories(dsn)}
    assert {run_id: [event.event_id for event in events] for run_id, events in seen.items()} == kept


WITH_SETS = """
import sys, msgspec, trio
from m4trix_trio import agent, event
from tests.kit import Start, names, network_of, open_db

@event("tagged")
class Tagged(msgspec.Struct):
    tags: set[str]

@agent(listens_to=[Start, Tagged], emits=[Tagged])
async def tagger(ctx):
    if isinstance(ctx.payload, Tagged):
        print("child")
        return ctx.complete()
    ctx.emit(tagged := Tagged(set("abcdefgh")))
    await ctx.execute(tagged)
    await trio.sleep(60 * (ctx.attempt == 1))
    ctx.complete()

async def main():
    async with open_db(sys.argv[1]) as store, network_of(tagger, name="sets").run(store=store, recover=True) as plane:
        if not await store.list_contexts():
            await plane.start(Start(), context_id="chat")
        await plane.drain(2)
        print(*names((await plane.history("chat").context()).events))

trio.run(main)
"""


def test_a_set_is_the_same_payload_under_another_hash_seed(tmp_path):
    said = [
        subprocess.check_output(
            [sys.executable, "-c", WITH_SETS, tmp_path / "db"], env={**ENVIRONMENT, "PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    ]
    assert said == ["child\nstart tagged\n", f"start tagged {COMPLETED}\n"]
