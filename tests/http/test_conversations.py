"""A context's history and its followers, and ids that the server chooses."""

import json
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

from m4trix_trio import AgentNetwork, ArgumentError, Principal, proxy
from m4trix_trio.http import expose
from m4trix_trio.stores import MemoryStore, StoreKey, open_postgres_store, open_sqlite_store
from m4trix_trio.testing import FaultyStore
from m4trix_trio.transports import MemoryTransport, open_redis_transport
from m4trix_trio.wiring.check import WARNING_CODES
from tests.http.direct import call
from tests.http.kit import by_header, frames
from tests.kit import COMPLETED, Done, Note, Start, Token, Work, on
from tests.recovery.kit import Process, new_disk

ADA = Principal("ada")
CHAT = {"context_id": "chat", "principal": ADA}
TURN = ["note", "token", "token", "done", COMPLETED]
STORED = [name for name in TURN if name != "token"]


@on(Start, Work)
async def talker(ctx):
    """Start: it pauses for `n` seconds before and after its tokens. Work: tokens for ever."""
    ctx.emit(Note(1))
    while isinstance(ctx.payload, Work):
        ctx.emit(Token())
        await trio.sleep(0.02)
    await trio.sleep(ctx.payload.n)
    ctx.emit(Token(1))
    ctx.emit(Token(2))
    await trio.sleep(ctx.payload.n)
    ctx.emit(Done())


def talking():
    def wire(net):
        net.register_agent(talker).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
        net.ends_on(Done)

    return AgentNetwork.setup(wire, name="talk", ignore_warnings=WARNING_CODES)


@asynccontextmanager
async def server(opening=None, **options):
    app = expose(talking(), channel="client", trigger_events=[Start], auth=by_header, **options)
    async with app.open(**opening or {}):
        yield app


def request(app, path="/", query="contextId=chat", who="ada", method="GET", body=b"", send=None, **headers):
    given = {name.replace("_", "-"): value.encode() for name, value in {"authorization": who, **headers}.items()}
    return call(app, body, method=method, path=path, query=query.encode(), headers=given, send=send, patience=1e6)


async def history(app, query=""):
    response = await request(app, "/history", f"contextId=chat&{query}")
    assert response.status == 200, response.body
    return response.json


@asynccontextmanager
async def following(app, query="contextId=chat", **options):
    """Gives a list that grows by each frame that has an event, with the frame's id as its "cursor"."""
    seen, begun = [], trio.Event()

    async def take(message):
        begun.set()
        assert message.get("status", 200) == 200
        for frame in frames(message.get("body", b"").decode()):
            if "data" in frame:
                seen.append(json.loads(frame["data"]) | {"cursor": frame.get("id")})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(request, app, "/follow", query, send=take, **options))
        await begun.wait()
        yield seen
        await trio.sleep(2)
        nursery.cancel_scope.cancel()


def names(events):
    return [each["name"] for each in events]


def ids(events):
    return [each["meta"]["eventId"] for each in events if each["name"] != "token"]


@pytest.fixture
def disk():
    with new_disk() as disk:
        yield disk


@pytest.fixture(params=["memory", "sql"])
async def app(request, disk):
    async with server({"store": Process(disk).store} if request.param == "sql" else {}) as app:
        yield app


@pytest.mark.parametrize("limit", [1, 7, 1000])
async def test_pages_of_history_give_each_event_once_in_either_direction(autojump_clock, app, limit):
    for _ in range(30):
        await app.plane.execute(Start(0), **CHAT)
    page = await history(app, f"limit={limit}")
    backward = page["events"]
    while page["more"]:
        page = await history(app, f"limit={limit}&before={page['before']}")
        assert len(page["events"]) <= limit
        backward = page["events"] + backward
    assert names(backward) == STORED * 30
    page, forward = {"more": True, "after": (await request(app, "/history", "contextId=new")).json["after"]}, []
    while page["more"]:
        page = await history(app, f"limit={limit}&after={page['after']}")
        forward += page["events"]
    assert forward == backward


async def test_any_cursor_of_a_follower_works_in_history_and_in_another_follower(autojump_clock, app):
    for _ in range(30):
        await app.plane.execute(Start(0), **CHAT)
    async with following(app) as seen:
        pass
    assert names(seen) == STORED * 30
    for index in 0, 1, 73, 74, 75, 89:
        cursor = seen[index]["cursor"]
        assert ids((await history(app, f"after={cursor}"))["events"]) == ids(seen[index + 1 :])
        assert ids((await history(app, f"before={cursor}"))["events"]) == ids(seen[:index])
        async with following(app, last_event_id=cursor) as rest:
            pass
        assert ids(rest) == ids(seen[index + 1 :])


