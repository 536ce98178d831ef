"""What carries over, on a virtual clock."""

import msgspec
import pytest
import trio

from m4trix_trio import (
    ArgumentError,
    ContextFold,
    Principal,
    RunUnavailableError,
    Tracer,
    agent,
    event,
    join,
)
from m4trix_trio.stores import StoreKey
from m4trix_trio.testing import check_history
from tests.kit import (
    CANCELLED,
    COMPLETED,
    EVENTS,
    FAILED,
    Answer,
    Ask,
    Bag,
    Done,
    Note,
    Start,
    Token,
    Work,
    collect,
    finisher,
    names,
    network_of,
    on,
    stored,
)

from .kit import Process, crash


def named(*agents, **options):
    return network_of(*agents, **{"name": "test", **options})


async def recovered(disk, network, ids, **options):
    """The outcome and the history."""
    async with Process(disk).running(network) as plane:
        run = await plane.attach(**ids, **options)
        outcome = await run.wait()
        history = await plane.history(**ids, **options).run()
    assert (check_history(history), disk.unfinished()) == ([], 0)
    return outcome, history


async def hang_once(ctx):
    if ctx.attempt == 1:
        await trio.sleep_forever()


@pytest.mark.parametrize("tracer", [None, Tracer()])
async def test_what_finished_stays_finished_the_interrupted_runs_again_and_the_queued_follow(
    autojump_clock, disk, tracer
):
    calls = []

    @on(Start)
    async def planner(ctx):
        calls.append("plan")
        for n in range(4):
            ctx.emit(Work(n))

    @on(Work)
    async def worker(ctx):
        calls.append((ctx.payload.n, ctx.attempt, ctx.idempotency_key))
        ctx.emit(Note(ctx.payload.n))
        ctx.emit(Token())
        if ctx.payload.n == 1:
            await hang_once(ctx)
        ctx.emit(Done() if ctx.payload.n == 3 else Answer(ctx.payload.n))

    network = named(planner, worker, tracer=tracer)
    outcome, history = await recovered(disk, network, await crash(disk, network, Start()))
    assert [call[:2] for call in calls] == ["pl", (0, 1), (1, 1), (1, 2), (2, 1), (3, 1)]
    assert (len({call[2] for call in calls[1:]}), calls[2][2]) == (4, calls[3][2])
    assert names(history)[5:] == [*["note", "answer"] * 3, "note", "done", COMPLETED]
    assert outcome.result(Done) == Done()


async def test_an_emit_that_differs_is_not_published_and_the_run_diverges(autojump_clock, disk):
    @on(Start)
    async def fickle(ctx):
        for n in {1: [1, 2, 3], 2: [1, 2, 3, 4], 3: [1, 2, 3, 9]}[ctx.attempt]:
            ctx.emit(Note(n))
        await trio.sleep(100)
        ctx.complete()

    ids = await crash(disk, network := named(fickle), Start())
    await crash(disk, network, after=15)
    outcome, history = await recovered(disk, network, ids)
    assert ([each.payload["n"] for each in history[1:-1]], outcome.kind) == ([1, 2, 3, 4], "diverged")
    assert all(part in outcome.end.error.message for part in ('"fickle"', '"note"', "ctx.step"))


@pytest.mark.parametrize("answered", ["before the crash", "before it asks again", "after it asks again"])
async def test_a_repeated_request_gets_the_stored_reply_or_goes_on_waiting(autojump_clock, disk, answered):
    @on(Start)
    async def asker(ctx):
        await trio.sleep(5 * (ctx.attempt - 1))
        reply = await ctx.emit_and_await(Ask(), Answer, where=lambda each: each.payload.n > 0, timeout=60)
        await hang_once(ctx)
        ctx.emit(Done(reply.payload.n))

    @on(Ask)
    async def answerer(ctx):
        ctx.emit(Answer(0))
        if answered == "before the crash":
            ctx.emit(Answer(7))

    ids = await crash(disk, network := named(asker, answerer), Start())
    await trio.sleep(10)
    async with Process(disk).running(network) as plane:
        run = await plane.attach(**ids)
        if answered != "before the crash":
            await trio.sleep(1 if answered == "before it asks again" else 20)
            await run.reply((await stored(plane, run))[1], Answer(7))
        assert (await run.wait()).result(Done) == Done(7)
        assert names(await stored(plane, run)) == ["start", "ask", "answer", "answer", "done", COMPLETED]


