import re
import subprocess
import sys
from collections import defaultdict

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from m4trix_trio import AgentNetwork, ArgumentError, ContextFold, Principal, Secret, ToolContext, Tracer, event, tool
from m4trix_trio.observe.metrics import METRICS
from m4trix_trio.observe.observer import HOOKS
from m4trix_trio.observe.otel import OpenTelemetryMetrics, OpenTelemetryTracer
from tests.folds.test_reading import renamed_note
from tests.kit import Bag, Done, Note, Start, Token, WaitingStore, Work, finisher, network_of, on


@tool
async def think(ctx: ToolContext) -> None:
    with ctx.trace_model_call("m"):
        await trio.sleep(2)
        ctx.report_usage(input_tokens=4, output_tokens=3, cost_usd=0.5, model="m")


@on(Start, tools=[think])
async def thinker(ctx):
    await ctx.tools.execute("think")
    ctx.emit(Done())


async def test_every_metric_is_reported_with_no_ids_or_payloads(autojump_clock):
    fold, failures, metrics = ContextFold("f", initial=int, on_undecodable="skip"), [OSError()], []
    fold.on(renamed_note())(max)

    async def fail_once(events):
        if failures:
            raise failures.pop()

    @on(Work, Token, folds=[fold])
    async def parent(ctx):
        for payload in Note(), Token(), Token():
            ctx.emit(payload)
        await ctx.read(fold)
        ctx.emit((await ctx.execute(Start())).result(Done))

    network = network_of(parent, thinker, store=WaitingStore(latency=0, before=fail_once), on_metric=metrics.append)
    async with network.run(capacity=1) as plane:
        await plane.execute(Work(), run_id="my-run", context_id="my-chat", principal=Principal("ada"))
    values = defaultdict(list)
    for metric in metrics:
        part = metric.attributes.get("type")
        values[metric.name.removeprefix("m4trix.") + (f" {part}" if part else "")].append(round(metric.value, 3))
        assert set(metric.attributes.values()) - {part} <= {
            "terminal-event",
            "decode",
            "completed",
            "ok",
            "error",
            "parent",
            "thinker",
            "work",
            "start",
            "f",
            "cold",
        }
    assert {(metric.name, metric.kind, metric.unit) for metric in metrics} == {
        (name, *METRICS[name]) for name in METRICS
    }
    assert (values["run.duration_ms"], values["run.events"]) == ([2000, 2010], [2, 3])
    assert (values["run.tokens input"], values["run.tokens output"]) == ([4], [3])
    assert (values["run.tokens total"], values["run.cost_usd"]) == ([7], [0.5])  # a child's usage is not counted twice
    assert (values["agent.invocation.duration_ms"], values["mailbox.depth"]) == ([2000, 2000], [0, 1, 1, 0])
    assert values["mailbox.dropped"] == values["store.append.errors"] == values["fold.read.skipped"] == [1]


async def test_the_hooks_come_in_order_and_a_failing_one_harms_no_run(autojump_clock, store, caplog):
    calls = []

    def hook(name):
        def call(self, *arguments):
            calls.append(name.removeprefix("on_"))
            raise ValueError

        return call

    tracer = type("Broken", (Tracer,), {name: hook(name) for name in HOOKS})()
    async with network_of(thinker, store=store, tracer=tracer, on_metric=lambda metric: 1 / 0).run() as plane:
        for _ in range(2):
            calls.clear()
            assert (await plane.execute(Start())).status == "completed"
    assert calls[:4] == ["run_start", "event", "invocation_start", "tool_start"]
    assert calls[4:8] == ["model_start", "usage", "model_end", "tool_end"]
    assert (sorted(calls[8:10]), calls[10:]) == (["event", "invocation_end"], ["event", "run_end"])
    assert len(caplog.records) == len(HOOKS) + 1


async def test_the_console_trace_is_readable_and_keeps_text_as_text(autojump_clock, capsys):
    async with network_of(thinker, console_tracing=True).run() as plane:
        run = await plane.start(Start(), run_id="run", context_id="\x1b[2J")
        await run.publish(Token(1))
    assert [re.sub(" +", " ", line) for line in capsys.readouterr().out.splitlines() if "token {" not in line] == [
        r"run 0.0 ms run started in context \x1b[2J",
        'run 0.0 ms outside -> start {"n":0}',
        "run 0.0 ms thinker <- start",
        "run 0.0 ms thinker calls think",
        "run 2000.0 ms thinker used 7 tokens, $0.5, of m",
        "run 2000.0 ms think done after 2000.0 ms",
        'run 2000.0 ms thinker -> done {"n":0}',
        "run 2000.0 ms thinker done after 2000.0 ms",
        "run 2000.0 ms run completed: terminal-event",
    ]


