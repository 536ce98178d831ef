"""The trace that `console_tracing=True` prints."""

import trio

from ..core.envelope import StoredEvent
from ..core.lifecycle import RUN_END_NAMES
from ..core.outcome import Outcome
from ..core.usage import ModelUsage
from .tracer import TracedInvocation, TracedRun, TracedToolCall, Tracer

PAYLOAD_CHARACTERS = 100


class ConsoleTracer(Tracer):
    """Prints a line for each step: its run, the time since that began, and what happened."""

    def __init__(self) -> None:
        self._began: dict[TracedRun, float] = {}

    def on_run_start(self, run: TracedRun) -> None:
        self._began[run] = trio.current_time()
        # Whoever has the whole id of an anonymous context has the conversation.
        context = run.context_id[: 8 if run.principal_id is None else 32]
        self._print(
            run,
            f"run started in context {context}" + (f", child of {run.parent.id[:8]}" if run.parent else ""),
        )

    def on_run_end(self, run: TracedRun, outcome: Outcome) -> None:
        try:
            self._print(run, f"run {outcome.status}: {outcome.kind or outcome.reason}")
        finally:
            del self._began[run]

    def on_event(self, run: TracedRun, event: StoredEvent) -> None:
        if event.name not in RUN_END_NAMES:
            payload = event.data[: 4 * PAYLOAD_CHARACTERS + 4].decode(errors="ignore")
            shown = payload if len(payload) <= PAYLOAD_CHARACTERS else payload[:PAYLOAD_CHARACTERS] + "..."
            self._print(run, f"  {event.meta.agent_id or 'outside'} -> {event.name} {shown}")

    def on_invocation_start(self, invocation: TracedInvocation) -> None:
        self._print(invocation.run, f"  {invocation.agent_id} <- {invocation.trigger}")

    def on_invocation_end(self, invocation: TracedInvocation) -> None:
        self._print(invocation.run, f"  {invocation.agent_id} {_how(invocation)}")

    def on_tool_start(self, call: TracedToolCall) -> None:
        self._print(call.run, f"    {call.agent_id} calls {call.tool}")

    def on_tool_end(self, call: TracedToolCall) -> None:
        self._print(call.run, f"    {call.tool} {_how(call)}")

    def on_usage(self, run: TracedRun, agent_id: str, usage: ModelUsage, model: str | None) -> None:
        self._print(
            run,
            f"    {agent_id} used {usage.total_tokens} tokens, ${usage.cost_usd:g}"
            + (f", of {model}" if model else ""),
        )

    def _print(self, run: TracedRun, text: str) -> None:
        line = f"{run.id[:8]:8} {1000 * (trio.current_time() - self._began[run]):8.1f} ms  {text}"
        print(line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _how(step: TracedInvocation | TracedToolCall) -> str:
    verb = {"ok": "done", "cancelled": "cancelled", "error": f"failed with {type(step.error).__name__}"}[step.status]
    return f"{verb} after {1000 * step.duration:.1f} ms"