async def test_a_repeated_child_is_the_same_child_and_one_that_is_not_repeated_is_cancelled(autojump_clock, disk):
    calls = []

    @on(Start)
    async def parent(ctx):
        children = [Work(0), Work(0), Work(1), *[Work(2)] * (ctx.attempt == 1)]
        ctx.emit(Done(len({outcome.run_id for outcome in await ctx.execute_many(children)})))

    @on(Work)
    async def child(ctx):
        calls.append((ctx.payload.n, ctx.attempt))
        ctx.report_usage(input_tokens=1)
        if ctx.payload.n:
            await hang_once(ctx)
        ctx.complete()

    network = named(parent, child)
    outcome = (await recovered(disk, network, await crash(disk, network, Start())))[0]
    assert sorted(calls) == [(0, 1), (0, 1), (1, 1), (1, 2), (2, 1)]
    assert (outcome.kind, outcome.usage.input_tokens) == ("diverged", 4)
    store = Process(disk).store
    ends = [(await store.read_context(key)).events[-1].name for key in await store.list_contexts()]
    assert sorted(ends) == [CANCELLED, *[COMPLETED] * 3, FAILED]


async def test_the_principal_usage_and_run_scoped_folds_carry_over(autojump_clock, disk):
    notes = ContextFold("notes", initial=int, scope="run")
    notes.on(Note)(lambda count, _: count + 1)

    @on(Start, Note, folds=[notes])
    async def counter(ctx):
        ctx.report_usage(input_tokens=1, model="same each time")
        if isinstance(ctx.payload, Start):
            ctx.emit(Note())
            return
        ctx.report_usage(output_tokens=10 * ctx.attempt, model="billed again")
        await hang_once(ctx)
        ctx.emit(Bag([dict(ctx.principal.claims), await ctx.read(notes), ctx.trigger.meta.depth]))
        ctx.complete()

    ada = Principal("ada", {"roles": ["admin"]})
    ids = await crash(disk, network := named(counter), Start(), principal=ada)
    outcome, history = await recovered(disk, network, ids, principal=ada)
    assert history[-2].payload == {"value": [{"roles": ["admin"]}, 1, 1]}
    assert (outcome.usage.input_tokens, outcome.usage.by_model["billed again"].output_tokens) == (2, 30)
    assert "admin" not in str(history[:-2])


@pytest.mark.parametrize(
    ("limit", "value", "ending", "events"),
    [
        ("max_events", 5, "events", 5),
        ("max_depth", 5, "depth", 6),
        ("max_tokens", 5, "tokens", 6),
        ("max_duration", 15.5, "max-duration", 5),
        ("max_duration", 5, "max-duration", 3),
    ],
)
async def test_a_runs_limits_go_on_from_where_they_were(autojump_clock, disk, limit, value, ending, events):
    @on(Start, Note)
    async def looper(ctx):
        ctx.report_usage(total_tokens=1)
        await trio.sleep(1)
        ctx.emit(Note())

    ids = await crash(disk, network := named(looper), Start(), after=2.5, **{limit: value})
    await trio.sleep_until(13)
    outcome, history = await recovered(disk, network, ids)
    assert (outcome.limit or outcome.kind, len(history) - 1) == (ending, events)


async def test_a_crash_after_two_of_three_parts_fires_the_join_once(autojump_clock, disk):
    fired = []

    @on(Start)
    async def source(ctx):
        ctx.emit(Work(1))
        ctx.emit(Note(2))
        await hang_once(ctx)
        ctx.emit(Answer(3))

    @join(Work, Note, Answer, emits=EVENTS)
    async def joiner(ctx, *parts):
        fired.append([part.n for part in parts])
        ctx.complete()

    network = named(source, joiner)
    await recovered(disk, network, await crash(disk, network, Start()))
    assert fired == [[1, 2, 3]]