@pytest.mark.parametrize("pause", [0, 1])
async def test_a_follower_goes_on_from_history_with_each_runs_tokens_in_their_place(autojump_clock, app, pause):
    await app.plane.execute(Start(0), **CHAT)
    async with following(app, f"contextId=chat&after={(await history(app))['after']}") as seen:
        runs = [await app.plane.start(Start(pause), on_busy="parallel", **CHAT) for _ in range(3)]
        await trio.sleep(5)
    assert len(seen) == 3 * len(TURN)
    for run in runs:
        assert names(each for each in seen if each["meta"]["runId"] == run.id) == TURN


async def test_a_token_that_is_a_runs_first_emit_follows_its_start_event(autojump_clock, disk):
    @on(Start)
    async def hasty(ctx):
        ctx.emit(Token())
        await trio.sleep(1)
        ctx.complete()

    def wire(net):
        net.register_agent(hasty).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))

    network = AgentNetwork.setup(wire, ignore_warnings=WARNING_CODES)
    app = expose(network, channel="client", trigger_events=[Start], auth=by_header, show_start_events=True)
    async with app.open(store=FaultyStore(Process(disk).store, latency=0.01)), following(app) as seen:
        for _ in range(20):
            await app.plane.execute(Start(), **CHAT)
            await trio.sleep(1)
    assert names(seen) == ["start", "token", COMPLETED] * 20


@pytest.mark.parametrize("has_transport", [False, True])
async def test_a_follower_on_another_server_has_every_event_and_keeps_the_run(autojump_clock, disk, has_transport):
    shared = {"transport": MemoryTransport()} if has_transport else {}
    async with (
        server({"store": Process(disk).store, **shared}, reconnect_window=5) as first,
        server({"store": Process(disk).store, **shared}) as second,
        following(second) as seen,
    ):
        with trio.move_on_after(1):
            await request(first, method="POST", body=b'{"n": 20}')
        await trio.sleep(45)
        await second.plane.execute(Start(0), **CHAT)
    assert names(seen) == (TURN if has_transport else STORED) + TURN


async def test_a_follower_keeps_a_run_whose_own_client_has_gone(autojump_clock, app):
    with trio.move_on_after(1):
        await request(app, method="POST", body=b'{"n": 40}')
    async with following(app) as seen:
        await trio.sleep(90)
    assert names(seen) == TURN


async def test_idle_followers_cost_the_store_no_more_than_one_does(autojump_clock, disk):
    process, calls = Process(disk), []

    async def follow(context_id):
        async with following(app, f"contextId={context_id}"):
            await trio.sleep_forever()

    async with server({"store": process.store}, heartbeat=1) as app, trio.open_nursery() as nursery:
        for count in 1, 30:
            for index in range(count):
                nursery.start_soon(follow, index)
            await trio.sleep(2)
            before = process.half_calls
            await trio.sleep(5)
            calls.append(process.half_calls - before)
        nursery.cancel_scope.cancel()
    assert calls[1] <= calls[0] * 1.1


async def test_followers_count_against_the_limits_until_they_go(autojump_clock):
    async with server(max_runs=2, max_runs_per_user=1) as app:
        for _ in range(2):
            async with following(app), following(app, who="bob"):
                assert (await request(app, "/follow")).status == 429
                assert (await request(app, "/follow", who="eve")).status == 503
                assert (await request(app, method="POST")).status == 200


async def test_a_follower_gets_the_ends_of_runs_and_then_stops_when_the_plane_drains(autojump_clock, app):
    async with trio.open_nursery() as nursery:
        await app.plane.start(Start(50), **CHAT)

        async def drain():
            await trio.sleep(1)
            await app.plane.drain(0)

        nursery.start_soon(drain)
        assert names((await request(app, "/follow")).events) == ["note", "m4trix:run.cancelled"]
    assert (await request(app, "/follow")).json == {"error": "shutting_down"}


async def test_a_cursor_of_a_deleted_history_starts_over_and_says_so(autojump_clock, app):
    await app.plane.execute(Start(0), **CHAT)
    stale = (await history(app))["after"]
    await app.plane.store.delete_context(StoreKey.of("chat", ADA))
    async with following(app, last_event_id=stale) as seen:
        await app.plane.execute(Start(1), **CHAT)
    assert names(seen) == ["m4trix:context.reset", *TURN]
    page = await history(app, f"after={stale}")
    assert (page["reset"], names(page["events"])) == (True, STORED)


async def test_a_follower_learns_at_a_heartbeat_of_another_plane_on_a_store_with_no_ledger(autojump_clock):
    shared = {"store": MemoryStore()}
    async with server(shared) as first, server(shared) as second, following(second) as seen:
        await first.plane.execute(Start(0), **CHAT)
        await trio.sleep(15)
    assert names(seen) == STORED


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"events": [Done]}, ["done", COMPLETED]),
        ({"events": [Start, Done]}, ["done", COMPLETED]),
        ({"events": [Start, Done], "show_start_events": True}, ["start", "done", COMPLETED]),
    ],
)
async def test_both_routes_send_only_the_chosen_events(autojump_clock, options, shown):
    async with server(**options) as app:
        async with following(app) as seen:
            await app.plane.execute(Start(0), **CHAT)
        assert names(seen) == names((await history(app))["events"]) == shown


