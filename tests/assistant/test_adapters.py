"""The adapter, through Pydantic AI and the real SDKs, against a loopback server that enforces the providers' rules."""

import base64
import gc
import json
import subprocess
import sys
import threading
from functools import partial

import pytest
import trio

from m4trix_trio import ArgumentError, File, RunFailedError, tool
from m4trix_trio.assistant import (
    Answer,
    AnthropicModel,
    ModelError,
    ModelRequest,
    ModelTurn,
    OpenAIModel,
    Price,
    Prompt,
    ProviderModel,
    RefusalError,
    ScriptedModel,
    ToolCall,
    ToolReply,
    UserTurn,
    assistant_network,
)
from m4trix_trio.cli.models import choose_model

from .provider import provider
from .typed import Refund, Reply, generated

# At "[DONE]", OpenAI's SDK leaves its HTTP library's generator to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'httpcore:ResourceWarning")
CHAT, RESPONSES, MESSAGES = OpenAIModel, partial(OpenAIModel, api="responses"), AnthropicModel
each_protocol = pytest.mark.parametrize("adapter", [CHAT, RESPONSES, MESSAGES], ids=["chat", "responses", "messages"])
OK = {"texts": ["Now."]}


@tool
async def double(n: int) -> int:
    """Twice a number."""
    return 2 * n


def model_on(server, adapter=CHAT, name="test-model", **options):
    return adapter(name, base_url=server.url, api_key="sk-hunter2", **options)


async def ask(model, **settings):
    async with model, assistant_network(model, tools=[double], system="Be brief.", **settings).run() as plane:
        return await plane.execute(Prompt("Double these."))


def request_of(*turns, **fields):
    quiet = {"on_text": lambda text: None, "on_usage": lambda **usage: None}
    return ModelRequest(system="", turns=turns or [UserTurn("Hello.")], tools=None, **quiet | fields)


@each_protocol
async def test_tool_calls_split_over_chunks_are_run_and_answered(adapter):
    calls = [("double", '{"n": 21}'), ("double", '{"n": ')]
    with provider({"texts": ["Let me ", "see."], "calls": calls}, {"texts": ["4", "2"]}) as server:
        outcome = await ask(model_on(server, adapter))
    usage, sent = outcome.usage.by_model["test-model"], json.dumps(server.requests[1])
    assert (outcome.result(Answer), usage.total_tokens, usage.cache_read_tokens) == (Answer("42"), 30, 8)
    assert [
        each for each in ("Be brief.", "Let me see.", "Twice a number.", '"42"', "not valid") if each not in sent
    ] == []
    assert ('"is_error": true' in sent) == (adapter is MESSAGES)


@each_protocol
async def test_reasoning_is_sent_back_with_its_step_and_is_not_shown(adapter):
    steps = [{"thinking": f"Try {n}.", "calls": [("double", f'{{"n": {n}}}')]} for n in (1, 2)]
    with provider(*steps, {"thinking": "Done.", **OK}) as server:
        outcome = await ask(model_on(server, adapter, "gpt-5.4" if adapter is RESPONSES else "test-model"))
    assert (outcome.result(Answer), len(server.thoughts)) == (Answer("Now."), 2)


@each_protocol
async def test_the_server_refuses_a_step_without_its_reasoning(adapter):
    call = ToolCall("a", "double", '{"n": 1}')
    with provider({"thinking": "Hm.", "calls": [(call.name, call.arguments)]}) as server:
        async with model_on(server, adapter) as model:
            await model.respond(request_of())
            with pytest.raises(ModelError, match="status 400"):
                await model.respond(request_of(UserTurn("Hello."), ModelTurn("", (call,))))
        assert "signed reasoning" in server.broken.pop()


@pytest.mark.parametrize("quirk", ["same index", "no index", "repeated name", "repeated usage"])
async def test_parallel_calls_stay_apart_on_a_server_with_a_quirk(quirk):
    calls, usage = [("double", '{"n": 1}'), ("double", '{"n": 2}')], {}
    with provider({"calls": calls, "quirk": quirk}) as server:
        async with model_on(server) as model:
            response = await model.respond(request_of(on_usage=usage.update))
    assert ([(call.name, call.arguments) for call in response.calls], usage["input_tokens"]) == (calls, 10)


