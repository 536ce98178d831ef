"""`generate` in agents and tools of one's own: failures, waits, sub-agents and crashes."""

import itertools
from collections import Counter

import msgspec
import pytest
import trio

from m4trix_trio import AgentNetwork, Context, RunFailedError, ToolContext, agent, event, tool
from m4trix_trio.assistant import (
    Answer,
    ModelError,
    ModelEvents,
    ModelResponse,
    ModelTurn,
    Prompt,
    RefusalError,
    ScriptedModel,
    UserTurn,
    assistant_network,
    conversation,
    generate,
)
from m4trix_trio.testing import check_history
from tests.assistant.strict import Strict, call, network_of, results
from tests.recovery.kit import Process, new_disk


@pytest.fixture
def disk():
    with new_disk() as disk:
        yield disk


@event("may-i")
class MayI(msgspec.Struct, frozen=True): ...


@event("yes")
class Yes(msgspec.Struct, frozen=True): ...


@event("to-billing")
class ToBilling(msgspec.Struct, frozen=True):
    issue: str


@event("to-support")
class ToSupport(msgspec.Struct, frozen=True):
    issue: str


@tool
async def refund(ctx: ToolContext[MayI]) -> str:
    await ctx.ask(MayI(), Yes).wait()
    return "Refunded."


@tool
async def echo(ctx: ToolContext, text: str, seconds: int = 0) -> str:
    await trio.sleep(seconds)
    return text


async def approve(plane):
    for question in [each async for each in plane.questions()]:
        await plane.answer(question.id, Yes())


def chatter(model, *tools):
    @agent(folds=[conversation], tools=tools)
    async def chat(ctx: Context[Prompt, ModelEvents | Answer]) -> None:
        ctx.emit(Answer(await generate(ctx, model)))

    return chat


def texts(request):
    return [turn.text for turn in request.turns]


@pytest.mark.parametrize("is_main_open", [True, False])
async def test_triage_wires_with_no_warnings_and_routes(is_main_open):
    model = Strict([call("final_result_ToBilling", issue="twice")])

    @agent(folds=[conversation])
    async def triage(ctx: Context[Prompt, ToBilling | ToSupport | ModelEvents]) -> None:
        ctx.emit(await generate(ctx, model, instructions="Route this.", output=ToBilling | ToSupport))

    def wire(net):
        if not is_main_open:
            net.main_channel.events(Prompt)
        net.register_agent(triage).subscribe(net.main_channel).publish_to(net.create_channel("desks"))
        net.ends_on(ToBilling)
        net.ends_on(ToSupport)

    network = AgentNetwork.setup(wire)
    assert network.validate().warnings == []
    async with network.run() as plane:
        assert (await plane.execute(Prompt("I paid twice."))).result(ToBilling) == ToBilling("twice")


async def test_invoke_goes_on_with_the_history_and_returns_the_models_events():
    model = Strict([call("echo", text="Ada")], "Ada.")
    emitted = await chatter(model, echo).invoke(Prompt("Who?"), history=[Prompt("I am Ada."), Answer("Hello.")])
    assert [type(each).__name__ for each in emitted] == ["ToolCalls", "ToolReply", "ToolsDone", "Token", "Answer"]
    assert texts(model.requests[0]) == ["I am Ada.", "Hello.", "Who?"]


@pytest.mark.parametrize(("error", "is_public"), [(ModelError("It is down."), True), (OSError("It is down."), False)])
async def test_only_a_model_error_is_public(error, is_public):
    async with network_of(chatter(Strict(error))).run() as plane:
        outcome = await (await plane.start(Prompt("Hi."))).wait()
    assert ("It is down." in outcome.end.error.message) == is_public


@pytest.mark.parametrize("network", [assistant_network, lambda model: network_of(chatter(model))])
async def test_a_refused_prompt_is_not_sent_again(autojump_clock, network, store):
    model = Strict("Hello.", RefusalError("No."), "Fine.")
    async with network(model).run(store=store) as plane:
        for text in "Hi.", "Something bad.", "Something good.":
            await (await plane.start(Prompt(text), context_id="chat")).wait()
    assert texts(model.requests[2]) == ["Hi.", "Hello.", "Something good."]


