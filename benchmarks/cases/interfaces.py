"""Over HTTP, from another plane, and through the command. Clients share the server's process, and are timed with it."""

import json
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import hypercorn.trio
import trio

from harness import TEXT, Meter
from m4trix_trio import AgentNetwork, Context, NetworkSetup, agent, proxy
from m4trix_trio.http import expose
from m4trix_trio.stores import MemoryStore, open_sqlite_store
from m4trix_trio.transports import open_redis_transport
from ours import Begin, Done, Ping, Pong, chain, network_of, time_runs
from servers import Redis

from . import case, new_file, plane_on
from .crowds import BEGIN, at_once, echo
from .storage import filler


@agent
async def parrot(ctx: Context[Begin, Ping | Done]) -> None:
    for i in range(ctx.payload.i):
        ctx.emit(Ping(i, TEXT, True))
    ctx.emit(Done(0, ctx.payload.text, True))


def wire(net: NetworkSetup) -> None:
    net.register_agent(parrot).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
    net.ends_on(Done)


@asynccontextmanager
async def served(store: str) -> AsyncIterator[Callable[..., Awaitable[bytes]]]:
    async def post(payload: dict[str, object], header: str = "") -> bytes:
        body = json.dumps(payload).encode()
        async with await trio.open_tcp_stream("127.0.0.1", int(url.rpartition(":")[2])) as stream:
            await stream.send_all(
                f"POST / HTTP/1.0\r\nHost: x\r\nContent-Length: {len(body)}\r\n{header}\r\n".encode() + body
            )
            response = bytearray()
            while b"run.completed" not in response[-500:]:
                response += (data := await stream.receive_some())
                assert data, response[-500:]
        return bytes(response)

    network, stop = AgentNetwork.setup(wire, max_events=float("inf")), trio.Event()
    async with plane_on(store, network) as plane, trio.open_nursery() as nursery:
        app = expose(network, channel="client", trigger_events=[Begin], plane=plane)
        config = hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], errorlog=None)
        (url,) = await nursery.start(partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait))
        yield post
        stop.set()


@case("HTTP requests of 100 B, one at a time", "request", 50, size=100, store="memory")
@case("HTTP requests of 10 kB, one at a time", "request", 50, size=10_000, store="memory")
@case("HTTP requests of 1 MB, one at a time", "request", 5, size=1_000_000, store="memory")
@case("HTTP requests of 100 B, one at a time, sqlite", "request", 50, size=100, store="sqlite")
async def requests(n: int, meter: Meter, size: int, store: str) -> None:
    async with served(store) as post:
        with meter.time(n):
            for _ in range(n):
                assert len(await post({"i": 0, "text": "x" * size, "flag": True})) > size


@case("HTTP stream of durable events, sqlite", "event", 5000, resumed=False)
@case("HTTP stream resumed, sqlite", "event", 5000, resumed=True)
async def streams(n: int, meter: Meter, resumed: bool) -> None:
    async with served("sqlite") as post:
        with (Meter() if resumed else meter).time(n):
            response = await post({"i": n, "text": "", "flag": True})
        with (meter if resumed else Meter()).time(n):
            first = re.search(rb"\nid: (.*)\n", response)[1].decode()
            assert (await post({}, f"Last-Event-ID: {first}\r\n")).count(b"event: ping") == n


@case("publishes from another plane, one at a time", "publish", 50, lanes=1)
@case("publishes from another plane, 50 at a time", "publish", 500, lanes=50)
async def far_publishes(n: int, meter: Meter, lanes: int) -> None:
    async def lane() -> None:
        for i in range(n // lanes):
            await there.publish(Pong(i, TEXT, True), run_id=run.id, context_id=run.context_id)

    network, store = network_of(echo, name="far"), MemoryStore()
    with Redis() as redis:
        async with (
            open_redis_transport(redis.url) as one,
            open_redis_transport(redis.url) as other,
            network.run(store=store, transport=one) as here,
            network.run(store=store, transport=other) as there,
        ):
            run = await here.start(BEGIN)
            await there.publish(Ping(0, TEXT, True), run_id=run.id, context_id=run.context_id)
            with meter.time(n):
                await at_once(lanes, lane)
            run.cancel()


@case("m4trix inspect", "event", 10_000, arguments=["inspect", "chat"])
@case("m4trix inspect --json", "event", 10_000, arguments=["inspect", "chat", "--json"])
@case("m4trix sessions", "session", 500, arguments=["sessions"])
async def command(n: int, meter: Meter, arguments: list[str]) -> None:
    with new_file() as path:
        async with open_sqlite_store(path) as store:
            async with (chain() if arguments == ["sessions"] else network_of(filler)).run(store=store) as plane:
                if arguments == ["sessions"]:
                    await time_runs(plane, n, Meter())
                else:
                    await plane.execute(Begin(n - 2, TEXT, True), context_id="chat")
        with meter.time(n):
            done = await trio.run_process(
                [sys.executable, "-m", "m4trix_trio.cli", *arguments, "--db", path], capture_stdout=True
            )
    assert done.stdout.count(b"\n") == n
