"""Steps and tool calls: their results, failures, names and retries, and what a deploy leaves of them."""

import datetime
import itertools
import threading

import msgspec
import pytest
import trio

from m4trix_trio import (
    ArgumentError,
    ContextFold,
    InvocationError,
    Secret,
    StepError,
    ToolContext,
    event,
    tool,
)
from tests.kit import COMPLETED, EVENTS, Answer, Ask, Done, Note, Start, Work, names, on

from .kit import Process, crash
from .test_durability import IDS, listed
from .test_resuming import hang_once, named, recovered


class Offer(msgspec.Struct):
    cents: int
    until: datetime.date


OFFER = Offer(5, datetime.date(2030, 1, 2))


async def one() -> int:
    return 1


async def twice(disk, body, **options):
    """What `body(ctx)` returns in the first attempt, and in a rerun."""
    results = []

    @on(Start, **options)
    async def worker(ctx):
        results.append(await body(ctx))
        await hang_once(ctx)
        ctx.emit(Done())

    outcome, _ = await recovered(disk, network := named(worker), await crash(disk, network, Start()))
    assert outcome.status == "completed"
    return results


# Results and failures


async def test_a_result_has_its_declared_type_in_a_rerun_too_and_with_none_is_plain_json(autojump_clock, disk):
    calls = []

    async def annotated() -> list[Offer]:
        calls.append(1)
        return [OFFER]

    async def bare(value):
        calls.append(1)
        return value

    async def body(ctx):
        given = await ctx.step("given", bare, OFFER, returns=Offer)
        return await ctx.step("annotated", annotated), given, await ctx.step("bare", bare, {"a": [1]})

    assert (await twice(disk, body), len(calls)) == ([([OFFER], OFFER, {"a": [1]})] * 2, 3)


async def test_a_result_is_a_copy(autojump_clock, disk):
    kept = [1]

    async def give() -> list[int]:
        return kept

    async def body(ctx):
        result = await ctx.step("give", give)
        kept.append(2)
        return result

    assert await twice(disk, body) == [[1], [1]]


async def raises() -> int:
    raise KeyError("card")


async def lies() -> int:
    return "1"


async def hangs() -> int:
    await trio.sleep_forever()


async def leaks():
    return Secret("hunter2")


@pytest.mark.parametrize(
    ("function", "name"),
    [(raises, "KeyError"), (lies, "EventValidationError"), (hangs, "TimeoutError"), (leaks, "ArgumentError")],
)
async def test_a_step_that_failed_raises_the_same_error_in_a_rerun_with_no_cause(autojump_clock, disk, function, name):
    async def body(ctx):
        with pytest.raises(StepError) as caught:
            await ctx.step("charge", function, timeout=0.1)
        return caught.value

    first, again = await twice(disk, body)
    assert (first.name, first.error_name, first.__cause__ is None) == ("charge", name, function is hangs)
    assert (again.name, again.error_name, str(again), again.__cause__) == ("charge", name, str(first), None)


async def test_a_step_may_not_declare_a_secret_or_a_type_with_no_json(autojump_clock, disk):
    async def body(ctx):
        for returns in Secret, threading.Event:
            with pytest.raises(ArgumentError, match='step "fetch"'):
                await ctx.step("fetch", raises, returns=returns)

    await twice(disk, body)


async def test_a_stored_result_that_no_longer_fits_its_type_diverges(autojump_clock, disk):
    @on(Start)
    async def worker(ctx):
        await ctx.step("count", one, returns=int if ctx.attempt == 1 else Offer)
        await hang_once(ctx)

    outcome, history = await recovered(disk, network := named(worker), await crash(disk, network, Start()))
    assert (outcome.kind, 'step "count"' in history[-1].payload["error"]["message"]) == ("diverged", True)


async def test_an_unfinished_step_repeats_several_emits_of_one_class(autojump_clock, disk):
    @on(Start)
    async def worker(ctx):
        async def work() -> None:
            for n in 1, 2, 1:
                ctx.emit(Note(n))
            await hang_once(ctx)

        await ctx.step("work", work)
        ctx.emit(Done())

    _, history = await recovered(disk, network := named(worker), await crash(disk, network, Start()))
    assert names(history) == ["start", "note", "note", "note", "done", COMPLETED]


