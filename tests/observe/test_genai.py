"""The spans of model and tool calls, and their place in a client's trace."""

import json

import pytest
import trio
from opentelemetry.propagate import extract

from m4trix_trio import Principal, ToolContext, tool
from m4trix_trio.assistant import ModelError, ModelResponse, ToolCall, generate
from m4trix_trio.http import expose
from m4trix_trio.http.tracing import in_clients_trace
from m4trix_trio.observe.otel import OpenTelemetryTracer
from tests.http.direct import call, closing
from tests.kit import Done, Start, network_of, on
from tests.recovery.kit import Process, crash, new_disk
from tests.recovery.test_resuming import hang_once, named, recovered


class Forecaster:
    name, provider = "small", "acme"

    async def respond(self, request):
        request.on_usage(input_tokens=10 * len(request.turns), output_tokens=2, model="small-1")
        if len(request.turns) == 1:
            return ModelResponse([ToolCall("c1", "weather", '{"city":"private city"}')])
        request.on_text("private answer")
        return ModelResponse()


@tool
async def weather(city: str) -> str:
    return "private result"


@on(Start, tools=[weather])
async def forecaster(ctx):
    await generate(ctx, Forecaster(), prompt="private prompt", instructions="private rules")
    if ctx.payload.n:
        await hang_once(ctx)
    ctx.emit(Done())


def calls_in(spans):
    return [span for span in spans.get_finished_spans() if "gen_ai.operation.name" in span.attributes]


async def test_calls_follow_the_conventions_and_have_no_content(spans):
    async with network_of(forecaster, tracer=OpenTelemetryTracer(spans.provider)).run() as plane:
        await plane.execute(Start(0), context_id="chat", principal=Principal("ada"))
    first, used, last = calls = calls_in(spans)
    assert [span.name for span in calls] == ["chat small", "execute_tool weather", "chat small"]
    assert (first.kind.name, used.kind.name, first.parent) == ("CLIENT", "INTERNAL", used.parent)
    assert dict(last.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "forecaster",
        "gen_ai.conversation.id": "chat",
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": "small",
        "gen_ai.response.model": "small-1",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 20,
        "gen_ai.usage.output_tokens": 2,
        "m4trix.status": "ok",
    }
    assert (used.attributes["gen_ai.tool.name"], used.attributes["gen_ai.tool.call.id"]) == ("weather", "c1")
    assert "private" not in "".join(span.to_json() for span in spans.get_finished_spans())


async def test_content_is_recorded_on_request(spans):
    tracer = OpenTelemetryTracer(spans.provider, record_payloads=True)
    async with network_of(forecaster, tracer=tracer).run() as plane:
        await plane.execute(Start(0))
    _, used, last = (span.attributes for span in calls_in(spans))
    assert used["gen_ai.tool.call.arguments"] == '{"city":"private city"}'
    assert used["gen_ai.tool.call.result"] == "private result"
    assert [each["role"] for each in json.loads(last["gen_ai.input.messages"])] == ["user", "assistant", "tool"]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "private answer"}]
    assert "private rules" in last["gen_ai.system_instructions"]


async def test_a_replayed_call_makes_no_span(autojump_clock, spans):
    network = named(forecaster, tracer=OpenTelemetryTracer(spans.provider))
    with new_disk() as disk:
        outcome, _ = await recovered(disk, network, await crash(disk, network, Start(1)))
    assert (outcome.status, len(calls_in(spans))) == ("completed", 3)


