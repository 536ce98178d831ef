"""Calls a plane's tracers and its metric handler, so that none of them can harm a run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import msgspec
import trio

from ..core.envelope import Envelope, StoredEvent
from ..core.events import spec_of
from ..core.outcome import Outcome
from ..core.usage import ModelUsage
from .log import Log
from .metrics import CANCEL_REASONS, METRICS, Metric
from .tracer import TracedInvocation, TracedModelCall, TracedRun, TracedToolCall, Tracer

Step = TypeVar("Step", TracedInvocation, TracedToolCall, TracedModelCall)

HOOKS = tuple(name for name in vars(Tracer) if name.startswith("on_"))

#: The call that a report of usage belongs to. Calls in parallel tasks each have their own.
_model_call: ContextVar[TracedModelCall | None] = ContextVar("model_call", default=None)


class Observer:
    def __init__(
        self, network: str | None, tracers: Sequence[Tracer], on_metric: Callable[[Metric], object] | None, log: Log
    ) -> None:
        self.network = network
        self.clock = trio.lowlevel.current_clock().current_time
        self._log = log
        self._failed: set[str] = set()
        #: For each hook, what the tracers have for it other than the base class's empty method.
        self.hooks: dict[str, list[Callable[..., object]]] = {
            name: [
                hook
                for tracer in tracers
                if (hook := getattr(tracer, name, None)) and getattr(hook, "__func__", None) is not vars(Tracer)[name]
            ]
            for name in HOOKS
        }
        self.hooks["on_metric"] = [] if on_metric is None else [on_metric]

    def start_run(
        self,
        run_id: str,
        context_id: str,
        principal_id: str | None,
        start_event: str,
        parent: "RunTrace | None",
        traceparent: str | None,
    ) -> "RunTrace":
        run = TracedRun(run_id, context_id, principal_id, self.network, start_event, parent.run if parent else None)
        run.traceparent = traceparent
        self.call("on_run_start", run)
        return RunTrace(self, run)

    def measure(self, name: str, value: float, **attributes: str) -> None:
        if self.hooks["on_metric"]:
            self.call("on_metric", Metric(name, *METRICS[name], value, attributes))

    def call(self, name: str, *arguments: object) -> None:
        for hook in self.hooks[name]:
            try:
                hook(*arguments)
            except Exception as error:
                if name not in self._failed:
                    self._failed.add(name)
                    self._log.error(
                        f"The hook {name} failed. Runs go on, and its later failures are not logged.", error
                    )


class RunTrace:
    """What one run reports."""

    def __init__(self, observer: Observer, run: TracedRun) -> None:
        self.run = run
        self.measure = observer.measure
        self._observer = observer
        self._began = observer.clock()
        #: Without that of its children, which report their own.
        self._usage: ModelUsage | None = None

    def event(self, envelope: Envelope[Any], channels: tuple[str, ...]) -> None:
        if self._observer.hooks["on_event"]:
            self._observer.call("on_event", self.run, envelope.to_stored(channels))

    def usage(self, agent_id: str, report: ModelUsage, model: str | None) -> None:
        self._usage = report if self._usage is None else self._usage.plus(report)
        if (call := _model_call.get()) is not None and call.run is self.run:
            call.usage = report if call.usage is None else call.usage.plus(report)
            call.response_model = model or call.response_model
        self._observer.call("on_usage", self.run, agent_id, report, model)

    def invocation(self, agent_id: str, trigger: Envelope[Any]) -> AbstractContextManager[TracedInvocation]:
        step = TracedInvocation(run=self.run, agent_id=agent_id, trigger=trigger.name, trigger_meta=trigger.meta)
        return self._step(step, "on_invocation_start", "on_invocation_end")

    def tool_call(
        self, agent_id: str, tool: str, call_id: str, arguments: str | None = None
    ) -> AbstractContextManager[TracedToolCall]:
        step = TracedToolCall(run=self.run, agent_id=agent_id, tool=tool, id=call_id, arguments=arguments)
        return self._step(step, "on_tool_start", "on_tool_end")

    @contextmanager
    def model_call(self, agent_id: str, model: str | None, provider: str | None) -> Iterator[TracedModelCall | None]:
        if not self._observer.hooks["on_model_start"] and not self._observer.hooks["on_model_end"]:
            yield None
            return
        call = TracedModelCall(run=self.run, agent_id=agent_id, model=model, provider=provider)
        token = _model_call.set(call)
        try:
            with self._step(call, "on_model_start", "on_model_end"):
                yield call
        finally:
            _model_call.reset(token)

    def timed(self, append: Callable[[StoredEvent], None]) -> Callable[[StoredEvent], None]:
        def timed_append(event: StoredEvent) -> None:
            began = self._observer.clock()
            append(event)
            self.appended(began, ok=True)

        return timed_append if self._observer.hooks["on_metric"] else append

    def appended(self, began: float, *, ok: bool) -> None:
        """One attempt at a write is over."""
        milliseconds = 1000 * (self._observer.clock() - began)
        self.measure("m4trix.store.append.duration_ms", milliseconds, status="ok" if ok else "error")
        if not ok:
            self.measure("m4trix.store.append.errors", 1)

    def end(self, outcome: Outcome, events: int) -> None:
        self.run.duration = self._observer.clock() - self._began
        attributes: dict[str, str] = {"status": outcome.status}
        if outcome.kind:
            attributes["kind"] = outcome.kind
        self.measure("m4trix.run.duration_ms", 1000 * self.run.duration, **attributes, reason=_reason(outcome))
        self.measure("m4trix.run.events", events, **attributes)
        if (usage := self._usage) is not None:
            self.measure("m4trix.run.tokens", usage.input_tokens, **attributes, type="input")
            self.measure("m4trix.run.tokens", usage.output_tokens, **attributes, type="output")
            self.measure("m4trix.run.tokens", usage.total_tokens, **attributes, type="total")
            self.measure("m4trix.run.cost_usd", usage.cost_usd, **attributes)
        if self._observer.hooks["on_run_end"]:
            self._observer.call("on_run_end", self.run, _redacted(outcome))

    @contextmanager
    def _step(self, step: Step, start_hook: str, end_hook: str) -> Iterator[Step]:
        began = self._observer.clock()
        self._observer.call(start_hook, step)
        try:
            yield step
        except BaseException as error:
            step.error = error
            raise
        finally:
            step.duration = self._observer.clock() - began
            self._observer.call(end_hook, step)
            if isinstance(step, TracedInvocation):
                attributes = {"agent": step.agent_id, "event": step.trigger, "status": step.status}
                self.measure("m4trix.agent.invocation.duration_ms", 1000 * step.duration, **attributes)


def _reason(outcome: Outcome) -> str:
    if outcome.status == "cancelled" and outcome.reason not in CANCEL_REASONS:
        return "cancelled"
    return outcome.kind or outcome.reason or outcome.status


def _redacted(outcome: Outcome) -> Outcome:
    """A transient terminal event may hold a secret."""
    if (event := outcome.event) is None:
        return outcome
    return msgspec.structs.replace(outcome, _event=event.to_stored(()).to_envelope(spec_of(type(event.payload))))
