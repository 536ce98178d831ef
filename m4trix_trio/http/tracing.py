"""Continuing a client's OpenTelemetry trace."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def in_clients_trace(headers: Mapping[str, str]) -> Iterator[None]:
    """Make the span that `traceparent` names the current one, and so the parent of a run that starts in the block."""
    if "traceparent" not in headers or sys.modules.get("opentelemetry.trace") is None:  # then nothing makes spans
        yield
        return
    from opentelemetry import context, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    current = context.get_current()
    clients = TraceContextTextMapPropagator().extract(headers, current)  # a malformed header changes nothing
    ours, theirs = (trace.get_current_span(each).get_span_context().trace_id for each in (current, clients))
    # Middleware may have opened a span for the request already, which is a closer parent.
    token = context.attach(current if ours == theirs else clients)
    try:
        yield
    finally:
        context.detach(token)
