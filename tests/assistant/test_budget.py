"""Whatever a conversation holds, each request is valid and within the budget."""

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio import File, RunFailedError, is_fold_checkpoint, tool
from m4trix_trio.assistant import (
    Answer,
    ModelError,
    ModelResponse,
    ModelTurn,
    Prompt,
    Reasoning,
    RefusalError,
    ToolCall,
    UserTurn,
    assistant_network,
)
from m4trix_trio.assistant.budget import prefixes, request_turns
from m4trix_trio.testing import check_history
from tests.assistant.strict import PROBLEMS, Strict, call, results
from tests.assistant.test_generate import approve, refund
from tests.properties.budget import cases

IMAGE = File(b"\x89PNG", "image/png", "cat.png")


@tool
async def fetch(size: int, seconds: int = 0) -> str:
    await trio.sleep(seconds)
    return 'é"x' * (size // 4)


@tool
async def rows(count: int) -> list[str]:
    return [""] * count


async def chat(model, *prompts, **options):
    options |= {"tools": [fetch, rows], "token_budget": model.budget}
    async with assistant_network(model, **options).run() as plane:
        for prompt in prompts:
            await plane.execute(Prompt(prompt) if isinstance(prompt, str) else prompt, context_id="chat")
        return (await plane.history("chat").context()).events


async def test_a_result_of_630_kb_is_cut_and_later_turns_work():
    model = Strict([call("fetch", size=630_000)], "Read.", [call("fetch", size=630_000)] * 2, "Again.", "Bye.")
    await chat(model, "Read it.", "Twice more.", "Thanks.")
    (result,) = results(model.requests[1])
    assert (result.endswith("left out]"), len(result) > 50_000, len(model.summaries)) == (True, True, 2)


async def test_a_result_that_outgrows_an_event_once_it_is_quoted_is_cut():
    model = Strict([call("rows", count=3000)], "Read.")
    await chat(model, "Read it.", max_event_bytes=10_000)
    assert results(model.requests[1])[0].endswith("left out]")


def cut_off(request):
    request.on_text("The g")
    return ModelResponse(truncated=True)


@pytest.mark.parametrize("summary", [cut_off, RefusalError("No."), ModelError("Down."), " "])
async def test_without_a_whole_summary_the_conversation_is_kept(summary):
    model = Strict("a" * 2600, "b", "c", budget=1000, summary=summary)

    def mended(request):
        model.summary = "The gist."
        return "b"

    model.steps[1] = mended
    events = await chat(model, "My name is Ada.", "two" * 500, "three")
    assert sum(map(is_fold_checkpoint, events)) == 1
    assert "Ada" in model.summaries[1].turns[0].text
    assert model.requests[2].turns[0].text.startswith("A summary of our conversation so far:\nThe gist.")


async def test_reasoning_is_sent_back_until_what_came_before_it_changes():
    model = Strict([call("fetch", size=8)], "a" * 2400, [call("fetch", size=8)], [call("fetch", size=8)], "b", "c")
    model.budget = 1000
    await chat(model, "one", "two", "three" * 200)

    def signed(request):
        return [turn.reasoning is not None for turn in request.turns if getattr(turn, "calls", ())]

    assert list(map(signed, model.requests)) == [[], [True], [True], [True] * 2, [True] * 3, [False] * 2]


async def test_old_files_are_left_out_before_anything_is_summarized():
    model = Strict("A cat.", "Another.", budget=3000)
    await chat(model, Prompt("What is this?", (IMAGE,)), Prompt("And this?", (IMAGE,)))
    old, _, new = model.requests[1].turns
    assert (old.text, old.files, new.files) == ("What is this?\n[cat.png is left out]", (), (IMAGE,))
    assert model.summaries == []


async def test_a_prompt_past_the_budget_fails_its_own_turn_alone():
    model = Strict("Hello.", budget=1000)
    async with assistant_network(model, token_budget=1000).run() as plane:
        with pytest.raises(RunFailedError, match="raise token_budget"):
            await plane.execute(Prompt("Look.", (IMAGE,)), context_id="chat")
        assert (await plane.execute(Prompt("Hi."), context_id="chat")).result(Answer).text == "Hello."


async def test_long_instructions_leave_the_turns_only_the_rest_of_the_budget():
    model = Strict([call("fetch", size=20_000)], "a" * 800, "b" * 800, "c", budget=2000)
    await chat(model, "one", "two", "three", system="rule" * 1400)
    assert (PROBLEMS, len(model.requests)) == ([], 4)


@pytest.mark.parametrize(("size", "says"), [(1000, "The instructions and tools take"), (800, "The message takes")])
async def test_instructions_that_leave_no_room_fail_the_turn_before_any_call(size, says):
    model = Strict("Hello.", budget=1000)
    with pytest.raises(RunFailedError, match=f"{says}.*raise token_budget"):
        await chat(model, "word" * 300, system="rule" * size)
    assert model.requests + model.summaries == []


SIZES = st.sampled_from([1, 40, 400, 1500, 3000, 20_000])
CALLS = st.builds(lambda size, seconds: call("fetch", size=size, seconds=seconds), SIZES, st.sampled_from([0, 3]))
CALLS |= st.sampled_from([call("refund"), call("nothing", padding="p" * 5000)])
STEPS = st.tuples(SIZES, st.lists(CALLS, max_size=3) | st.sampled_from([ModelError("Down."), RefusalError("No.")]))
TURNS = st.tuples(
    st.sampled_from([1, 40, 400, 1500]),
    st.sampled_from(["queue", "interrupt", "parallel"]),
    st.sampled_from([0.5, 1.5, 2.5, 30]),
    st.booleans(),
)


@cases(0.08)
@given(st.lists(TURNS, min_size=2, max_size=8), st.lists(STEPS, max_size=14), st.integers(900, 2000), SIZES)
def test_any_conversation_with_any_interruptions_gives_valid_requests(turns, steps, budget, summary):
    steps = iter(steps)

    async def speak(request):
        size, then = next(steps, (1, []))
        request.on_text("w" * size)
        await trio.sleep(1)
        return then

    model = Strict(speak, budget=budget, summary="s" * summary if summary > 1 else ModelError("Down."))
    network = assistant_network(model, tools=[fetch, refund], token_budget=budget)

    async def converse():
        async with network.run() as plane:
            for size, on_busy, pause, approves in turns:
                await plane.start(Prompt("u" * size), context_id="chat", on_busy=on_busy)
                await trio.sleep(pause)
                if approves:
                    await approve(plane)
            for _ in range(15):
                await trio.sleep(100)
                await approve(plane)
            events = await plane.history("chat").context()
        assert check_history(events, network=network) == []
        failures = {each.payload["error"]["message"] for each in events.events if each.name == "m4trix:run.failed"}
        assert failures <= {"Down.", "No."}

    PROBLEMS.clear()
    trio.run(converse, clock=trio.testing.MockClock(autojump_threshold=0))
    assert PROBLEMS == []


@pytest.mark.parametrize("later", [[], [UserTurn("And another thing.")]])
def test_a_last_step_whose_reasoning_is_dropped_is_closed_by_a_turn_of_the_model(later):
    prompt = UserTurn("Refund me.")
    signed = Reasoning("signature", list(prefixes("billing", [prompt]))[-1])
    turns = [prompt, step := ModelTurn("", (ToolCall("1", "refund", "{}"),), (), signed), *later]
    assert request_turns("billing", turns, 0, 1000) == turns
    _, sent, closing, last = request_turns("triage", turns, 0, 1000)
    assert (sent.calls, sent.reasoning, closing.calls, type(last)) == (step.calls, None, (), UserTurn)
