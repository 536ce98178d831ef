"""Input far past each documented limit, and just within it: `python -m tests.past_limits` prints each case that holds.

The process caps its own memory and processor time, so a refusal that first does work in proportion to the input dies.
"""

import logging
import math
import resource
import sys
import traceback
from contextlib import suppress

import msgspec
import pytest
import trio
import trio.testing

from m4trix_trio import (
    ArgumentError,
    ContextExpiredError,
    EventValidationError,
    Principal,
    RunFailedError,
    RunLimitExceededError,
    SubscriberOverflowError,
    TooManyRunsError,
    event,
)
from m4trix_trio.http import expose
from m4trix_trio.stores import MemoryStore
from tests.http.direct import call, closing
from tests.kit import Bag, Note, Start, Token, Work, finisher, network_of, on, stored

MIB = 1024 * 1024
MEMORY_CAP, SECONDS_CAP = 768 * MIB, 60
CASES = []


@event("blob", transient=True)
class Blob(msgspec.Struct, frozen=True):
    text: str


def case(function):
    CASES.append(function)
    return function


def nested(levels):
    value = 0
    for _ in range(levels):
        value = [value]
    return value


async def failure_of(behaviour, **limits):
    """The outcome and history of a run that must fail."""
    async with network_of(on(Start)(behaviour)).run() as plane:
        with pytest.raises(RunFailedError) as failure:
            await plane.execute(Start(), **limits)
        return failure.value.outcome, await stored(plane, failure.value.outcome)


@case
async def event_bytes():
    room = 16 * MIB - len('{"value":""}')
    async with closing().run(store=MemoryStore()) as plane:
        await plane.execute(Bag("x" * room))
        for size in room + 1, 4 * room:
            with pytest.raises(EventValidationError, match="max_event_bytes"):
                await plane.execute(Bag("x" * size))
        with pytest.raises(EventValidationError, match="max_event_bytes"):
            plane.bridge("client", trigger_events=[Bag]).decode_trigger(b'{"value":[%s0]}' % (b"[]," * 20 * MIB))

    async def oversized(ctx):
        ctx.emit(Bag("x" * (room + 1)))

    assert (await failure_of(oversized))[0].kind == "invalid-emit"


@case
async def nesting():
    cycle = []
    cycle.append(cycle)
    async with closing().run() as plane:
        await plane.execute(Bag(nested(199)))
        for value in nested(200), nested(100_000), cycle:
            with pytest.raises(EventValidationError, match="more than 200 levels"):
                await plane.execute(Bag(value))


@case
async def nesting_over_http():
    for triggers, start in ([Bag], b'{"value":'), ([Start], b'{"x":'), ([Bag, Start], b'{"name":"bag","payload":'):
        for options in {}, {"on_request": lambda request, data: data}:
            app = expose(closing(), channel="client", trigger_events=triggers, **options)
            async with app.open():
                assert (await call(app, start + b"[" * MIB + b"]" * MIB + b"}")).is_refusal(400)


@case
async def id_length():
    async with network_of(finisher).run() as plane:
        longest = "é" * 512
        await plane.execute(Start(), context_id=longest, run_id=longest, principal=Principal(longest))
        for id in longest + "x", "x" * 32 * MIB:
            for option in "context_id", "run_id":
                with pytest.raises(ArgumentError, match="at most 1024 bytes"):
                    await plane.execute(Start(), **{option: id})
            with pytest.raises(ArgumentError, match="at most 1024 bytes"):
                Principal(id)


@case
async def id_length_over_http():
    async def auth(request):
        return Principal("ada")

    app = expose(closing(), channel="client", trigger_events=[Start], auth=auth)
    async with app.open():
        assert (await call(app, headers={"x-context-id": b"%78" * 1024})).status == 200
        for id in b"%78" * 1025, b"%78" * 20_000:
            assert (await call(app, headers={"x-context-id": id})).is_refusal(400)
            assert (await call(app, path="/cancel", query=b"contextId=a&runId=" + id)).is_refusal(400)
            assert (await call(app, headers={"last-event-id": b"a/b/" + id})).is_refusal(404)


@case
async def max_events():
    async def flood(ctx):
        while True:
            ctx.emit(Note())

    outcome, history = await failure_of(flood)
    assert (outcome.limit, type(outcome.error), len(history[:-1])) == ("events", RunLimitExceededError, 1000)


@case
async def max_depth():
    async def loop(ctx):
        ctx.emit(Start())

    outcome, history = await failure_of(loop, max_events=math.inf)
    assert (outcome.limit, history[-2].meta.depth) == ("depth", 25)


