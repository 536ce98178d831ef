"""A network embedded in a Trio TCP server.

    python examples/tcp_server.py [PORT]

Each connection is a conversation, and each line that it sends is a run. `--graph` prints the network.
"""

import argparse
import uuid
from collections import Counter
from contextlib import suppress
from functools import partial

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    Context,
    ContextFold,
    Envelope,
    M4trixError,
    NetworkSetup,
    Plane,
    agent,
    event,
    proxy,
)
from m4trix_trio.stores import StoreKey

MAX_LINE_BYTES = 4096


@event("line")
class Line(msgspec.Struct, frozen=True):
    text: str


@event("piece", transient=True)
class Piece(msgspec.Struct, frozen=True):
    text: str


words: ContextFold[Counter[str]] = ContextFold("words", initial=Counter)


@words.on(Line)
def count_words(seen: Counter[str], envelope: Envelope[Line]) -> Counter[str]:
    seen.update(envelope.payload.text.split())
    return seen


@agent(folds=[words])
async def tally(ctx: Context[Line, Piece]) -> None:
    """Says how often the conversation has had each word of the line."""
    seen = await ctx.read(words)
    for word in ctx.payload.text.split():
        ctx.emit(Piece(f"{word}:{seen[word]} "))
        await ctx.flush()  # a slow client slows only its own run
    ctx.complete()


def wire(net: NetworkSetup) -> None:
    net.register_agent(tally).subscribe(net.main_channel).publish_to(
        net.create_channel("client").proxy(proxy.custom("tcp"))
    )


network = AgentNetwork.setup(wire)


async def answer(plane: Plane, client: trio.SocketStream, context_id: str, line: bytes) -> None:
    """If the client goes, the failed send leaves the stream, and that cancels the run."""
    async with plane.stream(Line(line.decode(errors="replace")), channel="client", context_id=context_id) as events:
        async for envelope in events:
            await client.send_all(envelope.payload.text.encode() if isinstance(envelope.payload, Piece) else b"\n")


async def converse(plane: Plane, client: trio.SocketStream) -> None:
    context_id, unfinished = uuid.uuid4().hex, b""
    with suppress(trio.BrokenResourceError):
        try:
            async for data in client:
                *lines, unfinished = (unfinished + data).split(b"\n")
                if any(len(line) > MAX_LINE_BYTES for line in (*lines, unfinished)):
                    await client.send_all(b"error: a line may have %d bytes\n" % MAX_LINE_BYTES)
                    return
                for line in lines:
                    await answer(plane, client, context_id, line)
        except M4trixError as error:  # one conversation's failure must not stop the server
            await client.send_all(f"error: {type(error).__name__}\n".encode())
        finally:
            await plane.store.delete_context(StoreKey.of(context_id))


async def main(port: int) -> None:
    listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
    print(f"Listening on 127.0.0.1:{listeners[0].socket.getsockname()[1]}", flush=True)
    async with network.run() as plane:
        await trio.serve_listeners(partial(converse, plane), listeners)


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Count each connection's words. Try it with: nc 127.0.0.1 PORT")
    command.add_argument("port", type=int, nargs="?", default=0, help="by default, any free one")
    command.add_argument("--graph", action="store_true", help="print the network as a Mermaid diagram")
    arguments = command.parse_args()
    if arguments.graph:
        print(network.to_mermaid(), end="")
    else:
        try:
            trio.run(main, arguments.port)
        except* KeyboardInterrupt:
            pass
