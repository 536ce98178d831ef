"""Measurements, in a form that any metrics system can take."""

from collections.abc import Mapping
from typing import Literal

import msgspec

MetricKind = Literal["counter", "histogram"]

#: The kind and unit of each metric.
METRICS: dict[str, tuple[MetricKind, str]] = {
    "m4trix.run.duration_ms": ("histogram", "ms"),
    "m4trix.run.events": ("histogram", "{event}"),
    "m4trix.run.tokens": ("histogram", "{token}"),
    "m4trix.run.cost_usd": ("histogram", "USD"),
    "m4trix.agent.invocation.duration_ms": ("histogram", "ms"),
    "m4trix.mailbox.depth": ("histogram", "{event}"),
    "m4trix.mailbox.dropped": ("counter", "{event}"),
    "m4trix.store.append.duration_ms": ("histogram", "ms"),
    "m4trix.store.append.errors": ("counter", "{error}"),
    "m4trix.fold.read.events": ("histogram", "{event}"),
    "m4trix.fold.read.skipped": ("counter", "{event}"),
}

#: The runtime's own reasons for cancelling. A caller's can be any text, so its metric says "cancelled".
CANCEL_REASONS = frozenset(
    ("caller-cancelled", "client-abort", "client-cancel", "handed-over", "interrupted", "plane-closed", "stream-closed")
)


class Metric(msgspec.Struct, frozen=True):
    """One measurement. Its attributes have few values: never the id of a run, a context or a principal."""

    name: str
    kind: MetricKind
    unit: str
    value: float
    attributes: Mapping[str, str]