async def test_a_tracer_never_gets_a_secret(autojump_clock):
    @event("key", transient=True)
    class Key(Bag): ...

    seen = []

    class Spy(Tracer):
        def on_event(self, run, event):
            seen.append(event.payload)

        def on_run_end(self, run, outcome):
            seen.append(outcome.result(Key).value)

    async with AgentNetwork.setup(lambda net: net.ends_on(Key), tracer=Spy()).run() as plane:
        assert (await plane.execute(Key(Secret("hunter2")))).result(Key).value.reveal() == "hunter2"
    assert (seen[0], seen[-1]) == ({"value": "<redacted>"}, "<redacted>")


@pytest.mark.parametrize("options", [{"tracer": Tracer}, {"tracer": print}, {"on_metric": finisher.invoke}])
def test_a_hook_that_could_not_work_is_refused(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        network_of(**options)


async def test_spans_nest_with_the_users_own_and_hold_nothing_private(spans, store):
    own = spans.provider.get_tracer("user")

    @tool
    def threaded() -> None:
        with own.start_as_current_span("in tool"):
            pass

    @on(Start, tools=[threaded])
    async def first(ctx):
        with own.start_as_current_span("in agent"):
            await ctx.tools.execute("threaded")
            await ctx.execute_many([Note(987654321)])
        ctx.emit(Work())

    @on(Work, Note)
    async def second(ctx):
        if ctx.trigger.name == "note":
            raise ValueError("hunter2")
        ctx.complete()

    async with network_of(first, second, store=store, tracer=OpenTelemetryTracer(spans.provider)).run() as plane:
        with own.start_as_current_span("request"):
            run = await plane.start(Start())
        await run.wait()
    by_id = {span.context.span_id: span for span in spans.get_finished_spans()}

    def path(span):
        return (
            (path(by_id[span.parent.span_id]) + " > " if span.parent else "")
            + span.name
            + "!" * (not span.status.is_ok)
        )

    inside = "request > run start > agent first > in agent"
    assert {
        path(span) for span in by_id.values() if not any(other.parent == span.context for other in by_id.values())
    } == {
        f"{inside} > execute_tool threaded > in tool",
        f"{inside} > run note! > agent second!",
        "request > run start > agent second",
    }
    assert not re.search("hunter2|987654321", "".join(span.to_json() for span in by_id.values()))


async def test_payloads_are_recorded_on_request_and_metrics_reach_the_sdk(autojump_clock, spans):
    reader = InMemoryMetricReader()
    hooks = {
        "tracer": OpenTelemetryTracer(spans.provider, record_payloads=True),
        "on_metric": OpenTelemetryMetrics(MeterProvider([reader])),
    }
    async with network_of(thinker, **hooks).run() as plane:
        for _ in range(2):
            await plane.execute(Start(5))
    assert dict(spans.get_finished_spans()[-1].events[0].attributes) == {"m4trix.event.payload": '{"n":5}'}
    points = {
        each.name: each.data.data_points[-1]
        for each in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    }
    assert (points["m4trix.run.tokens"].sum, points["m4trix.run.duration_ms"].sum) == (14, 4000)
    assert points["m4trix.store.append.duration_ms"].count == 6


def test_the_package_loads_no_extra_and_a_missing_one_gives_its_install_command():
    program = """if True:
        import sys, m4trix_trio
        assert not {"opentelemetry", "mcp", "cattrs", "hypothesis"} & sys.modules.keys()
        sys.modules["opentelemetry"] = None
        import m4trix_trio.observe.otel
    """
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].endswith('run: pip install ".[otel]"')


async def test_a_runs_duration_says_why_it_ended_but_never_in_a_callers_words(autojump_clock):
    @on(Start)
    async def idler(ctx):
        if ctx.payload.n:
            ctx.fail("No.")

    metrics = []
    async with network_of(idler, on_metric=metrics.append).run() as plane:
        await (await plane.start(Start(1))).wait()
        for reason in "client-abort", "ada@example.com left":
            (run := await plane.start(Start())).cancel(reason)
            await run.wait()
    reasons = [metric.attributes["reason"] for metric in metrics if metric.name == "m4trix.run.duration_ms"]
    assert reasons == ["agent-error", "client-abort", "cancelled"]


async def test_no_span_or_console_line_gives_away_an_anonymous_context_id(autojump_clock, spans, capsys):
    async with network_of(thinker, tracer=OpenTelemetryTracer(spans.provider), console_tracing=True).run() as plane:
        context_id = (await plane.execute(Start())).context_id
        await plane.execute(Start(), context_id=context_id)
        await plane.execute(Start(), context_id="chat", principal=Principal("ada"))
    finished = spans.get_finished_spans()
    assert context_id not in "".join(span.to_json() for span in finished) + capsys.readouterr().out
    first, second, named = (span.attributes for span in finished if span.name == "run start")
    assert first["m4trix.context.hash"] == second["m4trix.context.hash"] != named["m4trix.context.hash"]
    assert named["m4trix.context.id"] == "chat"