async def test_nobody_reads_anothers_conversation(autojump_clock, app):
    async with following(app, who="bob") as seen:
        await app.plane.execute(Start(0), **CHAT)
    assert seen == (await request(app, "/history", who="bob")).json["events"] == []
    await app.plane.execute(Start(0), context_id="chat")
    for path in "/history", "/follow":
        for context_id in "chat", "0" * 32:
            assert (await request(app, path, f"contextId={context_id}", who="")).json["error"] == "context_not_found"
    issued = (await request(app, query="", who="", method="POST")).headers["x-context-id"]
    assert names((await request(app, "/history", f"contextId={issued}", who="")).json["events"]) == STORED


@pytest.mark.parametrize(
    ("path", "query", "field"),
    [
        ("/history", "", "contextId"),
        ("/follow", "", "contextId"),
        ("/history", "contextId=c&limit=0", "limit"),
        ("/history", "contextId=c&before=%ff", "before"),
        ("/history", "contextId=c&before=YQ.0&after=YQ.0", "before"),
        ("/follow", "contextId=c&after=c/r/e-1", "after"),
        ("/follow", "contextId=c&after=a.1", "after"),
    ],
)
async def test_a_bad_parameter_is_named(path, query, field):
    async with server() as app:
        response = await request(app, path, query)
    assert (response.status, response.json["issues"][0]["path"]) == (400, field)


async def order_of(request):
    return request.headers.get("x-order")


CHOSEN = {"request_to_context_id": lambda request: request.cookies.get("chat"), "request_to_run_id": order_of}


async def test_the_server_chooses_the_ids_on_every_route_even_for_an_anonymous_client(autojump_clock):
    async with server(**CHOSEN) as app:
        mine = partial(request, app, query="", who="", cookie="chat=mine")
        first = await mine(method="POST", query="contextId=other", x_order="o-1")
        assert (first.headers["x-context-id"], first.headers["x-run-id"]) == ("mine", "o-1")
        assert ids((await mine(method="POST", x_order="o-1")).events) == ids(first.events)
        assert (await mine(method="POST", x_order="o-1", body=b'{"n": 1}')).status == 422
        assert names((await mine("/history")).json["events"]) == STORED
        assert (await mine("/questions")).status == 200
        assert (await mine("/cancel", query="runId=o-1", method="POST")).status == 202
        resume = {"last_event_id": frames(first.body.decode())[0]["id"]}
        assert names((await mine(**resume)).events) == STORED
        for cookie in "chat=theirs", "":
            assert (await mine(cookie=cookie, **resume)).status == 404
        fresh = await mine(method="POST", cookie="", x_order="o-1")
        assert (len(fresh.headers["x-context-id"]), fresh.headers["x-run-id"]) == (32, "o-1")
        assert (await mine(method="POST", x_order="x" * 2000)).json["issues"][0]["path"] == "runId"


def test_an_id_is_chosen_by_a_function():
    with pytest.raises(ArgumentError, match="request_to_run_id must be a function"):
        expose(talking(), channel="client", trigger_events=[Start], request_to_run_id="run")


async def test_the_client_script_is_served_without_auth_and_revalidated():
    async with server() as app:
        script = await request(app, "/client.js", who="mallory")
        assert script.headers["content-type"].startswith("text/javascript")
        assert b"export class Client" in script.body
        assert (await request(app, "/client.js", if_none_match=script.headers["etag"])).status == 304


@pytest.mark.parametrize("has_redis", [False, True])
async def test_followers_on_real_stores_see_another_servers_runs(request, db, has_redis):
    def opening():
        store = open_postgres_store(db) if str(db).startswith("postgres") else open_sqlite_store(db)
        return {"store": store, **({"transport": open_redis_transport(url)} if url else {})}

    url = has_redis and request.getfixturevalue("redis").url
    async with server(opening()) as first, server(opening()) as second:
        bridge, seen = second.plane.bridge("client"), []
        async with bridge.follow_context("chat", principal=ADA) as feed:
            run = await first.plane.start(Work(), **CHAT)
            with trio.fail_after(30):
                while ("token" if has_redis else "note") not in seen:
                    seen += [each.name for each in await anext(feed)]
                run.cancel()
                await first.plane.execute(Start(0), **CHAT, on_busy="queue")
                while COMPLETED not in seen:
                    seen += [each.name for each in await anext(feed)]
    assert [name for name in seen if name != "token"] == ["note", "m4trix:run.cancelled", *STORED]