async def test_parallel_steps_finish_in_a_rerun_in_the_order_that_they_did(autojump_clock, disk):
    async def body(ctx):
        order = []

        async def branch(n):
            if n % 2 and ctx.attempt > 1:
                await trio.sleep(0.1)
            await ctx.step(f"step {n}", one)
            order.append(n)

        async with trio.open_nursery() as nursery:
            for n in range(10):
                nursery.start_soon(branch, n)
        return order

    first, again = await twice(disk, body)
    assert (sorted(first), again) == (list(range(10)), first)


# Names


@pytest.mark.parametrize("mode", ["invoke", "memory", "sql", "recover"])
async def test_a_name_may_repeat_in_the_scopes_own_task_and_in_no_other(autojump_clock, disk, mode):
    keys = []

    @on(Start)
    async def worker(ctx):
        async def note_key() -> None:
            keys.append(ctx.idempotency_key)

        async def outer() -> None:
            for _ in range(2):
                await ctx.step("page", note_key)

        async def once_only():
            await ctx.step("once", outer)
            for name in "once", "page":
                with pytest.raises(InvocationError, match=f'"{name}" is taken more than once'):
                    await ctx.step(name, note_key)

        await outer()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(once_only)
        ctx.emit(Done())

    if mode == "invoke":
        await worker.invoke(Start())
    else:
        network = named(worker)
        async with network.run() if mode == "memory" else Process(disk).running(network, mode == "recover") as plane:
            await plane.execute(Start())
    assert len(set(keys)) == len(keys) == 4


# Retries


async def pauses(**options):
    times, keys = [], set()

    @on(Start)
    async def worker(ctx):
        async def flaky() -> None:
            times.append(trio.current_time())
            keys.add(ctx.idempotency_key)
            raise OSError

        with pytest.raises(StepError):
            await ctx.step("flaky", flaky, **options)
        ctx.emit(Done())

    async with named(worker).run() as plane:
        await plane.execute(Start())
    assert len(keys) == 1
    return [round(later - earlier, 6) for earlier, later in itertools.pairwise(times)]


async def test_pauses_grow_by_the_factor_up_to_the_cap(autojump_clock):
    assert await pauses(retries=5, backoff=1, backoff_factor=3, max_backoff=20, jitter=0) == [1, 3, 9, 20, 20]


async def test_jitter_lengthens_each_pause_by_its_own_part_even_at_the_cap(autojump_clock):
    below = await pauses(retries=20, backoff=2, backoff_factor=1, jitter=0.5)
    assert (2 <= min(below) < max(below) <= 3, len(set(below)) > 10) == (True, True)
    capped = (await pauses(retries=20, backoff=2, max_backoff=6, jitter=0.5))[2:]
    assert (4 <= min(capped) < max(capped) <= 6, len(set(capped)) > 10) == (True, True)


async def test_a_restart_gives_a_step_no_more_tries(autojump_clock, disk):
    tries = []

    @on(Start)
    async def worker(ctx):
        async def flaky() -> None:
            tries.append(ctx.attempt)
            raise OSError

        with pytest.raises(StepError):
            await ctx.step("flaky", flaky, retries=3, backoff=0.6, jitter=0)
        ctx.emit(Done())

    await recovered(disk, network := named(worker), await crash(disk, network, Start()))
    assert tries == [1, 1, 2, 2]


# Deploys


async def test_a_class_that_gains_an_optional_field_repeats_no_emit_tool_call_or_child(autojump_clock, disk):
    keys = []

    def release(*more):
        line = msgspec.defstruct("Line", [("n", int), *more])
        told, job = (event(name)(msgspec.defstruct(name, [("n", int), *more])) for name in ("told", "job"))

        async def pay(ctx, order) -> int:
            """Pay."""
            keys.append(ctx.idempotency_key)
            return order.n

        pay.__annotations__ |= {"ctx": ToolContext, "order": line}

        @on(Start, emits=[*EVENTS, told], tools=[tool(pay)])
        async def parent(ctx):
            ctx.emit(told(1))
            paid = await ctx.tools.execute("pay", {"order": {"n": 2}})
            done = (await ctx.execute(job(3))).result(Done)
            await hang_once(ctx)
            ctx.emit(Done(paid + done.n))

        @on(job)
        async def child(ctx):
            keys.append(ctx.idempotency_key)
            ctx.emit(Done(ctx.payload.n))

        return named(parent, child)

    ids = await crash(disk, release(), Start())
    outcome, history = await recovered(disk, release(("note", str, "")), ids)
    assert (outcome.result(Done), len(keys), names(history)) == (Done(5), 2, ["start", "told", "done", COMPLETED])


