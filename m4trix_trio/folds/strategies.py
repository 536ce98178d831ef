"""Ways to make a segmented state smaller. Any function `(state, budget) -> state` is a strategy.

`newest` and `from_newest` keep a tail of the segments. As a `keep_from`, they say which tail must stay.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ..core import checks
from .copying import copied
from .segments import Segment, SegmentedState
from .views import Budget, Strategy

__all__ = ["Budget", "Strategy", "drop_oldest", "elide", "from_newest", "newest"]

State = SegmentedState[Any, Any]


def newest(n: int) -> Strategy:
    """Keep the newest `n` segments."""
    checks.count("n", n, least=0)
    return lambda state, budget: _from(state, int(max(0, len(_segments(state)) - n)))


def from_newest(kind: type | str | Callable[[Any], object]) -> Strategy:
    """Keep the newest segment of this kind and all after it, or everything if there is none.

    `kind` is the data's class, the value of its `kind` field or its Struct tag, or a predicate on the data.
    """
    if not isinstance(kind, str):
        checks.plain_function("kind", kind)

    def matches(data: Any) -> object:
        if isinstance(kind, str):
            tag = getattr(getattr(data, "__struct_config__", None), "tag", None)
            return kind in (tag, data.get("kind") if isinstance(data, Mapping) else getattr(data, "kind", None))
        return isinstance(data, kind) if isinstance(kind, type) else kind(data)

    def keep(state: State, budget: Budget) -> State:
        segments = _segments(state)
        return _from(state, next((at for at in reversed(range(len(segments))) if matches(segments[at].data)), 0))

    return keep


def drop_oldest(keep_from: Strategy | None = None) -> Strategy:
    """Drop the oldest segments until the state fits, but none that `keep_from` keeps: by default the newest."""
    if keep_from is not None:
        checks.plain_function("keep_from", keep_from)

    def drop(state: State, budget: Budget) -> State:
        most, tokens, dropped = droppable(state, budget, keep_from), budget.measure(state), 0
        while dropped < most and tokens > budget.limit:
            tokens -= budget.count(state.segments[dropped])
            dropped += 1
        return _from(state, dropped)

    return drop


def elide(keep_newest: int, map: Callable[[Any], Any], where: Callable[[Any], object] | None = None) -> Strategy:
    """Replace the data of older segments with `map(data)`, in all but the newest few, if `where(data)` holds."""
    checks.count("keep_newest", keep_newest, least=0)
    checks.plain_function("map", map)
    if where is not None:
        checks.plain_function("where", where)

    def shorten(state: State, budget: Budget) -> State:
        segments = list(_segments(state))
        for at, segment in enumerate(segments[: int(max(0, len(segments) - keep_newest))]):
            if (where is None or where(segment.data)) and (data := map(copied(segment.data))) is not segment.data:
                segments[at] = Segment(segment.id, data)
        return SegmentedState(state.summary, tuple(segments))

    return shorten


def droppable(state: State, budget: Budget, keep_from: Strategy | None) -> int:
    """How many of the oldest segments lie before the tail that must stay."""
    return len(_segments(state)) - len(_segments((keep_from or newest(1))(state, budget)))


def _segments(state: object) -> tuple[Segment[Any], ...]:
    if not isinstance(state, SegmentedState):
        raise checks.refuse("The state for this strategy", "that of a SegmentedFold", type(state))
    return state.segments


def _from(state: State, index: int) -> State:
    return SegmentedState(state.summary, state.segments[index:])
