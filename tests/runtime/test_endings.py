"""G12, G13 and G15: limits, the one ending, and time."""

import json
import math
from contextlib import suppress

import pytest
import trio

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    NoResultError,
    RunCancelledError,
    RunEndedError,
    RunFailedError,
    RunLimitExceededError,
    Usage,
)
from tests.kit import (
    COMPLETED,
    FAILED,
    Answer,
    Ask,
    Done,
    Note,
    Start,
    Token,
    WaitingStore,
    Work,
    collect,
    finisher,
    names,
    network_of,
    on,
    quiet,
    sleeper,
    stored,
)


async def run_to_end(network, start=None, **options):
    """The outcome, and the run's history."""
    async with network.run() as plane:
        outcome = await (await plane.start(start or Start(), **options)).wait()
        return outcome, await stored(plane, outcome)


@on(Start, Work)
async def looper(ctx):
    with suppress(RunLimitExceededError):
        ctx.emit(Work())


async def test_depth_25_is_allowed_and_26_fails_the_run_even_if_caught(autojump_clock, store):
    outcome, history = await run_to_end(network_of(looper, store=store))
    assert [each.meta.depth for each in history[:-1]] == list(range(26))
    assert (outcome.status, outcome.kind, outcome.limit) == ("failed", "limit-exceeded", "depth")
    assert history[-1].payload == {
        "agentId": "looper",
        "error": {
            "name": "RunLimitExceededError",
            "message": str(outcome.error),
            "kind": "limit-exceeded",
            "limit": "depth",
            "max": 25,
        },
    }


async def test_transient_events_count_toward_depth(autojump_clock, store):
    @on(Token)
    async def echo(ctx):
        ctx.emit(Token())

    outcome, _ = await run_to_end(network_of(echo, store=store), Token())
    assert outcome.limit == "depth"


async def test_max_events_allows_the_start_event_and_999_more(autojump_clock, store):
    @on(Start)
    async def flood(ctx):
        for _ in range(ctx.payload.n):
            ctx.emit(Token())
            ctx.emit(Note())
        ctx.complete()

    network = network_of(flood, store=store)
    assert (await run_to_end(network, Start(999)))[0].status == "completed"
    outcome, history = await run_to_end(network, Start(1000))
    assert (outcome.limit, len(history), history[-1].payload["error"]["max"]) == ("events", 1001, 1000)


async def test_an_outside_publish_past_the_limit_raises_and_fails_the_run(autojump_clock, store):
    async with network_of(store=store).run(max_events=1) as plane:
        run = await plane.start(Start())
        with pytest.raises(RunLimitExceededError, match="max_events=1"):
            await run.publish(Done())
        assert (await run.wait()).limit == "events"
        assert names(await stored(plane, run)) == ["start", FAILED]


async def test_a_runs_limits_override_the_planes_which_override_the_networks(autojump_clock, store):
    network = network_of(looper, store=store, max_depth=1, max_events=6)
    async with network.run(max_depth=2) as plane:
        runs = [await plane.start(Start()), await plane.start(Start(), max_depth=math.inf)]
    assert [(run.outcome.limit, run.outcome.error.max) for run in runs] == [("depth", 2), ("events", 6)]


@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": -1},
        {"max_events": 0},
        {"max_events": 1.5},
        {"max_tokens": True},
        {"max_cost_usd": math.nan},
        {"idle_timeout": "60"},
        {"max_duration": 0},
        {"max_deth": 3},
        {"on_busy": "wait"},
        {"context_id": ""},
        {"context_id": "\ud800"},
        {"run_id": "x" * 1025},
        {"principal": "alice"},
    ],
)
async def test_a_bad_option_is_named_and_starts_nothing(options):
    async with network_of(finisher).run() as plane:
        with pytest.raises(ArgumentError, match=next(iter(options))):
            await plane.start(Start(), **options)
        assert await plane.store.list_contexts() == []


