"""m4trix_trio from one plane to another: two processes, and a Redis on loopback."""

import subprocess
import sys

import trio

import harness
from harness import TEXT, Meter, Tally
from m4trix_trio import AgentNetwork, Context, agent
from m4trix_trio.transports import open_redis_transport
from ours import Begin, Ping, network_of
from servers import Redis


@agent
async def speaker(ctx: Context[Begin, Ping]) -> None:
    for i in range(ctx.payload.i):
        ctx.emit(Ping(i, TEXT, True))
        if i % 256 == 0:
            await ctx.flush()
    ctx.complete()


def network() -> AgentNetwork:
    return network_of(speaker, name="benchmark")


async def speak(url: str, n: int) -> None:
    async with open_redis_transport(url) as transport, network().run(transport=transport) as plane:
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        await plane.execute(Begin(n, TEXT, True))
        await trio.to_thread.run_sync(sys.stdin.read)


async def redis_events(n: int, meter: Meter) -> None:
    """Timed from the word to start until the other plane's subscriber has the last typed event."""
    tally, pipes = Tally(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Redis() as redis:
        other = await trio.lowlevel.open_process([sys.executable, __file__, "speak", redis.url, str(n)], **pipes)
        async with (
            other.stdio,
            open_redis_transport(redis.url) as transport,
            network().run(transport=transport) as plane,
            plane.subscribe("work") as events,
        ):
            await other.stdout.receive_some()
            with meter.time(n):
                await other.stdin.send_all(b"\n")
                while tally.count < n:
                    tally.see((await anext(events)).payload.i)
        assert await other.wait() == 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["speak"]:
        trio.run(speak, sys.argv[2], int(sys.argv[3]))
    else:
        harness.main("m4trix_trio", {"redis-events": redis_events}, trio.run)