@case
async def max_depth_of_child_runs():
    depths = []

    async def recurse(ctx):
        depths.append(ctx.trigger.meta.depth)
        await ctx.execute(Start())

    error = (await failure_of(recurse))[0].error
    while error.__cause__:
        error = error.__cause__
    assert (type(error), max(depths)) == (RunLimitExceededError, 25)


@case
async def budgets():
    async def spend(ctx):
        while True:
            ctx.report_usage(input_tokens=10, cost_usd=0.25)
            await trio.lowlevel.checkpoint()

    tokens, cost = (await failure_of(spend, max_tokens=100))[0], (await failure_of(spend, max_cost_usd=1))[0]
    assert (tokens.limit, tokens.usage.input_tokens, cost.limit, cost.usage.cost_usd) == ("tokens", 110, "cost", 1.25)


@case
async def timeouts():
    async def idle(ctx): ...

    async def hang(ctx):
        await trio.sleep_forever()

    assert ((await failure_of(idle))[0].kind, trio.current_time()) == ("idle-timeout", 60)
    app = expose(closing(), channel="client", trigger_events=[Work], idle_timeout=math.inf)
    async with app.open():
        end = (await call(app, patience=1000)).events[-1]
    assert (end["payload"]["error"]["kind"], trio.current_time()) == ("max-duration", 660)
    assert (await failure_of(hang, max_duration=5))[0].kind == "max-duration"


async def read_after_a_burst(payload, count, pace):
    """How many of these transient events a reader still gets, if it reads none until the run has ended."""

    @on(Start, emits=[type(payload)])
    async def burst(ctx):
        for n in range(count):
            ctx.emit(payload)
            if n % pace == 0:
                await ctx.flush()
        ctx.complete()

    got = 0
    async with network_of(burst).run() as plane, plane.subscribe("main") as events:
        await plane.execute(Start())
        with suppress(SubscriberOverflowError):
            while True:
                got += (await anext(events)).payload == payload
    return got


@case
async def reader_behind_by_events():
    assert await read_after_a_burst(Token(), 120_000, pace=1000) == 100_000 - len([Start])


@case
async def reader_behind_by_bytes():
    assert await read_after_a_burst(Blob("x" * MIB), 400, pace=1) == 128


@case
async def body_size():
    app = expose(closing(), channel="client", trigger_events=[Start], inbound_events=[Bag])
    async with app.open() as plane:
        run = await plane.start(Work())
        ids = {"x-context-id": run.context_id.encode(), "x-run-id": run.id.encode()}
        assert (await call(app, b"{}".ljust(16 * MIB))).status == 200
        assert (await call(app, b"{}".ljust(16 * MIB + 1))).is_refusal(413)
        assert (await call(app, method="GET", query=b"payload=" + b"1" * (16 * MIB + 1))).is_refusal(413)
        assert (await call(app, headers={"content-length": b"9" * 5000})).is_refusal(413)
        for path in "/", "/reply":
            chunks = (bytes(MIB) for _ in range(10_000))
            assert (await call(app, chunks, path=path, headers=ids)).is_refusal(413)
            assert next(chunks, None) is not None


@case
async def max_runs():
    app = expose(closing(), channel="client", trigger_events=[Work], max_runs=20, idle_timeout=5)
    responses = []

    async def request():
        responses.append(await call(app))

    async with app.open() as plane:
        async with trio.open_nursery() as nursery:
            for _ in range(500):
                nursery.start_soon(request)
        assert [each.json["error"] for each in responses if each.status != 200] == ["too_many_runs"] * 480
        bridge = plane.bridge("client", trigger_events=[Work], max_runs=1)
        async with bridge.start(Work()):
            with pytest.raises(TooManyRunsError):
                async with bridge.start(Work()):
                    pass


@case
async def remembered_contexts_and_outcomes():
    async with network_of(finisher).run() as plane:
        for n in range(1001):
            await plane.execute(Start(), context_id=str(n))
        await plane.execute(Start(), context_id="1")
        with pytest.raises(ContextExpiredError, match="max_contexts=1000"):
            await plane.execute(Start(), context_id="0")
        assert plane.statistics().remembered_runs == 1000


def main():
    logging.getLogger("m4trix_trio").addHandler(logging.NullHandler())
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP, SECONDS_CAP))
    for each in CASES:
        try:
            trio.run(each, clock=trio.testing.MockClock(autojump_threshold=0))
        except (Exception, BaseExceptionGroup):
            traceback.print_exc(file=sys.stderr)
        else:
            print(each.__name__, flush=True)


if __name__ == "__main__":
    main()
