"""The adapters, through the real SDKs, against a loopback server."""

import gc

import pytest
import trio

from m4trix_trio import RunFailedError, tool
from m4trix_trio.assistant import Answer, AnthropicModel, OpenAIModel, Prompt, assistant_network

from .provider import provider

# At "[DONE]", OpenAI's SDK leaves its HTTP library's generator to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'httpcore:ResourceWarning")
both = pytest.mark.parametrize("adapter", [OpenAIModel, AnthropicModel])


@tool
async def double(n: int) -> int:
    """Twice a number."""
    return 2 * n


async def ask(adapter, server):
    async with adapter("test-model", base_url=server.url, api_key="sk-hunter2") as model:
        async with assistant_network(model, tools=[double], system="Be brief.").run() as plane:
            try:
                return await plane.execute(Prompt("Double these."))
            finally:
                gc.collect()


@both
async def test_tool_calls_split_over_chunks_are_run_and_answered(adapter):
    calls = [("double", '{"n": 21}'), ("double", '{"n": ')]
    with provider({"texts": ["Let me ", "see."], "calls": calls}, {"texts": ["4", "2"]}) as server:
        outcome = await ask(adapter, server)
    usage, (first, second) = outcome.usage.by_model["test-model"], server.requests
    assert (outcome.result(Answer), usage.total_tokens, usage.cache_read_tokens) == (Answer("42"), 30, 8)
    if adapter is OpenAIModel:
        system, _, step, good, bad = second["messages"]
        assert (system["content"], first["tools"][0]["function"]["name"], step["content"]) == (
            "Be brief.",
            "double",
            "Let me see.",
        )
        assert [(call["id"], call["function"]["arguments"]) for call in step["tool_calls"]] == [
            ("id.0", '{"n": 21}'),
            ("id.1", "{}"),
        ]
        assert good == {"role": "tool", "tool_call_id": "id.0", "content": "42"}
    else:
        _, step, results = second["messages"]
        good, bad = results["content"]
        assert (second["system"], first["tools"][0]["name"], step["content"][0]["text"]) == (
            "Be brief.",
            "double",
            "Let me see.",
        )
        assert [(block["id"], block["input"]) for block in step["content"][1:]] == [("id_0", {"n": 21}), ("id_1", {})]
        assert (good, bad["is_error"]) == (
            {"type": "tool_result", "tool_use_id": "id_0", "content": "42", "is_error": False},
            True,
        )
    assert "not valid" in bad["content"]


@both
@pytest.mark.parametrize("how", ["cut", "reset"])
async def test_a_cut_stream_is_no_answer(adapter, how):
    with (
        provider({"texts": ["Half of"], "then": how}) as server,
        pytest.raises(RunFailedError, match="cut off") as raised,
    ):
        await ask(adapter, server)
    assert raised.value.outcome.usage.input_tokens == (10 if adapter is AnthropicModel else 0)


@both
@pytest.mark.parametrize(("answers", "says"), [([429] * 3, "rate limit"), ([401], "Check the API key")])
async def test_a_refusal_fails_the_run_without_the_providers_words(adapter, answers, says):
    with provider(*answers) as server, pytest.raises(RunFailedError, match=says) as raised:
        await ask(adapter, server)
    assert (server.answers, b"hunter2" in raised.value.outcome.end_event.to_json()) == ([], False)


@both
async def test_the_sdk_retries_a_429(adapter):
    with provider(429, {"texts": ["Now."]}) as server:
        assert (await ask(adapter, server)).result(Answer).text == "Now."


@both
async def test_cancelling_the_run_closes_the_connection(adapter):
    with provider({"texts": ["Half of"], "then": "stall"}) as server:
        async with adapter(base_url=server.url, api_key="none") as model, assistant_network(model).run() as plane:
            async with plane.stream(Prompt("Go on."), channel="client") as events:
                assert (await anext(events)).payload.text == "Half of"
            assert await trio.to_thread.run_sync(server.client_left.wait, 30)
    gc.collect()
    assert events.run.outcome.status == "cancelled"
