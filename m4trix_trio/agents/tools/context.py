"""What a tool has, and what it can do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, Generic, Never, Unpack

import trio
from typing_extensions import TypeForm, TypeVar

from ...core.envelope import Envelope
from ...core.errors import EmitValidationError, InvocationError
from ...core.limits import LimitOptions, Limits
from ...core.outcome import Outcome
from ...core.principal import Principal
from ...core.usage import UsageReport
from ...folds.fold import Fold
from ...observe.tracer import TracedModelCall
from ..host import REPLY_TIMEOUT, Host
from ..question import Question
from ..scopes import Scope
from ..steps import RetryOptions

if TYPE_CHECKING:
    from ..context import Context
    from .tool import Tool
    from .toolbox import Toolbox

T = TypeVar("T")
Emits_contra = TypeVar("Emits_contra", contravariant=True, default=Never)

if TYPE_CHECKING:

    class Reply(Envelope[T], Awaitable[Envelope[T]], frozen=True):
        """An async tool awaits it, and a plain one gets the envelope itself."""


class Attempt:
    """The agent's host as one attempt of a tool sees it: with the tool's own emits, and only while it lasts."""

    def __init__(self, caller: Context[Any, Any, Any], host: Host, tool: Tool, scope: Scope) -> None:
        self.scope = scope
        self._caller = caller
        self._host = host
        self._tool = tool
        self.outlets = {cls: host.tool_outlets[cls] for cls in tool.emits}
        self.context = type(caller)(caller.trigger, caller.payload, self)  # type: ignore[arg-type]
        self.invalid_emit: EmitValidationError | None = None
        self.over = False
        #: Of the waits that a worker thread has begun, which are not under the attempt's own scope.
        self.scopes: set[trio.CancelScope] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    @property
    def in_use(self) -> set[str]:
        """The names of this tool, and of those that it was called from."""
        return {self._tool.name, *getattr(self._host, "in_use", ())}

    @property
    def active(self) -> object:
        return self.context if not self.over and self._host.active is self._caller else None

    @property
    def speaker(self) -> str:
        return f'Tool "{self._tool.name}" of agent "{self._host.agent.id}"'

    def refuse(self, error: EmitValidationError) -> None:
        error.tool_name = self._tool.name
        self.invalid_emit = self.invalid_emit or error
        self._host.refuse(error)

    def close(self) -> None:
        self.over = True
        del self.context  # which refers to this attempt, and would keep the run until the garbage collector came
        for scope in self.scopes:
            scope.cancel()


class ToolContext(Generic[Emits_contra]):
    """One attempt of a tool, annotated `ToolContext[Emits]`. Its methods are `Context`'s, and work from its thread."""

    def __init__(self, attempt: Attempt, tool_call_id: str) -> None:
        self._attempt = attempt
        self._context = attempt.context
        self._token = trio.lowlevel.current_trio_token()
        self._thread = get_ident()
        #: The same for each attempt of one call.
        self.tool_call_id = tool_call_id

    @property
    def run_id(self) -> str:
        """The id of the calling agent's run."""
        return self._context.trigger.stamp.run_id

    @property
    def context_id(self) -> str:
        """The id of that run's context."""
        return self._context.trigger.stamp.context_id

    @property
    def principal(self) -> Principal | None:
        """Who the run acts for."""
        return self._context.principal

    @property
    def idempotency_key(self) -> str:
        """That of this call, or of the step that it is in. It is the same for each attempt, and after a restart."""
        return self._attempt.scope.key if self._attempt.over else self._context.idempotency_key

    @property
    def will_resume(self) -> bool:
        """For a `finally`: whether the call is being cancelled only to be made again."""
        return self._context.will_resume

    @property
    def limits(self) -> Limits:
        """The limits of the run."""
        return self._context.limits

    @property
    def tools(self) -> Toolbox:
        """The agent's other tools, for an async tool that calls a model itself."""
        tools = self._context.tools
        return tools.only(each for each in tools if each.name not in self._attempt.in_use)

    @property
    def max_event_bytes(self) -> float:
        """`Context.max_event_bytes`."""
        return self._context.max_event_bytes

    def declares(self, event_type: type) -> bool:
        """Whether this tool may emit events of this class."""
        return self._context.declares(event_type)

    def read(self, fold: Fold[T]) -> Awaitable[T]:
        """`Context.read`. Await it in an async tool; in a plain one it blocks the thread."""
        state: Awaitable[T] = self._wait(partial(self._context.read, fold))
        return state

    def compact(self, fold: Fold[Any], /, *function: Any, **policy: Any) -> Any:
        """`Context.compact`, likewise."""
        return self._wait(partial(self._context.compact, fold, *function, **policy))

    def emit_at_end(self, payload: Emits_contra) -> None:
        """`Context.emit_at_end`."""
        self._in_trio(partial(self._context.emit_at_end, payload))

    def resource(self, resource_type: TypeForm[T]) -> T:
        """Return the live object of this type that the plane was given."""
        return self._context.resource(resource_type)

    def emit(self, payload: Emits_contra) -> None:
        """Publish one of the tool's own events, as the calling agent."""
        self._in_trio(partial(self._context.emit, payload))

    def send(self, payload: Emits_contra) -> Awaitable[None]:
        """`emit`, once its mailboxes have room. Await it in an async tool; in a plain one it blocks the thread."""
        sent: Awaitable[None] = self._wait(partial(self._context.send, payload))
        return sent

    def emit_and_await(
        self,
        payload: Emits_contra,
        reply_type: TypeForm[T],
        *,
        where: Callable[[Envelope[T]], object] | None = None,
        timeout: float = REPLY_TIMEOUT,
    ) -> Reply[T]:
        """Emit a request and get its reply. Await it in an async tool; in a plain one it blocks the tool's thread."""
        reply: Reply[T] = self._wait(
            partial(self._context.emit_and_await, payload, reply_type, where=where, timeout=timeout)
        )
        return reply

    def step(
        self,
        name: str,
        function: Callable[..., object],
        /,
        *args: Any,
        returns: Any = None,
        **tries: Unpack[RetryOptions],
    ) -> Any:
        """`Context.step`. Await it in an async tool; in a plain one it blocks the thread."""
        return self._wait(partial(self._context.step, name, function, *args, returns=returns, **tries))

    def sleep(self, seconds: float) -> Awaitable[None]:
        """`Context.sleep`. Await it in an async tool; in a plain one it blocks the thread."""
        slept: Awaitable[None] = self._wait(partial(self._context.sleep, seconds))
        return slept

    def ask(self, payload: Emits_contra, reply_type: TypeForm[T], *, of: str | None = None) -> Question[T]:
        """`Context.ask`. The question closes when the call ends."""
        asked: Question[T] = self._in_trio(partial(self._context.ask, payload, reply_type, of=of))
        return Question(asked.id, lambda timeout: self._wait(partial(asked.wait, timeout)))

    def execute(
        self, payload: object, *, context_id: str | None = None, **limits: Unpack[LimitOptions]
    ) -> Awaitable[Outcome]:
        """`Context.execute`. Await it in an async tool; in a plain one it blocks the thread."""
        outcome: Awaitable[Outcome] = self._wait(
            partial(self._context.execute, payload, context_id=context_id, **limits)
        )
        return outcome

    def complete(self) -> None:
        """End the run as completed."""
        self._in_trio(self._context.complete)

    def report_usage(self, **report: Unpack[UsageReport]) -> None:
        """Add a model call to the run's usage."""
        self._in_trio(partial(self._context.report_usage, **report))

    def trace_model_call(
        self, model: str | None = None, provider: str | None = None
    ) -> AbstractContextManager[TracedModelCall | None]:
        """`Context.trace_model_call`. In a plain tool, the tracers' hooks for it run in the tool's thread."""
        return self._in_trio(partial(self._context.trace_model_call, model, provider))

    def _wait(self, call: Callable[[], Awaitable[object]]) -> Any:
        if get_ident() == self._thread:
            return self._while_attempt_lasts(call)
        self._attempt.scope.make_current()
        return trio.from_thread.run(self._while_attempt_lasts, call, trio_token=self._token)

    async def _while_attempt_lasts(self, call: Callable[[], Awaitable[T]]) -> T:
        self._attempt.scopes.add(scope := trio.CancelScope())
        try:
            with scope:
                return await call()
        finally:
            self._attempt.scopes.remove(scope)
        raise InvocationError("The tool's attempt was cancelled or timed out while it was waiting.")

    def _in_trio(self, call: Callable[[], T]) -> T:
        if get_ident() == self._thread:
            return call()
        self._attempt.scope.make_current()
        return trio.from_thread.run_sync(call, trio_token=self._token)