async def test_parallel_calls_of_ones_own_each_have_their_usage_and_error_in_a_thread_too(spans):
    @tool
    def ask(ctx: ToolContext, tokens: int) -> None:
        with ctx.trace_model_call(f"m{tokens}"):
            ctx.report_usage(input_tokens=tokens)
            if tokens == 2:
                raise ModelError("No.")

    @on(Start, tools=[ask])
    async def asker(ctx):
        async with trio.open_nursery() as nursery:
            for tokens in 1, 2:
                nursery.start_soon(ctx.tools.execute_for_model, "ask", {"tokens": tokens})
        ctx.emit(Done())

    async with network_of(asker, tracer=OpenTelemetryTracer(spans.provider)).run() as plane:
        await plane.execute(Start())
    chats = {span.name: span.attributes for span in calls_in(spans) if span.name.startswith("chat")}
    found = {name: (each["gen_ai.usage.input_tokens"], each.get("error.type")) for name, each in chats.items()}
    assert found == {"chat m1": (1, None), "chat m2": (2, "ModelError")}


TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADER = f"00-{TRACE}-{SPAN}-01".encode()


async def parent_of_run(spans, header, around=lambda app: app):
    app = expose(closing(tracer=OpenTelemetryTracer(spans.provider)), channel="client", trigger_events=[Start])
    async with app.open():
        assert (await call(around(app), b"{}", headers={"traceparent": header})).status == 200
    return next(span.parent for span in spans.get_finished_spans() if span.name == "run start")


async def test_a_requests_traceparent_is_the_parent_of_its_run(spans):
    parent = await parent_of_run(spans, HEADER)
    assert (parent.trace_id, parent.span_id) == (int(TRACE, 16), int(SPAN, 16))


@pytest.mark.parametrize("header", [b"", b"\xff", HEADER[:-4], b"ff" + HEADER[2:], f"00-{'0' * 32}-{SPAN}-01".encode()])
async def test_a_malformed_traceparent_is_ignored(spans, header):
    assert await parent_of_run(spans, header) is None


@pytest.mark.parametrize("header", [None, HEADER, HEADER[:-1] + b"0"], ids=["no caller", "sampled", "not sampled"])
async def test_a_run_stays_in_its_trace_through_every_restart(autojump_clock, spans, header):
    @on(Start)
    async def third_time(ctx):
        if ctx.attempt < 3:
            await trio.sleep_forever()
        ctx.emit(Done())

    network = named(third_time, tracer=OpenTelemetryTracer(spans.provider))
    with new_disk() as disk:
        with in_clients_trace({"traceparent": header.decode()} if header else {}):
            ids = await crash(disk, network, Start(1))
        await crash(disk, network, after=20)
        with spans.provider.get_tracer("server").start_as_current_span("startup"):
            await recovered(disk, network, ids)
    ours = [span for span in spans.get_finished_spans() if span.name != "startup"]
    runs = [span for span in ours if span.name == "run start"]
    if header is None:
        assert [span.parent and span.parent.span_id for span in runs] == [None, *[runs[0].context.span_id] * 2]
    else:
        assert [span.parent.span_id for span in runs] == [int(SPAN, 16)] * (3 if header == HEADER else 0)
    assert len({span.context.trace_id for span in ours}) <= 1


async def test_metrics_tell_an_unloaded_run_from_a_cancelled_one_and_count_its_usage_once(autojump_clock):
    @on(Start)
    async def sleeper(ctx):
        ctx.report_usage(total_tokens=7)
        await ctx.sleep(600)
        ctx.emit(Done())

    metrics = []
    with new_disk() as disk:
        async with Process(disk).running(named(sleeper, on_metric=metrics.append)) as plane:
            await (await plane.start(Start())).wait()
    reasons = [each.attributes["reason"] for each in metrics if each.name == "m4trix.run.duration_ms"]
    assert (reasons[0], len(reasons)) == ("handed-over", 2)
    assert [each.value for each in metrics if each.attributes.get("type") == "total"] == [7]


async def test_a_span_that_middleware_opened_in_the_clients_trace_stays_the_parent(spans):
    def around(app):
        async def middleware(*arguments):
            clients = extract({"traceparent": HEADER.decode()})
            with spans.provider.get_tracer("server").start_as_current_span("POST", clients):
                await app(*arguments)

        return middleware

    assert await parent_of_run(spans, HEADER, around) == spans.get_finished_spans()[-1].context
