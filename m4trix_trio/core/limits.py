"""What bounds a run."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import attrs

from . import checks
from .errors import ArgumentError


class LimitOptions(TypedDict, total=False):
    """The limits as keywords. One that is left out keeps the plane's or the network's value."""

    max_depth: float
    max_events: float
    max_tokens: float
    max_cost_usd: float
    idle_timeout: float
    max_duration: float


@attrs.frozen(kw_only=True)
class Limits:
    """The limits in force. Durations are seconds, and `math.inf` lifts a limit."""

    max_depth: float = 25
    max_events: float = 1000
    max_tokens: float = math.inf
    max_cost_usd: float = math.inf
    idle_timeout: float = 60.0
    max_duration: float = math.inf
    #: The names of the limits that were set, even if to their defaults.
    given: frozenset[str] = attrs.field(default=frozenset(), eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        checks.count("max_depth", self.max_depth, least=0)
        checks.count("max_events", self.max_events)
        checks.count("max_tokens", self.max_tokens, least=0)
        checks.amount("max_cost_usd", self.max_cost_usd, unit="dollars", zero=True)
        checks.amount("idle_timeout", self.idle_timeout)
        checks.amount("max_duration", self.max_duration)

    def override(self, options: Mapping[str, Any], beside: str = "") -> "Limits":
        """These limits with some replaced. `options` is what was left of a call's keywords."""
        if not options:
            return self
        known = LimitOptions.__annotations__
        if unknown := options.keys() - known:
            others = f"The options are {beside} and the limits:" if beside else "The limits are"
            raise ArgumentError(f"There is no option {min(unknown)}. {others} {', '.join(known)}.")
        return attrs.evolve(self, **options, given=self.given.union(options))
