"""OpenTelemetry spans and metrics. Needs the `otel` extra."""

import hashlib
from typing import Any

from ..core.envelope import StoredEvent
from ..core.outcome import Outcome
from ..extras import needs_extra
from .metrics import METRICS, Metric
from .tracer import TracedInvocation, TracedRun, TracedToolCall, Tracer

with needs_extra("otel"):
    from opentelemetry import context, metrics, trace

__all__ = ["OpenTelemetryMetrics", "OpenTelemetryTracer"]

_SCOPE = "m4trix_trio"


class OpenTelemetryTracer(Tracer):
    """A span for each run, under its caller's; one for each invocation under that; and one for each tool call.

    A span that an agent or a tool opens nests under theirs. An error gives its class, and never its text.
    With `record_payloads`, each event is added to its run's span, payload and all.
    """

    def __init__(self, provider: trace.TracerProvider | None = None, *, record_payloads: bool = False) -> None:
        self._tracer = trace.get_tracer(_SCOPE, tracer_provider=provider)
        self._record_payloads = record_payloads
        self._runs: dict[TracedRun, trace.Span] = {}
        self._steps: dict[object, tuple[trace.Span, Any]] = {}

    def on_run_start(self, run: TracedRun) -> None:
        attributes = {
            "m4trix.run.id": run.id,
            "m4trix.context.hash": hashlib.sha256(run.context_id.encode()).hexdigest()[:16],
            "m4trix.event.name": run.start_event,
        }
        if run.principal_id is not None:  # whoever has an anonymous context's id has the conversation
            attributes["m4trix.context.id"] = run.context_id
        if run.network:
            attributes["m4trix.network.name"] = run.network
        self._runs[run] = self._tracer.start_span(f"run {run.start_event}", attributes=attributes)

    def on_run_end(self, run: TracedRun, outcome: Outcome) -> None:
        span = self._runs.pop(run)
        span.set_attribute("m4trix.run.status", outcome.status)
        if outcome.end.usage is not None:
            span.set_attribute("m4trix.run.tokens", outcome.usage.total_tokens)
            span.set_attribute("m4trix.run.cost_usd", outcome.usage.cost_usd)
        _end(span, outcome.kind)

    def on_event(self, run: TracedRun, event: StoredEvent) -> None:
        if self._record_payloads:
            self._runs[run].add_event(event.name, {"m4trix.event.payload": event.data.decode()})

    def on_invocation_start(self, invocation: TracedInvocation) -> None:
        attributes = {"m4trix.agent.id": invocation.agent_id, "m4trix.event.name": invocation.trigger}
        # An agent's task has the context of the run's caller, so its parent must be named.
        parent = trace.set_span_in_context(self._runs[invocation.run])
        self._enter(invocation, self._tracer.start_span(f"agent {invocation.agent_id}", parent, attributes=attributes))

    def on_invocation_end(self, invocation: TracedInvocation) -> None:
        self._leave(invocation)

    def on_tool_start(self, call: TracedToolCall) -> None:
        attributes = {"m4trix.tool.name": call.tool, "m4trix.tool.call_id": call.id}
        self._enter(call, self._tracer.start_span(f"tool {call.tool}", attributes=attributes))

    def on_tool_end(self, call: TracedToolCall) -> None:
        self._steps[call][0].set_attribute("m4trix.tool.attempts", call.attempts)
        self._leave(call)

    def _enter(self, step: object, span: trace.Span) -> None:
        self._steps[step] = span, context.attach(trace.set_span_in_context(span))

    def _leave(self, step: TracedInvocation | TracedToolCall) -> None:
        span, token = self._steps.pop(step)
        context.detach(token)
        span.set_attribute("m4trix.status", step.status)
        _end(span, type(step.error).__name__ if step.status == "error" else None)


def _end(span: trace.Span, error_type: str | None) -> None:
    if error_type is not None:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)
    span.end()


class OpenTelemetryMetrics:
    """An `on_metric` handler that records each metric on an instrument of the same name."""

    def __init__(self, provider: metrics.MeterProvider | None = None) -> None:
        meter = metrics.get_meter(_SCOPE, meter_provider=provider)
        self._record = {
            name: meter.create_counter(name, unit).add
            if kind == "counter"
            else meter.create_histogram(name, unit).record
            for name, (kind, unit) in METRICS.items()
        }

    def __call__(self, metric: Metric) -> None:
        """Record one metric."""
        self._record[metric.name](metric.value, metric.attributes)
