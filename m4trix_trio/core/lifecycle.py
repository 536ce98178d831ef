"""The runtime's own events. Clients see them, so they hold nothing private."""

from typing import Literal

import msgspec

from .errors import LimitName
from .events import declare, spec_of
from .usage import Usage

FailureKind = Literal[
    "agent-error",
    "invalid-emit",
    "limit-exceeded",
    "idle-timeout",
    "max-duration",
    "store-error",
    "crash-loop",
    "abandoned",
    "diverged",
]


class _Payload(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class ErrorInfo(_Payload, frozen=True):
    """What may be said of an error in public. The other fields go with the `kind` that has them."""

    name: str
    message: str
    kind: FailureKind | None = None
    event: str | None = None
    limit: LimitName | None = None
    max: int | float | None = None


class RunCompleted(_Payload, frozen=True):
    """`m4trix:run.completed`: the terminal `event` was published, or `agent_id` called `complete()`."""

    reason: Literal["terminal-event", "agent"]
    event: str | None = None
    agent_id: str | None = None
    usage: Usage | None = None


class RunFailed(_Payload, frozen=True):
    """`m4trix:run.failed`."""

    error: ErrorInfo
    agent_id: str | None = None
    usage: Usage | None = None


class RunCancelled(_Payload, frozen=True):
    """`m4trix:run.cancelled`."""

    reason: str
    usage: Usage | None = None


class AgentError(_Payload, frozen=True):
    """`m4trix:agent.error`: an invocation failed on the event named `trigger`, and the run goes on."""

    agent_id: str
    trigger: str
    error: ErrorInfo


class AgentRestarted(_Payload, frozen=True):
    """`m4trix:agent.restarted`: an interrupted invocation begins again, and may repeat its latest transient events.

    It is published only for an agent that can emit a transient event on a channel with a proxy.
    """

    agent_id: str
    trigger: str
    attempt: int


declare(RunCompleted, "m4trix:run.completed")
declare(RunFailed, "m4trix:run.failed")
declare(RunCancelled, "m4trix:run.cancelled")
declare(AgentError, "m4trix:agent.error")
declare(AgentRestarted, "m4trix:agent.restarted")

RunEnd = RunCompleted | RunFailed | RunCancelled

LIFECYCLE = tuple(map(spec_of, (RunCompleted, RunFailed, RunCancelled, AgentError, AgentRestarted)))
RUN_END_NAMES = frozenset(spec.name for spec in LIFECYCLE if issubclass(spec.type, RunEnd))