@each_protocol
@pytest.mark.parametrize("how", ["cut", "reset"])
async def test_a_cut_stream_is_no_answer_and_is_paid_for(adapter, how):
    with provider({"texts": ["Half" * 100], "then": how}) as server:
        with pytest.raises(RunFailedError, match="cut off") as raised:
            await ask(model_on(server, adapter, price=Price(0, 1e6)))
    usage = raised.value.outcome.usage
    assert usage.input_tokens in ([10] if adapter is MESSAGES else range(40, 80))
    assert (usage.output_tokens, usage.cost_usd) == (100, 100)


@pytest.mark.parametrize(
    ("adapter", "finish", "kind"),
    [
        (CHAT, "error", ModelError),
        (CHAT, "abort", ModelError),
        (CHAT, "content_filter", RefusalError),
        (RESPONSES, "error", ModelError),
        (RESPONSES, "content_filter", RefusalError),
        (MESSAGES, "refusal", RefusalError),
    ],
)
async def test_a_stream_that_ends_badly_is_an_error_and_is_paid_for(adapter, finish, kind):
    usage = {}
    with provider({"texts": ["Half of"], "finish": finish}) as server:
        async with model_on(server, adapter) as model:
            with pytest.raises(ModelError, match="refused" if kind is RefusalError else "with an error") as raised:
                await model.respond(request_of(on_usage=usage.update))
    assert (type(raised.value), usage["output_tokens"]) == (kind, 5)


@each_protocol
async def test_an_answer_at_the_output_limit_is_truncated(adapter):
    with provider({"texts": ["Half"], "at_limit": True}) as server:
        assert (await ask(model_on(server, adapter))).result(Answer) == Answer("Half", truncated=True)


@each_protocol
@pytest.mark.parametrize(("answers", "says"), [([429] * 3, "rate limit"), ([401], "Check the API key")])
async def test_a_status_fails_the_run_without_the_providers_words(adapter, answers, says):
    with provider(*answers) as server, pytest.raises(RunFailedError, match=says) as raised:
        await ask(model_on(server, adapter))
    assert (server.answers, b"hunter2" in raised.value.outcome.end_event.to_json()) == ([], False)
    assert raised.value.outcome.usage.total_tokens == 0


async def test_a_429_and_a_503_are_retried_unless_the_wait_is_too_long():
    with provider(429, 503, OK, (429, {"Retry-After": "3600"})) as server:
        assert (await ask(model_on(server))).result(Answer).text == "Now."
        with pytest.raises(RunFailedError, match="rate limit"):
            await ask(model_on(server))


async def test_a_429_holds_back_the_models_other_users(mock_clock):
    with provider((429, {"Retry-After": "100"}), OK) as server:
        async with model_on(server, max_retries=0, timeout=None) as model:
            with pytest.raises(ModelError, match="429"):
                await model.respond(request_of())
            async with trio.open_nursery() as nursery:
                nursery.start_soon(model.respond, request_of())
                await trio.testing.wait_all_tasks_blocked(0.05)
                assert len(server.requests) == 1
                mock_clock.jump(100)
    assert len(server.requests) == 2


@each_protocol
async def test_two_minutes_of_silence_are_an_error(adapter, mock_clock):
    shown = trio.Event()

    async def let_time_pass():
        await shown.wait()
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(121)

    with provider({"texts": ["Half"], "then": "stall"}) as server:
        async with model_on(server, adapter) as model, trio.open_nursery() as nursery:
            nursery.start_soon(let_time_pass)
            with pytest.raises(ModelError, match="sent nothing"):
                await model.respond(request_of(on_text=lambda text: shown.set()))


@each_protocol
async def test_cancelling_the_run_closes_the_connection_and_counts_what_was_used(adapter):
    with provider({"texts": ["Half of"], "then": "stall"}) as server:
        async with model_on(server, adapter) as model, assistant_network(model).run() as plane:
            async with plane.stream(Prompt("Go on."), channel="client") as events:
                assert (await anext(events)).payload.text == "Half of"
            assert await trio.to_thread.run_sync(server.client_left.wait, 30)
    gc.collect()
    outcome = events.run.outcome
    assert (outcome.status, outcome.usage.output_tokens) == ("cancelled", 2)
    assert outcome.usage.input_tokens in ([10] if adapter is MESSAGES else range(20, 40))