@pytest.mark.parametrize(("cost", "says"), [(None, "no known price"), (0.004, "max_cost_usd")])
async def test_a_cost_limit_fires_or_says_that_it_cannot(cost, says):
    model = Strict(lambda request: [call("echo", text="again")], cost=cost)
    async with assistant_network(model, tools=[echo], max_cost_usd=0.01).run() as plane:
        with pytest.raises(RunFailedError, match=says):
            await plane.execute(Prompt("Go."))
    assert len(model.requests) == (3 if cost else 1)


class Silent:
    """Reports no usage."""

    name = "silent"

    async def respond(self, request):
        request.on_text("Word" * 100)
        if request.turns[0].text == "Stall.":
            await trio.sleep_forever()
        return ModelResponse([call("echo", text="again")])


@pytest.mark.parametrize(("limit", "says"), [({"max_tokens": 1000}, "max_tokens"), ({"max_cost_usd": 1}, "no known")])
async def test_a_model_that_reports_no_usage_is_held_to_the_runs_limits(limit, says):
    async with assistant_network(Silent(), tools=[echo], **limit).run() as plane:
        with pytest.raises(RunFailedError, match=says) as raised:
            await plane.execute(Prompt("Go."))
    assert 100 < raised.value.outcome.usage.by_model["silent"].total_tokens < 2000


async def test_what_a_model_streamed_before_it_was_cancelled_is_counted(autojump_clock):
    async with assistant_network(Silent(), max_duration=5).run() as plane:
        assert (await (await plane.start(Prompt("Stall."))).wait()).usage.output_tokens == 100


async def test_a_call_that_a_deploy_interrupts_is_made_again(autojump_clock, disk):
    model = Silent()
    network = assistant_network(model, name="desk")
    process = Process(disk)
    with process.scope:
        async with process.running(network) as plane:
            await plane.start(Prompt("Stall."), context_id="chat", run_id="run")
            await trio.sleep(1)
            process.scope.cancel()
    model.respond = Strict("Done.").respond
    async with Process(disk).running(network) as plane:
        outcome = await (await plane.attach("run", context_id="chat")).wait()
    assert outcome.result(Answer) == Answer("Done.")


async def test_a_script_is_free():
    model = ScriptedModel([{"type": "text", "text": "Hello."}])
    async with assistant_network(model, max_cost_usd=0.01, max_tokens=1).run() as plane:
        assert (await plane.execute(Prompt("Go."))).usage.total_tokens == 0


async def test_text_that_was_shown_before_a_cancellation_is_a_truncated_answer(autojump_clock, store):
    async def stall(request):
        request.on_text("Once upon")
        await trio.sleep_forever()

    network = assistant_network(model := Strict(stall, "Sorry."))
    async with network.run(store=store) as plane:
        await plane.start(Prompt("A story."), context_id="chat")
        await trio.sleep(1)
        await plane.execute(Prompt("Stop."), context_id="chat", on_busy="interrupt")
        history = await plane.history("chat").context()
    assert (history.events[1].decode(Answer), history.events[2].name) == (
        Answer("Once upon", truncated=True),
        "m4trix:run.cancelled",
    )
    assert (texts(model.requests[1]), check_history(history, network=network)) == (
        ["A story.", "Once upon", "Stop."],
        [],
    )


@pytest.mark.parametrize("wait", [1, 600], ids=["in memory", "unloaded"])
async def test_the_next_message_is_answered_while_a_call_waits_for_approval(autojump_clock, disk, wait):
    model = Strict([call("refund"), call("echo", text="Noted.")], "Still waiting.", "It is refunded.", "Bye.")
    network = assistant_network(model, tools=[refund, echo], name="desk")
    async with Process(disk).running(network) as plane:
        first = await plane.start(Prompt("Refund me."), context_id="chat")
        await trio.sleep(wait)
        assert plane.statistics().active_runs == (wait < 60)
        await plane.execute(Prompt("Any news?"), context_id="chat")
        await approve(plane)
        assert (await first.wait()).result(Answer).text == "It is refunded."
        await plane.execute(Prompt("Thanks."), context_id="chat")
        assert check_history(await plane.history("chat").context(), network=network) == []
    _, meanwhile, resumed, later = model.requests
    assert "still pending" in results(meanwhile)[0]
    assert results(resumed) == results(later) == ["Refunded.", "Noted."]
    assert texts(resumed)[2:4] == texts(later)[2:4] == ["Any news?", "Still waiting."]


