"""How a run ended."""

from typing import Any, Literal, TypeVar

import msgspec
from typing_extensions import TypeForm

from .envelope import Envelope, StoredEvent
from .errors import LimitName, NoResultError, RunCancelledError, RunFailedError
from .events import listed, specs_by_name
from .lifecycle import FailureKind, RunCancelled, RunCompleted, RunEnd, RunFailed
from .usage import Usage

T = TypeVar("T")


class Outcome(msgspec.Struct, frozen=True):
    """How a run ended. `end` is the payload of its run-end event.

    `error` is the original exception of a failed run. It is not stored, so it is None in the
    outcome of a run that was read back from history.
    """

    run_id: str
    context_id: str
    end: RunEnd
    error: BaseException | None = None
    _event: Envelope[Any] | None = None
    #: The run-end event as readers got it. None if the run never admitted its start event.
    end_event: StoredEvent | None = None
    #: Whether the store acknowledged none of the run's events, so that an empty history is no sign of a deletion.
    _stored_nothing: bool = False

    @property
    def status(self) -> Literal["completed", "failed", "cancelled"]:
        """Which of the three endings it was."""
        if isinstance(self.end, RunCompleted):
            return "completed"
        return "failed" if isinstance(self.end, RunFailed) else "cancelled"

    @property
    def kind(self) -> FailureKind | None:
        """What made a failed run fail."""
        return self.end.error.kind if isinstance(self.end, RunFailed) else None

    @property
    def limit(self) -> LimitName | None:
        """Which limit a run passed."""
        return self.end.error.limit if isinstance(self.end, RunFailed) else None

    @property
    def reason(self) -> str | None:
        """Why a run completed or was cancelled."""
        return None if isinstance(self.end, RunFailed) else self.end.reason

    @property
    def usage(self) -> Usage:
        """What the run's agents reported; all zeros if they reported nothing."""
        usage = self.end.usage or Usage()
        return msgspec.structs.replace(usage, by_model=dict(usage.by_model))

    @property
    def event(self) -> Envelope[Any] | None:
        """The terminal event, if one completed the run."""
        return self._event and self._event.copy()

    def raise_for_status(self) -> None:
        """Raise `RunFailedError` or `RunCancelledError` unless the run completed."""
        if isinstance(self.end, RunFailed):
            raise RunFailedError(self._describe_failure(self.end), self) from self.error
        if isinstance(self.end, RunCancelled):
            raise RunCancelledError(f"Run {self.run_id!r} was cancelled: {self.end.reason!r}.", self)

    def result(self, event_type: TypeForm[T]) -> T:
        """Return the terminal event's payload, which must be of this type or union."""
        expected = specs_by_name(event_type)
        if self._event is not None and (spec := expected.get(self._event.name)):
            payload: T = self._event.copy(spec).payload
            return payload
        self.raise_for_status()
        how = f'with "{self._event.name}"' if self._event else "without a terminal event at hand"
        raise NoResultError(
            f"Run {self.run_id!r} completed {how}, not with {listed(expected.values())}. Look at outcome.event first."
        )

    def _describe_failure(self, end: RunFailed) -> str:
        where = f' in agent "{end.agent_id}"' if end.agent_id else ""
        cause = end.error.message if self.error is None else f"{type(self.error).__name__}: {self.error}"
        return f"Run {self.run_id!r} failed with {end.error.kind}{where}. {cause}"

    def __repr__(self) -> str:
        return f"<Outcome of run {self.run_id!r}: {self.status}, {self.kind or self.reason}>"