async def test_a_call_that_is_cancelled_before_its_first_token_counts_its_input_unless_it_was_still_in_line():
    has_arrived, token = trio.Event(), trio.lowlevel.current_trio_token()

    def think(request):
        token.run_sync_soon(has_arrived.set)
        return {"then": "stall"}

    with provider(think) as server:
        async with model_on(server, concurrency=1) as model, assistant_network(model, system="").run() as plane:
            sent = await plane.start(Prompt("Long" * 1000))
            await has_arrived.wait()
            in_line = await plane.start(Prompt("Long" * 1000))
            await trio.testing.wait_all_tasks_blocked()
            for run in in_line, sent:
                run.cancel()
            used = [round((await run.wait()).usage.total_tokens, -2) for run in (sent, in_line)]
    gc.collect()
    assert used == [1000, 0]


@pytest.mark.parametrize(
    ("name", "price", "usage", "cost", "tokens"),
    [
        ("gpt-4o", Price(1, 1), {"cost": 0.5, "total_tokens": 99}, 0.5, 99),
        ("gpt-4o", Price(1, 2, cache_read=0), {}, 16e-6, 15),
        ("gpt-4o", None, {}, (6 * 2.5 + 4 * 1.25 + 5 * 10) / 1e6, 15),
    ],
)
async def test_cost_is_the_servers_or_else_the_given_price_or_else_the_listed_one(name, price, usage, cost, tokens):
    with provider({**OK, "usage": usage}) as server:
        outcome = await ask(model_on(server, name=name, price=price))
    assert (outcome.usage.cost_usd, outcome.usage.total_tokens) == (pytest.approx(cost), tokens)


async def test_a_cost_limit_needs_a_price_and_holds_on_a_server_that_counts_nothing():
    nothing = {"prompt_tokens": 0, "completion_tokens": 0, "prompt_tokens_details": None}
    with provider(OK, {**OK, "usage": nothing}) as server:
        with pytest.raises(RunFailedError, match="no known price"):
            await ask(model_on(server), max_cost_usd=1)
        with pytest.raises(Exception, match="max_cost_usd") as raised:
            await ask(model_on(server, price=Price(1e6, 1e6)), max_cost_usd=1)
    assert raised.value.outcome.usage.cost_usd > 1


@each_protocol
async def test_files_in_prompts_and_tool_results_reach_the_server(adapter):
    photo, scan = File(b"a photo", "image/png"), File(b"a scan", "application/pdf", "scan.pdf")
    step = ModelTurn("", (ToolCall("a", "scan", "{}"),), (ToolReply(0, "scan", True, "Here.", (scan,)),))
    with provider(OK) as server:
        async with model_on(server, adapter) as model:
            await model.respond(request_of(UserTurn("Look.", (photo,)), step))
    assert [base64.b64encode(each.data).decode() in json.dumps(server.requests) for each in (photo, scan)] == [True] * 2


@each_protocol
async def test_a_file_that_the_model_cannot_take_fails_only_the_prompt_that_has_it(adapter):
    archive = UserTurn("Look.", (File(b"PK", "application/zip"),))
    with provider(*[lambda request: 400 if "UEs=" in json.dumps(request) else OK] * 3) as server:
        async with model_on(server, adapter) as model:
            with pytest.raises(ModelError, match=r"types of the files|refused the request"):
                await model.respond(request_of(archive))
            await model.respond(request_of(archive, ModelTurn("No."), UserTurn("Hello.")))
    assert "application/zip could not be shown" in json.dumps(server.requests[-1])


@each_protocol
async def test_typed_output_comes_by_a_tool_beside_other_tools(adapter):
    answers = [{"calls": [call]} for call in [("double", '{"n": 2}'), ("final_result_Refund", '{"cents": 4}')]]
    with provider(*answers) as server:
        assert await generated(model_on(server, adapter), Refund | Reply, tools=[double]) == Refund(4)
    assert server.requests[0]["tool_choice"] in ("required", {"type": "any"})