@pytest.mark.parametrize(("budget", "limit"), [({"max_tokens": 45}, "tokens"), ({"max_cost_usd": 0.3}, "cost")])
async def test_a_report_above_a_budget_counts_and_then_fails_the_run(autojump_clock, store, budget, limit):
    @on(Start)
    async def spender(ctx):
        for _ in range(9):
            ctx.report_usage(input_tokens=10, output_tokens=5, cost_usd=0.1)
            await trio.sleep(1)

    outcome, _ = await run_to_end(network_of(spender, store=store), **budget)
    assert (outcome.limit, outcome.usage.total_tokens, outcome.usage.cost_usd) == (limit, 60, 0.4)


async def test_two_billed_calls_and_then_a_failure_are_both_reported(autojump_clock, store, caplog):
    @on(Start)
    async def spender(ctx):
        ctx.report_usage(input_tokens=3, output_tokens=4, cache_read_tokens=1, cost_usd=0.5, model="big")
        ctx.report_usage(input_tokens=-1, output_tokens=2, total_tokens=10, cost_usd=math.nan, model="small")
        raise ValueError

    outcome, history = await run_to_end(network_of(spender, store=store))
    keys = "inputTokens", "outputTokens", "totalTokens", "cacheReadTokens", "cacheWriteTokens", "costUsd"
    assert history[-1].payload["usage"] == {
        **dict(zip(keys, (3, 6, 17, 1, 0, 0.5), strict=True)),
        "byModel": {
            "big": dict(zip(keys, (3, 4, 7, 1, 0, 0.5), strict=True)),
            "small": dict(zip(keys, (0, 2, 10, 0, 0, 0), strict=True)),
        },
    }
    assert (outcome.usage.total_tokens, outcome.usage.by_model["small"].output_tokens) == (17, 2)
    assert ["input_tokens=-1" in caplog.text, "cost_usd=nan" in caplog.text] == [True, True]


async def test_usage_counts_until_the_last_task_exits(autojump_clock, store):
    @on(Start)
    async def cancelled_mid_call(ctx):
        try:
            await trio.sleep_forever()
        finally:
            ctx.report_usage(total_tokens=7)

    outcome, history = await run_to_end(network_of(cancelled_mid_call, sleeper, store=store), Start(1), max_tokens=1)
    assert (outcome.status, history[-1].payload["usage"]["totalTokens"]) == ("completed", 7)


ENDINGS = {
    "terminal": (lambda ctx: ctx.emit(Done()), {"reason": "terminal-event", "event": "done"}),
    "complete": (lambda ctx: ctx.complete(), {"reason": "agent", "agentId": "ender"}),
    "fail": (
        lambda ctx: ctx.fail(KeyError()),
        {"error": {"name": "KeyError", "message": "", "kind": "agent-error"}, "agentId": "ender"},
    ),
}


@pytest.mark.parametrize("first", ENDINGS)
@pytest.mark.parametrize("second", ENDINGS)
async def test_the_first_ending_wins_and_later_emits_are_ignored(autojump_clock, store, first, second):
    @on(Start)
    async def ender(ctx):
        ctx.emit(Note())
        ENDINGS[first][0](ctx)
        ctx.emit(Note("not even valid"))
        ENDINGS[second][0](ctx)

    outcome, history = await run_to_end(network_of(ender, store=store))
    assert history[-1].payload == ENDINGS[first][1]
    assert names(history[:-1]) == ["start", "note"] + ["done"] * (first == "terminal")
    assert outcome.usage == Usage()


