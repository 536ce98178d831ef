"""What an invocation has, and what it can do."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from typing import Any, Generic, Never, NoReturn, TypeVarTuple, Unpack, cast, overload

import msgspec
import trio
from trio.lowlevel import checkpoint_if_cancelled
from typing_extensions import TypeForm, TypeVar

from ..core import checks
from ..core.codec import Draft
from ..core.envelope import Envelope
from ..core.errors import (
    AgentFailedError,
    ArgumentError,
    ContextFoldDefinitionError,
    EmitValidationError,
    EventValidationError,
    InvocationError,
    RunEndedError,
)
from ..core.events import find_spec, specs_by_name
from ..core.limits import LimitOptions, Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.scheduling import ungrouped
from ..core.usage import UsageReport
from ..folds import compaction
from ..folds.compaction import Compaction, Summarize
from ..folds.fold import Fold
from ..folds.views import ContextView, Strategy
from ..observe.tracer import TracedModelCall
from ..stores import History
from .host import REPLY_TIMEOUT, Expectation, Host
from .question import Question
from .scopes import invocation_key
from .steps import Retries, RetryOptions, run_step
from .tools.toolbox import Toolbox

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Trigger_co = TypeVar("Trigger_co", covariant=True, default=Any)
Emits_contra = TypeVar("Emits_contra", contravariant=True, default=Never)
Params_co = TypeVar("Params_co", covariant=True, default=None)

_POLICY = {"view", "budget", "keep_tokens", "keep_from", "summarize"}


class Context(msgspec.Struct, Generic[Trigger_co, Emits_contra, Params_co], frozen=True, eq=False):
    """One invocation of an agent, annotated `Context[Trigger, Emits, Params]`.

    `trigger` is the envelope that caused it, and `payload` is that envelope's payload. Its methods
    work only in Trio's thread, and only until the invocation returns.
    """

    trigger: Envelope[Trigger_co]
    payload: Trigger_co
    _host: Host

    @property
    def params(self) -> Params_co:
        """The agent's checked configuration."""
        params: Params_co = self._host.agent.params
        return params

    @property
    def principal(self) -> Principal | None:
        """Who the run acts for; None if it is anonymous."""
        return self._host.principal

    @property
    def history(self) -> History:
        """The stored events of this run and its context."""
        return self._host.repeatable_history

    @property
    def tools(self) -> Toolbox:
        """The tools that the agent declares."""
        return Toolbox(self, self._host)

    @property
    def limits(self) -> Limits:
        """The limits of the run."""
        return self._host.limits

    @property
    def attempt(self) -> int:
        """1, and one more each time that the run was recovered while this invocation may have been under way."""
        return self._host.attempt

    @property
    def idempotency_key(self) -> str:
        """32 hex digits that only the innermost step, tool call or invocation has, and has in every attempt."""
        host = self._host
        return host.current_scope().key if host.active is self else invocation_key(self.trigger, host.agent.id)

    @property
    def will_resume(self) -> bool:
        """For a `finally`: whether the invocation is being cancelled only to be run again, here or in another plane."""
        return self._host.will_resume

    def resource(self, resource_type: TypeForm[T]) -> T:
        """Return the live object of this type that the plane was given."""
        resource: T = self._host.resources.get(resource_type)
        return resource

    def emit(self, payload: Emits_contra) -> None:
        """Publish an event. This never waits, and does nothing once the run has ended.

        An undeclared or invalid payload raises `EmitValidationError`, and an event past a limit raises
        `RunLimitExceededError`. Catching either does not undo its effect on the run.
        """
        host = self._host
        if host.active is not self or host.thread != get_ident():
            raise self._misuse("emit")
        if host.closed:
            host.ignore_emit(type(payload))
            return
        try:
            if (outlet := host.outlets.get(type(payload))) is None:
                self._undeclared(type(payload))
            draft = outlet.codec.encode(payload, host.max_event_bytes)
        except EventValidationError as error:
            raise self._refusal(error) from error.__cause__
        host.emit(outlet, draft)

    async def send(self, payload: Emits_contra) -> None:
        """`emit`, but it first waits for room in the event's mailboxes, so that a slow agent holds back a fast one.

        Cancelled while it waits, it has published nothing. It does not wait where that would be a deadlock. A
        transient event that is sent is never dropped.
        """
        host = self._host
        if host.active is not self or host.thread != get_ident():
            raise self._misuse("send")
        await checkpoint_if_cancelled()
        if host.closed:
            host.ignore_emit(type(payload))
            return await trio.lowlevel.checkpoint()
        outlet, draft = self._encode(payload)
        if (waiting := host.send(outlet, draft)) is not None:
            await waiting
            if host.closed:
                await checkpoint_if_cancelled()

    def emit_at_end(self, payload: Emits_contra) -> None:
        """For cleanup in a run that was cancelled or has failed: store one more event, such as work cut short.

        Readers get it before the run-end event, and it triggers nobody. In any other state of the run it is ignored.
        """
        self.live_host("emit_at_end").emit_at_end(*self._encode(payload))

    @property
    def max_event_bytes(self) -> float:
        """The most JSON that a payload, or the result of a step or a tool, may take."""
        return self._host.max_event_bytes

    def declares(self, event_type: type) -> bool:
        """Whether this agent may emit events of this class."""
        return event_type in self._host.outlets

    def emit_raw(self, event_type: type[Emits_contra], data: object) -> None:
        """Emit an event made from JSON text, JSON bytes or plain values, such as a model's output."""
        host = self.live_host("emit_raw")
        if host.closed:
            host.ignore_emit(event_type)
            return
        spec = host.agent.emits.get(event_type) if isinstance(event_type, type) else None
        try:
            payload = (spec or self._undeclared(event_type)).codec.parse(data, host.max_event_bytes)
        except EventValidationError as error:
            raise self._refusal(error) from error.__cause__
        self.emit(payload)

    async def emit_and_await(
        self,
        payload: Emits_contra,
        reply_type: TypeForm[T],
        *,
        where: Callable[[Envelope[T]], object] | None = None,
        timeout: float = REPLY_TIMEOUT,
    ) -> Envelope[T]:
        """Emit a request, and return the first event that answers it, has this type and passes `where`.

        Raises `ReplyTimeoutError` after `timeout` seconds. If the wait is cancelled, the request stays published.
        """
        expectation = Expectation(reply_type, where, timeout)
        await trio.lowlevel.checkpoint_if_cancelled()
        host = self.live_host("emit_and_await")
        if host.closed:
            await trio.lowlevel.checkpoint()
            host.check_may_work()
            raise RunEndedError("The run has ended, so the request was not published. Ask before you complete it.")
        return await host.request(*self._encode(payload), expectation)

    @overload
    async def step(
        self,
        name: str,
        function: Callable[..., object],
        /,
        *args: Any,
        returns: TypeForm[T],
        **tries: Unpack[RetryOptions],
    ) -> T: ...

    @overload
    async def step(
        self, name: str, function: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **tries: Unpack[RetryOptions]
    ) -> T: ...

    @overload
    async def step(
        self, name: str, function: Callable[[*Ts], T], /, *args: *Ts, **tries: Unpack[RetryOptions]
    ) -> T: ...

    async def step(self, name: str, function: Any, /, *args: Any, **tries: Any) -> Any:  # type: ignore[misc]
        """Call `function(*args)`, and remember how that ended, so that a rerun gets the same without calling it.

        A plain function runs in a worker thread. The result is checked and copied by `returns`, or else by the
        function's annotation; with neither, it is plain JSON values. Failed for good, it raises `StepError`.
        """
        checks.label("A step's name", name)
        checks.function("A step's function", function)
        returns, retries = tries.pop("returns", None), Retries.of(cast(RetryOptions, tries))
        await trio.lowlevel.checkpoint()
        return await run_step(self.live_host("step"), name, function, args, returns, retries)

    async def sleep(self, seconds: float) -> None:
        """Sleep until a deadline that restarts do not move. The time counts toward no timeout of the run."""
        checks.amount("seconds", seconds, zero=True)
        await trio.lowlevel.checkpoint_if_cancelled()
        await self.live_host("sleep").sleep(seconds)

    def ask(self, payload: Emits_contra, reply_type: TypeForm[T], *, of: str | None = None) -> Question[T]:
        """Publish a question for someone outside, who has the role `of`, or else is the run's principal.

        `plane.questions` lists it, and `plane.answer` answers it. Await the result's `wait` for the answer.
        """
        answers, host = specs_by_name(reply_type), self.live_host("ask")
        if of is not None:
            checks.identifier("of", of)
        if host.closed:
            host.check_may_work()
            raise RunEndedError("The run has ended, so the question was not published. Ask before you complete it.")
        outlet, draft = self._encode(payload)
        for spec in find_spec(type(payload)), *answers.values():
            if spec is not None and (spec.transient or spec.reserved):
                raise ArgumentError(f'A question and its answer are stored, so "{spec.name}" cannot be either.')
        return host.ask(outlet, draft, answers, of)

    async def flush(self) -> None:
        """Wait until what was emitted is stored and the reader that started the run, if there is one, has caught up."""
        await self.live_host("flush").flush()

    async def read(self, fold: Fold[T]) -> T:
        """Return the fold's state, with the trigger and everything that this invocation has emitted.

        Raises `RunEndedError` if the invocation emitted a durable event after the run's end, which is never stored.
        """
        state: T = (await self._fold_source("read", fold).read_fold(fold))[0]
        return state

    @overload
    async def compact(self, fold: Fold[T], function: Callable[[T], T | Awaitable[T]], /) -> T: ...

    @overload
    async def compact(
        self,
        fold: Fold[T],
        /,
        *,
        view: ContextView[T],
        budget: float,
        keep_tokens: float | None = None,
        keep_from: Strategy | None = None,
        summarize: Summarize | None = None,
    ) -> Compaction[T]: ...

    async def compact(self, fold: Fold[Any], function: Callable[[Any], Any] | None = None, /, **policy: Any) -> Any:
        """Replace the fold's state for good, with a checkpoint that later reads start from.

        `function`, plain or async, gets the state and returns the new one. The result is the state after that.

        With `view` and `budget` instead, a segmented fold is compacted only if the view does not fit. It keeps the
        newest segments within `keep_tokens` (half the budget), and at least those that `keep_from` keeps (the newest).
        `summarize`, plain or async, gets the earlier summary and the older segments, and returns the new summary.
        """
        source = self._fold_source("compact", fold)
        if function is not None and not policy:
            return await compaction.compact(source, fold, function)
        if function is not None or not {"view", "budget"} <= policy.keys() <= _POLICY:
            raise ArgumentError(
                "compact takes a function, or view= and budget= with keep_tokens=, keep_from=, summarize=."
            )
        return await compaction.compact_to_fit(source, fold, **policy)

    def complete(self) -> None:
        """End the run as completed, after what was already emitted. This invocation may still finish."""
        self.live_host("complete").complete()

    def fail(self, error: Exception | str) -> None:
        """End the run as failed, under either error policy. The error's text is public."""
        if not isinstance(error, Exception | str):
            raise checks.refuse("The error for ctx.fail", "an exception or a message", error)
        self.live_host("fail").fail(AgentFailedError(error) if isinstance(error, str) else error)

    def report_usage(self, **report: Unpack[UsageReport]) -> None:
        """Add a model call to the run's usage. `total_tokens` defaults to input plus output."""
        if unknown := report.keys() - UsageReport.__annotations__.keys():
            raise ArgumentError(
                f"report_usage has no {min(unknown)}=. It takes {', '.join(UsageReport.__annotations__)}."
            )
        model = report.pop("model", None)
        self.live_host("report_usage").report_usage(report, model)

    def trace_model_call(
        self, model: str | None = None, provider: str | None = None
    ) -> AbstractContextManager[TracedModelCall | None]:
        """Tell tracers that the `with` block calls a model. Usage that is reported in the block is that call's.

        It gives None if no tracer listens. Use it inside the call's step, so that a rerun makes no span.
        """
        host = self.live_host("trace_model_call")
        return nullcontext() if host.trace is None else host.trace.model_call(host.agent.id, model, provider)

    async def execute(
        self, payload: object, *, context_id: str | None = None, **limits: Unpack[LimitOptions]
    ) -> Outcome:
        """Run a child in this task, as `plane.execute` would, in a fresh context unless one is given.

        It has this run's principal, and its limits unless they are given. Its usage counts here too, and its
        depth goes on from this invocation's.
        """
        (child,) = await self.live_host("execute").plan_children([payload], context_id, limits)
        outcome = await child(False)
        outcome.raise_for_status()
        return outcome

    async def execute_many(
        self, payloads: Iterable[object], *, limit: float = 20, **limits: Unpack[LimitOptions]
    ) -> list[Outcome]:
        """Run a child for each payload, `limit` at a time, and return every outcome in order, failures included.

        Every payload is checked before any child starts.
        """
        checks.count("limit", limit)
        children = await self.live_host("execute_many").plan_children(payloads, None, limits)
        pending, outcomes = enumerate(children), {}

        async def lane() -> None:
            for index, child in pending:
                outcomes[index] = await child(True)

        with ungrouped:
            async with trio.open_nursery() as nursery:
                for _ in range(int(min(limit, len(children)))):
                    nursery.start_soon(lane)
        return [outcomes[index] for index in range(len(children))]

    def live_host(self, method: str) -> Host:
        """Not for users: how tools and joins reach the run."""
        if self._host.active is not self or self._host.thread != get_ident():
            raise self._misuse(method)
        return self._host

    def _encode(self, payload: object) -> tuple[Any, Draft]:
        """`emit` has these lines in its own body, since a call would add a twentieth to the cost of an event."""
        try:
            if (outlet := self._host.outlets.get(type(payload))) is None:
                self._undeclared(type(payload))
            return outlet, outlet.codec.encode(payload, self._host.max_event_bytes)
        except EventValidationError as error:
            raise self._refusal(error) from error.__cause__

    def _fold_source(self, method: str, fold: Fold[Any]) -> Host:
        host = self.live_host(method)
        if fold not in host.agent.folds:
            raise ContextFoldDefinitionError(
                f'Agent "{host.agent.id}" has not declared {fold!r}. Add the fold to its folds= or .folds().'
            )
        return host

    def _misuse(self, method: str) -> InvocationError:
        if self._host.thread != get_ident():
            problem = f"from a worker thread. Return the value to the agent, or use trio.from_thread to call {method}"
            problem += " (under aio.call, use aio.call_trio)"
        else:
            problem = "after its invocation had returned. Await that work inside the agent"
        return InvocationError(f"{self._host.speaker} called ctx.{method} {problem}.")

    def _undeclared(self, cls: object) -> NoReturn:
        spec, class_name = find_spec(cls), getattr(cls, "__name__", type(cls).__name__)
        if spec is None:
            problem = f'A {class_name} is not an event. Emit an instance of a class that has @event("some-name") on it.'
        elif spec.reserved:
            problem = f'"{spec.name}" belongs to the runtime. Use ctx.complete() or ctx.fail() to end a run.'
        else:
            problem = (
                f'It does not declare "{spec.name}". Add {class_name} to its Context[...] annotation or to emits=.'
            )
        raise EventValidationError(problem, event_name=spec.name if spec else class_name, reason="undeclared")

    def _refusal(self, cause: EventValidationError) -> EmitValidationError:
        message = f"{self._host.speaker} made an invalid emit. {cause}"
        error = EmitValidationError(message, event_name=cause.event_name, reason=cause.reason, issues=cause.issues)
        error.agent_id = self._host.agent.id
        self._host.refuse(error)
        return error

    def __repr__(self) -> str:
        return f'<Context of agent "{self._host.agent.id}" for "{self.trigger.name}">'
