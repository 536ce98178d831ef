"""Server-Sent Events over real sockets. The server is a process of its own.

By default it is `m4trix serve` on the in-memory store. The variants are on uvicorn with uvloop and httptools:
BENCH_VARIANT=langgraph is a one-node graph behind sse-starlette, and `sse-starlette` is an endpoint with no agent.
The client is raw sockets, so that it is not what is measured.
"""

import asyncio
import json
import re
import resource
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import harness
from harness import TEXT, VARIANT, YIELD_EVERY, Meter

CONNECTIONS = 16
Frames = Callable[[dict[str, Any]], AsyncIterator[dict[str, str]]]


def our_app() -> Any:
    import trio

    from m4trix_trio import AgentNetwork, Context, NetworkSetup, agent, proxy
    from m4trix_trio.http import expose
    from m4trix_trio.stores import MemoryStore
    from ours import Begin, Done, Token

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

    return expose(AgentNetwork.setup(wire, store=MemoryStore()), channel="client", trigger_events=[Begin])


async def plain_frames(asked: dict[str, Any]) -> AsyncIterator[dict[str, str]]:
    for i in range(asked["i"]):
        yield {"event": "token", "data": json.dumps({"i": i, "text": TEXT, "flag": True})}
    if asked["flag"]:
        await asyncio.Future()
    yield {"event": "done", "data": json.dumps({"i": 0, "text": TEXT, "flag": True})}


def langgraph_frames() -> Frames:
    """It has no checkpointer, so unlike ours it keeps no history."""
    from langgraph.graph import START, StateGraph
    from langgraph.types import StreamWriter

    class State(TypedDict):
        i: int
        text: str
        flag: bool

    async def talker(state: State, writer: StreamWriter) -> State:
        for i in range(state["i"]):
            writer({"i": i, "text": TEXT, "flag": True})
            if i % YIELD_EVERY == YIELD_EVERY - 1:
                await asyncio.sleep(0)
        if state["flag"]:
            await asyncio.Future()
        return {"i": 0, "text": TEXT, "flag": True}

    graph = StateGraph(State).add_node(talker).add_edge(START, "talker").compile()

    async def frames(asked: dict[str, Any]) -> AsyncIterator[dict[str, str]]:
        async for mode, chunk in graph.astream(asked, stream_mode=["custom", "updates"]):
            is_token = mode == "custom"
            yield {"event": "token" if is_token else "done", "data": json.dumps(chunk if is_token else chunk["talker"])}

    return frames


def serve_rival() -> None:
    import uvicorn
    from sse_starlette import EventSourceResponse
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.routing import Route

    frames = langgraph_frames() if VARIANT == "langgraph" else plain_frames

    async def stream(request: Request) -> EventSourceResponse:
        return EventSourceResponse(frames(await request.json()))

    app = Starlette(routes=[Route("/", stream, methods=["POST"])])
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="error", access_log=False)
    listener = socket.create_server(("127.0.0.1", 0), backlog=config.backlog)
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(config).run([listener])


@contextmanager
def server() -> Iterator[tuple[int, int]]:
    """Its port, and its process id."""
    ours = ["-m", "m4trix_trio.cli", "serve", f"{__file__}:app", "--port", "0"]
    command = [sys.executable, *([__file__, "serve"] if VARIANT else ours)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"Serving on .*:(\d+)", line := process.stderr.readline())
            assert port, line + process.stderr.read()
            yield int(port[1]), process.pid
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


if __name__ != "__main__":
    app = our_app()
elif sys.argv[1:] == ["serve"]:
    serve_rival()
else:
    most_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 10_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    workloads = {"http-tokens": http_tokens, "http-requests": http_requests, "http-streams": http_streams}
    harness.main(VARIANT or "m4trix_trio", workloads)
