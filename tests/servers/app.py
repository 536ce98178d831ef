"""What the server processes of these tests serve."""

import trio

from m4trix_trio import AgentNetwork, proxy
from m4trix_trio.http import expose
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Answer, Ask, Done, Note, Start, Token, Work, on


@on(Start)
async def counter(ctx):
    for n in range(ctx.payload.n):
        ctx.emit(Note(n))
        await trio.sleep(0.01)
    ctx.emit(Done())


@on(Work)
async def asker(ctx):
    reply = await ctx.emit_and_await(Ask(), Answer, timeout=120)
    ctx.emit(Token())
    ctx.emit(Done(reply.payload.n))


def wire(net):
    client = net.create_channel("client").proxy(proxy.sse())
    for each in counter, asker:
        net.register_agent(each).subscribe("main").publish_to(client)
    net.ends_on(Done)


network = AgentNetwork.setup(wire, name="servers", ignore_warnings=WARNING_CODES)
app = expose(network, channel="client", trigger_events=[Start, Work], inbound_events=[Answer], reconnect_window=4)
