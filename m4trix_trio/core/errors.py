"""Every error that the package raises. Each message names the thing, the cause and the remedy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:
    from .envelope import StoredEvent
    from .outcome import Outcome

LimitName = Literal["depth", "events", "tokens", "cost"]
RefusalReason = Literal["undeclared", "invalid-payload", "channel"]


class Issue(msgspec.Struct, frozen=True):
    """One thing wrong with a value, at a path such as `$.rows[2].name`."""

    path: str
    message: str
    #: The message may quote the value, or be a validator's own words.
    private: bool = False

    @property
    def public_message(self) -> str:
        """What a client or a model may be told."""
        return "that value is not allowed" if self.private else self.message

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class WiringIssue(msgspec.Struct, frozen=True):
    """One finding of the wiring check."""

    code: str
    message: str
    agent_id: str | None = None
    event: str | None = None
    channels: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


class M4trixError(Exception):
    """The base of every error here."""


class ArgumentError(M4trixError, ValueError, TypeError):
    """An argument or option has the wrong type or is out of range."""


class EventDefinitionError(ArgumentError):
    """A class cannot be an event, or is used as one without `@event`."""


class ReservedEventNameError(EventDefinitionError):
    """Only the runtime defines and publishes events whose names begin with `m4trix:`."""


class AgentDefinitionError(ArgumentError):
    """An agent's declaration is incomplete or contradicts itself."""


class AgentParamsError(ArgumentError):
    """An agent's params do not fit their type. `issues` has everything that is wrong."""

    def __init__(self, message: str, issues: Sequence[Issue] = ()) -> None:
        super().__init__(message)
        self.issues = list(issues)


class ContextFoldDefinitionError(ArgumentError):
    """A fold is incomplete or contradicts itself, or an agent reads one that it has not declared."""


class ToolDefinitionError(ArgumentError):
    """A function cannot be a tool, or an agent has two tools of one name."""


class ChannelError(ArgumentError):
    """A channel's name is malformed, taken or unknown."""


class NetworkFrozenError(M4trixError):
    """The wiring was changed after `AgentNetwork.setup` returned."""


class NetworkWiringError(M4trixError):
    """The wiring contradicts itself. `errors` has every contradiction."""

    def __init__(self, message: str, errors: Sequence[WiringIssue] = ()) -> None:
        super().__init__(message)
        self.errors = list(errors)


class EventValidationError(M4trixError, ValueError):
    """A payload was refused, and nothing was published."""

    def __init__(
        self,
        message: str,
        *,
        event_name: str = "",
        reason: RefusalReason = "invalid-payload",
        issues: Sequence[Issue] = (),
    ) -> None:
        super().__init__(message)
        self.event_name = event_name
        self.reason = reason
        self.issues = list(issues)


class EmitValidationError(EventValidationError):
    """An agent's emit was refused. It counts as the agent's error even if it is caught."""

    agent_id: str
    tool_name: str | None = None


class InvocationError(M4trixError, RuntimeError):
    """A context was used from another thread, or after its invocation returned."""


class ResourceError(M4trixError, LookupError):
    """No resource, or more than one, has the type that an agent asked for."""


class PublicError(M4trixError):
    """A base for errors whose text clients may see. If an agent raises one, its run's end has that text."""


class AgentFailedError(M4trixError):
    """Stands for the text that an agent gave to `ctx.fail`."""


class StepError(M4trixError):
    """The step `name` failed for good, with an exception whose class is called `error_name`.

    That exception is the `__cause__`, except in a rerun, which has only what was stored.
    """

    def __init__(self, message: str, name: str = "", error_name: str = "") -> None:
        super().__init__(message)
        self.name = name
        self.error_name = error_name


class DivergedError(M4trixError):
    """An agent that was run again did not repeat what is stored of its earlier attempt."""


class UnknownQuestionError(M4trixError, LookupError):
    """There is no such question, or it is not for this principal."""


class QuestionClosedError(M4trixError):
    """The question has been answered, or whoever asked it is no longer waiting."""


class ToolError(M4trixError):
    """Raise it in a tool to tell the model what went wrong. Its text is public, and the call is not retried."""


class ToolCallError(M4trixError):
    """A call of the tool `tool_name` failed. `text` is what a model may be told."""

    def __init__(
        self, message: str, tool_name: str = "", text: str = "", issues: Sequence[Issue] = (), *, expected: bool = False
    ) -> None:
        super().__init__(message)
        self.tool_name = tool_name
        self.text = text
        self.issues = list(issues)
        #: It is part of talking to a model, and nothing for the log.
        self.expected = expected


class ToolInputError(ToolCallError):
    """There is no such tool, or the arguments do not fit it."""


class ToolExecutionError(ToolCallError):
    """The tool raised `__cause__`, on its last attempt."""