async def test_a_terminal_event_ends_a_run_only_when_its_predicate_accepts_it(autojump_clock, store):
    def wire(net):
        net.register_agent(counter).subscribe("main").publish_to("main")
        net.ends_on(Work, when=lambda envelope: 12 // (5 - envelope.payload.n) == 6)

    @on(Work, emits=[Work])
    async def counter(ctx):
        ctx.emit(Work(ctx.payload.n + 1))

    network = AgentNetwork.setup(wire, store=store)
    assert (await run_to_end(network, Work(0)))[0].result(Work) == Work(3)
    outcome, _ = await run_to_end(network, Work(4))
    assert (outcome.kind, type(outcome.error)) == ("agent-error", ZeroDivisionError)


async def test_result_says_what_the_run_ended_with_instead(autojump_clock, store):
    async with network_of(finisher, store=store).run() as plane:
        outcome = await plane.execute(Start(4))
        assert outcome.result(Done | Note) == Done(4)
        with pytest.raises(NoResultError, match='with "done", not with "note"'):
            outcome.result(Note)
        run = await plane.start(Note())
        run.cancel("changed my mind")
        with pytest.raises(RunCancelledError, match="changed my mind"):
            (await run.wait()).result(Done)
        assert (await stored(plane, run))[-1].payload == {"reason": "changed my mind"}


async def test_at_the_end_queued_events_are_dropped_and_readers_get_everything(autojump_clock, store):
    handled = []

    @on(Start)
    async def burst(ctx):
        for payload in Work(), Work(), Token(), Done():
            ctx.emit(payload)

    @on(Work, Done)
    async def worker(ctx):
        handled.append(ctx.payload)

    async with network_of(burst, worker, store=store).run() as plane, plane.subscribe("side") as side:
        async with plane.stream(Start()) as events:
            assert names(await collect(events)) == ["start", "work", "work", "token", "done", COMPLETED]
        assert (await anext(side)).name == COMPLETED
        with pytest.raises(RunEndedError):
            await events.run.publish(Work())
    assert handled == []


@pytest.mark.parametrize(("needs", "finishes"), [(4, True), (6, False)])
async def test_the_completing_agent_may_finish_within_the_grace_even_if_the_stream_is_left(
    autojump_clock, store, caplog, needs, finishes
):
    steps = []

    @on(Start)
    async def completer(ctx):
        await trio.sleep(1)
        ctx.emit(Done())
        await trio.sleep(needs)
        steps.append("finished")

    @on(Start)
    async def bystander(ctx):
        try:
            await trio.sleep_forever()
        finally:
            steps.append(round(trio.current_time()))

    async with network_of(completer, bystander, store=store).run() as plane:
        with trio.move_on_after(2):
            async with plane.stream(Start()) as events:
                await trio.sleep_forever()
        assert trio.current_time() == pytest.approx(1 + min(needs, 5), abs=0.1)
    assert (events.run.outcome.status, steps) == ("completed", [1] + ["finished"] * finishes)
    assert ("cut off" in caplog.text) != finishes


async def test_failing_after_completing_is_logged_and_changes_nothing(autojump_clock, store, caplog):
    @on(Start)
    async def completer(ctx):
        ctx.complete()
        await ctx.emit_and_await(Ask(), Answer)

    outcome, _ = await run_to_end(network_of(completer, store=store))
    assert outcome.status == "completed"
    assert caplog.records[0].exc_info[0] is RunEndedError


async def test_the_idle_timeout_restarts_at_each_event_and_names_the_last(autojump_clock, store):
    async with network_of(store=store).run() as plane:
        run = await plane.start(Start())
        for payload in Note(), Token():
            await trio.sleep(50)
            await run.publish(payload)
        outcome = await run.wait()
        error = json.loads((await stored(plane, run))[-1].to_json())["payload"]["error"]
    assert trio.current_time() == pytest.approx(160, abs=0.1)
    assert outcome.kind == error["kind"] == "idle-timeout"
    assert 'last event was "token", and nothing ended the run' in error["message"]


async def test_a_run_is_not_idle_while_an_agent_runs_or_an_event_is_written(autojump_clock):
    @on(Start)
    async def slow(ctx):
        await trio.sleep(100)
        ctx.emit(Note())

    outcome, _ = await run_to_end(network_of(slow, store=WaitingStore(latency=8), idle_timeout=5))
    assert (outcome.kind, trio.current_time()) == ("idle-timeout", 8 + 100 + 8 + 5 + 8 + 8)  # the last 8 is our read


@pytest.mark.parametrize("start", [Start(1000), Note()])
async def test_max_duration_counts_from_the_start_whether_busy_or_idle(autojump_clock, store, start):
    async with network_of(sleeper, store=store).run() as plane:
        await quiet()
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(start, max_duration=20)
        assert (raised.value.outcome.kind, round(trio.current_time())) == ("max-duration", 20)
        assert (await plane.execute(Start(10**6))).status == "completed"