async def test_a_compatible_server_is_given_the_schema_until_it_refuses_one():
    by_schema = {"texts": ['{"result": {"kind": "Refund", "data": {"cents": 4}}}']}
    by_tool = {"calls": [("final_result_Refund", '{"cents": 4}')]}
    with provider(by_schema, 400, by_tool, by_tool) as server:
        model = model_on(server)
        assert [await generated(model, Refund | Reply) for _ in range(3)] == [Refund(4)] * 3
    assert ["response_format" in each for each in server.requests] == [True, True, False, False]


async def test_a_script_gives_typed_output():
    script = [{"type": "output", "kind": "Refund", "value": {"cents": 4}}, {"type": "output", "value": {}}]
    model = ScriptedModel(script)
    assert await generated(model, Refund | Reply) == Refund(4)
    with pytest.raises(RunFailedError, match="Refund or Reply"):
        await generated(model, Refund | Reply)


@pytest.mark.parametrize(
    ("adapter", "options", "sent"),
    [
        (CHAT, {"max_tokens": 9, "extra_body": {"top_k": 3}}, {"max_tokens": 9, "top_k": 3}),
        (RESPONSES, {"max_completion_tokens": 99, "temperature": 0}, {"max_output_tokens": 99, "temperature": 0}),
        (MESSAGES, {"stop_sequences": ["."]}, {"max_tokens": 8192, "stop_sequences": ["."]}),
    ],
)
async def test_options_go_into_each_request(adapter, options, sent):
    with provider(OK) as server:
        await ask(model_on(server, adapter, options=options, default_headers={"X-Team": "a"}))
    assert {name: server.requests[0].get(name) for name in sent} == sent


async def test_a_provider_is_named_in_a_string_and_its_quirks_are_mended(monkeypatch):
    calls = [("double", '{"n": 1}'), ("double", '{"n": 2}')]
    with provider({"calls": calls, "quirk": "same index"}, OK) as server:
        monkeypatch.setenv("OLLAMA_BASE_URL", server.url)
        outcome = await ask(choose_model("ollama:qwen3:8b", None, None))
    results = [each["content"] for each in server.requests[1]["messages"] if each["role"] == "tool"]
    assert (results, list(outcome.usage.by_model)) == (["2", "4"], ["qwen3:8b"])


@pytest.mark.parametrize(
    ("name", "kind", "bare"),
    [
        ("anthropic:x", AnthropicModel, "x"),
        ("openai:a:b", OpenAIModel, "a:b"),
        ("mistral:7b", OpenAIModel, "mistral:7b"),
    ],
)
def test_the_command_tells_a_provider_from_a_name_with_a_colon(name, kind, bare, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with provider() as server:
        model = choose_model(name, server.url, None)
    assert (type(model), model.name) == (kind, bare)


async def test_any_model_of_pydantic_ai_will_do():
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def stream(messages, info):
        yield "Here."

    with provider(500, {"texts": ["Half"], "then": "cut"}) as server:
        first = OpenAIChatModel("first", provider=OpenAIProvider(base_url=server.url, api_key="none"))
        model = ProviderModel(FallbackModel(first, FunctionModel(stream_function=stream, model_name="second")))
        outcome = await ask(model)
        with pytest.raises(RunFailedError, match="cut off"):
            await ask(model)
    assert (outcome.result(Answer).text, list(outcome.usage.by_model)) == ("Here.", ["second"])


def test_threads_with_their_own_trio_share_one_models_concurrency():
    in_flight, seen, lock = [], [], threading.Lock()

    def answer(request):
        with lock:
            in_flight.append(request)
            seen.append(len(in_flight))
        threading.Event().wait(0.02)
        in_flight.pop()
        return OK

    async def use():
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(model.respond, request_of())

    with provider(*[answer] * 9) as server:
        model = model_on(server, concurrency=1)
        threads = [threading.Thread(target=trio.run, args=[use]) for _ in range(3)]
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    gc.collect()
    assert seen == [1] * 9


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"requests_per_minute": "9"},
        {"price": 3},
        {"max_retries": -1},
        {"output_mode": "x"},
        {"top_k": 1},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        ProviderModel("test", **options)


def test_importing_the_package_imports_no_sdk():
    code = "import sys, m4trix_trio.assistant; print({'pydantic_ai', 'openai', 'anthropic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
