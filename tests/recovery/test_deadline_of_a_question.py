"""A deadline among several planes, on a virtual clock. tests/servers/test_questions.py has real ones."""

import pytest
import trio

from m4trix_trio import AgentNetwork, ReplyTimeoutError
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Answer, Ask, Done, Start, on

from .kit import Process


@pytest.mark.parametrize("unload_after", [0, 1000], ids=["unloaded", "loaded"])
@pytest.mark.parametrize("starter_stays", [True, False], ids=["its plane stays", "its plane closes"])
async def test_it_fires_once_and_within_a_second(autojump_clock, disk, unload_after, starter_stays):
    fired = []

    @on(Start)
    async def asker(ctx):
        try:
            await ctx.ask(Ask(), Answer).wait(7.3)
        except ReplyTimeoutError:
            fired.append(trio.current_time())
        ctx.emit(Done())

    def wire(net):
        net.register_agent(asker).subscribe("main").publish_to("main")
        net.ends_on(Done)

    network = AgentNetwork.setup(wire, name="deadlines", ignore_warnings=WARNING_CODES)
    async with Process(disk).running(network), Process(disk).running(network):
        async with Process(disk).running(network, unload_after=unload_after) as plane:
            due = trio.current_time() + 7.3
            await plane.start(Start())
            await trio.sleep(20 if starter_stays else 1)
        await trio.sleep(20)
    assert [0 <= when - due < 1 for when in fired] == [True]
