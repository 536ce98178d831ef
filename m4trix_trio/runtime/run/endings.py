"""Each way that a run can end: what clients are told, and the error that stays with the caller."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ...core import checks
from ...core.codec import public_path
from ...core.envelope import Envelope
from ...core.errors import (
    ContextBusyError,
    ContextExpiredError,
    CrashLoopError,
    DivergedError,
    DuplicateRunError,
    EmitValidationError,
    LimitName,
    PublicError,
    RunAbandonedError,
    RunEndedError,
    RunHandedOverError,
    RunLimitExceededError,
    RunTimeoutError,
)
from ...core.lifecycle import ErrorInfo, FailureKind, RunCancelled, RunCompleted, RunEnd, RunFailed

#: Answers of the store to a run's first write, which mean that the run never took place.
REFUSED_STARTS = (DuplicateRunError, ContextExpiredError, ContextBusyError)

_OPTIONS = {"depth": "max_depth", "events": "max_events", "tokens": "max_tokens", "cost": "max_cost_usd"}


class Ending(msgspec.Struct, frozen=True):
    #: The payload of the run-end event, which is public.
    payload: RunEnd
    #: The cause of a failure, which is private.
    error: Exception | None = None
    #: The terminal event, if one completed the run.
    event: Envelope[Any] | None = None

    @property
    def completes(self) -> bool:
        return type(self.payload) is RunCompleted

    @property
    def is_urgent(self) -> bool:
        """After a cancellation or a timeout, all of the run's remaining writes share one `store_timeout` (G4)."""
        return type(self.payload) is RunCancelled or type(self.error) is RunTimeoutError


def terminal_event(envelope: Envelope[Any]) -> Ending:
    return Ending(RunCompleted("terminal-event", event=envelope.name), event=envelope)


def completed_by(agent_id: str) -> Ending:
    return Ending(RunCompleted("agent", agent_id=agent_id))


def cancelled(reason: str) -> Ending:
    return Ending(RunCancelled(reason))


def ended_error(run_id: str) -> RunEndedError:
    return RunEndedError(f"Run {run_id!r} has ended. Start a new run in its context to go on.")


def left_error(run_id: str) -> RunHandedOverError:
    message = f"Run {run_id!r} has left this plane, and goes on in one that recovers it. Attach to it there."
    return RunHandedOverError(message)


def crash_loop(times: int) -> Ending:
    message = f"Its process died {times} times in the middle of the same work, so it is not run again."
    return _public_failure(CrashLoopError(message), "crash-loop")


def diverged(agent_id: str, how: str) -> Ending:
    message = (
        f'Agent "{agent_id}" was run again, and did not repeat its earlier attempt: {how}. '
        "Put side effects, and whatever can vary, in ctx.step."
    )
    return _public_failure(DivergedError(message), "diverged", agent_id)


def abandoned() -> Ending:
    message = "Its plane stopped, or was not heard from for a whole lease. Use recover=True to have such runs go on."
    return _public_failure(RunAbandonedError(message), "abandoned")


def public_info(error: Exception) -> ErrorInfo:
    """An agent's exception without its text, which may hold anything, unless its class says that it is public."""
    while isinstance(error, ExceptionGroup) and error.subgroup(PublicError) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, PublicError):
        return ErrorInfo(type(error).__name__, checks.encodable(str(error)))
    if not isinstance(error, EmitValidationError):
        return ErrorInfo(type(error).__name__, "An agent failed with an unexpected error.")
    problem = f"is not valid at {', '.join(map(public_path, error.issues))}" if error.issues else "is not declared"
    return ErrorInfo(type(error).__name__, checks.encodable(f'The emitted event "{error.event_name}" {problem}.'))


def agent_error(error: Exception, agent_id: str | None) -> Ending:
    info = public_info(error)
    return Ending(RunFailed(ErrorInfo(info.name, info.message, "agent-error"), agent_id), error)


def invalid_emit(error: EmitValidationError) -> Ending:
    info = public_info(error)
    return Ending(
        RunFailed(ErrorInfo(info.name, info.message, "invalid-emit", error.event_name), error.agent_id), error
    )


def failed_by(agent_id: str, error: Exception) -> Ending:
    return _public_failure(error, "agent-error", agent_id)


def limit_exceeded(limit: LimitName, maximum: float, agent_id: str | None, event: str | None = None) -> Ending:
    option = _OPTIONS[limit]
    message = (
        f'"{event}" would pass {option}={maximum}. Look for agents that trigger each other, or raise {option}.'
        if event
        else f"The usage that agents reported passed {option}={maximum}. Use less, or raise {option}."
    )
    error = RunLimitExceededError(message, limit, maximum)
    info = ErrorInfo(type(error).__name__, message, "limit-exceeded", limit=limit, max=maximum)
    return Ending(RunFailed(info, agent_id), error)


def idle_timeout(seconds: float, last_event: str, lacks: Sequence[str]) -> Ending:
    message = (
        f'The run was idle for {seconds:g} s. Its last event was "{last_event}", and nothing ended the run. '
    ) + " ".join(lacks or ["Declare a terminal event with ends_on, call ctx.complete(), or raise idle_timeout."])
    return _public_failure(RunTimeoutError(message), "idle-timeout")


def max_duration(seconds: float) -> Ending:
    message = f"The run was still going after {seconds:g} s. Shorten its work, or raise max_duration."
    return _public_failure(RunTimeoutError(message), "max-duration")


def store_error(error: Exception) -> Ending:
    info = ErrorInfo("NetworkStoreError", "The run's events could not be stored.", "store-error")
    return Ending(RunFailed(info), error)


def _public_failure(error: Exception, kind: FailureKind, agent_id: str | None = None) -> Ending:
    return Ending(RunFailed(ErrorInfo(type(error).__name__, checks.encodable(str(error)), kind), agent_id), error)
