"""OpenTelemetry spans and metrics. Needs the `otel` extra."""

import hashlib
import json
from typing import Any

from ..core.envelope import StoredEvent
from ..core.outcome import Outcome
from ..extras import needs_extra
from .metrics import METRICS, Metric
from .tracer import TracedInvocation, TracedModelCall, TracedRun, TracedToolCall, Tracer

with needs_extra("otel"):
    from opentelemetry import context, metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

__all__ = ["OpenTelemetryMetrics", "OpenTelemetryTracer"]

_SCOPE = "m4trix_trio"
_W3C = TraceContextTextMapPropagator()


class OpenTelemetryTracer(Tracer):
    """A span for each run, under its caller's; one for each invocation under that; and one for each tool or model call.

    A span that an agent or a tool opens nests under theirs. An error gives its class, and never its text.
    The spans of calls follow the GenAI conventions. With `record_payloads`, they have their messages, arguments and
    results, and each event is added to its run's span, payload and all.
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
        parent = None if run.traceparent is None else _W3C.extract({"traceparent": run.traceparent})
        span = self._runs[run] = self._tracer.start_span(f"run {run.start_event}", parent, attributes=attributes)
        if parent is None and run.parent is None:  # a child goes on under the rerun of the agent that started it
            # A crash loses the run's own span, so its caller's is the better parent for those that follow.
            run.traceparent = _traceparent(trace.get_current_span()) or _traceparent(span)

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
        self._leave(invocation, {})

    def on_tool_start(self, call: TracedToolCall) -> None:
        attributes = _operation("execute_tool", call) | {
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
            "m4trix.tool.name": call.tool,
            "m4trix.tool.call_id": call.id,
        }
        self._enter(call, self._tracer.start_span(f"execute_tool {call.tool}", attributes=attributes))

    def on_tool_end(self, call: TracedToolCall) -> None:
        attributes: dict[str, Any] = {"m4trix.tool.attempts": call.attempts}
        if self._record_payloads:
            attributes |= {"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": call.result}
        self._leave(call, attributes)

    def on_model_start(self, call: TracedModelCall) -> None:
        attributes = _operation("chat", call) | {"gen_ai.provider.name": call.provider or "unknown"}
        if call.model:
            attributes["gen_ai.request.model"] = call.model
        name = f"chat {call.model}" if call.model else "chat"
        self._enter(call, self._tracer.start_span(name, kind=trace.SpanKind.CLIENT, attributes=attributes))

    def on_model_end(self, call: TracedModelCall) -> None:
        attributes: dict[str, Any] = {
            "gen_ai.response.model": call.response_model,
            "gen_ai.response.finish_reasons": [call.finish_reason] if call.finish_reason else None,
        }
        if (usage := call.usage) is not None:
            attributes |= {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
                "m4trix.cost_usd": usage.cost_usd or None,
            }
        try:
            if self._record_payloads:
                attributes |= _content(call)
        finally:  # the span must end even if its caller gave content that is not JSON
            self._leave(call, attributes)

    def _enter(self, step: object, span: trace.Span) -> None:
        self._steps[step] = span, context.attach(trace.set_span_in_context(span))

    def _leave(self, step: TracedInvocation | TracedToolCall | TracedModelCall, attributes: dict[str, Any]) -> None:
        span, token = self._steps.pop(step)
        context.detach(token)
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        span.set_attribute("m4trix.status", step.status)
        _end(span, type(step.error).__name__ if step.status == "error" else None)


def _traceparent(span: trace.Span) -> str | None:
    headers: dict[str, str] = {}
    _W3C.inject(headers, trace.set_span_in_context(span))
    return headers.get("traceparent")


def _operation(name: str, call: TracedToolCall | TracedModelCall) -> dict[str, str]:
    attributes = {"gen_ai.operation.name": name, "gen_ai.agent.name": call.agent_id}
    if call.run.principal_id is not None:  # whoever has an anonymous context's id has the conversation
        attributes["gen_ai.conversation.id"] = call.run.context_id
    return attributes


def _content(call: TracedModelCall) -> dict[str, str]:
    """As JSON text, since a span's attribute cannot be nested."""
    answer = {"role": "assistant", "parts": call.output, "finish_reason": call.finish_reason or "stop"}
    content = {
        "gen_ai.system_instructions": call.system and [{"type": "text", "content": call.system}],
        "gen_ai.input.messages": call.messages,
        "gen_ai.output.messages": call.output and [answer],
    }
    return {name: json.dumps(value) for name, value in content.items() if value}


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
