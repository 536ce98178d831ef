"""What a store keeps about each run, beside its events, and how that is asked for."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Literal, Self, get_args

import attrs
import msgspec

from ..core import checks
from ..core.envelope import StoredEvent
from ..core.lifecycle import RUN_END_NAMES, FailureKind
from ..core.usage import Usage

if TYPE_CHECKING:
    from .interface import StoreKey

RunStatus = Literal["running", "waiting", "completed", "failed", "cancelled"]
STATUSES: tuple[RunStatus, ...] = get_args(RunStatus)
UNFINISHED = "running", "waiting"
PAGE_RUNS = 200

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class RunSummary(msgspec.Struct, frozen=True, gc=False):
    """What a run says of itself. The store adds its ids and times."""

    status: RunStatus
    kind: FailureKind | None = None
    parent_id: str | None = None
    usage: Usage | None = None
    own_usage: Usage | None = None
    #: The private cause of a failure, with its traceback.
    error: str | None = None


class _Failure(msgspec.Struct):
    kind: FailureKind | None = None


class _End(msgspec.Struct):
    """What is needed of the payload of any run-end event."""

    error: _Failure | None = None
    usage: Usage | None = None


@attrs.frozen(kw_only=True)
class RunInfo:
    """One run, as `plane.runs` lists it. Its times are in UTC."""

    id: str
    context_id: str
    principal_id: str | None
    #: The id of the run that started it, if it is a child.
    parent_id: str | None
    status: RunStatus
    #: What made a failed run fail.
    kind: FailureKind | None
    started_at: datetime
    ended_at: datetime | None
    #: With that of its children. All zeros if nothing was reported.
    usage: Usage
    #: Without that of its children, so that a sum over runs counts everything once.
    own_usage: Usage
    #: The private cause of a failure, with its traceback. It is for operators, and never for clients.
    error: str | None = attrs.field(repr=False)

    @classmethod
    def of(cls, key: "StoreKey", first: StoredEvent, last: StoredEvent, summary: RunSummary | None = None) -> Self:
        """For a store's `list_runs`: from a run's first and last events, and what `note_run` was last told, if any."""
        summary = summary or RunSummary("running")
        if last.name in RUN_END_NAMES:
            end, status = msgspec.json.decode(last.data, type=_End), last.name.rpartition(".")[2]
            kind = None if end.error is None else end.error.kind
            summary = msgspec.structs.replace(summary, status=status, kind=kind, usage=end.usage)
        ended = None if summary.status in UNFINISHED else time_of(last)
        return cls._from_summary(key, first.stamp.run_id, time_of(first), ended, summary)

    @classmethod
    def _from_summary(cls, key: "StoreKey", id: str, started: int, ended: int | None, summary: RunSummary) -> Self:
        return cls(
            id=id,
            context_id=key.context_id,
            principal_id=key.principal_id,
            parent_id=summary.parent_id,
            status=summary.status,
            kind=summary.kind,
            started_at=_EPOCH + started * _MICROSECOND,
            ended_at=None if ended is None else _EPOCH + ended * _MICROSECOND,
            usage=Usage().merged(summary.usage),  # a copy, since `by_model` can be changed
            own_usage=Usage().merged(summary.own_usage),
            error=summary.error,
        )


def _statuses(given: str | Collection[str]) -> tuple[RunStatus, ...]:
    several = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    wanted = {checks.choice("status", each, STATUSES) for each in several}
    return tuple(status for status in STATUSES if status in wanted)


def _context_id(given: str | None) -> str | None:
    return None if given is None else checks.identifier("context_id", given)


def _moment(given: datetime | timedelta | None) -> datetime | None:
    if isinstance(given, timedelta):
        now = datetime.now(UTC)
        if given >= timedelta(0):
            return now - min(given, now - _EPOCH)
    elif given is None or (isinstance(given, datetime) and given.utcoffset() is not None):
        return given
    raise checks.refuse("since", "a datetime with a time zone, or a timedelta that says how long ago", given)


@attrs.frozen(kw_only=True)
class RunQuery:
    """Which runs a store is to list. A field that is None takes all."""

    statuses: tuple[RunStatus, ...] = attrs.field(default=STATUSES, converter=_statuses)
    namespace: str | None = None
    context_id: str | None = attrs.field(default=None, converter=_context_id)
    #: The earliest start.
    since: datetime | None = attrs.field(default=None, converter=_moment)
    #: Whether child runs are listed too.
    children: bool = False

    @property
    def since_microseconds(self) -> int:
        """`since`, counted from the epoch."""
        return 0 if self.since is None else (self.since - _EPOCH) // _MICROSECOND


@attrs.frozen
class RunPage:
    """Some runs, newest first."""

    runs: list[RunInfo]
    #: Pass it as `before` for the older page. None when there is none.
    cursor: str | None = None


def time_of(event: StoredEvent) -> int:
    """In microseconds since the epoch."""
    return int(event.time * 1_000_000) or event.stamp.ts * 1000


def run_cursor(started: int, context: int, run_id: str) -> str:
    """Our stores list runs in the order of these three, of which `context` is the store's own number for it."""
    return f"{started}:{context}:{run_id}"


def read_run_cursor(before: str | None, limit: int) -> tuple[int, int, str]:
    """Check the arguments of `list_runs`, and return the place that the page comes before."""
    if type(limit) is not int or limit < 1:
        raise checks.refuse("limit", "a whole number of at least 1", limit)
    if before is None:
        return 2**62, 0, ""
    parts = before.split(":", 2) if isinstance(before, str) else []
    if len(parts) < 3 or not all(part.isdecimal() and len(part) < 19 for part in parts[:2]):
        raise checks.refuse("before", "the cursor of a page of runs", before)
    return int(parts[0]), int(parts[1]), parts[2]
