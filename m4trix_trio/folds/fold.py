"""Folds: pure functions from history to a state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

from typing_extensions import TypeForm

from ..core import checks
from ..core.codec import MAX_EVENT_BYTES, Codec
from ..core.envelope import Envelope, StoredEvent
from ..core.errors import ContextFoldDefinitionError, EventValidationError, FoldDecodeError
from ..core.events import EventSpec, members, spec_of
from ..core.sequence import EventSequence
from ..observe.log import DEFAULT_LOGGER, Log
from .copying import copied, is_immutable

S = TypeVar("S")
E = TypeVar("E")

Scope = Literal["context", "run"]
OnUndecodable = Literal["raise", "skip"]

SkipReason = Literal["decode", "checkpoint", "missing-segment"]

#: Tells of an event that a fold left out, and why: as a metric's attribute, and in words.
Report = Callable[[StoredEvent | Envelope[Any], SkipReason, str], None]
#: Folds one event into a working state, and returns that or its successor.
Step = Callable[[Any, Envelope[Any], Report], Any]


def checked_type(name: str, declared: Any) -> Any:
    if (
        declared is None
        or isinstance(declared, type)
        or type(declared).__module__ in ("types", "typing", "typing_extensions")
    ):
        return declared
    raise checks.refuse(name, "a type, such as tuple[str, ...]", declared)


class Fold(ABC, Generic[S]):
    """What `ContextFold` and `SegmentedFold` share.

    Events are folded into a working state, which only one read has at a time. Readers get `snapshot` of it.
    """

    def __init__(self, name: str, state_type: Any, scope: Scope, version: int, on_undecodable: OnUndecodable) -> None:
        self.name = checks.label("A fold's name", name)
        self.state_type = state_type
        self.scope = checks.choice("scope", scope, ("context", "run"))
        if type(version) is not int or version < 1:
            raise checks.refuse("version", "a whole number of at least 1", version)
        self.version = version
        self.on_undecodable = checks.choice("on_undecodable", on_undecodable, ("raise", "skip"))
        #: The events that it folds, by name.
        self.specs: dict[str, EventSpec] = {}
        self._steps: dict[str, Step] = {}
        self._in_use = False

    @abstractmethod
    def begin(self) -> Any:
        """The working state before any event."""

    @abstractmethod
    def resume(self, state: S) -> Any:
        """The working state that goes on from this one, which nobody else has."""

    @abstractmethod
    def snapshot(self, working: Any) -> S:
        """The state, in a form that later events cannot change and that one reader may keep."""

    def apply_all(self, events: Iterable[object]) -> S:
        """Fold envelopes, stored events or bare payloads from the initial state. Checkpoints are passed over."""
        working, sequence = self.begin(), EventSequence(self.specs)
        for event in events:
            if isinstance(event, Envelope | StoredEvent):
                sequence.note(event)
            elif (spec := spec_of(type(event))).transient:
                continue
            else:
                event = sequence.add(spec.name, spec.codec.encode(event, MAX_EVENT_BYTES))
            if event.name in self.specs and not self.specs[event.name].transient:
                stored = event.to_stored(()) if isinstance(event, Envelope) else event
                working = self.apply(working, stored, self._report_to_default_logger)
        return self.snapshot(working)

    def apply(self, working: Any, event: StoredEvent, report: Report) -> Any:
        """Fold one event that it has a handler for. If this raises, the working state is spoilt."""
        try:
            envelope = event.to_envelope(self.specs[event.name])
        except EventValidationError as error:
            if self.on_undecodable == "skip":
                paths = ", ".join(issue.path for issue in error.issues) or "$"
                report(event, "decode", f"it no longer decodes, at {paths}")
                return working
            raise FoldDecodeError(
                f'Fold "{self.name}" cannot decode the stored event {event.event_id!r}. {error} Give its @event '
                'an upgrade= function, or give the fold on_undecodable="skip".',
                fold=self.name,
                event=event,
            ) from error
        try:
            return self._steps[event.name](working, envelope, report)
        except Exception as error:
            error.add_note(f'Raised by fold "{self.name}", for the "{event.name}" event {event.event_id!r}.')
            raise

    @property
    def can_compact(self) -> bool:
        """Whether it is context-scoped and has a state type."""
        return self.scope == "context" and self.state_type is not None

    @cached_property
    def codec(self) -> Codec:
        """Encodes and decodes the state of its checkpoints."""
        return Codec(self.state_type, f"the state of {self.name}", secrets="refuse")

    @cached_property
    def _shared(self) -> bool:
        """Whether readers may share one state."""
        return self.state_type is not None and is_immutable(self.state_type)

    def put_in_use(self) -> None:
        """An agent has declared it. A handler added later would leave cached states stale."""
        if not self.specs:
            raise ContextFoldDefinitionError(f'Fold "{self.name}" has no handler. Add one before an agent declares it.')
        self._in_use = True

    def left_out(self, event: StoredEvent | Envelope[Any], why: str) -> str:
        """The warning for an event that a read skipped."""
        return f'Fold "{self.name}" skipped the "{event.name}" event {event.event_id!r}: {why}.'

    def _report_to_default_logger(self, event: StoredEvent | Envelope[Any], reason: SkipReason, why: str) -> None:
        Log(DEFAULT_LOGGER).warning(self.left_out(event, why))

    def _add(self, event_type: object, handler: Callable[..., object], step: Step) -> None:
        checks.plain_function("A fold's handler", handler)
        if self._in_use:
            raise ContextFoldDefinitionError(f'An agent has declared fold "{self.name}". Add its handlers before that.')
        for spec in map(spec_of, members(event_type)):
            if spec.name in self.specs:
                raise ContextFoldDefinitionError(f'Fold "{self.name}" has two handlers for "{spec.name}". Join them.')
            self.specs[spec.name], self._steps[spec.name] = spec, step

    def __repr__(self) -> str:
        return f'<{type(self).__name__} "{self.name}", version {self.version}>'


class ContextFold(Fold[S]):
    """A state that follows from the events of a context, or with `scope="run"` of a run.

    `initial` makes the first state. Declare the `state` type to compact it, or to share it among readers
    if it is immutable. Raise `version` when the state's meaning changes, and older checkpoints are passed over.
    """

    def __init__(
        self,
        name: str,
        *,
        initial: Callable[[], S],
        state: TypeForm[S] | None = None,
        scope: Scope = "context",
        version: int = 1,
        on_undecodable: OnUndecodable = "raise",
    ) -> None:
        super().__init__(name, checked_type("state", state), scope, version, on_undecodable)
        self._initial = checks.plain_function("initial", initial)

    def on(self, event_type: TypeForm[E]) -> Callable[[Callable[[S, Envelope[E]], S]], Callable[[S, Envelope[E]], S]]:
        """Add the handler `(state, envelope) -> state` of an event. It may change the state that it is given."""

        def add(handler: Callable[[S, Envelope[E]], S]) -> Callable[[S, Envelope[E]], S]:
            def step(state: S, envelope: Envelope[E], report: Report) -> S:
                if (result := handler(state, envelope)) is None and state is not None and not self._may_be_none:
                    raise ContextFoldDefinitionError("The handler returned None. Return the state, even if unchanged.")
                return result

            self._add(event_type, handler, step)
            return handler

        return add

    def begin(self) -> S:
        return copied(self._initial())

    def resume(self, state: S) -> S:
        return state

    def snapshot(self, working: S) -> S:
        # A list where a tuple is declared is the one slip that is cheap to notice.
        return working if self._shared and not isinstance(working, list | dict | set) else copied(working)

    @cached_property
    def _may_be_none(self) -> bool:
        if self.state_type is None:
            cls: Any = type(self._initial())
            return is_immutable(cls)  # a handler that changes a state in place may forget to return it
        return any(member in (type(None), Any, object) for member in members(self.state_type))
