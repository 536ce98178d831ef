"""Defaults and run behaviour that a network ported from TypeScript relies on."""

import math
from contextlib import suppress
from unittest.mock import Mock

import pytest
import trio

from m4trix_trio import (
    AgentNetwork,
    EmitValidationError,
    EventValidationError,
    Principal,
    ReplyTimeoutError,
    ReservedEventNameError,
    RunCompleted,
    RunFailedError,
    ToolContext,
    Tracer,
    tool,
)
from tests.http.kit import events_in, exposed
from tests.kit import (
    COMPLETED,
    FAILED,
    Answer,
    Ask,
    Bag,
    Done,
    Note,
    Start,
    Token,
    WaitingStore,
    Work,
    failing_on,
    finisher,
    names,
    network_of,
    on,
    quiet,
    stored,
)


@pytest.mark.parametrize("end", [Done(1), Answer(2)])
async def test_each_of_several_terminal_events_ends_a_run(autojump_clock, end):
    @on(Start, emits=[Done, Answer])
    async def ender(ctx):
        ctx.emit(end)

    def wire(net):
        net.register_agent(ender).subscribe("main").publish_to("main")
        net.ends_on(Done)
        net.ends_on(Answer)

    async with AgentNetwork.setup(wire).run() as plane:
        assert (await plane.execute(Start())).result(Done | Answer) == end


async def test_a_catch_all_agent_hears_every_event_of_its_channels_but_the_runtimes(autojump_clock):
    heard = []

    @on()
    async def listener(ctx):
        heard.append(ctx.trigger.name)
        if ctx.trigger.name == "start":
            raise ValueError

    async with network_of(listener, on_agent_error="continue").run() as plane:
        run = await plane.start(Start())
        for payload, channel in (Token(), "main"), (Work(), "side"), (Note(), "main"):
            await run.publish(payload, channel=channel)
        await quiet()
        assert "m4trix:agent.error" in names(await stored(plane, run))
    assert heard == ["start", "token", "note"]


@pytest.mark.parametrize("how", ["emit", "emit_and_await"])
async def test_an_agent_that_declares_no_emits_can_neither_emit_nor_request(autojump_clock, how):
    @on(Start, emits=[])
    async def mute(ctx):
        with suppress(EmitValidationError):
            ctx.emit(Ask()) if how == "emit" else await ctx.emit_and_await(Ask(), Answer)

    async with network_of(mute).run() as plane:
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(Start())
        assert names(await stored(plane, raised.value.outcome)) == ["start", FAILED]
    assert (raised.value.outcome.kind, raised.value.__cause__.reason) == ("invalid-emit", "undeclared")


async def test_emits_requests_and_complete_are_published_in_call_order(autojump_clock, store):
    @on(Start)
    async def asker(ctx):
        ctx.emit(Note())
        await ctx.emit_and_await(Ask(), Answer)
        ctx.emit(Work())
        ctx.complete()

    @on(Ask)
    async def answerer(ctx):
        ctx.emit(Answer())

    async with network_of(asker, answerer, store=store).run() as plane:
        history = await stored(plane, await plane.execute(Start()))
    assert names(history) == ["start", "note", "ask", "answer", "work", COMPLETED]


async def test_a_request_waits_thirty_seconds_by_default(autojump_clock):
    waited = []

    async def timed(request):
        began = trio.current_time()
        with pytest.raises(ReplyTimeoutError) as raised:
            await request(Ask(), Answer)
        waited.append((trio.current_time() - began, raised.value.timeout))

    @on(Start)
    async def asker(ctx):
        await timed(ctx.emit_and_await)

    async with network_of(asker).run() as plane:
        await timed((await plane.start(Start())).publish_and_await)
    assert waited == [(30, 30), (30, 30)]


