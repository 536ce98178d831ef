"""Crashes and exits at awkward moments, on a virtual clock."""

from contextlib import suppress

import pytest
import trio

from m4trix_trio import AgentNetwork, ContextExpiredError, ContextFold, RunFailedError, RunHandedOverError, tool
from m4trix_trio.assistant import ModelResponse, Prompt, ToolCall, assistant_network
from m4trix_trio.stores import StoreKey
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Done, Note, Start, Token, Work, on, quiet

from .kit import Process, crash
from .test_resuming import hang_once, named, recovered

IDS = {"run_id": "run", "context_id": "chat"}


async def test_a_child_that_its_caller_gave_up_on_is_run_anew(autojump_clock, disk):
    @on(Start)
    async def parent(ctx):
        with trio.move_on_after(0.5) as waiting:
            await ctx.execute(Work())
        await hang_once(ctx)
        ctx.emit(Done(int(waiting.cancelled_caught)))

    network = named(parent, on(Work)(hang_once))
    assert (await recovered(disk, network, await crash(disk, network, Start())))[0].result(Done) == Done(1)


@pytest.mark.parametrize("start", [Token, Work], ids=["start", "result"])
async def test_a_child_with_a_transient_start_or_result_is_run_anew(autojump_clock, disk, start):
    @on(Start)
    async def parent(ctx):
        result = (await ctx.execute(start())).result(Token)
        await trio.sleep(2)
        ctx.fail(f"got {result.n}")

    @on(start)
    async def child(ctx):
        ctx.emit(Note())
        await trio.sleep(2 * (start is Token))
        ctx.emit(Token(7))

    def wire(net):
        for each in parent, child:
            net.register_agent(each).subscribe("main").publish_to("main")
        net.ends_on(Token, when=lambda each: each.payload.n == 7)

    network = AgentNetwork.setup(wire, name="test", ignore_warnings=WARNING_CODES)
    assert (await recovered(disk, network, await crash(disk, network, Start())))[0].end.error.message == "got 7"


@pytest.mark.parametrize(("raised", "ending"), [(KeyboardInterrupt, "completed"), (SystemExit, "crash-loop")])
async def test_an_exit_in_a_child_hands_the_family_over_and_only_its_own_counts(autojump_clock, disk, raised, ending):
    attempts = []

    @on(Start)
    async def parent(ctx):
        (outcome,) = await ctx.execute_many([Work()])
        ctx.fail(outcome.kind or outcome.status)

    @on(Work)
    async def child(ctx):
        attempts.append(ctx.attempt)
        if ctx.attempt < 5:
            raise raised
        ctx.complete()

    network = named(parent, child)
    for number in range(5):
        with suppress(raised):
            async with Process(disk).running(network) as plane:
                await (await (plane.attach(**IDS) if number else plane.start(Start(), **IDS))).wait()
    error = (await recovered(disk, network, IDS))[0].end.error
    assert ending in (error.message, error.kind)
    assert attempts == list(range(1, 6 if raised is KeyboardInterrupt else 4))


async def test_deaths_are_not_held_against_a_run_that_gets_on_or_never_had_its_turn(autojump_clock, disk):
    @on(Start, Note)
    async def stepper(ctx):
        await trio.sleep(2)
        ctx.emit(Note(ctx.payload.n + 1) if ctx.payload.n < 20 else Done())

    network = named(stepper)
    ids = await crash(disk, network, Start())
    for _ in range(4):
        await crash(disk, network, after=15)
    assert (await recovered(disk, network, ids))[0].status == "completed"

    @on(Work, concurrency=1)
    async def queuer(ctx):
        await trio.sleep(20)
        ctx.complete()

    process, network = Process(disk), named(queuer)
    with process.scope:
        async with process.running(network) as plane:
            runs = [await plane.start(Work()) for _ in range(5)]
            process.kill()
    for _ in range(2):
        await crash(disk, network, after=15)
    async with Process(disk).running(network) as plane:
        outcomes = [await (await plane.attach(run.id, context_id=run.context_id)).wait() for run in runs]
    assert sum(outcome.status == "completed" for outcome in outcomes) >= 4


