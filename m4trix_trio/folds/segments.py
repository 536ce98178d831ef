"""A fold whose state is a summary and a list of segments, for model input."""

from collections.abc import Callable
from typing import Any, Generic, Literal

import msgspec
from typing_extensions import TypeForm, TypeVar

from ..core import checks
from ..core.envelope import Envelope
from ..core.errors import ContextFoldDefinitionError
from .copying import copied
from .fold import Fold, OnUndecodable, Report, Scope, checked_type

D = TypeVar("D")
E = TypeVar("E")
U = TypeVar("U", default=None)


class Segment(msgspec.Struct, Generic[D], frozen=True):
    """What must stay together, such as a model step with its tool results."""

    id: str
    data: D


class SegmentedState(msgspec.Struct, Generic[D, U], frozen=True):
    """The `segments`, oldest first, and the `summary` of those that were compacted away."""

    summary: U | None = None
    segments: tuple[Segment[D], ...] = ()


class _Working:
    """A state that grows in constant time for each event."""

    def __init__(self, state: SegmentedState[Any, Any]) -> None:
        self.segments = list(state.segments)
        #: Where the newest segment of each id is. Empty until an event attaches.
        self.newest: dict[str, int] = {}
        self.summary = state.summary
        #: The segments as a tuple, until they change.
        self.frozen: tuple[Segment[Any], ...] | None = tuple(state.segments)

    def index(self) -> dict[str, int]:
        self.newest = {segment.id: index for index, segment in enumerate(self.segments)}
        return self.newest

    def state(self) -> SegmentedState[Any, Any]:
        if self.frozen is None:
            self.frozen = tuple(self.segments)
        return SegmentedState(self.summary, self.frozen)


class SegmentedFold(Fold[SegmentedState[D, U]]):
    """A fold of segments whose data has the type `data`, with a summary of the type `summary`."""

    def __init__(
        self,
        name: str,
        *,
        data: TypeForm[D],
        summary: TypeForm[U] | None = None,
        scope: Scope = "context",
        version: int = 1,
        on_undecodable: OnUndecodable = "raise",
    ) -> None:
        generic: Any = SegmentedState
        state_type = generic[checked_type("data", data), checked_type("summary", summary)]
        super().__init__(name, state_type, scope, version, on_undecodable)
        self.has_summary = summary is not None

    def open(
        self, event_type: TypeForm[E]
    ) -> Callable[[Callable[[Envelope[E]], Segment[D] | D | None]], Callable[[Envelope[E]], Segment[D] | D | None]]:
        """Add the handler `(envelope) -> Segment` of an event that begins a segment.

        Bare data takes the event's id as its own. None adds nothing.
        """

        def add(handler: Callable[[Envelope[E]], Any]) -> Callable[[Envelope[E]], Any]:
            def step(working: _Working, envelope: Envelope[E], report: Report) -> _Working:
                if (opened := handler(envelope)) is not None:
                    segment = opened if isinstance(opened, Segment) else Segment(envelope.event_id, opened)
                    if not isinstance(segment.id, str):
                        raise checks.refuse("A segment's id", "a string", type(segment.id))
                    if working.newest:
                        working.newest[segment.id] = len(working.segments)
                    working.segments.append(segment)
                    working.frozen = None
                return working

            self._add(event_type, handler, step)
            return handler

        return add

    def attach(
        self,
        event_type: TypeForm[E],
        *,
        to: Callable[[Envelope[E]], str],
        on_missing: Literal["report", "ignore"] = "report",
    ) -> Callable[[Callable[[D, Envelope[E]], D]], Callable[[D, Envelope[E]], D]]:
        """Add the handler `(data, envelope) -> data` that updates the newest segment whose id `to` gives.

        If there is no such segment the event is skipped, with a warning unless `on_missing` is "ignore".
        """
        checks.plain_function("to", to)
        checks.choice("on_missing", on_missing, ("report", "ignore"))

        def add(handler: Callable[[D, Envelope[E]], D]) -> Callable[[D, Envelope[E]], D]:
            def step(working: _Working, envelope: Envelope[E], report: Report) -> _Working:
                if (index := (working.newest or working.index()).get(to(envelope))) is not None:
                    segment = working.segments[index]
                    if (data := handler(segment.data, envelope)) is None:
                        raise ContextFoldDefinitionError("The handler returned None. Return the segment's data.")
                    working.segments[index], working.frozen = Segment(segment.id, data), None
                elif on_missing == "report":
                    report(envelope, "missing-segment", "no segment has the id that it attaches to")
                return working

            self._add(event_type, handler, step)
            return handler

        return add

    def on(
        self, event_type: TypeForm[E]
    ) -> Callable[
        [Callable[[SegmentedState[D, U], Envelope[E]], SegmentedState[D, U]]],
        Callable[[SegmentedState[D, U], Envelope[E]], SegmentedState[D, U]],
    ]:
        """Add the handler `(state, envelope) -> state` of an event. It costs time in proportion to the segments."""

        def add(handler: Callable[..., SegmentedState[D, U]]) -> Callable[..., SegmentedState[D, U]]:
            def step(working: _Working, envelope: Envelope[E], report: Report) -> _Working:
                if not isinstance(state := handler(working.state(), envelope), SegmentedState):
                    raise ContextFoldDefinitionError("The handler must return a SegmentedState.")
                if state.segments is not working.frozen:
                    return _Working(state)
                working.summary = state.summary
                return working

            self._add(event_type, handler, step)
            return handler

        return add

    def begin(self) -> _Working:
        return _Working(SegmentedState())

    def resume(self, state: SegmentedState[D, U]) -> _Working:
        return _Working(state)

    def snapshot(self, working: _Working) -> SegmentedState[D, U]:
        state = working.state()
        if self._shared:
            return state
        data = copied([segment.data for segment in state.segments])
        return SegmentedState(copied(state.summary), tuple(map(Segment, (each.id for each in state.segments), data)))
