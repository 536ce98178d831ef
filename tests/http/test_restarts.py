"""What a stream is told when an invocation runs again."""

import pytest
import trio

from m4trix_trio import AgentNetwork, proxy
from m4trix_trio.http import expose
from m4trix_trio.wiring.check import WARNING_CODES
from tests.http.kit import by_header, frames
from tests.http.test_conversations import CHAT, following, history, names, request
from tests.kit import COMPLETED, Done, Start, Token, on
from tests.recovery.kit import Process, new_disk

RESTARTED = "m4trix:agent.restarted"


@on(Start)
async def streamer(ctx):
    """It streams in a step, waits for `n` seconds, and streams again."""

    async def stream(n):
        ctx.emit(Token(n))
        await trio.sleep(3)

    await ctx.step("first", stream, 1)
    await ctx.sleep(ctx.payload.n)
    await ctx.step("second", stream, 2)
    ctx.emit(Done())


def streaming_app():
    def wire(net):
        net.register_agent(streamer).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
        net.ends_on(Done)

    network = AgentNetwork.setup(wire, name="stream", ignore_warnings=WARNING_CODES)
    return expose(network, channel="client", trigger_events=[Start], auth=by_header, unload_after=5)


@pytest.mark.parametrize(("wait", "stops_at"), [(0, 1), (20, 24.5)], ids=["at first", "after a wait"])
async def test_a_rerun_is_announced_live_and_to_a_stream_that_resumes_later(autojump_clock, wait, stops_at):
    first, second = streaming_app(), streaming_app()
    with new_disk() as disk:
        async with first.open(store=Process(disk).store, recover=True) as plane, trio.open_nursery() as nursery:

            async def deploy():
                await trio.sleep(stops_at)
                await plane.drain(0)

            nursery.start_soon(deploy)
            cut = await request(first, method="POST", body=b'{"n": %d}' % wait)
        assert set(names(cut.events)) == {"token"}
        async with second.open(store=Process(disk).store, recover=True):
            async with following(second) as seen:
                await trio.sleep(10)
            resumed = await request(second, last_event_id=frames(cut.body.decode())[0]["id"])
            assert names(resumed.events) == names((await history(second))["events"]) == [RESTARTED, "done", COMPLETED]
    assert names(seen)[0] == RESTARTED
    assert seen[0]["payload"]["agentId"] == "streamer"
    assert seen[0]["meta"]["causationId"] == cut.events[0]["meta"]["causationId"]


async def test_a_waiting_run_that_is_only_loaded_is_not_announced(autojump_clock):
    app = streaming_app()
    with new_disk() as disk:
        async with app.open(store=Process(disk).store, recover=True) as plane, following(app) as seen:
            await plane.start(Start(20), **CHAT)
            await trio.sleep(15)
            assert plane.statistics().active_runs == 0
            await trio.sleep(15)
    assert names(seen) == ["token", "token", "done", COMPLETED]