async def test_a_turn_that_overlaps_another_sees_each_of_its_own_calls_once(autojump_clock):
    async def slowly(request):
        await trio.sleep(2)
        return [call("echo", text="one")]

    model = Strict(slowly, "Second.", "First.")
    async with network_of(chatter(model, echo)).run() as plane:
        first = await plane.start(Prompt("One."), context_id="chat")
        await trio.sleep(1)
        await plane.execute(Prompt("Two."), context_id="chat")
        await first.wait()
    assert results(model.requests[2]) == ["one"]


@pytest.mark.parametrize("wait", [1, 600], ids=["in memory", "unloaded"])
async def test_a_sub_agents_usage_and_questions_reach_the_parent(autojump_clock, disk, wait):
    inner, outer = Strict([call("refund")], "Done."), Strict([call("clerk", task="Refund.")], "All done.", "Bye.")

    @tool
    async def clerk(ctx: ToolContext[ModelEvents], task: str) -> str:
        return await generate(ctx, inner, task)

    async with Process(disk).running(network_of(chatter(outer, clerk, refund))) as plane:
        run = await plane.start(Prompt("Refund me."), context_id="chat")
        await trio.sleep(wait)
        assert [each.run_id async for each in plane.questions()] == [run.id]
        await approve(plane)
        assert (await run.wait()).usage.total_tokens == 12
        await plane.execute(Prompt("Thanks."), context_id="chat")
    assert (inner.requests[0].turns, [each.name for each in inner.requests[0].tools]) == (
        [UserTurn("Refund.")],
        ["refund"],
    )
    assert results(outer.requests[1]) == results(outer.requests[2]) == ["Done."]


@pytest.mark.parametrize("prompt", ["Think.", None])
async def test_parallel_generates_keep_their_own_results(autojump_clock, prompt):
    def think(request):
        name = request.system
        return name if name in results(request) else [call("echo", text=name, seconds=len(name))]

    model, after = Strict(think), Strict("Done.")

    @agent(folds=[conversation], tools=[echo])
    async def panel(ctx: Context[Prompt, ModelEvents | Answer]) -> None:
        async def ask(name):
            assert await generate(ctx, model, prompt, instructions=name, name=name) == name

        async with trio.open_nursery() as nursery:
            for name in "a", "bb", "ccc":
                nursery.start_soon(ask, name)
        ctx.emit(Answer(await generate(ctx, after)))

    for _ in range(5):
        after.steps = ["Done."]
        await panel.invoke(Prompt("Go."))
        steps = [turn for turn in after.requests[-1].turns if isinstance(turn, ModelTurn)]
        pairs = [pair for turn in steps for pair in turn.answered()]
        assert [each.parsed()["text"] for each, _ in pairs] == [reply.text for _, reply in pairs]
        assert len(pairs) == (0 if prompt else 3)


async def crash_and_recover(disk, dies_at):
    """Take a turn with a summary and two tool steps. Return whether the process died before its end."""
    work = []

    @tool
    async def note(text: str) -> str:
        work.append(text)
        return text

    def think(request):
        work.append(step := len(results(request)))
        return [call("note", text=f"after {step}")] if step < 2 else "Done."

    def summarize(request):
        work.append("summary")
        return "The gist."

    model = Strict("a" * 2600, budget=1000, summary=summarize)
    network = assistant_network(model, tools=[note], name="desk", token_budget=1000)
    async with Process(disk).running(network) as plane:
        await plane.execute(Prompt("Hi."), context_id="chat")
    model.steps, process = [think], Process(disk, dies_at)
    with process.scope:
        try:
            async with process.running(network) as plane:
                await (await plane.start(Prompt("Go" * 700), context_id="chat", run_id="run")).wait()
        except Exception:
            assert process.dead
    under_way = work[-1:]
    async with Process(disk).running(network) as plane:
        await trio.sleep(20)
        history = await plane.history("chat", run_id="run").run()
    if history or work:
        assert [each.name for each in history[-2:]] == ["answer", "m4trix:run.completed"]
        assert list(Counter(work)) == ["summary", 0, "after 0", 1, "after 1", 2]
        assert list((Counter(work) - Counter(set(work))).elements()) in ([], under_way)
    return process.dead


async def test_a_crash_at_any_store_call_repeats_at_most_the_call_whose_outcome_was_not_stored(autojump_clock):
    for dies_at in itertools.count():
        with new_disk() as disk:
            if not await crash_and_recover(disk, dies_at):
                break
    assert dies_at > 12
