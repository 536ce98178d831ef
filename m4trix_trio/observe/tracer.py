"""Hooks into a network's runs."""

from __future__ import annotations

from typing import Any, Literal

import attrs
import trio

from ..core.envelope import Meta, StoredEvent
from ..core.outcome import Outcome
from ..core.usage import ModelUsage


@attrs.define(eq=False)
class TracedRun:
    """One object for the whole run, so a tracer can use it as a key. `duration` is set for `on_run_end`."""

    id: str
    context_id: str
    principal_id: str | None
    network: str | None
    start_event: str
    parent: TracedRun | None
    duration: float = 0
    #: A tracer may set it in `on_run_start`. A recoverable run stores it, and has it there whenever it goes on.
    traceparent: str | None = None


@attrs.define(eq=False, kw_only=True)
class _Step:
    run: TracedRun
    agent_id: str
    #: Set for the end hook.
    duration: float = 0
    #: Set for the end hook. Its text is private: it may hold anything.
    error: BaseException | None = None

    @property
    def status(self) -> Literal["ok", "error", "cancelled"]:
        """How it ended, as of the end hook."""
        error = self.error
        if isinstance(error, BaseExceptionGroup):
            return "cancelled" if error.split(trio.Cancelled)[1] is None else "error"
        return "ok" if error is None else "cancelled" if isinstance(error, trio.Cancelled) else "error"


@attrs.define(eq=False, kw_only=True)
class TracedInvocation(_Step):
    """An agent handling one event."""

    trigger: str
    trigger_meta: Meta


@attrs.define(eq=False, kw_only=True)
class TracedToolCall(_Step):
    """A call of a tool, with all its attempts."""

    tool: str
    id: str
    attempts: int = 0
    #: As JSON, with secrets redacted. None if they were refused.
    arguments: str | None = None
    #: Set for the end hook, if the call succeeded: the text for a model.
    result: str | None = None


@attrs.define(eq=False, kw_only=True)
class TracedModelCall(_Step):
    """A call of a model. Whoever makes it may set `system`, `messages`, `output` and `finish_reason`."""

    model: str | None
    provider: str | None
    #: The sum of what `report_usage` was given during the call, and the model that it named.
    usage: ModelUsage | None = None
    response_model: str | None = None
    system: str = ""
    #: What the model was sent, in the form of OpenTelemetry's `gen_ai.input.messages`.
    messages: list[dict[str, Any]] = attrs.Factory(list)
    #: The parts of its answer, in the same form as the `parts` of a message.
    output: list[dict[str, Any]] = attrs.Factory(list)
    #: Such as "stop", "length" or "tool_call".
    finish_reason: str | None = None


class Tracer:
    """Subclass it, and override the hooks that you need. They must not block. One that raises harms no run.

    The start and end hooks of an invocation or a call run in the task that does it, so they can set and reset
    context variables. `on_run_start` sees those of the run's caller.
    """

    def on_run_start(self, run: TracedRun) -> None:
        """A run is about to admit its start event, or to go on after it was recovered or loaded."""

    def on_run_end(self, run: TracedRun, outcome: Outcome) -> None:
        """Its end is written. A run that leaves this plane to go on later is cancelled here, as "handed-over"."""

    def on_event(self, run: TracedRun, event: StoredEvent) -> None:
        """An event, durable or transient, is delivered. Its secrets are redacted."""

    def on_invocation_start(self, invocation: TracedInvocation) -> None:
        """An agent begins to handle an event."""

    def on_invocation_end(self, invocation: TracedInvocation) -> None:
        """It has returned, raised or been cancelled."""

    def on_tool_start(self, call: TracedToolCall) -> None:
        """An agent calls a tool."""

    def on_tool_end(self, call: TracedToolCall) -> None:
        """The call has succeeded, failed for good or been cancelled."""

    def on_model_start(self, call: TracedModelCall) -> None:
        """An agent or a tool calls a model."""

    def on_model_end(self, call: TracedModelCall) -> None:
        """The model has answered, or the call has failed or been cancelled."""

    def on_usage(self, run: TracedRun, agent_id: str, usage: ModelUsage, model: str | None) -> None:
        """An agent or a tool of this run has reported usage."""
