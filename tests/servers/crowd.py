"""A server whose runs wait, work slowly, or kill their process."""

import os
import signal

import trio

from m4trix_trio import AgentNetwork, proxy
from m4trix_trio.http import expose
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Answer, Ask, Done, Note, Start, Work, on


@on(Work)
async def asker(ctx):
    ctx.emit(Done((await ctx.emit_and_await(Ask(), Answer, timeout=3600)).payload.n))


@on(Start)
async def slow(ctx):
    await trio.sleep(ctx.payload.n)
    ctx.emit(Done(ctx.attempt))


@on(Note)
async def killer(ctx):
    await trio.sleep(0.3 if ctx.attempt > 1 else 3600)  # the first attempt is in the test's own process
    os.kill(os.getpid(), signal.SIGKILL)


def wire(net):
    client = net.create_channel("client").proxy(proxy.sse())
    for each in asker, slow, killer:
        net.register_agent(each).subscribe("main").publish_to(client)
    net.ends_on(Done)


network = AgentNetwork.setup(wire, name="crowd", ignore_warnings=WARNING_CODES)
app = expose(network, channel="client", trigger_events=[Start, Work, Note])