async def test_a_finished_tool_is_not_called_again_and_the_answer_to_a_waiting_one_counts(autojump_clock, disk):
    calls = []

    @tool
    async def look_up() -> int:
        """Look up."""
        calls.append("look_up")
        return 1

    @tool
    async def pay(ctx: ToolContext[Ask]) -> int:
        """Pay."""
        return (await ctx.ask(Ask(), Answer).wait()).payload.n

    @on(Start, tools=[look_up, pay])
    async def clerk(ctx):
        results = []

        async def call(each):
            results.append(await ctx.tools.execute(each))

        async with trio.open_nursery() as nursery:
            for each in pay, look_up:
                nursery.start_soon(call, each)
        ctx.emit(Done(sum(results)))

    async with Process(disk).running(network := named(clerk)) as plane:
        await plane.start(Start(), **IDS)
        await trio.sleep(1)
        (question,) = await listed(plane)
    async with Process(disk).running(network) as plane:
        await plane.answer(question.id, Answer(10))
    outcome, history = await recovered(disk, network, IDS)
    assert (outcome.result(Done), calls, names(history).count("ask")) == (Done(11), ["look_up"], 1)


async def test_a_debit_is_made_once_though_another_run_has_changed_the_balance(autojump_clock, disk):
    balance = ContextFold("balance", initial=lambda: 1000)
    balance.on(Note)(lambda left, each: left - each.payload.n)

    @on(Start, folds=[balance])
    async def debit(ctx):
        before = await ctx.read(balance)
        ctx.emit(Note(ctx.payload.n))
        ctx.emit(Work(before - ctx.payload.n))
        if ctx.payload.n == 300:
            await ctx.sleep(100)
        ctx.emit(Done(await ctx.read(balance)))

    async with Process(disk).running(network := named(debit, on_busy="parallel")) as plane:
        await plane.start(Start(300), **IDS)
        await trio.sleep(1)
        await plane.execute(Start(50), context_id="chat")
    outcome, history = await recovered(disk, network, IDS)
    assert ([each.payload["n"] for each in history[1:-1]], outcome.status) == ([300, 700, 650], "completed")


async def test_calls_that_share_the_id_call_0_each_keep_a_key_of_their_own(autojump_clock, disk):
    keys = []

    @tool
    async def pay(ctx: ToolContext, cents: int) -> str:
        """Pay."""
        keys.append(ctx.idempotency_key)
        if len(keys) == 3:
            await trio.sleep_forever()
        return ctx.idempotency_key

    async def body(ctx):
        return [await ctx.tools.execute(pay, {"cents": cents}, tool_call_id="call_0") for cents in (1, 2, 1)]

    (results,) = await twice(disk, body, tools=[pay])
    assert (len(set(results)), keys) == (3, [*results, results[-1]])


async def test_a_plain_tool_takes_steps_and_runs_children_from_its_thread_once(disk):
    seen, interruptible, may_go_on = [], trio.Event(), threading.Event()

    @tool
    def book(ctx: ToolContext) -> int:
        """Book."""

        def reserve() -> int:
            seen.append(("step", ctx.idempotency_key))
            return 1

        seen.append(("tool", ctx.idempotency_key))
        total = ctx.step("reserve", reserve) + ctx.step("reserve", reserve) + ctx.execute(Work(5)).result(Done).n
        if not interruptible.is_set():
            trio.from_thread.run_sync(interruptible.set)
            may_go_on.wait()
        return total

    @on(Start, tools=[book])
    async def clerk(ctx):
        ctx.emit(Done(await ctx.tools.execute(book)))

    @on(Work)
    async def child(ctx):
        seen.append(("child", ctx.idempotency_key))
        ctx.emit(Done(ctx.payload.n))

    try:
        async with Process(disk).running(network := named(clerk, child)) as plane:
            await plane.start(Start(), **IDS)
            await interruptible.wait()
            await plane.drain(0)
    finally:
        may_go_on.set()
    assert (await recovered(disk, network, IDS))[0].result(Done) == Done(7)
    assert [kind for kind, _ in seen] == ["tool", "step", "step", "child", "tool"]
    assert (seen[0], len({key for _, key in seen})) == (seen[-1], 4)