async def test_a_crash_in_the_cleanup_does_not_undo_a_cancellation(autojump_clock, disk):
    @on(Start)
    async def tidy(ctx):
        try:
            await hang_once(ctx)
            ctx.complete()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

    process, network = Process(disk), named(tidy)
    with process.scope:
        async with process.running(network) as plane:
            run = await plane.start(Start(), **IDS)
            await quiet()
            run.cancel("changed my mind")
            await quiet()
            process.kill()
    assert (await recovered(disk, network, IDS))[0].reason == "changed my mind"


async def test_a_repeated_compaction_is_applied_once(autojump_clock, disk):
    total = ContextFold("total", initial=int, state=int)
    total.on(Start)(lambda state, each: state + each.payload.n)

    @on(Start, folds=[total])
    async def halver(ctx):
        halved = await ctx.compact(total, lambda state: state // 2)
        await hang_once(ctx)
        ctx.emit(Done(halved))

    network = named(halver)
    assert (await recovered(disk, network, await crash(disk, network, Start(100))))[0].result(Done) == Done(50)


async def test_what_finished_children_used_counts_even_if_they_are_never_repeated(autojump_clock, disk):
    @on(Start)
    async def parent(ctx):
        await ctx.execute_many([Work()] * 3)
        await trio.sleep_forever()

    @on(Work)
    async def child(ctx):
        ctx.report_usage(total_tokens=100)
        ctx.complete()

    network = named(parent, child)
    outcome = (await recovered(disk, network, await crash(disk, network, Start(), max_duration=5)))[0]
    assert (outcome.kind, outcome.usage.total_tokens) == ("max-duration", 300)


async def test_a_run_whose_context_is_deleted_fails_and_does_not_fill_it_again(autojump_clock, disk):
    @on(Start)
    async def parent(ctx):
        await ctx.execute(Work())

    async with Process(disk).running(named(parent, on(Work)(hang_once))) as plane:
        run = await plane.start(Start(), **IDS)
        await quiet()
        await plane.store.delete_context(StoreKey.of("chat"))
        with suppress(Exception):
            await run.publish(Note())
        assert isinstance((await run.wait()).error, ContextExpiredError)
    assert (disk.unfinished(), await plane.history("chat").context(limit=1)) == (
        0,
        await plane.history("none").context(),
    )


async def test_only_what_is_stored_is_said_to_be_handed_over(autojump_clock, disk):
    async def start():
        with pytest.raises(RunFailedError, match="store-error"):
            await plane.start(Start())

    process = Process(disk)
    async with process.running(named(on(Start, Token)(hang_once))) as plane, trio.open_nursery() as nursery:
        fleeting, lasting = await plane.start(Token()), await plane.start(Start())
        process.cut_off = True
        nursery.start_soon(start)
        await trio.sleep(0.001)
        await plane.drain(0.005)
    assert fleeting.outcome.status == "cancelled"
    with pytest.raises(RunHandedOverError):
        lasting.cancel()


async def test_the_assistant_repeats_only_the_tool_calls_that_have_no_reply(autojump_clock, disk):
    calls = []

    @tool
    async def nap(seconds: int) -> int:
        """Sleep."""
        calls.append(seconds)
        await trio.sleep(seconds)
        return len(calls)

    class TwoNaps:
        async def respond(self, request):
            request.on_text("Rested.")
            naps = [ToolCall(str(n), "nap", f'{{"seconds": {n}}}') for n in (0, 5) if len(request.turns) == 1]
            return ModelResponse(calls=tuple(naps))

    network = assistant_network(TwoNaps(), tools=[nap], name="assistant")
    outcome, history = await recovered(disk, network, await crash(disk, network, Prompt("Rest.")))
    assert (outcome.status, sorted(calls), len(history)) == ("completed", [0, 5, 5], 8)
