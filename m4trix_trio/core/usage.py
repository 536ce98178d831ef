"""What model calls used."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypedDict

import msgspec

from . import checks


class UsageReport(TypedDict, total=False):
    """The keywords of `report_usage`."""

    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cost_usd: float | None
    model: str | None


class ModelUsage(msgspec.Struct, frozen=True, rename="camel"):
    """Tokens and cost."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float = 0.0

    def plus(self, other: "ModelUsage") -> "ModelUsage":
        """The sum. Costs add as decimals, so that 0.1 and 0.2 stay within a budget of 0.3."""
        return ModelUsage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.total_tokens + other.total_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            float(Decimal(repr(self.cost_usd)) + Decimal(repr(other.cost_usd))),
        )

    def less(self, other: "ModelUsage") -> "ModelUsage":
        """What each figure has beyond the other's, if anything."""
        *tokens, cost = (
            max(Decimal(repr(getattr(self, name))) - Decimal(repr(getattr(other, name))), Decimal(0))
            for name in ModelUsage.__struct_fields__
        )
        return ModelUsage(*map(int, tokens), float(cost))  # type: ignore[call-arg]


class Usage(ModelUsage, frozen=True):
    """A run's totals, and in `by_model` the share of each model that a report named."""

    by_model: dict[str, ModelUsage] = {}

    @classmethod
    def of(cls, report: ModelUsage, model: str | None) -> "Usage":
        """The totals of one report."""
        return cls(*msgspec.structs.astuple(report), {} if model is None else {model: report})  # type: ignore[call-arg]

    def beyond(self, other: "Usage") -> "Usage":
        """`less`, for each model too."""
        shares = {model: share.less(other.by_model.get(model, ModelUsage())) for model, share in self.by_model.items()}
        return Usage(*msgspec.structs.astuple(self.less(other)), shares)  # type: ignore[call-arg]

    def merged(self, earlier: "Usage | None") -> "Usage":
        """These totals, added to earlier ones."""
        if earlier is None:
            return self
        by_model = dict(earlier.by_model)
        for model, share in self.by_model.items():
            by_model[model] = by_model.get(model, ModelUsage()).plus(share)
        return Usage(*msgspec.structs.astuple(earlier.plus(self)), by_model)  # type: ignore[call-arg]


#: Sums of figures below this stay finite, and exact in every JSON reader for a long while.
_LARGEST = 2**53


def read_report(figures: Mapping[str, Any], model: object) -> tuple[ModelUsage, str | None, list[str]]:
    """Return the sound figures, the model's name, and a description of each figure that was dropped."""
    kept: dict[str, Any] = {}
    dropped = []
    for name, figure in figures.items():
        if figure is None:
            continue
        convert = float if name == "cost_usd" else int
        value = float(figure) if isinstance(figure, Decimal) else figure
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and 0 <= value < _LARGEST and (convert is float or value == math.floor(value)):
            kept[name] = convert(value)
        else:
            dropped.append(f"{name}={figure!r}")
    kept.setdefault("total_tokens", kept.get("input_tokens", 0) + kept.get("output_tokens", 0))
    return ModelUsage(**kept), None if model is None else checks.encodable(str(model)), dropped
