"""A network to expose, a real Hypercorn on loopback, and a client that reads frames."""

import json
from contextlib import asynccontextmanager
from functools import partial

import httpx
import hypercorn.trio
import trio

from m4trix_trio import AgentNetwork, Principal, proxy
from m4trix_trio.http import AuthError, expose
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Answer, Ask, Bag, Done, Note, Start, Token, Work, on


@on(Start, Work, Bag)
async def performer(ctx):
    """Start: a token and an answer. Work: it waits for a reply. Bag: that many notes, each of a megabyte."""
    match ctx.payload:
        case Start(n):
            ctx.emit(Token(n))
            ctx.emit(Done(len((await ctx.history.context(names=[Start])).events)))
        case Work():
            ctx.emit(Note(1))
            ctx.emit(Token())
            reply = await ctx.emit_and_await(Ask(), Answer)
            ctx.emit(Done(reply.payload.n))
        case Bag(count):
            for _ in range(count):
                ctx.emit(Bag("x" * 1_000_000))
            await trio.sleep_forever()


def performing(**options):
    def wire(net):
        net.register_agent(performer).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
        net.ends_on(Done)

    return AgentNetwork.setup(wire, ignore_warnings=WARNING_CODES, **options)


async def by_header(request):
    if (name := request.headers.get("authorization")) == "mallory":
        raise AuthError(403, "Not you.")
    return Principal(name) if name else None


@asynccontextmanager
async def served(app):
    config, stop = (
        hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], graceful_timeout=0.5, errorlog=None),
        trio.Event(),
    )
    failure = None
    async with trio.open_nursery() as nursery:
        (url,) = await nursery.start(partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait))
        try:
            async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as client:
                yield client
        except Exception as error:
            failure = error
        stop.set()
    if failure:
        raise failure


@asynccontextmanager
async def exposed(network=None, trigger=Start, **options):
    """A client of the network, with the plane as `client.plane`."""
    triggers = trigger if isinstance(trigger, list) else [trigger]
    app = expose(network or performing(), channel="client", trigger_events=triggers, **{"auth": by_header, **options})
    async with app.open() as plane, served(app) as client:
        client.plane = plane
        yield client


def frames(text):
    """Each frame as a dict of its fields."""
    return [dict(line.split(": ", 1) for line in frame.split("\n")) for frame in text.split("\n\n") if frame]


def events_in(response):
    return [
        (frame["event"], json.loads(frame["data"])["payload"]) for frame in frames(response.text) if "event" in frame
    ]


class Connection:
    """One request on a socket of its own, which a test can read slowly or drop."""

    async def open(self, client, body=b"{}", **headers):
        self.stream, self.data = await trio.open_tcp_stream("127.0.0.1", client.base_url.port), b""
        lines = "".join(
            f"{name.replace('_', '-')}: {value}\r\n" for name, value in {"content_length": len(body), **headers}.items()
        )
        await self.stream.send_all(f"POST / HTTP/1.0\r\nHost: 127.0.0.1\r\n{lines}\r\n".encode() + body)
        return self

    async def until(self, text):
        """Read until a whole frame has this text, and return the frames so far."""
        with trio.fail_after(30):
            while text.encode() not in self.data.rpartition(b"\n\n")[0]:
                more = await self.stream.receive_some()
                assert more, self.data[-500:]
                self.data += more
        head, _, body = self.data.decode().partition("\r\n\r\n")
        self.ids = {
            name: value
            for name, _, value in (line.partition(": ") for line in head.split("\r\n"))
            if name.endswith("-id")
        }
        return frames(body.rpartition("\n\n")[0])

    async def drop(self):
        await self.stream.aclose()


async def eventually(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)
