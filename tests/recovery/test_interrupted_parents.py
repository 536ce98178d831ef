"""A parent that is stopped while it starts its children."""

import itertools

import trio

from m4trix_trio import agent
from m4trix_trio.stores.sql.writes import Append
from tests.kit import Start, Work, network_of
from tests.recovery.kit import Process, new_disk


@agent(listens_to=Start)
async def parent(ctx):
    await ctx.execute_many([Work()] * 6, limit=3)
    ctx.complete()


@agent(listens_to=Work)
async def child(ctx):
    ctx.complete()


async def test_a_cancellation_at_any_moment_logs_no_failure(autojump_clock, caplog):
    statuses = set()
    for milliseconds, turns in itertools.product([1, 2, 3, 100], range(8)):
        with new_disk() as disk:
            async with Process(disk).running(network_of(parent, child, name="family")) as plane:
                run = await plane.start(Start())
                await trio.sleep(milliseconds / 1000)
                for _ in range(turns):
                    await trio.lowlevel.checkpoint()
                run.cancel()
                statuses.add((await run.wait()).status)
    assert (statuses, caplog.messages) == ({"cancelled", "completed"}, [])


async def test_a_childs_first_write_locks_its_parents_context_as_an_interruption_does(autojump_clock):
    writes = []
    with new_disk() as disk:
        process = Process(disk, on_commit=lambda work, _: writes.append(work))
        async with process.running(network_of(parent, child, name="family")) as plane:
            await plane.execute(Start(), context_id="parent")
    firsts = [each for each in writes if isinstance(each, Append) and each.new_run]
    assert [[key.context_id for key in each.locks[1:]] for each in firsts] == [[]] + [["parent"]] * 6
