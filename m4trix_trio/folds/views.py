"""Fitting a fold's state into a token budget."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import attrs

from ..core import checks
from ..core.codec import to_json
from ..core.errors import ArgumentError
from .fold import Fold
from .segments import Segment, SegmentedFold, SegmentedState

S = TypeVar("S")


def estimate_tokens(value: object) -> int:
    """A quarter of the bytes of the value's JSON, rounded up."""
    return (len(to_json(value)) + 3) // 4


class Budget:
    """What a strategy gets beside the state: the `limit`, and a way to count that never counts a segment twice."""

    def __init__(self, limit: float, count: Callable[[Any], float], measure: Callable[[Any], float] | None) -> None:
        self.limit = limit
        self._count = count
        self._measure = measure
        #: By identity. Each value is kept, so that its id cannot be used again.
        self._counted: dict[int, tuple[object, float]] = {}

    def count(self, segment: Segment[Any]) -> float:
        """The tokens of one segment."""
        return self._once(segment, segment.data)

    def measure(self, state: Any) -> float:
        """The tokens of a whole state."""
        if self._measure is not None:
            return _checked(self._measure(state))
        summary = 0 if state.summary is None else self._once(state.summary, state.summary)
        return summary + sum(map(self.count, state.segments))

    def _once(self, identity: object, value: object) -> float:
        if (known := self._counted.get(id(identity))) is None:
            known = self._counted[id(identity)] = identity, _checked(self._count(value))
        return known[1]


def _checked(tokens: float) -> float:
    return tokens if type(tokens) is int and tokens >= 0 else checks.amount("A count", tokens, unit="tokens", zero=True)


#: Returns a smaller state, and does not change the one that it is given.
Strategy = Callable[[Any, Budget], Any]


@attrs.frozen
class ViewResult(Generic[S]):
    """What of a state fits, as far as the strategies could make it."""

    state: S
    tokens: float
    budget: float
    #: How many segments were left out.
    dropped: int

    @property
    def over_budget(self) -> bool:
        """Whether it is still too large after every strategy."""
        return self.tokens > self.budget

    @property
    def fits(self) -> bool:
        """Within the budget, with nothing dropped."""
        return not self.over_budget and not self.dropped


class ContextView(Generic[S]):
    """A pure function of a fold's state and a budget, which runs its strategies in order while over that budget.

    For a segmented fold, `count` gives the tokens of a segment's data or of the summary. For a plain fold,
    `measure` gives those of the whole state. Both default to a quarter of the JSON length.
    """

    def __init__(
        self,
        fold: Fold[S],
        *,
        strategies: Iterable[Strategy] = (),
        count: Callable[[Any], float] | None = None,
        measure: Callable[[S], float] | None = None,
    ) -> None:
        if not isinstance(fold, Fold):
            raise checks.refuse("A view's fold", "a ContextFold or a SegmentedFold", fold)
        self.fold = fold
        self._segmented = isinstance(fold, SegmentedFold)
        if (measure if self._segmented else count) is not None:
            raise ArgumentError("A view of a segmented fold takes count=, and one of a plain fold takes measure=.")
        self._strategies = [checks.plain_function("A strategy", strategy) for strategy in strategies]
        self._count = checks.plain_function("count", count or estimate_tokens)
        self._measure = None if self._segmented else checks.plain_function("measure", measure or estimate_tokens)

    def __call__(self, state: S, budget: float) -> ViewResult[S]:
        """Return what of the state fits in `budget` tokens. The state itself is not changed."""
        return self.fit(state, self.new_budget(budget))

    def new_budget(self, limit: float) -> Budget:
        """A budget of `limit` tokens that counts as this view does."""
        return Budget(checks.amount("budget", limit, unit="tokens", zero=True), self._count, self._measure)

    def fit(self, state: S, budget: Budget) -> ViewResult[S]:
        """Run the strategies in order, while the state is over the budget."""
        before, tokens = self._segments_in(state), budget.measure(state)
        for strategy in self._strategies:
            if tokens <= budget.limit:
                break
            if (state := strategy(state, budget)) is None:
                raise ArgumentError("A strategy returned None, where strategies return the smaller state.")
            self._segments_in(state)
            tokens = budget.measure(state)
        return ViewResult(state, tokens, budget.limit, max(0, before - self._segments_in(state)))

    def _segments_in(self, state: object) -> int:
        if not self._segmented:
            return 0
        if not isinstance(state, SegmentedState):
            raise checks.refuse(
                "What a view is given, and what its strategies return,", "the fold's state", type(state)
            )
        return len(state.segments)
