"""Requests that are refused, and what the client is told. None of it is private."""

from collections.abc import Iterable, Mapping

import msgspec

from m4trix_trio import (
    AuthError,
    ContextBusyError,
    ContextExpiredError,
    DuplicateRunError,
    EventValidationError,
    Issue,
    PlaneClosedError,
    QuestionClosedError,
    RunCancelledError,
    RunEndedError,
    RunFailedError,
    RunHandedOverError,
    RunLimitExceededError,
    RunUnavailableError,
    StoreError,
    TooManyRunsError,
    TransportError,
    UnknownQuestionError,
    UnknownRunError,
)


class Refusal(Exception):
    def __init__(self, status: int, error: str, headers: Mapping[str, str] | None = None, **details: object) -> None:
        self.status = status
        self.error = error
        self.headers = dict(headers or {})
        self.body = msgspec.json.encode({"error": error, **details})


_KNOWN: dict[type[Exception], tuple[int, str]] = {
    UnknownRunError: (404, "run_not_found"),
    RunUnavailableError: (404, "run_not_found"),
    UnknownQuestionError: (404, "question_not_found"),
    QuestionClosedError: (409, "question_closed"),
    ContextBusyError: (409, "context_busy"),
    RunCancelledError: (409, "run_cancelled"),
    RunEndedError: (409, "run_ended"),
    RunLimitExceededError: (409, "run_ended"),
    ContextExpiredError: (410, "context_expired"),
    DuplicateRunError: (422, "idempotency_key_reused"),
    TooManyRunsError: (503, "too_many_runs"),
    RunHandedOverError: (503, "run_handed_over"),
    TransportError: (503, "transport_unavailable"),
    PlaneClosedError: (503, "shutting_down"),
    RunFailedError: (503, "store_unavailable"),
    StoreError: (503, "store_unavailable"),
}


def invalid(issues: Iterable[Issue]) -> Refusal:
    """A path is spelt as in TypeScript: `rows[2].name`, and the empty string for the whole body."""
    listed = [
        {"path": each.path.removeprefix("$").removeprefix("."), "message": each.public_message} for each in issues
    ]
    return Refusal(400, "invalid_request", issues=listed)


def refusal_for(error: Exception) -> Refusal | None:
    """None for an error that is the server's own fault."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, AuthError):
        return Refusal(error.status, "unauthorized" if error.status == 401 else "forbidden", message=str(error))
    if isinstance(error, EventValidationError) and error.issues:
        return invalid(error.issues)
    if isinstance(error, TooManyRunsError) and error.per_user:
        return Refusal(429, "too_many_requests", {"retry-after": "1"})
    for kind, (status, name) in _KNOWN.items():
        if isinstance(error, kind):
            return Refusal(status, name, {"retry-after": "1"} if status == 503 else None)
    return None
