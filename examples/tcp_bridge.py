"""A custom proxy: events as JSON lines over TCP.

    python examples/tcp_bridge.py [PORT]

A client's first line starts a run, and its later lines are published into that run. It is sent the run's events.
Try `{"limit": 100}`, and then `{"name": "guess", "payload": {"number": 50}}`.
"""

import random
import sys
from contextlib import suppress
from functools import partial

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    Bridge,
    Context,
    M4trixError,
    NetworkSetup,
    Run,
    RunEndedError,
    agent,
    event,
    proxy,
)

MAX_LINE_BYTES = 4096


@event("new-game")
class NewGame(msgspec.Struct, frozen=True):
    limit: int


@event("guess")
class Guess(msgspec.Struct, frozen=True):
    number: int


@event("hint")
class Hint(msgspec.Struct, frozen=True):
    text: str


@agent
async def host(ctx: Context[NewGame | Guess, Hint]) -> None:
    if isinstance(ctx.payload, NewGame):
        ctx.emit(Hint(f"Guess my number, from 1 to {ctx.payload.limit}."))
        return
    limit = (await ctx.history.run())[0].decode(NewGame).limit
    number = random.Random(SEED + ctx.trigger.meta.run_id).randint(1, max(limit, 1))
    ctx.emit(Hint("Right." if ctx.payload.number == number else "Higher." if ctx.payload.number < number else "Lower."))


def wire(net: NetworkSetup) -> None:
    socket = net.create_channel("socket").proxy(proxy.custom("tcp", direction="both"))
    net.register_agent(host).subscribe(net.main_channel, socket).publish_to(socket)
    net.ends_on(Hint, when=lambda envelope: envelope.payload.text == "Right.")


SEED = random.randbytes(16).hex()
network = AgentNetwork.setup(wire, max_event_bytes=MAX_LINE_BYTES)


class Lines:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self._buffer = stream, b""

    async def next(self) -> bytes:
        """A line that is too long is passed on as it is, for the bridge to refuse."""
        while b"\n" not in self._buffer and len(self._buffer) <= MAX_LINE_BYTES:
            if not (data := await self._stream.receive_some()):
                raise trio.BrokenResourceError
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line


async def serve(bridge: Bridge, client: trio.SocketStream) -> None:
    lines, last_words = Lines(client), b""

    async def let_in(run: Run) -> None:
        with suppress(RunEndedError):
            while True:
                await bridge.publish(run, await lines.next())

    try:
        try:
            async with bridge.start(bridge.decode_trigger(await lines.next())) as feed, trio.open_nursery() as nursery:
                nursery.start_soon(let_in, feed.run)
                async for batch in feed:
                    await client.send_all(b"".join(each.json + b"\n" for each in batch))
                nursery.cancel_scope.cancel()
        except* M4trixError as errors:
            error = errors.exceptions[0]
            issues = [f"{issue.path}: {issue.public_message}" for issue in getattr(error, "issues", ())]
            last_words = msgspec.json.encode({"error": type(error).__name__, "issues": issues}) + b"\n"
        await client.send_all(last_words)
    except* trio.BrokenResourceError:
        pass  # the client has gone, and with no reconnect window, so has its run


async def main(port: int) -> None:
    listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
    print(f"Listening on 127.0.0.1:{listeners[0].socket.getsockname()[1]}", flush=True)
    async with network.run() as plane:
        bridge = plane.bridge("socket", trigger_events=[NewGame], inbound_events=[Guess], reconnect_window=0)
        await trio.serve_listeners(partial(serve, bridge), listeners)


if __name__ == "__main__":
    try:
        trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 0)
    except* KeyboardInterrupt:
        pass