class ToolOutputError(ToolCallError):
    """The tool's result does not fit its return annotation, or has no JSON form."""


class ToolTimeoutError(ToolCallError):
    """An attempt of the tool took longer than its `timeout`."""


class ConcurrencyDeadlockError(M4trixError):
    """A child run needs a permit of a `concurrency` cap, and an invocation that waits for the child holds one."""


class MissingExtraError(M4trixError, ImportError):
    """An optional dependency is not installed."""


class FoldReadError(M4trixError):
    """A fold's state could not be made from history."""


class FoldDecodeError(FoldReadError):
    """A stored `event` no longer decodes as the class that the `fold` handles."""

    def __init__(self, message: str, *, fold: str = "", event: StoredEvent | None = None) -> None:
        super().__init__(message)
        self.fold = fold
        self.event = event


class FoldCompactionError(M4trixError):
    """A fold was not compacted, and nothing was stored."""

    def __init__(
        self, message: str, *, fold: str = "", reason: Literal["unsupported", "invalid-state"] = "unsupported"
    ) -> None:
        super().__init__(message)
        self.fold = fold
        self.reason = reason


class RunLimitExceededError(M4trixError):
    """A run passed its `limit`, which was `max`."""

    def __init__(self, message: str, limit: LimitName = "events", max: float = 0) -> None:
        super().__init__(message)
        self.limit = limit
        self.max = max


class RunTimeoutError(M4trixError):
    """A run reached its `idle_timeout` or `max_duration`."""


class CrashLoopError(M4trixError):
    """A run may be what keeps taking its process down, so it was failed instead of recovered."""


class RunAbandonedError(M4trixError):
    """The run's plane stopped, or lost its lease, and the run was not started with `recover=True`."""


class ReplyTimeoutError(M4trixError):
    """A request got no reply within `timeout` seconds."""

    def __init__(self, message: str, timeout: float = 0) -> None:
        super().__init__(message)
        self.timeout = timeout


class _OutcomeError(M4trixError):
    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message)
        self.outcome = outcome

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.outcome)


class RunFailedError(_OutcomeError):
    """The run failed. `outcome` says how, and `__cause__` is the original error."""


class RunCancelledError(_OutcomeError):
    """The run was cancelled. `outcome.reason` says why."""


class NoResultError(M4trixError, LookupError):
    """The run completed, but not with the event that was asked for."""


class RunEndedError(M4trixError):
    """The run ended before a publish was stored or a reply came."""


class UnknownRunError(M4trixError, LookupError):
    """This principal has no such run in this context."""


class RunUnavailableError(M4trixError):
    """The run existed, but this plane cannot give the rest of it."""


class RunHandedOverError(M4trixError):
    """The run has not ended, but has left this plane for another to recover. Attach to it there."""


class DuplicateRunError(M4trixError):
    """The context has already used this run id."""


class ContextBusyError(M4trixError):
    """The context has a live run, and `on_busy` is `"reject"`."""


class ContextExpiredError(M4trixError):
    """The in-memory store dropped this context, or it was deleted under a recoverable run, so history is missing."""


class TooManyRunsError(M4trixError):
    """A bridge is at its `max_runs`, or if `per_user` is true, this user is at `max_runs_per_user`."""

    def __init__(self, message: str, *, per_user: bool = False) -> None:
        super().__init__(message)
        self.per_user = per_user


class AuthError(M4trixError):
    """Raise it in `auth` to refuse a request with this status. The client is told the message."""

    def __init__(self, status: int = 401, message: str = "Unauthorized") -> None:
        if type(status) is not int or not 400 <= status <= 599:
            raise ArgumentError(f"AuthError takes a status from 400 to 599 and then a message, not {status!r}.")
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


class PlaneClosedError(M4trixError):
    """The plane is closing or closed, and takes no new work."""


class SubscriberOverflowError(M4trixError):
    """A reader fell too far behind to be given every event."""


class ReaderBusyError(M4trixError, RuntimeError):
    """Two tasks waited on one stream or subscription at once."""


class FencedError(M4trixError):
    """The context does not end where the writer expected: someone else has appended."""


class SessionExistsError(M4trixError):
    """A session was to be created in a context that has events."""


class UnknownSessionError(M4trixError, LookupError):
    """A session was to be resumed in a context that has no events."""


class SessionClosedError(M4trixError):
    """A session was used after its block."""


class StoreError(M4trixError):
    """A store could not be opened, read or written."""


class StoreFormatError(StoreError):
    """What a store was to open is of a newer version, of another program, or damaged. It was left untouched."""


class TransportError(M4trixError):
    """A transport could not be opened, or could not give a reader every event of other planes."""


class StoreTimeoutError(StoreError):
    """The store did not answer within `store_timeout`."""