@pytest.mark.parametrize(
    ("payload", "error"), [(RunCompleted("agent"), ReservedEventNameError), (Bag({1}), EventValidationError)]
)
async def test_a_refused_outside_request_publishes_nothing_and_the_run_goes_on(autojump_clock, payload, error):
    async with network_of().run() as plane:
        run = await plane.start(Start())
        with pytest.raises(error):
            await plane.publish_and_await(payload, Answer, run_id=run.id, context_id=run.context_id)
        await run.publish(Done())
        assert names(await stored(plane, await run.wait())) == ["start", "done", COMPLETED]


async def test_a_mailbox_holds_sixteen_events_by_default(autojump_clock):
    @on(Start, Work)
    async def stuck(ctx):
        await trio.sleep_forever()

    async with network_of(stuck).run() as plane:
        run = await plane.start(Start())
        with trio.move_on_after(1):
            for _ in range(100):
                await run.publish(Work())
        published = names(await stored(plane, run)).count("work")
        run.cancel()
    assert published == 16


async def test_infinity_lifts_the_depth_and_event_limits(autojump_clock):
    @on(Work)
    async def looper(ctx):
        ctx.emit(Work(ctx.payload.n + 1) if ctx.payload.n < 1100 else Done())

    async with network_of(looper, max_depth=math.inf, max_events=math.inf).run() as plane:
        assert (await plane.execute(Work())).event.meta.depth == 1101


async def test_an_exposed_run_has_the_limits_given_to_expose():
    async with exposed(max_events=1) as client:
        name, payload = events_in(await client.post("/", json={}))[-1]
    assert (name, payload["error"]["limit"], payload["error"]["max"]) == (FAILED, "events", 1)


async def test_a_tool_has_the_runs_principal_and_its_usage_counts_against_the_budget(autojump_clock):
    @tool
    async def spender(ctx: ToolContext) -> None:
        ctx.report_usage(input_tokens=11, model=ctx.principal.claims["model"])

    @on(Start, tools=[spender])
    async def caller(ctx):
        await ctx.tools.execute("spender")

    async with network_of(caller, max_tokens=10).run() as plane:
        outcome = await (await plane.start(Start(), principal=Principal("ada", {"model": "small"}))).wait()
    assert (outcome.limit, outcome.usage.by_model["small"].total_tokens) == ("tokens", 11)


async def test_cancelling_invoke_cancels_the_agent(autojump_clock):
    @on(Start)
    async def slow(ctx):
        await trio.sleep(10)

    with trio.move_on_after(1) as scope:
        await slow.invoke(Start())
    assert (scope.cancelled_caught, trio.current_time()) == (True, 1)


async def test_a_logger_of_ones_own_gets_smells_bad_usage_and_store_failures(autojump_clock, caplog):
    @on(Start, emits=[Note])
    async def careless(ctx):
        ctx.report_usage(input_tokens=-1)
        ctx.emit(Note())

    logger = Mock(spec=["warning", "error"])
    network = AgentNetwork.setup(
        lambda net: net.register_agent(careless).subscribe("main").publish_to("main"),
        logger=logger,
        store=WaitingStore(before=failing_on("note")),
    )
    async with network.run() as plane:
        await plane.start(Start())
    said = "\n".join(call.args[0] for call in logger.mock_calls)
    assert [word for word in ("unconsumed-event", "input_tokens", "store-error") if word not in said] == []
    assert caplog.records == []


async def test_nothing_is_printed_unless_console_tracing_is_on(autojump_clock, capsys):
    async with network_of(finisher).run() as plane:
        await plane.execute(Start())
    assert capsys.readouterr() == ("", "")


async def test_a_tracer_sees_transient_events_and_the_stores_own_error(autojump_clock):
    class Watcher(Tracer):
        def on_event(self, run, event):
            seen.append(event.name)

        def on_run_end(self, run, outcome):
            seen.append((outcome.error, outcome.end.error.name))

    @on(Start)
    async def talker(ctx):
        ctx.emit(Token())
        ctx.emit(Note())

    seen, error = [], OSError()
    async with network_of(
        talker, tracer=Watcher(), store=WaitingStore(before=failing_on("note", error))
    ).run() as plane:
        await plane.start(Start())
    assert seen == ["start", "token", FAILED, (error, "NetworkStoreError")]