async def test_a_stored_terminal_event_completes_the_run(autojump_clock, disk):
    calls = []

    @on(Start)
    async def lingerer(ctx):
        calls.append(ctx.attempt)
        ctx.emit(Done(4))
        await trio.sleep_forever()

    network = named(lingerer)
    outcome, history = await recovered(disk, network, await crash(disk, network, Start()))
    assert (outcome.result(Done), calls, names(history)) == (Done(4), [1], ["start", "done", COMPLETED])


async def test_three_deaths_fail_a_run_that_was_at_work_but_not_one_that_was_idle(autojump_clock, disk):
    attempts = []

    @on(Work)
    async def poison(ctx):
        attempts.append(ctx.attempt)
        await trio.sleep_forever()

    process, network = Process(disk), named(poison, idle_timeout=100)
    with process.scope:
        async with process.running(network) as plane:
            busy, idle = await plane.start(Work()), await plane.start(Start())
            process.kill()
    for _ in range(2):
        await crash(disk, network, after=15)
    async with Process(disk).running(network) as plane:
        busy, idle = [await plane.attach(run.id, context_id=run.context_id) for run in (busy, idle)]
        await idle.publish(Done())
        assert [(await busy.wait()).kind, (await idle.wait()).status, attempts[-2:]] == [
            "crash-loop",
            "completed",
            [2, 3],
        ]


async def test_a_reader_that_saw_a_transient_event_misses_nothing_after_it(autojump_clock, disk):
    @on(Start)
    async def speaker(ctx):
        for _ in range(5 * (ctx.attempt == 1)):
            ctx.emit(Token())
        await hang_once(ctx)
        ctx.emit(Done())

    process, network = Process(disk), named(speaker)
    with process.scope:
        async with process.running(network) as plane, plane.subscribe("main") as events:
            run = await plane.start(Start())
            last = [await anext(events) for _ in range(6)][-1]
            process.kill()
    async with Process(disk).running(network) as plane:
        async with (await plane.attach(run.id, context_id=run.context_id)).events(after=last) as events:
            assert names(await collect(events)) == ["done", COMPLETED]


@event("start")
class Reshaped(msgspec.Struct):
    text: str


@pytest.mark.parametrize(
    ("id", "hears", "why"),
    [
        ("renamed", Start, 'no agent "slow"'),
        ("slow", Work, 'no longer listens to "start"'),
        ("slow", Reshaped, "its class"),
    ],
)
async def test_a_run_that_no_longer_fits_is_refused_and_stays_recoverable(autojump_clock, disk, caplog, id, hears, why):
    @on(Start)
    async def slow(ctx):
        await hang_once(ctx)
        ctx.emit(Done(ctx.attempt))

    ids = await crash(disk, named(slow), Start())
    changed = named(agent(id=id, listens_to=[hears], emits=[Done])(slow.logic))
    for _ in range(3):
        async with Process(disk).running(changed) as plane:
            with pytest.raises(RunUnavailableError, match=why):
                await (await plane.attach(**ids)).wait()
            await trio.sleep(30)
    async with Process(disk).running(named(slow, name="another")) as plane:
        with pytest.raises(RunUnavailableError, match="no end"):
            await (await plane.attach(**ids)).wait()
    assert caplog.text.count("cannot be recovered here") == 3
    assert (await recovered(disk, named(slow, on(Bag, id="added")(slow.logic)), ids))[0].result(Done) == Done(2)


async def test_recovery_needs_a_name_a_sql_store_and_claims_that_can_be_stored(autojump_clock, disk):
    store = Process(disk).store
    for network, options, why in [
        (network_of(finisher), {"store": store}, "name="),
        (named(finisher), {}, "open_sqlite_store"),
        (named(finisher), {"store": store, "lease": float("inf")}, "lease"),
    ]:
        with pytest.raises(ArgumentError, match=why):
            network.run(recover=True, **options)
    async with named(finisher).run(store=store, recover=True) as plane:
        with pytest.raises(ArgumentError, match="claims"):
            await plane.execute(Start(), principal=Principal("ada", {"pool": object()}))
        assert plane.statistics().active_runs == 0


async def test_deleting_a_context_deletes_its_claims(autojump_clock, disk):
    network, store = named(on(Start)(hang_once)), Process(disk).store
    await crash(disk, network, Start())
    assert disk.unfinished() == 1
    await store.delete_context(StoreKey.of("chat"))
    assert disk.unfinished() == 0
