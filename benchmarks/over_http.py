"""`expose`, or with BENCH_VARIANT=sse-starlette a plain endpoint that does no agent work, on Hypercorn's Trio worker.

The server is a process of its own. The client is raw sockets, so that it is not what is measured.
"""

import asyncio
import json
import resource
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import hypercorn.trio
import trio
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Route

import harness
from harness import TEXT, VARIANT, YIELD_EVERY, Meter
from m4trix_trio import AgentNetwork, Context, NetworkSetup, agent, proxy
from m4trix_trio.http import expose
from ours import Begin, Done, Token

CONNECTIONS = 16


def our_app() -> Any:
    @agent
    async def talker(ctx: Context[Begin, Token | Done]) -> None:
        for i in range(ctx.payload.i):
            ctx.emit(Token(i, TEXT, True))
            if i % YIELD_EVERY == YIELD_EVERY - 1:
                await trio.lowlevel.checkpoint()
        if ctx.payload.flag:
            await trio.sleep_forever()
        ctx.emit(Done(0, TEXT, True))

    def wire(net: NetworkSetup) -> None:
        client = net.create_channel("client").proxy(proxy.sse())
        net.register_agent(talker).subscribe(net.main_channel).publish_to(client)
        net.ends_on(Done)

    return expose(AgentNetwork.setup(wire), channel="client", trigger_events=[Begin])


def plain_app() -> Any:
    async def events(asked: dict[str, Any]) -> AsyncIterator[dict[str, str]]:
        for i in range(asked["i"]):
            yield {"event": "token", "data": json.dumps({"i": i, "text": TEXT, "flag": True})}
        if asked["flag"]:
            await trio.sleep_forever()
        yield {"event": "done", "data": json.dumps({"i": 0, "text": TEXT, "flag": True})}

    async def stream(request: Request) -> EventSourceResponse:
        return EventSourceResponse(events(await request.json()))

    return Starlette(routes=[Route("/", stream, methods=["POST"])])


def serve(descriptor: str) -> None:
    config = hypercorn.Config.from_mapping(bind=[f"fd://{descriptor}"], backlog=2048, errorlog=None)
    config.keep_alive_max_requests = sys.maxsize
    trio.run(hypercorn.trio.serve, plain_app() if VARIANT else our_app(), config)


@contextmanager
def server() -> Iterator[tuple[int, int]]:
    """Its port, and its process id."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        command = [sys.executable, __file__, "serve", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1], process.pid
            finally:
                process.kill()


class Client:
    async def connect(self, port: int) -> "Client":
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, limit=2**28)
        return self

    async def ask(self, tokens: int, *, stay_open: bool = False) -> None:
        body = json.dumps({"i": tokens, "text": TEXT, "flag": stay_open}).encode()
        self.writer.write(b"POST / HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        response = await self.reader.readuntil(b"event: token" if stay_open else b"\r\n0\r\n\r\n")
        assert (response.count(b"event: token"), response.count(b"event: done")) == (tokens, not stay_open)


async def http_tokens(n: int, meter: Meter) -> None:
    with server() as (port, _):
        client = await Client().connect(port)
        await client.ask(100)
        with meter.time(n):
            await client.ask(n)


async def http_requests(n: int, meter: Meter) -> None:
    async def lane(client: Client, pending: Iterator[int]) -> None:
        for _ in pending:
            await client.ask(1)

    with server() as (port, _):
        clients, pending = [await Client().connect(port) for _ in range(CONNECTIONS)], iter(range(n))
        await asyncio.gather(*(client.ask(1) for client in clients))
        with meter.time(n):
            await asyncio.gather(*(lane(client, pending) for client in clients))


async def http_streams(n: int, meter: Meter) -> None:
    with server() as (port, pid):
        clients = [await Client().connect(port)]
        await clients[0].ask(1)
        with meter.memory(n, pid):
            for _ in range(n):
                clients.append(await Client().connect(port))
                await clients[-1].ask(1, stay_open=True)
        assert not any(client.reader.at_eof() for client in clients[1:])


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(sys.argv[2])
    else:
        most_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 10_000)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        workloads = {"http-tokens": http_tokens, "http-requests": http_requests, "http-streams": http_streams}
        harness.main(VARIANT or "m4trix_trio", workloads)
