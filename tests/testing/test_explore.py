import gc
import math
import random
import re
import subprocess
import sys
import time

import pytest
import trio

from m4trix_trio import ArgumentError
from m4trix_trio.testing import FaultyStore, StuckError, explore
from tests.kit import Answer, Ask, Done, Start, Work, finisher, network_of, on


def racing(orders):
    def racer(n):
        @on(Start, id=str(n))
        async def race(ctx):
            await trio.lowlevel.checkpoint()
            ctx.emit(Work(n))

        return race

    async def scenario():
        async with network_of(*map(racer, range(4)), store=FaultyStore(latency=(0, 1))).run() as plane:
            run = await plane.start(Start())
            await run.wait()
            page = await plane.history(run.context_id).context(names=[Work])
        orders.append((*(each.payload["n"] for each in page.events), trio.current_time(), random.random()))
        assert orders[-1][:4] != (2, 0, 3, 1)

    return scenario


def test_the_first_failure_has_its_seed_and_that_seed_replays_it_exactly():
    """This also fails if the private names of Trio's scheduler move."""
    orders = []
    with pytest.raises(AssertionError) as raised:
        explore(racing(orders), schedules=500)
    seed = int(re.search(r"explore\(scenario, seed=(\d+)\)", raised.value.__notes__[0])[1])
    assert len(orders) == seed + 1
    for _ in range(20):
        with pytest.raises(AssertionError):
            explore(racing(replayed := []), seed=seed)
        assert replayed == orders[-1:]


def test_it_runs_a_hundred_schedules_in_virtual_time_and_restores_what_it_seeded():
    times, before = [], (random.getstate(), trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING)

    async def scenario():
        await trio.sleep(86_400)
        times.append(trio.current_time())

    explore(scenario)
    assert times == [86_400] * 100
    assert (random.getstate(), trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING) == before


def test_a_stuck_scenario_says_what_each_agent_waits_for():
    @on(Start, concurrency=1)
    async def asker(ctx):
        await ctx.emit_and_await(Ask(), Answer, timeout=math.inf)

    @on(Ask)
    async def sulker(ctx):
        await trio.Event().wait()

    async def scenario():
        async with network_of(asker, sulker).run() as plane:
            await plane.start(Start(), run_id="first")
            await plane.execute(Start(), run_id="second")

    with pytest.raises(StuckError) as raised:
        explore(scenario)
    assert re.sub(r" at \S+ ", " at ", str(raised.value)).splitlines() == [
        "The scenario can never go on:",
        """  task scenario waits for the end of run 'second' at await plane.execute(Start(), run_id="second")""",
        """  agent "asker" in run 'first' waits for the reply "answer" to its request "ask" at """
        "await ctx.emit_and_await(Ask(), Answer, timeout=math.inf)",
        """  agent "sulker" in run 'first' waits at await trio.Event().wait()""",
        """  agent "asker" in run 'second' waits for a permit of its concurrency cap""",
    ]


def test_a_scenario_that_polls_for_ever_fails_too():
    async def scenario():
        while True:  # noqa: ASYNC110
            await trio.sleep(1)

    with pytest.raises(StuckError, match="still going after max_steps=1,000"):
        explore(scenario, max_steps=1000)


@pytest.mark.parametrize("seconds", ["float('inf')", 0.1, 0])
def test_not_even_a_shield_makes_it_hang(seconds):
    program = f"""if True:
        import trio, m4trix_trio.testing

        async def scenario():
            with trio.CancelScope(shield=True):
                while True:
                    await trio.sleep({seconds})

        m4trix_trio.testing.explore(scenario, max_steps=1000)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "StuckError: The scenario" in result.stderr


def test_the_clock_waits_for_a_worker_thread():
    @on(Start)
    async def threaded(ctx):
        await trio.to_thread.run_sync(time.sleep, 0.01)
        ctx.emit(Done())

    async def scenario():
        async with network_of(threaded).run(max_duration=1) as plane:
            assert (await plane.execute(Start())).status == "completed"

    explore(scenario, schedules=3)


async def test_misuse_is_named():
    async def scenario():
        await finisher.invoke(Start())

    for arguments, options, says in [
        ([scenario()], {}, "a function"),
        ([scenario], {"schedules": 0}, "schedules"),
        ([scenario], {"seed": "1"}, "seed"),
        ([scenario], {}, "plain `def`"),
    ]:
        with pytest.raises(ArgumentError, match=says):
            explore(*arguments, **options)
    gc.collect()


def test_an_error_whose_cleanup_gets_stuck_is_the_cause():
    async def scenario():
        try:
            raise KeyError
        finally:
            await trio.sleep_forever()

    with pytest.raises(StuckError) as raised:
        explore(scenario)
    assert type(raised.value.__cause__) is KeyError


def test_a_networks_default_store_is_new_for_each_schedule():
    network, lengths = network_of(finisher), []

    async def scenario():
        async with network.run() as plane:
            await plane.execute(Start(), context_id="chat")
        lengths.append(len((await network.store.read_context(("anonymous", "chat"))).events))

    explore(scenario, schedules=3)
    assert lengths == [3, 3, 3]
