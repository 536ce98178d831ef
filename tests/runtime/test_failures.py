"""What a failed run says, and what it keeps."""

import gc
import traceback
import weakref
from contextlib import suppress

import pytest
import trio

from tests.kit import Note, Start, Work, finisher, network_of, on


class Large:
    pass


@pytest.mark.parametrize("how", ["raise", "chain", "group", "fail", "child"])
async def test_a_remembered_failure_keeps_its_traceback_and_no_locals(autojump_clock, how):
    kept = weakref.WeakSet()

    async def explode():
        kept.add(large := Large())
        raise ValueError(type(large))

    async def caught():
        try:
            await explode()
        except ValueError as error:
            return error

    @on(Start, Work)
    async def failer(ctx):
        kept.add(_large := Large())
        if how == "raise" or isinstance(ctx.payload, Work):
            await explode()
        elif how == "chain":
            raise KeyError from await caught()
        elif how == "group":
            raise ExceptionGroup("several", [await caught()])
        elif how == "fail":
            ctx.fail(await caught())
        else:
            await ctx.execute(Work())

    async with network_of(failer).run() as plane:
        run = await plane.start(Start())
        await run.wait()
        outcome = await (await plane.attach(run.id, context_id=run.context_id)).wait()
        gc.collect()
        assert not kept
        assert "raise ValueError(type(large))" in "".join(traceback.format_exception(outcome.error))


async def test_a_task_whose_error_failed_a_run_lives_on_with_its_locals(autojump_clock):
    errors, woke = [], []

    async def background(value):
        try:
            raise ValueError
        except ValueError as error:
            errors.append(error)
        await trio.sleep(2)
        woke.append(value)

    @on(Start)
    async def failer(ctx):
        await trio.sleep(1)
        ctx.fail(errors[0])

    async with trio.open_nursery() as nursery, network_of(failer).run() as plane:
        nursery.start_soon(background, "still here")
        assert (await (await plane.start(Start())).wait()).error is errors[0]
    assert woke == ["still here"]


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("limit", ["max_tokens", "max_cost_usd", "max_events", "max_depth"])
async def test_a_limit_names_the_agent_that_passed_it(autojump_clock, limit, in_child):
    @on(Start, Note)
    async def spender(ctx):
        ctx.report_usage(total_tokens=2, cost_usd=2)
        ctx.emit(Note())

    @on(Work)
    async def parent(ctx):
        with suppress(Exception):
            await ctx.execute(Start(), **{limit: 100})
        for _ in range(3):
            ctx.emit(Note())

    async with network_of(spender, parent).run() as plane:
        outcome = await (await plane.start(Work() if in_child else Start(), **{limit: 3})).wait()
    expected = "parent" if in_child and limit != "max_depth" else "spender"
    assert (outcome.kind, outcome.end_event.payload["agentId"]) == ("limit-exceeded", expected)


async def test_a_limit_that_an_outside_event_passes_names_no_agent(autojump_clock):
    async with network_of(finisher).run() as plane:
        run = await plane.start(Note(), max_events=1)
        with suppress(Exception):
            await run.publish(Note())
        outcome = await run.wait()
    assert (outcome.limit, outcome.end.agent_id) == ("events", None)
